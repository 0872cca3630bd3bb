"""PP-OCRv6 on text that is drawn here, and against ONNX Runtime."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from framebank.extractors.linear import int16
from framebank.extractors.ocr.boxes import MAX_BOXES, boxes_in
from framebank.extractors.ocr.files import model_files
from framebank.extractors.ocr.networks import Detector, Recogniser
from framebank.extractors.ocr.reader import Reader

TEXT = "Flood warning for 12 towns"
# In a process of its own, since its reporting must be off before it is imported.
ORACLE = """if True:
    import os, sys, numpy as np
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    for model, path in zip(sys.argv[1::2], sys.argv[2::2]):
        pixels = (np.load(path)[None, ..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)
        np.save(path, onnxruntime.InferenceSession(model).run(None, {"x": pixels})[0].squeeze())
"""


def drawn(size=(352, 96), degrees=0):
    picture = Image.new("RGB", size, "navy")
    ImageDraw.Draw(picture).text(np.divide(size, 2).tolist(), TEXT, "orange", ImageFont.load_default(24), "mm")
    return np.array(picture.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="navy"))


@pytest.fixture(scope="module")
def reader():
    return Reader(torch.device("cpu"))


@pytest.mark.slow
def test_the_networks_give_what_onnx_runtime_does_with_and_without_the_kernels(tmp_path, monkeypatch):
    if not importlib.util.find_spec("onnxruntime"):
        pytest.skip("the benchmarks extra is not installed")
    cases = list(zip((Detector, Recogniser), model_files(), (drawn(), drawn((352, 48))), strict=True))
    for _, path, pixels in cases:
        np.save(tmp_path / f"{path.stem}.npy", pixels)
    arguments = [argument for _, path, _ in cases for argument in (path, tmp_path / f"{path.stem}.npy")]
    subprocess.run([sys.executable, "-c", ORACLE, *arguments], check=True)
    for has_kernels in (int16.beats_fp32(), False):
        monkeypatch.setattr(int16, "beats_fp32", lambda answer=has_kernels: answer)
        for network, path, pixels in cases:
            expected = np.load(tmp_path / f"{path.stem}.npy")
            assert expected.max() > 0.9
            assert np.abs(network(path, torch.device("cpu"))(pixels) - expected).max() < 0.03


@pytest.mark.parametrize("degrees", [0, 20, 90, 180, 270])
def test_a_line_is_read_at_any_angle_with_its_spaces(reader, degrees):
    pixels = drawn(degrees=degrees)
    assert [reader.read(pixels, box).text for box in reader.find(pixels, 1)] == [TEXT]


@pytest.mark.parametrize("shape", [(1, 1), (2, 700), (160, 160)])
def test_noise_has_no_text(reader, shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    assert not any(reader.read(pixels, box).is_text for box in reader.find(pixels, 1))


def test_of_thousands_of_boxes_the_largest_are_taken():
    probabilities = np.tile(np.pad(np.ones((5, 12), np.float32), 4), (60, 50))
    probabilities[4:9, 4:400] = 1
    boxes = boxes_in(probabilities)
    assert len(boxes) == MAX_BOXES
    assert boxes[0].length > 396


@pytest.mark.gpu
def test_a_gpu_reads_what_the_cpu_does():
    reader, pixels = Reader(torch.device("cuda")), drawn()
    assert [reader.read(pixels, box).text for box in reader.find(pixels, 1)] == [TEXT]
