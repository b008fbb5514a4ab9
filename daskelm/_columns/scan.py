"""The first pass: column statistics, classes and bounded samples of rows."""

from dataclasses import dataclass

import numpy as np

from daskelm._columns.columns import Columns, survey, to_numbers
from daskelm._columns.moments import Moments
from daskelm._columns.targets import Classes
from daskelm._errors import UserError
from daskelm._rows.block import Block, Parts, Sums
from daskelm._rows.hashing import hash_rows
from daskelm._rows.rows import Rows, count
from daskelm._rows.sample import Sample
from daskelm._validation.shaping_rows import example_keys

SAMPLE_ROWS = 4000


@dataclass(frozen=True)
class Scan(Sums):
    """What the scan found among the rows that have weight; ``sizes`` counts the others too."""

    sizes: tuple[tuple[int, int], ...]
    n_rows: int = 0
    moments: Moments | None = None
    tallies: Parts | None = None
    inputs: Sample | None = None  # distinct in X
    examples: Sample | None = None  # distinct in X and y
    classes: Classes | None = None


@dataclass(frozen=True)
class ScanRequest:
    """What a scan is to find."""

    columns: Columns
    seed: int
    layer: bool  # the makings of a layer; otherwise ``columns`` are a fitted layer's
    classes: bool
    n_examples: int


def scan(rows: Rows, request: ScanRequest) -> Scan:
    found: Scan | None = rows.reduce("scan", _scan_block, request)
    require_rows(found is not None, found is not None and found.n_rows > 0)
    assert found is not None
    return found


def require_rows(any_rows: bool, any_weight: bool) -> None:
    if not any_rows:
        raise UserError("There are no rows to fit.")
    if not any_weight:
        raise UserError("There are no rows to fit: every sample weight is zero.")


def _scan_block(block: Block, request: ScanRequest) -> Scan:
    sizes = count(block)
    block, tallies = (
        survey(block, request.columns)
        if request.layer
        else (to_numbers(block, request.columns), ())
    )
    block = block.weighted()
    if not len(block):
        return Scan(sizes)
    X, weights = block.X, block.weights
    keys = hash_rows(X, request.seed)
    moments = inputs = examples = None
    if request.layer:
        moments = Moments.of(X)
        inputs = Sample.of(_bounded(SAMPLE_ROWS, X.shape[1]), keys, X, weights, weights)
    if request.n_examples:
        size = _bounded(request.n_examples, X.shape[1])
        examples = Sample.of(size, example_keys(keys, block.y, request.seed), X, block.y, weights)
    classes = Classes.of(block.y, weights) if request.classes else None
    return Scan(sizes, len(block), moments, Parts(tallies), inputs, examples, classes)


def _bounded(n_rows: int, n_columns: int) -> int:
    """Shorten a sample of wide rows: to 8 MiB, or to 128 MiB if it is a long one."""
    n_bytes = 2**23 if n_rows <= SAMPLE_ROWS else 2**27
    return int(np.clip(n_bytes // (8 * n_columns), 512 if n_rows <= SAMPLE_ROWS else 2000, n_rows))
