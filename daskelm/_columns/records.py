"""Records, which may leave out a key, as a frame of a model's columns."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import pandas as pd

from daskelm._columns.columns import Columns
from daskelm._columns.names import find, loosely
from daskelm._errors import UserError
from daskelm._rows.inputs.containers import as_records

_LIKE_A_TYPO = 0.75  # difflib's likeness of two names of four letters with one wrong


def completed(X: Any, columns: Columns | None) -> Any:
    """Each record is judged by itself, so that it fares the same in any batch."""
    if columns is None or columns.names is None or (records := as_records(X)) is None:
        return X
    found: dict[tuple, list] = {}
    rows = []
    for index, record in enumerate(records):
        if (own := tuple(record)) not in found:
            found[own] = _keys(record, index, columns, columns.names)
        rows.append([None if key is None else record[key] for key in found[own]])
    return pd.DataFrame(rows, columns=list(columns.names), dtype=object)


def _keys(record: Mapping, index: int, columns: Columns, names: Sequence[str]) -> list:
    """The record's key for each column. An absent one is a gap, where training had gaps."""
    keys, texts = list(record), list(map(str, record))
    spare = {loosely(text) for text in texts if text not in names}
    given = [name for name in names if name in texts or loosely(name) in spare]
    places = dict(zip(given, find(given, texts, f"Record {index}"), strict=True))
    spare -= set(map(loosely, given))
    for column, name in enumerate(names):
        if name in places:
            continue
        typos = get_close_matches(loosely(name), spare, 1, _LIKE_A_TYPO)
        if typos or not columns[column].had_gaps:
            similar = f", but has {typos[0]!r}" if typos else ""
            raise UserError(
                f"Record {index} has no column {name!r}{similar}.", "For a gap, give it as None."
            )
    return [keys[places[name]] if name in places else None for name in names]
