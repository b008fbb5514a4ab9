"""What a target column is: a quantity or class labels, and of which type."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from daskelm._columns.text import DRESSED_NUMBER, NO_LABEL, Cells, Meaning, is_in, matches
from daskelm._errors import UserError
from daskelm._rows.block import Block

Style = Literal["quantity", "integer", "boolean", "text"]
FEW = 20  # distinct whole numbers that are taken for classes
_ROWS_TO_JUDGE = 1_000_000


@dataclass(frozen=True)
class Task:
    style: Style
    reason: str

    @property
    def name(self) -> str:
        return "regression" if self.style == "quantity" else "classification"


def infer_task(pieces: Iterable[Any], name: str, asked: str | None) -> Task:
    """Judge a target by its first rows. ``asked`` is the value of ``--task``."""
    if asked == "regression":
        return Task("quantity", "as asked")
    whole: set[float] = set()
    fractions = padded = False
    n_numbers = n_words = 0
    stray = None
    for piece in pieces:
        if piece.ndim > 1 and piece.shape[1] > 1:
            return Task("quantity", "the target has several columns")
        column = pd.Series(piece.ravel() if piece.ndim > 1 else piece)
        if column.dtype.kind in "Mm":
            raise UserError(f"The target {name!r} holds times. Turn them into numbers first.")
        if pd.api.types.infer_dtype(np.asarray(column.dropna())) == "boolean":
            return Task("boolean", "the target is true or false")
        if column.dtype.kind in "iuf":
            numbers = column.dropna().to_numpy(float)
        else:
            cells = Cells.of(column)
            meanings = cells.meanings[cells.rows]
            numbers = cells.numbers[meanings == Meaning.NUMBER]
            n_words += int(np.sum(meanings > Meaning.NUMBER))
            stray = stray or cells.first(Meaning.WORD)
            padded |= bool(matches(cells.spellings, r"^(0|\+)\d").any())
        n_numbers += len(numbers)
        fractions |= bool((numbers != np.floor(numbers)).any())
        whole.update(np.unique(numbers)[: 10 * FEW].tolist())
        if n_numbers + n_words > _ROWS_TO_JUDGE:
            break
    if not n_numbers + n_words:
        raise UserError(f"The target {name!r} is empty in every row.")
    # A label is text wherever a number would not give it back as it was typed.
    labels: Style = "text" if n_words or fractions or padded else "integer"
    if asked:
        return Task(labels, "as asked")
    if stray and (n_numbers >= n_words or _looks_numeric(stray[1])):
        raise UserError(
            f"The target {name!r} looks numeric but holds {stray[1]!r}. Correct such cells; for a "
            "decimal comma pass --decimal ','; if these are classes, pass --task classification."
        )
    if n_words:
        return Task("text", "the target is text")
    if fractions or len(whole) > 5 * FEW:
        return Task("quantity", "the target is numeric")
    count = f"the target has {len(whole)} different whole numbers"
    if len(whole) > FEW or len(whole) == n_numbers:
        return Task("quantity", f"{count}; if they are classes, pass --task classification")
    return Task(labels, f"{count}; if they are quantities, pass --task regression")


def _looks_numeric(text: str) -> bool:

    return re.match(DRESSED_NUMBER, text) is not None


def style_of(classes: np.ndarray | None) -> Style:
    """How to read targets so that they compare with a model's."""
    if classes is None:
        return "quantity"
    return (
        "boolean"
        if classes.dtype.kind == "b"
        else "integer"
        if classes.dtype.kind in "iuf"
        else "text"
    )


def read_targets(block: Block, style: Style) -> Block:
    """Give the targets their style, and drop the rows that have none."""
    frame = restyle(block, style)
    present = frame.notna().all(axis=1).to_numpy()
    y = frame[present].to_numpy(
        {"quantity": float, "boolean": bool, "text": object}.get(style, float)
    )
    if style == "integer" and np.array_equal(y, np.clip(np.floor(y), -(2**53), 2**53)):
        y = y.astype(np.int64)
    if not present.all():
        block = replace(block, y=None)[present]
    return replace(block, y=y)


def restyle(block: Block, style: Style) -> pd.DataFrame:
    y = (
        block.y
        if isinstance(block.y, pd.DataFrame)
        else pd.DataFrame(block.y.reshape(len(block), -1))
    )
    return pd.DataFrame({name: _restyle(column, style, block) for name, column in y.items()})


def _restyle(column: pd.Series, style: Style, block: Block) -> Any:
    if style == "text":
        cells = Cells.of(column)
        absent = is_in(pc.utf8_lower(cells.spellings), NO_LABEL)
        return np.where(absent, None, cells.spellings.to_numpy(zero_copy_only=False))[cells.rows]
    if column.dtype.kind in "biuf":
        numbers = column.to_numpy(float, na_value=np.nan)
    else:
        cells = Cells.of(column)
        if stray := cells.first(Meaning.WORD) or cells.first(Meaning.TIMESTAMP):
            raise UserError(
                f"The target should be numeric, but has {stray[1]!r} in {block.place(stray[0])}. "
                "Correct the cell; for a decimal comma pass --decimal ','."
            )
        numbers = cells.numbers
    return pd.array(numbers, "Float64").astype("boolean") if style == "boolean" else numbers
