"""Data with named columns, and the columns that a job uses."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import List, Task, TaskRef

from daskelm._data.columns.columns import find
from daskelm._data.columns.encoders import typed_meaning
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.blocking import block_rows, spread
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.scan.kinds import read_alone
from daskelm._data.storage.folders import concurrently
from daskelm._data.text.cells import MISSING, NO_LABEL, Cells, Meaning, is_in, matches
from daskelm._errors import UserError
from daskelm._io.files.column_types import Column, Role, as_times, conform, converting, to_frame
from daskelm._math.arrays import spans


@dataclass(frozen=True)
class Selection:
    """Which columns or arrays play which part. By default the inputs are all the rest."""

    targets: tuple[str, ...] = ()
    weight: str | None = None
    features: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # carried in a block's ``y``, as an Arrow table
    known_categories: tuple[str, ...] = ()  # of a saved model
    group: str | None = None  # which is no input
    time: str | None = None
    known_times: tuple[str, ...] = ()  # of a saved model
    # Predictions to compare with. Checkpoints know their rows by the repr, and never have these.
    against: str | None = field(default=None, repr=False)
    offset: str | None = field(default=None, repr=False)  # which `labelled_rows` makes known

    @property
    def metadata(self) -> dict[str, str]:
        """The columns that blocks carry beside their inputs, by the name that they have there."""
        named = {
            "groups": self.group,
            "time": self.time,
            "incumbent": self.against,
            "offset": self.offset,
        }
        return {key: name for key, name in named.items() if name}

    @property
    def uses(self) -> list[tuple[str, Role]]:
        """The inputs, the weights, the targets, the metadata and the kept columns, in order."""
        categories = {*self.categorical, *self.known_categories}
        inputs = [*self.features, *filter(None, [self.weight])]
        uses: list[tuple[str, Role]] = [
            (name, "category" if name in categories else "input") for name in inputs
        ]
        uses += [(name, "target") for name in self.targets]
        uses += [
            (name, "category" if key == "groups" else "input")
            for key, name in self.metadata.items()
        ]
        uses += [(name, "kept") for name in self.keep]
        return uses


# What spells a gap in text that has no nulls of its own, beside the empty cell.
_GAPS: dict[Role, tuple[str, ...]] = {"input": MISSING, "target": NO_LABEL}


class Piece(Protocol):
    """Some consecutive rows, which a task can read. Replacing its two fields gives a part."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def start(self) -> int: ...

    @property
    def n_rows(self) -> int: ...

    def read(self, columns: Sequence[str]) -> pa.Table: ...


class Download(NamedTuple):
    """Bytes that the parts of a piece share, so that a pass fetches them once."""

    key: tuple[str, int]
    fetch: Callable[[], Any]
    attach: Callable[[Any, Any], Piece]  # what was fetched, to a part


@dataclass(frozen=True)
class Table:
    """Named columns. ``blocks`` has the pieces in order; `rows` groups them anew for its job."""

    name: str
    columns: tuple[str, ...]
    blocks: Sequence[Sequence[Piece]]
    identity: Callable[[], str]
    defaults: Selection = field(default_factory=Selection)
    # Where pieces may differ, gives the one type to read each column as.
    settle: Callable[[Sequence[tuple[str, Role]]], Sequence[pa.DataType]] | None = None
    download: Callable[[Piece, Sequence[str]], Download] | None = None  # of remote columns
    index: frozenset[str] = frozenset()  # columns that are inputs only if they are named
    untyped: frozenset[str] = frozenset()  # columns whose text is cells, as in CSV
    as_typed: Mapping[str, str] = field(default_factory=dict)  # where to find a column to keep
    bare_times: bool = False  # whether times are held as plain seconds

    def resolve(self, selection: Selection) -> Selection:
        """Spell each name as the table does, and list the inputs."""

        def spelled(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(self.columns[index] for index in find(names, self.columns, self.name))

        weight = selection.weight or self.defaults.weight
        targets, weights = spelled(selection.targets), spelled([weight] if weight else [])
        categorical = spelled(selection.categorical)
        group, time = (name and spelled([name])[0] for name in (selection.group, selection.time))
        against, offset = (n and spelled([n])[0] for n in (selection.against, selection.offset))
        taken = {*targets, *weights, group, *spelled(selection.drop), *self.defaults.targets}
        taken |= set() if selection.features else {against, offset}
        taken |= set() if selection.features else self.index - {*categorical, time}
        features = spelled(selection.features) or self.columns
        features = tuple(name for name in features if name not in taken)
        if not features:
            raise UserError(f"{self.name} has no column left to serve as an input.")
        return Selection(
            targets,
            weights[0] if weights else None,
            features,
            categorical=categorical,
            keep=spelled(selection.keep),
            known_categories=spelled(selection.known_categories),
            group=group,
            time=time,
            known_times=spelled(selection.known_times) if self.bare_times else (),
            against=against,
            offset=offset,
        )

    def rows(self, selection: Selection, output_bytes: int = 0) -> Rows:
        """``output_bytes`` is what the job makes of each row, which a block must leave room for."""
        chosen = self.resolve(selection)
        wanted = self._wanted(chosen.uses)
        blocks = self._blocks(8 * len(wanted), output_bytes)
        graph: dict = {}
        name = f"elm-download-{uuid.uuid4().hex}"
        ready = [self._downloaded(pieces, wanted, name, graph) for pieces in blocks]
        return Rows(
            parts=[Task(None, _read_block, pieces, wanted, chosen) for pieces in ready],
            graph=graph,
            shared_reads=frozenset(i for i, own in enumerate(blocks) if graph and own[0].start),
            sizes=[sum(piece.n_rows for piece in pieces) for pieces in blocks],
            n_columns=len(chosen.features),
            names=chosen.features,
            target_shape={0: None, 1: ()}.get(len(chosen.targets), (len(chosen.targets),)),
            identity=lambda: digest(self.identity(), repr(chosen)),
            metadata=tuple(chosen.metadata),
        )

    def column(self, name: str) -> Iterator[pd.Series]:
        """A target to judge, a block at a time; of a long one, blocks from all over it."""
        wanted, blocks = self._wanted([(name, "target")]), self._blocks(8, 0)
        for index in spread([sum(piece.n_rows for piece in pieces) for pieces in blocks]):
            (column,) = wanted.read(blocks[index], concurrently if self.download else map)
            if name in self.untyped and column.type == pa.string():
                truths = is_in(pc.utf8_lower(column.drop_null()), ("true", "false"))
                column = column.cast(pa.bool_()) if truths.all() else column
            yield to_frame([name], [column])[name]

    def _downloaded(
        self, pieces: Sequence[Piece], wanted: "_Wanted", name: str, graph: dict
    ) -> Any:
        """The pieces, or a task that gives them with their bytes. Fetching joins ``graph``."""
        if self.download is None:
            return pieces
        tasks = []
        for piece in pieces:
            shared, fetch, attach = self.download(piece, wanted.names)
            key = (name, *shared)
            graph[key] = Task(key, fetch)
            tasks.append(Task(None, attach, TaskRef(key), piece))
        return List(*tasks)

    def _wanted(self, uses: Sequence[tuple[str, Role]]) -> "_Wanted":
        uses = [(self.as_typed.get(n, n) if role == "kept" else n, role) for n, role in uses]
        kinds = self.settle(uses) if self.settle else [None] * len(uses)
        gaps = [_GAPS.get(role, ()) if name in self.untyped else () for name, role in uses]
        return _Wanted([name for name, _ in uses], kinds, gaps)

    def _blocks(self, input_bytes: int, output_bytes: int) -> list[tuple[Piece, ...]]:
        """Gather small pieces and split large ones."""
        pieces = [piece for group in self.blocks for piece in group if piece.n_rows]
        if not pieces:
            raise UserError(f"{self.name} has no rows.")
        wanted = block_rows(sum(piece.n_rows for piece in pieces), input_bytes + output_bytes)
        # Each part of a piece costs some reading twice, so a piece may exceed a block's size.
        tolerated = 2 * setting("block-bytes") // (input_bytes + 2 * output_bytes)
        blocks: list[list[Piece]] = []
        room = 0
        for piece in pieces:
            stays_whole = len(pieces) > 1 and piece.n_rows <= tolerated
            for span in spans(piece.n_rows, piece.n_rows if stays_whole else wanted):
                size = span.stop - span.start
                if size > room:
                    blocks.append([])
                    room = wanted
                blocks[-1].append(replace(piece, start=piece.start + span.start, n_rows=size))
                room -= size
        return list(map(tuple, blocks))


@dataclass(frozen=True)
class _Wanted:
    """The columns to read, each with its type and the texts that are gaps in it."""

    names: Sequence[str]
    types: Sequence[pa.DataType | None]
    gaps: Sequence[tuple[str, ...]]

    def __len__(self) -> int:
        return len(self.names)

    def read(self, pieces: Sequence[Piece], each: Callable = map) -> list[Column]:
        tables = list(each(self._conformed, pieces))
        return pa.concat_tables(tables, promote_options="permissive").columns

    def _conformed(self, piece: Piece) -> pa.Table:
        table, columns = piece.read(list(dict.fromkeys(self.names))), []
        for name, kind, gaps in zip(self.names, self.types, self.gaps, strict=True):
            column = table[name]
            if gaps and column.type == pa.string():
                column = pc.if_else(is_in(pc.utf8_lower(column), gaps), None, column)
            if kind is not None and column.type != kind:
                with converting(name, f"read from {piece} as {kind}"):
                    column = conform(column, kind)
            columns.append(column)
        # Named by position, since a column may have two uses.
        return pa.table(columns, list(map(str, range(len(columns)))))


def _read_block(pieces: Sequence[Piece], wanted: _Wanted, chosen: Selection) -> Block:
    columns = iter(wanted.read(pieces))
    weights = [chosen.weight] if chosen.weight else []
    X, weight, y = (
        to_frame(names, [next(columns) for _ in names]) if names else None
        for names in (chosen.features, weights, chosen.targets)
    )
    assert X is not None
    for name in set(chosen.known_times) & set(chosen.features):
        if X[name].dtype == float:
            X[name] = as_times(X[name].to_numpy()).to_pandas().dt.tz_localize("UTC")
    for name in set(chosen.categorical) & set(chosen.features):
        X[name] = X[name].astype("category")
    metadata = {key: to_frame([key], [next(columns)])[key] for key in chosen.metadata}
    if chosen.offset:
        metadata["offset"] = _weights(metadata["offset"])
    if chosen.keep:
        y = pa.table(list(columns), list(chosen.keep))
    return Block(X, y, None if weight is None else _weights(weight.iloc[:, 0]), **metadata)


def _weights(column: pd.Series) -> pd.Series:
    """As numbers, if they are amounts such as "1,5". Other text is left to be refused."""
    # A duration would not say what an exposure's rates are per.
    if typed_meaning(column) or matches((cells := Cells.of(column)).spellings, r"\pL|:").any():
        return column
    cells = read_alone(cells, str(column.name))
    is_amounts = (cells.meanings <= Meaning.NUMBER).all()
    return pd.Series(cells.numbers) if is_amounts else column
