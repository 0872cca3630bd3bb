"""Colour arithmetic: the conversion to RGB for any device, and tone mapping."""

import functools

import numpy as np
import torch

PQ, HLG = 16, 18
_BT2020, _UNTAGGED = 9, 2
# The red and blue shares of luma, by FFmpeg's number for the matrix. Untagged video is BT.601.
_BT601 = (0.299, 0.114)
LUMA_SHARES = {1: (0.2126, 0.0722), 2: _BT601, 5: _BT601, 6: _BT601, 9: (0.2627, 0.0593)}
_BT2020_TO_BT709 = np.array(
    [(1.660491, -0.587641, -0.072850), (-0.124550, 1.132900, -0.008349), (-0.018151, -0.100579, 1.118730)], np.float32
)
# Light is in units of 100 nits; 1,000 nits becomes white.
_PEAK = 10.0
# A picture is tone-mapped in bands of lines, whose planes stay in the processor's cache from one operation to the next.
_BAND_PIXELS = 1 << 14


def nv12_to_rgb(luma: torch.Tensor, chroma: torch.Tensor, matrix: int, full_range: bool) -> torch.Tensor:
    """Convert luma (N, H, W) and chroma (N, H/2, W/2, 2) to RGB levels (N, 3, H, W) in fp32, as swscale does on x86.

    That is: the nearest chroma sample, 13-bit coefficients, and each term rounded down. Exact arithmetic
    is visibly the same, but moves CLIP's features by more than the allowed bound.
    """
    gain, grey_offset, weights, tint_offsets = _coefficients(matrix, full_range, luma.device)
    count, height, width = luma.shape
    # The products have at most 23 bits, so fp32 holds them exactly. Each call reads the bytes as they are.
    grey = torch.add(grey_offset, luma, alpha=gain).floor_()
    planar_chroma = chroma.permute(0, 3, 1, 2).contiguous()
    tint = torch.addcmul(tint_offsets, weights, planar_chroma[:, None]).floor_().sum(2)
    # Each chroma sample tints a square of 2 x 2 pixels.
    pixels = grey.view(count, 1, height // 2, 2, width // 2, 2) + tint[:, :, :, None, :, None]
    return pixels.clamp_(0, 255).reshape(count, 3, height, width)


@functools.cache
def _coefficients(
    matrix: int, full_range: bool, device: torch.device
) -> tuple[float, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the gain and offset of luma, and the (3, 2) weights and offsets of chroma, in 13 bits as in swscale."""
    red, blue = LUMA_SHARES[matrix]
    green = 1 - red - blue
    from_v, from_u = 2 * (1 - red), 2 * (1 - blue)
    weights = torch.tensor(
        [[0, from_v], [-from_u * blue / green, -from_v * red / green], [from_u, 0]], dtype=torch.float64
    )
    gain, stretch, black = (1.0, 1.0, 0) if full_range else (255 / 219, 255 / 224, 16)
    weights = ((weights * stretch * 8192).round() / 8192).float().view(3, 2, 1, 1)
    gain = round(gain * 8192) / 8192
    return gain, torch.tensor([-black * gain]).to(device), weights.to(device), (-128 * weights).to(device)


def tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert 16-bit PQ or HLG (H, W, 3) to uint8 in BT.709, by Hable's curve on the brightest channel."""
    pixels = np.empty(signal.shape, np.uint8)
    lines = max(1, _BAND_PIXELS // signal.shape[1])
    for top in range(0, len(signal), lines):
        light = _light(transfer).take(signal[top : top + lines].transpose(2, 0, 1), mode="clip")
        if primaries in (_BT2020, _UNTAGGED):
            light = (_BT2020_TO_BT709 @ light.reshape(3, -1)).reshape(light.shape)
        brightest = light.max(0, initial=1e-6)
        light *= _hable(brightest) / (brightest * _hable(np.array(_PEAK, np.float32)))
        # This is the power 1 / 2.4, which numpy would take several times as long for. The floor still gives black.
        light = np.exp(np.log(light.clip(1e-9, 1)) / 2.4)
        for channel, levels in enumerate(np.rint(light * 255)):
            pixels[top : top + lines, :, channel] = levels
    return pixels


def _hable(light: np.ndarray) -> np.ndarray:
    """Apply Hable's filmic tone curve to linear light."""
    return (light * (0.15 * light + 0.05) + 0.004) / (light * (0.15 * light + 0.5) + 0.06) - 0.02 / 0.3


@functools.cache
def _light(transfer: int) -> np.ndarray:
    """Tabulate the linear light of each 16-bit level, by ITU-R BT.2100."""
    # swscale widens 8-bit white to 0xFF00, not to 0xFFFF.
    level = (torch.arange(65536, dtype=torch.float64) / 65280).clamp_(max=1)
    if transfer == PQ:
        root = level ** (1 / 78.84375)
        light = 100 * ((root - 0.8359375).clamp_min(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        bright = (torch.exp((level - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = 10 * torch.where(level <= 0.5, level**2 / 3, bright) ** 1.2
    return light.float().numpy()
