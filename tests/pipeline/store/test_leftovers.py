"""A feature that is removed, or deleted and compacted, leaves what a store that never had it would have."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import framebank
from framebank.index.search.library import Library
from framebank.pipeline.remote import objects
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.upkeep.compaction import merge_shards
from framebank.pipeline.store.upkeep.leftovers import head_hints
from tests.buckets import upload
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("here")

TEXTS = [f"red {number}" for number in range(100)]


def add_feature(store, model, dim, **spec):
    """With enough shards for a catalogue, and all else that is derived from a feature."""
    videos = list(scenes(32, 6, dim).items())
    for first in range(16):
        fill(store, model, dict(videos[first::16]), **spec)
    name = FeatureSpec(**{"model": model, "weights": "", "sampling": Sampling("fps", 1.0)} | spec).name
    framebank.build_index(store, model=name)
    space = Library(store).feature_space(name)
    space.encode_texts(TEXTS)
    space.make_bank()


def add_head(store, name, hints):
    folder = f"{store}/derived/heads/{name}"
    fill(folder, "laff", {"a": np.ones((1, 4))})
    Store(folder).claim(Label(Store(folder).feature().spec, hints))
    merge_shards(Store(folder).all_features)
    shutil.copytree(next(Path(store, "derived/indexes").iterdir()), f"{store}/derived/indexes/{name}")


def derived(store):
    return {str(path.relative_to(store)) for path in Path(store, "derived").rglob("*") if path.is_file()}


def without_catalogues(paths):
    """`compact` deletes those of a feature that it has merged into few shards."""
    return {path for path in paths if not path.startswith("derived/catalogues/words")}


@pytest.mark.slow
@pytest.mark.parametrize("in_bucket", [False, True])
def test_all_that_only_a_deleted_feature_used_is_freed(in_bucket, request):
    add_feature("store", "words", 64)
    add_head("store", "laff-1", head_hints(["words@1fps"], [("words", "")]))
    add_head("store", "laff-2", {})
    expected = without_catalogues(derived("store"))
    add_feature("store", "colour", 3)
    add_feature("store", "words", 64, sampling=Sampling("fps", 2.0))
    add_head("store", "laff-3", head_hints(["words@1fps", "colour@1fps"], [("colour", "")]))
    kinds = {path.split("/")[1] for path in derived("store") - expected if re.search("colour|laff-3", path)}
    assert kinds == {"indexes", "catalogues", "banks", "texts", "heads", "windows"}
    for name in ("notes.txt", "indexes/colour@1fps/notes.txt", "banks/mine.safetensors", "texts/mine/queries.txt"):
        Path("store/derived", name).parent.mkdir(exist_ok=True)
        Path("store/derived", name).write_text("the user's")
        expected.add(f"derived/{name}")
    if in_bucket:
        upload(Path("store"), url := f"{request.getfixturevalue('s3')}/store")
        for name in ("colour@1fps", "words@2fps"):
            framebank.remove(url, model=name, all=True)
            assert not list(objects.listing(f"{url}/{name}/"))
        assert not any(re.search("colour.*[^t]$|laff-3", info.url) for info in objects.listing(f"{url}/derived/"))
        framebank.compact(url)
        assert {info.url.removeprefix(f"{url}/") for info in objects.listing(f"{url}/derived/")} == expected
    else:
        shutil.rmtree("store/colour@1fps")
        shutil.rmtree("store/words@2fps")
        framebank.compact("store")
        assert derived("store") == expected
        assert not Path("store/derived/heads/laff-3").exists()


@pytest.mark.slow
def test_a_remaining_head_keeps_its_text_model_and_links_are_not_followed():
    add_feature("store", "words", 64)
    add_feature("store", "colour", 3)
    add_head("store", "laff-1", head_hints(["words@1fps"], [("colour", "")]))
    shutil.move("store/derived/indexes/colour@1fps", "shared-index")
    Path("store/derived/indexes/colour@1fps").symlink_to(Path("shared-index").absolute())
    expected = {path for path in derived("store") if not re.search("catalogues|windows/colour", path)}
    shutil.rmtree("store/colour@1fps")
    framebank.compact("store")
    assert derived("store") == expected
    assert Path("shared-index/index.json").exists()


@pytest.mark.slow
def test_a_feature_on_a_disk_that_is_away_loses_nothing():
    add_feature("store", "words", 64)
    add_feature("store", "colour", 3)
    expected = without_catalogues(derived("store"))
    shutil.rmtree("store/colour@1fps")
    Path("store/colour@1fps").symlink_to("/absent")
    framebank.compact("store")
    assert derived("store") == expected
