"""Finding copies in a store, or between two."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.extractors.registry import resolve
from framebank.options.definition import takes
from framebank.options.searching import DuplicatesOptions
from framebank.pipeline.limits import MAX_ID_BYTES
from framebank.pipeline.outputs import OutputKind, check_output, write_output
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import digest, to_bytes
from framebank.pipeline.store.id_lists import unquoted
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.results import Duplicate
from framebank.spelling import option

if TYPE_CHECKING:
    from framebank.index.duplicates.pairing import ComparedVideos, Pair, Side
    from framebank.index.search.spaces import Space

log = logging.getLogger("framebank")

MOST_ROWS_WITHOUT_INDEX = 5_000_000
"""A temporary index is faster than the stored one, which rescores its hits, but it must fit in this process."""
# Without shots, the stored index rescores whole videos, which is too slow for long ones.
_MOST_ROWS_TO_RESCORE = 64


@takes(DuplicatesOptions)
def duplicates(options: DuplicatesOptions) -> list[Duplicate]:
    """Return the pairs of videos that share a stretch, each once, the most alike first. Nothing is removed.

    With `against`, `video` is in `store` and `other` in that store. `keep` is a file to write ids to: all but those
    of videos whose pictures and sound are in the kept ones, or with `against`, in that store. `drop_shared` leaves
    out every video that has a pair with `against` instead, as a test set needs.
    """
    store, against, keep = options.store, options.against, options.keep
    if options.drop_shared and (keep is None or against is None):
        raise UsageError(f"{option('drop_shared')} needs {option('against')} and {option('keep')}")
    if keep is not None:
        id_list = OutputKind("a list of this store's ids", lambda path: _is_id_list(path, Store(store)))
        check_output(keep, id_list, inputs=[options.ids])

    from framebank.index.duplicates.pairing import ComparedVideos, pairs_between, pairs_within
    from framebank.index.search.library import Library
    from framebank.jobs.searching.library import opened_library

    with opened_library(store, options.ray) as library:
        space = library.feature_space(options.model)
        feature = space.feature
        selected = selected_ids(library.store, options.ids, options.where, [feature])
        numbers = np.arange(len(feature)) if selected is None else _numbers_of(feature, selected)
        videos, others = ComparedVideos(feature, numbers), None
        if against is None:
            is_narrowed = len(numbers) < len(feature)
            pairs = pairs_within(videos if is_narrowed else _all_videos(space, bool(options.ray)))
        else:
            other_library = Library(against, library.cluster)
            if _is_same_store(library.store, other_library.store):
                if len(numbers) == len(feature):
                    raise UsageError(
                        f"{option('against', against)}: is the store itself; "
                        f"name a part with {option('ids')} or {option('where')}"
                    )
                others = ComparedVideos(feature, np.setdiff1d(np.arange(len(feature)), numbers))
            else:
                others = _all_videos(
                    other_library.feature_space(_counterpart(feature, other_library.store).name), bool(options.ray)
                )
            pairs = pairs_between(videos, others)
        if keep is not None:
            # It imports the decoders and torch, which listing pairs does without.
            from framebank.index.duplicates.cleaning import ids_left_out

            left_out = (
                {pair.one.video for pair in pairs} if options.drop_shared else ids_left_out(pairs, videos, others)
            )
            kept = sorted(video for video in feature.ids_of(numbers) if video and video not in left_out)
            write_output(keep, b"".join(map(_line_of, kept)))
            log.info("wrote %s, which keeps %s of %s videos", keep, f"{len(kept):,}", f"{len(numbers):,}")
    return sorted(map(_as_result, pairs), key=lambda pair: (-pair["score"], pair["video"], pair["other"]))


def _numbers_of(feature: Feature, ids: set[str]) -> np.ndarray:
    """Return the numbers of the videos with these ids, or with a shot that has one."""
    return np.unique(np.array([feature.number_of(video) for video in feature.require(ids).values()], int))


def _all_videos(space: Space, is_on_ray: bool) -> ComparedVideos:
    """Return all videos of a space, with the stored index if they are on Ray or too many for a temporary one."""
    from framebank.index.duplicates.pairing import ComparedVideos

    feature = space.feature
    has_short_units = feature.spec.shots or feature.row_count <= _MOST_ROWS_TO_RESCORE * len(feature)
    uses_index = has_short_units and (is_on_ray or feature.row_count > MOST_ROWS_WITHOUT_INDEX)
    return ComparedVideos(feature, np.arange(len(feature)), space.searcher() if uses_index else None)


def _is_same_store(one: Store, other: Store) -> bool:
    return os.path.realpath(str(one.path)) == os.path.realpath(str(other.path))


def _counterpart(feature: Feature, store: Store) -> Feature:
    """Return the feature of another store that has the same model and weights: if several, the largest."""
    spec = feature.spec
    fitting = [other for other in store.searchable if other.dim == feature.dim and _has_same_weights(feature, other)]
    if not fitting:
        held = ", ".join(store.labels) or "nothing"
        raise FramebankError(f"{store.path}: has no rows made with the weights of {feature.name}; it holds {held}")
    return max(fitting, key=lambda other: (len(other), other.spec.sampling == spec.sampling))


def _has_same_weights(one: Feature, other: Feature) -> bool:
    """Imported rows that name no weights count as made with the published ones, as they do in a search."""
    if one.spec.model != other.spec.model:
        return False
    weights = {one.spec.weights, other.spec.weights}
    return len(weights) == 1 or ("" in weights and resolve(one.spec.model).digest in weights)


def _line_of(video: str) -> bytes:
    """Return an id's line, in quotes where an id list would otherwise read another."""
    return to_bytes((video if unquoted(video) == video else '"' + video.replace('"', '""') + '"') + "\n")


def _is_id_list(path: Path, store: Store) -> bool:
    """Tell whether a file is as `keep` writes it: sorted lines of ids that the store has, or had."""
    digests = {number for feature in store.all_features for number in feature.entries["id_digest"].tolist()}
    previous = ""
    with path.open("rb") as file:
        while line := file.readline(4 * MAX_ID_BYTES):
            video = unquoted(line.decode("utf-8", "surrogateescape"))
            if video <= previous or line != _line_of(video) or not (digest(video) in digests or store.has_video(video)):
                return False
            previous = video
    return True


def _as_result(pair: Pair) -> Duplicate:
    (start, end), (other_start, other_end) = _span(pair.one), _span(pair.other)
    return Duplicate(
        video=pair.one.video,
        start=start,
        end=end,
        other=pair.other.video,
        other_start=other_start,
        other_end=other_end,
        score=round(pair.score, 4),
    )


def _span(side: Side) -> tuple[float | None, float | None]:
    return (round(side.start, 6), round(side.end, 6)) if side.is_timed else (None, None)
