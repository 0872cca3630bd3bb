"""The last stage of a search: a matching head on decoded frames."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from framebank.errors import UsageError
from framebank.extractors.base import Extractor, loading
from framebank.extractors.registry import ModelChoice
from framebank.extractors.resize import resize
from framebank.index.fusion.fusing import rescored
from framebank.index.scoring.hits import Hit
from framebank.pipeline.queries.encoders import Encoder
from framebank.pipeline.store.store import Store

MATCH_DEPTH = 32


class MatchingHead:
    """BLIP's or BLIP-2's matching head, which sees the text and each hit's best frame together."""

    def __init__(self, store: Store, named: str) -> None:
        self._store = store
        name = ModelChoice.parse(named).name
        stored = [feature for feature in store.features if name in (feature.name, feature.spec.model)]
        self._encoder = Encoder.of(stored[0], named) if stored else Encoder(name, "", named)
        if type(self._encoder.loaded).match is Extractor.match:
            raise UsageError(f"{name} has no matching head; blip and blip2 have one")

    def __call__(self, text: str, hits: list[Hit], known: Mapping[tuple[str, str], float] | None = None) -> list[Hit]:
        """Rescore the first `MATCH_DEPTH` hits with the matching head, and return all hits, best first.

        `known` has, by key, the probabilities of the hits that are there for their words and not for their picture.
        """
        if not hits:
            return hits
        known = known or {}
        probabilities = np.array([known.get(hit.key, 0.0) for hit in hits])
        if unknown := [rank for rank, hit in enumerate(hits[:MATCH_DEPTH]) if hit.key not in known]:
            probabilities[unknown] = self._probabilities(text, [hits[rank] for rank in unknown])
        # `rescored` breaks ties by position, so it needs the hits in the order of their ids.
        ranks_by_id = sorted(range(len(hits)), key=lambda rank: hits[rank].id)
        first_scores = np.array([[hits[rank].score for rank in ranks_by_id]])
        scores = rescored(first_scores, probabilities[None, ranks_by_id], MATCH_DEPTH)[0]
        new_hits = [hits[rank]._replace(score=score) for rank, score in zip(ranks_by_id, scores.tolist(), strict=True)]
        return sorted(new_hits, reverse=True)

    def _probabilities(self, text: str, hits: list[Hit]) -> np.ndarray:
        """Decode the frame at the middle of each hit, and return the probability that it matches the text."""
        from framebank.pipeline.playback.snapshots import pictures_at
        from framebank.pipeline.sources.stored import source_of

        model, ranks_by_video = self._encoder.loaded, defaultdict(list)
        for rank, hit in enumerate(hits):
            ranks_by_video[hit.video].append(rank)
        pixels = torch.zeros(len(hits), 3, *model.preprocess.size, dtype=torch.uint8)
        for video, ranks in ranks_by_video.items():
            middle_seconds = [(hits[rank].start + hits[rank].end) / 2 for rank in ranks]
            timestamps = [0 if math.isnan(seconds) else seconds for seconds in middle_seconds]
            for positions, picture in pictures_at(source_of(self._store, video), timestamps):
                hit_ranks = [ranks[position] for position in positions]
                pixels[hit_ranks] = resize(picture.pixels, model.preprocess, picture.pixel_aspect)
        return self._encoder.computed(functools.partial(self._matched, text, pixels))

    def _matched(self, text: str, pixels: torch.Tensor, model: Extractor) -> np.ndarray:
        with loading(self._encoder.model, None), torch.inference_mode():
            batches = pixels.split(model.batch_size)
            return torch.cat([model.match(batch.to(model.device), text).float().cpu() for batch in batches]).numpy()
