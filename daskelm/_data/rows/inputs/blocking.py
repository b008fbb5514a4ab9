"""Where to cut X, y and the weights into aligned blocks, whatever chunks they are stored in."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.rows.inputs.operands import Chunked, Operand, Stored
from daskelm._data.rows.runtime import n_threads, setting
from daskelm._errors import UserError
from daskelm._math.arrays import Ints, spans

_FEWEST_ROWS = 2000  # below this, a block's work is mostly the adding of its summary
_ROWS_TO_JUDGE = 20_000_000  # of one column, which the client reads in a few seconds


def block_rows(n_rows: int, row_bytes: float) -> int:
    """How many rows a block should have: few, large tasks, but enough to occupy every thread."""
    # Narrow rows make a task worth its overhead with less, which keeps the peak of memory flat.
    ample = np.clip(12 * 2**20 // row_bytes, 2**14, 2**18)
    most = int(np.clip(setting("block-bytes") // row_bytes, 1, ample))
    if n_rows < 2 * _FEWEST_ROWS:
        return min(n_rows, most)
    # A checkpoint counts blocks, so they must not depend on the workers of the day.
    threads = 16 if setting("checkpoint") else n_threads()
    count = max(min(4 * threads, n_rows // _FEWEST_ROWS), -(-n_rows // most))
    if count > threads:
        count += -count % threads
    return -(-n_rows // count)


def block_edges(chunk_edges: Ints, wanted: int) -> Ints:
    """Gather small chunks and split large ones, into blocks of about ``wanted`` rows."""
    chunk_edges = np.unique(chunk_edges)
    n_rows = chunk_edges[-1]
    # Blocks of two chunks beside blocks of one would leave a thread idle at the end of a pass.
    if (usual := int(np.median(np.diff(chunk_edges)))) < wanted:
        wanted = usual * round(wanted / usual)
    ideal = np.linspace(0, n_rows, -(-n_rows // wanted) + 1)
    nearest = np.interp(ideal, chunk_edges, np.arange(len(chunk_edges))).round().astype(int)
    edges = [0]
    for start, stop in pairwise(np.unique(chunk_edges[nearest]).tolist()):
        most = wanted if stop - start > 2 * wanted else stop - start
        edges += [start + span.stop for span in spans(stop - start, most)]
    return np.array(edges)


def spread(sizes: Sequence[int]) -> list[int]:
    """Which blocks to judge a column by: all, or if they are too long, some from first to last."""
    count = max(len(sizes) * _ROWS_TO_JUDGE // max(sum(sizes), 1), 2)
    return np.linspace(0, len(sizes) - 1, min(count, len(sizes))).round().astype(int).tolist()


_SHUFFLE = re.compile(r"(disk|task|simple|p2p)-?shuffle|shuffle-(barrier|transfer)|hash-?join")


def align(operands: dict[str, Operand]) -> tuple[list[dict[str, Any]], list[int] | None, dict]:
    """Cut all operands at the same rows. Returns the pieces, their sizes and their graph."""
    unknown = {k: o for k, o in operands.items() if isinstance(o, Chunked) and o.edges is None}
    check_order({name: operand.index for name, operand in operands.items()})
    _check_shuffles(operands)
    if len(unknown) == len(operands) and _partitioned_alike(list(unknown.values())):
        indices = range(len(unknown["X"].keys))
        pieces = [{name: o.chunk(index) for name, o in unknown.items()} for index in indices]
        return pieces, None, _joint_graph(operands)
    operands = operands | {name: operand.counted() for name, operand in unknown.items()}
    chunks = {name: np.asarray(operand.edges) for name, operand in operands.items()}
    n_rows = int(chunks["X"][-1])
    for name, edges in chunks.items():
        if edges[-1] != n_rows:
            raise UserError(f"X has {n_rows} rows but {name} has {edges[-1]}.")
    if not n_rows:
        raise UserError("X has no rows.")
    edges = block_edges(chunks["X"], block_rows(n_rows, operands["X"].row_bytes))
    sizes = np.diff(edges)
    for name, operand in operands.items():
        if isinstance(operand, Stored) and chunks[name][1] > sizes.max():
            operands[name] = operand.shared()
    pieces = [
        {name: operand.piece(start, stop) for name, operand in operands.items()}
        for start, stop in pairwise(edges.tolist())
    ]
    return pieces, sizes.tolist(), _joint_graph(operands)


def check_order(indexes: dict[str, Any]) -> None:
    """Refuse the labels of X's rows in another order: their positions or their labels may count."""
    first = indexes["X"]
    for name, own in indexes.items():
        if not (isinstance(first, pd.Index) and isinstance(own, pd.Index)):
            continue
        if len(own) != len(first) or own.equals(first):
            continue
        codes = first.append(own).factorize(use_na_sentinel=False)[0].reshape(2, -1)
        if not np.array_equal(*codes) and np.array_equal(*np.sort(codes)):
            raise UserError(
                f"X and {name} have the same index in another order.",
                f"To pair the rows by label, pass {name}.loc[X.index]; by position, {name}.values.",
            )


def _partitioned_alike(operands: list[Chunked]) -> bool:
    """Whether chunks of unknown size come from one source, so that they may be paired unseen."""
    first = operands[0]
    return all(
        len(other.keys) == len(first.keys) and not first.lineage.isdisjoint(other.lineage)
        for other in operands[1:]
    )


def _check_shuffles(operands: dict[str, Operand]) -> None:
    """A shuffle orders its rows anew each time, so only a shared one keeps them paired."""
    shuffles = {
        name: {task for task in getattr(operand, "lineage", ()) if _SHUFFLE.search(task)}
        for name, operand in operands.items()
    }
    for name, own in shuffles.items():
        if own != shuffles["X"]:
            raise UserError(
                f"X and {name} do not share the join or shuffle that one of them comes from, so "
                "nothing keeps their rows in the same order.",
                "Pass columns of one Dask frame, not their .values, or persist the frame first.",
            )


def _joint_graph(operands: dict[str, Operand]) -> dict:
    return {key: task for operand in operands.values() for key, task in operand.graph.items()}
