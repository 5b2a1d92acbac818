"""A sharded optimizer trains as a whole one does, in `train` and in `checkpointed`."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from clusters import addresses, starting_in, tf_config
from fork_server import clean_environment
from processes import forked_python, memplan

pytestmark = pytest.mark.slow


IS_KERAS_3_4 = version("keras").startswith("3.4.")
PROGRAMS = Path(__file__).parents[1] / "support" / "sharded_programs.py"
WIDE = """
import keras
from keras import layers


def build(width=255, **options):
    words = keras.Input((8,), dtype="int32")
    x = layers.Flatten()(layers.Embedding(301, 64)(words))
    x = layers.Dense(257, "tanh")(layers.Dense(width, "tanh", name="first")(x))
    model = keras.Model(words, layers.Dense(10, "softmax")(x))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-4, **options), "sparse_categorical_crossentropy")
    return model
"""
RUN = ("wide.py:build", "--batch-size", 32, "--checkpoint-nodes", "first", "--json")

needs_newer_keras = pytest.mark.skipif(
    IS_KERAS_3_4, reason="Keras 3.4 sums no gradients on CPUs, and scales no embedding's"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    (folder / "wide.py").write_text(WIDE)
    return folder


@pytest.fixture(scope="module")
def start(folder):
    with starting_in(folder) as start:
        yield start


def state_bytes(result):
    return result["plans"][-1]["peak_bytes_by_category"]["optimizer_state"]


@pytest.mark.every_version
@needs_newer_keras
def test_clones_clip_scale_and_accumulate_as_without_shards(start):
    """The loss scale starts so high that the first updates are skipped."""
    flags = "--num-clones", 2, "--steps", 6, "--clip-norm", 0.3, "--accumulate", 2
    flags += "--precision", "mixed_float16", "--loss-scale", 2**22
    whole, sharded = (
        each.result() for each in [start(*RUN, *flags, *x) for x in ((), ["--shard-optimizer"])]
    )
    norms, sharded_norms = (np.array(each["gradient_norms"], float) for each in (whole, sharded))
    assert np.isnan(norms[0]) and np.nanmax(norms) > 0.3
    np.testing.assert_allclose(sharded_norms, norms, rtol=1e-4)
    assert sharded["losses"] == pytest.approx(whole["losses"], rel=1e-5)
    assert state_bytes(sharded) == pytest.approx(state_bytes(whole) / 2, rel=0.1)
    assert [each["kind"] for each in sharded["plans"][-1]["transforms"]][-1] == "sharded_optimizer"


@pytest.mark.every_version
def test_a_checkpoint_goes_from_one_device_to_sharded_workers_and_back(start):
    run = *RUN, "--model-arg", "clipnorm=0.05", "--tolerance", "100%"
    alone = start(*run, "--steps", 7)
    losses = start(*run, "--steps", 2, "--logdir", "run").result()["losses"]
    workers = start(*run, "--steps", 5, "--logdir", "run", "--local-workers", 2, "--shard-optimizer").result()
    losses += workers["losses"] + start(*run, "--steps", 7, "--logdir", "run").result()["losses"]
    assert losses == pytest.approx(alone.result()["losses"], rel=1e-5)
    assert state_bytes(workers) == pytest.approx(state_bytes(alone.result()) / 2, rel=0.05)
    assert [abs(each["point_error"]) < 0.05 for each in workers["measurements"]] == [True, True]


def test_levers_and_min_devices_offer_shards(folder):
    flags = (
        "wide.py:build",
        "--model-arg",
        "width=1024",
        "--batch-size",
        4,
        "--device",
        "t4",
        "--no-xla",
        "--budget",
        "11MiB",
        "--json",
    )
    result = json.loads(memplan("suggest", *flags, "--min-devices", cwd=folder, status=3).stdout)
    assert result["min_devices"]["with_plan"] == 0
    assert result["min_devices"]["with_sharded_optimizer"] in (2, 4)
    assert [each["fits"] for each in result["levers"] if each["flags"] == ["--shard-optimizer"]] == [True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--num-ps-tasks", 1), "Parameter servers share"), (("--optimizer", "none"), "no state to share")],
)
def test_what_has_no_state_to_shard_is_refused(folder, flags, message):
    assert message in memplan("analyze", "gpt", "--shard-optimizer", *flags, cwd=folder, status=2).stderr


def run_program(folder, kind, name, **variables):
    done = forked_python(PROGRAMS, kind, name, cwd=folder, environment=clean_environment() | variables)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / name).read_text())


@pytest.mark.every_version
@needs_newer_keras
def test_checkpointed_shards_trains_and_saves_as_without(folder):
    found = run_program(folder, "clones", "clones.json")
    for name in ("adam", "clipped", "accumulated", "scaled", "keras file", "checkpoint", "swapped"):
        assert found[name] < 1e-6, name
    for name in ("state", "planned state", "swapped state"):
        assert found[name] == pytest.approx(0.5, abs=0.02), name
    assert found["transforms"] == ["sharded_optimizer"]
    assert "update of Lamb" in found["lamb"]


@pytest.mark.every_version
@needs_newer_keras
def test_fit_runs_on_two_workers_that_have_different_plans(folder):
    jobs = {"worker": addresses(2)}

    def run(index):
        return run_program(folder, "worker", f"{index}.json", TF_CONFIG=tf_config(jobs, "worker", index))

    with ThreadPoolExecutor(2) as pool:
        workers = list(pool.map(run, range(2)))
    for found in workers:
        for name, state in (("whole", 1), ("sharded", 0.5)):
            for key, values in found["alone"].items():
                np.testing.assert_allclose(found[name]["history"][key], values, rtol=1e-5)
            assert found[name]["difference"] < 1e-5 and found[name]["verified"]
            assert found[name]["state"] == pytest.approx(state, abs=0.02)


MASKS = """
import keras
import tensorflow as tf


class Shown(keras.layers.Layer):
    def call(self, x):
        kept, drawn = tf.cast(x != 0, tf.int32)[0], tf.random.uniform((), seed=1)
        tf.print("drew", tf.strings.reduce_join(tf.as_string(kept)), drawn)
        return x


def build():
    layers = [keras.layers.Dense(64, "sigmoid"), keras.layers.Dropout(0.5), Shown(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("sgd", "mse")
    return model
"""


@pytest.mark.every_version
def test_each_replica_draws_its_own_random_numbers(start, folder):
    (folder / "masks.py").write_text(MASKS)
    flags = "--batch-size", 2, "--steps", 2, "--num-clones", 2, "--checkpoint-nodes", "none"
    lines = start("masks.py:build", *flags, "--tolerance", "900%").ends_with(0).stderr.splitlines()
    _, masks, numbers = zip(*(line.split() for line in lines if line.startswith("drew")), strict=True)
    assert len(set(masks)) == len(set(numbers)) == len(masks) == 4


@pytest.mark.every_version
def test_fit_builds_a_mirrored_optimizer_and_shards_it_or_says_why_not(folder):
    found = run_program(folder, "first_steps", "first_steps.json")
    assert found["whole"] == "trained"
    assert ("Upgrade Keras" if IS_KERAS_3_4 else "trained") in found["sharded"]
