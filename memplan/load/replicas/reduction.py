"""Sums gradients over the replicas, in buckets."""

from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from memplan.analyze.devices.heap_layout import SMALL_REQUEST_BYTES
from memplan.sizes import MIB

_LARGEST_BUCKET_BYTES = 24 * MIB
_BUCKET_SHARE = 1 / 16  # of all gradients, since a bucket holds its own twice while it is filled


def replica_number() -> int:
    """Returns the number, over all workers, of the replica whose part of the step is being traced."""
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))


def summed(gradients: Sequence[Any], shared: Collection[int] = ()) -> list[Any]:
    """Sums them in a replica's context. `shared` is from `shared_lookups`."""
    if tf.distribute.get_replica_context().num_replicas_in_sync == 1:
        return list(gradients)
    parts = [each.values if at in shared else _among_all_rows(each) for at, each in enumerate(gradients)]
    totals = tf.nest.pack_sequence_as(parts, all_reduce(tf.nest.flatten(parts)))
    for at in shared:
        totals[at] = totals[at], gradients[at].indices
    return [
        tf.IndexedSlices(*total, gradient.dense_shape) if isinstance(total, tuple) else total
        for gradient, total in zip(gradients, totals, strict=True)
    ]


def all_reduce(tensors: Sequence[Any]) -> list[Any]:
    """Reduces a large tensor alone and in place. Small ones share a bucket, since each call has a latency."""
    groups = buckets([(_size_bytes(tensor), tensor.dtype.name) for tensor in tensors])
    with tf.name_scope("bucket"):
        packed = [_packed([tensors[at] for at in group]) for group in groups]
    alone = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=1)
    reduced = tf.distribute.get_replica_context().all_reduce("SUM", packed, alone) if packed else []
    totals: dict[int, Any] = {}
    with tf.name_scope("bucket"):
        for group, total in zip(groups, reduced, strict=True):
            totals |= zip(group, _unpacked(total, [tensors[at].shape for at in group]), strict=True)
    return [totals[at] for at in range(len(tensors))]


def buckets(tensors: Sequence[tuple[int | None, str]]) -> list[list[int]]:
    """Groups the positions of tensors, each given as its bytes, if they are known, and its dtype.

    A bucket takes neighbors, whose gradients arise at about the same time.
    """
    total_bytes = sum(size or 0 for size, _ in tensors)
    bucket_bytes = min(max(total_bytes * _BUCKET_SHARE, SMALL_REQUEST_BYTES), _LARGEST_BUCKET_BYTES)
    groups: list[list[int]] = []
    open_groups: dict[str, tuple[list[int], int]] = {}  # by dtype, with their bytes
    for at, (size_bytes, dtype) in enumerate(tensors):
        if not size_bytes or size_bytes > bucket_bytes / 2:
            groups.append([at])
            continue
        group, held_bytes = open_groups.get(dtype, ([], 0))
        if not group or held_bytes + size_bytes > bucket_bytes:
            group, held_bytes = [], 0
            groups.append(group)
        group.append(at)
        open_groups[dtype] = group, held_bytes + size_bytes
    return groups


def _size_bytes(tensor: Any) -> int | None:
    is_known = isinstance(tensor, tf.Tensor) and tensor.shape.is_fully_defined()
    return int(tensor.shape.num_elements() * tensor.dtype.size) if is_known else None


def _packed(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tf.concat([tf.reshape(each, [-1]) for each in tensors], 0)


def _unpacked(total: Any, shapes: Sequence[Any]) -> list[Any]:
    if len(shapes) == 1:
        return [total]
    pieces = tf.split(total, [shape.num_elements() for shape in shapes])
    return list(map(tf.reshape, pieces, shapes))


def _among_all_rows(gradient: Any) -> Any:
    """Pads an embedding gradient's rows and indices with zeros in the places of the other replicas' rows.

    Adding these up joins them in tensors of a known size, which TensorFlow's own gathering does not.
    """
    rows = gradient.values.shape[0] if isinstance(gradient, tf.IndexedSlices) else None
    if rows is None:
        return gradient
    position, count = replica_number(), tf.distribute.get_replica_context().num_replicas_in_sync
    padding = position * rows, (count - 1 - position) * rows
    values = tf.pad(gradient.values, [padding, *[(0, 0)] * (gradient.values.shape.rank - 1)])
    return values, tf.pad(tf.cast(gradient.indices, tf.int64), [padding])
