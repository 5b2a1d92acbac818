"""Shards a Keras optimizer's state over the replicas, as ZeRO does.

The optimizer's own code runs on one shard of each gradient and slot. Where it writes a weight, the change is
gathered from all replicas, so the arithmetic is that of the whole.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, Self

import tensorflow as tf

from memplan.errors import InputError
from memplan.load.private import optimizers as private_optimizers
from memplan.load.private.functions import past_autograph
from memplan.load.private.variables import KerasVariable
from memplan.load.replicas import reduction
from memplan.load.replicas.group import group_of
from memplan.load.replicas.shardable import why_not_shardable
from memplan.load.replicas.shards import Shards
from memplan.load.replicas.slots import ShardedSlot

_OWNER = "memplan_sharding"
_AVERAGE = "_average"  # ends the name of a weight's moving average, which is made from the whole weight
_WRITES = ("assign", "assign_add", "assign_sub")
_NEVER_SUMS = (
    "This version of Keras does not sum the gradients of these replicas, so its optimizer cannot be sharded. "
    "Upgrade Keras."
)
_EAGER = "A sharded optimizer runs only in a traced step, where the replicas can exchange their shards."


class Sharding:
    """Takes over parts of one optimizer, and of the loss scale around it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._group = optimizer, group_of(private_optimizers.strategy_of(optimizer))
        self._hooks = private_optimizers.Hooks()
        self._hooks.wrap(optimizer, "add_variable", self._add_variable)
        self._hooks.wrap(optimizer, "_all_reduce_sum_gradients", self._sum_for_keras)
        for name in _WRITES:
            self._hooks.wrap(optimizer, name, self._write)
        for slot in optimizer.variables:
            if shards := self._shards_of_slot(slot.shape, slot.name):
                ShardedSlot.shrink(slot, shards, self._group)
        vars(optimizer)[_OWNER] = self

    @classmethod
    def of(cls, optimizer: Any) -> Self | None:
        found = vars(getattr(optimizer, "inner_optimizer", optimizer)).get(_OWNER) if optimizer else None
        return found if isinstance(found, cls) else None

    @classmethod
    def install(cls, optimizer: Any) -> Self | None:
        """Shards the optimizer, unless it is sharded already or has only one replica."""
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        strategy = private_optimizers.strategy_of(inner)
        if (sharding := cls.of(inner)) is None:
            if not private_optimizers.is_mirrored(strategy) or group_of(strategy).size == 1:
                return None
            if reason := why_not_shardable(inner):
                raise past_autograph(InputError(reason))
            with tf.init_scope():
                sharding = cls(inner)
        if optimizer is not inner and "check_finite" not in vars(optimizer):
            sharding._hooks.wrap(optimizer, "check_finite", _finite_on_all_replicas)
            sharding._hooks.wrap(optimizer, "_tf_apply", sharding._apply_scaled)
        return sharding

    def remove(self) -> None:
        self._hooks.remove()
        del vars(self._optimizer)[_OWNER]
        for slot in self.slots:
            slot.make_whole()

    @property
    def slots(self) -> list[ShardedSlot]:
        return [slot for slot in self._optimizer.variables if isinstance(slot, ShardedSlot)]

    @property
    def count(self) -> int:
        return self._group.size

    @property
    def clips(self) -> bool:
        """Whether the optimizer clips, which Keras does to each replica's gradients before it sums them."""
        optimizer = self._optimizer
        return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def scattered(self, gradients: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
        """Sums the dense gradients that have shards, so that they can be freed, and leaves the others."""
        is_due = [
            isinstance(gradient, tf.Tensor) and self._shards_of(weight) is not None
            for gradient, weight in zip(gradients, weights, strict=True)
        ]
        return self._reduced(gradients, weights, is_due, reduction.all_reduce)

    def summed(self, gradients: Sequence[Any], weights: Sequence[Any], shared: Collection[int]) -> list[Any]:
        """Sums all gradients that `scattered` has not, and cuts the large ones to this replica's shard."""

        def add_up(due: Sequence[Any]) -> list[Any]:
            lookups = {id(gradients[at]) for at in shared}
            return reduction.summed(due, [at for at, each in enumerate(due) if id(each) in lookups])

        return self._reduced(gradients, weights, [True] * len(weights), add_up)

    def squared_norms(self, gradients: Sequence[Any], weights: Sequence[Any]) -> Any:
        """Returns a vector with the squared norm of each whole gradient, given what `summed` returned."""
        own = [
            tf.cast(tf.nn.l2_loss(getattr(gradient, "values", gradient)), tf.float32)
            for gradient in gradients
        ]
        copies = [1 if self._shards_of(weight) else self.count for weight in weights]
        return reduction.all_reduce([tf.stack(own) * [2 / count for count in copies]])[0]

    def clip_shards(self, weights: Sequence[Any]) -> None:
        """Makes `clipnorm` take the norms of whole gradients, in a step that sums these weights' first."""

        def clip(_: Any, gradients: Sequence[Any]) -> list[Any]:
            norms, most = tf.sqrt(self.squared_norms(gradients, weights)), self._optimizer.clipnorm
            return list(map(_scaled, gradients, tf.unstack(most / tf.maximum(norms, most))))

        if self._optimizer.clipnorm:
            self._hooks.wrap(self._optimizer, "_clip_gradients", clip)

    def _reduced(
        self,
        gradients: Sequence[Any],
        weights: Sequence[Any],
        is_due: Sequence[bool],
        add_up: Callable[[Sequence[Any]], Sequence[Any]],
    ) -> list[Any]:
        if tf.executing_eagerly():
            raise InputError(_EAGER)
        results, all_shards = list(gradients), list(map(self._shards_of, weights))
        due = [at for at, each in enumerate(results) if is_due[at] and not _is_shard(each, all_shards[at])]
        rank = self._group.read_rank(reduction.replica_number() % len(self._group.devices))
        for at, total in zip(due, add_up([results[at] for at in due]), strict=True):
            with tf.name_scope("shard"):
                results[at] = total if (shards := all_shards[at]) is None else shards.cut(total, rank)
        return results

    def _shards_of(self, weight: Any) -> Shards | None:
        is_updated = not getattr(weight, "overwrite_with_gradient", False)
        return Shards.of(weight.shape, self.count) if is_updated else None

    def _shards_of_slot(self, shape: Sequence[int], name: str | None) -> Shards | None:
        return None if (name or "").endswith(_AVERAGE) else Shards.of(shape, self.count)

    def _add_variable(self, add: Any, shape: Any, *args: Any, **options: Any) -> Any:
        if (shards := self._shards_of_slot(shape, options.get("name"))) is None:
            return add(shape, *args, **options)
        # Before the optimizer tracks it, since a checkpoint that is waiting for it then assigns the whole.
        adopt = partial(ShardedSlot.adopt, shards=shards, group=self._group)
        with private_optimizers.before_tracking(self._optimizer, adopt):
            return add(shards.shard_shape, *args, **options)

    def _sum_for_keras(self, _: Any, pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Leaves an embedding's rows to TensorFlow, since a short batch gives some replicas fewer."""
        if tf.distribute.in_cross_replica_context():
            raise past_autograph(InputError(_NEVER_SUMS))
        gradients, weights = zip(*pairs, strict=True)
        totals = self._reduced(gradients, weights, [True] * len(weights), reduction.all_reduce)
        return list(zip(totals, weights, strict=True))

    def _apply_scaled(
        self, apply: Any, gradients: Sequence[Any], weights: Sequence[Any] | None = None
    ) -> Any:
        """Scatters the gradients first, since they are all held until the check for overflow."""
        known = weights or private_optimizers.known_weights(self._optimizer)
        return apply(gradients if self.clips else self.scattered(gradients, known), weights)

    def _write(self, write: Any, variable: Any, value: Any) -> Any:
        """Keras passes a slot as its own variable, and a weight as one replica's TensorFlow variable."""
        if isinstance(variable, KerasVariable) or (shards := self._shards_of(variable)) is None:
            return write(variable, value)
        with tf.name_scope("shard"):
            shard = tf.cast(tf.convert_to_tensor(value), variable.dtype)
            shard.set_shape(shards.shard_shape)
            whole = shards.whole(self._group.all_gather(shard, self._group.clone_at(variable.device)))
        return write(variable, whole)


@contextlib.contextmanager
def sharding_optimizers(note: Callable[[Sharding], None] = lambda _: None) -> Iterator[None]:
    """Shards each optimizer as it is built or applied, since the user's code does not say which it has."""
    is_checking = False

    def install(optimizer: Any, is_applied: bool) -> None:
        nonlocal is_checking
        if is_checking:  # which builds a copy
            return
        is_checking = True
        try:
            # One that is only built may yet be replaced.
            with contextlib.nullcontext() if is_applied else contextlib.suppress(InputError):
                if (sharding := Sharding.install(optimizer)) is not None and is_applied:
                    note(sharding)
        finally:
            is_checking = False

    with private_optimizers.before_build_and_apply(install):
        yield


def _is_shard(gradient: Any, shards: Shards | None) -> bool:
    return shards is not None and isinstance(gradient, tf.Tensor) and gradient.shape == shards.shard_shape


def _scaled(gradient: Any, factor: Any) -> Any:
    factor = tf.cast(factor, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * factor, gradient.indices, gradient.dense_shape)
    return gradient * factor


def _finite_on_all_replicas(check: Any, gradients: Sequence[Any]) -> Any:
    """Each replica sees only its own shards, and all have to skip the update or none."""
    (total,) = reduction.all_reduce([tf.where(check(gradients), 0.0, math.nan)])
    return tf.math.is_finite(total)
