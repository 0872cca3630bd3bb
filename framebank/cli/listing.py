"""The command that lists a store's videos."""

import sys
from typing import TYPE_CHECKING

import typer

import framebank
from framebank.cli.commands import command
from framebank.cli.output import JsonOption, log, print_table
from framebank.errors import SOME_FAILED

if TYPE_CHECKING:
    from framebank.options.stores import ListOptions


@command("list", "Look after a store")
def list_videos(options: "ListOptions", json: JsonOption = False) -> None:
    """List the videos with path, duration, arrival, features and columns.

    Into a pipe or a file it prints CSV, which is a manifest, and which --ids and `metadata` read.
    """
    if json and options.out:
        raise framebank.UsageError("give either --json or --out; --out FILE.json writes JSON")
    found = framebank.list_videos(**options.keywords())
    if options.out:
        log.info("wrote %s lines to %s", f"{len(found):,}", options.out)
    elif json or not sys.stdout.isatty():
        sys.stdout.flush()
        found.write(sys.stdout.buffer, "json" if json else "csv")
        sys.stdout.flush()
    else:
        table = found.as_text()
        table = table if options.shots else table.drop_columns("video")
        print_table(table.column_names, zip(*(column.to_pylist() for column in table.columns), strict=True))
    raise typer.Exit(SOME_FAILED if found.unsure else 0)
