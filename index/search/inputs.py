"""Texts, images and vectors as programs hold them. Telling them apart imports neither torch nor Pillow."""

import numbers
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, runtime_checkable

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.pipeline.queries.encoders import check_texts
from framebank.spelling import option

if TYPE_CHECKING:
    import torch

KINDS = ("text", "image")
_CHANNEL_COUNTS = (1, 3, 4)


@runtime_checkable
class PilImage(Protocol):
    """An image of Pillow's."""

    def getexif(self) -> Any: ...


@runtime_checkable
class Array(Protocol):
    """A NumPy array, a torch tensor, or anything else that NumPy converts."""

    def __array__(self) -> np.ndarray: ...


Input = str | os.PathLike[str] | PilImage | Array
"""A text, an image, or in an array also a vector or a batch."""
Inputs = Input | Iterable[Input | Sequence[float]] | Sequence[float]
Item = str | Path | PilImage | np.ndarray
"""One checked input: a text, an image file, an image, pixels as height x width x channels, or a vector."""


def items_of(inputs: Inputs) -> tuple[list[Item], bool]:
    """Return each text, image or vector, and whether they were given as a list or a batch."""
    # Testing for a protocol takes as long as a tenth of a search, so NumPy's arrays are recognised first.
    if not isinstance(inputs, np.ndarray) and isinstance(inputs, str | os.PathLike | PilImage):
        return [_item(inputs)], False
    if isinstance(inputs, np.ndarray | Array):
        array = _as_numpy(inputs)
        # Two dimensions are vectors if they are of floats, and otherwise a grey image.
        batch_dimensions = {"f": 2, "O": 1, "U": 1, "T": 1}.get(array.dtype.kind, 4)
        return ([_item(given) for given in array], True) if array.ndim == batch_dimensions else ([_item(array)], False)
    listed = list(inputs)
    if listed and isinstance(listed[0], numbers.Real):
        return [_item(listed)], False
    return [_item(given) for given in listed], True


def is_vector(item: Item) -> TypeGuard[np.ndarray]:
    """Tell a vector from a text or an image."""
    return isinstance(item, np.ndarray) and item.ndim == 1


def check_kind(kind: str | None) -> None:
    """Refuse a kind of input that does not exist."""
    if kind not in (None, *KINDS):
        raise UsageError(f"unknown {option('kind')} {kind!r}; choose {' or '.join(KINDS)}")


def check_items(items: Sequence[Item]) -> None:
    """Refuse an unusable text or a missing file, before any model is loaded."""
    check_texts([item for item in items if isinstance(item, str)])
    for item in items:
        if isinstance(item, Path) and not os.path.exists(item):
            raise FramebankError(f"{item}: no such file")


def pixels_of(image: Item) -> "torch.Tensor":
    """Return an image as uint8 (3, height, width), upright, with anything transparent on white."""
    from PIL import Image

    from framebank.pipeline.decode.stills_by_pillow import read_image

    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    if isinstance(image, Image.Image):
        return read_image(image, getattr(image, "filename", "") or "the image")
    return read_image(str(image), str(image))


def _item(given: object) -> Item:
    if isinstance(given, str):
        return str(given)  # NumPy has a subclass
    if isinstance(given, os.PathLike):
        return Path(given)
    if not isinstance(given, np.ndarray) and isinstance(given, PilImage):
        return given
    array = _as_numpy(given)
    if array.ndim == 1 and array.dtype.kind in "fiu":
        if not (np.isfinite(array).all() and array.any()):
            raise UsageError("a vector must be finite, and not all zeros")
        return array.astype(np.float32)
    return _as_pixels(array)


def _as_numpy(given: Any) -> np.ndarray:
    if hasattr(given, "detach"):  # a tensor, which may be on a GPU or in bf16
        given = (given.float() if given.is_floating_point() else given).detach().cpu()
    try:
        return np.asarray(given)
    except ValueError:
        raise UsageError("a vector must be a flat list of numbers") from None


def _as_pixels(array: np.ndarray) -> np.ndarray:
    """Return pixels as height x width x channels, which torch has the other way round."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS and pixels.shape[2] not in _CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    has_image_shape = pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS and pixels.size
    if not has_image_shape or pixels.dtype not in (np.uint8, np.uint16):
        raise UsageError(
            f"an array of {array.dtype} with shape {array.shape} is neither a vector nor an image, "
            "which is uint8 or uint16, height x width, in grey, RGB or RGBA"
        )
    return (pixels >> 8).astype(np.uint8) if pixels.dtype == np.uint16 else pixels
