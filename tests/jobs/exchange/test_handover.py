"""A consumer that imports each day's export has what the sender has."""

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import framebank
from framebank.errors import UsageError
from framebank.pipeline.exchange import description
from framebank.pipeline.store.backends.paths import LocalPath
from tests.jobs.exchange.senders import Sender, cells, contents, files
from tests.pipeline.store.decisions import extract, extract_table, make_collection, stored
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("here")
FORMATS = ["npz", "npy", "h5", "parquet", "bigfile"]


@pytest.fixture
def sender(here):
    sender = Sender("store")
    for video, rights in zip("abc", ["ok", "ok", "secret"], strict=True):
        sender.store_video(video, rights=rights, views=str(ord(video)))
    return sender


def take(path, store="received", **options):
    return framebank.import_features(path, store, **options).as_json()


def outcomes(result):
    return {name: result[name] for name in ("added", "replaced", "relabelled", "removed", "failed") if result[name]}


def described(path):
    return description.description_of(Path(path))


@pytest.mark.parametrize(("format", "pool"), [*((format, None) for format in FORMATS), ("h5", "mean")])
def test_a_day_s_export_has_the_changes_and_a_quiet_day_s_is_empty(sender, format, pool):
    options = {"format": format, "pool": pool}
    first = framebank.export("store", "1", as_run=True, **options)
    sender.store_video("a")
    sender.store_video("d")
    framebank.remove("store", ["b"])
    second = framebank.export("store", "2", since=first.run, **options)
    assert (second, sorted(second.videos), second.removed, described("2")["removed"]) == (2, ["a", "d"], ["b"], ["b"])
    for _ in range(2):
        quiet = framebank.export("store", "3", since=second.run, **options)
        assert (quiet, quiet.as_json()["changed"]) == (0, False)
    assert outcomes(take("1")) == {"added": ["a", "b", "c"]}
    assert outcomes(take("2")) == {"added": ["d"], "replaced": ["a"], "removed": ["b"]}
    before = files("received")
    assert not any(take(day)["changed"] or take(day)["gap"] for day in "312")
    assert files("received") == before
    assert contents("received") == contents("store", pool)


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_of_nothing_is_valid(sender, format):
    Path("none.txt").touch()
    assert framebank.export("store", "ids", format=format, ids=Path("none.txt")) == 0
    assert framebank.export("store", "where", format=format, where="rights=none") == 0
    assert not take("ids")["changed"] and not take("where", where="rights=ok")["changed"]
    run = framebank.export("store", "all", format=format, as_run=True).run
    framebank.remove("store", list("abc"))
    framebank.compact("store")
    framebank.export("store", "last", format=format, since=run)
    assert (take("all")["added"], take("last")["removed"]) == (list("abc"), list("abc"))


def test_only_an_export_that_asks_for_a_run_writes_to_the_store(sender, monkeypatch, caplog):
    before = sorted(Path("store").rglob("*"))
    assert framebank.export("store", "plain.parquet").run is None
    monkeypatch.setattr(LocalPath, "is_writable", lambda _: False)
    exported = framebank.export("store", "since.parquet", since="2020-01-01")
    assert (exported, exported.run) == (3, None) and "give the next one the time" in caplog.text
    assert sorted(Path("store").rglob("*")) == before


def test_what_arrives_during_an_export_is_in_the_next(sender, monkeypatch):
    write = pyarrow.parquet.ParquetWriter.write_table
    with monkeypatch.context() as patch:
        patch.setattr(
            pyarrow.parquet.ParquetWriter, "write_table", lambda *given: [sender.store_video("late"), write(*given)]
        )
        first = framebank.export("store", "1.parquet", as_run=True)
    assert (first, framebank.export("store", "2.parquet", since=first.run).videos) == (3, ["late"])


@pytest.mark.parametrize("by_run", [True, False])
def test_a_video_that_no_longer_passes_is_removed_and_one_that_never_did_is_not_named(sender, by_run):
    def send(out, since):
        exported = framebank.export("store", out, where="rights=ok", since=since, as_run=True)
        return exported, exported.run if by_run else sender.now(), outcomes(take(out))

    _, since, _ = send("1.parquet", None)
    sender.label("a", rights="revoked", reason="lawsuit")
    sender.store_video("hush", rights="secret")
    if by_run:
        sender.label("c", views="1")
    exported, since, result = send("2.parquet", since)
    assert (exported, exported.removed, result) == (0, ["a"], {"removed": ["a"]})
    assert not any(word in Path("2.parquet").read_bytes() for word in (b"hush", b"lawsuit", b"reason", b"revoked"))
    sender.label("a", rights="ok")
    if by_run:
        framebank.remove("store", ["c"])
    exported, _, result = send("3.parquet", since)
    assert (exported.removed, result) == ([], {"added": ["a"]})
    assert not take("2.parquet")["changed"] and cells("received")["a"]["reason"] == "lawsuit"


@pytest.mark.parametrize("has_same_origin", [False, True])
def test_a_removal_spares_a_namesake(sender, has_same_origin):
    other = Sender("other", origins_like="store" if has_same_origin else None)
    other.store_video("a", rights="mine")
    framebank.export("other", "other.parquet")
    take("other.parquet")
    run = framebank.export("store", "1.parquet", as_run=True).run
    framebank.remove("store", ["a"])
    framebank.export("store", "2.parquet", since=run)
    for store in ("received", "other"):
        assert [failure["id"] for failure in take("1.parquet", store)["failed"]] == ["a"]
        assert not take("2.parquet", store)["changed"]
        assert cells(store)["a"] == {"rights": "mine"}


def test_the_consumer_s_own_removals_hold_through_the_sender_s_changes(sender):
    run = framebank.export("store", "0.parquet", as_run=True).run
    take("0.parquet")
    framebank.remove("received", ["a"])
    changes = [lambda: sender.store_video("a"), lambda: framebank.remove("store", ["a"]), lambda: sender.restore("a")]
    for day, change in enumerate(changes, 1):
        change()
        run = framebank.export("store", f"{day}.parquet", since=run).run
        assert not take(f"{day}.parquet")["changed"]
    assert take("3.parquet", restore=True)["added"] == ["a"]


def test_a_video_that_the_consumer_has_extracted_too_keeps_its_columns(sender):
    run = framebank.export("store", "1.parquet", pool="mean", as_run=True).run
    take("1.parquet")
    own = Sender("received", models=["two"])
    own.files = sender.files
    own.store_video("a", is_same_file=True, note="ours")
    framebank.remove("store", ["a"])
    framebank.export("store", "2.parquet", pool="mean", since=run)
    assert take("2.parquet")["removed"] == ["a"]
    assert (list(contents("received")["two"]), cells("received")["a"]["note"]) == (["a"], "ours")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "npy"])
def test_stores_and_exports_in_a_bucket(sender, here, monkeypatch, s3, format):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    framebank.copy("store", store := f"{s3}/store")
    run, results = None, []
    for day in range(3):
        run = framebank.export(store, f"{s3}/{day}", format=format, where="rights=ok", since=run, as_run=True).run
        results.append(take(f"{s3}/{day}", f"{s3}/received"))
        framebank.remove(store, ["a"])
    assert list(map(outcomes, results)) == [{"added": ["a", "b"]}, {"removed": ["a"]}, {}]
    assert not any(result["gap"] for result in results)


def test_a_skipped_day_is_noticed_and_can_be_imported_late(sender, caplog):
    run = framebank.export("store", "1.parquet", as_run=True).run
    sender.label("a", rights="doubtful")
    sender.store_video("d")
    sender.store_video("e")
    framebank.remove("store", ["b"])
    run = framebank.export("store", "2.parquet", since=run).run
    sender.label("a", rights="ok")
    sender.restore("b", is_same_file=True)
    framebank.remove("store", ["d"])
    framebank.export("store", "3.parquet", since=run)
    assert "Import a whole export too" in take("3.parquet", "new")["gap"]
    take("1.parquet")
    assert "Import the one that was skipped" in take("3.parquet")["gap"] and "was skipped" in caplog.text
    assert outcomes(take("2.parquet")) == {"added": ["e"]} and not take("3.parquet")["gap"]
    assert (contents("received"), cells("received")) == (contents("store"), cells("store"))


def test_a_description_too_long_for_one_text_loses_nothing(sender, monkeypatch):
    monkeypatch.setattr(description, "PARQUET_TEXT_BYTES", 600)
    for _ in range(2):
        run = framebank.export("store", "1.parquet", as_run=True).run
    assert "framebank_1" in {key.decode() for key in pyarrow.parquet.read_metadata("1.parquet").metadata}
    assert take("1.parquet")["feature"] == "one@1fps"
    sender.store_video("a")
    framebank.export("store", "2.parquet", since=run)
    assert outcomes(take("2.parquet")) == {"replaced": ["a"]}


TEXTS = {
    "views": (pa.int64(), ["9", "n/a", "50"]),
    "price": (pa.float64(), ["12.50", "1e3", "3"]),
    "code": (pa.string(), ["007", "8", "9"]),
    "seen": (pa.bool_(), ["True", "false", ""]),
    "day": (pa.date32(), ["2027-01-02", "", "2027-01-03"]),
    "at": (pa.timestamp("us", "UTC"), ["2027-01-02T10:00:00Z", "2027-01-02 10:00+01:00", ""]),
    "tags": (pa.list_(pa.string()), ['["é", "b"]', '["\\u00e9","b"]', "[]"]),
}


def test_columns_have_types_and_come_back_as_the_very_text(sender):
    for number, video in enumerate("abc"):
        sender.label(video, **{name: texts[number] for name, (_, texts) in TEXTS.items()})
    run = framebank.export("store", "1.parquet", as_run=True, pool="max").run
    table = pyarrow.parquet.read_table("1.parquet", filters=[("views", ">", 5)]).sort_by("views")
    assert {name: table[name].type for name in TEXTS} == {name: kind for name, (kind, _) in TEXTS.items()}
    assert (table["id"].to_pylist(), table["price"].to_pylist()) == (["a", "c"], [12.5, 3])
    take("1.parquet")
    assert cells("received") == cells("store")
    # Alone, this video's code would be a number, and it has no other columns.
    sender.store_video("d", code="10")
    run = framebank.export("store", "2.parquet", since=run, pool="max").run
    assert pyarrow.parquet.read_schema("2.parquet").equals(table.schema)
    sender.label("d", views="many")
    framebank.export("store", "3.parquet", since=run, ids=["a"])
    assert pyarrow.parquet.read_schema("3.parquet").field("views").type == pa.string()


def test_paths_are_exported_only_if_asked_and_are_no_column(sender):
    for _ in range(2):
        run = framebank.export("store", "1.parquet", paths=True, as_run=True).run
    assert set(pyarrow.parquet.read_table("1.parquet")["path"].to_pylist()) == {f"/store/{v}.mp4" for v in "abc"}
    take("1.parquet")
    assert cells("received") == cells("store")
    sender.move("b")
    assert framebank.export("store", "2.parquet", since=run, paths=True).videos == ["b"]
    assert framebank.export("store", "3.parquet", since=run) == 0
    with pytest.raises(UsageError, match="which has columns"):
        framebank.export("store", "out.h5", paths=True)


@pytest.fixture
def with_shots(here):
    sender = Sender("store", shots=True)
    sender.store_video("a", score="1", rights="ok")
    sender.store_video("b", rights="ok")
    for shot, score in {"a_0": "2.50", "a_1": "1", "b_0": "7"}.items():
        sender.label(shot, score=score)
    run = framebank.export("store", "1.parquet", as_run=True, where="rights=ok").run
    take("1.parquet")
    return sender, run


def test_a_shot_s_columns_lie_over_its_video_s_and_are_told_apart_again(with_shots):
    rows = pyarrow.parquet.read_table("1.parquet").to_pylist()
    scores = {"a_0": 2.5, "a_1": 1, "a_2": 1, "b_0": 7, "b_1": None, "b_2": None}
    assert {row["id"]: row["score"] for row in rows} == scores
    for store in ("store", "received"):
        framebank.set_metadata({"a": {"score": "5"}}, store)
    assert cells("received") == cells("store") and cells("store")["a_1"]["score"] == "1"


def test_shots_that_went_are_named_and_the_consumer_s_own_removals_of_shots_hold(with_shots):
    sender, run = with_shots
    framebank.remove("received", ["a_2"])
    assert not take("1.parquet")["changed"]
    framebank.remove("store", ["a_1"])
    framebank.compact("store")
    sender.label("b_1", rights="revoked")
    assert framebank.export("store", "2.parquet", since=run, where="rights=ok").removed == ["a_1", "b_1"]
    assert take("2.parquet")["replaced"] == ["a", "b"]
    assert sorted(cells("received")) == ["a", "a_0", "b", "b_0", "b_2"]
    take("2.parquet", restore=True)
    assert "a_2" in cells("received") and not take("1.parquet")["changed"]


@pytest.mark.slow
def test_the_commands_hand_a_day_over(sender, command):
    run = json.loads(command("export", "--store=store", "--out=1.parquet", "--json").stdout)["run"]
    framebank.remove("store", ["a"])
    exported = json.loads(command("export", "--store=store", "--out=2.parquet", "--json", "--since", run).stdout)
    assert (exported["changed"], exported["exported"], exported["removed"]) == (True, [], ["a"])
    take("1.parquet")
    assert json.loads(command("import", "2.parquet", "--store=received", "--json").stdout)["removed"] == ["a"]
    np.save("x.npy", np.ones((1, 4)))
    assert "give --model" in command("import", "x.npy", "--store=received", status=2).stderr


def test_a_cell_that_a_merge_brings_with_an_old_generation_arrives(sender):
    shutil.copytree("store", "site")
    framebank.set_metadata({"a": {"note": "from the site"}}, "site")
    sender.label("a", views="1")
    run = framebank.export("store", "1.parquet", as_run=True).run
    framebank.copy("site", "store")
    framebank.export("store", "2.parquet", since=run)
    assert [outcomes(take(f"{day}.parquet")) for day in "121"][1:] == [{"relabelled": ["a"]}, {}]
    assert cells("received")["a"] == {"rights": "ok", "views": "1", "note": "from the site"}


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_extracted_files_that_are_edited_replaced_and_restored_reach_the_consumer():
    make_collection()
    runs = {}

    def hand_over(*models):
        for model in models:
            out = f"{model}-{runs.get(model)}.parquet"
            runs[model] = framebank.export("store", out, model=model, since=runs.get(model), as_run=True).run
            assert not take(out)["failed"]
        assert (contents("received"), cells("received")) == (contents("store"), cells("store"))

    hand_over("number")
    extract(None, model="colour")
    write_video("v/one.mp4", first=900)
    hand_over("colour")
    extract("m.csv")
    hand_over("number", "colour")
    write_video("new.mp4", first=600)
    extract_table("new.csv", "id,path\nb,new.mp4\n", model=["number", "colour"], replace=True)
    framebank.remove("store", ["c"])
    extract_table("back.csv", "id,path,note\nsea,v/three.mp4,back\n", restore=True)
    hand_over("colour", "number")
    assert stored("received") == {"a": 900, "b": 600, "sea": 300}


class Killed(BaseException):
    pass


def kill_an_import(path, writes, monkeypatch):
    """Stop an import at one of its writes, if it has so many."""
    publish, counter = LocalPath.publish, itertools.count()

    def publish_or_die(*given):
        if next(counter) == writes:
            raise Killed
        publish(*given)

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(LocalPath, "publish", publish_or_die)
        take(path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 2 + int(os.environ.get("FRAMEBANK_HANDOVER_SEEDS", "2"))))
def test_a_consumer_follows_a_sender_through_seeded_days(seed, monkeypatch):
    is_merged = seed % 3 == 0
    sender = Sender("site" if is_merged else "store", shots=seed % 2 == 1, seed=seed, models=["one", "two"])
    pool, random = "mean" if seed % 4 == 2 else None, sender.random
    where = "rights=ok" if seed % 4 == 3 else None
    runs, sent = dict.fromkeys(sender.models), []
    for video in "abc":
        sender.store_video(video, rights="ok")
    for day in range(5):
        for _ in range(random.randrange(8) * bool(day)):
            sender.change_at_random()
        if is_merged:
            framebank.copy("site", "store")
        due = []
        for model in random.sample(sender.models, 2):
            due.append(f"{day}-{model}.parquet")
            options = {"model": model, "pool": pool, "where": where, "since": runs[model]}
            runs[model] = framebank.export("store", due[-1], as_run=True, **options).run
        kill_an_import(due[0], random.randrange(8), monkeypatch)
        for path in [*due, *random.sample(sent, min(2, len(sent)))]:
            result = take(path)
            assert not (result["failed"] or result["gap"] or (result["changed"] and path in sent)), sender.log
        sent += due
        if random.random() < 0.3:
            framebank.compact("received")
        assert contents("received") == contents("store", pool, where), sender.log
        assert cells("received") == cells("store", where), sender.log
    assert not framebank.verify("received").problems
    for path in random.sample(sent, len(sent)):
        take(path, "shuffled")
    assert (contents("shuffled"), cells("shuffled")) == (contents("received"), cells("received")), sender.log
