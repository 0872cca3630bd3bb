"""The commands that export and import features."""

from typing import TYPE_CHECKING

import typer

import framebank
from framebank.cli.commands import command
from framebank.cli.output import log
from framebank.errors import SOME_FAILED

if TYPE_CHECKING:
    from framebank.options.exchange import ExportOptions, ImportOptions

_HEADING = "Export and import"


@command("export", _HEADING)
def export(options: "ExportOptions") -> None:
    """Write a feature in a format that others read."""
    count = framebank.export(**options.keywords())
    log.info("wrote %s items to %s", f"{count:,}", options.out)


@command("import", _HEADING)
def import_features(options: "ImportOptions") -> None:
    """Store features that were made elsewhere."""
    report = framebank.import_features(**options.keywords())
    for failure in report.failures:
        log.warning("failed: %s", failure)
    log.info("%s: %s", report.feature, report.summary())
    raise typer.Exit(SOME_FAILED if report.failures else 0)
