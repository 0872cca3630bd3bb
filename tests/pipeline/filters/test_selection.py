"""`--where` on a store, through the commands."""

import gc
import weakref

import pytest

import framebank
from framebank.errors import UsageError
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("in_process")

MANIFEST = """path,views,code,version,day,size,tags
red.mp4,5,007,1.10,20230101,20240305,"['sea', 'sky']"
green.mp4,50,07,1.1,20240305,5,"[""sea""]"
blue.mp4,500,7,1.100,20250101,6,[Official] sea
"""


@pytest.fixture(autouse=True)
def collection(here, in_process):
    for name in ("red", "green", "blue"):
        write_colours(f"{name}.mp4", name)
    (here / "list.csv").write_text(MANIFEST)
    framebank.extract("list.csv", "store", model="colour")


def found(where=None, ids=None):
    return sorted(hit.video for hit in framebank.search("red", "store", where=where, ids=ids))


def test_commands_take_what_the_filter_says():
    assert found("day>2023 and code in 007,07") == ["green"]
    assert found("size>2024", ids=["red"]) == ["red"]
    framebank.extract("list.csv", "other", model="colour", where="tags=sea")
    assert list(framebank.open("other").feature()) == ["green", "red"]
    framebank.remove("store", where="views>10 and views<100")
    assert found() == ["blue", "red"]


def test_a_refused_filter_removes_nothing():
    for where in ("", [""], "day<{{ ds }}", "views<None", "views>10,views<100", "code!=007,07", "tags!=$TAG"):
        with pytest.raises(UsageError):
            framebank.remove("store", where=where)
    assert found() == ["blue", "green", "red"]


def test_a_repeated_removal_takes_no_other_video():
    for _ in range(2):
        framebank.remove("store", where="code=007")
    with pytest.raises(UsageError, match=r"has '1\.1"):
        framebank.remove("store", where="version=1.10")
    assert found() == ["blue", "green"]


def test_a_filter_that_is_remembered_follows_the_store(here):
    store = Store("store")
    selected_ids(store, None, "views>10").clear()
    assert selected_ids(store, None, "views>10") == {"green", "blue"}
    assert selected_ids(store, None, "day<2024") == {"red"}
    (here / "list.csv").write_text(MANIFEST.replace("red.mp4,5,", "red.mp4,11,"))
    framebank.extract("list.csv", "store", model="colour")
    framebank.remove("store", ["blue"])
    store.refresh()
    assert selected_ids(store, None, "views>10") == {"green", "red"}
    kept, store = weakref.ref(store), None
    gc.collect()
    assert kept() is None
