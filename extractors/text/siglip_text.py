"""SigLIP's tokenizer and text tower. They give transformers' results without importing it, which takes seconds."""

import json
import re
import string
from collections.abc import Sequence
from typing import Any

import torch
from sentencepiece import SentencePieceProcessor

from framebank.extractors.base import Checkpoint
from framebank.extractors.linear import layers
from framebank.extractors.text.large_bpe import LargeBpe
from framebank.extractors.transformer.block import BlockWeights, TransformerShape
from framebank.extractors.transformer.text_tower import TextTower, TextTransformer
from framebank.extractors.weights.state import State, TensorReader

_WORD_START = "▁"
_UNKNOWN = "<unk>"
# The text that checks int16 against fp32 is cut to this length, which saves time and still includes some padding.
_TEST_TOKENS = 16
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


def siglip_shape(config: dict[str, Any]) -> TransformerShape:
    """Return the shape of either SigLIP encoder, from that encoder's config."""
    return TransformerShape(config["num_attention_heads"], config["layer_norm_eps"], "gelu_tanh")


def siglip_block(tensors: TensorReader, number: int) -> BlockWeights:
    """Read the weights of one block of either SigLIP encoder, under transformers' names."""
    prefix = f"encoder.layers.{number}"
    return BlockWeights(
        attention_norm=tensors.affine(f"{prefix}.layer_norm1"),
        qkv=tuple(tensors.affine(f"{prefix}.self_attn.{letter}_proj") for letter in "qkv"),
        out=tensors.affine(f"{prefix}.self_attn.out_proj"),
        mlp_norm=tensors.affine(f"{prefix}.layer_norm2"),
        up=tensors.affine(f"{prefix}.mlp.fc1"),
        down=tensors.affine(f"{prefix}.mlp.fc2"),
    )


class SiglipTokenizer:
    """SentencePiece on a text without its punctuation, cut or padded to a fixed length."""

    def __init__(self, checkpoint: Checkpoint, length: int) -> None:
        settings = json.loads(checkpoint.companions["tokenizer_config.json"].read_bytes())
        self._model = SentencePieceProcessor(model_proto=checkpoint.companions["spiece.model"].read_bytes())
        self._length = length
        self._lowers_case = settings.get("do_lower_case", True)
        self._end_id = self._model.piece_to_id(settings.get("eos_token", "</s>"))
        self._padding_id = self._model.piece_to_id(settings.get("pad_token", "</s>"))
        self._marker_ids = {_UNKNOWN: self._model.unk_id(), "</s>": self._model.piece_to_id("</s>")} | {
            token["content"]: int(token_id) for token_id, token in settings.get("added_tokens_decoder", {}).items()
        }
        self._markers = re.compile(f"({'|'.join(map(re.escape, self._marker_ids))})")
        self._lead_in_tokens = len(self._model.encode(_UNKNOWN))

    def token_ids(self, text: str) -> list[int]:
        """Return the ids of a text's tokens, followed by the end token and the padding."""
        # SentencePiece refuses the lone surrogates that stand for undecodable bytes of a command line.
        text = _WORD_START + text.encode(errors="ignore").decode().replace(_WORD_START, " ")
        ids: list[int] = []
        for span in self._markers.split(text):
            ids += [self._marker_ids[span]] if span in self._marker_ids else self._plain_ids(span)
        if len(ids) > 1 and ids[0] == self._model.piece_to_id(_WORD_START) and ids[1] in self._marker_ids.values():
            del ids[0]
        ids = ids[: self._length - 1]
        if ids[-1:] != [self._end_id]:
            ids.append(self._end_id)
        return ids + [self._padding_id] * (self._length - len(ids))

    def _plain_ids(self, text: str) -> list[int]:
        words = (text.lower() if self._lowers_case else text).translate(_WITHOUT_PUNCTUATION).split()
        # After a lead-in, SentencePiece does not mark the first token as the start of a word.
        return self._model.encode(_UNKNOWN + " ".join(words))[self._lead_in_tokens :]


class Siglip2Tokenizer:
    """Gemma's tokenizer on a text in lower case, on which SigLIP 2 was trained, cut or padded to a fixed length."""

    def __init__(self, checkpoint: Checkpoint, length: int) -> None:
        self._bpe = LargeBpe(checkpoint.companions["tokenizer.json"])
        self._length = length
        self._padding_id = self._bpe.tokenizer_for("<pad>").token_to_id("<pad>")
        if self._padding_id is None:
            raise ValueError("its tokenizer is neither SigLIP's nor Gemma's")

    def token_ids(self, text: str) -> list[int]:
        """Return the ids of a text's tokens, followed by the end token and the padding."""
        text = text.encode(errors="ignore").decode().lower()
        tokenizer = self._bpe.tokenizer_for(text)
        tokenizer.enable_truncation(self._length)
        tokenizer.enable_padding(length=self._length, pad_id=self._padding_id)
        return tokenizer.encode(text).ids


class SiglipText(TextTower):
    """SigLIP's text encoder. It attends to the padding too, and is read at the last position."""

    def __init__(
        self, checkpoint: Checkpoint, state: State, config: dict[str, Any], device: torch.device, in_int16: bool
    ) -> None:
        state.pop("embeddings.position_ids", None)
        tensors = TensorReader(state)
        blocks = [siglip_block(tensors, number) for number in range(config["num_hidden_layers"])]
        final_norm, head = tensors.affine("final_layer_norm"), tensors.affine("head")
        super().__init__(siglip_shape(config), blocks, final_norm, head, device, in_int16)
        self.words = torch.nn.Embedding.from_pretrained(tensors["embeddings.token_embedding.weight"].to(device))
        self._positions = tensors["embeddings.position_embedding.weight"].to(device)
        tensors.check_all_read()
        tokenizer_class = SiglipTokenizer if "spiece.model" in checkpoint.companions else Siglip2Tokenizer
        self.tokenizer = tokenizer_class(checkpoint, len(self._positions))

    def encode(self, texts: Sequence[str]) -> torch.Tensor:
        """Return one vector per text. Gradients reach whatever a hook on `words` puts among the tokens."""
        tokens = self.words(self._ids(texts)) + self._positions
        length = tokens.shape[1]
        tokens_at_once = layers.CPU_TOKENS if self.device.type == "cpu" else len(tokens) * length
        transformer, tokens_at_once = self._plan(tokens.requires_grad, tokens_at_once)
        return torch.cat([transformer(batch, [length - 1]) for batch in tokens.split(max(1, tokens_at_once // length))])

    def _test_vector(self, transformer: TextTransformer, text: str) -> torch.Tensor:
        tokens = (self.words.weight[self._ids([text])] + self._positions)[:, :_TEST_TOKENS]
        return transformer(tokens, [tokens.shape[1] - 1])

    def _ids(self, texts: Sequence[str]) -> torch.Tensor:
        return torch.tensor([self.tokenizer.token_ids(text) for text in texts], device=self.device)
