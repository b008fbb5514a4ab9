"""How a model's columns are stored, and what a scan has found out about them."""

from daskelm._data.columns.calendar import TimeSummary
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Boolean, Category, Numeric, Time
from daskelm._data.columns.inputs import Inputs
from daskelm._data.records import Record, record
from daskelm._data.scan.tally import Tally
from daskelm._data.text.notation import Notation
from daskelm._data.text.packed import Texts
from daskelm._io.format.archive import Document

# fmt: off
_TEXTS = Record("texts", Texts, {"data": "data", "offsets": "offsets"}, Texts.checked)
IN_MODELS = (
    _TEXTS,
    record("columns", Columns, "labels", "text_labels", "count", "allow_missing", "encoders",
           "ranges", "notation", "monotone", passing="trends", lenient="ignores_kinds"),
    record("number", Numeric, "gap_share", "notation"),
    record("boolean", Boolean, "gap_share", "notation"),
    record("time", Time, "gap_share", "notation", "cycles", "zone"),
    record("notation", Notation, "reads", "decimal", "unit", "date_format"),
    record("category", Category, "levels", "n_common", "means", "matching", "merged",
           "dropped_share", cased="case_sensitive"),
    record("inputs", Inputs, "columns", "centre", "gain", "mean", "limits", "keeps_sparse"),
)
IN_SCANS = (
    _TEXTS,
    record("tally", Tally, "name", "declared", "complete", "meanings", "texts", "is_word", "rows",
           "weights", verbatim="declared_as_text", clock="time_summary", durations="has_durations",
           long="has_long_integers"),
    record("clock", TimeSummary, "moments", "zones", stamps="offset_samples"),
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
