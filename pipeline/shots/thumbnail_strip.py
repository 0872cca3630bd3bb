"""A strip of consecutive thumbnails, and the ways in which two of them are compared."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from framebank.pipeline.decode.thumbnails import HEIGHT, WIDTH
from framebank.pipeline.decode.timeline import EPSILON

FLASH_SECONDS = 0.35
"""A picture that is back within this time was only interrupted."""

_BAND_LINES, _SHARE_IN_BAND = 6, 0.75
# How far the camera may move between two views of one scene, in pixels of a thumbnail.
_MAX_SHIFT_Y, _MAX_SHIFT_X = 8, 16
_PADDED = (HEIGHT + _MAX_SHIFT_Y, WIDTH + _MAX_SHIFT_X)
_SHIFTS_Y, _SHIFTS_X = np.ix_(np.arange(-_MAX_SHIFT_Y, _MAX_SHIFT_Y + 1), np.arange(-_MAX_SHIFT_X, _MAX_SHIFT_X + 1))
_WHOLE_PICTURE = np.fft.rfft2(np.ones((HEIGHT, WIDTH), np.float32), _PADDED)
_COARSE_PIXELS = HEIGHT * WIDTH // 4
# Detail below this, in levels, is noise.
_NOISE = 0.5
_BAR_LEVEL = 20
# Motion is followed in blocks, each by up to this many pixels a step. Smaller blocks would match anything.
_BLOCK_HEIGHT, _BLOCK_WIDTH, _BLOCK_SHIFT = 7, 8, 4


class Strip:
    """Thumbnails with the times at which they appear. Frames are numbered from 0 within the strip."""

    def __init__(self, thumbnails: np.ndarray, times: np.ndarray) -> None:
        self.times = times
        self.luma = thumbnails[:, :HEIGHT]
        lines = self.luma[:, ::2].astype(np.int16) + self.luma[:, 1::2]
        self.coarse_luma = ((lines[:, :, ::2] + lines[:, :, 1::2]) >> 2).reshape(len(times), -1)
        """The luma at half the width and height, where small motion matters less."""
        self._coarse = np.hstack([self.coarse_luma, thumbnails[:, HEIGHT:].reshape(len(times), -1)])

    def __len__(self) -> int:
        return len(self.times)

    def frame_at(self, times: np.ndarray | float) -> np.ndarray:
        """Return the frame on screen at each time, or the nearest one that the strip has."""
        return np.maximum(self.times.searchsorted(times + EPSILON, "right") - 1, 0)

    def distance(self, first: np.ndarray | slice | int, second: np.ndarray | slice | int) -> np.ndarray:
        """Return the mean difference between frames in luma and both chromas, in levels of 255."""
        difference = self._coarse[first] - self._coarse[second]
        return np.asarray(np.abs(difference, out=difference).sum(-1, np.int32) / difference.shape[-1])

    def is_same_scene(self, before: int, after: int, likeness: float) -> bool:
        """Tell whether two frames reach this likeness, or would but for a flash on one of them."""
        earlier, later = self.frame_at(self.times[[before, after]] + [-FLASH_SECONDS, FLASH_SECONDS]).tolist()
        earlier += int(self.distance(slice(earlier, before + 1), after).argmin())
        later = after + int(self.distance(slice(after, later + 1), before).argmin())
        pairs = dict.fromkeys([(before, after), (earlier, after), (before, later)])
        is_back = min(self.distance(earlier, after), self.distance(before, later)) < 0.25 * self.distance(before, after)
        return is_back or any(self.likeness(*pair) >= likeness for pair in pairs)

    def distance_from_mean(self, frames: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the distance of each frame from an even mix of two others."""
        return np.asarray(np.abs(2 * self._coarse[frames] - self._coarse[first] - self._coarse[second]).mean(-1) / 2)

    def background_change(self, first: int, second: int) -> float:
        """Return the median difference between two frames' pixels that a change of exposure does not explain."""
        pair = self._coarse[[first, second]]
        is_inside = _inside_bars(pair[:, :_COARSE_PIXELS].reshape(2, HEIGHT // 2, WIDTH // 2)).ravel()
        if not is_inside.any():
            return 0.0
        (luma, *chroma), (other_luma, *other_chroma) = pair.reshape(2, 3, -1)[:, :, is_inside]
        gain = np.sqrt(np.median((other_luma + 1) / (luma + 1)))
        differences = np.abs(luma * gain - other_luma / gain) + np.abs(np.subtract(chroma, other_chroma)).sum(0)
        return float(np.median(differences))

    def share_not_motion(self, before: int, after: int) -> float:
        """Return the share of the change between two frames that is left after block-wise motion compensation.

        Unlike `likeness`, this follows things that turn, bend or come closer, and does so by way of the middle frame.
        """
        steps = self.luma[np.unique([before, (before + after) // 2, after])].astype(np.int16)
        # Both ways, since a block can hide what vanishes by moving off it, but cannot make what appears.
        return max(_share_left(steps[:-1], steps[1:]), _share_left(steps[1:], steps[:-1]))

    def is_change_in_a_band(self, first: int, second: int) -> bool:
        """Tell whether two frames differ by no more than a subtitle or a caption."""
        by_line = np.abs(self.luma[first].astype(np.int16) - self.luma[second]).sum(1)
        return most_in_a_band(by_line) > _SHARE_IN_BAND * int(by_line.sum())

    def likeness(self, first: int, second: int) -> float:
        """Return the correlation of two frames' detail, at the shift where it is highest.

        Neither a pan nor a change of light lowers it much. It is near 0 where a frame has no detail.
        """
        detail = _detail(self.luma[[first, second]])
        one, other, one_squared, other_squared = np.fft.rfft2(np.concatenate([detail, detail**2]), _PADDED)
        spectra = [one * other.conj(), one_squared * _WHOLE_PICTURE.conj(), _WHOLE_PICTURE * other_squared.conj()]
        products, energy, other_energy = np.fft.irfft2(spectra, _PADDED)[:, _SHIFTS_Y, _SHIFTS_X]
        noise = _NOISE**2 * HEIGHT * WIDTH
        return float((products / np.sqrt((energy + noise) * (other_energy + noise))).max())


def most_in_a_band(by_line: np.ndarray) -> int:
    """Return the highest sum of a value over as many adjacent lines as a subtitle takes."""
    return int(np.convolve(by_line, np.ones(_BAND_LINES)).max())


def _share_left(sources: np.ndarray, targets: np.ndarray) -> float:
    """Return the share of the difference between pictures that is left when each block takes its best shift."""
    margin = (_BLOCK_SHIFT, _BLOCK_SHIFT)
    shifted = sliding_window_view(np.pad(sources, [(0, 0), margin, margin], "edge"), (HEIGHT, WIDTH), (1, 2))
    differences = np.abs(shifted - targets[:, None, None])
    in_blocks = differences.reshape(*shifted.shape[:3], -1, _BLOCK_HEIGHT, WIDTH // _BLOCK_WIDTH, _BLOCK_WIDTH)
    errors = in_blocks.sum(4, np.int16).sum(-1)
    return float((errors.min((1, 2)).sum() + 1) / (errors[:, _BLOCK_SHIFT, _BLOCK_SHIFT].sum() + 1))


def _inside_bars(luma: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels that are not in, or at the edge of, black bars that all these frames have."""
    is_lit = luma.max(0) > _BAR_LEVEL
    lines, columns = (np.convolve(~is_lit.any(axis), [1, 1, 1], "same") == 0 for axis in (1, 0))
    return np.outer(lines, columns)


def _detail(luma: np.ndarray) -> np.ndarray:
    """Subtract the local mean, and compress what is left, so that a few hard edges do not outweigh the rest."""
    mask = _inside_bars(luma).astype(np.float32)
    local_mean = _BLUR_DOWN @ (luma * mask) @ _BLUR_ACROSS.T / (_BLUR_DOWN @ mask @ _BLUR_ACROSS.T + 1e-6)
    detail = (luma - local_mean) * mask
    return np.asarray(detail / np.sqrt(1 + np.abs(detail) / 4))


def _blur(length: int) -> np.ndarray:
    """Return the matrix that takes a Gaussian mean along an axis."""
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(length), np.arange(length)) / 2.5) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


_BLUR_DOWN, _BLUR_ACROSS = _blur(HEIGHT), _blur(WIDTH)
