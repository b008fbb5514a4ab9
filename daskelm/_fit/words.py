"""Fitting and updating word neurons, on a bounded sample of a table's texts.

A *word neuron* is a TF-IDF feature of one word or pair of words. The model's *terms*, such as its
hidden layer, are fitted afterwards. The *scan* is the fit's first pass, which samples the rows as
the table's ``examples``. A `Block` is some rows in memory. `Cells` are one column,
dictionary-encoded: ``spellings`` are its distinct texts, and ``rows`` has each row's index into
those.

Each column of free text or of names gets a vocabulary and a ridge regression on it, whose
predictions are its *scores*. It keeps them only if their out-of-fold scores explain what a small
ELM of the other columns leaves. The scores then join the table as further columns; see
`daskelm._data.columns.word_neurons`.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg

from daskelm._data.columns.encoders import Category, Text
from daskelm._data.columns.targets import Classes, class_codes
from daskelm._data.columns.word_neurons import WordNeurons, folds_of
from daskelm._data.offsets import with_base, without_base
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import mix
from daskelm._data.rows.progress import note
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import on_threads, one_core
from daskelm._data.scan.sample import Sample
from daskelm._data.split.splitters import N_FOLDS
from daskelm._data.table import VALIDATION_ROWS, TrainingTable
from daskelm._data.text.cells import Cells
from daskelm._data.text.words import Vocabulary, are_phrases
from daskelm._fit.plan import MAX_OUTPUTS
from daskelm._math.arrays import Bools, Floats
from daskelm._math.losses.base import Loss
from daskelm._model.model import Model
from daskelm._model.support import column_ranges
from daskelm._terms.dense.builders import RandomBuilder
from daskelm._terms.dense.stage import TRIAL_LAYER
from daskelm._terms.dense.working_targets import MAX_TRIAL_INPUTS
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, is_sure_gain

_MAX_SAMPLE_ROWS = 300_000
_MAX_SAMPLE_BYTES = 2**26  # of text
_MAX_UPDATE_ROWS = 50_000
_MAX_FEATURES = 2**18
_MAX_WEIGHTS = 2**22  # Many outputs get fewer features.
_PENALTIES = 4.0 ** np.arange(-1, 3)  # on the summed error, for features of unit length
_TOLERANCE = 1e-2  # on the gradient, relative to the first; a closer solution predicts no better
_MAX_STEPS = 60
_TAIL, _ROBUST_TAIL = 0.001, 0.05  # The targets are clipped at these quantiles.
_MIN_ROWS = 50
# A category is tried as words too if it has so many levels, each with at most so many rows on
# average.
_MIN_NAMES = 40
_MAX_ROWS_PER_NAME = 100
_TRIAL_PENALTY = 10  # on the summed error of the small layer that tries whether a text helps


def with_words(table: TrainingTable, loss: Loss, seed: int, cuts: Floats | None) -> TrainingTable:
    """Return the table with a column of scores for each output and each text that helps.

    In a forecast, backtests begin at the times ``cuts``. A row after one of those is scored by
    what the rows before it taught.
    """
    candidates = _candidates(table)
    if not candidates or table.n_outputs > MAX_OUTPUTS:
        return table
    # The scan's sample serves, unless free text could use more rows. Bytes limit their number too.
    sample = table.examples.block
    has_free_text = any(isinstance(table.columns[column], Text) for column in candidates)
    sample = replace(sample, X=sample.X.iloc[:, candidates])
    cells = (Cells.of(texts) for _, texts in sample.X.items())
    n_bytes = sum(np.asarray(pc.binary_length(each.spellings))[each.rows].sum() for each in cells)
    n_rows = min(_MAX_SAMPLE_ROWS, int(_MAX_SAMPLE_BYTES * len(sample) / max(n_bytes, 1)))
    if has_free_text and len(sample) < min(n_rows, table.n_rows or 0):
        sample = _text_sample(table.rows, candidates, n_rows, seed)
    sample = _with_working_targets(sample[:n_rows], table.classes, loss)
    is_early = np.ones(len(sample), bool) if cuts is None else sample.time < cuts[0]
    if is_early.sum() < _MIN_ROWS:
        return table
    note(f"Reading the words of {len(sample):,} rows")

    def fit_column(place: int) -> WordNeurons | None:
        cells = Cells.of(sample.X.iloc[:, place])
        return _fit(candidates[place], cells, sample, cuts, loss, table.repeats.many_copies)

    fitted = on_threads(fit_column, range(len(candidates)))
    return table.with_words(_helpful(table, list(filter(None, fitted)), loss, seed))


def _candidates(table: TrainingTable) -> list[int]:
    """Return the columns of free text, and those of names that are rare and have several words."""
    n_rows, candidates = table.n_rows or 0, []
    for column, encoder in sorted(table.columns.encoders.items()):
        if isinstance(encoder, Text) and encoder.has_words:
            candidates.append(column)
        elif (
            isinstance(encoder, Category)
            and encoder.matching != "text"  # Only declared categories match by exact text.
            and column < table.columns.n_given  # Later columns are derived from the user's.
        ):
            # Levels that were too rare to keep are counted as one for each of their rows.
            n_levels = len(encoder.levels) + encoder.dropped_share * n_rows
            are_rare = n_levels >= max(_MIN_NAMES, n_rows / _MAX_ROWS_PER_NAME)
            if are_rare and are_phrases(Cells.of(table.examples.X.iloc[:, column]).spellings):
                candidates.append(column)
    return candidates


def _text_sample(rows: Rows, columns: list[int], n_rows: int, seed: int) -> Block:
    """Return random rows, with only these columns of X, by one pass."""
    return replace(rows, saving="never").reduce("words", _sample_block, columns, n_rows, seed).block


def _sample_block(block: Block, columns: list[int], n_rows: int, seed: int) -> Sample | None:
    block = replace(block, X=block.X.iloc[:, columns], position=block.positions).weighted()
    if not len(block):
        return None
    return Sample.of(n_rows, mix(block.position.astype(np.uint64), seed), block)


def _with_working_targets(rows: Block, classes: Classes | None, loss: Loss) -> Block:
    """Return the rows with classes coded as -1 and 1, or with targets less their offsets."""
    return class_codes(rows, classes) if classes else without_base(with_base(rows), loss)


def _fit(
    column: int, cells: Cells, sample: Block, cuts: Floats | None, loss: Loss, by_text: bool
) -> WordNeurons | None:
    """Return a column's word neurons, with the penalty that suits one fold best.

    For each of the ``cuts``, which are times, the folds' weights are solved on the rows before it.
    With ``by_text``, equal texts share a fold. The result is ``None`` if the column has no words,
    or if its rows before the first cut all lie in one fold.
    """
    known_rows = np.ones((1, len(sample)), bool) if cuts is None else sample.time < cuts[:, None]
    is_early = known_rows[0]
    texts = cells.spellings.take(cells.rows)
    vocabulary = Vocabulary.of(texts, min(_MAX_FEATURES, _MAX_WEIGHTS // sample.y.shape[1]))
    folds = folds_of(sample, cells, by_text, N_FOLDS)
    if not len(vocabulary) or len(np.unique(folds[is_early])) < 2:
        return None
    features, row_weights = vocabulary.features(texts), sample.weights / sample.weights.mean()
    tail = _ROBUST_TAIL if loss.robust else _TAIL
    low, high = np.quantile(sample.y, [tail, 1 - tail], axis=0, method="nearest")
    # A rare class must not be clipped away.
    target_range = np.where(low < high, [low, high], column_ranges(sample.y))
    y = sample.y.clip(*target_range)

    def centred(is_known: Bools) -> Floats:
        """Return the targets less their mean over some rows.

        Common words would take up any other centre, and shift one cut's scores against another's.
        """
        return y - np.average(y, axis=0, weights=row_weights * is_known)

    held_out, early_y = is_early & (folds == folds[is_early][0]), centred(is_early)

    def held_out_error(penalty: float) -> float:
        weights = _ridge(features, early_y, row_weights * (is_early & ~held_out), penalty)
        errors = features[held_out] @ weights - early_y[held_out]
        return np.sum(row_weights[held_out] @ errors**2)

    def without_fold(is_known: Bools, fold: int) -> Floats:
        is_used = is_known & (folds != fold)
        return _ridge(features, centred(is_known), row_weights * is_used, penalty)

    penalty = _PENALTIES[np.argmin(on_threads(held_out_error, _PENALTIES.tolist()))]
    fold_weights = [
        on_threads(partial(without_fold, is_known), range(N_FOLDS)) for is_known in known_rows
    ]
    centre = np.average(y, axis=0, weights=row_weights)
    return WordNeurons(
        column,
        vocabulary,
        weights=_ridge(features, y - centre, row_weights, penalty),
        target_range=target_range,
        centre=centre,
        precision=penalty + row_weights @ features.power(2),  # This is the Hessian's diagonal.
        fold_weights=np.array(fold_weights),
        cuts=cuts,
        folds_by_text=by_text,
        unit_weight=float(sample.weights.mean()),
    )


def _ridge(
    features: sp.csr_array, y: Floats, row_weights: Floats, penalty: Floats | float
) -> Floats:
    """Return ridge weights of shape (n_features, n_outputs), by conjugate gradients.

    The ``penalty`` is one number, or a column with one for each feature.
    """
    gradient = features.T @ (row_weights[:, None] * y)

    def hessian_times(flat: Floats) -> Floats:
        weights = flat.reshape(gradient.shape)
        products = features.T @ (row_weights[:, None] * (features @ weights))
        return np.ravel(products + penalty * weights)

    hessian = LinearOperator((gradient.size, gradient.size), hessian_times, dtype=float)
    with one_core():
        flat, _ = cg(hessian, gradient.ravel(), rtol=_TOLERANCE, maxiter=_MAX_STEPS)
    return flat.reshape(gradient.shape)


def _helpful(
    table: TrainingTable, candidates: list[WordNeurons], loss: Loss, seed: int
) -> tuple[WordNeurons, ...]:
    """Return the candidates whose scores significantly reduce the residuals of a small ELM."""
    if not candidates:
        return ()
    rows = _with_working_targets(table.examples.block[:VALIDATION_ROWS], table.classes, loss)
    columns = replace(table.columns, monotone={})
    layer = RandomBuilder(TRIAL_LAYER, seed).build(table.scan, columns, None).layer
    layer = replace(layer, linear=layer.n_linear <= MAX_TRIAL_INPUTS)
    roots = np.sqrt(rows.weights / rows.weights.mean())[:, None]

    def centred(values: Floats) -> Floats:
        return roots * (values - np.average(values, axis=0, weights=rows.weights))

    H = centred(layer(table.numeric_examples.X[:VALIDATION_ROWS]).toarray())
    with one_core():  # This matrix turns any targets into their ridge coefficients.
        to_coef = np.linalg.inv(H.T @ H + _TRIAL_PENALTY * np.eye(layer.width)) @ H.T
    leverages = np.vecdot(H, to_coef.T)[:, None]

    def left_by_layer(values: Floats) -> Floats:
        """Return the leave-one-out residuals of ridge on the layer."""
        values = centred(values)
        return (values - H @ (to_coef @ values)) / (1 - leverages)

    residuals = left_by_layer(rows.y.clip(*candidates[0].target_range))

    def helps(words: WordNeurons) -> bool:
        """Return whether the slope of the residuals on the scores is surely above zero."""
        scores = left_by_layer(words.scores(rows.X.iloc[:, words.column], rows))
        return is_sure_gain(np.vecdot(scores, residuals), SURE_GAIN_AMONG_MANY)

    return tuple(filter(helps, candidates))


def with_updated_words(model: Model, rows: Rows, seed: int) -> Model:
    """Return the model with its words' weights solved on new rows, with the old as their prior."""
    columns = model.columns
    if not columns.words or columns.words[0].n_outputs != model.n_outputs:
        return model  # Once an update has added a class, the words keep scoring the earlier ones.
    sample = _text_sample(
        rows.numbered(), [words.column for words in columns.words], _MAX_UPDATE_ROWS, seed
    )
    sample = _with_working_targets(sample, model.classes, model.loss)
    updated = []
    for words, (_, texts) in zip(columns.words, sample.X.items(), strict=True):
        assert words.precision is not None
        row_weights = sample.weights / words.unit_weight
        cells = Cells.of(texts)
        features = words.vocabulary.features(cells.spellings)[cells.rows]
        residuals = sample.y.clip(*words.target_range) - features @ words.weights
        # What all new rows have in common is for the terms to learn.
        residuals -= np.average(residuals, axis=0, weights=row_weights)
        change = _ridge(features, residuals, row_weights, words.precision[:, None])
        precision = words.precision + row_weights @ features.power(2)
        updated.append(replace(words, weights=words.weights + change, precision=precision))
    return model.with_columns(replace(columns, words=tuple(updated)))
