"""A plug-in that runs the tests for a real GPU on the stand-ins for CUDA and NVDEC: `pytest -p tests.stand_in_gpu`."""

import functools

import pytest
import torch
from safetensors.numpy import save_file

from framebank.jobs.doctor import samples
from framebank.pipeline.decode.nvdec import decoder
from framebank.pipeline.decode.nvdec.decoder import MIN_PIXELS
from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.pipeline.decode.fake_nvdec import fake_nvdec  # noqa: F401

torch.cuda.is_available = lambda: True


def save_with_larger_matrices(tensors, path):
    save_file({name: tensor * (16 if tensor.ndim == 2 else 1) for name, tensor in tensors.items()}, path)


@pytest.fixture(autouse=True)
def stand_ins(in_process, fake_nvdec, monkeypatch):  # noqa: F811
    monkeypatch.setattr(decoder, "MIN_PIXELS", MIN_PIXELS)
    # A CPU is slow in fp16, so the random CLIP is small. To tell pictures apart, it then needs larger matrices.
    monkeypatch.setattr(samples, "image_encoder_shapes", functools.partial(samples.image_encoder_shapes, 1, 64))
    monkeypatch.setattr(samples, "save_file", save_with_larger_matrices)
