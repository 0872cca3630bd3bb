"""BLIP, from a checkpoint in LAVIS's layout or in transformers'. Its text side runs on transformers' modules."""

import functools
from collections.abc import Sequence

import torch
from transformers import BlipTextConfig, BlipTextModel

from framebank.extractors.backbones import lavis
from framebank.extractors.base import Checkpoint, loading
from framebank.extractors.weights.state import State, built, check_nothing_left, linear_from, read_state, renamed, take

# Momentum copies, queues, the temperature and the caption decoder serve training only.
_FOR_TRAINING = r"^\w+_m\.|queue|^temp$|position_ids$|^text_decoder\."
_MATCH_TOKENS = 35


def text_config(state: State, vision_width: int) -> BlipTextConfig:
    """Return transformers' config for the tensors of BLIP's text encoder or decoder."""
    settings = lavis.bert_settings(state) | lavis.embedding_settings(state)
    # The two tokens that BLIP adds to BERT's come last: [DEC], then [ENC].
    return BlipTextConfig(**settings, encoder_hidden_size=vision_width, bos_token_id=settings["vocab_size"] - 2)


class Blip(lavis.LavisExtractor):
    """BLIP's image and text encoders, and its matching head."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = self._state()
        self.preprocess, vision_width = lavis.vision_input(state, checkpoint.card.side)
        take(state, "vision_model.")
        text = take(state, "text_encoder.")
        config = text_config(text, vision_width)
        self.text = built(lambda: BlipTextModel(config, add_pooling_layer=False), text)
        self.vision_proj, self.text_proj, self.itm_head = (
            linear_from(state, name).to(device, torch.float32) for name in ("vision_proj", "text_proj", "itm_head")
        )
        check_nothing_left(state)
        self.dim = self.vision_proj.out_features
        self._tokenizer = lavis.Tokenizer(checkpoint.companions["vocab.txt"], device)

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.vision_proj(self._class_token_tower(pixels)[:, 0])

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        ids, mask = self._tokenizer([lavis.cleaned(text) for text in texts], self.text.config.max_position_embeddings)
        return self.text_proj(self._placed_text_model()(ids, mask).last_hidden_state[:, 0])

    def token_ids(self, text: str) -> list[int]:
        return self._tokenizer([lavis.cleaned(text)], self.text.config.max_position_embeddings)[0][0].tolist()

    def word_table(self) -> torch.nn.Embedding:
        return self.text.embeddings.word_embeddings

    def match(self, pixels: torch.Tensor, text: str) -> torch.Tensor:
        ids, mask = self._tokenizer([lavis.cleaned(text)] * len(pixels), _MATCH_TOKENS)
        # transformers would leave [CLS] here, but the head was trained on [ENC].
        ids[:, 0] = self.text.config.vocab_size - 1
        tokens = self._placed_text_model()(ids, mask, encoder_hidden_states=self._whole_tower(pixels)).last_hidden_state
        return self.itm_head(tokens[:, 0]).softmax(1)[:, 1]

    def _state(self) -> State:
        return renamed(read_state(self.checkpoint.weights), lavis.VISION_NAMES, _FOR_TRAINING)

    # Each is built on first use, so that a search by text reads neither.
    @functools.cached_property
    def _class_token_tower(self) -> lavis.VisionTower:
        with loading(self.checkpoint.card.name, self.checkpoint.path):
            return lavis.VisionTower(self, self._state(), keeps_patches=False)

    @functools.cached_property
    def _whole_tower(self) -> lavis.VisionTower:
        with loading(self.checkpoint.card.name, self.checkpoint.path):
            return lavis.VisionTower(self, self._state())

    def _placed_text_model(self) -> BlipTextModel:
        """Return the text model on the device. Placing it on first use spares an extraction from reading it."""
        return self.placed(self.text, keeps_weights=True)
