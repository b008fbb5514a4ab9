"""The pass that turns rows into codes and dense scores, and draws the rows to tune on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from daskelm._arrays import Bools, Floats, Matrix, stack_rows
from daskelm._codes.axes import Axis, encode
from daskelm._codes.coded import Coded
from daskelm._errors import UserError
from daskelm._layer.layer import Layer
from daskelm._rows.block import Block
from daskelm._rows.hashing import uniform
from daskelm._rows.rows import Rows
from daskelm._rows.spool import Spool, spooled
from daskelm._tiles.budget import Shares
from daskelm._tiles.dense import Ridges, left_out_scores, ridge_targets
from daskelm._validation.splitters import Splitter, segments

Drawn = tuple[tuple[Coded, Coded, Matrix], ...]  # sampled rows, held-out ones, and their columns


@dataclass(frozen=True)
class Lots:
    """Draws rows by their positions, so that no chunking changes which."""

    splitter: Splitter
    shares: Shares
    seed: int

    def draw(self, block: Block) -> tuple[Bools, Bools, Bools]:
        """Which rows of an assigned block are summarised, which sampled, and which judge."""
        split, shares = self.splitter.splits[0], self.shares
        lot, segment = uniform(block.positions, self.seed + 1), segments(block)
        judges = split.test[segment] & (lot <= shares.judging)
        return (
            judges | (lot <= shares.summarised),
            split.train[segment] & (lot <= shares.sampled),
            judges,
        )

    def summarised_rows(self, block: Block) -> Block:
        if self.shares.summarised == 1:
            return block
        return block[self.draw(self.splitter.assign(block))[0]]


@dataclass(frozen=True)
class Coder:
    layer: Layer
    axes: tuple[Axis, ...]
    stages: tuple[Ridges, ...]
    lots: Lots
    transform: Callable[[Floats], Floats]  # of the targets, for the dense part

    @contextmanager
    def read(self, rows: Rows) -> Iterator[tuple[Spool | None, Coded, Coded, Matrix]]:
        """The spool, unless all rows were drawn; the sample; the held-out rows; their columns."""
        with ExitStack() as stack:
            if self.lots.shares.in_memory:
                spool, drawn = None, replace(rows, saving="never").reduce("encode", _drawn, self)
            else:
                spool, drawn = stack.enter_context(spooled(rows, "encode", _coded, self))
            sample, held = (Coded.concatenate([own[part] for own in drawn]) for part in (0, 1))
            X = stack_rows([own[2] for own in drawn])
            del drawn
            if not (len(sample) and len(held)):
                raise UserError("Tiles need rows to train on and rows to hold out.")
            yield spool, sample, held, X


def _coded(block: Block, coder: Coder) -> tuple[Coded, Drawn]:
    block = coder.lots.splitter.assign(block).weighted()
    summarised, sampled, judges = coder.lots.draw(block)
    targets = ridge_targets(block, coder.transform)
    dense = left_out_scores(targets, coder.layer, coder.stages, summarised)
    Y, weights = np.ascontiguousarray(block.y.T), np.asarray(block.weights, float)
    rows = Coded(encode(coder.axes, block.X), dense, Y, weights, segments(block))
    return rows, ((rows[sampled], rows[judges], block.X[judges]),)


def _drawn(block: Block, coder: Coder) -> Drawn:
    return _coded(block, coder)[1]
