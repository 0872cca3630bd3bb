"""Frames on a GPU. They stay as they were decoded until a group of them can share the kernels that convert them."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.pictures import colour
from framebank.pipeline.decode.pictures.crop import Crop
from framebank.pipeline.decode.pictures.picture import Orientation, Picture, cropped
from framebank.pipeline.decode.timeline import Timeline

# This is 16 pictures of 1080p. Converting them takes at most 26 bytes a pixel, so under 1 GB.
_GROUP_PIXELS = 1 << 25
_GROUP_PICTURES = 64


class Conversion(NamedTuple):
    """What turns a frame's planes into its picture."""

    matrix: int
    full_range: bool
    crop: Crop
    orientation: Orientation
    pixel_aspect: float


@dataclass(frozen=True)
class DevicePicture:
    """A picture that is still in NV12: `luma` is (height, width), and `chroma` is (height / 2, width / 2, 2)."""

    luma: torch.Tensor
    chroma: torch.Tensor
    conversion: Conversion

    @staticmethod
    def converted(group: Sequence["DevicePicture"]) -> Picture:
        """Convert pictures of one size and conversion to fp32 levels of shape (count, 3, height, width)."""
        matrix, full_range, crop, orientation, pixel_aspect = group[0].conversion
        luma, chroma = torch.stack([one.luma for one in group]), torch.stack([one.chroma for one in group])
        return orientation.upright(cropped(colour.nv12_to_rgb(luma, chroma, matrix, full_range), crop), pixel_aspect)


def in_groups(pictures: Iterable[Picture | DevicePicture]) -> Iterator[Picture | list[DevicePicture]]:
    """Gather a GPU's pictures into groups that can be converted together. A CPU's pictures pass through singly."""
    group: list[DevicePicture] = []
    for picture in pictures:
        if isinstance(picture, Picture):
            yield picture
            continue
        if group and (picture.conversion, picture.luma.shape) != (group[0].conversion, group[0].luma.shape):
            yield group
            group = []
        group.append(picture)
        if len(group) == _GROUP_PICTURES or (len(group) + 1) * picture.luma.numel() > _GROUP_PIXELS:
            yield group
            group = []
    if group:
        yield group


Decoder = Callable[[Video, Timeline, np.ndarray], Generator[Picture | DevicePicture, None, None]]
"""Yields the pictures of the wanted frames in order, as `pyav_pictures`, `decord_pictures` and `Nvdec` do."""
