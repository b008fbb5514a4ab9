"""Making text from a user's data, such as a column's name, safe to print.

This module imports nothing, since even ``daskelm --help`` loads it.
"""


def printable(text: object) -> str:
    """Return the text with its control characters escaped, so that a terminal cannot obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
