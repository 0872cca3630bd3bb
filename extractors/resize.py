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
    rows, columns = (
        _centre_crop(length, crop_length, preprocess) for length, crop_length in zip(size, preprocess.size, strict=True)
    )

    def interpolated(values: torch.Tensor, height: int, width: int) -> torch.Tensor:
        # torch's uint8 kernel is PIL's algorithm, vectorised. It is fastest on interleaved channels.
        batch = values.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)
        return F.interpolate(batch, (height, width), mode=preprocess.interpolation, antialias=preprocess.antialias)[0]

    pixels = _with_padding(pixels)
    if preprocess.antialias and pixels.stride(1) < pixels.stride(2):
        # Turning a picture that is stored on its side would take longer than the resize. Each pass rounds, so the two
        # must come in the order that they have for an upright picture: first along its width.
        narrowed = interpolated(pixels.mT, size[1], pixels.shape[1])[:, columns]
        return interpolated(narrowed, narrowed.shape[1], size[0]).mT[:3, rows].contiguous()
    return interpolated(pixels, *size)[:3, rows, columns].contiguous()


def _with_padding(pixels: torch.Tensor) -> torch.Tensor:
    """Where each pixel is padded to four bytes, as Pillow's are, take the fourth for a channel. That spares a copy."""
    _, height, width = pixels.shape
    is_padded = pixels.stride() in ((1, 4 * width, 4), (1, 4, 4 * height))
    is_within_storage = pixels.storage_offset() + 4 * height * width <= pixels.untyped_storage().nbytes()
    return pixels.as_strided((4, height, width), pixels.stride()) if is_padded and is_within_storage else pixels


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
