"""Validating a retrieval head during its training, with the scores that search would give."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from framebank.heads.folder import Card
from framebank.heads.retrieval.inputs import RetrievalHead
from framebank.heads.retrieval.laff import twins_of
from framebank.heads.retrieval.metrics import ranks_at, retrieval_metrics
from framebank.heads.retrieval.pairs import CaptionSet, Pairs, folder_order
from framebank.index.scoring.bank import QueryBank, bank_embeddings
from framebank.index.scoring.rule import Rule, unit_scores
from framebank.index.search.head_rows import head_bank, head_blocks
from framebank.pipeline.queries.encoders import Encoder
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.feature import Feature

_TEXTS_AT_ONCE = 512


class Validation:
    """Ranks the validation videos for their captions exactly as `eval retrieval` does."""

    def __init__(self, sets: Sequence[CaptionSet], pairs: Pairs, encoders: Sequence[Encoder]) -> None:
        self._pairs = pairs
        self._bank_embeddings = [bank_embeddings(encoder, sets[0].folder.parent) for encoder in encoders]
        # The stores and their ids must be in the order in which `Pairs` numbers the videos.
        self._stores: list[tuple[list[Feature], list[str]]] = []
        for folder in sorted({caption_set.folder for caption_set in sets}, key=folder_order):
            store_sets = [caption_set for caption_set in sets if caption_set.folder == folder]
            self._stores.append(
                (store_sets[0].features, sorted({name for caption_set in store_sets for name in caption_set.ids}))
            )

    @torch.no_grad()
    def of_head(self, head: RetrievalHead) -> dict[str, float]:
        """Measure how `search` ranks with the head."""

        def blocks(features: list[Feature], ids: list[str]) -> Iterable[Block]:
            videos = sorted(set(features[0].videos_of(ids).values()))
            numbers = np.array([[feature.number_of(video) for video in videos] for feature in features])
            return (block for _, block in head_blocks(head, features, numbers))

        count = len(self._pairs)
        batches = np.split(np.arange(count), range(_TEXTS_AT_ONCE, count, _TEXTS_AT_ONCE))
        queries = torch.cat([head.embed_texts(self._pairs.texts(batch)).cpu() for batch in batches])
        bank = head_bank(head, self._bank_embeddings) if head.settings.penalty_weight else None
        return self._metrics(self._table(blocks, queries, bank))

    def zero_shot(self, card: Card) -> dict[str, dict[str, float]]:
        """Measure how `search` ranks without the head: by each feature with a text side, and by their mean."""
        texts, tables = self._pairs.texts(np.arange(len(self._pairs))), {}
        for feature_index, text_index in twins_of(card):

            def blocks(features: list[Feature], ids: list[str], index: int = feature_index) -> Iterable[Block]:
                return features[index].blocks(ids)

            bank = QueryBank(self._bank_embeddings[text_index])
            tables[card.features[feature_index].spec.name] = self._table(blocks, texts[text_index].cpu(), bank)
        if len(tables) > 1:
            tables["equal-weight fusion"] = np.mean(list(tables.values()), axis=0)
        return {name: self._metrics(table) for name, table in tables.items()}

    def _table(
        self,
        blocks: Callable[[list[Feature], list[str]], Iterable[Block]],
        queries: torch.Tensor,
        bank: QueryBank | None,
    ) -> np.ndarray:
        """Return the scores as captions x videos. `blocks` gives the rows of one store's ids."""
        tables = []
        for features, ids in self._stores:
            column_of, table = {name: n for n, name in enumerate(ids)}, np.full((len(ids), len(queries)), -np.inf, "f4")
            for block in blocks(features, ids):
                scores = unit_scores(block, queries.numpy(), Rule("blend", bank)).T
                # A shot's score counts both in the shot's column and in its video's column.
                for names, unit in zip(zip(block.ids, block.videos, strict=True), scores, strict=True):
                    for column in {column_of[name] for name in names if name in column_of}:
                        np.maximum(table[column], unit, out=table[column])
            tables.append(table)
        return np.concatenate(tables).T

    def _metrics(self, table: np.ndarray) -> dict[str, float]:
        return retrieval_metrics(ranks_at(table, self._pairs.video_of))
