import numpy as np
import pytest

from framebank.pipeline.playback import previews
from framebank.pipeline.playback.snapshots import pictures_at
from tests.videos import number_in, write_video


@pytest.mark.parametrize("codec", ["mpeg4", "libx264"])
@pytest.mark.parametrize("times", [None, [100 * number + 700 * (number > 95) for number in range(200)]])
def test_an_avi_with_b_frames_shows_the_models_frames_from_a_keyframe_on(tmp_path, monkeypatch, codec, times):
    path = str(write_video(tmp_path / "v.avi", 200, codec=codec, times=times, options={"bf": "2", "g": "25"}))
    seconds = [*np.arange(0.05, 19.5, 0.7).tolist(), 20.05, 21]
    expected = [number_in(picture.pixels) for positions, picture in pictures_at(path, seconds) for _ in positions]
    decoded, decode_packet = [], previews.decode_packet
    monkeypatch.setattr(previews, "decode_packet", lambda *call: decoded.append(1) or decode_packet(*call))
    for time, number in zip(seconds, expected, strict=True):
        decoded.clear()
        assert [number_in(picture.pixels) for _, picture in pictures_at(path, [time], 64)] == [number]
        assert 0 < len(decoded) < 45


def test_a_small_preview_of_interlaced_video_blends_the_two_fields(tmp_path):
    def black_and_white_fields(_, size):
        return np.tile(np.array([0, 255], np.uint8)[:, None, None], (size[1] // 2, size[0], 3))

    options = {"x264-params": "tff=1"}
    path = write_video(tmp_path / "v.mp4", 3, size=(128, 96), options=options, paint=black_and_white_fields)
    ((_, picture),) = pictures_at(str(path), [0.15], 32)
    assert picture.pixels[:, 2:-2].numpy() == pytest.approx(128, abs=8)
