"""The classifier. It adds class labels and probabilities to what it shares with the regressor.

A row's *scores* are the model's outputs before a class is chosen, and an *offset* is a number that
the user wants added to them. Input is *lazy* if it is a Dask collection or a zarr array, and the
results for it are then Dask arrays. ``time`` is an argument of `fit`, which `ELM` defines.
"""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from daskelm._estimators.base import ELM
from daskelm._terms.dense.options import ReadoutOptions


class ELMClassifier(ClassifierMixin, ELM):
    """Extreme Learning Machine classification, trained out of core.

    By default this is the *best model*: an *adaptive* hidden layer, which is fitted to the target,
    plus two kinds of sparse neuron where validation shows that they help. *Tiles* are the cells of
    many shifted grids (*tilings*) over a few columns each, and *factors* are low-rank interactions
    between categories with many levels.

    Naming a layer in `hidden` gives the *plain ELM* of the papers: that layer and a linear
    *read-out*, which has exact leave-one-out errors and can be merged with a model of other rows.
    So do the options that only it can serve: an L1 term, a `criterion`, a `solver`, `neuron_step`,
    ``tilings=0``, and starting with `partial_fit`.

    The read-out minimises the weighted mean loss plus::

        alpha * (l1_ratio * sum(|coef|) + (1 - l1_ratio) / 2 * sum(coef**2))

    Parameters
    ----------
    hidden : int, "auto", HiddenLayer or FrozenEstimator, default=None
        The number of neurons of a random layer; "auto" for an adaptive layer with more neurons the
        more they gain; a layer to clone and fit; or a fitted layer wrapped in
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
        For squared loss, "gram" and "qr" read the rows once into a summary: the Gram matrix of the
        layer's output, or its QR factor, which is slower and stays accurate for tiny penalties.
        "apg" (accelerated proximal gradients) and "newton" read the rows in each iteration, and
        "apg" holds no square matrix.
        "auto" is "newton" for log loss and otherwise "gram", moving to "qr" if `alpha`
        needs it, and to ridge's dual form when there are fewer rows than columns.
    max_iter : int, default=1000
        The most iterations for one penalty. Ridge on "gram" or "qr" does not iterate.
    tol : float, default=1e-6
        Iteration stops when the optimality violation is below this share of the largest gradient
        at zero.
    random_state : int, RandomState instance or None, default=None
        Seeds the folds, and a layer that has no seed of its own.
    loss : {"squared_error", "log_loss"}, default=None
        Half the squared error to class codes of -1 and +1, which reads the rows three times; or
        cross-entropy, which reads them tens of times. None is "log_loss" in the best model, unless
        there are too few rows or too many classes for tiles, and otherwise "squared_error".
    class_weight : dict, "balanced" or None, default=None
        A factor on the weight of each class's rows. "balanced" gives all classes the same total.
    tilings : int or "auto", default=None
        How many tilings of tile neurons to add to the layer. "auto" chooses on held-out rows, and
        may choose none. None is "auto" in the best model, and 0 in the plain one.
    horizon : int, str or timedelta, default=None
        With a ``time``, how far ahead the model will predict: a number of time steps, or a duration
        such as "28D". The default is the time that the last 15% of the rows span.
    series : str or list of str, default=None
        With a ``time``, the columns that name a series. By default they are found. Each series gets
        a smoothed level, trend and season of its own if this or `horizon` is given, or else if
        backtests show a gain.
    monotonic_cst : dict or sequence of int, default=None
        1 for a numeric column in which predictions may never fall, and -1 for one in which they may
        never rise: by name, or one of -1, 0 and 1 per column. It holds for every possible row.
        Only tiles can obey the constraint, so ``tilings=0`` then means "auto".
        It needs two classes, and holds for the probability of the second.

    Attributes
    ----------
    hidden_ : HiddenLayer
        The fitted layer.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    coef_ : ndarray of shape (n_classes, n_columns), or (1, n_columns) for two classes
        The weights on the columns of ``hidden_.transform(X)``. Any tiles add to their scores.
        The default model has no `coef_` or `intercept_`; see the notes.
    intercept_ : ndarray of shape (n_classes,) or (1,)
        The intercepts, which are not penalised.
    alpha_, l1_ratio_ : float
        The penalty that was used.
    alphas_ : ndarray of shape (n_alphas,)
        The candidates that were tried.
    loss_path_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
        Each candidate's held-out mean squared error or log loss. It is NaN if nothing was
        validated, and has one entry per size with `neuron_step`.
    criterion_ : {"loo", "gcv", "kfold", "holdout", "groups", "forward"} or None
        How that loss was found. "holdout" is one set of validation rows: an ``eval_set``, or up to
        a fifth of the rows. Tiles use it, and so do "apg" and "newton" on large problems.
    validation_ : dict
        The whole model's metrics on held-out rows. It is empty if none were held out.
    solver_ : {"gram", "qr", "rows", "apg", "newton", "backfit", "chebyshev"}
        The solver that was used; "rows" is the dual form. The last two solve tiles, one tiling
        at a time or by Chebyshev's iteration.
    n_tilings_ : int
        The number of tilings.
    n_neurons_ : int
        The number of neurons, or those that `neuron_step` kept.
    n_iter_, n_passes_ : int
        The solver's iterations for the final penalty, and how often the whole fit read the rows.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Per input column, its share of the loss that shuffling it adds on held-out rows.
    relevance_ : ndarray of shape (n_features_in_,)
        Per input column, the sum over neurons of ``|output weight * input weight|``, as shares.
    n_samples_seen_ : int
        The number of rows that were fitted. It leaves out those of zero weight, and the points of
        an xarray grid that have no target.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if the input was a data frame with text names.

    Notes
    -----
    A model with ``hidden="auto"`` and tiles, such as the default one, has no `coef_` or
    `intercept_`, since its read-out means nothing alone. scikit-learn's ``SelectFromModel`` and
    ``RFE`` then use `feature_importances_`. With a named layer they would take `coef_`, which
    belongs to the neurons, so pass them ``importance_getter="feature_importances_"``.

    Setting `coef_` or `intercept_`, or editing them in place, changes the predictions. It also
    lifts any limits that hold the scores near the range of the training targets.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from daskelm import ELMClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> model = ELMClassifier(200, random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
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
        max_iter: int = ReadoutOptions.max_iter,
        tol: float = ReadoutOptions.tol,
        random_state: Any = None,
        loss: str | None = None,
        class_weight: Any = None,
        tilings: int | str | None = None,
        horizon: Any = None,
        series: Any = None,
        monotonic_cst: Any = None,
    ) -> None:
        """Store the parameters unchanged, as scikit-learn requires. `fit` checks them."""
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
        self.class_weight = class_weight
        self.tilings = tilings
        self.horizon = horizon
        self.series = series
        self.monotonic_cst = monotonic_cst

    # The method of scikit-learn's mixin would compute lazy input several times.
    score = ELM.score

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """Compute the model's scores, with any offsets.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            What to add to each row's score, as in `predict`.

        Returns
        -------
        scores : array of shape (n_samples, n_classes), or (n_samples,) for two classes
            With two classes, a positive score means ``classes_[1]``. Lazy if ``X`` is.
        """
        return self._predict(X, "scores", offset)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Estimate each class's probability. The likeliest is the one that `predict` gives.

        Squared-loss scores go through a rising curve that was fitted to the held-out scores of a
        sample of the training rows. With `class_weight`, the probabilities are those among rows
        so weighted.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        offset : array of shape (n_samples,), float or the name of a column, default=None
            As in `predict`.

        Returns
        -------
        probabilities : array of shape (n_samples, n_classes)
            In the order of `classes_`. Lazy if ``X`` is.
        """
        return self._predict(X, "probabilities", offset)

    @available_if(ELM._can_update)
    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        offset: Any = None,
    ) -> Self:
        """Add rows to those that the model was fitted on.

        A first call fixes the layer, and by default fits a plain ELM. Later calls give exactly the
        read-out of all rows so far, and choose the penalty, unless it is fixed, by generalised
        cross-validation.
        A best model from `fit` takes its current weights as a prior for the new rows, and the text
        of `summary` says when a new fit would do better.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The new rows.
        y : array of shape (n_samples,)
            Their labels, which for a plain ELM may include new ones.
        classes : array of shape (n_classes,), default=None
            Labels that exist although these rows may lack them.
        sample_weight : array of shape (n_samples,), default=None
            Their weights.
        groups, time, offset : arrays of shape (n_samples,) or names of columns, default=None
            As in `fit`, for the best model. A time that is among the inputs need not be named.

        Returns
        -------
        self : ELMClassifier
            The updated model.
        """
        known_classes = None if classes is None else np.asarray(classes)
        settings = replace(self._settings(), known_classes=known_classes)
        return self._partial_fit(
            X, y, sample_weight, settings, groups=groups, time=time, offset=offset
        )
