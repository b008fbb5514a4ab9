"""The dense term as the start of a fit with sparse terms.

Whatever the loss, the start is a ridge regression on `WorkingTargets`, which takes one summary of
the rows and no iterations. Its scores are then scaled and shifted to suit the loss, and the sparse
terms that follow minimise the loss itself. Ridge is poor where the log odds or logarithms are
linear in the inputs and span a wide range. So a generalised linear model (GLM) is mixed in, if
that surely helps.

Those terms must see errors like the errors of new rows. So a training row's score leaves that row
out, by the PRESS identity, or leaves its whole segment out where rows are dependent. A *segment* is
a part of the rows that the splitter treats as one, such as a fold of whole groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from scipy.optimize import minimize

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.split.splitters import segments
from daskelm._math.arrays import Floats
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
from daskelm._terms.dense.validation import left_out, leverage
from daskelm._terms.dense.working_targets import (
    MAX_LEVERAGE,
    MAX_TRIAL_INPUTS,
    TRIAL_ROWS,
    WorkingTargets,
)
from daskelm._terms.rows import MAX_VALIDATION_ROWS, RowsInMemory, TrainingRows, share_of
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, is_sure_gain

_ROWS_PER_COLUMN = 250  # of H; the error is then within 0.2% of that from all rows
# With this many rows per weight, training residuals are within a few per cent of held-out ones.
AMPLE_ROWS_PER_WEIGHT = 20
# Scores that vary less than this share of the targets are not scaled up, which would fit noise.
_MIN_SPREAD = 0.05
_MAX_GLM_STEPS = 30  # Only separable classes need more, and those gain nothing from a GLM.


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
        How many segments the splitter has.
    by_segment
        Whether a row's whole segment is left out of its score.
    penalty
        The ridge penalty on the summed squared error.
    factor, glm_factor
        By which the ridge scores and the GLM's are multiplied to suit the loss.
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
        """Choose the penalty and the factor on the validation rows, and solve the training rows."""
        summaries = self.summaries(training)
        validated = RowsInMemory.of(validation).reduce("summarise", _summarise, self)
        spectrum = decompose(total(*summaries))
        alphas = candidate_alphas(spectrum, options)
        tests = [total(*validated.items)]
        choice = choose_by_splits([spectrum], tests, alphas, criterion, np.zeros(1))
        start = replace(self, penalty=choice.alpha * spectrum.total_weight)
        ridge = start.ridge_of(summaries, spectrum)

        if not training.loss.has_identity_link:
            # The layer has been shaped on training rows, whose scores are too good to go by.
            rows, scores = validation, ridge.scorer(validation.X)
            if has_few_events:  # But the validation rows alone would have too few of them.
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
        """Return the best factors on some models' scores, and the rows' weighted losses then."""
        centred = np.array([scores - scores.mean(axis=0) for scores in models])
        least_spread = _MIN_SPREAD * self.targets(rows).y.std() or 1.0
        spreads = centred.std(axis=(1, 2)).clip(least_spread)
        standardised = centred / spreads[:, None, None]
        factors, _, losses = _calibrate(rows, self.targets.loss, standardised, (0, None))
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
    rows: Block, loss: Loss, models: Floats, factor_bounds: tuple[float, float | None]
) -> tuple[Floats, Floats, Floats]:
    """Return the best factors on the models' scores and shifts, and the rows' weighted losses.

    ``models`` has centred scores, of shape (n_models, n_rows, n_outputs). The factors, and the
    shifts' distance from the best constant, have a standard normal prior, since few validation
    rows would make them too bold.
    """
    constant = loss.best_constant(rows.base, rows.y, rows.weights)
    fixed = constant if rows.base is None else constant + rows.base
    weights = rows.weights / rows.weights.mean()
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
    """Return the slopes of a GLM on the layer's linear columns, with a penalty of one row."""
    layer = replace(layer, neurons=(), warp=None)
    Z = next(layer.batches(rows.X, len(rows), spare=(0, 1))).padded
    Z[:, -1] = 1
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
        Any linear scores that are added on that scale. They leave no row out, but have few weights.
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
