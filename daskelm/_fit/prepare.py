"""All that comes before any weights are fitted: checking the options, scanning and planning.

The *scan* is the first pass over the rows. It decides how each column is read (its *encoder*),
counts each column's distinct values (its *tally*), and draws a random sample, the table's
``examples``. `Rows` are a lazy table, a `Block` is a chunk of it, and their ``metadata`` names what
the user gave beside X, y and the weights, such as "time".

A model is a hidden layer with its read-out, perhaps followed by *sparse terms*, which look their
weights up in tables such as *tiles*, the cells of grids. The plan has one of its ``stages`` for
each of those, and its ``roles`` say which rows train and which validate. An *adaptive* layer has
neurons that are learned from the targets of some sampled rows, its ``shaping_rows``. A fit with a
time has a ``timing``, whose ``cuts`` are the times at which its backtests begin.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from daskelm._data.columns.columns import Columns, find_columns
from daskelm._data.columns.encoders import Text
from daskelm._data.columns.levels import are_identifiers, warn_of_letter_case
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import draw_seed
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.kinds import fit_category
from daskelm._data.scan.sample import cell_fingerprints
from daskelm._data.split.duplicates import MIN_LARGE_SHARE
from daskelm._data.split.splitters import EvalSetSplit
from daskelm._data.table import TrainingTable
from daskelm._data.text.cells import Cells
from daskelm._data.text.packed import as_arrow
from daskelm._errors import OptionError, UserError
from daskelm._fit.forecast.timing import Timing, timed
from daskelm._fit.forecast.trends import with_trends
from daskelm._fit.plan import Plan, make_plan, obstacle_to_sparse_terms
from daskelm._fit.settings import Settings
from daskelm._fit.words import with_words
from daskelm._math.losses.regression import Huber
from daskelm._terms.dense.hidden_layer import Features
from daskelm._terms.dense.ridge.hth_tsqr import MAX_SQUARE_WIDTH
from daskelm._terms.series.index import groups_of, names_of


def first_plan(
    rows: Rows, settings: Settings, seed: int, frozen: Features | None
) -> tuple[TrainingTable, Plan]:
    """Return the table and its plan before the scan, and refuse what can be seen to fail.

    ``frozen`` is a hidden layer from another fit, which this one uses as it is.
    """
    _check_validation_options(rows, settings, frozen)
    _check_offset(rows, settings)
    rows = _with_declared_series(rows, settings)
    if settings.wants_sparse_terms:
        # Their samples are drawn by row number. This takes a pass if the rows are not yet counted.
        rows = rows.numbered()
    table = TrainingTable.of(
        rows,
        settings.labelling,
        settings.readout.objective,
        fitted_columns=frozen.columns if frozen else None,
        allow_missing=settings.layer.missing == "impute",
    )
    if settings.text and not frozen:
        places = find_columns(settings.text, table.columns.labels or (), "For `text`, X")
        table = _with_texts(table, places, Text(has_words=True))
    _directions(settings, table.columns)  # This refuses unknown columns.
    given_seed = settings.layer.random_state
    layer_seed = seed if given_seed is None else draw_seed(given_seed)
    unscanned = replace(table, columns_are_fitted=False)
    return table, make_plan(unscanned, settings, seed, layer_seed, frozen)


def final_plan(
    table: TrainingTable, plan: Plan, frozen: Features | None, max_blocks: int | None = None
) -> tuple[TrainingTable, Plan]:
    """Scan the table and any ``eval_set``, and return it with the plan that then follows.

    With ``max_blocks``, the scan reads only that many blocks, which is enough for a dry run.
    """
    settings, layer_seed = plan.settings, plan.dense.seed
    unscanned, loss = table, settings.readout.objective
    # In a forecast, a series' own history says more than the words of its name would.
    reads_words = settings.wants_sparse_terms and not (frozen or settings.is_forecast)
    table = table.scanned(plan.n_examples, layer_seed, bool(plan.stages), max_blocks, reads_words)
    if plan.stages and not frozen and obstacle_to_sparse_terms(table, settings):
        # The scan has ruled out sparse terms, so the table is prepared for a hidden layer alone.
        if table.repeats.share >= MIN_LARGE_SHARE:
            # Many rows repeat, so this scan samples distinct rows. Otherwise every row might be a
            # copy of one to which the layer is adapted, and none could validate it.
            table = unscanned.scanned(plan.n_examples, layer_seed, False, max_blocks, reads_words)
        assert table.scan
        n_indicators = table.scan.indicators_in_place_of_tiles  # These are one-hot inputs.
        table = replace(table, columns=table.scan.fit_columns(table.columns, True, n_indicators))
    _warn_of_leak(table)
    table = _with_constraints(_with_series_in_any_case(table, settings), settings)
    if table.n_outputs > 1:
        if settings.constrained:
            raise OptionError("`monotonic_cst` needs one target, or two classes.")
        if settings.has_offset:
            raise OptionError("`offset` needs one target, or two classes.")
        if isinstance(loss, Huber):
            raise OptionError("`loss='huber'` needs one target.")

    table, timing = table.with_eval_set(loss), None
    if "time" in table.rows.metadata:
        table, timing = timed(table, settings, layer_seed)
        _check_monotone_series(timing, table.columns)
    elif table.eval_set:  # If its times are later ones, no neuron may read them.
        columns = with_trends(table, EvalSetSplit(), layer_seed, has_states=False)
        table = replace(table, columns=columns)
    if reads_words and not max_blocks:
        table = with_words(table, loss, layer_seed, timing.cuts if timing else None)
        # A text is kept only if a bag-of-words model of it was found to help.
        helpful = {words.column for words in table.columns.words}
        useless = [
            column
            for column, encoder in table.columns.encoders.items()
            if isinstance(encoder, Text) and encoder.has_words and column not in helpful
        ]
        if useless:  # Without those texts, rows may be equal, which only a new scan can tell.
            return final_plan(_with_texts(unscanned, useless, Text()), plan, frozen)
    plan = make_plan(table, settings, plan.roles.seed, layer_seed, frozen, timing)

    if plan.roles.fold_keys:  # These hashes put the copies of a row into one fold.
        keys = plan.roles.fold_keys.mark(table.numeric_examples).fold_key
        table = table.with_examples(fold_key=keys)
    # This takes a pass if the layer needed no scan, and the solver must know the number of rows.
    if plan.roles.splitter or (frozen and frozen.layer.width > MAX_SQUARE_WIDTH):
        table = replace(table, rows=table.rows.counted())
    return table, plan


def _with_texts(table: TrainingTable, places: list[int], encoder: Text) -> TrainingTable:
    """Return a table whose columns at these positions have this encoder of text."""
    encoders = table.columns.encoders | dict.fromkeys(places, encoder)
    return replace(table, columns=replace(table.columns, encoders=encoders))


def _check_validation_options(rows: Rows, settings: Settings, frozen: Features | None) -> None:
    """Refuse options that ask for two ways to validate, or for one that the layer would spoil."""
    options = settings.readout
    for name in ("horizon", "series", "season", "holidays"):
        if getattr(settings, name) is not None and "time" not in rows.metadata:
            raise OptionError(f"`{name}` needs `time`.")
    if "groups" in rows.metadata and rows.eval_set:
        raise OptionError("Give only one of `groups` and `eval_set`.")
    are_dependent = "groups" in rows.metadata or "time" in rows.metadata or rows.eval_set
    # With a ``neuron_step``, the number of neurons is chosen by leave-one-out, in such steps.
    if are_dependent and (options.criterion in ("loo", "gcv") or options.neuron_step):
        name = "neuron_step" if options.neuron_step else f"criterion={options.criterion!r}"
        raise OptionError(
            f"`{name}` leaves out single rows, and so cannot follow `groups`, `time` or `eval_set`."
        )
    is_adaptive = frozen.shaping_rows if frozen else settings.layer.weights == "adaptive"
    if is_adaptive and options.criterion == "gcv":
        raise OptionError(
            "`criterion='gcv'` cannot leave out the rows that an adaptive layer has seen. "
            "Use `criterion='loo'`."
        )


def _warn_of_leak(table: TrainingTable) -> None:
    """Warn if a column of X has the name of a target, and in the sample its values too."""
    names = table.rows.names or ()
    for output, name in enumerate(table.rows.target_names):
        if name in names and table.has_examples and isinstance(table.examples.X, pd.DataFrame):
            column = table.examples.X.iloc[:, names.index(name)]
            targets = table.examples.y.reshape(len(column), -1)[:, output]
            if (cell_fingerprints(Cells.of(column)) == cell_fingerprints(Cells.of(targets))).all():
                warnings.warn(f"The column {name!r} of X is the target. Drop it.", stacklevel=2)


def _check_offset(rows: Rows, settings: Settings) -> None:
    """Refuse an offset that some rows lack, or that the model could not use."""
    if rows.eval_set and settings.has_offset != ("offset" in rows.eval_set.metadata):
        raise OptionError(
            "`offset` must be given for the rows to validate on if, and only if, it is for the "
            "rows to train on."
        )
    if settings.has_offset and settings.classify and settings.readout.objective.quadratic:
        raise OptionError("For classes, `offset` is in log odds and needs `loss='log_loss'`.")
    if settings.has_offset and settings.holidays and not settings.readout.objective.has_log_link:
        raise OptionError(
            "`holidays` multiply a forecast, and could not act on an `offset` that is added to it. "
            "Make the offset an input, or give its logarithm with `loss='poisson'`."
        )


def _directions(settings: Settings, columns: Columns) -> dict[int, int]:
    """Return the direction, 1 or -1, of each monotone column by its position."""
    given, places = settings.monotonic_cst, list(range(columns.n_given))
    if given is None:
        return {}
    if isinstance(given, Mapping):
        labels = columns.labels or tuple(map(str, places))
        places = find_columns(tuple(map(str, given)), labels, "For a monotone constraint, X")
    elif len(given) != len(places):
        raise OptionError(f"`monotonic_cst` has {len(given)} entries, and X {len(places)} columns.")
    pairs = sorted(zip(places, settings.monotone_directions, strict=True))
    return {place: int(direction) for place, direction in pairs if direction}


def _with_constraints(table: TrainingTable, settings: Settings) -> TrainingTable:
    """Return a scanned table whose columns know their monotone constraints."""
    columns = table.columns
    directions = _directions(settings, columns)
    if settings.hidden == "frozen" and directions != columns.monotone:
        raise OptionError(
            "A frozen layer must come from a model with the same `monotonic_cst`, since neurons "
            "may not read a constrained column."
        )
    for column in directions:
        if (kind := columns[column].kind) not in ("number", "boolean"):
            raise UserError(
                f"Column {columns.name(column)!r} is a {kind}, and only numbers can be monotone.",
                "Leave it out of `monotonic_cst`, or give its order as a number.",
            )
    return replace(table, columns=replace(columns, monotone=directions))


def _check_monotone_series(timing: Timing, columns: Columns) -> None:
    """Refuse a constraint on the time or the series, since each series' baseline moves freely."""
    if clashes := columns.monotone.keys() & {*timing.series, timing.axis.column}:
        raise UserError(
            f"Column {columns.name(min(clashes))!r} is the time or names a series, so it cannot "
            "be monotone.",
            "Leave it out of `monotonic_cst`, or name other `series`.",
        )


def _with_declared_series(rows: Rows, settings: Settings) -> Rows:
    """Return rows whose series' names keep their spelling, so that "1.1" is not "1.10"."""
    if not (settings.series_names and rows.names):
        return rows
    return rows.apply(_as_categories, settings.series_columns(Columns.of(rows, True)))


def _with_series_in_any_case(table: TrainingTable, settings: Settings) -> TrainingTable:
    """Return the scanned table in which "Tea" and "tea" name one series.

    The series' columns were declared categories, in which letter case would otherwise count. It
    still counts in identifiers such as "S01", and if both spellings have rows at one time.
    """
    columns, scan = table.columns, table.scan
    series = settings.series_columns(columns) or ()
    if not (series and scan and scan.moments and scan.tallies):
        return table

    def n_series_times(columns: Columns) -> int:
        """Return how many distinct pairs of a series and a time the sample has."""
        sample = columns.read(table.examples.block)
        return int(groups_of(names_of(sample.X, series), sample.time).max()) + 1

    for column in sorted(columns.categories.keys() & series):
        tally, category = scan.tallies.items[column], columns.categories[column]
        if not are_identifiers(tally.words):
            row_weight = scan.moments.min_weight
            n_indicators = category.n_common  # So many of its levels have a one-hot input.
            any_case = fit_category(tally, row_weight, True, n_indicators, case_sensitive=False)
            candidate = replace(columns, encoders=columns.encoders | {column: any_case})
            if not any_case.merged or n_series_times(candidate) == n_series_times(columns):
                columns, category = candidate, any_case
        if isinstance(category.levels, tuple):
            levels = as_arrow(category.levels)
            warn_of_letter_case(columns.name(column), levels, levels)
    return replace(table, columns=columns)


def _as_categories(block: Block, series: tuple[int, ...]) -> Block:
    """Return the block with those of the columns ``series`` that hold text made categorical."""
    if not isinstance(block.X, pd.DataFrame):
        return block
    names = block.X.iloc[:, list(series)]
    texts = [label for label in names if pd.api.types.is_string_dtype(names[label].dtype)]
    return replace(block, X=block.X.astype(dict.fromkeys(texts, "category")))
