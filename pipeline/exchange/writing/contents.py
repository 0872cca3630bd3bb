"""Choosing what an export holds: which videos, and since a run or a time, what has left the feature."""

import io
import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from framebank.arguments import Where
from framebank.errors import UsageError
from framebank.pipeline.exchange.provenance import SentRemoval, SentVideo, sent_records
from framebank.pipeline.filters.conditions import parse_where
from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.decisions.removals import ONE_SHOT, WHOLE_STORE, Removals
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.spec import folder_safe
from framebank.pipeline.store.store import RUNS, Store
from framebank.pipeline.store.video_ids import digests_of
from framebank.spelling import option

_ROWS_AT_ONCE = 1 << 15
_Naming = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Tells by origins and the digests of ids which videos the receiver may hear of."""


class Passed(NamedTuple):
    """What a filter let through at the end of an export's run. The next export names no other video as removed."""

    origins: np.ndarray
    """Sorted."""
    columns: list[str]

    @classmethod
    def read(cls, store: Store, run: str, feature: Feature, where: Where) -> "Passed | None":
        """Read what an export's run has saved, and refuse to follow it with another filter."""
        file = _file(store, run, feature, where)
        with suppress(FileNotFoundError), np.load(io.BytesIO(file.read_bytes())) as saved:
            return cls(saved["origins"], saved["columns"].tolist())
        if any(name.startswith(file.name.rpartition("-")[0]) for name in file.parent.as_listed().names()):
            raise UsageError(
                f"the export of the run {run} had another {option('where')}, so its receiver has other videos than "
                f"this one takes for granted. Give that filter, or begin anew with {option('since', '1970-01-01')}"
            )
        return None

    def save(self, store: Store, run: str, feature: Feature, where: Where) -> None:
        np.savez(data := io.BytesIO(), origins=self.origins, columns=np.array(self.columns, str))
        _file(store, run, feature, where).publish(data.getvalue())


def _file(store: Store, run: str, feature: Feature, where: Where) -> StorePath:
    key = digest(json.dumps(sorted(parse_where(where).texts)))
    return store.path / RUNS / f"{folder_safe(run)}-{digest(feature.name):016x}-{key:016x}.passed"


class Contents(NamedTuple):
    """The videos of an export, and those that it tells the receiver to remove."""

    numbers: np.ndarray
    units: set[str] | None
    """The ids to export, if some of them are single shots."""
    removals: list[SentRemoval]
    removed: list[str]
    """The ids of the videos and shots that have left the feature, and that the export does not have anew."""
    passed: np.ndarray | None
    """With a filter and no ids, the origins of all videos that pass it now."""


def choose_contents(
    store: Store,
    feature: Feature,
    named: set[str] | None,
    where: Where,
    since: Since | None,
    passed_before: np.ndarray | None,
    with_moves: bool,
) -> Contents:
    """Choose among the `named` videos and shots, or among all. A compacted shard raises FileNotFoundError."""
    is_filtered, selected = bool(parse_where(where).texts), named
    changed = since.changed(store, feature) if since else np.arange(len(feature))
    if since and with_moves:
        changed = np.union1d(changed, np.flatnonzero(since.are_new(feature)[feature.catalogue.locations]))
    if named is not None:
        video_of_id = feature.videos_of(named) if since else feature.require(named)
        selected = set(video_of_id)
        changed = np.intersect1d(changed, feature.numbers_of_ids(digests_of(video_of_id.values())))
    elif passed_before is not None:
        selected = set(filter(None, feature.ids_of(changed)))
    numbers, units, passing = changed, None, changed
    if (selected := selected_ids(store, selected, where, [feature], may_be_empty=True)) is not None:
        video_of_id = feature.videos_of(selected)
        passing = feature.numbers_of_ids(digests_of(video_of_id.values()))
        numbers = np.intersect1d(changed, passing)
        if any(unit != video for unit, video in video_of_id.items()):
            units = set(itertools.compress(video_of_id, np.isin(passing, numbers)))

    def may_be_named(origins: np.ndarray, id_digests: np.ndarray) -> np.ndarray:
        is_selected = np.ones(len(origins), bool) if named is None else np.isin(id_digests, digests_of(named))
        return is_selected if passed_before is None else is_selected & (positions_in(passed_before, origins) >= 0)

    removals, shots = _former_ids(store, feature, numbers, since, may_be_named), set[str]()
    if since:
        hidden = feature.catalogue.removals[since.are_new(feature)[feature.catalogue.removals]]
        entries = feature.entries[hidden]
        hidden = hidden[_had_rows(entries) & may_be_named(entries["origin"], entries["id_digest"])]
        left_out = np.setdiff1d(changed, numbers, assume_unique=True)
        if passed_before is None:
            left_out = _may_have_passed(store, feature, since, left_out)
        else:
            left_out = left_out[positions_in(passed_before, feature.origins[left_out]) >= 0]
        removals += _with_whole_store(store, _of_entries(feature, hidden, "origin", since), since, may_be_named)
        removals += _of_videos(store, feature, left_out)
        if feature.spec.shots:
            was_sent = may_be_named(feature.origins[numbers], feature.id_digests()[numbers])
            shots = _shots_that_went(store, feature, numbers[was_sent], units, since)

    passed = None
    if is_filtered and named is None:
        now, earlier = feature.origins[np.unique(passing)], changed[:0] if passed_before is None else passed_before
        decided = np.sort(np.append(now, np.array([removal.video.origin for removal in removals], np.int64)))
        passed = np.sort(np.append(earlier[positions_in(decided, earlier) < 0], now), kind="stable")
    ids = list({removal.id for removal in removals})
    is_anew = np.isin(feature.numbers_of_ids(digests_of(ids)), numbers)
    return Contents(numbers, units, removals, sorted(shots.union(itertools.compress(ids, ~is_anew))), passed)


def _with_whole_store(
    store: Store, of_feature: list[SentRemoval], since: Since, may_be_named: _Naming
) -> list[SentRemoval]:
    """Send the removals from the whole store for all features, as the receiver may have one that is retired here."""
    listed = Removals(store).feature
    positions = listed.first_entries[since.are_new(listed)[listed.first_entries]]
    entries = listed.entries[positions]
    is_sent = (entries["shots_digest"] == WHOLE_STORE) & _had_rows(entries)
    is_sent &= may_be_named(entries["claimed"], entries["id_digest"])
    origins = set(entries["claimed"][is_sent].tolist())
    is_sent &= ~np.isin(entries["claimed"], [removal.video.origin for removal in of_feature])
    # Such an entry lacks the claim. No video has -1, so the receiver goes by the file.
    others = _of_entries(listed, positions[is_sent], "claimed", None)
    return [removal._replace(is_everywhere=removal.video.origin in origins) for removal in of_feature] + [
        SentRemoval(video, sent._replace(claimed=-1), is_everywhere=True) for video, sent, _ in others
    ]


def _had_rows(removals: np.ndarray) -> np.ndarray:
    """Tell the removals of videos from those of mere failures, which know nothing of any content."""
    return (removals["fingerprint"] != 0) | (removals["duration"] != 0)


def _shots_that_went(
    store: Store, feature: Feature, numbers: np.ndarray, units: set[str] | None, since: Since
) -> set[str]:
    """Return the shots that were removed from these videos, or that their earlier rows have and the export lacks."""
    listed, origins = Removals(store).feature, feature.origins[numbers]
    records = listed.first_entries[since.are_new(listed)[listed.first_entries]]
    records = records[listed.entries["shots_digest"][records] == ONE_SHOT]
    records = records[np.isin(listed.entries["claimed"][records], origins)]
    is_earlier = (feature.entries["count"] > 0) & ~since.are_new(feature)
    if units is None:
        is_earlier[feature.catalogue.chunks] = False
    earlier = np.flatnonzero(is_earlier)
    earlier = earlier[np.isin(feature.entries["origin"][earlier], origins)]
    shots = set(listed.texts_at("ids", records))
    for group in np.split(earlier, run_bounds(np.cumsum(feature.entries["count"][earlier]) // _ROWS_AT_ONCE)[1:-1]):
        shots.update(np.asarray(feature.rows_at(group).shots).tolist() if len(group) else ())
    affected = np.union1d(listed.entries["claimed"][records], feature.entries["origin"][earlier])
    for block in feature.blocks_of(feature.numbers_of_origins(affected)):
        pairs = zip(block.ids, block.videos, strict=True)
        shots.difference_update(shot for shot, video in pairs if units is None or shot in units or video in units)
    return shots


def _may_have_passed(store: Store, feature: Feature, since: Since, numbers: np.ndarray) -> np.ndarray:
    """Keep the videos that were stored before, and have other columns now."""
    entries = feature.entries[feature.first_entries[numbers]]
    was_there = (entries["claimed"] < _moment_ns(since)) | ~since.with_new_rows(feature)[numbers]
    is_restored = ~was_there & np.isin(entries["origin"], Removals(store).feature.entries["claimed"])
    return numbers[is_restored | was_there & np.isin(entries["origin"], since.relabelled(store))]


def _former_ids(
    store: Store,
    feature: Feature,
    numbers: np.ndarray,
    since: Since | None,
    may_be_named: _Naming,
) -> list[SentRemoval]:
    """Return the removed videos whose id is now that of an exported one, or which were restored under another id."""
    listed = Removals(store).feature
    positions = np.append(listed.first_entries, listed.catalogue.removals)
    positions = positions[listed.entries["shots_digest"][positions] == WHOLE_STORE]
    entries = listed.entries[positions]
    holders, now = feature.numbers_of_ids(entries["id_digest"]), feature.numbers_of_origins(entries["claimed"])
    is_former = np.isin(holders, numbers)
    if since:
        is_former |= (
            (now >= 0) & since.are_new(listed)[positions] & may_be_named(entries["claimed"], entries["id_digest"])
        )
    is_former &= holders != now
    for other in store.video_features() if is_former.any() else ():
        holders = other.numbers_of_ids(entries["id_digest"])
        is_former &= (holders < 0) | (holders != other.numbers_of_origins(entries["claimed"]))
    # Such an entry has the origin as `claimed`, and so lacks the claim.
    removals = _of_entries(listed, positions[is_former], "claimed", None)
    return [SentRemoval(video, sent._replace(claimed=0), is_everywhere=True) for video, sent, _ in removals]


def _of_entries(feature: Feature, positions: np.ndarray, origin: str, since: Since | None) -> list[SentRemoval]:
    """Return a removal for each of these entries, whose field `origin` has its video's origin."""
    entries = feature.entries[positions]
    # A video that was claimed since may have been restored, and the receiver would then know an earlier claim.
    claims = np.where(entries["claimed"] < (_moment_ns(since) if since else 0), entries["claimed"], 0)
    as_of = entries["written"]
    fields = entries[origin], entries["size"], entries["fingerprint"], as_of, 0 * as_of, claims
    videos = map(SentVideo, *(values.tolist() for values in fields))
    return list(map(SentRemoval, feature.texts_at("ids", positions), videos))


def _of_videos(store: Store, feature: Feature, numbers: np.ndarray) -> list[SentRemoval]:
    pairs = zip(feature.ids_of(numbers), sent_records(store, feature, numbers), strict=True)
    return [SentRemoval(video, SentVideo.of(record)) for video, record in pairs if video]


def _moment_ns(since: Since) -> int:
    """Return the time before which nothing is new, as far as clocks agree."""
    return max(since.earliest_ns, int(since.seen.max(initial=0)))
