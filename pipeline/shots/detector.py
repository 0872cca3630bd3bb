"""The rules that find cuts, fades and other gradual transitions. docs/results.md says which data chose the numbers.

Distances are in levels of 255, and spans in seconds.
"""

import itertools
from typing import NamedTuple

import numpy as np

from framebank.pipeline.shots.slides import slide_changes
from framebank.pipeline.shots.thumbnail_strip import FLASH_SECONDS, Strip

CONTEXT_SECONDS = 5.0
"""Whether a frame begins a shot is decided from the frames within this time of it."""

_REPEATED_FRAME_DISTANCE = 0.15
_NEIGHBOUR_SECONDS = 0.5
_CUT_DISTANCE = 3.0
# The more a change stands out from its neighbours, the more alike its two sides may be.
_CUT_PROMINENCES, _CUT_LIKENESSES = (2.0, 8.0), (0.5, 0.75)

# A change is a transition only if at least this share of it remains after motion compensation.
_LEAST_SHARE_NOT_MOTION = 0.5

_BLACK, _WHITE = 40, 220
_BLANK_CONTRAST = 6
_PICTURE_DISTANCE = 8.0
_BLANK_SHARE_OF_CONTRAST = 0.12
_RAMP_SECONDS = 1.5
_LONGEST_PAUSE_SECONDS = 1.5

_HALF_LENGTHS_SECONDS = (0.12, 0.2, 0.32, 0.5, 0.75, 1.1, 1.6)
_BLEND_DISTANCE = 8.0
_BLEND_DETOUR, _WIPE_DETOUR = 1.2, 1.08
_MIX_ERROR = 0.33
_BACKGROUND_CHANGE = 10.0
_BLENDS_APART_SECONDS = 0.8
_BLEND_LIKENESS = 0.5


def boundaries(thumbnails: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the time of the first frame of each shot but the first. In a gradual transition that is its middle."""
    strip = Strip(thumbnails, times)
    fades, is_fading = _fades(strip)
    cuts = [cut for cut in _cuts(strip) if not (is_fading[cut - 1] or is_fading[cut])]
    blends = _blends(strip, np.union1d(cuts, np.flatnonzero(is_fading)).astype(int))
    whole_picture = {*fades, *cuts, *(blend for blend in blends if not is_fading[blend])}
    return times[sorted({*whole_picture, *slide_changes(strip, whole_picture)})]


def _is_new_scene(strip: Strip, before: int, after: int, likeness: float) -> bool:
    if strip.is_change_in_a_band(before, after) or strip.is_same_scene(before, after, likeness):
        return False
    return strip.share_not_motion(before, after) >= _LEAST_SHARE_NOT_MOTION


def _cuts(strip: Strip) -> list[int]:
    """Find the frames that differ from the one before far more than their neighbours do, and show another scene."""
    distances = strip.distance(slice(1, None), slice(None, -1))
    # Repeated frames are left out. Otherwise every move would stand out in a video whose frame rate was raised.
    frames = np.flatnonzero(distances > _REPEATED_FRAME_DISTANCE) + 1
    if not len(frames):
        return []
    distances, offsets = distances[frames - 1], np.array([-2, -1, 1, 2])
    # At either end, the neighbours on the other side count twice.
    neighbours = np.pad(np.arange(len(frames)), 2, "reflect")[np.arange(len(frames))[:, None] + 2 + offsets]
    frames_apart = np.abs(frames[neighbours] - frames[:, None])
    seconds_apart = np.abs(strip.times[frames[neighbours]] - strip.times[frames, None])
    is_near = (frames_apart > 0) & ((seconds_apart <= _NEIGHBOUR_SECONDS) | (frames_apart <= np.abs(offsets)))
    # The median, since a neighbour may be another cut.
    usual = np.median(distances[neighbours] * is_near, axis=1)
    prominences = distances / np.maximum(usual, _REPEATED_FRAME_DISTANCE)
    stands_out = (distances >= _CUT_DISTANCE) & (prominences >= _CUT_PROMINENCES[0])
    likenesses = np.interp(prominences[stands_out], _CUT_PROMINENCES, _CUT_LIKENESSES)
    candidates = zip(frames[stands_out].tolist(), likenesses, strict=True)
    return [frame for frame, likeness in candidates if _is_new_scene(strip, frame - 1, frame, likeness)]


def _fades(strip: Strip) -> tuple[list[int], np.ndarray]:
    """Find the boundaries at black or white frames, and tell for each frame whether it is blank or in a fade."""
    times, luma = strip.times, np.sort(strip.coarse_luma)
    # Percentiles, so that a station's logo does not count.
    low, high = luma[:, luma.shape[1] // 20], luma[:, -luma.shape[1] // 20]
    contrast = high - low
    ramp_starts, ramp_ends = strip.frame_at(times - _RAMP_SECONDS), strip.frame_at(times + _RAMP_SECONDS)
    is_blank = (high < _BLACK) | (low > _WHITE)
    for frame in np.flatnonzero(is_blank & (contrast > _BLANK_CONTRAST)):
        # At a low rate no frame of a quick fade need be wholly blank.
        around = min(contrast[ramp_starts[frame] : frame + 1].max(), contrast[frame : ramp_ends[frame] + 1].max())
        is_blank[frame] = contrast[frame] < _BLANK_SHARE_OF_CONTRAST * around

    found, is_fading = [], np.zeros(len(strip), bool)
    for first, stop in np.flatnonzero(np.diff(is_blank, prepend=False, append=False)).reshape(-1, 2).tolist():
        out = _Ramp.of(strip, first, np.arange(min(ramp_starts[first], max(first - 1, 0)), first)[::-1])
        back = _Ramp.of(strip, stop - 1, np.arange(stop, ramp_ends[min(stop, len(strip) - 1)] + 1))
        if not (out.length or back.length):
            continue
        before, after = first - out.length, stop + back.length - 1
        is_fading[min(before + 1, first) : max(after, stop)] = True
        seconds = times[min(stop, len(strip) - 1)] - times[first]
        is_abrupt = out.to_middle == back.to_middle == 0
        if seconds > _LONGEST_PAUSE_SECONDS or (is_abrupt and seconds > FLASH_SECONDS):
            found += [first - out.to_middle] * bool(out.length) + [stop + back.to_middle] * bool(back.length)
        elif out.length and back.length:
            is_quick = times[stop + back.to_middle] - times[first - out.to_middle] <= FLASH_SECONDS
            if not (is_quick and strip.is_same_scene(before, after, _BLEND_LIKENESS)):
                found.append((first + stop) // 2)
    return found, is_fading


class _Ramp(NamedTuple):
    """The frames from a blank one to the full picture. Its length is 0 if no picture comes."""

    length: int
    to_middle: int

    @classmethod
    def of(cls, strip: Strip, blank: int, frames: np.ndarray) -> "_Ramp":
        """Measure the ramp in the frames that lead away from a blank one."""
        distances = strip.distance(frames, blank)
        if distances.max(initial=0) < _PICTURE_DISTANCE:
            return cls(0, 0)
        # The ramp ends where it comes near the most that the frames soon after it reach.
        ahead = np.minimum(np.arange(len(distances)) + 1 + len(distances) // 6, len(distances) - 1)
        has_levelled = distances >= 0.9 * np.maximum.accumulate(distances)[ahead]
        top = int(np.argmax(has_levelled & (distances >= _PICTURE_DISTANCE)))
        if strip.is_change_in_a_band(blank, frames[top]):
            return cls(0, 0)
        return cls(top + 1, int(np.argmax(distances >= distances[top] / 2)))


class _Blend(NamedTuple):
    """A possible dissolve or wipe: its middle frame, and the frames of the two scenes that it mixes."""

    strength: float
    middle: int
    before: int
    after: int


def _blends(strip: Strip, barriers: np.ndarray) -> list[int]:
    """Find the middles of dissolves and wipes: frames that lie halfway on a straight path between two scenes.

    In motion a frame is far from both an earlier and a later one, so the path through it is a detour. No blend
    reaches across one of the frames in `barriers`.
    """
    frames = np.arange(len(strip))
    edges = np.concatenate([[0], barriers, [len(strip)]])
    stretch = edges.searchsorted(frames, "right")
    candidates: list[_Blend] = []
    for seconds in _HALF_LENGTHS_SECONDS:
        before = np.maximum(strip.frame_at(strip.times - seconds), edges[stretch - 1])
        after = np.minimum(strip.frame_at(strip.times + seconds), edges[stretch] - 1)
        across = strip.distance(before, after)
        middles = np.flatnonzero(across >= _BLEND_DISTANCE)
        before, after, across = before[middles], after[middles], across[middles]
        behind, ahead = strip.distance(middles, before), strip.distance(middles, after)
        detours = (behind + ahead) / across
        is_blend = (detours <= _BLEND_DETOUR) & (np.abs(behind - ahead) <= 0.4 * across)
        unsure = np.flatnonzero(is_blend & (detours > _WIPE_DETOUR))
        errors = strip.distance_from_mean(middles[unsure], before[unsure], after[unsure])
        is_blend[unsure] = errors <= _MIX_ERROR * across[unsure]
        strengths = np.minimum(behind, ahead) / detours**4
        columns = (column[is_blend].tolist() for column in (strengths, middles, before, after))
        candidates += itertools.starmap(_Blend, zip(*columns, strict=True))

    is_found, is_settled = np.zeros((2, len(strip)), bool)
    for _, middle, before, after in sorted(candidates, reverse=True):
        if is_settled[middle]:
            continue
        is_settled[before : after + 1] = True
        earliest, latest = strip.frame_at(strip.times[middle] + np.array([-1, 1]) * _BLENDS_APART_SECONDS)
        if is_found[min(before, earliest) : max(after, latest) + 1].any():
            continue
        has_new_background = strip.background_change(before, after) >= _BACKGROUND_CHANGE
        is_found[middle] = has_new_background and _is_new_scene(strip, before, after, _BLEND_LIKENESS)
    return np.flatnonzero(is_found).tolist()
