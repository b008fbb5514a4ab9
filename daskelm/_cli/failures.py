"""How a command ends when something goes wrong.

A mistake that the user can mend gets one line, and a bug in daskelm gets a traceback. With the
environment variable ``DASKELM_TRACEBACK`` set, both get a traceback. ``--help`` imports this
module, so it must import nothing slow.
"""

import os
import signal
import sys
import threading
import warnings
from concurrent.futures import CancelledError
from typing import Any

import click

from daskelm._errors import UserError, printable

# Error messages name the estimators' parameters. These are the ones whose flags have other names.
_FLAGS_BY_PARAMETER = {
    "n_neurons": "neurons",
    "groups": "group-column",
    "time": "time-column",
    "series": "series-column",
    "offset": "offset-column",
    "monotonic_cst": "monotonic",
    "eval_set": "validate",
}
_SIGNAL_EXIT_BASE = 128  # Shells report a process that a signal ended as this plus its number.


def print_status(message: str) -> None:
    """Print a line on standard error, which keeps it apart from a command's result."""
    click.echo(printable(message), err=True)


class _Terminated(KeyboardInterrupt):
    """SIGTERM as an exception, so that it unwinds and cleans up just as Ctrl-C does."""


def _raise_terminated(*_: Any) -> None:
    raise _Terminated


class ErrorReportingGroup(click.Group):
    """A group of commands whose warnings, mistakes and interruptions are each shown as one line."""

    def invoke(self, context: click.Context) -> Any:
        """Run the chosen command, and turn whatever stops it into a message and an exit status."""
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            previous_handler = signal.signal(signal.SIGTERM, _raise_terminated)
            context.call_on_close(lambda: signal.signal(signal.SIGTERM, previous_handler))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: print_status(f"Warning: {message}")
                return super().invoke(context)
        except KeyboardInterrupt as interruption:
            print_status(
                "Stopped. No output was written; with --checkpoint, the same command resumes."
            )
            sys.stdout.flush()
            cause = signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT
            # Everything has been cleaned up, and an ordinary exit would wait for running tasks.
            os._exit(_SIGNAL_EXIT_BASE + cause)
        except (click.exceptions.Exit, click.Abort):
            raise
        except click.UsageError as error:
            # Without its context, the error is printed without the usage text.
            raise click.UsageError(_one_line(error.format_message())) from error
        except Exception as error:
            if os.environ.get("DASKELM_TRACEBACK"):
                raise
            if message := user_message(error):
                raise click.ClickException(_one_line(message)) from error
            error.add_note("This is a fault in daskelm, not in your data. Please report it.")
            raise


def user_message(error: Exception) -> str | None:
    """Return the message for a failure that the user can mend, or ``None`` for a bug."""
    class_name = type(error).__name__  # Naming distributed's classes would import it.
    if isinstance(error, UserError):
        return error.for_command(_as_flag)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if class_name == "KilledWorker":
        return (
            "Workers keep dying on one task. Give them more memory, or lower daskelm.block-bytes."
        )
    if class_name in ("NoWorkerError", "NoValidWorkerError"):
        return "The cluster has lost all its workers."
    if isinstance(error, CancelledError) or class_name in ("CommClosedError", "ClosedClientError"):
        return "The connection to the scheduler was lost."
    if isinstance(error, ImportError):
        return f"{error}. Install it here, and on the scheduler and workers if there are any."
    if isinstance(error, OSError | MemoryError):
        return str(error) or "Out of memory. Use fewer neurons or threads."
    return None


def _one_line(message: str) -> str:
    return printable(" ".join(message.split()))


def _as_flag(parameter: str, value: str) -> str:
    """Return a parameter and its value as a flag: ``solver='apg'`` gives ``--solver apg``."""
    flag = _FLAGS_BY_PARAMETER.get(parameter, parameter.replace("_", "-"))
    unquoted = value.strip("'")
    return f"--{flag} {unquoted}".strip()
