"""Makes one Keras model's `fit` and `train_on_batch` run a plan."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from memplan.analyze.plans.choice import PlanChoice
from memplan.errors import InputError
from memplan.load.capture.function import LAYER_NAMES
from memplan.load.model.conventions import Conventions
from memplan.load.model.regularizers import computes_in_16_bits, regularizing_in_float32
from memplan.load.private import keras_2
from memplan.load.private.functions import is_compiled, replica_parts
from memplan.load.private.strategies import spans_workers
from memplan.load.replicas.sharding import Sharding
from memplan.rehearse.cards import is_rehearsal
from memplan.result import PlanReport
from memplan.train.checkpointed.accumulated_step import AccumulatedStep
from memplan.train.checkpointed.before_fit import BeforeFit
from memplan.train.checkpointed.memory import device_at
from memplan.train.checkpointed.planned_step import PlannedStep
from memplan.train.checkpointed.shapes import LargestShape
from memplan.train.checkpointed.step import CheckpointedStep
from memplan.transforms.offloaded_state import STAYS_ON_THE_CARD, OffloadedState, can_offload_state
from memplan.transforms.sharded_optimizer import ShardedOptimizer

Watcher = Callable[[PlannedStep, Callable[[], Any], Any], Any]  # runs the step on these arguments

_REFUSED_STRATEGIES = {
    "ParameterServerStrategy": tf.distribute.ParameterServerStrategy,
    "CentralStorageStrategy": tf.distribute.experimental.CentralStorageStrategy,
    "TPUStrategy": tf.distribute.TPUStrategy,
}


class PlannedFit:
    """This is `model.memplan`. It replaces the model's `make_train_function`, so it outlasts `compile`."""

    def __init__(
        self,
        model: Any,
        choice: PlanChoice,
        largest_shape: LargestShape | None,
        xla: bool | None,
        accumulate: int = 1,
        shard_optimizer: bool = False,
    ) -> None:
        self._shards_optimizer = shard_optimizer
        self._accumulate, self._is_keras_2 = accumulate, keras_2.is_model(model)
        self._model, self._choice, self._largest_shape, self._xla = model, choice, largest_shape, xla
        self._step: CheckpointedStep | None = None
        self.watcher: Watcher | None = None
        self.batch_specs: Any = ()  # of the data that `fit` is reading

    @staticmethod
    def of(model: Any) -> "PlannedFit | None":
        found = getattr(model, "memplan", None)
        return found if isinstance(found, PlannedFit) else None

    @property
    def plan(self) -> PlanReport | None:
        """The plan for the largest batch, stated or seen. It is None until the first step after `compile`."""
        return None if self.step is None else self.step.largest_plan

    @property
    def latest_plan(self) -> PlanReport | None:
        """The plan for the latest batch, which at the end of an epoch may be a short one."""
        return None if self.step is None else self.step.plan

    def save_plan(self, path: Path | str) -> None:
        """Writes `plan`, so that `plan=path` can skip the search."""
        if self.step is None or self.plan is None:
            raise InputError("There is no plan to save. Call fit or train_on_batch first.")
        self.step.save_plan(path)

    def install(self) -> None:
        model = self._model
        if (earlier := self.of(model)) is None:
            _check_replaceable(model)
        _check_plannable(model)
        if earlier is not None:
            earlier._shards_optimizer &= not self._shards_optimizer  # or it would be made whole in between
            earlier.remove()
        model.memplan, model.make_train_function, model.train_function = self, self._make_train_function, None
        if self._is_keras_2 and is_rehearsal():
            keras_2.count_steps_on_host(model)
        model.fit = self._before_fit = BeforeFit(model, self._shard)
        self._shard()
        # Keras's own validation fails on a 16-bit penalty, and would stop fit after the first epoch.
        if not self._is_keras_2 and computes_in_16_bits(model) and "test_step" not in vars(model):
            model.test_step, model.test_function = self._test_step, None

    def remove(self) -> None:
        """Undoes `memplan.checkpointed`, so that the model trains without a plan again."""
        model = self._model
        if self.of(model) is self:
            del model.memplan, model.make_train_function, model.fit
            model.train_function = self._step = None
            if model.test_step == self._test_step:
                del model.test_step
            if self._shards_optimizer and (sharding := Sharding.of(getattr(model, "optimizer", None))):
                sharding.remove()

    def _shard(self) -> None:
        """Comes before Keras builds the optimizer, whose whole state may not fit."""
        optimizer = getattr(self._model, "optimizer", None)
        if self._shards_optimizer and optimizer is not None and not self._is_keras_2:
            Sharding.install(optimizer)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _test_step(self, batch: Any) -> Any:
        with regularizing_in_float32(self._model):
            return type(self._model).test_step.__get__(self._model)(batch)

    @property
    def step(self) -> CheckpointedStep | None:
        return None if self._model.train_function is None else self._step

    def _make_train_function(self, force: bool = False) -> Any:
        model = self._model
        _check_plannable(model)
        if model.train_function is None or force:
            xla = bool(model.jit_compile or is_compiled(model.train_step)) if self._xla is None else self._xla
            self._build_mirrored_optimizer()
            choice = copy.copy(self._choice)  # it remembers the baselines that it has seen
            step = self._with_state_offloaded(
                _on_all_replicas(model, in_line=self._accumulate > 1 or self._shards_optimizer)
            )
            if self._shards_optimizer:
                step = ShardedOptimizer().around(step)
            if self._accumulate > 1:
                self._step = AccumulatedStep(step, self._accumulate, choice, self._largest_shape, xla, model)
            else:
                self._step = CheckpointedStep(step, choice, self._largest_shape, xla, model.name, True)
            model.train_function = partial(self._execute, self._step)
        return model.train_function

    def _build_mirrored_optimizer(self) -> None:
        """Keras 3.4 leaves that to the trace, in which mirrored variables cannot be made."""
        model, strategy = self._model, self._model.distribute_strategy
        if strategy.num_replicas_in_sync > 1 and not self._is_keras_2 and model.built:
            self._shard()
            if model.optimizer is not None and not model.optimizer.built:
                with strategy.scope():
                    model.optimizer.build(model.trainable_variables)

    def _with_state_offloaded(self, step: Callable[..., Any]) -> Callable[..., Any]:
        model = self._model
        if self._choice.state_offload(0) is None:
            return step
        if not can_offload_state(model):
            warnings.warn(STAYS_ON_THE_CARD, stacklevel=2)
            return step
        device = model.trainable_weights[0].value.device
        if "GPU" not in device or not (offload := self._choice.state_offload(device_at(device).memory_bytes)):
            return step
        state = OffloadedState(device, offload, moves=True)
        if not model.optimizer.built:
            with state.as_it_is_made():
                model.optimizer.build(model.trainable_weights)
        state.settle(model)
        return state.listed_by(step)

    def _execute(self, step: CheckpointedStep, batches: Iterator[Any]) -> Any:
        """Runs `steps_per_execution` steps one by one, since a loop in the graph could not follow a plan."""
        model, logs, self.batch_specs = self._model, [], getattr(batches, "element_spec", ())
        steps = keras_2.steps_per_execution(model) if self._is_keras_2 else model.steps_per_execution
        for batch in islice(batches, steps):
            parts = keras.tree.map_structure(_none_for_optional, batch)
            # As separate arguments, so that largest_shape is nested alike for functions and models.
            args, kwargs = (parts, {}) if type(parts) is tuple else ((parts,), {"is_whole": True})
            planned, run = step.prepare(args, kwargs)
            self._before_fit.check(planned)
            logs = [run() if self.watcher is None else self.watcher(planned, run, (args, kwargs))]
            if self._is_keras_2:
                keras_2.count_step(model)
        if not logs:
            raise StopIteration  # which tells Keras that the epoch is over
        return logs[0]


def _none_for_optional(value: Any) -> Any:
    """Restores None for an absent input, which Keras's datasets carry as an empty `Optional`."""
    return None if isinstance(value, tf.experimental.Optional) else value


def _on_all_replicas(model: Any, in_line: bool = False) -> Callable[..., Any]:
    strategy, train_step = model.distribute_strategy, model.train_step
    if in_line:
        train_step = getattr(train_step, "python_function", train_step)
    elif is_compiled(train_step):  # the plan is compiled instead
        train_step = tf.function(train_step.python_function)

    layer_names = tf.autograph.experimental.do_not_convert(lambda: Conventions(model).layer_names())

    def mean(value: Any) -> Any:
        if spans_workers(strategy):  # so that callbacks decide alike on all
            return strategy.reduce("MEAN", value, axis=None)
        parts = replica_parts(value)
        return value if parts is None else tf.reduce_mean(parts, axis=0)

    def on_replica(batch: Any) -> Any:
        return train_step(keras.tree.map_structure(_open_if_empty, batch))

    def step(*parts: Any, is_whole: bool = False) -> Any:
        tf.compat.v1.add_to_collection(LAYER_NAMES, layer_names())
        batch = parts[0] if is_whole else parts
        if keras_2.is_model(model):
            return keras_2.reduce_logs(model, strategy.run(train_step, args=(batch,)))
        with regularizing_in_float32(model):
            logs = strategy.run(on_replica, args=(batch,))
        return keras.tree.map_structure(mean, logs)

    if keras_2.is_model(model):  # which lets AutoGraph convert the whole step
        return step
    unconverted: Callable[..., Any] = tf.autograph.experimental.do_not_convert(step)  # as in Keras
    return unconverted


def _open_if_empty(value: Any) -> Any:
    """Hides that a replica's batch is empty, since Keras would skip the loss's reduction and get NaN.

    Grappler removes the op that hides it before the step is planned.
    """
    if not (isinstance(value, tf.Tensor) and value.shape.rank and value.shape[0] == 0):
        return value
    return tf.raw_ops.PlaceholderWithDefault(input=value, shape=[None, *value.shape[1:]])


def _check_replaceable(model: Any) -> None:
    base = keras_2.model_class() if keras_2.is_model(model) else keras.Model
    if getattr(model.make_train_function, "__func__", None) is not base.make_train_function:
        raise InputError(
            f"The model {model.name} has its own make_train_function, which a plan would replace. "
            "Move that code into train_step, or pass your step function to memplan.checkpointed."
        )
    if hasattr(model, "memplan"):
        raise InputError(f"The model {model.name} has an attribute called memplan already. Rename it.")


def _check_plannable(model: Any) -> None:
    if model.run_eagerly:
        raise InputError(
            f"The model {model.name} has run_eagerly=True, and a plan needs a traced step. Compile it with "
            "run_eagerly=False. To debug eagerly, leave out memplan.checkpointed or call "
            "model.memplan.remove()."
        )
    for name, kind in _REFUSED_STRATEGIES.items():
        if isinstance(model.distribute_strategy, kind):
            raise InputError(
                f"fit cannot run a plan under {name}. Use MirroredStrategy or "
                "MultiWorkerMirroredStrategy, or `memplan train`, which has parameter servers too."
            )
