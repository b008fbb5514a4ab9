"""Bring what a forecast of format 3 kept beside its terms up to format 4.

Format 3 had a "timeline" in units of time, where format 4 has a `TimeAxis` of numbered steps. It
listed the series that go on as "live" rows of inputs, where format 4 has a `Catalogue`.
"""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import WEEK
from daskelm._io.format.archive import Document
from daskelm._terms.series.index import ALL_WEEKDAYS, names_of
from daskelm._terms.series.time_axis import LAST_DAY, TimeAxis

_DAYS_BY_RULE = {"MS": 1, "BMS": 1, "ME": LAST_DAY, "BME": LAST_DAY}


def outlook_from_format_3(outlook: Document) -> Document:
    """Return the outlook under which the model forecasts as it did."""
    timeline = outlook["timeline"]
    axis = _axis(timeline)
    by_distance = dict(outlook["curves"]["items"]).get("distance")
    growth = {
        "type": "error growth",
        "per_step": outlook["growth"] * axis.step_length / timeline["horizon"],
        "rate_power": 0.0,
        "size_power": outlook["power"],
        "small": outlook["small"],
    }
    stored_axis = asdict(axis) | {"offsets": list(axis.offsets), "days": list(axis.days)}
    return {
        "type": "outlook",
        "axis": {"type": "time axis", **stored_axis},
        "series": outlook["series"],
        "catalogue": None if outlook["live"] is None else _catalogue(outlook),
        "naive_period": next(iter(axis.calendar_periods), 1),
        "has_repeated_steps": False,
        "errors": None,
        "growth": growth,
        "error_shares": None,
        "by_distance": by_distance,
    }


def _axis(timeline: Document) -> TimeAxis:
    """Return the axis that has the timeline's last time as its step 0."""
    last, step, rule = timeline["last"], timeline["step"], timeline["rule"]
    axis = TimeAxis(timeline["column"], timeline["dated"], last, step, is_regular=bool(rule))
    if rule not in ("", "even"):
        day = _DAYS_BY_RULE.get(rule) or pd.Timestamp(last, unit="s").day
        axis = replace(axis, days=(day,), on_business_days=rule.startswith("B"))
    elif timeline["closed"]:  # These slots of a week are counted from the last time.
        n_slots = round(WEEK / step)
        slots = np.setdiff1d(np.arange(1, n_slots + 1), timeline["closed"])
        offsets = np.sort((slots - slots[-1]) % n_slots) * step
        anchor = last + float(slots[-1] - n_slots) * step
        axis = replace(axis, anchor=anchor, cycle=WEEK, offsets=tuple(offsets.tolist()))
    first, end = axis.steps(np.array([timeline["first"], last + timeline["horizon"]])).tolist()
    return replace(axis, first_step=first, horizon=max(end, 1))


def _catalogue(outlook: Document) -> Document:
    """Return the catalogue of the live series, all of which last had a row at the last time."""
    live, series, timeline = outlook["live"], outlook["series"], outlook["timeline"]
    attributes = [i for i in range(live.shape[1]) if i not in (*series, timeline["column"])]
    last = np.full(len(live), timeline["last"])
    return {
        "type": "catalogue",
        "series": series,
        "attributes": attributes,
        "values": names_of(live, (*series, *attributes)),
        "first": last,
        "last": last,
        "n_rows": np.ones(len(live)),
        "weekdays": np.full(len(live), ALL_WEEKDAYS),
        "varies": np.zeros(len(series) + len(attributes), bool),
    }
