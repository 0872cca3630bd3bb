"""The list of removed videos, which keeps them out of later jobs.

A removal is committed by one shard in a separate folder, with an entry for each video: its origin as `claimed`, its
id, place and fingerprint and, if only one feature is meant, the digest of that feature's name as `shots_digest`.
`finish_removals` then hides the rows and columns. Every writer calls it, so a killed removal is finished by the next.
removed_shots.py has the entries for shots, and removing.py makes both kinds.
"""

import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from framebank.arguments import TEXT_KINDS
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.decisions.metadata import Metadata, shot_origins
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Kind, digest
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.shard_writing import write_without_rows
from framebank.pipeline.store.spec import REMOVALS
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.video_ids import digests_of

if TYPE_CHECKING:
    from framebank.pipeline.store.changes import Since

WHOLE_STORE, ONE_SHOT = 0, 1
"""The scopes of removals, besides the `scope_of` a feature."""


class StandingRemoval(NamedTuple):
    """A removal as the user is shown it."""

    id: str
    video: str
    """The same as `id`, unless that is a shot's."""
    path: str
    """Where the video's file was, or nothing if its rows were imported."""
    removed_ns: int
    """When, in nanoseconds since 1970."""
    scope: str
    """`store`, `shot`, or the one feature or kind of words that the video was removed from."""
    clip: tuple[float, float]
    """The part of the file that the video is."""


class Removals:
    """A snapshot of a store's removals. It is false if there are none."""

    def __init__(self, store: Store) -> None:
        self.feature = store.with_spec(REMOVALS)

    def __bool__(self) -> bool:
        return len(self.feature) > 0

    def with_id(self, video: str) -> list[Entry]:
        """Return the removals from the whole store of videos with this id, the latest first."""
        return from_whole_store(self.feature.locations(self.feature.find("id_digest", digest(video))))

    def has(self, origin: int, scope: int = WHOLE_STORE) -> bool:
        """Tell whether a video was removed from the whole store, or from the feature with this `scope_of`."""
        return bool(self) and bool(self.feature.find("origin", removal_key(origin, scope)))

    def among(self, ids: Collection[str], scopes: Sequence[int] = ()) -> set[str]:
        """Return those of the ids that have a removal, with one of the `scopes` if any are given."""
        listed = self.feature.entries[["id_digest", "shots_digest"]][self.feature.first_entries if ids else []]
        removed = listed["id_digest"][np.isin(listed["shots_digest"], scopes) if scopes else ...]
        return set(itertools.compress(ids, np.isin(digests_of(ids), removed)))


def standing_removals(store: Store, since: "Since | None" = None, latest: int | None = None) -> list[StandingRemoval]:
    """Return the removals that have not been undone, the oldest first: all, or those `since`, or only the `latest`."""
    records = Removals(store).feature
    numbers = np.flatnonzero(since.are_new(records)[records.first_entries]) if since else np.arange(len(records))
    numbers = numbers[np.argsort(records.generations[numbers])]
    numbers = numbers[max(0, len(numbers) - latest) :] if latest is not None else numbers
    names = {digest(name): name for name in (*store.all_labels, *store.retired, *TEXT_KINDS)} | {
        WHOLE_STORE: "store",
        ONE_SHOT: "shot",
    }
    fields = records.entries[["shots_digest", "clip_start", "clip_end"]][records.first_entries[numbers]].tolist()
    moved = numbers[records.catalogue.locations[numbers] != records.first_entries[numbers]].tolist()
    paths = {number: entry.source for number, entry in zip(moved, records.locations(moved), strict=True) if entry}
    all_texts, found = records.all_texts_of(("ids", "sources", "details"), numbers), []
    for number, (scope, start, end), texts in zip(numbers.tolist(), fields, all_texts, strict=True):
        if texts:
            (generation, name, path), details = texts[:3], json.loads(texts[3] or "{}")
            video, scope_name = details["video"] if scope == ONE_SHOT else name, names.get(scope, "a deleted feature")
            path = paths.get(number, path) if details.get("has_file", scope == ONE_SHOT) else ""
            found.append(StandingRemoval(name, video, path, generation, scope_name, (start, end)))
    # An import records one removal for the store and for each feature.
    whole = {(removal.id, removal.removed_ns) for removal in found if removal.scope == "store"}
    found = [removal for removal in found if removal.scope == "store" or (removal.id, removal.removed_ns) not in whole]
    return sorted(found, key=lambda removal: (removal.removed_ns, removal.id))


def from_whole_store(removals: Iterable[Entry | None]) -> list[Entry]:
    """Keep the removals from the whole store, the latest first."""
    kept = (removal for removal in removals if removal and removal.shots_digest == WHOLE_STORE)
    return sorted(kept, key=lambda removal: -removal.generation)


def scope_of(feature: Feature) -> int:
    """The folders of a kind of words share one, or a video's earlier transcript would take the removed one's place."""
    return digest(feature.spec.step if feature.spec.has_words else feature.name)


def removal_key(origin: int, scope: int) -> int:
    """Return the `origin` field of a removal's entry, which differs for each video and scope."""
    return digest(str(scope), origin)


def record_removals(store: Store, videos: np.ndarray, scopes: Sequence[int], **texts: Iterable[str]) -> None:
    """Commit the removal of videos, given as an array of `ENTRY` with the removal's generation and their texts.

    With the scope `ONE_SHOT`, the origin is the video's, and the id the shot's.
    """
    entries = videos.copy()
    entries["kind"], entries["claimed"], entries["shots_digest"] = Kind.ROWS, videos["origin"], scopes
    keys = np.array(list(map(removal_key, videos["origin"].tolist(), scopes)), np.int64)
    entries["origin"] = np.where(entries["shots_digest"] == ONE_SHOT, paired(keys, videos["id_digest"]), keys)
    write_without_rows(store.claim(Label(REMOVALS)).folder, REMOVALS, entries, new_run_name(), **texts)
    store.refresh()


def entries_of_videos(feature: Feature) -> np.ndarray:
    """Return the position of an entry for each video, failure, unfinished chunk and hidden copy, the videos first."""
    catalogue = feature.catalogue
    return np.concatenate([catalogue.locations, catalogue.failures, catalogue.unfinished, catalogue.twins])


def finish_removals(store: Store, is_dry: bool = False) -> set[str]:
    """Hide what is left of removed videos, and return their ids. Take restored videos off the list."""
    removals = Removals(store).feature
    if not len(removals):
        return set()
    listed, due, is_restored = removals.entries[removals.first_entries], [], np.zeros(len(removals), bool)
    for feature in store.video_features():
        positions = entries_of_videos(feature)
        # Only the few entries that may be meant are copied.
        meant = np.flatnonzero(np.isin(feature.entries["origin"][positions], listed["claimed"]))
        positions, is_video = positions[meant], meant < len(feature)
        entries = feature.entries[positions]
        # A restored video is claimed anew. In one feature it keeps its claim, and only its rows are new.
        for scope, field in ((WHOLE_STORE, "claimed"), (scope_of(feature), "generation")):
            numbers = _numbers_of(listed, entries["origin"], scope)
            removed_at = np.append(listed["generation"], -1)[numbers]
            is_due = entries[field] < removed_at
            due.append((feature, positions[is_due], removed_at[is_due]))
            is_restored[numbers[(numbers >= 0) & ~is_due & is_video]] = True
    try:
        ids = {video for feature, positions, _ in due for video in feature.texts_at("ids", positions)}
        restored = (removals, removals.first_entries[is_restored], np.zeros(is_restored.sum(), np.int64))
        # The list of removals is changed last, since the columns are found through it.
        due = [hiding for hiding in (*due, _columns_of(store, listed), restored) if len(hiding[1])]
        for hiding in () if is_dry else due:
            hide_entries(*hiding)
    except FileNotFoundError:  # a compaction has replaced a shard
        store.refresh()
        return finish_removals(store, is_dry)
    if due and not is_dry:
        store.refresh()
    return ids


def hide_entries(feature: Feature, positions: np.ndarray, at_least: np.ndarray | int = 0) -> None:
    """Outrank these entries, by as little as will do, so that the newer rows of a job that is running still win.

    Each removal keeps its entry's fields and cause of failure, which tell later jobs what was there.
    """
    # Of a video's equal entries the later counts, and that must not be its failure's.
    order = np.argsort(feature.entries["kind"][positions] != Kind.FAILED, kind="stable")
    positions, at_least = positions[order], np.broadcast_to(at_least, len(order))[order]
    removals = feature.entries[positions]
    names = ["ids", "sources"] + ["errors"] * bool((removals["kind"] != Kind.ROWS).any())
    texts = {name: feature.texts_at(name, positions) for name in names}
    removals["kind"], removals["generation"] = Kind.REMOVED, np.maximum(removals["generation"] + 1, at_least)
    write_without_rows(feature.folder, feature.spec, removals, new_run_name(), **texts)


def _numbers_of(listed: np.ndarray, origins: np.ndarray, scope: int) -> np.ndarray:
    """Return the number of the removal with this scope for each origin, or -1."""
    numbers = np.flatnonzero(listed["shots_digest"] == scope)
    numbers = numbers[np.argsort(listed["claimed"][numbers])]
    return np.append(numbers, -1)[positions_in(listed["claimed"][numbers], origins)]


def _columns_of(store: Store, listed: np.ndarray) -> tuple[Feature, np.ndarray, np.ndarray]:
    """Return the arguments of `hide_entries` for the columns and aliases that removed videos and shots had."""
    metadata = Metadata(store)
    listed = listed[np.isin(listed["shots_digest"], [WHOLE_STORE, ONE_SHOT])]
    aliases, of_removal = metadata.aliases_of(listed["claimed"])
    through_alias = listed[of_removal]
    through_alias["claimed"] = aliases
    listed, first_entries = np.concatenate([listed, through_alias]), metadata.feature.first_entries
    is_shot = listed["shots_digest"] == ONE_SHOT
    listed["claimed"][is_shot] = shot_origins(listed["claimed"][is_shot], listed["id_digest"][is_shot])
    listed["shots_digest"] = WHOLE_STORE
    removed_at, generations = np.full(len(first_entries), -1), np.append(listed["generation"], -1)
    # The entry of a shot's columns has its video's origin as `stamp`.
    for field in ("claimed", "stamp"):
        numbers = _numbers_of(listed, metadata.feature.entries[field][first_entries], WHOLE_STORE)
        removed_at = np.maximum(removed_at, generations[numbers])
    is_due = metadata.feature.generations < removed_at
    return metadata.feature, first_entries[is_due], removed_at[is_due]
