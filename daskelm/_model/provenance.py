"""The record of which files a model was trained on, and how often it was updated or merged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskelm._math.arrays import Bools, Ints
from daskelm._version import __version__

_MAX_ORIGINS = 1000  # Only the latest are kept, so that years of updates do not grow a model.


@dataclass(frozen=True)
class Origin:
    """The data of one fit or update: its path or URL, its row count, and a hash of each file."""

    name: str
    n_rows: int
    digests: Ints


@dataclass(frozen=True)
class Provenance:
    """The history of a model.

    Attributes
    ----------
    version
        The version of daskelm that last fitted, updated or merged the model, if that is known.
    n_updates, n_merges
        How often it has learned further rows, and how many merges of models it results from.
    origins
        The files that the model has read, oldest first. Data in memory is not recorded.
    """

    version: str | None = __version__
    n_updates: int = 0
    n_merges: int = 0
    origins: tuple[Origin, ...] = ()

    @classmethod
    def merged(cls, parts: Sequence["Provenance"]) -> "Provenance":
        """Return the history of the model that merges the models with these histories."""
        return cls(
            n_updates=sum(part.n_updates for part in parts),
            n_merges=sum(part.n_merges for part in parts) + 1,
            origins=tuple(origin for part in parts for origin in part.origins)[-_MAX_ORIGINS:],
        )

    def updated(self) -> "Provenance":
        """Return the history after one more update."""
        return replace(self, version=__version__, n_updates=self.n_updates + 1)

    def with_origin(self, origin: Origin) -> "Provenance":
        """Return the history with this origin added."""
        return replace(self, origins=(*self.origins, origin)[-_MAX_ORIGINS:])

    def has_seen(self, digests: Ints) -> Bools:
        """Return for each file's digest whether the model has read that file."""
        return np.isin(digests, [digest for origin in self.origins for digest in origin.digests])
