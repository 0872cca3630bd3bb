"""Keeping, from the scan for a video's shots, the frames that its rows will probably be made from.

Which frames those are depends on the shots, which are known only when the scan is over. So the latest frames wait in a
queue, the detector guesses the shots from the few seconds that are there, and a frame that those shots want is resized
as it leaves. A guess decides no row: rows are planned from the true shots, and a frame that was not kept is decoded
again.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from framebank.pipeline.decode.thumbnails import ScannedFrame
from framebank.pipeline.decode.timeline import EPSILON
from framebank.pipeline.shots.detector import boundaries
from framebank.pipeline.steps.shot_finding import KEPT_BYTES, QUEUE_BYTES, shots_between
from framebank.pipeline.store.format.entries import WHOLE
from framebank.pipeline.worker.feeds import Feed, FrameFeed, ResizedFrame, Resizing, VideoInLane
from framebank.pipeline.worker.sampling import plan_rows

MAX_QUEUED = 512
"""The queue holds no more frames than this, however small they are."""
# When the queue is full this share of it leaves. The rest is what the guess has seen beyond them.
_SHARE_THAT_LEAVES = 2 / 3
# A guessed boundary may be corrected until this many more frames have left, which is half of a long dissolve. A queue
# of large frames is too short to show one. Guesses see the thumbnails of twice as many.
_FRAMES_TO_SETTLE = 48


class KeptFrames:
    """The frames that are kept of one video, for these feeds. The scan's rows reach from `start` to `end`."""

    def __init__(self, feeds: Sequence[FrameFeed], opened: VideoInLane, start: float, end: float) -> None:
        self._feeds = feeds
        self._timeline, self._resize = opened.timeline, opened.resize
        self._shot_start, self._settled_until, self._end = start, start + EPSILON, end
        self._queue: deque[ScannedFrame] = deque()
        self._behind: deque[tuple[int, np.ndarray]] = deque(maxlen=2 * _FRAMES_TO_SETTLE)
        self._resized: dict[int, ResizedFrame] = {}
        self._queue_bytes = self._resized_bytes = 0
        self._is_damaged = False

    def add(self, frame: ScannedFrame) -> None:
        """Take the scan's next frame."""
        self._is_damaged |= frame.is_damaged
        if self._is_damaged or self._resized_bytes >= KEPT_BYTES:
            return
        self._queue.append(frame)
        self._queue_bytes += frame.size_bytes
        if self._queue_bytes > QUEUE_BYTES or len(self._queue) > MAX_QUEUED:
            count = max(1, int(_SHARE_THAT_LEAVES * len(self._queue)))
            self._let_go(count, self._guess(count))

    def finish(self, wanted: Mapping[int, set[Resizing]]) -> dict[int, ResizedFrame]:
        """Hand over those of the frames that are truly `wanted` that are here, in all their sizes."""
        # How a decoder hides damage depends on what else it has decoded, and rows must not.
        wanted = {} if self._is_damaged else wanted
        self._let_go(len(self._queue), wanted)
        resized, self._resized = self._resized, {}
        return {number: sizes for number, sizes in resized.items() if number in wanted and wanted[number] <= {*sizes}}

    def _guess(self, count: int) -> dict[int, set[Resizing]]:
        """Return the frames that the shots so far would want. The next `count` frames are about to leave."""
        numbers, thumbnails = zip(*self._behind, *((one.number, one.thumbnail) for one in self._queue), strict=True)
        times = self._timeline.times
        found = boundaries(np.stack(thumbnails), times[list(numbers)])
        unsettled = found[(found > self._settled_until) & (found < self._end)]
        shots = shots_between([self._shot_start, *unsettled, self._end], "")
        settled = times[max(0, self._queue[count - 1].number - _FRAMES_TO_SETTLE)]
        self._settled_until = max(self._settled_until, settled + EPSILON)
        self._shot_start = max(shot.start for shot in shots if shot.start <= self._settled_until)
        wanted: dict[int, set[Resizing]] = {}
        for feed in self._feeds:
            frames = plan_rows(self._timeline, feed.spec.sampling, feed.segment, WHOLE, shots).frames
            for number in frames[(frames >= numbers[0]) & (frames <= numbers[-1])].tolist():
                wanted.setdefault(number, set()).add(feed.resizing)
        return wanted

    def _let_go(self, count: int, wanted: Mapping[int, set[Resizing]]) -> None:
        for _ in range(count):
            frame = self._queue.popleft()
            self._queue_bytes -= frame.size_bytes
            self._behind.append((frame.number, frame.thumbnail))
            if frame.number in wanted and self._resized_bytes < KEPT_BYTES:
                resized = self._resize(frame.picture(), wanted[frame.number])
                # A crop is a view, which would hold all that it was cut from.
                sizes = {resizing: pixels.clone() for resizing, (pixels,) in resized.items()}
                self._resized[frame.number] = sizes
                self._resized_bytes += sum(pixels.nbytes for pixels in sizes.values())


def feeds_to_keep_for(feeds: Iterable[Feed]) -> list[FrameFeed]:
    """Return the feeds for which keeping frames pays: those whose rows follow from a shot's start.

    Rows that divide a shot evenly are known only at its end, when their frames are gone, and keyframes cost less to
    decode again than the guesses do.
    """
    return [
        feed for feed in feeds if isinstance(feed, FrameFeed) and (feed.segment or feed.spec.sampling.kind == "fps")
    ]
