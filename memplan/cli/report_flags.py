"""Defines the flags that say how a result is shown and where it is saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option


@dataclass(frozen=True)
class ReportFlags:
    details: Annotated[
        bool, Option("--details", help="Print all tables, and each assumption with its flag.")
    ] = False
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write an interactive report: one file that works offline.")
    ] = None
    graph: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the layers, to .svg, .png, .pdf or .dot.")
    ] = None
    depth: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Levels of the layer tree and of --graph. Default: what is legible."),
    ] = None
    top: Annotated[int | None, Option(metavar="N", min=1, help="Rows in each table and branch.")] = None
