"""Bring the documents of earlier file formats up to date, one format at a time.

A *document* is the content of a model file or a checkpoint: nested dicts and lists, with arrays
among the leaves. A *record* is a dict that stands for an object, and has its *tag* under "type".
A tuple is stored as a list, and a dict as ``{"type": "mapping", "items": [[key, value], ...]}``.

New keys get the values under which an old model behaves as it did. Most are constants, which are
listed in `_NEW_KEYS`. A step for each format computes the others. So the classes that documents
are read into need to know nothing of earlier formats.

A model's *score* for a row is a sum of *terms*. The *dense* term is a hidden layer ("features")
with its linear "readout". The others are "tiles" (tile coding), "factors" (a factorisation machine)
and "levels" (the state of each time series). An "outlook" holds what else a forecast needs. A *gap*
is a missing value, and an *encoder* reads one column of a table as numbers. A checkpoint's "scan"
is the result of a fit's first pass over the rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import WEEK
from daskelm._data.columns.inputs import round_outwards
from daskelm._data.records import require
from daskelm._io.format.archive import Document
from daskelm._terms.series.index import ALL_WEEKDAYS, names_of
from daskelm._terms.series.time_axis import LAST_DAY, TimeAxis

VERSION = 4  # This is the current format, of model files and checkpoints alike.
_EMPTY_MAPPING = {"type": "mapping", "items": []}


# By tag, these are the keys that later formats added with one value for all earlier files.
_NEW_KEYS: dict[str, Document] = {
    "settings": {
        "horizon": None,
        "series": None,
        "monotonic_cst": None,
        "unset": [],
        "season": None,
        "holidays": None,
    },
    "model": {
        "validation": _EMPTY_MAPPING,
        "residuals": None,
        "explanation": None,
        "exposure": None,
        "provenance": {
            "type": "provenance",
            "version": None,
            "n_updates": 0,
            "n_merges": 0,
            "origins": [],
        },
        "support": None,
        "dependence_given": False,
        "repeated_share": 0.0,
        "outlook": None,
        "offset": None,
        "memory": None,
        "upkeep": None,
        "reading": _EMPTY_MAPPING,
        "skipped": _EMPTY_MAPPING,
        "target_scales": None,
    },
    "readout": {"status": None},
    "support": {"piled": None, "log_link": False, "shift": None},
    "calibration": {"drops": None},
    "residuals": {
        "whole": None,
        "worth": 1.0,
        "grouped_by_size": False,
        "non_negative": False,
        "tail_rows": 25,
        "level_spreads": None,
    },
    "explanation": {"classes": []},
    "columns": {
        "passing": _EMPTY_MAPPING,
        "notation": None,
        "monotone": _EMPTY_MAPPING,
        "splits": _EMPTY_MAPPING,
        "words": [],
    },
    "number": {"notation": None, "breaks": []},
    "boolean": {"notation": None},
    "time": {"notation": None, "breaks": [], "zone": "UTC"},
    "category": {"cased": False, "merged": [], "dropped_share": 0.0},
    # These occur only in checkpoints. "pairs" helps to put duplicate rows into one validation fold.
    # Without it, a row's fold follows from its position.
    "scan": {"pairs": None},
    "tally": {"clock": None, "durations": False, "long": False, "overflowed": False},
}


def upgraded(document: Document, version: int) -> Document:
    """Return a document of format ``version`` in the current format.

    In format 1, only a model's document can be upgraded, and not a checkpoint's.
    """
    require(version >= 1)
    if version == 1:
        document = _from_format_1(document)
    if version <= 2:
        document = _map_records(document, _from_format_2)
    if version < VERSION:
        document = _map_records(document, _from_format_3)
    return document


def entries(mapping: Document) -> dict[Any, Document]:
    """Return a stored mapping as a dict."""
    return dict(mapping["items"])


def _map_records(node: Document, change: Callable[[Document], Document]) -> Document:
    """Return the document with ``change`` applied to each dict, from the innermost outwards."""
    if isinstance(node, list):
        return [_map_records(child, change) for child in node]
    if isinstance(node, dict):
        return change({key: _map_records(child, change) for key, child in node.items()})
    return node


# From format 1 to format 2
# -------------------------

# Format 1 named classes, not tags. These are their tags in format 2, and the keys that changed.
_TAGS_BY_CLASS = {
    "Model": "model",
    "Features": "features",
    "Columns": "columns",
    "Encoder": "inputs",
    "Category": "category",
    "Layer": "layer",
    "Neurons": "neurons",
    "Warp": "warp",
    "Seen": "shaping rows",
    "Classes": "classes",
    "Readout": "readout",
    "Choice": "choice",
    "Gram": "gram",
    "Triangle": "triangle",
    "RowSummary": "rows",
    "Stacked": "stacked",
}
_RENAMED_KEYS = {
    "Features": {"seen": "shaping_rows"},
    "Layer": {"encoder": "inputs", "groups": "neurons"},
    "Gram": {"weight": "total_weight"},
    "Triangle": {"weight": "total_weight"},
}
# A column's share of gaps is taken from the mean of its gap indicator, which some layers rounded. A
# share of zero would mean that the column had no gaps, so the share is at least this.
_MIN_GAP_SHARE = 1e-12
_DEFAULT_TWEEDIE_POWER = 1.5


def _from_format_1(document: Document) -> Document:
    content = entries(retag(document))
    model = content["model"]
    settings = _settings_from_format_1(content)
    inputs = model["features"]["layer"]["inputs"]
    inputs["columns"] = _columns_from_format_1(model["features"]["columns"], inputs)
    model["loss"] = {"type": "loss", "name": settings["readout"]["loss"]}
    knots = np.array([0.0, 1.0])  # The logits were the scores times one factor.
    logits = model["sharpness"] * knots
    model["calibration"] = {"type": "calibration", "knots": knots, "logits": logits}
    return {"model": model, "settings": settings}


def retag(node: Any) -> Document:
    """Return a document of format 1 with its containers and records spelled as in format 2."""
    match node:
        case {"record": class_name, "fields": fields}:
            new_keys = _RENAMED_KEYS.get(class_name, {})
            record = {new_keys.get(key, key): retag(value) for key, value in fields.items()}
            return {"type": _TAGS_BY_CLASS[class_name]} | record
        case {"csr": parts}:
            keys = "data", "indices", "indptr", "shape"
            return {"type": "csr", **dict(zip(keys, retag(parts), strict=True))}
        case {"objects": items}:
            return {"type": "objects", "items": items}
        case {"pairs": pairs}:
            return {"type": "mapping", "items": list(map(retag, pairs))}
        case {"tuple": items}:
            return list(map(retag, items))
        case list():
            return {"type": "list", "items": list(map(retag, node))}
    return node


def _columns_from_format_1(columns: Document, inputs: Document) -> Document:
    """Return the columns with an encoder for each that is more than a number without gaps.

    Format 1 kept the gaps and the categories in the layer's ``inputs``, the record of its scaler.
    It also kept a hash of each of a category's distinct values (its levels). The hashes are not
    needed, since the levels were stored as text too.
    """
    kinds = entries(columns["kinds"])
    levels = entries(columns["levels"])
    # The numeric inputs were followed by the indicators of gaps, each centred on its share of rows.
    indicator_centres = inputs["centre"][len(inputs["numeric"]) :].clip(_MIN_GAP_SHARE)
    gap_shares = dict(zip(inputs["gaps"].tolist(), indicator_centres.tolist(), strict=False))
    encoders: dict[int, Document] = {}
    for column in (kinds.keys() - levels.keys()) | gap_shares.keys():
        tag = {"timestamp": "time", "boolean": "boolean"}.get(kinds.get(column, ""), "number")
        encoders[column] = {"type": tag, "gap_share": gap_shares.get(column, 0.0), "cycles": []}
    for category in inputs["categories"]:
        texts = levels[category["column"]]
        encoders[category["column"]] = {
            "type": "category",
            "levels": texts,
            "n_common": len(texts),
            "means": category["shares"],
            "matching": "float",
        }
    return {
        "type": "columns",
        "labels": columns["names"],
        "text_labels": columns["names"] is not None,
        "count": columns["count"],
        "allow_missing": columns["allow_missing"],
        "encoders": {"type": "mapping", "items": [list(pair) for pair in sorted(encoders.items())]},
        "ranges": _ranges_from_format_1(columns["count"], inputs),
        "lenient": True,
    }


def _ranges_from_format_1(n_columns: int, inputs: Document) -> np.ndarray:
    """Return the columns' training ranges, of shape (2, n_columns), with NaN where unknown.

    They are recovered from the scaler ``inputs``, which computes ``(value - centre) * gain`` for
    the columns in "numeric", and clips the result to its "limits".
    """
    numeric = inputs["numeric"]
    centre = inputs["centre"][: len(numeric)]
    gain = inputs["gain"][: len(numeric)]
    ranges = np.full((2, n_columns), np.nan)
    if inputs["limits"] is not None:
        low, high = inputs["limits"][:, : len(numeric)] / np.where(gain, gain, np.nan) + centre
        margin = (high - low) / 4  # Each limit lay half a range beyond the range.
        ranges[:, numeric] = low + margin, high - margin
    if not inputs["keeps_sparse"]:  # A column without gain was constant.
        ranges[:, numeric[gain == 0]] = centre[gain == 0]
    return round_outwards(ranges)  # Else rounding errors could put the training rows outside.


def _settings_from_format_1(content: dict[str, Document]) -> Document:
    """Return the settings, which format 1 kept as the estimator's parameters."""
    parameters = entries(content["parameters"])
    defaults = {"type": "readout options", "loss": "squared_error", "power": _DEFAULT_TWEEDIE_POWER}
    return {
        "type": "settings",
        "classify": content["classifier"],
        "hidden": content["hidden"] if isinstance(content["hidden"], str) else "count",
        "layer": {"type": "layer options"} | entries(content["layer"]),
        "class_weight": parameters.get("class_weight"),
        "random_state": parameters["random_state"],
        "readout": defaults | parameters,
        "tilings": 0,
    }


# From format 2 to format 3
# -------------------------


def _from_format_2(record: Document) -> Document:
    """Return one record with what format 3 computes from it."""
    match record:
        case {"type": "loss", "name": name}:
            # Every loss had a power, which only this one read.
            items = [["power", record["power"]]] if name == "tweedie" else []
            record["parameters"] = {"type": "mapping", "items": items}
        case {"type": "model", "readout": readout}:
            # A choice of penalty is "final" if it was validated on the finished model, and not on
            # a first fit to which tiles were added. In format 2, the loss and the solver tell this.
            solver = readout["solver"]
            is_ridge = record["loss"]["name"] == "squared_error" and solver != "cg"
            readout["choice"]["final"] = is_ridge or solver in ("newton", "apg")
    return record


# From format 3 to format 4
# -------------------------


def _from_format_3(record: Document) -> Document:
    """Return one record with its `_NEW_KEYS`, and with what format 4 computes from it."""
    record = _NEW_KEYS.get(record.get("type"), {}) | record
    match record:
        case {"type": "model"}:
            record |= _model_keys_new_in_4(record)
        case {"type": "outlook"}:
            record |= _outlook_keys_new_in_4(record)
        case {"type": "residuals"}:
            record |= _residual_keys_new_in_4(record)
        case {"type": "sample"}:
            record["block"] = _sample_block(record)
        case {"type": "support", "target_ranges": ranges, "piled": is_hard}:
            record["hard_bounds"] = None if ranges is None else _hard_bounds(ranges, is_hard)
        case {"type": "error size", "coef": coef}:
            record["limits"] = _no_limits(len(coef[0]))
        case {"type": "axis", "part": "identifier"}:
            record["type"] = "remainder axis"
    return record


def _no_limits(n_outputs: int) -> np.ndarray:
    return np.outer([-np.inf, np.inf], np.ones(n_outputs))


def _residual_keys_new_in_4(residuals: Document) -> Document:
    """Return the new keys with which validation residuals give the same prediction intervals.

    "whole", "knee" and "keeps_zeros" have shape (n_outputs,). They say whether the targets are
    whole numbers, the inverse dispersion of such counts, and whether many targets may be zero.
    "power_law", of shape (3, n_outputs), says how errors grow with the prediction.
    """
    zeros = np.zeros(len(residuals["scaled"][0]))
    keys = {"power_law": np.array([zeros, zeros + 1, zeros])}
    if residuals["whole"] is None:
        # A model that began in format 2 neither rounds its intervals nor knows of counts.
        return keys | {"knee": zeros, "whole": zeros > 0, "keeps_zeros": zeros > 0}
    return keys | {"keeps_zeros": residuals["relative"] & (residuals["knee"] == 0)}


def _model_keys_new_in_4(model: Document) -> Document:
    """Return the model's terms under their tags, and its other new keys.

    In format 3, the dense term's parts lie in the model itself, and the model's "memory" holds what
    all terms need for an update. Format 4 keeps that in each term's "posterior". "crowded" lists
    the columns whose new values got no tiles, and "upkeep" is the record of the model's updates.
    """
    memory = model["memory"] or {}
    readout = model["readout"]
    terms = {"dense": {"type": "dense", "features": model["features"], "readout": readout}}
    terms |= {tag: model[tag] for tag in ("tiles", "factors", "levels") if model.get(tag)}
    for tag, term in terms.items():
        term["posterior"] = memory.get(tag)
    if tiles := terms.get("tiles"):
        # The read-out held the name and the steps of the tiles' solver.
        tiles["solver"] = {
            "type": "solver report",
            "name": readout["solver"],
            "n_iter": readout["n_iter"],
            "status": readout["status"],
        }
        if tiles["posterior"]:
            tiles["posterior"]["crowded"] = model["upkeep"]["crowded"] if model["upkeep"] else []
    return {
        **terms,
        "terms": list(terms),
        "has_offset": model["offset"] is not None,
        "offset_column": model["offset"] or None,  # An offset without a name was "".
        "is_updatable": bool(memory),
    }


def _sample_block(sample: Document) -> Document:
    """Return a checkpoint's sampled rows as a "block": X, y and the other values of each row.

    Format 3 has the optional values in the mapping "extra".
    """
    fields = entries(sample["extra"])
    return {
        "type": "block",
        "X": sample["X"],
        "y": sample["y"],
        "sample_weight": sample["weights"],
        "position": fields.get("position", fields.get("place")),
        "in_eval_set": fields.get("given"),
        **{name: fields.get(name) for name in ("groups", "time", "offset", "base")},
    }


def _hard_bounds(target_ranges: Document, is_hard: Document) -> np.ndarray:
    """Return the values that no target can go beyond, as lows and highs of shape (2, n_outputs).

    Both arguments have that shape too. ``is_hard`` marks the ends of the targets' range that are
    such bounds. Format 3 also took zero for a bound if no target was negative. For a model that
    began in format 2, ``is_hard`` is ``None``, and all bounds are infinite.
    """
    lows, _ = target_ranges
    bounds = _no_limits(len(lows))
    if is_hard is not None:
        require(np.shape(is_hard) == bounds.shape)
        bounds[0, lows >= 0] = 0
        bounds[is_hard] = target_ranges[is_hard]
    return bounds


def is_outdated_scan(scan: Document, version: int) -> bool:
    """Return whether a checkpoint's scan, of format 2 or 3, read its rows unlike format 4.

    Format 3 took offsets out of the targets. Format 2 read text and times otherwise, and did not
    bring several targets to one scale. The scan's "examples" are a sample of the rows, and its
    "tallies" count what each column holds, if X is a data frame.
    """
    fields = entries(scan["examples"]["extra"]) if scan["examples"] else {}
    if version > 2:
        return "offset" in fields
    has_several_targets = scan["targets"] and len(scan["targets"]["mean"]) > 1
    return bool(has_several_targets or scan["tallies"] or "time" in fields)


# Forecasts from format 3 to format 4
# -----------------------------------
# Format 3 had a "timeline" in units of time, where format 4 has a `TimeAxis` of numbered steps. It
# had a "live" row of X for each series that had not ended, where format 4 has a `Catalogue`.

# For each monthly frequency of pandas, this is the day of the month on which its times fall.
_DAYS_BY_RULE = {"MS": 1, "BMS": 1, "ME": LAST_DAY, "BME": LAST_DAY}


def _outlook_keys_new_in_4(outlook: Document) -> Document:
    """Return the new keys with which the model gives the same forecasts and intervals.

    "growth" says how the errors' variance rises with the distance ahead. "naive_period" is the
    number of steps in the season that the seasonal naive forecast repeats.
    """
    timeline = outlook["timeline"]
    axis = _axis(timeline)
    growth = {
        "type": "error growth",
        "per_step": outlook["growth"] * axis.step_length / timeline["horizon"],
        "rate_power": 0.0,
        "size_power": outlook["power"],
        "small": outlook["small"],
    }
    return {
        "axis": axis,  # A schema takes an object that is already built as it is.
        "catalogue": None if outlook["live"] is None else _catalogue(outlook),
        "naive_period": next(iter(axis.calendar_periods), 1),
        "has_repeated_steps": False,
        "has_weights": False,
        "errors": None,
        "growth": growth,
        "error_shares": None,
        "by_distance": entries(outlook["curves"]).get("distance"),
    }


def _axis(timeline: Document) -> TimeAxis:
    """Return the time axis of a timeline, numbered so that the last training time is step 0.

    The timeline's "rule" is "" for irregular times, "even" for a fixed "step", and otherwise a
    monthly frequency. A *slot* is one step of a week, and "closed" lists the slots that have no
    rows, such as Sundays.
    """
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
    """Return the catalogue of the live series, all of which last had a row at the last time.

    "series" are the columns whose values name a series. Every other column but the time becomes an
    "attribute", which is constant within a series. "live" has shape (n_series, n_columns).
    """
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
        "recent_days": np.ones(len(live), np.uint64),
        "varies": np.zeros(len(series) + len(attributes), bool),
    }
