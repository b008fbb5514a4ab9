"""The adaptive hidden layer, which is shaped to the target on a sample of the rows.

It has three kinds of neuron:

- *Trained ReLU* neurons are copied from a small network that is trained on the sample.
- *Gradient ReLU* neurons are random, but point in the directions in which that network's output
  changes most.
- *Box* neurons come from boosted trees. Each is near 1 in one region, and captures a local effect.

A *mix* is a way to combine them. In a *trial*, a layer gets a ridge read-out from the sample's
first ``n_training`` rows, and its errors are measured on the others, the validation rows. A few
mixes and the ordinary random layer each get a trial, and the best one is used.

Z stands for the standardised inputs, U for those after a `Warp` has shortened their tails, and H
for a layer's outputs.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from operator import call
from typing import NamedTuple

import numpy as np

from daskelm._data.columns.targets import Classes, class_codes
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import thread_pool
from daskelm._data.scan.scan import SAMPLE_ROWS
from daskelm._data.split.roles import ShapingRows, n_tuning_rows
from daskelm._math.arrays import Floats
from daskelm._terms.dense.builders.boxes import Box, boosted_boxes, box_neurons
from daskelm._terms.dense.builders.network import Network, train_network
from daskelm._terms.dense.builders.random_neurons import scale_neurons
from daskelm._terms.dense.builders.screening import has_linear_signal, screened_inputs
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
# If more than this share of the variance is unexplained, float32's rounding is lost in the noise.
_MIN_NOISE_FOR_FLOAT32 = 0.01

# An automatic layer has one of three sizes, each of which costs several times as much as the last.
# The tables give each size the least gain for which it is taken. The gain is the small layer's
# squared error divided by the medium one's: if that is small, further neurons would gain even less.
# Sparse terms, where they follow, make up for most of what a smaller layer misses.
_SMALL = 60
_MEDIUM = 250
_LARGE = LayerOptions.n_neurons
SIZES_ALONE = (_SMALL, 0.0), (_MEDIUM, 1.01), (_LARGE, 1.08)
# On a small table the largest layer would take longer than all the rest of the fit. On a large one,
# tiles make up for more, and every row has to be scored.
SIZES_WITH_SPARSE_TERMS = (_SMALL, 0.0), (_MEDIUM, 1.03)
SIZES_WITH_MANY_ROWS = (_SMALL, 0.0), (_MEDIUM, 1.08), (_LARGE, 1.3)

# The network's size and training time follow those of the layer and the sample, within limits.
_LAYER_NEURONS_PER_NETWORK_NEURON = 4
_MIN_NETWORK_NEURONS = 64
_MIN_BRIEF_NETWORK_NEURONS = 128
_MAX_NETWORK_NEURONS = 512
_ROWS_PER_STEP = 4  # This makes 64 epochs.
_MIN_STEPS = 400
_MAX_BRIEF_STEPS = 1000
_MAX_STEPS = 4000

# Inputs and trained neurons count only if they matter at least this share as much as the best one.
_MIN_INPUT_RELEVANCE = 0.02
_MIN_NEURON_EFFECT = 0.01
_MIN_DIRECTION_VARIANCE = 1e-12  # Every direction gets this share of the leading one's variance.
_N_TREE_INPUTS = 40  # The trees read so many of the most relevant inputs.
# A ReLU neuron's outputs get about the standard deviation of a box's, so one penalty suits both.
_RELU_DEVIATION = 0.3


class _Mix(NamedTuple):
    """A way to fill the part of a layer that trained neurons leave.

    Boxes take ``box_share`` of it, and gradient ReLU neurons the rest. ``steepness`` is the slope
    at the boxes' edges, and ``box_name`` is what the model's summary calls them.
    """

    box_share: float
    steepness: float = 5.0
    box_name: str = "soft box"


_DEFAULT_MIX = _Mix(box_share=0.6)  # It suits most tables, so another mix must beat it clearly.
_MIXES = (
    _DEFAULT_MIX,
    _Mix(box_share=0.0),
    _Mix(box_share=1.0),
    _DEFAULT_MIX._replace(steepness=100.0, box_name="sharp box"),
)


class Shortcuts(NamedTuple):
    """What a layer may give up for speed.

    Attributes
    ----------
    sizes
        The numbers of neurons to choose among, each with the least gain for which it is taken. If
        there are none, the layer is as large as the random one.
    float32
        Whether the layer may compute in float32, if the target is noisy.
    brief_training
        Whether to train a wider network for fewer steps, which is enough if sparse terms follow.
    no_linear
        Whether to leave out the linear columns of a wide table, if they add nothing to the neurons.
    """

    sizes: tuple[tuple[int, float], ...] = ()
    float32: bool = False
    brief_training: bool = False
    no_linear: bool = False


def adapt(
    random: Features, sample: Block, classes: Classes | None, seed: int, shortcuts: Shortcuts
) -> Features:
    """Return the layer that does best in trials. It may be the ``random`` one, and is no larger."""
    rows = random.columns.read(standardised_targets(sample, classes).weighted())
    n_training = len(rows) - n_tuning_rows(len(rows))
    validation = rows[n_training:]
    can_learn = random.layer.inputs.for_neurons.any() and rows.y.any()
    if len(rows) < _MIN_SAMPLE_ROWS or not can_learn or not validation.weights.any():
        return random

    size = random.layer.n_neurons
    trial_size = min(size, _MEDIUM if shortcuts.sizes else _LARGE)
    trial = partial(trial_errors, rows=rows, n_training=n_training)
    rng = np.random.default_rng(seed)
    final_rng, trial_rng = rng.spawn(2)
    # BLAS rounds differently on several threads, and training would amplify that.
    with thread_pool() as threads:
        learn = partial(
            _NeuronPool.learn,
            random.layer,
            rows,
            n_training=n_training,
            layer_size=trial_size if shortcuts.sizes else size,
            is_classifier=classes is not None,
            brief_training=shortcuts.brief_training,
            rng=rng,
        )
        try_random = partial(trial, random.layer.with_first_neurons(trial_size))
        pool, random_errors = threads(call, [learn, try_random])
        boxes = pool.boxes(rows[:n_training], trial_size, trial_rng)
        errors_at_size = [random_errors]

        if shortcuts.sizes:  # Most tables get the small layer, whose trials cost little.
            # Training is brief if sparse terms follow. Without those, all mixes are tried, so that
            # the layer does not stay small only because boxes do not suit the table.
            mixes = _MIXES[:1] if shortcuts.brief_training else _MIXES
            layers = [pool.build(mix, boxes, trial_size, rng).layer for mix in mixes]
            layers.append(pool.build(_DEFAULT_MIX, boxes, _SMALL, rng).layer)
            *mix_errors, small_errors = threads(trial, layers)
            errors_at_size += mix_errors
            gain = small_errors.sum() / min(errors.sum() for errors in errors_at_size)
            # The comparison is negated so that a gain of NaN allows every size.
            size = max(count for count, min_gain in shortcuts.sizes if not gain < min_gain)
            if size > trial_size:  # That takes a larger network and more boxes.
                return adapt(random, sample, classes, seed, Shortcuts(float32=shortcuts.float32))
            if size < trial_size:
                trial_size = size
                errors_at_size = [trial(random.layer.with_first_neurons(size)), small_errors]

        layers = [pool.build(mix, boxes, trial_size, rng).layer for mix in _MIXES]
        trials = [partial(trial, layer) for layer in layers[len(errors_at_size) - 1 :]]
        # The boxes of the final layer may learn from the validation rows too.
        grow_final = partial(pool.boxes, rows, min(size, _LARGE), final_rng)
        final_boxes, *further_errors = threads(call, [grow_final, *trials])
        errors = np.array(errors_at_size + further_errors)
        winner = _best_trial(errors)
        least_error = errors[winner].sum()
        if winner:
            mix = _MIXES[winner - 1]
            best = pool.build(mix, final_boxes, size, rng)
            best = replace(best, shaping_rows=ShapingRows.of(sample, seed))
            is_costly = (
                best.layer.n_linear > MAX_DENSE_INPUTS and not best.layer.inputs.keeps_sparse
            )
            if shortcuts.no_linear and is_costly:
                residuals = _trial_residuals(layers[winner - 1], rows, n_training)
                linear = has_linear_signal(best.layer.inputs(rows.X), rows.y, residuals)
                best = replace(best, layer=replace(best.layer, linear=linear))
        else:
            best = replace(random, layer=random.layer.with_first_neurons(size))

    total_squares = validation.weights @ np.vecdot(validation.y, validation.y)
    if shortcuts.float32 and least_error > _MIN_NOISE_FOR_FLOAT32 * total_squares:
        return replace(best, layer=replace(best.layer, dtype="float32"))
    return best


def standardised_targets(block: Block, classes: Classes | None) -> Block:
    """Return the block with standardised targets or class codes, and with weights of at most 1.

    Both are rounded to float32, since their last digits depend on how the table was cut into
    blocks. If the block has a ``working_target``, that takes the place of its target.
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
    """Return each validation row's weighted squared error, at the ridge penalty that suits them."""
    residuals = _trial_residuals(layer, rows, n_training)
    return rows.weights[n_training:] * np.vecdot(residuals, residuals)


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
        residuals = residuals_at(alpha_index)
        return np.sum(validation.weights * np.vecdot(residuals, residuals))

    # The search walks downhill from the middle of the grid, in long steps and then in short ones.
    # Those few Cholesky factorisations cost less than one eigendecomposition.
    best = len(_TRIAL_ALPHAS) // 2
    for step in _LONG_ALPHA_STEP, -_LONG_ALPHA_STEP, 1, -1:
        while 0 <= best + step < len(_TRIAL_ALPHAS):
            if error_at(best + step) > error_at(best):
                break
            best += step
    return residuals_at(best)


def _best_trial(errors: Floats) -> int:
    """Return the index of the winner, given ``errors`` of shape (n_trials, n_validation_rows).

    Trial 0 is the random layer's, and the others are those of `_MIXES`. The default mix gives way
    only to one whose gain over it is more than the standard error of that gain.
    """
    gains = errors[1] - errors[1:]
    sure_gains = gains.mean(axis=1) - gains.std(axis=1) / np.sqrt(errors.shape[1])
    best_mix = 1 + int(sure_gains.argmax())
    return best_mix if errors[best_mix].sum() < errors[0].sum() else 0


@dataclass(frozen=True)
class _NeuronPool:
    """What was learned from the network, from which a layer of any mix and size can be built.

    Attributes
    ----------
    template
        The random layer, whose standardisation and linear columns the new layers share.
    warp
        The warp of the inputs that the neurons read, the most relevant first.
    trained
        The network's neurons, the most important first.
    directions : array of shape (n_inputs, n_inputs)
        A square root of the covariance with which gradient ReLU neurons' weights are drawn.
    U : array of shape (n_rows, n_inputs)
        Some rows after the warp, to which those neurons are scaled.
    """

    template: Layer
    warp: Warp
    trained: Neurons
    directions: Floats
    U: Floats

    @classmethod
    def learn(
        cls,
        template: Layer,
        rows: Block,
        *,
        n_training: int,
        layer_size: int,
        is_classifier: bool,
        brief_training: bool,
        rng: np.random.Generator,
    ) -> "_NeuronPool":
        """Train a network on the rows, and return the pool for layers of up to ``layer_size``."""
        Z = template.inputs(rows.X)
        warp = Warp.fit(Z[:SAMPLE_ROWS], screened_inputs(Z, rows.y, template.inputs.for_neurons))
        U = warp(Z).astype(np.float32)
        min_neurons = _MIN_BRIEF_NETWORK_NEURONS if brief_training else _MIN_NETWORK_NEURONS
        n_neurons = max(layer_size // _LAYER_NEURONS_PER_NETWORK_NEURON, min_neurons)
        n_steps = max(n_training // _ROWS_PER_STEP, _MIN_STEPS)
        network = train_network(
            U,
            rows.y,
            rows.weights,
            n_training=n_training,
            n_neurons=min(n_neurons, _MAX_NETWORK_NEURONS),
            n_steps=min(n_steps, _MAX_BRIEF_STEPS if brief_training else _MAX_STEPS),
            is_classifier=is_classifier,
            rng=rng,
        )

        # An input's relevance is the root mean square of the network's gradient in it.
        U = U[:SAMPLE_ROWS]
        products = network.gradient_products(U)
        relevance = np.sqrt(np.diag(products).clip(0))
        min_relevance = _MIN_INPUT_RELEVANCE * relevance.max()
        # Boxes may find a use for inputs that the network ignores, so a few dozen always stay.
        n_kept = max(np.sum(relevance > min_relevance), _N_TREE_INPUTS)
        kept = np.argsort(-relevance, kind="stable")[:n_kept]
        is_relevant = relevance[kept] >= min_relevance
        U = U[:, kept]

        products = products[np.ix_(kept, kept)] * np.outer(is_relevant, is_relevant)
        variances, axes = np.linalg.eigh(products)
        # The second term serves a network that is constant, and makes all directions alike.
        min_variance = _MIN_DIRECTION_VARIANCE * variances[-1] + np.finfo(np.float32).tiny
        directions = np.sqrt(variances.clip(0) + min_variance)[:, None] * axes.T
        network = network._replace(input_weights=network.input_weights[kept] * is_relevant[:, None])
        return cls(template, warp[kept], _trained_neurons(network, U), directions, U.astype(float))

    def boxes(self, rows: Block, count: int, rng: np.random.Generator) -> list[Box]:
        """Return up to ``count`` boxes that are grown on these rows, the most useful first."""
        U = self.warp[:_N_TREE_INPUTS](self.template.inputs(rows.X))
        return list(islice(boosted_boxes(U, rows.y, rows.weights, rng), count))

    def build(self, mix: _Mix, boxes: list[Box], size: int, rng: np.random.Generator) -> Features:
        """Return a layer of ``size`` neurons, of which up to a third are trained ones."""
        trained = self.trained[np.arange(len(self.trained)) < size // 3]
        boxes = boxes[: round(mix.box_share * (size - len(trained)))]
        groups = [trained, *box_neurons(boxes, self.U.shape[1], mix.steepness)]
        n_gradient = size - len(trained) - len(boxes)
        if n_gradient:
            weights = rng.standard_normal((n_gradient, len(self.directions))) @ self.directions
            weights /= np.linalg.norm(weights, axis=1, keepdims=True)
            scaled = scale_neurons(self.U, weights, "relu", "auto", rng)
            # Halving brings the outputs' standard deviation near to `_RELU_DEVIATION`.
            groups.append(Neurons("relu", scaled.weights / 2, scaled.bias / 2))
        layer = replace(self.template, neurons=tuple(filter(len, groups)), warp=self.warp)
        counts = {
            "trained relu": len(trained),
            mix.box_name: len(boxes),
            "gradient relu": n_gradient,
        }
        kinds = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        return Features(layer, f"adaptive ({kinds})")


def _trained_neurons(network: Network, U: Floats) -> Neurons:
    """Return the network's neurons that affect its output on the rows U, the strongest first."""
    deviations = network.hidden(U).std(axis=0).astype(float)
    effects = deviations * np.linalg.norm(network.output_weights, axis=1)
    n_kept = np.sum(effects > _MIN_NEURON_EFFECT * effects.max())
    kept = np.argsort(-effects, kind="stable")[:n_kept]
    factors = _RELU_DEVIATION / deviations[kept]
    weights = factors[:, None] * network.input_weights.T[kept]
    return Neurons("relu", weights, factors * network.bias[kept])
