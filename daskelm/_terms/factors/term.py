"""The term of factor neurons: a factorisation machine over the levels of a few columns.

Each level has an *effect*, which is added to the score. The levels of *linked* columns also have a
short vector each, and the score gains the dot products of a row's linked vectors. So the term can
predict for a pair of levels, such as a user and an item, that were never seen together.

A *term* is one of the parts whose scores add up to a model's. An *axis* turns one column into whole
numbers, called *codes*, each of which counts as a level here. The codes are a category's levels if
the axis has no ``edges``, and otherwise bins. A level's *entries* are its effect and vector, and
their number is the ``width``. A *sweep* solves each axis once, with the others held fixed. An
*update* trains the fitted term further on new rows.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from daskelm._data.codes.axes import Axis, check_axes, encode
from daskelm._data.codes.identifiers import MAX_RANKED_INTEGERS
from daskelm._data.codes.precision import packed, unpacked
from daskelm._data.columns.columns import Columns
from daskelm._data.records import require, require_floats, require_indices
from daskelm._data.scan.tally import MAX_LEVELS
from daskelm._math.arrays import FLOAT_BYTES, Floats, Ints, Matrix
from daskelm._terms.base import Description, NewValues, Prior, Term
from daskelm._terms.cost import Cost
from daskelm._terms.factors import sweeps
from daskelm._terms.factors.rows import FactorRows, factor_rows
from daskelm._terms.factors.sweeps import AxisStep, FactorProblem, FactorState, LevelPrior, Link
from daskelm._terms.factors.tune import FactorTrial
from daskelm._terms.rows import TrainingRows

if TYPE_CHECKING:
    from daskelm._math.onnx_graph import Value

# This many sweeps are made from nearly the right weights. In an update, the second sweep lets a new
# level learn from linked levels that were new too.
FURTHER_SWEEPS = 2
USUAL_SWEEPS = 12  # This many are made from random vectors.


@dataclass(frozen=True)
class FactorPosterior:
    """A diagonal approximation of the posterior of the effects and vectors.

    Attributes
    ----------
    penalties
        For each axis, the ridge penalty, which is the precision of a level without rows, of shape
        (n_outputs, width).
    precisions
        For each axis, each entry's precision divided by its penalty, `packed` into a byte.
    curvature, noise : arrays of shape (n_outputs,)
        The loss's second derivative and the variance of the error, for an average row.
    """

    penalties: tuple[Floats, ...]
    precisions: tuple[Ints, ...]
    curvature: Floats
    noise: Floats


@dataclass(frozen=True)
class Factors(Term):
    """Scores ``unit * (the effects of a row's levels + the products of its linked vectors)``.

    Attributes
    ----------
    tables
        For each axis, a float32 array of shape (n_codes, n_outputs, width): the effect, and then
        the vector if the axis is linked.
    links
        The pairs of axes whose vectors are multiplied.
    unit : array of shape (n_outputs,)
        The factor from the tables' scale to that of the model's scores.
    posterior
        The prior of an update, which a model for prediction alone lacks.
    trial
        During a fit, the solver's state, from which it can go on with more rows. It is not stored.
    """

    axes: tuple[Axis, ...]
    tables: tuple[Floats, ...]
    links: tuple[Link, ...]
    unit: Floats
    posterior: FactorPosterior | None = None
    trial: FactorTrial | None = None

    def __post_init__(self) -> None:
        # A file may hold its arrays in any layout, and the kernels read only this one.
        tables = tuple(np.ascontiguousarray(table, np.float32) for table in self.tables)
        object.__setattr__(self, "tables", tables)

    @classmethod
    def of(cls, axes: tuple[Axis, ...], trial: FactorTrial, problem: FactorProblem) -> "Factors":
        """Make the term from a solver's state, with the trial's ``scales`` multiplied in.

        One scale is for the effects. The other is for the products, so each vector takes its square
        root.
        """
        state, noise = trial.state, trial.noise
        effect_scale, product_scale = trial.scales
        tables, penalties, precisions = [], [], []
        for axis, table in enumerate(state.tables):
            scales = np.r_[effect_scale**2, np.full(table.shape[2] - 1, product_scale)]
            tables.append(table * np.sqrt(scales, dtype=np.float32))
            # The prior of the rarest levels suits new ones.
            prior_variance = state.prior_variances[axis][-1]
            penalties.append(noise[:, None] / prior_variance / scales)
            precisions.append(packed(prior_variance / state.variances[axis]))
        posterior = FactorPosterior(tuple(penalties), tuple(precisions), problem.curvature, noise)
        return cls(axes, tuple(tables), state.links, problem.unit, posterior, trial)

    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        codes = encode(self.axes, X, X_in_range)
        effects, products = sweeps.effects_and_products(self.tables, self.links, codes)
        return self.unit * (effects + products)

    def solve(self, rows: TrainingRows, prior: Prior) -> "Factors":
        """Return the term after further sweeps over these rows, or after a new start on them.

        If the prior ``keeps_weights``, this is an update. Otherwise the prior has mean zero.
        """
        assert self.posterior
        problem = FactorProblem(rows.loss, self.unit, self.posterior.curvature)
        # An update takes too few sweeps to repay shuffling the rows by level.
        with factor_rows(rows, self.axes, may_shuffle=not prior.keeps_weights) as pieces:
            if prior.keeps_weights:
                return self._updated(problem, pieces, rows.seed)
            assert self.trial, "Only a fit solves factors again."
            state, n_sweeps = self.trial.state, FURTHER_SWEEPS
            if not prior.warm_start:
                state = sweeps.warmed_up(problem, pieces, self.links, self.rank, rows.seed)
                n_sweeps = USUAL_SWEEPS
            for _ in range(n_sweeps):
                state = sweeps.sweep(state, problem, pieces, self.trial.noise)
        return Factors.of(self.axes, self.trial._replace(state=state), problem)

    def _updated(self, problem: FactorProblem, rows: FactorRows, seed: int) -> "Factors":
        """Solve each axis in turn, with the old tables and their precisions as the prior."""
        posterior = self.posterior
        assert posterior
        noise = posterior.noise[:, None]
        prior_variances = tuple(
            (noise / penalty / unpacked(precision)).astype(np.float32, order="C")
            for penalty, precision in zip(posterior.penalties, posterior.precisions, strict=True)
        )
        state = FactorState(self.links, self.tables, prior_variances, ())
        is_exact = problem.loss.quadratic and not self.links
        for _ in range(1 if is_exact else FURTHER_SWEEPS):
            # The axes with most levels go first, since most of what is new lies with them.
            for axis in reversed(range(len(self.axes))):
                # With bands of one level, each level has a prior of its own.
                prior = LevelPrior(self.tables[axis], prior_variances[axis], band_size=1)
                state, _ = AxisStep(state, axis, problem, posterior.noise).solve(rows, prior)
        precisions = tuple(
            packed(noise / variances / penalty, seed)
            for variances, penalty in zip(state.variances, posterior.penalties, strict=True)
        )
        posterior = replace(posterior, precisions=precisions)
        return replace(self, tables=state.tables, posterior=posterior)

    def grown(self, new: NewValues) -> "Factors":
        """Return the factors with entries of zero for the new codes of each axis."""
        assert self.posterior
        axes = tuple(
            new.growth.grown(axis, MAX_LEVELS if axis.edges is None else MAX_RANKED_INTEGERS)
            for axis in self.axes
        )

        def padded(tables: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
            return tuple(
                np.pad(table, [(0, axis.max_code + 1 - len(table)), (0, 0), (0, 0)])
                for table, axis in zip(tables, axes, strict=True)
            )

        posterior = replace(self.posterior, precisions=padded(self.posterior.precisions))
        return replace(self, axes=axes, tables=padded(self.tables), posterior=posterior)

    def scaled(self, factors: Floats) -> "Factors":
        return replace(self, unit=self.unit * factors)

    def without_fit_state(self) -> "Factors":
        return replace(self, trial=None)

    def for_prediction(self) -> "Factors":
        return replace(self, posterior=None, trial=None)

    def update_cost(self, n_outputs: int) -> Cost:
        n_passes = FURTHER_SWEEPS * len(self.axes)
        n_bytes = FLOAT_BYTES * sum(table.size for table in self.tables)
        return Cost(passes=1 + n_passes, client_bytes=n_bytes, coded_passes=n_passes)

    def to_onnx(self, X: "Value", X_in_range: "Value") -> "Value":
        from daskelm._data.codes.onnx import axis_codes

        entries = [
            axis_codes(X, X_in_range, [axis]).take(0).pick(table).astype(float)
            for axis, table in zip(self.axes, self.tables, strict=True)
        ]
        vector = np.arange(1, self.rank + 1)
        parts = [of_axis.take(0, axis=2) for of_axis in entries]
        parts += [(entries[a] * entries[b]).take(vector, axis=2).sum(2) for a, b in self.links]
        return sum(parts[1:], parts[0]) * self.unit

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        """The pairs of columns whose vectors are multiplied."""
        return tuple((self.axes[a].column, self.axes[b].column) for a, b in self.links)

    @property
    def rank(self) -> int:
        """The length of the vectors."""
        return max(table.shape[2] for table in self.tables) - 1

    @property
    def column_shares(self) -> dict[int, float]:
        columns = [axis.column for axis in self.axes]
        return {column: columns.count(column) / len(columns) for column in columns}

    @property
    def coded_axes(self) -> tuple[Axis, ...]:
        return self.axes

    def check(self, n_columns: int, n_outputs: int) -> None:
        """Require a table of the right shape for each axis, and a posterior that matches them."""
        check_axes(self.axes, n_columns)
        require_floats(self.unit, n_outputs)
        linked = [axis for a, b in self.links for axis in (a, b)]
        require_indices(linked, len(self.axes))
        for index, (axis, table) in enumerate(zip(self.axes, self.tables, strict=True)):
            require_floats(
                table, axis.max_code + 1, n_outputs, 1 + (self.rank if index in linked else 0)
            )
        if posterior := self.posterior:
            require_floats(np.array([posterior.curvature, posterior.noise]), 2, n_outputs)
            by_axis = zip(self.tables, posterior.precisions, posterior.penalties, strict=True)
            for table, precision, penalty in by_axis:
                require(precision.dtype == np.uint8 and precision.shape == table.shape)
                require_floats(penalty, *table.shape[1:])
                require((penalty > 0).all())

    def describe(self, columns: Columns) -> Description:
        """Name the pairs of columns that have vectors, and the columns that have only effects."""
        pairs = [f"{columns.name(a)} x {columns.name(b)}" for a, b in self.pairs]
        linked = {column for pair in self.pairs for column in pair}
        unlinked = [columns.name(column) for column in self.column_shares if column not in linked]
        texts = []
        if pairs:
            texts.append(f"rank {self.rank} for {', '.join(pairs)}")
        if unlinked:
            texts.append(f"an effect per level of {', '.join(unlinked)}")
        return Description(
            name="Factor neurons",
            text="; ".join(texts),
            n_weights=sum(table.size for table in self.tables),
            n_nonzero_weights=sum(int(np.count_nonzero(table)) for table in self.tables),
        )
