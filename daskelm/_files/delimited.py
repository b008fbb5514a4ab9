"""CSV and TSV files, parsed once into Parquet pieces that every pass then reads."""

import csv
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem

from daskelm._columns.names import find
from daskelm._columns.tally import or_declare
from daskelm._columns.text import MISSING, NUMBER, is_in, matches
from daskelm._errors import UserError

_BATCH_BYTES = 2**23
_TITLE = "If there is a title above the header, pass --skip-rows."


@dataclass(frozen=True)
class Dialect:
    """What cannot be told from a file itself."""

    encoding: str = "utf-8"
    skip_rows: int = 0
    decimal: str = "."
    date_format: str | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise UserError("--delimiter must be one character.")


@dataclass(frozen=True)
class Verbatim:
    """The columns to leave as typed: those ``named``, and any outside ``used`` if that is given."""

    named: Sequence[str]
    used: Sequence[str] = ()

    def __contains__(self, name: str) -> bool:
        named, used = self._folded
        return name.casefold() in named or bool(used and name.casefold() not in used)

    @cached_property
    def _folded(self) -> list[set[str]]:
        return [{name.strip().casefold() for name in names} for names in (self.named, self.used)]


def spool(
    system: AbstractFileSystem,
    paths: Sequence[str],
    dialect: Dialect,
    as_text: Verbatim,
    folder: Path,
) -> list[str]:
    """Write the files' rows to ``folder``. Returns the pieces' paths."""
    columns: list[str] = []
    numeric: dict[str, bool] = {}
    pieces: list[str] = []
    for path in paths:
        for batch in _batches(system, path, dialect):
            columns = columns or batch.column_names
            if batch.num_columns > len(columns):
                find(batch.column_names, columns, paths[0])  # names the column that it lacks
            cells = batch.select(find(columns, batch.column_names, path)).columns
            content = {}
            for name, texts in zip(columns, cells, strict=True):
                texts = _standard(texts, name, dialect)
                keep = name in as_text or not numeric.get(name, True)
                content[name] = texts if keep else _typed(texts, name, path, numeric)
            pieces.append(str(folder / f"{len(pieces):06d}.parquet"))
            pq.write_table(
                pa.table(content), pieces[-1], use_dictionary=False, write_statistics=False
            )
    if not pieces:
        raise UserError(f"{paths[0]} has a header but no rows.")
    return pieces


def _batches(system: AbstractFileSystem, path: str, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    """The rows as trimmed text, without blank rows and unnamed padding columns."""
    with _explained(path, dialect):
        names, delimiter, n_lines = _header(system, path, dialect)
        slots = [str(index) for index in range(len(names))]
        ragged = []

        def on_ragged(row: Any) -> str:
            if not row.text.replace(delimiter, "").strip():
                return "skip"
            ragged.append(row)
            return "error"

        options = {
            "read_options": pa.csv.ReadOptions(
                column_names=slots,
                skip_rows=n_lines,
                encoding=dialect.encoding,
                block_size=_BATCH_BYTES,
                use_threads=False,
            ),
            "parse_options": pa.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            "convert_options": pa.csv.ConvertOptions(
                column_types=dict.fromkeys(slots, pa.string())
            ),
        }
        try:
            with (
                system.open(path, "rb", compression="infer") as file,
                pa.csv.open_csv(file, **options) as reader,
            ):
                yield from filter(len, (_tidy(batch, names, path) for batch in reader))
        except pa.ArrowInvalid as error:
            if not ragged:
                raise
            raise UserError(
                f"{path} has {len(names)} columns in its header but {ragged[0].actual_columns} in "
                f"the row {ragged[0].text[:60]!r}. Correct that row. {_TITLE}"
            ) from error


@contextmanager
def _explained(path: str, dialect: Dialect) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, pa.ArrowInvalid) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise UserError(
                f"{path} is not {dialect.encoding} text. Name its encoding, as in --encoding "
                "cp1252 or --encoding utf-16."
            ) from error
        raise UserError(f"{path} cannot be read as CSV: {error}") from error
    except LookupError as error:
        raise UserError(f"--encoding: {error}.") from error
    except (EOFError, zlib.error, csv.Error, OSError) as error:
        raise UserError(f"{path} is truncated or unreadable: {error}") from error


def _header(system: AbstractFileSystem, path: str, dialect: Dialect) -> tuple[list[str], str, int]:
    """The column names, the delimiter, and how many lines there are above the first row."""
    with system.open(
        path, "rt", compression="infer", encoding=dialect.encoding, newline=""
    ) as file:
        lines = [
            line.lstrip("\ufeff")
            for line in islice(file, dialect.skip_rows, dialect.skip_rows + 100)
        ]
    if any("\0" in line for line in lines):
        raise UnicodeError
    # Blank rows, and the "sep=;" that Excel understands, may come first.
    first = next((i for i, x in enumerate(lines) if not re.fullmatch(r"[\s,;]*|sep=.\s*", x)), None)
    if first is None:
        raise UserError(f"{path} is empty.")

    def parse(delimiter: str) -> tuple[tuple[bool, int], list[str], str, int]:
        reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
        names, n_lines = next(reader), reader.line_num
        fits = len(names) > 1 and len(next(filter(None, reader), names)) == len(names)
        return (fits, len(names)), [name.strip() for name in names], delimiter, n_lines

    _, names, delimiter, n_lines = max(map(parse, dialect.delimiter or ",;\t|"), key=lambda x: x[0])
    named = list(filter(None, names))
    if repeated := [name for name in named if named.count(name) > 1]:
        raise UserError(f"{path} has several columns named {repeated[0]!r}. Rename them. {_TITLE}")
    return names, delimiter, dialect.skip_rows + first + n_lines


def _tidy(batch: pa.RecordBatch, names: list[str], path: str) -> pa.RecordBatch:
    cells = [pc.utf8_trim_whitespace(texts) for texts in batch.columns]
    filled = [pc.not_equal(texts, "") for texts in cells]
    for index, name in enumerate(names):
        # An unnamed first column is the row index that pandas and R write.
        if not name and (index or len(names) < 3) and pc.any(filled[index]).as_py():
            raise UserError(f"Column {index + 1} of {path} has no name in the header. {_TITLE}")
    named = {name: texts for name, texts in zip(names, cells, strict=True) if name}
    for name, texts in named.items():
        # The parser takes a quote that follows a space for part of the text.
        if pc.any(pc.starts_with(texts, '"')).as_py():
            named[name] = pc.replace_substring_regex(texts, r'^"([^"]*)"$', r"\1")
    repeats_header = reduce(pc.and_, (pc.equal(texts, name) for name, texts in named.items()))
    kept = pc.and_not(reduce(pc.or_, filled), repeats_header)
    batch = pa.record_batch(named)
    return batch if kept.false_count == 0 else batch.filter(kept)


def _standard(texts: pa.Array, name: str, dialect: Dialect) -> pa.Array:
    """Rewrite numbers and dates that the dialect describes in their standard form."""
    if dialect.decimal == ",":
        grouped = matches(texts, r"^[+-]?[1-9]\d{0,2}([. \x{a0}\x{202f}]\d{3})+(,\d+)?$")
        texts = pc.if_else(grouped, pc.replace_substring_regex(texts, r"[^\d,+-]", ""), texts)
        if (pointed := matches(texts, r"^[+-]?\d*\.\d+$")).any():
            raise UserError(
                f"Column {name!r} has {texts[int(pointed.argmax())].as_py()!r}, although --decimal "
                "says that the decimal mark is a comma."
            )
        texts = pc.replace_substring_regex(texts, r"^([+-]?\d*),(\d+([eE][+-]?\d+)?)$", r"\1.\2")
    if dialect.date_format:
        import pandas as pd

        times = pd.to_datetime(
            texts.to_pandas(), format=dialect.date_format, errors="coerce", utc=True
        )
        texts = pc.coalesce(pc.strftime(pa.array(times), "%Y-%m-%d %H:%M:%S"), texts)
    return texts


def _typed(texts: pa.Array, name: str, path: str, numeric: dict[str, bool]) -> pa.Array:
    """Floats, if the column's first values were all numbers; ``numeric`` remembers that."""
    if numeric.get(name):
        try:
            return texts.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    missing = is_in(pc.utf8_lower(texts), MISSING)
    if missing.all():
        return pa.nulls(len(texts))
    signed = pc.replace_substring(texts, "\u2212", "-")
    stray = ~(missing | matches(signed, NUMBER))
    if not numeric.setdefault(name, not stray.any()):
        return texts
    if stray.any():
        raise UserError(
            f"Column {name!r} holds numbers, but {path} also has "
            f"{texts[int(stray.argmax())].as_py()!r} in it.",
            or_declare("Correct or empty such cells, or leave it out (--drop)"),
        )
    return pc.if_else(missing, None, signed).cast(pa.float64())
