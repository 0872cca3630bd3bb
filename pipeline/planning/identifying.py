"""Deciding what a file at an unknown path is: a stored video that was moved or copied, a removed one, or a new one."""

from typing import NamedTuple

from framebank.pipeline.planning.identities import Identities, stored_file_exists
from framebank.pipeline.planning.removed_videos import RemovedVideos
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.format.entries import Entry, Identity


class Defer(Exception):
    """A source that comes later may have a better claim to the stored video that this file resembles."""


class WasRemoved(Exception):
    """The source is the video of this record of a removal."""

    def __init__(self, record: Entry) -> None:
        self.record = record


class Identified(NamedTuple):
    identity: Identity
    content: Content
    original: Entry | None = None
    """Set if the file is a copy of this stored one."""
    is_restored: bool = False


def identify(
    source: Source, identities: Identities, removed: RemovedVideos, restore: bool, may_defer: bool
) -> Identified:
    """Claim an identity for a source. A removed video gets one only with `restore`."""
    record = removed.at_place_of(source)
    if record and not restore:
        raise WasRemoved(record)
    content = Content(source)
    if not record:
        if found := _namesake(content, identities, may_defer):
            return found
        if may_defer and identities.may_be_renamed(content):
            raise Defer
        record = removed.with_content(content)
        # Of two videos with one content, one may have been removed and the other renamed.
        if not (record and record.identity.id in source.ids()) and (identity := identities.renamed(content)):
            return Identified(identity, content)
    if not record:
        return Identified(identities.new(source), content)
    if not restore:
        raise WasRemoved(record)
    identity = identities.new(source, record.identity._replace(origin=record.identity.claimed))
    return Identified(identity, content, is_restored=True)


def _namesake(content: Content, identities: Identities, may_defer: bool) -> Identified | None:
    """Claim the stored video that has this file's id and content."""
    for known in identities.stored.namesakes(content):
        is_copy = stored_file_exists(known)
        if is_copy and may_defer:
            raise Defer
        is_match = content.is_same_as(known.state) if is_copy else content.resembles(known.state)
        if is_match and identities.claim(known.identity, content.source):
            return Identified(known.identity, content, known if is_copy else None)
    return None
