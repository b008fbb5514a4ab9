"""CSV files as a table: the columns that a job uses are parsed once, into Parquet pieces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from daskelm._data.columns.columns import find
from daskelm._data.rows.hashing import digest
from daskelm._data.storage.locations import Location
from daskelm._data.text.cells import long_integers
from daskelm._errors import UserError
from daskelm._io.files.columns.schema import Role, join_names
from daskelm._io.files.columns.selection import Selection
from daskelm._io.files.columns.tables import Table
from daskelm._io.files.csv.delimited import Dialect, TextFile
from daskelm._io.files.csv.standard import Standardiser, as_numbers
from daskelm._io.files.file import File, identity
from daskelm._io.files.parquet.reader import open_parquet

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
