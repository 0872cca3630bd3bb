"""A video's frames as a conversion encodes them. They are only watched, so they are made in the quickest way."""

from collections.abc import Iterator

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation

from framebank.pipeline.decode.container import Video, check_picture_size
from framebank.pipeline.decode.opening import AnyVideo
from framebank.pipeline.decode.pictures.colour import HLG, PQ
from framebank.pipeline.decode.pictures.picture import Orientation, PictureMaker
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.playback.encoding import YuvConverter
from framebank.pipeline.playback.previews import preview_frames

_SIDE_PIXELS = 960
# Tone mapping is dear, and must keep up with playing.
_HDR_SIDE_PIXELS = 640
# The errors of decoding without the loop filter add up from frame to frame. From this many bits a pixel on, the filter
# does little: a phone's or a camcorder's picture then stays near 50 dB once it is halved. A thin stream falls to 23 dB.
_BITS_TO_SKIP_LOOP_FILTER = 0.1


def shrunk_frames(video: AnyVideo, timeline: Timeline, wanted: np.ndarray) -> Iterator[VideoFrame]:
    """Yield the frames numbered `wanted` in a `preview_timeline`, shrunk and ready for the encoder."""
    if not isinstance(video, Video):
        yield from map(YuvConverter(_SIDE_PIXELS).from_picture, video.pictures(wanted))
        return
    side = _HDR_SIDE_PIXELS if video.codec.color_trc in (PQ, HLG) else _SIDE_PIXELS
    if _can_skip_loop_filter(video, timeline, side):
        video.codec.options = {"skip_loop_filter": "all"}
    maker, converter = PictureMaker(video.crop, side, Interpolation.AREA), YuvConverter(side, Interpolation.AREA)
    for shown in preview_frames(video, timeline, wanted):
        frame = shown.frame
        if any(video.crop) or any(Orientation.of(frame)) or frame.color_trc in (PQ, HLG):
            yield converter.from_picture(maker(shown, video.pixel_aspect))
        else:
            check_picture_size(frame.width, frame.height)
            small = converter.from_frame(maker.progressive(shown), video.pixel_aspect)
            # The copy lacks the decoded frame's type and captions, which the encoder would take over.
            yield VideoFrame.from_ndarray(small.to_ndarray(), "yuv420p")


def _can_skip_loop_filter(video: Video, timeline: Timeline, side: int) -> bool:
    width, height = video.codec.width, video.codec.height
    if timeline.packets is None or max(width, height) < 2 * side:
        return False
    return bool(8 * timeline.packets.sizes.mean() >= _BITS_TO_SKIP_LOOP_FILTER * width * height)
