"""Clones, synchronous workers and parameter servers against one device, as real processes."""

import json

import numpy as np
import pytest
from clusters import MODEL, NODES, addresses, starting_in, tf_config
from processes import memplan

RUN = (*MODEL, "--steps", 4, "--json")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def start(folder):
    with starting_in(folder) as start:
        yield start


@pytest.fixture(scope="module")
def alone(start, folder):
    """The losses and the weights of one device, without a plan."""
    flags = "--checkpoint-nodes", "none", "--tolerance", "100%"
    losses = start(*RUN, *flags, REPLICAS_FILE="alone.npy").result()["losses"]
    return losses, np.load(folder / "alone.npy")[0]


def assert_as_alone(result, replicas, alone):
    assert result["plans"][-1]["rerun_ops"] > 0
    assert result["losses"] == pytest.approx(alone[0], rel=1e-4)
    np.testing.assert_allclose(replicas[0], alone[1], atol=1e-4)
    for replica in replicas[1:]:
        np.testing.assert_array_equal(replica, replicas[0])


def assert_measured(result, devices):
    assert [measurement["device"] for measurement in result["measurements"]] == devices
    assert result["verified"] is True
    for measurement in result["measurements"]:
        if not measurement["device"].startswith("ps"):  # whose peak is a range
            assert measurement["measured_peak_bytes"] == pytest.approx(
                measurement["predicted_peak_bytes"], rel=0.05
            )


@pytest.mark.every_version
def test_two_clones_with_synchronised_batch_norm_train_as_one_device(start, folder, alone):
    clones = "--num_clones=2", "--clone_on_cpu", "--sync-bn"
    result = start(*RUN, *NODES, *clones, REPLICAS_FILE="clones.npy").result()
    replicas = np.load(folder / "clones.npy")
    assert len(replicas) == 2
    assert_as_alone(result, replicas, alone)
    assert_measured(result, ["CPU:0", "CPU:1"])


def test_two_workers_run_a_plan_made_without_them_and_train_as_one_device(start, folder, alone):
    flags = "--num-workers", 2, "--sync-bn", "--budget", "70%", "-o", "plan.json", "--json"
    planned = json.loads(memplan("suggest", *MODEL, *flags, cwd=folder).stdout)["plans"][-1]
    jobs = {"worker": addresses(2)}
    chief, other = (
        start(
            *RUN,
            *("--sync-bn", "--plan", "plan.json", "--memory-limit", planned["required_bytes"]),
            *("--logdir", f"run{index}"),
            TF_CONFIG=tf_config(jobs, "worker", index),
            REPLICAS_FILE=f"worker{index}.npy",
        )
        for index in range(2)
    )
    result = chief.result()
    assert other.ends_with(0).stdout == ""
    assert result["plans"][-1]["rerun_ops"] == planned["rerun_ops"]
    assert not any("planned again" in warning for warning in result["warnings"])
    assert_as_alone(result, [np.load(folder / f"worker{index}.npy")[0] for index in range(2)], alone)
    assert_measured(result, ["worker:0/CPU:0", "worker:1/CPU:0"])
    assert (folder / "run0" / "checkpoint-4").is_dir()
    assert not (folder / "run1").exists()


def test_workers_under_slurm_may_each_have_several_clones(start, folder, alone):
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_TASKS_PER_NODE": "2",
    }
    flags = "--num-clones", 2, "--sync-bn", "--base-port", addresses(1)[0].rpartition(":")[2]
    chief, other = (
        start(*RUN, *NODES, *flags, **step, SLURM_PROCID=str(rank), REPLICAS_FILE=f"rank{rank}.npy")
        for rank in range(2)
    )
    result = chief.result()
    other.ends_with(0)
    assert_as_alone(result, np.concatenate([np.load(folder / f"rank{rank}.npy") for rank in range(2)]), alone)
    assert_measured(result, [f"worker:{rank}/CPU:{clone}" for rank in range(2) for clone in range(2)])


def test_asynchronous_workers_that_take_turns_train_as_one_device(start, folder, alone):
    """The delay keeps one step under way at a time."""
    flags = "--local-workers", 2, "--ps_tasks", 2, "--startup_delay_steps", 10
    result = start(*RUN, *NODES, *flags, REPLICAS_FILE="chief.npy").result()
    assert_as_alone(result, np.load(folder / "chief.npy"), alone)
    assert_measured(result, ["worker:0/CPU:0", "worker:1/CPU:0", "ps:0/CPU:0", "ps:1/CPU:0"])
    on_worker = result["plans"][-1]["peak_bytes_by_category"]
    weights_bytes = 4 * result["trainable_parameters"]
    assert on_worker["optimizer_state"] == 0
    assert on_worker["weights"] == pytest.approx(weights_bytes, rel=0.01)
    held_bytes = sum(server["resident_bytes"] for server in result["servers"])
    assert held_bytes == pytest.approx(3 * weights_bytes, rel=0.01)
