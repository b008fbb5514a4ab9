"""The tasks that add up a pass's partial results."""

import uuid
from collections.abc import Sequence
from itertools import pairwise

from dask.task_spec import Task, TaskRef

from daskelm._rows.passes.tasks import add_partials
from daskelm._rows.runtime import setting

Team = Sequence[Sequence[int]]  # the blocks that lie on one worker, for each of its threads


def added(graph: dict, keys: list[tuple]) -> tuple:
    """Extend the graph by a tree of sums, and return its root."""
    name, fan_in, level = f"elm-add-{uuid.uuid4().hex}", setting("fan-in"), 0
    while len(keys) > 1:
        groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
        keys, level = [(name, level, index) for index in range(len(groups))], level + 1
        for key, group in zip(keys, groups, strict=True):
            graph[key] = Task(key, add_partials, *map(TaskRef, group))
    return keys[0]


def added_by(team: Team, graph: dict, keys: list[tuple]) -> tuple:
    """As `added`, within one worker. Each of a thread's tasks adds to the sum of the one before.

    So no task waits in a queue, from which an idle worker would steal it with all its data.
    """
    for blocks in team:
        for before, key in pairwise(keys[index] for index in blocks):
            graph[key] = Task(key, add_partials, TaskRef(before), graph[key])
    return added(graph, [keys[blocks[-1]] for blocks in team])
