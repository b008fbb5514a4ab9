"""What a fit will do and cost. The fit, the dry run and the refusals all read this one plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from daskelm._data.columns.columns import Columns
from daskelm._data.rows.block import Block, total
from daskelm._data.rows.hashing import draw_seed
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import one_core, require_memory
from daskelm._data.scan.scan import sample_bytes
from daskelm._data.split.dependence import Forward, Given, Groups, Stretches
from daskelm._data.split.roles import Roles
from daskelm._data.split.splitters import Copies, Holdout, KFold, Splitter
from daskelm._errors import OptionError, UserError
from daskelm._fit.forecast.past import Past, look_back
from daskelm._fit.forecast.timing import Timing, timed
from daskelm._fit.held_out import HeldOut
from daskelm._fit.prepare.main_effects import MainEffects
from daskelm._fit.prepare.monotone import check_timing, constrained, directions
from daskelm._fit.prepare.pilot import Pilot
from daskelm._fit.prepare.roles import cast
from daskelm._fit.prepare.table import HELD_OUT_ROWS, TrainingTable
from daskelm._fit.prepare.trends import TRIAL_LAYER, with_trends
from daskelm._fit.settings import Settings, without_tiles
from daskelm._math.arrays import Floats
from daskelm._math.losses.huber import Huber
from daskelm._math.losses.logistic import OffsetLogLoss
from daskelm._model.model import Model
from daskelm._terms.dense.build.adaptive import ADAPTIVE_ROWS
from daskelm._terms.dense.build.builders import (
    Automatic,
    Frozen,
    LayerBuilder,
    Random,
    layer_builder,
)
from daskelm._terms.dense.layer import Features, Layer
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import Cost, Size, streaming_bytes
from daskelm._terms.dense.ridge.summarise import LARGEST_SVD
from daskelm._terms.tiles import budget
from daskelm._terms.tiles.fit import Leftover

_SAMPLE_COPIES = 4  # two being added, joined and trimmed; or as cells, numbers, inputs and a part


@dataclass(frozen=True)
class Draft:
    """A model in the making, and held-out rows with the scores that its terms so far give them."""

    model: Model
    held: HeldOut | None
    # With tiles: some rows' scores, from those of them that came before each of some times.
    replay: Callable[[Block, Floats], list[Floats]] | None = None
    leftover: Leftover | None = None  # by tiles, for factors


@dataclass(frozen=True)
class Stage(ABC):
    """Fits one term to what the earlier ones leave."""

    plan: "Plan"

    @property
    @abstractmethod
    def wanted(self) -> bool: ...

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def fit(self, draft: Draft) -> Draft: ...


@dataclass(frozen=True)
class Plan:
    """Made from what is known without reading a row, and settled by the scan."""

    table: TrainingTable
    settings: Settings
    frozen: Features | None
    roles: Roles
    layer_seed: int
    kinds: Sequence[type[Stage]]
    timing: Timing | None = None
    past: Past | None = None

    @classmethod
    def of(
        cls,
        rows: Rows,
        settings: Settings,
        seed: int,
        frozen: Features | None,
        kinds: Sequence[type[Stage]],
    ) -> "Plan":
        _check_options(rows, settings, frozen)
        _check_offset(rows, settings)
        if settings.offset is not None and settings.classify:
            settings = settings.with_loss(OffsetLogLoss(settings.readout.loss))
        # Tiles sample rows by position, which takes a pass only if nothing has counted them.
        rows = rows.numbered() if settings.tilings or settings.constrained else rows
        loss, own_seed = settings.readout.objective, settings.layer.random_state
        table = TrainingTable.of(rows, settings.layer, settings.labelling, frozen, loss)
        directions(settings.monotonic_cst, table.columns)  # refuses unknown columns before a pass
        layer_seed = seed if own_seed is None else draw_seed(own_seed)
        roles = Roles(seed=seed, frozen=bool(frozen))
        return cls(table, settings, frozen, roles, layer_seed, kinds).affordable()

    def settled(self, most_blocks: int | None = None) -> "Plan":
        """After a pass for the kinds of column, the classes and a sample, and any ``eval_set``."""
        table = self.table.scanned(self._n_examples, self.layer_seed, self.tiled, most_blocks)
        table = _one_output(constrained(table, self.settings), self.settings)
        plan = replace(self, table=table)
        plan = plan if plan.tiled else replace(plan, settings=without_tiles(plan.settings))
        plan = plan.affordable()
        table, timing = table.with_eval_set(self.options.objective), None
        if "time" in table.rows.metadata:
            table, timing = timed(table, self.settings, self.layer_seed)
            check_timing(timing, table.columns)
        elif table.eval_set:
            table = replace(table, columns=with_trends(table, Given(), self.layer_seed, False))
        plan = replace(plan, table=table, timing=timing)
        splitter = plan.choose_splitter()
        table, roles = cast(table, replace(plan.roles, splitter=splitter), plan.options, plan.tiled)
        # A pass, if the layer needed no scan and the solver must know the number of rows.
        if splitter or (self.frozen and self.frozen.layer.width > LARGEST_SVD):
            table = replace(table, rows=table.rows.counted())
        return replace(plan, table=table, roles=roles)

    def with_past(self) -> "Plan":
        """With a time, after the passes that find the series and take out their history."""
        if self.timing is None:
            return self
        table, past = look_back(self.table, self.timing, self.settings, self.layer_seed)
        return replace(self, table=table, past=past)

    def with_pilot(self) -> "Plan":
        """With Huber's loss, after a fit to the sample has found its threshold."""
        table, loss = self.table, self.options.objective
        if not isinstance(loss, Huber):
            return self
        layer = self._trial_layer(replace(table.columns, monotone={}))
        with one_core():
            pilot = Pilot.fit(table.coded_examples, layer)
        loss = replace(loss, threshold=pilot.threshold, centre=pilot.centre)
        return replace(
            self, table=table.advised(pilot.tame), settings=self.settings.with_loss(loss)
        )

    def with_main_effects(self) -> "Plan":
        """With constraints, after a fit to the sample has found what to leave to the tiles."""
        if not (table := self.table).columns.monotone:
            return self
        sample = table.coded_examples
        transform = self.options.objective.ridge_transform(sample.y, sample.weights)
        with one_core():
            effects = MainEffects.fit(sample, self._trial_layer(table.columns), transform)
        return replace(self, table=table.advised(effects.mark))

    def _trial_layer(self, columns: Columns) -> Layer:
        builder = self.builder if self.frozen else Random(TRIAL_LAYER, self.layer_seed)
        return builder.build(self.table.scan, columns, None).layer

    @property
    def stages(self) -> list[Stage]:
        return [stage for kind in self.kinds if (stage := kind(self)).wanted]

    @property
    def cost(self) -> Cost:
        """Of all that follows the scan, and the memory of the scan's sample."""
        examples = sample_bytes(self._n_examples, self.table.n_rows, self.table.columns.count)
        scan = Cost(0, 0, streaming_bytes() + _SAMPLE_COPIES * examples, _SAMPLE_COPIES * examples)
        return total(scan, *(stage.cost for stage in self.stages))

    @property
    def size(self) -> Size:
        """The least that the problem can measure, before its layer is built."""
        return self.table.least_size(self.settings.layer)

    @property
    def options(self) -> ReadoutOptions:
        """Of the read-out, which validates by splits if the user said how or rows are copied."""
        options = self.settings.readout
        by_splits = self.table.dependence_given or isinstance(self.roles.splitter, Copies)
        return replace(options, criterion="kfold") if by_splits else options

    @property
    def builder(self) -> LayerBuilder:
        settings = self.settings
        if self.frozen:
            return Frozen(self.frozen)
        if settings.hidden == "auto":
            return Automatic(settings.layer, self.layer_seed, self.tiled)
        return layer_builder(settings.layer, self.layer_seed)

    @property
    def tiled(self) -> bool:
        """Whether to try tiles. Where they cannot be had, "auto" goes without."""
        tilings, n_rows, n_outputs = self.settings.tilings, self.table.n_rows, self.table.n_outputs
        if self.settings.constrained:  # nothing else may read those columns
            return True
        if tilings == "auto":
            enough = n_rows is None or n_rows >= budget.FEWEST_ROWS
            return enough and n_outputs <= budget.MOST_OUTPUTS and not self.table.few_events
        if tilings and n_outputs > budget.MOST_OUTPUTS:
            raise UserError(
                f"Tiles serve up to {budget.MOST_OUTPUTS} classes or targets, not {n_outputs}.",
                "Use `tilings=0`.",
            )
        return bool(tilings)

    def drawing(self, size: Size) -> Roles:
        """The roles, with the shares of the rows that sparse terms and their start draw."""
        table, n_rows = self.table, size.n_rows or 1
        roles, n_judges = self.roles, min(n_rows / 5, budget.MOST_HELD_OUT)
        if roles.splitter:
            n_judges = n_rows * roles.judges(table.examples.block).mean()
        n_given = table.eval_set and table.eval_set.n_rows
        shares = budget.shares_of(size, table.columns, n_rows - n_judges, n_given or n_judges)
        return replace(roles, shares=shares)

    @property
    def _n_examples(self) -> int:
        """How many sampled rows with their targets a fit needs beyond the usual, or else zero."""
        if self.tiled:
            return ADAPTIVE_ROWS
        few_judge = self.table.rows.metadata or (self.options.iterative and self.options.validation)
        piloted = isinstance(self.options.objective, Huber)
        return self.builder.n_examples or (4 * HELD_OUT_ROWS if few_judge or piloted else 0)

    def choose_splitter(self) -> Splitter | None:
        table, settings, seed = self.table, self.settings, self.roles.seed
        if table.rows.eval_set:
            return Given()
        if metadata := table.rows.metadata:
            sample = table.examples.block
            if self.timing and self.tiled:
                return Stretches.of(sample, self.timing.shortest_stretch)
            splitter = Groups.of(sample, seed) if "groups" in metadata else Forward.of(sample)
            # Shaping a layer or tilings on one split's training rows spoils the other splits.
            shaped = self.tiled or (settings.layer.weights == "adaptive" and not self.frozen)
            return splitter.once() if shaped else splitter
        if self.tiled:
            return Holdout(seed=seed, period=max((table.n_rows or 0) // budget.MOST_HELD_OUT, 5))
        return KFold(seed=seed) if settings.readout.validation == "kfold" else None

    def affordable(self) -> "Plan":
        """Refuse what can already be seen to fail, before more time or memory goes into it."""
        cost, what = self.cost, f"A fit of {self.size.width:,} columns"
        remedy = "Use fewer neurons, threads or `tilings`."
        require_memory(cost.task_bytes, cost.client_bytes, what, remedy)
        return self


def _one_output(table: TrainingTable, settings: Settings) -> TrainingTable:
    """Refuse several where only one is served, and have classes carry their offsets."""
    loss, has_offset = settings.readout.objective, settings.offset is not None
    if table.n_outputs > 1 and has_offset:
        raise OptionError("`offset` needs one target, or two classes.")
    if table.n_outputs > 1 and isinstance(loss, Huber):
        raise OptionError("`loss='huber'` needs one target.")
    return replace(table, odds=loss) if has_offset and settings.classify else table


def _check_offset(rows: Rows, settings: Settings) -> None:
    has_offset = settings.offset is not None
    if rows.eval_set and has_offset != ("offset" in rows.eval_set.metadata):
        raise OptionError(
            "`offset` must be given for the rows to validate on if, and only if, it is for the "
            "rows to train on."
        )
    if has_offset and "time" in rows.metadata:
        raise OptionError(
            "`offset` does not work with `time`, since a forecast has none. Validate on later "
            "rows with `eval_set`."
        )
    if has_offset and settings.classify and settings.readout.objective.quadratic:
        raise OptionError("For classes, `offset` is in log odds and needs `loss='log_loss'`.")


def _check_options(rows: Rows, settings: Settings, frozen: Features | None) -> None:
    options, n_ways = settings.readout, len({*rows.metadata} - {"offset"}) + bool(rows.eval_set)
    for name in ("horizon", "series"):
        if getattr(settings, name) is not None and "time" not in rows.metadata:
            raise OptionError(f"`{name}` needs `time`.")
    if n_ways > 1:
        raise OptionError("Give only one of `groups`, `time` and `eval_set`.")
    if n_ways and (options.criterion in ("loo", "gcv") or options.neuron_step):
        name = "neuron_step" if options.neuron_step else f"criterion={options.criterion!r}"
        raise OptionError(
            f"`{name}` leaves out single rows, and so cannot follow `groups`, `time` or `eval_set`."
        )
    adaptive = frozen.shaping_rows if frozen else settings.layer.weights == "adaptive"
    if adaptive and options.criterion == "gcv":
        raise OptionError(
            "`criterion='gcv'` cannot leave out the rows that an adaptive layer has seen. "
            "Use `criterion='loo'`."
        )
