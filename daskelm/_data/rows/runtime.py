"""daskelm's Dask settings, and the threads and memory of whichever scheduler is active.

The scheduler is either a pool of threads in this process or a ``distributed`` cluster. The *client*
is the process that builds the graphs and does the work between them.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import count
from typing import Any

import dask
import dask.threaded
from dask.system import CPU_COUNT
from dask.task_spec import TaskRef
from dask.utils import format_bytes, parse_bytes
from threadpoolctl import ThreadpoolController

from daskelm._errors import TooLargeError, UserError

_DEFAULTS = {
    "block-bytes": "32 MiB",  # the largest size of a block, the rows that one task works on
    "batch-bytes": "2 MiB",  # how much of the hidden layer's output a task holds at once
    "fan-in": 2,  # how many partial results one task adds
    "checkpoint": None,  # the folder in which a fit saves its progress
    "checkpoint-blocks": 4,  # how many blocks each thread computes between two saves
}
dask.config.update_defaults({"daskelm": _DEFAULTS})

# A `Map` takes a function and some items, and lists ``function(item)``, as `on_threads` does.
Map = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

_SYNCHRONOUS = "sync", "synchronous", "single-threaded", dask.local.get_sync
_MAX_UNCHECKED_BYTES = 2**29  # Any machine that can load the libraries has this much to spare.
# Each part of a model that shrinks to fit the memory may take this share of it. There are up to two
# such parts, and they must leave room for the rows.
_MAX_MEMORY_SHARE = 0.4
_SECONDS_AFTER_INTERRUPT = 10  # Running tasks get this long to end, before their files are removed.


def setting(name: str) -> Any:
    """Return the checked Dask setting ``daskelm.<name>``, with a size such as "2 MiB" in bytes."""
    value = dask.config.get(f"daskelm.{name}", _DEFAULTS[name])
    if name == "checkpoint":
        return value
    minimum = 2 if name == "fan-in" else 1
    with suppress(ValueError):
        if (number := parse_bytes(value)) >= minimum:
            return number
    raise UserError(f"The Dask setting daskelm.{name} must be at least {minimum}, not {value!r}.")


def _scheduler() -> Callable[..., Any]:
    """Return the function that Dask would compute with, without its slow import of distributed."""
    if "distributed" in sys.modules or dask.config.get("scheduler", None):
        return dask.base.get_scheduler() or dask.threaded.get
    return dask.threaded.get


def active_client() -> Any:
    """Return the `distributed.Client` that Dask would compute with, or ``None``."""
    if "distributed" not in sys.modules:
        return None
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


def n_threads() -> int:
    """Return how many tasks run at once, on all workers together."""
    if (client := active_client()) is not None:
        return max(sum(client.nthreads().values()), 1)
    return local_threads()


def local_threads() -> int:
    """Return how many threads this process may use."""
    # Dask's own look-up fails in a thread that does not know the current client.
    if dask.config.get("scheduler", None) in _SYNCHRONOUS:
        return 1
    return dask.config.get("num_workers", None) or CPU_COUNT


def large_graphs() -> AbstractContextManager:
    """Silence Dask's warning about large graphs, since ours carry the model on purpose."""
    if active_client() is None:
        return nullcontext()
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})


def compute(graph: dict, wanted: Sequence[TaskRef], n_tasks: int) -> Sequence[Any]:
    """Return the wanted results of a graph, of whose tasks ``n_tasks`` could run at once."""
    get, keys = _scheduler(), [result.key for result in wanted]
    if active_client() is not None:
        with large_graphs():
            return get(graph, keys)
    # Dask's default pool outlives a computation. A forked child would inherit that pool without
    # its threads, and wait for ever. So each computation gets a new pool, unless the user set one.
    n_workers = local_threads()
    with _sharing_cores(min(n_tasks, n_workers)), executor(n_workers) as pool:
        if get is dask.threaded.get:
            get = partial(get, pool=dask.config.get("pool", None) or pool)
        return get(graph, keys)


@contextmanager
def executor(n_workers: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of threads whose tasks are awaited at the end, but briefly after an interrupt.

    An interrupt can leave a future's lock held, and that future's thread then never ends.
    """
    pool = ThreadPoolExecutor(n_workers)
    try:
        yield pool
    except KeyboardInterrupt:
        closing = threading.Thread(target=pool.shutdown, daemon=True)
        closing.start()
        closing.join(_SECONDS_AFTER_INTERRUPT)
        raise
    except BaseException:
        pool.shutdown()
        raise
    pool.shutdown()


def on_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return ``function`` of each item, using local threads. It should seldom hold the GIL."""
    n_workers = min(local_threads(), len(items))
    if n_workers < 2:
        return list(map(function, items))
    with _sharing_cores(n_workers), executor(n_workers - 1) as pool:
        return map_with_pool(pool, n_workers, function, items)


@contextmanager
def thread_pool() -> Iterator[Map]:
    """Yield a function like `on_threads` that keeps its threads, for a loop of many short tasks."""
    n_workers = local_threads()
    with one_core(), executor(n_workers) as pool:
        yield partial(map_with_pool, pool, n_workers)


def map_with_pool(
    pool: ThreadPoolExecutor, n_workers: int, function: Callable[[Any], Any], items: Sequence[Any]
) -> list[Any]:
    """Return ``function`` of each item, or raise the error of the first item that fails.

    This thread and up to ``n_workers - 1`` of the pool's each take the next item until none is
    left. ``pool.map`` would wake this thread for every result, which slows short tasks by a tenth.
    """
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    indices = count()

    def work() -> None:
        while not errors and (index := next(indices)) < len(items):
            try:
                results[index] = function(items[index])
            except Exception as error:
                errors[index] = error

    helpers = [pool.submit(work) for _ in range(min(n_workers, len(items)) - 1)]
    try:
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException as interrupt:
        errors[-1] = interrupt  # This stops the helpers.
        raise
    if errors:
        raise errors[min(errors)]
    return results


def one_core() -> AbstractContextManager:
    """Run BLAS on one thread, which suits small matrices and results that must repeat exactly."""
    return _limiting_blas(1)


def _sharing_cores(n_workers: int) -> AbstractContextManager:
    """Limit BLAS so that this many threads can call it at once without oversubscribing cores."""
    return _limiting_blas(max(CPU_COUNT // n_workers, 1))


_blas_lock = threading.Lock()


@contextmanager
def _limiting_blas(max_threads: int) -> Iterator[None]:
    """Lower BLAS's number of threads. A lower limit that the user has set stays."""
    # The limit is process-wide, so with several fits at once only the first sets and restores it.
    if not _blas_lock.acquire(blocking=False):
        yield
        return
    try:
        current = min((library["num_threads"] for library in _blas().info()), default=1)
        with _blas().limit(limits=min(current, max_threads)):
            yield
    finally:
        _blas_lock.release()


@cache
def _blas() -> ThreadpoolController:
    """Return a controller of the BLAS libraries, which are slow to find."""
    import scipy.linalg  # noqa: F401  (This loads SciPy's BLAS, which the controller must find.)

    return ThreadpoolController().select(user_api="blas")


def require_memory(per_task: float, at_client: float, what: str, remedy: str) -> None:
    """Raise an error unless there are ``per_task`` bytes for each task, and ``at_client`` here.

    The message names the job as ``what``, and ends with the advice ``remedy``.
    """
    for where, needed, limit in _memory_needs(per_task, at_client):
        if needed > limit:
            raise TooLargeError(
                f"{what} needs about {format_bytes(int(needed))} of memory, and {where} has "
                f"{format_bytes(limit)}.",
                remedy,
            )


def affordable_share(per_task: float, at_client: float) -> float:
    """Return the factor by which to shrink a part of a model that needs these bytes in full.

    The bytes are those in each task and in the client. The factor is one of 1, 1/2, 1/4..., so that
    machines with similar memory fit the same model.
    """
    share = 1.0
    for _, needed, limit in _memory_needs(per_task, at_client):
        while share * needed > _MAX_MEMORY_SHARE * limit:
            share /= 2
    if share < 1:
        warnings.warn(
            "For lack of memory, the model gets fewer weights than on a larger machine.",
            stacklevel=1,
        )
    return share


def _memory_needs(per_task: float, at_client: float) -> list[tuple[str, float, int]]:
    """Return each place where memory may run out, with the bytes needed and available there."""
    client = active_client()
    if client is None:
        at_client = max(at_client, per_task * local_threads())
        if at_client < _MAX_UNCHECKED_BYTES:
            return []
    from distributed.system import MEMORY_LIMIT  # It knows of containers, but is slow to import.

    needs = [("this machine", at_client, MEMORY_LIMIT)]
    if client is not None:
        for worker in client.scheduler_info(n_workers=-1)["workers"].values():
            if worker["memory_limit"]:
                needs.append(("a worker", per_task * worker["nthreads"], worker["memory_limit"]))
    return needs
