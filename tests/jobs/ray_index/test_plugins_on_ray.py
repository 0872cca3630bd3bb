"""A step and a scorer from outside, on a real Ray inside a network namespace of the test's own."""

import json
from contextlib import closing

import pytest

from tests.jobs.network import Network
from tests.sounds import write_tune
from tests.videos import needs_ffmpeg

JOB = """
import json
from note_scorer import NoteScorer
from tone_step import Tones
import framebank, psutil
from framebank.jobs.searching.library import opened_library

framebank.extract("videos", "store", model="colour", steps=[Tones()], ray="local")
framebank.build_index("store")
scorer = NoteScorer()
scorer.weight = 0.8
with opened_library("store", "local") as library:
    (hits,) = library.ranker(scorers=[scorer]).search(["red la mi"], 3)
    actors = [child for child in psutil.Process().children(recursive=True) if "Holder" in "".join(child.cmdline())]
print(json.dumps([len(actors), [[hit.video, hit.score, hit.start, hit.end] for hit in hits]]))
"""


@needs_ffmpeg
def test_a_scorer_finds_the_records_that_a_step_made_on_ray_while_an_actor_holds_the_index(here):
    write_tune("videos/red.mkv", [("do", 0.5, 1.5)], 4, "red")
    write_tune("videos/yellow.mkv", [("la", 0, 0.5), ("la", 1, 2)], 4, "yellow")
    write_tune("videos/blue.mkv", [("la", 1, 3), ("mi", 3, 4)], 4, "blue")
    with closing(Network(2)) as network:
        actors, (yellow, red, blue) = json.loads(network.python(JOB))
    assert actors == 1
    # The cosines are 0.707, 1 and 0, and the notes sound for 1.5, 0 and 3 seconds.
    assert yellow == pytest.approx(["yellow", 0.707 + 0.4, 1, 2], abs=0.005)
    assert red[:2] == pytest.approx(["red", 1], abs=0.005)
    assert blue == pytest.approx(["blue", 0.8, 1, 3], abs=0.005)
