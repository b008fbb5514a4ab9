"""CSV files as a table: the columns that a job uses are parsed once, into Parquet pieces."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from daskelm._data.columns.columns import find
from daskelm._data.rows.hashing import digest
from daskelm._data.storage.locations import Location
from daskelm._data.text.amounts import Amounts, is_money_or_percent
from daskelm._data.text.cells import MISSING, NUMBER, is_in, long_integers, matches
from daskelm._data.text.dates import by_format
from daskelm._data.text.notation import GROUPED_BY_POINT, may_be_thousands, two_readings, two_units
from daskelm._errors import UserError
from daskelm._io.files.column_types import Role, join_names
from daskelm._io.files.csv.delimited import Dialect, TextFile
from daskelm._io.files.file import File, identity
from daskelm._io.files.parquet.reader import open_parquet
from daskelm._io.files.tables import Selection, Table

_LIST = "pieces.txt"


@dataclass(frozen=True)
class TextTable:
    """Files whose headers have been read. ``outline`` is their table, as yet without rows."""

    outline: Table
    files: Sequence[TextFile]
    spellings: Sequence[Mapping[str, str]]

    @classmethod
    def of(cls, name: str, files: Sequence[File], dialect: Dialect) -> "TextTable":
        texts = [TextFile.of(file, dialect) for file in files]
        columns, spellings = join_names(
            [list(dict.fromkeys([*text.columns, *text.file.partitions])) for text in texts]
        )
        # Released checkpoints know a dialect without a decimal mark as one with a point.
        said = repr(replace(dialect, decimal=dialect.decimal or ".")) + "." * (
            dialect.decimal == "."
        )
        outline = Table(name, columns, [], lambda: digest(identity(files), said))
        return cls(outline, texts, spellings)

    def select(self, choose: Callable[[Table], Selection]) -> Selection:
        try:
            return choose(self.outline)
        except UserError:
            next(self.files[0].batches(), None)  # which may show that the header is a title
            raise

    def parsed(self, selection: Selection, folder: Location) -> Table:
        """The table of the pieces that `spool` wrote to ``folder``."""
        pieces = [File.of(folder / name) for name in (folder / _LIST).read_text().split()]
        return replace(
            open_parquet(self.outline.name, pieces),
            columns=self.outline.columns,
            identity=self.outline.identity,
            untyped=frozenset(self.outline.columns),
            as_typed={name: _stored_name(name, "kept") for name in selection.keep},
        )


def spool(table: TextTable, selection: Selection, folder: Location) -> None:
    """Write the chosen columns to ``folder``: inputs that are all numbers as floats, else text."""
    for text, spelling in zip(table.files, table.spellings, strict=True):
        absent = [name for name, _ in selection.uses if name not in spelling]
        find(absent, list(spelling.values()), text.file.path)
    worded: set[str] = set()
    # Words that come late make earlier numerals levels, whose spelling is gone. So parse again.
    while _write_pieces(table, selection, worded, folder) & worded:
        pass


def _write_pieces(
    table: TextTable, selection: Selection, worded: set[str], folder: Location
) -> set[str]:
    """Add the inputs that have words to ``worded``. Returns those written as floats anywhere."""
    numeric: set[str] = set()
    pieces: list[str] = []
    standard = Standardiser()
    for cells, text in _cells(table, selection):
        content = {}
        for name, role in selection.uses:
            texts = cells[name]
            if role != "kept" and not _is_folder(name, text):
                texts = standard(texts, name, role, text, name in worded)
            if role == "input" and name not in worded:
                if (numbers := as_numbers(texts)) is None or _rounds(numbers, texts):
                    worded.add(name)
                else:
                    texts = numbers
                    numeric |= {name} if numbers.type == pa.float64() else set()
            if texts.type == pa.string():
                texts = pc.if_else(pc.equal(texts, ""), None, texts)
            content[_stored_name(name, role)] = texts
        pieces.append(f"{len(pieces):06d}.parquet")
        with (folder / pieces[-1]).open("wb") as file:
            pq.write_table(pa.table(content), file, use_dictionary=False, write_statistics=False)
    standard.finish()
    if not pieces:
        raise UserError(f"{table.outline.name} has a header but no rows.")
    (folder / _LIST).write_text("\n".join(pieces))  # so that a lost piece is missed
    return numeric


def _rounds(numbers: pa.Array, texts: pa.Array) -> bool:
    """Whether the floats have lost digits of whole numbers, which may be identifiers."""
    if numbers.type != pa.float64() or (pc.max(pc.abs(numbers)).as_py() or 0) < 2**53:
        return False
    return bool(long_integers(texts).any())


def _cells(
    table: TextTable, selection: Selection
) -> Iterator[tuple[dict[str, pa.Array], TextFile]]:
    names = {name for name, _ in selection.uses}
    for text, spelling in zip(table.files, table.spellings, strict=True):
        for batch in text.batches():
            own = {
                name: pa.repeat(value or "", len(batch))
                for name, value in text.file.partitions.items()
            }
            own |= dict(zip(batch.column_names, batch.columns, strict=True))
            yield {name: own[spelling[name]] for name in names}, text


def _is_folder(name: str, text: TextFile) -> bool:
    """A program wrote those values, in no dialect."""
    return name in text.file.partitions and name not in text.names


def _stored_name(name: str, role: Role) -> str:
    """A kept column may be an input too. No header's name starts with a space."""
    return f" {name}" if role == "kept" else name


class Standardiser:
    """Is called with each batch of each column; `finish` then judges the files as a whole."""

    def __init__(self) -> None:
        self._units: dict[str, dict[str, str]] = {}  # of each column, with a cell that has it
        self._has_decimal_points = False
        self._doubts: dict[str, str] = {}

    def __call__(
        self, texts: pa.Array, name: str, role: Role, text: TextFile, worded: bool
    ) -> pa.Array:
        """``worded`` marks an input with words, among which an amount may be a level."""
        if form := text.dialect.date_format:
            try:
                texts = pc.coalesce(by_format(texts, form), texts)
            except (ValueError, re.error) as error:
                raise UserError(f"--date-format {form} is not a format: {error}") from error
        decimal, levels = text.dialect.decimal, worded or role == "category"
        if decimal is None and not (levels or self._has_decimal_points):
            self._note_points(texts, name, text.delimiter)
        if decimal is None or (decimal == "." and (levels or as_numbers(texts) is not None)):
            return texts
        if not (levels or pc.any(pc.match_substring(texts, ".")).as_py()) and decimal == ",":
            swapped = pc.replace_substring(texts, ",", ".")
            if as_numbers(swapped) is not None:  # the usual column, which needs no taking apart
                return swapped
        amounts = Amounts.of(texts)
        plain = amounts.plain(decimal)
        if decimal == "," and role != "category":
            pointed = texts.filter(pc.and_(matches(texts, r"^[+-]?\d*\.\d+$"), plain.is_null()))
            if len(pointed):
                raise UserError(
                    f"Column {name!r} of {text.file.path} has {pointed[0].as_py()!r}, although "
                    "--decimal says that the decimal mark is a comma."
                )
        # A level or a label keeps its spelling, but for the marks of a bare numeral.
        numerals = amounts.has_unit("") & matches(texts, r"^[+-]?\d*[\pZ.,][\d\pZ.,eE+-]*\d$")
        marked = pc.coalesce(pc.if_else(numerals, plain, None), texts)
        if levels:
            return marked
        units = list(filter(None, set(amounts.units)))
        is_alone = len(units) == 1 and not (amounts.has_unit("") & matches(texts, "[1-9]")).any()
        if not (is_alone and role == "input"):
            units = list(filter(is_money_or_percent, units))
        read = amounts.has_unit("", *units) & ~matches(texts, r"^[+-]?\d+$")
        whole = pc.coalesce(pc.if_else(read, plain, None), texts)
        if as_numbers(whole) is None:
            return marked
        self._note_units(texts, name, amounts, units)
        return whole

    def finish(self) -> None:
        if self._doubts and not self._has_decimal_points:
            raise two_readings(*min(self._doubts.items()))

    def _note_units(self, texts: pa.Array, name: str, amounts: Amounts, units: list[str]) -> None:
        seen = self._units.setdefault(name, {})
        counted = matches(texts, "[1-9]")  # nothing is nothing in any unit
        for unit in ("", *sorted(units)):
            if len(found := np.flatnonzero(amounts.has_unit(unit) & counted)):
                seen.setdefault(unit, texts[found[0]].as_py())
        # Beside money a bare number is money, but beside "12%" or "3k" it may be anything.
        is_money = all(unit != "%" and is_money_or_percent(unit) for unit in filter(None, seen))
        if len(cells := [cell for unit, cell in seen.items() if unit or not is_money]) > 1:
            raise two_units(name, *cells[:2])

    def _note_points(self, texts: pa.Array, name: str, delimiter: str) -> None:
        """One sure decimal point settles all. Without, 1.230 may be over a thousand."""
        pointed = texts.filter(pc.match_substring(texts, "."))
        grouped = matches(pointed, GROUPED_BY_POINT)
        if (matches(pointed, NUMBER) & ~grouped).any():
            self._has_decimal_points = True
        elif grouped.any():
            # Other separators than the comma come with the decimal comma.
            cell = (
                may_be_thousands(texts) if delimiter == "," else pointed.filter(grouped)[0].as_py()
            )
            if cell and (matches(texts, NUMBER) | is_in(pc.utf8_lower(texts), MISSING)).all():
                self._doubts.setdefault(name, cell)


def as_numbers(texts: pa.Array) -> pa.Array | None:
    """The cells as floats, or ``None`` if one is neither a number nor a gap."""
    with suppress(pa.ArrowInvalid):
        numbers = texts.cast(pa.float64())
        if not pc.any(pc.is_nan(numbers)).as_py():
            return numbers
    missing = is_in(pc.utf8_lower(texts), MISSING)
    if missing.all():
        return pa.nulls(len(texts))
    signed = pc.replace_substring(texts, "\u2212", "-")
    if not (missing | matches(signed, NUMBER)).all():
        return None
    return pc.if_else(missing, None, signed).cast(pa.float64())
