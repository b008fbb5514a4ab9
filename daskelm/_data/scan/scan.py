"""The scan: a first pass over all rows that gathers what a fit must know before it starts.

Each block of rows gives a `Scan`, and these add up to the scan of the whole table. It holds the
statistics of each column, the classes, and random samples of bounded size. An *example* is a
sampled row with its target. A *tally* counts the distinct texts in a column of a data frame.

Rows are sampled by their *keys*, which are hashes of their cells' *fingerprints*. A fingerprint is
a number's own value, or a hash of a text; see `daskelm._data.scan.sample`.

From the scan each column gets an *encoder*, which reads its cells as numbers. A category's values
are its *levels*, of which the commonest get one-hot *indicators*. A *gap* is a missing value.
"""

import warnings
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import supported_cycles
from daskelm._data.columns.columns import Columns, check_matrix, quote_some, refusing_non_scalars
from daskelm._data.columns.encoders import Category, Encoder, Numeric, Text, Time
from daskelm._data.columns.inputs import MAX_DENSIFIED_COLUMNS, round_outwards
from daskelm._data.columns.moments import Moments
from daskelm._data.columns.targets import Classes
from daskelm._data.rows.block import Block, Parts, Sums
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.rows.rows import Rows, count_rows
from daskelm._data.scan.kinds import MAX_INDICATORS, fit_encoder, infer_kind, recurring_words
from daskelm._data.scan.sample import Sample, cell_fingerprints, long_integer_keys, target_keys
from daskelm._data.scan.tally import Tally
from daskelm._data.text.cells import (
    Cells,
    Meaning,
    exceeds_exact_integers,
    typed_meaning,
    typed_values,
)
from daskelm._data.text.words import require_short
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT_BYTES, Ints, Matrix

SAMPLE_ROWS = 4000  # This is the length of the samples `Scan.inputs` and `Scan.pairs`.
# A sample of wide rows is cut down to a number of bytes, but not below a number of rows. A sample
# of more rows than a small one has is for training a hidden layer, which is worth higher limits.
_MAX_SMALL_SAMPLE_ROWS = 40_000
_MAX_SMALL_SAMPLE_BYTES = 2**23
_MIN_SMALL_SAMPLE_ROWS = 512
MAX_SAMPLE_BYTES = 2**27
MIN_SAMPLE_ROWS = 2000
# From this many rows on, tiles (the model's piecewise-constant term) learn a category's levels as
# well as one-hot indicators do, so that more than a few indicators would only slow the fit.
_MIN_LONG_TABLE_ROWS = 500_000
_MAX_LONG_TABLE_INDICATORS = 10
# In a model without tiles, only indicators tell levels apart. Their cost, which is
# n_indicators**2 * n_rows multiplications, may then be this much.
_INDICATOR_PRODUCTS = 3e10
# A row's position is known only once all blocks are counted. Until then it is recorded as the
# block's number times this stride, plus the row's number within the block.
_BLOCK_STRIDE = 2**40
TARGET_BITS = 28  # This many trailing bits of a key in `Scan.pairs` are those of the target.


@dataclass(frozen=True)
class ScanRequest:
    """What a scan is to gather.

    Attributes
    ----------
    columns
        The table's columns.
    seed
        The seed of the hashes by which rows are sampled.
    layer
        Whether a new hidden layer will be built, which needs the columns' moments and tallies.
        If not, ``columns`` already have their encoders.
    classes
        Whether the targets are class labels.
    n_examples
        How many examples to sample.
    distinct
        Whether the examples are distinct rows, chosen by their content. If not, they are chosen by
        their position, and may include copies of one row.
    """

    columns: Columns
    seed: int
    layer: bool
    classes: bool
    n_examples: int
    distinct: bool = True


@dataclass(frozen=True)
class Scan(Sums):
    """What a scan gathered from the rows of positive weight. What was not requested is ``None``.

    Attributes
    ----------
    sizes
        A pair of each block's number and its length, which counts rows of zero weight too.
    n_rows
        The number of rows.
    moments
        The mean, variance and range of each column.
    tallies
        If X is a data frame, its ``items`` are the `Tally` of each column.
    inputs
        A sample of the distinct rows of X, without targets, and with the number of copies of each.
    examples
        A sample of rows with their targets.
    classes
        The class labels, with the total weight of each.
    targets
        The mean, variance and range of regression targets.
    pairs
        A sample that holds only keys. For some distinct rows of X, it has a key for every target
        that occurs with them, which shows whether equal inputs tend to have equal targets.
    """

    sizes: tuple[tuple[int, int], ...]
    n_rows: int = 0
    moments: Moments | None = None
    tallies: Parts | None = None
    inputs: Sample | None = None
    examples: Sample | None = None
    classes: Classes | None = None
    targets: Moments | None = None
    pairs: Sample | None = None

    def with_odd_columns(self, columns: Columns, all_levels: bool) -> Columns:
        """Return the columns, with those marked that are free text or that must be split.

        A column of free text or of row identifiers gets a `Text` encoder. A column is *split* if
        words recur among its numbers or dates: those move to an appended categorical column.
        ``all_levels`` says whether categories keep their rare levels. All ambiguous columns are
        refused here, in one message.
        """
        encoders, splits, errors = dict(columns.encoders), {}, []
        for column, tally in enumerate(self.tallies.items if self.tallies else ()):
            try:
                # A second scan finds the columns already split, and splits no more.
                if not columns.splits and (pattern := recurring_words(tally)):
                    splits[column] = pattern
                    _warn_of_words(tally)
                elif column not in encoders and infer_kind(tally, all_levels) is Text:
                    encoders[column] = fit_encoder(tally, 0.0, 1.0, all_levels)
            except UserError as error:
                errors.append(error)
        if errors:
            raise UserError.joined(errors)
        return columns.appending(len(splits), encoders=encoders, splits=columns.splits | splits)

    def with_read_moments(self, columns: Columns) -> "Scan":
        """Return the scan with the moments of the encoded values, and not of the fingerprints.

        The two differ for times, whose fingerprints are in UTC and not local, and for texts such as
        "$1,200", whose fingerprints are hashes. The tallies have the right moments for those.
        """
        if self.moments is None or self.tallies is None:
            return self
        moments = deepcopy(self.moments)
        for column, tally in enumerate(self.tallies.items):
            for name in "mean", "squares", "low", "high":
                if isinstance(columns[column], Text):
                    getattr(moments, name)[column] = 0
                elif summary := tally.parsed.time_summary:
                    getattr(moments, name)[column] = getattr(summary.moments, name)[0]
        return replace(self, moments=moments)

    @property
    def indicators_beside_tiles(self) -> int:
        """How many levels of a category get an indicator if the model will have tiles."""
        return MAX_INDICATORS if self.n_rows < _MIN_LONG_TABLE_ROWS else _MAX_LONG_TABLE_INDICATORS

    @property
    def indicators_in_place_of_tiles(self) -> int:
        """How many levels get an indicator if tiles were wanted, but do not suit the table."""
        tallies = self.tallies.items if self.tallies else ()
        n_wide = sum(len(tally.texts) > MAX_INDICATORS for tally in tallies)
        affordable = min(np.sqrt(_INDICATOR_PRODUCTS / self.n_rows), MAX_DENSIFIED_COLUMNS)
        return max(int(affordable / max(n_wide, 1)), MAX_INDICATORS)

    def fit_columns(self, columns: Columns, all_levels: bool, max_indicators: int) -> Columns:
        """Return the columns with an encoder and a range for each.

        ``all_levels`` makes categories keep their rare levels. About ``max_indicators`` levels of
        each category may get an indicator.
        """
        moments = self.moments
        assert moments is not None
        gap_shares = (moments.gaps / (moments.gaps + moments.count)).tolist()
        exact_ranges = np.array([moments.low, moments.high])
        ranges = round_outwards(exact_ranges)
        if self.tallies is None:  # X is a matrix, so all its columns are numbers.
            encoders: dict[int, Encoder] = {
                column: Numeric(share) for column, share in enumerate(gap_shares) if share
            }
            return replace(columns, encoders=encoders, ranges=ranges)

        encoders = {}
        for column, tally in enumerate(self.tallies.items):
            encoder = columns[column]
            if not isinstance(encoder, Text):
                encoder = fit_encoder(
                    tally, gap_shares[column], moments.min_weight, all_levels, max_indicators
                )
            if isinstance(encoder, Time) and self.inputs:
                ranges[:, column] = exact_ranges[:, column]  # A forecast starts at the last time.
                times = encoder.read(columns.split(self.inputs.X).iloc[:, column])
                encoder = replace(encoder, cycles=supported_cycles(times))
            if isinstance(encoder, Category | Text):
                ranges[:, column] = np.nan
            if encoder != Numeric():  # Plain numbers without gaps need no encoder of their own.
                encoders[column] = encoder
        return replace(columns, encoders=encoders, ranges=ranges)


def scan(rows: Rows, request: ScanRequest) -> Scan:
    """Read all rows once and return what was requested. Raise a `UserError` if there are none."""
    summary: Scan = rows.reduce("scan", _scan_block, request)
    require_rows(
        any_rows=summary is not None, any_weight=summary is not None and summary.n_rows > 0
    )
    if summary.examples is not None:
        block_starts = np.array(rows.with_sizes(summary.sizes).starts)
        blocks, rows_in_block = np.divmod(summary.examples.block.position, _BLOCK_STRIDE)
        examples = summary.examples.with_fields(position=block_starts[blocks] + rows_in_block)
        summary = replace(summary, examples=examples)
    return summary


def require_rows(any_rows: bool, any_weight: bool) -> None:
    """Raise a `UserError` unless a pass found some rows, and some with a positive weight."""
    if not any_rows:
        raise UserError("There are no rows to fit.")
    if not any_weight:
        raise UserError("There are no rows to fit: every sample weight is zero.")


def _warn_of_words(tally: Tally) -> None:
    shown = quote_some(tally.parsed.words.sort().to_pylist())
    warnings.warn(
        f"Column {tally.name!r} has {shown} beside its numbers or dates. They are read as levels.",
        stacklevel=2,
    )


def _scan_block(block: Block, request: ScanRequest) -> Scan:
    """Return the scan of one block of rows."""
    if request.layer:
        X, tallies = tally_block(block, request.columns)
    else:
        X = request.columns.read(block).X
        tallies = None

    # The samples are drawn from the rows of positive weight, with a frame's cells not encoded.
    kept = block
    if block.position is None:
        kept = replace(block, position=block.index * _BLOCK_STRIDE + np.arange(len(block)))
    kept = kept.weighted()
    if not len(kept):
        return Scan(count_rows(block))
    if len(kept) < len(block):
        X = X[block.weights > 0]
    if not isinstance(kept.X, pd.DataFrame):
        kept = replace(kept, X=X)
    weights = kept.weights

    keys = hash_rows(X, request.seed)
    if tallies:
        rounded = [column for column, tally in enumerate(tallies.items) if tally.has_long_integers]
        keys += long_integer_keys(kept.X, rounded)
    inputs = Sample.of(_sample_size(SAMPLE_ROWS, X.shape[1]), keys, Block(kept.X, None, weights))
    examples = pairs = None
    if request.n_examples:
        y_keys = target_keys(kept.y, request.seed)
        pairs = _sample_pairs(keys, y_keys)
        if request.distinct:
            keys = mix(keys + y_keys, request.seed)
            # Equal rows are different examples if their group, offset or time differs.
            for values in kept.groups, kept.offset, kept.time:
                if values is not None:
                    keys = mix(keys ^ values.view(np.uint64), request.seed)
        else:
            keys = mix(block.weighted().positions.astype(np.uint64), request.seed + 2)
        examples = Sample.of(_sample_size(request.n_examples, X.shape[1]), keys, kept)

    is_regression = kept.y is not None and not request.classes
    return Scan(
        sizes=count_rows(block),
        n_rows=len(kept),
        moments=Moments.of(X, weights) if request.layer else None,
        tallies=tallies,
        inputs=inputs,
        examples=examples,
        classes=Classes.of(kept.y, weights) if request.classes else None,
        targets=Moments.of(kept.y, weights) if is_regression else None,
        pairs=pairs,
    )


def _sample_pairs(input_keys: Ints, y_keys: Ints) -> Sample:
    """Return a block's `Scan.pairs`, given a key for each row's inputs and one for its target.

    A pair's key begins with bits of the inputs' key. A sample keeps the smallest keys, so the pairs
    with equal inputs are kept or dropped together.
    """
    input_bits = (input_keys >> TARGET_BITS) << TARGET_BITS
    keys = input_bits | (y_keys >> (64 - TARGET_BITS))
    return Sample.of(SAMPLE_ROWS, keys, Block(np.empty((len(keys), 0))))


def tally_block(block: Block, columns: Columns) -> tuple[Matrix, Parts | None]:
    """Return the checked fingerprints of a block's cells and, for a frame, each column's tally.

    The fingerprints have X's shape. The tallies count only the rows of positive weight.
    """
    if not isinstance(block.X, pd.DataFrame):
        X = check_matrix(block.X, block, columns)
        if X.dtype.kind in "iu" and exceeds_exact_integers(X):
            warnings.warn(
                "X has whole numbers of 16 digits or more, which are rounded. If they are "
                "identifiers, pass a data frame.",
                stacklevel=1,
            )
        return X, None

    frame = columns.split(block.X)
    X = np.zeros(frame.shape, order="F")
    may_be_level = np.zeros_like(X, bool)
    has_weight = block.weights > 0
    weights = block.weights[has_weight]
    tallies = []
    for index, (_, column) in enumerate(frame.items()):
        name, encoder = columns.name(index), columns[index]
        if isinstance(encoder, Text):
            # A column that the model leaves out is all zeros, so that it tells no rows apart.
            X[:, index] = cell_fingerprints(Cells.of(column)) if encoder.has_words else 0
            tallies.append(Tally(name, overflowed=True))
            continue
        with refusing_non_scalars(column):
            if typed_meaning(column):
                X[:, index] = typed_values(column)
                counted = column if has_weight.all() else column[has_weight]
                tallies.append(Tally.of_typed(name, counted, X[has_weight, index], weights))
                continue
            cells = Cells.of(column)
        require_short(cells.spellings, name)
        X[:, index] = cell_fingerprints(cells)
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        tallies.append(Tally.of_cells(name, declared, cells.take(has_weight), weights))
        may_be_level[:, index] = ((cells.meanings == Meaning.MISSING) & ~cells.empty)[cells.rows]
    # Whether a cell such as "NA" is missing or a category's level depends on the whole column, so
    # it is not refused yet.
    check_matrix(np.where(may_be_level, 0, X) if may_be_level.any() else X, block, columns)
    return X, Parts(tuple(tallies))


def _sample_size(n_wanted: int, n_columns: int) -> int:
    """Return how many rows a sample may have, which is fewer than wanted if they are wide."""
    row_bytes = FLOAT_BYTES * n_columns
    if n_wanted <= _MAX_SMALL_SAMPLE_ROWS:
        return min(n_wanted, max(_MAX_SMALL_SAMPLE_BYTES // row_bytes, _MIN_SMALL_SAMPLE_ROWS))
    return min(n_wanted, max(MAX_SAMPLE_BYTES // row_bytes, MIN_SAMPLE_ROWS))


def sample_bytes(n_examples: int, n_rows: int | None, n_columns: int) -> int:
    """Return the memory that a scan's examples take, for a table of ``n_rows`` if that is known."""
    return FLOAT_BYTES * n_columns * min(_sample_size(n_examples, n_columns), n_rows or n_examples)
