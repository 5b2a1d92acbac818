"""Defines what a process does differently in a cluster. The base class, `Role`, trains alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from memplan import runtime
from memplan.analyze.devices.target import Target
from memplan.analyze.plans.choice import Chosen, PlanChoice
from memplan.analyze.plans.plan import Plan
from memplan.analyze.simulate.predictor import Peak
from memplan.load.private.strategies import Workers
from memplan.pipeline.loaded_model import LoadedModel
from memplan.pipeline.stages import Pipeline
from memplan.progress import Progress
from memplan.result import Result
from memplan.step import Step
from memplan.train.data.batches import Data
from memplan.train.data.order import WHOLE, Share
from memplan.train.failures import explaining_failure, memory_in_words
from memplan.train.loop.stepper import Stepper
from memplan.train.measure.heap import Heaps
from memplan.train.measure.peaks import PeakMeter, short_name
from memplan.train.settings import Settings
from memplan.train.state.start import Start, restore


@dataclass(frozen=True)
class Placement:
    """The devices on which this process builds its model, and the target that its step is planned for."""

    devices: list[str]  # one for each clone
    target: Target
    heaps: Heaps | None = None  # None where the steps run in other processes
    workers: Workers | None = None
    share: Share = WHOLE  # of each batch


class Role:
    def __init__(self, settings: Settings, warnings: list[str], progress: Progress) -> None:
        self.settings, self.warnings, self.progress = settings, warnings, progress

    def take_part(self, choice: PlanChoice, train: Callable[[Placement], Result]) -> Result:
        """Starts the devices, calls `train` with them, and returns the job's result."""
        share = Share(0, self.settings.topology.num_workers)  # in a rehearsal, one may stand for all
        return train(replace(self.local_placement(runtime.LOCAL_TASK), share=share))

    def start(self, model: LoadedModel, step: Step) -> Start:
        """Gives the model the weights that it starts from."""
        return restore(self.settings, model.workload.model, self.warnings)

    def check_data(self, data: Data) -> None:
        """Refuses data that the job cannot train on together."""

    def choose(self, choice: PlanChoice, pipeline: Pipeline) -> Chosen:
        choice.check_graph(pipeline.predictor)
        return pipeline.search(choice)

    def stepper(self, model: LoadedModel, pipeline: Pipeline, plan: Plan, meter: PeakMeter) -> Stepper:
        predicted = peaks_by_device(meter, plan)
        return Stepper(pipeline.lower(plan), meter, predicted, self.settings, self.progress)

    def local_placement(self, task: str) -> Placement:
        settings, num_clones = self.settings, self.settings.topology.num_clones
        devices = runtime.local_devices(num_clones, settings.device.is_gpu, task=task)
        cpu_share_bytes = runtime.cpu_limit_bytes() // num_clones
        target = Target.for_training(
            settings.device, settings.limit_bytes, settings.region_bytes, cpu_share_bytes
        )
        assert target.heap_bytes is not None
        room = memory_in_words(settings, target)
        with explaining_failure(target, f"Not even an empty heap fits in {room}. Allow more memory."):
            return Placement(devices, target, Heaps(devices, target.heap_bytes))


def peaks_by_device(meter: PeakMeter, plan: Plan) -> dict[str, Peak]:
    return dict(zip(map(short_name, meter.devices), plan.prediction.peaks, strict=True))
