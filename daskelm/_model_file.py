"""The model file. Renaming a record or one of its fields changes the format."""

from pathlib import Path
from typing import Any

from daskelm import _archive
from daskelm._data.columns import Columns
from daskelm._data.targets import Classes
from daskelm._math.arrays import Stacked
from daskelm._math.encoder import Category, Encoder
from daskelm._math.layer import Layer, Neurons
from daskelm._math.summaries import Gram, RowSummary, Triangle
from daskelm._math.warp import Warp
from daskelm._training.features import Features
from daskelm._training.model import Choice, Model, Readout
from daskelm._training.seen import Seen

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
