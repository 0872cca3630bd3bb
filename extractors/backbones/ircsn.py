"""irCSN, the channel-separated 3D ResNet, from a checkpoint of VMZ, mmaction2 or PyTorchVideo."""

import torch
from torch import nn

from framebank.extractors.backbones.modules import ModuleExtractor
from framebank.extractors.base import Checkpoint, Preprocess, Segment
from framebank.extractors.convolution.network import in_int16
from framebank.extractors.weights.state import built, count_of, read_state, renamed
from framebank.extractors.weights.statistics import statistics_of

# irCSN was trained on every other frame of 64, at 30 frames a second.
_WINDOW_SECONDS = 64 / 30

# These rules rename tensors to VMZ's names, which the modules here have.
_FROM_MMACTION = (
    (r"^backbone\.", ""),
    (r"^conv1\.(conv|bn)\.", r"stem.\1."),
    (r"conv2\.0\.(conv|bn)\.", r"conv2.\1."),
    (r"\.conv\.", ".0."),
    (r"\.bn\.", ".1."),
)
_FROM_PYTORCHVIDEO = (
    (r"^blocks\.0\.conv\.", "stem.0."),
    (r"^blocks\.0\.norm\.", "stem.1."),
    (r"^blocks\.(\d)\.res_blocks\.", r"layer\1."),
    (r"branch1_conv", "downsample.0"),
    (r"branch1_norm", "downsample.1"),
    *((rf"branch2\.conv_{letter}", f"conv{number}.0") for number, letter in enumerate("abc", 1)),
    *((rf"branch2\.norm_{letter}", f"conv{number}.1") for number, letter in enumerate("abc", 1)),
)


class _Bottleneck(nn.Module):
    """A residual block whose 3x3x3 convolution treats each channel separately."""

    def __init__(self, in_channels: int, inner_channels: int, stride: int, eps: float) -> None:
        super().__init__()

        def normed(convolution: nn.Conv3d) -> nn.Sequential:
            return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels, eps))

        self.conv1 = normed(nn.Conv3d(in_channels, inner_channels, 1, bias=False))
        self.conv2 = normed(
            nn.Conv3d(inner_channels, inner_channels, 3, stride, padding=1, groups=inner_channels, bias=False)
        )
        self.conv3 = normed(nn.Conv3d(inner_channels, 4 * inner_channels, 1, bias=False))
        projects = in_channels != 4 * inner_channels or stride > 1
        self.downsample = (
            normed(nn.Conv3d(in_channels, 4 * inner_channels, 1, stride, bias=False)) if projects else nn.Identity()
        )

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        hidden = self.conv1(values).relu_()
        hidden = self.conv2(hidden).relu_()
        return self.conv3(hidden).add_(self.downsample(values)).relu_()


class Network(nn.Sequential):
    """irCSN's stem and four stages, without pooling or a classifier. irCSN-152 has 3, 8, 36 and 3 blocks."""

    def __init__(self, blocks_per_stage: list[int], eps: float) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv3d(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3), bias=False),
            nn.BatchNorm3d(64, eps),
            nn.ReLU(inplace=True),
            nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
        )
        in_channels = 64
        for stage, block_count in enumerate(blocks_per_stage):
            # Each stage after the first doubles the channels and halves time, height and width.
            inner_channels = 64 * 2**stage
            blocks = [_Bottleneck(in_channels, inner_channels, 2 if stage else 1, eps)]
            blocks += [_Bottleneck(4 * inner_channels, inner_channels, 1, eps) for _ in range(block_count - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            in_channels = 4 * inner_channels


class IrCsn(ModuleExtractor):
    """irCSN, whose embedding is the last stage's mean over time and space."""

    dim = 2048
    segment = Segment(frames=32, window=_WINDOW_SECONDS, stride=_WINDOW_SECONDS)

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = read_state(checkpoint.weights)
        if "blocks.0.conv.weight" in state:
            state, eps = renamed(state, _FROM_PYTORCHVIDEO, discard=r"^blocks\.5\."), 1e-5
        else:
            state, eps = renamed(state, _FROM_MMACTION, discard=r"^(fc|cls_head)\."), 1e-3
        statistics = statistics_of(checkpoint)
        self.preprocess = Preprocess((224, 224), 256, "bilinear", statistics.mean, statistics.std, antialias=False)
        blocks_per_stage = [count_of(state, f"layer{stage}.") for stage in range(1, 5)]
        network = built(lambda: Network(blocks_per_stage, eps), state)
        # A corner of some frames passes through every weight, in a fiftieth of the time.
        fast = in_int16(self, network, self._clips(self.test_input()[:, :8, :, :64, :64]))
        self.model = fast or self.placed(network).to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self.batch_size = 1 if device.type == "cpu" else 8

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        with self.lowered():
            return self.model(self._clips(pixels)).float().mean((2, 3, 4))

    def _clips(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.normalised(pixels).transpose(1, 2).contiguous(memory_format=torch.channels_last_3d)
