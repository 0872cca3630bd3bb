"""Commands that look after a store."""

import operator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import framebank
from framebank.cli.common import (
    SOME_FAILED,
    IdsOption,
    JsonOption,
    ModelOption,
    RestoreOption,
    StoreOption,
    WhereOption,
    app,
    log,
    print_json,
    print_lines,
    print_table,
)

_INFO_COLUMNS = ("name", "dim", "videos", "rows", "hours", "unfinished", "shards")


@app.command()
def info(store: StoreOption, ids: IdsOption = None, where: WhereOption = None, json: JsonOption = False) -> None:
    """List a store's features, and the files that failed."""
    description = framebank.info(store, ids=ids, where=where)
    if json:
        print_json(description)
        return
    print_table(_INFO_COLUMNS, map(operator.itemgetter(*_INFO_COLUMNS), description["features"]))
    if description["failed"]:
        print()
        print_table(["failed", "cause"], ([failure["source"], failure["error"]] for failure in description["failed"]))


@app.command()
def verify(store: StoreOption, ids: IdsOption = None, where: WhereOption = None) -> None:
    """Check every shard against its checksums. Exits with 1 if one is damaged or lost."""
    verdict = framebank.verify(store, ids=ids, where=where)
    for problem in verdict.problems:
        log.error("error: %s", problem)
    print(f"{verdict.shards:,} shards with {verdict.rows:,} rows are sound; {len(verdict.problems):,} are not")
    raise typer.Exit(1 if verdict.problems else 0)


@app.command()
def export(
    store: StoreOption,
    out: Annotated[str, Option(metavar="PATH", help="Where to write.")],
    format: Annotated[
        str | None, Option(metavar="npz|npy|h5|parquet|bigfile|moment-detr", help="That of --out's suffix, or npz.")
    ] = None,
    model: ModelOption = None,
    pool: Annotated[str | None, Option(metavar="mean|max", help="One row per video or shot.")] = None,
    annotations: Annotated[list[Path] | None, Option(metavar="FILE", help="For moment-detr; repeat it.")] = None,
    clip_length: Annotated[int | None, Option(metavar="S", help="For moment-detr: seconds a row; 2.")] = None,
    ids: IdsOption = None,
    where: WhereOption = None,
) -> None:
    """Write a feature in a format that others read."""
    count = framebank.export(
        store,
        out,
        format=format,
        model=model,
        pool=pool,
        annotations=annotations,
        clip_length=clip_length,
        ids=ids,
        where=where,
    )
    log.info("wrote %s items to %s", f"{count:,}", out)


@app.command("import")
def import_features(
    path: Annotated[str, Argument(metavar="PATH", help="An export, or a folder of <id>.npy.")],
    store: StoreOption,
    model: Annotated[str, Option(metavar="NAME", help="A known model's name gives the rows its text side.")],
    fps: Annotated[float | None, Option(metavar="F", help="Rows a second, if the file gives no times.")] = None,
    offset: Annotated[float | None, Option(metavar="S", help="Where the first row's span begins.")] = None,
    ids: IdsOption = None,
    where: WhereOption = None,
    restore: RestoreOption = False,
) -> None:
    """Store features that were made elsewhere."""
    report = framebank.import_features(
        path, store, model, fps=fps, offset=offset, ids=ids, where=where, restore=restore
    )
    for failure in report.failures:
        log.warning("failed: %s", failure)
    log.info("%s: %s", report.feature, report.summary())
    raise typer.Exit(SOME_FAILED if report.failures else 0)


@app.command()
def remove(
    store: StoreOption,
    videos: Annotated[list[str] | None, Argument(metavar="[ID]...")] = None,
    ids: IdsOption = None,
    where: WhereOption = None,
    model: Annotated[str | None, Option(metavar="NAME", help="From this feature only.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Remove nothing; list what would go.")] = False,
    json: JsonOption = False,
) -> None:
    """Remove videos, and list their ids. They stay out until `extract --restore`; `compact` frees their space."""
    if videos and ids:
        raise framebank.UsageError("give either video ids or --ids")
    removed = framebank.remove(store, videos or ids, where=where, model=model, dry_run=dry_run)
    if json:
        print_json({"removed": removed.ids, "removed_earlier": removed.earlier, "dry_run": dry_run})
    else:
        print_lines(removed.ids)
    log.info("%s", removed.summary(dry_run))


@app.command()
def compact(store: StoreOption, model: ModelOption = None) -> None:
    """Merge small shards, and free the space of removed and replaced videos."""
    log.info("%d shards are now %d", *framebank.compact(store, model=model))
