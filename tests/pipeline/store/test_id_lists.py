import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.store import Store
from tests.stores import fill
from tests.videos import write_video


@pytest.mark.parametrize("text", ["00607\r\n\r\n a b \r\n", "Video ID;note\n00607;x\na b;y", 'id\n"00607"\na b\n'])
def test_id_lists(here, text):
    (here / "ids.txt").write_text(text, newline="")
    assert read_ids("ids.txt") == {"00607", "a b"}


@pytest.mark.parametrize(
    ("text", "stored", "expected"),
    [
        ("a\nvideo\nb\n", "a video b", "a video b"),
        ("video\na\n", "a video", "video a"),
        ("video\na\n", "a b", "a"),
        ("ID\n", "ID", "ID"),
        ("typo\nshot\nb\n", "shot b", "typo shot b"),
        ("a\nvideo\nb\n", "a b", "a video b"),
        ("id\na\nvideo\n", "a video", "a video"),
        ("video,note\nvideo,x\na,y\n", "a video", "video a"),
    ],
)
def test_a_line_that_looks_like_a_heading_is_an_id_where_the_store_has_it(here, text, stored, expected):
    fill("store", "words", {name: [[1.0] * 64] for name in stored.split()})
    (here / "ids.txt").write_text(text)
    assert read_ids("ids.txt", "store") == set(expected.split())


def test_a_title_above_the_heading_is_named(here, caplog):
    (here / "ids.txt").write_text("My picks\nvideo\na\n")
    assert read_ids("ids.txt", lambda: ["a"]) == {"a"}
    assert "'My picks' for a title" in caplog.text


@pytest.mark.usefixtures("in_process")
def test_no_command_loses_a_video_that_is_called_video(here):
    for number, name in enumerate(["a", "video", "b", "c"]):
        write_video(f"videos/{name}.mp4", 2, first=number)
    (here / "ids.txt").write_text("a\nvideo\nb\n")
    assert framebank.extract("videos", "store", model="colour", ids="ids.txt").extracted == 3
    assert len(framebank.search("red", "store", ids="ids.txt")) == 3
    framebank.export("store", "out", ids="ids.txt")
    framebank.import_features("out", "other", "colour", ids="ids.txt")
    assert Store("other").feature().ids == ["a", "b", "video"]


@pytest.fixture
def abc(here):
    fill("store", "words", {name: [[1.0] * 64] for name in ("a", "b", "c", "d.txt")})


@pytest.mark.slow
@pytest.mark.usefixtures("abc")
@pytest.mark.parametrize(
    "script",
    [
        "echo a >x; echo b >y; {} --ids x --ids y",
        r"printf 'a\nb\n' | {} --ids -",
        r"printf 'video,note\na,x\nb,y\n' | {} --ids /dev/stdin",
        "echo a | {} --ids - --ids <(echo b) --ids -",
        r"mkfifo pipe; printf 'id\na\nb' >pipe & {} --ids pipe",
    ],
)
def test_ids_from_several_lists_and_from_pipes(script):
    info = f"{sys.executable} -m framebank info --store store --json"
    done = subprocess.run(["bash", "-c", script.format(info)], capture_output=True, check=True)
    assert json.loads(done.stdout)["features"][0]["videos"] == 2


def test_an_error_names_the_pipe_and_not_its_copy(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\n")))
    with pytest.raises(FramebankError, match=r"^standard input: names no ids"):
        read_ids("-")


@pytest.mark.usefixtures("abc")
def test_a_string_is_an_id_or_a_file_and_never_a_guess(here):
    (here / "b").mkdir()
    for name in ("a", "b", "d.txt"):
        assert [hit.video for hit in framebank.search("cat", "store", ids=name)] == [name]
    with pytest.raises(FramebankError, match="no such file of ids, and no such id"):
        framebank.info("store", ids="typo.txt")
    assert framebank.remove("store", "a").ids == ["a"]
    assert list(framebank.remove("store", "a").earlier) == ["a"]
    (here / "d.txt").write_text("c\n")
    with pytest.raises(UsageError, match="both a file and an id"):
        framebank.remove("store", "d.txt")
    assert read_ids(Path("d.txt"), "store") == {"c"}
    assert read_ids(["d.txt"], "store") == {"d.txt"}
