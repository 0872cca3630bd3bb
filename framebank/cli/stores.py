"""The commands that look after a store."""

import operator
from typing import TYPE_CHECKING, Annotated

import typer

import framebank
from framebank.cli.commands import command
from framebank.cli.output import JsonOption, finish, log, print_json, print_lines, print_table
from framebank.options.definition import Option

if TYPE_CHECKING:
    from framebank.options.stores import (
        CompactOptions,
        CopyOptions,
        InspectOptions,
        MetadataOptions,
        RelocateOptions,
        RemoveOptions,
    )

_HEADING = "Look after a store"
_INFO_COLUMNS = ("name", "dim", "videos", "rows", "hours", "unfinished", "shards", "shots", "bytes", "derived_bytes")


@command("info", _HEADING)
def info(options: "InspectOptions", json: JsonOption = False) -> None:
    """List a store's features with their sizes, its columns, and the files that failed."""
    description = framebank.info(**options.keywords())
    if json:
        print_json(description)
        return
    print_table(_INFO_COLUMNS, map(operator.itemgetter(*_INFO_COLUMNS), description["features"] + description["steps"]))
    if description["columns"]:
        print()
        lines = map(operator.itemgetter("name", "videos", "shots"), description["columns"])
        print_table(["column", "videos", "shots"], lines)
    if description["failed"]:
        print()
        print_table(["failed", "cause"], ([failure["source"], failure["error"]] for failure in description["failed"]))
    counts = "videos: {videos:,}; shots: {shots:,}; removals: {removals:,}".format_map(description)
    print(f"\n{counts}; {description['bytes'] / 1e6:,.1f} MB in all")


@command("verify", _HEADING)
def verify(options: "InspectOptions", json: JsonOption = False) -> None:
    """Check every shard against its checksums. Exits with 1 if one is damaged or lost."""
    verdict = framebank.verify(**options.keywords())
    for problem in verdict.problems:
        log.error("error: %s", problem)
    if json:
        print_json(verdict.as_json())
    else:
        print(f"{verdict.shards:,} shards with {verdict.rows:,} rows are sound; {len(verdict.problems):,} are not")
    raise typer.Exit(1 if verdict.problems else 0)


@command("metadata", _HEADING)
def metadata(options: "MetadataOptions", json: JsonOption = False) -> None:
    """Set the columns of videos and shots by id. An empty cell clears its column."""
    finish(framebank.set_metadata(**options.keywords()), json)


@command("remove", _HEADING)
def remove(
    options: "RemoveOptions",
    videos: Annotated[list[str] | None, Option(None, "[ID]...", list[str], is_argument=True)] = None,
    json: JsonOption = False,
) -> None:
    """Remove videos, shots or a whole feature. What goes stays out until `extract --restore`."""
    if videos and options.ids:
        raise framebank.UsageError("give either ids or --ids")
    removed = framebank.remove(**options.keywords(ids=videos or options.ids))
    if not json:
        print_lines(removed.ids)
    finish(removed, json)


@command("relocate", _HEADING)
def relocate(options: "RelocateOptions", json: JsonOption = False) -> None:
    """Follow the videos' files to a new mount or bucket. It checks their content, and extracts nothing."""
    finish(framebank.relocate(**options.keywords()), json)


@command("copy", _HEADING)
def copy(options: "CopyOptions", json: JsonOption = False) -> None:
    """Merge a store, or part of it, into another. A second run copies only what is new."""
    finish(framebank.copy(**options.keywords()), json)


@command("compact", _HEADING)
def compact(options: "CompactOptions", json: JsonOption = False) -> None:
    """Merge small shards, and free the space of removed and replaced videos."""
    finish(framebank.compact(**options.keywords()), json)
