"""What the dense part and the tiles leave, for a later sparse term to fit."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._codes.axes import Axis, encode
from daskelm._codes.coded import Coded, Offset
from daskelm._codes.coder import Coder
from daskelm._readout.readout import Readout
from daskelm._rows.block import Block
from daskelm._tiles.tilings import Tiles


@dataclass(frozen=True)
class Scorer:
    """The model so far, twice: without the held-out rows, and with them.

    Where there are ``tiles``, two more ``offsets`` give the same for the dense part alone.
    """

    coder: Coder
    offsets: tuple[Offset, ...]
    tiles: tuple[Tiles, ...] = ()

    def scored(self, rows: Coded) -> Coded:
        """With each model's whole scores in the place of the dense ones."""
        scores = np.array([offset(rows) for offset in self.offsets])
        for tiles, own in zip(self.tiles, scores, strict=False):
            tiles.tilings.look_up(rows.codes, tiles.weights, found := np.zeros(own.shape))
            own += tiles.unit * found
        return replace(rows, dense=scores)

    def recoded(self, block: Block, axes: tuple[Axis, ...]) -> Coded:
        """`scored` for rows as a solver reads them, with the codes of other axes."""
        rows = self.scored(self.coder.code(block))
        return replace(rows, codes=encode(axes, block.weighted().X))


@dataclass(frozen=True)
class Leftover:
    """``axes`` are those of the tiles with all their levels. The rows are not yet `scored`.

    ``readout`` is the dense one as it would be without tiles.
    """

    scorer: Scorer
    axes: tuple[Axis, ...]
    kept: Coded
    sample: Coded
    held: Coded
    readout: Readout
