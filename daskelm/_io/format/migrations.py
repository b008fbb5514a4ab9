"""From documents of earlier formats to the current one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from daskelm._data.records import require
from daskelm._io.format import columns
from daskelm._io.format.archive import Document

# Each class's tag in format 2, and the keys that changed.
_RECORDS: dict[str, tuple[str, dict[str, str]]] = {
    "Model": ("model", {}),
    "Features": ("features", {"seen": "shaping_rows"}),
    "Columns": ("columns", {}),
    "Encoder": ("inputs", {}),
    "Category": ("category", {}),
    "Layer": ("layer", {"encoder": "inputs", "groups": "neurons"}),
    "Neurons": ("neurons", {}),
    "Warp": ("warp", {}),
    "Seen": ("shaping rows", {}),
    "Classes": ("classes", {}),
    "Readout": ("readout", {}),
    "Choice": ("choice", {}),
    "Gram": ("gram", {"weight": "total_weight"}),
    "Triangle": ("triangle", {"weight": "total_weight"}),
    "RowSummary": ("rows", {}),
    "Stacked": ("stacked", {}),
}
_RAREST_GAP = 1e-12
_POWER = 1.5
_NOTHING = {"type": "mapping", "items": []}
_NEW_IN_MODEL: Document = {
    "validation": _NOTHING,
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
    "tiles": None,
    "support": None,
    "dependence_given": False,
    "repeated_share": 0.0,
}


def from_format_1(document: Document) -> Document:
    """A model file's document."""
    content = entries(retag(document))
    model, settings = content["model"], _settings(content)
    features = model["features"]
    inputs = features["layer"]["inputs"]
    inputs["columns"] = _columns(features.pop("columns"), inputs)
    loss = {"type": "loss", "name": settings["readout"]["loss"], "power": _POWER}
    knots = np.array([0.0, 1.0])  # probabilities came from the scores times one factor
    calibration = {"type": "calibration", "knots": knots, "logits": model.pop("sharpness") * knots}
    model |= _NEW_IN_MODEL | {"loss": loss, "calibration": calibration}
    return {"model": model, "settings": settings}


def retag(node: Any) -> Document:
    """Spell containers and records as format 2 does."""
    match node:
        case {"record": name, "fields": fields}:
            tag, renamed = _RECORDS[name]
            return {"type": tag} | {renamed.get(k, k): retag(v) for k, v in fields.items()}
        case {"csr": parts}:
            keys = "data", "indices", "indptr", "shape"
            return {"type": "csr", **dict(zip(keys, retag(parts), strict=True))}
        case {"objects": items}:
            return {"type": "objects", "items": items}
        case {"pairs": pairs}:
            return {"type": "mapping", "items": [retag(pair) for pair in pairs]}
        case {"tuple": items}:
            return [retag(item) for item in items]
        case list():
            return {"type": "list", "items": [retag(item) for item in node]}
    return node


def entries(mapping: Document) -> dict[Any, Document]:
    return dict(mapping["items"])


def _columns(columns: Document, inputs: Document) -> Document:
    """An encoder per column. Levels were stored as text too, so their hashes are not needed."""
    kinds, levels = entries(columns["kinds"]), entries(columns["levels"])
    gap_shares = inputs["centre"][len(inputs["numeric"]) :].tolist()
    gaps = dict(zip(inputs["gaps"].tolist(), gap_shares, strict=False))
    encoders: dict[int, Document] = {}
    for column in sorted(kinds.keys() - levels.keys() | gaps.keys()):
        tag = {"timestamp": "time", "boolean": "boolean"}.get(kinds.get(column, ""), "number")
        # An adaptive layer's centres were rounded, which must not make a rare gap vanish.
        share = max(gaps[column], _RAREST_GAP) if column in gaps else 0.0
        encoders[column] = {"type": tag, "gap_share": share, "cycles": []}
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
        "ranges": _ranges(columns["count"], inputs),
        "lenient": True,
        "passing": _NOTHING,
    }


def _ranges(count: int, inputs: Document) -> np.ndarray:
    """Known where inputs had limits, which lay half a range beyond it, or were constant."""
    numeric, ranges = inputs["numeric"], np.full((2, count), np.nan)
    centre, gain = (inputs[key][: len(numeric)] for key in ("centre", "gain"))
    if inputs["limits"] is not None:
        low, high = inputs["limits"][:, : len(numeric)] / np.where(gain, gain, np.nan) + centre
        ranges[:, numeric] = low + (high - low) / 4, high - (high - low) / 4
    if not inputs["keeps_sparse"]:
        ranges[:, numeric[gain == 0]] = centre[gain == 0]
    return ranges


def _settings(content: dict[str, Document]) -> Document:
    readout = {"type": "readout options", "loss": "squared_error", "power": _POWER}
    readout |= entries(content["parameters"])
    return {
        "type": "settings",
        "classify": content["classifier"],
        "hidden": content["hidden"] if isinstance(content["hidden"], str) else "count",
        "layer": {"type": "layer options"} | entries(content["layer"]),
        "class_weight": readout.pop("class_weight", None),
        "random_state": readout.pop("random_state"),
        "readout": readout,
        "tilings": 0,
    }


def from_format_2(node: Document) -> Document:
    """Bring each record up to date, from the innermost outwards."""
    if isinstance(node, list):
        return [from_format_2(item) for item in node]
    if not isinstance(node, dict):
        return node
    record = {key: from_format_2(item) for key, item in node.items()}
    tag = record.get("type", "")
    record = _ADDED.get(tag, {}) | record
    return _CHANGED[tag](record) if tag in _CHANGED else record


def _loss(loss: Document) -> Document:
    """Every loss had a power, which only one read."""
    items = [["power", loss["power"]]] if loss["name"] == "tweedie" else []
    return loss | {"parameters": {"type": "mapping", "items": items}}


def _model(model: Document) -> Document:
    """Only the solver's name told whether the penalty was chosen for a start that tiles follow."""
    readout, squared = model["readout"], model["loss"]["name"] == "squared_error"
    solver = readout["solver"]
    readout["choice"]["final"] = solver in ("newton", "apg") or (squared and solver != "cg")
    return model


# By tag: the keys that are new, each with the value that keeps an old model as it was.
_ADDED: dict[str, Document] = {
    "settings": {"horizon": None, "series": None, "monotonic_cst": None, "unset": []},
    "model": {"outlook": None, "offset": None, "memory": None, "upkeep": None},
    "readout": {"status": None},
    "support": {"piled": None, "log_link": False, "shift": None},
    "calibration": {"drops": None},
    "residuals": {"knee": 0.0, "whole": None, "worth": 1.0},
    "scan": {"pairs": None},  # in checkpoints; the rows' roles then follow from their positions
    **columns.SINCE_FORMAT_2,
}
_CHANGED: dict[str, Callable[[Document], Document]] = {"loss": _loss, "model": _model}


def from_format_3(node: Document) -> Document:
    """Bring each record up to date, from the innermost outwards."""
    if isinstance(node, list):
        return [from_format_3(item) for item in node]
    if not isinstance(node, dict):
        return node
    record = {key: from_format_3(item) for key, item in node.items()}
    tag = record.get("type", "")
    return _CHANGED_IN_4[tag](record) if tag in _CHANGED_IN_4 else record


def _sample(sample: Document) -> Document:
    """A sample in a checkpoint held its rows' other fields in a mapping."""
    fields = dict(sample["extra"]["items"])
    block = {name: fields.get(name) for name in ("groups", "time", "offset", "base")}
    block |= {"type": "block", "X": sample["X"], "y": sample["y"]}
    block["sample_weight"] = sample["weights"]
    block["position"] = fields.get("position", fields.get("place"))
    block["in_eval_set"] = fields.get("given")
    return sample | {"block": block}


def _with_terms(model: Document) -> Document:
    """The dense term's parts lay in the model, and all that updates need lay in its memory."""
    memory, upkeep, readout = model["memory"] or {}, model["upkeep"] or {}, model["readout"]
    dense = {"type": "dense", "features": model["features"], "readout": readout}
    terms = {"dense": dense | {"posterior": memory.get("dense")}}
    for tag in ("tiles", "factors", "levels"):
        if term := model.get(tag):
            terms[tag] = term | {"posterior": memory.get(tag)}
    if tiles := terms.get("tiles"):
        # The read-out had the name and the steps of the tiles' solver.
        report = {key: readout[key] for key in ("n_iter", "status")} | {"name": readout["solver"]}
        tiles["solver"] = {"type": "solver report", **report}
        if tiles["posterior"]:
            tiles["posterior"]["crowded"] = upkeep.get("crowded", [])
    return (
        model
        | terms
        | {
            "terms": list(terms),
            "has_offset": model["offset"] is not None,
            "offset_column": model["offset"] or None,
            "skipped": _NOTHING,
            "target_scales": None,
            "is_updatable": bool(memory),
        }
    )


def _axis(axis: Document) -> Document:
    return axis | {"type": "remainder axis"} if axis["part"] == "identifier" else axis


def _support(support: Document) -> Document:
    """Give the targets' hard bounds as numbers. A model that began in format 2 has none."""
    ranges = support["target_ranges"]
    if ranges is None:
        return support | {"hard_bounds": None}
    bounds = np.outer([-np.inf, np.inf], np.ones(len(ranges[0])))
    is_hard = support["piled"]
    if is_hard is not None:
        require(np.shape(is_hard) == bounds.shape)
        bounds[0, ranges[0] >= 0] = 0
        bounds[is_hard] = ranges[is_hard]
    return support | {"hard_bounds": bounds}


def _residuals(residuals: Document) -> Document:
    """Say how bounds are rounded. Those of a model that began in format 2 are not."""
    if residuals["whole"] is not None:
        return residuals | {"keeps_zeros": residuals["relative"] & (residuals["knee"] == 0)}
    never = np.zeros(len(residuals["scaled"][0]), bool)
    return residuals | {"knee": np.zeros(len(never)), "whole": never, "keeps_zeros": never}


_CHANGED_IN_4: dict[str, Callable[[Document], Document]] = {
    "sample": _sample,
    "model": _with_terms,
    "axis": _axis,
    "support": _support,
    "residuals": _residuals,
}


def is_outdated_scan(scan: Document, version: int) -> bool:
    """Return whether a checkpoint's scan is of rows that are read otherwise today.

    Up to format 3, offsets were taken out of the targets. Format 2 also read text and times
    otherwise, and did not bring several targets to one scale.
    """
    fields = dict(scan["examples"]["extra"]["items"]) if scan["examples"] else {}
    if version == 3:
        return "offset" in fields
    has_several_targets = scan["targets"] and len(scan["targets"]["mean"]) > 1
    return bool(has_several_targets or scan["tallies"] or "time" in fields)
