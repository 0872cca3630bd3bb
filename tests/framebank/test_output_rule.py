"""Every output of every command replaces only its own kind, and never an input."""

import inspect
import json
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import typer
from matplotlib.figure import Figure
from PIL import Image

import framebank
from framebank.cli import app
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.store.feature import Feature
from tests import released
from tests.extractors import checkpoints
from tests.transcripts import write_words
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("world")


class Output(NamedTuple):
    call: str
    """It ends with the output's option."""
    name: str
    kind: str
    """Outputs of one kind may replace each other."""

    @property
    def option(self):
        return self.call.split()[0], self.call.split()[-1]

    def write(self, out=None):
        run(f"{self.call} {out or self.name}")


OUTPUTS = [
    Output("search red --out", "hits.json", "json"),
    Output("search red --out", "hits.csv", "csv"),
    Output("search red --out", "hits.txt", "run"),
    Output("search red --out", "hits.xml", "xml"),
    Output("search --topics topics.txt --out", "topics.json", "json"),
    Output("search red --html", "hits.html", "html"),
    Output("locate red --out", "moments.json", "json"),
    Output("locate red --out", "moments.csv", "csv"),
    Output("locate red --out", "moments.otio", "otio"),
    Output("locate red --out", "moments.edl", "edl"),
    Output("locate red --plot", "plot.png", "png"),
    Output("locate red --plot", "plot.svg", "svg"),
    Output("locate red --plot", "plot.pdf", "pdf"),
    Output("locate red --clip", "clip.mp4", "clip"),
    Output("locate red --top 2 --clips", "clips", "clips"),
    Output("embed red blue --out", "vectors.npy", "vectors"),
    Output("rerank theirs.txt --topics topics.txt --out", "reranked.txt", "run"),
    Output("rerank theirs.txt --topics topics.txt --out", "reranked.xml", "xml"),
    Output("fuse --run theirs.txt --model colour --topics topics.txt --out", "fused.txt", "run"),
    Output("fuse --model colour --model colour --out", "fusion.json", "fusion"),
    Output("caption --model blip=blip --ids first.txt --out", "captions.jsonl", "captions"),
    Output("train laff --annotations captions.csv --epochs 1 --out", "head", "head"),
    Output("export --out", "rows", "npz"),
    Output("export --format h5 --out", "rows.h5", "h5"),
    Output("export --format parquet --out", "rows.parquet", "parquet"),
    Output("transcript --video a --out", "a.srt", "transcript"),
    Output("transcript --format vtt --out", "transcripts", "transcripts"),
    Output("transcript --out", "words.parquet", "table of transcripts"),
    *(Output("list --out", f"list.{suffix}", f"list as {suffix}") for suffix in ("csv", "json", "jsonl", "parquet")),
    Output("shots videos --out", "shots.csv", "shots"),
    Output("duplicates --keep", "keep.txt", "ids"),
]
# What a command reads, and words that name no file. A store is no output: it has rules of its own.
NO_OUTPUTS = """
    language said speech_model subtitle_encoding written
    against annotations captions decoder device folder format fusion head host ids image init job kind like match memory
    model names over part path pixels pool precision predictions preset qrels queries query ray rerank run set
    shots sources store tag text texts_or_images then token topics validation validation_store variant video
    videos weights where deleted new old prefix since table to
"""
TEXTS = {
    "manifest.csv": "path,label\nvideos/a.mp4,x\n",
    "captions.csv": "video,caption\na,red\nb,blue\nc,green\nd,red green\n",
    "topics.txt": "1 red\n2 blue\n",
    "qrels.txt": "1 0 a 1 1\n1 0 b 2 0\n",
    "theirs.txt": "1 Q0 a 1 0.9 them\n1 Q0 b 2 0.1 them\n",
    "six words.txt": "1 0 cats 1 2 dogs\n",
    "annotated.csv": "topic,rank,video,shot,score,start,end,good\r\n1,1,a,,0.5,0,1,yes\r\n",
    "labels.json": json.dumps([{"video": "a", "start": 0, "end": 1, "label": "cat"}], indent=2) + "\n",
    "lists.json": json.dumps({"train": ["a"], "test": []}, indent=2) + "\n",
    "written.jsonl": '{"id": "a", "caption": "by a person"}',
    "page.html": "<!doctype html><title>framebank: my notes</title>",
    "notes.xml": "<notes/>\n",
    "cut.edl": "TITLE: my cut\nFCM: NON-DROP FRAME\n",
}


def run(call):
    assert not app([*call.split(), "--store=store"], standalone_mode=False)


def content(path):
    files = sorted(Path(path).rglob("*")) if os.path.isdir(path) else [Path(path)]
    return {file: file.read_bytes() for file in files if file.is_file()}


@pytest.fixture
def world(here, in_process):
    for name, colours in {"a": "red red blue", "b": "blue", "c": "green", "d": "green red"}.items():
        write_colours(f"videos/{name}.mp4", *colours.split())
    framebank.extract("videos", "store", model="colour")
    write_words("store", "subtitles", {"a": [(0, 1, "good morning")]})
    for name, text in (TEXTS | {"first.txt": "a\n"}).items():
        Path(name).write_text(text, newline="")
    checkpoints.blip_captioner(here / "blip"), checkpoints.tokenizer(here / "blip")


def users_files():
    Image.new("RGB", (900, 400), "red").save("photo.png")
    chart = Figure((9, 4))
    chart.subplots().bar([1, 2], [2, 1], color=["tab:blue", "tab:orange"])
    for suffix in ("png", "svg", "pdf"):
        chart.savefig(f"chart.{suffix}")
    np.save("features.npy", np.full((2, 3), 0.5, np.float32))
    np.save("zeros.npy", np.zeros((2, 3), np.float32))
    os.mkdir("papers")
    Path("papers/notes.txt").write_text("mine")
    others = ["photo.png", "chart.png", "chart.svg", "chart.pdf", "features.npy", "zeros.npy", "videos/a.mp4", "papers"]
    return dict.fromkeys([*TEXTS, *others])


def parameters(group):
    for name, command in group.commands.items():
        yield from ((name, parameter, parameter.type_descriptor.annotation) for parameter in command.params)
        if hasattr(command, "commands"):
            yield from parameters(command)


def test_every_option_that_can_name_a_file_is_an_output_of_this_test_or_known_to_be_none():
    """If this fails for a new option, add it to OUTPUTS, or to NO_OUTPUTS if nothing is written there."""
    outputs = set()
    for name, parameter, annotation in parameters(typer.main.get_command(app)):
        is_text = re.search(r"\b(str|Path)\b", str(annotation))
        if is_text and parameter.opts[0].lstrip("-").replace("-", "_") not in NO_OUTPUTS.split():
            outputs.add((name, parameter.opts[0]))
    assert outputs == {output.option for output in OUTPUTS}
    # The commands call the functions, and only one function that writes belongs to no option of its name.
    keywords = {option[2:] for _, option in outputs}
    writers = {
        name
        for name in framebank.__all__
        if inspect.isfunction(function := getattr(framebank, name))
        and keywords & inspect.signature(function).parameters.keys()
    }
    assert writers - {name.replace("list", "list_videos") for name, _ in outputs} == {"write_html"}


@pytest.mark.slow
def test_an_output_replaces_its_own_kind_and_is_refused_before_any_work_for_all_else(monkeypatch):
    kinds = users_files()
    for output in OUTPUTS:
        output.write()
        output.write()
        kinds[output.name] = output.kind

    monkeypatch.setattr(Feature, "read", lambda *_: pytest.fail("the work has begun"))
    for output in OUTPUTS:
        victim = f"victim{Path(output.name).suffix}"
        for name, kind in kinds.items():
            is_folder = os.path.isdir(name)
            if kind != output.kind and not (is_folder and output.kind == "clips"):
                (shutil.copytree if is_folder else shutil.copy)(name, victim)
                before = content(victim)
                with pytest.raises(FramebankError, match=victim):
                    output.write(victim)
                    pytest.fail(f"{output.call} took the place of {name}")
                assert content(victim) == before
                (shutil.rmtree if is_folder else os.remove)(victim)


@pytest.mark.slow
def test_no_output_goes_where_it_cannot_or_must_not_be_written(monkeypatch):
    monkeypatch.setattr(Feature, "read", lambda *_: pytest.fail("the work has begun"))
    for output in OUTPUTS:
        os.mkfifo(output.name)
        places = {"store/colour@1fps": "manages colour@1fps", "topics.txt": "not a folder", ".": "neither a file nor"}
        for folder, cause in places.items():
            with pytest.raises(FramebankError, match=cause):
                output.write(f"{folder}/{output.name}")


@pytest.mark.parametrize("spelling", ["run.txt", "./videos/../run.txt", "link.txt", "hard.txt", "again/run.txt"])
def test_an_input_of_the_right_kind_is_kept_under_any_spelling(spelling):
    run("search --topics topics.txt --out run.txt")
    os.symlink("run.txt", "link.txt"), os.link("run.txt", "hard.txt"), os.symlink(".", "again")
    for call in ("rerank {} --topics topics.txt --out {}", "fuse --run theirs.txt --run {} --out {}"):
        for names in (("run.txt", spelling), (spelling, "run.txt")):
            with pytest.raises(UsageError, match="is the input"):
                run(call.format(*names))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("search red --out x.csv", "search blue --ids first.txt --ids x.csv --out x.csv"),
        ("locate red --out x.csv", "locate blue --ids x.csv --out x.csv"),
        ("locate red --plot x.png", "search --image x.png --format csv --out x.png"),
        ("duplicates --keep x.txt", "duplicates --ids x.txt --keep x.txt"),
        ("export --out x.parquet", "export --ids x.parquet --out x.parquet"),
        ("export --format bigfile --pool mean --out x", "export --format bigfile --pool mean --ids x/id.txt --out x"),
        ("caption --model blip=blip --out x.jsonl", "caption --model blip=blip --ids x.jsonl --out x.jsonl"),
        (
            "train laff --annotations captions.csv --epochs 1 --out x",
            "train laff --annotations captions.csv --init x --overwrite --out x",
        ),
    ],
)
def test_an_earlier_output_that_is_now_an_input_is_kept(first, second):
    run(first)
    before = content(first.split()[-1])
    with pytest.raises(UsageError, match="the input"):
        run(second)
    assert content(first.split()[-1]) == before


def test_a_clip_or_a_plot_that_was_stored_since_is_kept():
    run("locate red --video a --top 1 --clips new --clip new/best.mp4 --plot new/plot.png")
    os.symlink("new", "linked")
    assert not framebank.extract("linked", "store", images=True).failed
    before = content("new")
    for option in ("--clips new", "--clip new/best.mp4", "--plot new/plot.png"):
        with pytest.raises(FramebankError, match="the file of the stored video"):
            run(f"locate red --video a --top 1 {option}")
    assert content("new") == before


@pytest.mark.slow
def test_an_empty_file_is_taken_and_a_link_is_followed():
    for output in OUTPUTS:
        if Path(output.name).suffix:
            Path(target := f"target-{output.name}").touch()
            os.symlink(target, output.name)
            output.write()
            assert os.path.islink(output.name), output.call
            assert os.path.getsize(target), output.call


@pytest.mark.parametrize(
    "call", ["search red --json --out x.html --html ./x.html", "locate red --json --out x.png --plot x.png"]
)
def test_two_outputs_cannot_share_a_name(call):
    with pytest.raises(UsageError, match="two outputs"):
        run(call)


def test_a_page_from_python_obeys_the_rule():
    for _ in range(2):
        framebank.write_html({"red": framebank.search("red", "store")}, "store", "hits.html")
    with pytest.raises(FramebankError, match="not a page of hits"):
        framebank.write_html({"red": []}, "store", "page.html")


@pytest.mark.slow
def test_outputs_of_the_last_release_are_replaced(here):
    # A clip and a PDF had nothing that tells them from a user's.
    outputs = [output for output in OUTPUTS if output.kind not in ("clip", "clips", "pdf", "captions")]
    outputs = [
        output for output in outputs if not output.call.startswith(("list", "transcript"))
    ]  # which that release lacks
    calls = [["extract", "videos", "--model=colour"], *(f"{output.call} {output.name}".split() for output in outputs)]
    code = f"from framebank.cli import app\nfor call in {calls}: app([*call, '--store=store'], standalone_mode=False)"
    shutil.rmtree("store"), os.mkdir("release")
    done = released.python(released.unpack("0045523", here / "release"), "-c", code)
    assert done.returncode == 0, done.stderr
    for output in outputs:
        assert os.path.exists(output.name)
        output.write()
