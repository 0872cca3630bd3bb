"""ViT and DINOv2 from checkpoints in transformers' layout, on the fast transformer. A row is the normed class token."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from framebank.extractors.base import Checkpoint, Extractor
from framebank.extractors.linear.layers import Activation, Affine, exact_dtype
from framebank.extractors.transformer.block import BlockWeights, TransformerShape
from framebank.extractors.transformer.vit import VisionTransformer, resized_positions
from framebank.extractors.weights.hf_models import check_setting, config_of, preprocess_for
from framebank.extractors.weights.state import TensorReader, read_state, renamed

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
# The two architectures, and transformers' releases, name the same layers differently.
_TO_ONE_LAYOUT = (
    (r"^(vit|dinov2)\.", ""),
    (r"^encoder\.layer\.", "layers."),
    (r"attention\.attention\.([qkv])\w+", r"attention.\1_proj"),
    (r"attention\.output\.dense", "attention.o_proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
)
_HEADS_FOR_TASKS = r"^(classifier|decoder|(vit\.)?pooler)\.|mask_token$"


class Vit(Extractor):
    """transformers' `ViTModel`. Its pooler is not used, since most checkpoints lack it or never trained it."""

    half_is_safe = True
    has_int16 = has_int8 = True
    # What transformers assumes where a config is silent.
    _defaults: ClassVar[dict[str, Any]] = {
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "hidden_act": "gelu",
        "qkv_bias": True,
        "layer_norm_eps": 1e-12,
    }

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        config = self._defaults | config_of(checkpoint)
        check_setting(config, "hidden_act", *_ACTIVATIONS)
        self.preprocess = preprocess_for(checkpoint)
        self._has_qkv_bias, self._eps = config["qkv_bias"], config["layer_norm_eps"]
        tensors = TensorReader(renamed(read_state(checkpoint.weights), _TO_ONE_LAYOUT, _HEADS_FOR_TASKS))
        patches = tensors.affine("embeddings.patch_embeddings.projection")
        self._transformer = VisionTransformer(
            self,
            TransformerShape(config["num_attention_heads"], self._eps, _ACTIVATIONS[config["hidden_act"]]),
            patches,
            self._fitted(tensors["embeddings.position_embeddings"][0], patches.weight.shape[-1]),
            read_block=lambda number: self._block(tensors, f"layers.{number}"),
            depth=config["num_hidden_layers"],
            class_token=tensors["embeddings.cls_token"].flatten(),
        )
        self._norm = tensors.affine("layernorm").to(device, exact_dtype(self.precision), copy=True)
        tensors.check_all_read()
        self.dim, self.batch_size = len(self._norm.weight), self._transformer.batch_size

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        pooled = self._transformer(pixels)[:, 0].to(self._norm.weight.dtype)
        return F.layer_norm(pooled, (self.dim,), self._norm.weight, self._norm.bias, self._eps)

    def _fitted(self, positions: torch.Tensor, patch_size: int) -> torch.Tensor:
        """Return the position embeddings for the processor's size."""
        return positions

    def _block(self, tensors: TensorReader, prefix: str) -> BlockWeights:
        def projection(name: str) -> Affine:
            weight = tensors[f"{name}.weight"]
            return Affine(weight, tensors[f"{name}.bias"] if self._has_qkv_bias else torch.zeros(len(weight)))

        qkv = tuple(projection(f"{prefix}.attention.{letter}_proj") for letter in "qkv")
        return BlockWeights(
            attention_norm=tensors.affine(f"{prefix}.norm1"),
            qkv=qkv,
            out=tensors.affine(f"{prefix}.attention.o_proj"),
            mlp_norm=tensors.affine(f"{prefix}.norm2"),
            up=tensors.affine(f"{prefix}.mlp.fc1"),
            down=tensors.affine(f"{prefix}.mlp.fc2"),
        )


class Dinov2(Vit):
    """transformers' `Dinov2Model`: a ViT that scales each branch's output, and takes pictures of any size."""

    _defaults: ClassVar[dict[str, Any]] = Vit._defaults | {"layer_norm_eps": 1e-6}

    def _fitted(self, positions: torch.Tensor, patch_size: int) -> torch.Tensor:
        return resized_positions(positions, [length // patch_size for length in self.preprocess.size])

    def _block(self, tensors: TensorReader, prefix: str) -> BlockWeights:
        scales = (tensors[f"{prefix}.layer_scale{number}.lambda1"] for number in (1, 2))
        return super()._block(tensors, prefix).with_scaled_branches(*scales)
