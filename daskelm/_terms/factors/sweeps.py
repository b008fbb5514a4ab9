"""Alternating ridge regressions: with the other axes held fixed, each level has its own read-out.

A vector that few rows support is uncertain, and its variance adds to the penalty of the vectors
that it meets, as in message passing. So one penalty suits common levels and rare ones alike.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold
from operator import iadd
from typing import Any

import numpy as np

from daskelm._data.codes.axes import MOST_CODES
from daskelm._data.codes.coded import Coded
from daskelm._math.arrays import Bools, Floats, Ints, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.factors import kernels

SUMS_BYTES = 2**27  # of one task; an axis with more levels takes several passes
_FIRST_VARIANCE = 0.1  # of an effect or of a vector's entry, in units of the rows' noise
_VARIANCES = 1e-8, 1e4  # which keep the regressions well posed
_LONGEST_STEP = 1.0  # in a logarithm or log-odds, beyond which Newton's parabola misleads
_SOFTMAX_RATE = 2 / 3  # two classes that each take a whole step move twice too far apart

Reduce = Callable[..., Any]  # adds up ``kernel(pieces, *shared)`` over all coded rows


Link = tuple[int, int]  # two axes whose vectors are multiplied
BATCH_ROWS = 8192  # whose vectors stay in the cache


def parts(tables: Sequence[Floats], links: Sequence[Link], codes: Ints) -> tuple[Floats, Floats]:
    """Some rows' summed effects and their summed products, each with a column per output."""
    effects, products = np.zeros((2, codes.shape[1], tables[0].shape[1]))
    for rows in spans(codes.shape[1], BATCH_ROWS):
        effects[rows], products[rows] = parts_of(vectors_of(tables, codes[:, rows]), links)
    return effects, products


def vectors_of(tables: Sequence[Floats], codes: Ints) -> list[Floats]:
    return [table.take(own, axis=0) for table, own in zip(tables, codes, strict=True)]


def parts_of(vectors: Sequence[Floats], links: Sequence[Link]) -> tuple[Floats, Floats]:
    """As `parts`, from each axis's vectors of the rows."""
    effects, products = np.zeros((2, *vectors[0].shape[:2]))
    for own in vectors:
        effects += own[..., 0]
    for a, b in links:
        products += np.einsum("ijk,ijk->ij", vectors[a][..., 1:], vectors[b][..., 1:], dtype=float)
    return effects, products


@dataclass(frozen=True)
class FactorProblem:
    """The loss, in units in which a row's noise is about one."""

    loss: Loss
    unit: Floats  # of each output's scores
    curvature: Floats  # of an average row, with its weight

    def slopes(self, rows: Coded, added: Floats | float) -> tuple[Floats, Floats]:
        """The rows' weighted gradients and curvatures, with something added to their scores."""
        scores = rows.base.T + self.unit * added
        shares = rows.weights[:, None] / self.curvature
        gradient = self.loss(scores, rows.Y.T)[1] / self.unit
        curvature = np.broadcast_to(self.loss.curvature(scores, rows.Y.T), scores.shape)
        return shares * gradient, shares * curvature

    def step(
        self, sums: Floats, ridges: Floats, means: Floats, table: Floats, doubts: Floats
    ) -> None:
        """Give some levels a Newton step in place, as `kernels.solve` describes."""
        longest = (np.inf if self.loss.quadratic else _LONGEST_STEP) / self.unit
        rate = _SOFTMAX_RATE if self.loss.is_softmax(len(self.unit)) else 1.0
        kernels.solve(sums, ridges, means, longest, rate, table, doubts)

    def noise(self, rows: Coded, added: Floats | float) -> Floats:
        """The variance of the rows' errors, for each output."""
        gradient, curvature = self.slopes(rows, added)
        return ((gradient**2).sum(axis=0) / curvature.sum(axis=0)).clip(*_VARIANCES)


@dataclass(frozen=True)
class FactorState:
    """The tables of `Factors`; each entry's variance; and that among the levels of each band."""

    links: tuple[Link, ...]
    tables: tuple[Floats, ...]
    doubts: tuple[Floats, ...]
    spreads: tuple[Floats, ...]

    @classmethod
    def drawn(
        cls, sizes: list[int], links: tuple[Link, ...], n_outputs: int, rank: int, seed: int
    ) -> "FactorState":
        rng, linked = np.random.default_rng(seed), {axis for link in links for axis in link}
        shapes = [(n, n_outputs, 1 + rank * (axis in linked)) for axis, n in enumerate(sizes)]
        tables = tuple(rng.normal(0, _FIRST_VARIANCE**0.5, shape) for shape in shapes)
        for table in tables:
            table[..., 0] = 0
        spreads = tuple(np.full((len(_bands(n)), *rest), _FIRST_VARIANCE) for n, *rest in shapes)
        return cls(links, tables, tuple(map(np.zeros, shapes)), spreads)

    @property
    def rank(self) -> int:
        return max(table.shape[2] for table in self.tables) - 1

    def keeping(self, entries: Bools) -> "FactorState":
        """With only some of the vectors' entries."""
        kept = np.r_[True, entries]
        tables, doubts, spreads = (
            tuple(own.compress(kept[: own.shape[-1]], axis=-1) for own in arrays)
            for arrays in (self.tables, self.doubts, self.spreads)
        )
        return FactorState(self.links if entries.any() else (), tables, doubts, spreads)


def warm_up(
    state: FactorState, problem: FactorProblem, reduce: Reduce, n_sweeps: int
) -> FactorState:
    """Turn random vectors towards the strongest patterns, by subspace iteration.

    They are kept at full size meanwhile, or the penalties would shrink them before they found any.
    """
    n_axes, noise = len(state.tables), np.ones_like(problem.unit)
    for step in range(n_sweeps * n_axes):
        state, weights = _solved(state, step % n_axes, problem, reduce, noise, warming=True)
        if step < n_sweeps * n_axes - 1:
            for vectors, own in zip(
                state.tables[step % n_axes].swapaxes(0, 1), weights.T, strict=True
            ):
                _whiten(vectors[:, 1:], own)
    return state


def sweep(state: FactorState, problem: FactorProblem, reduce: Reduce, noise: Floats) -> FactorState:
    """Solve each axis once, and set its penalties by MacKay's rule for the evidence."""
    for axis in range(len(state.tables)):
        state, _ = _solved(state, axis, problem, reduce, noise, warming=False)
        spread = _spread(state.tables[axis], state.doubts[axis], state.spreads[axis])
        state = replace(state, spreads=_with(state.spreads, axis, spread))
    return state


def _bands(n_levels: int) -> list[slice]:
    """The levels that tiles tell apart have little effect left, and the others all of theirs."""
    return [slice(0, min(n_levels, MOST_CODES))] + [slice(MOST_CODES, n_levels)] * (
        n_levels > MOST_CODES
    )


def _spread(table: Floats, doubts: Floats, before: Floats) -> Floats:
    """The entries' sum of squares over the number that the rows determine."""
    squares, determined = sums = np.empty((2, *before.shape))
    for band, levels in enumerate(_bands(len(table))):
        squares[band] = np.einsum("ijk,ijk->jk", table[levels], table[levels])
        determined[band] = len(table[levels]) - doubts[levels].sum(axis=0) / before[band]
    sums[..., 1:] = sums[..., 1:].sum(axis=1, keepdims=True)  # vectors are alike in all bands
    return (squares / determined.clip(1e-3)).clip(*_VARIANCES)


def _solved(
    state: FactorState,
    axis: int,
    problem: FactorProblem,
    reduce: Reduce,
    noise: Floats,
    warming: bool,
) -> tuple[FactorState, Floats]:
    """With one axis solved anew; and the weight of each of its levels."""
    table = state.tables[axis].copy()
    n_levels, n_outputs, width = table.shape
    doubts, weights = np.empty_like(table), np.empty((n_levels, n_outputs))
    if warming:
        table[..., 1:] = 0
    for run in spans(n_levels, SUMS_BYTES // (8 * n_outputs * kernels.n_sums(width))):
        sums = reduce(level_sums, state, axis, (run.start, run.stop), problem, warming)
        weights[run] = sums[..., width]
        for band, spread in zip(_bands(n_levels), state.spreads[axis], strict=True):
            own = slice(max(band.start - run.start, 0), max(band.stop - run.start, 0))
            ridge = (noise[:, None] / spread)[None]
            problem.step(sums[own], ridge, np.zeros(ridge.shape), table[run][own], doubts[run][own])
    doubts *= noise[:, None]
    tables = _with(state.tables, axis, table)
    return replace(state, tables=tables, doubts=_with(state.doubts, axis, doubts)), weights


def level_sums(
    pieces: Iterable[Coded],
    state: FactorState,
    axis: int,
    levels: tuple[int, int],
    problem: FactorProblem,
    warming: bool,
) -> Floats:
    """The regressions of a range of one axis's levels. While ``warming``, no products count yet."""
    (first, stop), (_, n_outputs, width) = levels, state.tables[axis].shape
    sums = np.zeros((stop - first, n_outputs, kernels.n_sums(width)))
    partners = [a + b - axis for a, b in state.links if axis in (a, b)]
    doubted = [] if warming else partners
    others = [] if warming else [link for link in state.links if axis not in link]
    for piece in pieces:
        codes = piece.codes[axis]
        piece = (
            piece
            if stop - first == len(state.tables[axis])
            else piece[(codes >= first) & (codes < stop)]
        )
        for rows in (piece.run(own) for own in spans(len(piece), BATCH_ROWS)):
            found = vectors_of(state.tables, rows.codes)
            effects, products = parts_of(found, others)
            shape = len(rows), n_outputs, width
            inputs = _added([found[other] for other in partners], shape)
            doubts = _added([state.doubts[i].take(rows.codes[i], axis=0) for i in doubted], shape)
            inputs[..., 0], doubts[..., 0] = 1, 0
            own = found[axis]
            mine = own[..., 0] if warming else np.einsum("ijk,ijk->ij", own, inputs)
            gradient, weights = problem.slopes(rows, effects + products + mine - own[..., 0])
            pulls, weights = map(np.ascontiguousarray, (weights * mine - gradient, weights))
            kernels.accumulate(
                rows.codes[axis] - np.uint32(first), inputs, doubts, pulls, weights, sums
            )
    return sums


def _added(arrays: list[Floats], shape: tuple[int, ...]) -> Floats:
    """In the first one's place."""
    return fold(iadd, arrays) if arrays else np.zeros(shape)


def _whiten(vectors: Floats, weights: Floats) -> None:
    """Make the entries uncorrelated over the rows, and equal in size."""
    gram = vectors.T @ (vectors * weights[:, None]) / (weights.sum() or 1)
    gram += (1e-6 * gram.trace() or 1) * np.eye(len(gram))  # an axis may have few levels
    vectors[:] = vectors @ np.linalg.inv(np.linalg.cholesky(gram / _FIRST_VARIANCE)).T


def _with(items: tuple[Floats, ...], index: int, item: Floats) -> tuple[Floats, ...]:
    return (*items[:index], item, *items[index + 1 :])
