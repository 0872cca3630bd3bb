"""The base of backbones that run on the torch modules of a library, such as transformers or timm."""

import copy
from contextlib import AbstractContextManager, nullcontext

import torch

from framebank.extractors.base import Checkpoint, Extractor
from framebank.extractors.linear import layers
from framebank.extractors.linear.precision import linear_layer
from framebank.extractors.weights.state import Module

# The built-in backbones only call the layers of these names, and never read their weights.
_CALLED_ONLY = (
    *("qkv", "proj", "projection", "fc1", "fc2", "query", "key", "value", "dense", "message_fc"),
    *(f"{name}_proj" for name in ("q", "k", "v", "o", "out", "gate", "up", "down")),
)


class ModuleExtractor(Extractor):
    """A backbone whose weights stay in fp32, and whose half precision is torch's autocast.

    Half precision is the default on a GPU only if it agrees with fp32 on a test picture, with these very weights.
    """

    half_is_safe = True
    has_int16 = True

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        self.batch_size = 4 if device.type == "cpu" else 64

    def placed(self, module: Module, keeps_weights: bool = False) -> Module:
        """Move a module to the device in fp32, and its linear layers to a faster kernel where there is one.

        `keeps_weights` is for a module that needs gradients, or whose code may read the weights of any layer.
        """
        module = module.to(self.device, torch.float32)
        if self.precision == "int16" and not any(type(layer) is torch.nn.Linear for layer in module.modules()):
            self.precision = "fp32"  # a convolutional network
        if self.precision in layers.INTEGER_PRECISIONS:
            replace_linears(module, "int16", self.device, keeps_weights)
        elif self.precision == "fp32" and not keeps_weights and layers.gains_by_packing(self.device):
            replace_linears(module, "fp32", self.device, keeps_weights)
        return module

    def lowered(self) -> AbstractContextManager[object]:
        """Return a context in which modules compute in the chosen precision."""
        is_autocast = self.precision in ("fp16", "bf16")
        return torch.autocast(self.device.type, self.dtype) if is_autocast else nullcontext()

    def _half_is_measured(self) -> bool:
        return False

    def _in_fp32(self) -> Extractor:
        twin = copy.copy(self)
        twin.precision = "fp32"
        return twin


def replace_linears(module: torch.nn.Module, precision: str, device: torch.device, keeps_weights: bool) -> None:
    """Let a module's linear layers compute by `linear_layer`, and free their fp32 weights unless `keeps_weights`."""
    for parent in module.modules():
        for name, layer in parent.named_children():
            if type(layer) is not torch.nn.Linear or "forward" in vars(layer):
                continue
            if keeps_weights or name in _CALLED_ONLY:
                bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach()
                weights = layers.Affine(layer.weight.detach(), bias)
                layer.forward = linear_layer(weights, precision, device, keeps_fp32=keeps_weights)  # type: ignore[method-assign]
                if not keeps_weights:
                    del layer.weight
