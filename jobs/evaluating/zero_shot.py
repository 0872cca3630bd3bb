"""What `locate` finds without a head, in the form of a head's candidates, for measuring both alike."""

from collections.abc import Sequence

import numpy as np

from framebank.heads.moments.task import AnnotatedVideo
from framebank.heads.moments.timed_rows import TimedRows
from framebank.index.moments.appearances import appearances, once_each
from framebank.index.moments.choosing import batches
from framebank.index.scoring.timelines import Timelines
from framebank.index.search.spaces import Space
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.video_ids import digests_of

NMS = 0.0
"""No two moments overlap, so non-maximum suppression drops none."""
# The videos that are read together are scored for each other's texts too.
_VIDEOS_AT_ONCE = 32


def zero_shot_candidates(space: Space, videos: Sequence[AnnotatedVideo]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the spans and their scores for each text of each video, in order. The space must have all the videos."""
    texts = space.encode([text for video in videos for text in video.texts])
    candidates: list[tuple[np.ndarray, np.ndarray]] = []
    digests = digests_of(video.video_id for video in videos)
    row_counts = space.feature.row_counts[space.feature.numbers_of_ids(digests)] * [len(v.moments) for v in videos]
    # This makes one window table for all the videos, and not one for each few.
    space.despite_compaction(lambda: space.scanner(space.rule("text", "row"), lambda now: now.numbers_of_ids(digests)))
    for batch in (videos[span] for span in batches(row_counts, _VIDEOS_AT_ONCE)):
        batch_texts = texts.take(slice(len(candidates), len(candidates) + sum(len(video.moments) for video in batch)))
        timelines = space.timelines(batch_texts, [video.video_id for video in batch])
        for (moments,) in appearances(_one_for_each_text(timelines, batch, space.dim)):
            candidates.append((np.stack(moments[:2], 1), once_each(moments).scores))
    return candidates


def _one_for_each_text(timelines: Timelines, videos: Sequence[AnnotatedVideo], dim: int) -> Timelines:
    """Repeat each video for each of its texts, with that text's scores and with the times that a head is given."""
    repeats: list[tuple[str, Rows, np.ndarray]] = []
    for video in videos:
        number = timelines.number_of(video.video_id)
        rows, first = timelines.rows_of(number), timelines.bounds[number]
        _, start, end = TimedRows.of(rows, dim, video.moments[0].duration)
        scores = timelines.scores[len(repeats) : len(repeats) + len(video.moments), None, first : first + len(start)]
        repeats += [
            (video.video_id, Rows(rows.features[: len(start)], start, end), text_scores) for text_scores in scores
        ]
    return Timelines.of(repeats)
