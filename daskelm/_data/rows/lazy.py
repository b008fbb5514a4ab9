"""Dask arrays from our own graphs."""

from typing import Any

from daskelm._math.arrays import Matrix


def plans_queries() -> bool:
    """Whether ``array.query-planning`` was on when Dask chose its kind of array."""
    import dask.array

    return dask.array.Array is not dask.array.core.Array


def lazy_array(graph: dict, keys: list[tuple], chunks: tuple, like: Matrix) -> Any:
    """The array whose blocks are ``keys``, each a name and its place. ``like`` is an empty one."""
    import dask.array

    if not plans_queries():
        return dask.array.Array(graph, keys[0][0], chunks, meta=like)
    # Under query planning an array is made of an expression, and no public one takes a graph.
    from dask.array._array_expr._io import FromGraph

    # The name is unique already. Left to itself, Dask would hash the graph with all its data.
    expression = FromGraph(graph, like, chunks, keys, keys[0][0], _determ_token="array")
    return dask.array.Array(expression)  # type: ignore[call-arg]
