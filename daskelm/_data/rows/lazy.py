"""Dask arrays from our own graphs."""

import uuid
from collections import UserDict
from typing import Any

import numpy as np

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
    # Under query planning no public function makes an array of a graph. But Dask's collection
    # protocol rebuilds any collection from a graph that has its keys, as ``persist`` does.
    axes = dict(enumerate(chunks))
    template = dask.array.blockwise(
        np.empty, tuple(axes), name=keys[0][0], new_axes=axes, meta=like, align_arrays=False
    )
    rebuild, arguments = template.__dask_postpersist__()
    return rebuild(_UniqueGraph(graph), *arguments)


class _UniqueGraph(UserDict):
    """A graph with a random token. Otherwise Dask would hash it, with all the data in it."""

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex
