"""VideoCLIP's text side, for rows that were made elsewhere and imported."""

from collections.abc import Sequence

import torch
from transformers import BertConfig, BertModel

from framebank.errors import UsageError
from framebank.extractors.backbones import lavis
from framebank.extractors.backbones.modules import replace_linears
from framebank.extractors.base import Checkpoint, Extractor
from framebank.extractors.weights.state import built, check_nothing_left, read_state, renamed, take

# Of the model's 96 positions, 32 are the video's and one is a second [SEP].
_MAX_TEXT_TOKENS = 63


class VideoClip(Extractor):
    """VideoCLIP's BERT, which encodes queries. It cannot encode video."""

    has_int16 = True

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        unused = r"video_encoder\.|\.pooler\.|position_ids$"
        state = renamed(read_state(checkpoint.weights), [(r"^mmmodel\.", "")], unused)
        text = take(state, "text_encoder.")
        check_nothing_left(state)
        config = BertConfig(**lavis.bert_settings(text), **lavis.embedding_settings(text))
        self.text = built(lambda: BertModel(config, add_pooling_layer=False), text).to(device, torch.float32)
        if self.precision == "int16":
            replace_linears(self.text, "int16", device, keeps_weights=True)
        self.dim = config.hidden_size
        self._tokenizer = lavis.Tokenizer(checkpoint.companions["vocab.txt"], device)

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        raise UsageError("videoclip has only its text side here")

    def word_table(self) -> torch.nn.Embedding:
        return self.text.embeddings.word_embeddings

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        ids, mask = self._tokenizer(texts, _MAX_TEXT_TOKENS)
        # The mean is over the words and [SEP], without [CLS].
        tokens, weights = self.text(ids, mask).last_hidden_state[:, 1:], mask[:, 1:, None]
        return (tokens * weights).sum(1) / weights.sum(1)

    def token_ids(self, text: str) -> list[int]:
        return self._tokenizer([text], _MAX_TEXT_TOKENS)[0][0].tolist()
