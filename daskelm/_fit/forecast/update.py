"""A forecast's part of an update: checking the new rows, and advancing each series' state.

A series' *state* is that of its *banks* (ensembles) of exponential smoothers, whose weighted mean
is the *mixture*. The *static terms* are the rest of the model, and the *coupling* says whether they
add to a state or multiply it. A series' *slow level* is a piecewise linear curve through its past
values, stored as ``heights`` at ``knots``. Its *deviation* is the root mean square of its values
around that curve. The static terms weight a series' rows by its inverse square.

An `Outlook` has the time *axis*, which numbers times as *steps*, and a `Catalogue` that lists the
series. A `CellGrid` lays rows out as *histories*, which are matrices of series by steps. The new
rows' ``survey`` is what a first pass has found in them, such as their ranges and their series.
"""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from daskelm._errors import UserError
from daskelm._fit.forecast.future import REPEATED_STEPS, check_new_times, time_as_text
from daskelm._fit.forecast.normalise import MAX_KNOTS, Normalisation, coupling_for, slow_levels
from daskelm._fit.forecast.stage import run_banks
from daskelm._fit.forecast.timing import usual_window
from daskelm._fit.new_rows import NewRows
from daskelm._math.arrays import Ints
from daskelm._model.model import Model
from daskelm._terms.series.history import CellGrid
from daskelm._terms.series.index import Catalogue, SeriesIndex
from daskelm._terms.series.mixture import ADJUSTED, MIN_FACTOR, Mixture
from daskelm._terms.series.outlook import Outlook, SeriesErrors
from daskelm._terms.series.term import Curves, SeriesForecast, SeriesState

# A stray time is so far from the others that it is a mistake. To find one, the new rows' times are
# joined by the model's last steps, each repeated for its rows. Beside this many rows per step, a
# time with one or two rows stands out.
_OLD_STEPS = 2000
_MAX_OLD_ROWS_PER_STEP = 6


def moved_on(model: Model, new: NewRows) -> Outlook:
    """Return the outlook with the new rows' times and series, unless a time must be a mistake."""
    outlook = model.outlook
    assert outlook and new.survey.catalogue
    axis, times = outlook.axis, new.survey.ranges.values[:, -1]  # the first and last new time
    old_times = axis.times(axis.last_step - np.arange(min(axis.n_steps, _OLD_STEPS)))
    rows_per_step = np.clip(round(model.n_rows / axis.n_steps), 1, _MAX_OLD_ROWS_PER_STEP)
    # The usual window is the range of the times, without any stray ones.
    _, latest = usual_window(np.r_[old_times.repeat(rows_per_step), new.sample.time])
    has_stray_rows = times[0] <= latest < times[1]
    # Rows after a pause may all lie beyond the usual window, and then the last is judged too.
    judged_time = times[1:] if latest < times[0] else times[:1]
    is_too_far = axis.steps(judged_time)[0] - axis.last_step > axis.n_steps + axis.horizon
    if has_stray_rows or is_too_far:
        raise UserError(
            f"A new row has the time {time_as_text(times[1], axis, model.columns)}, long after "
            "the others. Every forecast would start from there.",
            "Correct the time, or fit on all rows.",
        )
    check_new_times(outlook, new.sample.X, new.sample.time, model.columns)
    if outlook.catalogue:
        _warn_of_overlap(outlook.catalogue, new.survey.catalogue)
    if model.series_state:
        _warn_of_odd_series(outlook, new.survey.catalogue)
    axis = replace(axis, last_step=max(axis.last_step, int(axis.steps(times)[1])))
    # The catalogue keeps only the columns that are still constant within every series.
    catalogue = outlook.catalogue and (outlook.catalogue + new.survey.catalogue).without_varying()
    return replace(outlook, axis=axis, catalogue=catalogue)


def _warn_of_overlap(old: Catalogue, new: Catalogue) -> None:
    """Warn if any series' new rows begin no later than its old ones ended."""
    if n_series := np.sum(new.first <= old.last_times_of(new.names)):
        warnings.warn(
            f"In {n_series:,} series, some new rows are no later than the model's last. They do "
            "not move the states, and any that the model has seen count twice in its other terms.",
            stacklevel=2,
        )


def _warn_of_odd_series(outlook: Outlook, new: Catalogue) -> None:
    """Warn of series with more new rows than steps, and of series that may have been renamed."""
    axis, old = outlook.axis, outlook.catalogue
    n_steps = axis.steps(new.last) - axis.steps(new.first) + 1
    n_steps += axis.n_clock_change_steps(n_steps.max())
    if axis.is_regular and not outlook.has_repeated_steps and (new.n_rows > n_steps).any():
        warnings.warn(REPEATED_STEPS, stacklevel=2)
    if old is None:
        return
    n_new = np.sum(old.index.of_names(new.names) == len(old))
    is_silent = new.index.of_names(old.names) == len(new)
    n_silent = np.sum(is_silent & (axis.steps(old.last) == axis.last_step))
    if n_new and n_silent:
        warnings.warn(
            f"{n_new:,} series are new, while {n_silent:,} have no new rows. If any was renamed, "
            "use its old name, or it is forecast twice.",
            stacklevel=2,
        )


@dataclass(frozen=True)
class SeriesUpdate:
    """The series of a model and of an update's rows.

    Attributes
    ----------
    state
        The model's mixture, which has only the old series, and its slow levels, deviations and
        holidays, which include the new series already.
    places
        For each series and output, its row in that mixture, or a negative number if it is new.
    normalisation
        It takes each series' level out of the new rows, so that the static terms are not credited
        with what the states will follow.
    """

    outlook: Outlook
    state: SeriesState
    places: Ints
    normalisation: Normalisation

    @classmethod
    def of(cls, model: Model, new: NewRows, outlook: Outlook) -> "SeriesUpdate":
        """Find the series' levels in the new rows, by one pass."""
        term, catalogue = model.series_state, new.survey.catalogue
        assert term and catalogue and model.outlook
        suggested = coupling_for(model.loss, bool(model.classes), new.sample.y)
        state = term.state_for_update(model.outlook.axis, model.loss, suggested)
        index = SeriesIndex.of(np.vstack([term.index.names, catalogue.names]), outlook.series)
        old_places = term.index.of_names(index.names)
        old_places[old_places == len(term.index)] = -1
        axis, coupling = outlook.axis, state.mixture.coupling
        first_step = int(axis.steps(catalogue.first).min())
        grid = CellGrid.of(axis, index, first_step, model.n_outputs, new.survey.n_rows)
        places = grid.rows(old_places).ravel()
        if holidays := state.holidays:
            # A new series has negative places, and so gets the mean factors that are appended.
            by_series = holidays.factors.reshape(len(term.index), model.n_outputs, -1)
            factors = np.vstack([holidays.factors, by_series.mean(axis=0)])
            state = replace(state, holidays=replace(holidays, factors=factors[places]))

        # A curve is constant after its last knot. With both knots before the new rows, each series
        # therefore gets a single level for all of those.
        knots = grid.first_step - np.array([2.0, 1.0])
        histories = grid.histories(new.rows, coupling, model.static_predictor)
        levels, new_deviations = slow_levels(grid, coupling, histories, knots)
        levels = _with_forecast_levels(levels, grid, old_places, state.mixture, new, outlook)
        deviations = None
        if state.deviations is not None:
            kept = np.where(old_places[:, None] < 0, new_deviations, state.deviations[old_places])
            past = _extended(state.past, old_places, levels, grid.steps.mean())
            state = replace(state, past=past, deviations=kept)
            # A series that has become wilder counts for less, but one calm week adds no weight.
            deviations = np.maximum(kept, new_deviations)
        levels_to_remove = None if model.classes else levels
        normalisation = Normalisation(grid, coupling, levels_to_remove, deviations, holidays)
        return cls(outlook, state, places, normalisation)

    def run_on(self, model: Model, new: NewRows) -> Model:
        """Return the model with its series' states advanced over the new rows, by one more pass.

        ``model`` has only the static terms, which have been updated already.
        """
        grid, state = self.normalisation.grid, self.state
        histories = grid.histories(new.rows, state.mixture.coupling, model.static_predictor)
        mixture, _, new_naive = run_banks(
            state.mixture, self.places, grid, histories, state.holidays, self.outlook.naive_period
        )
        term = SeriesForecast.of(grid.axis, grid.index, replace(state, mixture=mixture))

        # Each series has the error of its seasonal naive forecast, by which MASE divides, and may
        # have ``scales``, the usual size of its errors for intervals. Only those follow new rows.
        errors = old = self.outlook.errors
        if old:
            old_naive = old.naive[old.index.of_names(grid.index.names)].ravel()
            errors = SeriesErrors.of(grid.index, np.where(old_naive > 0, old_naive, new_naive))
            errors = errors if old.scales is None else errors.with_scales_of(term)
        return replace(
            model, terms=(*model.terms, term), outlook=replace(self.outlook, errors=errors)
        )


def _with_forecast_levels(
    levels: Curves,
    grid: CellGrid,
    old_places: Ints,
    mixture: Mixture,
    new: NewRows,
    outlook: Outlook,
) -> Curves:
    """Return the levels, but the old forecast for series whose rows mostly have an added value.

    That is a value of a category that the fit has not seen, such as a new kind of promotion. If it
    lasts as long as the update, a level from the new rows would take its whole effect.
    """
    X, series = new.sample.X, grid.index(new.sample.X)
    fixed_columns = outlook.catalogue.fixed_columns if outlook.catalogue else outlook.series
    has_added_value = np.zeros(len(series), bool)
    for column, category in new.growth.columns.categories.items():
        # Without an indicator for rare values, those beyond the common ones are from updates.
        if column not in fixed_columns and category.width == category.n_common:
            is_added = X[:, column] >= category.n_common
            # A value that most rows have cannot be told from a shift of all series.
            has_added_value |= is_added & (is_added.mean() < 0.5)
    n_added = np.bincount(series, weights=has_added_value, minlength=len(old_places))
    n_rows = np.bincount(series, minlength=len(old_places))
    chosen = np.flatnonzero((n_added > n_rows / 2) & (old_places >= 0))
    if not (len(chosen) and ADJUSTED in mixture.forecasters):
        return levels
    ways = mixture.ways(grid.rows(old_places[chosen])[..., None], grid.steps[: grid.axis.horizon])
    heights = levels.heights.copy()
    forecasts = ways[..., ADJUSTED].mean(axis=-1)[:, None]
    # A series that was forecast near zero and is now far above that keeps its new level.
    has_revived = mixture.coupling.is_relative & (forecasts < MIN_FACTOR * heights[chosen])
    heights[chosen] = np.where(has_revived, heights[chosen], forecasts)
    return replace(levels, heights=heights)


def _extended(past: Curves, old_places: Ints, new_levels: Curves, middle: float) -> Curves:
    """Return the slow levels with a further knot, at each series' level in the new rows.

    ``old_places`` has each series' row in ``past``, or -1. ``middle`` is the new rows' mean step.
    """
    latest = new_levels.heights[:, -1:]
    heights = np.where(old_places[:, None, None] < 0, latest, past.heights[old_places])
    if middle <= past.knots[-1]:
        return Curves(past.knots, heights)
    # A level of exactly zero means that the series had no new rows.
    heights = np.hstack([heights, np.where(latest == 0, heights[:, -1:], latest)])
    knots = np.r_[past.knots, middle]
    if len(knots) <= MAX_KNOTS:
        return Curves(knots, heights)
    crowded = 1 + np.argmin(knots[2:] - knots[:-2])
    return Curves(np.delete(knots, crowded), np.delete(heights, crowded, axis=1))
