"""Walking down a path of penalties, each solved from the one before."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from daskelm._math.arrays import Floats
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import Choice

State = TypeVar("State")

_L1_RESOLUTION = 5e4  # at the default tol, a violation of 5% of the L1 term is allowed
_MOST_TIGHTENING = 1e3  # beyond this, rounding would keep a solver from ever stopping
_RIDGE_TOP = 30.0  # on standardised columns, a ridge penalty that leaves next to nothing
_DEPTH = 1e-7  # the bottom of a path, as a share of alpha_max
_CLEAR_RISE = 1.05  # of the held-out loss over its least: beyond the noise of rough solutions
_REAL_FALL = 0.98  # of the held-out loss from the top of the path
_PLATEAU = 1e-3  # a relative gain over a decade that is not worth another


def descending_alphas(alpha_max: float, ratios: Floats, per_decade: int) -> Floats:
    """Penalties from one that leaves next to nothing, down by seven powers of ten or more.

    ``alpha_max`` is the largest gradient at zero, which an L1 term of that size just cancels.
    """
    alpha_max = alpha_max or 1.0
    top = max(alpha_max / max(ratio, 1e-3) if ratio else _RIDGE_TOP for ratio in ratios)
    decades = np.log10(top / (_DEPTH * min(alpha_max, 1)))
    return top * 10 ** (-np.arange(np.ceil(per_decade * decades) + 1) / per_decade)


def walk(
    solve: Callable[[float], tuple[Floats, State]],
    options: ReadoutOptions,
    alpha_max: float,
    per_decade: int,
    criterion: str,
) -> tuple[Choice, State]:
    """Choose a penalty, and return with it the state that ``solve`` had there.

    ``solve(alpha)`` gives the held-out loss for each ratio. Given alphas are all tried; an
    automatic path ends once the loss has clearly risen, or stopped falling.
    """
    alphas, ratios = options.alphas, options.ratios
    if alphas is None:
        alphas = descending_alphas(alpha_max, ratios, per_decade)
    losses, least = np.empty((len(ratios), len(alphas))), np.inf
    for step, index in enumerate(np.argsort(-alphas, kind="stable")):
        losses[:, index], state = solve(alphas[index])
        if not step or losses[:, index].min() < least:
            least, best = losses[:, index].min(), state
        if options.alphas is None and all(_finished(x[: step + 1], per_decade) for x in losses):
            alphas, losses = alphas[: step + 1], losses[:, : step + 1]
            break
    return Choice.best(alphas, ratios, losses, criterion), best


def _finished(losses: Floats, per_decade: int) -> bool:
    if losses[-1] > _CLEAR_RISE * losses.min():
        return True
    # The top of a path is flat too, so a plateau counts only after a real fall.
    if len(losses) <= per_decade or losses.min() > _REAL_FALL * losses[0]:
        return False
    gain = losses[:-per_decade].min() - losses[-per_decade:].min()
    return gain < _PLATEAU * losses.min() + _DEPTH * losses[0]


def check_convergence(
    violation: float, limit: float, alpha_max: float, options: ReadoutOptions
) -> None:
    if violation > limit:
        from sklearn.exceptions import ConvergenceWarning  # slow for a command to import

        unit = alpha_max or 1
        warnings.warn(
            f"The solver stopped at max_iter={options.max_iter} with an optimality violation of "
            f"{violation / unit:.2g}, above tol={limit / unit:.2g} (both relative to the largest "
            "gradient at zero). Raise max_iter, alpha or tol.",
            ConvergenceWarning,
            stacklevel=2,
        )


def tolerance(alpha_max: float, options: ReadoutOptions, l1: float = 0.0) -> float:
    """The optimality violation at which to stop, under an L1 term of strength ``l1``.

    The objective's relative excess is about ``violation / l1``, so a weak L1 term needs a tighter
    limit than its share of the largest gradient at zero.
    """
    # A constant target has a gradient of pure rounding, which no solver could improve on.
    if alpha_max <= 1e-14:
        return 1e-14
    scale = (
        np.clip(_L1_RESOLUTION * l1, alpha_max / _MOST_TIGHTENING, alpha_max) if l1 else alpha_max
    )
    return options.tol * float(scale)
