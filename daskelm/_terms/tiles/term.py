"""The term of tile neurons, which is one of the parts whose scores add up to a model's.

A *tiling* cuts a few columns into a grid, whose cells are its *tiles*. Each tile is a neuron that
is 1 for the rows inside it, so a row lights one tile in each tiling, and its score is the sum of
those tiles' weights. Many tilings with different grids add up to a fine, smooth function.

An *axis* turns one column into small whole numbers, called *codes*. A tiling has a *cut* for each
axis that it uses, which is (axis, scale, offset, stride) and is unused if the scale is zero::

    tile = sum(((code[axis] * scale + offset) >> SHIFT) * stride) & mask

``X`` has shape (n_rows, n_columns). ``X_in_range`` is a copy in which values outside the training
range are replaced by values inside it.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from daskelm._data.codes.axes import Axis, check_axes, encode
from daskelm._data.columns.columns import Columns
from daskelm._data.records import require, require_floats, require_indices
from daskelm._math.arrays import FLOAT_BYTES, Bools, Floats, Ints, Matrix
from daskelm._math.shapley import shapley
from daskelm._terms.base import Description, NewValues, Prior, SolverReport, Term
from daskelm._terms.cost import Cost
from daskelm._terms.rows import TrainingRows
from daskelm._terms.tiles import budget, growth, solve
from daskelm._terms.tiles.kernels import AXIS, SCALE, SHIFT
from daskelm._terms.tiles.solve import TilePosterior
from daskelm._terms.tiles.tilings import Tilings

if TYPE_CHECKING:
    from daskelm._math.onnx_graph import Value


@dataclass(frozen=True)
class Tiles(Term):
    """Fitted tilings and their weights.

    Attributes
    ----------
    axes
        How columns become the codes that the tilings cut.
    weights : float32 array of shape (n_outputs, n_tiles)
        In multiples of ``unit``, so that targets of any size fit into float32.
    posterior
        The penalties and each weight's precision, which are the prior of an update with new rows. A
        model for prediction alone lacks them.
    follows_common_changes
        Whether an update of this term can follow a change that all rows share.
    learns_unseen_levels
        Whether a fit also trains the tiles of the code that stands for unknown categories.
    """

    axes: tuple[Axis, ...]
    tilings: Tilings
    weights: Floats
    unit: float
    posterior: TilePosterior | None = None
    solver: SolverReport | None = None

    follows_common_changes = True
    learns_unseen_levels: ClassVar[bool] = True

    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        return self.unit * self.tilings.scores(encode(self.axes, X, X_in_range), self.weights).T

    def solve(self, rows: TrainingRows, prior: Prior) -> Self:
        """Return the same tilings with the weights for these rows.

        If the prior ``keeps_weights``, this is an update, whose prior is the present posterior.
        Otherwise it is a ridge fit. The client keeps a ``kept_share`` of the coded rows in memory,
        and their ``spool`` caches all of them for further passes.
        """
        assert self.posterior
        tilings = self.tilings.constrained(self.axes, rows.columns.monotone)
        if prior.keeps_weights:
            with rows.coded(self.axes) as coded:
                weights, posterior = solve.with_prior(
                    coded.spool, rows, tilings, self._full_weights(), self.posterior
                )
            return type(self)(
                self.axes, tilings, *solve.as_float32(weights), posterior, self.solver
            )
        penalties = self.posterior.penalties[0]
        kept_share = budget.kept_share(rows.n_rows, len(self.axes), len(self.weights))
        with rows.coded(self.axes, kept_share) as coded:
            unseen_axes = self.axes if self.learns_unseen_levels else ()
            is_warm = prior.warm_start and not coded.spool.in_memory
            start = (self.weights, self.unit) if is_warm else None
            solution = solve.from_zero(coded, rows, tilings, penalties, unseen_axes, start)
        return type(self)(self.axes, tilings, *solution)

    def grown(self, new: NewValues) -> "Tiles":
        return growth.grown(self, new)

    def scaled(self, factors: Floats) -> Self:
        weights, unit = solve.as_float32(self._full_weights() * factors[:, None])
        return replace(self, weights=weights, unit=unit)

    def for_prediction(self) -> Self:
        return replace(self, posterior=None)

    def update_cost(self, n_outputs: int) -> Cost:
        n_passes = solve.max_update_passes(self.weights.size)
        return Cost(
            passes=1 + n_passes,
            client_bytes=FLOAT_BYTES * self.weights.size,
            coded_passes=n_passes,
            look_ups=2 * n_passes * len(self.tilings) * n_outputs,
        )

    def contributions(self, X: Floats, X_in_range: Floats, reference: Floats) -> Floats:
        """Return exact Shapley values, which are cheap since a tiling reads only a few columns.

        They have shape (n_rows, n_outputs, n_columns), and are relative to the ``reference`` row.
        """
        codes = encode(self.axes, X, X_in_range)
        reference_codes = encode(self.axes, reference[None])
        shares = np.zeros((len(X), len(self.weights), len(reference)))
        for columns, members in self._tilings_by_columns.items():
            scores = partial(self._coalition_scores, columns, members, codes, reference_codes)
            values = self.unit * shapley(scores, len(columns))
            shares[:, :, columns] += np.moveaxis(values, 0, -1)
        return shares

    @cached_property
    def _tilings_by_columns(self) -> dict[tuple[int, ...], list[int]]:
        """Return the indices of the tilings that read each set of columns."""
        by_columns = defaultdict(list)
        for index, cuts in enumerate(self.tilings.cuts.tolist()):
            if columns := {self.axes[axis].column for axis, scale, *_ in cuts if scale}:
                by_columns[tuple(sorted(columns))].append(index)
        return by_columns

    def _coalition_scores(
        self,
        columns: tuple[int, ...],
        members: list[int],
        codes: Ints,
        reference_codes: Ints,
        coalitions: Bools,
    ) -> Floats:
        """Return the scores of some tilings, of shape (n_coalitions, n_rows, n_outputs).

        ``members`` are the indices of the tilings, which all read exactly these ``columns``. Each
        row of the mask ``coalitions`` says which of the columns keep a row's own codes. The other
        columns take the codes of the reference row.
        """
        # The tilings are renumbered to take only their own axes.
        cuts = self.tilings.cuts[members]
        axes, cuts[..., AXIS] = np.unique(cuts[..., AXIS], return_inverse=True)
        tilings = Tilings(cuts, self.tilings.masks[members], self.tilings.starts[[*members, -1]])
        # An axis takes the row's code if its column is in the coalition.
        reads_column = np.equal.outer([self.axes[index].column for index in axes], columns)
        from_row = reads_column @ coalitions.T
        mixed = np.where(from_row[..., None], codes[axes, None], reference_codes[axes, None])
        scores = tilings.scores(mixed.reshape(len(axes), -1), self.weights)
        return scores.T.reshape(len(coalitions), codes.shape[1], -1)

    def to_onnx(self, X: "Value", X_in_range: "Value") -> "Value":
        """Return `scores` as a tensor of an ONNX graph.

        The graph has 64-bit integers, so its products do not wrap around as the 32-bit ones of
        `scores` do. The masks then keep only the low bits, in which the two agree.
        """
        from daskelm._data.codes.onnx import axis_codes

        # Axes that rank values into bins have ``edges``, and go before those of categories.
        ranked_first = np.argsort([axis.edges is None for axis in self.axes], kind="stable")
        codes = axis_codes(X, X_in_range, [self.axes[index] for index in ranked_first])
        axis, scale, offset, stride = self.tilings.cuts.astype(np.int64).T
        bins = (codes.take(ranked_first.argsort()[axis]) * scale + offset) / 2**SHIFT
        tiles = (bins * stride).sum(1).apply("BitwiseAnd", self.tilings.masks.astype(np.int64))
        weights = (tiles + self.tilings.starts[:-1]).pick(self.weights.T)
        return weights.astype(float).sum(1) * self.unit

    @property
    def column_shares(self) -> dict[int, float]:
        axis, scale = self.tilings.cuts[..., AXIS], self.tilings.cuts[..., SCALE]
        n_cuts = Counter(self.axes[index].column for index in axis[scale > 0].tolist())
        return {column: count / n_cuts.total() for column, count in n_cuts.items()}

    @property
    def coded_axes(self) -> tuple[Axis, ...]:
        return self.axes

    def is_monotone(self, directions: Mapping[int, int]) -> bool:
        if any(axis.column in directions and axis.part != "value" for axis in self.axes):
            return False
        return self.tilings.constrained(self.axes, directions).is_monotone(self.weights.ravel())

    def check(self, n_columns: int, n_outputs: int) -> None:
        check_axes(self.axes, n_columns)
        self.tilings.check(self.axes)
        require_floats(self.weights, n_outputs, self.tilings.n_tiles)
        if posterior := self.posterior:
            require_floats(posterior.overlap, len(self.tilings))
            require_floats(posterior.penalties, n_outputs, len(self.tilings))
            require((posterior.penalties > 0).all() and posterior.precision.dtype == np.uint8)
            require(posterior.precision.shape == self.weights.shape)
            require_indices([posterior.n_fitted_axes], len(self.axes) + 1)
            require_indices(posterior.crowded_columns, n_columns)

    def describe(self, columns: Columns) -> Description:
        """Say how many tiles there are, and which columns' new values found no room."""
        n_tilings, n_tiles = len(self.tilings), self.tilings.n_tiles
        reasons: tuple[str, ...] = ()
        if self.posterior and self.posterior.crowded_columns:
            names = [repr(columns.name(column)) for column in self.posterior.crowded_columns]
            reasons = (f"the tiles have no room for new values of {', '.join(names)}",)
        return Description(
            name="Tile neurons",
            text=f"{n_tiles:,} in {n_tilings:,} tilings",
            n_weights=self.weights.size,
            n_nonzero_weights=int(np.count_nonzero(self.weights)),
            counts={"tilings": n_tilings, "tiles": n_tiles},
            reasons_to_refit=reasons,
            solver=self.solver,
        )

    def _full_weights(self) -> Floats:
        return np.multiply(self.weights, self.unit, dtype=float)
