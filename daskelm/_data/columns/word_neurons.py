"""Word neurons, which turn a column of free text into a score for each output.

This is a bag-of-words model. Its *features*, or neurons, are the TF-IDF values of words and of
pairs of words, and its *scores* are a ridge regression of the targets on them. The scores join the
table as further columns, so that the main model can combine them with the other columns.

The main model must be trained on scores like the ones that new rows will get. So during a fit each
row is scored by weights that were solved without its cross-validation fold, as in stacking.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from daskelm._data.records import require, require_floats, require_indices
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.text.cells import Cells
from daskelm._data.text.packed import Texts
from daskelm._data.text.words import Vocabulary, require_short
from daskelm._math.arrays import Floats, Ints

_FOLD_SEED = 7  # This keeps these folds apart from those of validation.


@dataclass(frozen=True)
class WordNeurons:
    """The vocabulary and the ridge weights of one column.

    Attributes
    ----------
    column
        The position of the column of text in X.
    weights : array of shape (n_features, n_outputs)
        The ridge weights that score new rows, which are the mean of the folds' weights.
    units : array of shape (n_outputs,)
        The standard deviations by which the targets were divided, or ones for classes.
    max_residuals : array of shape (n_outputs,)
        When new rows update the weights, their residuals are clipped to this many ``units``.
    score_range : array of shape (2, n_outputs)
        The usual range of the training rows' scores, to which new ones are clipped. A very short
        text can have an extreme score without being stronger evidence.
    precision : array of shape (n_features,)
        The inverse variance of each feature's weights, which says how little an update with new
        rows may move them. It is ``None`` in a model that serves for prediction alone.
    fold_weights : array of shape (n_cuts, n_folds, n_features, n_outputs)
        During a fit, the weights that were solved on the rows before each cut, without each fold.
    cuts
        In a forecast, the sorted times at which backtests begin. A row takes the weights of the
        last cut before it, or else of the first. Otherwise ``None``, and ``n_cuts`` is 1.
    folds_by_content
        Whether rows with equal inputs share a fold, as they must if many rows are duplicates.
    unit_weight
        The mean sample weight of the fit's rows, which counts as one row in the ``precision``.
    """

    column: int
    vocabulary: Vocabulary
    weights: Floats
    max_residuals: Floats
    units: Floats
    score_range: Floats
    precision: Floats | None = None
    fold_weights: Floats | None = None
    cuts: Floats | None = None
    folds_by_content: bool = False
    unit_weight: float = 1.0

    @property
    def n_outputs(self) -> int:
        return self.weights.shape[1]

    def scores(self, column: pd.Series, block: Block) -> Floats:
        """Return the scores, of shape (n_rows, n_outputs), of a column of texts.

        ``block`` holds the same rows. During a fit, their times and `folds_of` decide which of the
        `fold_weights` score them. Only training rows have a ``position``.
        """
        cells = Cells.of(column)  # It has the distinct texts, and each row's index into them.
        require_short(cells.spellings, str(column.name))
        features = self.vocabulary.features(cells.spellings)
        if self.fold_weights is None or block.position is None:
            return (features @ self.weights).clip(*self.score_range)[cells.rows]
        folds = folds_of(block, cells, self.folds_by_content, self.fold_weights.shape[1])
        periods = np.full(len(folds), len(self.fold_weights) - 1)
        if self.cuts is not None and block.time is not None:
            periods = np.searchsorted(self.cuts[1:], block.time, "right")
        scores = [[features @ weights for weights in by_fold] for by_fold in self.fold_weights]
        return np.array(scores)[periods, folds, cells.rows]

    def strongest(self, output: int, sign: int, count: int) -> list[str]:
        """Return up to ``count`` features that most raise (``sign`` 1) or lower (-1) an output.

        A feature's effect is weighted by the square root of the share of the rows that have it.
        """
        sizes = self.vocabulary.idf * np.sqrt(self.vocabulary.frequencies)
        effects = sign * self.weights[:, output] * sizes
        order = np.argsort(-effects, kind="stable")[:count]
        names = self.vocabulary.feature_names()
        return [names[feature] for feature in order if effects[feature] > 0]

    def check(self, n_columns: int) -> None:
        """Raise a ValueError unless what a file held is consistent, for an X of ``n_columns``."""
        n_words, pairs = len(self.vocabulary.words), self.vocabulary.pairs
        require_indices([self.column], n_columns)
        require_indices(pairs, n_words**2)
        require((np.diff(pairs) > 0).all())
        require_floats(self.vocabulary.idf, n_words + len(pairs))
        require_floats(self.weights, n_words + len(pairs), len(self.units))
        require_floats(self.score_range, 2, len(self.units))


def with_fold_keys(block: Block, X: Floats) -> Block:
    """Return the block with the ``fold_key`` for `folds_of`, given its other inputs as numbers."""
    return replace(block, fold_key=hash_rows(X, _FOLD_SEED))


def folds_of(block: Block, cells: Cells, by_content: bool, n_folds: int) -> Ints:
    """Return each row's fold, which follows from its group, its content or its position.

    The content is the text and the ``fold_key``, a hash of the other inputs. By the text alone, the
    other terms would learn a recurring text beside a score that has never seen it. In a prediction,
    whose score has, its effect would then count twice.
    """
    if block.groups is not None:
        keys = block.groups.view(np.uint64)
    elif by_content:
        keys = Texts.of(cells.spellings).hashes()[cells.rows] + block.fold_key
    else:
        keys = block.positions.astype(np.uint64)
    return (mix(keys, _FOLD_SEED) % np.uint64(n_folds)).astype(np.intp)
