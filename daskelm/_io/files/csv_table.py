"""Reading CSV files as a table, by *spooling*: parsing them once into temporary Parquet files.

Training reads the rows many times and in parallel, which CSV is too slow for. Only the columns that
a job (one run of a command) uses are spooled. On the way, numbers and dates are rewritten in
standard form, as the options ``--decimal`` and ``--date-format`` describe them. An input that holds
only numbers is stored as floats, and every other column as text.

A column's *role* is "input", "category", "target", or "kept" if it is copied to the output. A
`Selection`'s ``uses`` pair each wanted column with its role. A `Dialect` is the user's CSV options.

An *amount* is a number as people write it, with grouped digits, a decimal comma, a currency or a
unit: "1.234,5", "$5" or "12 kg". A *plain numeral* is one that `float` would read. A *word* is a
cell that is neither a number nor missing.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from daskelm._data.columns.columns import find_columns
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.journal import current_checkpoint_folder
from daskelm._data.rows.progress import note
from daskelm._data.storage.locations import Location, names_in
from daskelm._data.storage.staging import INCOMPLETE_MARKER, scratch_folder, staged_folder
from daskelm._data.text.amounts import Amounts, distinct_units, is_money_or_percent
from daskelm._data.text.cells import (
    MISSING_SPELLINGS,
    NUMBER_PATTERN,
    is_in,
    is_long_integer,
    matches,
    with_plain_minus,
)
from daskelm._data.text.dates import parse_with_format
from daskelm._data.text.notation import (
    AMBIGUOUS_POINT_PATTERN,
    ambiguous_mark_error,
    find_ambiguous_point,
    mixed_units_error,
)
from daskelm._errors import UserError
from daskelm._io.files.column_types import Role, match_column_names
from daskelm._io.files.csv_cells import CsvFile, Dialect
from daskelm._io.files.file import File, as_user_error, fingerprint_files
from daskelm._io.files.parquet.table import open_parquet
from daskelm._io.files.tables import Selection, Table
from daskelm._io.files.where import Condition, all_hold, no_rows_error, spelled_as
from daskelm._math.arrays import Bools

# This file lists the spooled Parquet files, so that the loss of one is noticed.
_MANIFEST = "pieces.txt"


@dataclass(frozen=True, kw_only=True)
class CsvTable(Table):
    """CSV files whose headers have been read. It has their columns, and `parsed` gives their rows.

    ``names_by_file`` has the table's names for each file's columns. A file's own header may differ
    from them in letter case. ``identity()`` is a hash of the files and of how they are read.
    """

    files: Sequence[CsvFile]
    names_by_file: Sequence[list[str]]

    @classmethod
    def of(
        cls, name: str, files: Sequence[File], dialect: Dialect, where: Sequence[Condition]
    ) -> "CsvTable":
        """Read the files' headers. Folders with names such as ``year=2024`` add columns."""
        csv_files = [CsvFile.of(file, dialect) for file in files]
        columns, spellings = match_column_names([csv_file.columns for csv_file in csv_files])
        # A checkpoint recognises its data by this description, in which no decimal mark is written
        # as a point. So a point that the user gave is marked by a second one at the end.
        description = repr(replace(dialect, decimal=dialect.decimal or "."))
        if dialect.decimal == ".":
            description += "."
        description += "".join(map(repr, where))
        return cls(
            name,
            columns,
            pieces=[],
            identity=lambda: digest(fingerprint_files(files), description),
            where=spelled_as(where, columns, name),
            files=csv_files,
            names_by_file=list(map(list, spellings)),
        )

    @contextmanager
    def parsed(self, selection: Selection) -> Iterator[Table]:
        """Yield a table with the selected columns of the rows that meet the conditions."""
        with _spooled_folder(self, selection) as folder:
            files = [File.of(folder / name) for name in (folder / _MANIFEST).read_text().split()]
            yield replace(
                open_parquet(self.name, files),
                columns=self.columns,
                identity=self.identity,
                untyped_columns=frozenset(self.columns),
                kept_copies={name: _spooled_name(name, "kept") for name in selection.keep},
            )


@contextmanager
def _spooled_folder(table: CsvTable, selection: Selection) -> Iterator[Location]:
    """Yield a folder that holds the selected columns as Parquet.

    If the job saves its progress in a checkpoint folder, this folder is kept there, so that
    resuming does not parse the text again. Otherwise it is temporary.
    """
    if checkpoint := current_checkpoint_folder():
        folder = checkpoint / f".rows-{digest(table.identity(), selection.uses)}"
        is_first_run = not any(name.startswith(".rows-") for name in names_in(checkpoint))
        if is_first_run or (folder / INCOMPLETE_MARKER).exists():
            with staged_folder(folder) as draft:
                _spool(table, selection, draft)
        # If the folder is absent, the checkpoint is another job's, and nothing may be added to it.
        if folder.exists():
            yield folder
            return
    with scratch_folder() as folder:
        _spool(table, selection, folder)
        yield folder


def _spool(table: CsvTable, selection: Selection, folder: Location) -> None:
    """Parse the selected columns, and write them to the folder as Parquet files."""
    note(f"Parsing {table.name}")
    names = [name for name, _ in selection.uses] + [each.column for each in table.where]
    for csv_file, present in zip(table.files, table.names_by_file, strict=True):
        find_columns(names, present, csv_file.file.path)  # This raises for any absent.
    text_inputs: set[str] = set()
    # A word in a later batch makes its column text. Earlier batches that were written as floats
    # have lost spellings such as "007", so the files are then parsed again.
    while _write_parquet_files(table, selection, text_inputs, folder) & text_inputs:
        pass


def _write_parquet_files(
    table: CsvTable, selection: Selection, text_inputs: set[str], folder: Location
) -> set[str]:
    """Write a Parquet file for each batch, and return the inputs that were ever written as floats.

    ``text_inputs`` names the inputs that must stay text. An input is added to this set, in place,
    once a batch shows a word or a very long integer in it.
    """
    float_inputs = set()
    file_names: list[str] = []
    standardiser = _CellStandardiser()
    for csv_file, batch in _matching_batches(table):
        columns = {}
        for name, role in selection.uses:
            column = standardiser.rewrite(batch[name], name, role, csv_file, name in text_inputs)
            if role == "input" and name not in text_inputs:
                numbers = _parse_floats(column)
                # Floats would round long whole numbers, which may be identifiers.
                if numbers is None or is_long_integer(column, np.asarray(numbers, float)).any():
                    text_inputs.add(name)
                else:
                    column = numbers
            if column.type == pa.float64():
                float_inputs.add(name)
            elif column.type == pa.string():
                column = pc.if_else(pc.equal(column, ""), None, column)
            columns[_spooled_name(name, role)] = column
        file_names.append(f"{len(file_names):06d}.parquet")
        with (folder / file_names[-1]).open("wb") as file:
            pq.write_table(pa.table(columns), file, use_dictionary=False, write_statistics=False)
    standardiser.check_points_are_decimal()
    if not file_names:
        raise no_rows_error(table.name, table.where)
    (folder / _MANIFEST).write_text("\n".join(file_names))
    return float_inputs


def _matching_batches(table: CsvTable) -> Iterator[tuple[CsvFile, pa.RecordBatch]]:
    """Yield the batches of rows that meet the conditions, each with its file."""
    for csv_file, names in zip(table.files, table.names_by_file, strict=True):
        for batch in csv_file.batches():
            batch = batch.rename_columns(names)
            if table.where:
                compared = [
                    _CellStandardiser().rewrite(batch[each.column], each.column, "input", csv_file)
                    for each in table.where
                ]
                compared = list(map(Condition.without_gaps, table.where, compared))
                batch = batch.filter(all_hold(table.where, compared))
            if len(batch):
                yield csv_file, batch


def _spooled_name(name: str, role: Role) -> str:
    """Return a column's name in the Parquet files.

    A column that is kept, to be copied to the output as it was typed, may be an input too. Its
    copy gets a leading space, which no name in a header has.
    """
    return f" {name}" if role == "kept" else name


def _parse_floats(texts: pa.Array) -> pa.Array | None:
    """Return the cells as floats, or ``None`` if one is neither a plain numeral nor missing.

    If all are missing, the result has Arrow's null type, since the column may yet prove to be text.
    """
    with suppress(pa.ArrowInvalid):  # This quick path serves a column without missing values.
        numbers = texts.cast(pa.float64())
        if not pc.is_nan(numbers).true_count:
            return numbers
    is_missing = is_in(pc.utf8_lower(texts), MISSING_SPELLINGS)
    if is_missing.all():
        return pa.nulls(len(texts))
    texts = with_plain_minus(texts)
    if not (is_missing | matches(texts, NUMBER_PATTERN)).all():
        return None
    return pc.if_else(is_missing, None, texts).cast(pa.float64())


class _CellStandardiser:
    """Rewrites amounts as plain numerals and dates as ISO 8601, where the user's options say how.

    It sees every batch of every column, and remembers enough to refuse what no single batch shows:
    a column with two units, or points that may either set off decimals or group thousands.
    """

    def __init__(self) -> None:
        self._unit_examples: dict[str, dict[str, str]] = {}  # A cell for each column and unit.
        self._with_decimals: set[str] = set()  # These columns have a sure decimal point, as in 1.5.
        self._with_whole_thousands: set[str] = set()  # In some batch, these had 5118 and no point.
        self._point_examples: dict[str, str] = {}  # A cell such as "5.118" for each column.
        self._ambiguous_examples: dict[str, str] = {}  # The same, if one batch casts doubt on it.
        self._has_decimal_commas = False  # Some column has a cell such as "76,5".

    def rewrite(
        self, texts: pa.Array, name: str, role: Role, csv_file: CsvFile, has_words: bool = False
    ) -> pa.Array:
        """Return one batch of the column ``name`` in standard form, still as text.

        ``has_words`` marks an input that is known to hold words, among which an amount may be the
        name of a category.
        """
        # A column from a folder's name, such as ``year=2024``, was written by a program, so the
        # user's options do not describe it.
        if role == "kept" or (name in csv_file.file.partitions and name not in csv_file.header):
            return texts
        if date_format := csv_file.dialect.date_format:
            problem = f"--date-format {date_format} is not a format"
            with as_user_error(problem, ValueError, re.error):
                dates = parse_with_format(texts, date_format)
            # A format such as %Y%m%d also fits some numbers by chance. So the cells are rewritten
            # only if the dates outnumber the numbers that are no dates.
            is_number = matches(texts, NUMBER_PATTERN) & np.asarray(dates.is_null())
            if is_number.sum() < len(dates) - dates.null_count:
                texts = pc.coalesce(dates, texts)
        decimal = csv_file.dialect.decimal
        is_categorical = has_words or role == "category"
        if decimal is None:
            if not (is_categorical or name in self._with_decimals):
                self._record_points(texts, name, csv_file.delimiter)
            return texts

        # Splitting cells into numerals and units is slow, and the usual columns do not need it.
        if decimal == "." and (is_categorical or _parse_floats(texts) is not None):
            return texts
        if decimal == "," and not (is_categorical or pc.match_substring(texts, ".").true_count):
            with_points = pc.replace_substring(texts, ",", ".")
            if _parse_floats(with_points) is not None:
                return with_points

        amounts = Amounts.of(texts)
        numerals = amounts.plain(decimal)  # A cell that does not fit this decimal mark is null.
        if decimal == "," and role != "category":
            misfits = texts.filter(pc.and_(matches(texts, r"^[+-]?\d*\.\d+$"), numerals.is_null()))
            if len(misfits):
                raise UserError(
                    f"Column {name!r} of {csv_file.file.path} has {misfits[0].as_py()!r}, although "
                    "--decimal says that the decimal mark is a comma. If it is a category, say so "
                    "(--categorical)."
                )
        # A category or a class label keeps its spelling, except that a number without a unit
        # loses its grouping and gets a decimal point.
        has_separators = matches(texts, r"^[+-]?\d*[\pZ.,][\d\pZ.,eE+-]*\d$")
        as_labels = _replace_where(amounts.has_unit("") & has_separators, numerals, texts)
        if is_categorical:
            return as_labels

        # Money and percentages are always numbers. Another unit is dropped only from an input in
        # which every amount has it.
        shows_unit = amounts.show_unit  # This omits a bare 0, which is zero in any unit.
        units = distinct_units(amounts.units[shows_unit])
        are_quantities = all(map(is_money_or_percent, filter(None, units))) or (
            role == "input" and len(units) == 1
        )
        as_numbers = _replace_where(~matches(texts, r"^[+-]?\d+$"), numerals, texts)
        if not are_quantities or _parse_floats(as_numbers) is None:
            return as_labels
        examples = self._unit_examples.setdefault(name, {})
        for unit in units:
            examples.setdefault(unit, texts.filter(shows_unit & amounts.has_unit(unit))[0].as_py())
        cells_in_each_unit = [examples[unit] for unit in distinct_units(examples)]
        if len(cells_in_each_unit) > 1:
            raise mixed_units_error(name, *cells_in_each_unit[:2])
        return as_numbers

    def check_points_are_decimal(self) -> None:
        """After the last batch, refuse the files if all their points may group thousands.

        A column is also refused if it has no sure decimal point, and one batch has a number such
        as 5118 where another has one such as 5.118.
        """
        for name in sorted(self._with_whole_thousands - self._with_decimals):
            if example := self._point_examples.get(name):
                raise ambiguous_mark_error(name, example)
        # Beside decimal commas, a point as in "2.1" may be that of a version or a code.
        in_doubt = self._ambiguous_examples.keys() - self._with_decimals
        if in_doubt and (self._has_decimal_commas or not self._with_decimals):
            raise ambiguous_mark_error(min(in_doubt), self._ambiguous_examples[min(in_doubt)])

    def _record_points(self, texts: pa.Array, name: str, delimiter: str) -> None:
        """Record what the points in these cells show, when no decimal mark has been given.

        One sure decimal point, as in "1.5", shows that the files' decimal mark is the point.
        Without one, "1.230" may mean 1230.
        """
        if delimiter != "," and not self._has_decimal_commas:
            with_comma = texts.filter(pc.match_substring(texts, ","))
            self._has_decimal_commas = bool(
                matches(with_comma, r"^[+-]?[\d.]+,(\d\d?|\d{4,})$").any()
            )
        with_point = texts.filter(pc.match_substring(texts, "."))
        if not len(with_point):
            if name not in self._with_whole_thousands and matches(texts, r"^[1-9]\d{3,}$").any():
                self._with_whole_thousands.add(name)
            return
        may_be_grouped = matches(with_point, AMBIGUOUS_POINT_PATTERN)
        if (matches(with_point, NUMBER_PATTERN) & ~may_be_grouped).any():
            self._with_decimals.add(name)
        elif may_be_grouped.any():
            example = self._point_examples[name] = with_point.filter(may_be_grouped)[0].as_py()
            # Other delimiters than the comma often come with a decimal comma, so there any such
            # cell is in doubt. A comma-separated file needs more evidence, as in 1.230 beside 980.
            if delimiter == ",":
                example = find_ambiguous_point(texts)
            if example and _parse_floats(texts) is not None:
                self._ambiguous_examples.setdefault(name, example)


def _replace_where(condition: Bools, replacements: pa.Array, texts: pa.Array) -> pa.Array:
    """Return the texts, replaced where the condition holds and the replacement is not null."""
    return pc.coalesce(pc.if_else(condition, replacements, None), texts)
