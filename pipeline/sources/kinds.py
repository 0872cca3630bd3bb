"""Choosing the kind of source by a location's scheme. Other packages add kinds by entry point."""

import functools
import os
import re
from importlib.metadata import EntryPoint, entry_points

from framebank.errors import FramebankError
from framebank.pipeline.remote.urls import is_bucket_url, is_web_url, without_secrets
from framebank.pipeline.sources.bucket_file import BucketFile
from framebank.pipeline.sources.inner_paths import inner_source_at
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
    if "::" in location and (inner := inner_source_at(location, source_at)):
        inner.given_id, inner.clip = given_id, clip
        return inner
    kind = kind_of(location)
    location = os.path.abspath(location) if kind is LocalFile else location
    return kind(location, location.rfind("/") + 1, given_id, clip)


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
