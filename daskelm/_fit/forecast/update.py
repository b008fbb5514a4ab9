"""The levels' part of an update: what the other terms are to learn from, and the new forecast."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.rows.block import Block, Parts
from daskelm._fit.new_rows import NewRows
from daskelm._math.arrays import Floats, sums_by_group
from daskelm._math.losses import make_loss
from daskelm._math.losses.base import Loss
from daskelm._math.losses.regression import LogScale
from daskelm._model.model import Model
from daskelm._model.predictor import Predictor
from daskelm._terms.levels.history import Restatement
from daskelm._terms.levels.outlook import Outlook, live_rows
from daskelm._terms.levels.series import SeriesSums
from daskelm._terms.levels.smoothing import Remainders
from daskelm._terms.levels.standing import Standing
from daskelm._terms.levels.term import Levels
from daskelm._terms.levels.timeline import Timeline
from daskelm._terms.levels.update import LevelMemory, continued, moved_on, shifted, with_series

_LEAST_RATIO = 0.01  # of a series' new rows to their forecast, since they may all be zero


@dataclass(frozen=True)
class Present:
    """The levels without seasons: as they were forecast, and ``during`` the new rows.

    The other terms learn what the latter leave, so that a series' rise is not credited to them.
    """

    outlook: Outlook
    memory: LevelMemory
    forecast: Levels
    during: Levels
    first: float
    line: Timeline

    @classmethod
    def of(cls, model: Model, new: NewRows) -> "Present":
        """After a pass."""
        levels = model.series_state
        assert model.outlook and isinstance(levels, Levels) and new.survey.catalogue
        levels, memory = with_series(levels.for_prediction(), levels.memory, new.survey.catalogue)
        first, last = new.survey.ranges.values[:, -1].tolist()
        line, during = moved_on(model.outlook.timeline, first, last), levels
        if model.classes:  # as in a fit, the past is not taken out
            own = replace(levels.own, heights=0 * levels.own.heights)
            levels = during = replace(levels, own=own)
        else:
            sums = new.rows.reduce("history", _residuals, others_of(model), model.loss, levels)
            sums = sums.of_all(len(levels.index) + 1)
            during = shifted(levels, _shifts(sums, memory, model.loss))
        return cls(model.outlook, memory, levels, during, first, line)

    @property
    def fading(self) -> float:
        """How much the earlier rows count for the other terms, beside what they did."""
        return 0.5 ** (self._gap / (self.outlook.half_life or np.inf))

    @property
    def _gap(self) -> float:
        return self.line.last - self.outlook.timeline.last

    def restated(self, block: Block, loss: Loss) -> Block:
        """Return the block for the `learning_loss`, with the levels as its ``base``."""
        block = Restatement(self.line, loss, half_life=self.outlook.half_life or np.inf)(block)
        block = replace(block, base=self.during.at(block.X, block.time))
        return (
            replace(block, y=block.y.clip(0) + loss.shift) if isinstance(loss, LogScale) else block
        )

    def carried_on(self, model: Model, new: NewRows) -> Model:
        """After a pass, in which the ``model`` has its other terms updated."""
        memory, last = self.memory, self.line.last
        known = others_of(model), model.loss, self.during, memory.standing, memory.anchors, last
        sums, *judged = new.rows.reduce("levels", _sums, *known).items
        ends = np.array([self.outlook.timeline.last, self.first, last])
        history = continued(self.forecast, self.during, memory.sums[:, 0].max(axis=1) == 0, ends)
        memory = memory.added(sums.of_all(len(memory.sums)), self._gap)
        products, costs = judged
        standing = memory.standing.added(products, costs, 1 + new.survey.n_rows / model.n_rows)
        memory = replace(memory, standing=standing.at(last, memory.sums))
        levels = memory.levels(last, history, model.loss.has_identity_link)
        memory, outlook = self._outlook(memory)
        return replace(model, terms=(*model.terms, replace(levels, memory=memory)), outlook=outlook)

    def _outlook(self, memory: LevelMemory) -> tuple[LevelMemory, Outlook]:
        old, line, live = self.outlook, self.line, None
        varying = old.varying
        if old.live is not None:
            varying = tuple({*np.flatnonzero(memory.catalogue.varies).tolist()} - {line.column})
            live = None if varying else live_rows(memory.catalogue, old.series, line)
        curves = {name: own for name, own in old.curves.items() if name == "distance"}
        outlook = replace(old, timeline=line, varying=varying, live=live, curves=curves)
        return memory if live is not None else memory.keeping(old.series), outlook


def learning_loss(loss: Loss) -> Loss:
    """The gamma deviance has the curvature of a fit to logarithms, and levels that are means."""
    return make_loss("gamma") if isinstance(loss, LogScale) else loss


def others_of(model: Model) -> Predictor:
    """All terms but the levels, for rows that the model supports."""
    return Predictor(tuple(term.for_prediction() for term in model.static_terms))


def _residuals(block: Block, others: Predictor, loss: Loss, levels: Levels) -> SeriesSums | None:
    """For each series: its rows, their weight, and their weighted Newton steps."""
    if not len(block := block.weighted()):
        return None
    scores = others(block.X) + levels.at(block.X, block.time)
    steps, weights = loss.working_residuals(scores, block.y)
    weights = weights * block.weights[:, None]
    series, local = np.unique(levels.index(block.X), return_inverse=True)
    terms = np.ones_like(steps), weights, weights * steps
    return SeriesSums(
        series, np.stack([sums_by_group(local, len(series), t) for t in terms], axis=1)
    )


def _shifts(sums: Floats, memory: LevelMemory, loss: Loss) -> Floats:
    """Each series' mean residual. A known one is drawn to that of the others, as by one row."""
    counts, weights, totals = sums.swapaxes(0, 1)
    known = memory.sums[:, 0] > 0
    common = (known * totals).sum(axis=0) / ((known * weights).sum(axis=0) + 1e-300)
    own = totals / (weights + 1e-300)
    steps = np.where(counts > 0, own + (common - own) * known / (counts + 1), common)
    return steps if loss.has_identity_link else np.log((1 + steps).clip(_LEAST_RATIO))


def _sums(
    block: Block,
    others: Predictor,
    loss: Loss,
    during: Levels,
    standing: Standing,
    anchors: Floats,
    last: float,
) -> Parts | None:
    """The windows' sums, and what the rows say of the standing forecasts."""
    if not len(block := block.weighted()):
        return None
    times, each = block.time, during.index(block.X)
    scores = others(block.X) + (past := during.at(block.X, times))
    steps, weights = loss.working_residuals(scores, block.y)
    costs = weights if loss.has_log_link else loss.curvature(scores, block.y) + 0 * scores
    values, weights = past + steps, weights * block.weights[:, None]
    rest = Remainders(each, times, values, values - anchors[each], weights)
    judged = standing.judged(rest, costs * block.weights[:, None])
    (series, local), blend = np.unique(each, return_inverse=True), standing.record.blend
    rest = replace(rest, series=local)
    sums = [window.sums(rest, len(series), last, blend.timeline) for window in blend.windows]
    return Parts((SeriesSums(series, np.hstack(sums)), *judged))
