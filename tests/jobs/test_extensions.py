"""A source, two steps and a scorer that another package adds, each in one short file of tests/plugin."""

import json
import subprocess
import sys
import zipfile
from contextlib import closing, nullcontext

import numpy as np
import pytest
from brightness_step import Brightness

import framebank
from tests.jobs.network import Network
from tests.sounds import write_tune
from tests.videos import needs_ffmpeg, write_colours, write_video

JOB = """
import sys, framebank, brightness_step
for ray in (sys.argv[2] or None, None):
    report = framebank.extract(sys.argv[1], "store", model="colour", steps=[brightness_step.Brightness()], ray=ray)
    print(report.runner, report.extracted, report.unchanged, report.failed)
"""
NOTES_JOB = """
import json, sys, framebank, psutil
from note_scorer import NoteScorer
from tone_step import Tones
ray, scorer = sys.argv[2] or None, NoteScorer()
scorer.weight = 0.8
report = framebank.extract(sys.argv[1], "store", model="colour", steps=[Tones()], ray=ray)
framebank.build_index("store")
with framebank.open("store", ray=ray) as store:
    hits = store.search("red la mi", top=3, scorers=[scorer])
    actors = [child for child in psutil.Process().children(recursive=True) if "Holder" in "".join(child.cmdline())]
print(json.dumps([report.runner, len(actors), [[hit.video, hit.score, hit.start, hit.end] for hit in hits]]))
"""
on_both_runners = pytest.mark.parametrize("runner", ["local", pytest.param("ray", marks=pytest.mark.slow)])


def run_on(runner, job, sources):
    """Return the lines that a job prints. A real Ray is started only in a network namespace."""
    with closing(Network(1)) if runner == "ray" else nullcontext() as network:
        prefix, ray = (network.on(0), "local") if network else ((), "")
        done = subprocess.run([*prefix, sys.executable, "-c", job, sources, ray], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
@on_both_runners
def test_they_get_planning_faults_and_both_runners(here, runner):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write(write_colours("a.mp4", "red", "yellow"))
        archive.write(write_colours("b.mp4", "blue"))
        archive.writestr("broken.mp4", "not a video")
    assert run_on(runner, JOB, f"zipped://{here}/all.zip") == [f"{runner} 2 0 1", "local 0 2 1"]

    brightness = framebank.open("store")["brightness-mean@1fps"]
    np.testing.assert_allclose(brightness["a"].features[:, 0], [85, 170], atol=2)
    assert framebank.search("blue", "store")[0].video == "b"
    framebank.locate("blue", "store", clip="hit.mp4")
    framebank.extract("hit.mp4", "again", model="colour")
    np.testing.assert_allclose(framebank.open("again")["colour"]["hit"].features[0], [0, 0, 1], atol=0.03)
    framebank.remove("store", ["a"])
    assert list(framebank.open("store")["brightness-mean@1fps"]) == ["b"]


@pytest.mark.slow
@needs_ffmpeg
@on_both_runners
def test_a_scorer_finds_the_records_that_a_step_made_from_sound(here, runner):
    write_tune("videos/red.mkv", [("do", 0.5, 1.5)], 4, "red")
    write_tune("videos/yellow.mkv", [("la", 0, 0.5), ("la", 1, 2)], 4, "yellow")
    write_tune("videos/blue.mkv", [("la", 1, 3), ("mi", 3, 4)], 4, "blue")
    (result,) = run_on(runner, NOTES_JOB, "videos")
    used_runner, actors, (yellow, red, blue) = json.loads(result)
    assert (used_runner, actors) == (runner, int(runner == "ray"))
    # The cosines are 0.707, 1 and 0, and the notes sound for 1.5, 0 and 3 seconds.
    assert yellow == pytest.approx(["yellow", 0.707 + 0.4, 1, 2], abs=0.005)
    assert red[:2] == pytest.approx(["red", 1], abs=0.005)
    assert blue == pytest.approx(["blue", 0.8, 1, 3], abs=0.005)


def test_a_step_that_needs_the_cpu_is_named_when_a_gpu_is_asked_for(here):
    class OnTheCpu(Brightness):
        def needs_cpu(self):
            return True

    with pytest.raises(framebank.UsageError, match=r"^brightness-mean@1fps can be computed on CPUs only"):
        framebank.extract(write_video("a.mp4"), "store", steps=[OnTheCpu()], device="cuda")
