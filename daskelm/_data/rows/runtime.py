"""How a job runs: its settings, and the threads and memory of whichever scheduler is active."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import dask
import dask.threaded
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from threadpoolctl import ThreadpoolController

from daskelm._errors import TooLargeError, UserError

DEFAULTS = {
    "block-bytes": "32 MiB",
    "batch-bytes": "2 MiB",
    "fan-in": 2,
    "checkpoint": None,
    "checkpoint-blocks": 4,
}
dask.config.update_defaults({"daskelm": DEFAULTS})
_ANY_MACHINE = 2**29  # bytes that are there wherever the libraries themselves fit
_PART_OF_MEMORY = 0.4  # for one of a model's two sparse terms, which leaves room for the rows


def setting(name: str) -> Any:
    value = dask.config.get(f"daskelm.{name}", DEFAULTS[name])
    if name == "checkpoint":
        return value
    least = 2 if name == "fan-in" else 1
    with suppress(ValueError):
        if (number := parse_bytes(value)) >= least:
            return number
    raise UserError(f"The Dask setting daskelm.{name} must be at least {least}, not {value!r}.")


def scheduler() -> Any:
    """What ``compute`` would use. Dask itself imports `distributed` to find that out."""
    if "distributed" in sys.modules or dask.config.get("scheduler", None):
        return dask.base.get_scheduler() or dask.threaded.get
    return dask.threaded.get


def active_client() -> Any:
    """The `distributed.Client` that ``compute`` would use, or ``None``."""
    if "distributed" not in sys.modules:
        return None
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


def large_graphs() -> AbstractContextManager:
    """Send a graph without Dask's advice to keep data out of it: a model belongs there."""
    if active_client() is None:
        return nullcontext()
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})


def n_threads() -> int:
    """How many tasks run at once."""
    if (client := active_client()) is not None:
        return max(sum(client.nthreads().values()), 1)
    return local_threads()


def local_threads() -> int:
    """How many threads this process may use for work of its own."""
    if scheduler() is dask.local.get_sync:
        return 1
    return dask.config.get("num_workers", None) or CPU_COUNT


def require_memory(per_task: float, at_client: float, what: str, remedy: str) -> None:
    """Refuse a job whose tasks, or whose local solve, would not fit."""
    for where, needed, limit in _needs(per_task, at_client):
        if needed > limit:
            raise TooLargeError(
                f"{what} needs about {format_bytes(int(needed))} of memory, and {where} has "
                f"{format_bytes(limit)}.",
                remedy,
            )


def affordable_share(per_task: float, at_client: float) -> float:
    """How much of a part that may shrink fits: 1, 1/2, 1/4..., so that like machines agree."""
    share = 1.0
    for _, needed, limit in _needs(per_task, at_client):
        while share * needed > _PART_OF_MEMORY * limit:
            share /= 2
    return share


def _needs(per_task: float, at_client: float) -> list[tuple[str, float, int]]:
    """Each place where memory may run out, with what is needed there and its limit."""
    if active_client() is None and max(per_task * n_threads(), at_client) < _ANY_MACHINE:
        return []
    from distributed.system import MEMORY_LIMIT  # aware of containers, but slow to import

    needs = [("this machine", at_client, MEMORY_LIMIT)]
    if (client := active_client()) is None:
        needs.append(("this machine", per_task * n_threads(), MEMORY_LIMIT))
    else:
        for worker in client.scheduler_info(n_workers=-1)["workers"].values():
            needs.append(("a worker", per_task * worker["nthreads"], worker["memory_limit"]))
    return [(where, needed, limit) for where, needed, limit in needs if limit]


_last_release = 0.0


def release_memory() -> None:
    """Hand freed memory back to the system, a few times a second at most.

    glibc keeps a heap per thread, and zarr decodes in a pool of them. Left alone, each heap in
    turn swells to the size of a block, so that a long pass peaks higher than a short one.
    """
    global _last_release
    if sys.platform == "linux" and time.monotonic() - _last_release > 0.25:
        _last_release = time.monotonic()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (brings a BLAS of its own, which must be seen here)

    return ThreadpoolController().select(user_api="blas")


_limiting = threading.Lock()


def one_core() -> AbstractContextManager:
    """Run BLAS on one thread: for small matrices, and for results that must repeat exactly."""
    return _limited(1)


def shared_cores(n_tasks: int) -> AbstractContextManager:
    """Share the cores among tasks on local threads, so that BLAS does not oversubscribe them."""
    if active_client() is not None:
        return nullcontext()
    return _limited(max(CPU_COUNT // min(n_tasks, n_threads()), 1))


def compute(key: Any, graph: dict, n_tasks: int) -> Any:
    """Return the result of one key of a graph, of whose tasks ``n_tasks`` could run at once."""
    get = scheduler()
    # Dask's own thread pool outlives a computation. A forked child would inherit that pool without
    # its threads, and wait for ever. This pool starts no thread unless it is given a task.
    with shared_cores(n_tasks), large_graphs(), ThreadPoolExecutor(local_threads()) as pool:
        if get is dask.threaded.get:
            get = partial(get, pool=dask.config.get("pool", None) or pool)
        return Delayed(key, graph).compute(scheduler=get)


def on_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Map work of this process's own over its threads, which pays if it seldom holds the GIL."""
    count = min(local_threads(), len(items))
    if count < 2:
        return list(map(function, items))
    with _limited(max(CPU_COUNT // count, 1)), ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, items))


@contextmanager
def _limited(threads: int) -> Iterator[None]:
    # The limit is process-wide, so with several fits at once only the first sets and restores it.
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        allowed = min((pool["num_threads"] for pool in _blas().info()), default=1)
        with _blas().limit(limits=min(allowed, threads)):
            yield
    finally:
        _limiting.release()
