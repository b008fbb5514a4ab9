"""Quantiles from the held-out residuals that intervals use, and how well they do."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from daskelm._data.rows.block import Sums
from daskelm._errors import OptionError, UserError
from daskelm._math.arrays import Bools, Floats
from daskelm._math.checks import is_real
from daskelm._model.results.intervals import Band, Residuals

# Levels are read off one ladder, so that those of separate calls cannot cross either. It reaches
# as far as 10,000 residuals can tell.
_LADDER = expit(np.linspace(-9.5, 9.5, 191))


class QuantileBand(Band):
    """Its sides are levels."""

    def rounded(self, bounds: Floats, predictions: Floats, whole: Bools) -> Floats:
        return np.where(whole[:, None], bounds.round() + 0.0, bounds)


def checked_levels(quantiles: Any) -> tuple[float, ...]:
    levels = np.ravel(np.array(quantiles, object)).tolist()
    if not (levels and all(is_real(level) and 0 < level < 1 for level in levels)):
        raise OptionError(f"`quantiles` must lie between 0 and 1, as 0.9 does: {quantiles!r}.")
    return tuple(map(float, levels))


def quantile_band(residuals: Residuals, levels: tuple[float, ...]) -> Band:
    n_rows = len(residuals.scaled)
    if rare := [level for level in levels if (n_rows + 1) * min(level, 1 - level) < 1 - 1e-9]:
        raise UserError(
            f"The model keeps {n_rows:,} held-out residuals, which are too few for the quantile "
            f"{rare[0]:g}. Ask for one nearer to 0.5."
        )
    groups = [residuals.groups(min(level, 1 - level)) for level in _LADDER]
    centres = residuals.centres(max(groups, key=len))
    rungs = np.empty((len(centres), len(_LADDER), centres.shape[1]))
    # A level further out needs larger groups. All are brought to the centres of the smallest.
    for count, own in {len(own): own for own in groups}.items():
        alike = np.flatnonzero([len(other) == count for other in groups])
        bounds, known = residuals.bounds(own, _LADDER[alike]), residuals.centres(own)
        for rung, output in np.ndindex(bounds.shape[1:]):
            points = known[:, output], bounds[:, rung, output]
            rungs[:, alike[rung], output] = np.interp(centres[:, output], *points)
    bounds = np.apply_along_axis(lambda own: np.interp(levels, _LADDER, np.sort(own)), 1, rungs)
    rest = (
        residuals.size,
        residuals.relative,
        residuals.knee,
        residuals.whole,
        residuals.keeps_zeros,
    )
    return QuantileBand(centres, bounds, *rest)


@dataclass(frozen=True)
class QuantileSums(Sums):
    """Each sum has an entry per level, and is a mean over the outputs."""

    weight: float
    pinball: Floats
    covered: Floats

    @classmethod
    def of(
        cls, levels: tuple[float, ...], values: Floats, Y: Floats, weights: Floats
    ) -> "QuantileSums":
        # Rates times exposures are whole but for rounding.
        errors = Y[..., None] - values.reshape(*Y.shape, -1)
        covered = errors <= 1e-12 * np.abs(Y[..., None])
        pinball = errors * (np.array(levels) - covered)
        return cls(weights.sum(), weights @ pinball.mean(axis=1), weights @ covered.mean(axis=1))

    def figures(self, levels: tuple[float, ...]) -> list[dict[str, float]]:
        means = (self.pinball / self.weight).tolist(), (self.covered / self.weight).tolist()
        return [
            {"quantile": level, "pinball": pinball, "coverage": coverage}
            for level, pinball, coverage in zip(levels, *means, strict=True)
        ]
