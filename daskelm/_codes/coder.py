"""The pass that turns rows into codes and dense scores, and draws the rows to tune on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from daskelm._arrays import Floats, Ints, Matrix, stack_rows, take_rows
from daskelm._codes.axes import Axis, encode
from daskelm._codes.coded import Coded
from daskelm._errors import UserError
from daskelm._layer.layer import Layer
from daskelm._readout.left_out import Start
from daskelm._rows.block import Block
from daskelm._rows.rows import Rows
from daskelm._rows.spool import Spool, spooled
from daskelm._validation.roles import Roles
from daskelm._validation.splitters import segments

# Sampled rows, held-out ones, and the columns of those with their groups or lots, and offsets.
Drawn = tuple[tuple[Coded, Coded, Matrix, Ints | None, Floats | None], ...]


@dataclass(frozen=True)
class Coder:
    layer: Layer
    axes: tuple[Axis, ...]
    start: Start
    roles: Roles

    @contextmanager
    def read(self, rows: Rows) -> Iterator[tuple[Spool | None, Coded, Coded, Block]]:
        """The spool, unless all rows were drawn; the sample; the held-out rows; their columns."""
        with ExitStack() as stack:
            if self.roles.shares.in_memory:
                spool, drawn = None, replace(rows, saving="never").reduce("encode", _drawn, self)
            else:
                spool, drawn = stack.enter_context(spooled(rows, "encode", _coded, self))
            sample, held = (Coded.concatenate([own[part] for own in drawn]) for part in (0, 1))
            X = stack_rows([own[2] for own in drawn])
            units = [own[3] for own in drawn if own[3] is not None]
            judges = Block(X, extra={"unit": np.concatenate(units)} if units else {})
            if offsets := [own[4] for own in drawn if own[4] is not None]:
                judges = judges.with_extra("offset", np.concatenate(offsets))
            del drawn
            if not (len(sample) and len(held)):
                raise UserError("Tiles need rows to train on and rows to hold out.")
            yield spool, sample, held, judges

    def code(self, block: Block) -> tuple[Coded, Drawn]:
        return _coded(block, self)


def _coded(block: Block, coder: Coder) -> tuple[Coded, Drawn]:
    block = coder.roles.assign(block).weighted()
    summarised, sampled, judges = coder.roles.draw(block)
    dense = coder.start.scores(block, coder.layer, summarised)
    Y, weights = np.ascontiguousarray(block.y.T), np.asarray(block.weights, float)
    rows = Coded(encode(coder.axes, block.X), dense, Y, weights, segments(block))
    units = block.extra.get("groups", block.extra.get("lot") if coder.roles.dependent else None)
    units = None if units is None else units[judges]
    offsets = take_rows(block.extra.get("offset"), judges)
    return rows, ((rows[sampled], rows[judges], block.X[judges], units, offsets),)


def _drawn(block: Block, coder: Coder) -> Drawn:
    return _coded(block, coder)[1]
