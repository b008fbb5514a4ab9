"""A data set of named columns in any file format, and reading it as lazy blocks of rows.

Each format's reader describes its data as *pieces*: runs of rows, such as Parquet's row groups,
that a task can read by itself. A `Table` regroups these into *blocks* of a size that suits one Dask
task. A `Selection` says which columns the blocks hold, and in which roles.
"""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol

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
    cast_column,
    reporting_conversion_errors,
    timestamps_from_seconds,
    to_frame,
)
from daskelm._io.files.where import Condition, all_hold, no_match_error
from daskelm._math.arrays import spans

_TEXT_COPIES = 2  # Long text is held as it was read, and trimmed.
BYTES_PER_VALUE = 8  # Blocks are sized as if every value were a float64.
# Texts such as "NA" that mean a missing value in CSV. In other roles only an empty cell does.
_MISSING_TEXTS: dict[Role, tuple[str, ...]] = {"input": MISSING_SPELLINGS, "target": MISSING_LABELS}


@dataclass(frozen=True)
class Selection:
    """The names of the columns, or arrays, that a job uses in each role.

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
    time: str | None = None  # Validation goes forward in this column.
    known_times: tuple[str, ...] = ()  # Inputs that a saved model treats as times.
    against: str | None = field(default=None, repr=False)  # Predictions to compare ours with.
    offset: str | None = field(default=None, repr=False)  # A number to add to each row's score.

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
    def uses(self) -> list[tuple[str, Role]]:
        """Each column to read with its role: inputs, weight, targets, metadata, and kept ones."""
        categories = {*self.categorical, *self.known_categories}
        inputs = [*self.features, self.weight] if self.weight else self.features
        uses: list[tuple[str, Role]] = [
            (name, "category" if name in categories else "input") for name in inputs
        ]
        uses += [(name, "target") for name in self.targets]
        uses += [
            (name, "category" if block_field == "groups" else "input")
            for block_field, name in self.metadata.items()
        ]
        uses += [(name, "kept") for name in self.keep]
        return uses


class Piece(Protocol):
    """Consecutive rows that a task can read.

    A piece is a dataclass, so that replacing its ``start`` and ``n_rows`` gives a part of it.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def start(self) -> int: ...

    @property
    def n_rows(self) -> int: ...

    def read(self, columns: Sequence[str]) -> pa.Table: ...


class Download(NamedTuple):
    """Remote bytes that all parts of a piece share, so that one task downloads them for all."""

    key: tuple[str, int]  # This is the same for all parts of the piece.
    fetch: Callable[[], Any]
    attach: Callable[[Any, Any], Piece]  # This makes a part read from what ``fetch`` returned.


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
    plan_download
        Returns the download for these columns of a piece, if the data is remote.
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
    choose_types: Callable[[Sequence[tuple[str, Role]]], Sequence[pa.DataType]] | None = None
    plan_download: Callable[[Piece, Sequence[str]], Download] | None = None
    index_columns: frozenset[str] = frozenset()
    untyped_columns: frozenset[str] = frozenset()
    kept_copies: Mapping[str, str] = field(default_factory=dict)
    times_are_seconds: bool = False
    text_bytes: Mapping[str, int] = field(default_factory=dict)
    where: tuple[Condition, ...] = ()

    def resolve(self, selection: Selection) -> Selection:
        """Return the selection with its inputs listed, and each name spelled as in the table."""

        def spell_all(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(
                self.columns[index] for index in find_columns(names, self.columns, self.name)
            )

        def spell(name: str | None) -> str | None:
            return spell_all([name])[0] if name else name

        targets = spell_all(selection.targets)
        weight = spell(selection.weight or self.defaults.weight)
        categorical = spell_all(selection.categorical)
        group = spell(selection.group)
        time = spell(selection.time)
        against = spell(selection.against)
        offset = spell(selection.offset)
        excluded = {*targets, weight, group, *spell_all(selection.drop), *self.defaults.targets}
        if not selection.features:
            excluded |= {against, offset, *(self.index_columns - {*categorical, time})}
        candidates = spell_all(selection.features) or self.columns
        features = tuple(name for name in candidates if name not in excluded)
        if not features:
            raise UserError(f"{self.name} has no column left to serve as an input.")
        return Selection(
            targets=targets,
            weight=weight,
            features=features,
            categorical=categorical,
            keep=spell_all(selection.keep),
            known_categories=spell_all(selection.known_categories),
            group=group,
            time=time,
            known_times=spell_all(selection.known_times) if self.times_are_seconds else (),
            against=against,
            offset=offset,
        )

    def rows(self, selection: Selection, output_bytes: int = 0) -> Rows:
        """Return the selected columns as lazy blocks, each with a pandas frame as its ``X``.

        Blocks leave room for ``output_bytes``, the size of what the job computes for each row.
        """
        selection = self.resolve(selection)
        reader = self._column_reader(selection.uses)
        text_bytes = sum(_TEXT_COPIES * self.text_bytes.get(name, 0) for name in reader.names)
        blocks = self._cut_into_blocks(
            BYTES_PER_VALUE * len(reader.names) + text_bytes, output_bytes
        )
        downloads, block_pieces = self._with_downloads(blocks, reader.names)
        return Rows(
            parts=[Task(None, _read_block, pieces, reader, selection) for pieces in block_pieces],
            graph=downloads,
            # A block that starts within a piece shares its download with the block before.
            shared_reads=frozenset(
                index for index, pieces in enumerate(blocks) if downloads and pieces[0].start
            ),
            sizes=self._count_matching(blocks) if self.where else list(map(_count_rows, blocks)),
            n_columns=len(selection.features),
            names=selection.features,
            target_shape=selection.target_shape,
            identity=lambda: digest(self.identity(), repr(selection)),
            metadata=tuple(selection.metadata),
        )

    def _count_matching(self, blocks: Sequence[Sequence[Piece]]) -> list[int]:
        """Return how many rows of each block meet the conditions, by reading only their columns."""
        reader = self._column_reader([])
        sizes = map_concurrently(
            lambda pieces: int(all_hold(self.where, reader.read_all(pieces)).sum()), blocks
        )
        if not any(sizes):
            raise no_match_error(self.name, self.where)
        return sizes

    def column(self, name: str) -> Iterator[pd.Series]:
        """Yield a target column in blocks; of a very long one, evenly spaced blocks only."""
        reader = self._column_reader([(name, "target")])
        blocks = self._cut_into_blocks(BYTES_PER_VALUE, output_bytes=0)
        for index in sampled_blocks(
            self._count_matching(blocks) if self.where else list(map(_count_rows, blocks))
        ):
            (column,) = reader.read(blocks[index], map_concurrently if self.plan_download else map)
            is_csv_text = name in self.untyped_columns and column.type == pa.string()
            if is_csv_text and is_in(pc.utf8_lower(column.drop_null()), ("true", "false")).all():
                column = column.cast(pa.bool_())
            yield to_frame([name], [column])[name]

    def _column_reader(self, uses: Sequence[tuple[str, Role]]) -> "_ColumnReader":
        """Return a reader of the columns that are used, followed by those that filter the rows."""
        uses = [
            (self.kept_copies.get(name, name) if role == "kept" else name, role)
            for name, role in uses
        ]
        uses += [(each.column, "kept") for each in self.where]
        return _ColumnReader(
            where=self.where,
            names=[name for name, _ in uses],
            types=self.choose_types(uses) if self.choose_types else [None] * len(uses),
            missing_texts=[
                _MISSING_TEXTS.get(role, ()) if name in self.untyped_columns else ()
                for name, role in uses
            ],
        )

    def _cut_into_blocks(self, input_bytes: int, output_bytes: int) -> list[tuple[Piece, ...]]:
        """Return each block's pieces, gathering small pieces and splitting large ones.

        The arguments are the bytes that are read, and computed, for one row.
        """
        pieces = [piece for piece in self.pieces if piece.n_rows]
        if not pieces:
            raise (
                no_match_error(self.name, self.where)
                if self.where
                else UserError(f"{self.name} has no rows.")
            )
        rows_per_block = block_rows(_count_rows(pieces), input_bytes + output_bytes)
        # Splitting a piece makes some of it be read twice, so a whole one may exceed a block.
        max_unsplit_rows = 2 * setting("block-bytes") // (input_bytes + 2 * output_bytes)
        blocks: list[list[Piece]] = []
        rows_left = 0
        for piece in pieces:
            stays_whole = len(pieces) > 1 and piece.n_rows <= max_unsplit_rows
            for span in spans(piece.n_rows, piece.n_rows if stays_whole else rows_per_block):
                n_rows = span.stop - span.start
                if n_rows > rows_left:
                    blocks.append([])
                    rows_left = rows_per_block
                blocks[-1].append(replace(piece, start=piece.start + span.start, n_rows=n_rows))
                rows_left -= n_rows
        return list(map(tuple, blocks))

    def _with_downloads(
        self, blocks: Sequence[Sequence[Piece]], columns: Sequence[str]
    ) -> tuple[dict, Sequence[Any]]:
        """Return a Dask graph of downloads, and for each block the tasks that give its pieces.

        Local pieces need no downloads, and are returned as they are.
        """
        if self.plan_download is None:
            return {}, blocks
        graph = {}
        prefix = f"elm-download-{uuid.uuid4().hex}"
        block_tasks = []
        for pieces in blocks:
            tasks = []
            for piece in pieces:
                download = self.plan_download(piece, columns)
                key = (prefix, *download.key)
                graph[key] = Task(key, download.fetch)
                tasks.append(Task(None, download.attach, TaskRef(key), piece))
            block_tasks.append(List(*tasks))
        return graph, block_tasks


def _count_rows(pieces: Sequence[Piece]) -> int:
    return sum(piece.n_rows for piece in pieces)


@dataclass(frozen=True)
class _ColumnReader:
    """The columns to read, each with its type (if one is imposed) and its texts that mean null.

    The last of them are those of the conditions in ``where``.
    """

    names: Sequence[str]
    types: Sequence[pa.DataType | None]
    missing_texts: Sequence[tuple[str, ...]]
    where: Sequence[Condition]

    def read(self, pieces: Sequence[Piece], map_function: Callable = map) -> list[pa.ChunkedArray]:
        """Return the wanted columns, with those rows of the pieces that meet the conditions."""
        columns = self.read_all(pieces, map_function)
        if not self.where:
            return columns
        is_met = all_hold(self.where, columns[-len(self.where) :])
        return [column.filter(is_met) for column in columns[: -len(self.where)]]

    def read_all(
        self, pieces: Sequence[Piece], map_function: Callable = map
    ) -> list[pa.ChunkedArray]:
        tables = list(map_function(self._read_piece, pieces))
        return pa.concat_tables(tables, promote_options="permissive").columns

    def _read_piece(self, piece: Piece) -> pa.Table:
        # A column may have two roles. It is read once, and the result is named by position.
        table = piece.read(list(dict.fromkeys(self.names)))
        columns = []
        for name, dtype, missing in zip(self.names, self.types, self.missing_texts, strict=True):
            column = table[name]
            if missing and column.type == pa.string():
                column = pc.if_else(is_in(pc.utf8_lower(column), missing), None, column)
            if dtype is not None and column.type != dtype:
                with reporting_conversion_errors(name, f"read from {piece} as {dtype}"):
                    column = cast_column(column, dtype)
            columns.append(column)
        return pa.table(columns, list(map(str, range(len(columns)))))


def _read_block(pieces: Sequence[Piece], reader: _ColumnReader, selection: Selection) -> Block:
    """Read the pieces, and return their columns in the fields of a block."""
    columns = iter(reader.read(pieces))  # They come in the order of `Selection.uses`.

    def next_frame(*names: str) -> pd.DataFrame:
        return to_frame(names, [next(columns) for _ in names])

    X = next_frame(*selection.features)
    weights = _parse_numbers(next_frame(selection.weight).iloc[:, 0]) if selection.weight else None
    y = next_frame(*selection.targets) if selection.targets else None
    metadata = {name: next_frame(name)[name] for name in selection.metadata}
    if selection.offset:
        metadata["offset"] = _parse_numbers(metadata["offset"])
    if selection.keep:
        y = pa.table(list(columns), list(selection.keep))
    for name in set(selection.known_times) & set(X):
        if X[name].dtype == float:
            X[name] = timestamps_from_seconds(X[name].to_numpy()).to_pandas().dt.tz_localize("UTC")
    for name in set(selection.categorical) & set(X):
        X[name] = X[name].astype("category")
    return Block(X, y, weights, **metadata)


def _parse_numbers(column: pd.Series) -> pd.Series:
    """Return weights or offsets as numbers if they are text such as "1,5" or "$3".

    Any other column is returned as it is, and a later check refuses it unless it is numeric.
    """
    if typed_meaning(column):  # It already has a type other than text.
        return column
    cells = Cells.of(column)
    # Letters or colons may spell a duration, which would not say what an exposure's rates are per.
    if matches(cells.spellings, r"\pL|:").any():
        return column
    cells = read_without_encoder(
        cells, str(column.name)
    )  # This rewrites amounts as plain numerals.
    all_numbers_or_missing = (cells.meanings <= Meaning.NUMBER).all()
    return pd.Series(cells.numbers) if all_numbers_or_missing else column
