"""A small labelled collection, for the tests of what people decide about it."""

from pathlib import Path

import framebank
from framebank.pipeline.store.store import Store
from tests.videos import numbers_in, write_video

FIRST = "id,path,views,rights\na,v/one.mp4,5,ok\nb,v/two.mp4,50,ok\nc,v/three.mp4,500,ok\n"
NUMBERS = {"a": 100, "b": 200, "c": 300}


def make_collection():
    for name, first in zip(("one", "two", "three"), NUMBERS.values(), strict=True):
        write_video(f"v/{name}.mp4", first=first)
    return extract_table("m.csv", FIRST)


def extract(sources, store="store", **options):
    return framebank.extract(sources, store, **{"model": "number"} | options)


def extract_table(name, text, store="store", **options):
    Path(name).write_text(text)
    return extract(name, store, **options)


def stored(store="store", model="number"):
    """The number on each video's first frame."""
    feature = Store(store).feature(model, may_be_empty=True)
    return {video: numbers_in(feature[video].features)[0] - 5 for video in feature.ids}


def columns(video, store="store"):
    return framebank.open(store).metadata(video)


def shards(store="store"):
    return sorted(Path(store).glob("*/*.h5"))
