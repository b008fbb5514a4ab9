"""The first stage of every fit: the hidden layer and its read-out."""

from dataclasses import replace

from daskelm._data.rows.rows import Rows
from daskelm._fit.held_out import held_out_scores
from daskelm._fit.plan import Draft, Stage
from daskelm._fit.prepare.offsets import weight_ratio
from daskelm._fit.prepare.table import TrainingTable
from daskelm._fit.prepare.units import Units
from daskelm._fit.settings import Settings
from daskelm._math.checks import is_real
from daskelm._model.model import Model
from daskelm._terms.dense.layer import Features
from daskelm._terms.dense.readout.choose import choose_solver
from daskelm._terms.dense.readout.solver import Cost, Readout, Size, Solver
from daskelm._terms.dense.readout.start import StartRidge

_SHAPING_WORK = 5e8  # measured: an adaptive layer on a full sample


class DenseStage(Stage):
    wanted = True

    @property
    def cost(self) -> Cost:
        cost = self.solver(self.plan.size).cost
        work = _SHAPING_WORK * bool(self.plan.builder.n_examples)
        return replace(cost, passes=cost.passes + self._reweighted, sample_work=work)

    @property
    def _reweighted(self) -> bool:
        """Whether offsets have changed the weights, beside which ``alpha`` has its meaning."""
        plan = self.plan
        return (
            plan.settings.offset is not None and plan.options.objective.positive and not plan.tiled
        )

    def solver(self, size: Size) -> Solver:
        """Raises an error if none fits in memory."""
        plan, splitter = self.plan, self.plan.roles.splitter
        if not plan.tiled:
            return choose_solver(
                plan.options if splitter else plan.settings.readout, size, splitter
            )
        units = Units.of(plan.table, plan.options)
        examples = units.divided(plan.table.coded_examples) if splitter else None
        return StartRidge(plan.options, size, splitter, plan.drawing(size), examples)

    def fit(self, draft: Draft | None = None) -> Draft:
        plan, table, roles = self.plan, self.plan.table, self.plan.roles
        features = plan.builder.build(table.shaping(roles), table.columns, table.classes)
        solver = self.solver(table.size(features))
        units, rows = Units.of(table, plan.options), table.encoded(features, roles)
        rows = table.aimed(rows) if plan.tiled else rows
        if self._reweighted:
            readout = _fit_in_scale(
                solver, rows, features, weight_ratio(table.rows, solver.options.objective)
            )
        else:
            readout = units.restore(solver.fit(units.divide(rows), features.layer))
        model = assemble(table, features, readout, plan.settings)
        # A start is judged together with the terms that follow it.
        return Draft(model, None if readout.start else held_out_scores(model, table, roles))


def _fit_in_scale(solver: Solver, rows: Rows, features: Features, ratio: float) -> Readout:
    """Fit rows whose mean loss is ``ratio`` times the one that penalties and losses refer to."""
    options = solver.options
    if options.alphas is not None:
        alpha = ratio * (options.alpha if is_real(options.alpha) else options.alphas)
        solver = replace(solver, options=replace(options, alpha=alpha))
    readout = solver.fit(rows, features.layer)
    choice = readout.choice
    alphas = choice.alphas / ratio if options.alphas is None else options.alphas
    alpha = float(alphas[choice.alphas.tolist().index(choice.alpha)])
    choice = replace(choice, alpha=alpha, alphas=alphas, losses=choice.losses / ratio)
    return replace(readout, choice=choice)


def assemble(
    table: TrainingTable, features: Features, readout: Readout, settings: Settings
) -> Model:
    return Model(
        features,
        readout.require_finite(),
        settings.readout.objective,
        table.classes,
        target_shape=() if table.classes else table.rows.target_shape or (),
        target_names=table.rows.target_names,
        n_rows=readout.summary.n_rows if readout.summary else table.n_rows or 0,
        n_passes=0,
        exposure=settings.exposure,
        offset=settings.offset,
        support=table.support(features, settings.readout.objective),
        dependence_given=table.dependence_given,
        repeated_share=table.repeated_share,
    )
