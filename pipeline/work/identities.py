"""Which stored video a file is, or which id it gets if it is new."""

import itertools
import os
import sqlite3
from collections.abc import Callable, Iterator

import numpy as np

from framebank.extractors.errors import VideoError
from framebank.pipeline.sources import Source
from framebank.pipeline.store.entries import Entry, FileState, Identity, digest
from framebank.pipeline.store.feature import Feature, distinguished


class AlreadyListed(Exception):
    """The sources name this video twice."""


class Identities:
    """Looks at all features, since a video has one id in the whole store. Each video is handed out once."""

    def __init__(self, features: list[Feature], generation: int) -> None:
        self._features = [feature for feature in features if len(feature)]
        self._generation = generation
        self._unchanged = {feature.name: np.zeros(len(feature), bool) for feature in self._features}
        # A nameless database spills to a temporary file, so ten million claims need no memory.
        self._claims = sqlite3.connect("", check_same_thread=False)
        self._claims.execute("CREATE TABLE claims (origin INTEGER PRIMARY KEY, id INTEGER UNIQUE, source INTEGER)")

    def close(self) -> None:
        self._claims.close()

    def mark_unchanged(self, feature: Feature, numbers: np.ndarray) -> None:
        if len(numbers):
            self._unchanged[feature.name][numbers] = True

    def is_taken(self, origin: int) -> bool:
        """Whether a source of this job is that video."""
        if self._claims.execute("SELECT 1 FROM claims WHERE origin = ?", (origin,)).fetchone():
            return True
        return any(self._unchanged[feature.name][number] for feature, number in self.holders(origin))

    def holders(self, origin: int) -> Iterator[tuple[Feature, int]]:
        return ((feature, number) for feature in self._features for number in feature.find("origin", origin))

    def in_place(self, source: Source) -> Identity | None:
        """The video stored from this path, changed or not."""
        for known in self._stored("source_digest", digest(source.path)):
            if known.identity.id == source.given_id if source.given_id else known.clip == source.clip:
                if known.clip == source.clip and self.is_taken(known.identity.origin):
                    raise AlreadyListed
                if self._claim(known.identity, source):
                    return known.identity
        return None

    def moved(self, source: Source, size: int, state: Callable[[], FileState]) -> Identity | None:
        """The stored video with this content and id, wherever it was."""
        for name in source.ids():
            for known in self._stored("id_digest", digest(name)):
                if _same_content(known, source, size, state) and self._claim(known.identity, source):
                    return known.identity
        return None

    def vanished(self, source: Source, size: int, state: Callable[[], FileState]) -> Iterator[Identity]:
        """Stored videos with this content whose file is gone: it may have been renamed."""
        if not source.given_id and any(feature.find("size", size) for feature in self._features):
            for known in self._stored("fingerprint", state().fingerprint):
                if _same_content(known, source, size, state) and not os.path.lexists(known.source):
                    yield known.identity

    def renamed(self, source: Source, size: int, state: Callable[[], FileState]) -> Identity | None:
        return next((known for known in self.vanished(source, size, state) if self._claim(known, source)), None)

    def new(self, source: Source) -> Identity:
        origin, names = self.new_origin(source), source.ids()
        if self.is_taken(origin):
            raise AlreadyListed
        for name in names if source.given_id else [*names, distinguished(names[0], origin)]:
            identity = Identity(name, origin, self._generation)
            if not any(name in feature for feature in self._features) and self._claim(identity, source):
                return identity
        raise VideoError(f"its id {names[0]!r} already belongs to another video; give it its own, or remove that")

    def unplaced(self, source: Source) -> Identity:
        """For a failure that has no id of its own."""
        identity = Identity(source.ids()[0], self.new_origin(source), self._generation)
        claimed = self._claims.execute("INSERT OR IGNORE INTO claims VALUES (?, NULL, NULL)", (identity.origin,))
        if not claimed.rowcount:
            raise AlreadyListed
        return identity

    def new_origin(self, source: Source) -> int:
        """The same for every writer that sees this file. A video that moved away keeps the one it had."""
        text = f"{source.path}\0{source.given_id}\0{source.clip}"
        origins = (digest(text, attempt) for attempt in itertools.count())
        return next(origin for origin in origins if not any(self.holders(origin)))

    def _claim(self, identity: Identity, source: Source) -> bool:
        if any(self._unchanged[feature.name][number] for feature, number in self.holders(identity.origin)):
            return False
        values = (identity.origin, digest(identity.id), digest(f"{source.path}\0{source.clip}"))
        if self._claims.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, ?)", values).rowcount:
            return True
        if self._claims.execute("SELECT 1 FROM claims WHERE origin = ? AND source = ?", values[::2]).fetchone():
            raise AlreadyListed
        return False

    def _stored(self, field: str, value: int) -> Iterator[Entry]:
        """The newest entry, over all features, of each video that has this value."""
        origins = {int(f.catalogue.origins[number]) for f in self._features for number in f.find(field, value)}
        for origin in sorted(origins):
            feature, number = max(self.holders(origin), key=_generation)
            if number in feature.find(field, value) and (entry := feature.location(number)):
                yield entry


def _generation(video: tuple[Feature, int]) -> int:
    feature, number = video
    return int(feature.entries["generation"][feature.catalogue.locations[number]])


def _same_content(known: Entry, source: Source, size: int, state: Callable[[], FileState]) -> bool:
    return (known.state.size, known.clip) == (size, source.clip) and known.state.fingerprint == state().fingerprint
