"""From files to what is extracted: an archive gives its members, and images give stills or frame folders."""

import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from framebank.errors import VideoError, cause_of
from framebank.pipeline.sources.archives.contents import ArchiveContents, Member
from framebank.pipeline.sources.archives.member import LOST_MEMBERS, ArchiveMember, by_compressed_tar
from framebank.pipeline.sources.archives.naming import described, key_test, sample_stem
from framebank.pipeline.sources.archives.samples import Samples, stem_of
from framebank.pipeline.sources.archives.scanning import contents_of, scanned_ahead
from framebank.pipeline.sources.finding.choosing import Chooser, FileVerdict
from framebank.pipeline.sources.finding.in_archive import WANTED, member_verdicts, wanted_members
from framebank.pipeline.sources.finding.passed_over import PassedOver
from framebank.pipeline.sources.finding.series import Series, in_order, series_among
from framebank.pipeline.sources.finding.video_names import (
    ARCHIVE_SUFFIXES,
    HEIF_SUFFIXES,
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    has_suffix,
    in_claim_order,
    is_hidden,
    is_video,
)
from framebank.pipeline.sources.frame_folders import FrameFolder, folder_and_name
from framebank.pipeline.sources.source import FileInfo, Source

_IS_NESTED = "it is an archive within an archive, which is not read; unpack the outer one"
_IS_NOT_UTF8 = "its names are not UTF-8, and are read in code page 437; if ids are garbled, pack it again in UTF-8"
# The archives that a manifest names are kept open until they have this many members in all.
_OPEN_MEMBERS = 2_000_000


class FileGroup(NamedTuple):
    """Files that were found together, as a folder's are."""

    files: Iterable[Source]
    are_all_videos: bool = False


class _OpenArchive(NamedTuple):
    info: FileInfo
    contents: ArchiveContents
    samples: Samples


class Unpacker:
    """Turns the files that a listing finds into sources, and counts the others in `passed_over`."""

    def __init__(
        self, passed_over: PassedOver, frame_folders: float | None, images: bool, warn: Callable[[str], None]
    ) -> None:
        self._passed_over, self._fps, self._images, self._warn = passed_over, frame_folders, images, warn
        self.chooser = Chooser(images or frame_folders is not None)
        self._looked_up: dict[str, Source] = {}
        self._opened: dict[str, _OpenArchive] = {}
        self._open_members = 0

    def found(self, files: Iterable[Source], are_whole_folders: bool = True) -> Iterator[Source]:
        """Yield the sources of found files, which must come in the order of a walk or of their paths."""
        waiting: dict[str, list[Source]] = {}
        for file in files:
            if file.path.endswith(".mp4"):  # a rerun spends its time here
                yield file
            elif self._may_be_frame(file):
                # A subfolder's files can come amid those of its parent.
                for folder in [folder for folder in waiting if not file.path.startswith(folder)]:
                    yield from self._of_images(waiting.pop(folder), are_whole_folders)
                waiting.setdefault(folder_and_name(file.path)[0], []).append(file)
            elif _is_archive(file):
                yield from self._members(file)
            else:
                yield file
        for images in waiting.values():
            yield from self._of_images(images, are_whole_folders)

    def found_in_groups(self, groups: Iterable[FileGroup]) -> Iterator[Iterable[Source]]:
        """Do as `found` does, but pass a group of videos on whole, which speeds up a rerun over many files."""
        if self._fps is None:
            yield from (files if are_all_videos else self.found(files) for files, are_all_videos in groups)
        else:  # a series' frames can lie in several groups
            yield self.found(itertools.chain.from_iterable(group.files for group in groups))

    def named(self, files: Iterable[Source]) -> Iterator[Source]:
        """Yield the sources of files that the user named one by one, whose images can form series."""
        files = map(self._completed, scanned_ahead(by_compressed_tar(files)))
        for source in self.found(files, are_whole_folders=False):
            yield source if self.chooser.wants_images else _refusing_still(source)

    def lines(self, lines: Iterable[Source]) -> Iterator[Source]:
        """Yield the sources of a manifest's lines. A line may name an archive, or a folder of frames."""
        for line in map(self._completed, scanned_ahead(by_compressed_tar(lines))):
            if line.path.endswith(".mp4"):
                yield line
            elif _is_archive(line):
                yield from (_as_on_line(member, line, has_others=True) for member in self._members(line))
            elif folders := self._frame_folders_in(line):
                yield from (_as_on_line(folder, line, len(folders) > 1) for folder in folders)
            else:
                yield line if self._images else _refusing_still(line)

    def _may_be_frame(self, file: Source) -> bool:
        if self._fps is None or not has_suffix(file.path, IMAGE_SUFFIXES):
            return False
        return not ((path := file.native_path()) and is_video(path))

    def _of_images(self, images: list[Source], is_whole_folder: bool) -> Iterator[Source]:
        """Yield the series among one folder's images, and the other images if stills are wanted."""
        folders, stills = self._frame_folders(images, is_whole_folder)
        yield from folders
        for still in stills:
            if self._images:
                yield still
            else:
                self._passed_over.add(still.path)

    def _frame_folders(self, images: Iterable[Source], is_whole: bool) -> tuple[list[FrameFolder], list[Source]]:
        """Return the series among one folder's images, and the other images."""
        files = {name: image for image in images if not is_hidden(name := folder_and_name(image.path)[1])}
        all_series = series_among(files, key_test(next(iter(files.values()), None)))
        folders = [self._frame_folder(series, files, len(all_series) > 1, is_whole) for series in all_series]
        frames = {name for series in all_series for name in series.names}
        return folders, [image for name, image in files.items() if name not in frames]

    def _frame_folder(self, series: Series, files: dict[str, Source], has_others: bool, is_whole: bool) -> FrameFolder:
        first = files[series.names[0]]
        path = folder_and_name(first.path)[0] + series.pattern
        source = FrameFolder.of(first.with_path(path), self._fps or 0)
        folder = posixpath.dirname(first.file_name())
        archive = first.archive_name if isinstance(first, ArchiveMember) else None
        alone = folder or archive or source.id_names[0]
        # At the top of an archive, `k.0.jpg` and `k.1.jpg` are the frames of the key `k`.
        labelled = series.label if archive and not folder else f"{alone}/{series.label}"
        with_extension = labelled + posixpath.splitext(series.pattern)[1]
        best, second = (labelled, with_extension) if has_others else (alone, labelled)
        source.id_names = (best, *([f"{archive}/{best}"] if archive else []), second)
        if has_others:  # the series may have been stored while it was alone in its folder
            source.id_names += (alone,)
        if is_whole and first.is_remote() and not archive:
            source.listed = source.description_of([files[name] for name in in_order(series.pattern, series.names)])
        return source

    def _frame_folders_in(self, line: Source) -> list[FrameFolder]:
        """Return the series in the folder that a manifest's line names, if it names one."""
        is_file = has_suffix(line.path, (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES)) or isinstance(line, FrameFolder)
        if self._fps is None or is_file:
            return []
        folder = line.path.rstrip("/")
        name_at = line.name_at if isinstance(line, ArchiveMember) else folder.rfind("/") + 1
        try:
            files = [replace(file, name_at=name_at) for file in line.with_path(f"{folder}/*").siblings()]
        except (OSError, VideoError):
            return []  # the line then fails by name
        return self._frame_folders(filter(self._may_be_frame, files), is_whole=True)[0]

    def _samples(self, archive: Source, contents: ArchiveContents, stems: Iterable[str]) -> Samples:
        def warn(name: str, cause: str) -> None:
            self._warn(f"{archive.path}::{name}: is not used as metadata: {cause}")

        if contents.has_code_page_names:
            self._warn(f"{archive.path}: {_IS_NOT_UTF8}")
        return Samples(contents, stems, warn)

    def _kept_open(self, archive: Source) -> _OpenArchive:
        """Open an archive whose members are named one by one. A shuffled manifest comes back to each many times."""
        if (opened := self._opened.get(archive.path)) is None:
            contents = contents_of(archive, info := archive.describe())
            stems = map(stem_of, wanted_members(member_verdicts(contents.members, self.chooser)))
            opened = _OpenArchive(info, contents, self._samples(archive, contents, stems))
            while self._open_members > _OPEN_MEMBERS:
                self._open_members -= len(self._opened.popitem()[1].contents.members)
            self._opened[archive.path] = opened
            self._open_members += len(opened.contents.members)
        return opened

    def _completed(self, source: Source) -> Source:
        """Give a member that is named by its path the place, key and metadata that it has in its archive."""
        if isinstance(source, ArchiveMember):
            source.archive = self._looked_up.setdefault(source.archive.path, source.archive)
            with suppress(OSError, VideoError, KeyError):  # it then fails by name
                opened, name = self._kept_open(source.archive), source.file_name()
                source.place = opened.contents.members[name], opened.info
                given = source.metadata
                (source,) = described([source], [sample_stem(source)], opened.samples)
                source.metadata = (source.metadata or {}) | (given or {}) or given
        return source

    def _members(self, archive: Source) -> Iterator[Source]:
        """Yield an archive's videos, and then a source that fails for each nested archive and for any damage."""
        try:
            contents = contents_of(archive, info := archive.describe())
        except (OSError, VideoError) as error:
            yield _lost_members(archive, cause_of(error))
            return
        verdicts = member_verdicts(contents.members, self.chooser)
        names = in_claim_order(wanted_members(verdicts))
        sources = list(self.found(ArchiveMember.of(archive, name, (contents.members[name], info)) for name in names))
        stems = list(map(sample_stem, sources))
        samples = self._samples(archive, contents, filter(None, stems))
        for source in described(sources, stems, samples):
            source.listed_in = archive.path if contents.sidecars else ""  # so that a sidecar that is gone is noticed
            yield source
        for name in contents.members:
            if (verdict := verdicts.get(name)) is None:
                self._passed_over.add(f"{archive.path}::{name}", "hidden")
            elif verdict is FileVerdict.ARCHIVE:
                yield ArchiveMember.of(archive, name, (Member(0, 0, _IS_NESTED), info))
            elif verdict not in WANTED and name not in samples.used_sidecars:
                self._passed_over.add(f"{archive.path}::{name}")
        for name in contents.superseded:
            self._passed_over.add(f"{archive.path}::{name}", "replaced by a later member")
        if contents.damage:
            yield _lost_members(archive, contents.damage)


def _refusing_still(source: Source) -> Source:
    # Manifests that name an AVIF or a HEIC have always worked without the option.
    if has_suffix(source.path, IMAGE_SUFFIXES) and not has_suffix(source.path, HEIF_SUFFIXES):
        source.refuses_still = True
    return source


def _lost_members(archive: Source, problem: str) -> ArchiveMember:
    """Return the source `ARCHIVE::*`, which fails with `problem`, so that a damaged archive is in the report."""
    source = ArchiveMember.of(archive, LOST_MEMBERS)
    source.id_names = (archive.file_name(),)
    with suppress(OSError, VideoError):  # if the archive cannot be looked up, that is the cause that is reported
        source.place = Member(0, 0, problem), archive.describe()
    return source


def _is_archive(file: Source) -> bool:
    """Tell whether a file's members can be listed. Those of an archive within an archive cannot."""
    return has_suffix(file.path, ARCHIVE_SUFFIXES) and not isinstance(file, ArchiveMember)


def _as_on_line(source: Source, line: Source, has_others: bool) -> Source:
    """Give a source the clip, metadata and id of a manifest's line. For several sources, the id is a prefix."""
    if line.given_id:
        name = source.ids()[0]
        name = name if has_suffix(line.path, ARCHIVE_SUFFIXES) else posixpath.basename(name)
        source.given_id = f"{line.given_id}/{name}" if has_others else line.given_id
    source.clip, source.listed_in, source.line = line.clip, line.listed_in, line.line
    source.metadata = (source.metadata or {}) | (line.metadata or {}) or line.metadata
    return source
