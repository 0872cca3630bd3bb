"""How much a store holds: the bytes of its folders, and the number of a feature's shots."""

from contextlib import suppress

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import LocalPath, StorePath
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.shot_ids import shots_by_shard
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
    is_split, count, of_split = np.diff(feature.catalogue.bounds)[numbers] > 1, 0, set[tuple[int, int]]()
    try:
        for shard, videos, shots in shots_by_shard(feature, numbers):
            count += int((~is_split[videos]).sum())
            # A shot can be in several chunks of a long video, so those are told apart by their ids.
            if (are_split := is_split[videos]).any():
                names = digests_of(shard.texts("shot_ids")[shots[are_split]])
                of_split.update(zip(videos[are_split].tolist(), names.tolist(), strict=True))
    except FileNotFoundError:  # a compaction has replaced a shard
        numbers = (later := feature.reopened()).numbers_of_origins(feature.origins[numbers])
        return count_shots(later, numbers[numbers >= 0])
    return count + len(of_split)
