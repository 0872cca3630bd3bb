"""ResNeXt-101 32x48d, weakly supervised on Instagram. Its feature is the global average pool.

It runs on torchvision's modules: timm's `ig_resnext101_32x48d` silently builds the 32x8d model.
"""

import torch
from torchvision.models.resnet import Bottleneck, ResNet

from framebank.extractors.backbones.modules import ModuleExtractor
from framebank.extractors.base import IMAGENET_MEAN, IMAGENET_STD, Checkpoint, Preprocess
from framebank.extractors.convolution.network import in_int16
from framebank.extractors.weights.state import built, count_of, read_state, renamed


class Wsl(ModuleExtractor):
    """ResNeXt without its classifier, at the width and depth of the checkpoint."""

    dim = 2048
    preprocess = Preprocess((224, 224), 256, "bilinear", IMAGENET_MEAN, IMAGENET_STD)

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = renamed(read_state(checkpoint.weights), [], discard=r"^fc\.")
        inner_channels, channels_per_group = state["layer1.0.conv2.weight"].shape[:2]

        def make() -> ResNet:
            blocks = [count_of(state, f"layer{stage}.") for stage in range(1, 5)]
            model = ResNet(
                Bottleneck, blocks, groups=inner_channels // channels_per_group, width_per_group=channels_per_group
            )
            model.fc = torch.nn.Identity()
            return model

        network = built(make, state)
        # A corner of the picture passes through every weight, in a twelfth of the time.
        fast = in_int16(self, network, self.normalised(self.test_input()[..., :64, :64]))
        self.model = fast or self.placed(network).to(memory_format=torch.channels_last)

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        with self.lowered():
            return self.model(self.normalised(pixels).contiguous(memory_format=torch.channels_last))
