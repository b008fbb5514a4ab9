"""X, y and the weights, each as something from which a task can get a run of rows."""

import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.containers import in_memory, unmasked
from daskelm._data.rows.runtime import compute
from daskelm._errors import UserError
from daskelm._math.arrays import Ints, stack_rows


@dataclass(frozen=True)
class Operand:
    """Rows in memory. ``edges`` are where its chunks start and end, or ``None`` if unknown."""

    data: Any
    edges: Ints | None
    graph: dict = field(default_factory=dict)
    # Of the columns and, where they are at hand, of the rows.
    labels: tuple = field(default=(), kw_only=True)
    index: pd.Index | None = field(default=None, kw_only=True)
    lazy = False

    @property
    def row_bytes(self) -> float:
        if sp.issparse(self.data):
            return 12 * self.data.nnz / max(self.data.shape[0], 1) + 8
        return 8 * max(np.prod(self.data.shape[1:]), 1)

    @property
    def unstamped(self) -> bool:
        """Whether only reading it can tell what it holds: Dask names a file by its path alone."""
        return False

    def piece(self, start: int, stop: int) -> Any:
        """The rows, or a task that gives them."""
        return _cut(self.data, start, stop)

    def identity(self) -> str:
        """A text that changes when the data does."""
        return digest(self.data)


@dataclass(frozen=True)
class Stored(Operand):
    """A zarr array. Tasks read their own rows, which keeps the graph and the memory small."""

    lazy = True

    def piece(self, start: int, stop: int) -> Task:
        from daskelm._data.rows.zarr import stores

        return Task(None, stores.read_rows, self.data, start, stop)

    def identity(self) -> str:
        from daskelm._data.rows.zarr import stores

        return stores.identity(self.data)

    def shared(self) -> "Chunked":
        """Read each chunk in a task of its own: for chunks that several blocks must share."""
        assert self.edges is not None
        name = f"elm-read-{uuid.uuid4().hex}"
        pieces = (self.piece(start, stop) for start, stop in pairwise(self.edges.tolist()))
        graph = {(name, i): Task((name, i), p.func, *p.args) for i, p in enumerate(pieces)}
        return Chunked(self.data, self.edges, graph, [[key] for key in graph], self)


@dataclass(frozen=True)
class Chunked(Operand):
    """Chunks in a Dask graph. ``keys`` has a list per run of rows, as columns may be split."""

    keys: Sequence[Sequence[Any]] = ()
    origin: Operand | None = None
    lineage: frozenset[str] = frozenset()  # the names of the tasks that it comes from
    lazy = True

    @property
    def row_bytes(self) -> float:
        meta = getattr(self.data, "_meta", None)
        # How full sparse blocks are is unknown; their maker will have sized them.
        return 1024 if sp.issparse(meta) else 8 * max(np.prod(self.data.shape[1:]), 1)

    def chunk(self, index: int) -> Task:
        return Task(None, _side_by_side, List(*map(TaskRef, self.keys[index])))

    def piece(self, start: int, stop: int) -> Task:
        assert self.edges is not None
        first, last = np.searchsorted(self.edges, [start + 1, stop]).tolist()
        chunks = range(first - 1, last)
        offset = int(self.edges[chunks[0]])
        return Task(None, _join, List(*map(self.chunk, chunks)), start - offset, stop - offset)

    def counted(self) -> "Chunked":
        """Find the sizes of the chunks, by computing them."""
        name = f"elm-count-{uuid.uuid4().hex}"
        counts = {
            (name, i): Task((name, i), _length, TaskRef(keys[0]))
            for i, keys in enumerate(self.keys)
        }
        graph = {**self.graph, **counts, name: Task(name, list, List(*map(TaskRef, counts)))}
        return replace(self, edges=np.cumsum([0, *compute(name, graph, len(counts))]))

    @property
    def unstamped(self) -> bool:
        return self.origin is None

    def identity(self) -> str:
        return self.origin.identity() if self.origin else ""


def as_operands(values: dict[str, Any]) -> dict[str, Operand]:
    """Wrap named inputs of any supported kind."""
    given, values = values, {name: _without_labels(value, name) for name, value in values.items()}
    operands = {name: _labelled(_as_operand(values[name], name), given[name]) for name in values}
    arrays = {name: value for name, value in values.items() if is_a(value, "dask.array", "Array")}
    if arrays:
        graph = optimised(list(arrays.values()))
        operands |= {name: replace(operands[name], graph=graph) for name in arrays}
    return operands


def _labelled(operand: Operand, given: Any) -> Operand:
    if is_a(given, "xarray", "DataArray"):
        index, *others = (given.indexes.get(dim) for dim in given.dims)
        labels = tuple(others[0]) if others and others[0] is not None else ()
    else:
        index = given.index if isinstance(given, pd.DataFrame | pd.Series) else None
        labels = tuple(getattr(operand.data, "columns", ()))
    return replace(operand, labels=labels, index=index)


def _without_labels(value: Any, name: str) -> Any:
    """A `DataArray` as a matrix or a column, which stays lazy if it is."""
    if is_a(value, "xarray", "Dataset"):
        raise UserError(f"{name} is a Dataset, which needs X to be one too.")
    if not is_a(value, "xarray", "DataArray"):
        return value
    if name == "X" and value.ndim > 2:
        raise UserError("X is a DataArray on a grid. Make it a Dataset, with a variable per input.")
    return value.data if value.chunks is not None or is_loaded(value) else value.chunk("auto").data


def is_loaded(variable: Any) -> bool:
    """Return whether an xarray ``DataArray`` is in memory, without reading it if it is not."""
    if variable.chunks is not None:
        return False
    # An index is always in memory, and so is text that xarray took from pandas and not from a file.
    is_plain_text = variable.dtype.kind in "OU" and not variable.encoding
    if variable.ndim == 0 or variable.name in variable.xindexes or is_plain_text:
        return True
    # An empty slice of an array in memory is a view of that array. That of a file is a new array.
    return getattr(variable.variable[:0].values.base, "size", 0) > 0


def optimised(arrays: Sequence[Any]) -> dict:
    """As one graph, Dask arrays from one source still read it once."""
    joint = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    return dict(arrays[0].__dask_optimize__(joint, [array.__dask_keys__() for array in arrays]))


def _as_operand(value: Any, name: str) -> Operand:
    if is_a(value, "zarr", "Array"):
        from daskelm._data.rows.zarr import stores

        array = stores.checked(value)
        _check_dimensions(array, name)
        return Stored(array, np.r_[0 : array.shape[0] : array.chunks[0], array.shape[0]])
    if is_a(value, "dask.array", "Array"):
        _check_dimensions(value, name)
        if np.isnan(value.shape[1:]).any():
            raise UserError(f"{name} has an unknown number of columns: call compute_chunk_sizes.")
        keys = [row if isinstance(row, list) else [row] for row in value.__dask_keys__()]
        edges = np.cumsum([0, *value.chunks[0]])
        known = None if np.isnan(edges[-1]) else edges
        return Chunked(value, known, keys=keys, lineage=_lineage(value.__dask_graph__()))
    if dask.is_dask_collection(value) and hasattr(value, "npartitions"):
        _check_dimensions(value, name)
        # Optimising X and y apart would partition them differently.
        parts = value.to_delayed(optimize_graph=False)
        meta = value._meta  # noqa: SLF001  (part of Dask's documented collection protocol)
        graph = dict(parts[0].dask)
        return Chunked(meta, None, graph, [[p.key] for p in parts], lineage=_lineage(graph))
    value = in_memory(value, name)
    _check_dimensions(value, name)
    return Operand(value, np.array([0, value.shape[0]]))


def _lineage(graph: Mapping) -> frozenset[str]:
    return frozenset(str(key[0] if isinstance(key, tuple) else key) for key in graph)


def _check_dimensions(value: Any, name: str) -> None:
    allowed = {"X": (2,), "y": (1, 2)}.get(name, (1,))
    if value.ndim not in allowed:
        wanted = " or ".join(f"{n}-D" for n in allowed)
        raise UserError(f"{name} must be {wanted}, but is {value.ndim}-D. Reshape your data.")


def is_a(value: Any, module: str, name: str) -> bool:
    """``isinstance`` without importing a library that the caller does not use."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _length(chunk: Any) -> int:
    return chunk.shape[0]


def _cut(data: Any, start: int, stop: int) -> Any:
    if stop - start == data.shape[0]:
        return data
    return data.iloc[start:stop] if isinstance(data, pd.DataFrame | pd.Series) else data[start:stop]


def _side_by_side(chunks: list[Any]) -> Any:
    if any(map(sp.issparse, chunks)):
        return sp.hstack([sp.csr_array(chunk) for chunk in chunks], format="csr")
    return unmasked(chunks[0]) if len(chunks) == 1 else np.hstack(list(map(unmasked, chunks)))


def _join(chunks: list[Any], start: int, stop: int) -> Any:
    if len(chunks) > 1:
        is_frame = isinstance(chunks[0], pd.DataFrame | pd.Series)
        chunks = [_concat(chunks) if is_frame else stack_rows(chunks)]
    return _cut(chunks[0], start, stop)


def _concat(parts: list[Any]) -> Any:
    """Join partitions. A category stays declared, though each has its own levels."""
    joined = pd.concat(parts)
    if isinstance(joined, pd.Series):
        return joined
    kinds = parts[0].dtypes.items()
    return joined.astype({k: "category" for k, v in kinds if isinstance(v, pd.CategoricalDtype)})
