"""Edited videos whose transitions are known, made at random from uncut clips, and the score of a shot detector."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

WIDTH, HEIGHT = 160, 90
_CLIP_SECONDS = 12
_TOLERANCE_FRAMES = 2

Transitions = list[tuple[int, int]]
"""The first and last frame of each. They are equal for a cut."""


class Clip(NamedTuple):
    pictures: np.ndarray
    """RGB at twice the size of an edit, which leaves room to pan."""
    times: np.ndarray

    @classmethod
    def read(cls, path: Path) -> "Clip":
        with av.open(path) as container:
            frames = itertools.takewhile(lambda frame: frame.time < _CLIP_SECONDS, container.decode(video=0))
            pairs = [(f.to_ndarray(width=2 * WIDTH, height=2 * HEIGHT, format="rgb24"), f.time) for f in frames]
        return cls(*map(np.array, zip(*pairs, strict=True)))

    def at(self, seconds: float) -> np.ndarray:
        """Return the picture on screen at a time. Past its end, the clip plays backwards, and so on."""
        length = self.times[-1]
        played = length - abs(seconds % (2 * length) - length)
        return self.pictures[max(self.times.searchsorted(played, "right") - 1, 0)]


def edit(clips: Sequence[Clip], rate: int, shot_count: int, seed: int) -> tuple[list[np.ndarray], Transitions]:
    """Join shots by cuts, dissolves and fades. A third of the shots have a fast pan, and a third have flashes."""
    chance = np.random.default_rng(seed)
    order = np.cumsum(chance.integers(1, len(clips), shot_count)) % len(clips)
    pictures: list[np.ndarray] = []
    transitions = []
    for number in order:
        shot = _shot(clips[number], rate, chance)
        kind = chance.choice(["cut", "cut", "dissolve", "fade"])
        count = 0 if kind == "cut" or not pictures else round(chance.uniform(0.4, 1.5) * rate)
        first = len(pictures) - count
        if pictures:
            transitions.append((first, max(first, len(pictures) - 1)))
        blank = chance.choice([0, 0, 255])
        for step in range(count):
            share, old, new = (step + 1) / (count + 1), pictures[first + step], shot[step]
            if kind == "fade":
                old, new, share = (old, blank, 2 * share) if share < 0.5 else (blank, new, 2 * share - 1)
            pictures[first + step] = np.uint8(old * np.float32(1 - share) + new * np.float32(share))
        pictures += shot[count:]
    return pictures, transitions


def _shot(clip: Clip, rate: int, chance: np.random.Generator) -> list[np.ndarray]:
    seconds = np.arange(round(chance.uniform(3.5, 5) * rate)) / rate
    sources = [clip.at(at) for at in chance.uniform(0, clip.times[-1]) + seconds]
    if chance.random() < 1 / 3:
        # To and fro, at up to one and a half widths a second.
        places = 0.5 + 0.5 * np.sin(seconds * chance.uniform(1, 3) + chance.uniform(0, 2 * np.pi))
        corners = np.outer(places, [HEIGHT * chance.random(), WIDTH]).astype(int)
        shot = [source[y : y + HEIGHT, x : x + WIDTH] for source, (y, x) in zip(sources, corners, strict=True)]
    else:
        shot = [source[::2, ::2] for source in sources]
    if chance.random() < 1 / 3:
        for start in chance.uniform(1.5, seconds[-1] - 1.5, 2):
            light = np.int16(chance.choice([60, 120, 255]))
            for frame in range(
                round(start * rate), round(start * rate) + max(1, round(chance.uniform(0, 0.15) * rate))
            ):
                shot[frame] = np.minimum(shot[frame] + light, 255).astype(np.uint8)
    return shot


def write(path: Path, pictures: Sequence[np.ndarray], rate: int, **options: str) -> Path:
    """Encode pictures as H.264. `options` are x264's."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "threads": "1"} | options)
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, rate)
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode())
    return path


def matches(found: Iterable[int], transitions: Transitions) -> Iterator[tuple[int, int] | None]:
    """Yield for each detected frame the transition within two frames that no earlier one has taken, or None."""
    free = list(transitions)
    for frame in found:
        match = next((t for t in free if t[0] - _TOLERANCE_FRAMES <= frame <= t[1] + _TOLERANCE_FRAMES), None)
        if match:
            free.remove(match)
        yield match


def f1(videos: Iterable[tuple[Sequence[int], Transitions]]) -> float:
    """Return the F1 in percent over videos, each given as its detected frames and its true transitions."""
    right = total = 0
    for found, transitions in videos:
        right += sum(match is not None for match in matches(found, transitions))
        total += len(found) + len(transitions)
    return 200 * right / total
