"""Training as both the commands and the estimators do it: resumably, and with provenance.

`Rows` is a lazy data set. If it was read from files, its ``origin`` names them and has a hash of
each. A model's *provenance* lists the origins of the rows that it has learned.
"""

from dataclasses import replace

from daskelm._data.rows.rows import Rows
from daskelm._fit.fit import fit
from daskelm._fit.settings import Settings
from daskelm._fit.update import update
from daskelm._io.format.checkpoint import checkpointed
from daskelm._model.model import Model
from daskelm._terms.dense.hidden_layer import Features


def fit_or_update(rows: Rows, settings: Settings, basis: Model | Features | None) -> Model:
    """Return a model of the rows, which records any files that they came from.

    ``basis`` is a model to update, or a fitted hidden layer that a new fit uses as it is, or
    ``None`` for a wholly new fit. ``settings`` are the hyperparameters. If Dask's configuration
    names a checkpoint folder, progress is saved there, and a resumed fit gets the same random seed.
    """
    with checkpointed(rows, settings, basis) as seed:
        if isinstance(basis, Model):
            model = update(basis, rows, settings, seed)
            n_new_rows = model.n_rows - basis.n_rows
        else:
            model = fit(rows, settings, seed, basis)
            n_new_rows = model.n_rows
    if rows.origin is None:
        return model
    origin = replace(rows.origin, n_rows=n_new_rows)
    return replace(model, provenance=model.provenance.with_origin(origin))
