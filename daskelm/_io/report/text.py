"""Showing users' text. It imports nothing, since every command loads it."""


def printable(text: object) -> str:
    """Users' text with its control characters spelled out, so that a terminal cannot obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
