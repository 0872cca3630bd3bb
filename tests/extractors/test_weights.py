"""Fetching weights, from a server on loopback."""

import functools
import hashlib
import http.server
import io
import json
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

import framebank
from framebank.errors import FramebankError
from framebank.extractors import registry
from framebank.extractors.base import File, ModelCard
from tests.extractors.hf_checkpoints import save
from tests.videos import write_video

COMMIT = "1" * 40


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves ranges, and the headers by which the hub's client caches a file. A 404 has no error code of the hub's."""

    def send_head(self):
        self.server.requests.append(self.headers)
        path = Path(self.translate_path(self.path))
        status = self.server.statuses.get(path.name, None if path.is_file() else 404)
        if status:
            return self.send_error(status)
        content, start = path.read_bytes(), int(self.headers.get("range", "0").removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if start else 200)
        if start:
            self.send_header("content-range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("content-length", len(content) - start)
        self.send_header("etag", hashlib.sha256(content).hexdigest())
        self.send_header("x-repo-commit", COMMIT)
        self.end_headers()
        return io.BytesIO(content[start:][: self.server.breaks_after])


@pytest.fixture
def server(here, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=here / "published")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.statuses, server.breaks_after = [], {}, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def publisher(here, server, monkeypatch):
    """The folder from which the model `mine` is served, whose file must hold `weights`."""
    (folder := here / "published").mkdir()
    file = File("mine.pth", url=f"{server.url}/mine.pth", sha256=hashlib.sha256(b"weights").hexdigest()[:8])
    monkeypatch.setitem(registry.registered(), "mine", ModelCard("mine", "stand_in_models:Number", files=(file,)))
    monkeypatch.setenv("TORCH_HOME", str(here / "torch"))
    return folder


@pytest.fixture
def mirror(here, server, monkeypatch):
    """The folder of the repository `maker/mine`, on a mirror of the hub that has only main."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(here / "hub"))
    download = functools.partial(huggingface_hub.hf_hub_download, endpoint=server.url, token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return here / "published/maker/mine/resolve/main"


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


def test_a_broken_download_goes_on_where_it_stopped(publisher, server, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1)
    monkeypatch.setenv("HF_TOKEN", "secret")
    (publisher / "mine.pth").write_bytes(b"weights")
    server.breaks_after = 4
    assert registry.resolve("mine").path.read_bytes() == b"weights"
    assert [headers["range"] for headers in server.requests] == [None, "bytes=4-"]
    assert not any("secret" in str(headers) for headers in server.requests)


def test_a_download_with_another_digest_is_not_kept(publisher, here):
    (publisher / "mine.pth").write_bytes(b"<html>Log in to use this network</html>")
    with pytest.raises(FramebankError, match=r"mine\.pth could not be fetched .*SHA-256"):
        registry.resolve("mine")
    assert not list(here.glob("torch/hub/checkpoints/*"))


def test_the_digests_in_published_names_are_checked():
    assert [registry.registered()[name].files[0].sha256 for name in ("wsl", "ircsn")] == ["3e41cc8a", "771c4135"]


def test_a_mirror_serves_a_model_whose_files_are_not_the_first_choices(mirror, server):
    save("vjepa2", mirror, max_shard_size="100KB")
    checkpoint = registry.resolve("hf:maker/mine")
    assert len(checkpoint.weights) > 1
    assert checkpoint.digest == registry.resolve(f"hf:{mirror}").digest
    server.requests.clear()
    assert registry.resolve("hf:maker/mine") == checkpoint
    assert not server.requests


def test_only_a_mirrors_404_means_that_a_file_is_absent(mirror, server):
    with pytest.raises(FramebankError, match=r"has no config\.json on the hub, or on its mirror"):
        registry.resolve("hf:maker/mine")
    save("vjepa2", mirror)
    server.statuses["preprocessor_config.json"] = 403
    with pytest.raises(FramebankError, match=r"/preprocessor_config\.json could not be fetched .*403 Forbidden"):
        registry.resolve("hf:maker/mine")


def test_the_list_of_models(command):
    cards = {card["name"]: card for card in json.loads(command("models", "--json").stdout)}
    expected = {"name": "wsl", "level": "frame", "dim": 2048, "text": False, "size": 826, "licence": "CC-BY-NC-4.0"}
    assert cards["wsl"].items() > expected.items()
    assert cards["ircsn"]["level"] == "segment"
