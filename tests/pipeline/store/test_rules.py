"""The store against a plain model of it, under any order of add, change, move, remove, crash and rerun."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.store.catalogue import Catalogue
from framebank.pipeline.store.format.entries import ENTRY, Kind
from framebank.pipeline.store.store import Store
from tests.videos import numbers_in, write_video

NAMES = st.sampled_from(["a.mp4", "a.mkv", "b.mp4", "sub/a.mp4"])
PICK = st.integers(0, 9)


class Collection(RuleBasedStateMachine):
    """A video's content is the number on its first frame, and no two have had the same."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.store, self.folder = self.root / "store", self.root / "videos"
        self.numbers = itertools.count(100, 100)
        self.files = {}  # path -> content
        self.stored = {}  # id -> content
        self.removed = []  # (path, content)

    def teardown(self):
        shutil.rmtree(self.root)

    def read(self):
        features = Store(self.store, create=True).features
        rows = {video: numbers_in(feature[video].features) for feature in features for video in feature.ids}
        assert all(found == [found[0], found[0] + 10, found[0] + 20] for found in rows.values())
        assert sum(map(len, features)) == len(rows)
        return {video: found[0] - 5 for video, found in rows.items()}

    @rule(name=NAMES)
    def add_or_change(self, name):
        self.files[self.folder / name] = number = next(self.numbers)
        os.utime(write_video(self.folder / name, first=number), (number, number))

    @precondition(lambda self: self.files)
    @rule(pick=PICK)
    def rename(self, pick):
        path = sorted(self.files)[pick % len(self.files)]
        self.files[path.rename(path.with_stem(str(next(self.numbers))))] = self.files.pop(path)

    @precondition(lambda self: self.files)
    @rule()
    def move_all(self):
        moved = self.folder.rename(self.root / str(next(self.numbers)))
        self.files = {moved / path.relative_to(self.folder): number for path, number in self.files.items()}
        self.folder = moved

    @precondition(lambda self: self.stored)
    @rule(pick=PICK)
    def remove(self, pick):
        video = sorted(self.stored)[pick % len(self.stored)]
        feature = Store(self.store).feature()
        framebank.remove(self.store, [video])
        self.removed.append((Path(feature.location(feature.number_of(video)).source), self.stored.pop(video)))

    @precondition(lambda self: self.stored)
    @rule(lose_deletions=st.booleans())
    def compact(self, lose_deletions):
        with mock.patch.object(Path, "unlink", (lambda *_, **__: None) if lose_deletions else Path.unlink):
            framebank.compact(self.store)

    @precondition(lambda self: self.files)
    @rule(writes_until_crash=st.none() | st.integers(0, 3))
    def extract(self, writes_until_crash):
        sources = {}
        for feature in Store(self.store, create=True).features:
            sources = {video: Path(feature.location(feature.number_of(video)).source) for video in feature.ids}
        writes, rename = itertools.count(), os.replace

        def crashing_rename(source, target):
            if writes_until_crash is not None and str(target).endswith(".h5") and next(writes) >= writes_until_crash:
                raise OSError("crash")
            rename(source, target)

        try:
            with mock.patch.object(os, "replace", crashing_rename):
                report = framebank.extract(self.folder, self.store, model="number", commit_seconds=0.004)
        except FramebankError as error:
            assert "crash" in str(error)
            report = None
        before, self.stored = self.stored, self.read()
        # An id keeps its content, unless the file at its own path has changed.
        for video, number in before.items():
            assert self.stored[video] in (number, self.files.get(sources[video]))
        assert len(set(self.stored.values())) == len(self.stored)
        removed_paths, removed = {path for path, _ in self.removed}, {number for _, number in self.removed}
        wanted = {number for path, number in self.files.items() if path not in removed_paths} - removed
        assert removed.isdisjoint(self.stored.values())
        if report:
            assert wanted <= set(self.stored.values())
            replaced = {number for video, number in before.items() if self.stored[video] != number}
            assert report.extracted == len(wanted - (set(before.values()) - replaced))

    @invariant()
    def the_store_is_sound_and_as_expected(self):
        assert self.read() == self.stored
        assert not self.store.exists() or framebank.verify(self.store).problems == []


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_any_history_leaves_each_video_once():
    run_state_machine_as_test(Collection, settings=settings(max_examples=30, stateful_step_count=20))


PARTS = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(0, 3), st.integers(1, 4))


@given(st.lists(PARTS, max_size=16))
@settings(max_examples=300)
def test_the_highest_whole_generation_wins(chunks):
    """Generation 3 is a removal; the others have four rows."""
    entries = np.zeros(len(chunks), ENTRY)
    covered = {}
    for entry, (origin, generation, first, count) in zip(entries, chunks, strict=True):
        rows = range(0) if generation == 3 else range(first, min(first + count, 4))
        entry["kind"], entry["total_rows"] = (Kind.REMOVED, 0) if generation == 3 else (Kind.ROWS, 4)
        entry["origin"], entry["id_digest"], entry["generation"] = origin, origin, generation
        entry["first_row"], entry["count"] = rows.start, len(rows)
        covered.setdefault((origin, generation), set()).update(rows)
    newest = {origin: age for (origin, age), rows in sorted(covered.items()) if age == 3 or len(rows) == 4}
    expected = {origin: generation for origin, generation in newest.items() if generation != 3}
    for kept in (entries, entries[Catalogue(entries).needed()]):
        catalogue = Catalogue(kept)
        assert dict(zip(catalogue.origins, kept["generation"][catalogue.first_entries], strict=True)) == expected
