"""irCSN, the channel-separated 3D ResNet, from a checkpoint of VMZ, mmaction2 or PyTorchVideo."""

import torch
from torch import nn

from framebank.extractors.base import IMAGENET_MEAN, IMAGENET_STD, Checkpoint, Preprocess, Segment
from framebank.extractors.modules import ModuleExtractor
from framebank.extractors.state import built, count_of, read_file, read_state, renamed

_VMZ_MEAN, _VMZ_STD = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
# It was trained on every second of 64 frames at 30 a second.
_WINDOW = 64 / 30

# To VMZ's names, which the modules here have.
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


class _Block(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int, eps: float) -> None:
        super().__init__()

        def normed(convolution: nn.Conv3d) -> nn.Sequential:
            return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels, eps))

        self.conv1 = normed(nn.Conv3d(inputs, inner, 1, bias=False))
        self.conv2 = normed(nn.Conv3d(inner, inner, 3, stride, padding=1, groups=inner, bias=False))
        self.conv3 = normed(nn.Conv3d(inner, 4 * inner, 1, bias=False))
        projects = inputs != 4 * inner or stride > 1
        self.downsample = normed(nn.Conv3d(inputs, 4 * inner, 1, stride, bias=False)) if projects else nn.Identity()

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.conv3(self.conv2(self.conv1(values).relu_()).relu_()).add_(self.downsample(values)).relu_()


class Network(nn.Sequential):
    """irCSN-152 has 3, 8, 36 and 3 blocks."""

    def __init__(self, blocks: list[int], eps: float) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv3d(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3), bias=False),
            nn.BatchNorm3d(64, eps),
            nn.ReLU(inplace=True),
            nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
        )
        inputs = 64
        for stage, count in enumerate(blocks):
            inner = 64 << stage
            rest = (_Block(4 * inner, inner, 1, eps) for _ in range(count - 1))
            self.add_module(f"layer{stage + 1}", nn.Sequential(_Block(inputs, inner, 2 if stage else 1, eps), *rest))
            inputs = 4 * inner


class IrCsn(ModuleExtractor):
    dim = 2048
    segment = Segment(frames=32, window=_WINDOW, stride=_WINDOW)

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = read_state(checkpoint.weights)
        mean: tuple[float, ...]
        std: tuple[float, ...]
        if "blocks.0.conv.weight" in state:
            state = renamed(state, _FROM_PYTORCHVIDEO, discard=r"^blocks\.5\.")
            mean, std, eps = (0.45,) * 3, (0.225,) * 3, 1e-5
        else:
            state = renamed(state, _FROM_MMACTION, discard=r"^(fc|cls_head)\.")
            # What mmaction2 trained itself has `meta`, and ImageNet's statistics; what it converted has neither.
            is_fine_tuned = "meta" in read_file(checkpoint.path)
            mean, std, eps = (IMAGENET_MEAN, IMAGENET_STD, 1e-3) if is_fine_tuned else (_VMZ_MEAN, _VMZ_STD, 1e-3)
        self.preprocess = Preprocess((224, 224), 256, "bilinear", mean, std, antialias=False)
        blocks = [count_of(state, f"layer{stage}.") for stage in range(1, 5)]
        self.model = self.placed(built(lambda: Network(blocks, eps), state))
        self.model.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self.batch_size = 1 if device.type == "cpu" else 8

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        clips = self.normalised(pixels).transpose(1, 2).contiguous(memory_format=torch.channels_last_3d)
        with self.lowered():
            return self.model(clips).float().mean((2, 3, 4))
