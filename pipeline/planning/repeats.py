"""Naming the videos of a job whose content the store holds under another id too."""

import bisect
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np

from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry
from framebank.pipeline.store.job_remarks import Remarks
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of

_CONTENT = ["fingerprint", "size", "clip_start", "clip_end"]
_LEAST_FOR_A_FOLDER = 2


def note_repeats(
    store: Store, added: Sequence[str], replaced: Sequence[str], first_generation: int, remarks: Remarks
) -> None:
    """Remark on the videos that a job has `replaced`, or has `added` and claimed from a generation on."""
    features = store.extracted_features
    videos, added_ids, replaced_ids = _videos(features), digests_of(added), digests_of(replaced)
    is_new = np.isin(videos["id"], added_ids) & (videos["claimed"] >= first_generation)
    is_new |= np.isin(videos["id"], replaced_ids)
    fingerprints, counts = np.unique(videos["fingerprint"], return_counts=True)
    shared = np.intersect1d(fingerprints[(counts > 1) & (fingerprints != 0)], videos["fingerprint"][is_new])
    candidates = np.flatnonzero(np.isin(videos["fingerprint"], shared))

    def place(video: int) -> Entry | None:
        return features[videos["feature"][video]].location(videos["number"][video])

    places = [(video, entry) for video in candidates.tolist() if (entry := place(video))]
    places.sort(key=lambda pair: (is_new[pair[0]], pair[1].identity.claimed, pair[1].identity.id))
    firsts, folders = dict[object, Entry](), Counter[tuple[str, str]]()
    for video, entry in places:
        first = firsts.setdefault(videos[_CONTENT][video].item(), entry)
        if is_new[video] and first is not entry:
            remarks.repeats.add(entry.identity.id)
            remarks.same_as[entry.identity.id] = first.identity.id
            if first.identity.claimed < first_generation and (pair := _differing_folders(first.source, entry.source)):
                folders[pair] += 1
    for (old, new), count in folders.most_common(1):
        paths = sorted(entry.source for entry in map(place, np.flatnonzero(is_new).tolist()) if entry)
        below = bisect.bisect(paths, f"{new}0") - bisect.bisect(paths, f"{new}/")  # "0" follows "/"
        if count >= max(below, _LEAST_FOR_A_FOLDER):
            remarks.repeated_folder = [old, new]


def _videos(features: list[Feature]) -> np.ndarray:
    """Return a record for each video, from the first of the features that has it."""
    fields = [(name, "<f8" if "clip" in name else "<i8") for name in (*_CONTENT, "origin", "claimed")]
    kind = np.dtype([*fields, ("id", "<i8"), ("feature", "<i8"), ("number", "<i8")])
    tables, seen = [], np.zeros(0, np.int64)
    for which, feature in enumerate(features):
        numbers = np.flatnonzero(~np.isin(feature.origins, seen))
        table, positions = np.empty(len(numbers), kind), feature.first_entries[numbers]
        for name, _ in fields:
            table[name] = feature.entries[name][positions]
        table["id"], table["feature"], table["number"] = feature.id_digests()[numbers], which, numbers
        tables.append(table)
        seen = np.append(seen, table["origin"])
    return np.concatenate(tables)


def _differing_folders(one: str, other: str) -> tuple[str, str] | None:
    """Return what is left of two paths without the names in which both end, if they end in one file's name."""
    parts, other_parts = one.split("/"), other.split("/")
    alike = len(os.path.commonprefix([parts[::-1], other_parts[::-1]]))  # noqa: RUF071
    alike = min(alike, len(parts) - 2, len(other_parts) - 2)
    return ("/".join(parts[:-alike]), "/".join(other_parts[:-alike])) if alike > 0 and one != other else None
