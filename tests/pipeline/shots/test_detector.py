"""The detector, on generated edits and on real videos."""

import numpy as np
import pytest

from benchmarks import edits
from benchmarks.shots import labelled_videos, with_framebank
from tests.scenes import mix, view, write_cuts, write_edit
from tests.videos import SHARED, needs_shared, write_colours

pytestmark = pytest.mark.usefixtures("here")


def programme(at):
    """A cut at 2 s, a dissolve around 5 s, a fade through black around 8 s, flashes, and a cut at 11 s into a pan."""
    if at < 2:
        return view(0) + 255 * (1 <= at < 1.1)
    if at < 8:
        return mix(mix(view(1), view(2), at, 4.5, 5.5), 0, at, 7.4, 8)
    if at < 11:
        return mix(0, view(3), at, 8, 8.6) + 120 * (9.5 <= at < 9.7)
    return view(4, 1.5 * max(at - 11.5, 0))


@pytest.mark.parametrize("rate", [10, 24, 60])
def test_cuts_dissolves_and_fades_are_found_to_the_frame_and_flashes_and_pans_are_not(rate):
    first, dissolve, fade, last = with_framebank(write_edit("v.mp4", programme, 14, rate))
    assert (first, last) == (2, 11)
    assert (dissolve, fade) == pytest.approx((5, 8), abs=1.01 / rate)


@pytest.mark.slow
def test_a_variable_rate_and_repeated_frames_change_nothing():
    times = np.cumsum([0, *np.random.default_rng(0).choice([17, 33, 100], 280)]).tolist()
    assert with_framebank(write_edit("v.mp4", programme, 0, times=times)) == pytest.approx([2, 5, 8, 11], abs=0.11)
    repeated = write_edit("r.mp4", lambda at: programme(int(at * 10 + 1e-6) / 10), 14, 60)
    assert with_framebank(repeated) == pytest.approx([2, 5, 8, 11], abs=0.11)


def test_black_bars_hide_nothing():
    def pillarboxed(at):
        return programme(at) * (np.abs(np.arange(96) - 47.5) < 20)[:, None]

    assert with_framebank(write_edit("v.mp4", pillarboxed, 11.5)) == pytest.approx([2, 5, 8, 11], abs=0.11)


def test_a_fade_at_either_end_is_no_boundary_and_a_long_black_is_a_shot():
    def picture(at):
        return mix(mix(0, view(0), at, 0.3, 1), 0, at, 3, 4) + mix(mix(0, view(1), at, 7, 8), 0, at, 10, 10.8)

    assert with_framebank(write_edit("v.mp4", picture, 11)) == pytest.approx([3.5, 7.5], abs=0.11)


def test_quick_cuts_and_plain_colours():
    cuts = [1, 1.2, 1.4, 1.8]
    assert with_framebank(write_cuts("v.mp4", cuts, 3, rate=25)) == cuts
    assert with_framebank(write_colours("c.mp4", "red", "green", "blue")) == [1, 2]


@pytest.mark.slow
@needs_shared
def test_f1_on_labelled_videos():
    videos = labelled_videos().items()
    assert edits.f1(([round(at * rate) for at in with_framebank(path)], true) for path, (rate, true) in videos) >= 85


@pytest.mark.slow
@needs_shared
def test_no_uncut_clip_gets_a_cut():
    assert [with_framebank(path) for path in (SHARED / "data/demo").iterdir()] == [[]] * 8


@pytest.mark.slow
@needs_shared
def test_a_bird_that_moves_close_to_the_lens_is_one_shot():
    assert with_framebank(SHARED / "data/formats/cockatoo_720p_444.mp4") == []


def test_a_wipe_is_not_taken_for_motion():
    def picture(at):
        return np.where((np.arange(96) < 96 * (at - 2))[:, None], view(1), view(0))

    assert with_framebank(write_edit("v.mp4", picture, 5, 25)) == pytest.approx([2.5], abs=0.2)
