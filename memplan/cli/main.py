"""Defines the commands. Each checks its usage first, and only then pays for the heavy imports."""

import contextlib
import io
import os
import sys
from dataclasses import replace
from typing import Annotated

import typer

from memplan.cli import options
from memplan.cli.device_flags import DeviceFlags
from memplan.cli.flag_groups import given, with_flag_groups
from memplan.cli.model_flags import ModelFlags
from memplan.cli.plan_flags import AnalyzeFlags, SuggestFlags
from memplan.cli.report_flags import ReportFlags
from memplan.cli.spellings import respelled
from memplan.cli.train_flags import ClusterFlags, RunFlags, TrainFlags
from memplan.errors import InputError, MemplanError, StoppedError, printable
from memplan.workload import ModelRequest

EXIT_INTERRUPTED = 130

app = typer.Typer(
    help="Fit a TensorFlow training step in memory: plan recomputation, predict the peak, verify it.",
    epilog="Exit status: 0 done, 2 bad input, 3 no plan fits, 4 measurement outside the tolerance, "
    "5 training failed.",
    no_args_is_help=True,
    rich_markup_mode=None,  # Rich's help takes longer to import than all the rest
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"memplan {version('memplan')}")
        raise typer.Exit


@app.callback()
def _top_level_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declares the options that come before the command, which Typer reads from this signature."""


@app.command()
@with_flag_groups
def analyze(
    context: typer.Context,
    flags: AnalyzeFlags,
    no_cache: options.NoCache = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
    *,
    model: ModelFlags,
    devices: DeviceFlags,
    reports: ReportFlags,
) -> None:
    """Predict a training step's peak memory, and what makes it up."""
    request, keywords = model.request(), devices.keywords() | given(flags)
    from memplan.cli import output

    output.check_paths(reports, *model.files(), flags.plan, flags.trace)
    with output.working(verbose, model.is_script, takes_stdout=as_json) as progress:
        from memplan.commands import analyze_model

        result = analyze_model(request, use_cache=not no_cache, progress=progress, **keywords)
    nodes = flags.checkpoint_nodes[-1] if flags.checkpoint_nodes else None
    choices = {"--plan": flags.plan, "--checkpoint-nodes": nodes, "--budget": flags.budget}
    first = next(({flag: value} for flag, value in choices.items() if value), {})
    result = output.with_origin(result, context.obj, request, devices, first)
    output.print_result(result, as_json, reports)


@app.command()
@with_flag_groups
def suggest(
    context: typer.Context,
    flags: SuggestFlags,
    nodes_only: options.NodesOnly = False,
    no_levers: options.NoLevers = False,
    min_devices: options.MinDevices = False,
    no_cache: options.NoCache = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
    *,
    model: ModelFlags,
    devices: DeviceFlags,
    reports: ReportFlags,
) -> None:
    """Find the plan that fits a budget at the least extra step time."""
    if nodes_only and as_json:
        raise InputError("--nodes-only and --json each take over standard output. Give one of them.")
    request, keywords = model.request(), devices.keywords() | given(flags)
    from memplan.cli import output

    output.check_paths(reports, *model.files(), flags.output)
    with output.working(
        verbose, model.is_script, takes_stdout=as_json or nodes_only, searches=True
    ) as progress:
        from memplan.commands import suggest_plan

        keywords |= {"with_levers": not no_levers, "min_devices": min_devices, "use_cache": not no_cache}
        result = suggest_plan(request, progress=progress, **keywords)
    is_saved = flags.output is not None and result.fits is not False
    chosen: dict[str, object] = {"--budget": flags.budget, "--max-overhead": flags.max_overhead}
    chosen["--time-limit"] = flags.time_limit_seconds
    if is_saved:  # the plan file holds the workspace limit too
        chosen, devices = {"--plan": flags.output}, replace(devices, workspace_limit=None)
    result = output.with_origin(result, context.obj, request, devices, chosen)
    if nodes_only:
        output.print_node_list(result, reports)
        return
    notices = [f"Saved the plan to {flags.output}"] if is_saved and not as_json else []
    output.print_result(result, as_json, reports, notices)
    raise typer.Exit(output.exit_status(result))


@app.command()
@with_flag_groups
def train(
    context: typer.Context,
    flags: TrainFlags,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
    *,
    model: ModelFlags,
    devices: DeviceFlags,
    reports: ReportFlags,
    run: RunFlags,
    cluster: ClusterFlags,
) -> None:
    """Train with a plan, and check the peak against the prediction."""
    nodes, logdir = flags.checkpoint_nodes, flags.logdir
    if nodes and len(nodes) > 1:
        raise InputError(
            "train runs one plan, so it takes --checkpoint-nodes once. "
            "Join the names with commas, or compare the sets with memplan analyze."
        )
    request, keywords = model.request(), devices.keywords() | given(flags, run, cluster)
    keywords |= {"checkpoint_nodes": nodes[0] if nodes else None, "record": reports.html is not None}
    from memplan.cli import output

    if logdir is not None and logdir in {path.parent for path in (reports.html, reports.graph) if path}:
        with contextlib.suppress(OSError):  # the check then says what is wrong
            logdir.mkdir(parents=True, exist_ok=True)
    output.check_paths(reports, *model.files(), flags.plan, flags.data, run.export)
    with output.working(verbose, model.is_script, takes_stdout=as_json, searches=True) as progress:
        from memplan.commands import train_model

        result = train_model(request, command_line=["memplan", *context.obj], progress=progress, **keywords)
    if result.is_chief:
        result = output.with_origin(result, context.obj, request, devices, {})
        output.print_result(result, as_json, reports)
    raise typer.Exit(output.exit_status(result))


@app.command()
def calibrate(
    model: options.OptionalModel = None,
    batch_size: options.BatchSize = None,
    path: options.ProfileOutput = None,
    device: options.Device = None,
    workspace_limit: options.WorkspaceLimit = None,
    input_shapes: options.InputShapes = None,
    num_classes: options.NumClasses = None,
    loss: options.Loss = None,
    model_args: options.ModelArgs = None,
    verbose: options.Verbose = False,
) -> None:
    """Measure single ops on this machine's device, and store its profile."""
    from memplan.cli import output

    request = None
    if model is not None:
        shapes, keywords = tuple(input_shapes or ()), tuple(model_args or ())
        request = ModelRequest(model, shapes, num_classes, loss, optimizer="sgd", model_args=keywords)
    elif input_shapes or model_args or num_classes is not None or loss is not None:
        raise InputError("The model's flags need a MODEL. Name one, or leave them out.")
    with output.working(verbose) as progress:
        from memplan.commands import calibrate_device

        calibration = calibrate_device(
            request,
            batch_size=batch_size,
            device=device,
            workspace_limit=workspace_limit,
            output=path,
            progress=progress,
        )
    output.print_calibration(calibration, is_default=path is None)


@app.command()
def models() -> None:
    """List the built-in models, with their options and default sizes."""
    from memplan.cli import output

    with output.working(verbose=False):
        from memplan.commands.models import list_models

        listed = list_models()
    output.print_models(listed)


@app.command()
@with_flag_groups
def report(path: options.SavedResult, reports: ReportFlags) -> None:
    """Show a result that was saved with --json, in the terminal, as a page or as a graph."""
    from memplan.cli import output
    from memplan.report.saved import load_result

    output.check_paths(reports, path)
    output.print_result(load_result(path), False, reports)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not suit the terminal's encoding
    if "_MEMPLAN_COMPLETE" in os.environ:
        os.environ["TERMINAL_WIDTH"] = "1000"  # or Typer wraps a flag's help, and fish offers each line
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except SystemExit as ending:
        if runtime := sys.modules.get("memplan.runtime"):  # --help does without it
            runtime.exit_if_in_cluster(int(ending.code or 0))
        raise


def _run(arguments: list[str]) -> None:
    try:
        app(respelled(arguments, app), prog_name="memplan", obj=arguments)
    except MemplanError as error:
        typer.echo(printable(str(error) if isinstance(error, StoppedError) else f"error: {error}"), err=True)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
