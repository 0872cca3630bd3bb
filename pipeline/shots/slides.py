"""The rule that finds changes of only a part of the picture, as from one slide to the next.

Two slides share their background and the places of their lines, so as whole pictures they are one scene. They differ
in their edges, which are the differences in luma between horizontal neighbours. At a change of slide the edges stand
still, are replaced, and stand still again. A speaker or a cursor does not stand still, and a subtitle or a clock
is too small.

Levels are of 255, and sizes in pixels of a thumbnail. docs/results.md says which data chose the numbers.
"""

from collections.abc import Collection

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from framebank.pipeline.decode.thumbnails import HEIGHT, WIDTH
from framebank.pipeline.shots.thumbnail_strip import Strip, most_in_a_band

# Subtitles and tickers lie below the first of these lines, so changes there are ignored. Tall ones reach the second.
_SUBTITLE_LINE, _TALL_SUBTITLE_LINE = 20, 16
_EDGE_LEVEL = 4
# An edge's unrest is how much it varies while a picture is held. Its change must be this many times as much.
_CHANGE_OVER_UNREST = 3
_UNREST_AROUND = 2
_STILL_SHARE = 0.6
# A hold is how long a picture must stand still. The long one outlasts a clock's tick, and the short one a flash.
_LONG_HOLD_SECONDS, _SHORT_HOLD_SECONDS = 1.2, 0.4
_HALF_DISSOLVE_SECONDS, _DISSOLVE_STEP_SECONDS = 0.6, 0.2
_MIX_ERROR = 0.25

_LEAST_EDGES, _LEAST_EDGES_IN_A_LINE, _LEAST_COLUMNS = 16, 4, 10
_LEAST_EDGES_OUTSIDE_BAND = 8
_MOST_OF_EDGES = 0.5
_PLAIN_SHARE = 0.5
_SOLID_LEVEL = 6
# Two sets of n edges are the same if they correlate by at least the first number plus the second over the root of n.
_SAME_EDGES_CORRELATION, _CHANCE_CORRELATION = 0.35, 2.0


def slide_changes(strip: Strip, known: Collection[int]) -> list[int]:
    """Return the first frame of each new slide, or the middle of its dissolve, unless a `known` boundary is there."""
    edges, times = np.diff(strip.luma.astype(np.int16)), strip.times
    found, is_taken = [], np.isin(np.arange(len(strip)), list(known))
    cuts = np.flatnonzero(_changed_edges(edges[:-1], edges[1:], 0) >= _LEAST_EDGES)
    middles = times[1:][np.diff(times // _DISSOLVE_STEP_SECONDS) > 0]
    dissolves = (strip.frame_at(middles + side * _HALF_DISSOLVE_SECONDS) for side in (-1, 1))
    for befores, afters in ((cuts, cuts + 1), dissolves):
        for before, after in _likely_pairs(strip, edges, befores[befores < afters], afters[befores < afters]):
            if is_taken[before + 1 : after + 1].any():
                continue
            is_replaced = _edges_of_new_slide(strip, edges, before, after)
            if is_replaced is not None and (middle := _middle_of_mix(edges[before : after + 1, is_replaced])):
                found.append(before + middle)
                is_taken[before + middle] = True
    return found


def _likely_pairs(strip: Strip, edges: np.ndarray, befores: np.ndarray, afters: np.ndarray) -> list[tuple[int, int]]:
    """Choose the pairs of frames that are worth a close look, judging unrest by one more frame on each side."""
    earlier, later = _holds(strip, befores, afters, _SHORT_HOLD_SECONDS)
    old, new = edges[befores], edges[afters]
    unrest = np.maximum(np.abs(old - edges[earlier]), np.abs(new - edges[later]))
    is_still = (unrest <= _UNREST_AROUND).sum((1, 2), np.int16) >= _STILL_SHARE * edges[0].size
    counts = _changed_edges(old, new, unrest[:, :_SUBTITLE_LINE]) * is_still
    # Of the pairs that overlap, the one with the most edges has the whole change between its frames.
    firsts, stops = afters.searchsorted(befores, "right"), befores.searchsorted(afters)
    likely = [n for n in np.flatnonzero(counts >= _LEAST_EDGES) if counts[n] == counts[firsts[n] : stops[n]].max()]
    return [(int(befores[n]), int(afters[n])) for n in likely]


def _changed_edges(old: np.ndarray, new: np.ndarray, unrest: np.ndarray | int) -> np.ndarray:
    """Count for each pair of pictures the edges above the subtitles whose change stands out."""
    change = new[:, :_SUBTITLE_LINE] - old[:, :_SUBTITLE_LINE]
    return np.asarray(_stands_out(change, unrest).sum((1, 2), np.int16))


def _holds(
    strip: Strip, before: np.ndarray | int, after: np.ndarray | int, seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the frames on screen this long before the frame `before` leaves, and after the frame `after` appears."""
    return strip.frame_at(strip.times[before + 1] - seconds), strip.frame_at(strip.times[after] + seconds)


def _stands_out(levels: np.ndarray, unrest: np.ndarray | int) -> np.ndarray:
    return np.asarray(np.abs(levels) >= np.maximum(_CHANGE_OVER_UNREST * unrest, _EDGE_LEVEL, dtype=np.int16))


def _edges_of_new_slide(strip: Strip, edges: np.ndarray, before: int, after: int) -> np.ndarray | None:
    """Return a mask of the edges that are replaced between two frames, or None if they make no new slide."""
    old, new = edges[before], edges[after]
    # A keyframe can sharpen an edge, but changes it by less than half.
    is_different = 2 * np.abs(new - old) >= np.maximum(np.abs(old), np.abs(new))
    for seconds in (_SHORT_HOLD_SECONDS, _LONG_HOLD_SECONDS):
        earlier, later = _holds(strip, before, after, seconds)
        unrest = np.maximum(np.ptp(edges[earlier : before + 1], axis=0), np.ptp(edges[after : later + 1], axis=0))
        # In moving footage some edges stand still by chance, but their surroundings do not.
        is_still = _around(unrest, 2).mean((2, 3)) <= _UNREST_AROUND
        if is_still.mean() < _STILL_SHARE:
            return None
        is_still[_SUBTITLE_LINE:] = False
        is_replaced = is_still & is_different & _stands_out(new - old, unrest)
        in_lines = is_replaced & (is_replaced.sum(1, keepdims=True) >= _LEAST_EDGES_IN_A_LINE)
        if in_lines.sum() < _LEAST_EDGES or in_lines[:_TALL_SUBTITLE_LINE].any(0).sum() < _LEAST_COLUMNS:
            return None
        # For each still edge of the old picture, and of the new, whether it is replaced.
        old_edges, new_edges = (is_replaced[is_still & _stands_out(side, unrest)] for side in (old, new))
        if after > before + 1 and min(old_edges.sum(), new_edges.sum()) < _LEAST_EDGES_IN_A_LINE:
            return None  # a fade, in which edges only come or only go
        is_most = all(side.sum() >= _MOST_OF_EDGES * len(side) for side in (old_edges, new_edges))
        if seconds == _LONG_HOLD_SECONDS and earlier < before and after < later:
            is_new = is_most or _is_tall(in_lines & ~_near_solid_change(strip, before, after))
        else:
            # Anything stands still for a frame or a short hold, so the pictures themselves must look like slides.
            is_plain = (np.maximum(np.abs(old), np.abs(new)) <= 1).mean() >= _PLAIN_SHARE
            is_new = is_most and is_plain and _is_tall(in_lines) and min(len(old_edges), len(new_edges)) >= _LEAST_EDGES
        if is_new:
            return None if _are_same_edges(old, new, is_replaced) else is_replaced
    return None


def _is_tall(is_replaced: np.ndarray) -> bool:
    """Tell whether the replaced edges take more lines than a subtitle does."""
    return bool(is_replaced.sum() - most_in_a_band(is_replaced.sum(1)) >= _LEAST_EDGES_OUTSIDE_BAND)


def _near_solid_change(strip: Strip, before: int, after: int) -> np.ndarray:
    """Return a mask of the edges in or near a patch that got lighter or darker all over: a person, and not writing."""
    patches = _around(strip.luma[after].astype(np.int16) - strip.luma[before], 1)
    is_solid = (patches.min((2, 3)) >= _SOLID_LEVEL) | (patches.max((2, 3)) <= -_SOLID_LEVEL)
    return np.asarray(_around(is_solid, 3).any((2, 3)))[:, 1:]


def _around(picture: np.ndarray, reach: int) -> np.ndarray:
    """Return for each pixel the square of pixels around it."""
    return sliding_window_view(np.pad(picture, reach, "edge"), (2 * reach + 1, 2 * reach + 1))


def _are_same_edges(old: np.ndarray, new: np.ndarray, is_replaced: np.ndarray) -> bool:
    """Tell whether the replaced edges only moved or changed in strength, as when a camera is knocked or a lamp lit."""
    old, new = (side / np.sqrt(1 + np.abs(side) / 4) for side in (old, new))
    gone, mask, whole, squared = np.fft.rfft2([old * is_replaced, is_replaced, new, new**2], (2 * HEIGHT, 2 * WIDTH))
    products, energies = np.fft.irfft2([gone.conj() * whole, mask.conj() * squared])
    # No shift gains from leaving most of the new edges out.
    energies = np.maximum(energies, energies[0, 0]) * (old[is_replaced] ** 2).sum()
    correlation = (products / np.sqrt(energies + 1)).max()
    return bool(correlation >= _SAME_EDGES_CORRELATION + _CHANCE_CORRELATION / np.sqrt(is_replaced.sum()))


def _middle_of_mix(edges: np.ndarray) -> int | None:
    """Return the first frame that is nearer the last than the first, or None if some frame is no mix of the two."""
    moved = (edges - edges[0]).astype(np.float32)
    whole = moved[-1]
    progress = (moved * whole).sum(1) / (whole * whole).sum()
    error = np.abs(moved - progress[:, None] * whole).mean(1).max()
    return int(np.argmax(progress >= 0.5)) if error <= _MIX_ERROR * np.abs(whole).mean() else None
