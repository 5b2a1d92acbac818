"""Implements `memplan train --rehearse`: the same run, in a new process whose cards are dry."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from memplan import runtime
from memplan.analyze.devices.device import Device, find_device, host_memory_bytes
from memplan.analyze.devices.profiles import built_in_profiles
from memplan.analyze.plans.choice import PlanChoice
from memplan.cluster.find import ClusterOptions, find_cluster
from memplan.commands.local import DeviceRequest
from memplan.commands.tasks import run_task
from memplan.errors import InputError
from memplan.progress import Progress
from memplan.rehearse.build import why_unavailable
from memplan.rehearse.cards import DryCards
from memplan.rehearse.process import run_on_dry_cards
from memplan.result import Result
from memplan.sizes import MIB
from memplan.topology import Topology
from memplan.train.data.location import Keyword
from memplan.train.settings import DEFAULT_STEPS, Settings

MOST_STEPS = 10  # later ones repeat these
_HOST_BYTES_PER_CARD = 2048 * MIB  # for a worker's process, or for a large model's graph
_CARD_BYTES_PER_HOST_BYTE = 32  # TensorFlow's allocator keeps 8 bytes for every 256 of its heap
_ALWAYS_REHEARSED = 2


def rehearsed_device(asked: DeviceRequest, choice: PlanChoice) -> Device:
    """Returns the card to rehearse on: the named one, the local GPU, or the one that the plan is for."""
    if reason := why_unavailable():
        raise InputError(reason)
    name, allocator, workspace_limit = asked.name, asked.allocator, asked.workspace_limit
    device = find_device(name, allocator if name else None, workspace_limit)
    if name is None:
        is_planned = not device.is_gpu and choice.stored_device in built_in_profiles()
        device = find_device(choice.stored_device if is_planned else None, allocator, workspace_limit)
    if not device.is_gpu:
        raise InputError("A rehearsal stands in for a GPU. Name a card, as in --device t4.")
    return device


def as_rehearsal(settings: Settings, warnings: list[str]) -> Settings:
    """Returns the settings without any saving or restoring, since a rehearsal's weights mean nothing."""
    options, device = settings.options, settings.device
    given = {"--logdir": settings.logdir, "--export": options.export}
    given |= {"--validation-data": options.validation_data}
    if unused := [flag for flag, value in given.items() if value]:
        warnings.append(f"A rehearsal only runs the training step, so it leaves out {' and '.join(unused)}.")
    if device.profile.convolutions:
        warnings.append("A dry card takes the estimated workspaces, so the calibrated ones are left out.")
    return replace(
        settings,
        is_rehearsal=True,
        device=replace(device, profile=device.profile.model_copy(update={"convolutions": {}})),
        options=replace(options.for_data(), log_placement=options.log_placement),
        last_step=min(settings.last_step or DEFAULT_STEPS, MOST_STEPS),
        validation_data=Keyword.NONE,
        logdir=None,
    )


def rehearse(settings: Settings, choice: PlanChoice, warnings: list[str], progress: Progress) -> Result:
    asked, cluster = settings.topology, None
    count = asked.num_clones * asked.num_workers
    each_bytes = _HOST_BYTES_PER_CARD + settings.device.memory_bytes // _CARD_BYTES_PER_HOST_BYTE
    is_too_many = count > max(host_memory_bytes() // each_bytes, _ALWAYS_REHEARSED)
    if is_too_many and not asked.is_asynchronous:
        settings, count = replace(settings, topology=Topology(1, count)), 1
        warnings.append(
            f"This machine cannot hold {asked.num_replicas} dry cards, so one stood for all. Each collective "
            "was replaced by an op that allocates as it does."
        )
    else:
        if is_too_many:
            settings = replace(settings, topology=replace(asked, num_workers=(count := _ALWAYS_REHEARSED)))
            warnings.append(
                f"This machine cannot hold {asked.num_workers} workers, so {count} stood for all."
            )
        options = ClusterOptions(local_workers=settings.topology.num_workers)
        cluster = find_cluster(options, None, asked.num_ps_tasks)
    cards = DryCards(settings.device.profile, count)
    progress.stage("Preparing the dry cards")
    task = partial(run_task, settings, cluster, choice, warnings)
    result = run_on_dry_cards(cards, _run, runtime.is_verbose(), task, progress=progress)
    return result.model_copy(update={"num_clones": asked.num_clones, "num_workers": asked.num_workers})


def _run(is_verbose: bool, task: Callable[[Progress], Result], progress: Progress) -> Result:
    runtime.set_verbose(is_verbose)
    return task(progress)
