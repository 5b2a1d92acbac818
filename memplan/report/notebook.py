"""Shows a Result in a notebook, as the terminal would."""

import io

from rich.console import Console

from memplan.report.page import Page
from memplan.report.terminal import render
from memplan.result import Result

_COLUMNS = 110
_FRAME = '<pre style="white-space:pre-wrap;line-height:1.25">{code}</pre>'
_FLAGS_IN_PYTHON = (
    "In Python a flag is a keyword, such as budget= or batch_size=. One that changes the step is a field "
    "of the request, as in memplan.ModelRequest(model, accumulate=4)."
)


def mime_bundle(result: Result) -> dict[str, str]:
    """Returns the report as text and as HTML with no script, which every notebook viewer keeps."""
    console = Console(file=io.StringIO(), record=True, width=_COLUMNS, force_jupyter=False)
    render(result, console, details=True)  # a cell has no flag to ask for them
    if " --" in console.export_text(clear=False):
        page = Page(console)
        page.gap()
        page.say(_FLAGS_IN_PYTHON, "dim")
    text = console.export_text(clear=False)
    return {"text/plain": text, "text/html": console.export_html(inline_styles=True, code_format=_FRAME)}
