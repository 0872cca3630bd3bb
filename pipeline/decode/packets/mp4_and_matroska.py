"""Walking the nested elements of MP4 and Matroska files."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from framebank.pipeline.decode.packets.file import VideoFile

SEGMENT, CLUSTER, CUES = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\x1c\x53\xbb\x6b"


class Element(NamedTuple):
    """Where an element's content lies. `end` is as stated, so it can be past the end of the file."""

    kind: bytes
    start: int
    end: int


def mp4_boxes(file: VideoFile, start: int, end: int) -> Iterator[Element]:
    """Yield the boxes that follow one another between two positions, without their children."""
    while start + 8 <= min(end, file.size):
        length, kind = struct.unpack(">I4s", file.read(start, 8))
        header_bytes = 8
        if length == 1:  # a 64-bit length follows
            length, header_bytes = file.number(start + 8, 8), 16
        elif length == 0 and kind.isalnum():  # the box runs to the end
            length = end - start
        if length < header_bytes:
            return
        yield Element(kind, start + header_bytes, start + length)
        start += length


def matroska_elements(file: VideoFile, start: int, end: int) -> Iterator[Element]:
    """Yield the elements that follow one another between two positions.

    An element of unknown size, as in a live recording, is given as empty, and its children follow it.
    """
    while start < min(end, file.size):
        head = file.read(start, 12)
        # The leading zero bits of an id or a size say how many more bytes it has.
        id_length = 9 - head[0].bit_length()
        if id_length > 4 or id_length >= len(head) or head[id_length] == 0:
            return
        size_length = 9 - head[id_length].bit_length()
        # Seven bits a byte hold the size, and all ones mean that it is unknown.
        unknown_size = (1 << 7 * size_length) - 1
        size = int.from_bytes(head[id_length : id_length + size_length]) & unknown_size
        content_start = start + id_length + size_length
        start = content_start if size == unknown_size else content_start + size
        yield Element(head[:id_length], content_start, start)


def matroska_segment(file: VideoFile) -> Element:
    """Find the segment, which holds all tracks and frames. That of a live recording is given as empty."""
    for element in matroska_elements(file, 0, file.size):
        if element.kind == SEGMENT:
            return element
    return Element(SEGMENT, 0, file.size)
