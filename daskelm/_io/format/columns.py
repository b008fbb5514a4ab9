"""How a model's columns are stored, and what a scan has found out about them."""

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Boolean, Category, Numeric, Time
from daskelm._data.columns.inputs import Inputs
from daskelm._data.records import Record, record
from daskelm._data.scan.tally import Tally
from daskelm._data.text.notation import Notation
from daskelm._data.text.packed import Texts
from daskelm._data.text.zones import Clock
from daskelm._io.format.archive import Document

# fmt: off
_TEXTS = Record("texts", Texts, {"data": "data", "offsets": "offsets"}, Texts.checked)
IN_MODELS = (
    _TEXTS,
    record("columns", Columns, "labels", "text_labels", "count", "allow_missing", "encoders",
           "ranges", "lenient", "notation", "monotone", passing="trends"),
    record("number", Numeric, "gap_share", "lenient", "notation"),
    record("boolean", Boolean, "gap_share", "lenient", "notation"),
    record("time", Time, "gap_share", "lenient", "notation", "cycles", "zone"),
    record("notation", Notation, "reads", "decimal", "unit", "date_format"),
    record("category", Category, "levels", "n_common", "means", "matching", "cased", "merged",
           "dropped_share"),
    record("inputs", Inputs, "columns", "centre", "gain", "mean", "limits", "keeps_sparse"),
)
IN_SCANS = (
    _TEXTS,
    record("tally", Tally, "name", "declared", "verbatim", "complete", "meanings", "texts",
           "is_word", "rows", "weights", "clock", "durations", "long"),
    record("clock", Clock, "moments", "zones", "stamps"),
)
# fmt: on

# By tag: the keys that format 2 lacks, each with the value that reads a column as it did.
SINCE_FORMAT_2: dict[str, Document] = {
    "columns": {"notation": None, "monotone": {"type": "mapping", "items": []}},
    "number": {"notation": None},
    "boolean": {"notation": None},
    "time": {"notation": None, "zone": "UTC"},
    "category": {"cased": False, "merged": [], "dropped_share": 0.0},
    "tally": {"clock": None, "durations": False, "long": False},
}
