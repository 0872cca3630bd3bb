"""Commands that fill a store."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import framebank
from framebank.cli.common import (
    SOME_FAILED,
    IdsOption,
    JsonOption,
    RestoreOption,
    StoreOption,
    WhereOption,
    app,
    log,
    print_json,
    print_table,
)
from framebank.cli.results import print_hits

SourcesArgument = Annotated[
    list[str], Argument(metavar="SOURCE...", help="Files, folders, globs, manifests, archives or URLs.")
]
FrameFoldersOption = Annotated[float | None, Option(metavar="FPS", help="Folders of numbered images are videos.")]
RayOption = Annotated[str | None, Option(metavar="ADDRESS|local", help="Join a cluster, or start a Ray.")]
WorkersOption = Annotated[int | None, Option(metavar="N", help="Worker processes.")]


@app.command()
def extract(
    sources: SourcesArgument,
    store: StoreOption,
    model: Annotated[list[str] | None, Option(metavar="NAME", help="NAME or NAME=PATH; repeat for several.")] = None,
    fps: Annotated[float | None, Option(metavar="F", help="A row per 1/F seconds.")] = None,
    frames: Annotated[int | None, Option(metavar="N", help="N rows per video or shot.")] = None,
    keyframes: Annotated[bool, Option("--keyframes", help="A row per keyframe.")] = False,
    shots: Annotated[str | None, Option(metavar="auto|PATH", help="Find shots, or read a table or folder.")] = None,
    frame_folders: FrameFoldersOption = None,
    images: Annotated[bool, Option("--images", help="Each still is an item of one row.")] = False,
    pixels: Annotated[str | None, Option(metavar="square|stored", help="Correct pixel shape, or not.")] = None,
    device: Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    precision: Annotated[str | None, Option(metavar="P", help="auto, fp32, fp16, bf16, int16 or int8.")] = None,
    decoder: Annotated[str, Option(metavar="pyav|decord", help="The decoder.")] = "pyav",
    ray: RayOption = None,
    workers: WorkersOption = None,
    part: Annotated[str | None, Option(metavar="I/N", help="One of N shares, for array jobs.")] = None,
    ids: IdsOption = None,
    where: WhereOption = None,
    limit: Annotated[int | None, Option(metavar="N", help="Stop after N videos, as a trial.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Write nothing; count the work and estimate it.")] = False,
    redo: Annotated[bool, Option("--redo", help="Extract these videos again, even if they are stored.")] = False,
    restore: RestoreOption = False,
    commit_seconds: Annotated[float, Option(metavar="S", help="How often finished rows are written.")] = 30,
    stall_seconds: Annotated[float, Option(metavar="S", help="When a silent decoder counts as hung.")] = 60,
) -> None:
    """Store the features of every video that the store lacks.

    A new store gets clip-vit-b32 at --fps 1. On an existing one, options left out follow what is stored.
    """
    report = framebank.extract(
        sources,
        store,
        model=model,
        fps=fps,
        frames=frames,
        keyframes=keyframes,
        shots=shots,
        frame_folders=frame_folders,
        images=images,
        pixels=pixels,
        device=device,
        precision=precision,
        decoder=decoder,
        ray=ray,
        workers=workers,
        ids=ids,
        where=where,
        part=part,
        limit=limit,
        dry_run=dry_run,
        redo=redo,
        restore=restore,
        commit_seconds=commit_seconds,
        stall_seconds=stall_seconds,
        progress=True,
    )
    if report.forecast:
        print(report.forecast.summary())
        if remarks := report.remarks.summary():
            log.info("a real run would say: %s", remarks.removeprefix("; "))
    else:
        log.info("%s: %s", ", ".join(report.features), report.summary())
    raise typer.Exit(SOME_FAILED if report.failed else 0)


@app.command()
def shots(
    sources: SourcesArgument,
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table, which `extract --shots` reads.")],
    store: Annotated[str | None, Option(metavar="DIR", help="Reuse this store's shots, and keep new ones.")] = None,
    frame_folders: FrameFoldersOption = None,
    ray: RayOption = None,
    workers: WorkersOption = None,
    ids: IdsOption = None,
    where: WhereOption = None,
) -> None:
    """Find the cuts, dissolves and fades in videos, and write their shots as a table. Run it again to resume."""
    videos, report = framebank.shots(
        sources,
        out,
        store=store,
        frame_folders=frame_folders,
        ray=ray,
        workers=workers,
        ids=ids,
        where=where,
        progress=True,
    )
    counts = f"{sum(map(len, videos.values())):,} shots of {len(videos):,} videos"
    failed = f"; {report.failed:,} failed" if report.failed else ""
    log.info("wrote %s to %s%s", counts, out, failed + report.remarks.summary())
    raise typer.Exit(SOME_FAILED if report.failed else 0)


@app.command()
def run(job: Annotated[Path, Argument(metavar="JOB.yaml")]) -> None:
    """Run a job file: an extraction and the commands after it. Run it again to resume."""
    raise typer.Exit(framebank.run(job))


@app.command()
def demo(
    folder: Annotated[Path | None, Argument(metavar="[FOLDER]", help="Videos; four drawn clips if left out.")] = None,
    store: StoreOption = "demo-store",
    query: Annotated[list[str] | None, Option(metavar="TEXT", help="What to search for.")] = None,
) -> None:
    """Extract a folder of videos with CLIP, then search it."""
    from framebank.jobs.demo import run_demo

    report, results = run_demo(folder, store, query or ())
    for text, hits in results.items():
        print(f'\n$ framebank search "{text}" --store {store} --top {len(hits)}')
        print_hits(hits)
    raise typer.Exit(SOME_FAILED if report.failed else 0)


@app.command()
def caption(
    store: StoreOption,
    out: Annotated[Path, Option(metavar="FILE.jsonl", help="Run again to resume it.")],
    model: Annotated[str, Option(metavar="blip|blip2", help="The captioner, as NAME or NAME=PATH.")] = "blip",
    device: Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    ray: RayOption = None,
    workers: WorkersOption = None,
    part: Annotated[str | None, Option(metavar="I/N", help="One of N shares, for array jobs.")] = None,
    ids: IdsOption = None,
    where: WhereOption = None,
) -> None:
    """Caption the middle frame of each stored video or shot, in a file that `train` reads."""
    caption_count, errors = framebank.caption(
        store, out, model=model, device=device, ray=ray, workers=workers, ids=ids, where=where, part=part, progress=True
    )
    log.info("wrote %s captions to %s", f"{caption_count:,}", out)
    raise typer.Exit(SOME_FAILED if errors else 0)


models = typer.Typer(rich_markup_mode=None)
app.add_typer(models, name="models")


@models.callback(invoke_without_command=True)
def list_models(context: typer.Context, json: JsonOption = False) -> None:
    """List the models; size is in millions of parameters."""
    if context.invoked_subcommand is None:
        cards = framebank.models()
        if json:
            print_json(cards)
        else:
            print_table(list(cards[0]), (list(card.values()) for card in cards))


@models.command()
def pull(names: Annotated[list[str], Argument(metavar="NAME...")]) -> None:
    """Fetch weights into the caches, for nodes without a network."""
    print_table(["model", "file"], ([name, path] for name, paths in framebank.pull(names).items() for path in paths))
