"""Decoding wanted frames on a hardware decoder, which is slow to set up and must not be retried.

FFmpeg builds the hardware decoder anew after every flush of an H.264 stream, and a drained decoder needs a flush. So
H.264 is fed as one unbroken stream that jumps only to IDR frames, where the stream itself resets the decoder. The next
video can follow in the same way. HEVC and VP9 keep their hardware decoder through a flush.
"""

import itertools
from collections import deque
from collections.abc import Iterator

import av
import numpy as np
from av.video.frame import VideoFrame

from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.frames import MAX_HELD_BACK, FrameReader, NeedsLead, is_true_keyframe, runs_of_packets
from framebank.pipeline.decode.packets.parameter_sets import ParameterSets
from framebank.pipeline.decode.seeking import PacketCursor
from framebank.pipeline.decode.timeline import PacketTable, Timeline

# Without IDR frames to jump to, the hardware may read this many times the packets that the CPU would need.
_MAX_DETOUR = 4
_MISSING_FRAME = "a frame did not come out of NVDEC"
NOT_SET_UP = "NVDEC could not be set up"


class UnsuitedToDevice(Exception):
    """The video has to be decoded on the CPU. The message is the cause, under which the job's report counts it."""


class HardwareReader:
    """Decodes one video's wanted frames with `video.codec`, and gives up at the first sign of trouble."""

    def __init__(self, video: Video, timeline: Timeline, wanted: np.ndarray) -> None:
        assert timeline.packets is not None
        self._video = video
        self._timeline = timeline
        self._table: PacketTable = timeline.packets
        self._wanted = wanted
        self._is_h264 = video.codec.name == "h264"
        self._stretches = self._unbroken_stretches() if self._is_h264 else []
        self._parameter_sets = ParameterSets(video.codec)
        self._was_drained = False
        self._packet_count = 0

    @property
    def leaves_decoder_reusable(self) -> bool:
        """Tell whether the decoder is as the header set it up. Parameter sets that a stream changed stay in it."""
        return not (self._parameter_sets.have_changed or self._was_drained)

    def frames(self) -> Iterator[VideoFrame]:
        """Yield the wanted frames in order, or raise `UnsuitedToDevice`."""
        try:
            yield from self._h264_frames() if self._is_h264 else self._frames_with_flushes()
        except (NeedsLead, av.FFmpegError) as error:
            # FFmpeg reports a failed set-up as a damaged packet. A set-up can fail only at the first packet.
            if self._packet_count <= 1:
                raise UnsuitedToDevice(NOT_SET_UP) from error
            cause = _MISSING_FRAME if isinstance(error, NeedsLead) else f"NVDEC failed: {error.strerror}"
            raise UnsuitedToDevice(cause) from error

    def _frames_with_flushes(self) -> Iterator[VideoFrame]:
        reader = FrameReader(self._video, self._timeline, self._table, on_packet=self._note)
        return (shown.frame for shown in reader.frames(self._wanted, lead_seconds=0))

    def _note(self, packet: av.Packet) -> None:
        self._packet_count += 1
        self._parameter_sets.follow(packet)

    def _unbroken_stretches(self) -> list[tuple[int, int]]:
        """Return the first and last packet of each stretch to feed. All but the first begin with an IDR frame."""
        runs = [(first, last) for first, last, _ in runs_of_packets(self._timeline, self._table, self._wanted, 0)]
        idr_packets, stretches = np.append(-1, self._table.idr_entries), runs[:1]
        for first, last in runs[1:]:
            idr = int(idr_packets[idr_packets.searchsorted(first, "right") - 1])
            if idr > stretches[-1][1]:
                stretches.append((idr, last))
            else:
                stretches[-1] = stretches[-1][0], last
        fed, needed = (sum(last - first + 1 for first, last in spans) for spans in (stretches, runs))
        if fed > _MAX_DETOUR * needed:
            raise UnsuitedToDevice("open-GOP H.264 that is sampled sparsely")
        return stretches

    def _h264_frames(self) -> Iterator[VideoFrame]:
        target_pts = deque(self._table.pts[self._table.of_frame[self._wanted]].tolist())
        frames = self._decode_stretches()
        if self._stretches[0][0] not in self._table.idr_entries:
            self._video.codec.flush_buffers()
            frames = itertools.dropwhile(lambda frame: not is_true_keyframe(frame), frames)
        for frame in frames:
            if frame.pts is None:
                continue
            if frame.pts != target_pts.popleft():
                break
            yield frame
            if not target_pts:
                return
        raise UnsuitedToDevice(_MISSING_FRAME)

    def _decode_stretches(self) -> Iterator[VideoFrame]:
        """Yield the decoder's frames.

        Only wanted frames keep their timestamps, so a frame left in the decoder is not taken for one of the next video.
        """
        codec, cursor = self._video.codec, PacketCursor(self._video, self._table)
        needed_packets = set(self._table.of_frame[self._wanted].tolist())
        last_idr = None
        for first, last in self._stretches:
            for number, packet in cursor.read(first, last):
                self._note(packet)
                if number == first and self._parameter_sets.is_idr(packet):
                    last_idr = packet
                if number not in needed_packets:
                    packet.pts = None
                # While it may drop frames, FFmpeg does not report that the decoder could not be set up.
                codec.skip_frame = "DEFAULT" if number in needed_packets or number == first else "NONREF"
                yield from self._decode(packet)
        if last_idr is None:
            self._was_drained = True
            yield from self._decode(None)
            return
        # Repeats of an IDR frame push out the frames that are held back, without draining the decoder.
        last_idr.pts = None
        for _ in range(MAX_HELD_BACK):
            yield from self._decode(last_idr)

    def _decode(self, packet: av.Packet | None) -> list[VideoFrame]:
        """Decode a packet, and refuse a change of picture size.

        A frame that was held back would come out after the change, and be mistaken for a cropped frame of the new size.
        """
        codec = self._video.codec
        shape_before = codec.width, codec.height
        frames = codec.decode(packet)
        if (codec.width, codec.height) != shape_before:
            raise UnsuitedToDevice("pictures that change their shape")
        return frames
