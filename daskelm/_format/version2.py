"""From documents of format 2 to format 3."""

from collections.abc import Callable

from daskelm._format import columns
from daskelm._format.archive import Document


def migrate(node: Document) -> Document:
    """Bring each record up to date, from the innermost outwards."""
    if isinstance(node, list):
        return [migrate(item) for item in node]
    if not isinstance(node, dict):
        return node
    record = {key: migrate(item) for key, item in node.items()}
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
