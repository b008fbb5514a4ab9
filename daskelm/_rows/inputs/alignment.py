"""Cutting X, y and the weights at the same rows."""

import re
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from daskelm._errors import UserError
from daskelm._rows.inputs.blocking import block_edges, block_rows
from daskelm._rows.inputs.operands import Chunked, Operand, Stored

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
