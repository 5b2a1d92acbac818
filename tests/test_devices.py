"""Built-in profiles, users' own, and finding the local GPU."""

import pytest

from memplan.analyze import devices
from memplan.analyze.devices import Allocator, find_device
from memplan.analyze.profiles import built_in_profiles, read_profile, stored_profile_path, write_profile
from memplan.cluster.find import ClusterOptions, find_cluster, gpu_variables
from memplan.commands import analyze_model, train_model
from memplan.commands.local import local_device
from memplan.errors import InputError
from memplan.sizes import MIB
from memplan.workload import ModelRequest

CARDS = "gtx-1080-ti titan-xp p100 t4 v100-16gb rtx-3090 rtx-4090 l4 a100-40gb h100 h200".split()  # noqa: SIM905
OWN = """name = "Mine"
total_mib = 8192
compute_capability = 8.6
flops = 1e13
bytes_per_second = 4e11
"""
TWO_CARDS = (
    "0, GPU-aa11, NVIDIA A100-SXM4-80GB, 81920, 81000, 8.0\n1, GPU-bb22, NVIDIA L40S, 46068, 30000, 8.9\n"
)


@pytest.mark.parametrize("name", CARDS)
def test_each_card_has_its_figures_and_their_sources(name):
    device = find_device(name)
    profile = device.profile
    assert device.is_gpu
    assert profile.sources
    assert 0.8 * profile.total_mib < device.memory_bytes / MIB < profile.total_mib - profile.reserve_mib
    assert (profile.tf32_flops is not None) == device.has_tensor_cores("float32")


@pytest.mark.parametrize("name", CARDS)
def test_the_stated_reserve_is_tensorflows_for_that_capability(name, tmp_path):
    path = tmp_path / "copy.toml"
    write_profile(path, built_in_profiles()[name].model_copy(update={"reserve_mib": None}))
    assert find_device(str(path)).memory_bytes == find_device(name).memory_bytes


@pytest.mark.parametrize("typed", ["RTX 4090", "rtx4090", " rtx_4090 "])
def test_a_card_is_found_as_people_type_it(typed):
    assert find_device(typed).name == "rtx-4090"


def test_an_unknown_card_gets_the_nearest_names():
    with pytest.raises(InputError, match=r"Did you mean a100-[48]0gb"):
        find_device("a100")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_users_profile_offers_its_memory_less_the_reserves(tmp_path, encoding, newline):
    path = tmp_path / "mine.toml"
    path.write_text(OWN, encoding, newline=newline)
    device = find_device(str(path))
    assert (device.name, device.capability) == ("Mine", 8.6)
    assert device.memory_bytes == (8192 - 400 - 500 - 1536) * MIB


def test_a_profile_can_build_on_a_card(tmp_path):
    (tmp_path / "big.toml").write_text('base = "t4"\ntotal_mib = 30720\n')
    big, t4 = find_device(str(tmp_path / "big.toml")), find_device("t4")
    assert (big.name, big.profile.flops) == ("big", t4.profile.flops)
    assert big.memory_bytes == t4.memory_bytes + 15360 * MIB


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OWN.replace("flops", "flop"), "unknown key 'flop'. Did you mean flops"),
        (OWN.replace("total_mib = 8192\n", ""), "lacks total_mib"),
        (OWN.replace("1e13", "0"), "bad flops"),
        (OWN.replace("1e13", "nan"), "bad flops"),
        (OWN.replace("8192", '"8 GB"'), "bad total_mib"),
        (OWN + "version = 2", "Upgrade memplan"),
        (OWN + "[", "not valid TOML"),
        ('base = "t5"', "no device profile 't5'"),
        ("", "lacks flops, bytes_per_second"),
        (OWN.replace("1e13", "8.1"), "bad flops"),
        (OWN.replace("8192", "16"), "leaves nothing free"),
        ('base = "t4"\ncompute_capability = 75', "bad compute_capability"),
        (OWN + "[slowdown]\ntranspos = 2", "no class of kernel. Choose from .*transpose"),
    ],
)
def test_a_bad_profile_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        find_device(str(tmp_path / "bad.toml"))


def test_a_version_1_profile_opens_whole(tmp_path):
    extra = 'version = 1\n[slowdown]\ncopy = 2.5\n[convolutions."a key"]\nseconds = 0.5\nscratch_bytes = 7\n'
    (tmp_path / "old.toml").write_text(OWN + extra)
    profile = read_profile(tmp_path / "old.toml")
    assert (profile.slowdown, profile.convolutions["a key"].scratch_bytes) == ({"copy": 2.5}, 7)
    write_profile(tmp_path / "again.toml", profile)
    assert read_profile(tmp_path / "again.toml") == profile


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Puts a script that answers like nvidia-smi on the path."""

    def install(answer):
        script = tmp_path / "nvidia-smi"
        script.write_text(f"#!/bin/sh\nprintf '%s' '{answer}'\n")
        script.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MEMPLAN_PROFILE_DIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return install


def test_the_local_card_has_its_profiles_rates_and_its_own_free_memory(driver):
    driver(TWO_CARDS)
    device = find_device(None)
    assert (device.name, device.local_gpus, device.warnings) == ("NVIDIA A100-SXM4-80GB", 2, ())
    assert device.profile.bytes_per_second == find_device("a100-80gb").profile.bytes_per_second
    assert device.memory_bytes == (81000 - 500 - 1536) * MIB


@pytest.mark.parametrize("visible", ["1", "GPU-bb", "1,0"])
def test_an_unknown_local_card_borrows_the_nearest_rates(driver, monkeypatch, visible):
    driver(TWO_CARDS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    device = find_device(None)
    assert (device.name, device.capability) == ("NVIDIA L40S", 8.9)
    assert "rtx-4090's" in device.warnings[0]


@pytest.mark.parametrize("answer", ["", "No devices were found", "0, GPU-a, Orin, [N/A], [N/A], 8.7"])
def test_a_driver_with_no_usable_answer_leaves_the_cpu(driver, answer):
    driver(answer)
    device = find_device(None)
    assert device.name == "cpu"
    assert "no usable GPU" in device.warnings[0]


def test_a_card_that_is_full_says_so_unless_this_process_filled_it(driver, monkeypatch):
    driver("0, GPU-a, Tesla T4, 15360, 950, 7.5")
    assert "Other processes hold 14,410 MiB" in find_device("gpu").warnings[0]
    monkeypatch.setattr(devices, "_has_taken_gpus", True)
    assert find_device(None).memory_bytes == find_device("t4").memory_bytes


def test_a_driver_without_tensorflows_cuda_libraries_still_plans_for_its_card(driver):
    driver("0, GPU-a, Tesla T4, 15360, 15000, 7.5")
    request = ModelRequest("unet", optimizer="sgd", model_args=("depth=1",))
    local, named = (analyze_model(request, batch_size=2, device=name) for name in (None, "t4"))
    assert (local.device, local.plans[0].tensor_peak_bytes) == ("Tesla T4", named.plans[0].tensor_peak_bytes)
    assert "may not fit the card" in " ".join(analyze_model(request, batch_size=2, budget="40GiB").warnings)


@pytest.mark.parametrize(
    ("text", "offered_mib"),
    [
        ('base = "t4"\ntotal_mib = 2900\ndriver_mib = 400\nreserve_mib = 1500', 500),
        (
            'base = "gtx-1080-ti"\ntotal_mib = 9000\ndriver_mib = 0\ncompute_capability = 7.5',
            9000 - 500 - 1050,
        ),
        ("[mine]\n" + OWN + "reserve_mib = 0", 8192 - 400 - 500),
    ],
)
def test_the_reserve_is_the_files_own_or_else_tensorflows_rule(tmp_path, text, offered_mib):
    (tmp_path / "own.toml").write_text(text)
    assert find_device(str(tmp_path / "own.toml")).memory_bytes == offered_mib * MIB


def test_a_stored_calibration_serves_the_local_card(driver):
    driver(TWO_CARDS)
    measured = find_device(None).profile.model_copy(update={"flops": 123e9})
    write_profile(stored_profile_path(measured.name), measured)
    assert find_device(None).profile.flops == 123e9
    assert find_device("a100-80gb").profile.flops != 123e9


def test_training_for_a_named_card_uses_the_local_cards_kernels(driver):
    driver(TWO_CARDS)
    device = local_device("t4", None, None)
    assert (device.capability, device.memory_bytes) == (8.0, find_device("t4").memory_bytes)


def test_the_environment_selects_a_gpus_allocator_unless_a_flag_does(monkeypatch):
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    assert find_device("t4").allocator is Allocator.GROWTH
    monkeypatch.setenv("TF_GPU_ALLOCATOR", "cuda_malloc_async")
    assert find_device("t4").allocator is Allocator.ASYNC
    assert find_device("t4", "BFC").allocator is Allocator.BFC
    assert find_device("cpu").allocator is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("t4", "pool"), "Choose from bfc, growth"),
        (("cpu", "cuda_malloc_async"), "a GPU's allocator"),
        (("t4", None, "512"), "under 1 MiB"),
        (("t4", None, "lots"), "not a size"),
        (("missing.toml",), "Cannot read the device profile"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        find_device(*arguments)


def test_of_unequal_cards_the_smallest_sets_the_budget(driver):
    driver(TWO_CARDS)
    device = local_device(None, None, None, num_clones=2)
    assert (device.name, device.memory_bytes) == ("NVIDIA L40S", (30000 - 500 - 1536) * MIB)
    assert "of the smallest (NVIDIA L40S) hold for all" in device.warnings[-1]


@pytest.mark.parametrize("flags", [{"num_clones": 3}, {"local_workers": 3}])
def test_more_clones_than_gpus_are_refused(driver, flags):
    driver(TWO_CARDS)
    with pytest.raises(InputError, match="3 clones need 3 GPUs, and this process can see 2"):
        train_model("unet", **flags)


def test_workers_on_one_machine_take_its_gpus_in_turn(driver):
    driver(TWO_CARDS)
    cluster = find_cluster(ClusterOptions(worker_hosts="a:1,a:2,b:1", task=0), None, None)
    taken = [gpu_variables(cluster, task, 1).get("CUDA_VISIBLE_DEVICES") for task in cluster.workers]
    assert taken == ["GPU-aa11", "GPU-bb22", None]
