"""The stage that gives each column with a monotone constraint a piecewise linear curve."""

from itertools import pairwise

import numpy as np

from daskelm._data.columns.inputs import INPUT_MARGIN
from daskelm._data.records import record
from daskelm._terms.base import ZERO_PRIOR
from daskelm._terms.cost import Cost
from daskelm._terms.curves.term import MonotoneCurves
from daskelm._terms.stage import Addition, Stage, StageData, TableFacts

_MAX_PIECES = 24
_ROWS_PER_PIECE = 50
# The penalties, in rows. A straight line is nearly free, so a curve bends only where it must.
_LINE_PENALTY = 1e-3
_PIECE_PENALTY = 1.0


class CurveStage(Stage):
    """Adds `MonotoneCurves` to any model that has a constraint."""

    name = "Monotone curves"
    term_class = MonotoneCurves
    is_usual = False
    # fmt: off
    records = (
        record("monotone curves", MonotoneCurves, "columns", "starts", "ends", "weights",
               "penalties", posterior="precision"),
    )
    # fmt: on

    def cost(self, table: TableFacts) -> Cost:
        return Cost()

    def choose(self, data: StageData) -> Addition | None:
        """Give each column one ramp over its whole range, and one between each pair of knots."""
        n_pieces = int(np.clip(data.table.n_rows // _ROWS_PER_PIECE, 2, _MAX_PIECES))
        ramps = []
        for axis in data.axes:
            if axis.direction and axis.edges is not None and len(axis.edges):
                low, high = data.table.columns.ranges[:, axis.column]
                inner = np.quantile(axis.edges, np.arange(1, n_pieces) / n_pieces)
                margin = INPUT_MARGIN * (high - low)
                line = (low - margin, high + margin)[:: axis.direction]
                ramps.append((axis.column, *line, _LINE_PENALTY))
                for piece in pairwise(np.unique([low, *inner, high])[:: axis.direction]):
                    ramps.append((axis.column, *piece, _PIECE_PENALTY))
        if not ramps:
            return None
        columns, starts, ends, penalties = map(np.array, zip(*ramps, strict=True))
        penalties = np.r_[penalties, _LINE_PENALTY]
        curves = MonotoneCurves(columns, starts, ends, np.zeros(len(penalties)), penalties)
        return Addition(curves.solve(data.training, ZERO_PRIOR))


STAGE = CurveStage()
