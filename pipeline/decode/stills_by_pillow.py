"""Stills and frame folders. Pillow decodes them, since it is what the models' own code reads images with."""

import io
import os
import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from PIL import Image, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from framebank.errors import FramebankError, VideoError, cause_of
from framebank.pipeline.decode.container import check_picture_size
from framebank.pipeline.decode.pictures.picture import Orientation, Picture
from framebank.pipeline.decode.timeline import Timeline, check_duration
from framebank.pipeline.limits import MAX_IMAGE_BYTES
from framebank.pipeline.sources.finding.video_names import is_animation
from framebank.pipeline.sources.frame_folders import FrameFolder, for_each_frame, frame_error
from framebank.pipeline.sources.source import Source

NOT_AN_IMAGE = "is not a JPEG, PNG, WebP, GIF, BMP or TIFF image"
# Other formats, such as PostScript, would make Pillow start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM|II[*+]\0|MM\0[*+]", re.DOTALL)
"""The first bytes of JPEG, PNG, WebP, BMP and TIFF."""
_STILL_SECONDS = 1.0
_EXIF_ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_x=True, flip_y=True),
    8: Orientation(transpose=True, flip_y=True),
}
_IS_REDUCED = 1  # a flag of TIFF's NewSubfileType
_WHITE_IS_ZERO = 0

# Pillow refuses a PNG with a text or profile above 1 MiB, which an editor's history can exceed. Pillow's limit on
# all of a file's texts together still holds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


@dataclass(frozen=True)
class StillTimeline(Timeline):
    """The timeline of a still, which gets one row however videos are sampled."""


class ImageVideo:
    """Stands in for a `Video` whose frames are images. Each is read and decoded only if it is wanted."""

    def __init__(self, timeline: Timeline, decode: Callable[[list[int]], Iterable[Picture]]) -> None:
        self.timeline = timeline
        self._decode = decode

    @classmethod
    def of_still(cls, decode: Callable[[], Picture]) -> "ImageVideo":
        timeline = StillTimeline(np.zeros(1), _STILL_SECONDS, np.zeros(1, int), None)
        return cls(timeline, lambda numbers: (decode() for _ in numbers))

    @classmethod
    def of_image(cls, data: bytes) -> "ImageVideo":
        return cls.of_still(lambda: Picture(decode_image(io.BytesIO(data)), 1.0))

    @classmethod
    def of_folder(cls, folder: FrameFolder, tick: Callable[[], None]) -> "ImageVideo":
        frames = folder.frames()
        seconds = len(frames) / folder.fps
        check_duration(seconds)

        def decode(numbers: list[int]) -> Iterable[Picture]:
            wanted = [frames[number] for number in numbers]
            for frame, data in zip(wanted, for_each_frame(wanted, _frame_bytes), strict=True):
                tick()
                try:
                    pixels = decode_image(io.BytesIO(data))
                except VideoError as error:
                    raise frame_error(frame, error) from error
                yield Picture(pixels, 1.0)

        numbers = np.arange(len(frames))
        return cls(Timeline(numbers / folder.fps, seconds, numbers, None), decode)

    def pictures(self, wanted: np.ndarray) -> Generator[Picture, None, None]:
        """Yield the pictures of the frames numbered `wanted`."""
        yield from self._decode(wanted.tolist())

    def __enter__(self) -> "ImageVideo":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def image_bytes(stream: IO[bytes]) -> bytes:
    """Read all of an image's file, unless it is past the limit."""
    if stream.seek(0, os.SEEK_END) > MAX_IMAGE_BYTES:
        raise VideoError(f"the image's file is larger than {MAX_IMAGE_BYTES >> 30} GiB, which is the limit")
    stream.seek(0)
    return stream.read()


def _frame_bytes(frame: Source) -> bytes:
    with frame.open() as stream:
        data = image_bytes(stream)
    if is_animation(lambda count, offset: data[offset : offset + count]):
        raise VideoError("it is an animation, and no single frame")
    return data


def decode_image(file: str | IO[bytes] | Image.Image) -> torch.Tensor:
    """Decode an image as uint8 (3, height, width), upright, with anything transparent on white.

    An image that is already open is left as it is.
    """
    try:
        with file.copy() if isinstance(file, Image.Image) else Image.open(file, formats=_FORMATS) as image:
            _skip_previews(image)
            check_picture_size(*image.size)
            _scale_transparent_colour(image)
            pixels = torch.from_numpy(_decoded(image)).permute(2, 0, 1)
            return _orientation(image).upright(pixels, 1.0).pixels[:3]
    except Image.UnidentifiedImageError as error:
        raise VideoError(f"it {NOT_AN_IMAGE}, or is a damaged one or a kind that Pillow does not read") from error
    except Exception as error:  # a damaged file fails in any layer of its decoder
        raise VideoError(cause_of(error)) from error


def _decoded(image: Image.Image) -> np.ndarray:
    """Return an image's RGB as (height, width, 3), or with a fourth channel that means nothing.

    Copying pixels out of Pillow takes about as long as decoding a photo. So the usual kinds are decoded into an array,
    by the means with which Pillow maps a file into memory.
    """
    memory = values = None
    if image.mode == "RGB" and image.format in ("JPEG", "MPO", "PNG"):
        values = np.zeros((image.height, image.width, 4), np.uint8)
        image.im = memory = Image.core.map_buffer(values, image.size, "raw", 0, ("RGB", 0, 1))
    image.load()
    rgb = _as_rgb(image)
    return values if values is not None and rgb.im is memory else np.array(rgb)


def _skip_previews(image: Image.Image) -> None:
    """Go to a TIFF's first page that is no preview. A raw photo is a TIFF whose only page is a preview."""
    while isinstance(image, TiffImagePlugin.TiffImageFile) and image.tag_v2.get(Tag.NewSubfileType, 0) & _IS_REDUCED:
        try:
            image.seek(image.tell() + 1)
        except EOFError:
            raise VideoError("only its preview can be read, as of a raw photo; convert it to JPEG or PNG") from None


def _scale_transparent_colour(image: Image.Image) -> None:
    """Scale a PNG's transparent colour to 8 bits. Pillow scales only the samples, so none would match that colour."""
    if isinstance(image, PngImagePlugin.PngImageFile) and (colour := image.info.get("transparency")):
        stored_mode = image.tile[0][3]
        if stored_mode == "RGB;16B":
            image.info["transparency"] = tuple(sample >> 8 for sample in colour)
        # Recent releases of Pillow scale these themselves, to 17 or more.
        elif stored_mode in ("L;2", "L;4") and colour < 17:
            image.info["transparency"] = colour * (85 if stored_mode == "L;2" else 17)


def _orientation(image: Image.Image) -> Orientation:
    """Read the EXIF orientation. Pillow's `exif_transpose` also rewrites all other tags, and fails at any odd one."""
    try:
        return _EXIF_ORIENTATIONS.get(image.getexif().get(Tag.Orientation, 1), Orientation())
    except Exception:  # viewers show a picture whose EXIF cannot be read as it is stored
        return Orientation()


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise VideoError("its samples are signed, 32-bit or floating-point numbers, so their range is unknown")
    if image.mode.startswith("I;16"):
        # Pillow would clip these to 255. Of 16-bit colour it takes the high byte itself.
        values = np.asarray(image)
        is_transparent = values == image.info.get("transparency", -1)
        tags = getattr(image, "tag_v2", {})
        values = values >> (tags.get(Tag.BitsPerSample, (16,))[0] - 8)
        values = 255 - values if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO else values
        image = Image.fromarray(np.where(is_transparent, 255, values).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(file: str | IO[bytes] | Image.Image, name: str) -> torch.Tensor:
    """Decode a query's image as `decode_image` does. An error calls it `name`."""
    try:
        return decode_image(file)
    except VideoError as error:
        raise FramebankError(f"{name}: {str(error).removeprefix('it ')}") from error
