"""Picks out the attributes and small constant inputs of a node that the kernel rules read."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from memplan.analyze.graph.sums import TERM_POSITIONS

_KEPT_ATTRS = frozenset(
    {"strides", "dilations", "padding", "data_format", "ksize", "is_training", "equation", "axis"}
    | {"transpose_a", "transpose_b", "adj_x", "adj_y", "explicit_paddings", "keep_dims", "shrink_axis_mask"}
    | {"rnn_mode", "direction", "time_major", "dropout", "communication_hint", TERM_POSITIONS}
)
LONGEST_KEPT_CONSTANT = 16  # axes, permutations and slice bounds


def kept_attrs(node: Any, sources: Sequence[Any]) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    for key in _KEPT_ATTRS.intersection(node.attr):
        value = node.attr[key]
        kind = value.WhichOneof("value")
        attrs[key] = list(value.list.i) if kind == "list" else getattr(value, kind)
        if kind == "s":
            attrs[key] = attrs[key].decode()
    for position, source in enumerate(sources):
        if source.op == "Const" and source.attr["dtype"].type in (tf.int32, tf.int64):
            proto = source.attr["value"].tensor
            if math.prod(dim.size for dim in proto.tensor_shape.dim) <= LONGEST_KEPT_CONSTANT:
                attrs[f"input_{position}"] = tf.make_ndarray(proto).ravel().tolist()
    return attrs
