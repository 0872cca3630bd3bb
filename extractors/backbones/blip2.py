"""BLIP-2's first stage, from a checkpoint in LAVIS's layout or in transformers', whose Q-Former it runs on."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import Blip2QFormerConfig, Blip2QFormerModel

from framebank.extractors.backbones import lavis
from framebank.extractors.base import Checkpoint, loading
from framebank.extractors.weights.state import State, built, check_nothing_left, linear_from, read_state, renamed, take

QFORMER_NAMES = (
    (r"Qformer\.bert\.embeddings\.LayerNorm\.", "qformer.layernorm."),
    (r"Qformer\.bert\.embeddings\.", "embeddings."),
    (r"Qformer\.bert\.", "qformer."),
    (r"attention\.self\.", "attention.attention."),
)
_PROJECTION_NAMES = ((r"^(vision|text)_proj\.", r"\1_projection."),)
_FOR_TRAINING = r"^temp$|position_ids$|^Qformer\.cls\."
# BLIP-2 reads the output of EVA's 39th block, so the file's 40th block and classifier are not used.
_EVA_SURPLUS = r"^(blocks\.39|norm|fc_norm|head)\."
_EVA_HEAD_WIDTH = 88
_MATCH_TOKENS = 32


def first_stage_state(weights: Sequence[Path], eva: Path | None, discard: str) -> State:
    """Read the first stage's tensors under transformers' names.

    The vision transformer comes from the `eva` file, unless the checkpoint holds a fine-tuned one.
    """
    state = renamed(read_state([eva]), [("^", "visual_encoder.")], _EVA_SURPLUS) if eva else {}
    return renamed(state | read_state(weights), (*lavis.VISION_NAMES, *QFORMER_NAMES, *_PROJECTION_NAMES), discard)


def qformer(state: State, prefix: str, cross_attention_frequency: int) -> Blip2QFormerModel:
    """Remove the tensors under a prefix from the state, and build a Q-Former from them."""
    tensors = take(state, prefix)
    config = Blip2QFormerConfig(
        **lavis.bert_settings(tensors, "intermediate_query"),
        encoder_hidden_size=tensors["encoder.layer.0.crossattention.attention.key.weight"].shape[1],
        cross_attention_frequency=cross_attention_frequency,
        use_qformer_text_input="encoder.layer.0.intermediate.dense.weight" in tensors,
    )
    return built(lambda: Blip2QFormerModel(config), tensors)


class FirstStage(lavis.LavisExtractor):
    """The vision transformer and the Q-Former."""

    @abstractmethod
    def read_first_stage(self) -> State:
        """Read the checkpoint's tensors with `first_stage_state`."""

    def load_first_stage(self, state: State) -> None:
        """Build the Q-Former and its queries. Their tensors and the vision transformer's are removed from the state."""
        self.preprocess, _ = lavis.vision_input(state, self.checkpoint.card.side)
        take(state, "vision_model.")
        self.qformer = self.placed(qformer(state, "qformer.", cross_attention_frequency=2), keeps_weights=True)
        self.queries = state.pop("query_tokens").to(self.device, torch.float32)

    @functools.cached_property
    def image_tokens(self) -> lavis.VisionTower:
        """Build the vision transformer on first use, so that a search by text never reads its billion weights."""
        with loading(self.checkpoint.card.name, self.checkpoint.path):
            # LAVIS's last norm has torch's default epsilon, where transformers gives it that of the blocks.
            return lavis.VisionTower(self, self.read_first_stage(), _EVA_HEAD_WIDTH, last_eps=1e-5)

    def query_outputs(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the Q-Former's output for each picture and each learned query."""
        queries = self.queries.expand(len(pixels), -1, -1)
        return self.qformer(queries, encoder_hidden_states=self.image_tokens(pixels)).last_hidden_state


class Blip2Queries(FirstStage):
    """BLIP-2 whose row is its 32 queries' unit vectors side by side. Search scores a row by the best of them."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = self.read_first_stage()
        self.load_first_stage(state)
        words, self.positions = (
            state.pop(f"embeddings.{kind}_embeddings.weight").to(device, torch.float32) for kind in ("word", "position")
        )
        self.words = torch.nn.Embedding.from_pretrained(words)
        self.vision_projection, self.text_projection, self.itm_head = (
            linear_from(state, name).to(device, torch.float32)
            for name in ("vision_projection", "text_projection", "itm_head")
        )
        check_nothing_left(state)
        self.dim = self.queries.shape[1] * self.vision_projection.out_features
        self._tokenizer = lavis.Tokenizer(checkpoint.companions["vocab.txt"], device)

    def read_first_stage(self) -> State:
        eva = self.checkpoint.companions.get("eva_vit_g.pth")
        return first_stage_state(self.checkpoint.weights, eva, _FOR_TRAINING)

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.vision_projection(self.query_outputs(pixels)), dim=-1).flatten(1)

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        words, mask = self._embedded(texts, len(self.positions))
        return self.text_projection(self.qformer(words, query_length=0, attention_mask=mask).last_hidden_state[:, 0])

    def token_ids(self, text: str) -> list[int]:
        return self._tokenizer([lavis.cleaned(text)], len(self.positions))[0][0].tolist()

    def word_table(self) -> torch.nn.Embedding:
        return self.words

    def match(self, pixels: torch.Tensor, text: str) -> torch.Tensor:
        words, _ = self._embedded([text], _MATCH_TOKENS)
        queries_and_words = torch.cat([self.queries, words], dim=1).expand(len(pixels), -1, -1)
        query_count = self.queries.shape[1]
        tokens = self.qformer(
            queries_and_words, query_count, encoder_hidden_states=self.image_tokens(pixels)
        ).last_hidden_state
        return self.itm_head(tokens[:, :query_count]).mean(1).softmax(1)[:, 1]

    def _embedded(self, texts: Sequence[str], max_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the texts' word embeddings with their positions added, and the padding mask."""
        ids, mask = self._tokenizer([lavis.cleaned(text) for text in texts], max_tokens)
        return self.words(ids) + self.positions[: ids.shape[1]], mask


class Blip2(Blip2Queries):
    """BLIP-2 whose row is the mean of its 32 queries' unit vectors, at unit length."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        self.dim = self.vision_projection.out_features

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return F.normalize(super().encode(pixels).unflatten(1, (-1, self.dim)).mean(1), dim=-1)
