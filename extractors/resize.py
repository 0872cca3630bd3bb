"""The resize and crop that a model expects, as PIL does them, on any device."""

import functools

import torch
import torch.nn.functional as F

from framebank.errors import VideoError
from framebank.extractors.base import Preprocess

MAX_ELONGATION = 100


def resize(pixels: torch.Tensor, preprocess: Preprocess, pixel_aspect: float = 1.0) -> torch.Tensor:
    """Resize and crop a uint8 (3, height, width) picture, whose pixels are `pixel_aspect` times as wide as high.

    On a GPU it takes any number of pictures at once, also as levels in fp32. The result is always uint8.
    """
    if pixels.device.type != "cpu":
        return resize_by_matrices(pixels, preprocess, pixel_aspect)
    size = _resized_size(pixels, preprocess, pixel_aspect)
    # torch's uint8 kernel is PIL's algorithm, vectorised; it is fastest on interleaved channels.
    batch = pixels[None].contiguous(memory_format=torch.channels_last)
    resized = F.interpolate(batch, size, mode=preprocess.interpolation, antialias=preprocess.antialias)[0]
    rows, columns = (
        _centre_crop(length, crop_length, preprocess) for length, crop_length in zip(size, preprocess.size, strict=True)
    )
    return resized[:, rows, columns]


def resize_by_matrices(pixels: torch.Tensor, preprocess: Preprocess, pixel_aspect: float) -> torch.Tensor:
    """Resize and crop by two matrix products, for devices without a uint8 kernel.

    Each pass is rounded as PIL rounds it, since CLIP's embeddings show the difference.
    """
    size = _resized_size(pixels, preprocess, pixel_aspect)
    rows, columns = (
        _resize_matrix(source_length, resized, crop_length, preprocess, pixels.device)
        for source_length, resized, crop_length in zip(pixels.shape[-2:], size, preprocess.size, strict=True)
    )
    resized_across = (pixels.float() @ columns).round_().clamp_(0, 255)
    return (rows.T @ resized_across).round_().clamp_(0, 255).to(torch.uint8)


def _resized_size(pixels: torch.Tensor, preprocess: Preprocess, pixel_aspect: float) -> tuple[int, int]:
    """Return the picture's height and width after the resize and before the crop."""
    if not isinstance(preprocess.resize, int):
        return preprocess.resize
    short_side = preprocess.resize
    height, width = pixels.shape[-2], pixels.shape[-1] * pixel_aspect
    if max(width / height, height / width) > MAX_ELONGATION:
        raise VideoError(f"the picture is more than {MAX_ELONGATION} times as long as it is wide")
    if width <= height:
        return int(short_side * height / width), short_side
    return short_side, int(short_side * width / height)


def _centre_crop(length: int, crop_length: int, preprocess: Preprocess) -> slice:
    margin = length - crop_length
    first = margin // 2 if preprocess.crop_rounds_down else round(margin / 2)
    return slice(first, first + crop_length)


@functools.lru_cache(maxsize=64)
def _resize_matrix(
    source_length: int, resized: int, crop_length: int, preprocess: Preprocess, device: torch.device
) -> torch.Tensor:
    """Return the (source_length, crop_length) weights of one pass, read off torch's resize of an identity matrix."""
    identity = torch.eye(source_length)[None, None]
    weights = F.interpolate(
        identity, (source_length, resized), mode=preprocess.interpolation, antialias=preprocess.antialias
    )
    return weights[0, 0, :, _centre_crop(resized, crop_length, preprocess)].contiguous().to(device)
