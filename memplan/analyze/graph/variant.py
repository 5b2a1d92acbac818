"""Says which of a step's variants a plan is for. The search chooses these transforms, and no flag does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import PositiveInt, TypeAdapter

from memplan.result import TransformReport

# Kinds of transform. The first two are also the attribute that counts them on each of their loops.
SEGMENTS, SLICES, OFFLOAD = "segments", "slices", "offload"
SEARCHED_KINDS = (SEGMENTS, SLICES, OFFLOAD)
OFFLOADED_STATE = "offloaded_state"  # follows from the budget, before the step is traced
SHARDED_OPTIMIZER = "sharded_optimizer"
_COUNT, _NAMES = TypeAdapter(PositiveInt), TypeAdapter(list[str])


@dataclass(frozen=True)
class Variant:
    """Its transforms apply in this order. It is false for the step as it is."""

    reruns_loops: bool = False
    in_segments: bool = False  # or else those loops are rerun whole
    slice_elements: int | None = None  # the most that a tensor has in a slice
    offloaded: tuple[str, ...] = ()  # the tensors that wait in the host's memory

    def __bool__(self) -> bool:
        return self != Variant()

    @classmethod
    def of(cls, transforms: Sequence[TransformReport]) -> Self:
        """Raises `ValueError` if a record lacks a setting."""
        settings = {each.kind: each.model_extra or {} for each in transforms}

        def count(kind: str, key: str) -> int | None:
            return _COUNT.validate_python(settings[kind].get(key), strict=True) if kind in settings else None

        return cls(
            reruns_loops=SEGMENTS in settings,
            in_segments=(count(SEGMENTS, "most_segments") or 1) > 1,
            slice_elements=count(SLICES, "most_elements"),
            offloaded=tuple(_NAMES.validate_python(settings.get(OFFLOAD, {"tensors": []}).get("tensors"))),
        )
