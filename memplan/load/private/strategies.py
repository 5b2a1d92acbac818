"""Wraps the private interfaces of `tf.distribute`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, cross_device_ops, distribute_lib
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended
from tensorflow.python.eager import context
from tensorflow.python.ops import resource_variable_ops, script_ops

from memplan.load.private.members import member, overwrite, patched, require

# memplan makes the buckets, so each tensor is reduced alone and in place.
_OPTIONS = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=1)
_NCCL = tf.distribute.experimental.CommunicationOptions(
    bytes_per_pack=1, implementation=tf.distribute.experimental.CommunicationImplementation.NCCL
)


def _always() -> bool:
    """Keeps `merge_call` on. Under XLA GPUs turn it off, and would get another graph than their stand-ins."""
    return True


def with_merge_calls() -> Any:
    """Returns a context in which any `MirroredStrategy` traces as memplan's own does."""
    return patched(MirroredExtended, _use_merge_call=staticmethod(_always))


def mirrored_strategy(devices: Sequence[str]) -> Any:
    strategy = tf.distribute.MirroredStrategy(list(devices))
    options = member(strategy.extended, "_communication_options").merge(_OPTIONS)
    overwrite(strategy.extended, _communication_options=options, _use_merge_call=_always)
    return strategy


class _Extended(collective_all_reduce_strategy.CollectiveAllReduceExtended):  # type: ignore[misc]
    """Turns off TensorFlow's health checks, which hold the GIL as they wait. memplan watches tasks itself."""

    _enable_check_health = False
    _use_merge_call = staticmethod(_always)

    def __init__(self, strategy: Any, resolver: Any, find_devices: Callable[[], Sequence[str]]) -> None:
        require(_Extended.__base__, "_enable_check_health", "_use_merge_call", "_initialize_local_devices")
        self._find_devices = find_devices
        if resolver.cluster_spec():
            context.context().configure_coordination_service(service_type="")
        super().__init__(strategy, resolver, _OPTIONS)

    def _initialize_local_devices(self, cluster_resolver: Any, worker_device: str) -> tuple[Any, str]:
        devices = tuple(self._find_devices())
        return devices, tf.DeviceSpec.from_string(devices[0]).device_type


class Workers(tf.distribute.MultiWorkerMirroredStrategy):  # type: ignore[misc]
    """A multi-worker strategy that waits for the other workers only in what is traced under `together`.

    So each worker creates its variables alone, and the chief alone can read and save them.
    """

    def __init__(self, resolver: Any, find_devices: Callable[[], Sequence[str]], num_workers: int) -> None:
        """Calls `find_devices` once the runtime has started, and before anything has allocated.

        If the resolver names no cluster, this process acts as one of `num_workers`, and the others are
        absent.
        """
        extended = _Extended(self, resolver, find_devices)
        tf.distribute.Strategy.__init__(self, extended)
        devices, reduction = extended.worker_devices, member(extended, "_cross_device_ops")
        self.has_all_workers = member(extended, "_num_workers") == num_workers
        if not self.has_all_workers:
            reduction = cross_device_ops.CollectiveAllReduce(devices, len(devices) * num_workers, _OPTIONS)
        self._together = {"_num_workers": num_workers, "_cross_device_ops": reduction}
        alone = tf.distribute.ReductionToOneDevice()
        overwrite(extended, _num_workers=1, _cross_device_ops=alone, _host_cross_device_ops=alone)

    def use_nccl(self) -> None:
        """TensorFlow's default is a ring over gRPC, on GPUs too."""
        devices, keys = self.extended.worker_devices, member(self.extended, "_collective_keys")
        size = len(devices) * self._together["_num_workers"]
        self._together["_cross_device_ops"] = cross_device_ops.CollectiveAllReduce(devices, size, _NCCL, keys)

    def together(self) -> Any:
        return patched(self.extended, **self._together)


def with_all_workers(strategy: Any) -> Any:
    """Returns a context in which any strategy's collectives span all its workers."""
    return strategy.together() if isinstance(strategy, Workers) else contextlib.nullcontext()


def has_all_workers(strategy: Any) -> bool:
    """Tells whether the strategy's other workers, if it has any, are running."""
    return not isinstance(strategy, Workers) or bool(strategy.has_all_workers)


def spans_workers(strategy: Any) -> bool:
    is_cluster = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return is_cluster and bool(strategy.num_replicas_in_sync > len(strategy.extended.worker_devices))


def is_mirrored_handle(handle: Any) -> bool:
    """Tells whether the handle is that of one replica's copy of a variable."""
    return hasattr(handle, "_distributed_container")


def first_replica(strategy: Any) -> int:
    """Returns the number of this worker's first replica."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 0
    return int(member(strategy.extended, "_id_in_cluster") * len(strategy.extended.worker_devices))


def all_gather(strategy: Any, clone: int, tensor: Any) -> Any:
    """Traces one clone's all-gather of equal shapes. The public one pads, and copies its result twice."""
    is_cluster = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    collectives = member(strategy.extended, "_cross_device_ops" if is_cluster else "_collective_ops")
    options = member(strategy.extended, "_communication_options")
    return member(member(collectives, "_launchers")[clone], "_all_gather")(tensor, options)


@contextlib.contextmanager
def outside_any_strategy() -> Iterator[None]:
    """Leaves the scope or the replica that the caller is in, for eager code."""
    graph = tf.compat.v1.get_default_graph()
    creators = member(graph, "_variable_creator_stack")
    member(distribute_lib, "_push_per_thread_mode")(member(distribute_lib, "_get_default_replica_mode")())
    overwrite(graph, _variable_creator_stack=[])
    try:
        with tf.device(None):
            yield
    finally:
        overwrite(graph, _variable_creator_stack=creators)
        member(distribute_lib, "_pop_per_thread_mode")()


def has_started() -> bool:
    """Tells whether the runtime has created its devices, after which it cannot join a cluster."""
    return bool(member(context.context(), "_initialized"))


def register_py_func(token: str, function: Callable[..., Any]) -> None:
    """Makes every `PyFunc` op with this token call the function, whichever process made the graph."""
    registry = member(script_ops, "_py_funcs")
    overwrite(registry, _funcs=dict(member(registry, "_funcs")) | {token: function})


def anonymous_variable(shape: Any, dtype: Any) -> Any:
    """Returns a handle that refers to a new variable each time its op runs."""
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=context.anonymous_name())


def plain_variable(value: Any) -> Any:
    """Returns a variable that no strategy mirrors, and for which no `tf.function` traces again."""
    return resource_variable_ops.ResourceVariable(value, trainable=False)


def skip_all_reduce(optimizer: Any) -> None:
    """Stops the optimizer from summing gradients over replicas again. Keras 3 has no argument for that."""
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    inner = member(optimizer, "inner_optimizer") if is_wrapper else optimizer
    overwrite(inner, _all_reduce_sum_gradients=list)
