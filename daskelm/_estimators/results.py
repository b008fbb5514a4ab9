"""What a fitted estimator tells beyond its predictions: quantiles, its summary and its report."""

import os
import posixpath
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from daskelm._data.storage.locations import locate, without_query
from daskelm._data.storage.staging import staged_file
from daskelm._errors import UserError, require
from daskelm._estimators.arguments import column_or_values
from daskelm._estimators.grids import on_grid
from daskelm._io.report.comparison import compare
from daskelm._io.report.facts import describe
from daskelm._io.report.findings import gather
from daskelm._io.report.wording import Summary
from daskelm._model import inference


class QuantileMixin:
    """For a regressor."""

    def predict_quantiles(self: Any, X: Any, quantiles: Any, *, offset: Any = None) -> Any:
        """Predict the values that each row's target stays at or below with given probabilities.

        Like intervals, they come from the residuals of held-out training rows, and need no fit of
        their own. They never cross, and are whole numbers if the targets are.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The rows, which must be like those that validation held out.
        quantiles : sequence of float
            The levels, between 0 and 1.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            As in `predict`.

        Returns
        -------
        values : array of shape (n_samples, n_quantiles) or (n_samples, n_outputs, n_quantiles)
            In the order of ``quantiles``. Lazy if ``X`` is.

        Raises
        ------
        ValueError
            If the model has no held-out residuals, or too few for one of the levels.
        """
        rows = self._to_predict(X, offset)
        bounds = inference.Interval.at(self._model, quantiles)
        return self._bounds(rows, bounds, "quantiles", ("quantile", list(bounds.levels)))

    def _bounds(self: Any, rows: Any, bounds: inference.Interval, name: str, axis: Any) -> Any:
        model = self._model
        shared = model.predictor, inference.Output.of(model, "labels"), model.n_rows, bounds
        like = np.empty((0, *model.target_shape, len(bounds.names)))
        values = rows.map(name, inference.predict_interval, *shared, like=like)
        return on_grid(rows, values, name, *[self._output_axis()] * len(model.target_shape), axis)


class ReportMixin:
    """For either estimator."""

    def summary(self: Any) -> str:
        """Describe the fitted model, as ``daskelm info`` does.

        Returns
        -------
        summary : str
            Labelled lines, which a notebook shows as a table.
        """
        check_is_fitted(self)
        return Summary.of(describe(self._model))

    def report(
        self: Any,
        path: str | os.PathLike[str],
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        against: Any = None,
        offset: Any = None,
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
        """
        check_is_fitted(self)
        require("matplotlib", "The report")
        from daskelm._io.report.page import page

        comparison = None
        if X is not None:
            rows = self._to_score(X, y, sample_weight, offset, column_or_values(X, against))
            comparison = compare(self._model, rows, "the test rows")
        elif any(given is not None for given in (y, sample_weight, against, offset)):
            raise UserError("y, sample_weight, against and offset need the test rows X.")
        title = posixpath.splitext(posixpath.basename(without_query(str(path))))[0]
        html = page(title, gather(self._model, self._settings().readout, comparison))
        with staged_file(locate(path)) as file:
            file.write(html.encode())

    @property
    def _repr_html_(self: Any) -> Callable[[], str]:
        """Scikit-learn's diagram, and below it a fitted model's summary."""
        diagram = super()._repr_html_  # type: ignore[misc]
        return lambda: diagram() + (self.summary()._repr_html_() if "_fitted" in vars(self) else "")

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        html = {"text/html": self._repr_html_()} if hasattr(self, "_repr_html_") else {}
        return {"text/plain": repr(self), **html}
