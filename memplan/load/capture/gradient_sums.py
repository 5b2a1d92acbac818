"""Adds up the gradients of several micro-batches in variables."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from memplan.errors import InputError
from memplan.load.capture.lookups import has_known_rows
from memplan.load.private.functions import past_autograph
from memplan.load.private.strategies import plain_variable
from memplan.load.replicas.reduction import replica_number

COUNTER_WRITE = "memplan_micro_batch_done"  # the name of the op that ends a clone's micro-batch
_OUTGROWN = (
    "With accumulate, an embedding's gradients are kept in room that was made for the first batch, and this "
    "one is larger. Pass largest_shape= to memplan.checkpointed."
)

Scalars = Sequence[dict[str, Any]]  # by clone


class SumVariables:
    """Makes the variables that hold the sums, and gives a later trace of the step the same ones.

    They are empty between updates, so checkpoints leave them out.
    """

    def __init__(self, micro_batches: int) -> None:
        self.micro_batches = micro_batches
        self._variables: dict[tuple[str, int, int], Any] = {}

    def get(self, role: str, clone: int, shape: Any, dtype: Any, position: int = 0) -> Any:
        """Returns a variable on the current device. `position` is that of a weight."""
        if (role, clone, position) not in self._variables:
            with tf.init_scope():
                self._variables[role, clone, position] = plain_variable(tf.zeros(shape, dtype))
        return self._variables[role, clone, position]

    def has_rows(self, position: int) -> bool:
        return ("rows", 0, position) in self._variables

    def start_batch(self, runs: int) -> None:
        """Makes the step update after this many runs. Rows that they leave unwritten count as zero."""
        for (role, _, _), variable in self._variables.items():
            with tf.device(variable.device):
                if role == "counter":
                    variable.assign(self.micro_batches - runs, read_value=False)
                elif role == "rows":  # in place, since an assignment would take a second buffer
                    indices, zero = tf.range(variable.shape[0], dtype=tf.int64), tf.zeros((), variable.dtype)
                    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=indices, updates=zero)


class Accumulator:
    """The gradient sums of all clones in one trace."""

    def __init__(self, variables: SumVariables, devices: Sequence[str], optimizer: Any, xla: bool) -> None:
        self._variables, self._devices, self._xla = variables, devices, xla
        # Only a dynamic loss scale, which wraps another optimizer, goes on after an overflow.
        self._may_overflow = hasattr(optimizer, "inner_optimizer")
        self._shares: list[_Share] = []

    def add(
        self,
        losses: Scalars,
        gradients: Sequence[Sequence[Any]],
        weights: Sequence[Any],
        shared: Collection[int],
    ) -> None:
        """Adds each clone's gradients to its sums and counts the run. `shared` is from `shared_lookups`."""
        for clone, (device, of_clone) in enumerate(zip(self._devices, gradients, strict=True)):
            with tf.device(device):
                share = _Share(self._variables, clone, of_clone, weights, shared, self._may_overflow)
                self._shares.append(share)
        for clone, share in enumerate(self._shares):
            done = [*_effects(clone), *losses[clone].values()]
            with tf.device(self._devices[clone]), tf.control_dependencies(done):
                self._position = (share.counter + 1) % self._variables.micro_batches
                handle = share.counter.handle
                tf.raw_ops.AssignVariableOp(resource=handle, value=self._position, name=COUNTER_WRITE)

    def totals(self) -> list[Any]:
        """Returns the summed gradients of the replica in whose context it is called."""
        return self._shares[replica_number() % len(self._shares)].totals()

    def update(self, apply: Callable[[], Scalars], names: Sequence[str]) -> Scalars:
        """Calls `apply`, which updates the weights and returns scalars with `names`, and clears the sums."""

        def apply_and_clear() -> Scalars:
            logged = list(apply())
            for clone, share in enumerate(self._shares):
                with tf.device(self._devices[clone]):
                    with tf.control_dependencies(_effects(clone)):
                        applied = tf.no_op()
                    with tf.control_dependencies([applied]):
                        share.clear(in_place=not self._xla)
            return logged

        def skip() -> Scalars:
            return [dict.fromkeys(names, math.nan) for _ in self._shares]

        return tf.cond(tf.equal(self._position, 0), apply_and_clear, skip) if self._xla else apply_and_clear()


class _Share:
    """The gradient sums of one clone. Creating it traces the addition of the given gradients."""

    def __init__(
        self,
        variables: SumVariables,
        clone: int,
        gradients: Sequence[Any],
        weights: Sequence[Any],
        shared: Collection[int],
        may_overflow: bool,
    ) -> None:
        self.counter = variables.get("counter", clone, (), tf.int64)
        self._overflow = variables.get("overflow", clone, (), tf.float32) if may_overflow else None
        self._shared = {position: gradients[position] for position in shared}
        self._held: list[Any] = []
        for position, (gradient, weight) in enumerate(zip(gradients, weights, strict=True)):
            make = partial(variables.get, clone=clone, position=position)
            if position in shared:
                self._held.append(self._sum(gradient.values, gradient.values.shape, make))
            elif has_known_rows(gradient) or variables.has_rows(position):
                self._held.append(_Rows(variables.micro_batches, self.counter, gradient, weight.shape, make))
            else:
                is_sized = isinstance(gradient, tf.Tensor) and gradient.shape.is_fully_defined()
                self._held.append(self._sum(gradient, (gradient if is_sized else weight).shape, make))
        self._sums = [each for each in self._held if not isinstance(each, _Rows)]

    def _sum(self, gradient: Any, shape: Sequence[int], make: Callable[..., Any]) -> Any:
        gradient = tf.convert_to_tensor(gradient)
        total = make("sum", shape=shape, dtype=gradient.dtype)
        if self._overflow is not None:  # a sum that is not finite could not be cleared in place
            check = tf.cast(tf.reduce_sum(gradient), tf.float32)
            self._overflow.assign_add(check, read_value=False)
            gradient = tf.where(tf.math.is_finite(check), gradient, tf.zeros((), gradient.dtype))
        total.assign_add(gradient, read_value=False)
        return total

    def totals(self) -> list[Any]:
        """Returns the summed gradients. After an overflow in any micro-batch, the smallest of them is NaN."""
        smallest: Any = min(self._sums, key=lambda total: total.shape.num_elements(), default=None)

        def read(total: Any) -> Any:
            if self._overflow is None or total is not smallest:
                return _read(total)
            mark = tf.where(tf.math.is_finite(self._overflow), 0.0, math.nan)
            return _read(total) + tf.cast(mark, total.dtype)

        totals = [each.gradient() if isinstance(each, _Rows) else read(each) for each in self._held]
        for position, latest in self._shared.items():
            totals[position] = tf.IndexedSlices(totals[position], latest.indices, latest.dense_shape)
        return totals

    def clear(self, in_place: bool) -> None:
        """Zeroes the sums. Unless that is `in_place`, each gets a new buffer in the middle of the heap."""
        for total in self._sums:
            if in_place:
                total.assign_add(-total, read_value=False)
            else:
                total.assign(tf.zeros(total.shape, total.dtype), read_value=False)
        if self._overflow is not None:
            self._overflow.assign(0.0, read_value=False)


class _Rows:
    """An embedding's gradient, kept row by row as it would be for the whole batch.

    Keras squares and clips each row of a repeated index alone, so their sum would give other weights.
    """

    def __init__(
        self, count: int, position: Any, gradient: Any, shape: Sequence[int], make: Callable[..., Any]
    ) -> None:
        rows, self._dense_shape = gradient.values.shape[0], tuple(shape)
        self._values = make("rows", shape=(count * (rows or 0), *shape[1:]), dtype=gradient.dtype)
        self._indices = make("indices", shape=self._values.shape[:1], dtype=tf.int64)
        most_rows = self._values.shape[0] // count
        if rows is None:
            rows = tf.size(gradient.indices, tf.int64)
        elif rows > most_rows:
            raise past_autograph(InputError(_OUTGROWN))
        places = position * most_rows + tf.range(rows, dtype=tf.int64)
        values, indices = gradient.values, tf.cast(gradient.indices, tf.int64)
        tf.raw_ops.ResourceScatterUpdate(resource=self._values.handle, indices=places, updates=values)
        tf.raw_ops.ResourceScatterUpdate(resource=self._indices.handle, indices=places, updates=indices)

    def gradient(self) -> Any:
        return tf.IndexedSlices(_read(self._values), _read(self._indices), tf.constant(self._dense_shape))


def _read(variable: Any) -> Any:
    """Reads the variable with a raw op, since its usual read has no device, which an all-reduce needs."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _effects(clone: int) -> list[Any]:
    """Returns the ops with side effects that have been traced for the clone so far."""
    return [
        op
        for op in tf.compat.v1.get_default_graph().get_operations()
        if op.op_def.is_stateful and op.type not in ("ReadVariableOp", "ResourceGather")
        if (tf.DeviceSpec.from_string(op.device).device_index or 0) == clone
    ]
