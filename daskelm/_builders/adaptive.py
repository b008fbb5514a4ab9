"""A hidden layer shaped to the target, from the scan's sample alone.

There are three kinds of neuron. A small network gives trained ReLU neurons, and shows which inputs
and directions matter; random ReLU neurons are then drawn along those directions; and boosted trees
give box neurons for local effects. A few mixes of them compete with the random layer.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from daskelm._arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._builders.boxes import Box, box_neurons, grow_boxes
from daskelm._builders.network import Network, train_network
from daskelm._builders.random_neurons import scale_neurons
from daskelm._columns.sample import Sample
from daskelm._columns.scan import SAMPLE_ROWS
from daskelm._columns.targets import Classes, class_codes
from daskelm._layer.features import Features
from daskelm._layer.groups import Neurons
from daskelm._layer.layer import Layer
from daskelm._layer.warp import Warp
from daskelm._readout.spectrum import by_cholesky
from daskelm._readout.summaries import Gram
from daskelm._rows.block import Block
from daskelm._rows.runtime import local_threads, one_core
from daskelm._validation.roles import n_tuning
from daskelm._validation.shaping_rows import ShapingRows

ADAPTIVE_ROWS = 50_000
_FEWEST_ROWS = 200  # with fewer, a trial could not tell the mixes apart
_MOST_INPUTS, _MOST_TREE_INPUTS = 1024, 40
_TRIAL_NEURONS = 1000
_FEWEST_STEPS, _MOST_STEPS = 400, 4000  # between them, a step per four rows, which is 64 epochs
_BRIEF_STEPS, _BRIEF_WIDTH = 1000, 128

# Each size costs several times as much as the last. It is taken if the first one's squared error is
# more than its ratio to the second's: a layer that gains little from 60 to 250 neurons gains less
# from there on. Tiles make up for most of what a smaller layer misses.
_SMALL, _MEDIUM = 60, 250
SIZES_ALONE = (_SMALL, 0.0), (_MEDIUM, 1.01), (1000, 1.08)
SIZES_WITH_TILES = (_SMALL, 0.0), (_MEDIUM, 1.03), (1000, 1.3)
_ALPHAS, _FIRST_ALPHA = np.logspace(-7, 1, 25), 12
_NOISY = 0.01  # an unexplained share of the variance beside which float32's rounding is nothing
_SPREAD = 0.3  # of a ReLU neuron's output: about a box's, so that one penalty suits both


class _Mix(NamedTuple):
    """The share of boxes among the neurons that are not trained, and how steep their faces are."""

    boxes: float
    steepness: float = 5.0


class Shortcuts(NamedTuple):
    """What a layer may give up for speed, where the sample shows no loss by it."""

    sizes: tuple[tuple[int, float], ...] = ()  # to choose among, with the ratio that each needs
    float32: bool = False
    brief: bool = False  # whether the network is wide and briefly trained, which suits a start


# The first is the all-rounder. Another must beat it clearly.
_MIXES = (_Mix(0.6), _Mix(0.0), _Mix(1.0), _Mix(0.6, steepness=100.0))


def adapt(
    drawn: Features, sample: Sample, classes: Classes | None, seed: int, shortcuts: Shortcuts
) -> Features:
    """Return the best layer, which may be the one ``drawn``, and is no larger."""
    block = drawn.columns.read(standardised_targets(sample.block, classes).weighted())
    n_train = len(block) - n_tuning(len(block))
    varies = drawn.layer.inputs.for_neurons.any() and block.y.any()
    if len(block) < _FEWEST_ROWS or not varies or not block.weights[n_train:].any():
        return drawn
    rng, n_neurons = np.random.default_rng(seed), drawn.layer.n_neurons
    # Training amplifies the rounding in which BLAS threads differ.
    with one_core(), ThreadPoolExecutor(local_threads()) as threads:

        def errors(layers: list[Layer]) -> Floats:
            return np.array(list(threads.map(lambda x: held_out_errors(x, block, n_train), layers)))

        size = min(n_neurons, _MEDIUM if shortcuts.sizes else _TRIAL_NEURONS)
        most = size if shortcuts.sizes else n_neurons
        # Whatever runs beside something else has its own stream of random numbers.
        streams, plain = rng.spawn(2), drawn.layer.keeping(np.arange(n_neurons) < size)
        first = threads.submit(held_out_errors, plain, block, n_train)
        pool = _NeuronPool.of(
            drawn.layer, most, block, n_train, classes is not None, shortcuts.brief, rng
        )
        final = threads.submit(pool.boxes, block, min(most, _TRIAL_NEURONS), streams[0])
        boxes = pool.boxes(block[:n_train], size, streams[1])
        found = np.vstack(
            [first.result(), errors([pool.layer(mix, boxes, size, rng)[0] for mix in _MIXES])]
        )
        winner = _winner(found)
        mix = _MIXES[max(winner - 1, 0)]
        if shortcuts.sizes:
            smaller = errors([pool.layer(mix, boxes, _SMALL, rng)[0]]).sum()
            ratio = smaller / found[winner].sum()
            n_neurons = max(count for count, needed in shortcuts.sizes if not ratio < needed)
            if n_neurons > most:
                return adapt(drawn, sample, classes, seed, Shortcuts(float32=shortcuts.float32))
        variance = block.weights[n_train:] @ np.vecdot(block.y[n_train:], block.y[n_train:])
        noisy = found[winner].sum() > _NOISY * variance
        dtype = "float32" if shortcuts.float32 and noisy else drawn.layer.dtype
        if not winner:
            layer = drawn.layer.keeping(np.arange(drawn.layer.n_neurons) < n_neurons)
            return replace(drawn, layer=replace(layer, dtype=dtype))
        layer, recipe = pool.layer(mix, final.result(), n_neurons, rng)
    return Features(replace(layer, dtype=dtype), recipe, ShapingRows.of(sample.block, seed))


def standardised_targets(block: Block, classes: Classes | None) -> Block:
    """With targets and weights of ordinary size, rounded so that no chunking changes them."""
    if classes is not None:
        block = class_codes(block, classes)
    elif len(block):
        y = block.extra.get("aim", block.y)
        deviation = y.std(axis=0)
        block = replace(block, y=(y - y.mean(axis=0)) / np.where(deviation, deviation, 1))
    weight = (block.weights / (block.weights.max(initial=0) or 1)).astype(np.float32)
    return replace(block, y=block.y.astype(np.float32), sample_weight=weight.astype(float))


@dataclass(frozen=True)
class _NeuronPool:
    """What the network has taught, from which layers of any mix and size are made."""

    template: Layer
    warp: Warp  # of the relevant inputs, the most relevant first
    trained: Neurons
    directions: Floats
    U: Floats  # some warped rows

    @classmethod
    def of(
        cls,
        layer: Layer,
        n_neurons: int,
        block: Block,
        n_train: int,
        classes: bool,
        brief: bool,
        rng: np.random.Generator,
    ) -> "_NeuronPool":
        Z = layer.inputs(block.X)
        warp = Warp.fit(Z[:SAMPLE_ROWS], _screened(Z, block.y, layer.inputs.for_neurons))
        U = warp(Z).astype(np.float32)
        width = int(np.clip(n_neurons // 4, _BRIEF_WIDTH if brief else 64, 512))
        n_steps = int(np.clip(n_train // 4, _FEWEST_STEPS, _BRIEF_STEPS if brief else _MOST_STEPS))
        network = train_network(U, block.y, block.weights, n_train, width, n_steps, classes, rng)
        U = U[:SAMPLE_ROWS]
        products = network.gradient_products(U)
        relevance = np.sqrt(np.diag(products).clip(0))
        kept = np.argsort(-relevance, kind="stable")
        # Boxes may find a use for inputs that the network ignores, so a few dozen always stay.
        kept = kept[: max(int(np.sum(relevance > 0.02 * relevance.max())), _MOST_TREE_INPUTS)]
        strong = relevance[kept] >= 0.02 * relevance.max()
        values, axes = np.linalg.eigh(products[np.ix_(kept, kept)] * np.outer(strong, strong))
        directions = np.sqrt(values.clip(0) + 1e-12 * values[-1] + 1e-30)[:, None] * axes.T
        network = replace(network, first=network.first[kept] * strong[:, None])
        return cls(
            layer, warp[kept], _trained(network, U[:, kept]), directions, U[:, kept].astype(float)
        )

    def boxes(self, block: Block, count: int, rng: np.random.Generator) -> list[Box]:
        U = self.warp[self._tree_inputs](self.template.inputs(block.X)).astype(np.float32)
        return grow_boxes(U, block.y, block.weights, count, rng)

    def layer(
        self, mix: _Mix, boxes: list[Box], size: int, rng: np.random.Generator
    ) -> tuple[Layer, str]:
        """A layer of ``size`` neurons, and its description."""
        trained = self.trained[np.arange(len(self.trained)) < size // 3]
        boxes = boxes[: round(mix.boxes * (size - len(trained)))]
        groups = [trained, *box_neurons(boxes, self._tree_inputs, self.U.shape[1], mix.steepness)]
        if n_random := size - len(trained) - len(boxes):
            weights = rng.standard_normal((n_random, len(self.directions))) @ self.directions
            weights /= np.linalg.norm(weights, axis=1, keepdims=True)
            drawn = scale_neurons(self.U, weights, "relu", "auto", rng)
            groups.append(Neurons("relu", drawn.weights / 2, drawn.bias / 2))
        kind = "sharp box" if mix.steepness > 10 else "soft box"
        counts = {"trained relu": len(trained), kind: len(boxes), "gradient relu": n_random}
        recipe = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        return replace(
            self.template, neurons=tuple(filter(len, groups)), warp=self.warp
        ), f"adaptive ({recipe})"

    @property
    def _tree_inputs(self) -> Ints:
        return np.arange(min(self.U.shape[1], _MOST_TREE_INPUTS))


def _screened(Z: Matrix, Y: Floats, usable: Bools) -> Ints:
    """The usable inputs; if there are very many, those most correlated with the target."""
    inputs = np.flatnonzero(usable)
    if len(inputs) > _MOST_INPUTS:
        strength = np.linalg.norm(dense(Z.T @ (Y - Y.mean(axis=0, dtype=float)))[inputs], axis=1)
        inputs = np.sort(
            inputs[np.argsort(-strength.astype(np.float32), kind="stable")[:_MOST_INPUTS]]
        )
    return inputs


def _trained(network: Network, U: Floats) -> Neurons:
    """The network's live neurons, strongest first."""
    spread = network.hidden(U).std(axis=0).astype(float)
    strength = spread * np.linalg.norm(network.second, axis=1)
    order = np.argsort(-strength, kind="stable")[: np.sum(strength > 0.01 * strength.max())]
    scale = _SPREAD / spread[order]
    return Neurons("relu", scale[:, None] * network.first.T[order], scale * network.bias[order])


def held_out_errors(layer: Layer, block: Block, n_train: int) -> Floats:
    """Each held-out row's weighted squared error, under the ridge read-out that suits them best."""
    layer = replace(layer, dtype="float32", linear=layer.linear and layer.n_linear <= _MOST_INPUTS)
    gram, held = Gram.of(block[: min(n_train, 20_000)], layer), block[n_train:]
    H = layer(held.X).toarray()

    @cache
    def errors(index: int) -> Floats:
        solved = by_cholesky(gram, _ALPHAS[index])
        if solved is None:
            return np.full(len(held), np.inf)
        residuals = H @ solved[0].T.astype(H.dtype) + solved[1] - held.y
        return held.weights * np.vecdot(residuals, residuals)

    # Downhill in long steps and then short ones: a few Cholesky factors cost less than a spectrum.
    best = _FIRST_ALPHA
    for step in 3, -3, 1, -1:
        while (
            0 <= best + step < len(_ALPHAS) and not errors(best + step).sum() > errors(best).sum()
        ):
            best += step
    return errors(best)


def _winner(errors: Floats) -> int:
    """Pick among the random layer (row 0) and the mixes, by their errors on the same rows."""
    gains = errors[1] - errors[1:]
    assured = gains.mean(axis=1) - gains.std(axis=1) / np.sqrt(errors.shape[1])
    best = 1 + int(assured.argmax())
    return best if errors[best].sum() < errors[0].sum() else 0
