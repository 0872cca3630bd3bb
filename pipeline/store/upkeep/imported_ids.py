"""Telling whether an imported video and another with its id are one video.

Published features are imported under the ids of the videos that they were made from, so a shared id means one video
unless the files or the rows show otherwise.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from framebank.pipeline.store.decisions.metadata import Metadata, alias_entry
from framebank.pipeline.store.feature import Feature, distinguished
from framebank.pipeline.store.format.entries import Entry, Identity, Rows
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import COLUMNS, FeatureSpec
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.upkeep.across_features import keys_with_two_values, rename

_COMPARED_ROWS = 256
# Two copies of one video have a pair of rows with at least this cosine. A few rows may be of different scenes.
_ALIKE_IF_LENGTHS_DIFFER, _ALIKE, _ALIKE_IF_FEW_ROWS = 0.95, 0.8, 0.4
_FEW_ROWS = 4
_LENGTH_TOLERANCE = 0.1


class VideoFacts(NamedTuple):
    """What one feature, or an export, knows about a video."""

    spec: FeatureSpec
    size: int
    """Of the video's file, or -1."""
    fingerprint: int
    """Of the video's file, or 0."""
    rows: Callable[[], Rows | None]

    @classmethod
    def stored(cls, feature: Feature, number: int) -> "VideoFacts":
        fields = feature.entries[feature.first_entries[number]]
        fingerprint = 0 if feature.spec.imported or fields["sampled"] else int(fields["fingerprint"])
        return cls(feature.spec, int(fields["size"]), fingerprint, lambda: (feature.read([number])[0] or (0, None))[1])


def are_different(one: VideoFacts, other: VideoFacts) -> bool:
    """Tell whether two videos are known to differ: by their files, or else by the rows of one model."""
    if one.size != other.size and min(one.size, other.size) >= 0:
        return True
    if one.fingerprint and other.fingerprint:
        return one.fingerprint != other.fingerprint
    specs = one.spec, other.spec
    if len({(spec.model, spec.step) for spec in specs}) > 1 or len({spec.weights for spec in specs} - {""}) > 1:
        return False
    rows, other_rows = one.rows(), other.rows()
    return rows is not None and other_rows is not None and _rows_differ(rows, other_rows)


def settle_namesakes(store: Store) -> tuple[list[str], list[str]]:
    """Decide, once for each pair of origins that share an id, whether they are one video.

    If so they become aliases, and otherwise the later one is renamed. Return the joined and the new ids.
    """
    features, metadata = list(store.video_features()), Metadata(store)
    aliases, joined, renamed = list[Entry](), [], defaultdict[Feature, dict[int, Identity]](dict)
    generation = store.new_generation()
    for holders in _undecided(features, metadata):
        identities = {origin: _identity(*places[0]) for origin, places in holders.items()}
        claims = sorted(filter(None, identities.values()), key=lambda identity: (identity.claimed, identity.origin))
        same = claims[:1]
        for identity in claims[1:]:
            pairs = itertools.product(holders[same[0].origin], holders[identity.origin])
            if any(are_different(VideoFacts.stored(*one), VideoFacts.stored(*other)) for one, other in pairs):
                for feature, number in holders[identity.origin]:
                    renamed[feature][number] = identity._replace(id=distinguished(identity.id, identity.origin))
            else:
                aliases += [alias_entry(identity.id, identity.origin, other.origin, generation) for other in same]
                same.append(identity)
        joined += [same[0].id] if len(same) > 1 else []
    for feature, new_identities in renamed.items():
        rename(feature, new_identities)
    if aliases := aliases + _aliases_of_twins(features, metadata, generation):
        write_shard(store.claim(Label(COLUMNS)).folder, COLUMNS, aliases, new_run_name())
    if aliases or renamed:
        store.refresh()
    return joined, sorted({identity.id for identities in renamed.values() for identity in identities.values()})


def _undecided(features: list[Feature], metadata: Metadata) -> list[dict[int, list[tuple[Feature, int]]]]:
    """For each id with origins that are not all aliases, return the features and video numbers of each origin."""
    if len(features) < 2 or not any(feature.spec.imported for feature in features):
        return []
    ids, origins = np.concatenate([f.id_digests() for f in features]), np.concatenate([f.origins for f in features])
    lowest_aliases, (aliases, positions) = origins.copy(), metadata.aliases_of(origins)
    np.minimum.at(lowest_aliases, positions, aliases)
    contested, holders = keys_with_two_values(ids, lowest_aliases), dict[int, dict[int, list[tuple[Feature, int]]]]()
    for feature in features:
        digests = feature.id_digests()
        for number in np.flatnonzero(np.isin(digests, contested)).tolist():
            holders.setdefault(digests[number], {}).setdefault(int(feature.origins[number]), []).append(
                (feature, number)
            )
    return list(holders.values())


def _aliases_of_twins(features: list[Feature], metadata: Metadata, generation: int) -> list[Entry]:
    """Return the aliases that give the columns of a hidden copy to the video that is visible in its place."""
    entries = {}
    for feature in (feature for feature in features if len(feature.catalogue.twins) and metadata):
        twins = feature.entries[feature.catalogue.twins]
        for origin, number in zip(twins["origin"].tolist(), feature.numbers_of_ids(twins["id_digest"]), strict=True):
            if visible := _identity(feature, number):
                entry = alias_entry(visible.id, visible.origin, origin, generation)
                entries[entry.identity.origin] = entry
    return [entry for key, entry in entries.items() if not metadata.feature.find("origin", key)]


def _identity(feature: Feature, number: int) -> Identity | None:
    return entry.identity if (entry := feature.location(number)) else None


def _rows_differ(one: Rows, other: Rows) -> bool:
    if one.features.shape[1] != other.features.shape[1]:
        return False
    vectors, other_vectors = _unit_vectors(one), _unit_vectors(other)
    lengths = [rows.end.max() - rows.start.min() for rows in (one, other)]
    # An imported video's length is known to a row. Unknown times are NaN, which differs from nothing.
    longest_row = max((rows.end - rows.start).max() if len(rows.start) > 1 else 0 for rows in (one, other))
    if abs(lengths[0] - lengths[1]) > longest_row + 1 + _LENGTH_TOLERANCE * max(lengths):
        alike = _ALIKE_IF_LENGTHS_DIFFER
    else:
        alike = _ALIKE if min(len(one.start), len(other.start)) >= _FEW_ROWS else _ALIKE_IF_FEW_ROWS
    return bool(len(vectors) and len(other_vectors) and (vectors @ other_vectors.T).max() < alike)


def _unit_vectors(rows: Rows) -> np.ndarray:
    """Return a sample of the rows, and their mean, which a pooled copy has. Rows of zeros are left out."""
    sample = rows.features[:: -(-len(rows.start) // _COMPARED_ROWS)].astype(np.float32)
    vectors = np.vstack([sample, sample.mean(0)])
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.maximum(lengths, 1e-9))[lengths[:, 0] > 0]
