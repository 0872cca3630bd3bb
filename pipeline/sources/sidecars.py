"""Finding the subtitle files beside videos, without a listing for each video."""

import bisect
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import NamedTuple

from framebank.errors import VideoError, cause_of
from framebank.pipeline.remote.network import in_parallel
from framebank.pipeline.sources.archives.member import ArchiveMember
from framebank.pipeline.sources.archives.scanning import contents_of
from framebank.pipeline.sources.bucket_file import LAST_CHARACTER, BucketFile
from framebank.pipeline.sources.finding.video_names import IMAGE_SUFFIXES, is_video_by_name
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.local import LocalFile
from framebank.pipeline.sources.source import Source
from framebank.pipeline.sources.subtitle_names import READ_SUFFIXES, SUBTITLE_SUFFIXES, Tags, tags_in
from framebank.pipeline.store.format.entries import digest

_SEPARATORS = " -._"
_KEPT_NAMES = 4_000_000
_LISTINGS_AT_ONCE = 32
_FIELD = re.compile(r"[a-z_][a-z0-9_-]*").fullmatch


class Sidecar(NamedTuple):
    """A subtitle file of a video."""

    file: Source
    ending: str
    """What its name has after the video's, without a first dot: `en.srt`, `_en.srt`, `mp4.srt`. It names the track."""
    tags: Tags

    @property
    def can_be_read(self) -> bool:
        return f".{self.ending}".lower().endswith(READ_SUFFIXES)


class Sidecars(NamedTuple):
    """The subtitle files of a video."""

    files: tuple[Sidecar, ...] = ()
    digest: int = 0
    """It changes when one of them is edited, added, renamed or deleted, and is 0 if there are none."""
    doubt: str = ""
    """Why there may be others, if there may."""


class _Listing(NamedTuple):
    """A folder's files, or at least those that begin like one video."""

    paths: list[str]
    """Sorted. It may be empty if none is a subtitle file."""
    file_at: Callable[[str], Source] = LocalFile
    doubt: str = ""

    @classmethod
    def of(cls, files: Iterable[Source]) -> "_Listing":
        by_path = {file.path: file for file in files}
        if not any(map(_is_subtitle, by_path)):
            return cls([])
        return cls(sorted(by_path), {path: file for path, file in by_path.items() if _is_subtitle(path)}.__getitem__)

    def beginning_with(self, start: str) -> list[str]:
        first = bisect.bisect_left(self.paths, start)
        return self.paths[first : bisect.bisect_left(self.paths, start + LAST_CHARACTER, first)]


class SidecarFinder:
    """Finds the sidecars of one job's videos. It lists a folder once, and nothing beside a web URL."""

    def __init__(self) -> None:
        from cachetools import LRUCache  # which a host that runs only scripts/gpu.sh may lack

        self._listings: MutableMapping[str, _Listing] = LRUCache(
            _KEPT_NAMES, lambda listing: min(len(listing.paths) + 1, _KEPT_NAMES // 2)
        )
        self._met_folders: set[str] = set()

    def list_ahead(self, videos: Iterable[Source]) -> None:
        """List side by side what `of` will need of buckets."""
        unlisted: dict[str, dict[str, BucketFile]] = {}
        for video in videos:
            if isinstance(video, BucketFile) and not self._known(video):
                unlisted.setdefault(_folder_of(video.path), {})[video.path] = video
        wanted = []
        for folder, by_path in unlisted.items():
            video = next(iter(by_path.values()))
            # One video is not worth the listing of a folder that may hold millions.
            is_alone = len(by_path) == 1 and folder not in self._met_folders
            wanted.append((video, _stem_of(video.path) if is_alone else folder))
            self._met_folders.add(folder)
        listings = in_parallel(lambda pair: _listed(*pair), wanted, _LISTINGS_AT_ONCE)
        self._listings.update(zip((start for _, start in wanted), listings, strict=True))

    def of(self, video: Source) -> Sidecars:
        video = video.underlying()
        if isinstance(video, ArchiveMember):
            return _in_archive(video)
        if isinstance(video, FrameFolder) or type(video).siblings is Source.siblings:
            return Sidecars()
        if (listing := self._known(video)) is None:
            folder = _folder_of(video.path)
            listing = self._listings[folder] = _listed(video, folder)
        return _sidecars(listing, _endings(video.path, listing) if listing.paths else {})

    def _known(self, video: Source) -> _Listing | None:
        if isinstance(video, BucketFile):
            stem = _stem_of(video.path)
            if video.page and (objects := video.page.beginning_with([stem + mark for mark in _SEPARATORS])) is not None:
                return _Listing.of(BucketFile.listed(info, 0) for info in objects)
            if stem in self._listings:
                return self._listings[stem]
        return self._listings.get(_folder_of(video.path))


def _listed(video: Source, start: str) -> _Listing:
    """List the files in a video's folder whose paths begin with `start`."""
    try:
        if isinstance(video, LocalFile):  # a rerun spends its time here
            paths = [start + name for name in os.listdir(start)]
            return _Listing(sorted(paths) if any(map(_is_subtitle, paths)) else [])
        return _Listing.of(video.with_path(f"{start}*").siblings())
    except (OSError, VideoError) as error:
        return _Listing([], doubt=f"{_folder_of(video.path)} cannot be listed ({cause_of(error)})")


def _in_archive(video: ArchiveMember) -> Sidecars:
    try:
        contents = contents_of(video.archive, info := video.archive.describe())
    except (OSError, VideoError) as error:
        return Sidecars(doubt=f"{video.archive.path}: {cause_of(error)}")
    name = video.file_name()
    listing = _Listing(
        contents.by_folder.get(name.rpartition("/")[0], []),
        lambda member: ArchiveMember.of(video.archive, member, (contents.members[member], info)),
        f"{video.archive.path}: {contents.damage}" if contents.damage else "",
    )
    endings = _endings(name, listing, takes_fields=True)
    # In a WebDataset, `k.video.mp4` and `k.en.srt` are fields of the sample `k`.
    key, _, field = _stem_of(name).rpartition(".")
    if key and _FIELD(field) and not any(_owns(path, key, name) for path in listing.beginning_with(f"{key}.")):
        endings = _endings(key + name[name.rfind(".") :], listing, takes_fields=True) | endings
    return _sidecars(listing, dict(sorted(endings.items())))


def _endings(video: str, listing: _Listing, takes_fields: bool = False) -> dict[str, tuple[str, Tags]]:
    """Return the paths of a video's sidecars, with endings and tags. With `takes_fields`, `x.any.srt` is one."""
    if video.lower().endswith(IMAGE_SUFFIXES):  # such as the thumbnail `x.jpg` beside `x.mp4`
        return {}
    stem = _stem_of(video)
    near = [path for mark in _SEPARATORS for path in listing.beginning_with(stem + mark)]
    endings = {}
    for path in filter(_is_subtitle, near):
        at = len(video) if path.startswith(f"{video}.") else len(stem)
        if (tags := _tags_of(path[at:], takes_fields)) and not _is_anothers(path, at, video, listing):
            endings[path] = path[len(stem) :].removeprefix("."), tags
    return endings


@functools.lru_cache(4096)
def _tags_of(rest: str, takes_fields: bool) -> Tags | None:
    """Return the tags in what follows a video's name, or None if that may be the rest of another's name."""
    words = rest.rpartition(".")[0]
    tags, first = tags_in(words), words[1:].partition(".")[0]
    is_field = takes_fields and _FIELD(first) and not is_video_by_name(f".{first}")
    is_taken = (tags.begins_known or is_field) if rest[0] == "." else tags.are_all_known and words.strip(_SEPARATORS)
    return tags if is_taken and "/" not in rest else None


def _is_anothers(path: str, at: int, video: str, listing: _Listing) -> bool:
    """Tell whether more of a sidecar's path than its first `at` characters is the stem of a video, as of `x_de.mp4`."""
    stems = (path[:end] for end in range(at + 1, path.rfind(".") + 1) if path[end] in _SEPARATORS)
    return any(_owns(other, stem, video) for stem in stems for other in listing.beginning_with(f"{stem}."))


def _owns(path: str, stem: str, video: str) -> bool:
    """Tell whether a file has this stem, and is a video or else of the same kind as `video`, which may be sound."""
    suffix = path[len(stem) :]
    return suffix.count(".") == 1 and (is_video_by_name(suffix) or video.lower().endswith(suffix.lower()))


def _sidecars(listing: _Listing, endings: dict[str, tuple[str, Tags]]) -> Sidecars:
    if not endings:
        return Sidecars(doubt=listing.doubt)
    files = tuple(Sidecar(listing.file_at(path), *ending) for path, ending in endings.items())
    # Paths are left out, so that a collection can move.
    return Sidecars(files, digest("\0".join(_states(files))) or 1, listing.doubt)


def _states(sidecars: Iterable[Sidecar]) -> Iterator[str]:
    for file, ending, _ in sidecars:
        try:
            size, mtime_ns, _ = file.describe()
        except (OSError, VideoError):  # the worker meets the cause too, and names it
            size = mtime_ns = -1
        yield f"{ending}\0{size}\0{mtime_ns}"


def _is_subtitle(path: str) -> bool:
    return path[-6:].lower().endswith(SUBTITLE_SUFFIXES)


def _folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _stem_of(path: str) -> str:
    dot = path.rfind(".")
    return path[:dot] if dot > path.rfind("/") + 1 else path
