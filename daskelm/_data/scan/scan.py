"""The first pass: what the columns hold, the classes, and bounded samples of the rows."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import supported_cycles
from daskelm._data.columns.columns import Columns, checked, flat_cells
from daskelm._data.columns.encoders import Encoder, Numeric, Time, typed_meaning, typed_values
from daskelm._data.columns.inputs import widened
from daskelm._data.columns.moments import Moments
from daskelm._data.columns.targets import Classes
from daskelm._data.rows.block import Block, Parts, Sums
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.rows.rows import Rows, count
from daskelm._data.scan.kinds import MOST_INDICATORS, fit_encoder
from daskelm._data.scan.sample import Sample, cell_fingerprints, lost_digits, target_keys
from daskelm._data.scan.tally import Tally, as_read
from daskelm._data.text.cells import Cells, Meaning
from daskelm._errors import UserError
from daskelm._math.arrays import Ints, Matrix

SAMPLE_ROWS = 4000
_LONG_SAMPLE = 40_000  # rows; a longer one is for shaping a layer, and worth more memory
# From these rows on, tiles learn the levels as well, and indicators only slow the dense layer.
_LONG_TABLE, _FEW_INDICATORS = 500_000, 10
_PLACE_BITS = 40
TARGET_BITS = 28  # of a pair's key; the leading ones are those of its inputs


@dataclass(frozen=True)
class ScanRequest:
    """What a scan is to find. Without ``layer``, the ``columns`` are those of a fitted one."""

    columns: Columns
    seed: int
    layer: bool
    classes: bool
    n_examples: int
    distinct: bool = True  # whether examples are distinct rows, or any rows by their positions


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
    targets: Moments | None = None  # of real ones
    pairs: Sample | None = None  # of some inputs, the key of every target that they come with

    def fit_columns(self, columns: Columns, all_levels: bool, tiles: bool) -> Columns:
        """Give each column the encoder of what it holds."""
        assert self.moments is not None
        most = _FEW_INDICATORS if tiles and self.n_rows >= _LONG_TABLE else MOST_INDICATORS
        moments = self.moments
        gaps = (moments.gaps / (moments.gaps + moments.count)).tolist()
        encoders: dict[int, Encoder] = {i: Numeric(gaps[i]) for i in np.flatnonzero(gaps).tolist()}
        ranges = widened(exact := np.array([moments.low, moments.high]))
        for i, tally in enumerate(self.tallies.items if self.tallies else ()):
            encoders[i] = fit_encoder(tally, gaps[i], moments.lightest, all_levels, most)
            if isinstance(time := encoders[i], Time) and self.inputs:
                ranges[:, i] = exact[:, i]  # a forecast starts from the last time
                encoders[i] = replace(
                    time, cycles=supported_cycles(time.read(self.inputs.X.iloc[:, i]))
                )
            ranges[:, i] = ranges[:, i] if encoders[i].is_input else np.nan
        special = {i: encoders[i] for i in sorted(encoders) if encoders[i] != Numeric()}
        return replace(columns, encoders=special, ranges=ranges)


def scan(rows: Rows, request: ScanRequest) -> Scan:
    found: Scan | None = rows.reduce("scan", _scan_block, request)
    require_rows(found is not None, found is not None and found.n_rows > 0)
    assert found is not None
    if found.moments and found.tallies:
        found = replace(found, moments=as_read(found.moments, found.tallies.items))
    if found.examples is not None:
        starts = np.cumsum([0, *(rows.with_sizes(found.sizes).sizes or ())])
        blocks, within = np.divmod(found.examples.block.position, 1 << _PLACE_BITS)
        found = replace(
            found, examples=found.examples.with_fields(position=starts[blocks] + within)
        )
    return found


def require_rows(any_rows: bool, any_weight: bool) -> None:
    if not any_rows:
        raise UserError("There are no rows to fit.")
    if not any_weight:
        raise UserError("There are no rows to fit: every sample weight is zero.")


def _scan_block(block: Block, request: ScanRequest) -> Scan:
    sizes, raw = count(block), block
    if block.position is None:
        # Positions are known only once all blocks are counted. Until then, the high bits hold the
        # block's number and the low bits the row's number in it.
        raw = replace(block, position=(block.index << _PLACE_BITS) + np.arange(len(block)))
    raw = raw.weighted()
    if request.layer:
        X, tallies = survey(block, request.columns)
    else:
        X, tallies = request.columns.read(block).X, None
    if not len(raw):
        return Scan(sizes)
    X, weights = X if len(raw) == len(block) else X[block.weights > 0], raw.weights
    raw = raw if isinstance(raw.X, pd.DataFrame) else replace(raw, X=X)
    keys = hash_rows(X, request.seed)
    if tallies and (long := [i for i, tally in enumerate(tallies.items) if tally.long]):
        keys += lost_digits(raw.X, long)
    moments = inputs = examples = pairs = None
    if request.layer:
        moments = Moments.of(X, weights)
    if request.layer or request.n_examples:
        inputs = Sample.of(_bounded(SAMPLE_ROWS, X.shape[1]), keys, Block(raw.X, None, weights))
    if request.n_examples:
        targets_keys = target_keys(raw.y, request.seed)
        pairs = _pairs(keys, targets_keys)
        size = _bounded(request.n_examples, X.shape[1])
        if request.distinct:
            keys = mix(keys + targets_keys, request.seed)
            # Equal rows of another group, time or offset are other examples.
            for values in raw.groups, raw.offset, raw.time:
                if values is not None:
                    keys = mix(keys ^ values.view(np.uint64), request.seed)
            examples = Sample.of(size, keys, raw)
        else:
            positions = block.weighted().positions.astype(np.uint64)
            examples = Sample.of(size, mix(positions, request.seed + 2), raw)
    classes = Classes.of(raw.y, weights) if request.classes else None
    real = request.layer and raw.y is not None and not request.classes
    targets = Moments.of(raw.y, weights) if real else None
    return Scan(sizes, len(raw), moments, tallies, inputs, examples, classes, targets, pairs)


def _pairs(inputs: Ints, targets: Ints) -> Sample:
    keys = inputs >> TARGET_BITS << TARGET_BITS | targets >> 64 - TARGET_BITS
    return Sample.of(SAMPLE_ROWS, keys, Block(np.empty((len(keys), 0))))


def survey(block: Block, columns: Columns) -> tuple[Matrix, Parts | None]:
    """A block's fingerprints and, for a frame, a tally of each column's rows that have weight."""
    if not isinstance(block.X, pd.DataFrame):
        X = checked(block.X, block, columns)
        if X.dtype.kind in "iu" and X.size and max(int(X.max()), -int(X.min())) > 2**53:
            warnings.warn(
                "X has whole numbers of 16 digits or more, which are rounded. If they are "
                "identifiers, pass a data frame.",
                stacklevel=1,
            )
        return X, None
    X, tallies = np.empty(block.X.shape, order="F"), []
    counted = block.weights > 0
    weights, doubtful = block.weights[counted], np.zeros(X.shape, bool, order="F")
    for index, (_, column) in enumerate(block.X.items()):
        name = columns.name(index)
        with flat_cells(column):
            if typed_meaning(column):
                X[:, index], own = (
                    typed_values(column),
                    column if counted.all() else column[counted],
                )
                tallies.append(Tally.of_typed(name, own, X[counted, index], weights))
                continue
            cells, declared = Cells.of(column), isinstance(column.dtype, pd.CategoricalDtype)
        X[:, index] = cell_fingerprints(cells)
        tallies.append(Tally.of_cells(name, declared, cells.take(counted), weights))
        doubtful[:, index] = ((cells.meanings == Meaning.MISSING) & ~cells.empty)[cells.rows]
    # Whether a cell such as "NA" is a gap depends on the whole column, so it is not refused yet.
    checked(np.where(doubtful, 0, X) if doubtful.any() else X, block, columns)
    return X, Parts(tuple(tallies))


def _bounded(n_rows: int, n_columns: int) -> int:
    """Shorten a sample of wide rows: to 8 MiB, or to 128 MiB if it is a long one."""
    n_bytes, fewest = (2**23, 512) if n_rows <= _LONG_SAMPLE else (2**27, 2000)
    return int(np.clip(n_bytes // (8 * n_columns), fewest, n_rows))


def sample_bytes(n_examples: int, n_rows: int | None, n_columns: int) -> int:
    """Of the examples that a scan keeps."""
    kept = _bounded(n_examples, n_columns)
    return 8 * n_columns * min(kept, n_rows or kept)
