"""Giving a fit a checkpoint, if the settings ask for one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from dask.base import tokenize

from daskelm._arrays import Stacked
from daskelm._columns.moments import Moments
from daskelm._columns.scan import Scan
from daskelm._columns.tally import Tally
from daskelm._columns.targets import Classes
from daskelm._readout.descent import Tall
from daskelm._readout.summaries import Gram, RowSummary, Triangle
from daskelm._rows.block import Each
from daskelm._rows.journal import Checkpoint
from daskelm._rows.rows import Rows
from daskelm._rows.runtime import setting
from daskelm._rows.sample import Sample

# Everything that a pass can return.
_RECORDS = (Classes, Each, Gram, Moments, RowSummary, Sample, Scan, Stacked, Tall, Tally, Triangle)


def wanted() -> bool:
    return bool(setting("checkpoint"))


def resume(rows: Rows, settings: dict[str, Any], seed: int) -> tuple[Rows, int]:
    """Attach the configured checkpoint. Returns the rows, and the seed to go on with."""
    job = {"data": rows.identity(), "blocks": tokenize(rows.sizes or len(rows.parts))}
    job |= {name: _canonical(value) for name, value in settings.items()}
    checkpoint = Checkpoint(Path(setting("checkpoint")).expanduser(), job, seed, _RECORDS)
    return replace(rows, journal=checkpoint), checkpoint.seed


def _canonical(value: Any) -> str:
    return repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
