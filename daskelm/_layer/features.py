"""From a scan to a hidden layer."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from daskelm._columns.columns import Columns, find, select, to_numbers
from daskelm._columns.encoder import Category, Encoder
from daskelm._columns.scan import Scan
from daskelm._columns.tally import Tally
from daskelm._layer.layer import Layer
from daskelm._layer.neurons import draw_neurons
from daskelm._layer.options import LayerOptions
from daskelm._layer.warp import Warp, heavy_tailed
from daskelm._rows.rows import Rows
from daskelm._validation.shaping_rows import ShapingRows

MOST_INDICATORS = 100
_MOST_WARPED = 250  # inputs; on wider tables warping cost time and gained nothing
_FEWEST_ROWS = 5  # for a level to get an indicator of its own


@dataclass(frozen=True)
class Features:
    """A fitted layer with the columns it reads. ``recipe`` says in words how it was drawn."""

    columns: Columns
    layer: Layer
    recipe: str
    shaping_rows: ShapingRows | None = None  # the rows whose targets shaped it

    def read(self, rows: Rows) -> Rows:
        """Have ``rows`` yield numeric matrices with this layer's columns."""
        return self.matched(rows).apply(to_numbers, self.columns)

    def matched(self, rows: Rows) -> Rows:
        names = self.columns.names
        if names is not None and rows.names is not None and rows.names != names:
            rows = rows.apply(select, find(names, rows.names, "X"))
            return replace(rows, names=names, n_columns=len(names))
        return rows

    @cached_property
    def input_names(self) -> list[tuple[int, str]]:
        """For each standardised input, its column and what to append to that column's name."""
        encoder = self.layer.encoder
        names = [(column, "") for column in encoder.numeric.tolist()]
        names += [(column, " missing") for column in encoder.gaps.tolist()]
        for category in encoder.categories:
            levels = [f"={x}" if x else " missing" for x in self.columns.levels[category.column]]
            names += [(category.column, x) for x in [*levels, " other"][: len(category.shares)]]
        return names


def unfitted_columns(rows: Rows, options: LayerOptions) -> Columns:
    if rows.names is not None:
        find((), rows.names, "X")  # refuses repeated names
    return Columns(rows.names, rows.n_columns, {}, {}, options.missing == "impute")


def _fit_columns(found: Scan, columns: Columns, options: LayerOptions) -> tuple[Columns, Encoder]:
    """Decide what each column is, and how it becomes standardised inputs."""
    assert found.moments is not None and found.inputs is not None and found.tallies is not None
    kinds, levels, categories = {}, {}, []
    for column, tally in enumerate(found.tallies.items):
        if (kind := tally.kind()) != "number":
            kinds[column] = kind
        if kind == "category":
            levels[column], category = _indicators(column, tally, found.n_rows)
            categories.append(category)
    encoder = Encoder.fit(
        found.moments,
        found.n_rows,
        categories,
        sparse=sp.issparse(found.inputs.X),
        margin=0.5 if _guarded(options) else None,
        coarse=options.weights == "adaptive",
    )
    return replace(columns, kinds=kinds, levels=levels), encoder


def random_features(found: Scan, columns: Columns, options: LayerOptions, seed: int) -> Features:
    assert found.inputs is not None
    columns, encoder = _fit_columns(found, columns, options)
    Z, varies = encoder(found.inputs.X), encoder.gain > 0
    scheme, warp = options.weights, None
    if scheme in ("auto", "adaptive"):
        # Sparsest first would spend a wide table's neurons on single inputs.
        wide = varies.sum() > max(250, options.n_neurons / 4)
        scheme = "triples" if wide else "ternary"
    if _guarded(options) and encoder.width <= _MOST_WARPED:
        bent = heavy_tailed(Z) & (np.arange(encoder.width) < len(encoder.numeric))
        warp = Warp.fit(Z, np.arange(encoder.width), bent) if bent.any() else None
    rng, kind = np.random.default_rng(seed), options.activation
    neurons = draw_neurons(
        warp(Z) if warp else Z, varies, options.n_neurons, scheme, kind, options.scale, rng
    )
    recipe = (
        "rbf" if kind == "rbf" else f"{scheme.replace('triples', 'three-input ternary')} {kind}"
    )
    layer = Layer(encoder, (neurons,), bool(options.include_linear), options.precision, warp)
    return Features(columns, layer, recipe + " on inputs with tamed tails" * bool(warp))


def _guarded(options: LayerOptions) -> bool:
    """Whether to tame tails and far-out inputs. Explicit settings keep the papers' meaning."""
    return options.weights in ("auto", "adaptive") and options.scale == "auto"


def _indicators(column: int, tally: Tally, n_rows: int) -> tuple[tuple[str, ...], Category]:
    """Give the commonest levels an indicator each, and pool the rest."""
    least = np.clip(n_rows // 20, 1, _FEWEST_ROWS)
    common = [level for level in tally.levels(n_rows) if level.rows >= least][:MOST_INDICATORS]
    counts = [level.rows for level in common]
    if rest := n_rows - sum(counts):
        counts.append(rest)
    category = Category(
        column, np.array([level.code for level in common]), np.array(counts) / n_rows
    )
    return tuple(level.text for level in common), category
