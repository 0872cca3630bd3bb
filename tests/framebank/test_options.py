"""Options that are repeated, formats by suffix, search times and negations."""

import json
import time
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import typer
from typer.testing import CliRunner

import framebank
from framebank.cli import app
from framebank.errors import UsageError
from framebank.index.search.negation import negation_in
from tests.stores import fill


@pytest.fixture
def store(here):
    fill("store", "colour", {name: np.eye(3)[[number]] for number, name in enumerate("abc")})
    Path("topics.txt").write_text("731 red\n732 blue\n")


def run(call):
    app([*call.split(), "--store=store"], standalone_mode=False)


def options_of(command, words=()):
    yield from ((words, option) for option in command.params if option.opts[0][0] == "-" and not option.is_flag)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from options_of(subcommand, (*words, name))


@pytest.mark.slow
@pytest.mark.usefixtures("here")
def test_every_option_of_one_value_is_refused_when_it_is_given_twice():
    options = [pair for pair in options_of(typer.main.get_command(app)) if not pair[1].multiple]
    assert {("eval", "trec"), ("search",)} <= {words for words, _ in options}
    for words, option in options:
        result = CliRunner().invoke(app, [*words, option.opts[0], "1", f"{option.opts[0]}=2"])
        assert result.exit_code == 2
        assert f"{option.opts[0]} is given 2 times" in result.stderr


@pytest.mark.usefixtures("store")
def test_a_value_that_looks_like_an_option_is_no_repeat(capsys):
    app(
        ["search", "--store=store", "--tag", "--top", "--top=1", "--json", "--json", "--", "--top"],
        standalone_mode=False,
    )
    assert len(json.loads(capsys.readouterr().out)) == 1


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize(
    "call",
    [
        "search red --json --format csv",
        "train laff --captions c --out h --set lr=1 --set lr=2",
        "train laff --captions c --out h --set epochs=1 --epochs 2",
    ],
)
def test_two_answers_to_one_question_are_refused(call):
    with pytest.raises(UsageError, match=r"twice|either"):
        run(call)


@pytest.mark.usefixtures("store")
def test_the_suffix_chooses_an_exports_format(caplog):
    run("export --out rows.PARQUET")
    assert sorted(pyarrow.parquet.read_table("rows.PARQUET")["id"].to_pylist()) == ["a", "b", "c"]
    for name in ("rows.h5", "rows.hdf5"):
        framebank.export("store", name)
        assert h5py.is_hdf5(name)
    framebank.export("store", "rows.v2")
    assert Path("rows.v2/a.npz").exists()
    assert not caplog.text
    framebank.export("store", "rows.npy")
    assert Path("rows.npy/a.npy").exists()
    assert "as a folder" in caplog.text


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize(
    ("call", "start"),
    [
        ("export --format h5 --out x.parquet", b"\x89HDF"),
        ("search red --format csv --out x.json", b'"topic"'),
        ("search red --json --out x.xml", b"["),
        ("locate red --format csv --out x.edl", b'"topic"'),
    ],
)
def test_a_format_outranks_the_suffix_with_a_warning(caplog, call, start):
    run(call)
    assert Path(call.split()[-1]).read_bytes().startswith(start)
    assert "although its name ends in" in caplog.text


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize(
    "call",
    [
        "export --out x.csv",
        "search red --out x.parquet",
        "search red --out x.html",
        "locate red --out x.xml",
        "locate red --out x.txt",
        "rerank r.txt --topics topics.txt --out x.json",
        "fuse --run r.txt --run s.txt --out x.csv",
    ],
)
def test_a_suffix_of_a_format_that_the_command_lacks_is_refused(call):
    with pytest.raises(UsageError, match="its suffix names no format"):
        run(call)


def elapsed(path):
    topics = ElementTree.parse(path).iter("videoAdhocSearchTopicResult")
    return {topic.get("tNum"): float(topic.get("elapsedTime")) for topic in topics}


@pytest.mark.usefixtures("store")
def test_a_run_records_its_own_time_and_that_of_the_runs_it_was_made_from():
    run("search --topics topics.txt --out first.txt")
    run("search --topics topics.txt --out first.xml")
    tree = ElementTree.parse("first.xml")
    for topic, seconds in zip(tree.iter("videoAdhocSearchTopicResult"), ("100.0", "300.5"), strict=True):
        topic.set("elapsedTime", seconds)
    tree.write("slow.xml")
    for call, before in {
        "rerank first.txt --topics topics.txt": {"731": 0, "732": 0},
        "rerank slow.xml --topics topics.txt": {"731": 100, "732": 300.5},
        "fuse --run slow.xml --run first.txt": {"731": 100, "732": 300.5},
    }.items():
        began = time.monotonic()
        run(f"{call} --out run.xml")
        share = (time.monotonic() - began) / 2
        assert elapsed("run.xml").keys() == before.keys()
        assert all(0 < seconds - before[topic] < share + 0.11 for topic, seconds in elapsed("run.xml").items())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("not a flower", "not"),
        ("a person, NOT in a kitchen", "NOT"),
        ("anything  but a cartoon", "anything but"),
        ("a man without a hat", "without"),
        ("a street with no stop signs", "no"),
        ("the dog's owner isn\u2019t at the neighbours' door", "isn't"),
        ('a "no entry" sign, and nobody near it', "nobody"),
        ('a "no parking sign" on a wall', None),
        ("a sign that says 'don't walk'", None),
        ("a \u201cdo not enter\u201d sign", None),
        ("no parking sign", None),
        ("not only cats but also dogs", None),
        ("a forget-me-not beside a notebook", None),
        ("the door of No. 10", None),
        ("nothing but snow", None),
        ("a knot in a cannon", None),
    ],
)
def test_negations(text, words):
    assert negation_in(text) == words


@pytest.mark.usefixtures("store")
def test_a_negation_gets_one_warning_a_call(caplog):
    Path("topics.txt").write_text("1 red\n2 not red\n3 red without blue\n")
    calls = {
        "'not' in 'not red'.": lambda: framebank.search("not red", "store"),
        "'not' in 'not red' and 1 more": lambda: framebank.search_topics("topics.txt", "store"),
        "'no' in 'no blue'": lambda: framebank.locate("red", "store", then="no blue"),
    }
    for message, call in calls.items():
        caplog.clear()
        call()
        assert [message in record.message for record in caplog.records] == [True]
    caplog.clear()
    framebank.search("not only red", "store")
    assert not caplog.records
