"""Where a command runs: on threads, on local processes, or on someone's cluster."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import dask
from click.core import ParameterSource
from dask.system import CPU_COUNT
from dask.utils import parse_timedelta

from daskelm._cli.display import progress
from daskelm._cli.failures import say
from daskelm._errors import UserError
from daskelm._version import __version__

_WORKER_ENVIRONMENT = "distributed.nanny.pre-spawn-environ"
# As in deploy/dask.yaml. Nobody sees these workers' dashboard, and watching them takes their cores.
_QUIET = {
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.worker.profile.enabled": False,
}
_TIME_TO_CONNECT = 3  # seconds that a running scheduler gets, however short --wait is
_PLACES = ("workers", "scheduler", "scheduler_file")


@contextmanager
def running(options: dict[str, Any]) -> Iterator[None]:
    """Make the chosen scheduler the active one, and show the progress of every pass."""
    with _connected(_place(options), options["wait"]), progress():
        yield


def _place(options: dict[str, Any]) -> dict[str, Any]:
    given = {name: options[name] for name in _PLACES if options[name]}
    source = click.get_current_context().get_parameter_source
    given = {k: v for k, v in given.items() if source(k) is ParameterSource.COMMANDLINE} or given
    if len(given) > 1:
        raise UserError("Give only one of --workers, --scheduler and --scheduler-file.")
    # By itself, DASK_SCHEDULER_ADDRESS would silently leave the work on local threads.
    address = dask.config.get("scheduler-address", None)
    return given or ({"scheduler": address} if address else {})


@contextmanager
def _connected(place: dict[str, Any], wait: float) -> Iterator[None]:
    if not place:
        yield
        return
    from distributed import Client, LocalCluster

    # A task's failure comes back to us, and would be told twice.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    if n_workers := place.get("workers"):
        _require_certificates()
        # As in deploy/dask.yaml: by default a worker gives back every buffer, to fault it in again.
        malloc = {"MALLOC_TRIM_THRESHOLD_": 2**27, "MALLOC_MMAP_THRESHOLD_": 2**25}
        with (
            dask.config.set(_QUIET),
            dask.config.set({_WORKER_ENVIRONMENT: dask.config.get(_WORKER_ENVIRONMENT) | malloc}),
            LocalCluster(
                n_workers=n_workers,
                threads_per_worker=max(CPU_COUNT // n_workers, 1),
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
            ) as cluster,
            Client(cluster),
        ):
            yield
        return
    deadline = time.monotonic() + wait
    with _client(place, wait, deadline) as client:
        # An adaptive cluster starts a worker only for a task, and keeps one that holds a result.
        demand = client.submit(int, pure=False)
        _require_workers(client, wait, deadline)
        yield
        demand.release()


def _require_certificates() -> None:
    """Local workers follow Dask's configuration too, which may ask for TLS."""
    from distributed import Security

    try:
        if (security := Security()).require_encryption:
            for role in ("scheduler", "worker", "client"):
                if security.get_listen_args(role)["ssl_context"] is None:
                    raise FileNotFoundError(f"none is set for the {role}")
    except OSError as error:
        raise UserError(
            f"Dask's configuration requires TLS, but its certificates cannot be loaded: {error}. "
            "Provide them, or use --workers without distributed.comm.require-encryption."
        ) from error


def _client(place: dict[str, Any], wait: float, deadline: float) -> Any:
    """Wait for a scheduler that is not up yet, but not for one that turns us away."""
    from distributed import Client

    timeout = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    timeout = min(timeout, max(wait, _TIME_TO_CONNECT))
    file: Path | None = place.get("scheduler_file")
    waiting = cache(lambda: say(f"Waiting up to {wait:g} seconds for the scheduler"))
    while True:
        # Dask would wait for this file for ever. It is read anew, as it may be an earlier one's.
        if file and not _is_written(file):
            waiting()
            if not _until(partial(_is_written, file), deadline):
                raise UserError(f"No scheduler wrote {file} within {wait:g} seconds (--wait).")
        try:
            with dask.config.set({"scheduler-address": None}):
                return Client(
                    place.get("scheduler"), scheduler_file=file and str(file), timeout=timeout
                )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            absent = "Timed out trying to connect" in str(error)  # it has no class of its own
            if not absent or time.monotonic() > deadline:
                remedy = "whether it runs, or raise --wait" if absent else "any TLS certificates"
                raise UserError(
                    f"Cannot connect to the scheduler at {file or place['scheduler']}. Check the "
                    f"address and {remedy}: {error}"
                ) from error
        waiting()


def _is_written(file: Path) -> bool:
    try:
        return file.read_text().strip().endswith("}")
    except FileNotFoundError:
        return False


def _require_workers(client: Any, wait: float, deadline: float) -> None:
    if not client.nthreads():
        say(f"Waiting up to {wait:g} seconds for a worker")
        if not _until(client.nthreads, deadline):
            raise UserError(
                f"No worker joined within {wait:g} seconds. Start one, or raise --wait."
            )

    def version() -> str | None:  # nested, so that it travels without this package
        try:
            from daskelm._version import __version__ as installed
        except ImportError:
            return None
        return installed

    found = {f"The worker {address}": v for address, v in client.run(version).items()}
    for who, theirs in (found | {"The scheduler": client.run_on_scheduler(version)}).items():
        if theirs != __version__:
            has = f"daskelm {theirs}" if theirs else "no daskelm"
            raise UserError(f"{who} has {has}. Install version {__version__} there.")


def _until(condition: Any, deadline: float) -> bool:
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
