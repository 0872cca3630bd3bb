"""A copy brings what the target lacks, keeps both stores' decisions, and refuses what would mix videos up."""

import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.copying import transfer
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import standing_removals
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows
from framebank.pipeline.store.format.shard import Shard
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from tests.pipeline.store.decisions import NUMBERS, columns, extract, extract_table, make_collection, shards, stored
from tests.stores import fill, scenes
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")
OUTCOMES = ("added", "extended", "replaced", "relabelled", "moved", "removed", "removed_features", "failed")


@pytest.fixture
def collection(here, in_process):
    make_collection()


@pytest.fixture(params=["joined", "whole"])
def either_way(request, monkeypatch):
    if request.param == "whole":
        monkeypatch.setattr(transfer, "WHOLE_SHARD_BYTES", 0)


def copy(source="store", target="b", **options):
    """Copy, check that the source is untouched and a second run idle, and return the lists that are not empty."""
    before = files(source)
    forecast = framebank.copy(source, target, dry_run=True, **options).as_json()
    result = framebank.copy(source, target, **options).as_json()
    assert forecast | {"run": result["run"], "dry_run": False} == result
    written = shards(target)
    assert not framebank.copy(source, target, **options).changed
    assert (shards(target), files(source), framebank.verify(target).problems) == (written, before, [])
    return {name: result[name] for name in OUTCOMES if result[name]}


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def label(store, text):
    Path("cells.csv").write_text(text)
    framebank.set_metadata("cells.csv", store)


def paths(store):
    features = Store(store).features
    return {(e.identity.id, os.path.relpath(e.source)) for f in features for e in f.locations(range(len(f)))}


def rows_of(store):
    units = ((f.spec, unit) for f in Store(store).video_features() for block in f.blocks() for unit in block)
    return {(spec, name): (video, [values.tolist() for values in rows[:3]]) for spec, (name, video, rows) in units}


@pytest.mark.slow
@pytest.mark.parametrize(("either_way", "prefix"), [("joined", ""), ("whole", "x/")], indirect=["either_way"])
def test_each_kind_of_change_arrives_once(collection, either_way, prefix):
    def step(**expected):
        assert copy(prefix=prefix or None) == {name: [prefix + v for v in ids] for name, ids in expected.items()}
        assert stored("b") == {prefix + video: number for video, number in stored().items()}
        assert paths("b") == {(prefix + video, path) for video, path in paths("store")}
        assert [columns(prefix + video, "b") for video in stored()] == list(map(columns, stored()))

    step(added="abc")
    extract_table("m.csv", "id,path,views,rights\na,v/one.mp4,6,\n")
    step(relabelled="a")
    write_video("v/two.mp4", first=700)
    extract_table("m2.csv", "id,path\nb,v/two.mp4\n")
    step(replaced="b")
    os.rename("v/two.mp4", "two.mp4")
    extract_table("m2.csv", "id,path\nb,two.mp4\n")
    step(moved="b")
    framebank.remove("store", ["c"])
    framebank.compact("store")
    framebank.compact("b")
    step(removed="c")
    extract_table("back.csv", "id,path,note\nc,v/three.mp4,back\n", restore=True)
    step(added="c")


def test_a_day_with_nothing_new_reads_no_rows_or_texts(collection):
    framebank.remove("store", ["c"])
    copy(prefix="x/")
    with mock.patch.object(Shard, "rows") as rows, mock.patch.object(Shard, "raw_texts") as texts:
        assert framebank.copy("store", "b", prefix="x/").summary() == "nothing is new"
    assert not rows.called and not texts.called


@pytest.mark.slow
def test_the_targets_decisions_hold_and_both_sites_cells_are_kept(collection):
    copy()
    framebank.remove("b", ["c"])
    extract_table("m.csv", "id,path,views,rights\na,v/one.mp4,6,ok\nb,v/two.mp4,50,ok\nc,v/three.mp4,7,ok\n")
    extract_table("m.csv", "id,path,views,rights\na,v/one.mp4,5,no\n", "b")
    extract_table("m.csv", "id,path,views,rights\nb,v/two.mp4,51,ok\n", "b")
    extract_table("m.csv", "id,path,views,rights\nb,v/two.mp4,50,no\n")
    assert copy() == {"relabelled": ["a", "b"]}
    assert framebank.copy("store", "b").kept_out == 1
    assert copy("b", "store") == {"relabelled": ["a", "b"], "removed": ["c"]}
    assert not framebank.copy("store", "b").changed
    for store in ("store", "b"):
        assert stored(store) == {"a": 100, "b": 200}
        assert [columns(v, store) for v in "ab"] == [{"views": "6", "rights": "no"}, {"views": "51", "rights": "no"}]


@pytest.mark.parametrize("path", ["other.mp4", "v/one.mp4"], ids=["other origin", "same origin"])
def test_another_file_with_the_id_is_refused_until_there_is_a_prefix(collection, path):
    write_video(path, first=900)
    extract_table("b.csv", f"id,path,rights\na,{path},revoked\n", "b", model="colour")
    before = files("b")
    with pytest.raises(FramebankError, match=r"other videos under 1 of the ids: a\. Give a .*prefix"):
        framebank.copy("store", "b")
    assert files("b") == before
    assert copy(prefix="x/") == {"added": ["x/a", "x/b", "x/c"]}
    assert (columns("a", "b"), columns("x/a", "b")) == ({"rights": "revoked"}, {"views": "5", "rights": "ok"})


def test_a_removal_does_not_take_another_file_from_the_same_path(collection):
    write_video("v/one.mp4", first=900)
    extract_table("b.csv", "id,path,rights\na,v/one.mp4,own\n", "b")
    framebank.remove("store", ["a"])
    assert copy() == {"added": ["b", "c"]}
    assert (stored("b")["a"], columns("a", "b")) == (900, {"rights": "own"})


@pytest.mark.parametrize("path", ["copy.mp4", "v/one.mp4"], ids=["other origin", "same origin"])
def test_one_file_at_both_sites_is_one_video_from_then_on(collection, path):
    shutil.copy("v/one.mp4", "copy.mp4")
    extract_table("b.csv", f"id,path,site\na,{path},b\n", "b", model="colour")
    assert copy() == {"added": ["b", "c"], "extended": ["a"], "relabelled": ["a"]}
    assert columns("a", "b") == {"site": "b", "views": "5", "rights": "ok"}
    assert {place for video, place in paths("b") if video == "a"} == {path}
    assert copy("b", "store") == {"extended": ["a"], "relabelled": ["a"]}
    assert not framebank.copy("store", "b").changed
    write_video("v/one.mp4", first=900)
    extract_table("m.csv", "id,path\na,v/one.mp4\n")
    framebank.compact("store")
    assert copy() == {"replaced": ["a"]}
    assert (stored("b")["a"], "a" in Store("b").feature("colour", may_be_empty=True)) == (900, False)


@pytest.mark.parametrize("remover", ["store", "b"])
def test_a_removal_outlasts_the_other_sites_later_extraction(here, remover):
    write_video("one.mp4", first=100)
    write_video("two.mp4", first=200)
    for store in sorted(["store", "b"], key=remover.__ne__):
        extract(["one.mp4", "two.mp4"], store)
        if store == remover:
            framebank.remove(store, ["one"])
    copy()
    extract(["one.mp4"], "b")
    assert stored("b") == {"two": 200}


def test_what_would_double_the_collection_is_refused(collection):
    copy(prefix="x/")
    for source, target, prefix, advice in [
        ("store", "b", None, "x/, as before"),
        ("store", "b", "y/", "x/, as before"),
        ("b", "store", None, "came from there"),
        ("b", "store", "b/", "came from there"),
    ]:
        with pytest.raises(FramebankError, match=f"twice.*{advice}"):
            framebank.copy(source, target, prefix=prefix)
    copy(target="plain")
    with pytest.raises(FramebankError, match="Leave out"):
        framebank.copy("store", "plain", prefix="x/")
    assert (stored(), len(stored("b")), stored("plain")) == (NUMBERS, 3, NUMBERS)


@pytest.mark.parametrize(
    "options",
    [{"to": "store"}, {"to": "link"}, {"to": "store/in"}, {"to": "."}, {"to": ""}]
    + [{"prefix": text} for text in ("", "/", "../", "a//", "a\n", " a", "x" * 5000)],
)
def test_bad_places_and_prefixes_are_refused(options):
    fill("store", "words", scenes(2, 2))
    os.symlink("store", "link")
    with pytest.raises(UsageError):
        framebank.copy("store", **{"to": "b"} | options)
    assert not os.path.exists("b")


@pytest.mark.slow
def test_a_subset_has_nothing_of_other_videos_and_follows_removals(collection):
    write_video("secret.mp4", first=900)
    extract_table("s.csv", "id,path,rights\nsecret,secret.mp4,classified\n")
    framebank.remove("store", ["c"])
    assert copy(ids=[]) == {}
    assert copy(where="rights=ok") == {"added": ["a", "b"]}
    framebank.remove("store", ["secret", "b"])
    assert copy(ids=["a"]) == {"removed": ["b"]}
    assert copy(ids=["a", "b"]) == {}
    data = b"".join(files("b").values())
    assert b"two.mp4" in data and not any(text in data for text in (b"secret", b"classified", b"three.mp4"))
    with pytest.raises(FramebankError, match="lacks 1 of the ids: typo"):
        framebank.copy("store", "b", ids=["typo"])


@pytest.mark.slow
def test_shots_and_their_columns_follow_the_prefix(collection):
    Path("shots.csv").write_text("video,shot,start,end\na,1,0,1\na,intro,1,2\n")
    extract("m.csv", ids=["a"], shots="shots.csv")
    label("store", "id,label\nshota_1,good\nintro,bad\n")
    with pytest.raises(UsageError, match="whole videos"):
        framebank.copy("store", "b", ids=["intro"])
    copy(prefix="x/")
    assert {name: video for (spec, name), (video, _) in rows_of("b").items() if spec.shots} == dict.fromkeys(
        ["shotx/a_1", "x/intro"], "x/a"
    )
    label("b", "id,label\nx/intro,fine\n")
    label("store", "id,label\nshota_1,best\n")
    assert copy(prefix="x/") == {"relabelled": ["shotx/a_1"]}
    from_b = Metadata(Store("b")).of_shots(["x/a"] * 2, ["shotx/a_1", "x/intro"])
    assert [cells["label"] for cells in from_b] == ["best", "fine"]
    Path("shots.csv").write_text("video,shot,start,end\nx/a,1,0,1\nx/a,x/intro,1,2\n")
    before = rows_of("b"), Store("b").feature("number@1fps-shots").generations.tolist()
    extract_table("x.csv", "id,path\nx/a,v/one.mp4\n", "b", shots="shots.csv")
    assert (rows_of("b"), Store("b").feature("number@1fps-shots").generations.tolist()) == before


@pytest.mark.parametrize("prefix", ["", "x/"])
def test_shots_that_either_store_has_removed_stay_out(collection, prefix):
    Path("shots.csv").write_text("video,start,end\na,0,0.5\na,0.5,1\na,1,1.5\n")
    extract("m.csv", ids=["a"], shots="shots.csv")
    copy(prefix=prefix or None)
    framebank.remove("b", [f"shot{prefix}a_1"])
    framebank.remove("store", ["shota_2"])
    assert copy(prefix=prefix or None)["removed"] == [f"shot{prefix}a_2"]
    assert [name for spec, name in rows_of("b") if spec.shots] == [f"shot{prefix}a_3"]
    assert {removal.video for removal in standing_removals(Store("b"))} == {f"{prefix}a"}


def test_a_removed_feature_stays_out_and_goes_where_it_has_only_copies(collection):
    extract("m.csv", model="colour")
    for target in ("b", "own", "without"):
        framebank.copy("store", target)
    write_video("own.mp4", first=900)
    extract("own.mp4", "own", model=["number", "colour"])
    framebank.remove("without", model="colour", all=True)
    assert copy(target="without") == {}
    framebank.remove("store", model="colour", all=True)
    assert (copy(), copy(target="own")) == ({"removed_features": ["colour@1fps"]}, {})
    assert [len(Store(store).features) for store in ("b", "own", "without")] == [1, 2, 1]


def test_an_old_manifest_undoes_no_move_that_was_copied(collection):
    framebank.remove("store", ["c"])
    copy()
    shutil.copytree("v", "new")
    framebank.relocate("v", "new", "store")
    assert copy() == {"moved": ["a", "b"]}
    extract("m.csv", "b")
    write_video("new/three.mp4", first=900)  # a removed path stays out, whatever is there now
    extract("new/three.mp4", "b")
    assert paths("b") == {("a", "new/one.mp4"), ("b", "new/two.mp4")}


def test_an_imported_video_is_the_one_with_its_id_unless_the_rows_differ():
    videos = scenes(2, 6)
    fill("store", "words", videos, imported=True)
    label("store", "id,site\nv0000,a\n")
    for target, sign in (("b", 1), ("other", -1)):
        np.save("v0000.npy", sign * videos["v0000"])
        framebank.import_features("v0000.npy", target, "words", fps=2)
    assert copy() == {"added": ["v0001"], "extended": ["v0000"], "relabelled": ["v0000"]}
    assert columns("v0000", "b") == {"site": "a"}
    with pytest.raises(FramebankError, match="other videos under 1 of the ids: v0000"):
        framebank.copy("store", "other")


def test_copied_rows_are_new_since_the_targets_last_run(either_way):
    fill("store", "words", scenes(2, 2))
    fill("earlier", "words", scenes(2, 2, prefix="w"))
    runs = [framebank.copy(source, "b").run for source in ("earlier", "store")]
    feature = (store := Store("b")).feature()
    new = [sorted(feature.ids_of(Since.parse(store, run).changed(store, feature))) for run in runs]
    assert new == [["v0000", "v0001"], []]


def test_a_feature_with_another_name_keeps_its_own_removals():
    fill("store", "words", scenes(3, 2), weights="one")
    fill("store", "other", scenes(3, 2))
    fill("b", "words", scenes(3, 2), weights="two")
    framebank.remove("store", ["v0001"], model="words")
    copy()
    ids = {feature.spec.weights: feature.ids for feature in Store("b").features}
    assert (ids["one"], len(ids["two"])) == (["v0000", "v0002"], 3)
    framebank.remove("store", ["v0002"], model="words")
    assert copy() == {"removed": ["v0002"]}
    assert {feature.spec.weights: len(feature) for feature in Store("b").features} == {"one": 1, "two": 3, "": 3}


def test_failures_are_copied_and_mended(collection):
    Path("bad.mp4").write_bytes(b"no video")
    extract_table("bad.csv", "id,path,note\nbad,bad.mp4,late\n")
    copy(prefix="x/")
    assert [failure["id"] for failure in framebank.info("b")["failed"]] == ["x/bad"]
    write_video("bad.mp4", first=900)
    extract("bad.csv")
    assert copy(prefix="x/") == {"added": ["x/bad"]}
    assert (framebank.info("b")["failed"], columns("x/bad", "b")) == ([], {"note": "late"})


def test_damaged_and_lost_rows_are_reported_and_stay_behind(either_way):
    fill("store", "words", scenes(5, 3))
    (damaged,) = shards()
    fill("store", "words", scenes(1, 3, prefix="w"))
    (lost,) = set(shards()) - {damaged}
    lost.unlink()
    sound = {key: rows for key, rows in rows_of("store").items() if key[1] != "v0004"}
    with h5py.File(damaged, "r+") as file:
        file["features"][-1, 0] += 1
    result = framebank.copy("store", "b")
    assert {(f["id"], f["error"].split(":")[0]) for f in result.failed} == {
        ("v0004", str(damaged.absolute())),
        ("w0000", str(lost.absolute())),
    }
    assert (rows_of("b"), framebank.verify("b").problems) == (sound, [])


def test_rows_of_another_width_are_refused():
    fill("store", "words", scenes(2, 2, dim=8))
    fill("b", "words", scenes(2, 2, dim=16, prefix="w"))
    with pytest.raises(FramebankError, match="16 numbers"):
        framebank.copy("store", "b")


def test_a_compaction_of_the_source_meanwhile_loses_nothing():
    for number, model in itertools.product(range(2), ("words", "other")):
        fill("store", model, scenes(3, 3, prefix=f"s{number}-"))
    rename, pending = os.replace, [True]

    def compacting_rename(source, target):
        rename(source, target)
        if str(target).endswith(".h5") and pending and pending.pop():
            framebank.compact("store")

    with mock.patch.object(os, "replace", compacting_rename):
        result = framebank.copy("store", "b")
    assert (len(result.added), result.extended, rows_of("b"), pending) == (6, [], rows_of("store"), [])


def killed_after(writes, function):
    """Call a function whose writes fail after so many, and tell whether it was cut short."""
    done, rename = itertools.count(), os.replace

    def failing_rename(source, target):
        if next(done) >= writes:
            raise OSError("full disk")
        rename(source, target)

    try:
        with mock.patch.object(os, "replace", failing_rename):
            function()
    except FramebankError:
        return True
    return False


def test_a_long_video_in_many_shards_comes_whole_and_once(monkeypatch):
    monkeypatch.setattr(transfer, "WHOLE_SHARD_BYTES", 0)
    spec = FeatureSpec("words", "", Sampling("fps", 1.0))
    folder = Store("store", create=True).claim(Label(spec)).folder
    for n in range(16):  # enough for a header cache, which the source must not get
        rows = Rows(np.full((1, 4), n, np.float16), np.array([n + 0.0]), np.array([n + 1.0]))
        chunk = Entry(Kind.ROWS, 5, Identity("long", 1, 5), "long.mp4", rows=rows, first_row=n, total_rows=16)
        write_shard(folder, spec, [chunk], "test")
    assert killed_after(12, lambda: framebank.copy("store", "b"))
    assert not rows_of("b")
    assert framebank.copy("store", "b").added == ["long"]
    assert (len(shards("b")), os.listdir("store")) == (16, [spec.name])
    assert Store("b").feature()["long"].features[:, 0].tolist() == list(range(16))
    framebank.compact("store")
    assert copy() == {}


def test_a_killed_removal_in_the_source_counts(collection):
    assert killed_after(2, lambda: framebank.remove("store", ["c"]))
    assert "c" in stored()
    assert copy() == {"added": ["a", "b"]}
    extract("m.csv", "b")
    assert stored("b") == {"a": 100, "b": 200}


@pytest.mark.slow
def test_the_same_call_finishes_a_copy_that_was_killed_at_any_write(collection):
    framebank.copy("store", "b", prefix="x/")
    framebank.remove("store", ["c"])
    write_video("new.mp4", first=900)
    extract_table("n.csv", "id,path,rights\nc,new.mp4,new\n", model=["number", "colour"])
    for writes in itertools.count():
        target = shutil.copytree("b", f"b{writes}")
        if not killed_after(writes, lambda target=target: framebank.copy("store", target, prefix="x/")):
            break
        if stored(target).get("x/c") == 900:
            assert columns("x/c", target) == {"rights": "new"}
        copy(target=target, prefix="x/")
        assert (stored(target), columns("x/c", target)) == ({"x/a": 100, "x/b": 200, "x/c": 900}, {"rights": "new"})
    assert writes > 8


@pytest.mark.slow
@pytest.mark.parametrize("either_way", ["whole"], indirect=True)
def test_stores_in_a_bucket(collection, either_way, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, second = f"{s3}/first", f"{s3}/second"
    for removed in ([], ["c"]):
        if removed:
            framebank.remove("store", removed)
        for source, target, prefix in [("store", first, None), (first, second, "x/"), (second, "b", None)]:
            assert framebank.copy(source, target, prefix=prefix).changed
            assert not framebank.copy(source, target, prefix=prefix).changed
        assert stored("b") == stored(second) == {f"x/{video}": number for video, number in stored().items()}
    assert (columns("x/a", "b"), framebank.verify(second).problems) == (columns("a"), [])
    with pytest.raises(UsageError, match="inside"):
        framebank.copy(first, f"{first}/part")


@pytest.mark.slow
def test_the_command(collection, command):
    result = command("copy", "--store=store", "--to=b", "--where=views>10", "--json")
    assert (json.loads(result.stdout)["added"], result.returncode) == (["b", "c"], 0)
    assert result.stderr.startswith("copied 2 new videos")
