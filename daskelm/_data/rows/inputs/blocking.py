"""Deciding where to cut X, y and the other per-row arguments into blocks of the same rows.

Each such argument is an *operand*, and is stored in *chunks* of whatever size the user chose.
A *block* is the run of rows that one Dask task works on. The *edges* of chunks or blocks are the
row numbers ``[0, ..., n_rows]`` at which they start and end.
"""

import math
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from dask.task_spec import Task

from daskelm._data.rows.block import Block
from daskelm._data.rows.inputs.operands import Operand
from daskelm._data.rows.runtime import n_threads, setting
from daskelm._errors import UserError
from daskelm._math.arrays import Ints, spans

_MIN_BLOCK_ROWS = 2000  # A smaller block's time goes mostly into adding its result to the others.
_BLOCKS_PER_THREAD = 4  # With several blocks each, the threads finish a pass close together.
# A block of this many bytes is worth the overhead of a task, so a larger one would only raise the
# peak of memory. The number of rows that fill those bytes, clipped to this range, limits a block.
_AMPLE_BLOCK_BYTES = 12 * 2**20
_AMPLE_BLOCK_ROWS = 2**14, 2**18
# A checkpoint records how many blocks are done, and a fit may resume on another machine. So with a
# checkpoint, the blocks are cut for this fixed number of threads.
_THREADS_WITH_CHECKPOINT = 16
_MAX_SAMPLED_ROWS = 20_000_000  # One process reads this many rows of a column in a few seconds.
# This matches the names that Dask gives to the tasks of its shuffles and joins.
_SHUFFLE = re.compile(r"(disk|task|simple|p2p)-?shuffle|shuffle-(barrier|transfer)|hash-?join")


def block_rows(n_rows: int, row_bytes: float, min_rows: int = _MIN_BLOCK_ROWS) -> int:
    """Return how many rows a block should have: many, but few enough to occupy every thread."""
    ample_rows = np.clip(_AMPLE_BLOCK_BYTES // row_bytes, *_AMPLE_BLOCK_ROWS)
    max_rows = int(np.clip(setting("block-bytes") // row_bytes, 1, ample_rows))
    if n_rows < 2 * min_rows:
        return min(n_rows, max_rows)
    threads = _THREADS_WITH_CHECKPOINT if setting("checkpoint") else n_threads()
    blocks_for_threads = min(_BLOCKS_PER_THREAD * threads, n_rows // min_rows)
    n_blocks = max(blocks_for_threads, math.ceil(n_rows / max_rows))
    if n_blocks > threads:
        n_blocks = threads * math.ceil(n_blocks / threads)
    return math.ceil(n_rows / n_blocks)


def block_edges(chunk_edges: Ints, wanted_rows: int) -> Ints:
    """Return the edges of blocks of about ``wanted_rows``, which follow the chunks where they can.

    Small chunks are gathered, and chunks of over twice ``wanted_rows`` are split.
    """
    chunk_edges = np.unique(chunk_edges)
    n_rows = chunk_edges[-1]
    # Blocks of two chunks beside blocks of one would leave a thread idle at the end of a pass.
    usual_chunk_rows = int(np.median(np.diff(chunk_edges)))
    if usual_chunk_rows < wanted_rows:
        wanted_rows = usual_chunk_rows * round(wanted_rows / usual_chunk_rows)
    even_edges = np.linspace(0, n_rows, math.ceil(n_rows / wanted_rows) + 1)
    nearest = np.interp(even_edges, chunk_edges, np.arange(len(chunk_edges))).round().astype(int)
    edges = [0]
    for start, stop in pairwise(np.unique(chunk_edges[nearest]).tolist()):
        if stop - start > 2 * wanted_rows:
            edges += [start + span.stop for span in spans(stop - start, wanted_rows)]
        else:
            edges.append(stop)
    return np.array(edges)


def sampled_blocks(sizes: Sequence[int]) -> list[int]:
    """Return the indices of the blocks to read in order to see which values a column takes.

    ``sizes`` has each block's number of rows. All blocks are chosen, unless they have too many rows
    in total. Then the chosen ones are spread evenly from the first block to the last.
    """
    n_sampled = max(len(sizes) * _MAX_SAMPLED_ROWS // max(sum(sizes), 1), 2)
    return np.linspace(0, len(sizes) - 1, min(n_sampled, len(sizes))).round().astype(int).tolist()


def align(
    operands: dict[str, Operand], graph: dict, min_rows: int = _MIN_BLOCK_ROWS
) -> tuple[list[Task], list[int] | None]:
    """Cut all operands at the same rows. Return a task for each `Block`, and their sizes if known.

    ``operands`` are keyed by the fields of `Block`, such as "X" and "y". The blocks' tasks depend
    on tasks in ``graph``, to which this may add more.
    """
    _check_order({name: operand.index for name, operand in operands.items()})
    _check_sorted_order(operands)
    _check_shuffles(operands)
    if all(_is_partitioned_like(operand, operands["X"]) for operand in operands.values()):
        return _block_tasks({name: operand.chunks for name, operand in operands.items()}), None
    operands = {name: operand.counted(graph) for name, operand in operands.items()}
    chunk_edges = {name: np.asarray(operand.edges) for name, operand in operands.items()}
    n_rows = int(chunk_edges["X"][-1])
    for name, edges in chunk_edges.items():
        if edges[-1] != n_rows:
            raise UserError(f"X has {n_rows} rows but {name} has {edges[-1]}.")
    if not n_rows:
        raise UserError("X has no rows.")
    edges = block_edges(chunk_edges["X"], block_rows(n_rows, operands["X"].row_bytes, min_rows))
    values = {name: operand.cut(edges, graph) for name, operand in operands.items()}
    return _block_tasks(values), np.diff(edges).tolist()


def _block_tasks(values: Mapping[str, Sequence[Any]]) -> list[Task]:
    """Return a task for each block. ``values[field][index]`` is that field of that block."""
    names = tuple(values)
    return [Task(None, _make_block, names, *each) for each in zip(*values.values(), strict=True)]


def _make_block(field_names: tuple[str, ...], *field_values: Any) -> Block:
    fields = dict(zip(field_names, field_values, strict=True))
    _check_order({name: getattr(values, "index", None) for name, values in fields.items()})
    return Block(**fields)


def _check_order(indexes: dict[str, Any]) -> None:
    """Refuse an operand whose pandas index has the labels of X's in another order.

    It is then unclear whether the user wants the rows paired by position or by label. If only some
    labels are shared, this warns, unless either index is consecutive integers, as after a reset.
    """
    x_index = indexes["X"]
    for name, index in indexes.items():
        if not (isinstance(x_index, pd.Index) and isinstance(index, pd.Index)):
            continue
        if index.names != x_index.names and Counter(index.names) == Counter(x_index.names):
            index = index.reorder_levels(x_index.names)  # Both may come from one stacked grid.
        if len(index) != len(x_index) or index.equals(x_index):
            continue
        # Integer codes can be sorted, even if the labels have mixed types or missing values.
        codes = x_index.append(index).factorize(use_na_sentinel=False)[0].reshape(2, -1)
        if np.array_equal(*codes):
            continue
        if np.array_equal(*np.sort(codes)):
            raise _order_error(name)
        if np.isin(*codes).any() and not (_is_consecutive(x_index) or _is_consecutive(index)):
            warnings.warn(
                f"X and {name} have different indexes, and their rows are paired by position.",
                stacklevel=2,
            )


def _check_sorted_order(operands: dict[str, Operand]) -> None:
    """Refuse an operand in memory that seems to have a sorted Dask frame X's rows in another order.

    Of X's index only the first and the last label are known. So an operand is refused if its index
    is unsorted, and has those as its least and greatest label.
    """
    for name, operand in operands.items():
        index = operand.index
        if operands["X"].index_range and index is not None and not index.is_monotonic_increasing:
            with suppress(TypeError):  # Labels of mixed types have no range.
                if (index.min(), index.max()) == operands["X"].index_range:
                    raise _order_error(name)


def _is_consecutive(index: pd.Index) -> bool:
    return index.dtype.kind in "iu" and bool((np.diff(index) == 1).all())


def _order_error(name: str) -> UserError:
    return UserError(
        f"X and {name} have the same index in another order.",
        f"To pair the rows by label, pass {name}.loc[X.index]; by position, {name}.values.",
    )


def _is_partitioned_like(operand: Operand, X: Operand) -> bool:
    """Return whether an operand's chunks have unknown sizes, but pair up with those of X.

    They do if both have as many chunks, and are computed from some of the same Dask tasks.
    """
    has_same_source = not operand.task_names.isdisjoint(X.task_names)
    return operand.edges is None and has_same_source and len(operand.chunks) == len(X.chunks)


def _check_shuffles(operands: dict[str, Operand]) -> None:
    """Refuse operands that come from different shuffles, each of which orders rows differently."""
    shuffles = {
        name: set(filter(_SHUFFLE.search, operand.task_names)) for name, operand in operands.items()
    }
    for name in shuffles:
        if shuffles[name] != shuffles["X"]:
            raise UserError(
                f"X and {name} do not share the join or shuffle that one of them comes from, so "
                "nothing keeps their rows in the same order.",
                "Pass columns of one Dask frame, not their .values, or persist the frame first.",
            )
