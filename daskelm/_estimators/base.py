"""What the regressor and the classifier share: fitting, updating, merging and saving.

A *plain ELM* is a hidden layer with a linear *read-out*. With squared loss it keeps a *summary* of
its rows, from which it can be updated and merged exactly. That is the sufficient statistics HᵀH and
Hᵀy, where H is the layer's output. A *frozen* layer was fitted elsewhere, and is used as it is.

*Best model* is the name of the default. Its layer is *adaptive*, which means fitted to the targets.
It adds sparse terms such as *tiles*, the cells of grids (*tilings*) over a few columns, each with a
weight. It can be updated, but as a rule not merged.

A row's *score* is the model's output before any link function. An *exposure* is the time or size
over which a count arose, for a model of rates. `FittedELM` provides ``_fitted``, the `Model` or
``None``, and ``_model``, which raises an error before a fit.
"""

import os
import warnings
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.utils import Tags

from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import locate
from daskelm._errors import DependenceWarning, OptionError, UnavailableError, UserError, require
from daskelm._estimators.arguments import (
    column_or_values,
    hidden_layer_of,
    settings_of,
    validation_data,
    weights_in,
    without_column,
)
from daskelm._estimators.conversion import is_path
from daskelm._estimators.fitted import FittedELM
from daskelm._estimators.hidden_layer import HiddenLayer, set_input_attributes
from daskelm._fit.assess import caveat
from daskelm._fit.forecast.refits import backtest, time_column_of
from daskelm._fit.merge import check_mergeable, merge
from daskelm._fit.settings import Settings, as_best_model, with_defaults, with_fitted_choices
from daskelm._fit.update import check_updatable
from daskelm._io.format.model import write_model
from daskelm._io.report.findings import compare
from daskelm._io.report.progress import status_line
from daskelm._io.training import fit_or_update
from daskelm._model.model import Model

# An update of the best model keeps what these parameters decided.
_FIXED_BY_A_FIT = "loss", "power", "monotonic_cst", "horizon", "series", "season", "holidays"


class ELM(FittedELM):
    """The base of both estimators, whose constructors set the parameters that are declared here."""

    hidden: Any
    l1_ratio: Any
    # Whether the fit chose the best model's values for the parameters that are None.
    _took_defaults = False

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
            and points without a target are left out. X may also be any path that the commands
            take, and the other arguments then name its columns.
        y : array of shape (n_samples,), or (n_samples, n_outputs) for regression
            The targets, paired with the rows by position.
        sample_weight : array of shape (n_samples,), default=None
            Each row's weight in the loss. Validation leaves a row out whole, with its weight.
        groups : array of shape (n_samples,) or the name of a column of X, default=None
            Each row's subject, site or other group. Validation then leaves out whole groups.
        time : array of shape (n_samples,) or the name of a column of X, default=None
            Each row's time, or a number that orders the rows. The latest rows then validate.
        eval_set : tuple (X, y) or (X, y, sample_weight), default=None
            Rows to validate on, which are not trained on; of a list of such tuples, the last.
            It cannot be given with ``groups``.
        X_val, y_val, sample_weight_val : arrays, default=None
            The same as ``eval_set``, in the form that a pipeline's ``transform_input`` takes.
        offset : array of shape (n_samples,) or the name of a column of X, default=None
            A number that is added to each row's score, so that the model learns to correct it. It
            is a prediction, the logarithm of one for a loss with a log link, or log odds for
            classes. A column that is named here is not used as an input.
        offset_val : array, default=None
            The offsets of the rows to validate on, unless ``offset`` names their column.

        Returns
        -------
        self : object
            The fitted model.
        """
        settings = with_defaults(_with_offset(self._given_settings(), offset))
        eval_rows = None
        if validation := validation_data(eval_set, X_val, y_val, sample_weight_val):
            if offset_val is None:
                offset_val = settings.offset_column
            offsets = column_or_values(validation[0], offset_val)
            eval_rows = self._rows_with_targets(*validation, offset=offsets)
        elif offset_val is not None:
            raise UserError("offset_val needs rows to validate on.")
        self._fit(X, y, sample_weight, settings, eval_rows, groups=groups, time=time, offset=offset)
        if advice := caveat(self._model):
            message = f"validation_ may be too kind. {advice.python}."
            warnings.warn(message, DependenceWarning, stacklevel=2)
        return self

    def backtest(
        self, X: Any, y: Any, *, origins: Any = None, sample_weight: Any = None, offset: Any = None
    ) -> pd.DataFrame:
        """Fit the model anew on the rows up to each of some origins, and forecast the horizon.

        Parameters
        ----------
        X : data frame of shape (n_samples, n_features)
            The rows, with the model's time among their columns, and any column of weights or
            exposures that it was trained with.
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            Their targets.
        origins : int or list of times, default=None
            The last times that the fits may see, or their number. A number, by default 3, gives
            origins a horizon apart, of which the last lies a horizon before the end.
        sample_weight, offset : arrays of shape (n_samples,), default=None
            The rows' weights and offsets, if the fit had any and X has no column of them.

        Returns
        -------
        backtest : DataFrame
            A row for each row that was forecast from each origin: ``origin``, the columns that
            name the series, the time, ``target``, ``prediction``, and ``naive``, which is the
            seasonal naive forecast.
        """
        model = self._model
        column = time_column_of(model)
        time = model.columns.name(column) if model.columns.names else X[:, column]
        rows = self._rows_as_in_training(X, y, sample_weight, offset, time=time)
        return pd.concat(backtest(model, rows, self._settings(), origins), ignore_index=True)

    def merge(self, *others: Self) -> Self:
        """Make the model of all the rows that this one and the others were fitted on.

        All must have squared loss and share one frozen layer. The result has this model's
        parameters; a penalty that is not fixed is chosen anew, by generalised cross-validation or,
        while there are fewer rows than neurons, by leave-one-out.

        Parameters
        ----------
        *others : estimators of the same class
            Models of the other shards. Classifiers may have seen different classes.

        Returns
        -------
        merged : object
            A new fitted model.
        """
        models = []
        for estimator in (self, *others):
            if type(estimator) is not type(self):
                raise UserError(
                    f"Cannot merge {type(self).__name__} with {type(estimator).__name__}."
                )
            check_mergeable(estimator._settings(), estimator._model)
            models.append(estimator._model)
        settings = self._settings()
        return clone(self)._set_fitted(merge(models, settings), self.hidden_, settings)

    def save(self, path: str | os.PathLike[str], *, summary: bool = True) -> None:
        """Write the fitted model to one file, which `daskelm.load` reads.

        Parameters
        ----------
        path : str or path
            The file, or an fsspec URL. It is replaced only once the new one is complete.
        summary : bool, default=True
            Whether to keep the summary of the rows, which is most of a plain ELM's file. Only
            `partial_fit`, `merge`, `leverage` and `loo_predict` need it.
        """
        model = self._model if summary else self._model.for_prediction()
        write_model(locate(path), model, self._settings())

    def to_onnx(self) -> Any:
        """Express the whole model, from raw columns on, in standard ONNX operators.

        The graph has an input of shape ``[None, 1]`` for each column, named like it: double for
        numbers and for times, as seconds since 1970, and string for categories. A model of a plain
        matrix has the one input ``X``. The outputs are ``prediction`` and, for classes,
        ``probabilities``. Any offset or exposure is a further input. This needs the extra ``onnx``.

        Returns
        -------
        graph : onnx.ModelProto
            The model, for ``onnx.save``.
        """
        require("onnx", "Exporting")
        from daskelm._io.onnx import to_onnx

        return to_onnx(self._model)

    def report(
        self,
        path: str | os.PathLike[str],
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        against: Any = None,
        offset: Any = None,
        series: Any = None,
    ) -> None:
        """Draw the model on one self-contained HTML page. This needs the extra ``report``.

        Parameters
        ----------
        path : str or path
            The file, or an fsspec URL.
        X : array, sparse matrix or data frame of shape (n_samples, n_features), default=None
            Test rows. The charts of errors and of the columns' effects need them, unless the model
            comes from ``daskelm train``.
        y : array of shape (n_samples,) or (n_samples, n_outputs), default=None
            Their targets.
        sample_weight : array of shape (n_samples,), default=None
            Their weights.
        against : array of shape (n_samples,) or the name of a column of X, default=None
            Other predictions to compare with; for two classes, the probabilities of the second.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            As in `predict`.
        series : str or list of str, default=None
            The series of a forecast to draw from the test rows, by default the three largest. The
            values of several columns are joined by slashes, as in "north/tea".
        """
        require("matplotlib", "The report")
        from daskelm._io.report.page import write_page

        comparison = None
        if X is not None:
            rows = self._rows_as_in_training(X, y, sample_weight, offset, incumbent=against)
            names = [] if series is None else list(map(str, np.ravel(series)))
            comparison = compare(self._model, rows, "the test rows", names)
        elif any(argument is not None for argument in (y, sample_weight, against, offset, series)):
            raise UserError("y, sample_weight, against, offset and series need the test rows X.")
        output = locate(path)
        write_page(output, output.stem, self._model, self._settings(), comparison)

    def _given_settings(self) -> Settings:
        """Return the parameters as they stand, with no choice made for those that are None."""
        return settings_of(self.get_params(deep=False), is_classifier(self))

    def _settings(self) -> Settings:
        """Return the fitted model's settings, or before a fit those that `partial_fit` uses."""
        settings = self._given_settings()
        if self._took_defaults:
            settings = as_best_model(settings)
        return with_fitted_choices(settings, self._fitted) if self._fitted else settings

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        settings: Settings,
        eval_rows: Rows | None = None,
        **metadata: Any,
    ) -> Self:
        """Fit a new model, and validate it on ``eval_rows`` if there are any.

        ``metadata`` are the groups, time and offset, as `fit` takes them.
        """
        layer, form = hidden_layer_of(self.hidden)
        frozen = layer._features if form == "frozen" else None
        # A column that is named as the offset is taken from X, and then is no input.
        metadata = {name: column_or_values(X, argument) for name, argument in metadata.items()}
        rows = self._rows_with_targets(
            without_column(X, settings.offset_column),
            y,
            sample_weight,
            columns=frozen.columns if frozen else None,
            **metadata,
        )
        if frozen:
            frozen.columns.check(rows, type(self).__name__)
        with status_line():
            model = fit_or_update(replace(rows, eval_set=eval_rows), settings, frozen)
        if is_path(X) and sample_weight:
            # A model's ``reading`` says how to read more files, here which column has the weights.
            model = replace(model, reading={"weight": sample_weight})
        return self._set_fitted(model, HiddenLayer(**vars(settings.layer)), settings)

    def _can_update(self) -> bool:
        """Return true if the estimator has a `partial_fit`, and otherwise raise the reason."""
        check_updatable(self._settings(), self._fitted)
        return True

    def _partial_fit(
        self, X: Any, y: Any, sample_weight: Any, settings: Settings, offset: Any, **metadata: Any
    ) -> Self:
        """Update the fitted model with these rows, or fit one to them if there is none yet."""
        if self._fitted is None:
            settings = _with_offset(settings, offset)
            check_updatable(settings)
            return self._fit(X, y, sample_weight, settings, **metadata, offset=offset)
        model = self._model
        check_updatable(settings, model)
        if model.is_updatable:
            for name, value in self._fixed_parameters().items():
                if value != self._fitted_with[name]:
                    raise OptionError(f"An update cannot change `{name}`. Fit on all rows.")
        if "weight" in model.reading and sample_weight is None and weights_in(X, model) is None:
            raise UserError(
                f"The model was trained with the weights in {model.reading['weight']!r}. Give that "
                "column, or sample_weight."
            )
        rows = self._rows_as_in_training(X, y, sample_weight, offset, **metadata)
        with status_line():
            updated = fit_or_update(rows, settings, model)
        return self._set_fitted(updated, self.hidden_, settings)

    def _fixed_parameters(self) -> dict[str, Any]:
        """Return the parameters that a fit has fixed, with any sequence or array as a list."""
        return {name: np.asarray(getattr(self, name, None)).tolist() for name in _FIXED_BY_A_FIT}

    def _set_fitted(self, model: Model, layer: HiddenLayer, settings: Settings) -> Self:
        """Set the fitted attributes from a model that was made with these settings.

        ``layer`` supplies only the parameters of `hidden_`. Its fitted state is ``model.features``.
        """
        self._fitted = model
        self._fitted_with = deepcopy(self._fixed_parameters())
        self._took_defaults = self.hidden is None and settings.layer.weights == "adaptive"
        self.hidden_ = clone(layer)._set_fitted(model.features)
        if self.hidden == "auto" or self._took_defaults:
            built = model.features.layer
            self.hidden_.set_params(n_neurons=built.n_neurons, dtype=built.dtype)

        readout = model.readout
        if settings.hidden == "auto" and settings.tilings:
            # In the best model the read-out is only one term, which means nothing alone.
            self.__dict__.pop("coef_", None)
            self.__dict__.pop("intercept_", None)
        elif model.classes is None and not model.target_shape:
            self.coef_ = readout.coef[0].copy()
            self.intercept_ = readout.intercept[0]
        else:
            self.coef_ = readout.coef.copy()
            self.intercept_ = readout.intercept.copy()

        penalty = readout.choice
        self.alpha_ = penalty.alpha
        self.l1_ratio_ = penalty.l1_ratio
        self.alphas_ = penalty.alphas
        self.loss_path_ = penalty.losses[0] if np.isscalar(self.l1_ratio) else penalty.losses
        self.criterion_ = penalty.criterion
        self.solver_ = model.solver.name
        self.n_iter_ = model.solver.n_iter
        self.n_passes_ = model.n_passes
        self.n_samples_seen_ = model.n_rows
        self.n_neurons_ = model.n_neurons
        self.n_tilings_ = model.count("tilings")
        self.relevance_ = model.relevance
        self.feature_importances_ = model.importance
        self.validation_ = deepcopy(model.validation)
        if model.classes is not None:
            self.classes_ = model.classes.labels
        set_input_attributes(self, model.columns)
        return self

    def __getattr__(self, name: str) -> Any:
        """Say why ``partial_fit`` is absent, which scikit-learn's ``available_if`` does not."""
        if name == "partial_fit":
            try:
                self._can_update()
            except UserError as error:
                raise UnavailableError(error.problem, error.remedy) from None
        # Repeating the failed look-up raises its own error. For `_model`, that is NotFittedError.
        return super().__getattribute__(name)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = getattr(self.hidden, "missing", "impute") == "impute"
        return tags


def _with_offset(settings: Settings, offset: Any) -> Settings:
    """Return settings that record whether a fit has an offset, and the name of its column."""
    column = offset if isinstance(offset, str) else None
    return replace(settings, has_offset=offset is not None, offset_column=column)
