"""The options and output that commands share."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import framebank
from framebank.cli.repeats import RepeatRefusingGroup

SOME_FAILED = 3

log = logging.getLogger("framebank")
app = typer.Typer(
    cls=RepeatRefusingGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

StoreOption = Annotated[str, typer.Option("--store", metavar="DIR", help="The store: a folder, or s3://BUCKET/PATH.")]
ModelOption = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="A feature or its model, if several fit.")
]
IdsOption = Annotated[
    list[Path] | None,
    typer.Option("--ids", metavar="FILE", help="Only these ids, one a line; repeat it, or give - for stdin."),
]
WhereOption = Annotated[
    list[str] | None, typer.Option("--where", metavar="TEST", help="Only videos with such metadata: 'year>=2020'.")
]
CaptionsOption = Annotated[
    str | None, typer.Option("--captions", metavar="COLUMN", help="A column of metadata, in place of --annotations.")
]
HeadOption = Annotated[Path | None, typer.Option("--head", metavar="DIR", help="A trained head.")]
ModelsOption = Annotated[
    list[str] | None, typer.Option("--model", metavar="NAME", help="A feature or its model; repeat to fuse.")
]
HeadsOption = Annotated[list[Path] | None, typer.Option("--head", metavar="DIR", help="A head; repeat to fuse.")]
FusionOption = Annotated[Path | None, typer.Option("--fusion", metavar="FILE", help="What `fuse` wrote.")]
RerankOption = Annotated[
    str | None, typer.Option("--rerank", metavar="MODEL", help="Rescore the top 5,000 by its best frame.")
]
PoolOption = Annotated[
    str, typer.Option(metavar="blend|mean|max", help="blend mixes the best row and the mean, less a text's penalty.")
]
RayOption = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS|local", help="Search on the nodes of a Ray cluster.")
]
RestoreOption = Annotated[
    bool, typer.Option("--restore", help="Take removed videos back; with --ids, undo corrections of columns too.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(framebank.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Extract features from videos, and search them by text.

    Exit status: 0 all done; 1 the job could not run; 2 a wrong call; 3 done, but some inputs failed.
    """


def print_json(value: Any) -> None:
    """Print a value as indented JSON."""
    print(json.dumps(value, indent=2))


def print_record(values: Mapping[str, object], as_json: bool) -> None:
    """Print named values as JSON, or as a table of one row."""
    if as_json:
        print_json(values)
    else:
        print_table(list(values), [list(values.values())])


def print_lines(values: Iterable[str]) -> None:
    """Print a value a line, as `--ids` reads them."""
    for value in values:
        print(_cell(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Cells are never wrapped or cut, so that ids can be copied and piped."""
    lines = [list(headings), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    """Return a value as text that is safe to print on a terminal."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    # A file name can hold a terminal's control codes.
    return "-" if value is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", str(value))
