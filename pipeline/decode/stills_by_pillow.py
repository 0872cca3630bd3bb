"""Stills and frame folders. Pillow decodes them, since it is what the models' own code reads images with."""

import io
import os
import re
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from framebank.errors import FramebankError, VideoError, cause_of
from framebank.pipeline.decode.pictures import colour
from framebank.pipeline.decode.pictures.picture import Orientation, Picture
from framebank.pipeline.decode.timeline import Timeline, check_duration
from framebank.pipeline.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, MAX_PIXELS, MAX_SIDE
from framebank.pipeline.sources.finding.video_names import is_animation
from framebank.pipeline.sources.frame_folders import FrameFolder, for_each_frame, frame_error
from framebank.pipeline.sources.source import Source

NOT_AN_IMAGE = "is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIF image"
# Other formats, such as PostScript, would make Pillow start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIF_START = re.compile(rb"....ftyp(?:avif|hei[cxms]|mif1)", re.DOTALL)
IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM|II[*+]\0|MM\0[*+]|" + _HEIF_START.pattern, re.DOTALL)
"""The first bytes of JPEG, PNG, WebP, BMP, TIFF, AVIF and HEIF."""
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
_LIMIT = f"the limit is {MAX_IMAGE_PIXELS:,} pixels and {MAX_IMAGE_SIDE:,} a side"
# A JPEG that is decoded at a reduced size keeps this much of its shorter side, far more than any model takes.
_SHORTEST_REDUCED_SIDE = 2000
BAND_PIXELS = 1 << 24
_TICK_SECONDS = 0.1
_decoding_large = threading.Lock()

# Pillow refuses a PNG with a text or profile above 1 MiB, which an editor's history can exceed. Pillow's limit on
# all of a file's texts together still holds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# Pillow warns of a photo of 108 megapixels, and refuses one of 200. An image past our own limit gets our own message.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)
warnings.filterwarnings("ignore", f".* limit of {MAX_IMAGE_PIXELS} pixels", Image.DecompressionBombWarning)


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
    def of_image(cls, data: bytes, tick: Callable[[], None]) -> "ImageVideo":
        return cls.of_still(lambda: Picture(decode_image(io.BytesIO(data), tick), 1.0))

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
                    pixels = decode_image(io.BytesIO(data), tick)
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


def decode_image(file: str | IO[bytes] | Image.Image, tick: Callable[[], None] = lambda: None) -> torch.Tensor:
    """Decode an image as uint8 (3, height, width), upright, with anything transparent on white.

    An image that is already open is left as it is. `tick` is called while a large image waits for its turn.
    """
    try:
        with _opened(file) as (image, hdr):
            _skip_previews(image)
            _scale_transparent_colour(image)
            with _within_memory(image, tick):
                pixels = torch.from_numpy(_decoded(image, hdr)).permute(2, 0, 1)
                return _orientation(image).upright(pixels, 1.0).pixels[:3]
    except Image.UnidentifiedImageError as error:
        raise VideoError(f"it {NOT_AN_IMAGE}, or is a damaged one or a kind that Pillow does not read") from error
    except Image.DecompressionBombError as error:
        raise VideoError(f"the picture is too large; {_LIMIT}") from error
    except Exception as error:  # a damaged file fails in any layer of its decoder
        raise VideoError(cause_of(error)) from error


@contextmanager
def _opened(file: str | IO[bytes] | Image.Image) -> Iterator[tuple[Image.Image, tuple[int, int] | None]]:
    """Yield an image that is not yet decoded, with its transfer and primaries if it is an AVIF or a HEIF in HDR."""
    if isinstance(file, Image.Image):
        yield file.copy(), None
        return
    with open(file, "rb") if isinstance(file, str) else nullcontext(file) as opened:
        stream = opened if opened.seekable() else io.BytesIO(opened.read())
        stream.seek(0)
        formats: tuple[str, ...] = _FORMATS
        tags = {}
        if _HEIF_START.match(stream.read(12)):
            import pillow_heif  # which a host that runs only scripts/gpu.sh may lack

            pillow_heif.register_heif_opener()
            formats += ("HEIF",)
            stream.seek(0)
            # libheif reads an AVIF's colour tags too, which Pillow does not pass on. Pillow reports a damaged file.
            with suppress(Exception):
                tags = pillow_heif.open_heif(stream).info.get("nclx_profile", {})
        transfer = tags.get("transfer_characteristics")
        with Image.open(stream, formats=formats) as image:
            yield image, (transfer, tags["color_primaries"]) if transfer in (colour.PQ, colour.HLG) else None


@contextmanager
def _within_memory(image: Image.Image, tick: Callable[[], None]) -> Iterator[None]:
    """Refuse an image past the limit. Those that are larger than any video's frame are decoded one at a time."""
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise VideoError(f"the picture is {width}x{height}; {_LIMIT}")
    if width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE:
        yield
        return
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        # A side that was rounded could move the model's crop by a pixel, which CLIP's rows show.
        factors = (
            n for n in (8, 4, 2) if width % n == height % n == 0 and min(image.size) >= n * _SHORTEST_REDUCED_SIDE
        )
        if factor := next(factors, None):
            image.draft(None, (width // factor, height // factor))
    while not _decoding_large.acquire(timeout=_TICK_SECONDS):
        tick()
    try:
        yield
    finally:
        _decoding_large.release()


def _decoded(image: Image.Image, hdr: tuple[int, int] | None) -> np.ndarray:
    """Return an image's RGB as (height, width, 3), or with a fourth channel that means nothing.

    Copying pixels out of Pillow takes about as long as decoding a photo. So the usual kinds are decoded into an array,
    by the means with which Pillow maps a file into memory. Others are converted in bands, since each step makes a copy.
    """
    if image.mode == "RGB" and image.format in ("JPEG", "MPO", "PNG"):
        values = np.zeros((image.height, image.width, 4), np.uint8)
        image.im = memory = Image.core.map_buffer(values, image.size, "raw", 0, ("RGB", 0, 1))
        image.load()
        if image.im is memory and not image.has_transparency_data:
            return values
    image.load()
    values, lines = np.empty((image.height, image.width, 3), np.uint8), BAND_PIXELS // image.width
    for top in range(0, image.height, lines):
        band = image if image.height <= lines else image.crop((0, top, image.width, min(top + lines, image.height)))
        rgb = np.asarray(_as_rgb(band, getattr(image, "tag_v2", {})))
        values[top : top + lines] = colour.tone_map(rgb * np.uint16(257), *hdr) if hdr else rgb
    return values


def _skip_previews(image: Image.Image) -> None:
    """Go to a TIFF's first page that is no preview. A raw photo is a TIFF whose only page is a preview."""
    while isinstance(image, TiffImagePlugin.TiffImageFile) and image.tag_v2.get(Tag.NewSubfileType, 0) & _IS_REDUCED:
        try:
            image.seek(image.tell() + 1)
        except EOFError:
            raise VideoError("only its preview can be read, as of a raw photo; convert it to JPEG or PNG") from None


def _scale_transparent_colour(image: Image.Image) -> None:
    """Scale a PNG's transparent colour to 8 bits. Pillow scales only the samples, so none would match that colour."""
    if isinstance(image, PngImagePlugin.PngImageFile) and (key := image.info.get("transparency")):
        stored_mode = image.tile[0][3]
        if stored_mode == "RGB;16B":
            image.info["transparency"] = tuple(sample >> 8 for sample in key)
        # Recent releases of Pillow scale these themselves, to 17 or more.
        elif stored_mode in ("L;2", "L;4") and key < 17:
            image.info["transparency"] = key * (85 if stored_mode == "L;2" else 17)


def _orientation(image: Image.Image) -> Orientation:
    """Read the EXIF orientation. Pillow's `exif_transpose` also rewrites all other tags, and fails at any odd one."""
    try:
        return _EXIF_ORIENTATIONS.get(image.getexif().get(Tag.Orientation, 1), Orientation())
    except Exception:  # viewers show a picture whose EXIF cannot be read as it is stored
        return Orientation()


def _as_rgb(image: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """`tags` are those of a TIFF."""
    if image.mode in ("I", "F"):
        raise VideoError("its samples are signed, 32-bit or floating-point numbers, so their range is unknown")
    if image.mode.startswith("I;16"):
        # Pillow would clip these to 255. Of 16-bit colour it takes the high byte itself.
        values = np.asarray(image)
        is_transparent = values == image.info.get("transparency", -1)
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
