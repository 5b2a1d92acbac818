"""The graph that a GPU would run, made on a machine that has none."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from processes import memplan

from memplan.analyze.devices.device import find_device
from memplan.analyze.explain.buffers import describe_tensor
from memplan.analyze.node_names import resolve_nodes
from memplan.analyze.search.planner import Planner
from memplan.analyze.simulate.predictor import Predictor
from memplan.commands import analyze_model, suggest_plan
from memplan.commands.graphs import GraphSource
from memplan.errors import InputError
from memplan.load.capture.function import capture_step
from memplan.load.out_of_memory import is_out_of_host_memory, is_out_of_memory
from memplan.load.trace_file import read_trace
from memplan.progress import Progress
from memplan.sizes import MIB
from memplan.topology import Topology
from memplan.workload import ModelRequest

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
TRACES = Path(__file__).parents[3] / "shared" / "gpu-traces"
RUNS = "resnet50v2_b128_v100", "alexnet_b128_v100", "alexnet_b32_t4", "smallcnn_bn_b256_t4"

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this build of TensorFlow has no GPU kernels to list"
)
needs_traces = pytest.mark.skipif(not TRACES.is_dir(), reason="the GPU traces are not in ../shared")


def convolutional_step(capability, dtype="float32"):
    layers = [keras.layers.Conv2D(8, 3, activation="relu", dtype=dtype) for _ in range(2)]
    model = keras.Sequential([keras.Input((16, 16, 8), dtype=dtype), *layers])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x) ** 2)
        return tape.gradient(loss, model.trainable_variables)

    function = tf.function(step).get_concrete_function(tf.TensorSpec([4, 16, 16, 8], dtype))
    return capture_step(function, [CPU], imagined_capability=capability).graph


def layouts(graph):
    return {op.attrs["data_format"] for op in graph.ops if "Conv2D" in op.type}


@pytest.mark.parametrize("capability", [6.1, 7.5, 9.0])
def test_float32_training_has_channels_first_and_fused_activations(capability):
    graph = convolutional_step(capability)
    types = Counter(op.type for op in graph.ops)
    assert layouts(graph) == {"NCHW"}
    assert (types["_FusedConv2D"], types["Relu"]) == (2, 0)
    assert types["Transpose"] > 0
    assert not graph.unsized


def test_float16_keeps_channels_last_only_with_tensor_cores():
    assert layouts(convolutional_step(7.5, "float16")) == {"NHWC"}
    assert layouts(convolutional_step(6.1, "float16")) == {"NCHW"}
    assert layouts(convolutional_step(None)) == {"NHWC"}


def test_int32_arithmetic_stays_on_the_host_and_is_copied_for_a_kernel_that_wants_it():
    def step(tokens, offsets):
        return tf.cast(tf.add(tokens, offsets, "shifted"), tf.float32, "numbers")

    function = tf.function(step).get_concrete_function(*[tf.TensorSpec([1000], tf.int32)] * 2)
    graph = capture_step(function, [CPU], imagined_capability=7.5).graph
    shifted, numbers = (graph.ops[graph.op_by_name[name]] for name in ("shifted", "numbers"))
    assert graph.tensors[shifted.outputs[0]].on_host
    assert (shifted.uploads, numbers.uploads) == ((), (0,))
    predictor = Predictor(graph, find_device("t4"))
    assert (predictor.resident_bytes, predictor.baseline.tensor_peak_bytes) == (0, 4000 + 4000)


def test_an_op_with_no_gpu_kernel_leaves_its_result_on_the_host():
    function = tf.function(lambda x: tf.raw_ops.NthElement(input=x, n=1, name="second"))
    graph = capture_step(
        function.get_concrete_function(tf.TensorSpec([9, 9])), [CPU], imagined_capability=7.5
    ).graph
    assert graph.tensors[graph.ops[graph.op_by_name["second"]].outputs[0]].on_host


def graph_for_a_t4(step, *specs):
    return capture_step(tf.function(step).get_concrete_function(*specs), [CPU], imagined_capability=7.5)


def test_only_what_needs_the_host_stays_there():
    counter, weights = tf.Variable(0), tf.Variable(tf.ones((8, 8)))

    def step(x):
        with tf.device("CPU:0"):
            x = tf.sin(x, "stated")
        return tf.matmul(x * tf.cast(counter, tf.float32), weights, name="product")

    nodes = graph_for_a_t4(step, tf.TensorSpec([8, 8])).graph_def.node
    on_host = sorted(node.op for node in nodes if "CPU" in node.device)
    assert on_host == ["ReadVariableOp", "Sin", "VarHandleOp"]


def test_a_large_upload_is_one_copy_that_lives_until_its_last_reader():
    def step(labels):
        total = tf.reduce_sum(tf.cast(labels, tf.float32))
        with tf.control_dependencies([total]):
            return total, tf.cast(labels, tf.float64)

    graph = graph_for_a_t4(step, tf.TensorSpec([1 << 18], tf.int32)).graph
    (upload,) = (op for op in graph.ops if op.uploads and graph.tensors[op.outputs[0]].data_bytes == MIB)
    assert len(graph.consumers[upload.outputs[0]]) == 2
    assert Predictor(graph, find_device("t4")).baseline.tensor_peak_bytes == pytest.approx(3 * MIB, abs=64)


@pytest.mark.parametrize("prints", [False, True])
def test_a_conditional_is_opened_only_if_it_needs_the_host(prints):
    def branch(x):
        if prints:
            tf.print("taken")
        return tf.sin(x)

    captured = graph_for_a_t4(lambda x: tf.cond(x[0] > 0, lambda: branch(x), lambda: x), tf.TensorSpec([8]))
    (conditional,) = (node for node in captured.graph_def.node if node.op.endswith("If"))
    assert conditional.attr["_lower_using_switch_merge"].b is prints


def test_a_compiled_call_returns_its_own_argument_without_a_copy():
    compiled = tf.function(lambda x, y: (tf.sin(x), y), jit_compile=True)
    graph = graph_for_a_t4(lambda x: compiled(x, x + 1), tf.TensorSpec([8])).graph
    assert [op.attrs["passed_on"] for op in graph.ops if op.type.endswith("Call")] == [[-1, 1]]


def test_a_weight_that_a_compiled_call_returns_is_not_updated_while_it_is_needed():
    weight = tf.Variable(tf.ones([256, 256]))
    compiled = tf.function(lambda x: (tf.sin(x) @ weight, weight.read_value()), jit_compile=True)

    def step(x):
        y, saved = compiled(x)
        late = tf.cos(y) @ saved
        weight.assign_add(tf.ones_like(weight), read_value=False)
        return late

    graph = graph_for_a_t4(step, tf.TensorSpec([512, 256])).graph
    (call,) = (op for op in graph.ops if op.type.endswith("Call"))
    assert call.attrs["passed_on"] == [-1, 1]
    planner = Planner(Predictor(graph, find_device("t4")))
    types = [graph.ops[op].type for op in planner.order(planner.keeping_all())]
    assert types.index("AssignAddVariableOp") > types.index("MatMul")
    (product,) = (node for node in planner.problem.nodes if graph.ops[node.op].type == "MatMul")
    assert [graph.ops[planner.problem.nodes[later].op].type for later in product.before] == [
        "AssignAddVariableOp"
    ]


def test_a_plan_of_the_first_release_is_made_again_where_a_gpu_now_gets_other_ops(tmp_path):
    request = ModelRequest("unet", model_args=("filters=8", "depth=1"), xla=False)
    options = {"batch_size": 4, "device": "t4"}
    suggest_plan(request, budget="min", time_limit_seconds=0.2, output=tmp_path / "plan.json", **options)
    stored = json.loads((tmp_path / "plan.json").read_text()) | {"graph_fingerprint": "without uploads"}
    del stored["gpu_graph_revision"]
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    result = analyze_model(request, plan=tmp_path / "plan.json", **options)
    assert any("earlier memplan" in warning for warning in result.warnings)


def test_a_failed_copy_to_the_card_is_a_lack_of_memory():
    def failure(error):
        wrapped = InputError("The code failed.")
        wrapped.__cause__ = error
        return is_out_of_memory(wrapped), is_out_of_host_memory(wrapped)

    exhausted = partial(tf.errors.ResourceExhaustedError, None, None)
    assert failure(tf.errors.InternalError(None, None, "Dst tensor is not initialized.")) == (True, False)
    assert failure(tf.errors.InternalError(None, None, "Something else.")) == (False, False)
    assert failure(exhausted("OOM on device:GPU:0 by allocator GPU_0_bfc")) == (True, False)
    assert failure(exhausted("OOM on device:CPU:0 by allocator bfc_cpu_allocator_for_gpu")) == (True, True)


def test_a_plan_for_two_absent_cards_is_made_again_for_the_cpu_that_trains(tmp_path):
    model = (
        "unet",
        "--model-arg",
        "filters=8",
        "--model-arg",
        "depth=2",
        "--batch-size",
        16,
        "--num-clones",
        2,
    )
    flags = "--device", "a100-40gb", "--budget", "200MiB", "--workspace-limit", "8MiB", "-o", "plan.json"
    result = json.loads(memplan("suggest", *model, *flags, "--json", cwd=tmp_path).stdout)
    assert (result["device"], result["fits"]) == ("a100-40gb", True)
    assert any("LayoutOptimizer" in name for name in result["plans"][-1]["schedule"])
    listed = result["plans"][-2]
    assert not any(
        "LayoutOptimizer" in name or "gradient_tape" in name for name in listed["checkpoint_nodes"]
    )
    stored = json.loads((tmp_path / "plan.json").read_text())
    assert stored["workspace_limit_bytes"] == result["plans"][-1]["workspace_limit_bytes"] == 8 << 20

    trained = memplan("train", *model, "--plan", "plan.json", "--steps", 2, cwd=tmp_path).stdout
    assert "was made for the device a100-40gb" in trained


def analyze_run(name, **options):
    """Each figure of the prediction, over the measured one."""
    measured = json.loads((TRACES / "measured.json").read_text())[name]
    source = str(TRACES / name / "events.tfevents")
    result = analyze_model(source, batch_size=measured["batch_size"], device=measured["device"], **options)
    (plan,) = result.plans
    ratios = {
        "tensors": (plan.tensor_peak_bytes - result.resident_bytes) / measured["step_tensor_peak_bytes"],
        "predicted": (plan.predicted_peak_bytes - result.resident_bytes) / measured["step_peak_bytes"],
        "required": (plan.required_bytes - result.resident_bytes) / measured["step_peak_bytes"],
    }
    return ratios, result, measured


def scratch_share(measured):
    """A graph does not tell which scratch cuDNN chose, so its share of the peak sets the tolerance."""
    return measured["largest_scratch_bytes"] / measured["step_peak_bytes"]


@needs_traces
@pytest.mark.parametrize("name", RUNS)
def test_a_published_run_follows_from_its_graph(name):
    ratios, result, measured = analyze_run(name)
    assert result.plans[0].peak_op == measured["tensor_peak_op"]
    assert ratios["tensors"] == pytest.approx(1, abs=0.001)
    assert 1 <= ratios["required"] <= min(1.1 + scratch_share(measured), 1.5)


@needs_traces
@pytest.mark.parametrize("name", RUNS)
def test_with_memory_growth_as_recorded_the_allocators_peak_follows_too(name):
    ratios, _, measured = analyze_run(name, allocator="growth")
    assert ratios["predicted"] == pytest.approx(1, abs=min(scratch_share(measured), 0.25))


@needs_traces
@pytest.mark.parametrize("name", RUNS)
def test_a_published_trace_reads_as_its_figures_and_changes_no_prediction(name):
    _, result, measured = analyze_run(name, trace=TRACES / name / "trace.xplane.pb")
    assert result.trace.measured.peak_bytes == pytest.approx(measured["step_peak_bytes"], abs=4096)
    # The published figure leaves out the release of what earlier steps allocated: the old statistics.
    seen, older_bytes = set(), 0
    for record in read_trace(TRACES / name / "trace.xplane.pb", on_gpu=True):
        older_bytes += record.requested_bytes * (record.chunk_bytes < 0 and record.address not in seen)
        seen.add(record.address)
    published_bytes = measured["step_tensor_peak_bytes"] - older_bytes
    assert result.trace.measured.tensor_peak_bytes == pytest.approx(published_bytes, abs=4096)
    assert result.trace.matched_share > 0.9
    assert result.plans == analyze_run(name)[1].plans


@needs_traces
def test_a_recorded_step_can_be_planned():
    source = str(TRACES / "alexnet_b128_v100" / "events.tfevents")
    result = suggest_plan(source, batch_size=128, device="v100-16gb", budget="min", workspace_limit=0)
    assert result.plans[-1].required_bytes < 0.8 * result.plans[0].required_bytes


def test_a_transpose_is_named_after_its_tensor_and_a_slot_after_its_layer():
    request = ModelRequest("unet", model_args=("filters=8", "depth=2"), optimizer="adam", xla=False)
    graph = GraphSource(request, Topology(), find_device("t4"), False, Progress()).plans(2, []).graph
    transposes = {op: name for op, name in graph.aliases.items() if name.endswith(":NCHW")}
    assert transposes
    assert all(resolve_nodes(graph, [name]) == [op] for op, name in transposes.items())

    described = [describe_tensor(graph, at) for at, each in enumerate(graph.tensors) if each.is_handle]
    weights, slots = (
        sorted((each.layer, each.shape) for each in described if each.category == kind and each.shape)
        for kind in ("weights", "optimizer_state")
    )
    assert set(map(str, slots)) <= set(map(str, weights))
    assert len(slots) > len(weights)
