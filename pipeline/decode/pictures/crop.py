"""The crop that a container asks for. The ffmpeg command applies it, but PyAV does not pass it on."""

import itertools
import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

from av.video.stream import VideoStream

from framebank.pipeline.decode.packets.file import VideoFile
from framebank.pipeline.decode.packets.mp4_and_matroska import (
    CLUSTER,
    Element,
    matroska_elements,
    matroska_segment,
    mp4_boxes,
)

_TRACKS, _TRACK_ENTRY, _VIDEO = b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
_PIXEL_CROPS = (b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")
# The fixed fields that come before the child boxes, in bytes.
_STSD_FIELDS, _SAMPLE_ENTRY_FIELDS = 8, 78


class Crop(NamedTuple):
    """The pixels to cut from each edge, before the picture is turned upright."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0


def container_crop(file: VideoFile, container_format: str, stream: VideoStream) -> Crop:
    """Read the stream's crop from an MP4 or Matroska file. Other containers have none."""
    if container_format == "mov":
        return _mp4_crop(file, stream)
    return _matroska_crop(file, stream) if container_format == "matroska" else Crop()


def _descendants(
    walk: Callable[[VideoFile, int, int], Iterator[Element]], file: VideoFile, parent: Element, *kinds: bytes
) -> Iterator[Element]:
    """Yield the elements that are reached from `parent` along the path of `kinds`."""
    for child in walk(file, parent.start, parent.end):
        if child.kind != kinds[0]:
            continue
        if len(kinds) == 1:
            yield child
        else:
            yield from _descendants(walk, file, child, *kinds[1:])


def _mp4_crop(file: VideoFile, stream: VideoStream) -> Crop:
    """Read the crop from the track's clean aperture (`clap`) box."""
    whole = Element(b"", 0, file.size)
    movie = next(_descendants(mp4_boxes, file, whole, b"moov"), None)
    if movie is None:
        return Crop()
    for track in _descendants(mp4_boxes, file, movie, b"trak"):
        if _track_id(file, track) != stream.id:
            continue
        for table in _descendants(mp4_boxes, file, track, b"mdia", b"minf", b"stbl", b"stsd"):
            for entry in itertools.islice(mp4_boxes(file, table.start + _STSD_FIELDS, table.end), 1):
                extensions = entry._replace(start=entry.start + _SAMPLE_ENTRY_FIELDS)
                for box in _descendants(mp4_boxes, file, extensions, b"clap"):
                    width, height = file.number(entry.start + 24, 2), file.number(entry.start + 26, 2)
                    return _clean_aperture(file.read(box.start, 32), width, height)
            return Crop()
    return Crop()


def _track_id(file: VideoFile, track: Element) -> int | None:
    """Read a track's id, which follows two times of 32 or 64 bits in its header."""
    for header in _descendants(mp4_boxes, file, track, b"tkhd"):
        has_long_times = file.number(header.start, 1) == 1
        return file.number(header.start + (20 if has_long_times else 12), 4)
    return None


def _clean_aperture(box: bytes, width: int, height: int) -> Crop:
    """Turn a `clap` box into a crop.

    The box gives the kept size, and its offset from the picture's centre. A box that does not fit is ignored.
    """
    values = struct.unpack(">8i", box.ljust(32, b"\0"))
    numerators, denominators = values[::2], values[1::2]
    if min(denominators) <= 0:
        return Crop()
    kept_width, kept_height, shift_x, shift_y = map(Fraction, numerators, denominators)
    left, top = (width - kept_width) / 2 + shift_x, (height - kept_height) / 2 + shift_y
    crop = Crop(int(left), int(top), width - int(left + kept_width), height - int(top + kept_height))
    return crop if min(crop) >= 0 else Crop()


def _matroska_crop(file: VideoFile, stream: VideoStream) -> Crop:
    """Read the crop from the track's PixelCrop elements."""
    segment = matroska_segment(file)
    position = stream.container.streams.video.index(stream)
    for element in matroska_elements(file, segment.start, file.size):
        if element.kind == CLUSTER:
            break
        if element.kind == _TRACKS:
            videos = _descendants(matroska_elements, file, element, _TRACK_ENTRY, _VIDEO)
            for video in itertools.islice(videos, position, position + 1):
                edges = {
                    child.kind: file.number(child.start, min(child.end - child.start, 8))
                    for child in matroska_elements(file, video.start, video.end)
                    if child.kind in _PIXEL_CROPS
                }
                return Crop(*(edges.get(kind, 0) for kind in _PIXEL_CROPS))
    return Crop()
