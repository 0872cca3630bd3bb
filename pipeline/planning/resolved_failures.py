"""Forgetting the failures whose files were moved, deleted or stored under another id.

A failure whose video gets new rows needs none of this, since the rows outrank it.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from framebank.pipeline.planning.identity_claims import has_given_id
from framebank.pipeline.planning.stored_videos import StoredVideos
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.store.decisions.removals import hide_entries
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, digest


def forget_resolved_failures(feature: Feature, arguments: Iterable[str], generation: int) -> None:
    """Hide the failures from before a job's `generation` that something else has resolved.

    `arguments` are the job's sources as the user gave them.
    """
    positions = feature.catalogue.failures
    is_earlier = feature.entries["generation"][positions] < generation
    positions, failed_now = positions[is_earlier], set(feature.entries["id_digest"][positions[~is_earlier]].tolist())
    stored, places = StoredVideos([feature]), [_place_of(argument) for argument in arguments]
    with suppress(FileNotFoundError):  # a compaction has replaced a shard, and the next job will see to it
        is_resolved = [_is_resolved(feature.entry_at(position), stored, places, failed_now) for position in positions]
        if any(is_resolved):
            hide_entries(feature, positions[np.array(is_resolved)])


def _is_resolved(failure: Entry, stored: StoredVideos, places: Sequence[str], failed_now: set[int]) -> bool:
    """Tell whether a failure can be forgotten. `failed_now` has the digests of the ids that have failed in this job."""
    video, origin = failure.identity.id, failure.identity.origin
    if any(stored.holders(origin)):
        return False  # the stored rows are of the file's earlier content

    def is_later(entries: Iterable[Entry]) -> bool:
        return any(entry.generation > failure.generation for entry in entries)

    same_file = list(stored.with_clip_and("source_digest", digest(failure.source), failure.clip))
    has_new_path = has_given_id(failure) and any(
        known.identity.claimed > failure.generation for known in stored.with_id(video)
    )
    if has_new_path or is_later(same_file):
        return True
    # A file that a list names is still wanted, and may be a late upload.
    if failure.detail("listed_in"):
        return False
    may_have_moved = digest(video) in failed_now or is_later(stored.with_id(video))
    return (may_have_moved or failure.source.startswith(tuple(places))) and source_at(failure.source).is_gone()


def _place_of(argument: str) -> str:
    """Return what the paths of the videos that an argument finds begin with."""
    path = argument if "://" in argument else os.path.abspath(argument)
    if os.path.isfile(path):
        return f"{path}::"  # the members of an archive
    fixed = path if os.path.isdir(path) else min((path.partition(mark)[0] for mark in "*?[{"), key=len)
    return fixed if fixed != path else path.rstrip("/") + "/"
