"""Choosing where a command's Dask tasks run: on threads, on local processes, or on a cluster.

Threads are the default. ``--workers`` starts local processes, and ``--scheduler`` or
``--scheduler-file`` connects to a cluster that someone else has started. On a batch system that
cluster may come up after the command does, so the command waits for it for ``--wait`` seconds.
The same options may come from a *job file*, the YAML file that ``--config`` names.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import click
import dask
from click.core import ParameterSource
from dask.system import CPU_COUNT
from dask.utils import parse_timedelta

from daskelm._cli.display import show_progress
from daskelm._cli.failures import print_status
from daskelm._errors import UserError
from daskelm._version import __version__

# These repeat settings of deploy/dask.yaml, the configuration for real clusters. Monitoring is cut
# down, since nobody sees the dashboard of local workers and it would take time from their cores.
_LOCAL_CLUSTER_CONFIG = {
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    # The cluster waits for a worker that restarts slowly. But once all are gone, tasks fail.
    "distributed.deploy.lost-worker-timeout": "10m",
    "distributed.scheduler.no-workers-timeout": "2m",
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.worker.profile.enabled": False,
}
# By default a worker's malloc returns every freed buffer to the system, and pays page faults to get
# the memory back. With these thresholds it keeps such buffers.
_MALLOC_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": 2**27, "MALLOC_MMAP_THRESHOLD_": 2**25}
_WORKER_ENVIRONMENT_KEY = "distributed.nanny.pre-spawn-environ"
_MIN_CONNECT_SECONDS = 3  # A running scheduler gets this long to answer, however short --wait is.
_POLL_SECONDS = 0.1


@contextmanager
def scheduler_with_progress() -> Iterator[None]:
    """Activate the scheduler that the running command asks for, and show the progress on it."""
    context = click.get_current_context()
    choice = _scheduler_choice(context)
    with ExitStack() as stack:
        if choice:
            # A task's failure comes back to this process, and Dask's log would repeat it.
            logging.getLogger("distributed").setLevel(logging.CRITICAL)
        if "workers" in choice:
            stack.enter_context(_local_cluster(choice["workers"]))
        elif choice:
            stack.enter_context(_existing_cluster(choice, context.params["wait"]))
        with show_progress():
            yield


def _scheduler_choice(context: click.Context) -> dict[str, Any]:
    """Return the one option that says where to run, with its value, or none for threads."""
    given = [name for name in ("workers", "scheduler", "scheduler_file") if context.params[name]]
    flags = [
        name for name in given if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    ]
    choice = {name: context.params[name] for name in flags or given}  # Flags override a job file.
    if len(choice) > 1:
        raise UserError("Give only one of --workers, --scheduler and --scheduler-file.")
    # By itself, DASK_SCHEDULER_ADDRESS would silently leave the work on local threads.
    if not choice and (address := dask.config.get("scheduler-address", None)):
        return {"scheduler": address}
    return choice


@contextmanager
def _local_cluster(n_workers: int) -> Iterator[None]:
    """Start worker processes that share this machine's cores and listen only on loopback."""
    from distributed import Client, LocalCluster  # It is slow to import, and threads need none.

    _check_certificates()
    environment = dask.config.get(_WORKER_ENVIRONMENT_KEY) | _MALLOC_ENVIRONMENT
    with (
        dask.config.set({**_LOCAL_CLUSTER_CONFIG, _WORKER_ENVIRONMENT_KEY: environment}),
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


def _check_certificates() -> None:
    """Refuse a Dask configuration that asks for TLS but has no usable certificates."""
    from distributed import Security

    try:
        security = Security()
        if security.require_encryption:
            for role in ("scheduler", "worker", "client"):
                if security.get_listen_args(role)["ssl_context"] is None:
                    raise FileNotFoundError(f"none is set for the {role}")
    except OSError as error:
        raise UserError(
            f"Dask's configuration requires TLS, but its certificates cannot be loaded: {error}. "
            "Provide them, or use --workers without distributed.comm.require-encryption."
        ) from error


class _Waiting:
    """The one time limit within which a cluster's scheduler and first worker must appear."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._announce_once = cache(print_status)

    def pause(self, awaited: str, failure: str) -> None:
        """Pause before another attempt, or raise the message ``failure`` if the time is up.

        ``awaited`` names what the command waits for, in a line that is printed only once.
        """
        if time.monotonic() > self._deadline:
            raise UserError(failure)
        self._announce_once(f"Waiting up to {self.seconds:g} seconds for {awaited}")
        time.sleep(_POLL_SECONDS)


@contextmanager
def _existing_cluster(choice: dict[str, Any], wait_seconds: float) -> Iterator[None]:
    """Connect to a cluster, wait for its first worker, and check its installations of daskelm."""
    waiting = _Waiting(wait_seconds)
    with _connect(choice.get("scheduler"), choice.get("scheduler_file"), waiting) as client:
        # An adaptive cluster starts a worker only when there is a task. This one makes it do so,
        # and its result keeps that worker from being retired.
        placeholder = client.submit(int, pure=False)
        while not client.nthreads():
            waiting.pause(
                "a worker",
                f"No worker joined within {wait_seconds:g} seconds. Start one, or raise --wait.",
            )
        _check_versions(client)
        yield
        placeholder.release()


def _connect(address: str | None, file: Path | None, waiting: _Waiting) -> Any:
    """Return a client of the scheduler at this address, or of the one that writes this file.

    A scheduler that is not up yet is waited for, but not one that is up and rejects us, as for a
    wrong TLS certificate.
    """
    from distributed import Client

    configured = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    timeout = min(configured, max(waiting.seconds, _MIN_CONNECT_SECONDS))
    while True:
        # Dask would wait for the file for ever. Each attempt reads the file anew, since an earlier
        # scheduler may have left it.
        while file and not _is_fully_written(file):
            failure = f"No scheduler wrote {file} within {waiting.seconds:g} seconds (--wait)."
            waiting.pause("the scheduler", failure)
        try:
            # Dask's configured address must not override the one that was chosen above.
            with dask.config.set({"scheduler-address": None}):
                return Client(address, scheduler_file=str(file) if file else None, timeout=timeout)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            failure = f"Cannot connect to the scheduler at {file or address}. Check the address and"
            if "Timed out trying to connect" not in str(error):  # It has no exception class.
                raise UserError(f"{failure} any TLS certificates: {error}") from error
            waiting.pause("the scheduler", f"{failure} whether it runs, or raise --wait: {error}")


def _is_fully_written(scheduler_file: Path) -> bool:
    try:
        return scheduler_file.read_text().strip().endswith("}")  # The file is a JSON object.
    except FileNotFoundError:
        return False


def _check_versions(client: Any) -> None:
    """Refuse a cluster whose scheduler or workers lack this very version of daskelm."""

    # A nested function is pickled by value, so it runs even where daskelm is not installed.
    def installed_version() -> str | None:
        try:
            from daskelm._version import __version__ as version
        except ImportError:
            return None
        return version

    versions = {
        f"The worker {address}": version
        for address, version in client.run(installed_version).items()
    }
    versions["The scheduler"] = client.run_on_scheduler(installed_version)
    for process, version in versions.items():
        if version != __version__:
            installed = f"daskelm {version}" if version else "no daskelm"
            raise UserError(f"{process} has {installed}. Install version {__version__} there.")
