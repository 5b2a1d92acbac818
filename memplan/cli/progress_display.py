"""Progress on standard error: live on a terminal, and a few plain lines in a log."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from memplan.progress import Progress
from memplan.report import wording
from memplan.report.page import Page
from memplan.result import FineTuning, Measurement, Validation
from memplan.sizes import format_size

QUIET_STAGE_SECONDS = 5.0
_LOG_LINES_PER_RUN = 10
_LONGEST_LOG_SILENCE_SECONDS = 60


class LogDisplay(Progress):
    def __init__(self, console: Console) -> None:
        self._page = Page(console)
        self._last_line_at = -math.inf
        self._search_line_at = time.monotonic()
        self._timer: threading.Timer | None = None

    def stage(self, description: str) -> None:
        """Names only a stage that lasts, so that a quick command leaves a short log."""
        self.end_stage()
        self._search_line_at = time.monotonic()
        self._timer = threading.Timer(QUIET_STAGE_SECONDS, self._page.say, [f"{description}..."])
        self._timer.daemon = True
        self._timer.start()

    def end_stage(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def search(self, done_share: float) -> None:
        self.end_stage()
        if time.monotonic() - self._search_line_at > 2 * QUIET_STAGE_SECONDS:
            self._search_line_at = time.monotonic()
            self._page.say(f"Searching for a plan: {done_share:.0%}")

    def estimated(self, description: str) -> None:
        self._page.say(description)

    def answered(self, verdict: str) -> None:
        self._page.say(verdict)

    def started(self, step: int, fine_tuning: FineTuning | None) -> None:
        if step:
            self._page.say(f"Restored the checkpoint of step {step:,}.")
        if fine_tuning is not None:
            self._page.say(wording.fine_tuned(fine_tuning))

    def step(
        self,
        done: int,
        total: int,
        loss: float,
        examples_per_second: float,
        peak_bytes: int,
        note: str = "",
        is_logged: bool | None = None,
    ) -> None:
        self.end_stage()
        status = f"step {done}{f'/{total}' if total else ''}  loss {loss:.4g}"
        status += f"  {examples_per_second:.1f} examples/s  peak {format_size(peak_bytes)}"
        is_due = self._show(done, total, status)
        if is_due if is_logged is None else is_logged:
            self._page.verbatim(f"{status}  {note}".rstrip())

    def _show(self, done: int, total: int, status: str) -> bool:
        """Tells whether a line is due, where no flag says which steps to log."""
        is_milestone = done == total or (total > 0 and done % max(1, total // _LOG_LINES_PER_RUN) == 0)
        if not (is_milestone or time.monotonic() - self._last_line_at > _LONGEST_LOG_SILENCE_SECONDS):
            return False
        self._last_line_at = time.monotonic()
        return True

    def validated(self, validation: Validation) -> None:
        self._page.say(f"step {validation.step}  validation: {wording.validated(validation)}")

    def log(self, text: str) -> None:
        self._page.verbatim(text)

    def missed(self, measurement: Measurement) -> None:
        self._page.say(f"warning: {wording.measured(measurement)} Training goes on.", "yellow")


class LiveDisplay(LogDisplay):
    def __init__(self, live: Live) -> None:
        super().__init__(live.console)
        self._live = live
        self._verdict: list[Text] = []
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=live.console,
        )
        self._task = self._bar.add_task("", total=1)

    def stage(self, description: str) -> None:
        self._live.start()
        self._live.update(Group(*self._verdict, Spinner("dots", Text(description))), refresh=True)

    def answered(self, verdict: str) -> None:
        """Shows it until the report takes its place."""
        self._verdict = [Text(verdict, "bold")]

    def search(self, done_share: float) -> None:
        self._show_bar(done_share, f"{done_share:.0%}  Searching for a plan")

    def _show(self, done: int, total: int, status: str) -> bool:
        self._verdict = []
        self._show_bar(done / total if total else 0, status)
        return False

    def _show_bar(self, done_share: float, description: str) -> None:
        self._bar.update(self._task, completed=done_share, description=description)
        self._live.update(Group(*self._verdict, self._bar))


@contextmanager
def progress_display(console: Console, starts_hidden: bool = False) -> Iterator[Progress]:
    """With `starts_hidden` it leaves the terminal to a script, until the first stage."""
    if not (console.is_interactive and console.file.isatty()):
        log = LogDisplay(console)
        try:
            yield log
        finally:
            log.end_stage()
        return
    # Capturing sys.stderr would bring back the start-up noise that is being hidden.
    live = Live(console=console, transient=True, refresh_per_second=8, redirect_stderr=False)
    display = LiveDisplay(live)
    try:
        if not starts_hidden:
            display.stage("Starting")
        yield display
    finally:
        live.stop()
