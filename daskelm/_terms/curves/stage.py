"""The term of monotone curves, and the stage that adds it.

A model's score is a sum of *terms*, and a *stage* is the step of a fit that chooses one. The rows'
``base`` is their score from the other terms.

The user may demand that predictions only rise (direction 1) or only fall (-1) with a column. The
first term, a hidden layer of neurons, cannot promise that, and so does not read such a column. The
*tiles*, a term that is constant on the cells of grids, need many rows to follow a smooth effect. So
each such column also gets a curve, which is a sum of *ramps*. A ramp goes from -1/2 to 1/2 between
two values of the column, and its *rise* is what it is multiplied by.

Every term is also given ``X_in_range``, which is X with its values moved into the training range.
The curves ignore it, since their ramps are flat beyond their ends.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import lsq_linear

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import INPUT_MARGIN
from daskelm._data.records import record, require, require_floats, require_indices
from daskelm._math.arrays import Floats, Ints, Matrix, dense
from daskelm._terms.base import ZERO_PRIOR, Description, Prior, Term, weighted_derivatives
from daskelm._terms.rows import TrainingRows
from daskelm._terms.stage import Addition, Stage, StageData, n_curve_pieces

if TYPE_CHECKING:
    from daskelm._math.onnx_graph import Value

# These are the ridge penalties of a ramp over a column's whole range and of a ramp between two
# knots, in multiples of an average row's second derivative of the loss. A straight line is nearly
# free, so a curve bends only where it must.
_LINE_PENALTY = 1e-3
_PIECE_PENALTY = 1.0
_MAX_ROWS = 20_000  # About this many rows are enough to fit a few dozen weights.
_MAX_NEWTON_STEPS = 25


@dataclass(frozen=True)
class MonotoneCurves(Term):
    """Ramps with rises that are not negative, for one output. `Term` documents the methods.

    Attributes
    ----------
    columns, starts, ends : arrays of shape (n_ramps,)
        Each ramp's column, and the values between which it rises. For a falling column, the start
        is the larger one.
    weights : array of shape (n_ramps + 1,)
        The rises, and then a constant.
    penalties, precision : arrays of shape (n_ramps + 1,) and (n_ramps + 1, n_ramps + 1)
        The weights' ridge penalties, in the units of `_LINE_PENALTY`, and their posterior
        precision, which is the prior of an update with new rows.
    """

    columns: Ints
    starts: Floats
    ends: Floats
    weights: Floats
    penalties: Floats
    precision: Floats | None = None

    def _features(self, X: Matrix) -> Floats:
        """Return the ramps, on which a missing value is half way, and then a column of ones."""
        ramps = ((dense(X[:, self.columns]) - self.starts) / (self.ends - self.starts)).clip(0, 1)
        return np.column_stack([np.nan_to_num(ramps - 0.5), np.ones(len(ramps))])

    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        return self._features(X) @ self.weights[:, None]

    def solve(self, rows: TrainingRows, prior: Prior) -> "MonotoneCurves":
        """Take Newton steps on a sample, each of which solves a bounded least-squares problem.

        In an update, the prior ``keeps_weights``: it is the posterior of the earlier rows.
        Otherwise it is the ridge penalty around zero.
        """
        sample = rows.sample[:: max(len(rows.sample) // _MAX_ROWS, 1)]
        F, row_weights = self._features(sample.X), sample.weights * rows.n_rows / len(sample)
        weights = prior_mean = self.weights if prior.keeps_weights else np.zeros(F.shape[1])
        prior_precision = self.precision if prior.keeps_weights else None
        bounds = np.r_[np.zeros(len(self.columns)), -np.inf], np.inf
        for _ in range(_MAX_NEWTON_STEPS):
            scores = sample.base + F @ weights[:, None]
            # Curvatures are raised where the loss is so flat that a Newton step would go too far.
            gradients, curvatures = weighted_derivatives(
                rows.loss, scores, sample.y, row_weights, limit_steps=True
            )
            if prior_precision is None:
                prior_precision = np.diag(self.penalties * curvatures.sum() / rows.n_rows)
            precision = prior_precision + F.T @ (curvatures * F)
            gradient = gradients[:, 0] @ F + prior_precision @ (weights - prior_mean)
            upper = cholesky(precision)
            target = upper @ weights - solve_triangular(upper, gradient, trans="T")
            unit = np.abs(target).max() or 1.0  # The solver's tolerances are absolute.
            solution = lsq_linear(upper / upper.max(), target / unit, bounds, "bvls").x
            previous, weights = weights, np.maximum(solution * unit / upper.max(), bounds[0])
            if np.abs(weights - previous).max() <= rows.tol * np.abs(weights).max():
                break
        return replace(self, weights=weights, precision=precision)

    def scaled(self, factors: Floats) -> "MonotoneCurves":
        return replace(self, weights=self.weights * factors)

    def to_onnx(self, X: "Value", X_in_range: "Value") -> "Value":
        values = X.take(self.columns)
        ramps = ((values - self.starts) / (self.ends - self.starts)).clip(0.0, 1.0) - 0.5
        return values.apply("IsNaN").choose(0.0, ramps) @ self.weights[:-1, None] + self.weights[-1]

    @property
    def column_shares(self) -> dict[int, float]:
        """The columns that the term reads, each with an equal share of its importance."""
        columns = set(self.columns.tolist())
        return dict.fromkeys(columns, 1 / len(columns))

    def is_monotone(self, directions: Mapping[int, int]) -> bool:
        wanted = [directions.get(column, 0) for column in self.columns.tolist()]
        return bool((self.weights[:-1] * (self.ends - self.starts) * wanted >= 0).all())

    def check(self, n_columns: int, n_outputs: int) -> None:
        n_ramps = len(self.columns)
        require_indices(self.columns, n_columns)
        require_floats(np.array([self.starts, self.ends]), 2, n_ramps)
        require_floats(np.array([self.weights, self.penalties]), 2, n_ramps + 1)
        if self.precision is not None:
            require_floats(self.precision, n_ramps + 1, n_ramps + 1)
        require(n_outputs == 1 and (self.starts != self.ends).all())

    def describe(self, columns: Columns) -> Description:
        names = ", ".join(map(columns.name, sorted(self.column_shares)))
        n_nonzero = int(np.count_nonzero(self.weights))
        return Description(CurveStage.name, f"of {names}", len(self.weights), n_nonzero)


class CurveStage(Stage):
    """Adds `MonotoneCurves` to any model that has a constraint."""

    name = "Monotone curves"
    is_usual = False  # So a model's summary does not list it among the terms that were left out.
    # This gives the term's tag in a model file, and the attributes that are stored.
    # fmt: off
    records = (
        record("monotone curves", MonotoneCurves, "columns", "starts", "ends", "weights",
               "penalties", posterior="precision"),
    )
    # fmt: on

    def choose(self, data: StageData) -> Addition | None:
        """Give each constrained column a ramp over its whole range, and one between each two knots.

        Each of ``data.axes`` is a binning of one column. A numeric column's bin ``edges`` follow
        its sampled values, and the knots are quantiles of those edges.
        """
        n_pieces = n_curve_pieces(data.table.n_rows)
        ramps = []
        for axis in data.axes:
            if axis.direction and axis.edges is not None and len(axis.edges):
                low, high = data.table.columns.ranges[:, axis.column]
                inner = np.quantile(axis.edges, np.arange(1, n_pieces) / n_pieces)
                # This one straight ramp goes on a little beyond the range, to extrapolate.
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
