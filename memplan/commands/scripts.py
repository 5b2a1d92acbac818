"""Runs the commands on a training script. Each checks its flags here, and answers in the script's process."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from memplan import runtime
from memplan.analyze.devices.device import Device
from memplan.analyze.devices.target import enforceable_limit_bytes, parse_memory_limit
from memplan.analyze.plans.choice import PlanChoice
from memplan.commands import rehearsal
from memplan.commands.live import refuse_flags
from memplan.commands.local import DeviceRequest, local_device, warn_of_cudnn
from memplan.errors import InputError, WeightsNeededError
from memplan.progress import Progress
from memplan.rehearse.cards import DryCards, is_rehearsal
from memplan.result import Result
from memplan.scripts.devices import ScriptDevices
from memplan.scripts.first_step import stop_at_first_step
from memplan.scripts.flags import shapes_and_buckets
from memplan.scripts.process import Preparation, run_script
from memplan.scripts.training import ScriptRun
from memplan.sizes import parse_fraction
from memplan.sources.table import find_source
from memplan.topology import Topology
from memplan.train.settings import DEFAULT_STEPS
from memplan.workload import ModelRequest

_SET_BY_THE_SCRIPT = ("batch_size", "per_device_batch_size", "min_devices")


def is_script(request: ModelRequest) -> bool:
    """Tells whether the request is for a script that has yet to run."""
    return request.live is None and find_source(request).is_live


def answer_at_first_step(
    command: Callable[..., Result],
    keywords: Mapping[str, Any],
    request: ModelRequest,
    topology: Topology,
    device: Device,
    progress: Progress,
) -> Result:
    """Calls `command` again with its `keywords`, once the script has made its first step a live one."""
    refuse_flags(request, topology, {name: keywords[name] for name in _SET_BY_THE_SCRIPT})
    shapes_and_buckets(request)
    again = {name: value for name, value in keywords.items() if name not in ("model", "progress")}
    has_gpus = device.local_gpus > 0 and not device.is_full
    devices = ScriptDevices(device, topology.num_clones, has_gpus, is_verbose=runtime.is_verbose())
    prepare = partial(stop_at_first_step, partial(command, **again), request, devices)
    result = _of_script(_without_weights(request, prepare, devices, os.environ, progress), request)
    if result.max_batch is None:
        return result
    warning = f"The plan is for a batch of {result.batch_size}. Give the script that size before you train."
    return result.with_parts(warnings=[warning])


def train_script(
    request: ModelRequest,
    topology: Topology,
    asked_device: DeviceRequest,
    choice: PlanChoice,
    memory_limit: str | int | None,
    tolerance: str | float,
    steps: int | None,
    rehearse: bool,
    progress: Progress,
) -> Result:
    warnings: list[str] = []
    shapes_and_buckets(request)
    if rehearse:
        device = rehearsal.rehearsed_device(asked_device, choice)
    else:
        device = local_device(asked_device, topology.num_clones)
        warn_of_cudnn(device, progress)
    is_dry = rehearse or (device.is_gpu and is_rehearsal())
    if steps is not None and not is_dry:
        raise InputError(f"{request.source} decides how long it trains. Leave out --steps.")
    if steps is not None and steps < 2:
        raise InputError(f"A rehearsal's first step only warms up. Give --steps at least 2, not {steps}.")
    limit_bytes = enforceable_limit_bytes(device, parse_memory_limit(memory_limit), warnings)
    if limit_bytes is None and device.is_gpu and asked_device.name and not rehearse:
        local = local_device(DeviceRequest(), topology.num_clones)
        limit_bytes = device.memory_bytes if device.memory_bytes < local.memory_bytes else None
    device = choice.with_stored_settings(device)
    run = ScriptRun(
        replace(stored := choice.with_stored_xla(request), xla=choice.without_xla(stored.xla)),
        choice,
        ScriptDevices(device, topology.num_clones, device.is_gpu, limit_bytes, is_dry, runtime.is_verbose()),
        parse_fraction(tolerance, "--tolerance"),
        min(steps or DEFAULT_STEPS, rehearsal.MOST_STEPS) if is_dry else None,
        warnings,
    )
    with contextlib.ExitStack() as stack:
        cards = DryCards(device.profile, topology.num_clones) if rehearse else None
        environment = os.environ if cards is None else stack.enter_context(cards.environment())
        if is_dry:
            result = _without_weights(request, run, run.devices, environment, progress)
        else:
            result = run_script(request, run, environment, progress)
    return _of_script(result.model_copy(update={"device": device.name} if rehearse else {}), request)


def _without_weights(
    request: ModelRequest,
    prepare: Preparation,
    devices: ScriptDevices,
    environment: Mapping[str, str],
    progress: Progress,
) -> Result:
    """Runs a script that is stopped before it trains. `devices` are those that `prepare` has."""
    devices.needs_weights = False
    try:
        return run_script(request, prepare, environment, progress)
    except WeightsNeededError as error:
        progress.log(f"memplan: {error}")
    devices.needs_weights = True
    return run_script(request, prepare, environment, progress)


def _of_script(result: Result, request: ModelRequest) -> Result:
    return result.model_copy(update={"script_arguments": list(request.script_arguments)})
