"""The next steps of every live series, from the model alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import HOUR
from daskelm._data.columns.encoders import Boolean, Category, Encoder, Time
from daskelm._errors import Remedy, UserError
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._model.inference import Interval, Output
from daskelm._model.model import Model

_ROWS_AT_ONCE = 2**17
_USE_PREDICT = Remedy(
    "Give the future rows to predict.", "Give the future rows to daskelm predict."
)


@dataclass(frozen=True)
class Future:
    model: Model
    live: Floats
    times: Floats
    intervals: list[Interval]

    @classmethod
    def of(
        cls, model: Model, horizon: Any = None, coverage: float | None = None, quantiles: Any = None
    ) -> "Future":
        if error := obstacle(model):
            raise error
        assert model.outlook and model.outlook.live is not None
        line = model.outlook.timeline
        intervals = Interval.requested(model, coverage, quantiles)
        return cls(model, model.outlook.live, line.ahead(line.steps_in(horizon)), intervals)

    def __len__(self) -> int:
        return len(self.live) * len(self.times)

    def frames(self) -> Iterator[pd.DataFrame]:
        """Series after series, in pieces of bounded size."""
        outlook, columns = self.model.outlook, self.model.features.columns
        assert outlook and outlook.timeline.column is not None
        time = outlook.timeline.column
        # Once for all pieces, which must agree in their types.
        names = {columns.name(i): as_given(self.live[:, i], columns[i]) for i in outlook.series}
        times, n_steps = as_given(self.times, columns[time]), len(self.times)
        shown = np.arange(n_steps)
        if getattr(times, "tz", None):
            times, shown = _on_the_clock(times, outlook.timeline.step)
        for run in spans(len(self.live), max(_ROWS_AT_ONCE // n_steps, 1)):
            series, steps = np.divmod(np.arange(len(self.live[run]) * len(times)), len(times))
            table = {name: values[run][series] for name, values in names.items()}
            table[columns.name(time)] = times[steps]
            rows = series * n_steps + shown[steps]
            results = {name: own[rows] for name, own in self.results(self.live[run]).items()}
            if clash := table.keys() & results.keys():
                raise UserError(f"The column {min(clash)!r} would clash with a result. Rename it.")
            yield pd.DataFrame(table | results)

    def results(self, series: Floats) -> dict[str, np.ndarray]:
        """By the name of their column, for each step of each of these rows of `live`."""
        model, table = self.model, {}
        assert model.outlook
        X = np.repeat(series, len(self.times), axis=0)
        X[:, model.outlook.timeline.column] = np.tile(self.times, len(series))
        results = {"prediction": Output.of(model, "labels")(model.predictor(X))}
        for interval in self.intervals:
            results |= interval.by_name(X, results["prediction"])
        for name, values in results.items():
            if values.ndim == 1 or values.shape[1] == 1:
                table[name] = values.ravel()
            else:
                targets = model.target_names or range(model.n_outputs)
                table |= {f"{name}_{t}": own for t, own in zip(targets, values.T, strict=True)}
        return table


def _on_the_clock(times: pd.DatetimeIndex, step: float) -> tuple[pd.DatetimeIndex, Ints]:
    """Without the hour that spring skips, and with both of autumn's. With each one's step."""
    steps = np.arange(len(times))
    if step <= HOUR:
        winter = times.tz_localize(None).tz_localize(times.tz, np.zeros(len(times), bool))
        times, steps = times.append(winter), np.tile(steps, 2)
    # A skipped time has been moved onto a later one, which is the one to keep.
    kept = ~times.duplicated(keep="last")
    order = times[kept].argsort()
    return times[kept][order], steps[kept][order]


def obstacle(model: Model) -> UserError | None:
    """Why the model cannot make its own future rows, if it cannot."""
    if (outlook := model.outlook) is None:
        return UserError("This model was not fitted to forecast.", "Train it with `time`.")
    line, name = outlook.timeline, model.features.columns.name
    if line.column is None:
        return UserError("The time is not among the model's inputs.", _USE_PREDICT)
    if model.provenance.n_merges or (model.provenance.n_updates and not model.update_status):
        return UserError(
            "Once updated or merged, a model without levels does not know which series go on.",
            _USE_PREDICT,
        )
    if outlook.live is None or model.exposure:
        names = [model.exposure] if model.exposure else list(map(name, outlook.varying))
        return UserError(
            f"The model needs {', '.join(map(repr, names[:5]))}{', ...' * (len(names) > 5)}, "
            "whose values vary within a series, and so are unknown for later times.",
            _USE_PREDICT,
        )
    if not line.rule:
        codes = "" if line.dated else " Months or weeks such as 202412 must be given as dates."
        return UserError(f"The training rows came at irregular times.{codes}", _USE_PREDICT)
    return None


def as_given(values: Floats, encoder: Encoder) -> Any:
    """From a column's numbers back to what the table had: levels, times or numbers."""
    if isinstance(encoder, Category):
        levels = pd.Series([text or None for text in encoder.levels], dtype="string")
        if _are_integers(levels.dropna()):
            levels = levels.astype("Int64" if levels.hasnans else "int64")
        return levels.reindex(np.nan_to_num(values, nan=-1).astype(int)).array
    if isinstance(encoder, Time):
        times = pd.to_datetime((values * 1e6).round(), unit="us")
        if encoder.is_compact:
            return times.year * 10_000 + times.month * 100 + times.day
        summer = np.ones(len(times), bool)
        return times.tz_localize(encoder.zone or None, summer, "shift_forward")
    if isinstance(encoder, Boolean) and not (values % 1).any():
        return values.astype(bool)
    return values if (values % 1).any() else values.astype(np.int64)


def _are_integers(texts: pd.Series) -> bool:
    """Whether 64 bits hold them all, and would give back their spelling."""
    if not texts.str.fullmatch(r"0|-?[1-9][0-9]{0,18}").all():
        return False
    return all(-(2**63) <= int(text) < 2**63 for text in texts[texts.str.len() > 18])
