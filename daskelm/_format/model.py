"""The model file. Renaming a record or one of its fields changes the format."""

from pathlib import Path
from typing import Any

from daskelm._arrays import Stacked
from daskelm._columns.columns import Columns
from daskelm._columns.encoder import Category, Encoder
from daskelm._columns.targets import Classes
from daskelm._format import archive as _archive
from daskelm._layer.features import Features
from daskelm._layer.layer import Layer, Neurons
from daskelm._layer.warp import Warp
from daskelm._model.model import Model
from daskelm._readout.readout import Choice, Readout
from daskelm._readout.summaries import Gram, RowSummary, Triangle
from daskelm._validation.seen import Seen

FORMAT = 1
_RECORDS = (
    *(Model, Features, Columns, Layer, Encoder, Category, Neurons, Warp, Seen, Classes),
    *(Readout, Choice, Gram, Triangle, RowSummary, Stacked),
)


def write(path: Path, content: dict[str, Any]) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; a model is saved as one file.")
    _archive.write(path, "model", FORMAT, content)


def read(path: Path) -> dict[str, Any]:
    return _archive.read(path, "model", FORMAT, _RECORDS)
