"""How much a store holds: the bytes of its folders, and the number of a feature's shots."""

from contextlib import suppress

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.backends.paths import LocalPath, StorePath
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.video_ids import digests_of


def bytes_below(path: StorePath) -> int:
    """Return the size of a file, or of all files in a folder. Links to further folders are not followed."""
    with suppress(OSError, FramebankError):  # it has been deleted meanwhile, or is not ours to read
        if not path.is_dir():
            return path.size_bytes()
        children = (path / name for name in path.names())
        return sum(path.each(bytes_below, [child for child in children if not _is_link_to_folder(child)]))
    return 0


def _is_link_to_folder(path: StorePath) -> bool:
    return isinstance(path, LocalPath) and path.is_symlink() and path.is_dir()


def count_shots(feature: Feature, numbers: np.ndarray) -> int:
    """Count the shots of the videos with these numbers, without reading their rows."""
    if not (feature.spec.shots and len(numbers)):
        return 0
    chunk_counts = np.diff(feature.catalogue.bounds)[numbers]
    positions = feature.catalogue.chunks[runs(feature.catalogue.bounds[numbers], chunk_counts)]
    order = np.argsort(positions)
    positions, is_split = positions[order], (chunk_counts > 1).repeat(chunk_counts)[order]
    shards = feature.shard_bounds.searchsorted(positions, "right") - 1
    bounds, count, of_split = run_bounds(shards), 0, set[tuple[int, int]]()
    try:
        for span in map(slice, bounds[:-1], bounds[1:]):
            shard, entries = feature.shards[shards[span][0]], feature.entries[positions[span]]
            shots = shard.shot_of_row[runs(entries["offset"], entries["count"].astype(np.int64))]
            chunks = np.arange(len(entries)).repeat(entries["count"])
            firsts = run_bounds(chunks, shots)[:-1]
            count += int((~is_split[span][chunks[firsts]]).sum())
            # A shot can be in several chunks of a long video, so those are told apart by their ids.
            if len(firsts := firsts[is_split[span][chunks[firsts]]]):
                names = digests_of(shard.texts("shot_ids")[shots[firsts]])
                of_split.update(zip(entries["origin"][chunks[firsts]].tolist(), names.tolist(), strict=True))
    except FileNotFoundError:  # a compaction has replaced a shard
        numbers = (later := feature.reopened()).numbers_of_origins(feature.origins[numbers])
        return count_shots(later, numbers[numbers >= 0])
    return count + len(of_split)
