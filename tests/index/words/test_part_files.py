"""The word index as derived data: never stale, few parts, and made again when it is damaged."""

import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.index.words import part_files
from framebank.index.words.searcher import WordSearcher
from framebank.index.words.upkeep import prepare_word_search
from framebank.pipeline.store.backends.paths import LocalPath
from framebank.pipeline.store.store import Store
from tests.stores import fill
from tests.transcripts import write_words

SPEECH = ["speech"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def store(tmp_path):
    say(tmp_path / "store", {f"v{n:02}": f"river w{n}" for n in range(20)} | {"secret": "river xylophone"})
    return tmp_path / "store"


def say(store, texts, model="test"):
    write_words(store, "speech", {video: [(0, 1, text)] for video, text in texts.items()}, model)


def found(store, query="river", searcher=None):
    matches = (searcher or WordSearcher(Store(store))).find(query, SPEECH, 1000)
    return {match.video: match.passage.text for match in matches}


def parts(store):
    return sorted(store.glob("derived/words/*/*"))


def has_secret(folder):
    return any(b"xylophone" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_kept_searcher_and_a_new_one_see_the_store_after_any_change(tmp_path, monkeypatch):
    monkeypatch.setattr(part_files, "SMALL_SIZE", 0)
    chooser, texts = random.Random(0), {f"v{n}": "river" for n in range(30)}
    say(tmp_path, texts)
    kept = WordSearcher(opened := Store(tmp_path))
    for step in range(20):
        video, action = chooser.choice(sorted(texts)), step % 5
        if action == 0:
            framebank.remove(tmp_path, [video])
            del texts[video]
        elif action == 1:
            framebank.compact(tmp_path)
        else:
            new = {video if action > 2 else f"new{step}": f"river {step}"}
            say(tmp_path, new, "better" if action == 4 else "test")
            texts |= new
        opened.refresh()
        assert found(tmp_path, searcher=kept) == texts == found(tmp_path)


@pytest.mark.slow
def test_additions_leave_a_large_part_alone_and_parts_stay_few(store, monkeypatch):
    monkeypatch.setattr(part_files, "SMALL_SIZE", 0)
    prepare_word_search(Store(store))
    [large] = parts(store)
    for day in range(8):
        say(store, {f"day{day}": "river"})
        assert len(found(store)) == 22 + day
        assert large in parts(store) and len(parts(store)) <= 4


@pytest.mark.parametrize("upkeep", [framebank.compact, framebank.build_index])
def test_a_removed_videos_words_leave_the_derived_files(store, upkeep):
    found(store)
    shutil.copytree(parts(store)[0], parts(store)[0].with_name(".0123456789abcdef.partial"))  # as a kill leaves it
    framebank.remove(store, ["secret"])
    assert found(store, "xylophone") == {} and has_secret(store / "derived")
    upkeep(store)
    assert not has_secret(store / "derived") and len(parts(store)) == 1 and len(found(store)) == 20


def test_the_index_goes_with_its_folder(store):
    found(store)
    shutil.rmtree(next(store.glob("speech-*")))
    framebank.compact(store)
    assert not parts(store)


def test_index_takes_words_alone_or_beside_vectors(store):
    report = framebank.build_index(store)
    assert (report["name"], report["words"]["records"], report["added_videos"]) == ("words", 21, 21)
    fill(store, "imported", {f"v{n:02}": np.random.default_rng(n).normal(size=(20, 16)) for n in range(20)})
    report = framebank.build_index(store)
    assert report["vectors"] and report["words"]["added_videos"] == 0


@pytest.mark.parametrize(
    ("file", "damage"),
    [("part.json", "flipped"), ("records", "flipped"), ("*.idx", "flipped"), ("*.term", "cut"), ("meta.json", "gone")],
)
def test_a_damaged_part_is_made_again(store, file, damage):
    kept = WordSearcher(opened := Store(store))
    expected, [part] = found(store, searcher=kept), parts(store)
    data = bytearray((path := next(part.glob(file))).read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink() if damage == "gone" else path.write_bytes(b"" if damage == "cut" else data)
    opened.refresh()
    assert found(store, searcher=None if damage == "flipped" else kept) == expected == found(store)
    assert len(parts(store)) == 1 and part not in parts(store)


def test_another_stores_part_is_not_believed(store, tmp_path):
    say(tmp_path / "other", {"secret": "river bank"})
    found(store)
    shutil.copytree(store / "derived" / "words", tmp_path / "other" / "derived" / "words")
    assert found(tmp_path / "other") == {"secret": "river bank"} and not has_secret(tmp_path / "other")


def test_an_outdated_snapshot_deletes_no_newer_part(store):
    outdated = Store(store)
    assert outdated.all_features
    say(store, {f"new{n}": "river" for n in range(20)})
    found(store)
    [newer] = parts(store)
    assert len(found(store, searcher=WordSearcher(outdated))) == 21 and newer in parts(store)


def test_searchers_that_begin_together_all_find_everything(store):
    with ThreadPoolExecutor(4) as pool:
        assert [len(texts) for texts in pool.map(found, [store] * 4)] == [21] * 4
    assert len(found(store)) == 21 and len(parts(store)) == 1


def refuse(*_):
    raise FramebankError("cannot be written")


def test_a_read_only_store_is_indexed_once_in_the_cache_or_else_each_time(store, cache, monkeypatch):
    framebank.remove(store, ["v00"])
    monkeypatch.setattr(LocalPath, "publish_folder", refuse)
    assert len(found(store)) == 20 and has_secret(cache) and not parts(store)
    with monkeypatch.context() as patch:
        patch.setattr(part_files, "write_part", refuse)
        assert len(found(store)) == 20
    framebank.remove(store, ["secret"])
    framebank.compact(store)
    assert not has_secret(cache)
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert len(found(store)) == 19


def test_on_a_network_disk_only_copies_are_mapped(store, cache, monkeypatch):
    found(store)
    monkeypatch.setattr(part_files, "may_be_mapped", lambda path: False)
    kept = WordSearcher(Store(store))
    assert len(found(store, searcher=kept)) == 21 and has_secret(cache)
    for path in parts(store)[0].iterdir():
        path.write_bytes(b"")
    assert len(found(store, searcher=kept)) == 21


@pytest.mark.slow
def test_a_bucket_keeps_the_index_for_other_machines(s3, cache, monkeypatch):
    say(url := f"{s3}/store", {"a": "river", "secret": "river xylophone"})
    assert len(found(url)) == 2
    shutil.rmtree(cache)
    with monkeypatch.context() as patch:
        patch.setattr(part_files, "write_part", refuse)
        assert len(found(url)) == 2
    framebank.remove(url, ["secret"])
    assert found(url) == {"a": "river"}
    [folder] = (words := Store(url).path / "derived" / "words").names()
    assert len((words / folder).names()) == 1


def test_a_search_imports_no_torch(store):
    script = """
import json, sys
from framebank.index.words.searcher import WordSearcher
from framebank.pipeline.store.store import Store
print(json.dumps([len(WordSearcher(Store(sys.argv[1])).find("river", ["speech"], 3)), "torch" in sys.modules]))
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, store])) == [3, False]


def test_indexing_many_records_is_announced_once(store, monkeypatch, caplog):
    monkeypatch.setattr(part_files, "_RECORDS_WORTH_A_MESSAGE", 10)
    with caplog.at_level("INFO", "framebank"):
        found(store)
        say(store, {"new": "river"})
        found(store)
    assert [message.partition(": ")[2] for message in caplog.messages] == ["indexing the words of 21 videos, once"]
