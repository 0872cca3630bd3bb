"""A head's embeddings and index go with any feature that they were made from, and with no other."""

import shutil

import pytest

import framebank
from tests.heads.world import captioned


@pytest.mark.slow
def test_compact_frees_only_the_heads_that_lost_a_feature(here):
    captioned("store", here / "train.csv", count=40)
    derived, made = here / "store/derived", []
    for head, models in (("one", ["words"]), ("two", ["words", "plain"])):
        framebank.train("laff", "store", "train.csv", head, model=models, settings={"epochs": 0})
        framebank.build_index("store", head=head)
        made.append({*derived.glob("heads/*"), *derived.glob("indexes/*")})
    assert [len(folders) for folders in made] == [2, 4]
    shutil.rmtree("store/plain@1fps")
    framebank.compact("store")
    assert {*derived.glob("heads/*"), *derived.glob("indexes/*")} == made[0]
    assert framebank.search("w1 w2", "store", head="one")
