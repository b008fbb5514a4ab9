"""What the regressor and the classifier share."""

import os
import warnings
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from daskelm._data.columns.columns import Columns
from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import locate
from daskelm._errors import DependenceWarning, UnavailableError, UserError, require
from daskelm._estimators.arguments import (
    column_or_values,
    offset_in,
    rows_to_validate_on,
    without_column,
)
from daskelm._estimators.common import note_inputs
from daskelm._estimators.contributions import ContributionsMixin
from daskelm._estimators.grids import rows_of
from daskelm._estimators.hidden_layer import HiddenLayer
from daskelm._estimators.leverage import LeverageMixin
from daskelm._estimators.parameters import layer_named, settings_of
from daskelm._estimators.predicting import PredictMixin
from daskelm._estimators.results import ReportMixin
from daskelm._fit.assess import caveat
from daskelm._fit.fit import fit
from daskelm._fit.merge import check_mergeable, merge
from daskelm._fit.settings import Settings, as_fitted, best_of, with_defaults
from daskelm._fit.update import check_updatable, update
from daskelm._io.format.checkpoint import checkpointed
from daskelm._io.format.model import write_model
from daskelm._math.arrays import same_values
from daskelm._model.model import Model


class ELM(PredictMixin, LeverageMixin, ContributionsMixin, ReportMixin, BaseEstimator):
    """A hidden layer with a penalised linear read-out."""

    _fitted: Model
    _took_defaults = False  # whether the fit chose the layer, and so the other unset parameters
    coef_: Any
    intercept_: Any

    def __init__(
        self,
        hidden: Any = None,
        *,
        alpha: Any = "auto",
        l1_ratio: Any = 0.0,
        criterion: str = "auto",
        neuron_step: int | None = None,
        solver: str = "auto",
        max_iter: int = 1000,
        tol: float = 1e-6,
        random_state: Any = None,
        loss: str | None = None,
        tilings: int | str | None = None,
        horizon: Any = None,
        series: Any = None,
        monotonic_cst: Any = None,
    ) -> None:
        self.hidden = hidden
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.criterion = criterion
        self.neuron_step = neuron_step
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.loss = loss
        self.tilings = tilings
        self.horizon = horizon
        self.series = series
        self.monotonic_cst = monotonic_cst

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        offset: Any = None,
        eval_set: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Fit the layer and the read-out, on whichever Dask scheduler is active.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            In memory, or a Dask collection or zarr array with any chunks. An xarray Dataset has a
            column per data variable and a row per point; the other arguments are then DataArrays,
            and points without a target are left out.
        y : array of shape (n_samples,), or (n_samples, n_outputs) for regression
            The targets, paired with the rows by position.
        sample_weight : array of shape (n_samples,), default=None
            Each row's weight in the loss. Validation leaves a row out whole, with its weight.
        groups : array of shape (n_samples,) or the name of a column of X, default=None
            Each row's subject, site or other group. Validation then leaves out whole groups.
        time : array of shape (n_samples,) or the name of a column of X, default=None
            Each row's time, or a number that orders the rows. Validation then forecasts.
        eval_set : tuple (X, y) or (X, y, sample_weight), default=None
            Rows to validate on, which are not trained on; of a list of such tuples, the last.
            Give at most one of these three.
        X_val, y_val, sample_weight_val : arrays, default=None
            The same as ``eval_set``, in the form that a pipeline's ``transform_input`` can serve.
        offset : array of shape (n_samples,) or the name of a column of X, default=None
            Added to each row's score, so that the model corrects it: a prediction, the logarithm of
            one for a loss with a log link, or log odds. A column that is named is no input.
        offset_val : array, default=None
            The offsets of the rows to validate on, unless ``offset`` names their column.

        Returns
        -------
        self : object
            The fitted model.
        """
        metadata = {"groups": column_or_values(X, groups), "time": column_or_values(X, time)}
        metadata["offset"], X = column_or_values(X, offset), without_column(X, offset)
        name = offset if isinstance(offset, str) else None
        rows = self._rows(X, y, sample_weight, columns=self._frozen_columns(), **metadata)
        if given := rows_to_validate_on(eval_set, X_val, y_val, sample_weight_val):
            offsets = column_or_values(given[0], name if offset_val is None else offset_val)
            rows = replace(rows, eval_set=self._rows(*given, offset=offsets))
        settings = replace(self._given(), has_offset=offset is not None, offset_column=name)
        self._fit(rows, with_defaults(settings))
        if said := caveat(self._fitted):
            message = f"validation_ may be too kind. {said.python}."
            warnings.warn(message, DependenceWarning, stacklevel=2)
        return self

    def merge(self, *others: Self) -> Self:
        """Make the model of all the rows that this one and the others were fitted on.

        All must have squared loss and share one frozen layer. The result has this model's
        parameters; a penalty that is not fixed is chosen anew, by GCV.

        Parameters
        ----------
        *others : estimators of the same class
            Models of the other shards. Classifiers may have seen different classes.

        Returns
        -------
        merged : object
            A new fitted model.
        """
        for model in (self, *others):
            if type(model) is not type(self):
                raise UserError(f"Cannot merge {type(self).__name__} with {type(model).__name__}.")
            check_is_fitted(model)
            check_mergeable(model._settings(), model._fitted)
        merged = merge([m._model for m in (self, *others)], self._settings())
        return clone(self)._adopt(merged, self.hidden_, self._settings())

    def save(self, path: str | os.PathLike[str], *, summary: bool = True) -> None:
        """Write the fitted model to one file, which `daskelm.load` reads.

        Parameters
        ----------
        path : str or path
            The file, or an fsspec URL. It is replaced only once the new one is complete.
        summary : bool, default=True
            Whether to keep the summary of the rows, which is most of a dense model's file. Only
            `partial_fit`, `merge`, `leverage` and `loo_predict` need it.
        """
        check_is_fitted(self)
        model = self._model if summary else self._model.for_prediction()
        write_model(locate(path), model, self._settings())

    def to_onnx(self) -> Any:
        """Express the whole model, from raw columns on, in standard ONNX operators.

        The graph has an input of shape ``[None, 1]`` for each column, named like it: double for
        numbers and for times, as seconds since 1970, and string for categories. A model of a plain
        matrix has the one input ``X``. The outputs are ``prediction`` and, for classes,
        ``probabilities``. Any offset is a further input. This needs the extra ``onnx``.

        Returns
        -------
        graph : onnx.ModelProto
            The model, for ``onnx.save``.
        """
        check_is_fitted(self)
        require("onnx", "Exporting")
        from daskelm._io.onnx import to_onnx

        return to_onnx(self._model)

    @property
    def _model(self) -> Model:
        """The fitted model, with any weights that the user has put in `coef_` or `intercept_`."""
        model, readout = self._fitted, self._fitted.readout
        if "coef_" not in vars(self) or (
            same_values(self.coef_, readout.coef)
            and same_values(self.intercept_, readout.intercept)
        ):
            return model
        coef = np.reshape(self.coef_, readout.coef.shape).astype(float)
        intercept = np.ravel(self.intercept_).astype(float)
        model = model.with_readout(replace(readout, coef=coef, intercept=intercept))
        if model.support is None:
            return model
        # The user's weights may be meant to leave the targets' range.
        return replace(model, support=replace(model.support, target_ranges=None))

    def _given(self) -> Settings:
        return settings_of(self.get_params(deep=False), is_classifier(self))

    def _settings(self) -> Settings:
        """Those of the fitted model; before a fit, those that `partial_fit` starts with."""
        settings = best_of(self._given()) if self._took_defaults else self._given()
        return as_fitted(settings, self._fitted) if "_fitted" in vars(self) else settings

    def _rows(self, X: Any, y: Any, sample_weight: Any = None, **metadata: Any) -> Rows:
        if y is None:
            raise UserError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return rows_of(X, y, sample_weight, **metadata)

    def _fit(self, rows: Rows, settings: Settings) -> Self:
        layer, is_frozen = layer_named(self.hidden)
        frozen = layer._features if is_frozen else None
        if frozen:
            frozen.columns.check(rows, type(self).__name__)
        with checkpointed(rows, settings, frozen) as seed:
            model = fit(rows, settings, seed, frozen)
        return self._adopt(model, clone(layer).set_params(**vars(settings.layer)), settings)

    def _can_update(self) -> bool:
        fitted = vars(self).get("_fitted")
        parts = self.monotonic_cst, self.horizon, self.series
        if fitted.is_updatable if fitted else self.tilings or any(own is not None for own in parts):
            return True
        loss = self.loss or (fitted.loss.name if fitted else "squared_error")
        plain = not (fitted and (len(fitted.terms) > 1 or fitted.has_offset))
        return plain and loss == "squared_error"

    def _partial_fit(
        self, X: Any, y: Any, sample_weight: Any, settings: Settings, **given: Any
    ) -> Self:
        fitted, offset = vars(self).get("_fitted"), given.pop("offset")
        metadata = {name: column_or_values(X, values) for name, values in given.items()}
        if fitted is None:
            name = offset if isinstance(offset, str) else None
            settings = replace(settings, has_offset=offset is not None, offset_column=name)
            check_updatable(settings)
            metadata["offset"], X = column_or_values(X, offset), without_column(X, offset)
            rows = self._rows(X, y, sample_weight, columns=self._frozen_columns(), **metadata)
            return self._fit(rows, settings)
        check_updatable(settings, fitted)
        metadata["offset"] = offset_in(X, offset, fitted)
        rows = self._rows(X, y, sample_weight, columns=self._columns(), **metadata)
        self._model.features.columns.check(rows, type(self).__name__)
        with checkpointed(rows, settings, self._model) as seed:
            return self._adopt(update(self._model, rows, settings, seed), self.hidden_, settings)

    def _adopt(self, model: Model, layer: HiddenLayer, settings: Settings) -> Self:
        """Set the fitted attributes from a model that was made with these settings."""
        self._fitted = model
        self._took_defaults = self.hidden is None and settings.layer.weights == "adaptive"
        readout, choice, features = model.readout, model.readout.choice, model.features
        self.hidden_ = clone(layer)._adopt(features)
        if self.hidden == "auto" or self._took_defaults:
            self.hidden_.set_params(n_neurons=features.layer.n_neurons, dtype=features.layer.dtype)
        if settings.hidden == "auto" and settings.tilings:  # Its dense term means nothing alone.
            self.__dict__.pop("coef_", None)
            self.__dict__.pop("intercept_", None)
        elif model.classes is None and not model.target_shape:
            self.coef_, self.intercept_ = readout.coef[0].copy(), readout.intercept[0]
        else:
            self.coef_, self.intercept_ = readout.coef.copy(), readout.intercept.copy()
        self.alpha_, self.l1_ratio_, self.alphas_ = choice.alpha, choice.l1_ratio, choice.alphas
        self.loss_path_ = choice.losses[0] if np.isscalar(self.l1_ratio) else choice.losses
        self.criterion_, self.solver_ = choice.criterion, model.solver.name
        self.n_neurons_, self.relevance_ = model.n_neurons, model.relevance
        self.feature_importances_ = model.importance
        self.n_iter_, self.n_passes_ = model.solver.n_iter, model.n_passes
        self.n_samples_seen_ = model.n_rows
        self.n_tilings_ = model.count("tilings")
        self.validation_ = deepcopy(model.validation)
        if model.classes is not None:
            self.classes_ = model.classes.labels
        note_inputs(self, features.columns)
        return self

    def _frozen_columns(self) -> Columns | None:
        layer, frozen = layer_named(self.hidden)
        return layer._features.columns if frozen else None

    def _columns(self) -> Columns:
        check_is_fitted(self)
        return self._fitted.features.columns

    def __getattr__(self, name: str) -> Any:
        """Say why ``partial_fit`` is absent, which scikit-learn's way of hiding it does not."""
        if name == "partial_fit":
            try:
                check_updatable(self._settings(), vars(self).get("_fitted"))
            except UserError as error:
                raise UnavailableError(error.problem, error.remedy) from None
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = getattr(self.hidden, "missing", "impute") == "impute"
        return tags
