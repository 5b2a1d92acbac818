"""Compiles a plan with XLA, reads the compiler's buffer assignment, and runs the result."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from memplan.analyze.devices.profiles import Profile
from memplan.analyze.plans.compiled import BufferAssignment
from memplan.errors import InputError, summarize
from memplan.load.private import graphs as private_graphs
from memplan.load.private import xla as private_xla
from memplan.lower.barriers import NEVER, with_barriers
from memplan.lower.buffer_assignment import read_assignment
from memplan.lower.dry_compile import optimized_program_on_dry_card
from memplan.lower.pin import import_step, input_specs
from memplan.step import Shapes, Step


class CompiledFunction:
    """A concrete function with `jit_compile=True`, and the device that it is for."""

    def __init__(self, function: Any, device: str, input_shapes: Shapes = ()) -> None:
        self.function, self._device, self._input_shapes = function, device, input_shapes

    def buffer_assignment(self, absent_card: Profile | None = None) -> BufferAssignment:
        try:
            if absent_card is None:
                program = private_xla.optimized_program(self.function, self._device, self._input_shapes)
            else:
                program = optimized_program_on_dry_card(self.function, absent_card)
        except (ValueError, tf.errors.OpError) as error:
            if "Out of memory" in str(error):
                raise InputError(
                    "XLA ran out of memory while it tuned this step's kernels. Give it more memory, or turn "
                    "tuning off with XLA_FLAGS=--xla_gpu_autotune_level=0."
                ) from error
            raise InputError(
                f"XLA cannot compile this step. {summarize(error)} To plan it uncompiled, pass --no-xla "
                "(xla=False in Python)."
            ) from error
        return read_assignment(program)


class CompiledStep(CompiledFunction):
    """Runs a step in an order under XLA. For the original order it calls the traced function itself."""

    def __init__(self, step: Step, order: Sequence[int]) -> None:
        self._traced = step.function
        devices = sorted({node.device for node in step.graph_def.node}, key=lambda name: "GPU" not in name)
        super().__init__(step.function, devices[0], step.input_shapes)
        if step.graph.variant or list(order) != list(range(len(step.graph.ops))):
            self.function = compilable(step, with_barriers(step, order, for_gpu="GPU" in self._device))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with tf.device(self._device):
            if self.function is self._traced:
                return self._traced(*args, **kwargs)
            inputs = private_graphs.flat_arguments(self._traced, args, kwargs)
            outputs = self.function(tf.constant(False), *inputs[: _argument_count(self._traced)])
        return private_graphs.structured_outputs(self._traced, outputs[:-1])


def compilable(step: Step, graph_def: Any) -> Any:
    """Returns a concrete function of `NEVER` and the traced function's arguments, with the same captures."""
    traced = step.function
    private_xla.register_functions(graph_def.library)

    def planned_step(never: Any, *arguments: Any) -> list[Any]:
        capture: Callable[[Any], Any] = tf.compat.v1.get_default_graph().capture
        inputs = [*arguments, *map(capture, traced.captured_inputs)]
        return import_step(graph_def, step, inputs, {f"{NEVER}:0": never})

    specs = input_specs(traced.inputs[: _argument_count(traced)])
    function = tf.function(planned_step, jit_compile=True, autograph=False)
    return function.get_concrete_function(tf.TensorSpec((), tf.bool, "memplan_flag"), *specs)


def _argument_count(function: Any) -> int:
    return len(function.inputs) - len(function.captured_inputs)
