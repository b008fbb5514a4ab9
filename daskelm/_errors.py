"""Mistakes that a user can mend, such as bad input or a missing optional package."""

import re
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

_PARAMETER = re.compile(r"`(\w+)(?:=([^`]*))?`")


class Remedy(NamedTuple):
    """Advice that takes other steps in Python than on the command line."""

    python: str
    command: str


class UserError(ValueError):
    """A problem with the user's data or settings, and what to do about it.

    The remedy names parameters in backticks, as in "Use `solver='apg'`", so that the commands can
    word them as flags. The problem may quote the user's text, and is never reworded.
    """

    def __init__(self, problem: str, remedy: str | Remedy = "") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = Remedy(remedy, remedy) if isinstance(remedy, str) else remedy

    def __str__(self) -> str:
        return self._join(self.remedy.python, lambda name, value: f"{name}={value}".rstrip("="))

    def for_command(self, flag: Callable[[str, str], str]) -> str:
        """The message, with ``flag(parameter, value)`` in place of each parameter."""
        return self._join(self.remedy.command, flag)

    def _join(self, remedy: str, word: Callable[[str, str], str]) -> str:
        remedy = _PARAMETER.sub(lambda found: word(found[1], found[2] or ""), remedy)
        return f"{self.problem} {remedy}".strip()


class OptionError(UserError):
    """Parameters that are wrong whatever the data, which the whole message may name."""

    def __init__(self, message: str) -> None:
        super().__init__("", message)
        self.args = (message,)


class TooLargeError(UserError, MemoryError):
    """A job that cannot fit in memory, refused before it starts."""


class UnavailableError(UserError, AttributeError):
    """A method that an estimator's parameters rule out, so that ``hasattr`` denies it."""


class MissingExtraError(UserError, ImportError):
    """An optional package that is not installed."""


class DriftWarning(UserWarning):
    """Rows to predict or add are unlike the training rows, so the model may not suit them."""


class DependenceWarning(UserWarning):
    """The training rows look dependent, so ``validation_`` may be too kind."""


_EXTRAS = {"matplotlib": "report", "onnx": "onnx", "s3fs": "s3", "xarray": "xarray"}


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise MissingExtraError(
            f"{purpose} needs {package}, which comes with the extra daskelm[{_EXTRAS[package]}].",
            f'In a clone: pip install ".[{_EXTRAS[package]}]"',
        )
