"""A dry run: what an extraction has to do, counted in full, and what that will cost, measured on a sample."""

import copy
import logging
import math
import random
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace

from framebank.errors import VideoError
from framebank.jobs.runners.job import Job
from framebank.jobs.runners.report import Forecast, Report
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.opening import open_media, timeline_of
from framebank.pipeline.planning.planner import Planner
from framebank.pipeline.planning.task import Task
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.store import Store

log = logging.getLogger("framebank")

_SAMPLE_SIZE = 12
# Only this much of each sampled video is extracted.
_TRIAL_SECONDS = 20
# A row has two times in float64. A video has an entry in its shard, and another in the receipt.
_TIME_BYTES, _ENTRY_BYTES = 16, 600


@dataclass
class _Census:
    """The tasks of a job, counted, with a uniform sample of them."""

    new: int = 0
    changed: int = 0
    file_bytes: int = 0
    has_clips: bool = False
    sample: list[Task] = field(default_factory=list)

    def count(self, job: Job, planner: Planner, report: Report) -> None:
        chance = random.Random(0)
        for task in job.tasks(planner):
            try:
                if task.error:
                    raise VideoError(task.error)
                self.file_bytes += task.source.describe().size
            except (OSError, VideoError) as error:
                report.add_failure(task, str(error))
                job.name_failure(task, str(error))
                continue
            report.name_stored(task)
            self.has_clips |= task.source.clip != (0, math.inf)
            self.new, self.changed = self.new + (not task.replaces), self.changed + task.replaces
            if len(self.sample) < _SAMPLE_SIZE:
                self.sample.append(task)
            elif (slot := chance.randrange(self.new + self.changed)) < _SAMPLE_SIZE:
                self.sample[slot] = task


def forecast(job: Job) -> Report:
    """Return a report with the job's `forecast`. The store is only read; the sample goes into a temporary one."""
    report, census = Report("", [step.spec.name for step in job.steps], status="dry run"), _Census()
    planner = job.dry_planner()
    census.count(job, planner, report)
    report.take_counts(planner.tally)
    report.to_extract = census.new + census.changed
    report.forecast = Forecast(census.new, census.changed, report.unchanged + report.moved)
    job.note_passed_over(report, planner)
    if census.sample:
        _measure(job, census, report.forecast)
    return report


def _measure(job: Job, census: _Census, forecast: Forecast) -> None:
    """Extract the beginning of each sampled video, and scale the results up to all that is to be done."""
    spans = {task.identity.id: span for task in census.sample if (span := _span_of(task.source))}
    tasks = [task for task in census.sample if task.identity.id in spans]
    if not tasks:
        log.warning("none of the %d sampled videos can be read, so there is no estimate", len(census.sample))
        return
    # A file's size says more about its length than the mean length does, unless only clips of files are wanted.
    by_count = (census.new + census.changed) / len(census.sample)
    by_length = (
        by_count if census.has_clips else census.file_bytes / sum(t.source.describe().size for t in census.sample)
    )

    with tempfile.TemporaryDirectory() as folder:
        options = replace(job.options, ray=None, part=None, limit=None, replace=False)
        trials = [_beginning_of(task, spans[task.identity.id]) for task in tasks]
        steps = {n: step for n, step in enumerate(job.steps) if any(n in task.missing for task in tasks)}
        trial = Job(Store(folder), trials, [*steps.values()], options, job.shots).run()
        store, rows, size_bytes, work = Store(folder), 0.0, 0.0, 0.0
        # The work is counted in rows like those of the trial.
        for number, step in steps.items():
            feature, sampling = store.with_spec(step.spec), step.spec.sampling
            for task in tasks:
                if number not in task.missing or (found := feature.number_of(task.identity.id)) is None:
                    continue
                start, end = spans[task.identity.id]
                longer = max(1, (end - start) / _TRIAL_SECONDS)
                is_fixed = sampling.kind == "frames" and not step.spec.shots
                made = feature.row_counts[found] * (by_count if is_fixed else by_length * longer)
                work += made
                if step.spec.has_words:
                    # A row of speech is longer than the trial, and the one row of subtitles grows with the video.
                    made = by_count if is_fixed else by_length * math.ceil((end - start) * sampling.value)
                    size_bytes += by_length * longer * sum(map(len, feature[task.identity.id].features))
                rows += made
                size_bytes += made * (2 * feature.dim + _TIME_BYTES) + by_count * _ENTRY_BYTES
    forecast.sampled = len(tasks)
    forecast.hours = round(by_length * sum(end - start for start, end in spans.values()) / 3600, 4)
    forecast.rows, forecast.bytes = round(rows), round(size_bytes)
    forecast.seconds = round(trial.startup_seconds + trial.working_seconds * work / max(trial.rows, 1), 1)


def _span_of(source: Source) -> tuple[float, float] | None:
    """Return the start and end in seconds of what is wanted of a source, or None if it cannot be read."""
    with suppress(Exception), open_media(source) as video:  # a damaged file can make the decoder raise anything
        stated_microseconds = video.container.duration if isinstance(video, Video) else None
        duration = stated_microseconds / 1e6 if stated_microseconds else timeline_of(video).duration
        return source.clip[0], max(source.clip[0], min(source.clip[1], duration))
    return None


def _beginning_of(task: Task, span: tuple[float, float]) -> Source:
    source, (start, end) = copy.copy(task.source), span
    source.given_id, source.metadata, source.stored_as = task.identity.id, None, None
    if end - start > _TRIAL_SECONDS:
        source.clip = start, start + _TRIAL_SECONDS
    return source
