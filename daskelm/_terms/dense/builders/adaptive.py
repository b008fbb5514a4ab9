"""The adaptive hidden layer, whose neurons are learned from the targets of a sample of rows.

It has three kinds of neuron:

- *Trained ReLU* neurons are copied from a small network that is trained on the sample.
- *Gradient ReLU* neurons are random, but point in the directions in which that network's output
  changes most.
- *Box* neurons come from boosted trees. Each is near 1 in one region, and captures a local effect.

A *mix* is a way to combine them. In a *trial*, a layer gets a ridge read-out from the sample's
first ``n_training`` rows, and its errors are measured on the others, the validation rows. A few
mixes and the ordinary random layer each get a trial, and the best one is used.

Z stands for the standardised inputs, U for those after a `Warp` has shortened their tails, and H
for a layer's outputs. Beside its neurons, H has *linear columns*, which are Z itself. A `Block`
holds some rows' X, y and weights, and `Features` is a layer with its description.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from daskelm._data.columns.targets import Classes, class_codes
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import on_threads
from daskelm._data.scan.scan import SAMPLE_ROWS
from daskelm._data.split.roles import ShapingRows, n_tuning_rows
from daskelm._math.arrays import Floats
from daskelm._terms.dense.builders.boxes import Box, boosted_boxes, box_neurons
from daskelm._terms.dense.builders.network import Network, screened_inputs, train_network
from daskelm._terms.dense.builders.random_neurons import scale_neurons
from daskelm._terms.dense.hidden_layer import Features, Layer
from daskelm._terms.dense.neurons import MAX_DENSE_INPUTS, Neurons, Warp
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.dense.ridge.hth_tsqr import Gram
from daskelm._terms.dense.ridge.spectrum import solve_by_cholesky

ADAPTIVE_ROWS = 50_000  # This is the size of the sample.
_MIN_SAMPLE_ROWS = 200  # With fewer, trials could not tell the mixes apart.
_MAX_TRIAL_TRAINING_ROWS = 20_000
_TRIAL_ALPHAS = np.logspace(-7, 1, 25)
_LONG_ALPHA_STEP = 3  # So many steps of that grid make a factor of ten.
# A layer with more neurons than the default is tried with only this many, and has at most this many
# boxes.
_MAX_TRIAL_NEURONS = LayerOptions.n_neurons

# The network's size and training time follow those of the layer and the sample, within limits.
_LAYER_NEURONS_PER_NETWORK_NEURON = 4
_MAX_NETWORK_NEURONS = 512
_ROWS_PER_STEP = 4  # The network takes one step for every so many rows of the sample.
_MIN_STEPS = 400

# Inputs and trained neurons count only if they matter at least this share as much as the best one.
_MIN_INPUT_RELEVANCE = 0.02
_MIN_NEURON_EFFECT = 0.01
_MIN_DIRECTION_VARIANCE = 1e-12  # Every direction gets this share of the leading one's variance.
_N_TREE_INPUTS = 40  # The trees read so many of the most relevant inputs.
# A ReLU neuron's outputs get about the standard deviation of a box's, so one penalty suits both.
_RELU_DEVIATION = 0.3
# Linear columns stay if their test exceeds this z-score. It is low, since they cost only time.
_MIN_LINEAR_Z_SCORE = 1.5


class Effort(NamedTuple):
    """The limits on the network's inputs, neurons and training steps, and its mini-batch size."""

    min_inputs: int
    min_neurons: int
    max_steps: int
    batch_rows: int


THOROUGH = Effort(min_inputs=256, min_neurons=64, max_steps=4000, batch_rows=256)
# This is enough if the model gets further terms, since they make up for a rough layer.
BRIEF = Effort(min_inputs=128, min_neurons=128, max_steps=1000, batch_rows=128)


class Mix(NamedTuple):
    """A way to fill the part of a layer that trained neurons leave.

    Boxes take ``box_share`` of it, and gradient ReLU neurons the rest. ``steepness`` is the slope
    at the boxes' edges, and ``box_name`` is what the model's summary calls them.
    """

    box_share: float
    steepness: float = 5.0
    box_name: str = "soft box"


DEFAULT_MIX = Mix(box_share=0.6)  # It suits most tables, so another mix must beat it clearly.
MIXES = (
    DEFAULT_MIX,
    Mix(box_share=0.0),
    Mix(box_share=1.0),
    DEFAULT_MIX._replace(steepness=100.0, box_name="sharp box"),
)


# This names a trial by its mix, or ``None`` for the random layer, and by its number of neurons.
Trial = tuple[Mix | None, int]


def can_adapt(layer: Layer, sample: Block, classes: Classes | None) -> bool:
    """Return whether the sample has rows enough, and targets and inputs that vary."""
    rows = standardised_targets(sample, classes).weighted()
    return len(rows) >= _MIN_SAMPLE_ROWS and any(layer.inputs.for_neurons) and bool(rows.y.any())


class Shaper:
    """Learns neurons from a sample, and builds and tries layers of any mix and size from them.

    It should be used within `one_core`, since BLAS rounds differently on several threads, and
    training would amplify that.

    Parameters
    ----------
    random
        The random layer. The new ones share its standardisation and its linear columns, and have
        no more neurons than it has.
    sample, classes
        The rows to learn from, with the validation rows last, and their classes or ``None`` in
        regression.
    """

    def __init__(
        self,
        random: Features,
        sample: Block,
        classes: Classes | None,
        seed: int,
        effort: Effort = THOROUGH,
    ) -> None:
        """Train a network, and take from it the inputs, neurons and directions that matter."""
        self._random = random
        # The layer has seen these rows' targets, so later validation must leave them out.
        self._shaping_rows = ShapingRows.of(sample, seed)
        self._rng = rng = np.random.default_rng(seed)
        self._rows = rows = random.columns.read(standardised_targets(sample, classes).weighted())
        self._n_training = n_training = len(rows) - n_tuning_rows(len(rows))
        self._errors: dict[Trial, Floats] = {}

        inputs = random.layer.inputs
        Z = inputs(rows.X)
        screened = screened_inputs(Z, rows.y, inputs.for_neurons, effort.min_inputs)
        warp = Warp.fit(Z[:SAMPLE_ROWS], screened)
        U = warp(Z).astype(np.float32)
        n_neurons = random.layer.n_neurons // _LAYER_NEURONS_PER_NETWORK_NEURON
        n_steps = max(n_training // _ROWS_PER_STEP, _MIN_STEPS)
        network = train_network(
            U,
            rows.y,
            rows.weights,
            n_training=n_training,
            n_neurons=min(max(n_neurons, effort.min_neurons), _MAX_NETWORK_NEURONS),
            n_steps=min(n_steps, effort.max_steps),
            batch_rows=effort.batch_rows,
            is_classifier=classes is not None,
            rng=rng,
        )

        # An input's relevance is the root mean square of the network's gradient in it.
        products = network.gradient_products(U[:SAMPLE_ROWS])
        relevance = np.sqrt(np.diag(products).clip(0))
        min_relevance = _MIN_INPUT_RELEVANCE * relevance.max()
        # Boxes may find a use for inputs that the network ignores, so a few dozen always stay.
        n_kept = max(np.sum(relevance > min_relevance), _N_TREE_INPUTS)
        kept = np.argsort(-relevance, kind="stable")[:n_kept]
        is_relevant = relevance[kept] >= min_relevance
        self._warp = warp[kept]
        self._U = U[:SAMPLE_ROWS, kept]  # New neurons are scaled to these rows.
        network = network._replace(input_weights=network.input_weights[kept] * is_relevant[:, None])
        self._trained = _trained_neurons(network, self._U)

        products = products[np.ix_(kept, kept)] * np.outer(is_relevant, is_relevant)
        variances, eigenvectors = np.linalg.eigh(products)
        # The second term serves a network that is constant, and makes all directions alike.
        min_variance = _MIN_DIRECTION_VARIANCE * variances[-1] + np.finfo(np.float32).tiny
        # This is a square root of the covariance with which gradient ReLU neurons are drawn.
        self._directions = np.sqrt(variances.clip(0) + min_variance)[:, None] * eigenvectors.T

        # Trees are grown only as their boxes are needed. The boxes of the final layer may learn
        # from the validation rows too.
        U = U[:, kept[:_N_TREE_INPUTS]]
        final_rng, trial_rng = rng.spawn(2)
        self._grown_boxes: list[Box] = []
        self._further_boxes = boosted_boxes(U[:n_training], rows[:n_training], trial_rng)
        self._final_boxes = boosted_boxes(U, rows, final_rng)

    def errors(self, trials: Sequence[Trial]) -> Floats:
        """Return the `trial_errors`, of shape (n_trials, n_validation_rows). None is run twice."""
        layers = {trial: self._build(*trial, self._trial_boxes()).layer for trial in trials}

        def run(trial: Trial) -> None:
            self._errors[trial] = trial_errors(layers[trial], self._rows, self._n_training)

        on_threads(run, [trial for trial in trials if trial not in self._errors])
        return np.array([self._errors[trial] for trial in trials])

    def best_layer(self, size: int) -> Features:
        """Return the layer of this size whose mix does best in trials. It may be the random one."""
        mixes = None, *MIXES
        errors = self.errors([(mix, min(size, _MAX_TRIAL_NEURONS)) for mix in mixes])
        boxes = islice(self._final_boxes, _MAX_TRIAL_NEURONS)
        return self._build(mixes[_best_trial(errors)], size, boxes)

    def default_layer(self, size: int) -> Features:
        """Return the layer of this size and the default mix, with the boxes that trials use."""
        return self._build(DEFAULT_MIX, size, self._trial_boxes())

    def needs_linear_columns(self, size: int) -> bool:
        """Return whether many weak inputs together may explain what ``size`` neurons leave.

        A trial's residuals are compared with a sum of the inputs, each times its covariance with
        the targets of the training rows.
        """
        layer = self.default_layer(size).layer
        residuals = _trial_residuals(layer, self._rows, self._n_training)
        Z_training, Z_validation = np.split(layer.inputs(self._rows.X), [self._n_training])
        Y = self._rows.y[: self._n_training]
        sums = Z_validation @ (Z_training.T @ (Y - Y.mean(axis=0)))
        products = np.vecdot(sums - sums.mean(axis=0), residuals)
        return bool(products.sum() > _MIN_LINEAR_Z_SCORE * np.linalg.norm(products))

    def _trial_boxes(self) -> Iterator[Box]:
        """Yield the boxes of the training rows, which all trials share, from the first on."""
        yield from self._grown_boxes
        for box in self._further_boxes:
            self._grown_boxes.append(box)
            yield box

    def _build(self, mix: Mix | None, size: int, all_boxes: Iterator[Box]) -> Features:
        """Return a layer of ``size`` neurons, of which up to a third are trained ones."""
        random = self._random
        if mix is None:
            return replace(random, layer=random.layer.with_first_neurons(size))
        trained = self._trained[np.arange(len(self._trained)) < size // 3]
        boxes = list(islice(all_boxes, round(mix.box_share * (size - len(trained)))))
        n_inputs = len(self._directions)
        groups = [trained, *box_neurons(boxes, n_inputs, mix.steepness)]
        n_gradient = size - len(trained) - len(boxes)
        if n_gradient:
            weights = self._rng.standard_normal((n_gradient, n_inputs)) @ self._directions
            weights /= np.linalg.norm(weights, axis=1, keepdims=True)
            scaled = scale_neurons(self._U, weights, "relu", "auto", self._rng)
            # Halving brings the outputs' standard deviation near to `_RELU_DEVIATION`.
            groups.append(Neurons("relu", scaled.weights / 2, scaled.bias / 2))
        layer = replace(random.layer, neurons=tuple(filter(len, groups)), warp=self._warp)
        counts = {
            "trained relu": len(trained),
            mix.box_name: len(boxes),
            "gradient relu": n_gradient,
        }
        kinds = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        return Features(layer, f"adaptive ({kinds})", self._shaping_rows)


def standardised_targets(block: Block, classes: Classes | None) -> Block:
    """Return the block with standardised targets or classes as -1 and 1, and weights up to 1.

    Both are rounded to float32, since their last digits depend on how the table was cut into
    blocks. If the block has a ``working_target``, such as the target without its offset,
    that takes the place of its target.
    """
    if classes is not None:
        block = class_codes(block, classes)
    elif len(block):
        y = block.y if block.working_target is None else block.working_target
        deviation = y.std(axis=0)
        block = replace(block, y=(y - y.mean(axis=0)) / np.where(deviation, deviation, 1))
    weights = (block.weights / (block.weights.max(initial=0) or 1)).astype(np.float32)
    return replace(block, y=block.y.astype(np.float32), sample_weight=weights.astype(float))


def trial_errors(layer: Layer, rows: Block, n_training: int) -> Floats:
    """Return each validation row's share of the weighted mean squared error, at the best alpha."""
    weights = rows.weights[n_training:]
    squares = np.mean(_trial_residuals(layer, rows, n_training) ** 2, axis=1)
    return weights / weights.sum() * squares


def _trial_residuals(layer: Layer, rows: Block, n_training: int) -> Floats:
    """Return the validation rows' targets less their predictions, at the best ridge penalty."""
    has_linear_columns = layer.linear and layer.n_linear <= MAX_DENSE_INPUTS
    layer = replace(layer, dtype="float32", linear=has_linear_columns)
    gram = Gram.of(rows[: min(n_training, _MAX_TRIAL_TRAINING_ROWS)], layer)
    validation = rows[n_training:]
    H = layer(validation.X).toarray()

    @cache
    def residuals_at(alpha_index: int) -> Floats:
        readout = solve_by_cholesky(gram, _TRIAL_ALPHAS[alpha_index])
        if readout is None:
            return np.full(validation.y.shape, np.inf)
        coef, intercept = readout
        return validation.y - (H @ coef.T.astype(H.dtype) + intercept)

    def error_at(alpha_index: int) -> float:
        return np.sum(validation.weights @ residuals_at(alpha_index) ** 2)

    # The search walks downhill from the middle of the grid, in long steps and then in short ones.
    # Those few Cholesky factorisations cost less than one eigendecomposition.
    best = len(_TRIAL_ALPHAS) // 2
    for step in _LONG_ALPHA_STEP, -_LONG_ALPHA_STEP, 1, -1:
        while 0 <= best + step < len(_TRIAL_ALPHAS) and error_at(best + step) <= error_at(best):
            best += step
    return residuals_at(best)


def _best_trial(errors: Floats) -> int:
    """Return the index of the winner, given ``errors`` of shape (n_trials, n_validation_rows).

    Trial 0 is the random layer's, and the others are those of `MIXES`. The default mix gives way
    only to one whose gain over it is more than the standard error of that gain.
    """
    gains = errors[1] - errors[1:]
    sure_gains = gains.mean(axis=1) - gains.std(axis=1) / np.sqrt(errors.shape[1])
    best_mix = 1 + int(sure_gains.argmax())
    return best_mix if errors[best_mix].sum() < errors[0].sum() else 0


def _trained_neurons(network: Network, U: Floats) -> Neurons:
    """Return the network's neurons that affect its output on the rows U, the strongest first."""
    deviations = network.hidden(U).std(axis=0).astype(float)
    effects = deviations * np.linalg.norm(network.output_weights, axis=1)
    n_kept = np.sum(effects > _MIN_NEURON_EFFECT * effects.max())
    kept = np.argsort(-effects, kind="stable")[:n_kept]
    factors = _RELU_DEVIATION / deviations[kept]
    weights = factors[:, None] * network.input_weights.T[kept]
    return Neurons("relu", weights, factors * network.bias[kept])
