"""Turning a user's files, folders, globs, manifests, archives and URLs into one stream of sources."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

from framebank.arguments import StrPath
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.formats.table_files import TABLE_SUFFIXES
from framebank.pipeline.formats.tables import NoHeader
from framebank.pipeline.limits import MAX_FPS
from framebank.pipeline.remote.copies import local_copy
from framebank.pipeline.remote.urls import is_url, without_secrets
from framebank.pipeline.sources.archives.scanning import scanned_ahead
from framebank.pipeline.sources.bucket_file import BucketFile
from framebank.pipeline.sources.finding.braces import expand_braces
from framebank.pipeline.sources.finding.in_bucket import BucketFinder, bucket_files, check_bucket_argument, names_object
from framebank.pipeline.sources.finding.manifests import read_manifest
from framebank.pipeline.sources.finding.on_disk import DiskFinder, glob_on_disk
from framebank.pipeline.sources.finding.passed_over import PassedOver, passed_over_summary
from framebank.pipeline.sources.finding.unpacking import Unpacker
from framebank.pipeline.sources.finding.video_names import (
    IMAGE_SUFFIXES,
    SOUND_SUFFIXES,
    has_suffix,
    image_options,
    mp4_first,
    sound_options,
)
from framebank.pipeline.sources.kinds import inner_source_at, kind_of, source_at
from framebank.pipeline.sources.local import LocalFile
from framebank.pipeline.sources.remote_file import WebFile
from framebank.pipeline.sources.source import Source
from framebank.spelling import option

log = logging.getLogger("framebank")

_ROWS_CHECKED_AHEAD = 1000
_MAX_WARNINGS = 100


class Sources:
    """The videos that some arguments name. Each argument is checked at once; videos are found as they are asked for.

    With `frame_folders`, a rate in frames a second, each series of numbered images is a video. With `images`, each
    other image is an item too.
    """

    def __init__(
        self, arguments: StrPath | Iterable[StrPath], frame_folders: float | None = None, images: bool = False
    ) -> None:
        if frame_folders is not None and not 0 < frame_folders <= MAX_FPS:
            raise UsageError(
                f"{option('frame_folders')} takes frames a second, above 0 and up to {MAX_FPS}, not {frame_folders}"
            )
        arguments = [arguments] if isinstance(arguments, str | os.PathLike) else arguments
        self.arguments = [os.path.expanduser(argument) for argument in arguments]
        self.frame_folders, self.images = frame_folders, images
        self.passed_over = PassedOver()
        """The files that the latest iteration did not take for videos."""
        self.takes_sound = False
        """Whether the sound files that are found are taken."""
        self._warnings: set[str] = set()
        self._has_lines = False
        for argument in self.arguments:
            first, *others = expand_braces(argument)
            # A request for each of a pattern's shards would be slow. One that is missing fails by name.
            for location in [first] if is_url(first) else [first, *others]:
                self._check(location)

    def __iter__(self) -> Iterator[Source]:
        self.passed_over = PassedOver()
        unpacker = Unpacker(self.passed_over, self.frame_folders, self.images, self._warn_once)
        unpacker.chooser.takes_sound = self.takes_sound
        return itertools.chain.from_iterable(self._groups(unpacker))

    def narrowed_to(self, argument: str) -> "Sources":
        """Return the videos of one argument, with the same options."""
        narrowed = Sources(argument, self.frame_folders, self.images)
        narrowed.takes_sound = self.takes_sound
        return narrowed

    def all_ids(self) -> Iterator[str]:
        """Yield every id that one of the videos may get."""
        return (name for source in self for name in source.ids())

    def require_any(self) -> None:
        """Raise if there is no video, unless every argument is a manifest without rows, as on a quiet day."""
        if next(iter(self), None) is None:
            if self.arguments and all(map(_names_manifests, self.arguments)) and not self._has_lines:
                return
            counts = self.passed_over.by_extension
            hint = "" if counts.keys().isdisjoint(IMAGE_SUFFIXES) else f". {image_options()}"
            hint += "" if counts.keys().isdisjoint(SOUND_SUFFIXES) else f". {sound_options()}"
            arguments = ", ".join(map(without_secrets, self.arguments))
            raise FramebankError(f"{arguments}: no videos found{passed_over_summary(counts)}{hint}")

    def check_manifests(self) -> None:
        """Read the top of each manifest, so that a heading that is unclear stops the job before any work."""
        for argument in filter(_names_manifests, self.arguments):
            for manifest in self._manifests(argument):
                list(itertools.islice(self._lines(manifest), _ROWS_CHECKED_AHEAD))

    def _check(self, argument: str) -> None:
        if inner := inner_source_at(argument):
            if inner.is_gone():
                raise FramebankError(f"{inner.path}: no such file")
        elif (kind := kind_of(argument)) is BucketFile:
            check_bucket_argument(argument)
        elif kind is not LocalFile:
            kind.check(argument)
        elif not os.path.lexists(argument) and not any(glob_on_disk(argument, self.passed_over)):
            raise FramebankError(f"{argument}: no such file or folder")

    def _groups(self, unpacker: Unpacker) -> Iterator[Iterable[Source]]:
        for are_files, arguments in itertools.groupby(self.arguments, _names_one_file):
            if are_files:
                files = sorted(arguments, key=lambda path: (has_suffix(path, SOUND_SUFFIXES), mp4_first(path)))
                yield unpacker.named(map(source_at, files))
                continue
            for argument in arguments:
                yield from self._groups_of(argument, unpacker)

    def _groups_of(self, argument: str, unpacker: Unpacker) -> Iterator[Iterable[Source]]:
        kind, shards = kind_of(argument), expand_braces(argument)
        if len(shards) > 1 and not any(wildcard in argument for wildcard in "*["):
            yield unpacker.named(map(source_at, shards))
        elif shards != [argument]:
            yield from (group for shard in shards for group in self._groups_of(shard, unpacker))
        elif _names_manifests(argument):
            yield from (unpacker.lines(self._lines(manifest)) for manifest in self._manifests(argument))
        elif kind is LocalFile:
            yield from unpacker.found_in_groups(DiskFinder(unpacker.chooser, self.passed_over).find(argument))
        elif kind is BucketFile:
            yield self._in_bucket(argument, unpacker)
        else:
            yield unpacker.named(kind.find(argument, self.passed_over))

    def _in_bucket(self, argument: str, unpacker: Unpacker) -> Iterator[Source]:
        batches = bucket_files(argument, self.passed_over)
        first = next(batches, [])
        if first and names_object(argument, first[0]):
            return unpacker.named(first)
        finder = BucketFinder(argument, unpacker.chooser, self.passed_over)
        wanted = itertools.chain.from_iterable(map(finder.among, itertools.chain([first], batches)))
        return unpacker.found(scanned_ahead(wanted), are_whole_folders=not finder.is_glob)

    def _manifests(self, argument: str) -> list[str]:
        """Return the manifests that an argument names, itself or as a glob."""
        if (kind := kind_of(argument)) is BucketFile:
            return [file.path for batch in bucket_files(argument, self.passed_over) for file in batch]
        if kind is WebFile or os.path.lexists(argument):
            return [argument]
        return sorted({path for path, _ in glob_on_disk(argument, self.passed_over) if os.path.isfile(path)})

    def _lines(self, manifest: str) -> Iterator[Source]:
        listed_in = without_secrets(manifest) if is_url(manifest) else os.path.abspath(manifest)
        try:
            with local_copy(manifest) if is_url(manifest) else nullcontext(Path(manifest)) as path:
                for line, (location, given_id, clip, metadata) in enumerate(read_manifest(path, self._warn_once), 1):
                    source, self._has_lines = source_at(location, given_id, clip), True
                    source.metadata, source.listed_in, source.line = (source.metadata or {}) | metadata, listed_in, line
                    yield source
        except NoHeader as error:
            # A shell's `videos/*` also names the JSON that lies beside videos. Such a file fails, and not the job.
            if len(self.arguments) == 1 or not has_suffix(manifest, ".json"):
                raise
            self._warn_once(str(error))
            yield source_at(manifest)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(message)
            log.warning("%s", message)


def _names_manifests(argument: str) -> bool:
    is_built_in = kind_of(argument) in (LocalFile, BucketFile, WebFile)
    return is_built_in and has_suffix(argument, TABLE_SUFFIXES) and not os.path.isdir(argument)


def _names_one_file(argument: str) -> bool:
    """Tell, without a request, whether an argument is a single file that is no manifest."""
    if inner_source_at(argument):
        return True
    is_local_file = os.path.lexists(argument) and not os.path.isdir(argument)
    is_web_file = kind_of(argument) is WebFile and expand_braces(argument) == [argument]
    return (is_local_file or is_web_file) and not _names_manifests(argument)
