"""Keeps the optimizer's state in the host's memory. Each update then copies it to the card and back."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from memplan.analyze.devices.heap_layout import SMALL_REQUEST_BYTES
from memplan.analyze.graph.copies import ESTIMATE
from memplan.analyze.graph.variant import OFFLOADED_STATE
from memplan.load.capture.program import Program
from memplan.load.graphdef.placement import host_of
from memplan.load.graphdef.traced import imagine_on
from memplan.load.private.variables import move_variable
from memplan.result import TransformReport
from memplan.sizes import format_size
from memplan.step import Step
from memplan.transforms.base import Transform, list_in_trace
from memplan.workload import StateOffload

STAYS_ON_THE_CARD = (
    "Only tensors are offloaded. The optimizer's state leaves the card only for a built Keras 3 model on one "
    "device."
)


def can_offload_state(model: Any) -> bool:
    is_alone = isinstance(model, keras.Model) and model.distribute_strategy.num_replicas_in_sync == 1
    if not (is_alone and model.built and model.trainable_weights and model.optimizer is not None):
        return False
    devices = {weight.value.device for weight in model.trainable_weights}
    return len(devices) == len({"GPU" in device for device in devices})  # not split over several cards


class OffloadedState(Transform):
    """It moves the variables before the step is traced, and so leaves the traced step as it is."""

    def __init__(self, device: str, offload: StateOffload, moves: bool) -> None:
        """Without `moves`, the variables stay where they are, and the step is only planned as if they had."""
        self._device, self._offload, self._moves = device, offload, moves
        self._slots: list[Any] = []
        # Where a CPU stands for the card, the name of another stands for the host.
        self._host = host_of(device) if host_of(device) != device else f"{device[:-1]}1"

    def __bool__(self) -> bool:
        return bool(self._slots)

    @contextlib.contextmanager
    def as_it_is_made(self) -> Iterator[None]:
        """Moves each new slot at once, since the card may have no room for all of them."""
        add_variable = keras.optimizers.Optimizer.add_variable

        def add_and_move(*arguments: Any, **keywords: Any) -> Any:
            variable = add_variable(*arguments, **keywords)
            if self._moves and self._fitting([*self._slots, variable])[len(self._slots) :]:
                self._slots.append(variable)
                move_variable(variable.value, self._host)
            return variable

        with mock.patch.object(keras.optimizers.Optimizer, "add_variable", add_and_move):
            yield

    def settle(self, model: Any) -> None:
        """Puts each slot where it is to stay."""
        moved, self._slots = {id(slot) for slot in self._slots}, self._chosen(model)
        for slot in self._slots if self._moves else ():
            move_variable(slot.value, self._host)
        for slot in getattr(model.optimizer, "variables", ()):
            if id(slot) in moved and all(slot is not each for each in self._slots):
                move_variable(slot.value, self._device)

    def before_tracing(self, program: Program) -> Program:
        def body(*arguments: Any) -> Any:
            self._imagine()
            return program.body(*arguments)

        return replace(program, body=body)

    def _imagine(self) -> None:
        for slot in () if self._moves else self._slots:
            imagine_on(self._host, slot.value.handle)

    def listed_by(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def listing(*args: Any, **kwargs: Any) -> Any:
            if self:
                list_in_trace(self)
                self._imagine()
            return step(*args, **kwargs)

        unconverted: Callable[..., Any] = tf.autograph.experimental.do_not_convert(listing)
        return unconverted

    def _chosen(self, model: Any) -> list[Any]:
        slots = list(model.optimizer.variables) if can_offload_state(model) else []
        return self._fitting(slots) if _size_of([*model.weights, *slots]) > self._offload.least_bytes else []

    def _fitting(self, slots: Iterable[Any]) -> list[Any]:
        fitting, room_bytes = [], self._offload.host_bytes
        for slot in slots:
            if SMALL_REQUEST_BYTES < (size_bytes := _size_of([slot])) <= room_bytes:
                fitting.append(slot)
                room_bytes -= size_bytes
        return fitting

    def report(self) -> TransformReport:
        host_bytes = _size_of(self._slots)
        description = f"{format_size(host_bytes)} of the optimizer's state stays on the host. {ESTIMATE}"
        return TransformReport(kind=OFFLOADED_STATE, description=description, host_bytes=host_bytes)

    def apply(self, step: Step) -> Step:
        return step


def _size_of(variables: Iterable[Any]) -> int:
    return sum(math.prod(each.shape) * tf.as_dtype(each.dtype).size for each in variables)
