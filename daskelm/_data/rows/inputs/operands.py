"""One interface for reading a range of rows from memory, from zarr or from a Dask collection.

An *operand* is one of the arguments of a fit or a prediction that has an entry for each row: X, y,
the weights, the groups and so on. Its *chunks* are the runs of rows in which it is stored, and
their *edges* are the row numbers ``[0, ..., n_rows]`` at which they start and end. Other code cuts
all operands at the same rows into *blocks*, which need not match any operand's chunks.
"""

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
from daskelm._data.rows.inputs.containers import fill_masked, in_memory
from daskelm._data.rows.runtime import compute
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT_BYTES, Ints, stack_rows

_SPARSE_ENTRY_BYTES = 12  # A CSR matrix stores a float64 and a 32-bit column index.
_LAZY_SPARSE_ROW_BYTES = 1024  # This is a guess, but whoever made the chunks will have sized them.


@dataclass(frozen=True)
class Operand:
    """An operand in memory, and the base of the other kinds.

    Attributes
    ----------
    data
        The array, sparse matrix, frame or series.
    edges
        The edges of its chunks, or ``None`` if their sizes are unknown.
    graph
        The Dask tasks on which those from `rows` depend.
    labels, index
        The labels of its columns, and those of its rows if they are known without reading it.
    """

    data: Any
    edges: Ints | None
    graph: dict = field(default_factory=dict)
    labels: tuple = field(default=(), kw_only=True)
    index: pd.Index | None = field(default=None, kw_only=True)
    lazy = False  # This says whether the rows are still to be read or computed.

    @property
    def row_bytes(self) -> float:
        """The memory that one row takes once it is converted to float64."""
        if sp.issparse(self.data):
            return _SPARSE_ENTRY_BYTES * self.data.nnz / max(self.data.shape[0], 1) + FLOAT_BYTES
        return FLOAT_BYTES * max(np.prod(self.data.shape[1:]), 1)

    @property
    def unstamped(self) -> bool:
        """Whether the data can change without changing `identity`."""
        return False

    def rows(self, start: int, stop: int) -> Any:
        """Return this range of rows, or a task that returns it."""
        return _slice_rows(self.data, start, stop)

    def identity(self) -> str:
        """Return a text that changes when the data does."""
        return digest(self.data)


@dataclass(frozen=True)
class ZarrOperand(Operand):
    """A zarr array. Each block's task reads its rows itself, which keeps the graph small."""

    lazy = True

    def rows(self, start: int, stop: int) -> Task:
        from daskelm._data.rows.zarr import stores

        return Task(None, stores.read_rows, self.data, start, stop)

    def identity(self) -> str:
        from daskelm._data.rows.zarr import stores

        return stores.identity(self.data)

    def with_shared_reads(self) -> "DaskOperand":
        """Return an operand with a task for each chunk, so that several blocks can share a read."""
        assert self.edges is not None
        name, graph = f"elm-read-{uuid.uuid4().hex}", {}
        for index, (start, stop) in enumerate(pairwise(self.edges.tolist())):
            read = self.rows(start, stop)
            graph[name, index] = Task((name, index), read.func, *read.args)
        return DaskOperand(self.data, self.edges, graph, keys=[[key] for key in graph], origin=self)


@dataclass(frozen=True)
class DaskOperand(Operand):
    """An operand whose chunks are the results of tasks in ``graph``.

    Attributes
    ----------
    data
        The array, or for a Dask frame an empty pandas frame with its columns.
    keys
        For each chunk of rows, the keys of its tasks. It has several if the columns are split.
    origin
        The zarr array that the tasks read, if they are ours and not the user's.
    task_names
        The names of all tasks from which the user's collection is computed.
    """

    keys: Sequence[Sequence[Any]] = ()
    origin: Operand | None = None
    task_names: frozenset[str] = frozenset()
    lazy = True

    @property
    def row_bytes(self) -> float:
        if sp.issparse(getattr(self.data, "_meta", None)):
            return _LAZY_SPARSE_ROW_BYTES
        return super().row_bytes

    @property
    def unstamped(self) -> bool:
        # Dask's own names will not do, since it knows a file by its path alone.
        return self.origin is None

    def chunk(self, index: int) -> Task:
        """Return a task that returns all columns of this chunk of rows."""
        return Task(None, _join_columns, List(*map(TaskRef, self.keys[index])))

    def rows(self, start: int, stop: int) -> Task:
        assert self.edges is not None
        first, last = (np.searchsorted(self.edges, [start + 1, stop]) - 1).tolist()
        chunks = List(*map(self.chunk, range(first, last + 1)))
        offset = int(self.edges[first])
        return Task(None, _join_and_slice, chunks, start - offset, stop - offset)

    def identity(self) -> str:
        return self.origin.identity() if self.origin else ""

    def counted(self) -> "DaskOperand":
        """Return the operand with known edges. This computes all its chunks."""
        name = f"elm-count-{uuid.uuid4().hex}"
        counts = {
            (name, index): Task((name, index), _n_rows, TaskRef(keys[0]))
            for index, keys in enumerate(self.keys)
        }
        graph = {**self.graph, **counts, name: Task(name, list, List(*map(TaskRef, counts)))}
        return replace(self, edges=np.cumsum([0, *compute(name, graph, len(counts))]))


def as_operands(arguments: dict[str, Any]) -> dict[str, Operand]:
    """Return an operand for each of the user's arguments, by its name, such as "X" or "y"."""
    operands, dask_arrays = {}, {}
    for name, argument in arguments.items():
        values = _unwrap_data_array(argument, name)
        operands[name] = _with_labels(_as_operand(values, name), argument)
        if is_a(values, "dask.array", "Array"):
            dask_arrays[name] = values
    if dask_arrays:
        graph = optimised_graph(list(dask_arrays.values()))
        operands |= {name: replace(operands[name], graph=graph) for name in dask_arrays}
    return operands


def is_a(value: Any, module: str, class_name: str) -> bool:
    """Return whether the value is of that class, without importing its module to find out."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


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


def optimised_graph(arrays: Sequence[Any]) -> dict:
    """Return one optimised graph for these Dask arrays, so that a common source is read once."""
    merged = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    return dict(arrays[0].__dask_optimize__(merged, [array.__dask_keys__() for array in arrays]))


def _unwrap_data_array(value: Any, name: str) -> Any:
    """Return the NumPy or Dask array of an xarray ``DataArray``, and anything else as it is."""
    if is_a(value, "xarray", "Dataset"):
        raise UserError(f"{name} is a Dataset, which needs X to be one too.")
    if not is_a(value, "xarray", "DataArray"):
        return value
    if name == "X" and value.ndim > 2:
        raise UserError("X is a DataArray on a grid. Make it a Dataset, with a variable per input.")
    if value.chunks is None and not is_loaded(value):
        value = value.chunk("auto")  # Otherwise ``data`` would read the whole file.
    return value.data


def _with_labels(operand: Operand, argument: Any) -> Operand:
    """Return the operand with the row and column labels of the argument that it was made from."""
    if is_a(argument, "xarray", "DataArray"):
        index = argument.indexes.get(argument.dims[0])
        labels = argument.indexes.get(argument.dims[1], ()) if argument.ndim == 2 else ()
    else:
        index = argument.index if isinstance(argument, pd.DataFrame | pd.Series) else None
        labels = getattr(operand.data, "columns", ())
    return replace(operand, labels=tuple(labels), index=index)


def _as_operand(value: Any, name: str) -> Operand:
    """Return the kind of operand that suits the value. A Dask array's graph is set later."""
    if is_a(value, "zarr", "Array"):
        from daskelm._data.rows.zarr import stores

        array = stores.checked(value)
        _check_dimensions(array, name)
        return ZarrOperand(array, np.r_[0 : array.shape[0] : array.chunks[0], array.shape[0]])
    if is_a(value, "dask.array", "Array"):
        _check_dimensions(value, name)
        if np.isnan(value.shape[1:]).any():
            raise UserError(f"{name} has an unknown number of columns: call compute_chunk_sizes.")
        edges = np.cumsum([0, *value.chunks[0]])
        return DaskOperand(
            value,
            edges=None if np.isnan(edges[-1]) else edges,
            keys=[row if isinstance(row, list) else [row] for row in value.__dask_keys__()],
            task_names=_task_names(value.__dask_graph__()),
        )
    if dask.is_dask_collection(value) and hasattr(value, "npartitions"):
        _check_dimensions(value, name)
        # Optimising X and y separately would partition them differently.
        partitions = value.to_delayed(optimize_graph=False)
        graph = dict(partitions[0].dask)
        return DaskOperand(
            value._meta,  # noqa: SLF001  (Dask documents this attribute.)
            edges=None,
            graph=graph,
            keys=[[partition.key] for partition in partitions],
            task_names=_task_names(graph),
        )
    value = in_memory(value, name)
    _check_dimensions(value, name)
    return Operand(value, np.array([0, value.shape[0]]))


def _task_names(graph: Mapping) -> frozenset[str]:
    return frozenset(str(key[0] if isinstance(key, tuple) else key) for key in graph)


def _check_dimensions(value: Any, name: str) -> None:
    allowed = {"X": (2,), "y": (1, 2)}.get(name, (1,))
    if value.ndim not in allowed:
        wanted = " or ".join(f"{ndim}-D" for ndim in allowed)
        raise UserError(f"{name} must be {wanted}, but is {value.ndim}-D. Reshape your data.")


def _n_rows(chunk: Any) -> int:
    return chunk.shape[0]


def _slice_rows(data: Any, start: int, stop: int) -> Any:
    if stop - start == data.shape[0]:  # Slicing would copy a sparse matrix.
        return data
    return getattr(data, "iloc", data)[start:stop]


def _join_columns(chunks: list[Any]) -> Any:
    if any(map(sp.issparse, chunks)):
        return sp.hstack([sp.csr_array(chunk) for chunk in chunks], format="csr")
    chunks = [fill_masked(chunk) for chunk in chunks]
    return chunks[0] if len(chunks) == 1 else np.hstack(chunks)


def _join_and_slice(chunks: list[Any], start: int, stop: int) -> Any:
    """Return a range of rows from consecutive chunks, counted from the start of the first."""
    first = chunks[0]
    if len(chunks) == 1:
        joined = first
    elif isinstance(first, pd.DataFrame):
        # pandas drops the categorical type of a column whose partitions have other categories.
        categorical = first.select_dtypes("category").columns
        joined = pd.concat(chunks).astype(dict.fromkeys(categorical, "category"))
    elif isinstance(first, pd.Series):
        joined = pd.concat(chunks)
    else:
        joined = stack_rows(chunks)
    return _slice_rows(joined, start, stop)
