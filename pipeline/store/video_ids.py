"""Which video an id stands for, in the store as a whole."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import all_to_bytes, digests_of_bytes
from framebank.pipeline.store.store import Store


def digests_of(ids: Iterable[str]) -> np.ndarray:
    return digests_of_bytes(all_to_bytes(ids))


def video_ids(store: Store) -> list[str]:
    """Return the id of each video that is stored or has failed."""
    features = list(store.video_features())
    stored = itertools.chain.from_iterable(feature.ids_of(np.argsort(feature.first_entries)) for feature in features)
    failed = (entry.identity.id for feature in features for entry in feature.failures())
    return list(filter(None, dict.fromkeys(itertools.chain(stored, failed))))


def origins_of(store: Store, id_digests: np.ndarray) -> np.ndarray:
    """Return the origin of the stored video with each id, or else of the file that last failed under it, or -1."""
    origins = np.full(len(id_digests), -1)
    for feature in store.video_features():
        unknown = np.flatnonzero(origins < 0)
        numbers = feature.numbers_of_ids(id_digests[unknown])
        origins[unknown[numbers >= 0]] = feature.origins[numbers[numbers >= 0]]
        if (numbers >= 0).all():
            return origins  # and the other features stay unopened
    for feature in store.video_features():
        failures = feature.entries[feature.catalogue.failures]
        failures = failures[np.lexsort((-failures["generation"], failures["id_digest"]))]
        found = np.append(failures["origin"], -1)[positions_in(failures["id_digest"], id_digests)]
        origins = np.where(origins < 0, found, origins)
    return origins


def newest_places(features: Sequence[Feature]) -> list[np.ndarray]:
    """Return for each feature the numbers of the videos whose file's place no other feature knows from later."""
    tables = [np.zeros((4, 0), np.int64)]
    for which, feature in enumerate(features):
        numbers = np.flatnonzero(feature.entries["stamp"][feature.catalogue.locations])
        generations = feature.entries["generation"][feature.catalogue.locations[numbers]]
        tables.append(np.stack([feature.origins[numbers], -generations, np.full(len(numbers), which), numbers]))
    table = np.hstack(tables)
    table = table[:, np.lexsort(table[1::-1])]
    _, _, whiches, numbers = table[:, run_bounds(table[0])[:-1]]
    return [numbers[whiches == which] for which in range(len(features))]
