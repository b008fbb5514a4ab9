"""Choosing an elastic net's penalty along a regularisation path, and when a solver may stop.

The penalty has the strength alpha, of which the share l1_ratio is an L1 term and the rest a ridge
term. A *path* solves for one alpha after another, from strong to weak. Each solution starts from
the one before, and so takes few iterations.

Two quantities recur. ``alpha_max`` is the largest entry of the loss's gradient where all weights
are zero, which is also the weakest L1 term that keeps them all at zero. The *violation* is the
largest entry of the objective's smallest subgradient, which is zero at the optimum.
"""

import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from daskelm._math.arrays import FLOAT64_NOISE, Floats
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import PenaltyChoice

Solution = TypeVar("Solution")

# A path starts where next to nothing is fitted. For standardised columns and no L1 term, that is at
# this alpha. A tiny l1_ratio would put the start absurdly high, so it counts as at least this.
_MAX_RIDGE_ALPHA = 30.0
_MIN_L1_RATIO = 1e-3
_PATH_DEPTH = 1e-7  # A path ends at this share of alpha_max, at the latest.

# An automatic path ends early once the validation loss is this many times its minimum, which is
# more than the noise from rough solutions.
_MAX_LOSS_RISE = 1.05
# It also ends if a tenfold weaker penalty gains less than this share of the loss. But the start of
# a path is flat too, so that counts only once the loss is down to a share of its first value.
_MIN_GAIN_PER_DECADE = 1e-3
_MAX_PLATEAU_LOSS = 0.98

# The violation may be ``tol`` times this multiple of the L1 term: 5% of it at the default tol.
_L1_TOLERANCE_FACTOR = 5e4
_MAX_TIGHTENING = 1e3  # With a still tighter limit, rounding would keep a solver from stopping.


def descending_alphas(alpha_max: float, l1_ratios: Floats, per_decade: int) -> Floats:
    """Return an automatic path, with ``per_decade`` alphas for each factor of ten."""
    alpha_max = alpha_max or 1.0
    first = max(
        alpha_max / max(l1_ratio, _MIN_L1_RATIO) if l1_ratio else _MAX_RIDGE_ALPHA
        for l1_ratio in l1_ratios
    )
    n_decades = np.log10(first / (_PATH_DEPTH * min(alpha_max, 1)))
    return first * 10 ** (-np.arange(np.ceil(per_decade * n_decades) + 1) / per_decade)


def choose_on_path(
    solve: Callable[[float], tuple[Floats, Solution]],
    options: ReadoutOptions,
    alpha_max: float,
    per_decade: int,
    criterion: str,
) -> tuple[PenaltyChoice, Solution]:
    """Return the penalty with the least validation loss, and the solution at its alpha.

    ``solve(alpha)`` returns the validation loss for each l1_ratio, and a solution of any type. It
    is called with falling alphas. If the user gave alphas, all are tried. Otherwise the path ends
    once the loss has clearly risen or has stopped falling. ``criterion`` is only recorded.
    """
    alphas = options.alphas
    if alphas is None:
        alphas = descending_alphas(alpha_max, options.l1_ratios, per_decade)
    losses = np.full((len(options.l1_ratios), len(alphas)), np.inf)
    for n_solved, index in enumerate(np.argsort(-alphas, kind="stable"), start=1):
        least_before = losses.min()
        losses[:, index], solution = solve(alphas[index])
        if n_solved == 1 or losses.min() < least_before:
            best_solution = solution
        so_far = losses[:, :n_solved]
        if options.alphas is None and all(_may_end(path, per_decade) for path in so_far):
            alphas = alphas[:n_solved]
            losses = so_far
            break
    return PenaltyChoice.best(alphas, options.l1_ratios, losses, criterion), best_solution


def _may_end(losses: Floats, per_decade: int) -> bool:
    """Return whether these validation losses, along a path so far, have risen or levelled off."""
    if losses[-1] > _MAX_LOSS_RISE * losses.min():
        return True
    if len(losses) <= per_decade or losses.min() > _MAX_PLATEAU_LOSS * losses[0]:
        return False
    last_decade_gain = losses[:-per_decade].min() - losses[-per_decade:].min()
    # The second term ends a path whose loss falls towards zero.
    return last_decade_gain < _MIN_GAIN_PER_DECADE * losses.min() + _PATH_DEPTH * losses[0]


def stopping_tolerance(alpha_max: float, options: ReadoutOptions, l1: float = 0.0) -> float:
    """Return the violation at which a solver may stop, under an L1 term of strength ``l1``.

    That is ``tol * alpha_max``, or less if the L1 term is weak. The reason is that the objective
    then exceeds its minimum by a share of about ``violation / l1``.
    """
    # A constant target has a gradient of pure rounding, which no solver could improve on.
    if alpha_max <= FLOAT64_NOISE:
        return FLOAT64_NOISE
    scale = alpha_max
    if l1:
        scale = np.clip(_L1_TOLERANCE_FACTOR * l1, alpha_max / _MAX_TIGHTENING, alpha_max)
    return options.tol * float(scale)


def warn_unless_converged(
    violation: float, tolerance: float, alpha_max: float, options: ReadoutOptions
) -> None:
    """Give scikit-learn's ``ConvergenceWarning`` if the violation is above the tolerance."""
    if violation > tolerance:
        # The commands import scikit-learn only when they must, since that is slow.
        from sklearn.exceptions import ConvergenceWarning

        unit = alpha_max or 1
        warnings.warn(
            f"The solver stopped at max_iter={options.max_iter} with an optimality violation of "
            f"{violation / unit:.2g}, above tol={tolerance / unit:.2g} (both relative to the "
            "largest gradient at zero). Raise max_iter, alpha or tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
