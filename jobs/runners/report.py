"""What a job did, and the line that shows it while it runs."""

import datetime
import json
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rich import filesize

from framebank.errors import FramebankError, StillAway
from framebank.extractors.registry import DEFAULT_MODEL
from framebank.pipeline.planning.planner import Tally
from framebank.pipeline.planning.task import Task
from framebank.pipeline.sources.finding.passed_over import passed_over_summary
from framebank.pipeline.sources.finding.video_names import SOUND_SUFFIXES, sound_options
from framebank.pipeline.store.feature import replacement_summary
from framebank.pipeline.store.job_remarks import MAX_LISTED, Remarks
from framebank.pipeline.store.store import RUNS, Store
from framebank.spelling import option

_LOG_SECONDS = 15
_REPORT_SECONDS = 10


@dataclass
class Forecast:
    """What a dry run found. The fields from `hours` on are estimates for the new and changed videos."""

    new: int
    changed: int
    unchanged: int
    hours: float = 0
    rows: int = 0
    bytes: int = 0
    seconds: float = 0
    """How long the job would take on this machine."""
    sampled: int = 0
    """How many videos the estimates rest on."""

    def summary(self) -> str:
        """Return the lines that the command prints."""
        counts = f"{self.new:,} new, {self.changed:,} changed, {self.unchanged:,} unchanged"
        if not self.sampled:
            return counts
        size, time_needed = filesize.decimal(self.bytes), datetime.timedelta(seconds=round(self.seconds))
        estimates = f"{self.hours:,.2f} hours of video, {self.rows:,} rows, {size}, {time_needed} on this machine"
        return f"{counts}\nestimated from {self.sampled} videos: {estimates}"


@dataclass
class Report:
    """What a job did. The store keeps it as `runs/<run>.json`, with the first thousand items of each list."""

    run: str
    features: list[str]
    runner: str = "local"
    status: str = "running"
    """At the end it is `done`, `interrupted` or `error`."""
    found: int = 0
    unchanged: int = 0
    moved: int = 0
    to_extract: int = 0
    extracted: int = 0
    replaced: int = 0
    """How many of the extracted videos took the place of other content under the same id."""
    replacements: list[dict[str, str]] = field(default_factory=list)
    """The `id` and `source` of each."""
    added_ids: list[str] = field(default_factory=list)
    """The videos that got rows, and replaced none."""
    replaced_ids: list[str] = field(default_factory=list)
    """The videos whose rows took the place of others: of other content or other shots, or because of `redo`."""
    moved_ids: list[str] = field(default_factory=list)
    shots_found: int = 0
    """For how many videos shots were found first. The others' were stored already."""
    failed: int = 0
    failures: list[dict[str, Any]] = field(default_factory=list)
    """The `id`, `source` and `error` of each. A video that other steps have stored also has the failed `steps`."""
    passed_over: dict[str, int] = field(default_factory=dict)
    """How many files in the source folders were not taken for videos, by extension."""
    passed_over_files: list[str] = field(default_factory=list)
    """The first thousand of each extension."""
    remarks: Remarks = field(default_factory=Remarks)
    rows: int = 0
    video_seconds: float = 0
    seconds: float = 0
    startup_seconds: float = 0
    """The time until the first video began."""
    working_seconds: float = 0
    """The time from then until the last one was on disk."""
    stage_seconds: dict[str, float] = field(default_factory=dict)
    """The time in each stage, summed over all lanes of all workers."""
    limit: str | None = None
    """`decode`, `model` or `storage`: where most of that time went."""
    pictures: dict[str, int] = field(default_factory=dict)
    """How many frames were decoded on the `cpu` and on the `gpu`."""
    cpu_fallbacks: dict[str, int] = field(default_factory=dict)
    """How many videos, or pieces of long ones, the GPU's decoder was given and passed to the CPU, by cause."""
    workers: list[dict[str, str | int]] = field(default_factory=list)
    workers_lost: int = 0
    has_only_words: bool = False
    """Whether the job was for words, and the store has no embeddings."""
    forecast: Forecast | None = None
    """Set only by a dry run."""

    def add_stored(self, task: Task) -> None:
        self.extracted += 1
        self.replaced += task.replaces
        self.name_stored(task)
        if task.replaces:
            self.replacements.append({"id": task.identity.id, "source": task.source.path})

    def name_stored(self, task: Task) -> None:
        (self.replaced_ids if task.replaces or task.renews else self.added_ids).append(task.identity.id)

    def take_counts(self, tally: Tally) -> None:
        self.found, self.unchanged, self.moved = tally.found, tally.unchanged, len(tally.moved)
        self.moved_ids, self.remarks = tally.moved, tally.remarks

    def add_failure(self, task: Task, error: str) -> dict[str, Any]:
        self.failed += 1
        self.failures.append(failure := {"id": task.identity.id, "source": task.source.path, "error": error})
        return failure

    @property
    def changed(self) -> bool:
        """Whether any video has got rows, columns, an id or a path."""
        remarks = self.remarks
        remarked = remarks.relabelled.count or remarks.joined.count or remarks.renamed.count
        has_rows = self.added_ids or self.replaced_ids or self.shots_found
        return bool(has_rows or self.moved_ids or remarked) and self.forecast is None

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        remarks = self.remarks
        return {
            "run": self.run or None,
            "changed": self.changed,
            "dry_run": self.forecast is not None,
            "features": self.features,
            "added": sorted(set(self.added_ids) - set(self.replaced_ids)),
            "replaced": sorted(set(self.replaced_ids)),
            "moved": sorted(set(self.moved_ids)),
            "failed": sorted(self.failures, key=lambda failure: (failure["id"], failure["source"])),
            "unchanged": self.unchanged,
            "rows": self.rows,
            **remarks.ids_by_reason(),
            "repeats": [{"id": video, "same_as": first} for video, first in sorted(remarks.same_as.items())],
            **({"forecast": asdict(self.forecast)} if self.forecast else {}),
        }

    def followed_by(self, other: "Report") -> "Report":
        """Combine the reports of two passes over the same videos, with different steps."""
        failures = list(
            {(failed["id"], failed["source"]): failed for failed in self.failures + other.failures}.values()
        )
        replacements = list({video["id"]: video for video in self.replacements + other.replacements}.values())
        return replace(
            max(self, other, key=lambda report: report.extracted),
            replaced=max(self.replaced, other.replaced, len(replacements)),
            replacements=replacements,
            added_ids=list(dict.fromkeys(self.added_ids + other.added_ids)),
            replaced_ids=list(dict.fromkeys(self.replaced_ids + other.replaced_ids)),
            moved_ids=list(dict.fromkeys(self.moved_ids + other.moved_ids)),
            features=self.features + other.features,
            failed=max(self.failed, other.failed, len(failures)),
            failures=failures,
            remarks=self.remarks.merged(other.remarks),
            rows=self.rows + other.rows,
            shots_found=self.shots_found + other.shots_found,
            working_seconds=self.working_seconds + other.working_seconds,
            cpu_fallbacks=dict(Counter(self.cpu_fallbacks) | Counter(other.cpu_fallbacks)),
            workers=self.workers + other.workers,
        )

    def after_finding_shots(self, finding: "Report") -> "Report":
        """Add the report of the pass that found the shots. It stored the moves, and its failures are already here."""
        moved = min(finding.moved, self.unchanged)
        return replace(
            self,
            shots_found=finding.extracted,
            remarks=self.remarks.merged(finding.remarks),
            moved=self.moved + moved,
            moved_ids=sorted({*self.moved_ids, *finding.moved_ids} - {*self.added_ids, *self.replaced_ids}),
            unchanged=self.unchanged - moved,
            startup_seconds=self.startup_seconds + finding.startup_seconds,
            working_seconds=self.working_seconds + finding.working_seconds,
            workers_lost=self.workers_lost + finding.workers_lost,
        )

    def summary(self) -> str:
        """Return the line that a command prints at its end."""
        counts = {"extracted": self.extracted, "already stored": self.unchanged, "moved": self.moved}
        text = ", ".join(f"{n:,} {what}" for what, n in (counts | {"failed": self.failed}).items() if n)
        if partly_failed := sum("steps" in failure for failure in self.failures):
            text += f" ({partly_failed:,} in some steps only)"
        text += replacement_summary(self.replaced, [video["id"] for video in self.replacements])
        if self.shots_found:
            text += f"; found the shots of {self.shots_found:,}"
        if self.rows and self.working_seconds:
            speed = self.video_seconds / self.working_seconds
            text += f"; {self.rows:,} rows in {self.seconds:.1f} s, {speed:.1f}x real time, limited by {self.limit}"
        if self.cpu_fallbacks:
            causes = ", ".join(f"{cause} ({count:,})" for cause, count in Counter(self.cpu_fallbacks).most_common(3))
            text += f"; passed from NVDEC to the CPU: {causes}"
        hint = "" if self.passed_over.keys().isdisjoint(SOUND_SUFFIXES) else f"; {sound_options()}"
        if self.has_only_words:
            hint += f"; nothing is embedded, so to search pictures too, extract with {option('model', DEFAULT_MODEL)}"
        return (text or "nothing to do") + self.remarks.summary() + passed_over_summary(self.passed_over) + hint


class ProgressLine:
    """Shows progress: redrawn in place on a terminal, and as a plain line now and then in a log."""

    def __init__(self, enabled: bool, activity: str | None = None) -> None:
        """`activity` is said at the start of a job that has no model to load."""
        self._activity = activity
        self._enabled = enabled
        self._in_place = enabled and sys.stderr.isatty()
        self._due = time.monotonic() + (0 if self._in_place else _LOG_SECONDS)
        self._has_said_loading = False

    def show(self, report: Report, decoded: int, all_planned: bool, is_waiting: bool = False) -> None:
        if self._enabled and not report.workers and report.to_extract > report.failed:
            if not self._has_said_loading:
                self._has_said_loading = True
                self.clear()
                noun = "model" if len(report.features) == 1 else "models"
                loading = f"loading the {noun} for {', '.join(report.features)}"
                print(self._activity or loading, file=sys.stderr, flush=True)
        elif self._enabled and time.monotonic() >= self._due:
            self._draw(report, decoded, all_planned, is_waiting)

    def _draw(self, report: Report, decoded: int, all_planned: bool, is_waiting: bool) -> None:
        self._due = time.monotonic() + (0.25 if self._in_place else _LOG_SECONDS)
        done = min(decoded + report.failed, report.to_extract)
        figures = [f"{done:,}/{report.to_extract:,}{'' if all_planned else '+'} videos"]
        if report.working_seconds and report.video_seconds:
            speed = report.video_seconds / report.working_seconds
            figures += [f"{report.video_seconds / 3600:,.2f} h of video", f"{speed:,.1f}x real time"]
        figures.append(f"{report.failed:,} failed")
        if is_waiting:
            figures.append("waiting for the sources or the store")
        elif all_planned and decoded:
            left = (report.to_extract - done) * report.working_seconds / decoded
            figures.append(f"{datetime.timedelta(seconds=round(left))} left")
        self.clear()
        print(" | ".join(figures), end="" if self._in_place else "\n", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._in_place:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class ReportWriter:
    """Keeps the report on disk current, so that a job that is killed leaves one too."""

    def __init__(self, store: Store, report: Report, tally: Tally) -> None:
        self._store = store
        report.remarks = tally.remarks
        self._report = report
        self._tally = tally
        self._began = self._written = time.monotonic()

    def write_if_due(self) -> None:
        if time.monotonic() - self._written > _REPORT_SECONDS:
            try:
                self.write("running")
            except StillAway:
                raise
            except FramebankError:
                pass  # a report is not worth the job

    def write(self, status: str) -> None:
        report, self._written = self._report, time.monotonic()
        report.take_counts(self._tally)
        report.status, report.seconds = status, self._written - self._began
        save_report(self._store, report)


def save_report(store: Store, report: Report) -> None:
    lists = ("replacements", "added_ids", "replaced_ids", "moved_ids", "failures")
    shortened = {name: getattr(report, name)[:MAX_LISTED] for name in lists}
    saved = replace(report, remarks=report.remarks.shortened(), **shortened)
    (store.path / RUNS / f"{report.run}.json").publish(json.dumps(asdict(saved), indent=2).encode())
