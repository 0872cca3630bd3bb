"""An imported video and another with its id: one video, or two that must not hide each other."""

import os
import shutil

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from tests.pipeline.store.decisions import columns, extract, extract_table
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("in_process", "here")
RED, BLUE = [1.0, 0, 0], [0, 0, 1.0]


def import_rows(rows, folder="published", **options):
    os.makedirs(folder, exist_ok=True)
    np.save(f"{folder}/001.npy", rows)
    return framebank.import_features(folder, "store", "colour", **options)


def best_hit(text):
    return framebank.search(text, "store")[0].video


@pytest.mark.parametrize(("seconds", "fps"), [(60, 1), (3, 1), (3, None)])
def test_an_unrelated_file_gets_an_id_of_its_own_with_its_columns(seconds, fps):
    import_rows([BLUE] * seconds, fps=fps)
    write_colours("mine/001.mp4", "red", "red", "red")
    (renamed,) = extract_table("m.csv", "id,path,label\n001,mine/001.mp4,red\n", model="colour").remarks.renamed.ids
    assert (best_hit("blue"), best_hit("red")) == ("001", renamed)
    assert (columns("001"), columns(renamed)) == ({}, {"label": "red"})
    assert extract("m.csv", model=["colour", "number"]).failed == 0
    assert list(framebank.open("store")["number"]) == [renamed]


def test_unrelated_rows_are_refused_an_extracted_video_s_id():
    extract(write_colours("001.mp4", "red", "red", "red"), model="colour")
    with pytest.raises(FramebankError, match=r"001 is stored from .*001\.mp4"):
        import_rows([BLUE] * 60, fps=1)
    assert import_rows([RED] * 12, fps=1).videos == 1  # the same video, whatever the rate


def test_the_same_video_is_one_and_keeps_its_columns_when_a_feature_is_dropped():
    write_colours("001.mp4", "red", "blue", "blue")
    extract_table("m.csv", "path,label\n001.mp4,both\n", "site", model="colour")
    framebank.export("site", "pooled.parquet", format="parquet", pool="mean")
    framebank.import_features("pooled.parquet", "store", "colour")
    assert "1 taken to be the imported video with the same id (001)" in extract("001.mp4", model="colour").summary()
    assert extract("001.mp4", model="colour").remarks.summary() == ""
    shutil.rmtree("store/colour@mean-imported")
    assert (len(framebank.search("red", "store")), columns("001")) == (1, {"label": "both"})


def test_another_sender_s_video_replaces_none_through_the_same_path():
    for site, colour in (("first", "red"), ("second", "blue")):
        extract(
            [write_colours(f"{site}/cam.mp4", colour), write_colours(f"{site}/{site}.mp4", "green")],
            f"{site}/s",
            model="colour",
        )
        framebank.export(f"{site}/s", f"{site}.parquet", format="parquet")
        report = framebank.import_features(shutil.copy(f"{site}.parquet", "incoming.parquet"), "store", "colour")
    assert (len(report.failures), report.replaced, best_hit("red")) == (1, [], "cam")
