"""The commands that export and import features."""

from typing import TYPE_CHECKING

import typer

import framebank
from framebank.cli.commands import command
from framebank.cli.output import JsonOption, finish, log, print_json
from framebank.errors import SOME_FAILED

if TYPE_CHECKING:
    from framebank.options.exchange import ExportOptions, ImportOptions

_HEADING = "Export and import"


@command("export", _HEADING)
def export(options: "ExportOptions", json: JsonOption = False) -> None:
    """Write a feature in a format that others read."""
    finish(framebank.export(**options.keywords(as_run=json)), json)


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
