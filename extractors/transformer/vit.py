"""A pre-norm vision transformer arranged for inference speed, shared by CLIP, SigLIP, ViT and DINOv2."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from framebank.extractors.base import Extractor
from framebank.extractors.linear import int8, int16, layers
from framebank.extractors.linear.layers import Activation, Affine
from framebank.extractors.weights.state import State, check_nothing_left

Layer = Callable[[torch.Tensor], torch.Tensor]
# A layer whose outputs are added in place to its second argument.
ResidualLayer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# The tokens in a batch on a GPU, which is fully used from about this many.
_GPU_TOKENS = 6400


@dataclass(frozen=True)
class BlockWeights:
    """The layers of one transformer block, in the order in which they run."""

    attention_norm: Affine
    qkv: Affine
    out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine

    def quick_gelu_as_silu(self) -> "BlockWeights":
        """Return weights with which SiLU computes QuickGELU, in one pass instead of three.

        QuickGELU is x * sigmoid(1.702 x), which equals silu(1.702 x) / 1.702.
        """
        up = Affine(self.up.weight * layers.QUICK_GELU_SLOPE, self.up.bias * layers.QUICK_GELU_SLOPE)
        return replace(self, up=up, down=Affine(self.down.weight / layers.QUICK_GELU_SLOPE, self.down.bias))


@dataclass(frozen=True)
class TransformerShape:
    """The settings of a transformer that its weights do not show."""

    heads: int
    depth: int
    eps: float
    activation: Activation


class _TransformerBlock:
    """Attention and an MLP, with each LayerNorm's scale and shift folded into the layer after it."""

    def __init__(
        self, weights: BlockWeights, shape: TransformerShape, model: Extractor, class_token_only: bool
    ) -> None:
        # The folds run in float64 for int8, so that every machine rounds the weights to the same levels.
        exact_dtype = torch.float64 if model.precision == "int8" else torch.float32
        attention_norm, qkv, out, mlp_norm, up, down = (
            Affine(layer.weight.to(exact_dtype), layer.bias.to(exact_dtype)) for layer in vars(weights).values()
        )
        qkv, up = qkv.after_norm(attention_norm), up.after_norm(mlp_norm)
        width = len(out.bias)
        norm_linear: Callable[[Affine, Activation], Layer]
        self._out: ResidualLayer
        self._down: ResidualLayer
        if model.precision == "int8":
            qkv, out = _spread_values(qkv, out, width // shape.heads)
            self._out = int8.QuantisedLinear(_spread_outputs(out), after_activation=False)
            self._down = int8.QuantisedLinear(_spread_outputs(down), after_activation=True)

            def norm_linear(layer: Affine, activation: Activation) -> Layer:
                return int8.QuantisedNormLinear(Affine(int8.spread(layer.weight), layer.bias), shape.eps, activation)
        elif model.precision == "int16":
            self._out, self._down = int16.Linear(out), int16.Linear(down)

            def norm_linear(layer: Affine, activation: Activation) -> Layer:
                return int16.Linear(layer, activation, shape.eps)
        else:
            self._out = layers.Linear(out, model.device, model.dtype)
            self._down = layers.Linear(down, model.device, model.dtype)

            def norm_linear(layer: Affine, activation: Activation) -> Layer:
                return layers.NormLinear(layer, shape.eps, activation, model.device, model.dtype)

        self._head_width = width // shape.heads
        self._heads = shape.heads
        self._class_query: Layer | None = None
        if class_token_only:
            # All tokens give keys and values, but only the class token needs a query.
            self._class_query = norm_linear(qkv.outputs(slice(width)), "none")
            qkv = qkv.outputs(slice(width, None))
        self._qkv = norm_linear(qkv, "none")
        self._up = norm_linear(up, shape.activation)

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        parts = self._split_heads(self._qkv(tokens))
        if self._class_query is not None:
            tokens = tokens[:, :1].contiguous()
            parts = self._split_heads(self._class_query(tokens)) + parts
        query, key, value = parts
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = self._out(attended, tokens)
        return self._down(self._up(tokens), tokens)

    def _split_heads(self, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split projections that lie side by side into one (batch, head, token, channel) tensor each."""
        return values.unflatten(-1, (-1, self._heads, self._head_width)).permute(2, 0, 3, 1, 4).unbind()


def _spread_outputs(layer: Affine, within: int | None = None) -> Affine:
    """Return the layer whose outputs are this one's, rotated by `int8.spread`."""
    return Affine(int8.spread(layer.weight.T, within).T, int8.spread(layer.bias, within))


def _spread_values(qkv: Affine, out: Affine, head_width: int) -> tuple[Affine, Affine]:
    """Rotate each head's values, and undo that in `out`. Attention is linear in them, so its result stays."""
    values_start = 2 * len(out.bias)
    values = _spread_outputs(qkv.outputs(slice(values_start, None)), head_width)
    qkv = Affine(
        torch.cat([qkv.weight[:values_start], values.weight]), torch.cat([qkv.bias[:values_start], values.bias])
    )
    return qkv, Affine(int8.spread(out.weight, head_width), out.bias)


class VisionTransformer:
    """A transformer that turns uint8 pixels into the last block's tokens.

    With a `class_token` only that token is returned, and only it goes through the last block.
    """

    def __init__(
        self,
        model: Extractor,
        shape: TransformerShape,
        patches: Affine,
        positions: torch.Tensor,
        blocks: Iterable[BlockWeights],
        class_token: torch.Tensor | None = None,
        input_norm: Affine | None = None,
    ) -> None:
        def placed(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(model.device, self._dtype, copy=True)

        # bf16 has too few digits for the sum of all blocks, so it is kept for the products.
        self._dtype = torch.float32 if model.precision == "bf16" else model.dtype
        self._eps = shape.eps
        self._is_int8 = model.precision == "int8"
        if self._is_int8:
            int8.check_kernels()
        self._patch_size = patches.weight.shape[-1]
        height, width = model.preprocess.size
        if (height // self._patch_size) * (width // self._patch_size) + (class_token is not None) != len(positions):
            raise ValueError(f"its pictures are resized to {width}x{height}, but its weights are for another size")
        embedding = _fold_normalisation(patches, model.preprocess.mean, model.preprocess.std)
        self._embed: Layer
        if self._is_int8:
            self._embed = int8.PixelLinear(embedding)
        elif model.precision == "int16":
            self._embed = int16.Linear(embedding)
        else:
            self._embed = layers.Linear(embedding, model.device, model.dtype)
        self._positions = placed(positions)
        self._class_token = None if class_token is None else placed(class_token)
        self._input_norm = input_norm and Affine(placed(input_norm.weight), placed(input_norm.bias))
        self._blocks = [
            _TransformerBlock(weights, shape, model, class_token_only=class_token is not None and number == shape.depth)
            for number, weights in enumerate(blocks, start=1)
        ]
        batch_tokens = layers.CPU_TOKENS if model.device.type == "cpu" else _GPU_TOKENS
        self.batch_size = max(1, batch_tokens // len(positions))
        self._fixed_batch = model.device.type == "cpu" and model.precision != "int16"

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        if not self._fixed_batch:
            return self._forward(pixels)
        # Packed weights need one shape, and one shape also means one order of summation.
        blank_pictures = -len(pixels) % self.batch_size
        # The pairs run from the last dimension to the first, so this pads only the end of the batch.
        padded = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, blank_pictures))
        return torch.cat([self._forward(batch) for batch in padded.split(self.batch_size)])[: len(pixels)]

    def _forward(self, pixels: torch.Tensor) -> torch.Tensor:
        patch_size = self._patch_size
        # The grid is (picture, row, column, channel, y, x).
        grid = pixels.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size).permute(0, 2, 3, 1, 4, 5)
        patches = grid.reshape(len(pixels), -1, 3 * patch_size * patch_size)
        tokens = self._embed(patches if self._is_int8 else patches.to(self._dtype).sub_(128)).to(self._dtype)
        if self._class_token is not None:
            tokens = torch.cat([self._class_token.expand(len(tokens), 1, -1), tokens], dim=1)
        tokens += self._positions
        norm = self._input_norm
        if norm is not None:
            tokens = F.layer_norm(tokens, norm.weight.shape, norm.weight, norm.bias, self._eps)
        if self._is_int8:
            tokens = int8.spread(tokens)
        for block in self._blocks:
            tokens = block(tokens)
        return int8.spread(tokens) if self._is_int8 else tokens


def _fold_normalisation(patches: Affine, mean: tuple[float, ...], std: tuple[float, ...]) -> Affine:
    """Return the normalisation and the patch convolution as one linear layer on pixels less 128."""
    centre, deviation = (255 * torch.tensor(values, dtype=torch.float64).view(3, 1, 1) for values in (mean, std))
    weight = patches.weight.double() / deviation
    return Affine(weight.flatten(1), patches.bias + (weight * (128 - centre)).sum((1, 2, 3)))


class TensorReader:
    """Hands out a checkpoint's tensors in fp32, each once, so that unread ones can be reported."""

    def __init__(self, state: State) -> None:
        self._unread = state

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._unread.pop(name).float()

    def affine(self, name: str) -> Affine:
        """Read the weight and bias of the layer with this name."""
        return Affine(self[f"{name}.weight"], self[f"{name}.bias"])

    def check_all_read(self) -> None:
        """Raise ValueError if the checkpoint has a tensor that was never read."""
        check_nothing_left(self._unread)
