"""The pass that turns rows into codes and dense scores, and draws the rows to tune on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskelm._data.codes.axes import Axis, encode
from daskelm._data.codes.coded import Coded
from daskelm._data.codes.newcomers import with_newcomers
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.spool import Spool, spooled
from daskelm._data.split.roles import Roles
from daskelm._data.split.splitters import segments
from daskelm._errors import UserError
from daskelm._math.arrays import Bools
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.ridge.left_out import Start


class _Part(NamedTuple):
    """What a block gives the client. ``judges`` are the held-out rows' columns."""

    kept: Coded
    sampled: Bools
    held: Coded
    judges: Block


@dataclass(frozen=True)
class Drawn:
    """The rows that the client holds. All are in the ``spool``, unless all are ``kept``."""

    spool: Spool | None
    kept: Coded
    sample: Coded
    held: Coded
    judges: Block


@dataclass(frozen=True)
class Coder:
    layer: Layer
    axes: tuple[Axis, ...]
    start: Start
    roles: Roles

    @contextmanager
    def read(self, rows: Rows) -> Iterator[Drawn]:
        with ExitStack() as stack:
            if self.roles.shares.kept == 1:
                spool, parts = None, replace(rows, saving="never").reduce("encode", _parts, self)
            else:
                spool, parts = stack.enter_context(spooled(rows, "encode", _coded, self))
            drawn = _joined(spool, parts)
            del parts
            if not spool:  # or a level that seems alone may be common
                kept, held = with_newcomers(drawn.kept, drawn.held, self.axes)
                drawn = replace(drawn, kept=kept, held=held)
            if not (len(drawn.sample) and len(drawn.held)):
                raise UserError("Tiles need rows to train on and rows to hold out.")
            yield drawn

    def code(self, block: Block) -> Coded:
        block = self.roles.assign(block).weighted()
        dense = self.start.scores(block, self.layer, self.roles.draw(block).summarised)
        Y, weights = np.ascontiguousarray(block.y.T), np.asarray(block.weights, float)
        return Coded(encode(self.axes, block.X), dense, Y, weights, segments(block))


def _coded(block: Block, coder: Coder) -> tuple[Coded, tuple[_Part]]:
    rows, block = coder.code(block), coder.roles.assign(block).weighted()
    _, kept, sampled, judges = coder.roles.draw(block)
    units = block.groups
    if units is None and coder.roles.dependent:
        units = block.fold_key
    columns = Block(block.X, groups=units, offset=block.offset)[judges]
    return rows, (_Part(rows if kept.all() else rows[kept], sampled[kept], rows[judges], columns),)


def _parts(block: Block, coder: Coder) -> tuple[_Part]:
    return _coded(block, coder)[1]


def _joined(spool: Spool | None, parts: Sequence[_Part]) -> Drawn:
    kept = Coded.concatenate([part.kept for part in parts])
    sample = kept[np.concatenate([part.sampled for part in parts])]
    held, judges = Coded.concatenate([part.held for part in parts]), [p.judges for p in parts]
    judges = [block for block in judges if len(block)] or judges
    return Drawn(spool, kept, sample, held, Block.concatenate(judges))
