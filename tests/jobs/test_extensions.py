"""A source and a step that another package adds, each in one short file of tests/plugin."""

import subprocess
import sys
import zipfile
from contextlib import closing

import numpy as np
import pytest
from brightness_step import Brightness

import framebank
from tests.jobs.network import Network
from tests.videos import write_colours, write_video

JOB = """
import sys, framebank, brightness_step
for ray in (sys.argv[2] or None, None):
    report = framebank.extract(sys.argv[1], "store", model="colour", steps=[brightness_step.Brightness()], ray=ray)
    print(report.runner, report.extracted, report.unchanged, report.failed)
"""


@pytest.mark.parametrize("runner", ["local", "ray"])
def test_they_get_planning_faults_and_both_runners(here, runner):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write(write_colours("a.mp4", "red", "yellow"))
        archive.write(write_colours("b.mp4", "blue"))
        archive.writestr("broken.mp4", "not a video")
    command = [sys.executable, "-c", JOB, f"zipped://{here}/all.zip"]
    if runner == "ray":
        with closing(Network(1)) as network:
            done = subprocess.run([*network.on(0), *command, "local"], capture_output=True, text=True)
    else:
        done = subprocess.run([*command, ""], capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{runner} 2 0 1", "local 0 2 1"], done.stderr

    brightness = framebank.open("store")["brightness-mean@1fps"]
    np.testing.assert_allclose(brightness["a"].features[:, 0], [85, 170], atol=2)
    assert framebank.search("blue", "store")[0].video == "b"
    framebank.locate("blue", "store", clip="hit.mp4")
    framebank.extract("hit.mp4", "again", model="colour")
    np.testing.assert_allclose(framebank.open("again")["colour"]["hit"].features[0], [0, 0, 1], atol=0.03)
    framebank.remove("store", ["a"])
    assert list(framebank.open("store")["brightness-mean@1fps"]) == ["b"]


def test_a_step_that_needs_the_cpu_is_named_when_a_gpu_is_asked_for(here):
    class OnTheCpu(Brightness):
        def needs_cpu(self):
            return True

    with pytest.raises(framebank.UsageError, match=r"^brightness-mean@1fps can be computed on CPUs only"):
        framebank.extract(write_video("a.mp4"), "store", steps=[OnTheCpu()], device="cuda")
