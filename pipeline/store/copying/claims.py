"""All that a store says about which videos it has or had, as arrays."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.decisions.removals import entries_of_videos
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Kind
from framebank.pipeline.store.spec import REMOVALS
from framebank.pipeline.store.store import Store


class Claims:
    """The entries that name a video: its rows, failures and removals in every feature, and its recorded removals.

    Only entries that a compaction keeps are among them. Each array has a value for each *claim*.
    """

    def __init__(self, store: Store) -> None:
        self.store, removals = store, store.with_spec(REMOVALS)
        self.features = [*store.video_features(), removals]
        self._positions = [np.append(entries_of_videos(f), f.catalogue.removals) for f in self.features]
        self.bounds = bounds_of(np.array(list(map(len, self._positions))))
        self.origins, self.claimed = self.field("origin"), self.field("claimed")
        self.is_record, self.is_live = np.zeros(len(self.origins), bool), np.zeros(len(self.origins), bool)
        self.is_record[self.bounds[-2] :] = True
        self.origins[self.is_record] = self.claimed[self.is_record]
        self.claimed[self.is_record] = removals.entries["generation"][self._positions[-1]]
        for feature, first in zip(self.features[:-1], self.bounds.tolist(), strict=False):
            self.is_live[first : first + len(feature)] = True
        self.is_failure = self.field("kind") == Kind.FAILED

    def field(self, name: str, claims: np.ndarray | None = None) -> np.ndarray:
        """Return a field of these claims' entries, or of all."""
        if claims is None:
            return np.concatenate([f.entries[name][at] for f, at in zip(self.features, self._positions, strict=True)])
        return self.read(lambda feature, positions: feature.entries[name][positions], claims)

    def read(self, values_at: Callable[[Feature, np.ndarray], object], claims: np.ndarray) -> np.ndarray:
        """Return what a function gives for the positions of these claims' entries in each feature."""
        owners = self.bounds.searchsorted(claims, "right") - 1
        found = [
            np.asarray(values_at(feature, positions[claims[owners == number] - self.bounds[number]]))
            for number, (feature, positions) in enumerate(zip(self.features, self._positions, strict=True))
        ]
        values = np.empty(len(claims), np.result_type(*found))
        values[np.argsort(owners, kind="stable")] = np.concatenate(found)
        return values

    def with_content(self, claims: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return those of these claims that know a video's content, and a digest of each one's content and clip."""
        claims = claims[~self.is_failure[claims] & (self.field("fingerprint", claims) != 0)]
        # A sampled fingerprint shows the same content only together with the time stamp.
        contents = paired(
            self.field("fingerprint", claims), self.field("mtime_ns", claims) * self.field("sampled", claims)
        )
        for name in ("clip_start", "clip_end"):
            contents = paired(contents, (self.field(name, claims) + 0.0).view(np.int64))
        return claims, contents

    def origins_with_files(self) -> np.ndarray:
        """Return the origins of the stored videos whose files have a full fingerprint."""
        extracted = (feature for feature in self.features if not feature.spec.imported)
        known = (f.origins[(f.fingerprints() != 0) & ~f.entries["sampled"][f.first_entries]] for f in extracted)
        return np.concatenate([self.origins[:0], *known])


def find(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return where each wanted value first is among unsorted keys, or -1."""
    if not (len(keys) and len(wanted)):
        return np.full(len(wanted), -1)
    return np.array(pc.index_in(wanted, pa.array(keys)).fill_null(-1), np.int64)


def looked_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the value of the first key that equals each wanted one, or -1."""
    return np.append(values, -1)[find(keys, wanted)]


def highest(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the highest value among the keys that equal each wanted one, or -1."""
    if not len(wanted):
        return np.zeros(0, np.int64)
    firsts, result = find(keys, np.append(keys, wanted)), np.full(len(keys) + 1, -1)
    np.maximum.at(result, firsts[: len(keys)], values)
    return result[firsts[len(keys) :]]


def are_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return find(others, values) >= 0
