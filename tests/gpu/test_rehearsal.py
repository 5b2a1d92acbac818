"""`memplan train --rehearse`, and the dry cards behind it."""

import json
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from processes import COLD_CHILDREN, memplan

from memplan.analyze.devices.profiles import built_in_profile, built_in_profiles
from memplan.commands import rehearsal, train_model
from memplan.errors import InputError, TrainingError
from memplan.rehearse import build
from memplan.rehearse.cards import DryCards
from memplan.rehearse.process import run_on_dry_cards
from memplan.sizes import MIB
from memplan.workload import ModelRequest

pytestmark = pytest.mark.usefixtures("dry_card")

MODELS = Path(__file__).with_name("card_models.py")
DENSE = f"{MODELS}:dense"
FREE_MEMORY = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
free, total, major, minor = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_int(), ctypes.c_int()
driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
print(free.value >> 20, total.value >> 20, f"{major.value}.{minor.value}")
"""


def rehearse(folder, model, *flags, device="t4", status=0, **variables):
    flags = *flags, "--device", device, "--time-limit", 1, "--rehearse", "--json"
    return json.loads(memplan("train", model, *flags, cwd=folder, status=status, **variables).stdout)


def error_of(result):
    peaks = result["measurements"]
    return max(abs(peak["measured_peak_bytes"] / peak["predicted_peak_bytes"] - 1) for peak in peaks)


def test_the_command_that_suggest_offers_rehearses_a_step_larger_than_this_machine(tmp_path):
    flags = "--batch-size", 512, "--model-arg", "side=256", "--device", "h200", "--time-limit", 1
    printed = memplan("suggest", f"{MODELS}:upsampling", *flags, "-o", "plan.json", cwd=tmp_path).stdout
    _, *words = shlex.split(printed.splitlines()[-1])
    assert words[-1] == "--rehearse"
    outputs = "--logdir", "run", "--export", "model.keras", "--html", "page.html", "--explain", "--json"
    text = memplan(*words, *outputs, cwd=tmp_path).stdout
    result = json.loads(text)
    assert (result["rehearsed"], result["verified"], result["device"]) == (True, True, "h200")
    assert result["measurements"][0]["measured_peak_bytes"] > 40_000 * MIB
    assert error_of(result) < 0.01
    assert result["losses"] == result["step_seconds"] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "plan.json"]
    assert any("--logdir and --export" in warning for warning in result["warnings"])
    assert not any("planned again" in warning for warning in result["warnings"])

    (tmp_path / "result.json").write_text(text)
    shown = memplan("report", "result.json", cwd=tmp_path).stdout
    page = (tmp_path / "page.html").read_text().partition("<script")[0].partition("<body>")[2]
    for report in (shown, page):
        assert "the rehearsed peak is within" in report
        assert "on a dry h200" in report
        assert "cuDNN may choose another" in report
        assert not any(word in report for word in ("Measured", "the measured", "Loss:", "step time:"))


def test_one_card_stands_for_more_than_this_machine_holds_and_runs_the_saved_plan(monkeypatch, tmp_path):
    monkeypatch.setattr(rehearsal, "host_memory_bytes", lambda: 8192 * MIB)
    flags = "--per-device-batch-size", 2048, "--num-workers", 64, "--budget", "80%", "--time-limit", 1
    memplan(
        "suggest",
        DENSE,
        *flags,
        "--shard-optimizer",
        "--device",
        "v100-16gb",
        "-o",
        "plan.json",
        cwd=tmp_path,
    )
    result = train_model(
        ModelRequest(DENSE, shard_optimizer=True),
        num_workers=64,
        plan=tmp_path / "plan.json",
        steps=2,
        rehearse=True,
    )
    assert not any("planned again" in warning for warning in result.warnings)
    assert (result.num_workers, result.batch_size, result.verified) == (64, 64 * 2048, True)
    assert [peak.device for peak in result.measurements] == ["GPU:0"]
    assert any("one stood for all" in warning for warning in result.warnings)
    assert "dry-card" not in Path("/proc/self/maps").read_text() + "".join(os.environ.values())


@pytest.mark.every_version
def test_recurrent_layers_run_in_cudnn_and_as_loops(tmp_path):
    result = rehearse(tmp_path, f"{MODELS}:recurrent", "--batch-size", 512, "--memory-limit", "1TiB")
    assert (result["verified"], result["lower_bound"], result["data_dependent_ops"]) == (True, False, [])
    largest = result["plans"][-1]["largest_at_peak"]
    assert any(
        "CudnnRNN" in each["name"] and each["size_bytes"] >= 6 * 512 * 32 * 256 * 4 for each in largest
    )
    assert error_of(result) < 0.02
    assert any("are estimated" in warning for warning in result["warnings"])
    assert any("is more than t4 offers" in warning for warning in result["warnings"])


def test_what_the_data_decides_is_named_and_the_larger_branch_runs(tmp_path):
    result = rehearse(tmp_path, f"{MODELS}:data_decides", "--batch-size", 1024, "--tolerance", "100%")
    named = [name.split("/")[1] for name in result["data_dependent_ops"] if "gradient" not in name]
    assert (named, result["lower_bound"]) == (["warm_up", "branch", "loop", "size"], True)
    assert result["measurements"][0]["measured_peak_bytes"] > result["resident_bytes"] + 2 * 32 * MIB


def test_a_size_that_the_tokens_decide_is_that_of_the_batch(tmp_path):
    (tmp_path / "queue.py").write_text("raise SystemExit('a file of the user was taken for a library')")
    result = rehearse(tmp_path, f"{MODELS}:trimmed", "--batch-size", 128, status=4, **COLD_CHILDREN)
    assert "/trim/" in result["data_dependent_ops"][0]
    assert result["measurements"][0]["measured_peak_bytes"] > 2 * 128 * 256 * 256 * 4


def test_set_up_code_that_needs_a_gpu_and_a_ctc_loss_are_rehearsed(tmp_path):
    result = rehearse(tmp_path, f"{MODELS}:transcribing", "--batch-size", 64, "--tolerance", "100%")
    assert result["verified"] is True
    assert any("ran again on the dry card" in warning for warning in result["warnings"])


def test_without_a_plan_a_loss_scale_is_rehearsed_on_the_side_that_updates(tmp_path):
    flags = "--batch-size", 4096, "--precision", "mixed_float16", "--checkpoint-nodes", "none"
    result = rehearse(tmp_path, DENSE, *flags, device="p100")
    assert result["verified"] is True
    assert "cond" in result["data_dependent_ops"]


def test_micro_batches_of_an_embedding_are_rehearsed(tmp_path):
    flags = "--model-arg", "layers=1", "--batch-size", 16, "--accumulate", 2
    assert error_of(rehearse(tmp_path, "gpt", *flags)) < 0.01


def test_a_call_that_is_not_imitated_is_an_error(tmp_path):
    done = memplan("train", f"{MODELS}:spectral", "--device", "t4", "--rehearse", cwd=tmp_path, status=5)
    assert "calls cufft" in done.stderr
    assert not done.stdout


def test_a_process_that_aborts_is_an_error(monkeypatch):
    monkeypatch.setenv(*COLD_CHILDREN, "1")
    with pytest.raises(TrainingError, match="killed by signal 6"):
        run_on_dry_cards(DryCards(built_in_profile("t4")), os.abort)


def test_every_profile_makes_its_card():
    for profile in (each for each in built_in_profiles().values() if each.kind == "gpu"):
        with DryCards(profile).environment() as variables:
            printed = subprocess.check_output([sys.executable, "-Sc", FREE_MEMORY], env=variables, text=True)
        free_mib = profile.total_mib - profile.driver_mib - profile.context_mib
        assert printed.split() == [str(free_mib), str(profile.total_mib), str(profile.compute_capability)]


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        (platform, "machine", lambda: "aarch64", "Linux on x86-64"),
        (build, "_toolkits", list, r"pip install '\.\[rehearse\]'"),
    ],
)
def test_where_dry_cards_cannot_run_it_says_why(monkeypatch, module, name, value, message):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(InputError, match=message):
        train_model(DENSE, device="t4", rehearse=True)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_rehearsal_needs_a_card(device):
    with pytest.raises(InputError, match="--device t4"):
        train_model(DENSE, device=device, rehearse=True)
