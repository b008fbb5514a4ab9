"""Regression."""

import warnings
from typing import Any, Self

from sklearn.base import RegressorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from daskelm._data.rows.rows import Rows
from daskelm._estimators.base import ELM
from daskelm._estimators.results import QuantileMixin
from daskelm._math.losses import LOSSES, make_loss
from daskelm._model import inference


class ELMRegressor(QuantileMixin, RegressorMixin, ELM):
    """Extreme Learning Machine regression, trained out of core.

    With no layer named this is the best model: an adaptive layer, with tiles and factors where they
    help. Naming one in `hidden` gives the plain ELM of the papers, which has exact leave-one-out
    errors and can be merged. So do the options that only it can serve: an L1 term, a `criterion`, a
    `solver`, `neuron_step`, ``tilings=0``, and starting with `partial_fit`.

    With H the output of the hidden layer, the read-out minimises::

        mean(sample_weight * |y - H @ coef.T - intercept|**2 / 2) / mean(sample_weight)
        + alpha * (l1_ratio * sum(|coef|) + (1 - l1_ratio) / 2 * sum(coef**2))

    Parameters
    ----------
    hidden : int, "auto", HiddenLayer or FrozenEstimator, default=None
        The number of neurons of a random layer; "auto" for an adaptive layer with as many as pay
        for their time; a layer to clone and fit; or a fitted layer wrapped in
        `sklearn.frozen.FrozenEstimator`, which is used as it is. None is "auto" in the best model,
        and 1000 in the plain one.
    alpha : "auto", float or sequence of float, default="auto"
        The strength of the penalty. A float fixes it, and 0 gives the minimum-norm solution.
        Otherwise `criterion` chooses among the given candidates, or ones that suit the data.
    l1_ratio : float or sequence of float, default=0.0
        The L1 share of the penalty, or candidates for it: 0 is ridge and 1 is the lasso.
    criterion : {"auto", "loo", "gcv", "kfold"}, default="auto"
        How candidates are judged: exact leave-one-out error, generalised cross-validation (a pass
        fewer), or five folds. The first two need ridge with squared loss; "auto" is "loo" there.
    neuron_step : int, default=None
        With a fixed `alpha`, keep the multiple of this many neurons that has the least
        leave-one-out error. The others get a weight of zero.
    solver : {"auto", "gram", "qr", "apg", "newton"}, default="auto"
        "gram" and "qr" reduce squared loss to one summary; "qr" is slower, and stays accurate for
        tiny penalties. "apg" and "newton" take a pass per iteration, and "apg" holds no square
        matrix. "auto" is "gram", moving to "qr" if `alpha` needs it, and to row space when
        there are fewer rows than columns.
    max_iter : int, default=1000
        The most iterations for one penalty. Ridge on "gram" or "qr" does not iterate.
    tol : float, default=1e-6
        Iteration stops when the optimality violation is below this share of the largest gradient
        at zero.
    random_state : int, RandomState instance or None, default=None
        Seeds the folds, and a layer that has no seed of its own.
    tilings : int or "auto", default=None
        How many tilings of tile neurons to add to the layer. "auto" chooses on held-out rows, and
        may choose none. None is "auto" in the best model, and 0 in the plain one.
    loss : {"squared_error", "poisson", "gamma", "tweedie", "huber"}, default="squared_error"
        The middle three put half their deviance in place of half the squared error, and predict the
        exponential of the score. They suit counts, positive amounts, and amounts that are often
        zero. For a rate, pass ``y = count / exposure`` and ``sample_weight=exposure``.
        "huber" resists wild targets: it grows linearly beyond what 95% of the residuals reach.
    power : float, default=1.5
        For "tweedie", the power of the mean that the variance grows with: from 1 to 2.
    horizon : int, str or timedelta, default=None
        With a ``time``, how far ahead the model will predict: a number of time steps, or a duration
        such as "28D". The default is the time that the last 15% of the rows span.
    series : str or list of str, default=None
        With a ``time``, the columns that name a series. By default they are found. Each series gets
        a level, slope and seasons if this or `horizon` is given, or tiles are tried.
    monotonic_cst : dict or sequence of int, default=None
        1 for a numeric column in which predictions may never fall, and -1 for one in which they may
        never rise: by name, or one of -1, 0 and 1 per column. It holds for every possible row.
        Tiles carry it, so ``tilings=0`` then means "auto".
        It needs one target.

    Attributes
    ----------
    hidden_ : HiddenLayer
        The fitted layer.
    coef_ : ndarray of shape (n_columns,) or (n_outputs, n_columns)
        The weights on the columns of ``hidden_.transform(X)``. Tiles add to their scores.
    intercept_ : float or ndarray of shape (n_outputs,)
        The intercept, which is not penalised.
    alpha_, l1_ratio_ : float
        The penalty that was used.
    alphas_ : ndarray of shape (n_alphas,)
        The candidates that were tried.
    loss_path_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        Each candidate's held-out mean squared error or deviance. It is NaN if nothing was
        validated, and has one entry per size with `neuron_step`.
    criterion_ : {"loo", "gcv", "kfold", "holdout", "groups", "forward"} or None
        How that loss was found. "holdout" is one set of rows: an ``eval_set``, or up to a fifth,
        which is all that tiles use, and "apg" and "newton" on large problems.
    validation_ : dict
        The whole model's metrics on held-out rows. It is empty if none were held out.
    solver_ : {"gram", "qr", "rows", "apg", "newton", "backfit", "chebyshev"}
        The solver that was used; "rows" is row space, and the last two are those of tiles.
    n_tilings_ : int
        The number of tilings.
    n_neurons_ : int
        The number of neurons, or those that `neuron_step` kept.
    n_iter_, n_passes_ : int
        The iterations for the final penalty, or the tiles' last steps; and the passes made.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Per input column, its share of the loss that shuffling it adds on held-out rows.
    relevance_ : ndarray of shape (n_features_in_,)
        Per input column, the sum over neurons of ``|output weight * input weight|``, as shares.
    n_samples_seen_ : int
        The rows that were fitted: not those without weight, nor a grid's points without a target.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if the input was a data frame with text names.

    Examples
    --------
    >>> import numpy as np
    >>> from daskelm import ELMRegressor
    >>> X = np.random.default_rng(0).normal(size=(2000, 3))
    >>> y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
    >>> model = ELMRegressor(200, random_state=0).fit(X[:1500], y[:1500])
    >>> model.score(X[1500:], y[1500:]) > 0.99
    True
    """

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
        loss: str = "squared_error",
        tilings: int | str | None = None,
        power: float = 1.5,
        horizon: Any = None,
        series: Any = None,
        monotonic_cst: Any = None,
    ) -> None:
        super().__init__(
            hidden,
            alpha=alpha,
            l1_ratio=l1_ratio,
            criterion=criterion,
            neuron_step=neuron_step,
            solver=solver,
            max_iter=max_iter,
            tol=tol,
            random_state=random_state,
            loss=loss,
            tilings=tilings,
            horizon=horizon,
            series=series,
            monotonic_cst=monotonic_cst,
        )
        self.power = power

    score = ELM.score  # the mixin's would compute lazy input several times

    def predict_interval(self, X: Any, coverage: float = 0.9, *, offset: Any = None) -> Any:
        """Give each row bounds that hold its target with the given probability.

        The bounds are conformal: quantiles of the residuals of held-out training rows. They are
        wider where errors were larger, and lean to the side that errors leaned to.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The rows, which must be like those that validation held out.
        coverage : float, default=0.9
            The share of targets to hold, between 0 and 1. The rest fall equally on both sides.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            As in `predict`.

        Returns
        -------
        bounds : array of shape (n_samples, 2) or (n_samples, n_outputs, 2)
            The lower and the upper bounds. Lazy if ``X`` is.

        Raises
        ------
        ValueError
            If the model has no held-out residuals, or too few for that coverage.
        """
        rows, bounds = self._to_predict(X, offset), inference.Interval.of(self._model, coverage)
        return self._bounds(rows, bounds, "interval", ("bound", list(bounds.names)))

    @available_if(ELM._can_update)
    def partial_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        offset: Any = None,
    ) -> Self:
        """Add rows to those that the model was fitted on.

        A first call fixes the layer, and by default fits a plain ELM. That adds later rows to its
        summary, and chooses a penalty that is not fixed by GCV. A best model from `fit` moves its
        weights as far as the earlier rows allow, and `summary` says when a refit would do better.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The new rows.
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            Their targets.
        sample_weight : array of shape (n_samples,), default=None
            Their weights.
        groups, time, offset : arrays of shape (n_samples,) or names of columns, default=None
            As in `fit`, for the best model. A time that is among the inputs need not be named.

        Returns
        -------
        self : ELMRegressor
            The updated model.
        """
        return self._partial_fit(
            X, y, sample_weight, self._settings(), groups=groups, time=time, offset=offset
        )

    def _rows(self, X: Any, y: Any, sample_weight: Any = None, **metadata: Any) -> Rows:
        rows = super()._rows(X, y, sample_weight, **metadata)
        if rows.target_shape == (1,) and self.loss == "huber":  # which takes one target
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        return rows

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.loss != "huber" and self.monotonic_cst is None
        tags.target_tags.positive_only = self.loss in LOSSES and make_loss(self.loss).positive
        return tags
