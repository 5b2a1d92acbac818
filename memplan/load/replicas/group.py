"""The replicas of one strategy, as the members of an all-gather."""

import weakref
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from memplan.load.private import strategies as private_strategies
from memplan.rehearse.cards import is_rehearsal


class OtherWorkers(Protocol):
    """Reaches the shards on workers that do not save and restore with this one."""

    def fetch(self, slot: Any) -> dict[int, Any]:
        """Returns all its shards by their rank."""

    def send(self, slot: Any, whole: Any) -> None:
        """Has every worker take its shards of this value."""


class Group:
    def __init__(self, strategy: Any) -> None:
        self.strategy = weakref.proxy(strategy)
        self.devices = list(strategy.extended.worker_devices)
        with private_strategies.with_all_workers(strategy):
            self.size = int(strategy.num_replicas_in_sync)
        self.other_workers: OtherWorkers | None = None
        self._rank_variables: dict[int, Any] = {}

    @cached_property
    def ranks(self) -> list[int]:
        """Finds where an all-gather puts each local replica's share, with one that all workers join.

        TensorFlow orders the members by their names and links, and not by their number.
        """
        first = private_strategies.first_replica(self.strategy)
        numbers = list(range(first, first + len(self.devices)))
        if is_rehearsal() or not private_strategies.has_all_workers(self.strategy):
            return numbers
        order = self.gather_arrays([np.array([number], np.int64) for number in numbers]).tolist()
        return [order.index(number) for number in numbers]

    def read_rank(self, clone: int) -> Any:
        """Reads it from a variable, since Grappler would fold a constant, and give each worker other ops."""
        if clone not in self._rank_variables:
            with tf.init_scope(), tf.device(self.devices[clone]):
                rank = tf.constant(self.ranks[clone], tf.int64)
                self._rank_variables[clone] = private_strategies.plain_variable(rank)
        return self._rank_variables[clone].read_value()

    def clone_at(self, device: str) -> int:
        return list(map(_canonical, self.devices)).index(_canonical(device))

    def all_gather(self, shard: Any, clone: int) -> Any:
        """Traces one replica's part in joining the shards along their first axis."""
        is_supported = shard.dtype != tf.bfloat16
        sent = shard if is_supported else tf.bitcast(shard, tf.float16)
        gathered = private_strategies.all_gather(self.strategy, clone, sent)
        gathered.set_shape((self.size * shard.shape[0], *shard.shape[1:]))
        return gathered if is_supported else tf.bitcast(gathered, shard.dtype)

    def gather_arrays(self, arrays: list[Any]) -> Any:
        """Joins an array of each local replica with those of the other workers, which all have to call."""

        def gather(*shards: Any) -> list[Any]:
            return [self.all_gather(shard, clone) for clone, shard in enumerate(shards)]

        with tf.init_scope(), private_strategies.with_all_workers(self.strategy):
            traced = tf.function(gather, autograph=False).get_concrete_function(*arrays)
            return traced(*arrays)[0].numpy()


_GROUPS: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


def group_of(strategy: Any) -> Group:
    if strategy not in _GROUPS:
        _GROUPS[strategy] = Group(strategy)
    return _GROUPS[strategy]


def _canonical(device: str) -> tuple[str, int]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.device_type, spec.device_index or 0
