"""The exceptions and warnings for mistakes that a user can mend, and checks of options.

The command line shows a `UserError` as one line of advice, and any other exception as a bug.
"""

import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from math import isfinite
from numbers import Integral, Real
from typing import Any, NamedTuple

# A parameter in backticks, with or without a value: `alpha` or `solver='apg'`.
_PARAMETER = re.compile(r"`(?P<name>\w+)(?:=(?P<value>[^`]*))?`")
# The extra of daskelm that installs an optional package, where it is not named for that package.
_EXTRAS = {"deltalake": "delta", "matplotlib": "report", "s3fs": "s3"}
MAX_LISTED = 5  # A message should stay one readable line.


class Remedy(NamedTuple):
    """Advice in two versions, for steps that differ between Python and the command line."""

    python: str
    command: str


class UserError(ValueError):
    """A problem with the user's data or settings, and what to do about it.

    The remedy names parameters in backticks, as in "Use `solver='apg'`", so that the commands can
    show them as flags. The problem may quote the user's text, so it is never reworded.
    """

    def __init__(self, problem: str, remedy: str | Remedy = "") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = Remedy(remedy, remedy) if isinstance(remedy, str) else remedy

    @classmethod
    def joined(cls, errors: list["UserError"]) -> "UserError":
        """Return one error that names all these problems, and then each remedy once."""
        python, command = (
            " ".join(dict.fromkeys(texts)).strip()
            for texts in zip(*(error.remedy for error in errors), strict=True)
        )
        return cls(" ".join(error.problem for error in errors), Remedy(python, command))

    def __str__(self) -> str:
        return self._message(self.remedy.python, lambda name, value: f"{name}={value}".rstrip("="))

    def for_command(self, flag: Callable[[str, str], str]) -> str:
        """Return the command line's message, with ``flag(name, value)`` for each parameter."""
        return self._message(self.remedy.command, flag)

    def _message(self, remedy: str, spell: Callable[[str, str], str]) -> str:
        """Return the problem and the remedy, with each parameter as ``spell(name, value)``."""
        remedy = _PARAMETER.sub(lambda match: spell(*match.groups(default="")), remedy)
        return f"{self.problem} {remedy}".strip()


class OptionError(UserError):
    """Parameters that are wrong whatever the data. The whole message may name them in backticks."""

    def __init__(self, message: str) -> None:
        super().__init__("", message)
        self.args = (message,)  # Unpickling calls the constructor with these.


class TooLargeError(UserError, MemoryError):
    """A job that cannot fit in memory, refused before it starts."""


class UnavailableError(UserError, AttributeError):
    """A method that an estimator's parameters rule out, so that ``hasattr`` is false for it."""


class MissingExtraError(UserError, ImportError):
    """An optional package that is not installed."""


class DriftWarning(UserWarning):
    """Rows to predict or add are unlike the training rows, so the model may not suit them."""


class DependenceWarning(UserWarning):
    """The training rows do not look independent, so ``validation_`` may be too optimistic."""


def require(package: str, purpose: str) -> None:
    """Raise unless an optional package is installed. The message begins with ``purpose``."""
    if find_spec(package) is None:
        extra = _EXTRAS.get(package, package)
        raise MissingExtraError(
            f"{purpose} needs {package}, which comes with the extra daskelm[{extra}].",
            f'In a clone: pip install ".[{extra}]"',
        )


def first_few(texts: Sequence[str], limit: int = MAX_LISTED) -> str:
    """Return up to ``limit`` of the texts for a message, and then the number of any others."""
    shown, n_others = ", ".join(texts[:limit]), len(texts) - limit
    return f"{shown} and {n_others:,} more" if n_others > 0 else shown


def printable(text: object) -> str:
    """Return the text with its control characters escaped, so that a terminal cannot obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def is_real(value: Any) -> bool:
    """Return whether the value is a finite real number. Booleans do not count."""
    return isinstance(value, Real) and not isinstance(value, bool) and isfinite(value)


def check_whole(name: str, value: Any) -> None:
    """Raise unless the value is a positive integer."""
    if not (is_real(value) and isinstance(value, Integral) and int(value) >= 1):
        raise OptionError(f"`{name}` must be a whole number from 1 up, not {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raise unless the value is one of the choices."""
    if not (isinstance(value, str) and value in choices):
        raise OptionError(
            f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}."
        )
