"""Checkpoints: a journal that keeps each pass's running sum in a folder."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from daskelm._data.codes.identifiers import Counts
from daskelm._data.columns.drift import Drift
from daskelm._data.columns.moments import Moments
from daskelm._data.records import record
from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.hashing import digest, draw_seed
from daskelm._data.rows.journal import (
    MANIFEST,
    UPDATE_PREFIX,
    Journal,
    Saving,
    checkpoint_folder,
    recorded_in,
)
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import n_threads, setting
from daskelm._data.scan.sample import Sample
from daskelm._data.scan.scan import Scan
from daskelm._data.storage.locations import Location, delete, make_folder, names_in
from daskelm._errors import UserError
from daskelm._fit.new_rows import Ends, Survey
from daskelm._fit.settings import Settings
from daskelm._io.format import archive, columns, migrations
from daskelm._io.format.archive import Document
from daskelm._io.format.documents import Schema
from daskelm._io.format.model import IN_PASSES, SCHEMA
from daskelm._math.arrays import arrays_in
from daskelm._model.model import Model
from daskelm._terms import registry

VERSION = 4
_FINGERPRINTS = ("data", "blocks", "hidden")
_SAME_QUESTION = 1e-7  # relative; other machines round differently

# Everything that a pass can return.
# fmt: off
_RESULTS = Schema(
    record("scan", Scan, "sizes", "n_rows", "moments", "tallies", "inputs", "examples", "classes",
           "targets", "pairs"),
    record("moments", Moments, "count", "gaps", "mean", "squares", "low", "high",
           lightest="min_weight"),
    record("sample", Sample, "size", "keys", "block", "repeats"),
    record("block", Block, "X", "y", "sample_weight", "groups", "time", "offset", "base",
           "position", "in_eval_set"),
    record("drift", Drift, "n_rows", "outside", "unseen", "gaps"),
    record("counts", Counts, "values", "rows", "complete"),
    record("survey", Survey, "n_rows", "sample", "ends", "counts", "support", "catalogue"),
    record("ends", Ends, "values"),
    record("parts", Parts, "items"),
    *registry.PASS_RECORDS,
    *columns.IN_SCANS,
    *IN_PASSES,
)
# fmt: on


@contextmanager
def checkpointed(rows: Rows, settings: Settings, basis: Any = None) -> Iterator[int]:
    """Give one fit its journal, on disk if so configured, and yield the fit's seed.

    ``basis`` is the fitted layer or model that the fit builds on.
    """
    seed, journal = draw_seed(settings.random_state), Journal()
    with checkpoint_folder() as folder:
        if folder:
            job = {
                "data": rows.fingerprint(),
                "blocks": digest(rows.sizes or len(rows.parts)),
                "hidden": digest(list(arrays_in(basis))),
            }
            if isinstance(basis, Model):  # several updates may follow each other
                folder /= UPDATE_PREFIX + job["hidden"][:16]
            journal = Checkpoint(folder, job | _described(settings), seed)
            seed = journal.seed
        with recorded_in(journal):
            yield seed


class Checkpoint(Journal):
    """The passes of one job. ``seed`` yields to that of an earlier run."""

    def __init__(self, folder: Location, job: dict[str, str], seed: int) -> None:
        super().__init__()
        self._folder, self.seed = folder, seed
        manifest = folder / MANIFEST
        if not (manifest.exists() and self._resume(manifest, job)):
            make_folder(folder)
            archive.write(manifest, "checkpoint", VERSION, {"job": job, "seed": self.seed})

    def _resume(self, manifest: Location, job: dict[str, str]) -> bool:
        """Take up the earlier run's seed. Returns whether its passes serve too."""
        version, saved = _manifest(manifest)
        if version == 1:
            names = [name for name in job if name in saved["job"] and name not in _FINGERPRINTS]
        else:
            names = [name for name in job if name in saved["job"] or job[name] != "None"]
        if changed := [name for name in names if saved["job"].get(name) != job[name]]:
            settings = [name for name in changed if name not in _FINGERPRINTS]
            values = ", ".join(f"{name}={saved['job'].get(name)}" for name in settings)
            advice = f"To resume it, fit with {values}. Otherwise delete" if settings else "Delete"
            raise UserError(
                f"The checkpoint in {self._folder} was made with other data or settings "
                f"({', '.join(changed)}). {advice} it, or choose another folder."
            )
        self.seed = saved["seed"]
        if version == 1:
            warnings.warn(
                f"The checkpoint in {self._folder} has format 1, whose fingerprint cannot prove "
                "that it belongs to this data. Its seed is kept, and its passes are redone.",
                stacklevel=2,
            )
        is_stale = version < VERSION and self._has_outdated_passes(version, job)
        if is_stale:
            delete(self._folder, [n for n in names_in(self._folder) if n.startswith("pass-")])
        return not is_stale

    def _has_outdated_passes(self, version: int, job: dict[str, str]) -> bool:
        """Return whether the passes of an earlier format would give another model today."""
        if version == 1 or (version == 2 and job["tilings"] != "0"):
            return True
        names = [name for name in names_in(self._folder) if name.endswith("-scan.npz")]
        scans = (_read(self._folder / name, "it")[1]["result"] for name in names)
        return any(migrations.is_outdated_scan(scan, version) for scan in scans)

    def begin(self, label: str, shared: tuple, n_blocks: int, saving: Saving) -> tuple[int, Any]:
        super().begin(label, shared, n_blocks, saving)
        self._saving = saving
        self._path = self._folder / f"pass-{self.n_passes:05d}-{label}.npz"
        # What a pass is asked depends on local arithmetic. Should another machine round its way
        # to a different question, the saved answer is not used.
        arrays = [array for array in arrays_in(shared) if array.dtype.kind == "f"]
        self._question = np.array([np.abs(array).sum() for array in arrays])
        # Rounding may also pick other indices, such as those of a working set.
        self._indices = digest([array for array in arrays_in(shared) if array.dtype == np.intp])
        if self._path.exists():
            version, saved = _read(self._path, "it to redo that pass")
            saved = migrations.from_format_2(saved) if version == 2 else saved
            saved = migrations.from_format_3(saved) if version <= 3 else saved
            alike = saved.get("indices") in (None, self._indices)
            if (
                alike
                and len(saved["question"]) == len(arrays)
                and np.allclose(
                    saved["question"], self._question, _SAME_QUESTION, 0, equal_nan=True
                )
            ):
                done = n_blocks if saving == "whole" else saved["done"]
                return done, _RESULTS.from_document(saved["result"])
        return 0, None

    def wave(self) -> int:
        in_waves = self._saving == "waves"
        return setting("checkpoint-blocks") * n_threads() if in_waves else super().wave()

    def record(self, done: int, result: Any) -> None:
        if self._saving == "never":
            return
        content = {"question": self._question, "done": done, "result": _RESULTS.to_document(result)}
        archive.write(self._path, "checkpoint", VERSION, content | {"indices": self._indices})


def _manifest(path: Location) -> tuple[int, Document]:
    version, saved = _read(path, "the folder to start over")
    if version == 1:
        saved = migrations.entries(migrations.retag(saved))
        saved["job"] = migrations.entries(saved["job"])
    return version, saved


def _read(path: Location, expendable: str) -> tuple[int, Document]:
    try:
        return archive.read(path, "checkpoint", VERSION)
    except UserError as error:
        raise UserError(f"{error} Delete {expendable}.") from error


def _described(settings: Settings) -> dict[str, str]:
    """Each parameter as text, by the name that users know."""
    document = SCHEMA.to_document(settings.storable())
    values = {f"hidden {name}": value for name, value in document.pop("layer").items()}
    values |= document.pop("readout") | document
    values["task"] = "ELMClassifier" if values.pop("classify") else "ELMRegressor"
    for name in ("hidden", "unset", "type", "hidden type"):
        del values[name]
    parameters = {name: SCHEMA.from_document(value) for name, value in values.items()}
    return {k: repr(v.tolist() if isinstance(v, np.ndarray) else v) for k, v in parameters.items()}
