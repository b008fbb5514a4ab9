"""What a model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskelm._math.arrays import Ints
from daskelm._version import __version__

_MOST_SOURCES = 1000  # the latest are kept, so that years of updates do not grow a model


@dataclass(frozen=True)
class Origin:
    """Files that one command read. ``marks`` has a number for each, by which it is known again."""

    name: str
    n_rows: int
    marks: Ints


@dataclass(frozen=True)
class Provenance:
    """``version`` is that of the last fit, update or merge, if known. Arrays have no origin."""

    version: str | None = __version__
    n_updates: int = 0
    n_merges: int = 0
    origins: tuple[Origin, ...] = ()

    @classmethod
    def merged(cls, parts: Sequence["Provenance"]) -> "Provenance":
        origins = tuple(origin for part in parts for origin in part.origins)[-_MOST_SOURCES:]
        n_updates, n_merges = sum(p.n_updates for p in parts), sum(p.n_merges for p in parts)
        return cls(__version__, n_updates, n_merges + 1, origins)

    def updated(self) -> "Provenance":
        return replace(self, version=__version__, n_updates=self.n_updates + 1)

    def reading(self, origin: Origin) -> "Provenance":
        return replace(self, origins=(*self.origins, origin)[-_MOST_SOURCES:])

    def has_seen(self, marks: Ints) -> np.ndarray:
        return np.isin(marks, np.concatenate([marks[:0], *(o.marks for o in self.origins)]))
