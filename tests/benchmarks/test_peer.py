"""The peer's engines: which one is chosen, and that none of them reports its use."""

import importlib.util
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from benchmarks import engines, towers, trials, usual_script
from benchmarks.engines import Engine, PeerModel
from tests.extractors import checkpoints
from tests.extractors.parity import assert_close, loaded
from tests.jobs.network import Network
from tests.videos import textured, write_video

PIXELS = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def small_model(folder):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Identity())
    return PeerModel(lambda: towers.Tower(layers, towers.CLIP_PREPROCESS), (3, 8, 8), folder / "peer.onnx")


@pytest.mark.slow
def test_every_engine_gives_the_models_rows_and_contacts_nothing_and_writes_no_file(tmp_path):
    if len(engines.installed(engines.NAMES)) < len(engines.NAMES):
        pytest.skip("the benchmarks extra is not installed")
    (home := tmp_path / "home").mkdir()
    if not importlib.util.find_spec("openvino_telemetry"):  # pip installs it unless told not to
        (tmp_path / "openvino_telemetry.py").write_text(f"open({str(home / 'imported')!r}, 'w')")
    code = """if True:
        import pathlib
        from tests.benchmarks.test_peer import PIXELS, engines, small_model, trials
        model, candidates = small_model(pathlib.Path()), engines.candidates(engines.NAMES, (2,))
        expected = trials.own_rows(model, PIXELS)
        best, _, others = trials.run_trials(model, candidates, PIXELS, expected, 0)
        for engine in (trial.engine for trial in (best, *others) if trial.mean_cosine > 0.999):
            assert trials.cosines(engine._replace(batch_size=None).load(model)(PIXELS[:3]), expected[:3]).min() > 0.999
            print(engine.name)
    """
    # Nothing else is inherited, since the engines keep quiet by themselves where variables show a CI job.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH")} | {"HOME": str(home)}
    with closing(Network(1)) as network:
        command = [*network.on(0, traced=True), sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert set(done.stdout.split()) == set(engines.NAMES)
        assert network.contacted() == network.sent_to() == set()
    assert list(home.rglob("*")) == []


class StandIn(Engine):
    """An engine that repeats its work `cost` times, and whose rows are off by `error`."""

    reads_onnx = False
    cost, error = 1, 0

    def load(self, model):
        return lambda pixels: [trials.own_rows(model, pixels) + self.error for _ in range(self.cost)][-1]


def test_the_fastest_engine_that_is_close_enough_is_chosen(tmp_path, capsys):
    def stand_in(name, cost, error):
        return type(name, (StandIn,), {"cost": cost, "error": error})(name, "fp32", 2)

    model, inexact = small_model(tmp_path), stand_in("inexact", 1, 0.1)
    expected = trials.own_rows(model, PIXELS)
    candidates = [stand_in("slow", 50, 0), inexact, stand_in("broken", 0, 0), stand_in("good", 5, 0.001)]
    best, _, others = trials.run_trials(model, candidates, PIXELS, expected, 0)
    assert [trial.engine.name for trial in (best, *others)] == ["good", "slow", "inexact"]
    assert "The peer cannot run on broken" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="no engine gives the model's own rows: inexact"):
        trials.run_trials(model, [inexact], PIXELS, expected, 0)


@pytest.mark.parametrize(
    ("name", "make", "tower"),
    [
        ("clip-vit-l14-336", checkpoints.clip, towers.ClipTower),
        ("blip", checkpoints.blip, towers.BlipTower),
        ("blip2", checkpoints.blip2, towers.Blip2Tower),
    ],
)
def test_the_peer_computes_the_rows_that_framebank_does(tmp_path, name, make, tower):
    with torch.no_grad():
        upstream, model = make(tmp_path), loaded(f"{name}={tmp_path}")
        pixels = model.test_input()
        assert_close(tower(upstream, model.preprocess)(pixels), model.encode(pixels), 0.99999)


def test_torch_in_bf16_computes_in_bf16(tmp_path):
    model = small_model(tmp_path)
    cosines = trials.cosines(Engine("torch", "bf16", 4).load(model)(PIXELS), trials.own_rows(model, PIXELS))
    assert 0.999 < cosines.min() < 1 - 1e-7


def test_pyav_gives_the_usual_script_the_frames_that_decord_does(tmp_path):
    pytest.importorskip("decord")
    path = write_video(tmp_path / "v.mp4", 50, rate=20, paint=textured)
    frames, expected = usual_script.frames_by_pyav(path), usual_script.frames_by_decord(path)
    assert len(frames) == len(expected) == 3
    assert np.abs(frames.astype(int) - expected).mean() < 1
