"""Finding columns by name."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from daskelm._errors import UserError


def find(wanted: Sequence[str], present: Sequence[str], where: str) -> list[int]:
    """The position of each wanted name. Letter case and outer spaces count only in a tie."""
    exact = {name: index for index, name in enumerate(present)}
    if len(exact) < len(present):
        raise UserError(
            f"{where} has several columns named {Counter(present).most_common()[0][0]!r}."
        )
    if all(name in exact for name in wanted):
        return [exact[name] for name in wanted]
    spare: dict[str, list[int]] = {}
    for name in exact.keys() - set(wanted):
        spare.setdefault(loosely(name), []).append(exact[name])
    found = {n: [exact[n]] if n in exact else spare.pop(loosely(n), []) for n in wanted}
    if absent := [name for name in wanted if len(found[name]) != 1]:
        raise UserError(f"{where} has no column {_listed(absent)}. It has {_listed(present)}.")
    return [found[name][0] for name in wanted]


def loosely(name: str) -> str:
    """What is left of a name when typing habits do not count."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(map(repr, names[:12])) + more
