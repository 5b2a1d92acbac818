"""Checks the model and the device for the commands that run ops on this machine."""

from dataclasses import dataclass, replace
from importlib import metadata

from memplan.analyze.devices.cards import visible_cards
from memplan.analyze.devices.device import Device, find_device, local_gpu
from memplan.errors import InputError
from memplan.progress import Progress
from memplan.sources.table import find_source
from memplan.topology import Topology
from memplan.workload import ModelRequest

_TURING = 7.5  # the lowest compute capability that cuDNN has kept
_FIRST_CUDNN_FROM_TURING = (9, 11)


@dataclass(frozen=True)
class DeviceRequest:
    """The values of `--device`, `--allocator` and `--workspace-limit`, as the user gave them."""

    name: str | None = None
    allocator: str | None = None
    workspace_limit: str | int | None = None


def check_runnable(model: ModelRequest | str) -> ModelRequest:
    request = ModelRequest.of(model)
    if not find_source(request).has_model:
        raise InputError(f"{request.source} is a cost graph, with no model to run. Use `memplan suggest`.")
    return request


def check_topology(request: ModelRequest, topology: Topology) -> None:
    if request.xla and not topology.allows_xla:
        raise InputError("With parameter servers the step is not compiled. Leave out --xla or the servers.")
    if request.xla and request.sync_bn and topology.num_replicas > 1 and not request.evaluates_only:
        raise InputError(
            "XLA compiles each replica's forward and backward pass alone, so batch norm cannot see the other "
            "replicas' examples. Leave out either --xla or --sync-bn."
        )
    if request.accumulate < 1:
        raise InputError(f"--accumulate must be at least 1, not {request.accumulate}.")
    if request.accumulate > 1 and request.evaluates_only:
        raise InputError("--optimizer none takes no gradients to add up. Leave out --accumulate.")
    if request.accumulate > 1 and topology.is_asynchronous:
        raise InputError(
            "Parameter servers apply each worker's gradients as they come. Leave out --accumulate and lower "
            "--batch-size, or leave out the servers."
        )
    if request.shard_optimizer and topology.is_asynchronous:
        raise InputError(
            "Parameter servers share the optimizer's state already. Leave out --shard-optimizer."
        )
    if request.shard_optimizer and request.evaluates_only:
        raise InputError("--optimizer none has no state to share. Leave out --shard-optimizer.")
    if topology.is_asynchronous and request.sync_bn:
        raise InputError(
            "Asynchronous workers share no batch to normalise. Leave out --sync-bn or the servers."
        )
    if topology.is_asynchronous and request.evaluates_only:
        raise InputError("--optimizer none gives parameter servers nothing to do. Evaluate on one machine.")


def local_device(asked: DeviceRequest, num_clones: int = 1) -> Device:
    """Returns this machine's device. A named profile gives the times, and may lower the memory."""
    device = find_device(asked.name, asked.allocator, asked.workspace_limit, num_clones)
    if not device.is_gpu:
        return replace(device, profile=device.profile.model_copy(update={"threads": None}))
    local = device if device.local_gpus else local_gpu(num_clones)
    if local is None and (cards := visible_cards()):  # nvidia-smi withholds what the named profile says
        capability = cards[0].capability or device.capability
        profile = device.profile.model_copy(update={"compute_capability": capability})
        local = replace(device, profile=profile, local_gpus=len(cards))
    if local is None:
        raise InputError(
            f"This command runs on this machine, which has no GPU to stand for {device.name}. Leave out "
            "--device to use the CPU, or try the card without one, with `train --rehearse`."
        )
    if local.local_gpus < num_clones:
        raise InputError(
            f"{num_clones} clones need {num_clones} GPUs, and this process can see {local.local_gpus}. "
            "Lower --num-clones, check CUDA_VISIBLE_DEVICES, or pass --clone-on-cpu."
        )
    if local.is_full:
        raise InputError(
            "Other processes have filled a GPU that this command needs; nvidia-smi lists them. Wait for "
            "them, pick another card with CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    is_lowered = local.memory_bytes < device.memory_bytes
    return replace(
        device,
        profile=device.profile.model_copy(update={"compute_capability": local.capability}),
        memory_bytes=min(device.memory_bytes, local.memory_bytes),
        local_gpus=local.local_gpus,
        warnings=local.warnings if is_lowered else device.warnings,
    )


def warn_of_cudnn(device: Device, progress: Progress) -> None:
    """Warns at once of a missing cuDNN, since the first convolution would fail and name no cause."""
    if not device.is_gpu or (device.capability or 0) >= _TURING:
        return
    try:
        version = metadata.version("nvidia-cudnn-cu12")
    except metadata.PackageNotFoundError:
        return
    if tuple(map(int, version.split(".")[:2])) >= _FIRST_CUDNN_FROM_TURING:
        progress.log(
            f"warning: cuDNN {version} does not support cards of compute capability {device.capability}. "
            "Run: pip install 'nvidia-cudnn-cu12<9.11'"
        )
