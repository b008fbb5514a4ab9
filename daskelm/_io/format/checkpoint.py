"""Checkpoints, from which an interrupted fit can resume.

A fit is a fixed sequence of *passes*, each of which adds up a result over all *blocks*, the runs of
rows that one Dask task reads. The fit reports its passes to a *journal*. A checkpoint is a journal
that saves each pass's running sum as a file in a folder. To resume, the fit runs again from its
start, and takes the saved sums from those files.

The folder's *manifest* holds the fit's random seed, and describes the *job*: its settings, and
fingerprints of its data. Any other job is refused, since the sums would be wrong for it.

A *document* is an object converted to nested dicts, lists and arrays, which is what a file holds.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from daskelm._data.codes.identifiers import Counts
from daskelm._data.columns.calendar import TimeSummary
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
from daskelm._data.rows.progress import note
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import n_threads, setting
from daskelm._data.scan.sample import Sample
from daskelm._data.scan.scan import Scan
from daskelm._data.scan.tally import Tally
from daskelm._data.storage.locations import Location, delete, make_folder, names_in
from daskelm._errors import UserError
from daskelm._fit.new_rows import Survey, ValueRanges
from daskelm._fit.settings import Settings
from daskelm._io.format import archive, migrations
from daskelm._io.format.archive import Document, Schema
from daskelm._io.format.migrations import VERSION
from daskelm._io.format.model import MODEL_SCHEMA, SHARED_RECORDS
from daskelm._math.arrays import arrays_in
from daskelm._model.model import Model
from daskelm._terms import registry

# These entries of a job are hashes: of the data, of its blocks' sizes, and of any fitted layer or
# model that the fit builds on. All other entries are settings.
_FINGERPRINTS = ("data", "blocks", "hidden")
_ARGUMENT_TOLERANCE = 1e-7  # Another machine may round a pass's arguments otherwise, by this share.
_FOLDER_DIGEST_LENGTH = 16

# This has every class that a pass can return. ``record(tag, class, *keys, key="attribute")`` stores
# a class under that tag, with a key for each attribute.
# fmt: off
_PASS_SCHEMA = Schema(
    record("scan", Scan, "sizes", "n_rows", "moments", "tallies", "inputs", "examples", "classes",
           "targets", "pairs"),
    record("moments", Moments, "count", "gaps", "mean", "squares", "low", "high",
           lightest="min_weight"),
    record("tally", Tally, "name", "declared", "complete", "meanings", "texts", "is_word", "rows",
           "weights", verbatim="declared_as_text", clock="time_summary", durations="has_durations",
           long="has_long_integers", overflowed="overflowed"),
    record("clock", TimeSummary, "moments", "zones", stamps="offset_samples"),
    record("sample", Sample, "size", "keys", "block", "repeats"),
    record("block", Block, "X", "y", "sample_weight", "groups", "time", "offset", "base",
           "position", "in_eval_set"),
    record("drift", Drift, "n_rows", "outside", "unseen", "gaps"),
    record("counts", Counts, "values", "rows", "complete"),
    record("survey", Survey, "n_rows", "sample", "counts", "support", "catalogue", "targets",
           ends="ranges"),
    record("ends", ValueRanges, "values"),
    record("parts", Parts, "items"),
    *registry.PASS_RECORDS,
    *SHARED_RECORDS,
)
# fmt: on


@contextmanager
def checkpointed(rows: Rows, settings: Settings, basis: Any = None) -> Iterator[int]:
    """Give one fit its journal, which is a checkpoint if one is configured, and yield its seed.

    ``basis`` is the fitted layer or model that the fit builds on, if there is one.
    """
    seed = draw_seed(settings.random_state)
    journal = Journal()
    with checkpoint_folder() as folder:
        if folder:
            job = {
                "data": rows.fingerprint(),
                "blocks": digest(rows.sizes or len(rows.parts)),
                "hidden": digest(list(arrays_in(basis))),
            }
            if isinstance(basis, Model):  # Updates may follow each other, so each has a folder.
                folder /= UPDATE_PREFIX + job["hidden"][:_FOLDER_DIGEST_LENGTH]
            journal = Checkpoint(folder, job | _parameters_as_text(settings), seed)
            seed = journal.seed
        with recorded_in(journal):
            yield seed


class Checkpoint(Journal):
    """The saved passes of one job. If the job has run before, ``seed`` becomes that run's seed."""

    def __init__(self, folder: Location, job: dict[str, str], seed: int) -> None:
        """Resume the job in the folder if there is one, and otherwise write its manifest."""
        super().__init__()
        self._folder = folder
        self.seed = seed
        manifest = folder / MANIFEST
        if manifest.exists():
            version, saved = _read_manifest(manifest)
            self._require_same_job(job, saved["job"], version)
            self.seed = saved["seed"]
            if version == 1:
                warnings.warn(
                    f"The checkpoint in {folder} has format 1, whose fingerprint cannot prove "
                    "that it belongs to this data. Its seed is kept, and its passes are redone.",
                    stacklevel=2,
                )
            if version == VERSION or not self._has_outdated_passes(job, version):
                note("Resuming from the checkpoint")
                return
            delete(folder, [name for name in names_in(folder) if name.startswith("pass-")])
        make_folder(folder)
        archive.write(manifest, "checkpoint", VERSION, {"job": job, "seed": self.seed})

    def _require_same_job(self, job: dict[str, str], saved: dict[str, str], version: int) -> None:
        """Raise an error that names the differences, unless the saved job is this one."""
        if version == 1:  # Its fingerprints were computed otherwise.
            compared = [name for name in job if name in saved and name not in _FINGERPRINTS]
        else:  # A parameter that is newer than the checkpoint matches if it is not in use.
            compared = [name for name in job if name in saved or job[name] != "None"]
        changed = [name for name in compared if saved.get(name) != job[name]]
        if not changed:
            return
        old = ", ".join(
            f"{name}={saved.get(name)}" for name in changed if name not in _FINGERPRINTS
        )
        resume = f"To resume it, fit with the options of that job, which came to {old}."
        advice = f"{resume} Otherwise delete" if old else "Delete"
        raise UserError(
            f"The checkpoint in {self._folder} was made with other data or settings "
            f"({', '.join(changed)}). {advice} it, or choose another folder."
        )

    def _has_outdated_passes(self, job: dict[str, str], version: int) -> bool:
        """Return whether sums saved in an earlier format differ from those that a fit would get.

        A pass's file is named after its label, such as "scan". The setting ``tilings`` is 0 for a
        model without the grids of tile coding.
        """
        if version == 1 or (version == 2 and job["tilings"] != "0"):
            return True
        for name in names_in(self._folder):
            if name.endswith(("-series.npz", "-survey.npz")):  # These hold outdated forecast sums.
                return True
            if name.endswith("-scan.npz"):  # The scan is a fit's first look at its columns.
                _, saved = _read(self._folder / name, remedy="Delete it.")
                if migrations.is_outdated_scan(saved["result"], version):
                    return True
        return False

    def begin(self, label: str, shared: tuple, n_blocks: int, saving: Saving) -> tuple[int, Any]:
        """Start a pass, and return how many of its blocks are saved already, and their sum.

        The ``shared`` arguments of a pass come from local arithmetic, in which another machine may
        round its way to other values. A saved sum is used only if it was made with the same ones.
        They are compared by each float array's L1 norm, which is stored under the key "question".

        ``saving`` says when the sum is saved: after each run of a few blocks ("waves"), only at the
        end of the pass ("whole"), or "never".
        """
        super().begin(label, shared, n_blocks, saving)
        self._saving = saving
        self._path = self._folder / f"pass-{self.n_passes:05d}-{label}.npz"
        arrays = list(arrays_in(shared))
        self._norms = np.array([np.abs(array).sum() for array in arrays if array.dtype.kind == "f"])
        # Rounding may also pick other indices, such as those of a solver's working set.
        self._index_digest = digest([array for array in arrays if array.dtype == np.intp])
        if not self._path.exists():
            return 0, None
        version, saved = _read(self._path, remedy="Delete it to redo that pass.")
        saved = migrations.upgraded(saved, version)
        saved_norms = saved["question"]
        has_same_arguments = (
            saved.get("indices") in (None, self._index_digest)
            and len(saved_norms) == len(self._norms)
            and np.allclose(
                saved_norms, self._norms, rtol=_ARGUMENT_TOLERANCE, atol=0, equal_nan=True
            )
        )
        if not has_same_arguments:
            return 0, None
        n_done = n_blocks if saving == "whole" else saved["done"]
        return n_done, _PASS_SCHEMA.from_document(saved["result"])

    def wave(self) -> int:
        """Return how many blocks to compute before their sum is saved."""
        if self._saving == "waves":
            return setting("checkpoint-blocks") * n_threads()
        return super().wave()

    def record(self, done: int, result: Any) -> None:
        """Save ``result`` as the sum over the first ``done`` blocks of this pass."""
        if self._saving == "never":
            return
        content = {
            "question": self._norms,
            "done": done,
            "result": _PASS_SCHEMA.to_document(result),
            "indices": self._index_digest,
        }
        archive.write(self._path, "checkpoint", VERSION, content)


def _read_manifest(path: Location) -> tuple[int, Document]:
    """Return the manifest's format, and a dict with its "job" and its "seed"."""
    version, saved = _read(path, remedy="Delete the folder to start over.")
    if version == 1:
        saved = migrations.entries(migrations.retag(saved))
        saved["job"] = migrations.entries(saved["job"])
    return version, saved


def _read(path: Location, remedy: str) -> tuple[int, Document]:
    try:
        return archive.read(path, "checkpoint", VERSION)
    except UserError as error:
        raise UserError(f"{error} {remedy}") from error


def _parameters_as_text(settings: Settings) -> dict[str, str]:
    """Return the ``repr`` of each parameter, under the name that users know it by."""
    document = MODEL_SCHEMA.to_document(settings.storable())
    stored = {f"hidden {name}": value for name, value in document.pop("layer").items()}
    stored |= document.pop("readout") | document
    stored["task"] = "ELMClassifier" if stored.pop("classify") else "ELMRegressor"
    # The "type" entries are the tags of classes. "hidden" says in which form the user gave the
    # layer, and "unset" lists the parameters that were left to their defaults.
    for name in ("hidden", "unset", "type", "hidden type"):
        del stored[name]
    texts = {}
    for name, node in stored.items():
        value = MODEL_SCHEMA.from_document(node)
        texts[name] = repr(value.tolist() if isinstance(value, np.ndarray) else value)
    return texts
