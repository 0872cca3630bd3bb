"""Looking for many stored files at once, to learn which of them do not exist or cannot be reached."""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Iterable

from framebank.errors import FramebankError, VideoError
from framebank.pipeline.sources.archives.member import ArchiveMember
from framebank.pipeline.sources.finding.looking_up import looked_up
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.kinds import inner_source_at, source_at
from framebank.pipeline.sources.source import Source

Faults = dict[str, Exception]
"""By path, why a file was not found."""
_ERRORS = (OSError, VideoError, FramebankError)
# A server that answers for none of this many files is not asked for the others, each of which would be waited for.
_FILES_TRIED_FIRST = 16


def is_absence(fault: Exception) -> bool:
    """Tell whether a fault shows that the file does not exist, and not merely that it is out of reach."""
    return isinstance(fault, FileNotFoundError | NotADirectoryError | IsADirectoryError)


def faults_of(paths: Iterable[str]) -> Faults:
    """Look for the files at these stored paths, and return the fault of each that was not found."""
    faults, inner, by_server = Faults(), [], defaultdict(list)
    for path in paths:
        if "::" in path and not os.path.lexists(path):
            inner.append(path)
        elif not os.path.isabs(path):
            by_server[server_of(path)].append(path)
        else:
            try:
                if stat.S_ISDIR(os.stat(path).st_mode):
                    faults[path] = IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            except OSError as error:
                faults[path] = error.with_traceback(None)
    for urls in by_server.values():
        faults |= _faults_on_server(urls)
    return faults | _faults_inside(inner)


def server_of(url: str) -> str:
    """Return the beginning of a URL that names its bucket or web server."""
    return "/".join(url.split("/", 3)[:3])


def holder_of(source: Source) -> Source:
    """Return the archive that a member or a series of frames lies in. Any other source is its own holder."""
    member = source.pattern if isinstance(source, FrameFolder) else source
    return member.archive if isinstance(member, ArchiveMember) else source


def _faults_on_server(urls: list[str]) -> Faults:
    tried, others = urls[:_FILES_TRIED_FIRST], urls[_FILES_TRIED_FIRST:]
    try:
        faults = _faults_of_sources(looked_up(map(source_at, tried)))
        if len(faults) == len(tried) and not any(
            is_absence(f) or isinstance(f, PermissionError) for f in faults.values()
        ):
            return faults | dict.fromkeys(others, faults[tried[0]])
        return faults | _faults_of_sources(looked_up(map(source_at, others)))
    except FramebankError as error:  # the bucket is missing or forbidden, or nothing reads such URLs
        return dict.fromkeys(urls, error)


def _faults_inside(paths: list[str]) -> Faults:
    """Look for members of archives and for series of frames. Each archive is looked for once."""
    faults, by_archive = Faults(), defaultdict(list)
    for path in paths:
        try:
            source = inner_source_at(path) or source_at(path)
        except FramebankError as error:
            faults[path] = error
            continue
        if (holder := holder_of(source)) is source:
            faults |= _faults_of_sources([source])
        else:
            by_archive[holder.path].append(path)
    of_archives = faults_of(by_archive) if by_archive else {}
    for archive, members in by_archive.items():
        if archive in of_archives:
            faults |= dict.fromkeys(members, of_archives[archive])
        else:
            # The members share one source for their archive, so that a remote one is looked up once.
            shared = source_at(archive)
            faults |= _faults_of_sources(_read_through(source_at(path), shared) for path in members)
    return faults


def _read_through(source: Source, archive: Source) -> Source:
    member = source.pattern if isinstance(source, FrameFolder) else source
    if isinstance(member, ArchiveMember):
        member.archive = archive
    return source


def _faults_of_sources(sources: Iterable[Source]) -> Faults:
    faults = Faults()
    for source in sources:
        try:
            # Describing a series would look up each of its frames.
            source.frames() if isinstance(source, FrameFolder) else source.describe()
        except _ERRORS as error:
            faults[source.path] = error.with_traceback(None)
    return faults
