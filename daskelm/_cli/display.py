"""What a command prints: its result on standard output, and its progress on standard error.

Progress is a bar on a terminal, and otherwise a line now and then. It is counted in *passes*, each
of which reads all the rows once, block by block. Within `shown_by`, a function is called with
the progress as each pass starts, and at regular intervals.
"""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import click

from daskelm._cli.failures import print_status
from daskelm._errors import printable
from daskelm._io.report.facts import Facts
from daskelm._io.report.progress import PassProgress, shown_by
from daskelm._io.report.wording import Lines, as_text

# An iterative solver can make hundreds of short passes, so a log announces only the first few.
_MAX_ANNOUNCED_PASSES = 3
_SECONDS_BETWEEN_LINES = 10


def print_facts(facts: Facts, lines_of: Callable[[Facts], Lines], as_json: bool) -> None:
    """Print a dictionary of results, such as a model's summary, as JSON or as lines of text.

    ``lines_of`` words the results as pairs of a label and a text.
    """
    text = json.dumps(facts, default=str, allow_nan=False) if as_json else as_text(lines_of(facts))
    click.echo(text)


def print_written(what: object) -> None:
    click.echo(printable(f"Wrote {what}"))


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the progress of all passes, and the messages that daskelm logs, within this context."""
    handler = _MessageHandler()
    logger = logging.getLogger("daskelm")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with _progress_bar() if sys.stderr.isatty() else _progress_lines():
            yield
    finally:
        logger.removeHandler(handler)


class _MessageHandler(logging.Handler):
    """Prints each logged message as a plain line, with any control characters made harmless."""

    def emit(self, record: logging.LogRecord) -> None:
        print_status(record.getMessage())


def _progress_lines() -> AbstractContextManager[None]:
    """Print a line as each of the first passes starts, and whenever the last line was long ago."""
    last_number, last_time = 0, 0.0

    def show(progress: PassProgress) -> None:
        nonlocal last_number, last_time
        is_announced = last_number < progress.number <= _MAX_ANNOUNCED_PASSES
        if is_announced or time.monotonic() - last_time > _SECONDS_BETWEEN_LINES:
            last_number, last_time = progress.number, time.monotonic()
            print_status(str(progress))

    return shown_by(show)


@contextmanager
def _progress_bar() -> Iterator[None]:
    """Show one bar for the latest pass, which disappears at the end."""
    from rich.console import Console  # It is slow to import, and only a terminal needs it.
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True)
    bar = Progress(
        BarColumn(), "{task.description}", console=console, transient=True, redirect_stdout=False
    )
    task = bar.add_task("", total=None)

    def show(progress: PassProgress) -> None:
        bar.update(
            task, description=str(progress), completed=progress.n_done, total=progress.n_blocks
        )

    with bar, shown_by(show):
        yield
