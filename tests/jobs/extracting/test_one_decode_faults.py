"""`extract --shots auto` in real processes that are killed. A long video's pieces find its shots, and others embed."""

import os
import signal

import numpy as np
import pytest

import framebank
from framebank.pipeline.store.store import Store
from tests.jobs.extracting.test_one_decode import contents, in_turn, write_pans
from tests.jobs.watching import BRISK, wait_until, workers_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process", "here")]


def rows_in(is_embedding):
    features = Store("store", create=True).all_features
    return sum(int(feature.entries["count"].sum()) for feature in features if feature.spec.shots == is_embedding)


def test_workers_are_killed_as_they_scan_and_as_they_embed_and_then_the_job(command, monkeypatch):
    write_pans("videos/a.mp4", [3.3, 9], 30)
    write_pans("videos/long.mp4", np.arange(7.4, 260, 7.4), 260, rate=3)
    arguments = "extract", "videos", "--shots", "auto", "--workers", 1, *BRISK
    process = command.start(*arguments, env={"SECONDS_PER_ROW": "0.05"})
    for has_come_far in (lambda: rows_in(False), lambda: rows_in(True) > 50):
        wait_until(has_come_far, process)
        (worker,) = workers_of(process)
        worker.kill()
    killed_at = rows_in(True)
    wait_until(lambda: workers_of(process) not in ([], [worker]) and rows_in(True) > killed_at + 10, process)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.communicate()[1].count("a worker died") == 2

    monkeypatch.setenv("SECONDS_PER_ROW", "0")
    report, expected = framebank.extract("videos", "store", shots="auto"), in_turn("videos", model="waiting")
    assert contents("store") == expected
    assert report.shots_found == 0 and 0 < report.rows < sum(len(start) for _, start, _ in expected.values()) - 50
