"""What a target column is: a quantity or class labels, and of which type."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd

from daskelm._data.rows.block import Block
from daskelm._data.scan.kinds import read_alone
from daskelm._data.text.cells import Cells, Meaning, matches
from daskelm._errors import UserError

Style = Literal["quantity", "integer", "unsigned", "boolean", "text"]
_DTYPES: dict[Style, Any] = {
    "quantity": float,
    "integer": np.int64,
    "unsigned": np.uint64,
    "boolean": bool,
    "text": object,
}
_LIMITS: dict[Style, tuple[int, int]] = {
    "integer": (-(2**63), 2**63 - 1),
    "unsigned": (0, 2**64 - 1),
    "boolean": (0, 1),
}
FEW = 20  # distinct whole numbers that are taken for classes
_MANY = 100  # distinct whole numbers that nobody would expect to be classes
_MOST_COUNTED = 2000  # well above the limit on classes
_ENOUGH_ROWS = 1_000_000  # to tell a stray word among numbers from a numeral among words


@dataclass(frozen=True)
class Task:
    style: Style
    reason: str

    @property
    def name(self) -> str:
        return "regression" if self.style == "quantity" else "classification"


@dataclass
class _Evidence:
    """What a target has held so far."""

    n_numbers: int = 0
    n_words: int = 0
    n_truths: int = 0
    whole: set[int] = field(default_factory=set)
    fractions: bool = False
    padded: bool = False
    declared: bool = False
    written: bool = False  # whether some numbers were such as "$5" or "1,5"
    stray: str | None = None

    def add(self, column: pd.Series, name: str, as_labels: bool) -> None:
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        self.declared |= declared
        column = _decoded(column).dropna()
        if pd.api.types.infer_dtype(column) == "boolean":
            self.n_truths += len(column)
        elif column.dtype.kind in "iuf":
            self.n_numbers += len(column)
            self._add_numbers(column.to_numpy(float), column.unique()[:_MOST_COUNTED].tolist())
        elif declared:
            self.n_words += len(column)
        else:
            typed = Cells.of(column)
            cells = typed if as_labels else read_alone(typed, name)
            self.written |= not cells.spellings.equals(typed.spellings)
            if not as_labels and cells.first(Meaning.TIMESTAMP) and not cells.first(Meaning.WORD):
                raise _holds_times(name)
            is_number, meanings = cells.meanings == Meaning.NUMBER, cells.meanings[cells.rows]
            self.n_numbers += int(np.sum(meanings == Meaning.NUMBER))
            self.n_words += int(np.sum(meanings > Meaning.NUMBER))
            if self.stray is None and (word := cells.first(Meaning.WORD)):
                self.stray = word[1]
            self.padded |= bool(matches(cells.spellings, r"^(0|\+)\d").any())
            numerals = cells.spellings.filter(is_number)[:_MOST_COUNTED].to_pylist()
            self._add_numbers(cells.numbers[meanings == Meaning.NUMBER], numerals)

    def _add_numbers(self, numbers: np.ndarray, distinct: list[Any]) -> None:
        self.fractions |= not (np.isfinite(numbers) & (numbers == np.floor(numbers))).all()
        if not self.fractions and len(self.whole) < _MOST_COUNTED:
            self.whole.update(int(_exact(value)) for value in distinct)

    @property
    def n_rows(self) -> int:
        return self.n_numbers + self.n_words + self.n_truths

    @property
    def labels(self) -> Style:
        """A label is text wherever a number would not give it back as it was typed."""
        if self.n_words or self.n_truths or self.fractions or self.padded:
            return "text"
        for style in ("integer", "unsigned"):
            low, high = _LIMITS[style]
            if low <= min(self.whole) and max(self.whole) <= high:
                return style
        return "text"


def infer_task(pieces: Iterable[Any], name: str, asked: str | None) -> Task:
    """Judge a target, reading on while the verdict may change. ``asked`` is that of ``--task``."""
    if asked == "regression":
        return Task("quantity", "as asked")
    seen = _Evidence()
    for piece in pieces:
        if piece.ndim > 1 and piece.shape[1] > 1:
            if asked:
                raise UserError(f"Classification takes one column, and {name!r} has several.")
            return Task("quantity", "the target has several columns")
        column = _series(piece.ravel() if piece.ndim > 1 else piece)
        if column.dtype.kind in "Mm":
            raise _holds_times(name)
        seen.add(_scalars(column, name), name, bool(asked))
        if seen.fractions and column.dtype.kind == "f" and not asked:
            break  # a column has one type, so no word can follow
        many = len(seen.whole) > (_MOST_COUNTED - 1 if asked or seen.declared else _MANY)
        if seen.n_rows > _ENOUGH_ROWS and (seen.n_words or seen.fractions or many):
            break
    if not seen.n_rows:
        raise UserError(f"The target {name!r} is empty in every row.")
    return _verdict(seen, name, asked)


def _holds_times(name: str) -> UserError:
    return UserError(
        f"The target {name!r} holds times. Turn them into numbers first; if they are classes, "
        "write them as text and pass --task classification."
    )


def _verdict(seen: _Evidence, name: str, asked: str | None) -> Task:
    if seen.n_truths == seen.n_rows:
        return Task("boolean", "the target is true or false")
    if asked:
        return Task(seen.labels, "as asked")
    if seen.declared:
        return Task(seen.labels, "the target is a category")
    if seen.stray and (seen.n_numbers >= seen.n_words or seen.written):
        raise UserError(
            f"The target {name!r} looks numeric but holds {seen.stray!r}. Correct such cells; "
            "if these are classes, pass --task classification."
        )
    if seen.n_words or seen.n_truths:
        return Task("text", "the target is text")
    if seen.fractions or seen.written or len(seen.whole) > _MANY:
        return Task("quantity", "the target is numeric")
    count = f"the target has {len(seen.whole)} different whole numbers"
    if len(seen.whole) > FEW or len(seen.whole) == seen.n_numbers:
        return Task("quantity", f"{count}; if they are classes, pass --task classification")
    return Task(seen.labels, f"{count}; if they are quantities, pass --task regression")


def style_of(classes: np.ndarray | None) -> Style:
    """How to read targets so that they compare with a model's."""
    if classes is None:
        return "quantity"
    if classes.dtype.kind in "iuf":
        return "unsigned" if classes.dtype == np.uint64 else "integer"
    return "boolean" if classes.dtype.kind == "b" else "text"


def read_targets(block: Block, style: Style) -> Block:
    """Give the targets their style, and drop the rows that have none."""
    frame = restyle(block, style)
    present = frame.notna().all(axis=1).to_numpy()
    y = frame[present].to_numpy(_DTYPES[style])
    if not present.all():
        block = replace(block, y=None)[present]
    return replace(block, y=y)


def restyle(block: Block, style: Style) -> pd.DataFrame:
    """The targets in their style, with nulls for gaps. No label passes through a float."""
    if isinstance(block.y, pd.DataFrame):
        columns = dict(block.y.items())
    else:
        columns = dict(enumerate(map(_series, block.y.reshape(len(block), -1).T)))
    return pd.DataFrame(
        {
            name: _restyle(_decoded(_scalars(column, name)), style, block)
            for name, column in columns.items()
        }
    )


def _restyle(column: pd.Series, style: Style, block: Block) -> Any:
    if style == "text":
        # The label 2.0 keeps its point, as it does in CSV.
        cells = Cells.of(column.astype("string") if column.dtype.kind == "f" else column)
        return np.array([text or None for text in cells.spellings.to_pylist()], object)[cells.rows]
    if column.dtype.kind in "biuf":
        numbers = column.to_numpy(float, na_value=np.nan)
    else:
        cells = Cells.of(column)
        cells = read_alone(cells, str(column.name)) if style == "quantity" else cells
        if stray := cells.first(Meaning.WORD) or cells.first(Meaning.TIMESTAMP):
            raise UserError(
                f"The target should be numeric, but has {stray[1]!r} in {block.place(stray[0])}. "
                "Correct the cell; for a decimal comma pass --decimal ','."
            )
        numbers = cells.numbers
    if style == "quantity":
        return numbers
    if column.dtype.kind not in "biuf":
        column = column.where(~np.isnan(numbers))  # the floats only say where the gaps are
    rows, distinct = pd.factorize(column)
    labels = [_label(value, style) for value in distinct.tolist()]
    if None in labels:
        row = int(np.argmax(rows == labels.index(None)))
        expected = "true or false" if style == "boolean" else "whole numbers, like its classes"
        raise UserError(
            f"The target should be {expected}, but has {column.iloc[row]} in {block.place(row)}."
        )
    return pd.array(np.array(labels, _DTYPES[style])).take(rows, allow_fill=True)


def _label(value: Any, style: Style) -> int | None:
    """The whole number that a value is or spells, if the style can hold it."""
    number = _exact(value)
    low, high = _LIMITS[style]
    return int(number) if low <= number <= high and number == int(number) else None


def _exact(value: Any) -> Decimal:
    if not isinstance(value, str):
        return Decimal(value)
    text = value.strip().lower()
    return Decimal({"true": "1", "false": "0"}.get(text, text.replace("\u2212", "-")))


def _series(values: Any) -> pd.Series:
    if isinstance(values, pd.Series):
        return values
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    if values.dtype.kind in "TV":
        return pd.Series(values.tolist(), dtype=object)
    native = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    return pd.Series(values.astype(native, copy=False))


def _scalars(column: pd.Series, name: object) -> pd.Series:
    sample = column.dropna().iloc[:1] if column.dtype == object else ()
    if column.dtype.kind == "c" or not all(map(pd.api.types.is_scalar, sample)):
        raise UserError(f"The target {name!r} holds lists, records or complex numbers.")
    return column


def _decoded(column: pd.Series) -> pd.Series:
    """A category's values in their own type."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    levels = pd.array(column.cat.categories.to_numpy())
    return pd.Series(levels.take(column.cat.codes.to_numpy(), allow_fill=True))
