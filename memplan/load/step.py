"""Traces a workload's whole training step: forward, loss, gradients and update, on every clone."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from memplan.errors import InputError, some, summarize
from memplan.load import model_facts
from memplan.load.capture import CapturedStep, capture_step
from memplan.load.complete import CompleteWorkload, with_fresh_optimizer
from memplan.load.evaluation import evaluate
from memplan.load.graphs.own_names import with_own_names
from memplan.load.private_strategies import Workers, mirrored_strategy
from memplan.load.rescale import rescaled
from memplan.load.server_update import capture_update
from memplan.load.sources import load_workload
from memplan.load.update import NoGradientError
from memplan.models.scoped import ScopedModel
from memplan.models.segmenter import Segmenter
from memplan.spread import Spread
from memplan.workload import ModelRequest


class LoadedModel:
    """A workload with a clone on each device."""

    def __init__(
        self,
        request: ModelRequest,
        devices: Sequence[str],
        seed: int = 0,
        spread: Spread | None = None,
        workers: Workers | None = None,
    ) -> None:
        """Where `spread` has replicas beyond the devices and `workers` has none, the step cannot run."""
        # Keras numbers unnamed layers as it goes, and node names must not depend on what was loaded before.
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(seed)
        self._devices = devices
        self._spread = spread or Spread(len(devices))
        self._strategy = workers or _make_strategy(devices, self._spread)
        with self._strategy.scope():
            self.workload = load_workload(request)

    def trace(self, batch_size: int, imagined_capability: float | None = None) -> CapturedStep:
        """The traced function takes one `(inputs, labels)` for each clone, and returns each clone's scalars.

        Those are `loss`, and where there are any, `loss/TERM` and `gradient_norm`. An asynchronous worker's
        step changes no weight, and returns the gradients after its scalars.
        """
        own_size = batch_size // self._spread.num_replicas
        traced_size = model_facts.fixed_batch_size(self.workload.model) or own_size
        specs = [_batch_spec(self.workload, traced_size)] * len(self._devices)
        try:
            function = self._traced_step(specs)
        except NoGradientError as error:
            self._leave_out(error.weights)
            function = self._traced_step(specs)
        model = self.workload.model
        slot_handles = [
            component.handle
            for variable in (model.optimizer.variables if model.optimizer else ())
            for component in self._strategy.experimental_local_results(variable.value)
        ]
        captured = capture_step(
            function, self._devices, _layer_names(model), slot_handles, imagined_capability
        )
        update = capture_update(model, captured, self._devices[0]) if self._spread.is_asynchronous else None
        graph = dataclasses.replace(
            captured.graph,
            batch_size=batch_size,
            spread=self._spread,
            can_train=traced_size == own_size and not model_facts.why_not_runnable(model),
            update=None if update is None else update.graph,
            trainable_parameters=sum(math.prod(weight.shape) for weight in model.trainable_weights),
            reference_nodes=tuple(model.reference_nodes) if isinstance(model, ScopedModel) else (),
            warnings=(*self.workload.warnings, *captured.graph.warnings),
        )
        graph = rescaled(graph, traced_size, own_size)
        if (names := model_facts.node_names(model)) is not None:
            graph = with_own_names(graph, names)
        return dataclasses.replace(captured, graph=graph, update=update)

    def trace_evaluation(
        self, workload: CompleteWorkload, batch_size: int, names: Sequence[str]
    ) -> CapturedStep:
        """On the first device alone. `workload` is this model's, perhaps for images of another size."""
        unknown: list[str] = []
        function = _concrete(
            lambda batch: evaluate(workload, batch, names, unknown), [_batch_spec(workload, batch_size)]
        )
        if unknown:
            raise InputError(unknown[0])
        return capture_step(function, self._devices[:1])

    def _traced_step(self, specs: Sequence[Any]) -> Any:
        workload, strategy, spread = self.workload, self._strategy, self._spread
        model, optimizer = workload.model, workload.model.optimizer
        unreached: list[Any] = []

        def clone_step(inputs: Any, labels: Any) -> Any:
            if optimizer is None:
                return _losses(model, inputs, labels, training=False)
            with tf.GradientTape() as tape:
                losses = _losses(model, inputs, labels, training=True)
                scaled_loss = optimizer.scale_loss(losses["loss"])
            weights = model.trainable_weights
            gradients = tape.gradient(scaled_loss, weights)
            unreached[:] = [weight for weight, each in zip(weights, gradients, strict=True) if each is None]
            if unreached:
                return losses
            gradients, logged = workload.update.prepare(optimizer, gradients)
            if spread.is_asynchronous:
                return losses | logged, gradients
            optimizer.apply_gradients(zip(gradients, weights, strict=True))
            return losses | logged

        def train_step(*clone_batches: Any) -> Any:
            if spread.num_replicas == 1:
                outputs = clone_step(*clone_batches[0])
                return outputs if spread.is_asynchronous else (outputs,)
            inputs, labels = strategy.experimental_distribute_values_from_function(
                lambda context: clone_batches[context.replica_id_in_sync_group % len(clone_batches)]
            )
            return strategy.experimental_local_results(strategy.run(clone_step, args=(inputs, labels)))

        with strategy.together() if isinstance(strategy, Workers) else contextlib.nullcontext():
            function = _concrete(train_step, specs)
        if unreached:
            raise NoGradientError(unreached)
        return function

    def _leave_out(self, weights: Sequence[Any]) -> None:
        """Frozen, they take no optimizer state and no weight decay."""
        if len(weights) == len(self.workload.model.trainable_weights):
            raise InputError(
                "The loss has no gradient for any weight. Check the model and its loss (--loss)."
            )
        for weight in weights:
            weight.trainable = False
        names = some([weight.path for weight in weights])
        with self._strategy.scope():
            self.workload = with_fresh_optimizer(
                self.workload, f"The loss has no gradient for {names}, so training leaves them out."
            )


def _make_strategy(devices: Sequence[str], spread: Spread) -> Any:
    if spread.num_replicas > len(devices):
        no_cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))
        return Workers(no_cluster, lambda: devices, spread.num_replicas // len(devices))
    return mirrored_strategy(devices) if len(devices) > 1 else tf.distribute.get_strategy()


def _losses(model: Any, inputs: Any, labels: Any, training: bool) -> dict[str, Any]:
    """Under a strategy they are scaled, so that the clones' losses add up to the batch's mean."""
    outputs = model(inputs, training=training)
    if not isinstance(model, Segmenter):
        return {"loss": model.compute_loss(x=inputs, y=labels, y_pred=outputs, training=training)}
    terms = {f"loss/{name}": term for name, term in model.loss_terms(labels, outputs).items()}
    return terms | {"loss": tf.add_n(list(terms.values()))}


def _batch_spec(workload: CompleteWorkload, batch_size: int) -> Any:
    return tf.nest.map_structure(
        lambda spec: tf.TensorSpec([batch_size, *spec.shape[1:]], spec.dtype),
        (workload.input_spec, workload.label_spec),
    )


def _concrete(step: Callable[..., Any], specs: Sequence[Any]) -> Any:
    try:
        return tf.function(step, autograph=True).get_concrete_function(*specs)
    except Exception as error:  # the model's own code can raise anything
        raise InputError(
            f"The training step cannot be traced: {summarize(error)} "
            "Check that the model's output suits its loss (--loss) and that it has weights to train."
        ) from error


def _layer_names(model: Any) -> set[str]:
    if isinstance(model, ScopedModel):
        return model.layer_paths()
    names: set[str] = set()
    for layer in model.layers:
        names |= _layer_names(layer) if hasattr(layer, "layers") else {layer.name.replace(" ", "_")}
    return names
