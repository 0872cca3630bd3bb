"""Keeping a store's features in agreement: each id means one video, and each video has rows of one content.

Writers share no lock, so two jobs at once can give one id to two files, or two ids to one file. Each job calls
`settle_ids` after its last commit, so at least one of the two sees both claims. All who see them decide alike.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.feature import Feature, distinguished, some_of
from framebank.pipeline.store.format.entries import Entry, Identity, Kind
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store

log = logging.getLogger("framebank")


def misnamed_videos(store: Store) -> list[tuple[Feature, dict[int, Identity]]]:
    """Find videos that are stored under another id than the whole store gives them.

    Return each feature that has such videos, with the right identity per video number. An imported feature is looked at
    alone, since its videos may be those of another feature under other origins.
    """
    groups = [store.extracted_features, *([feature] for feature in store.features if feature.spec.imported)]
    try:
        return [misnamed for features in groups for misnamed in _misnamed_among(features)]
    except FileNotFoundError:
        store.refresh()
        return misnamed_videos(store)


def _misnamed_among(features: list[Feature]) -> list[tuple[Feature, dict[int, Identity]]]:
    """Grant claims from the earliest on, if both id and video are free. A video left over gets its origin appended."""
    claims = sorted(_contested_claims(features), key=lambda claim: _precedence(claim[0]))
    granted: dict[int, Identity] = {}
    taken_ids: set[str] = set()
    for identity, _, _ in claims:
        if identity.origin not in granted and identity.id not in taken_ids:
            granted[identity.origin] = identity
            taken_ids.add(identity.id)
    misnamed: dict[Feature, dict[int, Identity]] = {}
    for identity, feature, number in claims:
        right = granted.setdefault(identity.origin, identity._replace(id=distinguished(identity.id, identity.origin)))
        if right.id != identity.id:
            misnamed.setdefault(feature, {})[number] = right
    return list(misnamed.items())


def settle_ids(store: Store) -> None:
    """Store each misnamed video again under its right id, and refresh `store` if there was any."""
    misnamed = misnamed_videos(store)
    for feature, identities in misnamed:
        rename(feature, identities)
        names = some_of(identity.id for identity in identities.values())
        log.warning("%s: two jobs chose ids at once, so these are new: %s", feature.name, names)
    if misnamed:
        store.refresh()


def rename(feature: Feature, identities: dict[int, Identity]) -> None:
    """Store the videos with these numbers again, under these identities."""
    for numbers in feature.in_disk_order(np.array(list(identities))):
        if entries := list(_renamed(feature, {number: identities[number] for number in numbers.tolist()})):
            write_shard(feature.folder, feature.spec, entries, new_run_name())


def hide_outdated_rows(store: Store) -> None:
    """Hide the rows that were made from a file's old content, where another feature shows that the file changed."""
    features = store.extracted_features
    for feature in features:
        is_outdated = np.zeros(len(feature), bool)
        for other in features:
            if other is not feature:
                is_outdated |= _is_outdated_by(feature, other)
        if outdated := _unchanged_locations(feature, np.flatnonzero(is_outdated).tolist()):
            # Just above those rows, so that new ones from a job that is running now still win.
            removals = [
                replace(old, kind=Kind.REMOVED, generation=old.generation + 1, first_row=0, total_rows=0)
                for old in outdated.values()
            ]
            write_shard(feature.folder, feature.spec, removals, new_run_name())
            names = some_of(entry.identity.id for entry in removals)
            log.warning(
                "%s: dropped the rows of files that were replaced; extract it again for %s", feature.name, names
            )


def _precedence(identity: Identity) -> tuple[int, int, int, str]:
    # An id that has already had its origin appended goes before the plain one, so that it stays.
    return identity.claimed, identity.origin, -len(identity.id), identity.id


def _contested_claims(features: list[Feature]) -> Iterator[tuple[Identity, Feature, int]]:
    """Yield the claims of every video that has two ids, or that shares an id with another video."""
    if len(features) < 2 and not any(feature.catalogue.renamed.any() for feature in features):
        return
    origins = np.concatenate([feature.catalogue.origins for feature in features])
    ids = np.concatenate([feature.entries["id_digest"][feature.first_entries] for feature in features])
    shares_id = np.isin(ids, keys_with_two_values(ids, origins))
    contested_origins = np.union1d(keys_with_two_values(origins, ids), origins[shares_id])
    for feature in features:
        for number in np.flatnonzero(np.isin(feature.catalogue.origins, contested_origins)).tolist():
            yield feature.entry_at(feature.first_entries[number]).identity, feature, number


def keys_with_two_values(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the keys that stand beside more than one value."""
    order = np.argsort(keys)
    keys, values = keys[order], values[order]
    return keys[1:][(keys[1:] == keys[:-1]) & (values[1:] != values[:-1])]


def _renamed(feature: Feature, identities: dict[int, Identity]) -> Iterator[Entry]:
    """Yield the videos' rows under their new identities, just above their present generations."""
    videos = dict(zip(identities, feature.read(identities), strict=True))
    for number, location in _unchanged_locations(feature, list(identities)).items():
        if video := videos[number]:
            _, rows = video
            duration = float(feature.entries["duration"][feature.first_entries[number]])
            entry = replace(location, kind=Kind.ROWS, generation=location.generation + 1, identity=identities[number])
            yield replace(entry, rows=rows, first_row=0, total_rows=len(rows.start), duration=duration)


def _unchanged_locations(feature: Feature, numbers: list[int]) -> dict[int, Entry]:
    """Return the videos' newest entries, without those that a compaction shows to have changed since the snapshot."""
    generations = feature.entries["generation"][feature.catalogue.locations[numbers]].tolist()
    locations = zip(numbers, map(feature.location, numbers), generations, strict=True)
    return {number: entry for number, entry, generation in locations if entry and entry.generation == generation}


def _is_outdated_by(feature: Feature, other: Feature) -> np.ndarray:
    """Tell for each video of `feature` whether `other` has seen it later, with content that is known to differ."""
    numbers = positions_in(other.catalogue.origins, feature.catalogue.origins)
    is_shared = numbers >= 0
    here, there = feature.catalogue.locations[is_shared], other.catalogue.locations[numbers[is_shared]]

    def differs(field: str) -> np.ndarray:
        return feature.entries[field][here] != other.entries[field][there]

    # A sampled fingerprint and a full one differ for the same content too.
    is_other_content = differs("size") | (differs("fingerprint") & ~differs("sampled"))
    is_older = feature.entries["generation"][here] < other.entries["generation"][there]
    is_outdated = np.zeros(len(feature), bool)
    is_outdated[is_shared] = is_older & (is_other_content | differs("clip_start") | differs("clip_end"))
    return is_outdated
