"""Captures a live model's or function's step at any batch size, with the ops that `checkpointed` runs."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from memplan.analyze.graph.records import Batch, ModelFacts
from memplan.errors import InputError, summarize
from memplan.live import batches
from memplan.load.capture.compiled_calls import why_xla_refuses
from memplan.load.capture.devices import is_split, named_indices, step_devices
from memplan.load.capture.function import capture_step
from memplan.load.model.conventions import Conventions
from memplan.load.model.weightless import untouched_state
from memplan.load.private.calls import trained_variables
from memplan.load.private.functions import is_compiled
from memplan.load.private.jit_compile import compiles_on_one_gpu
from memplan.load.private.strategies import outside_any_strategy
from memplan.load.replicas.sharding import Sharding
from memplan.step import Step
from memplan.topology import Topology
from memplan.train.checkpointed.fit import _check_plannable, _none_for_optional, _on_all_replicas
from memplan.train.checkpointed.signatures.tracer import trace_step
from memplan.transforms.base import listed_in
from memplan.transforms.offloaded_state import STAYS_ON_THE_CARD, OffloadedState, can_offload_state
from memplan.transforms.own_accumulation import OwnAccumulation, _trains_batch_norm
from memplan.transforms.sharded_optimizer import ShardedOptimizer
from memplan.transforms.table import transformed
from memplan.workload import LiveStep, StateOffload

_NAMES_MORE_GPUS = (
    "The model puts ops on {count} GPUs with tf.device, but these figures are for fewer. For a script, pass "
    "--num-clones {count} to plan each."
)
_ASSUMED_AUTO = (
    'Without a GPU, Keras turns jit_compile="auto" into False, so this is for the step that it would compile '
    "on the card. If you gave False yourself, pass memplan.ModelRequest(model, xla=False)."
)
_RESIZED = (
    "At another batch size only the step's arguments were resized. A size that its code takes from "
    "elsewhere stayed as it is."
)
ASSUMED_MEAN = (
    "Micro-batches assume that the step's loss is a mean over the examples that it is given. A sum, or one "
    "divided by a fixed batch size, gives gradients that are too small by the factor of --accumulate."
)


class LiveModel:
    """The counterpart of `LoadedModel` for objects that the user's program has made."""

    def __init__(
        self,
        live: LiveStep,
        xla: bool | None,
        is_for_gpu: bool,
        accumulate: int = 1,
        offload: StateOffload | None = None,
        shard_optimizer: bool = False,
    ) -> None:
        """Traces the step on its own inputs. An exception in the user's code passes as it is."""
        self._live, self._accumulate, self._warnings = live, accumulate, list[str]()
        self._model = model = live.step if is_model(live.step) else None
        self._python_step, self._arguments = (
            _call_of_function(live)
            if model is None
            else _call_of_model(live, in_line=accumulate > 1 or shard_optimizer)
        )
        self._is_for_gpu, self._sharded_copy = is_for_gpu, None
        if shard_optimizer:
            self._python_step = ShardedOptimizer().around(self._python_step)
        if shard_optimizer and isinstance(model, keras.Model):  # whose own optimizer stays as it is
            with outside_any_strategy(), model.distribute_strategy.scope():
                self._sharded_copy = type(model.optimizer).from_config(model.optimizer.get_config())
        self._state: OffloadedState | None = None
        batches.check_sizes(self._arguments)
        is_default = xla is None and is_for_gpu and self._would_keras_compile()
        self._use_xla(is_default or (self._asks_for_xla() if xla is None else xla))
        self.devices = step_devices(self._own_trace)
        self.topology = Topology(1 if is_split(self._own_trace, self.devices) else len(self.devices))
        if offload and can_offload_state(model):  # the first trace has built the optimizer
            self._state = OffloadedState(self.devices[0], offload, moves=False)
            self._state.settle(model)
            self._use_xla(False)
        elif offload:
            self._warnings.append(STAYS_ON_THE_CARD)
        if is_default and (reason := why_xla_refuses(self._own_trace, self.devices[0])):
            self._use_xla(False)
            self._warnings.append(
                f"XLA cannot compile this step, so it is planned without. {reason} "
                "Give compile() jit_compile=False."
            )
        elif is_default and live.leaves_xla_to_keras is None:
            self._warnings.append(_ASSUMED_AUTO)
        lengths = batches.batch_lengths(self._arguments)
        if len(lengths) > len(self.devices):
            raise InputError(
                f"The step has {len(lengths)} replicas, but its strategy names devices that are not here. "
                f"For a script, pass --num-clones {len(lengths)}. Else give the strategy logical CPUs."
            )
        # An argument that no strategy has split yet is a whole batch.
        self.batch_size = sum(lengths) or None
        self._parts = len(lengths)

    def trace(self, batch_size: int | None, capability: float | None = None) -> Step:
        """With `capability`, the step's devices stand for GPUs of that kind."""
        function, warnings = self._own_trace, list(self._warnings)
        run_size = batch_size = batch_size or self.batch_size
        if batch_size != self.batch_size or self._accumulate > 1:
            function, run_size = self._resized(batch_size)
        if self._model is None:
            warnings += [_RESIZED] * (batch_size != self.batch_size) + [ASSUMED_MEAN] * (self._accumulate > 1)
        if len(named := named_indices(function, "GPU")) > len(self.devices):
            warnings.append(_NAMES_MORE_GPUS.format(count=max(named) + 1))
        names = () if self._model is None else Conventions(self._model).layer_names()
        step = capture_step(function, self.devices, names, (), capability, replaces_gpus=True)
        graph = dataclasses.replace(
            step.graph,
            batch=Batch(run_size, step.graph.batch.topology),
            model=ModelFacts(
                trainable_parameters(self._own_trace), _trains_batch_norm(function.graph.get_operations())
            ),
        )
        step = dataclasses.replace(step, graph=graph.with_warnings(*warnings, first=True))
        return transformed(step, listed_in(function))

    def _use_xla(self, xla: bool) -> None:
        self._xla = xla
        self._own_trace = self._traced(self._python_step, self._arguments)

    def _traced(self, step: Any, arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self._is_for_gpu and not tf.config.list_logical_devices("GPU"):  # so it will not train here
                stack.enter_context(untouched_state())
            if self._sharded_copy is not None:
                stack.enter_context(mock.patch.object(self._model, "optimizer", self._sharded_copy))
                self._build_sharded_copy()
            return trace_step(self._state.listed_by(step) if self._state else step, self._xla, *arguments)

    def _build_sharded_copy(self) -> None:
        """With some versions of Keras, a trace cannot make mirrored variables."""
        model: Any = self._model
        with outside_any_strategy(), model.distribute_strategy.scope():
            if model.built and not model.optimizer.built and Sharding.install(model.optimizer):
                model.optimizer.build(model.trainable_variables)

    def _resized(self, batch_size: int | None) -> tuple[Any, int]:
        """Traces one run of the step, which is a batch or a micro-batch, and returns its size too."""
        if batch_size is None or self.batch_size is None:
            raise InputError("The step takes no array as an argument, so its batch size cannot be changed.")
        step, length = self._python_step, math.ceil(batch_size / (self._parts * self._accumulate))
        if self._accumulate > 1:
            step = OwnAccumulation(self._accumulate, self._xla, self._model).around(step)
        try:
            return self._traced(step, batches.resized(self._arguments, length)), length * self._parts
        except InputError:
            raise
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"The step cannot be traced at batch size {length * self._parts}, but only at its own, "
                f"{self.batch_size}. Let its code take the size from its inputs. {summarize(error)}"
            ) from error

    def _asks_for_xla(self) -> bool:
        if self._model is None:
            return is_compiled(self._live.step)
        return bool(self._model.jit_compile or is_compiled(self._model.train_step))

    def _would_keras_compile(self) -> bool:
        """Tells whether Keras's default has turned XLA off only because this machine has no GPU."""
        model = self._model
        if not isinstance(model, keras.Model) or self._live.leaves_xla_to_keras is False:
            return False
        return not (self._asks_for_xla() or tf.config.list_physical_devices("GPU")) and compiles_on_one_gpu(
            model
        )


def is_model(value: Any) -> bool:
    return hasattr(value, "make_train_function")


def trainable_parameters(function: Any) -> int:
    return sum(math.prod(variable.shape) for variable in trained_variables(function))


def _call_of_model(live: LiveStep, in_line: bool) -> tuple[Any, Any]:
    model = live.step
    if getattr(model, "optimizer", None) is None:
        raise InputError(f"The model {model.name} has no optimizer. Call its compile() first.")
    _check_plannable(model)
    batch = live.inputs
    if not live.is_as_called:
        batch = batches.as_fit_gives(batches.first_batch(batch), model.distribute_strategy)
    parts = keras.tree.map_structure(_none_for_optional, batch)
    arguments = (parts, {}) if type(parts) is tuple else ((parts,), {"is_whole": True})
    return _on_all_replicas(model, in_line), arguments


def _call_of_function(live: LiveStep) -> tuple[Any, Any]:
    """Takes the Python function, since a `tf.function`'s own signature may leave sizes open."""
    step, inputs = live.step, batches.first_batch(live.inputs)
    if isinstance(step, keras.Layer):
        raise InputError(f"The layer {step.name} has no training step. Pass a model, or a step function.")
    args: Sequence[Any] = inputs if type(inputs) is tuple else (inputs,)
    return getattr(step, "python_function", step), (args, dict(live.keywords))
