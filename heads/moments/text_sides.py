"""The text sides: MGQP's, its ablations, and the baselines'. Each gives two vectors for a sentence in a video."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from framebank.extractors.base import ModelCard, loading
from framebank.extractors.weights.finding import hub_folder
from framebank.heads.moments.primitives import parse
from framebank.heads.moments.settings import MomentSettings
from framebank.pipeline.queries.encoders import Encoder
from framebank.pipeline.store.backends.paths import StorePath

_GLOBAL_PROMPTS = 4
_PROMPTS_AT_ONCE = 256
_MAX_CACHED = 200_000


class FrozenTextTower:
    """The backbone's text encoder. It is not an `nn.Module`, so it is neither trained, copied nor saved with a head."""

    def __init__(self, encoder: Encoder, store: StorePath | None) -> None:
        self._encoder, self._store = encoder, store
        self._sentences: dict[str, np.ndarray] = {}
        self._caches: list[tuple[torch.Tensor, dict[tuple[int, str], torch.Tensor]]] = []

    def __deepcopy__(self, _: object) -> "FrozenTextTower":
        return self

    @property
    def word_width(self) -> int | None:
        """The width of the model's word embeddings, or None if it does not expose them."""
        table = self._encoder.loaded.word_table()
        return None if table is None else table.embedding_dim

    def sentences(self, texts: Sequence[str]) -> torch.Tensor:
        """Return the texts' embeddings at unit length, encoding only those that are not cached."""
        if len(self._sentences) > _MAX_CACHED:
            self._sentences.clear()
        if uncached := [text for text in dict.fromkeys(texts) if text not in self._sentences]:
            self._sentences.update(zip(uncached, self._encoder.encode_texts(uncached, self._store), strict=True))
        return F.normalize(torch.from_numpy(np.stack([self._sentences[text] for text in texts])))

    def prompts(self, prompts: list[tuple[int, str]], contexts: torch.Tensor) -> torch.Tensor:
        """Embed prompts, each given as a context's number and a text. While contexts are frozen, results are cached."""
        if not contexts.numel():
            return self.sentences([text for _, text in prompts]).to(contexts.device)
        # While the contexts are being learned, their embeddings need gradients and cannot be reused.
        cache = {} if contexts.requires_grad and torch.is_grad_enabled() else self._cache_for(contexts)
        uncached, model = sorted(set(prompts) - cache.keys()), self._encoder.loaded
        for first in range(0, len(uncached), _PROMPTS_AT_ONCE):
            context_numbers, texts = zip(*uncached[first : first + _PROMPTS_AT_ONCE], strict=True)
            vectors = model.encode_prompts(texts, contexts.to(model.device), context_numbers)
            vectors = F.normalize(vectors.float()).to(contexts.device)
            cache.update(zip(zip(context_numbers, texts, strict=True), vectors, strict=True))
        return torch.stack([cache[prompt] for prompt in prompts])

    def _cache_for(self, contexts: torch.Tensor) -> dict[tuple[int, str], torch.Tensor]:
        """Return the prompt cache of these contexts. Two are kept: for the weights in training, and their average."""
        for cached_contexts, cache in self._caches:
            if len(cache) < _MAX_CACHED and torch.equal(cached_contexts, contexts):
                return cache
        self._caches = [*self._caches[-1:], (contexts.detach().clone(), {})]
        return self._caches[-1][1]


def refined(prompts: torch.Tensor, sentence: torch.Tensor, video: torch.Tensor) -> torch.Tensor:
    """Apply MGQP's multimodal refiner to unit vectors, and return batch x prompts x 2 dim.

    `video` is the mean of the whole video. The moment's mean would give the answer away.
    """
    halves = []
    for guide in (sentence, video):
        weights = torch.einsum("bpd,bd->bp", prompts, guide)
        mix = torch.einsum("bp,bpd->bd", weights, prompts)
        halves.append(prompts + mix[:, None])
    return torch.cat(halves, dim=2)


class _Centred(nn.Module):
    """Subtracts the running mean and scales up, since the direction that all texts share says nothing."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(shape))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.training:
            self.mean.lerp_(values.detach().mean(0), 0.1 if self.mean.any() else 1.0)
        return (values - self.mean) * values.shape[-1] ** 0.5


def _centred(settings: MomentSettings, *shape: int) -> nn.Module:
    return _Centred(*shape) if settings.centre_texts else nn.Identity()


class QuerySide(nn.Module):
    """The base of the text sides. Without a subclass it is the MMN-Feature baseline."""

    def __init__(self, width: int, settings: MomentSettings) -> None:
        super().__init__()
        self.settings = settings
        self.heads = nn.Sequential(_centred(settings, width), nn.LayerNorm(width), nn.Linear(width, 2 * settings.joint))

    def begin_epoch(self, epoch: int) -> None:
        """Freeze or thaw weights for an epoch. This base has none to change."""

    def fixed_prompts(self, text: str) -> Sequence[str]:
        """Return the prompts of a text that no learned context changes, so that they can be encoded beforehand."""
        return ()

    def forward(self, texts: Sequence[str], sentences: torch.Tensor, videos: torch.Tensor) -> torch.Tensor:
        """Return texts x 2 x joint: each text's embedding for the IoU loss, and for the contrastive one."""
        return F.normalize(self.heads(self.summary(texts, sentences, videos)).unflatten(1, (2, -1)), dim=2)

    def summary(self, texts: Sequence[str], sentences: torch.Tensor, videos: torch.Tensor) -> torch.Tensor:
        """Return one vector for each text. Here it is the frozen sentence embedding."""
        return sentences


class _Prompted(QuerySide):
    """A text side that learns context vectors, which the frozen tower reads before a prompt's words."""

    def __init__(
        self, width: int, settings: MomentSettings, tower: FrozenTextTower, templates: int, word_width: int
    ) -> None:
        super().__init__(width, settings)
        self.tower = tower
        self.contexts = nn.Parameter(0.02 * torch.randn(templates, settings.contexts, word_width))

    def begin_epoch(self, epoch: int) -> None:
        self.contexts.requires_grad_(epoch <= self.settings.context_epochs)


class Coop(_Prompted):
    """The CoOp baseline, which learns a context for the whole sentence. CoCoOp shifts it according to the video."""

    def __init__(self, dim: int, settings: MomentSettings, tower: FrozenTextTower, word_width: int) -> None:
        super().__init__(dim, settings, tower, 1, word_width)
        shift = nn.Sequential(nn.Linear(dim, max(dim // 16, 1)), nn.ReLU(), nn.Linear(max(dim // 16, 1), word_width))
        self.shift = shift if settings.variant == "cocoop" else None

    def summary(self, texts: Sequence[str], sentences: torch.Tensor, videos: torch.Tensor) -> torch.Tensor:
        if self.shift is None:
            return self.tower.prompts([(0, text) for text in texts], self.contexts)
        distinct_videos, context_numbers = videos.unique(dim=0, return_inverse=True)
        contexts = self.contexts + self.shift(distinct_videos)[:, None]
        return self.tower.prompts(list(zip(context_numbers.tolist(), texts, strict=True)), contexts)


class Mgqp(_Prompted):
    """MGQP's text side: prompts from the primitives, refined, then merged with the sentence by a transformer."""

    def __init__(self, dim: int, settings: MomentSettings, tower: FrozenTextTower, word_width: int) -> None:
        width = settings.query_width
        self._template_count = 1 if settings.variant == "no-primitives" else 3
        super().__init__(2 * width, settings, tower, self._template_count, word_width)
        self.heads[0] = nn.Identity()
        self.from_prompts = nn.Sequential(_centred(settings, self._template_count, 2 * dim), nn.Linear(2 * dim, width))
        self.from_sentence = nn.Sequential(_centred(settings, dim), nn.Linear(dim, width))
        if settings.variant != "no-incorporator":
            self.learned = nn.Parameter(0.02 * torch.randn(1 + _GLOBAL_PROMPTS, width))
            self.positions = nn.Parameter(0.02 * torch.randn(2 + self._template_count + _GLOBAL_PROMPTS, width))
            shape = width, settings.query_heads, 4 * width
            self.incorporator = nn.Sequential(
                *(
                    nn.TransformerEncoderLayer(*shape, 0.1, "gelu", batch_first=True, norm_first=True)
                    for _ in range(settings.query_layers)
                )
            )

    def _prompts(self, text: str) -> Sequence[str]:
        return (text,) if self.settings.variant == "no-primitives" else parse(text).prompts()

    def fixed_prompts(self, text: str) -> Sequence[str]:
        return () if self.settings.contexts else self._prompts(text)

    def summary(self, texts: Sequence[str], sentences: torch.Tensor, videos: torch.Tensor) -> torch.Tensor:
        variant = self.settings.variant
        prompts = self.tower.prompts(
            [prompt for text in texts for prompt in enumerate(self._prompts(text))], self.contexts
        )
        prompts = prompts.unflatten(0, (len(texts), -1))
        refined_prompts = prompts.repeat(1, 1, 2) if variant == "no-refiner" else refined(prompts, sentences, videos)
        tokens = torch.cat([self.from_prompts(refined_prompts), self.from_sentence(sentences)[:, None]], dim=1)
        if variant == "no-incorporator":
            return torch.cat([tokens[:, -1], tokens.mean(1)], dim=1)
        learned = self.learned.expand(len(texts), -1, -1)
        outputs = self.incorporator(torch.cat([learned[:, :1], tokens, learned[:, 1:]], dim=1) + self.positions)
        return torch.cat([outputs[:, 0], outputs[:, 1:-_GLOBAL_PROMPTS].mean(1)], dim=1)


class Bert(QuerySide):
    """MMN's text side: DistilBERT, which is fine-tuned and so is saved with the head."""

    def __init__(self, settings: MomentSettings) -> None:
        from transformers import AutoModel, AutoTokenizer
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        name = settings.bert
        folder = Path(name) if os.path.isdir(name) else hub_folder(ModelCard(name, "", repo=name))
        with loading("MMN's text encoder", folder):
            # transformers would otherwise fetch kernels from the hub, and run them.
            bert: Any = AutoModel.from_pretrained(
                folder, use_kernels=False, local_files_only=True, use_safetensors=True
            )
            self._tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
        super().__init__(bert.config.hidden_size, settings)
        self.bert = bert

    def begin_epoch(self, epoch: int) -> None:
        self.bert.requires_grad_(epoch > self.settings.frozen_epochs)

    def summary(self, texts: Sequence[str], sentences: torch.Tensor, videos: torch.Tensor) -> torch.Tensor:
        longest = self.bert.config.max_position_embeddings
        tokens = self._tokenizer(list(texts), padding=True, truncation=True, max_length=longest, return_tensors="pt")
        ids, mask = tokens["input_ids"].to(videos.device), tokens["attention_mask"].to(videos.device)
        return (self.bert(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def query_side(dim: int, settings: MomentSettings, tower: FrozenTextTower | None, word_width: int) -> QuerySide:
    """Make the text side of the variant in the settings. Only `mmn` has no frozen tower."""
    if tower is None:
        return Bert(settings)
    if settings.variant == "mmn-feature":
        return QuerySide(dim, settings)
    if settings.variant in ("coop", "cocoop"):
        return Coop(dim, settings, tower, word_width)
    return Mgqp(dim, settings, tower, word_width)
