"""The commands that read videos, and those that prepare a machine for that."""

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import framebank
from framebank.cli.commands import app, command
from framebank.cli.output import JSON, JsonOption, log, print_hits, print_json, print_table
from framebank.errors import SOME_FAILED
from framebank.options.definition import Option
from framebank.options.shared import StoreOption

if TYPE_CHECKING:
    from framebank.options.extracting import CaptionOptions, DoctorOptions, ExtractOptions, ShotsOptions

_HEADING = "Extract"


@command("demo", _HEADING)
def demo(
    folder: Annotated[
        Path | None, Option("Videos; four drawn clips if left out.", "[FOLDER]", Path, is_argument=True)
    ] = None,
    store: StoreOption = "demo-store",
    query: Annotated[list[str] | None, Option("What to search for.", "TEXT", list[str])] = None,
) -> None:
    """Extract a folder of videos with CLIP, then search it."""
    from framebank.jobs.demo import run_demo

    report, results = run_demo(folder, store, query or ())
    for text, hits in results.items():
        print(f'\n$ framebank search "{text}" --store {store} --top {len(hits)}')
        print_hits(hits)
    raise typer.Exit(SOME_FAILED if report.failed else 0)


@command("extract", _HEADING)
def extract(options: "ExtractOptions", json: JsonOption = False) -> None:
    """Store the features of every video that the store lacks.

    A new store gets clip-vit-b32 at --fps 1. On an existing one, options left out follow what is stored.
    With --text and no --model, only words are stored, and sound files are taken too.
    With no source, all that is stored is brought up to date, as for a new model.
    """
    report = framebank.extract(**options.keywords(progress=True))
    if json:
        print_json(report.as_json())
    if report.forecast:
        print(report.forecast.summary(), file=sys.stderr if json else sys.stdout)
        if remarks := report.remarks.summary():
            log.info("a real run would say: %s", remarks.removeprefix("; "))
    else:
        log.info("%s: %s", ", ".join(report.features) or options.store, report.summary())
    raise typer.Exit(SOME_FAILED if report.failed else 0)


@command("shots", _HEADING)
def shots(options: "ShotsOptions", json: JsonOption = False) -> None:
    """Find the cuts, dissolves and fades in videos, and write their shots as a table. Run it again to resume."""
    videos, report = table = framebank.shots(**options.keywords(progress=True))
    if json:
        print_json(table.as_json())
    counts = f"{sum(map(len, videos.values())):,} shots of {len(videos):,} videos"
    failed = f"; {report.failed:,} failed" if report.failed else ""
    log.info("wrote %s to %s%s", counts, options.out, failed + report.remarks.summary())
    raise typer.Exit(SOME_FAILED if report.failed else 0)


@command("caption", _HEADING)
def caption(options: "CaptionOptions", json: JsonOption = False) -> None:
    """Caption the middle frame of each stored video or shot, in a file that `train` reads."""
    caption_count, errors = captioned = framebank.caption(**options.keywords(progress=True))
    if json:
        print_json(captioned.as_json())
    log.info("wrote %s captions to %s", f"{caption_count:,}", options.out)
    raise typer.Exit(SOME_FAILED if errors else 0)


@command("run", _HEADING)
def run(job: Annotated[Path, Option(None, "JOB.yaml", Path, is_argument=True)], json: JsonOption = False) -> None:
    """Run a job file: an extraction and the commands after it. Run it again to resume."""
    if not json:
        raise typer.Exit(framebank.run(job))
    from framebank.jobs.job_file import run_for_json

    print_json(outcome := run_for_json(job))
    raise typer.Exit(outcome["status"])


@command("doctor", _HEADING)
def doctor(options: "DoctorOptions", json: JsonOption = False) -> None:
    """Check in about a minute that this machine is set up right, and measure its speed.

    It needs no videos and no network. Exit status 3 means that a check failed.
    """
    checkup = framebank.doctor(**options.keywords())
    if json:
        print_json({"ok": checkup.ok} | asdict(checkup))
    else:
        lines = []
        for finding in checkup.findings:
            lines.append([finding.check, finding.status, finding.detail])
            if finding.cure:
                lines.append(["", "", f"-> {finding.cure}"])
        print_table(["check", "status", "finding"], lines)
    raise typer.Exit(0 if checkup.ok else SOME_FAILED)


_models = typer.Typer(rich_markup_mode=None)
app.add_typer(_models, name="models", rich_help_panel=_HEADING)


@_models.callback(invoke_without_command=True)
def list_models(context: typer.Context, json: Annotated[bool, typer.Option("--json", help=JSON.help)] = False) -> None:
    """List the models; size is in millions of parameters."""
    if context.invoked_subcommand is None:
        cards = framebank.models()
        if json:
            print_json(cards)
        else:
            print_table(list(cards[0]), (list(card.values()) for card in cards))


@command("models pull", parent=_models)
def pull(
    names: Annotated[list[str], Option(None, "NAME...", list[str], is_argument=True)], json: JsonOption = False
) -> None:
    """Fetch weights into the caches, for nodes without a network."""
    began = time.time()
    files = [(name, path) for name, paths in framebank.pull(names).items() for path in paths]
    if json:
        has_fetched = any(path.lstat().st_ctime >= began for _, path in files)
        models = [{"name": name, "path": str(path)} for name, path in files]
        print_json({"run": None, "changed": has_fetched, "failed": [], "models": models})
    else:
        print_table(["model", "file"], files)
