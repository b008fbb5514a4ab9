"""Predicting and scoring with a fitted estimator."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from daskelm._data.columns import targets
from daskelm._data.columns.drift import check_for_drift
from daskelm._data.offsets import checked_offsets
from daskelm._data.rows.rows import Rows
from daskelm._estimators.arguments import (
    exposure_in,
    offset_in,
)
from daskelm._estimators.grids import on_grid, rows_of
from daskelm._fit.forecast.future import Future
from daskelm._model import inference
from daskelm._model.exposure import as_rates, checked_exposure
from daskelm._model.incumbent import with_incumbent
from daskelm._model.metrics import accuracy_or_r2

_RESULTS = {"labels": "prediction", "scores": "score", "probabilities": "probability"}


class PredictMixin:
    """For either estimator."""

    def predict(self: Any, X: Any, *, offset: Any = None) -> Any:
        """Predict targets or class labels.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. A frame's columns are matched by name, and further ones are ignored.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            The rows' offsets, which a model needs if it was fitted with some. The default is the
            column that `fit` was told.

        Returns
        -------
        predictions : array of shape (n_samples,) or (n_samples, n_outputs)
            A Dask array, not yet computed, if ``X`` is lazy. For a Dataset, a DataArray on its
            grid.
        """
        return self._predict(X, "labels", offset)

    def forecast(
        self: Any, horizon: Any = None, *, interval: float | None = None, quantiles: Any = None
    ) -> pd.DataFrame:
        """Predict the next time steps of every series that has not ended, from the model alone.

        The model must have been fitted with a ``time``, and have no input that varies within a
        series but that. Otherwise give the future rows to `predict`.

        Parameters
        ----------
        horizon : int, str or timedelta, default=None
            A number of time steps, or a duration such as "28D". The default is the model's own.
        interval : float, default=None
            For a regressor, the share of the targets that ``lower`` and ``upper`` are to hold.
        quantiles : sequence of float, default=None
            For a regressor, levels between 0 and 1 to add as columns, such as ``q0.9``.

        Returns
        -------
        forecast : DataFrame
            A row per series and step: the columns that name the series, the time, ``prediction``,
            and any bounds. Several targets have their names after an underscore.
        """
        check_is_fitted(self)
        future = Future.of(self._model, horizon, interval, quantiles)
        return pd.concat(future.frames(), ignore_index=True)

    def score(self: Any, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Compute a regressor's R², or a classifier's accuracy, in one pass.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The test rows.
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            Their targets.
        sample_weight : array of shape (n_samples,), default=None
            Their weights.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            As in `predict`.

        Returns
        -------
        score : float
            For several outputs, the mean of their R².
        """
        rows = self._to_score(X, y, sample_weight, offset)
        return accuracy_or_r2(self._model, rows)

    def _to_score(
        self: Any, X: Any, y: Any, sample_weight: Any, offset: Any, against: Any = None
    ) -> Rows:
        check_is_fitted(self)
        exposure = exposure_in(X, self._model) if sample_weight is None else None
        weights = sample_weight if exposure is None else exposure
        metadata = {"offset": offset_in(X, offset, self._model), "incumbent": against}
        rows = self._rows(X, y, weights, columns=self._columns(), **metadata)
        if exposure is not None:
            rows = as_rates(rows.apply(targets.check_real_targets), self._model.exposure)
        rows = with_incumbent(rows, self._model, exposed=exposure is not None)
        return self._model.features.columns.check(rows, type(self).__name__)

    def _read(self: Any, rows: Rows) -> Rows:
        check_is_fitted(self)
        return self._model.read(self._model.features.columns.check(rows, type(self).__name__))

    def _to_predict(self: Any, X: Any, offset: Any = None, counts: bool = True) -> Rows:
        """With any offsets; and for ``counts``, with the model's column of exposures as weights."""
        columns, model = self._columns(), self._model
        exposure, offset = exposure_in(X, model) if counts else None, offset_in(X, offset, model)
        rows = self._read(rows_of(X, None, exposure, columns=columns, offset=offset))
        rows = checked_offsets(rows, model.loss)
        return rows if exposure is None else checked_exposure(rows, str(model.exposure))

    def _predict(self: Any, X: Any, kind: str, offset: Any) -> Any:
        if not hasattr(self, "_fitted"):  # scikit-learn's check takes a fifth of a row's time
            check_is_fitted(self)
        model = self._model
        output = inference.Output.of(model, kind)
        plain = model.exposure is None and not model.has_offset and offset is None
        if plain and (cells := model.few_rows(X)) is not None:
            check_for_drift(cells, model.features.columns, model.n_rows)
            return output(model.predictor(cells))
        rows, shared = self._to_predict(X, offset), (model.predictor, output, model.n_rows)
        values = rows.map("predict", inference.predict, *shared, like=self._empty_result(output))
        return on_grid(rows, values, _RESULTS[kind], self._output_axis())

    def _output_axis(self: Any) -> tuple[str, Any]:
        model = self._fitted
        if model.classes:
            return "class", model.classes.labels
        return "target", list(model.target_names or range(model.n_outputs))

    def _empty_result(self: Any, output: inference.Output) -> np.ndarray:
        return output(np.empty((0, self._model.n_outputs)))
