"""Choosing the kind of source by a location's scheme. Other packages add kinds by entry point."""

import functools
import os
import re
from importlib.metadata import EntryPoint, entry_points

from framebank.errors import FramebankError
from framebank.pipeline.remote.urls import is_bucket_url, is_web_url, without_secrets
from framebank.pipeline.sources.archives.contents import plain_name
from framebank.pipeline.sources.archives.member import ArchiveMember
from framebank.pipeline.sources.bucket_file import BucketFile
from framebank.pipeline.sources.finding.video_names import MEMBER_PATH
from framebank.pipeline.sources.frame_folders import FRAME_FOLDER_PATH, FrameFolder
from framebank.pipeline.sources.local import LocalFile
from framebank.pipeline.sources.remote_file import WebFile
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.format.entries import WHOLE

ENTRY_POINT_GROUP = "framebank.sources"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def kind_of(location: str) -> type[Source]:
    """Return the class of source that serves a path or URL."""
    scheme = _SCHEME.match(location)
    if scheme is None or os.path.lexists(location):
        return LocalFile
    if point := _entry_points().get(scheme[1].lower()):
        return point.load()
    if is_bucket_url(location) or is_web_url(location):
        return BucketFile if is_bucket_url(location) else WebFile
    schemes = "s3, gs, az, http or https"
    raise FramebankError(f"{without_secrets(location).partition('?')[0]}: a source's URL must begin with {schemes}")


def source_at(location: str, given_id: str | None = None, clip: tuple[float, float] = WHOLE) -> Source:
    """Return the source for one file that is named directly, whose id is then made from its file name."""
    if inner := inner_source_at(location):
        inner.given_id, inner.clip = given_id, clip
        return inner
    kind = kind_of(location)
    location = os.path.abspath(location) if kind is LocalFile else location
    return kind(location, location.rfind("/") + 1, given_id, clip)


def inner_source_at(location: str) -> Source | None:
    """Return the archive's member or the series of frames that a path with `::` names, and None for any other path."""
    if "::" not in location or os.path.lexists(location):
        return None
    if (frames := FRAME_FOLDER_PATH.fullmatch(location)) and float(frames["fps"]) > 0:
        return FrameFolder.of(source_at(frames["pattern"]), float(frames["fps"]))
    if member := MEMBER_PATH.fullmatch(location):
        return ArchiveMember.of(source_at(member["archive"]), plain_name(member["name"]))
    return None


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
