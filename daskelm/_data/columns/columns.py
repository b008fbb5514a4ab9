"""Match the columns of new data to those of a model, and read them as a matrix of floats.

`Columns` holds an *encoder* for each column, which reads its cells as numbers, as times in seconds,
or as the codes of a category's levels. Data comes as lazy `Rows`, which yield one `Block` of rows
at a time, or as *records*, which are dictionaries from names to values. A *gap* is a missing value.

The matrix has a column for each *given* one, and may have *appended* ones that are read from those:
a category of the words that recur among a column's numbers, such as "unknown", and the *scores* of
a column of free text. Those are the outputs of its *word neurons*, a bag-of-words ridge model.
"""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, partial
from statistics import mode
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import scipy.sparse as sp

from daskelm._data.columns.encoders import (
    AnyKind,
    Category,
    CellError,
    Encoder,
    Numeric,
    Text,
    Time,
)
from daskelm._data.columns.word_neurons import WordNeurons, with_fold_keys
from daskelm._data.rows.block import Block
from daskelm._data.rows.inputs.containers import as_records
from daskelm._data.rows.rows import Rows
from daskelm._data.text.cells import Cells, Meaning, matches, plain_number_columns
from daskelm._data.text.notation import PLAIN, Notation
from daskelm._errors import Remedy, UserError, first_few
from daskelm._math.arrays import Floats, Ints, Matrix, dense
from daskelm._math.kernels.columns import all_within, as_floats

MAX_MAGNITUDE = 1e150  # Beyond this, sums of squares overflow.
LEAVE_OUT = Remedy("Leave it out of X.", "Leave it out (--drop).")
_CORRECT_CELL = Remedy(
    "Correct the cell, or convert the column.",
    "Correct the cell, or say how to read it (--decimal, --date-format).",
)
_MAX_NAMES_SHOWN = 12  # A message lists this many names, and counts the rest.
_MIN_TYPO_SIMILARITY = 0.75  # difflib gives this to two names of four letters that differ in one.

_Kind = TypeVar("_Kind")  # This is a class of encoder.


@dataclass(frozen=True)
class Columns:
    """What a model has learned about the columns of X. Columns are numbered from zero.

    Attributes
    ----------
    labels
        A data frame's column labels, converted to text, or ``None`` for a matrix.
    text_labels
        Whether all labels were text to begin with. Only then do they count as `names`.
    count
        The number of columns, with any appended ones. Only the given ones have labels.
    allow_missing
        Whether gaps are accepted.
    encoders
        The encoder of each column that needs one. The others are plain numbers without gaps.
    ranges : array of shape (2, count)
        Each column's least and greatest value in training, or NaN if that is unknown.
    ignores_kinds
        Whether times, numbers and booleans may stand for each other, with times as seconds since
        1970. This is true only of models from files of format version 1.
    trends
        The columns whose values will not recur, such as the time in a forecast. Each maps to
        whether it still serves as a linear input.
    notation
        How the columns that are not in ``encoders`` write numbers as text, such as with a decimal
        comma.
    monotone
        The columns with a monotonic constraint. Each maps to 1 if predictions may only rise with
        it, or to -1 if they may only fall. The hidden layer may not read these columns.
    splits
        The columns of numbers or times among which words recur, each with a regular expression for
        its words. Such a word is a gap in its own column, and a level in an appended one.
    words
        The word neurons of the columns of text, whose scores are appended last.
    """

    labels: tuple[str, ...] | None
    text_labels: bool
    count: int
    allow_missing: bool
    encoders: dict[int, Encoder]
    ranges: Floats
    ignores_kinds: bool = False
    trends: dict[int, bool] = field(default_factory=dict)
    notation: Notation | None = PLAIN
    monotone: dict[int, int] = field(default_factory=dict)
    splits: dict[int, str] = field(default_factory=dict)
    words: tuple[WordNeurons, ...] = ()

    @classmethod
    def of(cls, rows: Rows, allow_missing: bool) -> "Columns":
        """Return the columns of some rows, before anything is known of their content."""
        if rows.names is not None:
            _refuse_repeated_names(rows.names, "X")
        return cls(
            labels=rows.names,
            text_labels=rows.text_names,
            count=rows.n_columns,
            allow_missing=allow_missing,
            encoders={},
            ranges=np.full((2, rows.n_columns), np.nan),
        )

    def __getitem__(self, column: int) -> Encoder:
        """Return the encoder of any column."""
        return self.encoders.get(column) or Numeric(notation=self.notation)

    @property
    def names(self) -> tuple[str, ...] | None:
        """The feature names in scikit-learn's sense, which exist only if all labels were text."""
        return self.labels if self.text_labels else None

    def name(self, column: int) -> str:
        """Return a column's name, or one such as "x3" if the columns have no names."""
        if column >= self.n_given:
            column = self.sources[column]
        return f"x{column}" if self.names is None else self.names[column]

    @cached_property
    def n_given(self) -> int:
        """The number of columns that X must have, which leaves out the appended ones."""
        return self.count - len(self.splits) - sum(words.n_outputs for words in self.words)

    @property
    def given_names(self) -> list[str]:
        return list(map(self.name, range(self.n_given)))

    @cached_property
    def sources(self) -> Ints:
        """For each column, the number of the given column that it is read from."""
        scores = [words.column for words in self.words for _ in range(words.n_outputs)]
        return np.array([*range(self.n_given), *self.splits, *scores])

    def all_names(self, given_names: list[str]) -> list[str]:
        """Return the names of the given columns, followed by a name for each appended one."""
        of_splits = [f"{given_names[column]} words" for column in self.splits]
        of_scores = [
            f"{given_names[words.column]} score {output}"
            for words in self.words
            for output in range(words.n_outputs)
        ]
        return given_names + of_splits + of_scores

    def by_given(self, values: Floats) -> Floats:
        """Add each appended column's values to those of its source.

        ``values`` has shape (..., count), and the result has shape (..., n_given).
        """
        sums = values[..., : self.n_given].copy()
        for column in range(self.n_given, self.count):
            sums[..., self.sources[column]] += values[..., column]
        return sums

    @cached_property
    def left_out(self) -> frozenset[int]:
        """The columns of text that the model does not read, so that new rows may lack them.

        If the model reads no column at all, this is empty, since rows must have some column.
        """
        unread = frozenset(self._of_kind(Text)) - {words.column for words in self.words}
        return unread if len(unread) < self.n_given else frozenset()

    @property
    def needed_labels(self) -> tuple[str, ...]:
        """The labels of the columns that new rows must have."""
        return tuple(
            label for column, label in enumerate(self.labels or ()) if column not in self.left_out
        )

    @cached_property
    def has_text(self) -> bool:
        """Whether any column is a category or free text, which a matrix cannot give."""
        return bool(self.categories or self._of_kind(Text))

    def _of_kind(self, kind: type[_Kind]) -> dict[int, _Kind]:
        """Return the encoders of this class, by column."""
        return {
            column: encoder
            for column, encoder in self.encoders.items()
            if isinstance(encoder, kind)
        }

    def appending(self, n_columns: int, **changes: Any) -> "Columns":
        """Return the columns with ``n_columns`` appended ones.

        ``changes`` are new values of the fields that describe them, such as ``splits``.
        """
        ranges = np.pad(self.ranges, [(0, 0), (0, n_columns)], constant_values=np.nan)
        return replace(self, count=self.count + n_columns, ranges=ranges, **changes)

    def without_words(self) -> "Columns":
        """Return the columns with every column of free text marked as not to be read."""
        return replace(self, encoders=self.encoders | dict.fromkeys(self._of_kind(Text), Text()))

    def split(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return a frame of the given columns with the recurring words moved to appended ones."""
        if not self.splits:
            return frame
        series = [column for _, column in frame.items()]
        for column, pattern in self.splits.items():
            cells = Cells.of(series[column])
            is_word = (cells.meanings == Meaning.WORD) & matches(cells.spellings, f"^({pattern})$")
            words = pc.if_else(is_word, pc.utf8_lower(cells.spellings), "").take(cells.rows)
            series.append(pd.Series(pd.array(words, "string[pyarrow]"), frame.index))
            if is_word.any():
                series[column] = series[column].astype(object).mask(is_word[cells.rows], None)
        return pd.concat(series, axis=1)

    @cached_property
    def width(self) -> int:
        """The number of the hidden layer's inputs, with one-hot and other derived ones."""
        return self.count + sum(encoder.width - 1 for encoder in self.encoders.values())

    @cached_property
    def categories(self) -> dict[int, Category]:
        """The encoders of the categorical columns."""
        return self._of_kind(Category)

    @cached_property
    def converted_times(self) -> dict[int, Time]:
        """The encoders of the times that must be converted to local seconds if X is a matrix.

        A matrix gives such times as seconds in UTC, or as numbers such as 20240131.
        """
        times = self._of_kind(Time).items()
        return {column: time for column, time in times if time.differs_from_utc or time.is_compact}

    def with_notation(self, decimal: str | None, date_format: str | None) -> "Columns":
        """Return the columns with a decimal mark and a date format that the user has stated."""
        amounts = Notation("amounts", decimal) if decimal else self.notation
        encoders = dict(self.encoders)
        for column, encoder in self.encoders.items():
            if isinstance(encoder, Time):
                if date_format and not encoder.is_compact:
                    encoders[column] = replace(
                        encoder, notation=Notation("dates", date_format=date_format)
                    )
            elif isinstance(encoder, Numeric) and encoder.notation == self.notation:
                encoders[column] = replace(encoder, notation=amounts)
        return replace(self, encoders=encoders, notation=amounts)

    def _matches_by_name(self, rows: Rows) -> bool:
        """Return whether the columns of these rows are identified by name, and not by position.

        Labels that are not text may be mere positions, so they count only if the model and the rows
        have some in common.
        """
        if self.labels is None or rows.names is None:
            return False
        return (self.text_labels and rows.text_names) or not set(self.labels).isdisjoint(rows.names)

    def check(self, rows: Rows, owner: str = "the model") -> Rows:
        """Return the rows, after checking their number of columns if names cannot be matched.

        The messages are scikit-learn's, in which ``owner`` names the estimator.
        """
        if self._matches_by_name(rows):
            return rows
        if rows.n_columns != self.n_given:
            raise UserError(
                f"X has {rows.n_columns} features, but {owner} is expecting {self.n_given} "
                "features as input."
            )
        if self.names is not None:
            warnings.warn(
                f"X does not have valid feature names, but {owner} was fitted with feature names. "
                "Its columns are taken in the order of feature_names_in_.",
                stacklevel=2,
            )
        elif rows.names and rows.text_names:
            warnings.warn(
                f"X has feature names, but {owner} was fitted without feature names. Its columns "
                "are taken in their order.",
                stacklevel=2,
            )
        return rows

    def matched(self, rows: Rows) -> Rows:
        """Return rows with just these columns in this order, if they can be matched by name."""
        if self.labels and rows.names and rows.names != self.labels and self._matches_by_name(rows):
            positions = find_columns(self.needed_labels, rows.names, "X")
            # Any column can stand in for one that is not read.
            for column in sorted(self.left_out):
                positions.insert(column, 0)
            rows = rows.apply(_select_columns, positions)
            return replace(rows, names=self.labels, n_columns=self.n_given)
        return rows

    def with_final_words(self) -> "Columns":
        """Return the columns that score any text as a prediction does, and not by its fold."""
        final = partial(replace, fold_weights=None, cuts=None, folds_by_content=False)
        return replace(self, words=tuple(map(final, self.words)))

    def read(self, block: Block) -> Block:
        """Return the block with X as a checked matrix of numbers, local times and level codes."""
        if isinstance(block.X, pd.DataFrame):
            return replace(block, X=check_matrix(self._read_frame(block), block, self))
        if self.has_text:
            raise UserError("The model has text columns, so X must be a data frame.")
        X = check_matrix(block.X, block, self)
        if self.converted_times:
            X = dense(X).astype(float)
            for column, encoder in self.converted_times.items():
                X[:, column] = encoder.local(X[:, column])
        return replace(block, X=X)

    def _read_frame(self, block: Block) -> Floats:
        """Return the columns of a block's data frame as floats, followed by the words' scores."""
        frame = self.split(block.X)
        X = np.empty((len(block), self.count), order="F")
        plain = [i for i in plain_number_columns(frame) if type(self[i]) is Numeric]
        X[:, plain] = frame.iloc[:, plain].to_numpy(float)
        for column in sorted(set(range(frame.shape[1])).difference(plain)):
            encoder, cells = self[column], frame.iloc[:, column]
            if self.ignores_kinds and isinstance(encoder, Numeric):
                encoder = AnyKind(encoder.gap_share, notation=None)
            try:
                with refusing_non_scalars(cells):
                    X[:, column] = encoder.read(cells)
            except CellError as error:
                raise UserError(
                    f"Column {self.name(column)!r} held {self[column].kind}s in training, but has "
                    f"{error.text!r} in {block.place(error.row)}.",
                    _CORRECT_CELL,
                ) from None
        if self.words:
            if self.words[0].folds_by_content:
                block = with_fold_keys(block, X[:, : frame.shape[1]])
            scores = []
            for words in self.words:
                with refusing_non_scalars(texts := block.X.iloc[:, words.column]):
                    scores.append(words.scores(texts, block))
            X[:, frame.shape[1] :] = np.hstack(scores)
        return X


def _select_columns(block: Block, positions: list[int]) -> Block:
    return replace(block, X=getattr(block.X, "iloc", block.X)[:, positions])


def find_columns(wanted: Sequence[str], present: Sequence[str], where: str) -> list[int]:
    """Return the position in ``present`` of each wanted name, or raise a `UserError`.

    A name without an exact match may differ in letter case or outer spaces, if just one such column
    is left over. ``where`` names the table in error messages.
    """
    positions = _match_names(wanted, present, where)
    if absent := [name for name in wanted if name not in positions]:
        raise UserError(
            f"{where} has no column {quote_some(absent)}. It has {quote_some(present)}."
        )
    return [positions[name] for name in wanted]


def _match_names(wanted: Sequence[str], present: Sequence[str], where: str) -> dict[str, int]:
    """Return the position of each wanted name that is present, by the rules of `find_columns`."""
    _refuse_repeated_names(present, where)
    wanted_names = set(wanted)
    positions = {}
    left_over = defaultdict(list)
    for position, name in enumerate(present):
        if name in wanted_names:
            positions[name] = position
        else:
            left_over[normalise_name(name)].append(position)
    for name in wanted:
        if name not in positions:
            similar = left_over.pop(normalise_name(name), [])
            if len(similar) == 1:
                positions[name] = similar[0]
    return positions


def _refuse_repeated_names(names: Sequence[str], where: str) -> None:
    if len(set(names)) < len(names):
        raise UserError(f"{where} has several columns named {mode(names)!r}.")


def normalise_name(name: str) -> str:
    """Return a column's name without differences in Unicode form, outer spaces or letter case."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def quote_some(names: Sequence[str]) -> str:
    """Return the first few names in quotes, and the number of the others."""
    return first_few(list(map(repr, names)), _MAX_NAMES_SHOWN)


def records_to_frame(X: Any, columns: Columns | None) -> Any:
    """Return records or a frame's ``values`` as a data frame, and any other X unchanged.

    The keys of each record are matched separately, so that a record is read alike in any batch.
    """
    is_matrix_of_objects = isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OU"
    if columns and columns.labels and is_matrix_of_objects and X.shape[1] == columns.n_given:
        return pd.DataFrame(X, columns=list(columns.labels)).infer_objects()
    records = as_records(X)
    if not (records and columns and columns.names):
        return X
    matched_keys: dict[tuple, dict[str, Any]] = {}
    rows = []
    for index, record in enumerate(records):
        keys = tuple(record)
        if keys not in matched_keys:
            matched_keys[keys] = _match_keys(keys, f"Record {index}", columns)
        rows.append({name: record[key] for name, key in matched_keys[keys].items()})
    return pd.DataFrame(rows, columns=list(columns.names), dtype=object)


def _match_keys(keys: tuple, where: str, columns: Columns) -> dict[str, Any]:
    """Return a dictionary from each column's name to the record's key for that column.

    A column that the record lacks is left out, and is read as a gap. That is an error if training
    had no gaps in it, or if an unused key looks like a misspelling of its name.
    """
    positions = _match_names(columns.given_names, list(map(str, keys)), where)
    matched = {name: keys[position] for name, position in positions.items()}
    unused = {normalise_name(str(key)): key for key in set(keys) - set(matched.values())}
    for column, name in enumerate(columns.given_names):
        if name in matched or column in columns.left_out:
            continue
        typos = get_close_matches(normalise_name(name), unused, n=1, cutoff=_MIN_TYPO_SIMILARITY)
        if typos or not columns[column].had_gaps:
            similar = f", but has {unused[typos[0]]!r}" if typos else ""
            raise UserError(
                f"{where} has no column {name!r}{similar}.", "For a gap, give it as None."
            )
    return matched


@contextmanager
def refusing_non_scalars(column: pd.Series) -> Iterator[None]:
    """While a column is read, raise a `UserError` if it has complex numbers, lists or records."""
    if column.dtype.kind == "c":
        raise UserError(f"Complex data not supported: column {column.name!r}.")
    try:
        yield
    except (TypeError, NotImplementedError) as error:  # pandas and Arrow cannot hash such cells.
        raise UserError(f"Column {column.name!r} holds lists or records.", LEAVE_OUT) from error


def check_matrix(X: Any, block: Block, columns: Columns) -> Matrix:
    """Return X as a dense or CSR matrix of real numbers, or raise a `UserError`.

    Infinite and huge values are refused. So are gaps, unless X is dense and the columns allow them.
    ``block`` serves only to say in the message where the offending row is.
    """
    is_sparse = sp.issparse(X)
    if is_sparse:
        X = sp.csr_array(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    elif X.dtype.kind == "O":
        with suppress(TypeError, ValueError):  # Objects that are not numbers are refused below.
            X = pd.DataFrame(X).astype("Float64").to_numpy(float, na_value=np.nan)
    if X.dtype.kind not in "biuf":
        raise UserError(f"X holds {X.dtype} values. Pass real numbers, or a data frame.")
    if X.shape[1] != columns.count:
        raise UserError(f"Block {block.index} of X has {X.shape[1]} columns, not {columns.count}.")
    values = X.data if is_sparse else X
    if X.dtype.kind != "f" or all_within(as_floats(np.ravel(values, "K")), MAX_MAGNITUDE):
        return X

    is_bad = abs(X.astype(float, copy=False)) >= MAX_MAGNITUDE
    problem = "infinity, or a value beyond 1e150,"
    if not is_bad.max():  # Then the check above has failed on a NaN.
        if columns.allow_missing and not is_sparse:
            return X
        is_bad = X != X
        reason = "sparse input allows none" if is_sparse else "missing='error'"
        problem = f"a missing value (NaN; {reason})"
    row, column = np.transpose(is_bad.nonzero())[0]
    name = column if columns.names is None else repr(columns.name(column))
    raise UserError(f"X has {problem} in column {name}, {block.place(row)}.")
