"""The reasons for each row's score."""

from typing import Any

import numpy as np

from daskelm._data.columns.drift import check_for_drift
from daskelm._data.rows.block import Block
from daskelm._estimators.grids import on_grid
from daskelm._model.contributions import Contributions


class ContributionsMixin:
    """For either estimator."""

    def predict_contributions(self: Any, X: Any, *, offset: Any = None) -> Any:
        """Share each row's score out among its columns.

        The score is the prediction, its logarithm for a loss with a log link, or a classifier's
        `decision_function`. The base value is the score of a reference row, which has the mean of
        each number and the commonest level of each category, plus any offset. The contributions
        add up to the rest.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            As in `predict`.

        Returns
        -------
        contributions : array of shape (n_samples, n_features_in_ + 1)
            A column per input, in the order of training, and then the base value. Several targets
            or more than two classes add a middle axis. Lazy if ``X`` is.
        """
        rows, model = self._to_predict(X, offset, counts=False), self._model
        columns = model.features.columns
        flat = model.n_outputs == 1 and not model.target_shape
        like = np.empty((0, *([] if flat else [model.n_outputs]), columns.count + 1))
        shared = Contributions(model.predictor), like.shape[1:], model.n_rows
        values = rows.map("contributions", _contributions, *shared, like=like)
        names = ("column", [*map(columns.name, range(columns.count)), "base"])
        return on_grid(
            rows, values, "contribution", *([] if flat else [self._output_axis()]), names
        )


def _contributions(
    block: Block, contributions: Contributions, shape: tuple[int, ...], n_trained: int
) -> np.ndarray:
    check_for_drift(block.X, contributions.predictor.inputs.columns, n_trained)
    return contributions(block.X, block.offset).reshape(-1, *shape)
