"""Any timm image model. Its feature is the pooled output before the classifier."""

import math

import timm
import torch
from timm.data import resolve_model_data_config

from framebank.errors import UsageError
from framebank.extractors.backbones.modules import ModuleExtractor
from framebank.extractors.base import Checkpoint, Preprocess
from framebank.extractors.convolution.network import in_int16


def default_repo(architecture: str) -> str:
    """Return the hub repository of the weights that timm picks for a name without a tag."""
    published = timm.get_pretrained_cfg(architecture)
    if published is None or not published.hf_hub_id:
        raise UsageError(f"timm has no published weights named {architecture!r}")
    return str(published.hf_hub_id)


class Timm(ModuleExtractor):
    """A timm model without its classifier, with the preprocessing that its config gives."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        # Asked for no classifier, timm would load without checking for missing tensors.
        model = timm.create_model(f"local-dir:{checkpoint.path.parent}", pretrained=True)
        model.reset_classifier(0)
        settings = resolve_model_data_config(model)
        _, height, width = settings["input_size"]
        squash = settings["crop_mode"] == "squash"
        if not squash and (settings["crop_mode"] != "center" or height != width):
            raise UsageError(f"timm's crop mode {settings['crop_mode']!r} at this size is not supported")
        scaled = (math.floor(height / settings["crop_pct"]), math.floor(width / settings["crop_pct"]))
        if settings["interpolation"] not in ("bicubic", "bilinear") or scaled[0] < height:
            raise UsageError(f"the preprocessing of {checkpoint.card.name} is not supported: {settings}")
        self.preprocess = Preprocess(
            (height, width),
            scaled if squash else scaled[0],
            settings["interpolation"],
            tuple(settings["mean"]),
            tuple(settings["std"]),
        )
        model.eval().requires_grad_(False)
        # A transformer has one convolution, for its patches.
        is_convolutional = sum(isinstance(layer, torch.nn.Conv2d) for layer in model.modules()) > 1
        fast = in_int16(self, model, self.normalised(self.test_input())) if is_convolutional else None
        self._model = fast or self.placed(model, keeps_weights=True)
        with torch.inference_mode():
            self.dim = self.encode(self.test_input()).shape[1]

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        with self.lowered():
            return self._model(self.normalised(pixels))
