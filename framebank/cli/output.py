"""Printing results as tables or JSON, and writing hits to files."""

from __future__ import annotations

import json
import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol

import typer

import framebank
from framebank.errors import SOME_FAILED
from framebank.options.definition import Option

if TYPE_CHECKING:
    from framebank.index.scoring.hits import Hit
    from framebank.pipeline.outputs import OutputKind

log = logging.getLogger("framebank")

JSON = Option("Print JSON.")
JsonOption = Annotated[bool, JSON]


def print_json(value: Any) -> None:
    """Print a value as indented JSON."""
    print(json.dumps(value, indent=2))


class Outcome(Protocol):
    """What a function that changes something returns."""

    def summary(self) -> str:
        """Return the line that the command prints at its end."""

    def as_json(self) -> dict[str, Any]:
        """Return what `--json` prints: the `run`, whether anything `changed`, the ids by outcome, and what `failed`."""


def finish(outcome: Outcome, as_json: bool) -> None:
    """Print an outcome, and end the command with the status that says whether some inputs failed."""
    content = outcome.as_json()
    if as_json:
        print_json(content)
    log.info("%s", outcome.summary())
    raise typer.Exit(SOME_FAILED if content["failed"] else 0)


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
    # A file name or a subtitle can hold a terminal's control codes.
    return "-" if value is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", str(value))


def checked_format(
    kinds: Mapping[str, OutputKind], format: str | None, as_json: bool, out: Path | None, inputs: Iterable[object]
) -> str:
    """Return the format that --json, --format or the suffix of --out asks for, and check that `out` can take it.

    `kinds` has the kind of file for each format. A text run, if it is among them, may have any name.
    """
    from framebank.pipeline.formats.suffixes import check_format, chosen_format
    from framebank.pipeline.outputs import check_output

    if as_json and format not in (None, "json"):
        raise framebank.UsageError(f"give either --json or --format {format}")
    format = "json" if as_json else format
    if out:
        format = chosen_format(out, format, list(kinds), default="trec")
        check_output(out, kinds[format], inputs=inputs)
    elif format and format != "table":
        check_format(format, list(kinds))
    return format or "table"


def write_text(text: str, out: Path | None) -> None:
    """Write a text to `out`, which has been checked, or print it."""
    from framebank.pipeline.outputs import write_output

    if out:
        write_output(out, text.encode())
        log.info("wrote %s", out)
    else:
        sys.stdout.write(text)


def write_results(
    results: dict[str, list[Hit]] | list[Hit], format: str, out: Path | None, tag: str, seconds: float
) -> None:
    """Write hits to `out`, or print them. A run records `tag` as its name and `seconds` as the search's duration."""
    from framebank.jobs.hits.hit_formats import formatted

    if format != "table":
        write_text(formatted(results, format, tag, seconds), out)
    elif isinstance(results, list):
        print_hits(results)
    else:
        for topic, hits in results.items():
            print_table([f"\ntopic {topic}"], [])
            print_hits(hits)


def print_hits(hits: list[Hit]) -> None:
    """Print hits as a table, with a column of shots if any hit is a shot, and one of words if any has matched."""
    has_shots, has_words = any(hit.is_shot for hit in hits), any(hit.passages for hit in hits)
    headings = ["score", "start", "end", "video"]
    if has_shots:
        headings.append("shot")
    if has_words:
        headings.append("text")
    rows = []
    for hit in hits:
        row = [f"{hit.score:.4f}", _time(hit.start), _time(hit.end), hit.video]
        if has_shots:
            row.append(hit.shot_text)
        if has_words:
            row.append(" ".join((hit.text or "").split()))
        rows.append(row)
    print_table(headings, rows)
    if not hits:
        log.info("nothing was found")


def _time(seconds: float) -> str:
    return f"{seconds:.2f}".replace("nan", "-")
