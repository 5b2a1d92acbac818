"""Hides large fills from Grappler, which would make each a constant and then allocate it to look at it."""

from typing import Any

import tensorflow as tf

from memplan.load.graphdef.nodes import add_constant, add_node, control_inputs
from memplan.sizes import MIB

_LEAST_BYTES = 32 * MIB


class LargeFills:
    """Feeds their values from placeholders, until `restore`."""

    def __init__(self, graph: Any, graph_def: Any) -> None:
        self._values: dict[str, Any] = {}  # by the placeholder's name
        for node in [node for node in graph_def.node if node.op == "Fill"]:
            try:
                op = graph.get_operation_by_name(node.name)
            except KeyError:  # from an inlined branch
                continue
            result, value = op.outputs[0], tf.get_static_value(op.inputs[1])
            if value is None or (result.shape.num_elements() or 0) * result.dtype.size < _LEAST_BYTES:
                continue
            # Equal fills share one, so that Grappler still merges them.
            device = "".join(filter(str.isalnum, node.device))
            name = f"memplan_fill/{device}_{result.dtype.name}_{value.tobytes().hex()}"
            if name not in self._values:
                self._values[name] = value
                add_node(graph_def, name, "Placeholder", (), node.device, dtype=result.dtype)
                graph_def.node[-1].attr["shape"].shape.SetInParent()
            node.input[1] = name

    def restore(self, graph_def: Any, as_constants: bool) -> None:
        """TensorFlow's own run of Grappler makes them constants, unless XLA compiles the step."""
        if not self._values:
            return
        nodes = {node.name: node for node in graph_def.node}
        for node in (node for node in graph_def.node if node.op == "Fill" and node.input[1] in self._values):
            if as_constants and (sizes := nodes.get(node.input[0])) is not None and sizes.op == "Const":
                shape = tf.make_ndarray(sizes.attr["value"].tensor).tolist()
                _become_constant(node, self._values[node.input[1]], shape)
        read = {name.lstrip("^") for node in graph_def.node for name in node.input}
        for at in reversed(range(len(graph_def.node))):
            if (node := graph_def.node[at]).name in self._values:
                _become_constant(node, self._values[node.name], [])
                if node.name not in read:
                    del graph_def.node[at]


def _become_constant(node: Any, value: Any, shape: list[int]) -> None:
    """Its proto holds the one value, and not each element."""
    made = tf.compat.v1.GraphDef()
    add_constant(made, node.name, value, value.dtype, node.device, *control_inputs(node))
    node.CopyFrom(made.node[0])
    node.attr["value"].tensor.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
