"""What a ridge model knows of leaving single rows out."""

import warnings
from typing import Any

import numpy as np

from daskelm._data.columns import targets
from daskelm._data.offsets import checked_offsets
from daskelm._errors import UserError
from daskelm._estimators.arguments import (
    offset_in,
)
from daskelm._estimators.grids import on_grid, rows_of
from daskelm._model import inference


class LeverageMixin:
    """For either estimator."""

    def leverage(self: Any, X: Any, sample_weight: Any = None) -> Any:
        """Compute the diagonal of a ridge model's hat matrix.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Training rows. For other rows the result measures how far from those they lie.
        sample_weight : array of shape (n_samples,), default=None
            The weights that the rows had in `fit`, class weights included.

        Returns
        -------
        leverage : array of shape (n_samples,)
            A Dask array if the input is lazy.
        """
        rows = self._read(rows_of(X, None, sample_weight, columns=self._columns()))
        rows = rows.apply(targets.check_weights)
        values = rows.map("leverage", inference.leverage, *self._hat(), like=np.empty(0))
        return on_grid(rows, values, "leverage")

    def loo_predict(
        self: Any, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None
    ) -> Any:
        """Predict each training row as a ridge model fitted without that row would.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Training rows.
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            Their targets.
        sample_weight : array of shape (n_samples,), default=None
            The sample weights that they had in `fit`.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            As in `predict`.

        Returns
        -------
        predictions : array
            Like those of `predict`.
        """
        columns, offset = self._columns(), offset_in(X, offset, self._model)
        rows = self._read(self._rows(X, y, sample_weight, columns=columns, offset=offset))
        rows = checked_offsets(rows, self._model.loss)
        if rows.grid:
            raise UserError("loo_predict takes no Dataset. Pass its to_dataframe().dropna().")
        rows = rows.apply(targets.check_weights)
        model = self._model
        if self.criterion_ in ("groups", "forward"):
            warnings.warn(
                "loo_predict leaves out single rows, and ignores the groups or the time that the "
                "model was fitted with. Its errors are smaller than those of validation_.",
                stacklevel=2,
            )
        if model.classes:
            rows = rows.apply(targets.check_labels).apply(targets.class_codes, model.classes)
        else:
            rows = rows.apply(targets.check_real_targets)
        output = inference.Output.of(model, "labels")
        shared = *self._hat(), model.predictor, output
        return rows.map(
            "loo-predict", inference.loo_predict, *shared, like=self._empty_result(output)
        )

    def _hat(self: Any) -> tuple[Any, ...]:
        return self._model.features.layer, self._model.spectrum, self.alpha_
