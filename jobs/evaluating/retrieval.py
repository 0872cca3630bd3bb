"""Measuring search on videos with captions."""

from pathlib import Path
from typing import cast

from framebank.errors import UsageError
from framebank.heads.datasets.captions import read_captions, stored_captions
from framebank.heads.retrieval.metrics import ranks_of, retrieval_metrics
from framebank.jobs.searching.library import opened_library
from framebank.options.definition import takes
from framebank.options.shared import Ranking
from framebank.options.training import EvaluateRetrievalOptions
from framebank.pipeline.store.selection import selected_with_shots
from framebank.results import RetrievalMeasures
from framebank.spelling import option

_SCORES_AT_ONCE = 1 << 25


@takes(EvaluateRetrievalOptions)
def evaluate_retrieval(options: EvaluateRetrievalOptions) -> RetrievalMeasures:
    """Search with each caption among the captioned videos, and return how well its video ranks.

    Every captioned video must be stored, unless `ids` leaves it out. `captions` names a column of the store's
    metadata, in place of a file of `annotations`. With `ray`, the videos are scored by tasks on that cluster.
    """
    if (options.annotations is None) == (options.captions is None):
        raise UsageError(f"give either {option('annotations')} or {option('captions')}")
    with opened_library(options.store, options.ray) as library:
        ranker = library.ranker(**options.keywords(Ranking))
        wanted = selected_with_shots(library.store, options.ids, options.where, ranker.features)
        if options.annotations is None:
            held = {video for feature in ranker.features for video in feature.ids if wanted is None or video in wanted}
            queries = stored_captions(library.store, str(options.captions), [], held)
        else:
            queries = read_captions(Path(options.annotations), wanted)
        videos = sorted({caption.video for caption in queries})
        captions_at_once, ranks = max(1, _SCORES_AT_ONCE // len(videos)), []
        for first in range(0, len(queries), captions_at_once):
            true_videos, texts = zip(*queries[first : first + captions_at_once], strict=True)
            ranks += ranks_of(ranker.table(texts, videos), videos, true_videos).tolist()
    return cast(RetrievalMeasures, {"queries": len(queries), "videos": len(videos)} | retrieval_metrics(ranks))
