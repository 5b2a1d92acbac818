"""The reference workloads from the command line, with the flags that their users type."""

import json
import shutil

import numpy as np
import pytest
from configs import CONFIG
from logdirs import stored, summaries
from processes import memplan

from benchmarks.sample_records import write_digits, write_shapes
from memplan.sizes import MIB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("icnet")
    (folder / "icnet.config").write_text(CONFIG)
    path = write_shapes(folder / "train#1.record", 12, 48, seed=0)
    path.write_bytes(path.read_bytes()[:-5])
    write_shapes(folder / "val.record", 7, 48, seed=1)
    return folder


@pytest.fixture(scope="module")
def done(folder):
    """Six steps of the config, in the folder `run`."""
    flags = "--checkpoint_nodes=reference", "--log_memory=true", "--image_summaries", "--nohistograms"
    required_bytes = json.loads(memplan("analyze", "icnet.config", "--json", cwd=folder).stdout)["plans"][1][
        "required_bytes"
    ]
    flags += "--memory-limit", required_bytes, "--validate-every", 2, "--export", "saved", "--log-placement"
    return memplan("train", "--config_path=icnet.config", "--logdir=run", *flags, "--json", cwd=folder)


def test_a_config_trains_validates_and_logs_under_a_hard_limit(folder, done):
    result = json.loads(done.stdout)
    assert result["learning_rates"] == pytest.approx([0.01, 0.009, 0.008, 0.007, 0.006, 0.005])
    assert abs(result["measurements"][0]["error"]) < 0.03
    assert result["skipped_records"] in (2, 3)
    assert [(each["step"], each["examples"]) for each in result["validations"]] == [(2, 5), (4, 5), (6, 5)]
    assert "CPU:0  Relu6  FastPSPModule/Conv/Relu6" in done.stderr
    assert (
        next(line for line in done.stderr.splitlines() if line.startswith("step 6/6")).count(" CPU:0 ") == 1
    )
    tags = {value.tag for event in summaries(folder / "run") for value in event.summary.value}
    assert {
        "images/input",
        "images/prediction",
        "images/label",
        "loss/first_branch",
        "validation/mean_iou",
    } <= tags
    assert (folder / "saved/saved_model.pb").is_file()


def test_two_clones_clip_and_prune_as_one_model(tmp_path):
    flags = [
        f"--dataset_dir={write_digits(tmp_path)}",
        "--checkpoint_dir=run",
        "--batch_size=16",
        "--num_classes=10",
    ]
    flags += [
        "--image_size=16",
        "--depth_multiplier=0.125",
        "--noquantize",
        "--number_of_steps=4",
        "--num_clones=2",
    ]
    flags += [
        "--pruning_hparams=begin_pruning_step=1,end_pruning_step=3",
        "--log_every_n_steps=2",
        "--clip-norm=1",
    ]
    done = memplan("train", "mobilenet_v1", *flags, "--save_summaries_secs=100", "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert [line.split()[1] for line in done.stderr.splitlines() if "gradient norm" in line] == [
        "1/4",
        "2/4",
        "4/4",
    ]
    assert (result["sparsity"], result["learning_rates"][0]) == (pytest.approx(0.5, abs=0.001), 0.045)
    assert (result["verified"], result["validations"][0]["examples"]) == (True, 359)
    assert np.mean(stored(tmp_path / result["checkpoint"])["MobilenetV1/Conv2d_5_pointwise/mask"]) == 0.5


def test_validation_takes_smaller_batches_to_stay_within_the_budget(folder):
    large = CONFIG.replace("height: 65 width: 65", "height: 769 width: 769").replace(
        "num_steps: 6", "num_steps: 3"
    )
    (folder / "large.config").write_text(large)
    flags = "--data", "synthetic", "--validate-every", 1, "--memory-limit", "64MiB"
    result = json.loads(memplan("train", "large.config", *flags, "--json", cwd=folder).stdout)
    assert result["verified"]
    for each in result["validations"]:
        assert each["batch_size"] < 4
        assert 16 * MIB < each["measured_peak_bytes"] <= 64 * MIB


def test_epochs_count_across_a_resume(folder, done):
    text = CONFIG.replace("num_steps: 6", "").replace(
        "train_input_reader {", "train_input_reader { num_epochs: 3"
    )
    (folder / "epochs.config").write_text(text)
    flags = "--logdir", "epochs", "--validation-data", "none", "--checkpoint-nodes", "none", "--json"
    shutil.copytree(folder / "run", folder / "epochs")
    resumed = json.loads(memplan("train", "epochs.config", *flags, cwd=folder).stdout)
    assert (resumed["start_step"], resumed["checkpoint"]) == (6, f"epochs/checkpoint-{3 * 11 // 4}")


def test_models_lists_each_with_its_options(tmp_path):
    lines = [line.split() for line in memplan("models", cwd=tmp_path).stdout.splitlines()]
    assert [words[0] for words in lines if "Default" in words[2:]] == [
        "icnet:",
        "pspnet50:",
        "mobilenet_v1:",
        "unet:",
        "gpt:",
    ]
    assert ["input_shape", "713,713,3"] in lines
    assert ["depth_multiplier", "0.5"] in lines
