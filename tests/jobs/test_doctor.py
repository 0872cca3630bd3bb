"""`doctor` on this machine, and on machines with faults."""

import json
import tempfile

import av
import numpy as np
import open_clip
import pytest
import torch
from stand_in_models import Colour

import framebank
from framebank.cli import app
from framebank.errors import FramebankError, UsageError
from framebank.extractors import registry
from framebank.extractors.base import ModelCard
from framebank.extractors.linear import int16
from framebank.jobs.doctor import checkup, probes, samples
from framebank.jobs.runners.job import Job
from framebank.jobs.runners.report import Report
from tests.jobs.nvidia_driver import install_driver, needs_nvdec

CHECKS = ["driver", "machine", "weights", "cpu kernel", "nvdec", "precision", "rows", "faiss", "screen", "speed"]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("doctor") / "video.mp4"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "WIDTH", 128)
        patch.setattr(samples, "HEIGHT", 72)
        samples.write_video(path)
    return path


@pytest.fixture
def small(monkeypatch, in_process, video):
    """The trial is of one small video."""
    monkeypatch.setattr(samples, "write_video", lambda path: path.write_bytes(video.read_bytes()))
    monkeypatch.setattr(checkup, "usable_cores", lambda: 1)
    monkeypatch.setattr(checkup, "VIDEOS_PER_CORE", 1)


@pytest.fixture
def quick(monkeypatch, small):
    """Everything runs in this process, with mean colours in place of CLIP."""
    cards = registry.registered() | {"clip-vit-b32": ModelCard("clip-vit-b32", "stand_in_models:Colour", dim=3)}
    monkeypatch.setattr(registry, "registered", lambda: cards)
    monkeypatch.setattr(probes, "run_apart", lambda probe, checks, cure, **arguments: list(probe(**arguments)))


def failures(result):
    return {finding.check: finding.cure for finding in result.findings if finding.status == "failed"}


@pytest.mark.slow
def test_a_sound_machine_passes_with_random_weights(small, monkeypatch, tmp_path, capsys, caplog):
    monkeypatch.setattr(checkup, "is_cached", lambda card: False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert app(["doctor", "--device", "cpu", "--json"], standalone_mode=False) == 0
    result = json.loads(capsys.readouterr().out)
    findings = {finding["check"]: finding for finding in result["findings"]}
    assert (result["ok"], result["devices"], list(findings)) == (True, ["cpu"], CHECKS)
    assert "models pull" in findings["weights"]["cure"]
    assert findings["rows"]["figures"]["lowest_cosine"] >= 0.999
    assert (findings["speed"]["figures"]["limit"], findings["speed"]["figures"]["rows"]) == ("model", 30)
    assert not list(tmp_path.glob("framebank-*"))
    assert "cannot encode texts" not in caplog.text


@pytest.mark.gpu
@needs_nvdec
def test_a_machine_with_a_gpu_passes(command):
    pytest.importorskip("faiss", reason="faiss is not installed")
    findings = json.loads(command("doctor", "--device", "cuda:0", "--json").stdout)["findings"]
    statuses = {finding["check"]: finding["status"] for finding in findings}
    assert [statuses[check] for check in ("driver", "nvdec", "precision", "rows", "speed")] == ["ok"] * 5, findings


def test_a_missing_cpu_kernel_is_a_warning_where_it_would_be_used(monkeypatch):
    monkeypatch.setattr(int16, "instruction_set", lambda: None)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert [probes.cpu_kernel_finding(device).status for device in ("cpu", "cuda:0")] == ["warning", "skipped"]


def test_the_random_weights_have_the_shapes_of_open_clips():
    with torch.device("meta"):
        state = open_clip.CLIP(**open_clip.get_model_config("ViT-B-32")).state_dict()
    expected = {name: tuple(tensor.shape) for name, tensor in state.items() if name.startswith("visual.")}
    assert samples.image_encoder_shapes() == expected


def test_the_video_is_half_a_minute_of_moving_pictures(video):
    with av.open(video) as container:
        frames = list(container.decode(video=0))
    np.testing.assert_allclose([frame.time - frames[0].time for frame in frames], np.arange(900) / 30, atol=1e-3)
    assert {frame.pict_type for frame in frames} == {1, 2, 3}  # I, P and B
    assert len({frame.to_ndarray().tobytes() for frame in frames}) == 150


def test_an_old_driver_is_a_failure_with_a_cure_and_the_cpu_is_measured(quick, monkeypatch, capsys):
    install_driver(monkeypatch, version=12040)
    assert app(["doctor"], standalone_mode=False) == 3
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:2] == ["driver", "failed"]
    assert "Update the driver to 580" in lines[2]
    assert any("rows a second" in line for line in lines)
    with pytest.raises(FramebankError, match="Update the driver"):
        framebank.doctor("cuda")
    with pytest.raises(UsageError):
        framebank.doctor("tpu")


@pytest.mark.parametrize("wrong", [lambda rows: rows + torch.tensor([0.1, 0, 0]), lambda rows: rows * torch.nan])
def test_a_faulty_default_precision_is_blamed(quick, monkeypatch, wrong):
    start, encode = Colour.__init__, Colour.encode

    def start_with_fault(self, checkpoint, device, precision):
        start(self, checkpoint, device, precision)
        if precision == "auto":
            self.encode = lambda pixels: wrong(encode(self, pixels))

    monkeypatch.setattr(Colour, "__init__", start_with_fault)
    result = framebank.doctor("cpu")
    assert not result.ok
    assert "precision='fp32'" in failures(result)["precision"]


@pytest.mark.slow
def test_wrong_pictures_are_blamed_on_the_decoder(quick, monkeypatch):
    trial = Job.run

    def trial_with_swapped_channels(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Colour, "encode", lambda self, pixels: pixels.flip(1).float().mean((2, 3)) / 255)
            return trial(*arguments)

    assert framebank.doctor("cpu").ok
    monkeypatch.setattr(Job, "run", trial_with_swapped_channels)
    assert failures(framebank.doctor("cpu")) == {"rows": "The pictures are wrong: extract with decoder='decord'."}


def test_nvdec_that_decoded_nothing_is_a_warning_with_the_workers_reason():
    report = Report("run", [], pictures={"cpu": 90}, workers=[{"decoder": "pyav on the CPU, since it broke"}])
    finding = checkup.nvdec_finding(report, ["cuda:0"])
    assert (finding.status, "since it broke" in finding.detail, bool(finding.cure)) == ("warning", True, True)
    report.pictures["gpu"] = 10
    assert checkup.nvdec_finding(report, ["cuda:0"]).detail.startswith("10 of 100")
    report.cpu_fallbacks = {"out of memory": 2}
    finding = checkup.nvdec_finding(report, ["cuda:0"])
    assert (finding.status, finding.detail.endswith("; out of memory")) == ("warning", True)


def test_faiss_without_a_gpu_is_a_warning_only_beside_one(monkeypatch):
    monkeypatch.setattr("framebank.index.ann.devices.gpu_count", lambda: 0)
    (on_cpu,), (on_gpu,) = probes.faiss_probe("cpu"), probes.faiss_probe("cuda:0")
    assert (on_cpu.status, on_gpu.status) == ("ok", "warning")
    assert on_gpu.cure.endswith("scripts/faiss-gpu.sh`.")


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("import os; print('noise', flush=True); os.kill(os.getpid(), 9)", "it crashed: Killed"),
        ("raise ImportError('libcublas.so.12: no such file')", "ImportError: libcublas.so.12: no such file"),
        ("import time; time.sleep(600)", "it gave no answer in 1 s"),
    ],
)
def test_a_library_that_crashes_or_hangs_is_a_finding(tmp_path, monkeypatch, library, cause):
    (tmp_path / "faiss.py").write_text(library)
    monkeypatch.syspath_prepend(tmp_path)
    if "sleep" in library:
        monkeypatch.setattr(probes, "PATIENCE_SECONDS", 1)
    first, second = probes.run_apart(probes.faiss_probe, ["faiss", "later"], "Reinstall it.", device="cpu")
    assert (first.status, first.detail, first.cure, second.status) == ("failed", cause, "Reinstall it.", "skipped")
