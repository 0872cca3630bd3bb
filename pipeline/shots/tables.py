"""Shot boundaries, from one table or from a folder with a table per video, as V3C and PySceneDetect write them."""

import functools
import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from framebank.errors import FramebankError, VideoError
from framebank.pipeline.formats.headings import SHOT, VIDEO, Columns
from framebank.pipeline.formats.table_spans import SpanReader
from framebank.pipeline.formats.tables import escape_formula, read_table
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.format.entries import Shot
from framebank.pipeline.store.id_lists import id_problem
from framebank.spelling import option

log = logging.getLogger("framebank")

AUTO = "auto"
"""Stands in place of a path for the shots that framebank finds itself."""

_SHOT = {"shot": (*SHOT, "id")}
_VIDEO = {"video": (*VIDEO, "file", "filename", "id", "path", "videopath", "filepath")}
_PER_VIDEO_SUFFIXES = (".tsv", ".csv")
_SCENEDETECT_ENDING = "-Scenes"
_NUMBERING = re.compile(r"(?i)(scene|shot)[ _]?(number|no\.?)")


def qualified_shot_id(video: str, name: str | int) -> str:
    """Return the id of a shot whose name or number counts only within its video."""
    return f"shot{video}_{name}"


class NoShots(VideoError):
    """A table says nothing about a video."""


class Shots(Protocol):
    """Anything that knows the shots of videos: a user's tables, or a stored feature."""

    def of(self, video: str, source: str) -> list[Shot]:
        """Return the shots of the video with this id and path in the order of time, or raise VideoError."""


class StoredShots:
    """The shots that a feature's rows were sampled in."""

    def __init__(self, feature: Feature) -> None:
        self._feature = feature

    def of(self, video: str, source: str) -> list[Shot]:
        units = (unit for block in self._feature.blocks([video]) for unit in block)
        return [Shot(float(rows.start[0]), float(rows.end[-1]), shot) for shot, _, rows in units]


class ShotList:
    """The shots of each video, under ids that no other video's shots have.

    `stored` are the features of the store. A shot that one of them holds keeps its id, so its rows stay valid.
    """

    def __init__(self, path: Path, stored: Iterable[Feature] = ()) -> None:
        self.path = path
        self._features = [feature for feature in stored if feature.spec.shots]
        self._files: dict[str, Path] = {}
        self._shots: dict[str, list[Shot]] = {}
        self._unused_columns: set[str] = set()
        self._used, self._lacks_some = set[str](), False
        if path.is_dir():
            self._files = _tables_in(path)
        else:
            only_video = path.stem.removesuffix(_SCENEDETECT_ENDING)
            self._shots = _read_shots(path, _VIDEO | _SHOT, only_video, self._warn_of_columns)
            if only_video != path.stem and self._shots.keys() == {_key(only_video)}:
                self._files, self._shots = {_key(only_video): path, _key(path.stem): path}, {}
        if not self._files and not self._shots:
            raise FramebankError(f"{path}: holds no shots")

    def of(self, video: str, source: str) -> list[Shot]:
        """Return the shots of a video in the order of time."""
        folder, _, stem = video.rpartition("/")
        names = [video, video + os.path.splitext(source)[1], escape_formula(video)]
        if folder.rpartition("/")[2] == stem:  # V3C keeps 00031.mp4 in a folder 00031
            names.append(stem)
        for name in names:
            try:
                shots = self._listed(name)
            except FramebankError as error:
                raise VideoError(str(error)) from error
            if shots:
                self._used.add(_key(name))
                return sorted(shot._replace(id=self._unique_id(shot.id, name, video)) for shot in shots)
        self._lacks_some = True
        raise NoShots(f"{self.path} has no shots for the video {video!r}; add them, or give {option('shots', 'auto')}")

    def is_older_than(self, source: str) -> bool:
        """Tell whether this is one table, which was last written before a video's local file was."""
        return self.path.is_file() and os.path.isfile(source) and os.path.getmtime(source) > self.path.stat().st_mtime

    def warn_of_unknown_videos(self) -> None:
        """If some video had no shots, name the table's videos that are in neither job nor store: likely typos."""
        unused = self._shots.keys() - self._used if self._lacks_some else ()
        if unknown := [name for name in unused if not any(name in feature for feature in self._features)]:
            log.warning("%s: no video of the job or the store has %s", self.path, some_of(unknown))

    def _listed(self, name: str) -> list[Shot]:
        file = self._files.get(_key(name))
        return (_read_shots(file, _SHOT, name, self._warn_of_columns) if file else self._shots).get(_key(name), [])

    def _warn_of_columns(self, path: Path, headings: Iterable[str]) -> None:
        if unused := [heading for heading in headings if heading not in self._unused_columns]:
            self._unused_columns.update(unused)
            log.warning("%s: shots have no columns, so these are not kept: %s", path, ", ".join(map(repr, unused)))

    def _unique_id(self, shot: str, listed_as: str, video: str) -> str:
        """Return a shot's id as it is stored, or else with its video's id added if another video uses the same."""
        if shot.startswith(qualified_shot_id(listed_as, "")):
            return shot
        qualified = qualified_shot_id(video, shot)
        for name in (shot, qualified):
            if video in self._stored_videos.get(name, ()):
                return name
        return qualified if self._uses[shot] > 1 or shot in self._stored_videos else shot

    @functools.cached_property
    def _uses(self) -> Counter[str]:
        """How many videos have a shot with each id. It is computed only for tables that name their shots."""
        uses = Counter(shot.id for shots in self._shots.values() for shot in shots)
        for name in {file: name for name, file in self._files.items()}.values():
            with suppress(FramebankError):  # a bad table fails its video alone
                uses.update(shot.id for shot in self._listed(name))
        return uses

    @functools.cached_property
    def _stored_videos(self) -> dict[str, set[str]]:
        """The videos that have a stored shot with each id."""
        videos = defaultdict(set)
        for block in (block for feature in self._features for block in feature.blocks()):
            for shot, video in zip(block.ids, block.videos, strict=True):
                videos[shot].add(video)
        return dict(videos)


def shots_by_video(path: Path) -> dict[str, list[Shot]]:
    """Read a table that `framebank shots` has written, keyed by each video's `listed_name`."""
    return _read_shots(path, _VIDEO | _SHOT, "", lambda *_: None)


def listed_name(video: str) -> str:
    """Return the key under which `shots_by_video` has a video's shots."""
    return _key(escape_formula(video))


def _key(video: str) -> str:
    """Normalise a video's id for matching it with a table's.

    Windows writes backslashes, macOS decomposes accents, and a table's cells lose the spaces around them.
    """
    return unicodedata.normalize("NFC", video.replace("\\", "/").strip())


def _tables_in(folder: Path) -> dict[str, Path]:
    """Find the table of each video, by the video's id. `x.csv` goes before `x-Scenes.csv`."""
    tables = {_key(os.path.splitext(file.relative_to(folder))[0]): file for file in _table_files(folder)}
    return {name.removesuffix(_SCENEDETECT_ENDING): file for name, file in tables.items()} | tables


def _table_files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names if name.lower().endswith(_PER_VIDEO_SUFFIXES))


def _read_shots(
    path: Path, columns: Columns, only_video: str, on_other_columns: Callable[[Path, Iterable[str]], None]
) -> dict[str, list[Shot]]:
    """Read a table's shots by video. Those of a table with no video column belong to `only_video`."""
    shots: dict[str, dict[str, Shot]] = defaultdict(dict)
    # A shot that lacks a start or an end is refused below, so a time column that goes unused needs no warning.
    spans = SpanReader(log.debug)
    for record in read_table(path, columns, [], with_times=True, with_others=True):
        if not shots:
            others = (heading for heading in record.others if heading not in record.times)
            on_other_columns(path, (heading for heading in others if not _NUMBERING.fullmatch(heading.strip())))
        video = record.required("video") if "video" in record.values else only_video
        start, end = spans.read(record)
        if start is None or end is None or end < start:
            raise record.error("a shot needs a start, and an end that is not before it")
        name, earlier = record.text("shot"), shots[_key(video)]
        if not name or name.isdigit():
            name = qualified_shot_id(video, name or len(earlier) + 1)
        if problem := f"the shot id {name!r} is used twice" if name in earlier else id_problem(name):
            raise record.error(problem)
        earlier[name] = Shot(start, end, name)
    return {video: list(by_id.values()) for video, by_id in shots.items()}
