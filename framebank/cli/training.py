"""The command that trains heads."""

from typing import TYPE_CHECKING, Annotated

import framebank
from framebank.cli.commands import command
from framebank.cli.output import JsonOption, log, print_json, print_table
from framebank.options.definition import Option

if TYPE_CHECKING:
    from framebank.options.training import TrainOptions


@command("train", "Train")
def train(
    options: "TrainOptions",
    settings: Annotated[list[str] | None, Option("Any setting.", "NAME=VALUE", list[str])] = None,
    json: JsonOption = False,
) -> None:
    """Train a head on cached features."""
    values: dict[str, str] = {}
    for assignment in settings or ():
        name, _, value = assignment.partition("=")
        if name in values or name in options.named_settings:
            raise framebank.UsageError(f"the setting {name} is given twice, and takes one value")
        values[name] = value
    report = framebank.train(**options.keywords(settings=values))
    log.info("%s holds the head as it was after epoch %d of %d", options.out, report["best_epoch"], report["epochs"])
    if json:
        print_json(report)
        return
    _print_rows(f"on {report['validation_videos']} validation videos", report["validation"])
    if "importance" in report:
        print()
        _print_rows("feature", report["importance"])


def _print_rows(heading: str, rows: dict[str, dict[str, float]]) -> None:
    """Print a table with a row for each name and a column for each measure."""
    columns = list(next(iter(rows.values())))
    print_table(
        [heading, *columns],
        ([name, *(f"{measures[column]:.4g}" for column in columns)] for name, measures in rows.items()),
    )
