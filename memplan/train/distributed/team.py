"""Passes messages among synchronous workers between steps, through TensorFlow's collectives."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from memplan.cluster.tasks import Cluster
from memplan.cluster.watch import Watch
from memplan.errors import InputError, MemplanError
from memplan.sizes import round_up
from memplan.train.distributed.connection import explaining_loss

_GROUP_KEY = 1 << 20  # far above those that a strategy counts up to
_WORD_BYTES = 4  # collectives take no bytes, so those travel as int32
_SHORT_WORDS = 256

_Value = TypeVar("_Value")


class Team:
    """Connects the synchronous workers, which all have to make the same calls in the same order."""

    def __init__(self, cluster: Cluster, watch: Watch) -> None:
        self._workers, self._watch = cluster.workers, watch
        self._rank = cluster.workers.index(cluster.task)
        self._host = f"{cluster.task.device_prefix}/device:CPU:0"
        self._instance_keys = itertools.count()
        self.serve: Callable[[Any], Any] | None = None  # what all workers do when the chief asks
        self.is_in_step = True  # false once a call has failed, or the others know of a failure

    def call(self, call: Callable[..., _Value], *arguments: Any) -> _Value:
        """Makes a call that waits for the other workers, and raises if one of them is lost meanwhile."""
        self.is_in_step = False
        with explaining_loss(self._watch):
            value = self._watch.call(call, *arguments)
        self.is_in_step = True
        return value

    def gather(self, value: Any) -> list[Any]:
        """Returns each worker's value, sent as JSON. If a worker has failed instead, all raise its error."""
        return self._gather({"value": value})

    def from_chief(self, value: Any) -> Any:
        return self.gather(None if self._rank else value)[0]

    def confirm(self, facts: dict[str, object], fix: str) -> None:
        chiefs, *others = self.gather(facts)
        for task, theirs in zip(self._workers[1:], others, strict=True):
            for name, value in chiefs.items():
                if theirs.get(name) != value:
                    raise InputError(
                        f"The workers differ in {name}: {self._workers[0]} has {value}, and {task} has "
                        f"{theirs.get(name)}. {fix}"
                    )

    def copy_from_chief(self, variables: Sequence[Any]) -> None:
        self.gather(None)
        for variable in variables:
            variable.assign(self.array_from(0, np.array(variable.numpy())))

    def array_from(self, sender: int, array: Any) -> Any:
        """Returns that worker's array. The others give one of the same shape and dtype."""
        received = self.call(self._broadcast, array.tobytes(), array.nbytes, sender)
        return np.frombuffer(received, array.dtype).reshape(array.shape)

    def ask(self, request: Any) -> None:
        """Has the other workers call `serve` at their next exchange. Only the chief asks."""
        self._messages({"request": request})

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """Sends an error in the block to the other workers, which get it at their next exchange."""
        try:
            yield
        except MemplanError as error:
            if self.is_in_step:
                try:
                    self._gather({"error": error.report()})
                except MemplanError as first:
                    raise (first if self._rank and first.origin == str(self._workers[0]) else error) from None
            raise
        self._part()

    def _part(self) -> None:
        """Makes one more exchange that is allowed to fail, so that a worker's exit cuts off no real one."""
        with contextlib.suppress(MemplanError, tf.errors.OpError):
            self._watch.call(self._exchange, b"")
        self.is_in_step = False

    def _gather(self, message: dict[str, Any]) -> list[Any]:
        while "request" in (messages := self._messages(message))[0]:
            assert self.serve is not None
            self.serve(messages[0]["request"])
        return [each["value"] for each in messages]

    def _messages(self, message: dict[str, Any]) -> list[Any]:
        messages = [json.loads(each) for each in self.call(self._exchange, json.dumps(message).encode())]
        for task, each in zip(self._workers, messages, strict=True):
            if "error" in each:
                self._part()
                raise MemplanError.from_report(each["error"], str(task))
        return messages

    def _exchange(self, data: bytes) -> list[bytes]:
        """Gathers every worker's bytes. Lengths and short messages go in one call, long ones one by one."""
        room_bytes = (_SHORT_WORDS - 1) * _WORD_BYTES
        row = np.append(np.int32(len(data)), np.frombuffer(data[:room_bytes].ljust(room_bytes), np.int32))
        with tf.device(self._host):
            rows = np.array(tf.raw_ops.CollectiveGatherV2(input=row[None], ordering_token=[], **self._keys()))
        return [
            row[1:].tobytes()[: row[0]] if row[0] <= room_bytes else self._broadcast(data, int(row[0]), rank)
            for rank, row in enumerate(rows)
        ]

    def _broadcast(self, data: bytes, size_bytes: int, sender: int) -> bytes:
        words = round_up(max(size_bytes, 1), _WORD_BYTES) // _WORD_BYTES
        with tf.device(self._host):
            if self._rank == sender:
                padded = np.frombuffer(data.ljust(words * _WORD_BYTES), np.int32)
                tf.raw_ops.CollectiveBcastSendV2(input=padded, **self._keys())
                return data
            received = tf.raw_ops.CollectiveBcastRecvV2(shape=[words], T=tf.int32, **self._keys())
        return np.array(received).tobytes()[:size_bytes]

    def _keys(self) -> dict[str, int]:
        instance_key = next(self._instance_keys) % (1 << 31)
        return {"group_size": len(self._workers), "group_key": _GROUP_KEY, "instance_key": instance_key}
