"""Which images are one video's frames, and in what order. Each list of names is written in the true order."""

import datetime
import os
import random
from pathlib import Path

import pytest

from framebank.pipeline.sources.finding import series
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.kinds import source_at
from tests.archives import counts, extract, numbers, pack, private_cache  # noqa: F401
from tests.buckets import upload
from tests.pipeline.sources.test_pictures import files_in, picture

pytestmark = pytest.mark.usefixtures("here", "in_process", "private_cache")


def clock(layout, step=1, start="2023-12-31 23:59:57", count=8):
    first = datetime.datetime.fromisoformat(start)
    return [(first + datetime.timedelta(seconds=number * step)).strftime(layout) for number in range(count)]


def listed(source):
    """The names of each series' frames, found again from the path that the store would keep."""
    found = Sources(source, frame_folders=1)
    return sorted([frame.path.rpartition("/")[2][:-4] for frame in source_at(one.path).frames()] for one in found)


def touch(names):
    os.makedirs("v", exist_ok=True)
    for name in random.Random(0).sample(names, len(names)):
        Path(f"v/{name}.jpg").touch()
    return "v"


ONE_RECORDING = {
    "since 1970": [f"{1305031102.175304 + n * 0.033:.6f}" for n in range(70)],
    "since 1970, shortest": [str(round(1305031102.5 + n / 4, 2)) for n in range(8)],
    "seconds and nanoseconds": [f"{1700000000 + n // 4}_{n % 4 * 250_000_000}" for n in range(12)],
    "nanoseconds": [str(1403636579763555584 + n) for n in range(5)],
    "tenths": [f"{n / 10:.1f}" for n in range(120)],
    "quarters": [f"{n / 4:g}" for n in range(50)],
    "within a second": ["0.0", "0.25", "0.5", "0.75"],
    "padded seconds": [f"frame_{n * 0.4:07.2f}" for n in range(30)],
    "with a unit": [f"t{n * 0.75}s" for n in range(20)],
    "decimal comma": [f"{n / 2:.2f}".replace(".", ",") for n in range(8)],
    "at cuts": ["shot_0.0", "shot_3.52", "shot_3.96", "shot_10.4", "shot_61.04", "shot_100.2"],
    "dashes": clock("%Y-%m-%d_%H-%M-%S"),
    "compact": clock("IMG_%Y%m%d_%H%M%S"),
    "compact, seldom": clock("%Y%m%d_%H%M%S", 30_011),
    "ISO": clock("%Y-%m-%dT%H:%M:%S.%fZ", 0.4, count=20),
    "ISO, fraction where there is one": [text.removesuffix(".000000") for text in clock("%FT%T.%f", 0.5)],
    "basic ISO": clock("%Y%m%dT%H%M%S.%f", 0.7),
    "milliseconds": [text[:-3] for text in clock("%Y%m%d_%H%M%S_%f", 0.4, count=20)],
    "milliseconds, seldom": [text[:-3] for text in clock("vlcsnap-%Y-%m-%d-%Hh%Mm%Ss%f", 10.37)],
    "motion": [f"{second}-{n:02}" for second in clock("%Y%m%d%H%M%S") for n in range(3)],
    "minutes": clock("%Y%m%d_%H%M", 600, "2024-02-29 23:00", 200),
    "hours": clock("%Y-%m-%d_%H", 3600, "2024-02-29 00:00", 60),
    "days": clock("%Y-%m-%d", 86_400, "2023-12-28"),
    "day first": clock("%d-%m-%Y_%H.%M.%S", 40_000),
    "month first": clock("%m-%d-%Y", 86_400, "2024-01-29"),
    "unpadded": clock("%Y-%-m-%-d_%-H-%-M-%-S", 5),
    "noon": clock("Screenshot %Y-%m-%d at %-I.%M.%S\u202f%p", 1500, "2024-03-05 11:10"),
    "midnight": clock("%H-%M-%S"),
    "dotted clock": clock("%H.%M.%S", 20, "2024-01-01 09:58:00"),
    "elapsed": [text[:-3] for text in clock("%H_%M_%S.%f", 20.5, "2024-01-01")],
    "minutes and seconds": clock("%M-%S", 10, "2024-01-01", 15),
    "lettered": clock("%-Mm%Ss", 47, "2024-01-01", 15),
    "timecode": [f"{second}-{n:02}" for second in clock("%H-%M-%S", 1, "2024-01-01 00:59:58") for n in range(25)],
    "number and time": [f"frame_{n}_{n / 30:.2f}s" for n in range(2100)],
    "number and whole seconds": [f"frame_{n:04}_{n // 3}s" for n in range(12)],
    "number and milliseconds": [f"{n}_{n * 40}" for n in range(12)],
    "number and clock": [f"{n}_{time}" for n, time in enumerate(clock("%H-%M-%S", 1, "2024-01-01 09:59", 120))],
    "clock and number": [f"{time}_{n:04}" for n, time in enumerate(clock("%Y%m%d_%H%M%S", 0.5))],
    "stars": [f"a*b_{n}" for n in range(12)],
}


@pytest.mark.parametrize("kind", ONE_RECORDING)
def test_frames_named_by_time_are_one_video_in_order(kind):
    assert listed(touch(ONE_RECORDING[kind])) == [ONE_RECORDING[kind]]


def videos(layout, keys, frames):
    return [[layout.format(key, frame) for frame in frames] for key in keys]


SEVERAL_RECORDINGS = {
    "keys": videos("{}.{}", range(3), range(4)),
    "keys of ten frames": videos("{:06}.{}", range(3), range(10)),
    "keys of sixteen frames": videos("{}.{}", range(3), range(16)),
    "keys with padded frames": videos("{}.{:03}", range(3), range(0, 80, 8)),
    "one key": videos("clip{}.{}", [7], range(0, 40, 8)),
    "videos": videos("video{}_{:04}", range(8, 12), range(0, 90, 30)),
    "two digits each": videos("{:02}_{:02}", range(8, 12), range(1, 12)),
    "frame 10 of each": videos("{}_{}", range(10, 14), range(11)),
    "three of two digits": videos("01_{:02}_{:02}", range(3), range(20)),
    "takes": videos("01_02_{:02}_{:04}", range(3), range(1, 5)),
    "one counter for all": [["v1_1", "v1_2"], ["v2_3", "v2_4"]],
    "days": videos("2024-03-0{}_{:04}", range(1, 4), range(1, 9)),
    "start times": videos("20240305_12{}00_{:04}", (10, 20, 45), range(4)),
    "cameras first": videos("cam{}_{}", (1, 2), clock("%Y-%m-%d_%H-%M-%S")),
    "cameras last": videos("{1}_cam{0}", (1, 2), clock("%Y-%m-%d_%H-%M-%S")),
    "cameras after numbers": videos("frame{1}_camera_{0}", (1, 2), range(5)),
    "videos with times": videos("video{}_{:.2f}s", (1, 2), [n * 0.4 for n in range(9)]),
    "colour and depth": videos("{1:.3f}_{0}", ("depth", "rgb"), [n * 0.4 for n in range(9)]),
}


@pytest.mark.parametrize("kind", SEVERAL_RECORDINGS)
def test_recordings_in_one_folder_stay_apart(kind):
    recordings = SEVERAL_RECORDINGS[kind]
    assert listed(touch([name for names in recordings for name in names])) == sorted(recordings)


def test_a_sidecar_shows_that_a_number_is_a_key_and_no_second():
    frames = {f"v/{key}.{frame}.jpg": "" for key in range(2) for frame in range(10)}
    assert list(map(len, listed(pack("times.tar", frames)))) == [20]
    assert list(map(len, listed(pack("keys.tar", frames | {"v/0.cls": "1", "v/1.cls": "2"})))) == [10, 10]


@pytest.mark.slow
def test_no_name_is_lost_or_in_two_series():
    generator = random.Random(0)
    numbers = ["0", "1", "07", "12", "59", "2024", "20240305", "125801", "1700000000", "9" * 40]
    for _ in range(3000):
        texts = generator.choices(["-", "_", ".", ":", "m", "s_", " PM ", "T"], k=generator.randint(1, 6))
        choices = [generator.sample(numbers, generator.choice((1, 1, 2, 4))) for _ in texts]
        names = {
            "".join(generator.choice(c) + t for c, t in zip(choices, texts, strict=True)) + ".jpg" for _ in range(9)
        }
        found = series.series_among(names)
        frames = [name for one in found for name in one.names]
        assert len(frames) == len(set(frames))
        assert [sorted(series.in_order(one.pattern, names)) for one in found] == [sorted(one.names) for one in found]


@pytest.mark.slow
def test_timed_frames_give_their_rows_anywhere(s3):
    for number, name in enumerate(clock("at_%d-%m-%Y_%H-%M-%S")):
        picture(f"set/v/{name}.png", number)
    for number, source in enumerate(["set", pack("a.zip", files_in("set")), upload("set", s3)]):
        assert counts(extract(source, f"store{number}", frame_folders=1)) == {"extracted": 1}
        assert counts(extract(source, f"store{number}", frame_folders=1)) == {"unchanged": 1}
        assert numbers(f"store{number}") == {"v": list(range(8))}


def test_a_recording_that_grows_past_a_minute_stays_one_video():
    for number, name in enumerate(clock("%Y-%m-%d_%H-%M-%S", count=5)):
        picture(f"set/v/{name}.png", number)
        if number >= 2:
            assert counts(extract("set", frame_folders=1)) == {"extracted": 1}
            assert numbers() == {"v": list(range(number + 1))}
        if number == 2:  # stores have long held such a series under this path
            assert next(iter(Sources("set", 1))).path.endswith("/2023-12-31_23-59-*.png::1fps")


@pytest.mark.parametrize("times", [["0.04", "0.48", "3.2", "3.96"], ["12.3", "12.8", "47.1", "47.6"]])
def test_keyframes_at_uneven_times_are_one_video(times):
    names = [f"{time}.jpg" for time in times]
    (found,) = series.series_among(reversed(names))
    assert series.in_order(found.pattern, found.names) == names
