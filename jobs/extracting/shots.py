"""The job that finds the shots of videos, and writes them as a table."""

import codecs
import csv
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from framebank.errors import VideoError
from framebank.jobs.runners.job import Job
from framebank.jobs.runners.options import RunOptions
from framebank.jobs.runners.report import Report
from framebank.options.definition import takes
from framebank.options.extracting import ShotsOptions
from framebank.pipeline.filters.conditions import parse_where
from framebank.pipeline.formats.tables import escape_formula
from framebank.pipeline.outputs import OutputKind, check_output, published_output
from framebank.pipeline.planning.source_filter import MetadataFilter
from framebank.pipeline.planning.stored_videos import StoredVideos
from framebank.pipeline.shots.tables import StoredShots, listed_name, shots_by_video
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.steps.shot_finding import FoundShots, ShotFinding
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.format.entries import Shot
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker.sampling import SAME_LENGTH_SECONDS

log = logging.getLogger("framebank")

_HEADER = "video,shot,start,end"


class ShotTable(NamedTuple):
    videos: dict[str, list[Shot]]
    """Each video's shots in the order of time, by its id."""
    report: Report
    """Its `run` is empty unless a store keeps the shots."""

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON: the report's, with the number of each video's shots."""
        return self.report.as_json() | {"shots": {video: len(shots) for video, shots in self.videos.items()}}


@takes(ShotsOptions)
def shots(options: ShotsOptions) -> ShotTable:
    """Find the shots of every video in `sources`, and write them to `out` as CSV if it is given.

    With a `store`, shots that it has are reused and new ones are kept in it. Without one, the work is kept beside `out`
    until the table is written, so that the same call resumes it. A video that cannot be used is left out of the table,
    is listed in the report, and raises nothing. Lines of an existing table that may have been corrected are kept.
    """
    store = options.store
    path = None if options.out is None else Path(options.out)
    videos = Sources(options.sources, options.frame_folders, False)
    if path:
        check_output(path, _SHOT_TABLE, inputs=[*videos.arguments, options.ids])
    earlier = _EarlierTable(path)
    conditions = parse_where(options.where)
    videos.check_manifests()

    with tempfile.TemporaryDirectory() as temporary:
        work = path.with_name(f".{path.name}.store") if path else Path(temporary)
        wanted_ids = read_ids(options.ids, store or work, videos.all_ids, may_be_empty=True)
        opened = given = Store(store or work, create=True)
        passes_where = MetadataFilter(conditions, opened, videos) if conditions else None
        if is_read_only := bool(opened.all_labels) and not opened.path.is_writable():
            log.warning("%s: is read-only, so the shots that it lacks are not kept", opened.path)
            opened = Store(work, create=True)
        job = Job(
            opened, videos, [ShotFinding()], RunOptions.of(options, device="cpu"), ids=wanted_ids, where=passes_where
        )
        report = job.run()
        listed = sorted(_listed_videos(job, given), key=lambda video: video.id)
        found = {video.id: earlier.shots_for(video) for video in listed}
        if path:
            _write(path, dict(sorted((earlier.other_videos(found, given) | found).items())))
        earlier.warn()
        if is_read_only or not store:
            shutil.rmtree(work)
            report.run = ""
    return ShotTable(found, report)


class _VideoShots(NamedTuple):
    """One of a job's videos."""

    id: str
    shots: list[Shot]
    """The shots that are stored with the video's rows, or else those that were found."""
    found: list[list[Shot]]
    """The shots that the detector found, in each version of the file."""
    changed_ns: int
    """When its file last changed, if that is known."""
    replaced_ns: int
    """When the store found other content in its file, if it ever has."""


class _EarlierTable:
    """The table that is about to be replaced. Nothing but this file may hold the user's corrections."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._kept, self._replaced = path, list[str](), list[str]()
        self._videos, self._written_ns = dict[str, list[Shot]](), 0
        if path and path.is_file() and path.stat().st_size:
            self._videos, self._written_ns = shots_by_video(path), path.stat().st_mtime_ns

    def shots_for(self, video: _VideoShots) -> list[Shot]:
        """Return the table's shots of a video if they were edited for the file as it is, or else `video.shots`."""
        lines = self._videos.get(listed_name(video.id))
        if not lines or any(_are_alike(lines, shots) for shots in (video.shots, *video.found)):
            return video.shots
        # Copying makes a file newer too, so the lines are replaced only if its length or content has changed as well.
        fits = abs(max(shot.end for shot in lines) - video.shots[-1].end) <= SAME_LENGTH_SECONDS
        is_outdated = video.changed_ns > self._written_ns and (not fits or video.replaced_ns > self._written_ns)
        (self._replaced if is_outdated else self._kept).append(video.id)
        return video.shots if is_outdated else lines

    def other_videos(self, videos: Iterable[str], store: Store) -> dict[str, list[Shot]]:
        """Return the lines of the videos that are not among these, unless the store has them too."""
        names, found = set(map(listed_name, videos)), FoundShots(store)
        others = {
            name: lines
            for name, lines in self._videos.items()
            if name not in names
            and not any(_are_alike(lines, shots) for shots in (*_stored(store, name), *found.by_any_version(name)))
        }
        self._kept += others
        return others

    def warn(self) -> None:
        if self._kept:
            advice = "Delete those that you want found again"
            log.warning(
                "%s: kept its lines of %s, which may be corrections. %s", self._path, some_of(self._kept), advice
            )
        if self._replaced:
            log.warning("%s: replaced its lines of %s, whose files have changed", self._path, some_of(self._replaced))


def _listed_videos(job: Job, given: Store) -> Iterator[_VideoShots]:
    """Yield each of the job's videos that did not fail, once. `given` is the user's store, which may hold others."""
    found, seen = FoundShots(job.store), set[str]()
    in_job, in_given = (StoredVideos(store.extracted_features) for store in (job.store, given))
    for source in job.selected_sources():
        with suppress(VideoError, OSError):
            if (known := in_job.recognise(source)) and known.identity.id not in seen:
                video, stored = known.identity.id, in_given.recognise(source)
                is_current = (
                    stored and not found.has_failed(video, source.path) and Content(source).is_same_as(stored.state)
                )
                shots = next(_stored(given, stored.identity.id), None) if stored and is_current else None
                changed_ns = os.stat(source.path).st_mtime_ns if os.path.isfile(source.path) else 0
                yield _VideoShots(
                    video,
                    shots or found.of(video, source.path),
                    found.by_any_version(video),
                    changed_ns,
                    _replaced_ns(given, video),
                )
                seen.add(video)


def _replaced_ns(store: Store, video: str) -> int:
    """Return the generation of a video's found shots, if they are not its first."""
    feature = store.with_spec(ShotFinding.spec)
    if (number := feature.number_of(video)) is None:
        return 0
    record = feature.entries[feature.first_entries[number]]
    return int(record["generation"]) if record["generation"] != record["claimed"] else 0


def _stored(store: Store, video: str) -> Iterator[list[Shot]]:
    """Yield the shots in which each feature has sampled a video, those of the newest rows first."""
    numbers = {f: n for f in store.features if f.spec.shots and (n := f.number_of(video)) is not None}
    for feature in sorted(numbers, key=lambda feature: -feature.generations[numbers[feature]]):
        yield StoredShots(feature).of(video, "")


def _are_alike(shots: list[Shot], others: list[Shot]) -> bool:
    return [_rounded(shot) for shot in sorted(shots)] == [_rounded(shot) for shot in sorted(others)]


def _rounded(shot: Shot) -> Shot:
    return Shot(round(shot.start, 6), round(shot.end, 6), shot.id)


def _is_shot_table(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).removeprefix(codecs.BOM_UTF8).strip() == _HEADER.encode()


_SHOT_TABLE = OutputKind("a table of shots", _is_shot_table, suffixes=(".csv",))


def _write(path: Path, videos: dict[str, list[Shot]]) -> None:
    with published_output(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        file.write(f"{_HEADER}\r\n")
        rows = ((video, *_rounded(shot)) for video in videos for shot in videos[video])
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
            (escape_formula(video), escape_formula(shot), start, end) for video, start, end, shot in rows
        )
