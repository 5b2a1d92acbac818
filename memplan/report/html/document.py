"""Fills the template, and inlines the style, the scripts and the data."""

from importlib.metadata import distribution
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from memplan.files import write_atomically
from memplan.report import verdicts, why, wording
from memplan.report.html.batch_estimate import estimate_batches
from memplan.report.html.chart_data import chart_data
from memplan.report.html.commands import unbroken_parts
from memplan.report.html.headline import headline_figures
from memplan.report.html.prose import prose
from memplan.result import Result
from memplan.sizes import format_size

_ASSETS = Path(__file__).with_name("assets")
_BOKEH_SCRIPTS = ("bokeh.min.js", "bokeh-api.min.js")
_OWN_SCRIPTS = (
    *("text.js", "keys.js", "chart.js", "zoom.js", "timeline.js", "layers.js", "search.js", "tensors.js"),
    *("curve.js", "batch.js", "main.js"),
)


def write_page(result: Result, path: Path) -> None:
    # A command line can hold bytes that are no text.
    write_atomically(path, _page(result).encode(errors="replace"))


def _page(result: Result) -> str:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters.update(
        size=format_size, percent=wording.percent, prose=prose, unbroken_parts=unbroken_parts
    )
    batches = estimate_batches(result)
    return environment.get_template("page.html").render(
        result=result,
        wording=wording,
        verdicts=verdicts,
        why_lines=why.lines,
        figures=headline_figures(result),
        batches=batches,
        data=chart_data(result, batches),
        style=_verbatim(_ASSETS / "page.css"),
        scripts=map(_verbatim, _scripts()),
    )


def _scripts() -> list[Path]:
    """Finds Bokeh's scripts without importing it, since the charts are built in the browser."""
    bokeh = Path(str(distribution("bokeh").locate_file("bokeh/server/static/js")))
    return [*(bokeh / name for name in _BOKEH_SCRIPTS), *(_ASSETS / name for name in _OWN_SCRIPTS)]


def _verbatim(path: Path) -> Markup:
    return Markup(path.read_text(encoding="utf-8"))
