"""How a command ends when something goes wrong: one line for a mistake, a traceback for a bug."""

import os
import signal
import sys
import threading
import warnings
from concurrent.futures import CancelledError
from typing import Any

import click

from daskelm._errors import UserError
from daskelm._io.report.text import printable

# The flags that are not named after their parameters.
_FLAGS = {
    "n_neurons": "neurons",
    "groups": "group-column",
    "time": "time-column",
    "series": "series-column",
    "offset": "offset-column",
    "monotonic_cst": "monotonic",
    "eval_set": "validate",
}


def say(message: str) -> None:
    """Write a line of progress."""
    click.echo(printable(message), err=True)


class _Terminated(KeyboardInterrupt):
    pass


class _Misuse(click.ClickException):
    """A usage error without the usage text."""

    exit_code = 2


def _terminate(*_: Any) -> None:
    raise _Terminated


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, _terminate)
            context.call_on_close(lambda: signal.signal(signal.SIGTERM, previous))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
                return super().invoke(context)
        except KeyboardInterrupt as stop:
            say("Stopped. No output was written; with --checkpoint, the same command resumes.")
            sys.stdout.flush()
            # Everything has been cleaned up, and an ordinary exit would wait for running tasks.
            os._exit(143 if isinstance(stop, _Terminated) else 130)
        except (click.exceptions.Exit, click.Abort):
            raise
        except click.UsageError as error:
            raise _Misuse(printable(" ".join(error.format_message().split()))) from error
        except Exception as error:
            if os.environ.get("DASKELM_TRACEBACK"):
                raise
            if not (message := explain(error)):
                error.add_note("This is a fault in daskelm, not in your data. Please report it.")
                raise
            raise click.ClickException(printable(" ".join(message.split()))) from error


def explain(error: Exception) -> str | None:
    """The message for a failure that the user can mend; ``None`` for a fault of ours."""
    name = type(error).__name__  # naming distributed's classes would import it
    if isinstance(error, UserError):
        return error.for_command(_flag)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if name == "KilledWorker":
        return (
            "Workers keep dying on one task. Give them more memory, or lower daskelm.block-bytes."
        )
    if name in ("NoWorkerError", "NoValidWorkerError"):
        return "The cluster has lost all its workers."
    if isinstance(error, CancelledError) or name in ("CommClosedError", "ClosedClientError"):
        return "The connection to the scheduler was lost."
    if isinstance(error, ImportError):
        return f"{error}. Install it here, and on the scheduler and workers if there are any."
    if isinstance(error, OSError | MemoryError):
        return str(error) or "Out of memory. Use fewer neurons or threads."
    return None


def _flag(parameter: str, value: str) -> str:
    name = _FLAGS.get(parameter, parameter.replace("_", "-"))
    return f"--{name} {value.strip(chr(39))}".strip()
