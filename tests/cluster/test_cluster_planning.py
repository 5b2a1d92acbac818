"""Plans for replicas that are not at hand, and how they carry over to those that are."""

import json

import pytest
from clusters import NET
from processes import forked_python

from memplan import InputError, ModelRequest, analyze_model, suggest_plan
from memplan.report.wording import devices_needed

NODES = "out1,out3"
ON_THREE_GPUS = f"""
import collections, json, pathlib, re

import memplan
from memplan import runtime

request = memplan.ModelRequest("net.py:build", sync_bn=True)
runtime.start_tensorflow(3, use_gpus=False)
flags = dict(batch_size=96, num_clones=3, device="t4", budget="70%", workspace_limit=0)
suggested = memplan.suggest_plan(request, output="plan.json", **flags).plans[-1]

from memplan.analyze.devices.device import find_device
from memplan.analyze.plans.plan import Plans
from memplan.analyze.plans.plan_file import load_plan
from memplan.analyze.simulate.predictor import Predictor
from memplan.pipeline.loaded_model import LoadedModel
from memplan.lower.pin import pin

step = LoadedModel(request, runtime.local_devices(3, False)).trace(96, 7.5)
plans = Plans(Predictor(step.graph, find_device("t4", workspace_limit=0)))
stored = load_plan(pathlib.Path("plan.json"))
stored.budget_bytes += 1 << 20  # requirements are in whole MiB, so a few bytes can add one
restored = stored.restore(pathlib.Path("plan.json"), plans)
report = dict(suggested=suggested.predicted_peak_bytes, restored=restored.prediction.peak.predicted_bytes)
for name, plan in dict(full=restored, listed=plans.from_nodes("{NODES}".split(","), "list")).items():
    nodes = {{node.name: node for node in pin(step, plan.prediction.order.tolist()).node}}
    reruns = [node for node in nodes.values() if re.search(r"/rerun_\\d+$", node.name)]
    sources = [(node, nodes[i.partition(":")[0]]) for node in reruns for i in node.input if i[0] != "^"]
    replica = lambda node: next(iter(re.findall(r"replica_(\\d)/", node.name)), "0")
    report[name] = dict(
        by_device=collections.Counter(node.device[-5:] for node in reruns),
        misplaced=[node.name for node in reruns if node.device[-1] != replica(node)],
        crossing=[node.name for node, source in sources if source.device != node.device],
    )
print(json.dumps(report))
"""
SYNCHRONISED = """
import numpy as np
from memplan import runtime

devices = runtime.start_tensorflow(2, use_gpus=False)
import tensorflow as tf
from memplan.models.synchronised import synchronised_batch_norm

x, weights = tf.random.normal((2, 4, 3, 3, 5), seed=0) * 2 + 3
gamma, beta = tf.range(1.0, 6.0), tf.ones(5)


def with_gradient(normalise, rows):
    with tf.GradientTape() as tape:
        tape.watch(own := x[rows])
        y, mean, variance = normalise(own, gamma, beta, epsilon=1e-3)
        loss = tf.reduce_sum(tf.tanh(y) * weights[rows])
    return y, tape.gradient(loss, own), mean, variance


def replica():
    first = 2 * int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
    return with_gradient(synchronised_batch_norm, slice(first, first + 2))


strategy = tf.distribute.MirroredStrategy(devices)
parts = strategy.experimental_local_results(tf.function(lambda: strategy.run(replica))())
expected = with_gradient(tf.compat.v1.nn.fused_batch_norm, slice(None))
for at, whole in enumerate(expected):
    found = np.concatenate([part[at] for part in parts]) if at < 2 else parts[1][at]
    np.testing.assert_allclose(found, whole, atol=1e-4)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planning")
    (folder / "net.py").write_text(NET)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return f"{folder / 'net.py'}:build"


def test_one_replicas_plan_serves_all_and_each_reruns_on_its_own_device(folder):
    done = forked_python("-c", ON_THREE_GPUS, cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert report["restored"] == pytest.approx(report["suggested"], rel=0.001)
    for placement in (report["full"], report["listed"]):
        assert sorted(placement["by_device"]) == ["GPU:0", "GPU:1", "GPU:2"]
        assert len(set(placement["by_device"].values())) == 1
        assert placement["misplaced"] == placement["crossing"] == []


def test_the_reference_models_synchronised_batch_norm_equals_the_fused_one(folder):
    (folder / "synchronised.py").write_text(SYNCHRONISED)
    done = forked_python("synchronised.py", cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]


def test_one_replica_and_one_node_list_stand_for_any_number(model):
    model = ModelRequest(model, xla=False)  # as several replicas are by default
    flags = {"per_device_batch_size": 32, "device": "t4", "budget": "70%"}
    one = suggest_plan(model, with_levers=False, **flags)
    many = suggest_plan(model, num_clones=8, num_workers=8, with_levers=False, **flags)
    assert (many.batch_size, many.num_clones, many.num_workers) == (2048, 8, 8)
    assert len(many.plans[-1].schedule) < 1.3 * len(one.plans[-1].schedule)
    assert not any("lower bound" in warning for warning in many.warnings)
    nodes = ",".join(one.plans[-2].checkpoint_nodes)
    listed = analyze_model(model, num_workers=64, checkpoint_nodes=[nodes], **flags).plans[-1]
    assert listed.tensor_peak_bytes == pytest.approx(one.plans[-2].tensor_peak_bytes, rel=0.05)


def test_all_reduce_holds_no_second_copy_of_the_gradients(tmp_path):
    (tmp_path / "wide.py").write_text(
        "import keras\n"
        "def build():\n"
        "    blocks = [(keras.layers.Dense(512), keras.layers.BatchNormalization()) for _ in range(8)]\n"
        "    return keras.Sequential([keras.Input((512,)), *sum(blocks, ())])\n"
    )
    request = ModelRequest(f"{tmp_path / 'wide.py'}:build", loss="mse", optimizer="sgd", sync_bn=True)
    result = suggest_plan(request, per_device_batch_size=2, num_workers=16, budget="1GiB")
    weights_bytes = 4 * result.trainable_parameters
    assert result.plans[-1].tensor_peak_bytes < 1.3 * weights_bytes


def test_the_fewest_devices_fit_and_the_next_fewer_do_not(model):
    model = ModelRequest(model, optimizer="sgd", model_args=("blocks=3",), xla=False)
    flags = {"batch_size": 162, "device": "t4", "budget": "20MiB", "workspace_limit": 0}
    result = suggest_plan(model, min_devices=True, **flags)
    fewest = result.min_devices
    assert 1 < fewest.with_plan < fewest.without_plan
    assert (result.num_clones, result.fits) == (fewest.with_plan, True)
    assert f"162: {fewest.with_plan} with a plan, {fewest.without_plan} without" in devices_needed(result)

    def below(count):
        return max(fewer for fewer in range(1, count) if 162 % fewer == 0)

    assert suggest_plan(model, num_clones=below(fewest.with_plan), with_levers=False, **flags).fits is False
    assert analyze_model(model, num_clones=fewest.without_plan, **flags).fits is True
    assert analyze_model(model, num_clones=below(fewest.without_plan), **flags).fits is False


@pytest.mark.parametrize(
    ("sync_bn", "flags", "message"),
    [
        (False, {"min_devices": True}, "needs the global batch"),
        (False, {"min_devices": True, "batch_size": 8, "num_workers": 2}, "Leave out --num-workers 2"),
        (False, {"num_clones": 2, "num_workers": 3, "batch_size": 8}, "Use --batch-size 6 or 12"),
        (False, {"num_clones": 2, "num_ps_tasks": 1}, "a worker has one device"),
        (True, {"num_ps_tasks": 1}, "Leave out --sync-bn"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(model, sync_bn, flags, message):
    with pytest.raises(InputError, match=message):
        analyze_model(ModelRequest(model, sync_bn=sync_bn), **flags)
