"""Whether a table with few events shows more than logistic regression can learn.

A few dozen events are too few to shape a hidden layer, and any neurons add to the variance. So the
default model is then linear, unless cross-validation is sure that neurons help.
"""

import numpy as np

from daskelm._data.split.splitters import N_FOLDS
from daskelm._data.table import TrainingTable
from daskelm._math.arrays import Floats
from daskelm._terms.dense.builders import RandomBuilder
from daskelm._terms.dense.stage import TRIAL_LAYER

_MAX_OTHER_ROWS = 3000  # beside the events; more would add next to nothing
_MAX_INPUTS = 300
_NEURON_SCALES = 0.3, 1.0  # A smaller one is a stronger penalty, relative to the linear inputs'.
_SURE_GAIN = 1.5  # standard errors


def needs_no_neurons(table: TrainingTable, seed: int) -> bool:
    """Return whether the table has two classes, one of them rare, and log odds that look linear."""
    if not (table.classes and table.n_outputs == 1 and table.has_few_events):
        return False
    if table.columns.width > _MAX_INPUTS or not (table.scan and table.scan.moments):
        return False
    from sklearn.linear_model import LogisticRegression  # The commands seldom need this import.

    sample = table.numeric_examples
    is_event = (sample.y[:, 0] > 0) == (np.mean(sample.y > 0) < 0.5)
    if is_event.sum() < N_FOLDS:
        return True
    rows = np.r_[np.flatnonzero(is_event), np.flatnonzero(~is_event)[:_MAX_OTHER_ROWS]]
    is_event, folds = is_event[rows], np.arange(len(rows)) % N_FOLDS
    layer = RandomBuilder(TRIAL_LAYER, seed).build(table.scan, table.columns, None).layer
    H = layer(sample.X[rows]).toarray()

    def held_out_losses(features: Floats) -> Floats:
        scores = np.empty(len(rows))
        for fold in range(N_FOLDS):
            held_out = folds == fold
            model = LogisticRegression(solver="newton-cholesky")
            model.fit(features[~held_out], is_event[~held_out])
            scores[held_out] = model.decision_function(features[held_out])
        return np.logaddexp(0, np.where(is_event, -scores, scores))

    linear, neurons = np.hsplit(H, [layer.n_linear])
    linear_losses = held_out_losses(linear)
    for scale in _NEURON_SCALES:
        gains = linear_losses - held_out_losses(np.hstack([linear, scale * neurons]))
        if gains.mean() > _SURE_GAIN * gains.std() / np.sqrt(len(gains)):
            return False
    return True
