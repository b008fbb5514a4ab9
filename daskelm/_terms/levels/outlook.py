"""What a model keeps in order to forecast, beside its terms."""

import warnings
from dataclasses import dataclass, field

import numpy as np

from daskelm._math.arrays import Floats, Matrix
from daskelm._terms.levels.series import GAP, Catalogue, SeriesIndex
from daskelm._terms.levels.timeline import Timeline

# A series has ended if it is silent for this many steps, and this many of its own usual pauses.
_SILENT_STEPS, _SILENT_PAUSES = 3, 5
_FEW_LIVE = 0.2  # of the series; one mistyped year ends all the others


@dataclass(frozen=True)
class Outlook:
    """``live`` has a row of inputs for each series that goes on, unless inputs are ``varying``.

    By the horizon, the variance of the errors has risen by ``growth`` times that of the first step.
    Their size also follows this ``power`` of any prediction that is not ``small``.
    ``curves`` has rows of distances ahead, of the errors there, and of the naive forecast's.
    """

    timeline: Timeline
    series: tuple[int, ...]
    varying: tuple[int, ...]
    live: Floats | None
    half_life: float | None = None  # of the rows' weights
    growth: float = 0.0
    power: float = 0.0
    small: float = 1.0
    curves: dict[str, Floats] = field(default_factory=dict)

    def widening(self, X: Matrix, means: Floats) -> Floats:
        """What each row's error is in proportion to."""
        line = self.timeline
        times = np.full(X.shape[0], np.nan) if line.column is None else X[:, line.column]
        return self.widening_at(np.nan_to_num(times - line.last, nan=line.horizon / 2), means)

    def widening_at(self, distances: Floats, means: Floats) -> Floats:
        by_size = np.maximum(np.abs(means[:, 0]) / self.small, 1) ** self.power
        return by_size * np.sqrt(1 + self.growth * distances.clip(0) / self.timeline.horizon)


def live_rows(catalogue: Catalogue, series: tuple[int, ...], line: Timeline) -> Floats:
    """From a catalogue of all columns, in the order of the series' names."""
    pauses = (catalogue.last - catalogue.first) / (catalogue.counts - 1).clip(1)
    patience = _SILENT_STEPS * line.step + _SILENT_PAUSES * (pauses - line.step).clip(0)
    rows = catalogue.values[line.last - catalogue.last <= patience + line.step / 4]
    if len(rows) < _FEW_LIVE * len(pauses):
        warnings.warn(
            f"Only {len(rows):,} of {len(pauses):,} series have rows near the last time, and only "
            "those will be forecast. Check that the latest times are right.",
            stacklevel=2,
        )
    rows = rows[np.argsort(SeriesIndex.of(rows, series)(rows))]
    rows[:, line.column] = GAP
    return np.where(rows == GAP, np.nan, rows)
