"""Decides what goes to which stream, and the exit status. Standard output holds only the answer."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from memplan.cli.device_flags import DeviceFlags
from memplan.cli.next_command import following, step_arguments
from memplan.cli.progress_display import progress_display
from memplan.cli.report_flags import ReportFlags
from memplan.detail import Origin
from memplan.errors import EXIT_OUTSIDE_TOLERANCE, InputError, NoPlanFitsError, printable
from memplan.files import expanded
from memplan.progress import Progress
from memplan.report import advice, verdicts, wording
from memplan.report.files import check_report_paths, write_reports
from memplan.report.page import Page, plain_console
from memplan.report.saved import result_json
from memplan.report.shell import script_tail
from memplan.report.terminal import next_command, node_list_plan, render
from memplan.result import CommandPart, Result
from memplan.workload import ModelRequest

if TYPE_CHECKING:
    from memplan.commands.calibrate import Calibration
    from memplan.commands.models import Listing

_STDOUT_FD = 1
_STDERR_FD = 2


@contextmanager
def _stdout_sent_to_stderr() -> Iterator[None]:
    """Redirects the file descriptor, since native code and child processes bypass `sys.stdout`."""
    stdout = sys.stdout
    stdout.flush()
    saved_fd = os.dup(_STDOUT_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved_fd, _STDOUT_FD)
        os.close(saved_fd)


@contextmanager
def working(
    verbose: bool, is_script: bool = False, takes_stdout: bool = True, searches: bool = False
) -> Iterator[Progress]:
    """Surrounds a command's slow part. A script keeps standard output, unless a program will read that."""
    from memplan.runtime import set_verbose

    set_verbose(verbose)
    if searches:
        from memplan.analyze.search import precompile

        precompile.start()
    # Descriptor 2 is redirected while TensorFlow starts, so the display writes to a duplicate.
    with (
        os.fdopen(os.dup(_STDERR_FD), "w", encoding=sys.stderr.encoding, errors="backslashreplace") as stderr,
        nullcontext() if is_script and not takes_stdout else _stdout_sent_to_stderr(),
        progress_display(plain_console(stderr), starts_hidden=is_script) as progress,
    ):
        yield progress


def check_paths(flags: ReportFlags, *others: Path | str | None) -> None:
    """Checks the report paths. `others` are the other files that the command reads or writes."""
    check_report_paths(flags.html, flags.graph)
    taken = {expanded(other).resolve() for other in others if other}
    for path in filter(None, (flags.html, flags.graph)):
        if expanded(path).resolve() in taken:
            raise InputError(
                f"The report would overwrite {path}, which this command uses. Choose another name."
            )
        taken.add(expanded(path).resolve())


def with_origin(
    result: Result,
    typed: Sequence[str],
    request: ModelRequest,
    devices: DeviceFlags,
    plan: Mapping[str, object],
) -> Result:
    """Adds the command line that made the result, and the next one, in which `plan` selects the same plan."""
    name = devices.keywords().get("device")
    arguments = step_arguments(request, result, [("--device", name), ("--allocator", devices.allocator)])
    origin = result.origin or Origin(command_line=["memplan", *typed], step_arguments=arguments)
    command = following(result, arguments, [*plan.items(), ("--workspace-limit", devices.workspace_limit)])
    rehearsal = None
    if command and command[1:2] == ["train"] and name is not None and _can_only_rehearse(name):
        rehearsal = [*command, "--rehearse", *script_tail(result)]
    command = command and [*command, *script_tail(result)]
    return result.with_parts(CommandPart(origin=origin, next_command=command, rehearse_command=rehearsal))


def _can_only_rehearse(name: str) -> bool:
    """Tells whether the name is a card that this machine lacks, and dry cards can run here."""
    from memplan.analyze.devices.device import find_device, local_gpu
    from memplan.rehearse.build import is_supported_platform

    device = find_device(name)
    if not (device.is_gpu and is_supported_platform()):
        return False
    local = local_gpu()
    card = device.capability, device.profile.total_mib
    return local is None or (local.capability, local.profile.total_mib) != card


def print_result(result: Result, as_json: bool, flags: ReportFlags, notices: Sequence[str] = ()) -> None:
    """Prints the answer before writing the files, so that a failed write does not lose it."""
    console = plain_console(sys.stderr if as_json else sys.stdout)
    if as_json:
        typer.echo(result_json(result).encode())  # UTF-8 whatever the locale
    else:
        render(result, console, flags.depth, flags.top, flags.details)
    page = Page(console)
    if notices := [*notices, *write_reports(result, flags.html, flags.graph, flags.depth)]:
        page.gap()
    for notice in notices:
        page.say(notice)
    if not as_json:
        next_command(result, console)


def print_node_list(result: Result, flags: ReportFlags) -> None:
    for notice in write_reports(result, flags.html, flags.graph, flags.depth):
        typer.echo(printable(notice), err=True)
    for warning in result.warnings:
        typer.echo(printable(f"warning: {warning}"), err=True)
    if result.fits is False:
        verdict = " ".join([*verdicts.nothing_fits(result), *verdicts.advised(result)])
        raise NoPlanFitsError("\n".join([verdict, *map(advice.lever, result.levers)]))
    plan = node_list_plan(result)
    if plan is None or plan.fits is False:
        raise NoPlanFitsError(
            "No plain list of checkpoint nodes fits, but the full plan does. "
            "Save it with -o plan.json, and train with --plan plan.json."
        )
    if result.max_batch:
        typer.echo(f"These nodes are for --batch-size {result.batch_size}.", err=True)
    typer.echo(",".join(plan.checkpoint_nodes))


def print_calibration(calibration: "Calibration", is_default: bool) -> None:
    page, profile = Page(plain_console(sys.stdout)), calibration.profile
    page.say(f"Saved the profile of {profile.name} to {calibration.path}", "bold green")
    rows = [
        ["float32 convolutions", f"{(profile.tf32_flops or profile.flops) / 1e9:,.0f} GFLOP/s"],
        ["element-wise ops", f"{profile.bytes_per_second / 1e9:,.1f} GB/s"],
        ["launching an op", f"{profile.op_seconds * 1e6:.1f} microseconds"],
    ]
    rows += [[name.replace("_", " "), f"{by:g}x those rates' time"] for name, by in profile.slowdown.items()]
    page.table("Measured", ["Kind", "Speed"], rows, {"Kind", "Speed"})
    page.gap()
    if profile.convolutions:
        page.say(
            f"It holds the time and scratch of {wording.counted(len(profile.convolutions), 'convolution')}."
        )
    if is_default:
        page.say("Commands on this machine use it from now on; delete the file to undo that.")
    page.say(f"On any machine: --device {shlex.quote(str(calibration.path))}")
    for warning in calibration.warnings:
        page.say(f"warning: {warning}", "yellow")


def print_models(listed: "list[Listing]") -> None:
    page = Page(plain_console(sys.stdout))
    page.say("Set an option with --model-arg name=value, or with --input-shape and --num-classes.")
    for model in listed:
        rows = [[name, _as_typed(value)] for name, value in model.defaults.items()]
        title = f"{model.name}: {model.summary}. Default batch size {model.batch_size}."
        page.table(title, ["Option", "Default"], rows, {"Option", "Default"})


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value) or "''"


def exit_status(result: Result) -> int:
    """Returns the exit status of suggest and train. An analysis succeeds whatever it finds."""
    if result.fits is False:
        return NoPlanFitsError.exit_status
    return EXIT_OUTSIDE_TOLERANCE if result.verified is False else 0
