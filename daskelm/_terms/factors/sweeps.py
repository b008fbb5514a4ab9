"""Fitting a factorisation machine by alternating ridge regressions.

An *axis* is a column whose values are coded as levels 0, 1, 2 and so on. Each axis has a *table* of
shape (n_levels, n_outputs, width). Entry 0 of a level is its *effect*, and any further entries are
its *vector*. A row's score is the sum of its levels' effects, plus the dot products of its vectors
on each pair of *linked* axes. With the other tables held fixed, each level's entries are a small
ridge regression on its rows. A *sweep* solves each axis in turn, by a pass over the rows for each.

A vector that few rows support is uncertain. Its variance adds to the penalty of the vectors with
which it is multiplied, as in variational Bayes. So one penalty suits common and rare levels alike.

Rows come as `Coded` *pieces*, which a ``spool`` caches between passes. They hold their levels as
``codes``, and their score from the rest of the model as ``base``. A *curvature* is a second
derivative of the loss, and serves as a row's *weight* in the regressions. A level's *sums* are what
its regression needs of its rows: the right-hand side, the Gram matrix and the inputs' variances.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskelm._data.codes.axes import MAX_TILE_CODES
from daskelm._data.codes.coded import Coded
from daskelm._data.rows.block import Parts
from daskelm._data.rows.runtime import on_threads
from daskelm._math.arrays import Bools, Floats, Ints, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.base import BATCH_SCORES, weighted_derivatives
from daskelm._terms.factors import kernels
from daskelm._terms.factors.rows import FactorRows

MAX_SUMS_BYTES = 2**27  # This limits one task's sums. An axis with more levels takes more passes.
_BATCH_LEVELS = 1024  # The sums of this many levels stay in the cache.
WARM_SWEEPS = 3  # This many sweeps turn random vectors towards the strongest patterns.
_INITIAL_VARIANCE = 0.1  # This is the prior variance of any entry, relative to the rows' noise.
# These limits keep the regressions well posed.
_MIN_VARIANCE = 1e-8
_MAX_VARIANCE = 1e4
_MIN_DEGREES_OF_FREEDOM = 1e-3
_WHITENING_JITTER = 1e-6  # An axis may have fewer levels than its vectors have entries.
_MAX_SCORE_CHANGE = 1.0  # In a logarithm or in log odds, a longer Newton step misleads.
_SOFTMAX_STEP_SIZE = 2 / 3  # Two classes that each take a whole step move twice too far apart.

# This is some levels, their entries, the entries' variances, and the total weight of their rows.
SolvedLevels = tuple[Ints, Floats, Floats, Floats]
Link = tuple[int, int]  # These are the indices of two axes whose vectors are multiplied.


def effects_and_products(
    tables: Sequence[Floats], links: Sequence[Link], codes: Ints
) -> tuple[Floats, Floats]:
    """Return the two parts of the rows' scores, each of shape (n_rows, n_outputs).

    ``codes`` has each row's level on each axis, with shape (n_axes, n_rows).
    """
    effects, products = np.zeros((2, codes.shape[1], tables[0].shape[1]))
    for a, b in links:
        kernels.add_products(tables[a], codes[a], tables[b], codes[b], products)
    for table, levels in zip(tables, codes, strict=True):
        kernels.add_effects(table, levels, effects)
    return effects, products


@dataclass(frozen=True)
class FactorProblem:
    """The loss, rescaled so that an average row has a curvature of 1 and a noise of about 1.

    Attributes
    ----------
    unit : array of shape (n_outputs,)
        The factor by which the tables' scores are multiplied before they are added to the rows'.
    curvature : array of shape (n_outputs,)
        The loss's curvature for an average row, with its weight.
    """

    loss: Loss
    unit: Floats
    curvature: Floats

    def derivatives(self, rows: Coded, factor_scores: Floats) -> tuple[Floats, Floats]:
        """Return the rows' weighted gradients and curvatures, given the tables' scores.

        All three have shape (n_rows, n_outputs).
        """
        scores = rows.base.T + self.unit * factor_scores
        gradients, curvatures = weighted_derivatives(self.loss, scores, rows.Y.T, rows.weights)
        return gradients / (self.curvature * self.unit), curvatures / self.curvature

    def noise(self, rows: Coded, factor_scores: Floats) -> Floats:
        """Return the variance of the rows' errors, for each output."""
        gradients, curvatures = self.derivatives(rows, factor_scores)
        noise = (gradients**2).sum(axis=0) / curvatures.sum(axis=0)
        return noise.clip(_MIN_VARIANCE, _MAX_VARIANCE)


@dataclass(frozen=True)
class FactorState:
    """What the solver knows between sweeps. The last three fields have an array for each axis.

    Attributes
    ----------
    tables, variances : float32 arrays of shape (n_levels, n_outputs, width)
        The entries, and the posterior variance of each.
    prior_variances : arrays of shape (n_bands, n_outputs, width)
        The variance of each entry among the levels of each of the `_bands`.
    """

    links: tuple[Link, ...]
    tables: tuple[Floats, ...]
    variances: tuple[Floats, ...]
    prior_variances: tuple[Floats, ...]

    def prior(self, axis: int) -> "LevelPrior":
        """Return an axis's prior during a fit, whose mean is zero."""
        variances = self.prior_variances[axis].astype(np.float32)
        return LevelPrior(np.zeros_like(variances), variances, MAX_TILE_CODES)

    def with_dimensions(self, is_kept: Bools) -> "FactorState":
        """Return the state with only some of the vectors' dimensions."""
        kept_entries = np.r_[True, is_kept]
        tables, variances, prior_variances = (
            tuple(array.compress(kept_entries[: array.shape[-1]], axis=-1) for array in arrays)
            for arrays in (self.tables, self.variances, self.prior_variances)
        )
        return FactorState(self.links if is_kept.any() else (), tables, variances, prior_variances)


@dataclass(frozen=True)
class LevelPrior:
    """A normal prior on the entries of one axis, which is the same within each band of levels.

    Attributes
    ----------
    means, variances : float32 arrays of shape (n_bands, n_outputs, width)
    band_size
        The number of consecutive levels in a band. The last band takes all that are left.
    """

    means: Floats
    variances: Floats
    band_size: int

    def of_levels(self, levels: Ints) -> tuple[Floats, Floats]:
        """Return copies of these levels' means and variances."""
        bands = np.minimum(levels // self.band_size, len(self.means) - 1)
        return self.means.take(bands, axis=0), self.variances.take(bands, axis=0)


def warmed_up(
    problem: FactorProblem, rows: FactorRows, links: tuple[Link, ...], rank: int, seed: int
) -> FactorState:
    """Return a first state, with vectors of length ``rank`` for the linked axes.

    Subspace iteration turns random vectors towards the strongest patterns. After each step but the
    last, the new vectors are whitened back to their full size. Otherwise the penalties would shrink
    them before they had found any pattern.
    """
    rng, noise = np.random.default_rng(seed), np.ones_like(problem.unit)
    tables, prior_variances = [], []
    for axis, size in enumerate(rows.n_levels):
        shape = len(noise), 1 + rank if any(axis in link for link in links) else 1
        table = rng.normal(0, _INITIAL_VARIANCE**0.5, (size, *shape)).astype(np.float32)
        table[..., 0] = 0
        tables.append(table)
        prior_variances.append(np.full((len(_bands(size)), *shape), _INITIAL_VARIANCE))
    state = FactorState(
        links, tuple(tables), tuple(map(np.zeros_like, tables)), tuple(prior_variances)
    )

    axes = list(range(len(tables))) * (WARM_SWEEPS if links else 1)
    for n_steps, axis in enumerate(axes, start=1):
        state.tables[axis][..., 1:] = 0  # These vectors are found anew from the linked axes.
        step = AxisStep(state, axis, problem, noise, is_warm_up=True)
        state, level_weights = step.solve(rows, state.prior(axis))
        if n_steps < len(axes):
            for output, weights in enumerate(level_weights.T):
                _whiten(state.tables[axis][:, output, 1:], weights)
    return state


def sweep(
    state: FactorState,
    problem: FactorProblem,
    rows: FactorRows,
    noise: Floats,
    relaxation: float = 1.0,
) -> FactorState:
    """Return the state after each axis has been solved once, and has had its prior estimated."""
    for axis in range(len(state.tables)):
        step = AxisStep(state, axis, problem, noise, relaxation=relaxation)
        state, _ = step.solve(rows, state.prior(axis))
        prior_variances = _replaced(state.prior_variances, axis, _estimate_prior(state, axis))
        state = replace(state, prior_variances=prior_variances)
    return state


def _bands(n_levels: int) -> list[slice]:
    """Return the ranges of levels whose effects share a prior variance.

    Levels are sorted commonest first. The model's *tiles*, which are look-up tables on grids, tell
    only the first `MAX_TILE_CODES` levels apart. If tiles were fitted before, little is left of
    those levels' effects, while the rarer levels have their whole effects left.
    """
    common = slice(0, MAX_TILE_CODES)
    return [common, slice(MAX_TILE_CODES, n_levels)] if n_levels > MAX_TILE_CODES else [common]


def _estimate_prior(state: FactorState, axis: int) -> Floats:
    """Return the prior variances of an axis by MacKay's rule, which maximises the evidence.

    That is the entries' sum of squares over the number of them that the rows have determined.
    """
    old_prior = state.prior_variances[axis]
    squares, degrees_of_freedom = both = np.empty((2, *old_prior.shape))
    for band, levels in enumerate(_bands(len(state.tables[axis]))):
        entries = state.tables[axis][levels]
        squares[band] = np.einsum("ijk,ijk->jk", entries, entries, dtype=float)
        undetermined = state.variances[axis][levels].sum(axis=0, dtype=float) / old_prior[band]
        degrees_of_freedom[band] = len(entries) - undetermined
    both[..., 1:] = both[..., 1:].sum(axis=1, keepdims=True)  # Vectors are alike in all bands.
    prior = squares / degrees_of_freedom.clip(_MIN_DEGREES_OF_FREEDOM)
    return prior.clip(_MIN_VARIANCE, _MAX_VARIANCE)


@dataclass(frozen=True)
class AxisStep:
    """A Newton step for the levels of one axis, with the other axes held fixed.

    Attributes
    ----------
    noise : array of shape (n_outputs,)
        The variance of the rows' errors.
    is_warm_up
        Whether the vectors are still random or whitened, so that their products and their variances
        do not count.
    relaxation
        The factor on the step's length.
    """

    state: FactorState
    axis: int
    problem: FactorProblem
    noise: Floats
    is_warm_up: bool = False
    relaxation: float = 1.0

    def solve(self, rows: FactorRows, prior: LevelPrior) -> tuple[FactorState, Floats]:
        """Return the state after the step, and the total weight of each level and output."""
        state, axis = self.state, self.axis
        # A level without rows is left with its prior.
        table, variances = prior.of_levels(np.arange(len(state.tables[axis])))
        level_weights = np.zeros(table.shape[:2])

        def store(solved: Iterable[SolvedLevels]) -> None:
            for levels, *values in solved:
                table[levels], variances[levels], level_weights[levels] = values

        def solve_and_store(start: int, sums: Floats) -> None:
            with_rows = np.flatnonzero(self._weights(sums).any(axis=1))
            batches = [with_rows[batch] for batch in spans(len(with_rows), _BATCH_LEVELS)]
            store(on_threads(lambda at: self.solved(start + at, sums[at], prior), batches))

        reduce = partial(rows.spool.reduce, "factors")
        if axis == rows.partitioned_axis:
            shared_sums, solved = reduce(_solve_pieces, self, prior, rows.n_shared).items
            store(solved)
            solve_and_store(0, shared_sums)
        else:
            for levels in spans(len(table), MAX_SUMS_BYTES // self.zero_sums(1).nbytes):
                solve_and_store(levels.start, reduce(_level_sums, self, levels))
        state = replace(
            state,
            tables=_replaced(state.tables, axis, table),
            variances=_replaced(state.variances, axis, variances),
        )
        return state, level_weights

    def zero_sums(self, n_levels: int) -> Floats:
        """Return zeros for the sums of ``n_levels`` levels, in the layout that `kernels` gives."""
        _, n_outputs, width = self.state.tables[self.axis].shape
        return np.zeros((n_levels, n_outputs, kernels.n_sums(width)))

    def _weights(self, sums: Floats) -> Floats:
        """Return the total weight of each level's rows, of shape (n_levels, n_outputs)."""
        return sums[..., self.state.tables[self.axis].shape[2]].copy()

    def add_rows(self, sums: Floats, places: Ints, piece: Coded) -> None:
        """Add each row ``i`` of the piece to ``sums[places[i]]``, the sums of its level."""
        state = self.state
        links = () if self.is_warm_up else state.links
        for batch in spans(len(piece), BATCH_SCORES // len(piece.Y)):
            rows = piece.run(batch)
            effects, products = effects_and_products(state.tables, links, rows.codes)
            gradients, curvatures = self.problem.derivatives(rows, effects + products)
            input_table, input_variances, input_levels = self._inputs(rows.codes)
            kernels.accumulate(
                places[batch],
                input_table,
                input_variances,
                input_levels,
                not self.is_warm_up,
                np.ascontiguousarray(gradients),
                np.ascontiguousarray(curvatures),
                sums,
            )

    def _inputs(self, codes: Ints) -> tuple[Floats, Floats, Ints]:
        """Return a table of inputs, a table of their variances, and each row's index into both.

        A row's inputs are the sum of its vectors on the *partners*, the axes that are linked to
        this one.
        """
        state, axis = self.state, self.axis
        partners = [b if a == axis else a for a, b in state.links if axis in (a, b)]
        if len(partners) == 1:  # This is usual, and needs no copy.
            (partner,) = partners
            return state.tables[partner], state.variances[partner], codes[partner]
        n_rows = codes.shape[1]
        inputs, variances = np.zeros((2, n_rows, *state.tables[axis].shape[1:]), np.float32)
        for partner in partners:
            inputs += state.tables[partner].take(codes[partner], axis=0)
            variances += state.variances[partner].take(codes[partner], axis=0)
        return inputs, variances, np.arange(n_rows, dtype=np.uint32)

    def solved(self, levels: Ints, sums: Floats, prior: LevelPrior) -> SolvedLevels:
        """Return these levels after the step, given their sums."""
        loss, unit, noise = self.problem.loss, self.problem.unit, self.noise[:, None]
        max_changes = (np.inf if loss.quadratic else _MAX_SCORE_CHANGE) / unit
        step_size = self.relaxation * (_SOFTMAX_STEP_SIZE if loss.is_softmax(len(unit)) else 1)
        entries = self.state.tables[self.axis][levels].astype(float)
        prior_means, prior_variances = prior.of_levels(levels)
        variances = np.empty_like(entries)
        kernels.solve(
            sums, noise / prior_variances, prior_means, max_changes, step_size, entries, variances
        )
        variances *= noise
        return levels, entries.astype(np.float32), variances.astype(np.float32), self._weights(sums)


def _level_sums(pieces: Iterable[Coded], step: AxisStep, levels: slice) -> Floats:
    """Return the sums of this range of the step's levels."""
    sums = step.zero_sums(levels.stop - levels.start)
    for piece in pieces:
        if len(sums) < len(step.state.tables[step.axis]):
            codes = piece.codes[step.axis]
            piece = piece[(codes >= levels.start) & (codes < levels.stop)]
        step.add_rows(sums, piece.codes[step.axis] - np.uint32(levels.start), piece)
    return sums


def _solve_pieces(
    pieces: Iterable[Coded], step: AxisStep, prior: LevelPrior, n_shared: int
) -> Parts:
    """Return the sums of the shared levels, and a tuple of `SolvedLevels` for all others.

    The rows are partitioned by the step's axis, and each piece is sorted by it. The first
    ``n_shared`` levels are *shared*: they may have rows in any piece. Every other level has all its
    rows in one piece, and so can be solved here.
    """
    shared_sums, solved = step.zero_sums(n_shared), []
    for piece in pieces:
        codes = piece.codes[step.axis]
        first = np.searchsorted(codes, n_shared)
        step.add_rows(shared_sums, codes[:first], piece.run(slice(first)))
        starts = first + np.flatnonzero(np.diff(codes[first:], prepend=0))
        edges = np.r_[starts, len(codes)]
        batches = []
        for batch in spans(len(starts), _BATCH_LEVELS):
            levels, batch_edges = codes[starts[batch]], edges[batch.start : batch.stop + 1]
            places = np.repeat(np.arange(len(levels), dtype=np.uint32), np.diff(batch_edges))
            sums = step.zero_sums(len(levels))
            step.add_rows(sums, places, piece.run(slice(batch_edges[0], batch_edges[-1])))
            batches.append(step.solved(levels, sums, prior))
        if batches:
            solved.append(tuple(map(np.concatenate, zip(*batches, strict=True))))
    return Parts((shared_sums, tuple(solved)))


def _whiten(vectors: Floats, weights: Floats) -> None:
    """Make the dimensions of weighted vectors uncorrelated and of the initial size, in place."""
    batches = list(spans(len(vectors), _BATCH_LEVELS))  # They spare copies of a large table.
    grams = [vectors[batch].T @ (vectors[batch] * weights[batch, None]) for batch in batches]
    gram = np.sum(grams, axis=0) / (weights.sum() or 1)
    gram += (_WHITENING_JITTER * gram.trace() or 1) * np.eye(len(gram))
    whitening = np.linalg.inv(np.linalg.cholesky(gram / _INITIAL_VARIANCE)).T
    for batch in batches:
        vectors[batch] = vectors[batch] @ whitening


def _replaced(arrays: tuple[Floats, ...], index: int, array: Floats) -> tuple[Floats, ...]:
    return (*arrays[:index], array, *arrays[index + 1 :])
