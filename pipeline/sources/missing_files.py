"""Telling the stored videos whose files were deleted from those on a disk that is not mounted.

A file is *gone* if it is known not to exist, and a *witness* shows that its disk is there: another stored video's file
that exists below the nearest folder that is left, on the same device. Two sites can keep other files under one path, so
a video that `copy` has brought needs a witness from the same store, with its very size and time stamp.
docs/internals.md has the rule, "Missing files".
"""

import bisect
import functools
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from framebank.arguments import StrPath
from framebank.errors import UsageError, VideoError
from framebank.pipeline.remote.urls import without_query, without_secrets
from framebank.pipeline.sources.absence import Faults, faults_of, holder_of, is_absence, server_of
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.store.feature import Feature, first_of
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of, newest_places
from framebank.spelling import option

_NAMED_DOUBTS = 10
_WITNESSES_AT_ONCE = 16


@dataclass
class MissingFiles:
    """The stored videos whose files were not found."""

    gone: list[str] = field(default_factory=list)
    """The sorted ids of the videos whose files are surely deleted."""
    doubtful: dict[str, list[str]] = field(default_factory=dict)
    """By the folder or prefix that may merely be out of reach, the sorted ids of the others."""
    causes: dict[str, str] = field(default_factory=dict)
    """For those folders of `doubtful` that gave an error, the error."""
    elsewhere: list[str] = field(default_factory=list)
    """The ids of copied videos whose site's disk is not here. That site follows its deletions, and sends them."""
    paths: dict[str, str] = field(default_factory=dict)
    """By id, for the gone and the doubtful, where the file was."""

    def doubt_about(self, folder: str) -> str:
        """Say why the files in one of the `doubtful` folders are not taken for deleted, and what to do."""
        if folder in self.causes:
            return f"{folder}: cannot be read ({self.causes[folder]})"
        sign = "its disk is mounted" if os.path.isabs(folder) else "this is the right server"
        remedy = option("deleted", shlex.quote(folder) if option("deleted").startswith("-") else folder)
        return f"{folder}: no stored file there shows that {sign}. If it is gone for good, add {remedy}"

    def doubts(self) -> list[str]:
        """Return a line for the user about each of the first `doubtful` folders."""
        lines = [
            f"not sure of {counted(len(ids), 'video')} ({first_of(ids, len(ids))}) in {self.doubt_about(folder)}"
            for folder, ids in itertools.islice(self.doubtful.items(), _NAMED_DOUBTS)
        ]
        more = len(self.doubtful) - len(lines)
        lines += [f"and likewise in {counted(more, 'more folder')}"] * bool(more)
        if count := len(self.elsewhere):
            videos = f"{counted(count, 'video')} ({first_of(self.elsewhere, count)})"
            lines.append(f"passed over {videos} that came from another store, whose files are not here")
        return lines


def missing_files(
    store: Store, videos: Iterable[str] | None = None, deleted: StrPath | Iterable[StrPath] | None = ()
) -> MissingFiles:
    """Look for the files of these videos, or of all. The files that do not exist below a `deleted` folder are gone."""
    given = [deleted] if isinstance(deleted, str | os.PathLike) else deleted or ()
    gone_for_good = tuple(_as_prefix(os.fspath(folder)) for folder in given)
    try:
        places = _Places(store)
        chosen = places.all if videos is None else places.of(videos)
        paths = places.paths(chosen)
        faults = faults_of(dict.fromkeys(paths))
        numbers = [n for n, path in enumerate(paths) if path in faults] if faults else []
        ids = places.ids(chosen[numbers])
        site_of = dict(zip(ids, places.field("site", chosen[numbers]).tolist(), strict=True))
        missing = MissingFiles(paths=dict(sorted(zip(ids, (paths[n] for n in numbers), strict=True))))
        witnesses_at = functools.cache(functools.partial(_Witnesses, places, faults))
        for video, path in missing.paths.items():
            witnesses = witnesses_at(site_of[video])
            file = _outer_path(path)
            if not is_absence(fault := faults[path]):
                folder = _folder_of(file) if os.path.isabs(file) else server_of(file)
                missing.causes.setdefault(folder, getattr(fault, "strerror", None) or str(fault))
            elif f"{file}/".startswith(gone_for_good) or not (folder := witnesses.doubt_about(path, file, video)):
                missing.gone.append(video)
                continue
            elif site_of[video]:
                missing.elsewhere.append(video)
                continue
            missing.doubtful.setdefault(folder, []).append(video)
    except FileNotFoundError:  # a compaction has replaced a shard
        store.refresh()
        return missing_files(store, videos, gone_for_good)
    return missing


class _Places:
    """For each stored video with a file, numbered from 0, the newest entry of any feature that says where it is."""

    def __init__(self, store: Store) -> None:
        self._features = store.extracted_features
        of_each, nothing = newest_places(self._features), np.zeros(0, np.int64)
        self._numbers = np.concatenate([nothing, *of_each])
        self._which = np.arange(len(of_each)).repeat(list(map(len, of_each)))
        digests = (feature.id_digests()[numbers] for feature, numbers in zip(self._features, of_each, strict=True))
        self._id_digests = np.concatenate([nothing, *digests])
        self.all = np.arange(len(self._numbers))

    def of(self, videos: Iterable[str]) -> np.ndarray:
        return np.flatnonzero(np.isin(self._id_digests, digests_of(videos)))

    def paths(self, chosen: np.ndarray) -> list[str]:
        found = (f.texts_at("sources", f.catalogue.locations[numbers]) for f, numbers in self._by_feature(chosen))
        return list(itertools.chain.from_iterable(found))

    def field(self, name: str, chosen: np.ndarray) -> np.ndarray:
        found = (f.entries[name][f.catalogue.locations[numbers]] for f, numbers in self._by_feature(chosen))
        return np.concatenate([self.all[:0], *found])

    def ids(self, chosen: np.ndarray) -> list[str]:
        ids = [video for feature, numbers in self._by_feature(chosen) for video in feature.ids_of(numbers)]
        if None in ids:
            raise FileNotFoundError
        return list(filter(None, ids))

    def _by_feature(self, chosen: np.ndarray) -> Iterator[tuple[Feature, np.ndarray]]:
        for which, feature in enumerate(self._features):
            yield feature, self._numbers[chosen[self._which[chosen] == which]]


class _Witnesses:
    """Looks for the stored files that show a folder to be on a disk that is there."""

    def __init__(self, places: _Places, faults: Faults, site: int) -> None:
        self._places, self._faults, self._site = places, faults, site
        self._has_witness = functools.cache(self._find_witness)
        self._nearest = functools.cache(_nearest_folders)
        self._device = functools.cache(_device_of)
        self._exists = functools.cache(lambda path: not faults_of([path]))

    def doubt_about(self, path: str, file: str, video: str) -> str:
        """Return the folder that may be out of reach, or nothing if the absent file at `path` is surely deleted."""
        if (
            path.startswith(f"{file}::") and not self._site and self._exists(file)
        ):  # the archive is there, and lacks the member
            return ""
        top, folder = _source_folder(file, video), _folder_of(file)
        if not os.path.isabs(file):
            return "" if self._has_witness(top) else top
        if os.path.islink(file):
            return folder
        nearest, vanished = self._nearest(folder)
        if vanished and (os.path.islink(vanished) or len(nearest) < len(top)):
            return vanished
        return "" if self._has_witness(nearest) else nearest

    @functools.cached_property
    def _of_site(self) -> np.ndarray:
        return np.flatnonzero(self._places.field("site", self._places.all) == self._site)

    @functools.cached_property
    def _paths(self) -> list[str]:
        return sorted(itertools.filterfalse(self._faults.__contains__, self._places.paths(self._of_site)))

    @functools.cached_property
    def _stored_files(self) -> set[tuple[str, int, int]]:
        sizes, times = (self._places.field(name, self._of_site).tolist() for name in ("size", "mtime_ns"))
        return set(zip(self._places.paths(self._of_site), sizes, times, strict=True))

    def _is_sites_file(self, path: str) -> bool:
        with suppress(OSError, VideoError):
            return not self._site or (path, *source_at(path).describe()[:2]) in self._stored_files
        return False

    def _find_witness(self, folder: str) -> bool:
        prefix = folder.rstrip("/")
        # "0" is the character after the slash.
        first, stop = (bisect.bisect_left(self._paths, prefix + end) for end in "/0")
        below: Iterator[str] = map(self._paths.__getitem__, range(first, stop))
        if os.path.isabs(folder):
            device = self._device(folder)
            below = (path for path in below if self._device(_folder_of(_outer_path(path))) == device)
        while some := set(itertools.islice(below, _WITNESSES_AT_ONCE)):
            if any(map(self._is_sites_file, some - faults_of(some).keys())):
                return True
        return False


def _outer_path(path: str) -> str:
    """Return the path of the archive that a video is in, or the pattern of its frames, or else the path itself."""
    if "::" not in path:
        return path
    holder = holder_of(source_at(path))
    return holder.pattern.path if isinstance(holder, FrameFolder) else holder.path


def _folder_of(file: str) -> str:
    return without_query(file).rpartition("/")[0] or "/"


def _source_folder(file: str, video: str) -> str:
    """Return the folder that a video was extracted from, which is its path less its id, or else the file's folder."""
    before, name, after = without_query(file).rpartition("/" + re.sub(r"~[0-9a-f]{8}$", "", video))
    # A series of frames has the id of its folder.
    is_named_by_path = name and re.fullmatch(r"(\.[^./]*)?|/[^/]*\*[^/]*", after)
    return (before or "/") if is_named_by_path and not before.endswith(":/") else _folder_of(file)


def _nearest_folders(folder: str) -> tuple[str, str]:
    """Return the nearest folder that exists, from this one upwards, and the one below it that does not, if any."""
    vanished = ""
    while not os.path.isdir(folder) and folder != "/":
        folder, vanished = _folder_of(folder), folder
    return folder, vanished


def _device_of(folder: str) -> int | None:
    """Return a folder's device. A file's own would not do, since on an overlay it is that of its layer."""
    try:
        return os.stat(folder).st_dev
    except OSError:
        return None


def _as_prefix(folder: str) -> str:
    if not folder.strip():
        raise UsageError(f"{option('deleted')} is empty; give the folder that is gone for good")
    return (without_secrets(folder) if "://" in folder else os.path.abspath(folder)).rstrip("/") + "/"
