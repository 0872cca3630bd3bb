"""An export that is imported again is the feature that it was, and any id comes back as it went."""

import shutil

import h5py
import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framebank
from framebank.errors import FramebankError, VideoError
from framebank.pipeline.formats.escaping import escaped, unescaped
from framebank.pipeline.formats.trec import ranked, read_qrels, read_run, write_run
from framebank.pipeline.sources.stored import source_of
from framebank.pipeline.store.id_lists import id_problem
from framebank.pipeline.store.store import Label, Store, read_label
from tests.stores import fill
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here")

FORMATS = ["npz", "npy", "h5", "parquet", "bigfile"]
NEWS = "2024-03-05 Évening news (final).v2"


def contents(store):
    bank = framebank.open(store)
    return {name: {video: rows.features.tolist() for video, rows in bank[name].items()} for name in bank.names}


@pytest.fixture
def extracted(here, in_process):
    write_colours(f"videos/{NEWS}.mp4", "red", "green")
    write_colours("videos/sub/a%20b.mp4", "blue")
    framebank.extract("videos", "store", model="colour")
    return contents("store")


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_becomes_the_feature_that_it_was(here, extracted, format):
    framebank.export("store", "out", format=format)
    written = [here / "out"] if (here / "out").is_file() else (here / "out").rglob("*.*")
    assert not any(str(here).encode() in path.read_bytes() for path in written)
    assert framebank.import_features("out", "store", "colour").unchanged == 2
    assert framebank.import_features("out", "other", "colour").feature == "colour@1fps"
    with pytest.raises(VideoError, match="its rows were imported"):
        source_of(Store("other"), NEWS)
    report = framebank.extract("videos", "other")
    assert (report.extracted, report.moved) == (0, 2)
    assert source_of(Store("other"), NEWS).path == str(here / f"videos/{NEWS}.mp4")
    assert framebank.import_features("out", "other", "colour").unchanged == 2
    assert contents("other") == contents("store") == extracted


def test_a_later_extract_knows_the_files_by_their_content(extracted):
    framebank.export("store", "out")
    framebank.import_features("out", "other", "colour")
    write_colours(f"elsewhere/{NEWS}.mp4", "yellow")
    shutil.copy("videos/sub/a%20b.mp4", "elsewhere/renamed.mp4")
    assert framebank.extract("elsewhere", "other").extracted == 1
    stored = contents("other")["colour@1fps"]
    assert stored.pop(f"{NEWS}.mp4") and stored == extracted["colour@1fps"]


def test_rows_join_the_videos_that_other_features_know(here, extracted):
    framebank.export("store", "out", format="h5")
    write_colours("videos/sub/a%20b.mp4", "yellow", "yellow")
    framebank.extract("videos", "other", model="number")
    result = framebank.import_features("out", "other", "colour")
    assert result.videos == 1 and "sub/a%20b is stored from" in result.failures[0]
    assert source_of(Store("other"), NEWS).path == str(here / f"videos/{NEWS}.mp4")
    assert framebank.extract("videos", "other").extracted == 1
    assert [len(videos) for videos in contents("other").values()] == [2, 2]
    assert not framebank.verify("other").problems


def test_an_import_mends_the_store_that_it_came_from(here, extracted):
    store = Store("store")
    store.claim(Label(store.feature().spec, {"weights": "colour=/where/they/are"}))
    framebank.export("store", "out", format="parquet")
    framebank.remove("store", [NEWS])
    assert framebank.import_features("out", "store", "colour", restore=True).videos == 1
    for shard in (here / "store/colour@1fps").glob("*.h5"):
        shard.unlink()
    assert framebank.import_features("out", "store", "colour").videos == 2
    assert contents("store") == extracted and not framebank.verify("store").problems
    assert read_label(here / "store/colour@1fps").hints == {"weights": "colour=/where/they/are"}


def edit_npz(out):
    np.savez(out / "a.npz", features=np.ones((2, 64)), start=[0, 1], end=[1, 2])


def edit_h5(out):
    with h5py.File(out, "r+") as file:
        file["features"][0, 0] = 5


def edit_parquet(out):
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(out).slice(1), out)


@pytest.mark.parametrize(
    ("format", "edit"),
    [
        ("npz", edit_npz),
        ("npz", lambda out: shutil.copy(out / "a.npz", out / "added.npz")),
        ("npy", lambda out: (out / "times.jsonl").unlink()),
        ("bigfile", lambda out: (out / "feature.bin").write_bytes(bytes(4 * 4 * 64))),
        ("h5", edit_h5),
        ("parquet", edit_parquet),
    ],
)
def test_an_edited_export_is_an_imported_feature(here, caplog, format, edit):
    fill("store", "words", {"a": np.zeros((2, 64)), "b": np.ones((2, 64))})
    framebank.export("store", "out", format=format)
    edit(here / "out")
    assert framebank.import_features("out", "store", "words").feature == "words@1fps-imported"
    assert "was changed after the export" in caplog.text


def test_parts_of_videos_and_other_names_are_imported_features():
    fill("store", "words", {"v": np.ones((4, 64))}, rows_per_shot=2)
    framebank.export("store", "whole")
    framebank.export("store", "part", ids=["shotv_1"])
    assert framebank.import_features("whole", "a", "words", ids=["v"]).feature == "words@1fps-shots"
    assert framebank.import_features("whole", "b", "words", ids=["shotv_1"]).feature == "words@1fps-shots-imported"
    assert framebank.import_features("part", "c", "words").feature == "words@1fps-shots-imported"
    assert framebank.import_features("whole", "d", "mine").feature == "mine@1fps-shots-imported"


PIECES = st.sampled_from(
    [" ", "%", "%20", "%25", "./", "/", "_1", "#", ",", ";", "|", "É", "\xa0", "\u2028", "\x85", "a"]
)
WORDS = st.lists(PIECES, min_size=1, max_size=6).map("".join)
IDS = WORDS.filter(lambda name: not id_problem(name)) | WORDS.map('"a {}"'.format).filter(lambda n: not id_problem(n))


@given(IDS, WORDS)
def test_the_escape_is_reversible_and_leaves_other_words_alone(name, word):
    assert len(escaped(name).split()) == 1
    assert unescaped(escaped(name)) == name
    if word.split() == [word]:
        assert escaped(word) == escaped(unescaped(word)) == word
        assert id_problem(word) or unescaped(word) == word


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(IDS, min_size=1, max_size=8, unique=True))
def test_any_id_comes_back_from_runs_and_bigfile(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("ids")
    for run in (folder / "run.txt", folder / "run.xml"):
        write_run(run, {"1": {name: -float(rank) for rank, name in enumerate(names)}})
        assert ranked(read_run(run)["1"]) == names
    fill(folder / "store", "words", {name: np.full((2, 64), number) for number, name in enumerate(names)})
    framebank.export(folder / "store", folder / "big", format="bigfile")
    framebank.import_features(folder / "big", folder / "other", "words")
    assert contents(folder / "other") == contents(folder / "store")


@pytest.mark.parametrize("line", ["1 0 ./a%20b 1", "1\t0\ta b\t1", "1,0,a b,1", '1;0;"a b";1'])
def test_a_run_with_spaces_is_reranked_fused_and_measured(here, line):
    random = np.random.default_rng(0)
    fill("store", "words", {name: random.normal(size=(1, 64)) for name in ("a b", "a%20b", "100%")})
    (here / "topics.txt").write_text("1 cat\n")
    write_run(here / "run.txt", {"1": {"a%20b": 9.0, "a b": 5.0, "100%": 1.0}}, tag="my run")
    assert (here / "run.txt").read_text().split()[2::6] == ["a%20b", "./a%20b", "100%"]
    framebank.rerank("run.txt", "store", "reranked.txt", topics="topics.txt")
    framebank.fuse("fused.txt", store="store", model="words", run="reranked.txt", topics="topics.txt")
    assert set(read_run(here / "fused.txt")["1"]) == {"a b", "a%20b", "100%"}
    (here / "qrels.txt").write_text(f"{line}\n1 0 a%20b 0\n")
    assert set(read_qrels(here / "qrels.txt")["1"]) == {"a b", "a%20b"}
    assert framebank.evaluate_trec("qrels.txt", "run.txt")["mean_infap"] == pytest.approx(0.5, abs=1e-3)


def test_a_hand_over_is_refused_with_the_place_of_its_rows(here):
    (here / "out").mkdir()
    (here / "out/description.json").write_text('{"made_by": "framebank", "format": "moment-detr"}')
    with pytest.raises(FramebankError, match="hand-over for Moment-DETR"):
        framebank.import_features("out", "store", "words")
