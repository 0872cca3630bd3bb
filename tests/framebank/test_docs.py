"""The docs' links resolve and their commands parse. Those of the README, the guides and the Python page also run."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import open_clip
import pytest
import torch
import typer
from fastapi.testclient import TestClient
from PIL import Image

import framebank
from framebank.cli import app
from framebank.extractors import registry
from framebank.extractors.base import ModelCard
from tests.extractors import checkpoints
from tests.videos import write_colours

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("[A-Z]*.md"), *ROOT.glob("docs/**/*.md")])]
CODE_BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.M | re.S)


def commands_in(script):
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["framebank"]]


def prose_of(path):
    return CODE_BLOCK.sub("", path.read_text())


def anchors_of(path):
    headings = re.findall(r"^#+ (.+)", prose_of(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(ROOT / page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    for language, _, script in CODE_BLOCK.findall((ROOT / page).read_text()):
        for words in commands_in(script) if language == "sh" else ():
            command = typer.main.get_command(app)
            while words and hasattr(command, "commands"):
                command, words = command.commands[words[0]], words[1:]
            command.make_context(page, words)


@pytest.fixture
def served():
    """The best video for "red", from each server that a page starts."""
    return []


@pytest.fixture
def follow(here, in_process, monkeypatch, served):
    """Return a function that does what a page says, with mean colours in place of CLIP's and SigLIP's embeddings."""
    cards = dict(registry.registered())
    monkeypatch.setattr(registry, "registered", lambda: cards)

    def serve_one_query(store, **_):
        with TestClient(framebank.create_app(store), base_url="http://localhost") as client:
            served.append(client.get("/api/search?q=red").json()[0]["video"])

    monkeypatch.setattr(framebank, "serve", serve_one_query)
    write_colours("videos/flower.mp4", "blue", "red", "red")
    write_colours("videos/sea.mp4", "blue")
    write_colours("videos/forest.mp4", "green")

    def follow(page, clip_weights=None):
        """Return the variables that the page's Python leaves behind. With `clip_weights`, CLIP's real code runs."""
        for name in ["siglip-b16"] if clip_weights else ["siglip-b16", "clip-vit-b32"]:
            cards[name] = ModelCard(name, "stand_in_models:Colour", dim=3, text=True)
        variables = {}
        for language, file_name, text in CODE_BLOCK.findall((ROOT / page).read_text()):
            if file_name:
                Path(file_name).write_text(text)
            elif language == "python":
                exec(text, variables)
            elif language == "sh":
                script = text.replace("clip-vit-b32", f"clip-vit-b32={clip_weights}") if clip_weights else text
                for words in commands_in(script):
                    if "--ray" not in words:
                        assert not app(words, standalone_mode=False), words
        return variables

    return follow


def test_every_guide_is_followed_below():
    assert all(f"test_the_{path.stem}_guide" in globals() for path in ROOT.glob("docs/guides/*.md"))


def test_the_readme(follow, served, capsys):
    follow("README.md")
    assert re.search("flower|sea|forest", capsys.readouterr().out)[0] == "flower"
    assert served == ["flower"]


@pytest.mark.slow
def test_the_laptop_guide(follow, served):
    follow("docs/guides/laptop.md")
    assert served == ["flower"]
    assert "flower" in Path("hits.html").read_text()
    with av.open("moment.mp4") as moment:
        last_frame = list(moment.decode(video=0))[-1].to_ndarray(format="rgb24")
    np.testing.assert_allclose(last_frame.mean((0, 1)), [255, 0, 0], atol=10)
    assert {hit.video for hit in framebank.search("red", "store")} == {"forest", "sea"}


@pytest.mark.slow
def test_the_cluster_guide(follow):
    follow("docs/guides/cluster.md")
    counts = {feature["name"]: (feature["videos"], feature["rows"]) for feature in framebank.info("store")["features"]}
    assert counts == {"clip-vit-b32@1fps": (3, 5), "siglip-b16@1fps": (3, 5)}


@pytest.mark.slow
def test_the_python_page(follow):
    Image.new("RGB", (40, 30), "lime").save("photo.jpg")
    captions = {"flower": "a red flower", "sea": "the blue sea", "forest": "a green forest"}
    for number, colours in enumerate([("red", "green"), ("green", "blue"), ("blue", "red")]):
        write_colours(f"videos/mixed{number}.mp4", *colours)
        captions[f"mixed{number}"] = " and ".join(colours)
    Path("captions.csv").write_text("video,caption\n" + "".join(f"{v},{text}\n" for v, text in captions.items()))
    cells = follow("docs/python.md")
    assert cells["best_videos"] == ["flower", "forest", "sea"]
    assert (cells["moments"][0].start, cells["moments"][0].end) == (1, 3)
    assert cells["by_path"] == cells["by_image"] == cells["by_pixels"]
    assert cells["by_path"][0].video == "forest"
    assert cells["by_vector"] == cells["hits"]
    assert cells["nearest"] == ["flower", "forest", "sea", "forest", "forest"]
    np.testing.assert_array_equal(np.load("vectors.npy"), cells["vectors"][[0, 3]])
    assert cells["batch"]["features"].shape == (6, 3)
    assert (cells["training"]["epochs"], cells["measures"]["queries"]) == (2, 6)
    assert len(cells["brightness"]) == 6
    assert (cells["notes"], cells["with_notes"][0].video) == ([], "flower")
    assert f"# {cells['message']}\n" in (ROOT / "docs/python.md").read_text()


@pytest.mark.slow
def test_the_sharing_guide(follow):
    small_clip = checkpoints.clip(Path("small-clip"))
    Path("train.csv").write_text("video,start,end,sentence\nflower,1,3,a red flower\n")
    Path("val.csv").write_text("video,start,end,sentence\nsea,0,1,the blue sea\n")
    follow("docs/guides/sharing.md", clip_weights="small-clip")
    assert json.loads(Path("moment-data/val.jsonl").read_text())["qid"] == 1
    with np.load("moment-data/clip_text/qid1.npz") as query, torch.no_grad():
        assert query["last_hidden_state"].shape == (5, 64)
        expected = small_clip.encode_text(open_clip.tokenize(["the blue sea"]))[0]
        np.testing.assert_allclose(query["pooler_output"], expected, atol=2e-3)
    received = framebank.open("received").feature()["flower"]
    np.testing.assert_allclose(received.features, [[0, 0, 1]] * 2 + [[1, 0, 0]] * 4, atol=0.02)
    assert received.start.tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


@pytest.mark.slow
def test_the_collection_guide(here):
    """Its daily job is a script, so a real shell runs this guide."""
    for name, colour in {"videos/flower": "red", "videos/sea": "blue", "videos/forest": "green"}.items():
        write_colours(f"{name}.mp4", colour)
    write_colours("videos/flower-final.mp4", "red", "yellow")
    write_colours("other-site/flower.mp4", "yellow")
    page = (ROOT / "docs/guides/collection.md").read_text().replace("clip-vit-b32", "colour")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for _, file_name, text in CODE_BLOCK.findall(page.replace("siglip-b16", "number")):
        if file_name:
            Path(file_name).write_text(text)
        else:
            ran = subprocess.run(["bash", "-ec", text], env=os.environ | {"PATH": path}, capture_output=True, text=True)
            assert ran.returncode == 0, ran.stderr
    ours, theirs = (framebank.list_videos(store) for store in ("store", "received"))
    assert [(line["id"], line["duration"], line["metadata"]) for line in theirs] == [
        ("flower", 2, {"team": "garden", "rights": "ok"}),
        ("forest", 1, {"team": "travel", "rights": "ok"}),
        ("paris/flower", 1, {}),
    ]
    assert {name for line in ours for name in line["features"]} == {"number@1fps"}
    assert [Path(line["path"]).parent.name for line in ours] == ["new-mount", "new-mount", "other-site"]
    assert [line["id"] for line in framebank.list_videos("travel-store")] == ["forest"]
    assert json.loads(Path("reports/wednesday-extract.json").read_text())["changed"] is False


@pytest.mark.slow
def test_the_trecvid_guide(follow):
    shots = "startframe\tstarttime\tendframe\tendtime\n0\t0\t1\t1\n2\t1\t3\t2\n"
    write_colours("data/v3c2/videos/00001.mp4", "blue", "red")
    write_colours("data/v3c2/videos/00002.mp4", "green", "yellow")
    captions = []
    for number, colour in enumerate(["red", "green", "blue"] * 2):
        write_colours(f"data/captioned/videos/video{number}.mp4", colour)
        captions.append({"video_id": f"video{number}", "caption": f"something {colour}"})
    files = {
        "v3c2/msb/00001.tsv": shots,
        "v3c2/msb/00002.tsv": shots,
        "captioned/msrvtt.json": json.dumps({"sentences": captions}),
        "tv22.topics.txt": "701 a green forest\n",
        "tv22.qrels.txt": "1701 0 shot00002_1 1 1\n1701 0 shot00001_1 1 0\n",
        "tv23.topics.txt": "731 a red flower\n",
        "tv23.qrels.txt": "1731 0 shot00001_2 1 1\n1731 0 shot00002_2 1 0\n",
    }
    Path("data/v3c2/msb").mkdir()
    for name, content in files.items():
        Path("data", name).write_text(content)
    follow("docs/guides/trecvid.md")
    for run in ("baseline.xml", "run.xml"):
        ranking = [item.get("shotId") for item in ElementTree.parse(run).iter("item")]
        assert (ranking[:2], len(ranking)) == (["shot00001_2", "shot00002_2"], 4)
