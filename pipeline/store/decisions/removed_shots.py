"""The list of removed shots, and dropping their rows.

A shot's removal is an entry in the removals' folder, with `ONE_SHOT` as `shots_digest`, its video's origin as
`claimed`, and `details` that say which video and which times. To restore the shot, that entry is itself removed.
The video's rows are stored again without the shot's, and keep their `shots_digest`, so no rerun finds them outdated.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import ONE_SHOT, Removals, hide_entries
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Kind, Rows, Shot, digest
from framebank.pipeline.store.format.listing import DERIVED, new_run_name
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store

_SAME_TIME_SECONDS = 0.001
# Finding out whether rows still have a removed shot means reading them, so the rows that have none are remembered.
_CHECKED = "rows-without-removed-shots"


class RemovedShot(NamedTuple):
    """A shot's removal, or the lifting of one."""

    entry: Entry
    spans: list[Shot]
    """The shot as each feature had it."""
    twins: list[str]
    """The ids of the video's other shots that had the same times."""

    @classmethod
    def of(cls, entry: Entry) -> "RemovedShot":
        details = json.loads(entry.details or "{}")
        spans = [[math.nan if time is None else time for time in span] for span in details.get("spans", [[None] * 2])]
        return cls(entry, [Shot(start, end, entry.identity.id) for start, end in spans], details.get("twins", []))

    def means(self, shot: Shot) -> bool:
        """Tell whether this is the shot. Its id alone will not do, since editing a table numbers shots anew."""
        return any(
            _overlap_mostly(span, shot)
            if shot.id == span.id
            else have_same_times(span, shot) and shot.id not in self.twins
            for span in self.spans
        )

    def lifted(self, generation: int) -> Entry:
        """Return the entry that restores the shot."""
        return replace(self.entry, kind=Kind.REMOVED, generation=generation)


def have_same_times(one: Shot, other: Shot) -> bool:
    return abs(one.start - other.start) <= _SAME_TIME_SECONDS and abs(one.end - other.end) <= _SAME_TIME_SECONDS


def _overlap_mostly(one: Shot, other: Shot) -> bool:
    """Tell whether half of the shorter shot lies in the other, or the times are unknown."""
    shared = min(one.end, other.end) - max(one.start, other.start)
    shortest = min(one.end - one.start, other.end - other.start)
    return math.isnan(sum(one[:2] + other[:2])) or shared >= shortest / 2 - _SAME_TIME_SECONDS


def shots_of(rows: Rows) -> list[Shot]:
    """Return the shots of one video's rows."""
    assert rows.shots is not None
    bounds = run_bounds(rows.shots)
    return list(map(Shot, rows.start[bounds[:-1]].tolist(), rows.end[bounds[1:] - 1].tolist(), rows.shots[bounds[:-1]]))


class RemovedShots:
    """A snapshot of the removals of shots, and of those that were lifted. It is false if there are neither."""

    def __init__(self, store: Store) -> None:
        self.feature = feature = Removals(store).feature
        positions = np.append(feature.first_entries, feature.catalogue.removals)
        positions = positions[feature.entries["shots_digest"][positions] == ONE_SHOT]
        origins = feature.entries["claimed"][positions]
        if len(positions):
            aliases, of_alias = Metadata(store).aliases_of(origins)
            origins, positions = np.append(origins, aliases), np.append(positions, positions[of_alias])
        order = np.argsort(origins)
        self._store, self._origins, self._positions = store, origins[order], positions[order]

    def __bool__(self) -> bool:
        return len(self._origins) > 0

    def of(self, origin: int) -> tuple[list[RemovedShot], list[RemovedShot]]:
        """Return the removals of a video's shots that stand, and those that were lifted."""
        positions = self._positions[self._origins.searchsorted(origin) : self._origins.searchsorted(origin, "right")]
        try:
            found = [RemovedShot.of(self.feature.entry_at(position)) for position in positions.tolist()]
        except FileNotFoundError:  # a compaction has replaced a shard
            vars(self).update(vars(RemovedShots(Store(self._store.path))))
            return self.of(origin)
        return [s for s in found if s.entry.kind == Kind.ROWS], [s for s in found if s.entry.kind != Kind.ROWS]

    def concern(self, origins: np.ndarray) -> np.ndarray:
        """Tell for each video whether a shot of it is, or once was, removed."""
        return np.isin(origins, self._origins)

    def states(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the origins of the videos with removed shots, and for each a number that changes with those."""
        stands = self.feature.entries["kind"][self._positions] == Kind.ROWS
        records = self.feature.entries[self._positions[stands]]
        origins, firsts = np.unique(self._origins[stands], return_index=True)
        keys = paired(records["origin"], records["generation"])
        return origins, np.bitwise_xor.reduceat(keys, firsts) if len(keys) else keys


def finish_shot_removals(store: Store, is_dry: bool = False) -> set[str]:
    """Store without their removed shots the videos that still have any, and return the ids of those shots."""
    dropped, file = set[str](), store.path / DERIVED / _CHECKED
    if not RemovedShots(store):
        return dropped
    checked = earlier = np.zeros(0, np.int64)
    with suppress(FileNotFoundError, ValueError):
        checked = earlier = np.frombuffer(file.read_bytes(), "<i8")
    # Rows that were written are checked again, since another writer may have dropped other shots at the same time.
    while True:
        try:
            found, checked = _drop_once(store, checked, is_dry)
        except FileNotFoundError:  # a compaction has replaced a shard
            store.refresh()
            continue
        dropped |= found
        if is_dry or not found:
            break
        store.refresh()
    if not (is_dry or np.array_equal(checked, earlier)):
        with suppress(FramebankError):  # which costs only time
            file.publish(checked.astype("<i8").tobytes())
    return dropped


def _drop_once(store: Store, checked: np.ndarray, is_dry: bool) -> tuple[set[str], np.ndarray]:
    """Drop the removed shots from the rows that were not `checked`. Return their ids, and what is checked now."""
    removed, dropped, sound = RemovedShots(store), set[str](), [checked[:0]]
    origins, states = removed.states()
    for feature in (feature for feature in store.video_features() if feature.spec.shots):
        numbers = feature.numbers_of_origins(origins)
        keys, numbers = states[numbers >= 0], numbers[numbers >= 0]
        keys = paired(keys, feature.versions[numbers]) ^ digest(feature.name)
        changed: list[int] = []
        for group in filter(len, feature.in_disk_order(numbers[~np.isin(keys, checked)])):
            kept = {}
            for number, (_, rows) in zip(group.tolist(), feature.read_as_opened(group), strict=True):
                standing = removed.of(int(feature.origins[number]))[0]
                if shots := [shot.id for shot in shots_of(rows) if any(s.means(shot) for s in standing)]:
                    kept[number] = rows.take(~np.isin(np.asarray(rows.shots), shots))
                    dropped.update(shots)
            changed += kept
            if kept and not is_dry:
                _store_again(feature, kept)
        sound.append(keys[~np.isin(numbers, changed)])
    return dropped, np.concatenate(sound)


def _store_again(feature: Feature, kept: dict[int, Rows]) -> None:
    """Store the videos with these numbers with these rows only, and hide those that have none left."""
    if emptied := [number for number, rows in kept.items() if not len(rows.start)]:
        hide_entries(feature, feature.catalogue.locations[emptied])
    if entries := list(_with_rows(feature, ((number, rows) for number, rows in kept.items() if len(rows.start)))):
        write_shard(feature.folder, feature.spec, entries, new_run_name())


def _with_rows(feature: Feature, videos: Iterable[tuple[int, Rows]]) -> Iterator[Entry]:
    for number, rows in videos:
        first, newest = (feature.entry_at(at[number]) for at in (feature.first_entries, feature.catalogue.locations))
        # Just above the old rows, so that a running job's win. Writers with other rows must not choose the same,
        # and those with the same rows must: a store's own choice would outrank the moves that later copies bring.
        generation = newest.generation + 1 + rows.checksum() % (1 << 16)
        entry = replace(first, generation=generation, source=newest.source, state=newest.state)
        details = newest.details or first.details  # an import renews them by a move
        yield replace(entry, rows=rows, first_row=0, total_rows=len(rows.start), details=details)


def shot_details(video: str, spans: Sequence[Shot], twins: Iterable[str]) -> dict[str, object]:
    """Return the `details` that `RemovedShot` reads."""
    times = dict.fromkeys(tuple(None if math.isnan(time) else time for time in span[:2]) for span in spans)
    return {"video": video, "spans": list(times), "twins": sorted(twins)}
