"""Animated WebP, which FFmpeg reads only from version 9. Pillow's frames go losslessly into a temporary MOV."""

import tempfile
from fractions import Fraction
from typing import IO, cast

import av
from PIL import Image, ImageSequence

from framebank.errors import VideoError
from framebank.pipeline.decode.packets.file import VideoFile

_MILLISECOND = Fraction(1, 1000)
# Browsers show a frame for the default time if it asks for no more than the shortest.
_SHORTEST_MILLISECONDS, _DEFAULT_MILLISECONDS = 10, 100
_MAX_COPY_BYTES = 4 << 30


def animated_webp_size(file: VideoFile) -> tuple[int, int] | None:
    """Return the width and height of an animated WebP's canvas, or None if the file is anything else."""
    header = file.read(0, 30)
    # The VP8X chunk has a flag (2) for animation, and then each side less one in 24 bits.
    if len(header) < 30 or header[:4] != b"RIFF" or header[8:16] != b"WEBPVP8X" or not header[20] & 2:
        return None
    return int.from_bytes(header[24:27], "little") + 1, int.from_bytes(header[27:30], "little") + 1


def lossless_copy(file: VideoFile) -> VideoFile:
    """Copy an animated WebP into a temporary MOV, which is deleted when it is closed."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        _write_frames(file, copy)
    except BaseException:
        copy.close()
        raise
    return VideoFile(copy, None, file.tick)


def _write_frames(file: VideoFile, copy: IO[bytes]) -> None:
    """Write the animation's frames into `copy` as PNG pictures in a MOV, with their durations."""
    try:
        image = Image.open(cast(IO[bytes], file.reader()), formats=["WEBP"])
    except OSError as error:
        raise VideoError("the file is truncated or damaged: it is not a whole animated WebP") from error
    with image, av.open(copy, "w", "mov") as container:
        stream = container.add_stream("png", 1000, {"compression_level": "1"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = *image.size, "rgb24"
        encoder.time_base, encoder.thread_count = _MILLISECOND, 1
        elapsed_milliseconds = 0
        for picture in ImageSequence.Iterator(image):
            file.tick()
            frame = av.VideoFrame.from_image(picture.convert("RGB"))
            frame.pts, frame.time_base = elapsed_milliseconds, _MILLISECOND
            stated_milliseconds = int(picture.info["duration"])
            (packet,) = stream.encode(frame)
            milliseconds = (
                stated_milliseconds if stated_milliseconds > _SHORTEST_MILLISECONDS else _DEFAULT_MILLISECONDS
            )
            packet.duration = milliseconds
            # Only the first picture is a keyframe, as in a GIF.
            packet.is_keyframe = elapsed_milliseconds == 0
            container.mux(packet)
            elapsed_milliseconds += milliseconds
            if copy.tell() > _MAX_COPY_BYTES:
                raise VideoError(f"its frames take more than {_MAX_COPY_BYTES >> 30} GiB, the limit for animated WebP")
