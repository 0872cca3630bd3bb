"""One pass over a video's packets, without decoding them, which also checks that the file is whole."""

from array import array
from typing import NamedTuple

import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.packets.parameter_sets import ParameterSets
from framebank.pipeline.decode.packets.remote_excerpts import Excerpt, NeedsEveryPacket
from framebank.pipeline.decode.packets.transport_stream import TransportStream
from framebank.pipeline.decode.packets.truncation import Ending, is_truncated
from framebank.pipeline.limits import MAX_FRAMES

MISSING_TIMESTAMP = -(2**63)
TRUNCATED = "the file is truncated or damaged: it ends before its container says it should"


class PacketScan(NamedTuple):
    """The packets that hold data, in decoding order."""

    pts: np.ndarray
    dts: np.ndarray
    sizes: np.ndarray
    durations: np.ndarray
    is_key: np.ndarray
    is_hidden: np.ndarray
    held_until: int
    """The timestamp at which the last empty packet ends. Such a packet keeps the previous frame on screen."""
    entries: np.ndarray
    """The packets at which decoding can begin."""
    idr_entries: np.ndarray
    """Those of them that are IDR frames of H.264."""


def scan_packets(video: Video, excerpt: Excerpt | None = None) -> PacketScan:
    """Tabulate all of the video's packets, or an excerpt's, and refuse a file that is truncated or past the limits."""
    values = array("q")
    can_skip, last_packet = video.can_skip_packets, None
    parameter_sets = ParameterSets(video.codec)
    for count, packet in enumerate((excerpt or video).packets()):
        pts = MISSING_TIMESTAMP if packet.pts is None else packet.pts
        dts = MISSING_TIMESTAMP if packet.dts is None else packet.dts
        is_key, size = packet.is_keyframe, packet.size
        is_entry = is_key and size > 0 and parameter_sets.suffice_at(packet)
        flags = is_key, is_entry, is_entry and parameter_sets.is_idr(packet), packet.is_discard
        values.extend((pts, dts, size, packet.duration or 0, *flags, packet.pos or 0))
        # Codec settings that arrive once, mid-stream, would be lost by a seek.
        if is_key and count > 0 and packet.has_sidedata("new_extradata"):
            can_skip = False
        if size:
            last_packet = packet
        if count == MAX_FRAMES:
            raise VideoError(f"the video has more than {MAX_FRAMES:,} frames, which is the limit")
    table = np.frombuffer(values, np.int64).reshape(-1, 9).T
    all_pts, _, all_sizes, all_durations = table[:4]
    repeats = all_sizes == 0
    held_until = (all_pts + all_durations)[repeats].max(initial=MISSING_TIMESTAMP)
    pts, dts, sizes, durations, is_key, is_entry, is_idr, is_hidden, positions = (column[~repeats] for column in table)
    if last_packet is None or is_hidden.all():
        raise VideoError("the video stream has no frames; the file may be truncated")
    last_position = int(positions.max())
    if video.format == "mpegts":
        first_position = int(positions[0])
        if TransportStream(video.file, last_position).has_other_video(first_position, last_position):
            raise VideoError("its video goes on in another programme, which cannot be followed; split the file there")
    last_keyframe = int(np.flatnonzero(is_entry).max(initial=0))
    ending = Ending(last_packet, last_position, int((pts + durations).max()), last_keyframe)
    if (excerpt is None or excerpt.is_whole) and is_truncated(video, ending):
        raise VideoError(TRUNCATED)
    entries = np.flatnonzero(is_entry) if can_skip else np.zeros(0, int)
    if excerpt is not None and not np.isin(excerpt.gaps, entries).all():
        raise NeedsEveryPacket
    idr_entries = entries[is_idr[entries] > 0]
    return PacketScan(pts, dts, sizes, durations, is_key > 0, is_hidden > 0, held_until, entries, idr_entries)
