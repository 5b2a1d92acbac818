"""Carries out one training run: it loads, restores, plans, lays out the heap, trains and reports."""

import contextlib
import gc
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from memplan import runtime
from memplan.analyze.explain.comparison import compare_trace
from memplan.analyze.explain.summary import build_result
from memplan.analyze.graph.copies import host_range_bytes
from memplan.analyze.plans.choice import Chosen, PlanChoice
from memplan.analyze.plans.plan import Plan
from memplan.analyze.plans.plan_file import plan_text
from memplan.analyze.simulate.predictor import Peak
from memplan.detail import Origin
from memplan.errors import InputError
from memplan.files import write_whole
from memplan.load.model import model_facts
from memplan.load.model.conventions import conventions
from memplan.load.private.strategies import first_replica
from memplan.load.replicas.seeds import give_replicas_own_seeds
from memplan.lower.runnable import clustering_warnings
from memplan.pipeline.loaded_model import LoadedModel
from memplan.pipeline.stages import Pipeline
from memplan.report.saved import result_json
from memplan.result import CommandPart, MeasurementPart, Result, TrainingPart
from memplan.sizes import format_size
from memplan.train.failures import explaining_failure, memory_in_words, step_does_not_fit
from memplan.train.loop.evaluator import Leftover
from memplan.train.loop.feeds import Feeds
from memplan.train.loop.monitor import Monitor
from memplan.train.loop.stepper import Stepper
from memplan.train.loop.training_loop import Loop
from memplan.train.measure.moved_variables import MovedVariables
from memplan.train.measure.peaks import HOST, PeakMeter, compare, short_name
from memplan.train.measure.tight_loading import load_within
from memplan.train.role import Placement, Role
from memplan.train.settings import Settings
from memplan.train.state.export import check_export, export
from memplan.train.state.logdir import PLAN_FILE, RESULT_FILE, WEIGHTS_FILE, is_written_up
from memplan.train.writing import writing


def run(role: Role, choice: PlanChoice) -> Result:
    def train(placement: Placement) -> Result:
        room = memory_in_words(role.settings, placement.target)
        out_of_memory = (
            "The model's weights and optimizer state, with any tensors that its code makes, do not fit "
            f"in {room}. Allow more memory."
        )
        with contextlib.ExitStack() as stack:
            with explaining_failure(placement.target, out_of_memory):
                loaded = _Run(role, placement, stack)
            return loaded.execute(choice)

    return role.take_part(choice, train)


class _Run:
    def __init__(self, role: Role, placement: Placement, stack: contextlib.ExitStack) -> None:
        """Loads the model, its weights and its data. `stack` closes the data."""
        self._role, self._placement = role, placement
        self._settings, self._progress = settings, progress = role.settings, role.progress
        progress.stage(f"Loading {settings.request.source}")
        self._model = model = _load(settings, placement)
        _check_runnable(settings, model.workload.model)
        if settings.options.export:
            check_export(Path(settings.options.export).expanduser(), model.workload.model)
        progress.stage("Tracing the training step")
        self._step = step = model.trace(settings.batch_size, placement.target.device.capability)
        self._start = role.start(model, step)
        if settings.topology.num_replicas > 1:
            give_replicas_own_seeds(
                model.workload.model, first_replica(model.workload.model.distribute_strategy)
            )
        progress.started(self._start.state.step, self._start.fine_tuning)
        progress.stage("Reading the data")
        self._feeds = Feeds(settings, model, role.warnings, stack)
        self._data, self._start.state.data = self._feeds.open_training(self._start, placement.share, progress)
        gc.collect()  # a replaced optimizer would stay in the heap
        target = replace(placement.target, external_bytes=self._pack_heaps())
        self._pipeline = Pipeline(step, target, progress)
        self._meter = PeakMeter(placement.devices, step.graph)
        role.check_data(self._data)

    def execute(self, choice: PlanChoice) -> Result:
        self._progress.stage("Simulating the step")
        chosen = self._role.choose(choice, self._pipeline)
        result = self._prediction(chosen)
        self._pipeline = self._pipeline.running(chosen.plan)
        self._step = self._pipeline.step
        return self._saved(chosen, self._trained(chosen, result)) if chosen.fits else result

    def _pack_heaps(self, holes: int | None = None, scalar_holes: int = 0) -> int:
        heaps = self._placement.heaps
        return 0 if heaps is None else heaps.pack(self._step, holes, scalar_holes)

    def _lay_out_heaps(self, plan: Plan, stepper: Stepper) -> None:
        pack = partial(self._pack_heaps, plan.prediction.small_pool_holes, plan.prediction.scalar_holes)
        pack()
        if self._placement.heaps is not None and plan.is_pinned:
            last_pin = self._placement.heaps.last_pin if plan.prediction.small_pool_holes else None
            stepper.moved_variables = MovedVariables(self._step, pack, last_pin)

    def _prediction(self, chosen: Chosen) -> Result:
        settings, pipeline, plan = self._settings, self._pipeline, chosen.plan
        warnings = [*self._role.warnings, *self._data.warnings, *filter(None, [chosen.notice])]
        warnings += clustering_warnings(self._step, plan)
        if chosen.fits and plan.prediction.peak.predicted_bytes > (chosen.budget_bytes or math.inf):
            warnings.append(
                f"The heap of {format_size(pipeline.target.heap_bytes or 0)} is only just above the budget, "
                "and the allocator hands out so small a rest uncut. The peak counts it, but no op needs it."
            )
        shown = [pipeline.plans.baseline, *[plan] * plan.is_pinned]
        origin = Origin(command_line=list(settings.command_line)) if settings.command_line else None
        return build_result(
            "train", settings.request.source, pipeline.predictor, shown, chosen.budget_bytes, warnings
        ).with_parts(CommandPart(origin=origin), MeasurementPart(rehearsed=settings.is_rehearsal))

    def _trained(self, chosen: Chosen, result: Result) -> Result:
        settings, pipeline, plan = self._settings, self._pipeline, chosen.plan
        self._progress.stage("Preparing the first step")
        if pipeline.predictor.workspace_limit_bytes is not None:
            runtime.set_workspace_limit(pipeline.predictor.workspace_limit_bytes)
        if settings.options.log_placement:
            nodes = self._step.graph_def.node
            self._progress.log(
                "\n".join(f"{short_name(node.device)}  {node.op}  {node.name}" for node in nodes)
            )
        with explaining_failure(pipeline.target, step_does_not_fit(settings, pipeline.target, plan)):
            stepper = self._role.stepper(self._model, pipeline, plan, self._meter)
            stepper.offloads = host_range_bytes(pipeline.graph, plan.prediction.order.tolist()) is not None
            result = (self._rehearsed if settings.is_rehearsal else self._looped)(chosen, stepper, result)
        warnings = []
        if settings.explain and result.xla:
            warnings.append("A trace cannot see into XLA's one allocation, so only the peak is compared.")
        if len(stepper.losses) == 1:
            warnings.append("One step leaves no room for a warm-up, so the peak is that of the first step.")
        return result.with_parts(self._measured(plan, stepper), warnings=warnings)

    def _measured(self, plan: Plan, stepper: Stepper) -> MeasurementPart:
        settings, graph, devices = self._settings, self._step.graph, self._placement.devices
        measurements, trace = stepper.measurements, None
        span = host_range_bytes(graph, plan.prediction.order.tolist())
        if span and (host_bytes := self._meter.host_peak_bytes(self._step)) is not None:
            likely = Peak(span[0] if graph.num_clones == 1 else span[1], *span)
            measurements = [*measurements, compare(HOST, likely, host_bytes, settings.tolerance)]
        verified = all(each.within_tolerance for each in measurements) if measurements else None
        wants_trace = (settings.explain or settings.record or not verified) and not graph.backend.xla
        if wants_trace and (recorded := self._meter.recorded_allocations()):
            trace = compare_trace(graph, plan, recorded)
            if len(devices) == 1:  # the trace is of the last step
                latest_bytes = stepper.latest_peaks_bytes[short_name(devices[0])]
                trace.start_bytes = latest_bytes - trace.measured.peak_bytes
        return MeasurementPart(
            data=self._data.description,
            tolerance=settings.tolerance,
            measurements=measurements,
            trace=trace,
            verified=verified,
        )

    def _rehearsed(self, chosen: Chosen, stepper: Stepper, result: Result) -> Result:
        """Runs only the steps, since all that happens between them needs their values."""
        self._lay_out_heaps(chosen.plan, stepper)
        steps, assumed = self._start.steps, stepper.assumptions
        for done, batch in enumerate(stepper.feed(itertools.islice(self._data.batches, steps)), start=1):
            self._progress.stage(f"Rehearsing step {done} of {steps}")
            stepper.step(batch, is_last=done == steps, is_traced=False)
        result = result.with_parts(
            MeasurementPart(data_dependent_ops=assumed.ops), warnings=assumed.warnings()
        )
        return result.model_copy(update={"lower_bound": result.lower_bound or bool(assumed.loops)})

    def _looped(self, chosen: Chosen, stepper: Stepper, result: Result) -> Result:
        settings, start, warnings = self._settings, self._start, list[str]()
        leftover = Leftover.after(self._pipeline, chosen, settings.device, self._placement.devices[0])
        monitor = Monitor(settings, self._model, self._feeds, leftover, warnings)
        monitor.start(start.state.step, self._step.function.graph)
        loop = Loop(self._model.workload.model, start, stepper, monitor)
        self._lay_out_heaps(chosen.plan, stepper)
        loop.run(self._data)

        newest = loop.checkpoints and loop.checkpoints.newest
        training = TrainingPart(
            losses=stepper.losses,
            step_seconds=stepper.step_seconds,
            learning_rates=loop.learning_rates,
            gradient_norms=stepper.gradient_norms,
            start_step=start.state.step,
            sparsity=conventions(self._model.workload.model).sparsity(),
            skipped_records=None if self._data.source.skipped is None else sum(loop.skipped_records),
            validations=monitor.validations,
            fine_tuning=start.fine_tuning,
            checkpoint=str(newest) if newest else None,
        )
        warnings += [*self._remarks(training), *stepper.remarks()]
        if monitor.skipped_records:
            warnings.append(f"Skipped {monitor.skipped_records:,} corrupt records in validation.")
        return result.with_parts(training, warnings=[new for new in warnings if new not in result.warnings])

    def _remarks(self, training: TrainingPart) -> Iterator[str]:
        steps, first_step = len(training.losses), self._start.state.step
        traced = self._settings.options.trace_step
        if steps != self._start.steps:
            yield f"The data's last epoch ended after {steps} steps."
        pruning = conventions(self._model.workload.model).pruning
        if pruning and pruning.has_missed_target(first_step + steps, training.sparsity or 0):
            yield (
                f"Pruning stopped at a sparsity of {training.sparsity:.1%}, below its target. Let the "
                "sparsity function end before the last pruning step, and that before the last step."
            )
        if training.skipped_records:
            yield f"Skipped corrupt records {training.skipped_records:,} times in training."
        if traced is not None and not first_step < traced <= first_step + steps and training.learning_rates:
            yield f"This run had no step {traced}, so --trace-step wrote nothing."

    def _saved(self, chosen: Chosen, result: Result) -> Result:
        settings, workload = self._settings, self._model.workload
        logdir = settings.logdir if result.checkpoint else None
        if logdir is not None and not result.losses and is_written_up(logdir, Path(result.checkpoint or "")):
            logdir = None  # a run with nothing to do keeps the last one's record
        if logdir is not None:
            export(workload, logdir / WEIGHTS_FILE)
        if settings.options.export:
            self._progress.stage("Exporting the model")
            export(workload, Path(settings.options.export).expanduser())
            result = result.with_parts(TrainingPart(exported=str(settings.options.export)))
        if logdir is not None:
            texts = {RESULT_FILE: result_json(result)}
            if chosen.plan.is_pinned:
                texts[PLAN_FILE] = plan_text(result.model, self._pipeline.predictor, chosen.plan, chosen.goal)
            for name, text in texts.items():
                with writing(logdir / name):
                    write_whole(logdir / name, text.encode())
        return result


def _load(settings: Settings, placement: Placement) -> LoadedModel:
    def load() -> LoadedModel:
        devices, workers = placement.devices, placement.workers
        return LoadedModel(
            settings.request,
            devices,
            settings.seed,
            settings.topology,
            workers,
            needs_values=not settings.is_rehearsal,
        )

    # Workers make their variables together, so one of them cannot start again.
    return load() if placement.heaps is None or placement.workers else load_within(placement.heaps, load)


def _check_runnable(settings: Settings, model: Any) -> None:
    if reason := model_facts.why_not_runnable(model):
        raise InputError(f"{settings.request.source} can be analysed but not trained. {reason}")
    size = model_facts.fixed_batch_size(model)
    parts = settings.topology.num_replicas * settings.request.accumulate
    if size and size * parts != settings.batch_size:
        raise InputError(
            f"The graph in {settings.request.source} runs only {size} examples at a time. "
            f"Pass --batch-size {size * parts}, or save it again with an open batch axis."
        )
