"""Deciding which video each source of a job is: a stored one that may have moved, a copy, a removed or a new one."""

import functools
import itertools
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.planning.former_places import FormerPlaces
from framebank.pipeline.planning.stored_videos import RemovedVideos, StoredVideos, has_other_content
from framebank.pipeline.remote.objects import BucketError
from framebank.pipeline.sources.finding.looking_up import looked_up
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.source import Source
from framebank.pipeline.sources.stored import file_of
from framebank.pipeline.store.decisions.removals import WHOLE_STORE, Removals, removal_key
from framebank.pipeline.store.feature import Feature, distinguished
from framebank.pipeline.store.format.entries import Entry, Identity, digest
from framebank.spelling import option


class AlreadyListed(Exception):
    """The sources name the video with this origin twice."""

    def __init__(self, origin: int) -> None:
        self.origin = origin


class Identities:
    """Hands out each stored video, and each new id, to at most one source of a job.

    `lost` has the entries of videos whose rows went missing with a shard. Those videos get their identities back, and
    so does a file that has failed: its origin, and its id too if a manifest gave that. If it `is_strict`, a new
    file whose best id is stored fails, and gets no other.
    """

    def __init__(
        self, features: list[Feature], generation: int, lost: list[Entry], removals: Removals, is_strict: bool
    ) -> None:
        self.stored = StoredVideos(features)
        self._removals = removals
        self._is_strict = is_strict
        self._former_places = FormerPlaces([*features, removals.feature])
        failures = sorted((e for feature in features for e in feature.failures()), key=lambda entry: entry.generation)
        self._failed = {entry.identity.origin: entry for entry in failures}
        self._failed_by_place = {(e.source, e.clip): e.identity for e in failures if has_given_id(e)}
        self._failed_origins = {
            (e.source, e.identity.id if has_given_id(e) else None, e.clip): e.identity.origin for e in failures
        }
        self._generation = generation
        self._lost_by_id = {entry.identity.id: entry.identity for entry in lost}
        self._lost_by_place = {(entry.source, entry.clip): entry.identity for entry in lost}
        self._unchanged = {feature.name: np.zeros(len(feature), bool) for feature in self.stored.features}
        self._vanished = functools.lru_cache(1024)(self._find_vanished)
        self._has_remote = functools.lru_cache(1024)(self._find_remote)
        # A nameless database spills to a temporary file, so ten million claims need no memory.
        self._claims = sqlite3.connect("", check_same_thread=False)
        self._claims.execute("CREATE TABLE claims (origin INTEGER PRIMARY KEY, id INTEGER UNIQUE, source INTEGER)")

    def close(self) -> None:
        self._claims.close()

    def mark_unchanged(self, feature: Feature, numbers: np.ndarray) -> int:
        """Mark stored videos as unchanged, and count those that were not yet. A manifest may list one many times."""
        if not len(numbers):
            return 0
        is_marked = self._unchanged[feature.name]
        newly_marked = np.unique(numbers[~is_marked[numbers]])
        is_marked[newly_marked] = True
        return len(newly_marked)

    def is_taken(self, origin: int) -> bool:
        """Tell whether a source of this job is that video."""
        is_claimed = self._claims.execute("SELECT 1 FROM claims WHERE origin = ?", (origin,)).fetchone()
        return bool(is_claimed) or self._is_unchanged(origin)

    def in_place(self, source: Source) -> Identity | None:
        """Claim the video that was stored from this path, whether or not the file has changed."""
        for known in self.stored.at_place_of(source):
            if known.state.site and known.identity.id not in source.ids() and has_other_content(source, known):
                continue  # two sites keep their files under one path
            if known.clip == source.clip and self.is_taken(known.identity.origin) and stored_file_exists(known):
                raise AlreadyListed(known.identity.origin)
            if self.claim(known.identity, source):
                return known.identity
        return None

    def successor(self, source: Source, looks: bool = True) -> Source | None:
        """Return the present file of the video that was relocated or replaced away from this source's path.

        Unless it `looks` at the files, the path is taken to hold nothing new.
        """
        if source.stored_as and not source.replaces:
            known = self.stored.with_origin(source.stored_as.origin)
            if known and known.source != source.path and known.state.has_place:  # another job has just done so
                return file_of(known.identity, known.source, known.clip, known.state)
        formers = self._former_places.at(source) if self._former_places and not source.stored_as else []
        if not formers or any(self.stored.at_place_of(source)):
            return None
        for former in formers:
            origin = former.identity.claimed
            known = self.stored.with_origin(origin)
            removal = None if known else self._removal_of(origin)
            place = known or removal or self._failed.get(origin)
            # A file that has only failed may have come late, to the old place.
            if place is None or place.source == source.path or not (looks or known or removal):
                continue
            # A removed file that never had rows is known by its path alone.
            if looks and (former.state.has_place or not removal) and has_other_content(source, former):
                continue
            if known is None:
                present = source_at(place.source, source.given_id, place.clip)
                present.id_names, present.refuses_still = source.id_names, source.refuses_still
                present.stored_as = place.identity._replace(origin=origin)
            else:
                present = file_of(known.identity, known.source, known.clip, known.state)
                is_same = former.state.fingerprint == known.state.fingerprint
                if looks and is_same and present.is_gone() and not source.is_gone():
                    return None  # the file has moved back
            present.metadata, present.listed_in, present.line = source.metadata, source.listed_in, source.line
            return present
        return None

    def _removal_of(self, origin: int) -> Entry | None:
        removals = self._removals.feature
        return next(iter(removals.locations(removals.find("origin", removal_key(origin, WHOLE_STORE)))), None)

    def replaced(self, source: Source) -> Entry | None:
        """Claim the stored video that has the source's id and another file."""
        known = next(self.stored.with_id(source.ids()[0]), None)
        if known and not self.claim(known.identity, source):
            raise VideoError(f"the sources give the id {known.identity.id!r} to another file too")
        return known

    def may_be_renamed(self, content: Content) -> bool:
        """Tell, without reading the file, whether a stored video of its size has lost its file.

        A remote file counts as lost, since finding out takes fewer requests once all sources have been seen.
        """
        like = content.info.size, content.source.clip
        return not content.source.given_id and (self._has_remote(*like) or bool(self._vanished(*like)))

    def renamed(self, content: Content) -> Identity | None:
        """Claim a stored video with this content whose file is gone."""
        if content.source.given_id:
            return None
        vanished = self._vanished(content.info.size, content.source.clip)
        for sampled in {sampled for sampled, _ in vanished}:
            candidates = vanished.get((sampled, content.state(sampled).fingerprint), [])
            while candidates:
                if self.claim(identity := candidates.pop(), content.source):
                    return identity
        return None

    def new(self, source: Source, removed: Identity | None = None) -> Identity:
        """Claim the best id that no other video has. A video that was `removed` gets its origin and id back."""
        origin, names = self.new_origin(source), source.ids()
        if self.is_taken(origin):
            raise AlreadyListed(origin)
        failed = None if source.given_id else self._failed_by_place.get((source.path, source.clip))
        earlier = removed or (failed if failed and not any(self.stored.holders(failed.origin)) else None)
        if earlier and (self._is_claimed_by(earlier.origin, source) or not self.is_taken(earlier.origin)):
            origin, names = earlier.origin, names if source.given_id else [earlier.id, *names]
        elif (lost := self._lost_identity(source)) and self.claim(lost, source):
            return lost
        if self._is_strict and not source.given_id and any(self.stored.with_id(names[0])):
            raise VideoError(
                f"its id {names[0]!r} is stored. {option('replace')} takes only a file that is named itself, or that "
                "a manifest gives the id; without that option this file is added under another id"
            )
        for name in names if source.given_id else [*names, distinguished(names[0], origin)]:
            identity = Identity(name, origin, self._generation)
            is_used = name in self._lost_by_id or any(name in feature for feature in self.stored.features)
            if not is_used and self.claim(identity, source):
                return identity
        remedy = f"add {option('replace')} if it is that video's new file"
        raise VideoError(f"its id {names[0]!r} already belongs to another video; give it its own, or {remedy}")

    def unplaced(self, source: Source) -> Identity:
        """Return an identity to record a failure under, without claiming an id."""
        identity = Identity(source.ids()[0], self.new_origin(source), self._generation)
        self.meet(identity.origin)
        return identity

    def meet(self, origin: int) -> None:
        """Note a video that gets no id in this job, so that it is counted once."""
        if not self._claims.execute("INSERT OR IGNORE INTO claims VALUES (?, NULL, NULL)", (origin,)).rowcount:
            raise AlreadyListed(origin)

    def new_origin(self, source: Source) -> int:
        """Return an origin that is the same for every writer that sees this file, and that no other video has had."""
        place = source.path, source.given_id, source.clip
        # A failure keeps its origin, and so its columns, when it is relocated.
        earlier = source.stored_as.origin if source.stored_as else self._failed_origins.get(place)
        origins = itertools.chain([] if earlier is None else [earlier], origins_for(*place))
        return next(
            origin for origin in origins if not any(self.stored.holders(origin)) and not self._removals.has(origin)
        )

    def claim(self, identity: Identity, source: Source) -> bool:
        """Give the identity to this source, and return False if another source has it."""
        if self._is_unchanged(identity.origin):
            return False
        values = (identity.origin, digest(identity.id), _place_digest(source))
        if self._claims.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, ?)", values).rowcount:
            return True
        if self._is_claimed_by(identity.origin, source):
            raise AlreadyListed(identity.origin)
        return False

    def _is_claimed_by(self, origin: int, source: Source) -> bool:
        query = "SELECT 1 FROM claims WHERE origin = ? AND source = ?"
        return bool(self._claims.execute(query, (origin, _place_digest(source))).fetchone())

    def _is_unchanged(self, origin: int) -> bool:
        return any(self._unchanged[feature.name][number] for feature, number in self.stored.holders(origin))

    def _lost_identity(self, source: Source) -> Identity | None:
        by_place = None if source.given_id else self._lost_by_place.get((source.path, source.clip))
        identity = by_place or next((self._lost_by_id[name] for name in source.ids() if name in self._lost_by_id), None)
        if identity is None or any(self.stored.holders(identity.origin)) or any(self.stored.with_id(identity.id)):
            return None
        return identity

    def _find_remote(self, size: int, clip: tuple[float, float]) -> bool:
        return any(source_at(known.source).is_remote() for known in self.stored.with_clip_and("size", size, clip))

    def _find_vanished(self, size: int, clip: tuple[float, float]) -> dict[tuple[bool, int], list[Identity]]:
        """Group the stored videos of this size whose files are gone by (sampled, fingerprint), in reverse order."""
        vanished: dict[tuple[bool, int], list[Identity]] = {}
        entries = [e for e in self.stored.with_clip_and("size", size, clip) if not self.is_taken(e.identity.origin)]
        files = [source_at(known.source) for known in entries]
        with suppress(BucketError):
            list(looked_up(file for known, file in zip(entries, files, strict=True) if known.state.has_place))
        for known, file in zip(reversed(entries), reversed(files), strict=True):
            if not known.state.has_place or file.is_gone():
                vanished.setdefault((known.state.sampled, known.state.fingerprint), []).append(known.identity)
        return vanished


def origins_for(path: str, given_id: str | None, clip: tuple[float, float]) -> Iterator[int]:
    """Yield the origins that a source may get, the best first."""
    return (digest(f"{path}\0{given_id}\0{clip}", attempt) for attempt in itertools.count())


def has_given_id(entry: Entry) -> bool:
    """Tell whether a failure's id was given by a manifest, and not derived from the path."""
    # Failures of earlier releases show it only by their origin.
    is_given = entry.identity.origin == next(origins_for(entry.source, entry.identity.id, entry.clip))
    return is_given or entry.detail("given_id", False)


def stored_file_exists(known: Entry) -> bool:
    """Tell whether the stored path still holds the stored content. If the file cannot be read, assume so."""
    if not known.state.has_place:
        return False
    try:
        return Content(source_at(known.source)).is_unchanged_since(known.state)
    except (FileNotFoundError, NotADirectoryError, VideoError):
        return False
    except OSError:
        return True


def _place_digest(source: Source) -> int:
    return digest(f"{source.path}\0{source.clip}")


class Defer(Exception):
    """A source that comes later may have a better claim to the stored video that this file resembles."""


class WasRemoved(Exception):
    """The source is a removed video. `removal` is the entry that says so."""

    def __init__(self, removal: Entry) -> None:
        self.removal = removal


class Identified(NamedTuple):
    identity: Identity
    content: Content
    original: Entry | None = None
    """Set if the file is a copy of this stored one."""
    is_restored: bool = False


def identify(
    source: Source, identities: Identities, removed: RemovedVideos, restore: bool, may_defer: bool
) -> Identified:
    """Claim an identity for a source at an unknown path. A removed video gets one only with `restore`."""
    removal = removed.at_place_of(source)
    if removal and not restore:
        raise WasRemoved(removal)
    content = Content(source)
    if not removal:
        if found := _namesake(content, identities, may_defer):
            return found
        if may_defer and identities.may_be_renamed(content):
            raise Defer
        removal = removed.with_content(content)
        # Of two videos with one content, one may have been removed and the other renamed.
        if not (removal and removal.identity.id in source.ids()) and (identity := identities.renamed(content)):
            return Identified(identity, content)
    if not removal:
        return Identified(identities.new(source), content)
    if not restore:
        raise WasRemoved(removal)
    identity = identities.new(source, removal.identity._replace(origin=removal.identity.claimed))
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
