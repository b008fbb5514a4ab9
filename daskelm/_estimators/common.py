"""What the layer and the estimators share: the names of their inputs."""

from typing import Any

import numpy as np

from daskelm._data.columns.columns import Columns


def note_inputs(estimator: Any, columns: Columns) -> None:
    estimator.n_features_in_ = columns.count
    if columns.names is not None:
        estimator.feature_names_in_ = np.array(columns.names, object)
    elif hasattr(estimator, "feature_names_in_"):
        del estimator.feature_names_in_
