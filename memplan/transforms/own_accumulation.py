"""Gradient accumulation for a step that the user wrote, with its tape and its optimizer inside."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from memplan.analyze.graph.records import Graph
from memplan.errors import InputError
from memplan.load.capture.deferred_update import OUT_OF_REACH, DeferredUpdate, deferring_updates
from memplan.load.capture.gradient_sums import Accumulator
from memplan.load.capture.lookups import is_looked_up_once
from memplan.load.private.functions import past_autograph
from memplan.load.private.layers import is_variable
from memplan.load.replicas.reduction import replica_number
from memplan.load.replicas.sharding import Sharding
from memplan.step import Step
from memplan.transforms.accumulation import Accumulation, differences
from memplan.transforms.base import list_in_trace

_CLIPPING_SCOPES = {"clip_by_global_norm", "clip_by_norm"}


class OwnAccumulation(Accumulation):
    """All traces of the step share its sums, so a batch may end in a shorter micro-batch."""

    def __init__(self, micro_batches: int, xla: bool, model: Any = None) -> None:
        super().__init__(micro_batches)
        self._xla, self._model = xla, model
        self._shares: list[Any] = []  # by clone, the variable with the micro-batch's share of the batch
        self._has_batch_norm = self._clips = False

    def around(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a step for one micro-batch, which updates the weights only on the last."""
        deferring, accumulate = map(
            tf.autograph.experimental.do_not_convert, (deferring_updates, self._accumulate)
        )

        def micro_step(*args: Any, **kwargs: Any) -> Any:
            with deferring() as updates:
                outputs = step(*args, **kwargs)
            accumulate(updates)
            return outputs

        micro_step.__signature__ = inspect.signature(step)  # type: ignore[attr-defined]
        return micro_step

    def start_batch(self, runs: int) -> None:
        self._variables.start_batch(runs)

    def set_shares(self, shares: Sequence[float]) -> None:
        """Takes a share for each clone, or one for all."""
        for clone, variable in enumerate(self._shares):
            variable.assign(shares[clone % len(shares)], read_value=False)

    def _accumulate(self, updates: Sequence[DeferredUpdate]) -> None:
        _check_deferrable(updates)
        list_in_trace(self)
        ops = tf.compat.v1.get_default_graph().get_operations()
        scopes = {scope.rstrip("_0123456789") for op in ops for scope in op.name.split("/")}
        self._clips, self._has_batch_norm = not _CLIPPING_SCOPES.isdisjoint(scopes), _trains_batch_norm(ops)

        first, strategy = updates[0], updates[0].strategy
        devices = [part.device for part in _parts(first.weights[:1])]
        self._shares, gradients = [], []
        for clone, update in enumerate(sorted(updates, key=lambda each: each.replica)):
            with tf.device(devices[clone]):
                self._shares.append(self._variables.get("share", clone, (), tf.float32))
                share = self._shares[-1].read_value()
                gradients.append([_weighted(gradient, share) for gradient in update.gradients])
        sharding = Sharding.of(first.optimizer)
        if sharding is not None and not sharding.clips:  # the sums are then shards too

            def scatter() -> Any:
                return sharding.scattered(gradients[replica_number() % len(gradients)], first.weights)

            scattered = strategy.run(tf.autograph.experimental.do_not_convert(scatter))
            gradients = list(strategy.experimental_local_results(scattered))
        sums = Accumulator(self._variables, devices, first.optimizer, self._xla and len(devices) == 1)
        sums.add([{} for _ in updates], gradients, first.weights, ())

        def apply_totals() -> Any:
            def on_replica() -> None:
                first.apply(sums.totals())

            strategy.run(tf.autograph.experimental.do_not_convert(on_replica))
            return [{} for _ in updates]

        sums.update(apply_totals, ())

    def apply(self, step: Step) -> Step:
        """The step was traced for one micro-batch, and its record names the whole batch."""
        graph = (step := super().apply(step)).graph
        batch = replace(graph.batch, size=graph.batch.size and graph.batch.size * self._count)
        return replace(step, graph=replace(graph, batch=batch))

    def _warnings(self, graph: Graph) -> list[str]:
        size = graph.batch.size and graph.batch.size // graph.num_clones
        clipping = (
            "The step clips each micro-batch's gradients by themselves. To clip the whole batch's, give "
            "the optimizer clipnorm or global_clipnorm."
        )
        return [*differences(self._model, self._has_batch_norm, size), *[clipping] * self._clips]


def _trains_batch_norm(ops: Sequence[Any]) -> bool:
    """Looks for a layer that normalizes and also writes a variable, which is a moving average."""
    writers = {op.name.rpartition("/")[0] for op in ops if op.type.startswith("Assign")}
    return any(re.split("/(?:batchnorm/|FusedBatchNorm)", op.name)[0] in writers for op in ops)


def _weighted(gradient: Any, share: Any) -> Any:
    share = tf.cast(share, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices) and not is_looked_up_once(gradient):
        return tf.IndexedSlices(gradient.values * share, gradient.indices, gradient.dense_shape)
    return tf.convert_to_tensor(gradient) * share


def _check_deferrable(updates: Sequence[DeferredUpdate]) -> None:
    if not updates or not updates[0].weights:
        problem = OUT_OF_REACH
    elif len({update.replica for update in updates}) < len(updates):
        problem = (
            "accumulate needs a step with one update, and this one has several. Give each a step of its own, "
            "or leave out accumulate."
        )
    elif _are_used(updates[0].weights, start=max(update.position for update in updates)):
        problem = (
            "The step uses its weights after the optimizer has updated them, and accumulate updates them "
            "only after the last micro-batch. Move that code out of the step, as into a callback."
        )
    else:
        return
    raise past_autograph(InputError(problem))


def _parts(weights: Sequence[Any]) -> list[Any]:
    """Returns each replica's copy of the weights."""
    variables = (weight.value if is_variable(weight) else weight for weight in weights)
    return [part for variable in variables for part in getattr(variable, "values", [variable])]


def _are_used(weights: Sequence[Any], start: int) -> bool:
    """Tells whether any op of the current trace, from `start` on, reads or writes one of the weights."""
    graph, handles = tf.compat.v1.get_default_graph(), {id(part.handle) for part in _parts(weights)}
    captured = {inner.ref() for outer, inner in graph.captures if id(outer) in handles}
    return any(each.ref() in captured for op in graph.get_operations()[start:] for each in op.inputs)
