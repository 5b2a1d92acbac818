"""What users stored with a release opens whole: results, plans, device profiles and checkpoints."""

import json
import runpy
import shutil
import tomllib
import typing
import warnings
from importlib.metadata import version

import processes
import pytest
import tomli_w
from public_interface import public_object, read_json, releases, run_in_process

import memplan

REPLANNED = "planned again"
each_release = pytest.mark.parametrize("release", releases(), ids=lambda release: release.name)


def each_file(pattern):
    files = [(release, path.name) for release in releases() for path in sorted(release.glob(pattern))]
    return pytest.mark.parametrize(("release", "name"), files, ids=lambda each: getattr(each, "name", each))


@pytest.fixture
def project(release, tmp_path):
    """Returns a copy of the release's folder, in which commands may write."""
    return shutil.copytree(release, tmp_path / "project")


def assert_whole(stored, opened, path=""):
    """Asserts that every stored value is in `opened`, which may have more keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in opened, f"{path}.{key} is lost"
            assert_whole(value, opened[key], f"{path}.{key}")
    elif isinstance(stored, list):
        assert len(opened) == len(stored), path
        for index, value in enumerate(stored):
            assert_whole(value, opened[index], f"{path}[{index}]")
    else:
        assert opened == stored, path


def result_of(*arguments, cwd):
    return json.loads(processes.memplan(*arguments, "--json", cwd=cwd).stdout)


def has_these_libraries(plan):
    return plan["versions"] == f"tensorflow {version('tensorflow')}, keras {version('keras')}"


def edit_plan(path, **changes):
    """Gives a plan a budget that it meets on any machine, and in which a new search would rerun nothing."""
    plan = read_json(path) | {"budget_bytes": 2**28} | changes
    path.write_text(json.dumps(plan))
    return plan


def assert_same_order(stored, ran):
    """An accumulated step's update has the graph's last ops, and has always run after all others."""
    update_starts = range(max(stored) + 2)
    assert any(ran == sorted(stored, key=lambda op: op >= start) for start in update_starts)


def large_runs(plan):
    """One replica's ops that make a MiB or more, in the order in which they run and run again."""
    nodes, schedule = plan["replica_order"]["nodes"], plan["replica_order"]["schedule"]
    runs = [nodes[at] for at in schedule if nodes[at][1] >= 1 << 20]
    assert runs
    return runs


def assert_ran_as_stored(stored, saved_again, notices):
    assert any(REPLANNED in notice for notice in notices) != has_these_libraries(stored), notices
    assert saved_again["budget_bytes"] == stored["budget_bytes"]
    if has_these_libraries(stored) and stored.get("replica_order"):  # its gradients now go in buckets
        assert large_runs(saved_again) == large_runs(stored)
        migrated = "order", "replica_order", "graph_fingerprint"
        assert_whole({key: value for key, value in stored.items() if key not in migrated}, saved_again)
    elif has_these_libraries(stored):
        assert_same_order(stored["order"], saved_again["order"])
        assert_whole({key: value for key, value in stored.items() if key != "order"}, saved_again)


@each_file("result_*.json")
def test_a_result_keeps_every_value(release, name):
    stored = read_json(release / name)
    assert_whole(stored, json.loads(memplan.Result.model_validate(stored).model_dump_json()))


@each_file("result_*.json")
def test_report_renders_a_result(release, name, tmp_path, capsys):
    stored, page, graph = read_json(release / name), tmp_path / "report.html", tmp_path / "graph.dot"
    assert run_in_process("report", release / name, "--details", "--html", page, "--graph", graph) == 0
    for text in (capsys.readouterr().out, page.read_text("utf-8")):
        assert stored["model"] in text
        for plan in (stored["plans"][0], stored["plans"][-1]):
            assert f"{plan['predicted_peak_bytes'] / 2**20:.1f}" in text
    assert "hidden1" in graph.read_text("utf-8")


@each_release
@pytest.mark.parametrize("name", ["plan_plain.json", "plan_accumulated_clones.json"])
def test_train_runs_the_order_of_a_plan(project, name):
    """A run's folder gets the plan that ran."""
    recorded, stored = read_json(project / "runs.json")["plans"][name], edit_plan(project / name)
    flags = ["--plan", name, "--steps", 1, "--logdir", "run", "--no-summaries", "--validation-data", "none"]
    result = result_of("train", *recorded["arguments"], *flags, "--tolerance", "100%", cwd=project)
    assert_ran_as_stored(stored, read_json(project / "run" / "plan.json"), result["warnings"])
    assert result["plans"][-1]["rerun_ops"] == (recorded["rerun_ops"] if has_these_libraries(stored) else 0)
    assert len(result["losses"]) == 1


def fit_with_plan(project):
    """Returns the plan that `checkpointed` ran for plan_fit.json, and the warnings that it gave."""
    user = runpy.run_path(str(project / "model.py"))
    model = memplan.checkpointed(user["compiled"](), plan=project / "plan_fit.json")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.train_on_batch(*user["examples"](user["BATCH_SIZE"]))
    model.memplan.save_plan(project / "saved_again.json")
    return read_json(project / "saved_again.json"), [str(each.message) for each in caught]


@each_release
def test_checkpointed_runs_the_order_of_a_plan(project):
    assert_ran_as_stored(edit_plan(project / "plan_fit.json"), *fit_with_plan(project))


@each_release
def test_a_plan_from_other_libraries_is_made_again_with_a_warning(project):
    stored = edit_plan(project / "plan_fit.json", versions="tensorflow 2.0.0, keras 3.0.0")
    saved_again, notices = fit_with_plan(project)
    assert_ran_as_stored(stored, saved_again, notices)
    assert any(stored["versions"] in notice for notice in notices)
    assert len(saved_again["order"]) < len(stored["order"])


@each_release
def test_a_plan_for_a_card_is_kept_or_made_again_with_a_warning(project):
    """As docs/formats.md says, a memplan that gives a GPU other ops plans again for the stored budget."""
    recorded = read_json(project / "runs.json")["plans"]["plan_card.json"]
    stored = edit_plan(project / "plan_card.json")
    result = result_of("analyze", *recorded["arguments"], "--plan", "plan_card.json", cwd=project)
    is_replanned = any(REPLANNED in warning for warning in result["warnings"])
    assert result["plans"][-1]["rerun_ops"] == (0 if is_replanned else recorded["rerun_ops"])
    assert (result["batch_size"], result["budget_bytes"]) == (stored["batch_size"], stored["budget_bytes"])
    assert result["plans"][-1]["workspace_limit_bytes"] == stored["workspace_limit_bytes"]


@each_release
def test_a_profile_keeps_every_value(release):
    stored = tomllib.loads((release / "profile.toml").read_text("utf-8"))
    profile_type = typing.get_type_hints(public_object("Calibration"))["profile"]
    assert_whole(stored, profile_type.model_validate(stored).model_dump())


@each_release
def test_a_profile_prices_a_step(project):
    """It also fixes the number of cores, so the plan is opened as it was stored, with its own budget."""
    profile = tomllib.loads((project / "profile.toml").read_text("utf-8"))
    plan = read_json(project / "plan_plain.json")

    def analyzed():
        flags = ["--device", "profile.toml", "--plan", "plan_plain.json", "--checkpoint-nodes", "hidden1"]
        return result_of("analyze", plan["model"], *flags, cwd=project)

    result = analyzed()
    assert result["device"] == profile["name"]
    assert (result["fits"], result["budget_bytes"]) == (True, plan["budget_bytes"])
    assert any(REPLANNED in warning for warning in result["warnings"]) != has_these_libraries(plan)

    # A measured convolution counts only if today's code looks it up under the stored key.
    for measured in profile["convolutions"].values():
        measured["seconds"] *= 100
    (project / "profile.toml").write_text(tomli_w.dumps(profile), "utf-8")
    assert analyzed()["plans"][1]["compute_overhead"] != result["plans"][1]["compute_overhead"]


@each_release
def test_a_checkpoint_resumes_to_the_same_losses(project):
    recorded = read_json(project / "runs.json")["resume"]
    result = json.loads(processes.memplan(*recorded["arguments"], cwd=project).stdout)
    assert result["start_step"] == recorded["start_step"] > 0
    assert result["learning_rates"] == pytest.approx(recorded["learning_rates"])
    # Another CPU rounds its sums differently. Only validation reads batch norm's moving statistics.
    assert result["losses"] == pytest.approx(recorded["losses"], rel=1e-4)
    validation_losses = [each["loss"] for each in result["validations"]]
    assert validation_losses == pytest.approx(recorded["validation_losses"], rel=1e-4)
    assert_whole(recorded["state"], read_json(project / result["checkpoint"] / "state.json"))
