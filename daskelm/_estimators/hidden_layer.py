"""The hidden layer of an Extreme Learning Machine, as a scikit-learn transformer.

Its output is called H. The fitted state is a `Features`: how the columns are read and standardised,
and the neurons' weights. Input is *lazy* if it is a Dask collection or a zarr array.
"""

from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.targets import Labelling
from daskelm._data.rows.runtime import require_memory
from daskelm._errors import UserError
from daskelm._estimators.conversion import on_grid, rows_of
from daskelm._fit.fit import fit_layer
from daskelm._model import inference
from daskelm._terms.dense.hidden_layer import Features
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.dense.readout.solver import ProblemSize


class HiddenLayer(TransformerMixin, BaseEstimator):
    """The random hidden layer of an Extreme Learning Machine.

    `fit` reads the rows once. It learns how to prepare the columns (standardising, indicators for
    categories, imputing), draws the weights, and scales them to a bounded sample of the rows.

    Parameters
    ----------
    n_neurons : int, default=1000
        The number of nonlinear neurons.
    weights : {"auto", "ternary", "binary", "gaussian", "uniform", "adaptive"}, default="auto"
        How the unit-length input weights are drawn. Ternary (-1, 0, 1) and binary (0, 1) weights
        come sparsest first and without repeats. "auto" picks by the number of inputs. "adaptive"
        shapes the layer to the target on a sample of the rows, and picks its own activation and
        scale. The "rbf" neurons have centres, which are sampled rows, in place of weights.
    activation : {"sigmoid", "tanh", "relu", "fourier", "rbf"}, default="sigmoid"
        The neurons' function: "fourier" is a cosine, and "rbf" is
        ``exp(-scale**2 * |x - centre|**2)``.
    scale : {"auto", "bip"} or float, default="auto"
        A float multiplies the weights. "bip" gives each sigmoid or tanh neuron its own slope and
        bias by batch intrinsic plasticity. "auto" is "bip" for those two, and follows the spread
        of the data for the others.
    include_linear : bool, default=True
        Whether the standardised inputs are columns of the output too. They come first.
    missing : {"impute", "error"}, default="impute"
        Whether a missing input is replaced by its column's mean, with an indicator, or refused.
    dtype : {"float64", "float32"}, default="float64"
        The precision of H, and of the arithmetic within a batch in training. Sums over batches,
        and predictions, are always float64.
    random_state : int, RandomState instance or None, default=None
        Seeds the weights and the sample.

    Attributes
    ----------
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if the input was a data frame with text names.

    Examples
    --------
    >>> import numpy as np
    >>> from daskelm import HiddenLayer
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> HiddenLayer(20, random_state=0).fit_transform(X).shape
    (100, 23)
    """

    def __init__(
        self,
        n_neurons: int = LayerOptions.n_neurons,
        *,
        weights: str = "auto",
        activation: str = "sigmoid",
        scale: str | float = "auto",
        include_linear: bool = True,
        missing: str = "impute",
        dtype: str = "float64",
        random_state: Any = None,
    ) -> None:
        """Store the parameters unchanged, as scikit-learn requires. `fit` checks them."""
        self.n_neurons = n_neurons
        self.weights = weights
        self.activation = activation
        self.scale = scale
        self.include_linear = include_linear
        self.missing = missing
        self.dtype = dtype
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the layer, in one pass over the rows.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            In memory, or a Dask collection or zarr array.
        y : array of shape (n_samples,) or (n_samples, n_outputs), default=None
            Used by ``weights="adaptive"`` alone. Numbers are taken as quantities, and anything
            else as class labels.

        Returns
        -------
        self : HiddenLayer
            The fitted layer.
        """
        options = self._options()
        labelling = None
        if self.weights != "adaptive":
            y = None
        elif y is None:
            raise UserError("weights='adaptive' requires y to be passed, but the target y is None.")
        elif not _is_numeric(y):
            labelling = Labelling()  # This marks the targets as class labels.
        rows = rows_of(X, y)
        width = options.n_neurons
        size = ProblemSize(rows.n_rows, rows.n_columns, width, dense_width=width, n_outputs=0)
        # The weights are built in this process, so no memory is asked for the Dask tasks.
        require_memory(0, size.weight_bytes, f"A layer of {width:,} neurons", "Use fewer.")
        return self._set_fitted(fit_layer(rows, options, labelling))

    def transform(self, X: Any) -> Any:
        """Compute the layer's output H.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. A frame's columns are matched by name.

        Returns
        -------
        H : array of shape (n_samples, n_columns)
            A Dask array if ``X`` is lazy. It is sparse if ``X`` is a sparse matrix with more than
            1024 columns, as it was in `fit`, and they are included.
        """
        check_is_fitted(self)
        features = self._features
        layer = features.layer
        rows = rows_of(X, columns=features.columns)
        rows = features.read(features.columns.check(rows, type(self).__name__))
        is_sparse_input = sp.issparse(getattr(X, "_meta", X))  # In Dask, _meta is an empty chunk.
        # Only a ``linear`` layer, whose H includes the inputs, can have sparse columns.
        is_sparse = layer.linear and layer.inputs.keeps_sparse and is_sparse_input
        empty_H = np.empty((0, layer.width), layer.dtype)
        like = sp.csr_array(empty_H) if is_sparse else empty_H
        H = rows.map("transform", inference.transform, layer, is_sparse, like=like)
        return on_grid(rows, H, "H", ("feature", self.get_feature_names_out())) if rows.grid else H

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of H.

        Parameters
        ----------
        input_features : array of str of shape (n_features_in_,), default=None
            The names of the input columns, if they were not seen in `fit`.

        Returns
        -------
        names : ndarray of str of shape (n_columns,)
            The standardised inputs, if included, and then ``neuron0``, ``neuron1`` and so on.
        """
        check_is_fitted(self)
        columns = self._features.columns
        layer = self._features.layer
        inputs = columns.given_names
        if input_features is not None:
            if columns.names is not None and list(input_features) != inputs:
                raise UserError("input_features is not equal to feature_names_in_.")
            if len(input_features) != len(inputs):
                raise UserError(f"input_features should have length equal to {len(inputs)}.")
            inputs = list(input_features)
        names = layer.inputs.names(columns.all_names(inputs))[: layer.n_linear]
        return np.array(names + [f"neuron{index}" for index in range(layer.n_neurons)], object)

    def _options(self) -> LayerOptions:
        """Return the parameters, checked."""
        return LayerOptions(**self.get_params())

    def _set_fitted(self, features: Features) -> Self:
        self._features = features
        set_input_attributes(self, features.columns)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing == "impute"
        tags.target_tags.required = self.weights == "adaptive"
        tags.transformer_tags.preserves_dtype = [self.dtype]
        return tags


def set_input_attributes(estimator: BaseEstimator, columns: Columns) -> None:
    """Set scikit-learn's ``n_features_in_``, and ``feature_names_in_`` if there are names."""
    estimator.n_features_in_ = columns.n_given
    if columns.names is None:
        vars(estimator).pop("feature_names_in_", None)  # An earlier fit may have set them.
    else:
        estimator.feature_names_in_ = np.array(columns.names, object)


def _is_numeric(y: Any) -> bool:
    """Return whether the targets are numbers, without computing lazy ones. A frame's always are."""
    dtype = getattr(y, "dtype", None)
    if dtype is None:
        return hasattr(y, "columns") or np.asarray(y).dtype.kind in "iuf"
    return dtype.kind in "iuf"
