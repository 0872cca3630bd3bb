"""SigLIP and SigLIP 2, from a checkpoint in transformers' layout."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from framebank.extractors.base import Checkpoint, Extractor, loading
from framebank.extractors.linear.layers import INTEGER_PRECISIONS, Activation, Affine, Norm, exact_dtype
from framebank.extractors.linear.precision import Layer, linear_layer
from framebank.extractors.text.siglip_text import SiglipText, siglip_block, siglip_shape
from framebank.extractors.transformer.block import TransformerShape
from framebank.extractors.transformer.vit import VisionTransformer
from framebank.extractors.weights.hf_models import check_setting, config_of, preprocess_for
from framebank.extractors.weights.state import State, TensorReader, read_state, renamed, take

# What transformers assumes for either side where a checkpoint's config is silent.
_DEFAULTS: dict[str, Any] = {
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "layer_norm_eps": 1e-6,
    "hidden_size": 768,
    "hidden_act": "gelu_pytorch_tanh",
}


class _AttentionPool:
    """SigLIP's pooling head, in which one learned query attends to all tokens and an MLP follows."""

    def __init__(self, tensors: TensorReader, shape: TransformerShape, device: torch.device, precision: str) -> None:
        dtype = exact_dtype(precision)

        def on_device(layer: Affine) -> tuple[torch.Tensor, torch.Tensor]:
            return layer.weight.to(device, dtype, copy=True), layer.bias.to(device, dtype, copy=True)

        weight, bias = on_device(
            Affine(tensors["head.attention.in_proj_weight"], tensors["head.attention.in_proj_bias"])
        )
        query_weight, key_weight, self._value_weight = weight.view(3, shape.heads, -1, weight.shape[1])
        query_bias, _, self._value_bias = bias.view(3, shape.heads, -1)
        query = query_weight @ tensors["head.probe"].flatten().to(device, dtype) + query_bias
        # The query is constant, so it folds into the keys; their bias cancels in the softmax.
        self._scorer = torch.einsum("hd,hdw->hw", query, key_weight) / query.shape[1] ** 0.5
        self._token_norm = on_device(tensors.affine("post_layernorm"))
        # These layers' time goes into reading their weights, which are smallest in int16.
        in_layers = "int16" if precision in INTEGER_PRECISIONS else "autograd"

        def layer(weights: Affine, norm: Norm | None = None, activation: Activation = "none") -> Layer:
            return linear_layer(weights.to(device, torch.float32, copy=True), in_layers, device, norm, activation)

        self._out = layer(tensors.affine("head.attention.out_proj"))
        up = tensors.affine("head.mlp.fc1").after_norm(tensors.affine("head.layernorm"))
        self._up = layer(up, Norm(shape.eps), "gelu_tanh")
        self._down = layer(tensors.affine("head.mlp.fc2"))
        self._eps = shape.eps
        self.dim = weight.shape[1]

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = F.layer_norm(tokens.to(self._scorer.dtype), (self.dim,), *self._token_norm, self._eps)
        means = (tokens @ self._scorer.T).softmax(1).transpose(1, 2) @ tokens
        values = torch.einsum("bhw,hdw->bhd", means, self._value_weight) + self._value_bias
        pooled = self._out(values.flatten(1).float())
        return self._down(self._up(pooled), pooled)


class Siglip(Extractor):
    """SigLIP. Each side is loaded when it is first used."""

    half_is_safe = True
    has_int16 = has_int8 = True
    keeps_texts_apart = True
    first_word = 0

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        # The error of bf16 has been measured on these weights only.
        self.bf16_is_safe = checkpoint.card.name == "siglip-b16"
        super().__init__(checkpoint, device, precision)
        config = config_of(checkpoint)
        self._vision_config = _DEFAULTS | self._vision_settings()
        self._text_config = _DEFAULTS | config.get("text_config", {})
        for side in (self._vision_config, self._text_config):
            check_setting(side, "hidden_act", "gelu_pytorch_tanh")
        self.preprocess = preprocess_for(checkpoint)
        self.dim = self._vision_config["hidden_size"]

    @functools.cached_property
    def batch_size(self) -> int:  # type: ignore[override]
        return self._image_side[0].batch_size

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        transformer, pool = self._image_side
        return pool(transformer(pixels))

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        return self.text_tower.encode(texts)

    def token_ids(self, text: str) -> list[int]:
        return self.text_tower.tokenizer.token_ids(text)

    def word_table(self) -> torch.nn.Embedding:
        return self.text_tower.words

    @functools.cached_property
    def text_tower(self) -> SiglipText:
        """Load the text encoder on first use."""
        with loading(self.checkpoint.card.name, self.checkpoint.path):
            state = take(read_state(self.checkpoint.weights), "text_model.")
            return SiglipText(self.checkpoint, state, self._text_config, self.device, self.texts_in_int16)

    @functools.cached_property
    def _image_side(self) -> tuple[VisionTransformer, _AttentionPool]:
        config = self._vision_config
        shape = siglip_shape(config)
        with loading(self.checkpoint.card.name, self.checkpoint.path):
            state = self._vision_state()
            state.pop("embeddings.position_ids", None)
            tensors = TensorReader(state)
            transformer = VisionTransformer(
                self,
                shape,
                patches=tensors.affine("embeddings.patch_embedding"),
                positions=tensors["embeddings.position_embedding.weight"],
                read_block=functools.partial(siglip_block, tensors),
                depth=config["num_hidden_layers"],
            )
            pool = _AttentionPool(tensors, shape, self.device, self.precision)
            tensors.check_all_read()
        return transformer, pool

    def _vision_settings(self) -> dict[str, Any]:
        return config_of(self.checkpoint).get("vision_config", {})

    def _vision_state(self) -> State:
        return take(read_state(self.checkpoint.weights), "vision_model.")


class SiglipVision(Siglip):
    """SigLIP's image tower alone."""

    def _vision_settings(self) -> dict[str, Any]:
        return config_of(self.checkpoint)

    def _vision_state(self) -> State:
        return renamed(read_state(self.checkpoint.weights), [(r"^vision_model\.", "")])
