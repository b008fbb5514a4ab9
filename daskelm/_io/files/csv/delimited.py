"""The cells of CSV and TSV files, as text."""

import csv
import io
import lzma
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import IO, Any
from zipfile import BadZipFile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from daskelm._data.text.cells import MISSING, NUMBER
from daskelm._errors import UserError
from daskelm._io.files.file import NOT_DAMAGE, File

_LONGEST_ROW = 2**23  # bytes
_BATCH_BYTES = _LONGEST_ROW  # a row must fit in a batch
_HEAD_LINES = 100  # in which to find the header and the first row
_TITLE = "If there is a title above the header, pass --skip-rows."


@dataclass(frozen=True)
class Dialect:
    """What cannot be told from a file itself."""

    encoding: str = "utf-8"
    skip_rows: int = 0
    decimal: str | None = None
    date_format: str | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        if (mark := self.delimiter) is not None and (
            len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'
        ):
            raise UserError("--delimiter must be one character, in ASCII, and not a quote.")
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise UserError(f"--encoding: {error}.") from error


@dataclass(frozen=True)
class TextFile:
    """A file and its header. ``names`` are empty where the header leaves a column unnamed."""

    file: File
    dialect: Dialect
    names: list[str]
    delimiter: str
    header_lines: range
    has_rows: bool

    @classmethod
    def of(cls, file: File, dialect: Dialect) -> "TextFile":
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW))
        with _lines(file, dialect, dialect.skip_rows) as stream:
            lines = list(islice(stream, _HEAD_LINES))
            if any("\0" in line for line in lines):
                raise UnicodeError
            # Blank rows, and the "sep=;" that Excel understands, may come first.
            filled = (i for i, x in enumerate(lines) if not re.fullmatch(r"[\s,;]*|sep=.\s*", x))
            if (first := next(filled, None)) is None:
                raise UserError(f"{file.path} is empty.")
            guesses = (_header(lines[first:], mark) for mark in dialect.delimiter or ",;\t|")
            _, names, delimiter, n_lines = max(guesses, key=lambda guess: guess[0])
        has_rows = len(lines) > first + n_lines or len(lines) == _HEAD_LINES
        first += dialect.skip_rows
        text = cls(file, dialect, names, delimiter, range(first, first + n_lines), has_rows)
        if n_lines > 1:
            text.check_quotes()
        if repeated := [name for name, n in Counter(text.columns).items() if n > 1]:
            raise UserError(
                f"{file.path} has several columns named {repeated[0]!r}. Rename them. {_TITLE}"
            )
        return text

    @property
    def columns(self) -> list[str]:
        return list(filter(None, self.names))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The rows as trimmed text, without empty rows and unnamed padding columns."""
        n_empty, is_checked = 0, False
        for batch in self._parsed() if self.has_rows else ():
            if not is_checked and any(map(_has_line_break, batch.columns)):
                is_checked = True
                self.check_quotes()
            batch, n_dropped = self._tidy(batch)
            n_empty += n_dropped
            if len(batch):
                yield batch
        if n_empty:
            rows = "1 empty row" if n_empty == 1 else f"{n_empty:,} empty rows"
            warnings.warn(f"Left out {rows} of {self.file.path}.", stacklevel=1)

    def _parsed(self) -> Iterator[pa.RecordBatch]:
        slots = [str(index) for index in range(len(self.names))]
        ragged = []

        def on_ragged(row: Any) -> str:
            if not row.text.replace(self.delimiter, "").strip():
                return "skip"
            ragged.append(row)
            return "error"

        reading = pa.csv.ReadOptions(
            column_names=slots,
            skip_rows=self.header_lines.stop,
            encoding=self.dialect.encoding,
            block_size=_BATCH_BYTES,
            use_threads=False,
        )
        parsing = pa.csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=len(slots) > 1,  # in a single column, they are empty rows
            invalid_row_handler=on_ragged,
        )
        converting = pa.csv.ConvertOptions(column_types=dict.fromkeys(slots, pa.string()))
        with _opened(self.file, self.dialect) as stream:
            try:
                with pa.csv.open_csv(stream, reading, parsing, converting) as reader:
                    yield from reader
            except pa.ArrowInvalid as error:
                self.check_quotes()  # a stray one shows as a row of any length
                if not ragged:
                    raise
                raise UserError(
                    f"{self.file.path} has {len(slots)} columns in its header but "
                    f"{ragged[0].actual_columns} in the row {ragged[0].text[:60]!r}. Correct that "
                    f"row. {_TITLE}"
                ) from error

    def check_quotes(self) -> None:
        with _lines(self.file, self.dialect, self.header_lines.start) as lines:
            check_quotes(lines, self.delimiter, self.file.path, self.header_lines.start + 1)

    def _tidy(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
        """Also returns the number of empty rows."""
        cells = [pc.utf8_trim_whitespace(texts) for texts in batch.columns]
        filled = [pc.not_equal(texts, "") for texts in cells]
        for index, name in enumerate(self.names):
            # An unnamed first column is the row index that pandas and R write.
            if not name and (index or len(self.names) < 3) and pc.any(filled[index]).as_py():
                raise UserError(
                    f"Column {index + 1} of {self.file.path} has no name in the header. {_TITLE}"
                )
        named = {name: texts for name, texts in zip(self.names, cells, strict=True) if name}
        for name, texts, raw in zip(self.names, cells, batch.columns, strict=True):
            # The parser takes a quote that follows a space for part of the text.
            if name and pc.any(opens := pc.starts_with(texts, '"')).as_py():
                bare = pc.replace_substring_regex(texts, r'^"([^"]*)"$', r"\1")
                named[name] = pc.if_else(pc.and_not(opens, pc.starts_with(raw, '"')), bare, texts)
        repeats_header = reduce(pc.and_, (pc.equal(texts, name) for name, texts in named.items()))
        has_cells = reduce(pc.or_, filled)
        kept, batch = pc.and_not(has_cells, repeats_header), pa.record_batch(named)
        return batch if kept.false_count == 0 else batch.filter(kept), has_cells.false_count


def _header(lines: list[str], delimiter: str) -> tuple[tuple[bool, int], list[str], str, int]:
    """How well a delimiter fits, the names that it gives, itself, and the header's lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    names, n_lines = next(reader), reader.line_num
    fits = len(names) > 1 and len(next(filter(None, reader), names)) == len(names)
    return (fits, len(names)), [name.strip() for name in names], delimiter, n_lines


def _has_line_break(texts: pa.StringArray) -> bool:
    content = texts.buffers()[2].to_pybytes()  # far quicker than searching cell by cell
    return b"\n" in content or b"\r" in content


@contextmanager
def _lines(file: File, dialect: Dialect, skip: int) -> Iterator[Iterator[str]]:
    with _opened(file, dialect) as stream:
        text = io.TextIOWrapper(stream, dialect.encoding, newline="")
        yield (line.lstrip("\ufeff") for line in islice(text, skip, None))


@contextmanager
def _opened(file: File, dialect: Dialect) -> Iterator[IO[bytes]]:
    with file.open_decompressed() as stream:
        try:
            yield stream
        except NOT_DAMAGE:
            raise
        except (UnicodeError, pa.ArrowInvalid, csv.Error) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise UserError(
                    f"{file.path} is not {dialect.encoding} text. Name its encoding, as in "
                    "--encoding cp1252 or --encoding utf-16."
                ) from error
            if "straddl" in str(error) or "field limit" in str(error):
                raise UserError(f"{file.path} has a row of more than 8 MiB.") from error
            raise UserError(f"{file.path} cannot be read as CSV: {error}") from error
        except (EOFError, OSError, lzma.LZMAError, zlib.error, BadZipFile) as error:
            raise UserError(f"{file.path} is truncated or damaged: {error}") from error


_MOST_LINES = 10  # of a note whose every line has, by chance, the separators of a row


def check_quotes(lines: Iterable[str], delimiter: str, path: str, first_line: int) -> None:
    """Parse strictly, which is slow: for files in which some cell runs over several lines."""
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    reader, line = csv.reader(recorded(), delimiter=delimiter, strict=True), first_line
    while True:
        try:
            n_cells = len(next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            # Within one line no row is lost, and spaces after a quote are common.
            if len(record) > 1 or "end of data" in str(error):
                raise UserError(
                    f"A quote in line {line:,} of {path} is never closed: {record[0][:60]!r}. "
                    "Close it, or remove it."
                ) from error
            n_cells = 0
        # Two stray quotes can be valid CSV, as ditto marks are.
        if len(record) > 1 and _are_rows(record, delimiter, n_cells):
            raise UserError(
                f"Quotes join lines {line:,} to {line + len(record) - 1:,} of {path} into one row, "
                "though each looks like a row. Remove the quotes, or double them inside quotes."
            )
        line += len(record)
        record.clear()


def _are_rows(lines: list[str], delimiter: str, n_cells: int) -> bool:
    """Whether each line has a row's cells, and of few lines, numbers where the first has them."""
    first, *rest = (line.split(delimiter) for line in lines if line.strip())
    if not all(len(cells) >= n_cells > 1 for cells in (first, *rest)):
        return False
    numeric = [i for i, cell in enumerate(first[:n_cells]) if re.match(NUMBER, cell.strip())]
    cells = (own[i].strip().lower() for own in rest for i in numeric)
    alike = all(cell in MISSING or re.match(NUMBER, cell.strip('"')) for cell in cells)
    return len(rest) >= _MOST_LINES or alike
