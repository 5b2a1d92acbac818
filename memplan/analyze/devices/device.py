"""Describes the device that a plan is for: its profile, its memory and its allocator's settings."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from memplan.analyze.devices.cards import Card, may_have_cards, visible_cards
from memplan.analyze.devices.profiles import (
    Profile,
    built_in_profile,
    built_in_profiles,
    read_profile,
    stored_profile_path,
)
from memplan.errors import InputError
from memplan.sizes import MIB, format_size, parse_size

_RESERVE_MIB_FROM_CAPABILITY = ((9, 1800), (8, 1536), (7, 1050), (0, 500))  # TensorFlow's own
_SMALL_CARD_MIB, _SMALL_CARD_RESERVE_MIB = 2048, 225
_BUSY_SHARE = 0.2  # of a card's memory, in other hands
_FULL_CARD_BYTES = 64 * MIB  # one that offers less holds no step
_UNEQUAL_SHARE = 0.05
_OTHER_BUILDS = re.compile("laptop|mobile|max-q|pcie|nvl| mig ", re.IGNORECASE)  # slower than the profile's

_has_taken_gpus = False
_free_mib_until_taken: dict[str, int | None] = {}  # by UUID


class Allocator(StrEnum):
    BFC = "bfc"
    GROWTH = "growth"  # BFC that takes its memory region by region
    ASYNC = "cuda_malloc_async"


@dataclass(frozen=True)
class Device:
    profile: Profile
    memory_bytes: int  # what TensorFlow's allocator gets by default
    local_gpus: int = 0  # how many this machine has, if the device is its own GPU
    allocator: Allocator | None = None  # where nothing says, BFC, which a program may yet set to grow
    workspace_limit_bytes: int | None = None  # on cuDNN's scratch; by default the step's convolutions set it
    warnings: tuple[str, ...] = ()
    is_full: bool = False  # of other processes; `memory_bytes` is then what it offers once they end

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def is_gpu(self) -> bool:
        return self.profile.kind == "gpu"

    @property
    def capability(self) -> float | None:
        """The compute capability, or None for a CPU."""
        return self.profile.compute_capability if self.is_gpu else None

    @property
    def threads(self) -> int:
        if self.profile.threads is not None:
            return self.profile.threads
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    @property
    def limit_step_bytes(self) -> int:
        """The unit of a limit. TensorFlow overshoots and ignores one that is not in a GPU's 2 MiB pages."""
        return 2 * MIB if self.is_gpu else MIB

    def has_tensor_cores(self, dtype: str) -> bool:
        """Tells whether tensor cores run this dtype. For float32 that means TF32, TensorFlow's default."""
        lowest = {"float16": 7, "bfloat16": 8, "float32": 8}.get(dtype)
        return lowest is not None and (self.capability or 0) >= lowest


def find_device(
    name: str | None, allocator: str | None = None, workspace_limit: str | int | None = None, count: int = 1
) -> Device:
    """Finds a profile by name or file. The default is the smallest of `count` local GPUs, or the CPU."""
    device = _local_device(count) if name is None else _named_device(name.strip(), count)
    if workspace_limit is not None:
        device = replace(device, workspace_limit_bytes=parse_workspace_limit(workspace_limit))
    return replace(device, allocator=_allocator(allocator, device))


def parse_workspace_limit(limit: str | int) -> int:
    """Reads a workspace limit as bytes, rounded to the whole MiB that TensorFlow takes."""
    if re.fullmatch(r"0+\s*[a-z]*", str(limit).strip().lower()):
        return 0
    limit_bytes = parse_size(limit, "workspace limit")
    if limit_bytes < MIB:
        raise InputError(f"The workspace limit '{limit}' is under 1 MiB. Add a unit, or give 0.")
    return limit_bytes // MIB * MIB


def _local_device(count: int) -> Device:
    if (gpu := local_gpu(count)) is not None or not may_have_cards():
        return gpu or _local_cpu()
    warning = f"{_why_no_gpu(count)}, so this is for the CPU. Pass --device with a card or a profile's file."
    return replace(_local_cpu(), warnings=(warning,))


def _why_no_gpu(count: int) -> str:
    for card in visible_cards()[:count]:
        if _with_figures(card) is None:
            return f"nvidia-smi withholds the memory or the compute capability of the {card.name}"
    if (keys := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"This machine has no GPU under CUDA_VISIBLE_DEVICES={keys}"
    return "nvidia-smi describes no usable GPU" if may_have_cards() else "This machine has no GPU"


def _named_device(name: str, count: int) -> Device:
    if name.lower() == "gpu" and (gpu := local_gpu(count)) is not None:
        return gpu
    path = Path(name).expanduser()
    if name.lower() == "cpu":
        return _local_cpu()
    if name.lower() == "gpu":
        raise InputError(
            f"{_why_no_gpu(count)}. Give a profile's file, or name a card: {', '.join(built_in_profiles())}."
        )
    if path.suffix.lower() == ".toml" or len(path.parts) > 1 or os.path.isfile(path):  # noqa: PTH113
        return _from_profile(read_profile(path))
    return _from_profile(built_in_profile(name))


def _allocator(name: str | None, device: Device) -> Allocator | None:
    """Returns the named allocator, or by default the one that the environment selects for a GPU."""
    if name is None:
        if device.is_gpu and os.environ.get("TF_GPU_ALLOCATOR") == Allocator.ASYNC:
            return Allocator.ASYNC
        grows = device.is_gpu and os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
        return Allocator.GROWTH if grows else None
    try:
        allocator = Allocator(name.strip().lower().replace("-", "_"))
    except ValueError:
        raise InputError(f"There is no allocator '{name}'. Choose from {', '.join(Allocator)}.") from None
    if allocator is Allocator.ASYNC and not device.is_gpu:
        raise InputError(f"{allocator} is a GPU's allocator. Name a GPU with --device, or leave it out.")
    return allocator


def _from_profile(profile: Profile) -> Device:
    if profile.kind == "cpu":
        return Device(profile, profile.total_mib * MIB if profile.total_mib else host_memory_bytes())
    return Device(profile, allocator_bytes(profile, (profile.total_mib or 0) - profile.driver_mib))


def allocator_bytes(profile: Profile, unused_mib: int) -> int:
    """Returns what TensorFlow takes of a card that has `unused_mib` free before it starts."""
    free_mib = unused_mib - profile.context_mib
    reserve_mib = profile.reserve_mib
    if reserve_mib is None and free_mib < _SMALL_CARD_MIB:
        reserve_mib = _SMALL_CARD_RESERVE_MIB
    elif reserve_mib is None:
        capability = profile.compute_capability or 0
        reserve_mib = next(mib for lowest, mib in _RESERVE_MIB_FROM_CAPABILITY if capability >= lowest)
    return max(free_mib - reserve_mib, 1) * MIB


def why_less_than_the_card(device: Device) -> str:
    """Explains what stands between a card's size and what a step can have of it."""
    profile = device.profile
    if not (device.is_gpu and profile.total_mib):
        return ""
    idle_bytes = allocator_bytes(profile, profile.total_mib - profile.driver_mib)
    reserve_bytes = (profile.total_mib - profile.driver_mib - profile.context_mib) * MIB - idle_bytes
    parts = {
        "the driver takes": profile.driver_mib * MIB,
        "CUDA's context takes": profile.context_mib * MIB,
        "TensorFlow leaves its libraries": reserve_bytes,
        "a limit or other processes take": idle_bytes - device.memory_bytes,
    }
    taken = ", ".join(f"{who} {format_size(size)}" for who, size in parts.items() if size > 0)
    offered, total = format_size(device.memory_bytes), format_size(profile.total_mib * MIB)
    return f"{device.name} offers {offered} of the {total} that nvidia-smi shows: {taken}."


def host_memory_bytes() -> int:
    """Returns nine tenths of this machine's memory, since the system and Python need the rest."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 9 // 10 // MIB * MIB


def _local_cpu() -> Device:
    stored = stored_profile_path("cpu")
    profile = read_profile(stored) if stored.is_file() else built_in_profile("cpu")
    # The stored figures are for other machines. Here the process may have been given fewer cores.
    return _from_profile(profile.model_copy(update={"name": "cpu", "threads": None, "total_mib": None}))


def note_gpus_taken() -> None:
    """Records that TensorFlow has started, so memory that the driver calls used is this process's."""
    global _has_taken_gpus
    _has_taken_gpus = True


def local_gpu(count: int = 1) -> Device | None:
    """Returns the one of the first `count` visible GPUs that offers the least memory."""
    cards = visible_cards()
    if not _has_taken_gpus:
        _free_mib_until_taken.update((card.uuid, card.free_mib) for card in cards)
    devices = list(filter(None, map(_card_device, cards[:count])))
    if not devices or len(devices) < len(cards[:count]):
        return None
    full = [device for device in devices if device.is_full]
    smallest = smallest_device(devices)
    warnings = [*smallest.warnings, *(device.warnings[-1] for device in full)]
    if os.environ.get("CUDA_DEVICE_ORDER") == "FASTEST_FIRST" and _is_picked_by_number():
        warnings.append(
            "Under CUDA_DEVICE_ORDER=FASTEST_FIRST, the numbers in CUDA_VISIBLE_DEVICES may name other cards "
            "than in nvidia-smi. If the cards differ, unset it, or name them by UUID."
        )
    return replace(
        smallest, local_gpus=len(cards), is_full=bool(full), warnings=tuple(dict.fromkeys(warnings))
    )


def _is_picked_by_number() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()[:1].isdecimal()


def smallest_device(devices: Sequence[Device]) -> Device:
    """Returns the device with the least memory, which sets the budget for all."""
    smallest = min(devices, key=lambda device: device.memory_bytes)
    most_bytes = max(device.memory_bytes for device in devices)
    if smallest.is_gpu and smallest.memory_bytes < (1 - _UNEQUAL_SHARE) * most_bytes:
        warning = (
            f"The cards offer up to {format_size(most_bytes)}, but the {format_size(smallest.memory_bytes)} "
            f"of the smallest ({smallest.name}) hold for all."
        )
        return replace(smallest, warnings=(*smallest.warnings, warning))
    return smallest


def visible_gpu_ids() -> list[str]:
    """Returns the visible GPUs in the form that `CUDA_VISIBLE_DEVICES` takes."""
    return [card.uuid for card in visible_cards()]


def card_profile(name: str, total_mib: int, capability: float) -> Profile:
    """Returns a card's profile, with the rates that `calibrate` stored or the nearest built-in card's."""
    if stored_profile_path(name).is_file():
        profile = read_profile(stored_profile_path(name))
    else:
        nearest = _nearest_profile(name, total_mib, capability)
        profile = nearest.model_copy(update={"reserve_mib": None, "matches": None})
    return profile.model_copy(update={"name": name, "total_mib": total_mib, "compute_capability": capability})


def _profiles_named(name: str) -> list[Profile]:
    gpus = (profile for profile in built_in_profiles().values() if profile.kind == "gpu")
    return [gpu for gpu in gpus if re.search(rf"\b{gpu.matches}\b", name, re.IGNORECASE)]


def _nearest_profile(name: str, total_mib: int, capability: float) -> Profile:
    return min(
        _profiles_named(name) or [gpu for gpu in built_in_profiles().values() if gpu.kind == "gpu"],
        key=lambda gpu: (
            abs((gpu.compute_capability or 0) - capability),
            abs((gpu.total_mib or 0) - total_mib),
        ),
    )


def _with_figures(card: Card) -> Profile | None:
    """Returns the card's profile, filling in what the driver withholds from a built-in one."""
    if card.total_mib and card.capability:
        return card_profile(card.name, card.total_mib, card.capability)
    if not _profiles_named(card.name):
        return None
    stated = re.search(r"([0-9]+)GB", card.name)
    known = _nearest_profile(card.name, card.total_mib or (int(stated[1]) * 1024 if stated else 0), 0)
    return card_profile(
        card.name, card.total_mib or known.total_mib or 0, card.capability or known.compute_capability or 0
    )


def _card_device(card: Card) -> Device | None:
    if (profile := _with_figures(card)) is None:
        return None
    name, total_mib = card.name, profile.total_mib or 0
    warnings = []
    if not stored_profile_path(name).is_file() and (not _profiles_named(name) or _OTHER_BUILDS.search(name)):
        nearest = _nearest_profile(name, total_mib, profile.compute_capability or 0)
        warnings.append(
            f"Op times on the {name} are the {nearest.name}'s. `memplan calibrate` measures them."
        )
    if card.free_mib is None:
        warnings.append(
            f"nvidia-smi withholds the free memory of the {name}, so it is taken for an idle card of "
            f"{total_mib:,} MiB. If it has less, pass --budget."
        )
    idle = _from_profile(profile)
    free_mib = _free_mib_until_taken.get(card.uuid)
    if free_mib is None:
        return replace(idle, warnings=tuple(warnings))
    memory_bytes = allocator_bytes(profile, free_mib)
    held = f"Other processes hold {total_mib - free_mib:,} MiB of the {name}"
    if memory_bytes < _FULL_CARD_BYTES <= idle.memory_bytes:
        warning = f"{held}, which leaves no room to train. These figures are for the card once it is idle."
        return replace(idle, warnings=(*warnings, warning), is_full=True)
    if total_mib - free_mib > _BUSY_SHARE * total_mib:
        warnings.append(
            f"{held}, so it offers {format_size(memory_bytes)} of its {format_size(idle.memory_bytes)}."
        )
    return Device(profile, memory_bytes, warnings=tuple(warnings))
