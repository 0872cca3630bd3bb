"""The extraction job: from options to a filled store and a report."""

import importlib.util
import json
import logging
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path

from framebank.extractors.errors import FramebankError, UsageError
from framebank.jobs import hardware
from framebank.jobs.backlog import Backlog
from framebank.jobs.local import LocalRunner
from framebank.jobs.report import ProgressLine, Report
from framebank.jobs.runner import Runner
from framebank.jobs.scheduler import Scheduler
from framebank.pipeline.atomic import write_atomically
from framebank.pipeline.id_lists import Ids, read_ids
from framebank.pipeline.shots import ShotList
from framebank.pipeline.sources import Source, Sources
from framebank.pipeline.store.compaction import tidy
from framebank.pipeline.store.entries import digest
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.store.store import RUNS, Store, StrPath
from framebank.pipeline.work.journal import Journal
from framebank.pipeline.work.messages import Setup, Target
from framebank.pipeline.work.planner import Planner
from framebank.pipeline.work.targets import choose_features

log = logging.getLogger("framebank")

PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8")
_REPORT_SECONDS = 10


def extract(
    sources: StrPath | Iterable[StrPath],
    store: StrPath,
    *,
    models: str | Sequence[str] = (),
    fps: float | None = None,
    frames: int | None = None,
    keyframes: bool = False,
    shots: StrPath | None = None,
    pixels: str | None = None,
    device: str = "auto",
    precision: str | None = None,
    decoder: str = "pyav",
    ray: str | None = None,
    workers: int | None = None,
    ids: Ids | None = None,
    part: str | None = None,
    commit_seconds: float = 30,
    stall_seconds: float = 60,
    progress: bool = False,
) -> Report:
    """Store the features of every video in `sources` that `store` lacks.

    A video that cannot be used is recorded in the store and in the report, and raises nothing.
    `FramebankError` means that the job could not run, or not to its end; the same call resumes it.
    docs/extract.md explains the options.
    """
    began = time.monotonic()
    sampling = Sampling.from_options(fps, frames, keyframes)
    _check_options(pixels, device, precision, decoder, workers, min(commit_seconds, stall_seconds))
    share = _parse_part(part)
    found = Sources([sources] if isinstance(sources, str | os.PathLike) else sources)
    wanted = read_ids(ids)
    opened = Store(store, create=True)
    models = [models] if isinstance(models, str) else models
    choices = choose_features(opened, models, sampling, pixels, precision, Path(shots) if shots else None)
    if any(choice.label.spec.int8 for choice in choices):
        if device not in ("auto", "cpu"):
            raise UsageError(f"int8 runs on CPUs only, not on {device}")
        device = "cpu"
    paths = {at: choice.label.hints["shots"] for at, choice in enumerate(choices) if choice.label.spec.shots}
    shot_lists = {path: ShotList(Path(path)) for path in set(paths.values())}
    devices = [] if ray not in (None, "local") else hardware.local_devices(device)

    features = [opened.claim(choice.label) for choice in choices]
    targets = tuple(
        Target(feature.folder, feature.spec, choice.label.hints["weights"], choice.checkpoint)
        for feature, choice in zip(features, choices, strict=True)
    )
    run = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
    float_precision = "auto" if precision in (None, "int8") else str(precision)
    setup = Setup(run, targets, float_precision, decoder, commit_seconds, stall_seconds)
    journal = Journal(run, commit_seconds)
    planner = Planner(opened, features, {at: shot_lists[path] for at, path in paths.items()}, journal)
    unmatched = set(wanted or ())
    tasks = planner.tasks(_selected(found, wanted, unmatched, share), forget_gone=share is None)
    report = Report(run, [feature.name for feature in features])
    recorder = _Recorder(opened.path / RUNS / f"{run}.json", report, planner, began)

    line = ProgressLine(progress)
    try:
        with ExitStack() as stack:
            stack.callback(line.clear)
            stack.callback(journal.commit)
            recorder.write("running")
            runner = stack.enter_context(closing(_runner(setup, device, devices, ray, workers, found)))
            backlog = stack.enter_context(closing(Backlog(tasks)))
            scheduler = Scheduler(setup, runner, backlog, journal, report)
            report.runner = runner.name

            def on_tick() -> None:
                line.show(report, scheduler.decoded, backlog.is_complete)
                recorder.write_if_due()

            scheduler.run(on_tick)
        if not planner.tally.found and share is None and not wanted:
            raise FramebankError(f"{', '.join(found.arguments)}: no videos found")
        if journal.has_written or report.rows:
            for feature in features:
                tidy(feature, run, others_too=share is None)
    except BaseException as error:
        with suppress(FramebankError):
            recorder.write("interrupted" if isinstance(error, KeyboardInterrupt) else "error")
        raise
    recorder.write("done")
    if unmatched:
        raise FramebankError(f"the sources lack {some_of(unmatched)}. The rest: {report.summary()}")
    if found.passed_over:
        log.info("passed over %s files that are not named like videos", f"{found.passed_over:,}")
    return report


def _check_options(
    pixels: str | None, device: str, precision: str | None, decoder: str, workers: int | None, seconds: float
) -> None:
    hardware.check_device_name(device)
    allowed = {"pixels": (pixels, ("square", "stored")), "precision": (precision, PRECISIONS)}
    for option, (value, values) in (allowed | {"decoder": (decoder, ("pyav", "decord"))}).items():
        if value is not None and value not in values:
            raise UsageError(f"unknown --{option} {value!r}; choose {', '.join(values)}")
    if decoder == "decord" and importlib.util.find_spec("decord") is None:
        raise FramebankError("decord is not installed; it has wheels for x86-64 Linux only. Use --decoder pyav")
    if workers is not None and workers < 1:
        raise UsageError(f"--workers must be at least 1, not {workers}")
    if not seconds > 0:
        raise UsageError("--commit-seconds and --stall-seconds must be above 0")


def _parse_part(part: str | None) -> tuple[int, int] | None:
    if part is None:
        return None
    number, _, count = part.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 0 <= int(number) <= int(count) > 0):
        raise UsageError(f"--part takes I/N, with I from 1 to N or from 0 to N-1, not {part!r}")
    return int(number) % int(count), int(count)


def _selected(
    sources: Iterable[Source], wanted: set[str] | None, unmatched: set[str], share: tuple[int, int] | None
) -> Iterator[Source]:
    if wanted is None and share is None:
        return iter(sources)

    def is_selected(source: Source) -> bool:
        names = source.ids()
        unmatched.difference_update(names)
        # By id, so that files that compete for one are settled by one job.
        in_share = share is None or digest(names[0]) % share[1] == share[0]
        return in_share and (wanted is None or not wanted.isdisjoint(names))

    return filter(is_selected, sources)


def _runner(
    setup: Setup, device: str, devices: list[str], ray: str | None, workers: int | None, sources: Sources
) -> Runner:
    if ray is not None or len(devices) > 1:
        from framebank.jobs.ray_runner import RayRunner

        return RayRunner(setup, ray or "local", device, workers, sources)
    memory, each = hardware.usable_memory(), hardware.worker_bytes(setup.targets)
    return LocalRunner(setup, hardware.seats(devices[0], hardware.usable_cores(), memory, each, workers))


class _Recorder:
    """Keeps the report on disk current, so that a job that is killed leaves one too."""

    def __init__(self, path: Path, report: Report, planner: Planner, began: float) -> None:
        self._path = path
        self._report = report
        self._tally = planner.tally
        self._began = self._written = began

    def write_if_due(self) -> None:
        if time.monotonic() - self._written > _REPORT_SECONDS:
            self.write("running")

    def write(self, status: str) -> None:
        report, self._written = self._report, time.monotonic()
        report.found, report.unchanged, report.moved = self._tally.found, self._tally.unchanged, self._tally.moved
        report.status, report.seconds = status, self._written - self._began
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
        write_atomically(self._path, json.dumps(asdict(report), indent=2).encode())
