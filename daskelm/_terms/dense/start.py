"""The *start* of a fit: a quick linear read-out of the hidden layer, on which further terms build.

A model's score is a sum of terms. The start is the first, and the later ones minimise the loss on
what it leaves. Whatever the loss, the start is a ridge regression from H, the layer's output, to
`WorkingTargets`, which are the targets transformed to suit least squares. It needs only a *summary*
of the rows (HᵀH and HᵀY) and that summary's eigendecomposition, its *spectrum*. Its scores are then
scaled and shifted to suit the loss.

Ridge is poor where the log odds or logarithms are linear in the inputs and span a wide range. So a
generalised linear model (GLM) is mixed in, if that surely helps. It reads H's *linear columns*,
which are the standardised inputs themselves.

The later terms must see errors like the errors of new rows. So a training row's score leaves that
row out, by the closed form of leave-one-out (PRESS), or leaves its whole segment out where rows are
dependent. A *segment* is a part of the rows that validation treats as one, such as a fold of whole
groups.

A `Block` holds some rows' X, y and weights, and any offsets to their scores as its ``base``.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np
from scipy.optimize import minimize

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.split.splitters import segments
from daskelm._math.arrays import TINY, Floats
from daskelm._math.losses.base import Loss
from daskelm._terms.dense.hidden_layer import Layer, Scorer
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import PenaltyChoice
from daskelm._terms.dense.ridge.hth_tsqr import Summary
from daskelm._terms.dense.ridge.ridge import (
    candidate_alphas,
    choose_by_splits,
    summarise_by_segment,
)
from daskelm._terms.dense.ridge.spectrum import Spectrum, decompose
from daskelm._terms.dense.trials import (
    MAX_LEVERAGE,
    MAX_TRIAL_INPUTS,
    TRIAL_ROWS,
    WorkingTargets,
)
from daskelm._terms.dense.validation import left_out, leverage
from daskelm._terms.rows import MAX_VALIDATION_ROWS, RowsInMemory, TrainingRows, share_of
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, is_sure_gain

# With this many rows per column of H, a read-out's error is within 0.2% of one fitted to all rows.
_ROWS_PER_COLUMN = 250
# With this many rows per weight, training residuals are within a few per cent of held-out ones.
AMPLE_ROWS_PER_WEIGHT = 20
# Scores' standard deviation counts as at least this share of the targets', since scaling up flatter
# scores would fit noise.
_MIN_SPREAD = 0.05
_MAX_GLM_STEPS = 30  # Only separable classes need more, and they gain nothing from a GLM.


def summarised_share(width: int, n_rows: float) -> float:
    """Return the share of the rows from which a read-out of this width is solved."""
    return share_of(max(_ROWS_PER_COLUMN * width, MAX_VALIDATION_ROWS), n_rows)


@dataclass(frozen=True)
class RidgeStart:
    """All that is settled about the start but its weights.

    Attributes
    ----------
    form
        The form of the summary: "gram" for HᵀH, or "rows" if there are fewer rows than columns.
    n_segments
        How many segments the rows are divided into.
    by_segment
        Whether a row's whole segment is left out of its score.
    penalty
        The ridge penalty on the summed squared error.
    factor, glm_factor
        The multipliers of the ridge scores and of the GLM's scores that suit the loss.
    """

    layer: Layer
    targets: WorkingTargets
    form: str
    n_segments: int
    by_segment: bool
    penalty: float = 0.0
    factor: float = 1.0
    glm_factor: float = 0.0

    def choose(
        self,
        training: TrainingRows,
        validation: Block,
        options: ReadoutOptions,
        criterion: str,
        has_few_events: bool,
    ) -> tuple["RidgeStart", PenaltyChoice, "LeftOutScores"]:
        """Choose the penalty and the factors on the validation rows, and fit the training rows.

        ``criterion`` names the kind of validation, and is only recorded. ``has_few_events`` says
        that all but a few rows have the same class or target.
        """
        summaries = self.summaries(training)
        validated = RowsInMemory.of(validation).reduce("summarise", _summarise, self)
        spectrum = decompose(total(*summaries))
        alphas = candidate_alphas(spectrum, options)
        tests = [total(*validated.items)]
        choice = choose_by_splits([spectrum], tests, alphas, criterion, np.zeros(1))
        start = replace(self, penalty=choice.alpha * spectrum.total_weight)
        ridge = start.ridge_of(summaries, spectrum)

        if not training.loss.has_identity_link:
            # The neurons were adapted to training rows, whose scores are thus too good to go by.
            rows, scores = validation, ridge.scorer(validation.X)
            if has_few_events:  # But the validation rows alone would have too few rare targets.
                rows = Block.concatenate([training.sample, validation])
                scores = np.vstack([ridge(training.sample), scores])
            (factor,), losses = start.best_factors(rows, [scores])
            start = replace(start, factor=factor)
            if 0 < self.layer.n_linear <= MAX_TRIAL_INPUTS and not training.columns.monotone:
                trial_rows = training.sample[:: ceil(len(training.sample) / TRIAL_ROWS)]
                glm = _glm(trial_rows, self.layer, training.loss)
                factors, mixed_losses = start.best_factors(rows, [scores, glm(rows.X)])
                if is_sure_gain(losses - mixed_losses, SURE_GAIN_AMONG_MANY):
                    start = replace(start, factor=factors[0], glm_factor=factors[1])
        return start, replace(choice, final=False), start.for_loss(ridge, training)

    def solve(self, rows: TrainingRows) -> "LeftOutScores":
        """Return the read-out of other rows, with the same penalty and the same factor."""
        summaries = self.summaries(rows)
        ridge = self.ridge_of(summaries, decompose(total(*summaries)))
        return self.for_loss(ridge, rows)

    def summaries(self, rows: TrainingRows, all_rows: bool = False) -> Sequence[Summary | None]:
        """Return the summary of each segment, from as many rows as the read-out can use."""
        share = 1.0 if all_rows else summarised_share(self.layer.width, rows.n_rows)
        return rows.subset(share).reduce("summarise", _summarise, self).items

    def ridge_of(self, summaries: Sequence[Summary | None], spectrum: Spectrum) -> "LeftOutScores":
        """Return the ridge regression of the summaries, whose total has this ``spectrum``."""
        ridge = LeftOutScores(self, self._scorer(spectrum))
        if self.by_segment:
            scorers = []
            for segment, summary in enumerate(summaries):
                others = total(*summaries[:segment], *summaries[segment + 1 :])
                scorers.append(self._scorer(decompose(others) if summary and others else spectrum))
            return replace(ridge, segment_scorers=scorers)
        if spectrum.n_rows < AMPLE_ROWS_PER_WEIGHT * len(spectrum.values):
            return replace(ridge, spectrum=spectrum)
        return ridge

    def best_factors(self, rows: Block, models: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Return the best factor on each model's scores, and the rows' weighted losses with those.

        Each of the ``models`` is an array of scores, of shape (n_rows, n_outputs).
        """
        centred = np.array([scores - scores.mean(axis=0) for scores in models])
        least_spread = _MIN_SPREAD * self.targets(rows).y.std() or 1.0
        spreads = centred.std(axis=(1, 2)).clip(least_spread)
        standardised = centred / spreads[:, None, None]
        calibrate = partial(_calibrate, rows, self.targets.loss, standardised, (0, None))
        factors, _, losses = calibrate()
        if rows.groups is not None:
            # Rows whose losses are alike within each group are worth fewer independent ones.
            deviations = losses - losses.mean()
            by_group = np.bincount(np.unique(rows.groups, return_inverse=True)[1], deviations)
            design_effect = by_group @ by_group / (deviations @ deviations + TINY)
            factors, _, losses = calibrate(design_effect=max(design_effect, 1))
        return factors / spreads, losses

    def for_loss(self, ridge: "LeftOutScores", rows: TrainingRows) -> "LeftOutScores":
        """Return the ridge scores with their factor, any GLM, and the shift of least loss."""
        if rows.loss.has_identity_link:
            return ridge
        ridge = replace(ridge, factor=self.factor)
        if self.glm_factor:
            glm = _glm(rows.sample, self.layer, rows.loss)
            ridge = replace(ridge, glm=replace(glm, coef=self.glm_factor * glm.coef))
        scores = np.vstack(rows.sample_blocks.map(ridge))
        mean = np.average(scores, axis=0, weights=rows.sample.weights)
        _, shift, _ = _calibrate(rows.sample, rows.loss, (scores - mean)[None], (1, 1))
        return replace(ridge, shift=shift - mean)

    def _scorer(self, spectrum: Spectrum) -> Scorer:
        coef, intercept = spectrum.readout(self.penalty / spectrum.total_weight)
        return Scorer(self.layer, coef.T, intercept)


def _summarise(block: Block, start: RidgeStart) -> Parts:
    return summarise_by_segment(start.targets(block), start.layer, start.form, start.n_segments)


def _calibrate(
    rows: Block,
    loss: Loss,
    models: Floats,
    factor_bounds: tuple[float, float | None],
    design_effect: float = 1.0,
) -> tuple[Floats, Floats, Floats]:
    """Return the best factor for each model, shift for each output, and the rows' weighted losses.

    ``models`` has centred scores, of shape (n_models, n_rows, n_outputs). The factors, and the
    shifts' distance from the best constant, have a standard normal prior, since few validation
    rows would make them too bold. ``design_effect`` rows count as one independent row.
    """
    constant = loss.best_constant(rows.base, rows.y, rows.weights)
    fixed = constant if rows.base is None else constant + rows.base
    weights = rows.weights / rows.weights.mean() / design_effect
    # Softmax is quickest with the rows side by side in memory.
    models, Y = np.ascontiguousarray(models.mT), np.asfortranarray(rows.y)

    def losses_at(point: Floats) -> tuple[Floats, Floats]:
        factors, shifts = np.split(point, [len(models)])
        return loss(fixed + np.tensordot(factors, models, 1).T + shifts, Y)

    def objective(point: Floats) -> tuple[float, Floats]:
        losses, gradients = losses_at(point)
        weighted = weights * gradients.T
        gradient = np.r_[np.tensordot(models, weighted), weighted.sum(axis=1)]
        return weights @ losses + point @ point / 2, gradient + point

    first_point = np.r_[[factor_bounds[0]] * len(models), np.zeros(len(constant))]
    bounds = [factor_bounds] * len(models) + [(None, None)] * len(constant)
    precise = {"ftol": 0, "gtol": 1e-9 * len(rows)}
    best = minimize(objective, first_point, jac=True, bounds=bounds, options=precise).x
    return best[: len(models)], constant + best[len(models) :], weights * losses_at(best)[0]


def _glm(rows: Block, layer: Layer, loss: Loss) -> Scorer:
    """Return the slopes of a GLM on the layer's linear columns, without its intercept.

    Its ridge penalty on the summed loss is one average row's second derivative of the loss.
    """
    layer = replace(layer, neurons=(), warp=None)
    Z = next(layer.batches(rows.X, len(rows), spare=(0, 1))).padded
    Z[:, -1] = 1  # The spare column after the inputs serves the intercept.
    Y = np.asfortranarray(rows.y)
    constant = loss.best_constant(rows.base, Y, rows.weights)
    fixed = np.broadcast_to(constant if rows.base is None else constant + rows.base, Y.shape)
    curvatures = rows.weights * loss.curvature(fixed, Y).mean(axis=1)
    weights, penalty = rows.weights / curvatures.sum(), 1 / len(rows)

    # In these coordinates the first Hessian is the identity, so L-BFGS needs few steps.
    scaled = np.sqrt(curvatures / curvatures.sum())[:, None] * Z
    hessian = scaled.T @ scaled + penalty * np.eye(Z.shape[1])
    to_coef = np.linalg.inv(np.linalg.cholesky(hessian))

    def objective(point: Floats) -> tuple[float, Floats]:
        coef = point.reshape(-1, len(to_coef)) @ to_coef
        losses, errors = loss(fixed + (coef @ Z.T).T, Y)
        gradient = (weights * errors.T) @ Z + penalty * coef
        return weights @ losses + penalty * np.vdot(coef, coef) / 2, np.ravel(gradient @ to_coef.T)

    zeros = np.zeros(Y.shape[1] * len(to_coef))
    options = {"maxiter": _MAX_GLM_STEPS}
    best = minimize(objective, zeros, jac=True, method="L-BFGS-B", options=options).x
    coef = best.reshape(-1, len(to_coef)) @ to_coef
    return Scorer(layer, coef[:, :-1].T, np.zeros(len(coef)))


@dataclass(frozen=True)
class LeftOutScores:
    """A solved start, which scores each of its training rows as if it had not seen that row.

    Attributes
    ----------
    scorer
        The ridge regression on all rows.
    segment_scorers
        If whole segments are left out, the ridge regression without each one.
    spectrum
        If this is set, it gives the leverages by which single rows are left out.
    factor, shift
        These take ridge scores to the loss's scale.
    glm
        Any GLM, whose scores are added on that scale. It leaves no row out, but has too few weights
        for that to matter.
    """

    start: RidgeStart
    scorer: Scorer
    segment_scorers: Sequence[Scorer] = ()
    spectrum: Spectrum | None = None
    factor: float = 1.0
    shift: Floats | float = 0.0
    glm: Scorer | None = None

    @property
    def readout(self) -> tuple[Floats, Floats]:
        """The coefficients and intercepts that give scores on the loss's scale."""
        coef = self.factor * self.scorer.coef
        if self.glm:  # The linear columns come first.
            coef[: len(self.glm.coef)] += self.glm.coef
        return coef.T, self.factor * self.scorer.intercept + self.shift

    def __call__(self, block: Block) -> Floats:
        """Return the scores of training rows, of shape (n_rows, n_outputs)."""
        start = self.start
        scores = np.empty(block.y.shape) if start.by_segment else self.scorer(block.X)
        for segment, scorer in enumerate(self.segment_scorers):
            in_segment = segments(block) == segment
            scores[in_segment] = scorer(block.X[in_segment])
        if self.spectrum:
            block = start.targets(block)
            alpha = start.penalty / self.spectrum.total_weight
            leverages = leverage(block, start.layer, self.spectrum, alpha)
            scores = left_out(block.y, scores, leverages.clip(max=MAX_LEVERAGE))
        return self.factor * scores + self.shift + (self.glm(block.X) if self.glm else 0)
