"""Corrected shots stay, and shots that no longer fit are not used in silence."""

import os
from pathlib import Path

import pytest
from brightness_step import Brightness

import framebank
from tests.jobs.extracting.test_shot_finding import extract, stored_shots
from tests.scenes import write_cuts

pytestmark = pytest.mark.usefixtures("in_process", "here")
EDITED = "video,shot,start,end\na,intro,0,2\na,main,2,6\n"
CORRECTED = {"intro": (0, 2), "main": (2, 6)}


@pytest.fixture
def corrected(here, in_process):
    write_cuts("videos/a.mp4", [3], 6)
    extract()
    Path("edited.csv").write_text(EDITED)
    assert "replaced the shots of 1 video (a)" in extract(shots="edited.csv").summary()


@pytest.mark.parametrize("options", [{}, {"redo": True}, {"model": ["number", "colour"]}])
def test_finding_shots_again_keeps_the_corrected_ones(corrected, options):
    write_cuts("videos/b.mp4", [1], 2)
    report = framebank.extract("videos", "store", shots="auto", **options)
    assert report.extracted == 1 + bool(options)
    for feature in report.features:
        assert stored_shots(feature) == CORRECTED | {"shotb_1": (0, 1), "shotb_2": (1, 2)}
    assert framebank.extract("videos", "store").unchanged == 2


def test_a_table_of_one_video_s_corrections_leaves_the_others_alone(corrected):
    write_cuts("videos/b.mp4", [], 2)
    extract()
    assert (extract(shots="edited.csv").unchanged, stored_shots()) == (2, CORRECTED | {"shotb_1": (0, 2)})


@pytest.mark.parametrize("out", ["edited.csv", "new.csv"])
def test_the_table_of_a_store_has_its_corrected_shots(corrected, out):
    write_cuts("videos/b.mp4", [], 2)
    framebank.shots("videos", out, store="store")
    assert Path(out).read_text().splitlines()[1:] == [
        '"a","intro",0.0,2.0',
        '"a","main",2.0,6.0',
        '"b","shotb_1",0.0,2.0',
    ]


def test_writing_a_table_again_keeps_edits_until_the_file_is_replaced(caplog):
    write_cuts("videos/a.mp4", [3], 6)
    write_cuts("b.mp4", [], 2)
    Path("shots.csv").write_text(EDITED)
    os.utime("shots.csv", (1, 1))
    for sources in ("videos", "b.mp4", "videos"):
        framebank.shots(sources, "shots.csv")
        assert "intro" in Path("shots.csv").read_text() and "kept its lines" in caplog.text
    write_cuts("videos/a.mp4", [5], 9)
    assert [shot.end for shot in framebank.shots("videos", "shots.csv").videos["a"]] == [5, 9]
    assert "replaced its lines of 1 of the ids: a" in caplog.text


@pytest.mark.parametrize("other_feature_goes_first", [False, True])
def test_the_old_shots_of_a_replaced_video_are_refused(corrected, other_feature_goes_first):
    write_cuts("videos/a.mp4", [8], 12)
    if other_feature_goes_first:
        framebank.extract("videos", "store", steps=[Brightness()])
    for _ in range(2):
        (failure,) = extract(shots="edited.csv").failures
        assert "it now lasts 12.00 s" in failure["error"] and "edited.csv" in failure["error"]
    Path("edited.csv").write_text(EDITED.replace("2,6", "2,12"))
    assert (extract(shots=None).failed, stored_shots()["main"]) == (0, (2, 12))


def test_old_shots_of_the_right_length_are_used_and_named(corrected):
    write_cuts("videos/a.mp4", [3], 6, crf="35")
    assert (extract(shots=None).remarks.old_shots.ids, stored_shots()) == (["a"], CORRECTED)


def test_a_step_of_one_s_own_is_sampled_per_shot():
    write_cuts("videos/a.mp4", [1.5], 3)
    (name,) = framebank.extract("videos", "store", steps=[Brightness()], shots="auto").features
    assert framebank.open("store")[name].matrix("mean")[0] == ["shota_1", "shota_2"]


def test_a_column_of_a_table_of_shots_is_not_dropped_in_silence(caplog):
    write_cuts("videos/a.mp4", [], 2)
    Path("shots.csv").write_text("video,Scene Number,start,end,label\na,1,0,2,good\n")
    extract(shots="shots.csv")
    assert "these are not kept: 'label'\n" in caplog.text


@pytest.mark.parametrize("store", [None, "store"])
def test_a_moved_boundary_stays_when_the_video_is_only_touched(store):
    write_cuts("videos/a.mp4", [3], 6)
    framebank.shots("videos", "shots.csv", store=store)
    Path("shots.csv").write_text(Path("shots.csv").read_text().replace("3.0", "2.5"))
    os.utime("videos/a.mp4", (2**32, 2**32))
    assert [shot.end for shot in framebank.shots("videos", "shots.csv", store=store).videos["a"]] == [2.5, 6]
    write_cuts("videos/a.mp4", [4], 6)
    os.utime("videos/a.mp4", (2**32, 2**32 + 1))
    assert framebank.shots("videos", "shots.csv", store=store).videos["a"][0].end == (4 if store else 2.5)


def test_the_old_table_is_refused_after_the_replaced_video_has_other_shots(corrected):
    os.utime("edited.csv", (1, 1))
    write_cuts("videos/a.mp4", [8], 12)
    extract()
    assert (extract(shots="edited.csv").failed, stored_shots()["shota_2"]) == (1, (8, 12))


def test_a_mistyped_id_in_a_table_is_named(corrected, caplog):
    Path("typo.csv").write_text(EDITED.replace("a,", "A,"))
    extract(shots="typo.csv")
    assert "typo.csv: no video of the job or the store has 1 of the ids: A" in caplog.text
