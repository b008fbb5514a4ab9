"""Fitting and updating word neurons, on a bounded sample of a table's texts.

A *word neuron* is a TF-IDF feature of one word or pair of words. The model's *terms*, such as its
hidden layer, are fitted afterwards. The *scan* is the fit's first pass, which samples the rows as
the table's ``examples``. A `Block` is some rows in memory. `Cells` are one column,
dictionary-encoded: ``spellings`` are its distinct texts, and ``rows`` has each row's index into
those.

Each column of free text or of names gets a vocabulary and a ridge regression on it, whose
predictions are its *scores*. A small ELM of the other columns is fitted first, so that their effect
is no noise to the words. A column keeps its words only if their out-of-fold scores explain what
that ELM leaves. The scores then join the table as further columns; see
`daskelm._data.columns.word_neurons`.

In a sample of texts, ``incumbent`` holds what the rest of the model predicts for each row.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Category, Text
from daskelm._data.columns.moments import divide_or_zero
from daskelm._data.columns.targets import Classes, class_codes
from daskelm._data.columns.word_neurons import WordNeurons, folds_of, with_fold_keys
from daskelm._data.offsets import with_base, without_base
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import mix, uniform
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
from daskelm._terms.dense.hidden_layer import Scorer
from daskelm._terms.dense.trials import SmallELM
from daskelm._terms.rows import MAX_SAMPLE_ROWS
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, is_sure_gain

_MAX_SAMPLE_BYTES = 2**26  # of text
_MAX_UPDATE_ROWS = 50_000
_MAX_FEATURES = 2**18
_MAX_WEIGHTS = 2**22  # Many outputs get fewer features.
_PENALTIES = 4.0 ** np.arange(-1, 3)  # on the summed error, for features of unit length
_TOLERANCE = 1e-2  # on the gradient, relative to the first; a closer solution predicts no better
_MAX_STEPS = 60
_TAIL, _ROBUST_TAIL = 0.001, 0.05  # The targets are clipped at these quantiles.
_SMALL_STEP = 1e-3  # This share of an error is added to a prediction, to find a slope there.
_N_STRAY_SCORES = 3  # At either end of the scores, so few rows cannot pin the model down.
_MIN_ROWS = 50
# A category is tried as words too if it has so many levels, each with at most so many rows on
# average.
_MIN_NAMES = 40
_MAX_ROWS_PER_NAME = 100


def with_words(table: TrainingTable, loss: Loss, seed: int, cuts: Floats | None) -> TrainingTable:
    """Return the table with a column of scores for each output and each text that helps.

    In a forecast, backtests begin at the times ``cuts``. A row after one of those is scored by
    what the rows before it taught.
    """
    candidates = _candidates(table)
    if not candidates or table.n_outputs > MAX_OUTPUTS:
        return table
    rows = _with_working_targets(table.examples.block, table.classes, loss)
    rows = with_fold_keys(rows, table.numeric_examples.X)
    transform = loss.ridge_transform(rows.y, rows.weights)
    others = SmallELM(table, rows.weights[:VALIDATION_ROWS], seed)
    y = transform(rows.y[:VALIDATION_ROWS])
    y = y.clip(*_usual_range(y, loss))
    scorer, residuals = others.scorer(y), others.residuals(y)

    # The scan's sample serves, unless free text could use more rows. Bytes limit their number too.
    has_free_text = any(isinstance(table.columns[column], Text) for column in candidates)
    sample = replace(rows, X=rows.X.iloc[:, candidates])
    cells = (Cells.of(texts) for _, texts in sample.X.items())
    n_bytes = sum(np.asarray(pc.binary_length(each.spellings))[each.rows].sum() for each in cells)
    n_rows = min(MAX_SAMPLE_ROWS, int(_MAX_SAMPLE_BYTES * len(sample) / max(n_bytes, 1)))
    if has_free_text and len(sample) < min(n_rows, table.n_rows or 0):
        predict = partial(_with_predictions, scorer, table.columns)
        sample = _text_sample(table.rows, table.n_rows or 0, candidates, n_rows, seed, predict)
        sample = _with_working_targets(sample, table.classes, loss)
    else:
        predictions = scorer(table.numeric_examples.X)
        predictions[: len(y)] = y - residuals
        sample = replace(sample, incumbent=predictions)
    sample = replace(sample, y=transform(sample.y))[:n_rows]
    is_early = np.ones(len(sample), bool) if cuts is None else sample.time < cuts[0]
    if is_early.sum() < _MIN_ROWS:
        return table
    note(f"Reading the words of {len(sample):,} rows")
    # Targets of any size count alike. Classes have one size already.
    units = np.ones(y.shape[1]) if table.classes else np.where(y.std(axis=0), y.std(axis=0), 1)
    residuals = residuals / units

    def helpful_words(place: int) -> WordNeurons | None:
        """Return a column's words if the residuals surely rise with their scores."""
        column, cells = candidates[place], Cells.of(sample.X.iloc[:, place])
        words = _fit(column, cells, sample, units, cuts, loss, table.repeats.many_copies)
        if words is None:
            return None
        judged = rows[:VALIDATION_ROWS]
        scores = others.residuals(words.scores(judged.X.iloc[:, column], judged))
        gains = judged.weights * np.vecdot(scores, residuals)
        return words if is_sure_gain(gains, SURE_GAIN_AMONG_MANY) else None

    return table.with_words(tuple(filter(None, on_threads(helpful_words, range(len(candidates))))))


def _with_predictions(scorer: Scorer, columns: Columns, block: Block) -> Block:
    """Return the block with the scorer's predictions as its ``incumbent``, and with fold keys."""
    X = columns.read(block).X
    # The last digits depend on the block's size, and conjugate gradients would amplify them.
    return replace(with_fold_keys(block, X), incumbent=scorer(X).astype(np.float32).astype(float))


def _usual_range(y: Floats, loss: Loss) -> Floats:
    """Return the range of the targets without their tails, with shape (2, n_outputs)."""
    tail = _ROBUST_TAIL if loss.robust else _TAIL
    low, high = np.quantile(y, [tail, 1 - tail], axis=0, method="nearest")
    return np.where(low < high, [low, high], column_ranges(y))  # A rare class must stay.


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


def _text_sample(
    rows: Rows,
    n_weighted: int,
    columns: list[int],
    n_rows: int,
    seed: int,
    predict: Callable[[Block], Block],
) -> Block:
    """Return ``n_rows`` random rows of the ``n_weighted`` that have weight, by one pass.

    They have only these columns of X, and what ``predict`` adds to a block.
    """
    share = 2 * n_rows / n_weighted  # Twice the expected share is enough to choose from.
    shared = columns, n_rows, share, seed, predict
    return replace(rows, saving="never").reduce("words", _sample_block, *shared).block


def _sample_block(
    block: Block,
    columns: list[int],
    n_rows: int,
    share: float,
    seed: int,
    predict: Callable[[Block], Block],
) -> Sample | None:
    """Return a block's candidates for `_text_sample`, drawn from a ``share`` of its rows."""
    block = replace(block, position=block.positions).weighted()
    is_drawn = uniform(block.position, seed) <= share
    if not is_drawn.any():
        return None
    block = predict(block[is_drawn])
    block = replace(block, X=block.X.iloc[:, columns])
    return Sample.of(n_rows, mix(block.position.astype(np.uint64), seed), block)


def _with_working_targets(rows: Block, classes: Classes | None, loss: Loss) -> Block:
    """Return the rows with classes coded as -1 and 1, or with targets less their offsets."""
    return class_codes(rows, classes) if classes else without_base(with_base(rows), loss)


def _fit(
    column: int,
    cells: Cells,
    sample: Block,
    units: Floats,
    cuts: Floats | None,
    loss: Loss,
    by_content: bool,
) -> WordNeurons | None:
    """Return a column's word neurons, with the penalty that suits one fold best.

    The targets are divided by ``units``, of shape (n_outputs,). For each of the ``cuts``, which are
    times, the folds' weights are solved on the rows before it. With ``by_content``, equal rows
    share a fold. The result is ``None`` if the column has no words, or if its rows before the first
    cut all lie in one fold.
    """
    known_rows = np.ones((1, len(sample)), bool) if cuts is None else sample.time < cuts[:, None]
    is_early = known_rows[0]
    texts = cells.spellings.take(cells.rows)
    vocabulary = Vocabulary.of(texts, min(_MAX_FEATURES, _MAX_WEIGHTS // sample.y.shape[1]))
    folds = folds_of(sample, cells, by_content, N_FOLDS)
    if not len(vocabulary) or len(np.unique(folds[is_early])) < 2:
        return None
    features, row_weights = vocabulary.features(texts), sample.weights / sample.weights.mean()
    held_out = is_early & (folds == folds[is_early][0])

    def centred(values: Floats, is_known: Bools) -> Floats:
        """Return the values less their mean over some rows.

        Common words would take up any other centre, and shift one cut's scores against another's.
        """
        return values - np.average(values, axis=0, weights=row_weights * is_known)

    def held_out_errors(values: Floats, penalty: float) -> Floats:
        values = centred(values, is_early)
        weights = _ridge(features, values, row_weights * (is_early & ~held_out), penalty)
        return values[held_out] - features[held_out] @ weights

    # Words may say what other columns say, too. So the others' prediction is taken out only as far
    # as it explains what the words cannot, as in Robinson's partially linear regression.
    y, by_others = sample.y / units, sample.incumbent / units
    low, high = _usual_range(y, loss)
    y = y.clip(low, high)
    of_y, of_others = on_threads(partial(held_out_errors, penalty=1), [y, by_others])
    products, squares = row_weights[held_out] @ np.array([of_y * of_others, of_others**2])
    y -= divide_or_zero(products, squares).clip(0, 1) * by_others

    def held_out_loss(penalty: float) -> float:
        return np.sum(row_weights[held_out] @ held_out_errors(y, penalty) ** 2)

    def without_fold(is_known: Bools, fold: int) -> Floats:
        is_used = is_known & (folds != fold)
        return _ridge(features, centred(y, is_known), row_weights * is_used, penalty)

    penalty = _PENALTIES[np.argmin(on_threads(held_out_loss, _PENALTIES.tolist()))]

    def by_fold(is_known: Bools) -> list[Floats]:
        return on_threads(partial(without_fold, is_known), range(N_FOLDS))

    fold_weights = list(map(by_fold, known_rows))
    # The model learns from scores by the folds' weights. A solve on all rows would shrink less
    # than those, and make new rows' scores too large.
    weights = np.mean(fold_weights[0] if cuts is None else by_fold(np.ones_like(is_early)), axis=0)
    scores = [features[folds == fold] @ fold_weights[-1][fold] for fold in range(N_FOLDS)]
    ends = np.sort(np.vstack(scores), axis=0)[[_N_STRAY_SCORES, -1 - _N_STRAY_SCORES]]
    return WordNeurons(
        column,
        vocabulary,
        weights=weights,
        max_residuals=(high - low) / 2,
        units=units,
        # A text without a known word keeps its score of zero.
        score_range=column_ranges(np.vstack([ends, np.zeros_like(units)])),
        precision=penalty + row_weights @ features.power(2),  # This is the Hessian's diagonal.
        fold_weights=np.array(fold_weights),
        cuts=cuts,
        folds_by_content=by_content,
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


def with_updated_words(model: Model, rows: Rows, n_weighted: int, seed: int) -> Model:
    """Return the model with its words' weights solved on new rows, with the old as their prior.

    ``n_weighted`` of the rows have weight.
    """
    columns = model.columns
    if not columns.words or columns.words[0].n_outputs != model.n_outputs:
        return model  # Once an update has added a class, the words keep scoring the earlier ones.
    text_columns = [words.column for words in columns.words]
    predict = partial(_with_expected_targets, model.for_prediction())
    sample = _text_sample(
        rows.numbered(), n_weighted, text_columns, _MAX_UPDATE_ROWS, seed, predict
    )
    expected = sample.incumbent
    if not model.classes:
        expected = _with_working_targets(replace(sample, y=expected), None, model.loss).y
    sample = _with_working_targets(sample, model.classes, model.loss)
    # The errors are scaled by the transform's slope. Differences of logarithms would be biased.
    transform = model.loss.ridge_transform(sample.y, sample.weights)
    nearby = expected + _SMALL_STEP * (sample.y - expected)
    errors = (transform(nearby) - transform(expected)) / _SMALL_STEP
    updated = []
    for words, (_, texts) in zip(columns.words, sample.X.items(), strict=True):
        assert words.precision is not None
        row_weights = sample.weights / words.unit_weight
        cells = Cells.of(texts)
        features = words.vocabulary.features(cells.spellings)[cells.rows]
        residuals = (errors / words.units).clip(-words.max_residuals, words.max_residuals)
        # What all new rows have in common is for the terms to learn.
        residuals -= np.average(residuals, axis=0, weights=row_weights)
        change = _ridge(features, residuals, row_weights, words.precision[:, None])
        precision = words.precision + row_weights @ features.power(2)
        updated.append(replace(words, weights=words.weights + change, precision=precision))
    return model.with_columns(replace(columns, words=tuple(updated)))


def _with_expected_targets(model: Model, block: Block) -> Block:
    """Return the block with the model's mean target, or mean class code, as its ``incumbent``."""
    scores = model.predictor.with_offsets(model.columns.read(block))
    if not model.classes:
        return replace(block, incumbent=model.loss.inverse_link(scores))
    probabilities = model.calibration.probabilities(scores)[:, -model.n_outputs :]
    return replace(block, incumbent=2 * probabilities - 1)
