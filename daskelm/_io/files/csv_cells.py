"""Splitting one CSV or TSV file into its header and batches of cells, all of them as text.

Arrow does the parsing. This module finds the header and the delimiter, tidies what people and
spreadsheets leave in such files, and refuses a file that would lose rows to a stray quote. What the
cells mean is decided elsewhere. As in Python's `csv`, a *record* is one parsed row, which spans
several lines if a quoted cell has line breaks.
"""

import csv
import io
import lzma
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import dropwhile, islice
from typing import IO, Any
from zipfile import BadZipFile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from daskelm._data.text.cells import MISSING_SPELLINGS, NUMBER_PATTERN
from daskelm._errors import UserError
from daskelm._io.files.file import File, as_user_error

_MAX_ROW_BYTES = 2**23
_BATCH_BYTES = _MAX_ROW_BYTES  # Arrow needs each row to fit in a batch.
_MAX_HEAD_LINES = 100  # The header and the first row are looked for in this many lines.
# Up to this many lines of a quoted cell may each, by chance, have as many delimiters as a row.
_MAX_LINES_LIKE_ROWS = 10
# Blank rows may come before the header, and so may the line "sep=;" that Excel understands.
_LINE_BEFORE_HEADER = re.compile(r"[\s,;]*|sep=.\s*")
_MAX_CHARACTERS_SHOWN = 60  # A message shows this much of a faulty row.
_TITLE_ADVICE = "If there is a title above the header, pass --skip-rows."


@dataclass(frozen=True)
class Dialect:
    """The user's options for reading CSV, which cannot always be told from the file itself.

    ``skip_rows`` counts the lines above the header, ``decimal`` is the decimal mark, and
    ``date_format`` is in the notation of `strptime`. Stored checkpoints recognise their data by
    this class's repr, so its name and its fields must stay as they are.
    """

    encoding: str = "utf-8"
    skip_rows: int = 0
    decimal: str | None = None
    date_format: str | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        delimiter = self.delimiter
        if delimiter is not None and (
            len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'
        ):
            raise UserError("--delimiter must be one character, in ASCII, and not a quote.")
        with as_user_error("--encoding", LookupError):
            "".encode(self.encoding)


@dataclass(frozen=True)
class CsvFile:
    """A CSV file whose header has been read.

    ``header`` has an empty text for each unnamed column. ``header_lines`` are the numbers of the
    header's lines, from 0; there are several if a quoted name has a line break.
    """

    file: File
    dialect: Dialect
    header: list[str]
    delimiter: str
    header_lines: range
    has_rows: bool

    @classmethod
    def of(cls, file: File, dialect: Dialect) -> "CsvFile":
        """Find the file's header, and the delimiter that fits its first lines best."""
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_BYTES))
        with _open_lines(file, dialect, n_skipped=dialect.skip_rows) as stream:
            head = list(islice(stream, _MAX_HEAD_LINES))
            if any("\0" in line for line in head):  # UTF-16 can pass as UTF-8 that is full of NULs.
                raise UnicodeError
            lines = list(dropwhile(_LINE_BEFORE_HEADER.fullmatch, head))
            if not lines:
                raise UserError(f"{file.path} is empty.")
            delimiter = max(dialect.delimiter or ",;\t|", key=partial(_delimiter_score, lines))
            records = _parse_head(lines, delimiter)
            header = [name.strip() for name in next(records)]
        start = dialect.skip_rows + len(head) - len(lines)
        csv_file = cls(
            file,
            dialect,
            header,
            delimiter,
            header_lines=range(start, start + records.line_num),
            has_rows=len(lines) > records.line_num or len(head) == _MAX_HEAD_LINES,
        )
        if records.line_num > 1:
            csv_file._check_quotes()
        for name, count in Counter(header).items():
            if name and count > 1:
                raise UserError(
                    f"{file.path} has several columns named {name!r}. Rename them. {_TITLE_ADVICE}"
                )
        return csv_file

    @property
    def columns(self) -> list[str]:
        """The names in the header, and then those that folders such as ``year=2024`` add."""
        return list(dict.fromkeys([*filter(None, self.header), *self.file.partitions]))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the `columns` as trimmed text, without empty rows and repeated headers."""
        if not self.has_rows:
            return
        n_empty_rows = 0
        quotes_checked = False
        for raw_batch in self._raw_batches():
            if not quotes_checked and any(map(_has_line_break, raw_batch.columns)):
                self._check_quotes()
                quotes_checked = True
            batch, n_empty_in_batch = self._tidy(raw_batch)
            n_empty_rows += n_empty_in_batch
            if len(batch):
                yield batch
        if n_empty_rows:
            rows = "1 empty row" if n_empty_rows == 1 else f"{n_empty_rows:,} empty rows"
            warnings.warn(f"Left out {rows} of {self.file.path}.", stacklevel=1)

    def _raw_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the cells as Arrow parses them, and refuse a row of the wrong length."""
        positions = list(map(str, range(len(self.header))))  # These serve as unique names.
        ragged_rows = []

        def handle_ragged_row(row: Any) -> str:
            if not row.text.replace(self.delimiter, "").strip():
                return "skip"
            ragged_rows.append(row)
            return "error"

        read_options = pa.csv.ReadOptions(
            column_names=positions,
            skip_rows=self.header_lines.stop,
            encoding=self.dialect.encoding,
            block_size=_BATCH_BYTES,
            use_threads=False,
        )
        parse_options = pa.csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=len(positions) > 1,  # With a single column, they are empty rows.
            invalid_row_handler=handle_ragged_row,
        )
        as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string()))
        with _open_bytes(self.file, self.dialect) as stream:
            try:
                with pa.csv.open_csv(stream, read_options, parse_options, as_text) as reader:
                    yield from reader
            except pa.ArrowInvalid as error:
                self._check_quotes()  # A stray quote may be why a row is too short or too long.
                if not ragged_rows:
                    raise
                row = ragged_rows[0]
                text = row.text[:_MAX_CHARACTERS_SHOWN]
                raise UserError(
                    f"{self.file.path} has {len(positions)} columns in its header but "
                    f"{row.actual_columns} in the row {text!r}. Correct that row. {_TITLE_ADVICE}"
                ) from error

    def _tidy(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
        """Return the batch in the form that `batches` yields, and its number of empty rows."""
        columns = {}
        cell_is_filled = []
        for index, (name, raw) in enumerate(zip(self.header, batch.columns, strict=True)):
            # Files that were joined have a byte-order mark before each header.
            texts = pc.utf8_trim_whitespace(raw if index else pc.utf8_ltrim(raw, "\ufeff"))
            cell_is_filled.append(pc.not_equal(texts, ""))
            # An unnamed first column is the row index that pandas and R write. With only one other
            # column, though, the line taken for the header is more likely a title above the table.
            may_be_row_index = index == 0 and len(self.header) > 2
            if name:
                columns[name] = _strip_quotes_after_spaces(texts, raw)
            elif cell_is_filled[-1].true_count and not may_be_row_index:
                raise UserError(
                    f"Column {index + 1} of {self.file.path} has no name in the header. "
                    f"{_TITLE_ADVICE}"
                )
        row_is_filled = reduce(pc.or_, cell_is_filled)
        row_is_header = reduce(pc.and_, (pc.equal(texts, name) for name, texts in columns.items()))
        row_is_data = pc.and_not(row_is_filled, row_is_header)
        for name, value in self.file.partitions.items():
            columns.setdefault(name, pa.repeat(value or "", len(batch)))
        batch = pa.record_batch(columns)
        if row_is_data.false_count:
            batch = batch.filter(row_is_data)
        return batch, row_is_filled.false_count

    def _check_quotes(self) -> None:
        """Refuse a stray quote, which makes a parser take the following rows for one cell.

        This parses the whole file strictly in Python, which is slow. So it runs only when a cell
        spans several lines, or when Arrow has failed.
        """
        record_lines: list[str] = []  # These are the lines of the record that is being parsed.

        def remember(line: str) -> str:
            record_lines.append(line)
            return line

        line_number = self.header_lines.start + 1
        with _open_lines(self.file, self.dialect, n_skipped=self.header_lines.start) as lines:
            records = csv.reader(map(remember, lines), delimiter=self.delimiter, strict=True)
            while True:
                try:
                    n_cells = len(next(records))
                except StopIteration:
                    return
                except csv.Error as error:
                    # An error within one line loses no row, and spaces after a quote are common.
                    if len(record_lines) > 1 or "end of data" in str(error):
                        raise UserError(
                            f"A quote in line {line_number:,} of {self.file.path} is never closed: "
                            f"{record_lines[0][:_MAX_CHARACTERS_SHOWN]!r}. Close it, or remove it."
                        ) from error
                # Two stray quotes can make valid CSV, as ditto marks in two rows do.
                if len(record_lines) > 1 and _look_like_rows(record_lines, self.delimiter, n_cells):
                    raise UserError(
                        f"Quotes join lines {line_number:,} to "
                        f"{line_number + len(record_lines) - 1:,} of {self.file.path} into one "
                        "row, though each looks like a row. Remove the quotes, or double them "
                        "inside quotes."
                    )
                line_number += len(record_lines)
                record_lines.clear()


def _parse_head(lines: list[str], delimiter: str) -> Any:
    """Return a `csv.reader` of a file's first lines, which allows spaces before quotes."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")


def _delimiter_score(lines: list[str], delimiter: str) -> tuple[bool, int]:
    """Return whether the header and the first row split alike, and into how many names."""
    records = _parse_head(lines, delimiter)
    header = next(records)
    splits_alike = len(header) > 1 and len(next(filter(None, records), header)) == len(header)
    return splits_alike, len(header)


def _strip_quotes_after_spaces(trimmed: pa.Array, raw: pa.Array) -> pa.Array:
    """Return the trimmed cells without the quotes that Arrow kept because a space came first."""
    starts_with_quote = pc.starts_with(trimmed, '"')
    if not starts_with_quote.true_count:
        return trimmed
    unquoted = pc.replace_substring_regex(trimmed, r'^"([^"]*)"$', r"\1")
    return pc.if_else(pc.and_not(starts_with_quote, pc.starts_with(raw, '"')), unquoted, trimmed)


def _has_line_break(texts: pa.StringArray) -> bool:
    content = texts.buffers()[2].to_pybytes()  # This is far quicker than searching cell by cell.
    return b"\n" in content or b"\r" in content


def _look_like_rows(lines: list[str], delimiter: str, n_cells: int) -> bool:
    """Return whether the lines of one record look like separate rows of ``n_cells`` cells.

    Each line must have enough delimiters, and not too many outside its quotes. A few lines may
    pass that test by chance, so they must also have numbers or missing values wherever the first
    line has numbers.
    """
    first, *others = (line.split(delimiter) for line in lines if line.strip())
    if not all(len(row) >= n_cells > 1 for row in (first, *others)):
        return False
    if any(re.sub('".*"', "", line).count(delimiter) >= n_cells for line in lines[1:-1]):
        return False
    if len(others) >= _MAX_LINES_LIKE_ROWS:
        return True
    numeric_columns = [
        index for index in range(n_cells) if re.match(NUMBER_PATTERN, first[index].strip())
    ]
    cells = (row[index].strip().lower() for row in others for index in numeric_columns)
    return all(
        cell in MISSING_SPELLINGS or re.match(NUMBER_PATTERN, cell.strip('"')) for cell in cells
    )


@contextmanager
def _open_lines(file: File, dialect: Dialect, n_skipped: int) -> Iterator[Iterator[str]]:
    """Yield the decoded lines after the first ``n_skipped``, without byte-order marks."""
    with _open_bytes(file, dialect) as stream:
        text = io.TextIOWrapper(stream, dialect.encoding, newline="")
        yield (line.lstrip("\ufeff") for line in islice(text, n_skipped, None))


@contextmanager
def _open_bytes(file: File, dialect: Dialect) -> Iterator[IO[bytes]]:
    """Yield the decompressed bytes, and turn the errors of reading them into advice."""
    damage = EOFError, OSError, lzma.LZMAError, zlib.error, BadZipFile
    with (
        file.open_decompressed() as stream,
        as_user_error(f"{file.path} is truncated or damaged", *damage),
    ):
        try:
            yield stream
        except (UnicodeError, pa.ArrowInvalid, csv.Error) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise UserError(
                    f"{file.path} is not {dialect.encoding} text. Name its encoding, as in "
                    "--encoding cp1252 or --encoding utf-16. All files must then have it."
                ) from error
            # Arrow says that a long row straddles two blocks, and `csv` that it exceeds a limit.
            if "straddl" in str(error) or "field limit" in str(error):
                raise UserError(f"{file.path} has a row of more than 8 MiB.") from error
            raise UserError(f"{file.path} cannot be read as CSV: {error}") from error
