import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import framebank
from framebank.cli import app
from tests.videos import write_colours

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("arguments", [["--help"], ["extract", "--help"], ["models"], ["info", "--store", "."]])
def test_light_commands_do_not_import_torch(command, arguments):
    done = command(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "| typer" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.M)


def test_the_help_lists_every_command_once_under_its_job(command):
    done = command("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout.isascii()
    assert not re.search(r"\| +(rich|numpy)$", done.stderr, re.M)
    sections = re.findall(r"^(\w.*):\n((?:  \w.*\n)+)", done.stdout, re.M)
    listed = {heading: [line.split()[0] for line in lines.splitlines()] for heading, lines in sections}
    assert list(listed) == [
        "Extract",
        "Look after a store",
        "Search",
        "Export and import",
        "Train",
        "Evaluate",
        "Serve",
    ]
    assert sorted(name for names in listed.values() for name in names) == sorted(typer.main.get_command(app).commands)
    assert listed["Export and import"] == ["export", "transcript", "import"]


@pytest.mark.slow
def test_from_videos_to_an_export(tmp_path, command):
    write_colours(tmp_path / "videos/sub/a b.MP4", "blue", "red")
    write_colours(tmp_path / "videos/c.mp4", "green")
    assert command("extract", "videos", "--store", "store", "--model", "colour").stdout == ""
    info = json.loads(command("info", "--store", "store", "--json").stdout)
    assert info["features"][0].items() >= {"name": "colour@1fps", "dim": 3, "videos": 2, "rows": 3}.items()
    assert info["failed"] == []
    command("verify", "--store", "store")
    (hit,) = json.loads(command("search", "red", "--store", "store", "--top", 1, "--json").stdout)
    assert hit == {"video": "sub/a b", "start": 1, "end": 2, "score": pytest.approx(0.6 + 0.4 * 0.5**0.5, abs=0.01)}
    command("export", "--store", "store", "--format", "npz", "--out", "out")
    with np.load(tmp_path / "out/sub/a b.npz") as file:
        np.testing.assert_allclose(file["features"], [[0, 0, 1], [1, 0, 0]], atol=0.02)
        assert (file["start"].tolist(), file["end"].tolist()) == ([0, 1], [1, 2])

    shard = next((tmp_path / "store").glob("*/*.h5"))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert f"{shard}: the shard is damaged" in command("verify", "--store", "store", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("extract . --store s --fps 1 --frames 2", 2, "only one of"),
        ("extract . --store s --fps nan", 2, "--fps must be"),
        ("extract . --store s --model nothing", 2, "unknown model 'nothing'"),
        ("extract . --store s --model number --device cuda --precision int8", 2, "CPUs only"),
        ("extract . --store s --part 4/3", 2, "--part takes"),
        ("extract .", 2, "--store"),
        ("extract nowhere --store s", 1, "nowhere: no such file"),
        ("extract . --store s --model number", 1, "no videos found"),
        ("extract . --store s --model clip-vit-b32=nowhere", 1, "nowhere: no such file"),
        ("info --store nowhere", 1, "no such store"),
    ],
)
def test_exit_statuses(command, arguments, status, message):
    assert message in command(*arguments.split(), status=status).stderr


def test_a_device_that_is_not_there(tmp_path, command):
    write_colours(tmp_path / "v.mp4", "red")
    done = command("extract", ".", "--store", "s", "--model", "number", "--device", "cuda:99", status=1)
    assert "CUDA devices" in done.stderr


def test_a_model_from_another_package_is_listed():
    assert {"clip-vit-b32", "clip-vit-l14-336", "siglip-b16", "number"} <= {card["name"] for card in framebank.models()}


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in framebank.__all__:
        assert getattr(framebank, name).__doc__
        assert f"`{name}" in page


@pytest.mark.slow
def test_the_worker_needs_neither_ray_nor_faiss():
    code = "import sys, framebank.jobs.extracting.extract, framebank.pipeline.worker.worker; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules
    assert not {"ray", "faiss"} & set(modules)
