"""The commands that export and import features."""

from typing import TYPE_CHECKING

import framebank
from framebank.cli.commands import command
from framebank.cli.output import JsonOption, finish, log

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
    log.info("imported into %s", report.feature)
    finish(report, json)
