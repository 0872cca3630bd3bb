"""CLIP's state of every token of a text, which models such as Moment-DETR take in place of one embedding."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from framebank.extractors.backbones.clip import Clip
from framebank.extractors.text.clip_text import ClipText
from framebank.extractors.weights.state import read_state, renamed

_NOT_OF_THE_TOWER = r"^(?!token_embedding\.|positional_embedding|transformer\.|ln_final\.|text_projection)"
_TEXTS_PER_TREE = 16


class ClipTokens(ClipText):
    """The text tower of one of OpenAI's CLIP models, read at every token and before its projection."""

    def __init__(self, model: Clip) -> None:
        state = renamed(read_state(model.checkpoint.weights), [], discard=_NOT_OF_THE_TOWER)
        self.projection: np.ndarray = state["text_projection"].float().numpy()
        """The matrix that turns the last token's state into the text's embedding."""
        state["text_projection"] = torch.eye(len(self.projection))
        super().__init__(state, model.text_tokens, model.device, model.texts_in_int16)

    def states(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield each text's token states as a float32 (token, channel) array, from the start token to the end token."""
        transformer = self._packed or self._plain
        sequences = self._tokenized(texts, 0, [0] * len(texts))
        for first in range(0, len(sequences), _TEXTS_PER_TREE):
            # Attention is causal, so a token's state is the vector of the prefix that ends with it.
            prefixes = [
                [sequence[: position + 1] for position in range(len(sequence))]
                for sequence in sequences[first : first + _TEXTS_PER_TREE]
            ]
            distinct = dict.fromkeys(prefix for text_prefixes in prefixes for prefix in text_prefixes)
            nodes = {prefix: number for number, prefix in enumerate(distinct)}
            states = self._leaf_vectors(transformer, nodes, list(nodes), None).float().cpu().numpy()
            yield from (states[[nodes[prefix] for prefix in text_prefixes]] for text_prefixes in prefixes)
