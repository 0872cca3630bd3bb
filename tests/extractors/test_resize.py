"""The resize gives the same levels however a picture lies in memory."""

import pytest
import torch
import torch.nn.functional as F

from framebank.extractors.base import Preprocess
from framebank.extractors.resize import resize

LAYOUTS = {
    "planar": lambda pixels: pixels,
    "interleaved": lambda pixels: pixels.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "padded": lambda pixels: F.pad(pixels.permute(1, 2, 0), (0, 1), value=99).contiguous().permute(2, 0, 1)[:3],
    "padded in front": lambda pixels: F.pad(pixels.permute(1, 2, 0), (1, 0)).contiguous().permute(2, 0, 1)[1:],
}


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("is_on_its_side", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_layout_of_a_picture_changes_no_level(layout, is_on_its_side, antialias):
    preprocess = Preprocess((32, 32), 32, "bicubic", (0, 0, 0), (1, 1, 1), antialias)
    for shape, size, top, left in (((96, 150), (32, 50), 0, 9), ((30, 20), (48, 32), 8, 0), ((32, 40), (32, 40), 0, 4)):
        pixels = torch.randint(256, (3, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        expected = F.interpolate(pixels[None], size, mode="bicubic", antialias=antialias)[0]
        stored = layout(pixels.mT.contiguous()).mT if is_on_its_side else layout(pixels)
        assert torch.equal(resize(stored, preprocess), expected[:, top : top + 32, left : left + 32])
