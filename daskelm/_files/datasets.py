"""The two shapes that data takes on disk: named columns, and a group of arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.base import tokenize
from dask.task_spec import Task

from daskelm._arrays import spans
from daskelm._columns.names import find
from daskelm._errors import UserError
from daskelm._rows.block import Block
from daskelm._rows.rows import Rows


@dataclass(frozen=True)
class Selection:
    """Which columns or arrays play which part. By default the inputs are all the rest."""

    targets: tuple[str, ...] = ()
    weight: str | None = None
    features: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # carried in a block's ``y``, as an Arrow table


class Piece(Protocol):
    """Some consecutive rows of a table, which a task can read."""

    @property
    def n_rows(self) -> int: ...

    def read(self, columns: Sequence[str]) -> pa.Table: ...


@dataclass(frozen=True)
class Table:
    """Named columns. ``blocks`` groups the pieces that one task reads."""

    name: str
    columns: tuple[str, ...]
    blocks: Sequence[Sequence[Piece]]
    identity: Callable[[], str]
    defaults: Selection = field(default_factory=Selection)

    def resolve(self, selection: Selection) -> Selection:
        """Spell each name as the table does, and list the inputs."""

        def spelled(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(self.columns[index] for index in find(names, self.columns, self.name))

        weight = selection.weight or self.defaults.weight
        targets, weights = spelled(selection.targets), spelled([weight] if weight else [])
        taken = {*targets, *weights, *spelled(selection.drop), *self.defaults.targets}
        features = spelled(selection.features) or self.columns
        features = tuple(name for name in features if name not in taken)
        if not features:
            raise UserError(f"{self.name} has no column left to serve as an input.")
        categorical, keep = spelled(selection.categorical), spelled(selection.keep)
        return Selection(targets, weights[0] if weights else None, features, (), categorical, keep)

    def rows(self, selection: Selection) -> Rows:
        chosen = self.resolve(selection)
        if not self.blocks:
            raise UserError(f"{self.name} has no rows.")
        return Rows(
            parts=[Task(None, _read_block, tuple(pieces), chosen) for pieces in self.blocks],
            sizes=[sum(piece.n_rows for piece in pieces) for pieces in self.blocks],
            n_columns=len(chosen.features),
            names=chosen.features,
            target_shape={0: None, 1: ()}.get(len(chosen.targets), (len(chosen.targets),)),
            identity=lambda: tokenize(self.identity(), repr(chosen)),
        )

    def column(self, name: str) -> Iterator[Any]:
        """One column, a piece at a time."""
        for pieces in self.blocks:
            yield from (piece.read([name]).column(0).to_pandas() for piece in pieces)


def _read_block(pieces: Sequence[Piece], chosen: Selection) -> Block:
    weights = [chosen.weight] if chosen.weight else []
    columns = list(dict.fromkeys([*chosen.features, *chosen.targets, *weights, *chosen.keep]))
    tables = [piece.read(columns) for piece in pieces]
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise UserError(f"The files give a column different types: {error}") from error

    def frame(names: Sequence[str]) -> pd.DataFrame:
        return table.select(names).to_pandas(
            split_blocks=True, use_threads=False, date_as_object=False
        )

    X = frame(chosen.features)
    for name in set(chosen.categorical) & set(chosen.features):
        X[name] = X[name].astype("category")
    y = (
        table.select(chosen.keep)
        if chosen.keep
        else frame(chosen.targets)
        if chosen.targets
        else None
    )
    return Block(X, y, frame(weights).iloc[:, 0] if weights else None)


@dataclass(frozen=True)
class Arrays:
    """A matrix of inputs, ``X`` unless named otherwise, and other arrays with as many rows."""

    name: str
    arrays: Mapping[str, Any]
    defaults = Selection(targets=("y",))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(sorted(self.arrays))

    def resolve(self, selection: Selection) -> Selection:
        if selection.drop or selection.categorical:
            raise UserError(f"{self.name} has no column names for --drop or --categorical.")
        if len(selection.features) > 1 or len(selection.targets) > 1:
            raise UserError(f"For {self.name}, --features and --target name one array each.")
        chosen = replace(selection, features=selection.features or ("X",))
        for name in filter(None, (*chosen.features, *chosen.targets, chosen.weight, *chosen.keep)):
            if name not in self.arrays:
                raise UserError(
                    f"{self.name} has no array {name!r}; it has {list(self.columns)}. "
                    "Name the arrays with --features and --target."
                )
        return chosen

    def rows(self, selection: Selection) -> Rows:
        chosen = self.resolve(selection)
        names = chosen.features[0], chosen.targets[0] if chosen.targets else None, chosen.weight
        rows = Rows.of(*(self.arrays[name] if name else None for name in names))
        kept = {name: self.arrays[name] for name in chosen.keep}
        if wrong := [name for name, array in kept.items() if array.shape != (rows.n_rows,)]:
            raise UserError(f"--keep needs one value per row, which {wrong[0]!r} does not have.")
        return rows.apply(_attach, kept) if kept else rows

    def column(self, name: str) -> Iterator[Any]:
        from daskelm._rows.stores import read_rows

        array = self.arrays[name]
        if isinstance(array, np.ndarray):
            yield array
        else:
            for span in spans(array.shape[0], max(array.chunks[0], 2**18)):
                yield read_rows(array, span.start, span.stop)


def _attach(block: Block, arrays: dict[str, Any]) -> Block:
    assert block.start is not None
    rows = slice(block.start, block.start + len(block))
    return replace(block, y=pa.table({name: pd.Series(a[rows]) for name, a in arrays.items()}))


Dataset = Table | Arrays
