"""After a kill or a full disk at any write of an output of several files, the same call goes on."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import av
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.heads.training import trainer
from framebank.jobs import demo
from tests.heads.world import captioned
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here")


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))


def left_by_kills(call, folder):
    """Make the call, and yield with `folder` as a kill before each of its renames and deletions would leave it."""
    copies, states = [], set()

    def watched(function):
        def copy_first(path, *arguments, **options):
            if os.path.abspath(path).startswith(os.path.abspath(folder)) and os.path.lexists(path):
                # A temporary name differs each time, and what it is about to replace does not.
                state = function, *map(str, arguments), *(name for name in names_in(folder) if "tfevents" not in name)
                if (state := tuple(part for part in state if ".partial" not in str(part))) not in states:
                    states.add(state)
                    copies.append(shutil.copytree(folder, f"killed-{len(copies)}"))
            return function(path, *arguments, **options)

        return copy_first

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        call()
    assert len(copies) > 2
    for copy in copies:
        shutil.rmtree(folder)
        os.rename(copy, folder)
        yield


def left_by_full_disks(call, folder):
    """Yield after the call has failed at each of its renames in turn, until it gets through."""
    replace = os.replace
    start = shutil.copytree(folder, "start") if os.path.exists(folder) else None
    for failing in itertools.count():
        count = itertools.count()

        def replace_or_fail(source, target, count=count, failing=failing):
            if os.path.abspath(target).startswith(os.path.abspath(folder)) and next(count) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(source, target)

        shutil.rmtree(folder, ignore_errors=True)
        if start:
            shutil.copytree(start, folder)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", replace_or_fail)
            try:
                call()
            except FramebankError as error:
                assert "No space left" in str(error)
            else:
                assert failing > 1
                return
        yield


either_end = pytest.mark.parametrize("interrupted", [left_by_kills, left_by_full_disks])


@pytest.fixture
def train(here, monkeypatch):
    captioned("store", here / "train.csv", count=8)
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    # Drawing is most of a small training's time.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, format: path.write_text(format))

    def train(out, kind="laff", seed=0, overwrite=False, **settings):
        options = {"model": "words", "epochs": 1, "seed": seed, "settings": settings, "overwrite": overwrite}
        framebank.train(kind, "store", "train.csv", out, **options)
        return Path(out, "head.safetensors").read_bytes()

    return train


@pytest.mark.slow
@either_end
@pytest.mark.parametrize("before", ["nothing", "a head", "an unfinished training"])
def test_a_training_goes_on_to_the_same_head(train, monkeypatch, interrupted, before):
    expected = train("whole")
    if before == "a head":
        assert train("head", seed=1) != expected
    elif before == "an unfinished training":
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("framebank.jobs.training.train.write_head", lambda *_: 1 / 0)
            train("head", seed=1)

    def call():
        return train("head", overwrite=before != "nothing")

    for _ in interrupted(call, "head"):
        assert call() == expected
        assert set(os.listdir("head")) == set(os.listdir("whole"))


@pytest.mark.slow
def test_another_training_does_not_resume_the_teacher_of_the_last(train):
    options = {"kind": "teachclip", "teachers": "xclip", "lr": 0.01}
    train("head", seed=1, **options)
    assert not list(Path("head").rglob("state.pt"))
    assert train("head", overwrite=True, **options) == train("whole", **options)


@pytest.mark.slow
@either_end
@pytest.mark.usefixtures("in_process")
def test_clips_are_finished(interrupted):
    write_colours("videos/a.mp4", "red", "blue", "blue", "red", "red")
    framebank.extract("videos", "store", model="colour")

    def call():
        return framebank.locate("red", "store", min_score=0.9, clips="out/clips", plot="out/plot.svg")

    for _ in interrupted(call, "out"):
        hits = call()
        clips = sorted(Path("out/clips").glob("[!.]*"))
        assert len(clips) == len(hits) == 2
        for path, hit in zip(clips, hits, strict=True):
            with av.open(path) as clip:
                assert clip.duration / av.time_base == pytest.approx(hit.end - hit.start, abs=0.2)


@pytest.mark.slow
@either_end
def test_the_demo_draws_again_what_it_had_not_finished(monkeypatch, interrupted):
    def frame_counts(folder, *_, **__):
        for path in sorted(Path(folder).glob("[!.]*")):
            with av.open(path) as clip:
                counts.append(len(list(clip.decode())))
        raise StopIteration

    def call():
        counts.clear()
        with pytest.raises(StopIteration):
            demo.run_demo(None, "store", ())

    counts = []
    monkeypatch.setattr(demo, "extract", frame_counts)
    monkeypatch.setattr(demo, "CLIP_FPS", 2)
    for _ in interrupted(call, "demo-videos"):
        call()
        assert counts == [8] * 4
