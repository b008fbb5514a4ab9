"""From documents of format 1, which stored the first release's classes by name, to format 2."""

from typing import Any

from daskelm._format.archive import Document

# Each class's tag in format 2, and the keys that changed.
_RECORDS: dict[str, tuple[str, dict[str, str]]] = {
    "Model": ("model", {"sharpness": "inverse_temperature"}),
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


def migrate(document: Document) -> Document:
    """A model file's document."""
    content = entries(retag(document))
    model, settings = content["model"], _settings(content)
    loss = {"type": "loss", "name": settings["readout"]["loss"]}
    return {"model": model | {"loss": loss}, "settings": settings}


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


def _settings(content: dict[str, Document]) -> Document:
    readout = {"type": "readout options", "loss": "squared_error"} | entries(content["parameters"])
    return {
        "type": "settings",
        "classify": content["classifier"],
        "hidden": content["hidden"] if isinstance(content["hidden"], str) else "count",
        "layer": {"type": "layer options"} | entries(content["layer"]),
        "class_weight": readout.pop("class_weight", None),
        "random_state": readout.pop("random_state"),
        "readout": readout,
    }
