"""An optimizer's variable of which each replica holds one shard."""

from typing import Any

import numpy as np
import tensorflow as tf

from memplan.load.private.optimizers import CheckpointedByValue, replace_value
from memplan.load.private.variables import KerasVariable
from memplan.load.replicas.group import Group
from memplan.load.replicas.shards import Shards


class ShardedSlot(CheckpointedByValue, KerasVariable):  # type: ignore[misc,valid-type]
    """A traced step sees a shard. All other code reads and writes the whole, so files hold no shards."""

    shards: Shards
    group: Group

    @classmethod
    def adopt(cls, variable: Any, shards: Shards, group: Group) -> None:
        """Takes a variable that has a shard's shape. Its optimizer refers to this very object."""
        variable.__class__, variable.shards, variable.group = cls, shards, group

    @classmethod
    def shrink(cls, variable: Any, shards: Shards, group: Group) -> None:
        """Shards a variable that every replica holds whole."""
        whole = variable.numpy()
        replace_value(variable, group.strategy, shards.shard_shape)
        cls.adopt(variable, shards, group)
        variable.take_own_shards(whole)

    def make_whole(self) -> None:
        whole = self.numpy()
        replace_value(self, self.group.strategy, whole.shape)
        self.__class__ = KerasVariable
        self.assign(whole)

    @property
    def shape(self) -> Any:
        return tf.TensorShape(self.shards.shard_shape if tf.inside_function() else self.shards.shape)

    def own_shards(self) -> dict[int, Any]:
        """Returns this worker's by their rank."""
        return {rank: part.numpy() for rank, part in zip(self.group.ranks, self.value.values, strict=True)}

    def take_own_shards(self, whole: Any) -> None:
        arrays = self.shards.split_array(whole)
        for rank, part in zip(self.group.ranks, self.value.values, strict=True):
            with tf.device(part.device):
                part.assign(arrays[rank].astype(part.dtype.as_numpy_dtype), read_value=False)

    def numpy(self) -> Any:
        others = self.group.other_workers
        by_rank = self.own_shards() if others is None else others.fetch(self)
        if len(by_rank) < self.group.size:
            return self.shards.join_arrays([self.group.gather_arrays(list(by_rank.values()))])
        return self.shards.join_arrays([by_rank[rank] for rank in range(self.group.size)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Any:
        if tf.inside_function():
            return super().assign(value)
        whole = np.asarray(value)
        if whole.shape != self.shards.shape:
            raise ValueError(f"{self.path} has the shape {self.shards.shape}, and was given {whole.shape}.")
        if self.group.other_workers is None:
            self.take_own_shards(whole)
        else:
            self.group.other_workers.send(self, whole)
        return value
