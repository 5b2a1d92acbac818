"""Starts the pipeline from a live model or step, whose program has chosen the devices and the batch."""

from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from memplan import runtime
from memplan.analyze.devices.device import Device, note_gpus_taken
from memplan.commands import batch
from memplan.commands.graphs import GraphSource
from memplan.errors import InputError
from memplan.progress import Progress
from memplan.step import Step
from memplan.topology import Topology
from memplan.workload import ModelRequest

if TYPE_CHECKING:
    from memplan.live.model import LiveModel

_FLAGS = {"input_shapes": "--input-shape", "model_args": "--model-arg"}
_FIELDS_THAT_APPLY = (
    "source",
    "live",
    "script_arguments",
    "xla",
    "accumulate",
    "split",
    "offload",
    "state_offload",
    "shard_optimizer",
)
_FOR_SCRIPTS = ("largest_shape", "buckets")  # the inputs of a live step state its shapes


def request_of(model: Any, inputs: Any) -> ModelRequest:
    """Makes the request of `analyze_model` or `suggest_plan`."""
    request = ModelRequest.of(model, inputs)
    if request.live is not None and runtime.has_devices():
        note_gpus_taken()  # or this process's own memory would count as that of others
    return request


def graph_source(
    request: ModelRequest, topology: Topology, device: Device, use_cache: bool, progress: Progress
) -> GraphSource:
    return (GraphSource if request.live is None else LiveSource)(
        request, topology, device, use_cache, progress
    )


def refuse_flags(request: ModelRequest, topology: Topology, others: dict[str, object]) -> None:
    """Refuses the flags that would complete a model, and those of `others` that are set."""
    plain = ModelRequest(request.source)
    applying = _FIELDS_THAT_APPLY if request.live else (*_FIELDS_THAT_APPLY, *_FOR_SCRIPTS)
    names = (field.name for field in fields(request) if field.name not in applying)
    given = [name for name in names if getattr(request, name) != getattr(plain, name)]
    given += [name for name, value in others.items() if value is not None and value is not False]
    flags = [_FLAGS.get(name, f"--{name.replace('_', '-')}") for name in given]
    flags += [flag for flag, _ in replace(topology, num_clones=1).arguments]
    if flags:
        fix = "" if request.live else ", or give the script's own arguments after --"
        raise InputError(
            f"{request.source} sets up its own model, data and training, so {' and '.join(flags)} would have "
            f"no effect. Leave {'it' if len(flags) == 1 else 'them'} out{fix}."
        )
    if request.accumulate < 1:
        raise InputError(f"--accumulate must be at least 1, not {request.accumulate}.")


class LiveSource(GraphSource):
    """Provides the step of a live model or function. No cache knows it, and no flag changes its model."""

    @property
    def topology(self) -> Topology:
        return self._live_model.topology if self.devices else Topology()

    @property
    def is_fixed(self) -> bool:
        return False  # it can still be run as micro-batches

    def global_batch_size(self, batch_size: int | None, per_device_batch_size: int | None) -> int | None:
        refuse_flags(self.request, self._asked_topology, {})
        return batch.stated_batch_size(batch_size, per_device_batch_size, self.topology)

    def over(self, topology: Topology) -> GraphSource:
        raise InputError(f"{self.request.source} chooses its own devices. Leave out --min-devices.")

    def changed(self, **flags: Any) -> GraphSource:
        request = replace(self.request, **flags)
        refuse_flags(request, self._asked_topology, {})
        return LiveSource(request, self._asked_topology, self.device, self._use_cache, self.progress)

    @property
    def _is_absent(self) -> bool:
        return self.device.is_gpu and not (self.device.local_gpus and "GPU" in self.devices[0])

    def _step(self, batch_size: int | None, warnings: list[str]) -> Step:
        return self._trace(batch_size)

    def _trace(self, batch_size: int | None) -> Step:
        model = self._live_model
        self.progress.stage("Tracing the training step")
        return model.trace(batch_size, self.device.capability if self._is_absent else None)

    @cached_property
    def devices(self) -> list[str]:
        name, devices = self.request.source, self._live_model.devices
        self._asked_topology.check_clones(name, len(devices))
        if "GPU" in devices[0] and not self.device.is_gpu:
            raise InputError(
                f"The weights of {name} are on a GPU, so its step is not the CPU's. Name a card as the "
                "device, or build the model under tf.device('CPU')."
            )
        return devices

    @cached_property
    def _live_model(self) -> "LiveModel":
        from memplan.live.model import LiveModel, is_model

        live = self.request.live
        assert live is not None
        if self.request.shard_optimizer and not (is_model(live.step) or live.is_as_called):
            raise InputError(
                f"Planning {self.request.source} would shard its own optimizer. Pass its model or its "
                "script, or use memplan.checkpointed with shard_optimizer=True."
            )
        return LiveModel(
            live,
            self.request.xla,
            self.device.is_gpu,
            self.request.accumulate,
            self.request.state_offload,
            self.request.shard_optimizer,
        )
