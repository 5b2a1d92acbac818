"""Runs one worker under `MultiWorkerMirroredStrategy`. The chief restores, plans, validates and saves."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from memplan.analyze.devices.device import visible_gpu_ids
from memplan.analyze.devices.target import Target
from memplan.analyze.graph.records import digest
from memplan.analyze.graph.variant import Variant
from memplan.analyze.plans.choice import Chosen, PlanChoice
from memplan.analyze.plans.plan import Plan
from memplan.analyze.search.goal import Goal
from memplan.analyze.simulate.predictor import Peak
from memplan.cluster.tasks import Cluster
from memplan.cluster.watch import Watch
from memplan.load.model.own_step.optimizers import other_optimizers
from memplan.load.private.strategies import Workers
from memplan.load.replicas.group import group_of
from memplan.load.replicas.slots import ShardedSlot
from memplan.pipeline.loaded_model import LoadedModel
from memplan.pipeline.stages import Pipeline
from memplan.progress import Progress
from memplan.recipes.recipe import Records
from memplan.result import Result, TransformReport
from memplan.step import Step
from memplan.train.data.batches import Data
from memplan.train.data.order import Share
from memplan.train.data.preparation import parse_pixel_range
from memplan.train.distributed.connection import DEVICE_AS_JSON, resolver
from memplan.train.distributed.remote_shards import RemoteShards
from memplan.train.distributed.team import Team
from memplan.train.loop.stepper import Outcome, Stepper
from memplan.train.measure.peaks import PeakMeter
from memplan.train.role import Placement, Role, peaks_by_device
from memplan.train.settings import Settings
from memplan.train.state.checkpoints import State
from memplan.train.state.start import Start

_SAME_COMMAND = "Start each with the same command, the same files and the same versions."


class SynchronousWorker(Role):
    def __init__(
        self, settings: Settings, warnings: list[str], progress: Progress, cluster: Cluster, watch: Watch
    ) -> None:
        super().__init__(settings, warnings, progress)
        self._cluster, self._team = cluster, Team(cluster, watch)

    def take_part(self, choice: PlanChoice, train: Callable[[Placement], Result]) -> Result:
        cluster, team = self._cluster, self._team
        self.progress.stage("Waiting for the other workers")
        # The strategy starts the devices, and their heaps have to be laid out before it allocates on them.
        local = cache(lambda: self.local_placement(cluster.task.device_prefix))
        workers = Workers(resolver(cluster), lambda: local().devices, len(cluster.workers))
        share = Share(cluster.workers.index(cluster.task), len(cluster.workers))
        with team.sharing_failure():
            target = self._agreed_target(choice, local().target)
            if self.settings.device.is_gpu and self._have_own_cards():
                workers.use_nccl()
            if self.settings.request.shard_optimizer:  # while all are known to be here
                team.call(lambda: group_of(workers).ranks)
            result = train(dataclasses.replace(local(), target=target, workers=workers, share=share))
            chiefs = team.from_chief(result.model_dump_json())
        return result if cluster.is_chief else Result.from_chief(chiefs)

    def _agreed_target(self, choice: PlanChoice, target: Target) -> Target:
        settings, team = self.settings, self._team
        facts: dict[str, object] = {
            "their plans": choice.description,
            "their kind of device": settings.device.profile.kind,
            "--num-clones": settings.topology.num_clones,
            "--batch-size": settings.batch_size,
            "--accumulate": settings.request.accumulate,
            "--shard-optimizer": settings.request.shard_optimizer,
            "--steps": settings.last_step,
            "--seed": settings.seed,
            "--examples-per-epoch": settings.options.examples_per_epoch,
            "--pixel-range": str(parse_pixel_range(settings.options.pixel_range)),
            "--reset-data": settings.options.reset_data,
            "--tolerance": settings.tolerance,
        }
        team.confirm(facts, _SAME_COMMAND)
        shares_memory = not (settings.device.is_gpu or settings.limit_bytes)
        offer = target.offer(len(self._cluster.neighbours(self._cluster.task)) if shares_memory else 1)
        offers = team.gather(DEVICE_AS_JSON.dump_python(offer, mode="json"))
        return target.within(list(map(DEVICE_AS_JSON.validate_python, offers)), self.warnings)

    def _have_own_cards(self) -> bool:
        """NCCL refuses two members on one card, which workers may share under a limit."""
        own = visible_gpu_ids()[: self.settings.topology.num_clones]
        cards = [uuid for each in self._team.gather(own) for uuid in each]
        if len(set(cards)) < len(cards):
            self.warnings.append(
                "Workers share a card, so they reduce their gradients over gRPC, and not NCCL."
            )
        return len(set(cards)) == len(cards)

    def check_data(self, data: Data) -> None:
        location, source = self.settings.data, data.source
        if isinstance(location, Records):  # counting those would read them all
            size = f"{sum(Path(file).stat().st_size for file in location.patterns):,} bytes of records"
        else:
            size = source.description if (count := source.count_examples()) is None else f"{count:,} examples"
        self._team.confirm({"their data": size}, "Give each the same --data.")

    def start(self, model: LoadedModel, step: Step) -> Start:
        """Restores on the chief and sends its weights, so the others need no access to the run's folder."""
        team, graph, optimizer = self._team, step.graph, model.workload.model.optimizer
        variables = [*model.workload.model.variables, *(optimizer.variables if optimizer else ())]
        shapes = digest([(variable.shape, variable.dtype) for variable in variables])
        facts: dict[str, object] = {
            "their libraries": graph.backend.versions,
            "their variables": shapes,
            "their step": graph.fingerprint,
        }
        team.confirm(facts, _SAME_COMMAND)
        others = (each for other in other_optimizers(model.workload.model) for each in other.variables)
        if slots := [each for each in (*variables, *others) if isinstance(each, ShardedSlot)]:
            RemoteShards(team, slots)
        start = super().start(model, step)
        state, steps = team.from_chief([start.state.model_dump_json(), start.steps])
        team.copy_from_chief([each for each in variables if not isinstance(each, ShardedSlot)])
        return Start(State.model_validate_json(state), steps, start.fine_tuning)

    def choose(self, choice: PlanChoice, pipeline: Pipeline) -> Chosen:
        """Searches on the chief and sends the plan, since another machine might find another plan."""
        told = None
        if self._cluster.is_chief:
            chosen = super().choose(choice, pipeline)
            order = chosen.plan.prediction.order.tolist() if chosen.plan.is_pinned else None
            transforms = pipeline.running(chosen.plan).graph.transforms
            told = order, [each.model_dump() for each in transforms], chosen.fits
        order, records, fits = self._team.from_chief(told)
        if not self._cluster.is_chief:
            plans = (
                pipeline.plans.of(Variant.of([TransformReport(**each) for each in records])) or pipeline.plans
            )
            plan = plans.baseline if order is None else plans.from_order("the chief's", order, [])
            chosen = Chosen(plan, Goal(), None if fits else 0)  # so that all train, or none
        self._team.confirm({"their plans": digest(chosen.plan.prediction.order.tolist())}, _SAME_COMMAND)
        return chosen

    def stepper(self, model: LoadedModel, pipeline: Pipeline, plan: Plan, meter: PeakMeter) -> Stepper:
        local = {device: vars(peak) for device, peak in peaks_by_device(meter, plan).items()}
        predicted = {
            device: Peak(**peak) for each in self._team.gather(local) for device, peak in each.items()
        }
        return _WorkerStepper(
            self._team, pipeline.lower(plan), meter, predicted, self.settings, self.progress
        )


class _WorkerStepper(Stepper):
    def __init__(self, team: Team, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._team = team

    def feed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields batches until any worker runs out, which skipped records can make happen early."""
        while all(self._team.gather((batch := next(batches, None)) is not None)):
            yield batch

    @property
    def can_save(self) -> bool:
        return self._team.is_in_step or not self.settings.request.shard_optimizer

    def of_each_worker(self, count: int) -> list[int]:
        return self._team.gather(count)

    def _outcome(self, batch: Any, is_last: bool, is_traced: bool) -> Outcome:
        local = self._team.call(super()._outcome, batch, is_last, is_traced)
        outcomes = [Outcome(**each) for each in self._team.gather(vars(local))]
        return Outcome(
            scalars=[scalars for each in outcomes for scalars in each.scalars],
            peaks_bytes={device: size for each in outcomes for device, size in each.peaks_bytes.items()},
            seconds=local.seconds,
            stop_signal=next((each.stop_signal for each in outcomes if each.stop_signal), None),
        )
