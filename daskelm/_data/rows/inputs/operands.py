"""One interface for reading a range of rows from memory, from zarr or from a Dask collection.

An *operand* is one of the arguments of a fit or a prediction that has an entry for each row: X, y,
the weights, the groups and so on. Its *chunks* are the runs of rows in which it is stored, and
their *edges* are the row numbers ``[0, ..., n_rows]`` at which they start and end. Other code cuts
all operands at the same rows into *blocks*, which need not match any operand's chunks.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from daskelm._data.rows.graphs import add_layer
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.containers import fill_masked, in_memory
from daskelm._data.rows.runtime import compute
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT_BYTES, Ints, stack_rows

_SPARSE_ENTRY_BYTES = 12  # A CSR matrix stores a float64 and a 32-bit column index.
# The size of a sparse Dask array's rows is unknown. A guess will do, since blocks follow the
# array's chunks where they can, and the user has sized those.
_LAZY_SPARSE_ROW_BYTES = 1024


@dataclass(frozen=True)
class Operand:
    """An operand in memory, in a zarr array or in a Dask collection.

    Attributes
    ----------
    data
        The array, sparse matrix, frame or series. For a Dask frame it is an empty pandas frame.
    edges
        The edges of its chunks, or ``None`` if their sizes are unknown.
    chunks, task_names
        For a Dask collection, a task that returns each chunk, and the names of all tasks from which
        the chunks are computed.
    labels, index
        The column labels, and the row labels if they are known without reading the data.
    index_range
        For a Dask frame that is known to be sorted by its index, the first and the last label.
    """

    data: Any
    edges: Ints | None
    chunks: Sequence[Task | TaskRef] = ()
    task_names: frozenset[str] = frozenset()
    labels: tuple = ()
    index: pd.Index | None = None
    index_range: tuple | None = None

    @property
    def is_zarr(self) -> bool:
        return is_a(self.data, "zarr", "Array")

    @property
    def is_dask(self) -> bool:
        return bool(self.chunks)

    @property
    def row_bytes(self) -> float:
        """The memory that one row takes once it is converted to float64."""
        if sp.issparse(getattr(self.data, "_meta", None)):
            return _LAZY_SPARSE_ROW_BYTES
        return bytes_per_row(self.data)

    def cut(self, block_edges: Ints, graph: dict) -> list[Any]:
        """Return each block's rows, or a task that returns them. The graph may gain tasks."""
        assert self.edges is not None
        blocks, chunks = list(pairwise(block_edges.tolist())), self.chunks
        if self.is_zarr:
            from daskelm._data.rows.inputs.zarr_arrays import read_rows

            # As a rule each block's task reads its rows itself, which keeps the graph small.
            if self.edges[1] <= np.diff(block_edges).max():
                return [Task(None, read_rows, self.data, *block) for block in blocks]
            # But a chunk that is longer than any block would then be decompressed several times.
            reads = [(self.data, *chunk) for chunk in pairwise(self.edges.tolist())]
            chunks = add_layer(graph, "read", read_rows, reads)
        if not chunks:
            return [_slice_rows(self.data, *block) for block in blocks]
        tasks = []
        for start, stop in blocks:
            first, last = np.searchsorted(self.edges, [start + 1, stop]) - 1
            overlapping, offset = List(*chunks[first : last + 1]), self.edges[first]
            tasks.append(Task(None, _join_and_slice, overlapping, start - offset, stop - offset))
        return tasks

    def identity(self) -> str:
        """Return a text that changes when the data does. It is empty for a Dask collection.

        Dask's own names will not do, since it knows a file by its path alone.
        """
        if self.is_zarr:
            from daskelm._data.rows.inputs import zarr_arrays

            return zarr_arrays.identity(self.data)
        return "" if self.is_dask else digest(self.data)

    def counted(self, graph: dict) -> "Operand":
        """Return the operand with known edges. Finding unknown ones computes all its chunks."""
        if self.edges is not None:
            return self
        graph = graph.copy()
        shapes = add_layer(graph, "count", np.shape, [(chunk,) for chunk in self.chunks])
        sizes = [shape[0] for shape in compute(graph, shapes, len(shapes))]
        return replace(self, edges=np.cumsum([0, *sizes]))


def as_operands(arguments: dict[str, Any]) -> tuple[dict[str, Operand], dict]:
    """Return an operand for each of the user's arguments, and the graph that their chunks need.

    The keys are the arguments' names, such as "X" or "y".
    """
    containers = {name: _as_container(argument, name) for name, argument in arguments.items()}
    graph = optimised_graph(containers.values())
    operands = {
        name: _with_labels(_as_operand(containers[name], graph), argument)
        for name, argument in arguments.items()
    }
    return operands, graph


def is_a(value: Any, module: str, class_name: str) -> bool:
    """Return whether the value is of that class, without importing its module to find out."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def is_loaded(variable: Any) -> bool:
    """Return whether an xarray ``DataArray`` is in memory, without reading it if it is not."""
    if variable.chunks is not None:
        return False
    # An index is always in memory, and so is text that xarray took from pandas and not from a file.
    is_plain_text = variable.dtype.kind in "OU" and not variable.encoding
    # For a dimension without coordinates, xarray makes up an index from 0.
    is_index = variable.name in (*variable.xindexes, *variable.dims)
    if variable.ndim == 0 or is_index or is_plain_text:
        return True
    # An empty slice of an array in memory is a view of that array. That of a file is a new array.
    return getattr(variable.variable[:0].values.base, "size", 0) > 0


def optimised_graph(values: Iterable[Any]) -> dict:
    """Return one optimised graph of the Dask arrays among these, to read a common source once."""
    arrays = [value for value in values if is_a(value, "dask.array", "Array")]
    if not arrays:
        return {}
    merged = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    return dict(arrays[0].__dask_optimize__(merged, [array.__dask_keys__() for array in arrays]))


def _as_container(value: Any, name: str) -> Any:
    """Return an argument as a checked zarr array, a Dask collection, or data in memory."""
    if is_a(value, "xarray", "Dataset"):
        raise UserError(f"{name} is a Dataset, which needs X to be one too.")
    if is_a(value, "xarray", "DataArray"):
        if name == "X" and value.ndim > 2:
            raise UserError(
                "X is a DataArray on a grid. Make it a Dataset, with a variable per input."
            )
        if value.chunks is None and not is_loaded(value):
            value = value.chunk("auto")  # Otherwise ``data`` would read the whole file.
        value = value.data
    if is_a(value, "zarr", "Array"):
        from daskelm._data.rows.inputs import zarr_arrays

        value = zarr_arrays.checked(value)
    elif is_a(value, "dask.array", "Array"):
        if np.isnan(value.shape[1:]).any():
            raise UserError(f"{name} has an unknown number of columns: call compute_chunk_sizes.")
    elif not (dask.is_dask_collection(value) and hasattr(value, "npartitions")):
        value = in_memory(value, name)
    allowed = {"X": (2,), "y": (1, 2)}.get(name, (1,))
    if value.ndim not in allowed:
        wanted = " or ".join(f"{ndim}-D" for ndim in allowed)
        raise UserError(f"{name} must be {wanted}, but is {value.ndim}-D. Reshape your data.")
    return value


def _with_labels(operand: Operand, argument: Any) -> Operand:
    """Return the operand with the row and column labels of the argument that it was made from."""
    if is_a(argument, "xarray", "DataArray"):
        index = argument.indexes.get(argument.dims[0])
        labels = argument.indexes.get(argument.dims[1], ()) if argument.ndim == 2 else ()
    else:
        index = argument.index if isinstance(argument, pd.DataFrame | pd.Series) else None
        labels = getattr(operand.data, "columns", ())
    is_dask_frame = dask.is_dask_collection(argument) and hasattr(type(argument), "known_divisions")
    index_range = None
    if is_dask_frame and argument.known_divisions:
        index_range = argument.divisions[0], argument.divisions[-1]
    return replace(operand, labels=tuple(labels), index=index, index_range=index_range)


def _as_operand(value: Any, graph: dict) -> Operand:
    """Return the operand for a result of `_as_container`.

    A Dask array's tasks must be in ``graph`` already. A Dask frame's tasks are added to it.
    """
    if is_a(value, "dask.array", "Array"):
        edges = np.cumsum([0, *value.chunks[0]])
        # A chunk of rows has several keys if the columns are split.
        chunks = [
            Task(None, _join_columns, *map(TaskRef, flatten([keys])))
            for keys in value.__dask_keys__()
        ]
        task_names = _task_names(value.__dask_graph__())
        return Operand(value, None if np.isnan(edges[-1]) else edges, chunks, task_names)
    if dask.is_dask_collection(value):
        # Optimising X and y separately would partition them differently.
        partitions = value.to_delayed(optimize_graph=False)
        graph.update(partitions[0].dask)
        return Operand(
            value._meta,  # noqa: SLF001  (Dask documents this attribute.)
            edges=None,
            chunks=[TaskRef(partition.key) for partition in partitions],
            task_names=_task_names(partitions[0].dask),
        )
    n_rows = value.shape[0]
    if is_a(value, "zarr", "Array"):
        return Operand(value, np.r_[0 : n_rows : value.chunks[0], n_rows])
    return Operand(value, np.array([0, n_rows]))


def _task_names(graph: Mapping) -> frozenset[str]:
    return frozenset(str(key[0] if isinstance(key, tuple) else key) for key in graph)


def _slice_rows(data: Any, start: int, stop: int) -> Any:
    if stop - start == data.shape[0]:  # Slicing would copy a sparse matrix.
        return data
    return getattr(data, "iloc", data)[start:stop]


def _join_columns(*chunks: Any) -> Any:
    if any(map(sp.issparse, chunks)):
        return sp.hstack([sp.csr_array(chunk) for chunk in chunks], format="csr")
    filled = list(map(fill_masked, chunks))
    return filled[0] if len(filled) == 1 else np.hstack(filled)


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


def bytes_per_row(array: Any) -> float:
    """Return the memory that one row of an array or a sparse matrix takes in float64."""
    if sp.issparse(array):  # Each row also has a pointer to its first value.
        return _SPARSE_ENTRY_BYTES * array.nnz / max(array.shape[0], 1) + FLOAT_BYTES
    return FLOAT_BYTES * max(np.prod(array.shape[1:]), 1)
