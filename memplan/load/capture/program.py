"""Writes a workload's training step in Python: the forward pass, loss, gradients and update of each clone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from memplan.errors import InputError, summarize
from memplan.load.capture.evaluation import check_evaluable, evaluation_losses
from memplan.load.capture.lookups import shared_lookups
from memplan.load.model import model_facts
from memplan.load.model.batch.text import keeping_batch_size
from memplan.load.model.complete import CompleteWorkload
from memplan.load.model.conventions import conventions
from memplan.load.model.own_step.calls import own_losses
from memplan.load.model.update import NoGradientError
from memplan.load.private.name_scopes import one_scope_for_each_call
from memplan.load.private.strategies import with_all_workers
from memplan.load.replicas.seeds import use_own_graph_seed
from memplan.topology import Topology

Scalars = dict[str, Any]


def _plain_step(program: "Program", clone_batches: Sequence[Any]) -> Any:
    def clone_step(*batch: Any) -> Any:
        workload = program.workload
        if workload.model.optimizer is None:
            return evaluation_losses(workload, batch)
        if workload.has_own_step:
            return own_losses(workload.model, "train_step", batch, workload.is_tuple)
        losses, gradients = program.gradients(batch)
        if program.unreached:
            return losses
        if program.topology.is_asynchronous:
            gradients, logged = program.workload.update.prepare(workload.model, gradients)
            return losses | logged, gradients
        return losses | program.apply(gradients)

    return program.on_every_clone(clone_step, clone_batches)


@dataclass
class Program:
    """A step that is not traced yet, so that a transform can put its parts together in another way.

    `body` takes one batch for each clone, and returns each clone's scalars: `loss`, and any
    `loss/TERM` and `gradient_norm`. On an asynchronous worker it updates nothing, and adds the gradients.
    """

    workload: CompleteWorkload
    strategy: Any
    devices: Sequence[str]
    topology: Topology
    run_size: int  # the examples that one replica takes in one call
    body: Callable[["Program", Sequence[Any]], Any] = _plain_step
    unreached: list[Any] = field(default_factory=list)  # the weights that turn out to have no gradient
    shared: set[int] = field(default_factory=set)  # from `shared_lookups`

    @property
    def traced_size(self) -> int:
        """Returns `run_size`, unless the model is a saved graph that takes only one batch size."""
        return model_facts.fixed_batch_size(self.workload.model) or self.run_size

    def gradients(self, batch: Sequence[Any], runs: int = 1) -> tuple[Scalars, Sequence[Any]]:
        """Returns one replica's losses and gradients, scaled so that `runs` calls add up to the batch's."""
        model = self.workload.model
        with tf.GradientTape() as tape:
            losses = conventions(model).losses(*batch, training=True)
            if runs > 1:
                losses = {name: loss / runs for name, loss in losses.items()}
            scaled_loss = model.optimizer.scale_loss(losses["loss"])
        weights = model.trainable_weights
        gradients = tape.gradient(scaled_loss, weights)
        self.unreached[:] = [weight for weight, each in zip(weights, gradients, strict=True) if each is None]
        if runs * self.topology.num_replicas > 1 and not (self.shared or self.unreached):
            self.shared.update(shared_lookups(self.workload, gradients, self.traced_size))
        return losses, gradients

    def apply(self, gradients: Sequence[Any]) -> Scalars:
        """Updates the weights in a replica's context, and returns what there is to log."""
        model = self.workload.model
        gradients, logged = self.workload.update.prepare(model, gradients, self.shared)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return dict(logged)

    def on_every_clone(self, clone_step: Callable[..., Any], clone_batches: Sequence[Any]) -> Any:
        if self.topology.num_replicas == 1:
            outputs = clone_step(*clone_batches[0])
            return outputs if self.topology.is_asynchronous else (outputs,)
        batch = self.strategy.experimental_distribute_values_from_function(
            lambda context: clone_batches[context.replica_id_in_sync_group % len(clone_batches)]
        )

        def on_clone(*parts: Any) -> Any:
            use_own_graph_seed()
            return clone_step(*parts)

        return self.strategy.experimental_local_results(self.strategy.run(on_clone, args=batch))

    def trace(self) -> Any:
        """Returns the concrete function. Raises `NoGradientError` if the loss does not reach every weight."""

        if self.workload.has_own_step and self.topology.is_asynchronous:
            raise InputError(
                f"The model {self.workload.model.name} has its own train_step, which updates the weights "
                "itself, so parameter servers cannot. Leave out --num-ps-tasks."
            )
        if self.workload.model.optimizer is None:
            check_evaluable(self.workload)

        def train_step(*clone_batches: Any) -> Any:
            return self.body(self, clone_batches)

        specs = [self.workload.batch_spec(self.traced_size)] * len(self.devices)
        with with_all_workers(self.strategy):
            function = concrete_function(train_step, specs, self.workload.xla)
        if self.unreached:
            raise NoGradientError(self.unreached)
        return function


def concrete_function(step: Callable[..., Any], specs: Sequence[Any], xla: bool = False) -> Any:
    try:
        with keeping_batch_size(), one_scope_for_each_call():
            return tf.function(step, jit_compile=xla or None).get_concrete_function(*specs)
    except InputError:
        raise
    except Exception as error:  # the model's own code can raise anything
        raise InputError(
            f"The training step cannot be traced: {summarize(error)} "
            "Check that the model's output suits its loss (--loss) and that it has weights to train."
        ) from error
