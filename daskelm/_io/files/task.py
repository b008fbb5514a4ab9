"""Deciding whether a target column holds quantities or class labels, and reading it as such.

A command is not told whether its task is regression or classification, so `infer_task` judges by
the target's values. It also picks the *target type*, which is the type that the values are read
as: "quantity" for regression, and for class labels "integer", "unsigned", "boolean" or "text".
A label never passes through a float, so that it comes back exactly as it was written.

A *block* is a run of rows that is read at once, and a `Block` has their targets as ``y``. `Cells`
is a column as its distinct texts (``spellings``) and each row's index among them (``rows``). Each
text has a `Meaning`: in order, missing, number, boolean, timestamp, or *word* for any other text.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd

from daskelm._data.rows.block import Block
from daskelm._data.scan.kinds import read_without_encoder
from daskelm._data.text.cells import MINUS_SIGNS, Cells, Meaning, matches
from daskelm._data.text.notation import find_notation
from daskelm._errors import UserError

TargetType = Literal["quantity", "integer", "unsigned", "boolean", "text"]
_DTYPES: dict[TargetType, Any] = {
    "quantity": float,
    "integer": np.int64,
    "unsigned": np.uint64,
    "boolean": bool,
    "text": object,
}
# A target of whole numbers is taken for classes if it has at most this many distinct values.
_MAX_INFERRED_CLASSES = 20
# With more distinct whole numbers than this nobody expects classes, so no hint mentions them.
_MAX_PLAUSIBLE_CLASSES = 100
# This many distinct values settle the task, since they are well above the limit on classes.
_MAX_DISTINCT_VALUES = 2000
# This many rows are enough to tell numbers with a stray word from words with a stray numeral.
_MIN_ROWS_TO_STOP = 1_000_000


@dataclass(frozen=True)
class Task:
    """The type to read a target as, and the reason for it in words that are shown to the user."""

    target_type: TargetType
    reason: str

    @property
    def name(self) -> str:
        return "regression" if self.target_type == "quantity" else "classification"


_NUMERIC = Task("quantity", "the target is numeric")


def infer_task(blocks: Iterable[Any], name: str, requested: str | None) -> Task:
    """Return the task for the target column ``name``, from its values in blocks.

    Blocks are arrays or series, and are read only while they may still change the answer.
    ``requested`` is "regression" or "classification" if the user has said which it is.
    """
    if requested == "regression":
        return Task("quantity", "as asked")
    as_labels = bool(requested)
    is_categorical = has_many_values = False
    counts = None  # The blocks' ``value_counts`` are concatenated, so a value may appear twice.
    for values in blocks:
        if values.ndim > 1 and values.shape[1] > 1:
            if as_labels:
                raise UserError(f"Classification takes one column, and {name!r} has several.")
            return Task("quantity", "the target has several columns")
        column = _as_series(values.ravel() if values.ndim > 1 else values)
        if column.dtype.kind in "Mm":
            raise _times_error(name)
        _check_scalars(column, name)
        is_categorical |= isinstance(column.dtype, pd.CategoricalDtype)
        if has_many_values:
            column = _thinned(column)
        block_counts = _decode_categorical(column).value_counts(sort=False)
        n_distinct = len(block_counts)
        if not as_labels and column.dtype.kind in "iuf" and n_distinct > _MAX_PLAUSIBLE_CLASSES:
            return _NUMERIC  # All blocks have the same dtype, so no later one can hold a word.
        if not n_distinct:
            continue
        # These are too many for classes, and a word is refused when it is read. But only here are
        # the blocks seen together, so a few values of each must show that they have one unit.
        has_many_values |= n_distinct > _MAX_DISTINCT_VALUES
        counts = pd.concat([counts, _thinned(block_counts)])
        if counts.sum() > _MIN_ROWS_TO_STOP:
            # "quantity" and "text" are final. With any other type, later rows may not fit it.
            task = _choose_task(counts, name, as_labels, is_categorical)
            if task and task.target_type in ("quantity", "text"):
                return task
    if counts is not None and (task := _choose_task(counts, name, as_labels, is_categorical)):
        return task
    raise UserError(f"The target {name!r} is empty in every row.")


def _thinned(values: pd.Series) -> pd.Series:
    """Return evenly spaced entries, which are at least `_MAX_DISTINCT_VALUES` or else all."""
    return values.iloc[:: max(len(values) // _MAX_DISTINCT_VALUES, 1)]


def _choose_task(
    counts: pd.Series, name: str, as_labels: bool, is_categorical: bool
) -> Task | None:
    """Return the task for a target's values, or ``None`` if they all spell a missing one.

    ``counts`` has the values as its index, and their numbers of rows. Numbers that are mixed with
    words are refused, unless ``as_labels`` says that the user has asked for classification.
    ``is_categorical`` says whether the column has pandas' categorical dtype.
    """
    content = pd.api.types.infer_dtype(counts.index)
    if content == "boolean":
        return Task("boolean", "the target is true or false")
    if is_categorical and content == "string":  # A text such as "01" is then a name.
        return Task("text", "the target is a category")
    cells = as_written = Cells.of(counts.index)
    row_counts = np.bincount(cells.rows, counts, len(cells.spellings))
    if cells.first(Meaning.WORD) and not as_labels:  # "$5" or "1,5" becomes a plain numeral.
        cells = find_notation(name, cells, row_counts).to_plain(cells)
    _, n_numbers, *n_others = np.bincount(cells.meanings, row_counts, len(Meaning))
    n_texts = sum(n_others)  # These are the rows with booleans, times and words.
    if not (n_numbers or n_texts):
        return None

    is_number = cells.meanings == Meaning.NUMBER
    numbers = cells.values[is_number]
    has_fractions = not (np.isfinite(numbers) & (numbers == np.floor(numbers))).all()
    numerals = cells.spellings.filter(is_number)[:_MAX_DISTINCT_VALUES]
    integers = set() if has_fractions else set(map(_as_decimal, numerals.to_pylist()))
    has_padding = matches(numerals, r"^(0|\+)\d").any()  # Examples are "007" and "+1".
    label_type = "text" if n_texts or has_fractions or has_padding else _integer_type(integers)
    if as_labels or is_categorical:
        return Task(label_type, "as asked" if as_labels else "the target is a category")

    is_formatted = not cells.spellings.equals(as_written.spellings)  # "$5" was rewritten, say.
    if row_and_word := cells.first(Meaning.WORD):
        if n_numbers >= n_texts or is_formatted:
            raise UserError(
                f"The target {name!r} looks numeric but holds {row_and_word[1]!r}. Correct such "
                "cells; if these are classes, pass --task classification."
            )
    elif cells.first(Meaning.TIMESTAMP):
        raise _times_error(name)
    if n_texts:
        return Task("text", "the target is text")
    n_distinct = len(integers)
    if has_fractions or is_formatted or n_distinct > _MAX_PLAUSIBLE_CLASSES:
        return _NUMERIC
    reason = f"the target has {n_distinct} different whole numbers"
    if n_distinct > _MAX_INFERRED_CLASSES or n_distinct == n_numbers:
        return Task("quantity", f"{reason}; if they are classes, pass --task classification")
    return Task(label_type, f"{reason}; if they are quantities, pass --task regression")


def _integer_type(labels: set[Decimal]) -> TargetType:
    """Return an integer type that holds all these whole numbers, or else "text"."""
    for target_type in ("integer", "unsigned"):
        if all(_fits(label, target_type) for label in labels):
            return target_type
    return "text"


def _times_error(name: str) -> UserError:
    return UserError(
        f"The target {name!r} holds times. Turn them into numbers first; if they are classes, "
        "write them as text and pass --task classification."
    )


def target_type_of(classes: np.ndarray | None) -> TargetType:
    """Return the target type of a fitted model, from its classes or ``None`` for a regressor."""
    if classes is None:
        return "quantity"
    if classes.dtype.kind in "iuf":
        return "unsigned" if classes.dtype == np.uint64 else "integer"
    return "boolean" if classes.dtype.kind == "b" else "text"


def read_targets(block: Block, target_type: TargetType) -> Block:
    """Return the rows that have all their targets, with ``y`` as a 2-D array of this type."""
    targets = convert_targets(block, target_type)
    has_targets = targets.notna().all(axis=1).to_numpy()
    y = targets[has_targets].to_numpy(_DTYPES[target_type])
    if not has_targets.all():
        block = replace(block, y=None)[has_targets]
    return replace(block, y=y)


def convert_targets(block: Block, target_type: TargetType) -> pd.DataFrame:
    """Return the targets of all the block's rows in this type, with nulls for missing values."""
    if isinstance(block.y, pd.DataFrame):
        columns = block.y.items()
    else:
        columns = enumerate(map(_as_series, block.y.reshape(len(block), -1).T))
    converted = {}
    for name, column in columns:
        _check_scalars(column, name)
        converted[name] = _convert_column(_decode_categorical(column), target_type, block)
    return pd.DataFrame(converted)


def _convert_column(column: pd.Series, target_type: TargetType, block: Block) -> Any:
    """Return an array of the column's values in this type, of shape (n_rows,).

    ``block`` serves only to say in an error message which row has a bad value.
    """
    if target_type == "text":
        # The label 2.0 keeps its point, as it does in CSV.
        cells = Cells.of(column.astype("string") if column.dtype.kind == "f" else column)
        return np.array([text or None for text in cells.spellings.to_pylist()], object)[cells.rows]
    is_numeric = column.dtype.kind in "biuf"
    if is_numeric:
        numbers = column.to_numpy(float, na_value=np.nan)
    else:
        cells = Cells.of(column)
        if target_type == "quantity":  # A text such as "$5" or "1,5" becomes a plain numeral.
            cells = read_without_encoder(cells, str(column.name))
        if row_and_text := cells.first(Meaning.WORD) or cells.first(Meaning.TIMESTAMP):
            row, text = row_and_text
            raise UserError(
                f"The target should be numeric, but has {text!r} in {block.place(row)}. "
                "Correct the cell; for a decimal comma pass --decimal ','."
            )
        numbers = cells.numbers
    if target_type == "quantity":
        return numbers

    # Floats would round long labels, so ``numbers`` is used only to find the missing values.
    codes, distinct = pd.factorize(column if is_numeric else column.where(~np.isnan(numbers)))
    labels = []
    for code, number in enumerate(map(_as_decimal, distinct.tolist())):
        if not (_fits(number, target_type) and number == int(number)):
            row = int(np.argmax(codes == code))
            expected = (
                "true or false" if target_type == "boolean" else "whole numbers, like its classes"
            )
            raise UserError(
                f"The target should be {expected}, but has {column.iloc[row]} in "
                f"{block.place(row)}."
            )
        labels.append(int(number))
    return pd.array(np.array(labels, _DTYPES[target_type])).take(codes, allow_fill=True)


def _fits(number: Decimal, target_type: TargetType) -> bool:
    """Return whether the number is within the range of a boolean or an integer type."""
    if target_type == "boolean":
        return 0 <= number <= 1
    limits = np.iinfo(_DTYPES[target_type])
    return limits.min <= number <= limits.max


def _as_decimal(value: Any) -> Decimal:
    """Return the exact value of a number, a numeral, or the text "true" or "false"."""
    if not isinstance(value, str):
        return Decimal(value)
    text = re.sub(f"[{MINUS_SIGNS}]", "-", value.strip().lower())
    return Decimal({"true": "1", "false": "0"}.get(text, text))


def _as_series(values: Any) -> pd.Series:
    """Return a 1-D array as a series, converting the NumPy types that pandas cannot work with."""
    if isinstance(values, pd.Series):
        return values
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    if values.dtype.kind in "TV":  # These are variable-length strings and structured dtypes.
        return pd.Series(values.tolist(), dtype=object)
    native = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    return pd.Series(values.astype(native, copy=False))


def _check_scalars(column: pd.Series, name: object) -> None:
    first_value = column.dropna().iloc[:1] if column.dtype == object else ()
    if column.dtype.kind == "c" or not all(map(pd.api.types.is_scalar, first_value)):
        raise UserError(f"The target {name!r} holds lists, records or complex numbers.")


def _decode_categorical(column: pd.Series) -> pd.Series:
    """Return a categorical column in the type of its categories, and any other as it is."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    categories = pd.array(column.cat.categories.to_numpy())
    return pd.Series(categories.take(column.cat.codes.to_numpy(), allow_fill=True))
