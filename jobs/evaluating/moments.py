"""Measuring how well annotated moments are found."""

from pathlib import Path
from typing import cast

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.heads.datasets.moments import cleaned, read_moments, read_predictions, spellings, stored
from framebank.heads.moments.spans import moment_metrics, suppressed
from framebank.heads.moments.task import AnnotatedVideo, by_video, measured
from framebank.index.moments.locating import Locator
from framebank.index.moments.with_words import clear_places
from framebank.index.scoring.hits import Hit
from framebank.index.search.asked_words import checked_word_weight
from framebank.index.search.library import Library
from framebank.index.search.places import Words
from framebank.jobs.evaluating.zero_shot import NMS, zero_shot_candidates
from framebank.options.definition import takes
from framebank.options.training import EvaluateMomentsOptions
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.results import MomentMeasures
from framebank.spelling import option

_VIDEOS_AT_ONCE = 256


@takes(EvaluateMomentsOptions)
def evaluate_moments(options: EvaluateMomentsOptions) -> MomentMeasures:
    """Return Rank@n at IoU=m in percent for a head, for zero-shot similarity, or for a file of `predictions`.

    Every annotated video must be stored, unless `ids` leaves it out.
    """
    store = options.store
    path = Path(options.annotations)
    moments = read_moments(path, "validation")
    wanted_ids = read_ids(options.ids, store, lambda: (name for moment in moments for name in spellings(moment.video)))
    if options.where:
        if store is None:
            raise UsageError(f"{option('where')} needs {option('store')}, which holds the columns")
        wanted_ids = selected_ids(Store(store), wanted_ids, options.where)
    if options.predictions:
        # A query without a key goes by its place in the file, so number them before any is left out.
        numbered = [moment._replace(key=moment.key or str(number)) for number, moment in enumerate(moments)]
        wanted = [moment for moment in numbered if not wanted_ids or wanted_ids.intersection(spellings(moment.video))]
        moments, repairs = cleaned(path, wanted)
        predicted = read_predictions(Path(options.predictions), [moment.key for moment in moments])
        metrics = moment_metrics(predicted, [moment.spans for moment in moments], options.strict)
    elif store is None:
        raise UsageError(f"give {option('store')} or {option('predictions')}")
    else:
        locator = Locator(library := Library(store), options.model, options.head)
        moments, missing = stored(moments, locator.space.feature, wanted_ids)
        if missing or not moments:
            cause = (
                f"lacks {some_of(missing)}. {option('ids')} can leave them out"
                if missing
                else f"has no video of {path}"
            )
            raise FramebankError(f"{locator.space.feature.folder}: {cause}")
        moments, repairs = cleaned(path, moments)
        videos, candidates = by_video(locator.space.feature, moments), []
        if not locator.head:
            candidates = zero_shot_candidates(locator.space, videos)
        else:
            for first in range(0, len(videos), _VIDEOS_AT_ONCE):
                batch = videos[first : first + _VIDEOS_AT_ONCE]
                candidates += locator.head.candidates([(video.footage(), video.texts) for video in batch])
        nms = locator.head.settings.nms if locator.head else NMS
        if library.words and (weight := checked_word_weight(options.words)):
            candidates = _with_words(locator, library.words, weight, videos, candidates, nms)
        metrics = measured(videos, candidates, nms, options.strict)
    counts = {"queries": len(moments), "videos": len({moment.video for moment in moments})}
    return cast(MomentMeasures, counts | metrics | {"repairs": repairs})


def _with_words(
    locator: Locator,
    words: Words,
    weight: float,
    videos: list[AnnotatedVideo],
    candidates: list[tuple[np.ndarray, np.ndarray]],
    nms: float,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Blend each text's words into its spans and scores, as `locate` does."""
    blended, queries = [], ((video.video_id, text) for video in videos for text in video.texts)
    for (video, text), (spans, scores) in zip(queries, candidates, strict=True):
        if not (clear := clear_places(words.among([video], [locator.space.feature]), text)):
            blended.append((spans, scores))
            continue
        hits = [Hit.of(video, float(scores[n]), *spans[n]) for n in suppressed(spans, scores, nms, len(scores))]
        hits = locator.with_words(text, hits, clear, weight)
        blended.append((np.array([(hit.start, hit.end) for hit in hits]), np.array([hit.score for hit in hits])))
    return blended
