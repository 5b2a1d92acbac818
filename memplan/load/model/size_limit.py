"""Refuses a model or a step whose graph would take many minutes and tens of GiB to plan."""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from memplan.errors import InputError

MOST_WEIGHTS = 10_000  # trainable variables. With its share of both passes, each takes about 100 ops
MOST_OPS = 1_000_000
_FIX = "Plan a model with fewer layers, or run the repeated ones in a loop, such as keras.ops.scan."


def counting_weights() -> Any:
    """Returns a context that stops a model as it is built, long before its step would be traced."""
    count = itertools.count(1)

    def create(next_creator: Callable[..., Any], **options: Any) -> Any:
        if options.get("trainable") and next(count) > MOST_WEIGHTS:
            raise InputError(
                f"The model has over {MOST_WEIGHTS:,} trainable variables, which is the limit. {_FIX}"
            )
        return next_creator(**options)

    return tf.variable_creator_scope(create)


def check_ops(graph: Any) -> None:
    if graph.version > MOST_OPS:  # which counts its ops
        raise InputError(f"The step has {graph.version:,} ops, and the limit is {MOST_OPS:,}. {_FIX}")
