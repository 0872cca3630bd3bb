"""The commands that export and import features."""

import sys
from typing import TYPE_CHECKING

import typer

import framebank
from framebank.cli.commands import command
from framebank.cli.output import JsonOption, finish, log, print_json, print_table
from framebank.errors import SOME_FAILED

if TYPE_CHECKING:
    from framebank.options.exchange import ExportOptions, ImportOptions, TranscriptOptions

_HEADING = "Export and import"


@command("export", _HEADING)
def export(options: "ExportOptions", json: JsonOption = False) -> None:
    """Write a feature in a format that others read."""
    finish(framebank.export(**options.keywords(as_run=json)), json)


@command("transcript", _HEADING)
def transcript(options: "TranscriptOptions", json: JsonOption = False) -> None:
    """Print or write what is said and written in videos, with its times."""
    if json and (options.format or options.out):
        raise framebank.UsageError("give either --json, or --format and --out")
    lines = framebank.transcript(**options.keywords())
    if options.out:
        log.info("%s", lines.summary)
    elif options.format:
        sys.stdout.buffer.write(lines.text.encode())
    elif json:
        print_json(lines)
    elif lines:
        rows = ([one["video"], one["kind"], f"{one['start']:.2f}", f"{one['end']:.2f}", one["text"]] for one in lines)
        print_table(["video", "kind", "start", "end", "text"], rows)
    else:
        log.info("no words were found there")


@command("import", _HEADING)
def import_features(options: "ImportOptions", json: JsonOption = False) -> None:
    """Store features that were made elsewhere."""
    report = framebank.import_features(**options.keywords())
    for failure in report.failures:
        log.warning("failed: %s", failure)
    if json:
        print_json(report.as_json())
    log.info("%s: %s", report.feature, report.summary())
    raise typer.Exit(SOME_FAILED if report.failures else 0)
