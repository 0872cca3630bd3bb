"""`framebank.open`: searches that keep what they have loaded, and follow the store."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.index.scoring import window_files
from framebank.index.search.library import Library
from framebank.pipeline.store import row_reader as rows
from framebank.pipeline.store.format.shard import Shard
from tests.heads.world import captioned
from tests.stores import fill, scenes
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here")


def test_a_handle_answers_as_the_functions_do():
    fill("store", "words", scenes(40, 50))
    with framebank.open("store") as store:
        assert store.search("bird", top=3) == framebank.search("bird", "store", top=3)
        assert store.search(["bird", "cat"], ids=["v0001"]) == framebank.search(["bird", "cat"], "store", ids=["v0001"])
        assert store.search(like="v0002") == framebank.search(like="v0002", store="store")
        assert store.locate("bird", top=2) == framebank.locate("bird", "store", top=2)
        np.testing.assert_array_equal(store.embed(["bird"]), framebank.embed(["bird"], "store"))
        assert framebank.info(store) == framebank.info("store")
        assert pickle.loads(pickle.dumps(store)).search("bird") == store.search("bird")
        with pytest.raises(UsageError, match="did you mean top="):
            store.search("bird", topp=3)
    assert store.search("bird") == framebank.search("bird", "store")


def test_a_second_search_opens_and_checks_nothing(monkeypatch):
    fill("store", "words", scenes(40, 50))
    store = framebank.open("store")
    store.search("bird", top=40)
    expected = framebank.search("cat", "store")
    for owner, name in ((Shard, "_read"), (window_files, "_decoded"), (rows, "row_checks")):
        monkeypatch.setattr(owner, name, None)
    assert store.search("cat") == expected


def test_a_handle_follows_the_store_and_a_feature_stays_as_it_was(here):
    fill("store", "words", scenes(10, 5))
    store = framebank.open("store")
    best, feature = store.search("bird")[0].video, store.feature()
    fill("store", "words", {"new": store.embed("bird")})
    assert [hit.video for hit in store.search("bird", top=2)] == ["new", best]
    fill("store", "words", {"new": -store.embed("bird")})
    framebank.remove("store", [best])
    framebank.compact("store")
    hits = store.search("bird", top=99)
    assert (len(hits), hits[-1].video) == (10, "new")
    assert store.locate("bird") == framebank.locate("bird", "store")
    assert (best in list(store.feature()), "new" in feature) == (False, False)
    with pytest.raises(FramebankError, match="lacks 1 of the ids"):
        store.search("bird", ids=[best])
    fill("store", "other-words", scenes(3, 5))
    assert len(store.names) == 2
    assert len(store.search("bird", model="other-words")) == 3


@pytest.mark.usefixtures("in_process")
def test_a_filter_follows_the_columns(here):
    def label(first, second):
        (here / "videos.csv").write_text(f"path,group\na.mp4,{first}\nb.mp4,{second}\n")
        framebank.extract("videos.csv", "store", model="colour")

    write_colours("a.mp4", "red")
    write_colours("b.mp4", "blue")
    label("x", "y")
    store = framebank.open("store")
    assert [(hit.video, hit.metadata) for hit in store.search("red", where="group=x")] == [("a", {"group": "x"})]
    label("z", "x")
    assert [hit.video for hit in store.search("red", where="group=x")] == ["b"]


@pytest.mark.slow
def test_a_handle_follows_a_head_that_is_trained_again_and_the_videos_under_it(here):
    captioned("store", here / "train.csv", count=40)
    store, found = framebank.open("store"), []
    for epochs in (0, 2):
        shutil.rmtree("head", ignore_errors=True)
        framebank.train("laff", "store", "train.csv", "head", settings={"epochs": epochs, "seed": epochs})
        found.append(store.search("w1 w2", head="head"))
        assert found[-1] == framebank.search("w1 w2", "store", head="head")
    assert found[0] != found[1]
    framebank.remove("store", [found[1][0].video])
    store.search("w1 w2", model="words")
    assert store.search("w1 w2", head="head", top=9) == found[1][1:]

    space, texts = Library("store").head_space("head"), [f"w{n} w{n + 1}" for n in range(35)]
    np.testing.assert_array_equal(space.encode_texts(texts), [space.encode_texts([text])[0] for text in texts])


def test_threads_share_a_handle_while_the_store_changes():
    fill("store", "words", videos := scenes(40, 50))
    store, texts = framebank.open("store"), [f"bird {number}" for number in range(40)]
    expected = [store.search(text, ids=list(videos)) for text in texts]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda text: store.search(text, ids=list(videos)), texts)
        for seed in range(4):
            fill("store", "words", scenes(3, 50, seed=seed, prefix="new"))
            framebank.compact("store")
    assert list(found) == expected
