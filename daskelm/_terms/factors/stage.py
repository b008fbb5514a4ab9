"""The stage that adds factor neurons, where they help.

A model's score is a sum of *terms*, and a *stage* is the step of a fit that chooses one. This term,
the *factors*, is a factorisation machine. Each level of a column has an *effect* on the score. The
levels of a *linked* pair of columns also have vectors, whose dot product adds to the score and
whose length is the *rank*. A *sweep* solves each column once, by a pass over the rows.

Two kinds of column call for factors. A pair of columns may have too many combinations of levels for
tiles to learn; such pairs get vectors if a quick trial shows that they interact. And a column
may have more levels than tiles can tell apart; it gets an effect for each level. Under
a log link, so do all columns of many levels.

An *axis* is one way to code a column as whole numbers, each of which counts as a level here. It has
bin ``edges`` unless it codes a category or *identifiers*, such as customer numbers. *Tiles* are the
term chosen before, which has a weight for each cell of grids over a few axes. The validation rows'
``base`` is the score that the earlier terms give them. The *sample* is the random part of the
training rows that the client holds.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, compress
from math import ceil

import numpy as np

from daskelm._data.codes.axes import MAX_TILE_CODES, Axis
from daskelm._data.codes.coded import Coded, coded_row_bytes
from daskelm._data.records import record
from daskelm._data.rows.runtime import affordable_share, on_threads
from daskelm._math.arrays import FLOAT_BYTES
from daskelm._terms.base import weighted_derivatives
from daskelm._terms.cost import USUAL_WEIGHTS, Cost, streaming_bytes
from daskelm._terms.factors.candidates import (
    MIN_IDENTIFIERS,
    MIN_LEVELS,
    CandidateAxis,
    Pair,
    candidate_axes,
    candidate_pairs,
    likeliest_pair,
    needs_more_rows,
)
from daskelm._terms.factors.kernels import n_sums
from daskelm._terms.factors.rows import (
    MIN_PARTITIONED_LEVELS,
    SHARED_LEVELS,
    factor_rows,
)
from daskelm._terms.factors.sweeps import MAX_SUMS_BYTES, WARM_SWEEPS, FactorProblem
from daskelm._terms.factors.term import FURTHER_SWEEPS, USUAL_SWEEPS, FactorPosterior, Factors
from daskelm._terms.factors.tune import FIRST_RANK, FactorTuner
from daskelm._terms.stage import Addition, Stage, StageData, TableFacts

# A pair is tested for an interaction by a quick fit on the sample. It is *undecided* if it fails,
# but the sample is too small to rule it out. This many such pairs are tested again on all rows, at
# six light passes each.
_MAX_UNDECIDED_PAIRS = 3
_MAX_RANK = 48  # A row's work grows with the square of the rank.
_LEVELS_PER_DIMENSION = 4  # A pair's smaller axis needs this many levels for each unit of rank.
_WEIGHTS_PER_ROW = 1.25  # More than about one weight for each row cannot be learned.
# The solver holds five copies of the weights and their variances, in float32: two for the best fits
# so far, one for its latest state, and two for the state that it is making.
_SOLVER_BYTES_PER_WEIGHT = 5 * FLOAT_BYTES
_TASK_BYTES_PER_WEIGHT = 2 * FLOAT_BYTES


class FactorStage(Stage):
    """Chooses `Factors`. If the user gave a number of tilings, levels get only effects."""

    name = "Factor neurons"
    # A record gives a class's tag in a file and its stored attributes, with ``key="attribute"``
    # where the two names differ.
    # fmt: off
    records = (
        record("factors", Factors, "axes", "tables", "links", "unit", "posterior"),
        record("factor memory", FactorPosterior, "precisions", "curvature", "noise",
               ridges="penalties"),
    )
    # fmt: on

    def cost(self, table: TableFacts) -> Cost:
        """Return the cost if the likeliest columns do get factors, which only the fit can tell.

        The table's ``examples`` are a random sample of its rows, if one has been drawn yet.
        """
        if table.examples is None:
            return Cost()
        pair = likeliest_pair(table, table.examples) if table.is_automatic else {}
        n_levels = dict(pair)
        min_levels = MIN_IDENTIFIERS if table.has_log_link else MAX_TILE_CODES
        for column, category in table.columns.categories.items():
            if len(category.levels) >= min_levels or column in pair:
                n_levels[column] = len(category.levels)
        sizes = [min(count, table.n_rows) for count in n_levels.values()]
        return _cost(table, sizes, has_vectors=bool(pair)) if sizes else Cost()

    def may_precede_last(self, table: TableFacts) -> bool:
        """Return whether the factors may go before the tiles, which are then chosen again."""
        return table.is_automatic and self.cost(table) != Cost()

    def choose(self, data: StageData) -> Addition | None:
        """Try pairs on the sample, then undecided ones on all rows, and fit those that interact.

        Without such pairs, only effects are fitted. The table ``is_automatic`` unless the user gave
        a number of tilings.
        """
        table, candidates = data.table, list(candidate_axes(data))
        pairs = candidate_pairs(candidates, data) if table.is_automatic else []
        # Under a log link, identifiers make the loss's second derivatives differ by orders of
        # magnitude between rows, and no one penalty suits all tiles. So the levels' effects are
        # fitted before the tiles.
        categories = [candidate for candidate in candidates if candidate.axis.edges is None]
        has_identifiers = any(category.n_levels > MIN_IDENTIFIERS for category in categories)
        effects_precede_tiles = has_identifiers and table.has_log_link and table.is_automatic
        with_effects = [
            category
            for category in categories
            if category.is_large or (effects_precede_tiles and category.n_levels >= MIN_LEVELS)
        ]
        linked = _interacting_in_sample(pairs, data) if pairs else []
        undecided = []
        if data.training.sample_share < 1:
            undecided = [pair for pair in pairs if pair not in linked and needs_more_rows(pair)]
            undecided = undecided[:_MAX_UNDECIDED_PAIRS]
        # Tiles that were fitted before the vectors have learned the pairs' training rows by heart,
        # and would leave the vectors too little to learn. So the vectors come first, and then new
        # tiles.
        earlier = data.without_last_term or data
        if (linked or undecided) and (problem := _problem(earlier)):
            tried = _in_solving_order(with_effects, *linked, *undecided)
            with _tuner(earlier, [member.axis for member in tried], problem) as tuner:
                for a, b in undecided:
                    if tuner.only([tried.index(a), tried.index(b)]).shows_interaction():
                        linked.append((a, b))
                if linked:
                    used = _in_solving_order(with_effects, *linked)
                    tuner = tuner.only([tried.index(member) for member in used])
                    if factors := _search(tuner, used, linked, table):
                        return Addition(factors, precedes_last=True)
        rows = earlier if effects_precede_tiles else data
        if with_effects and (problem := _problem(rows)):
            used = _in_solving_order(with_effects)
            with _tuner(rows, [member.axis for member in used], problem) as tuner:
                if factors := _search(tuner, used, [], table):
                    return Addition(factors, precedes_last=effects_precede_tiles)
        return None


def _search(
    tuner: FactorTuner, used: list[CandidateAxis], linked: list[Pair], table: TableFacts
) -> Factors | None:
    """Return the best factors, or ``None`` if they do not lower the validation loss.

    ``used`` lists the tuner's axes in its order, and the ``linked`` pairs among them get vectors.
    """
    n_levels = sum(member.axis.max_code + 1 for member in set(chain(*linked)))
    max_rank = min(_max_rank(n_levels * table.n_outputs, table.n_rows), _useful_rank(linked))
    links = tuple((used.index(a), used.index(b)) for a, b in linked) if max_rank else ()
    best = tuner.search(links, max_rank)
    if not tuner.comparison.is_better(best.scores, tuner.validation.base):
        return None
    return Factors.of(tuple(member.axis for member in used), best, tuner.problem)


@contextmanager
def _tuner(data: StageData, axes: Sequence[Axis], problem: FactorProblem) -> Iterator[FactorTuner]:
    """Yield a tuner over all training rows, which takes a pass to code them."""
    with factor_rows(data.training, axes) as rows:
        yield FactorTuner(problem, rows, Coded.of(data.validation, axes), data.training.seed)


def _in_solving_order(*groups: Iterable[CandidateAxis]) -> list[CandidateAxis]:
    """Return the groups' members once each, with those of most levels last.

    The axis that is solved last fits the others best, and that matters most for axes of many
    levels.
    """
    return sorted(dict.fromkeys(chain(*groups)), key=lambda member: member.axis.max_code)


def _problem(data: StageData) -> FactorProblem | None:
    """Return the loss in units of the rows' errors, or ``None`` if there is no error left."""
    validation, loss = data.validation, data.training.loss
    mean_weight = validation.weights.mean()
    weights = validation.weights / mean_weight
    gradients, curvatures = weighted_derivatives(loss, validation.base, validation.y, weights)
    curvature, errors = curvatures.mean(axis=0), np.sqrt((gradients**2).mean(axis=0))
    if not (errors.any() and curvature.all()):
        return None
    unit = np.where(errors > 0, errors, errors.max()) / curvature
    return FactorProblem(loss, unit, curvature * mean_weight)


def _interacting_in_sample(pairs: list[Pair], data: StageData) -> list[Pair]:
    """Return the pairs whose vectors, fitted to the sample, explain validation errors."""
    problem = _problem(data)
    if problem is None:
        return []
    on_sample = replace(data, training=data.training.with_rows(data.training.sample))

    def interacts(pair: Pair) -> bool:
        axes = [member.axis.limited_to(MAX_TILE_CODES) for member in pair]
        with _tuner(on_sample, axes, problem) as tuner:
            return tuner.shows_interaction()

    return list(compress(pairs, on_threads(interacts, pairs)))


def _max_rank(n_vectors: int, n_rows: int) -> int:
    """Return the longest vectors that the rows support and the memory holds, which may be zero."""
    n_weights = min(max(USUAL_WEIGHTS, _WEIGHTS_PER_ROW * n_rows), (1 + _MAX_RANK) * n_vectors)
    n_weights *= affordable_share(
        _TASK_BYTES_PER_WEIGHT * n_weights, _SOLVER_BYTES_PER_WEIGHT * n_weights
    )
    return max(int(n_weights / max(n_vectors, 1)) - 1, 0)


def _useful_rank(pairs: Sequence[Pair]) -> int:
    """Return the rank beyond which vectors would only imitate a table of all combinations."""
    n_levels = max((min(a.axis.n_codes, b.axis.n_codes) for a, b in pairs), default=0)
    return max(n_levels // _LEVELS_PER_DIMENSION, FIRST_RANK)


def _cost(table: TableFacts, sizes: list[int], has_vectors: bool) -> Cost:
    """Return the cost of factors for axes with these numbers of levels."""
    n_outputs = table.n_outputs
    n_vectors = sum(sizes) * n_outputs
    width, n_sweeps, n_solves = 1, WARM_SWEEPS, 1
    if has_vectors:
        width += min(FIRST_RANK, _max_rank(n_vectors, table.n_rows))
        n_sweeps, n_solves = n_sweeps + USUAL_SWEEPS, 2
    if table.is_solved_again:
        n_sweeps, n_solves = n_sweeps + FURTHER_SWEEPS, n_solves + 1
    summed = sorted(sizes)
    if summed[-1] >= MIN_PARTITIONED_LEVELS:  # Its tasks solve most levels, after a shuffle.
        summed[-1], n_solves = SHARED_LEVELS, 2 * n_solves
    sums_bytes = [FLOAT_BYTES * n_levels * n_outputs * n_sums(width) for n_levels in summed]
    task_sums_bytes = 2 * min(max(sums_bytes), MAX_SUMS_BYTES)
    cost = Cost(
        products=n_sweeps * len(sizes) * n_outputs * n_sums(width),
        task_bytes=streaming_bytes() + task_sums_bytes + _TASK_BYTES_PER_WEIGHT * width * n_vectors,
        client_bytes=task_sums_bytes + _SOLVER_BYTES_PER_WEIGHT * width * n_vectors,
        look_ups=n_sweeps * len(sizes) ** 2 * n_outputs * width,
    )
    if table.shares.in_memory:
        return cost
    coded_passes = n_sweeps * sum(ceil(n_bytes / MAX_SUMS_BYTES) for n_bytes in sums_bytes)
    return replace(
        cost,
        passes=n_solves + coded_passes,
        coded_passes=coded_passes,
        temporary_bytes=2 * table.n_rows * coded_row_bytes(len(sizes), n_outputs),
    )


STAGE = FactorStage()
