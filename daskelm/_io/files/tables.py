"""A data set of named columns in any file format, and reading it as lazy blocks of rows.

Each format's reader describes its data as *pieces*: runs of rows, such as Parquet's row groups,
that a task can read by itself. A `Table` regroups these into *blocks* of a size that suits one Dask
task. A `Selection` says which columns the blocks hold, and in which roles.

A *use* is a column's name with the role that decides its type: "input", "category", "target", or
"kept" for a column whose values must stay as stored, such as one that is copied to the output.
"""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import List, Task, TaskRef

from daskelm._data.columns.columns import find_columns
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.blocking import block_rows, sampled_blocks
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.scan.kinds import read_without_encoder
from daskelm._data.storage.locations import map_concurrently
from daskelm._data.text.cells import (
    BOOLEAN_SPELLINGS,
    MISSING_LABELS,
    MISSING_SPELLINGS,
    Cells,
    Meaning,
    is_in,
    matches,
    typed_meaning,
)
from daskelm._errors import UserError
from daskelm._io.files.column_types import (
    Role,
    Use,
    cast_column,
    in_microseconds,
    reporting_conversion_errors,
    to_frame,
    to_series,
)
from daskelm._io.files.where import Condition, all_hold, no_rows_error
from daskelm._math.arrays import FLOAT_BYTES, spans

_TEXT_COPIES = 2  # Long text is in memory twice: as it was read, and without its outer spaces.
# Texts such as "NA" that mean a missing value in CSV. In other roles only an empty cell does.
_MISSING_TEXTS: dict[Role, tuple[str, ...]] = {"input": MISSING_SPELLINGS, "target": MISSING_LABELS}


@dataclass(frozen=True)
class Selection:
    """The names of the columns, or arrays, that a command uses in each role.

    Stored checkpoints recognise their data by this class's repr. So its name and its fields' names
    and order must stay as they are, and a new field must be left out of the repr.
    """

    targets: tuple[str, ...] = ()
    weight: str | None = None
    features: tuple[str, ...] = ()  # The inputs. By default, all columns without another role.
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()  # Inputs that the user has declared to be categories.
    keep: tuple[str, ...] = ()  # Columns to copy to the output. A block's ``y`` carries them.
    known_categories: tuple[str, ...] = ()  # Inputs that a saved model treats as categories.
    group: str | None = None  # Rows of one group are validated together. It is not an input.
    time: str | None = None  # Validation trains on earlier rows, and tests on later ones.
    known_times: tuple[str, ...] = ()  # Inputs that a saved model treats as times.
    against: str | None = field(default=None, repr=False)  # Another model's predictions.
    offset: str | None = field(default=None, repr=False)  # Added before any inverse link.

    @property
    def metadata(self) -> dict[str, str]:
        """The columns that fill further fields of a `Block`, by the names of those fields."""
        columns = {
            "groups": self.group,
            "time": self.time,
            "incumbent": self.against,
            "offset": self.offset,
        }
        return {block_field: name for block_field, name in columns.items() if name}

    @property
    def target_shape(self) -> tuple[int, ...] | None:
        """The shape of one row's target, or ``None`` if there is no target."""
        if not self.targets:
            return None
        return (len(self.targets),) if len(self.targets) > 1 else ()

    @property
    def uses(self) -> list[Use]:
        """Each column to read with its role: inputs, weight, targets, metadata, and kept ones."""
        categories = {*self.categorical, *self.known_categories}
        inputs = [*self.features, self.weight] if self.weight else self.features
        uses: list[Use] = [(name, "category" if name in categories else "input") for name in inputs]
        uses += [(name, "target") for name in self.targets]
        uses += [
            (name, "category" if block_field == "groups" else "input")
            for block_field, name in self.metadata.items()
        ]
        uses += [(name, "kept") for name in self.keep]
        return uses


class RowSource(Protocol):
    """Stored rows of which any run can be read, such as a Parquet row group or a zarr store."""

    def read(self, columns: Sequence[str], rows: range) -> pa.Table: ...


class Piece(NamedTuple):
    """Consecutive rows of a source."""

    source: RowSource
    rows: range


@dataclass(frozen=True)
class Table:
    """A data set of named columns.

    Attributes
    ----------
    name
        What messages call the table.
    columns
        The names of all columns.
    pieces
        All rows, in order.
    identity
        Returns a digest that changes when the data does.
    defaults
        The target and the weight that the data itself names.
    choose_types
        Returns one Arrow type for each pair of a column and a role. It is needed where pieces may
        differ in their types.
    download
        For remote data, this returns a source with the bytes of these columns downloaded. One task
        downloads a source once, for all blocks that share it.
    index_columns
        Columns that are inputs only if the user names them, such as a pandas index.
    untyped_columns
        Columns that come from text without types, as in CSV, where "NA" is a missing value.
    kept_copies
        For a kept column, the name under which the pieces hold its original text.
    times_are_seconds
        Whether times are stored as plain seconds, with nothing to tell them from other numbers.
    text_bytes
        The mean size of a cell, for columns whose texts are long.
    where
        The conditions that rows must meet to be read.
    """

    name: str
    columns: tuple[str, ...]
    pieces: Sequence[Piece]
    identity: Callable[[], str]
    defaults: Selection = field(default_factory=Selection)
    choose_types: Callable[[Sequence[Use]], Mapping[Use, pa.DataType]] | None = None
    download: Callable[[Any, Sequence[str]], RowSource] | None = None
    index_columns: frozenset[str] = frozenset()
    untyped_columns: frozenset[str] = frozenset()
    kept_copies: Mapping[str, str] = field(default_factory=dict)
    times_are_seconds: bool = False
    text_bytes: Mapping[str, int] = field(default_factory=dict)
    where: tuple[Condition, ...] = ()

    def resolve(self, selection: Selection) -> Selection:
        """Return the selection with its inputs listed, and each name spelled as in the table."""

        def spell(names: Any) -> Any:
            """Return one field of a selection, which is a name, several names or ``None``."""
            if names and isinstance(names, str):
                return spell([names])[0]
            return names and tuple(
                self.columns[index] for index in find_columns(names, self.columns, self.name)
            )

        selection = replace(
            selection,
            weight=selection.weight or self.defaults.weight,
            known_times=selection.known_times if self.times_are_seconds else (),
        )
        named = Selection(*map(spell, astuple(selection)))
        excluded = {*named.targets, named.weight, named.group, *named.drop, *self.defaults.targets}
        if not named.features:
            unused_index = self.index_columns - {*named.categorical, named.time}
            excluded |= {named.against, named.offset, *unused_index}
        features = tuple(name for name in named.features or self.columns if name not in excluded)
        if not features:
            raise UserError(f"{self.name} has no column left to serve as an input.")
        return replace(named, features=features, drop=())

    def rows(self, selection: Selection, output_bytes: int = 0) -> Rows:
        """Return the columns of a resolved selection as lazy blocks, with a pandas frame as ``X``.

        The selection must come from `resolve`. Blocks are made smaller to leave memory for
        ``output_bytes``, the size of what the command computes for each row.
        """
        reader = _ColumnReader(self, selection.uses)
        # Blocks are sized as if every value were a float, and every long text came on top of that.
        input_bytes = sum(
            FLOAT_BYTES + _TEXT_COPIES * self.text_bytes.get(name, 0) for name, _ in reader.uses
        )
        blocks = self._cut_into_blocks(input_bytes, output_bytes)
        downloads, block_pieces = self._with_downloads(blocks, reader.names)
        return Rows(
            parts=[Task(None, _read_block, pieces, reader, selection) for pieces in block_pieces],
            graph=downloads,
            # A block that starts within a piece shares its download with the block before.
            shared_reads=frozenset(
                index for index, pieces in enumerate(blocks) if downloads and pieces[0].rows.start
            ),
            sizes=self._count_matching(blocks),
            n_columns=len(selection.features),
            names=selection.features,
            target_shape=selection.target_shape,
            identity=lambda: digest(self.identity(), repr(selection)),
            metadata=tuple(selection.metadata),
        )

    def column(self, name: str) -> Iterator[pd.Series]:
        """Yield a target column in blocks; of a very long one, evenly spaced blocks only.

        The first block is often enough, so remote pieces are not downloaded whole.
        """
        reader = _ColumnReader(self, [(name, "target")])
        blocks = self._cut_into_blocks(FLOAT_BYTES, output_bytes=0)
        for index in sampled_blocks(self._count_matching(blocks)):
            column = reader.read(blocks[index], map_concurrently).column(0)
            is_csv_text = name in self.untyped_columns and column.type == pa.string()
            if is_csv_text and is_in(pc.utf8_lower(column.drop_null()), BOOLEAN_SPELLINGS).all():
                column = column.cast(pa.bool_())
            yield to_series(column, name)

    def _count_matching(self, blocks: Sequence[Sequence[Piece]]) -> list[int]:
        """Return how many rows of each block meet ``where``, reading only the columns it names."""
        if not self.where:
            return list(map(_count_rows, blocks))
        reader = _ColumnReader(self, uses=[])
        sizes = map_concurrently(lambda pieces: len(reader.read(pieces)), blocks)
        if not any(sizes):
            raise no_rows_error(self.name, self.where)
        return sizes

    def _cut_into_blocks(self, input_bytes: int, output_bytes: int) -> list[list[Piece]]:
        """Return each block's pieces, gathering small pieces and splitting large ones.

        The arguments are the bytes that are read, and computed, for one row.
        """
        pieces = [piece for piece in self.pieces if piece.rows]
        if not pieces:
            raise no_rows_error(self.name, self.where)
        rows_per_block = block_rows(_count_rows(pieces), input_bytes + output_bytes)
        # Splitting a piece makes some of it be read twice, so a whole one may exceed a block.
        max_unsplit_rows = 2 * setting("block-bytes") // (input_bytes + 2 * output_bytes)
        blocks: list[list[Piece]] = []
        rows_left = 0
        for source, rows in pieces:
            stays_whole = len(pieces) > 1 and len(rows) <= max_unsplit_rows
            for span in spans(len(rows), len(rows) if stays_whole else rows_per_block):
                part = rows[span]
                if len(part) > rows_left:
                    blocks.append([])
                    rows_left = rows_per_block
                blocks[-1].append(Piece(source, part))
                rows_left -= len(part)
        return blocks

    def _with_downloads(
        self, blocks: Sequence[Sequence[Piece]], columns: Sequence[str]
    ) -> tuple[dict, Sequence[Any]]:
        """Return a Dask graph of downloads, and for each block the tasks that give its pieces.

        Local pieces need no downloads, and are returned as they are.
        """
        if self.download is None:
            return {}, blocks
        prefix = f"elm-download-{uuid.uuid4().hex}"
        keys = {piece.source: (prefix, index) for index, piece in enumerate(self.pieces)}
        graph = {key: Task(key, self.download, source, columns) for source, key in keys.items()}
        return graph, [
            List(*(Task(None, Piece, TaskRef(keys[source]), rows) for source, rows in pieces))
            for pieces in blocks
        ]


def _count_rows(pieces: Sequence[Piece]) -> int:
    return sum(len(piece.rows) for piece in pieces)


class _ColumnReader:
    """A reader of some of a table's columns. Unlike the table, it is sent to workers.

    ``uses`` are the wanted columns followed by those of the conditions in ``where``. A column with
    two roles has two uses, but is in ``names`` only once.
    """

    def __init__(self, table: Table, uses: Sequence[Use]) -> None:
        self.where = table.where
        self.untyped_columns = table.untyped_columns
        self.uses = [
            (table.kept_copies.get(name, name) if role == "kept" else name, role)
            for name, role in uses
        ]
        self.uses += [(condition.column, "kept") for condition in table.where]
        self.names = list(dict.fromkeys(name for name, _ in self.uses))
        self.types = table.choose_types(self.uses) if table.choose_types else {}

    def read(self, pieces: Sequence[Piece], map_function: Callable = map) -> pa.Table:
        """Return a column for each of the ``uses``, with the rows that meet the conditions.

        ``map_function`` may read the pieces concurrently, for a caller that is no Dask task.
        """
        table = pa.concat_tables(map_function(self._read_piece, pieces))
        if not self.where:
            return table
        return table.filter(all_hold(self.where, table.columns[-len(self.where) :]))

    def _read_piece(self, piece: Piece) -> pa.Table:
        """Return a column for each use, in the type that all pieces share, with null if missing."""
        stored = piece.source.read(self.names, piece.rows)
        columns = []
        for name, role in self.uses:
            column = stored[name]
            is_untyped_text = name in self.untyped_columns and column.type == pa.string()
            if is_untyped_text and role in _MISSING_TEXTS:
                is_missing = is_in(pc.utf8_lower(column), _MISSING_TEXTS[role])
                column = pc.if_else(is_missing, None, column)
            dtype = self.types.get((name, role), column.type)
            if column.type != dtype:
                if role == "kept" and column.type == pa.float32():
                    column = column.cast(pa.string())  # Otherwise 0.1 would become 0.10000000149.
                with reporting_conversion_errors(name, f"read from {piece.source} as {dtype}"):
                    column = cast_column(column, dtype)
            columns.append(column)
        return pa.table(columns, [name for name, _ in self.uses])


def _read_block(pieces: Sequence[Piece], reader: _ColumnReader, selection: Selection) -> Block:
    """Read the pieces, and return their columns in the fields of a block."""
    columns = iter(reader.read(pieces).columns)  # They come in the order of `Selection.uses`.

    def next_frame(names: Sequence[str]) -> pd.DataFrame:
        return to_frame(names, [next(columns) for _ in names])

    X = next_frame(selection.features)
    weights = None
    if selection.weight:
        weights = _parse_numbers(to_series(next(columns), selection.weight))
    y = next_frame(selection.targets) if selection.targets else None
    metadata = {name: to_series(next(columns), name) for name in selection.metadata}
    if selection.offset:
        metadata["offset"] = _parse_numbers(metadata["offset"])
    if selection.keep:
        y = pa.table([next(columns) for _ in selection.keep], selection.keep)
    for name in set(selection.known_times) & set(X):
        if X[name].dtype == float:
            X[name] = in_microseconds(X[name].to_numpy(), pa.timestamp("us", "UTC")).to_pandas()
    for name in set(selection.categorical) & set(X):
        with suppress(TypeError):  # Lists and structs cannot be hashed, and are refused later.
            X[name] = X[name].astype("category")
    return Block(X, y, weights, **metadata)


def _parse_numbers(column: pd.Series) -> pd.Series:
    """Return weights or offsets as numbers if they are text such as "1,5" or "$3".

    Any other column is returned as it is, and a later check refuses it unless it is numeric.
    """
    if typed_meaning(column):  # It already has a type other than text.
        return column
    cells = Cells.of(column)
    # Letters or colons may spell a duration, such as "2h" or "1:30". A weight may be an exposure,
    # by which counts are divided, and a duration would leave the unit of those rates unsaid.
    if matches(cells.spellings, r"\pL|:").any():
        return column
    cells = read_without_encoder(cells, str(column.name))  # "$3" becomes "3", and "1,5" "1.5".
    all_numbers_or_missing = (cells.meanings <= Meaning.NUMBER).all()
    return pd.Series(cells.numbers) if all_numbers_or_missing else column
