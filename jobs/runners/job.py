"""Running steps over videos: plan what is missing, hand it to workers, and tidy the store afterwards."""

import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from framebank.errors import DoesNotFit, FramebankError, StillAway, UsageError
from framebank.jobs.runners import hardware
from framebank.jobs.runners.local import LocalRunner
from framebank.jobs.runners.options import RunOptions
from framebank.jobs.runners.outage_notices import OutageNotices
from framebank.jobs.runners.report import ProgressLine, Report, ReportWriter, save_report
from framebank.jobs.runners.runner import Runner
from framebank.jobs.runners.scheduler import Scheduler
from framebank.pipeline.planning.coverage import Coverage, forget_refusals_of_sound
from framebank.pipeline.planning.journal import DryJournal, Journal
from framebank.pipeline.planning.planner import Overrides, Planner
from framebank.pipeline.planning.repeats import note_repeats
from framebank.pipeline.planning.resolved_failures import forget_resolved_failures
from framebank.pipeline.planning.stored_files import StoredFiles
from framebank.pipeline.planning.task import Task
from framebank.pipeline.remote.network import guarded_by
from framebank.pipeline.remote.outages import Patience, outage_seconds
from framebank.pipeline.remote.urls import is_bucket_url
from framebank.pipeline.shots.tables import Shots
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.remote_file import address_of
from framebank.pipeline.sources.source import Source
from framebank.pipeline.steps.shot_finding import FINDING, FoundShots
from framebank.pipeline.steps.step import Step
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.receipts import lost_entries, restore_from_receipts
from framebank.pipeline.store.job_remarks import MAX_LISTED
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.across_features import hide_outdated_rows
from framebank.pipeline.store.upkeep.compaction import tidy
from framebank.pipeline.store.upkeep.unfinished_writes import settle
from framebank.pipeline.worker.messages import Setup
from framebank.system.devices import local_devices
from framebank.system.resources import usable_cores, usable_memory

log = logging.getLogger("framebank")

_ACTIVITIES = {FINDING: "finding shots", "subtitles": "reading subtitles"}


@dataclass
class Job:
    """Makes the rows of `steps` that `store` lacks for `sources`."""

    store: Store
    sources: Iterable[Source]
    """They are iterated once for each pass."""
    steps: Sequence[Step]
    options: RunOptions
    shots: Mapping[FeatureSpec, Shots | Step] = field(default_factory=dict)
    """For each step that samples per shot, where a video's shots are looked up, or the step that first finds them."""
    ids: set[str] | None = None
    """If set, only these videos are taken, and all must be among the sources."""
    where: Callable[[Source], bool] | None = None
    """If set, only the sources that pass it are taken."""
    keeps_shots: bool = False
    """Whether a video's stored shots go before a table's."""
    replaceable: Collection[FeatureSpec] = ()
    """The steps that pass over a video which another folder of their kind has."""

    def __post_init__(self) -> None:
        options = self.options
        self._unmatched_ids = set(self.ids or ())
        self._named_failures: set[tuple[str, str]] = set()
        self._lookups = {spec: shots for spec, shots in self.shots.items() if not isinstance(shots, Step)}
        self._finding = [*{shots for shots in self.shots.values() if isinstance(shots, Step)}]
        if all(step.needs_cpu() for step in self.steps) and options.device not in ("auto", "cpu"):
            names = ", ".join(step.spec.name for step in self.steps)
            raise UsageError(f"{names} can be computed on CPUs only, not on {options.device}")
        if isinstance(self.sources, Sources) and options.part is None and self.ids is None:
            self.sources.require_any()

    def run(self) -> Report:
        """Return when every video is stored or has failed. FramebankError means that the job could not go on."""
        self._notices = OutageNotices(outage_seconds())
        self._patience = Patience(
            str(self.store.path), outage_seconds(), functools.partial(self._notices.note, "driver")
        )
        # `Sources` has listed the buckets that the arguments name.
        for argument in filter(is_bucket_url, self._arguments):
            self._patience.note_listed(argument)
        try:
            with guarded_by(self._patience.guard):
                report = self._run()
        finally:
            self._patience.end()  # for threads that an interruption has left waiting
        self._notices.announce_end()
        return report

    def _run(self) -> Report:
        began, self._run_name = time.monotonic(), new_run_name()
        first_pass, *passes = self._steps_by_device()
        settle(self.store)
        first_generation = self.store.highest_generation + 1
        self._folder_names = {step.spec: self.store.claim(step.label()).name for step in (*self._finding, *self.steps)}
        report = self._with_shots(*first_pass) if self._finding else self._in_passes(*first_pass)
        report = functools.reduce(Report.followed_by, [self._in_passes(*later) for later in passes], report)
        self._finish(report, first_generation)
        end_run(self.store, report.run)
        report.seconds = time.monotonic() - began
        save_report(self.store, report)
        if self._unmatched_ids and self.options.limit is None:
            raise FramebankError(f"the sources lack {some_of(self._unmatched_ids)}. The rest: {report.summary()}")
        return report

    def dry_planner(self) -> Planner:
        """Return a planner for all steps that leaves the store as it is."""
        store = self.store
        features = [store.with_spec(step.spec) for step in self.steps]
        lost = {number: lost_entries(feature) for number, feature in enumerate(features)}
        journal = DryJournal(store, features, "", math.inf)
        shots, coverage = self._shots_of(self.steps, is_dry=True), self._coverage(self.steps)
        return Planner(store, features, shots, lost, journal, self._overrides(), coverage)

    def tasks(self, planner: Planner) -> Generator[Task, None, None]:
        """Plan the sources that the job is narrowed to."""
        return planner.tasks(self._named_sources(), self.where, self.options.limit)

    def selected_sources(self) -> Iterable[Source]:
        return filter(self.where, self._named_sources()) if self.where else self._named_sources()

    def name_failure(self, task: Task, error: str) -> None:
        """Log a failure, once however many passes meet it."""
        failure = task.source.path, error
        if failure not in self._named_failures and len(self._named_failures) < MAX_LISTED:
            self._named_failures.add(failure)
            log.warning("failed: %s: %s", *failure)

    def note_passed_over(self, report: Report, planner: Planner) -> None:
        if isinstance(self.sources, Sources):
            counts, paths = dict(self.sources.passed_over.by_extension), self.sources.passed_over.paths
            report.passed_over, report.passed_over_files = planner.tally.without_sidecars(counts, paths)
        elif isinstance(self.sources, StoredFiles):
            part = self.options.part
            report.remarks.without_file.add(*(v for v in self.sources.without_file if not part or part.holds(v)))

    def _named_sources(self) -> Iterable[Source]:
        takes_all = self.ids is None and self.options.part is None
        sources = self.sources if takes_all else filter(self._is_selected, () if self.ids == set() else self.sources)
        return self._replacing(sources) if self.options.replace else sources

    def _replacing(self, sources: Iterable[Source]) -> Iterator[Source]:
        """Mark the sources that may replace a stored video. A name that a folder happens to hold is no such order."""
        named = {source_at(argument).path for argument in self._arguments}
        for source in sources:
            source.replaces = bool(source.given_id) or (not source.line and source.path in named)
            yield source

    @property
    def _arguments(self) -> list[str]:
        return self.sources.arguments if isinstance(self.sources, Sources) else []

    def _coverage(self, steps: Sequence[Step]) -> Coverage:
        takes_sound = isinstance(self.sources, Sources) and self.sources.takes_sound
        return Coverage(self.store, steps, self.replaceable, takes_sound)

    def _overrides(self) -> Overrides:
        """Undo corrections only with `ids`: a user may restore a whole manifest just to bring one video back."""
        options = self.options
        corrections = options.restore and self.ids is not None
        return Overrides(options.redo, options.restore, corrections, options.replace, shots=not self.keeps_shots)

    def _finish(self, report: Report, first_generation: int) -> None:
        """Reconcile what this job and concurrent ones have written, and add the affected videos to the remarks."""
        store, remarks = self.store, report.remarks
        has_failures = any(len(store[name].catalogue.failures) for name in self._folder_names.values())
        store.refresh()
        if len(store.all_labels) == 1 and not (report.to_extract or has_failures):
            return
        _, joined, renamed = settle(store)
        hide_outdated_rows(store)
        for name in self._folder_names.values():
            forget_resolved_failures(store[name], self._arguments, first_generation)
        forget_refusals_of_sound(store, first_generation)
        if report.extracted:
            note_repeats(
                store, report.added_ids, [video["id"] for video in report.replacements], first_generation, remarks
            )
        remarks.joined.add(*joined)
        remarks.renamed.add(*renamed)
        store.refresh()

    def _shots_of(self, steps: Sequence[Step], is_dry: bool = False) -> dict[int, Shots]:
        """Return where each step that samples per shot looks its shots up, by the step's position."""
        retries = steps[0] in self._finding
        return {
            number: self._lookups[step.spec] if step.spec in self._lookups else FoundShots(self.store, is_dry, retries)
            for number, step in enumerate(steps)
            if step.spec.shots
        }

    def _steps_by_device(self) -> Iterator[tuple[list[Step], str]]:
        """Give steps that need the CPU a pass of their own, where the others may have a GPU."""
        device = self.options.device
        has_only_cpu = self._has_only_cpu(device)
        on_cpu = [step for step in self.steps if step.needs_cpu() and not has_only_cpu]
        if others := [step for step in self.steps if step not in on_cpu]:
            yield others, device
        if on_cpu:
            yield on_cpu, "cpu"

    def _has_only_cpu(self, device: str) -> bool:
        return device == "cpu" or (not self.options.joins_cluster and local_devices(device) == ["cpu"])

    def _with_shots(self, steps: list[Step], device: str) -> Report:
        """Find shots in the steps' own pass if that is on CPUs, and otherwise in a pass before it."""
        if self._has_only_cpu(device) and any(step.spec.shots for step in steps):
            with suppress(DoesNotFit):
                return self._one_pass([*self._finding, *steps], device)
        shots_report = self._one_pass(self._finding, "cpu")
        return self._in_passes(steps, device).after_finding_shots(shots_report)

    def _in_passes(self, steps: list[Step], device: str) -> Report:
        """Make one pass over the videos if the models fit together, and otherwise one for each half of them."""
        try:
            return self._one_pass(steps, device)
        except DoesNotFit as error:
            models = list(dict.fromkeys(step.spec.model for step in steps))
            if len(models) == 1:
                raise
            log.warning("%s; taking the models in two passes", error)
        halves = ([step for step in steps if step.spec.model in half] for half in (models[::2], models[1::2]))
        return Report.followed_by(*(self._in_passes(half, device) for half in halves))

    def _one_pass(self, steps: list[Step], device: str) -> Report:
        store, options, run = self.store, self.options, self._run_name
        names = [self._folder_names[step.spec] for step in steps]
        store.refresh()
        lost = {number: restore_from_receipts(store, name, run) for number, name in enumerate(names)}
        features = [store[name] for name in names]
        journal = Journal(store, features, run, options.commit_seconds)
        coverage = self._coverage(steps)
        planner = Planner(store, features, self._shots_of(steps), lost, journal, self._overrides(), coverage)
        folders = tuple(feature.folder for feature in features)
        finds_first = len(steps) > 1 and steps[0] in self._finding
        setup = Setup(
            run,
            tuple(steps),
            folders,
            options.decoder,
            options.commit_seconds,
            options.stall_seconds,
            finds_shots_first=finds_first,
        )

        report = Report(run, names[1:] if finds_first else names)
        report_writer = ReportWriter(store, report, planner.tally)
        kinds = {step.spec.step for step in steps}
        line = ProgressLine(options.progress, _ACTIVITIES.get(kinds.pop()) if len(kinds) == 1 else None)

        def record_failure(task: Task, error: str) -> None:
            self.name_failure(task, error)
            journal.add_failure(task, error)

        try:
            with ExitStack() as stack:
                stack.callback(line.clear)
                stack.push(lambda _, error, __: self._commit_last(journal, error))
                report_writer.write("running")
                runner = stack.enter_context(closing(self._runner(setup, device)))
                report.runner = runner.name
                tasks = self._pausing_for_disks(self.tasks(planner))
                scheduler = Scheduler(
                    runner, tasks, report, record_failure, options.stall_seconds, self._notices, steps
                )

                def on_tick() -> None:
                    self._notices.announce_end()
                    journal.commit_if_due()
                    line.show(report, scheduler.decoded_videos, scheduler.is_all_planned, self._notices.has_wait)
                    report_writer.write_if_due()

                scheduler.run(on_tick)
            self.note_passed_over(report, planner)
            for feature in journal.written_to.union(features if report.rows or report.shots_found else ()):
                tidy(feature, run, others_too=options.part is None)
        except BaseException as error:
            self._stop_waiting_after(error)
            with suppress(FramebankError):
                report_writer.write("interrupted" if isinstance(error, KeyboardInterrupt) else "error")
            raise
        report_writer.write("done")
        return report

    def _commit_last(self, journal: Journal, error: BaseException | None) -> None:
        self._stop_waiting_after(error)
        try:
            journal.commit()
        except StillAway:
            if error is None:  # or else that error is the one to tell of
                raise

    def _stop_waiting_after(self, error: BaseException | None) -> None:
        """Keep the last writes of a job that is interrupted, or has failed, from waiting for a store that is away."""
        if isinstance(error, KeyboardInterrupt):
            self._notices.announce_stop()
        if error is not None and not isinstance(error, DoesNotFit):
            self._patience.end()

    def _pausing_for_disks(self, tasks: Generator[Task, None, None]) -> Generator[Task, None, None]:
        """Hold the planner while the sources' disk is away. Requests over the network wait by themselves."""
        with closing(tasks):
            for task in tasks:
                if not task.source.is_remote():
                    (self._patience.outlast if task.error else self._patience.note_listed)(address_of(task.source))
                yield task

    def _is_selected(self, source: Source) -> bool:
        names, part = source.ids(), self.options.part
        self._unmatched_ids.difference_update(names)
        is_named = self.ids is None or not self.ids.isdisjoint(names)
        return is_named and (part is None or part.holds(names[0]))

    def _runner(self, setup: Setup, device: str) -> Runner:
        options = self.options
        if options.ray is not None or len(devices := local_devices(device)) > 1:
            from framebank.jobs.runners.ray_runner import RayRunner

            return RayRunner(setup, options.ray or "local", device, options.workers, self.sources)
        free_bytes, worker_bytes = usable_memory(), hardware.worker_bytes(setup.steps)
        if devices == ["cpu"] and worker_bytes > free_bytes and len({step.spec.model for step in setup.steps}) > 1:
            raise DoesNotFit(
                f"the models may need {worker_bytes / 2**30:.1f} GiB, and {free_bytes / 2**30:.1f} are free"
            )
        lane_bytes = hardware.lane_bytes(setup.steps)
        slots = hardware.slots(devices[0], usable_cores(), free_bytes, worker_bytes, options.workers, lane_bytes)
        return LocalRunner(setup, slots)
