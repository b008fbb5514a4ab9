"""Moving the levels' effects and vectors towards new rows, each as far as it was in doubt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.precision import packed, unpacked
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.factors import kernels
from daskelm._terms.factors.sweeps import SUMS_BYTES, Problem, Reduce, State, level_sums
from daskelm._terms.factors.term import Factors

SWEEPS = 2  # the second lets a new level learn from partners that were new too
_LONGEST_STEP = 1.0  # in a logarithm or log-odds, beyond which Newton's parabola misleads
_SOFTMAX_RATE = 2 / 3  # two classes that each take a whole step move twice too far apart


@dataclass(frozen=True)
class FactorMemory:
    """For each axis, its entries' ``ridges`` and, `packed`, their ``precisions`` over those.

    ``curvature`` and ``noise`` are those of an average row, as in the sweeps.
    """

    ridges: tuple[Floats, ...]
    precisions: tuple[Ints, ...]
    curvature: Floats
    noise: Floats

    @classmethod
    def of(cls, state: State, gain: float, curvature: Floats, noise: Floats) -> "FactorMemory":
        ridges, precisions = [], []
        for doubts, spreads in zip(state.doubts, state.spreads, strict=True):
            spread = spreads[-1]  # of the rarest levels, which new ones resemble
            ridges.append(noise[:, None] / spread / np.r_[1, np.full(spread.shape[1] - 1, gain)])
            precisions.append(packed(spread / doubts))
        return cls(tuple(ridges), tuple(precisions), curvature, noise)


def with_axes(
    factors: Factors, memory: FactorMemory, axes: tuple[Axis, ...]
) -> tuple[Factors, FactorMemory]:
    """New levels start from nothing."""

    def padded(tables: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        return tuple(
            np.pad(table, [(0, axis.top + 1 - len(table)), (0, 0), (0, 0)])
            for table, axis in zip(tables, axes, strict=True)
        )

    factors = replace(factors, axes=axes, tables=padded(factors.tables))
    return factors, replace(memory, precisions=padded(memory.precisions))


def updated_factors(
    factors: Factors, memory: FactorMemory, reduce: Reduce, loss: Loss, seed: int
) -> tuple[Factors, FactorMemory]:
    """``reduce`` runs over the rows' codes, with the scores of all other terms as dense ones."""
    problem, noise = Problem(loss, factors.unit, memory.curvature, np.ones(1, bool)), memory.noise
    priors = [r * unpacked(p) for r, p in zip(memory.ridges, memory.precisions, strict=True)]
    doubts = tuple(noise[:, None] / prior for prior in priors)
    state = State(factors.links, tuple(own.astype(float) for own in factors.tables), doubts, ())
    for _ in range(SWEEPS if factors.links or not loss.quadratic else 1):
        # Those with most levels first, since the news lies with them.
        for axis in reversed(range(len(priors))):
            table, (n_levels, n_outputs, width) = state.tables[axis], priors[axis].shape
            for run in spans(n_levels, SUMS_BYTES // (8 * n_outputs * kernels.n_sums(width))):
                sums = reduce(level_sums, state, axis, (run.start, run.stop), problem, False)
                met = np.flatnonzero(sums[..., width].any(axis=1))
                own = run.start + met
                known = priors[axis][own], factors.tables[axis][own], table[own]
                table[own], precision = _solved(sums[met], *known, problem)
                doubts[axis][own] = noise[:, None] / precision
    ratios = (noise[:, None] / own / r for own, r in zip(doubts, memory.ridges, strict=True))
    return (
        replace(factors, tables=tuple(own.astype(np.float32) for own in state.tables)),
        replace(memory, precisions=tuple(packed(own, seed) for own in ratios)),
    )


def _solved(
    sums: Floats, prior: Floats, before: Floats, now: Floats, problem: Problem
) -> tuple[Floats, Floats]:
    """The levels' entries and their precisions, from the sums that `kernels` describes."""
    width, loss = prior.shape[-1], problem.loss
    gram, lower, eye = np.zeros((*prior.shape, width)), np.tril_indices(width), np.eye(width)
    gram[..., lower[0], lower[1]] = gram[..., lower[1], lower[0]] = sums[..., width:-width]
    inverse = np.linalg.inv(gram + eye * (prior + sums[..., -width:])[..., None])
    step = np.einsum("ijkl,ijl->ijk", inverse, sums[..., :width] + prior * before) - now
    if not loss.quadratic:
        squares = np.einsum("ijk,ijkl,ijl->ij", step, gram, step) / gram[..., 0, 0].clip(1e-300)
        rate = _SOFTMAX_RATE if loss.is_softmax(len(problem.unit)) else 1.0
        lengths = problem.unit * np.sqrt(squares.clip(1e-300))
        step *= np.minimum(_LONGEST_STEP / lengths, rate)[..., None]
    return now + step, 1 / np.diagonal(inverse, axis1=-2, axis2=-1)
