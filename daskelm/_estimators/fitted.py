"""The methods of the regressor and the classifier that only use a fitted model.

A row's *score* is the sum of the model's additive parts, such as its hidden layer's read-out,
before any link function or choice of a class. An *offset* is a number of the user's, added to it.
An *exposure* is the time or size over which a count arose, by which a model of rates multiplies its
predictions. Input is *lazy* if it is a Dask collection or a zarr array, and the results for it are
then Dask arrays.

The private methods turn the user's data into `Rows`, a data set that is read in blocks.
``rows.apply`` adds a function that each block passes through, and ``rows.map`` computes a result
for each row. `on_grid` makes a ``DataArray`` of that result if the rows came from xarray.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import DataConversionWarning, NotFittedError

from daskelm._data.columns import targets
from daskelm._data.columns.drift import DriftCheck
from daskelm._data.offsets import checked_offsets
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._estimators.arguments import column_or_values, exposures_in, offsets_in, weights_in
from daskelm._estimators.conversion import on_grid, rows_of
from daskelm._fit.forecast.future import Future
from daskelm._fit.forecast.totals import forecast_tables
from daskelm._io.report.facts import describe
from daskelm._io.report.wording import Summary
from daskelm._math.arrays import same_values
from daskelm._model import inference
from daskelm._model.contributions import Contributions
from daskelm._model.exposure import as_rates, checked_exposure
from daskelm._model.metrics import accuracy_or_r2, checked_rows, with_incumbent
from daskelm._model.model import Model

# The name that each kind of `inference.Output` has as an xarray DataArray.
_ARRAY_NAMES = {"labels": "prediction", "scores": "score", "probabilities": "probability"}


class FittedELM(BaseEstimator):
    """An estimator that holds a `Model`, and predicts with it. Its subclass `ELM` fits one."""

    _fitted: Model | None = None
    loss: str | None
    series: Any
    coef_: Any
    intercept_: Any

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict targets or class labels.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. A frame's columns are matched by name, and further ones are ignored.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            The rows' offsets, which a model needs if it was fitted with some. The default is the
            column that was named in `fit`.

        Returns
        -------
        predictions : array of shape (n_samples,) or (n_samples, n_outputs)
            A Dask array, not yet computed, if ``X`` is lazy. For a Dataset, a DataArray on its
            grid.
        """
        return self._predict(X, "labels", offset)

    def predict_contributions(self, X: Any, *, offset: Any = None) -> Any:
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
        rows = self._rows_to_predict(X, offset, exposures=None)
        model = self._model
        names = [*model.columns.given_names, "base"]
        row_shape = (*self._empty_result("scores").shape[1:], len(names))
        values = rows.map(
            "contributions",
            _block_contributions,
            Contributions(model.predictor),
            row_shape,
            model.drift_check(),
            like=np.empty((0, *row_shape)),
        )
        return on_grid(rows, values, "contribution", self._output_axis(), ("column", names))

    def forecast(
        self,
        horizon: Any = None,
        *,
        future: pd.DataFrame | None = None,
        total_by: Any = None,
        interval: float | None = None,
        quantiles: Any = None,
        contributions: bool = False,
    ) -> pd.DataFrame:
        """Predict the next time steps of all series that are still active, or the ``future``.

        Parameters
        ----------
        horizon : int, str or timedelta, default=None
            A number of time steps, or a duration such as "28D". The default is the model's own.
        future : DataFrame, default=None
            The rows to forecast, in place of a horizon: their series, their time, and the inputs
            that vary within a series, such as a price. A model with such inputs needs this.
        total_by : str or list of str, default=None
            The columns to keep, while the forecast is summed over all others. Bounds are then
            those of the sums.
        interval : float, default=None
            For a regressor, the share of the targets that ``lower`` and ``upper`` are to hold.
        quantiles : sequence of float, default=None
            For a regressor, levels between 0 and 1 to add as columns, such as ``q0.9``.
        contributions : bool, default=False
            Whether to add ``level``, ``trend``, ``season`` and a ``contribution_`` for each other
            input. They add up to the score, as in `predict_contributions`.

        Returns
        -------
        forecast : DataFrame
            A row per series and step: the columns that name the series, the time, ``prediction``,
            and any bounds. Several targets have their names after an underscore.
        """
        rows = Future.of(self._model, horizon, future)
        frames = forecast_tables(rows, total_by, interval, quantiles, contributions)
        return pd.concat(frames, ignore_index=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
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
        rows = self._rows_as_in_training(X, y, sample_weight, offset)
        return accuracy_or_r2(self._model, rows)

    def leverage(self, X: Any, sample_weight: Any = None) -> Any:
        """Compute the diagonal of a ridge model's hat matrix.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Training rows. For other rows the result measures how far from those they lie.
        sample_weight : array of shape (n_samples,), default=None
            The weights that the rows had in `fit`, class weights included. By default they are
            the model's column of weights or exposures, if it has one.

        Returns
        -------
        leverage : array of shape (n_samples,)
            A Dask array if the input is lazy.
        """
        model = self._model
        if sample_weight is None:
            sample_weight = exposures_in(X, model) if model.exposure else weights_in(X, model)
        rows = self._rows_as_numbers(X, sample_weight)
        values = rows.apply(targets.check_weights).map(
            "leverage",
            inference.leverage,
            model.features.layer,
            model.spectrum,
            self.alpha_,
            like=np.empty(0),
        )
        return on_grid(rows, values, "leverage")

    def loo_predict(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Any:
        """Predict each training row as a ridge model fitted without that row would.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Training rows.
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            Their targets.
        sample_weight : array of shape (n_samples,), default=None
            The sample weights that they had in `fit`, by default as in `score`.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            As in `predict`.

        Returns
        -------
        predictions : array
            Like those of `predict`.
        """
        model = self._model
        has_counts = bool(model.exposure) and sample_weight is None
        rows = checked_rows(model, self._rows_as_in_training(X, y, sample_weight, offset))
        if rows.grid:
            raise UserError("loo_predict takes no Dataset. Pass its to_dataframe().dropna().")
        if self.criterion_ in ("groups", "forward"):
            warnings.warn(
                "loo_predict leaves out single rows, and ignores the groups or the time that the "
                "model was fitted with. Its errors are smaller than those of validation_.",
                stacklevel=2,
            )
        if model.classes:
            rows = rows.apply(targets.class_codes, model.classes)
        return rows.map(
            "loo-predict",
            inference.loo_predict,
            model.features.layer,
            model.spectrum,
            self.alpha_,
            model.predictor,
            inference.Output.of(model, "labels"),
            has_counts,
            like=self._empty_result("labels"),
        )

    def summary(self) -> Summary:
        """Describe the fitted model, as ``daskelm info`` does.

        Returns
        -------
        summary : str
            Labelled lines, which a notebook shows as a table.
        """
        return Summary.of(describe(self._model))

    @property
    def _model(self) -> Model:
        """The fitted model, with any weights that the user has put in `coef_` or `intercept_`.

        Before a fit this raises scikit-learn's error, so no method has to check for itself.
        """
        model = self._fitted
        if model is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        readout = model.readout
        if "coef_" not in vars(self) or (
            same_values(self.coef_, readout.coef)
            and same_values(self.intercept_, readout.intercept)
        ):
            return model
        coef = np.reshape(self.coef_, readout.coef.shape).astype(float)
        intercept = np.broadcast_to(np.ravel(self.intercept_), len(coef)).astype(float)
        model = model.with_readout(replace(readout, coef=coef, intercept=intercept))
        if model.support is None:
            return model
        # Predictions are held near the range of the training targets, but the user's weights may
        # be meant to leave it.
        return replace(model, support=replace(model.support, target_ranges=None))

    def _predict(self, X: Any, kind: str, offset: Any) -> Any:
        """Return the rows' results of this ``kind``: "labels", "scores" or "probabilities".

        For a regressor, "labels" means its predictions.
        """
        model = self._model
        output = inference.Output.of(model, kind)
        if model.exposure is None and not model.has_offset and offset is None:
            # A few rows in memory are read directly, which is much quicker than making blocks.
            numbers = model.few_rows(X)  # This is None for any other X.
            if numbers is not None:
                model.drift_check()(numbers)
                return output(model.predictor(numbers))
        rows = self._rows_to_predict(X, offset, exposures_in(X, model))
        like = self._empty_result(kind)
        values = rows.map(
            "predict", inference.predict, model.predictor, output, model.drift_check(), like=like
        )
        return on_grid(rows, values, _ARRAY_NAMES[kind], self._output_axis())

    def _rows_with_targets(self, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Rows:
        """Return the data as rows, and refuse targets that are absent or of an unsuitable shape.

        ``options`` are passed on to `rows_of`.
        """
        if y is None:
            raise UserError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        classify = is_classifier(self)
        # A file's columns that name a forecast's series are categories, even if they hold numbers.
        series = () if self.series is None else tuple(map(str, np.ravel(self.series)))
        rows = rows_of(X, y, sample_weight, classify=classify, categorical=series, **options)
        if rows.target_shape == (1,):
            if classify or self.loss == "huber":  # These take a single target.
                warnings.warn(
                    "A column-vector y was passed when a 1d array was expected.",
                    DataConversionWarning,
                    stacklevel=4,  # The user's call reaches us through one more private method.
                )
        elif classify and rows.target_shape:
            raise UserError(
                f"y should be a 1d array of labels, but has {rows.target_shape[0]} columns."
            )
        return rows

    def _rows_as_in_training(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, **metadata: Any
    ) -> Rows:
        """Return rows to score or to learn from, with the roles that their columns had in the fit.

        Without a ``sample_weight``, the model's column of weights or of exposures serves if X has
        it. With exposures y holds counts, which become rates, and otherwise it holds rates already.
        ``metadata`` are the rows' ``groups``, ``time`` or ``incumbent``, which is another model's
        predictions to compare with. Each may be given by the name of its column.
        """
        model = self._model
        exposures = None
        if sample_weight is None:
            exposures = exposures_in(X, model)
            sample_weight = exposures if model.exposure else weights_in(X, model)
        rows = self._rows_with_targets(
            X,
            y,
            sample_weight,
            columns=model.columns,
            model=model,
            **{name: column_or_values(X, argument) for name, argument in metadata.items()},
            offset=offsets_in(X, offset, model),
        )
        has_counts = exposures is not None
        if has_counts:
            rows = as_rates(rows.apply(targets.check_real_targets), model.exposure)
        return model.columns.check(with_incumbent(rows, model, has_counts), type(self).__name__)

    def _rows_to_predict(self, X: Any, offset: Any, exposures: Any) -> Rows:
        """Return the rows as numbers with their offsets, and with any exposures as weights."""
        model = self._model
        rows = self._rows_as_numbers(X, exposures, offsets_in(X, offset, model))
        rows = checked_offsets(rows, model.loss)
        return rows if exposures is None else checked_exposure(rows, str(model.exposure))

    def _rows_as_numbers(self, X: Any, weights: Any, offsets: Any = None) -> Rows:
        """Return rows whose X is checked against the model's columns, and read as a matrix."""
        model = self._model
        rows = rows_of(X, sample_weight=weights, columns=model.columns, model=model, offset=offsets)
        return model.read(model.columns.check(rows, type(self).__name__))

    def _output_axis(self) -> tuple[str, Any]:
        """Return the name and the labels of the xarray dimension for classes or for targets."""
        model = self._model
        return "class" if model.classes else "target", model.result_labels

    def _empty_result(self, kind: str) -> np.ndarray:
        """Return what `_predict` would give for no rows, which tells Dask its type and shape."""
        model = self._model
        return inference.Output.of(model, kind)(np.empty((0, model.n_outputs)))

    @property
    def _repr_html_(self) -> Callable[[], str]:
        """What a notebook shows: scikit-learn's diagram, and below it a fitted model's summary."""
        diagram = super()._repr_html_
        if self._fitted is None:
            return diagram
        return lambda: diagram() + self.summary().html

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        # scikit-learn hides `_repr_html_` if it is configured to display text.
        html = {"text/html": self._repr_html_()} if hasattr(self, "_repr_html_") else {}
        return {"text/plain": repr(self), **html}


def _block_contributions(
    block: Block, contributions: Contributions, row_shape: tuple[int, ...], check_drift: DriftCheck
) -> np.ndarray:
    check_drift(block.X)
    return contributions(block.X, block.offset).reshape(-1, *row_shape)
