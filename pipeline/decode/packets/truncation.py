"""Telling a file that lacks frames from a whole one.

FFmpeg ends both the same way, and headers misstate duration and frame count too often to go by. So each
container format has a check of whether the file's structure is complete. A trailer, padding or an overstated size
looks like a cut at first, and in those cases decoding the last frames decides.
"""

import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import av
from av.frame import Frame

from framebank.pipeline.decode.container import MediaFile, SoundFile, Video
from framebank.pipeline.decode.packets.file import VideoFile
from framebank.pipeline.decode.packets.mp4_and_matroska import (
    CLUSTER,
    CUES,
    matroska_elements,
    matroska_segment,
    mp4_boxes,
)
from framebank.pipeline.decode.packets.transport_stream import TransportStream

_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MXF_HEADER_PARTITION = bytes.fromhex("060e2b34020501010d0102010102")
_PACK_HEADER = b"\0\0\1\xba"
_LONGEST_OGG_PAGE = 65307
_LONGEST_MP3_FRAME = 1441
# A program that cannot go back to the header leaves about the largest size that it can count, signed or not.
_SIZES_WRITTEN_TO_PIPES = (range(0x7F000000, 0x80001000), range(0xFF000000, 1 << 32))
_ZERO_RUN_BYTES = 32
# In these codecs a black frame can be all zeros.
_UNCOMPRESSED_CODECS = ("rawvideo", "r210", "r10k", "avrp", "yuv4")
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8\xff", b"\xff\xda\0", b"\xff\xd9"
_GXF_MEDIA, _GXF_END = b"\0\0\0\0\1\xbf", b"\0\0\0\0\1\xfb"
_NUT_INDEX = b"NX\xdd\x67\x2f\x23\xe6\x4e"
# The short ids in a Matroska cluster: blocks, its time and position, padding and a checksum.
_CLUSTER_CHILDREN = b"\xa0\xa3\xe7\xa7\xab\xec\xbf"
_NUT_SYNC_POINT = b"NK\xe4\xad\xee\xca\x45\x69"
_FRAME_MARKERS = {
    "nut": _NUT_SYNC_POINT,
    "mpjpeg": _JPEG_START,
    "yuv4mpegpipe": b"FRAME\n",
    "apng": b"fdAT",
}
# Matroska and FLV keep times in whole milliseconds.
_ROUNDING_SECONDS = 0.002


class Ending(NamedTuple):
    """Describes how the video's packets end."""

    last: av.Packet
    last_position: int
    """The byte position of the last packet whose position FFmpeg knows."""
    end_ticks: int
    """When the last frame leaves the screen."""
    last_keyframe: int
    """The number of the last keyframe's packet."""


def is_truncated(video: Video, ending: Ending) -> bool:
    """Tell whether the file lacks frames.

    Call it after the last packet has been read. It may move the video's position.
    """
    last = ending.last
    is_blank = video.codec.name not in _UNCOMPRESSED_CODECS and last.size > 8 and not any(bytes(last))
    # In a transport stream the flag also marks a lost packet, which is no cut.
    if is_blank or (last.is_corrupt and video.format != "mpegts"):
        return True
    if video.codec.name == "mjpeg" and video.format not in _CHECKS:
        data = bytes(last)
        return data.rfind(_JPEG_END) < max(data.rfind(_JPEG_START), data.rfind(_JPEG_SCAN))
    if video.ended_on_error and _has_frames_after(video, ending):
        return True
    ends_in_zeros = not any(memoryview(last)[-_ZERO_RUN_BYTES:]) and _is_zero(video.file, video.file.size)
    if ends_in_zeros and _last_frames_are_damaged(video, ending):
        return True
    check = _CHECKS.get(video.format)
    return check is not None and check(video, ending)


def sound_is_truncated(sound: SoundFile, ending: Ending) -> bool:
    """Tell whether the file lacks sound, as `is_truncated` does for frames."""
    last = ending.last
    is_blank = not sound.stream.codec_context.name.startswith("pcm_") and last.size > 8 and not any(bytes(last))
    if is_blank or (last.is_corrupt and sound.format not in ("mpegts", *_SOUND_CHECKS)):
        return True
    check = (_CHECKS | _SOUND_CHECKS).get(sound.format)
    return check is not None and check(sound, ending)


def _has_frames_after(video: MediaFile, ending: Ending) -> bool:
    """Tell whether frames may lie past the bytes at which FFmpeg gave up."""
    if video.format == "ogg":  # FFmpeg looks no further than this for the next page
        return video.file.size - video.file.rfind(b"OggS\0") < _LONGEST_OGG_PAGE
    if video.format == "gxf":  # each packet names its track after 16 bytes; the video's data follows at 32
        file, position = video.file, ending.last_position
        track = file.read(position - 16, 2)
        while (position := file.find(_GXF_MEDIA, position + 1)) >= 0:
            if file.read(position + 16, 2) == track:
                return True
        return False
    marker = _FRAME_MARKERS.get(video.format)
    return marker is None or video.file.find(marker, ending.last_position + ending.last.size) >= 0


def _last_frames_are_damaged(video: MediaFile, ending: Ending) -> bool:
    """Decode strictly from the last keyframe on, and tell whether the last packet or its frames are faulty."""
    video.reopen()
    decoder = video.stream.codec_context
    decoder.options = {"err_detect": "explode"}
    packets = (packet for packet in video.packets() if packet.size)
    is_damaged = False
    frames: Sequence[Frame] = []
    for number, packet in enumerate(packets):
        if number >= ending.last_keyframe:
            try:
                is_damaged, frames = False, decoder.decode(packet)
            except av.FFmpegError:
                is_damaged = True
    return is_damaged or any(frame.is_corrupt for frame in [*frames, *decoder.decode(None)])


def _ends_before_stated_duration(video: MediaFile, ending: Ending) -> bool:
    stated_seconds = (video.container.duration or 0) / av.time_base
    return not 0 < stated_seconds <= ending.end_ticks * video.seconds_per_tick + _ROUNDING_SECONDS


def _is_zero(file: VideoFile, end: int, count: int = _ZERO_RUN_BYTES) -> bool:
    """Tell whether the `count` bytes before `end` are all zeros.

    A download that reserved its full size and then stopped ends in zeros.
    """
    return not any(file.read(end - count, count))


def _mp4_is_cut(video: MediaFile, _: Ending) -> bool:
    """Tell whether a fragment or a track is unfinished, or the index points past the end of the file."""
    file = video.file
    boxes = list(mp4_boxes(file, 0, file.size))
    if not boxes:
        return False
    last_box = boxes[-1]
    stopped_in_fragment = last_box.kind == b"mdat" and last_box.end < file.size and _is_zero(file, last_box.end + 8, 64)
    if last_box.kind == b"moof" or (stopped_in_fragment and any(box.kind == b"moof" for box in boxes)):
        return True
    if last_box.kind == b"moov" and last_box.end > file.size:
        return any(box.kind == b"trak" and box.end > file.size for box in mp4_boxes(file, last_box.start, last_box.end))
    # The index says where every sample lies, whatever size the box around them claims.
    streams = video.container.streams if last_box.kind == b"mdat" and last_box.end > file.size else [video.stream]
    indexes = [stream.index_entries for stream in streams]
    return any(len(index) > 0 and index[-1].pos + index[-1].size > file.size for index in indexes)


def _matroska_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether the segment's elements break off, or overrun the file, before the last frame."""
    file = video.file
    segment = matroska_segment(file)
    is_live = segment.end == segment.start
    end = file.size if is_live else segment.end
    elements_end, has_clusters = segment.start, False
    for element in matroska_elements(file, segment.start, end):
        if is_live and len(element.kind) < 4 and element.kind not in _CLUSTER_CHILDREN:
            break
        if element.kind == CUES and has_clusters and element.start > ending.last_position:
            # The index follows the last frame, unless more clusters follow it.
            return file.read(element.end, 4) == CLUSTER
        has_clusters |= element.kind == CLUSTER
        elements_end = element.end
    if is_live and ending.last_position < elements_end < file.size:
        # Nothing says where a live recording ends, so what follows its last element is a trailer.
        return file.read(elements_end, 1) == CLUSTER[:1] or _is_zero(file, elements_end, 8)
    if elements_end > file.size or elements_end < min(end, file.size):
        return True
    return end > file.size and _ends_before_stated_duration(video, ending)


def _avi_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether frames are missing, and the RIFF chunks overrun the file or end in zeros."""
    file, position = video.file, 0
    while position + 8 <= file.size:
        kind, length = struct.unpack("<4sI", file.read(position, 8))
        if kind != b"RIFF":
            break
        if length in (0, 0xFFFFFFFF):  # written to a pipe
            return False
        position += 8 + length + length % 2
    has_every_frame = 0 < video.stream.frames <= (ending.last.dts or 0) + 1
    return not has_every_frame and (position > file.size + 1 or _is_zero(file, position))


def _asf_is_cut(video: MediaFile, _: Ending) -> bool:
    """Tell whether the data packets that the header promises overrun the file or end in zeros."""
    file = video.file
    header = file.read(0, 1 << 20)
    position = header.find(_ASF_FILE_PROPERTIES)
    if position < 0 or position + 100 > len(header):
        return False
    packet_count, flags, packet_bytes = struct.unpack_from("<Q24xII", header, position + 56)
    is_broadcast = flags & 1
    # The packets follow the header, and the 50 bytes that open the data object.
    end = file.size if is_broadcast else int.from_bytes(header[16:24], "little") + 50 + packet_count * packet_bytes
    return end > file.size or _is_zero(
        file, end if packet_count else file.size, min(packet_bytes + is_broadcast, 1 << 20)
    )


def _flv_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether a tag is unfinished, or the file falls short of both its stated size and duration."""
    file, position = video.file, ending.last_position
    header = file.read(0, 4096)
    size_field = header.find(b"\x00\x08filesize\x00")
    stated_bytes = struct.unpack_from(">d", header, size_field + 11)[0] if 0 <= size_field <= len(header) - 19 else 0
    if 0 < stated_bytes <= file.size and not _is_zero(file, int(stated_bytes), 4):
        return False
    # A tag is sound, video or metadata, has the stream id 0, and is followed by its length.
    while (tag := file.read(position, 11)) and tag[0] in (8, 9, 18) and not any(tag[8:]):
        length = 11 + int.from_bytes(tag[1:4])
        if position + length > file.size or (
            position + length + 4 <= file.size and _is_zero(file, position + length + 4, 4)
        ):
            return True
        position += length + 4
    return stated_bytes > position and _ends_before_stated_duration(video, ending)


def _ogg_is_cut(video: MediaFile, _: Ending) -> bool:
    """Tell whether the last page is unfinished or lacks the end-of-stream flag."""
    page = video.file.read(video.file.rfind(b"OggS\x00"), 1 << 16)
    if len(page) < 27:
        return True
    # The header has 27 bytes. Its last one counts the segments, whose lengths follow it.
    ends_stream = page[5] & 4
    length = 27 + page[26] + sum(page[27 : 27 + page[26]])
    return not ends_stream or len(page) < length or (length > 256 and not any(page[length - 128 : length]))


def _gif_is_cut(video: MediaFile, _: Ending) -> bool:
    """Tell whether the blocks break off. A whole GIF ends with the closing byte or right after a picture."""
    file = video.file

    def palette_bytes(flags_at: int) -> int:
        flags = file.number(flags_at, 1)
        # The top bit announces a palette of 2 ** (n + 1) RGB colours, where n is the low three bits.
        return 6 << (flags & 7) if flags & 0x80 else 0

    # "!" begins an extension, "," a picture, and ";" closes the file.
    position, last_block = 13 + palette_bytes(10), b""
    while (block := file.read(position, 1)) in (b"!", b","):
        position += 2 if block == b"!" else 11 + palette_bytes(position + 9)
        while length := file.number(position, 1):
            position += 1 + length
        position, last_block = position + 1, block
    if block == b";":
        return False
    return position > file.size or last_block != b"," or (block == b"\0" and _is_zero(file, position, 4))


def _transport_stream_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether a packet or the last frame is unfinished.

    A cut between two packets leaves a valid stream.
    """
    tail = video.file.tail(1024)
    if any(set(tail[-last::-stride]) == {0x47} for stride, last in ((188, 188), (192, 188), (204, 204))):
        return False
    is_cut, is_in_doubt = TransportStream(video.file, ending.last_position).ending(ending.last_position)
    return is_cut or (is_in_doubt and _last_frames_are_damaged(video, ending))


def _program_stream_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether a packet overruns the file, or other bytes follow a damaged frame.

    Packets are followed by their lengths, since their data can hold what looks like a header.
    """
    file, position = video.file, ending.last_position
    while position < file.size:
        head = file.read(position, 14).ljust(14, b"\xff")
        if head[:4] == _PACK_HEADER:
            is_mpeg2 = head[4] >> 6 == 1
            position += 14 + (head[13] & 7) if is_mpeg2 else 12
        elif head[:3] == b"\0\0\1" and head[3] > 0xBA:
            position += 6 + int.from_bytes(head[4:6])
            if position > file.size:
                return head[3] != 0xBE  # which is padding
        elif head[:4] == b"\0\0\1\xb9":  # the end code
            return False
        elif (position := file.find(_PACK_HEADER, position)) < 0:
            return _last_frames_are_damaged(video, ending)
    return False


def _mxf_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether the footer partition is missing from where the header says it is."""
    header = video.file.read(0, 1 << 16)
    position = header.find(_MXF_HEADER_PARTITION)
    if position < 0 or position + 64 > len(header):
        return False
    # A 16-byte key is followed by a BER length, whose top bit says that more length bytes follow.
    fields_start = position + 17 + (header[position + 16] & 0x7F if header[position + 16] & 0x80 else 0)
    footer_offset = int.from_bytes(header[fields_start + 24 : fields_start + 32])
    return footer_offset > 0 and video.file.read(position + footer_offset, 4) != _MXF_HEADER_PARTITION[:4]


def _swf_is_cut(video: MediaFile, _: Ending) -> bool:
    """Tell whether an uncompressed file lacks its end tag, and its stated end is missing or zeros."""
    file = video.file
    header = file.read(0, 8)
    end = int.from_bytes(header[4:], "little")
    ends_on_end_tag = file.tail(4) == b"\x40\0\0\0"
    is_compressed = header[:3] != b"FWS"
    return not is_compressed and not ends_on_end_tag and (end > file.size or _is_zero(file, end))


def _realmedia_is_cut(video: MediaFile, _: Ending) -> bool:
    """Tell whether the DATA chunk overruns the file or ends in zeros."""
    file, position = video.file, 0
    while (length := file.number(position + 4, 4)) >= 8:
        kind, position = file.read(position, 4), position + length
        if kind == b"DATA":  # FFmpeg overstates its size by a few bytes
            return position > file.size + _ZERO_RUN_BYTES or _is_zero(
                file, min(position, file.size), 2 * _ZERO_RUN_BYTES
            )
    return False


def _apng_is_cut(video: MediaFile, _: Ending) -> bool:
    """Tell whether the closing IEND chunk is missing."""
    return video.file.rfind(b"\0\0\0\0IEND") < 0


def _gxf_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether the end-of-stream packet is missing."""
    return video.file.find(_GXF_END, ending.last_position) < 0


def _nut_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether the last frame is damaged in a file without the closing index, which is optional."""
    return video.file.find(_NUT_INDEX, ending.last_position) < 0 and _last_frames_are_damaged(video, ending)


def _y4m_is_cut(video: MediaFile, ending: Ending) -> bool:
    """Tell whether the file ends within a frame, which FFmpeg would silently drop."""
    file = video.file
    frames_start, frame_bytes = file.find(b"\nFRAME", 0) + 1, len(b"FRAME\n") + ending.last.size
    return file.read(file.size - (file.size - frames_start) % frame_bytes, 6) == b"FRAME\n"


def _chunk_of_samples_is_cut(sound: MediaFile, _: Ending) -> bool:
    """Tell whether the chunk that holds a WAV's or an AIFF's samples overruns the file."""
    file, position = sound.file, 12
    layout = "<4sI" if file.read(0, 4) == b"RIFF" else ">4sI"
    while position + 8 <= file.size:
        kind, length = struct.unpack(layout, file.read(position, 8))
        position += 8 + length
        if kind in (b"data", b"SSND"):
            return position > file.size + 1 and not any(length in sizes for sizes in _SIZES_WRITTEN_TO_PIPES)
        position += length % 2
    return False


def _flac_is_cut(sound: MediaFile, ending: Ending) -> bool:
    """Tell whether there are fewer samples than the header counts. One that was written to a pipe counts none."""
    return ending.end_ticks < (sound.stream.duration or 0)


def _mp3_is_cut(sound: MediaFile, _: Ending) -> bool:
    """Tell whether the file is smaller than its encoder's header says. Without one, any frame can be the last."""
    sound.reopen()
    first_position = next(sound.packets()).pos or 0
    header = sound.file.read(first_position - _LONGEST_MP3_FRAME, min(first_position, _LONGEST_MP3_FRAME))
    # The flags say whether there is a count of frames, and then whether there is one of bytes.
    found = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", header, re.DOTALL)
    return found is not None and int.from_bytes(found[1]) > sound.file.size


def _aac_is_cut(sound: MediaFile, ending: Ending) -> bool:
    """Tell whether the last frame overruns the file. It begins with 12 set bits, and has its length from bit 30."""
    position = ending.last_position
    while sound.file.number(position, 2) >> 4 == 0xFFF:
        position += max(sound.file.number(position + 3, 3) >> 5 & 0x1FFF, 7)
    return position > sound.file.size


_SOUND_CHECKS: dict[str, Callable[[MediaFile, Ending], bool]] = {
    "wav": _chunk_of_samples_is_cut,
    "aiff": _chunk_of_samples_is_cut,
    "flac": _flac_is_cut,
    "mp3": _mp3_is_cut,
    "aac": _aac_is_cut,
}
_CHECKS: dict[str, Callable[[MediaFile, Ending], bool]] = {
    "mov": _mp4_is_cut,
    "matroska": _matroska_is_cut,
    "avi": _avi_is_cut,
    "asf": _asf_is_cut,
    "flv": _flv_is_cut,
    "ogg": _ogg_is_cut,
    "gif": _gif_is_cut,
    "mpegts": _transport_stream_is_cut,
    "mpeg": _program_stream_is_cut,
    "mxf": _mxf_is_cut,
    "swf": _swf_is_cut,
    "rm": _realmedia_is_cut,
    "gxf": _gxf_is_cut,
    "nut": _nut_is_cut,
    "apng": _apng_is_cut,
    "yuv4mpegpipe": _y4m_is_cut,
}
