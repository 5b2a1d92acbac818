"""The control edges of a pinned step."""

import networkx as nx
import pytest
import tensorflow as tf

from memplan.analyze.simulate.overlap import Overlap
from memplan.load.capture.function import capture_step
from memplan.load.graphdef.nodes import producer_name
from memplan.lower.pin import pin


@pytest.fixture(scope="module")
def step():
    weights = tf.Variable(tf.ones((8, 8)))

    def train_step(x):
        value = weights.read_value()
        slow = tf.matmul(x, tf.reshape(value, (4, 16)), name="reader")
        weights.assign_sub(tf.ones((8, 8)), name="update", read_value=False)
        return tf.nn.relu(slow)

    trace = tf.function(train_step).get_concrete_function(tf.TensorSpec((3, 4)))
    return capture_step(trace, [weights.device])


def waits(step, stretches):
    pinned = pin(step, range(len(step.graph.ops)), Overlap(frozenset(stretches)))
    return nx.DiGraph((producer_name(source), node.name) for node in pinned.node for source in node.input)


def test_each_op_waits_for_the_one_before_it(step):
    working = [op.name for index, op in enumerate(step.graph.ops) if not step.graph.is_source(index)]
    order = waits(step, ())
    assert all(order.has_edge(*pair) for pair in nx.utils.pairwise(working))


def test_an_update_never_overtakes_a_reader_of_its_variable_where_ops_overlap(step):
    read = next(index for index, op in enumerate(step.graph.ops) if op.type == "ReadVariableOp")
    order = waits(step, range(read + 1, len(step.graph.ops)))
    assert nx.has_path(order, "reader", "update")
    assert not nx.has_path(order, "update", "Relu")
    assert all(nx.has_path(order, name, "memplan_end") for name in ("update", "Relu"))
