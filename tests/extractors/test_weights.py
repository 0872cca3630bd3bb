"""Fetching weights, from a server on loopback."""

import functools
import http.server
import json
import threading

import pytest

import framebank
from framebank.errors import FramebankError
from framebank.extractors import registry
from framebank.extractors.base import File, ModelCard
from tests.videos import write_video


@pytest.fixture
def publisher(here, monkeypatch):
    (folder := here / "published").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        file = File("mine.pth", url=f"http://127.0.0.1:{server.server_port}/mine.pth")
        monkeypatch.setitem(registry.registered(), "mine", ModelCard("mine", "stand_in_models:Number", files=(file,)))
        monkeypatch.setenv("TORCH_HOME", str(here / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def is_cached():
    return next(card["cached"] for card in framebank.models() if card["name"] == "mine")


def test_pulled_weights_need_no_network_again(publisher):
    (publisher / "mine.pth").write_bytes(b"weights")
    assert not is_cached()
    assert framebank.pull("mine")["mine"][0].read_bytes() == b"weights"
    (publisher / "mine.pth").unlink()
    assert is_cached()
    assert registry.resolve("mine").path.read_bytes() == b"weights"


@pytest.mark.usefixtures("publisher")
def test_weights_that_cannot_be_had_end_the_job_before_it_begins(here):
    with pytest.raises(FramebankError, match=r"mine\.pth could not be fetched .*404.*model='mine=FOLDER'"):
        framebank.extract(write_video("v.mp4"), "store", model="mine")
    assert not list(here.glob("store/*")) + list(here.glob("torch/hub/checkpoints/*"))
    with pytest.raises(FramebankError, match="actionclip has no published weights"):
        framebank.extract("v.mp4", "store", model="actionclip")


def test_the_list_of_models(command):
    cards = {card["name"]: card for card in json.loads(command("models", "--json").stdout)}
    expected = {"name": "wsl", "level": "frame", "dim": 2048, "text": False, "size": 826, "licence": "CC-BY-NC-4.0"}
    assert cards["wsl"].items() > expected.items()
    assert cards["ircsn"]["level"] == "segment"
