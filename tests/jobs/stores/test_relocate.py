"""Following files to a new place."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import framebank
from framebank.cli import app
from framebank.errors import FramebankError, UsageError
from framebank.jobs.stores import relocate as job
from framebank.pipeline.planning import journal
from framebank.pipeline.sources import source
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.sources.prefixes import Prefix
from framebank.pipeline.sources.stored import source_of
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.store import Store
from tests import released
from tests.archives import counts, extract, pack, private_cache  # noqa: F401
from tests.buckets import upload
from tests.pipeline.planning.test_content import write_raw
from tests.videos import numbered, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here", "private_cache")


def relocate(old="old", new="new", **options):
    content = framebank.relocate(old, new, "store", **options).as_json()
    content["failed"] = [failure["id"] for failure in content["failed"]]
    return {key: value for key, value in content.items() if isinstance(value, list) and value}


def paths():
    """Each video's path, in which all features must agree."""
    places = {
        (entry.identity.id, entry.source.removeprefix(f"{os.getcwd()}/"))
        for feature in Store("store").extracted_features
        for entry in feature.locations(range(len(feature)))
    }
    assert len(places) == len(dict(places))
    return dict(places)


def manifest(folder, *names, heading="id,path"):
    lines = (f"{name.upper()},{folder}/{name}.mp4" for name in names)
    Path(file := f"{folder[:3]}.csv").write_text("\n".join([heading, *lines]))
    return file


def stored(*names, **options):
    for number, name in enumerate(names):
        write_video(f"old/{name}.mp4", first=100 * number)
    extract(manifest("old", *names), **options)


def copy(old="old", new="new"):
    shutil.copytree(old, new, copy_function=shutil.copyfile)


def write_frames(folder):
    Path(folder).mkdir(parents=True)
    for number in range(12):
        Image.fromarray(numbered(number, (64, 48))).save(f"{folder}/img_{number:03}.png")


@pytest.mark.parametrize("old_stays", [True, False])
def test_a_manifests_videos_move_once_and_for_all(old_stays, monkeypatch):
    stored("a", "b", model=["number", "colour"])
    copy()
    if not old_stays:
        shutil.rmtree("old")
    assert relocate(dry_run=True) == {"moved": ["A", "B"]}
    assert paths()["A"] == "old/a.mp4"
    done = framebank.relocate("./old/", "new/", "store")
    assert (done.moved, relocate()) == (["A", "B"], {})
    store = Store("store")
    assert not any(Since.parse(store, done.run).are_new(feature).any() for feature in store.all_features)
    assert source_of(store, "A").path == os.path.abspath("new/a.mp4")

    framebank.compact("store")
    framebank.verify("store")
    assert counts(extract("old.csv")) == {"unchanged": 2}
    assert counts(extract("old.csv", model="number-segments")) == {"extracted": 2}
    assert paths() == {"A": "new/a.mp4", "B": "new/b.mp4"}
    monkeypatch.setattr(Content, "digest_of_every_byte", None)
    assert counts(extract(manifest("new", "a", "b"))) == counts(extract("new")) == {"unchanged": 2}


def test_every_kind_of_source_stays_on_the_fast_path(monkeypatch):
    write_video("old/day/a.mp4")
    write_video("older/b.mp4", first=100)
    pack("old/shard.tar", {"m.mp4": write_video("m.mp4", first=200).read_bytes()})
    write_frames("old/frames")
    extract(["old", "older"], frame_folders=10)
    before = paths()
    copy()
    assert len(relocate()["moved"]) == 3
    assert paths() == {video: path.replace("old/", "new/") for video, path in before.items()}
    with monkeypatch.context() as patch:
        patch.setattr(Content, "__init__", None)
        assert counts(extract("new", frame_folders=10)) == {"unchanged": 3}
    assert counts(extract("old", frame_folders=10)) == {"unchanged": 3}
    os.rename("new/shard.tar", "other.tar")
    os.rename("older/b.mp4", "c.mp4")
    assert len(relocate("new/shard.tar", "other.tar")["moved"]) == len(relocate("older/b.mp4", "c.mp4")["moved"]) == 1
    assert {"other.tar::m.mp4", "c.mp4"} < set(paths().values())


def test_a_file_that_is_absent_or_differs_keeps_its_path():
    stored("a", "b", "c")
    copy()
    os.remove("new/a.mp4")
    data = Path("new/b.mp4").read_bytes()
    Path("new/b.mp4").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert relocate(ids=[]) == {}
    assert relocate() == {"moved": ["C"], "failed": ["A", "B"]}
    assert paths() == {"A": "old/a.mp4", "B": "old/b.mp4", "C": "new/c.mp4"}
    assert CliRunner().invoke(app, "relocate old new --store store").exit_code == 3
    assert framebank.info("store")["failed"] == []


def test_a_wrong_prefix_is_refused(here):
    stored("a")
    with pytest.raises(FramebankError, match=f"has no video below {here}/ol; its files are in {here}/old .1 file"):
        relocate("ol")
    with pytest.raises(UsageError, match="both the old and the new"):
        relocate("old", "old/")
    copy()
    os.symlink("old", "link")
    assert relocate("link") == {"moved": ["A"]}


@pytest.mark.parametrize(("old", "new"), [(".", "below"), ("old", ".")])
def test_one_prefix_may_hold_the_other(old, new):
    stored("a")
    target = os.path.normpath(os.path.join(new, os.path.relpath("old/a.mp4", old)))
    os.renames("old/a.mp4", target)
    assert (relocate(old, new), relocate(old, new), paths()) == ({"moved": ["A"]}, {}, {"A": target})


def test_failures_and_removals_follow():
    stored("a", "gone")
    Path("late.csv").write_text("path,team\nold/late.mp4,red\nold/gone.mp4,red\n")
    extract("late.csv")
    framebank.remove("store", ids=["GONE"])
    assert relocate(new="typo") == {"failed": ["A"]}
    os.rename("old", "new")
    assert relocate() == {"moved": ["A"], "followed": ["GONE", "late"]}
    assert relocate() == {}
    write_video("new/gone.mp4", first=500)
    assert counts(extract("new")) == {"unchanged": 1}
    assert counts(extract("late.csv")) == {"failed": 1}
    assert [failure["source"] for failure in framebank.info("store")["failed"]] == [os.path.abspath("new/late.mp4")]
    write_video("new/late.mp4", first=300)
    assert counts(extract("new")) == {"unchanged": 1, "extracted": 1}
    assert (framebank.info("store")["failed"], framebank.open("store").metadata("late")) == ([], {"team": "red"})
    assert counts(extract("late.csv")) == {"unchanged": 1}
    assert counts(extract("old.csv", restore=True)) == {"unchanged": 1, "extracted": 1}
    assert paths()["GONE"] == "new/gone.mp4"


@pytest.mark.parametrize("writes", [1, 2])
def test_a_killed_run_is_finished_by_the_next(monkeypatch, writes):
    stored("a", "b", model=["number", "colour"])
    copy()
    written, write_shard = [], journal.write_shard

    def until_killed(*arguments):
        if len(written) == writes:
            raise KeyboardInterrupt
        written.append(write_shard(*arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "COMMIT_SECONDS", 0)
        patch.setattr(journal, "write_shard", until_killed)
        relocate()
    assert relocate() == {"moved": ["A", "B"][writes - 1 :]}
    assert paths() == {"A": "new/a.mp4", "B": "new/b.mp4"}


@pytest.mark.parametrize("is_large", [False, True])
def test_an_expired_url_is_mended_by_a_bucket(web, s3, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(source, "LARGEST_COPIED_BYTES", 0)
    write_video(web.folder / "v/a b.mp4")
    web.allows = lambda request: "Signature=secret" in request.path
    Path("old.csv").write_text(f"id,path\nA,{web.url}/v/a%20b.mp4?Expires=9999999999&Signature=secret\n")
    extract("old.csv")
    web.allows = lambda request: False
    upload(web.folder / "v", f"{s3}/new")
    assert relocate(f"{web.url}/v", f"{s3}/new/") == {"moved": ["A"]} | ({"partly_checked": ["A"]} if is_large else {})
    asked = []
    web.allows = asked.append
    assert counts(extract(f"{s3}/new")) == counts(extract("old.csv")) == {"unchanged": 1}
    assert asked == []
    assert counts(extract(None, model="colour")) == {"extracted": 1}
    assert [len(feature) for feature in Store("store").features] == [1, 1]
    assert paths() == {"A": f"{s3}/new/a b.mp4"}


def test_files_known_by_their_etags_are_compared_with_the_old_ones(s3, monkeypatch):
    monkeypatch.setattr(source, "LARGEST_COPIED_BYTES", 0)
    data = write_video("new/a.mp4").read_bytes()
    write_frames("new/frames")
    extract(upload("new", f"{s3}/old"), frame_folders=10)
    Path("new/a.mp4").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert relocate(f"{s3}/old") == {"moved": ["frames"], "failed": ["a"]}
    Path("new/a.mp4").write_bytes(data)
    assert relocate(f"{s3}/old") == {"moved": ["a"]}
    assert counts(extract("new", model="colour", frame_folders=10)) == {"extracted": 2}
    assert [len(feature) for feature in Store("store").features] == [2, 2]
    assert relocate("new", upload("new", f"{s3}/again")) == {"moved": ["a", "frames"]}


@pytest.mark.parametrize(
    ("old", "new", "path", "expected"),
    [
        ("/", "/mnt", "/a/b.mp4", "/mnt/a/b.mp4"),
        ("s3://b", "gs://c/d/", "s3://b/x.tar::m.mp4", "gs://c/d/x.tar::m.mp4"),
        ("/a/x.tar", "/b", "/a/x.tar::d/m.mp4", "/b/d/m.mp4"),
        ("/a", "/b.zip", "/a/d/m.mp4", "/b.zip::d/m.mp4"),
        ("/a", "https://h/c?sig=1", "/a/é #.mp4", "https://h/c/%C3%A9%20%23.mp4?sig=1"),
        ("https://h", "https://i/", "https://h/get?id=7&k=~0123456789abcdef", "https://i/get?id=7"),
        ("https://u:p@h/a.mp4?Signature=1", "/b.mp4", "https://h/a.mp4", "/b.mp4"),
    ],
)
def test_paths_below_another_prefix(old, new, path, expected):
    assert Prefix(old).holds(path)
    assert Prefix(old).moved(path, Prefix(new)) == expected


def test_sampled_fingerprints_are_backed_by_the_old_file(first_release, here):
    write_raw("old/large.y4m", 1)
    released.python(first_release, "-c", "import framebank; framebank.extract('old', 'store', models='number')")
    write_raw("new/large.y4m", 2)
    assert relocate() == {"failed": ["large"]}
    shutil.copyfile("old/large.y4m", "new/large.y4m")
    shutil.rmtree("old")
    assert relocate() == {"moved": ["large"], "partly_checked": ["large"]}
    assert counts(extract("new")) == counts(extract(None)) == {"unchanged": 1}
