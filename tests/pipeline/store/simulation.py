"""Runs real store operations against one another, switching or crashing at any file operation.

    python tests/pipeline/store/simulation.py FIRST_SEED COUNT

Each operation has a thread, and only one thread runs at a time. An audit hook stops it before every open, listing,
rename and deletion, so a seed decides the whole schedule. The oracle reads shards with h5py alone, and remembers every
entry that was ever committed. It uses only calls that the first release has too, so it can be run on that code.

In two worlds of three, a feature has a catalogue from its first or second shard on, which a reader sometimes tears.
"""

import functools
import io
import itertools
import os
import random
import secrets
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np

import framebank
from framebank import FramebankError
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows, digest
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.upkeep import compaction

VIDEOS = "abcd"
ROWS, WIDTH = 3, 4
SPEC = FeatureSpec("simulated", "", Sampling("fps", 1.0), imported=True)
FILE_EVENTS = {"open", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.mkdir"}
# The first release has none.
HEADER_CACHE = sys.modules.get("framebank.pipeline.store.format.header_cache")
# Earlier releases have it in another module.
write_shard = getattr(compaction, "write_shard", None) or sys.modules[compaction.encode_shard.__module__].write_shard
_thread = threading.local()
_listdir, _hdf5_file = os.listdir, h5py.File


class Crash(BaseException):
    """The process is gone: this and every later file operation of its thread does not happen."""


class Actor:
    def __init__(self, world, operation):
        self.world, self.name = world, operation.__name__
        self.is_done = self.crashes = False
        self.error = None
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=(operation,), daemon=True).start()

    def step(self):
        self._go.release()
        self._stopped.acquire()

    def pause(self):
        if not self.crashes:
            self._stopped.release()
            self._go.acquire()
        if self.crashes:
            raise Crash

    def _run(self, operation):
        self._go.acquire()
        _thread.actor = self
        try:
            operation()
        except Crash:
            pass
        except Exception:
            self.error = None if self.crashes else traceback.format_exc()
        self.is_done = True
        self._stopped.release()


def actor_touching(path):
    actor = getattr(_thread, "actor", None)
    is_in_store = actor and isinstance(path, str | Path) and str(path).startswith(str(actor.world.store))
    return actor if is_in_store else None


def before_file_operation(event, arguments):
    if event in FILE_EVENTS and (actor := actor_touching(arguments[0])):
        actor.pause()


def slow_listing(path):
    """Like readdir, it may or may not show a file that comes or goes while it runs."""
    if not (actor := actor_touching(path)):
        return _listdir(path)
    before, after = set(_listdir(path)), set(_listdir(path))
    return sorted(before & after) + [name for name in sorted(before ^ after) if actor.world.random.random() < 0.3]


class ParsedDataset:
    def __init__(self, dataset):
        self._values, self.shape, offset = dataset[()], dataset.shape, dataset.id.get_offset()
        self.id = SimpleNamespace(get_offset=lambda: offset)

    def __getitem__(self, key):
        return self._values[key].copy()


class ParsedFile(dict, AbstractContextManager):
    def __exit__(self, *_):
        pass


@functools.lru_cache(100)
def parsed_file(data):
    with _hdf5_file(io.BytesIO(data), "r") as file:
        parsed = ParsedFile({name: ParsedDataset(dataset) for name, dataset in file.items()})
        parsed.attrs = dict(file.attrs)
    return parsed


def hdf5_file(file, mode, **_):
    """Reads the bytes anew each time, but parses equal bytes once: HDF5 would take nearly all of the time."""
    if mode != "r":
        return _hdf5_file(file, mode)
    return parsed_file(file.read_bytes() if isinstance(file, Path) else file.read())


class World:
    """Every row of a video holds one number, its version, which no other write uses."""

    schedules = 1
    """How many it runs, one after the other."""

    def __init__(self, seed, root, template):
        self.random, self.root = random.Random(seed), root
        names, clock = random.Random(-seed), itertools.count(10**18, 1 << 21)
        secrets.token_hex, secrets.randbelow = (lambda size: names.randbytes(size).hex()), names.randrange
        time.time_ns = clock.__next__
        # From shards that hold two videos to one that holds them all.
        compaction.SHARD_BYTES = self.random.choice([1000, 1500, 2000, 100_000])
        if HEADER_CACHE:
            HEADER_CACHE.FEWEST_SHARDS = (1, 2, 16)[seed % 3]
        self.tears_catalogues = seed % 2
        self.versions = itertools.count(100)
        self.store = self.new_store(template)
        self.history = []
        self.present = None
        self.begin()
        self.check()

    def begin(self):
        self.folder = Store(self.store).path / SPEC.name
        self.shards = {}
        self.removable = set(VIDEOS)
        self.reader = Store(self.store)

    def new_store(self, template):
        return shutil.copytree(template, self.root / "store")

    def names_in_folder(self):
        return _listdir(self.folder)

    def commit(self):
        """What an extraction does: a long video in parts, some of them twice, and then its merge."""
        store, run = Store(self.store), f"2026-{secrets.token_hex(3)}"
        feature, generation = store.feature(), store.new_generation()
        spans = self.random.choice([[(0, 3)], [(0, 1), (1, 3)], [(1, 3), (0, 2)], [(0, 1), (0, 3)], [(0, 3), (0, 3)]])
        for part in parts(self.random.choice(VIDEOS + "g"), next(self.versions), generation, spans, self.root):
            write_shard(self.folder, SPEC, [part], run)
        compaction.tidy(feature, run, others_too=True)

    def import_(self):
        videos = self.random.sample(VIDEOS + "h", 2)
        (self.root / "in").mkdir(exist_ok=True)
        for video in videos:
            np.save(self.root / "in" / f"{video}.npy", np.full((ROWS, WIDTH), next(self.versions), np.float16))
        framebank.import_features(self.root / "in", self.store, "simulated", fps=1, ids=videos)

    def remove(self):
        self.removable.remove(video := self.random.choice(sorted(self.removable)))
        framebank.remove(self.store, [video])

    def compact(self):
        framebank.compact(self.store)

    def read(self):
        """Each video must be seen once, as it was at some moment of the read."""
        began = len(self.history) - 1
        seen = versions_in(Store(self.store))
        for video in VIDEOS + "gh":
            assert seen.get(video) in [state.get(video) for state in self.history[began:]], f"{video} read as {seen}"
        catalogues = self.folder.parent / "derived" / "catalogues" / SPEC.name
        for name in catalogues.names() if HEADER_CACHE and self.tears_catalogues else ():
            with suppress(FileNotFoundError, FramebankError):
                (catalogues / name).publish((catalogues / name).read_bytes()[:-50])

    def verify(self):
        assert framebank.verify(self.store).problems == []

    def check(self):
        """The store must show, once each, just the videos that all entries ever committed call for."""
        present = {name for name in self.names_in_folder() if name.endswith(".h5")}
        if present != self.present:
            self.present = present
            self.shards |= {name: parsed(self.folder / name) for name in present - self.shards.keys()}
            self.history.append(newest_complete(itertools.chain(*self.shards.values())))
            self.reader.refresh()
            assert (seen := versions_in(self.reader)) == self.history[-1], f"lost rows: {seen}, {self.history[-1]}"

    def interleave(self, operations, tally, crash_chances):
        choose, actors = self.random.choice, [Actor(self, operation) for operation in operations]
        tally.update(actor.name for actor in actors)
        longest_turn, crash_chance, steps_left = choose([1, 5, 15, 30]), choose(crash_chances), 0
        actor, states = choose(actors), 0
        while running := [actor for actor in actors if not actor.is_done]:
            # Races lie just after a shard has come or gone, so that is where a turn most often ends.
            if len(self.history) > states and self.random.random() < 0.6:
                steps_left = 0
            if actor.is_done or not steps_left:
                actor = choose([other for other in running if other is not actor] or running)
                steps_left = choose([self.random.randint(1, longest_turn), self.random.randint(1, 40)])
            actor.crashes, steps_left, states = self.random.random() < crash_chance, steps_left - 1, len(self.history)
            actor.step()
            tally.update(steps=1, crashes=actor.crashes)
            assert not actor.error, f"{actor.name}: {actor.error}"
            self.check()
        return actors

    def run(self, tally):
        choose, operations = self.random.choice, [self.commit, self.import_, self.remove, self.read, self.verify]
        others = [choose([self.compact] * 3 + operations) for _ in range(choose([1, 2]))]
        self.interleave([choose([self.compact] * 3 + operations), *others], tally, crash_chances=[0, 0, 0.01, 0.03])
        self.read()
        self.verify()
        self.compact()
        self.check()
        copies = Counter(row[:3] for name in self.present for row in self.shards[name] if row[2] is not None)
        # Only parts that overlap without one containing the other may hold a row twice.
        assert all(count == 1 or row == 1 for (_, _, row), count in copies.items()), "a copy outlived compaction"


def parts(video, version, generation, spans, root):
    times = np.arange(ROWS + 1.0)
    rows = Rows(np.full((ROWS, WIDTH), version, np.float16), times[:-1], times[1:])
    # As an import would name it, so that commits and imports compete for the same videos.
    identity, source = Identity(video, digest(f"imported\0{video}"), 1), str(root / "in" / f"{video}.npy")
    entry = Entry(Kind.ROWS, generation, identity, source, total_rows=ROWS)
    return [replace(entry, rows=rows.take(slice(first, stop)), first_row=first) for first, stop in spans]


def write_template(store, root):
    """A shard for each video, and a second version of the first."""
    folder = Store(store, create=True).claim(Label(SPEC)).folder
    for version, video in enumerate(VIDEOS + VIDEOS[0], 1):
        write_shard(folder, SPEC, parts(video, version, version, [(0, ROWS)], root), f"2025-{version}")


def parsed(path):
    """(video, generation, row, version) for each row of a shard; a removal has neither row nor version."""
    file, found = parsed_file(path.read_bytes()), []
    features = file["features"][()]
    for entry, video in zip(file["entries"][()], map(bytes.decode, file["ids"][()]), strict=True):
        generation, rows = int(entry["generation"]), features[entry["offset"] : entry["offset"] + entry["count"]]
        found += [(video, generation, number, float(row[0])) for number, row in enumerate(rows, entry["first_row"])]
        found += [(video, generation, None, None)] * int(entry["kind"] == Kind.REMOVED)
    return found


def newest_complete(rows):
    generations = {}
    for video, generation, number, version in rows:
        generations.setdefault((generation, video), {})[number] = version
    complete = {video: rows for (_, video), rows in sorted(generations.items()) if len(rows) == ROWS or None in rows}
    return {video: rows[0] for video, rows in complete.items() if None not in rows}


def versions_in(store):
    videos = [(video, rows) for feature in store.features for block in feature.blocks() for video, _, rows in block]
    assert len(videos) == len(dict(videos)), "a video was read twice"
    for video, rows in videos:
        assert rows.start.tolist() == [0, 1, 2] and len(np.unique(rows.features)) == 1, f"{video} has mixed rows"
    return {video: float(rows.features[0, 0]) for video, rows in videos}


def main(first_seed, count, world=World, write_template=write_template, goes_on=False):
    sys.addaudithook(before_file_operation)
    os.listdir, os.fsync, h5py.File = slow_listing, lambda _: None, hdf5_file
    # Before Python 3.12 all objects share one lock for a cached property, which the processes simulated here do not.
    functools.cached_property.lock = property(lambda _: nullcontext(), lambda *_: None)
    tally = Counter()
    if HEADER_CACHE:
        header = HEADER_CACHE.Header
        HEADER_CACHE.Header = lambda *values: tally.update(catalogued_shards=1) or header(*values)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        root, template = Path(scratch, "world"), Path(scratch, "template")
        write_template(template, root)
        for seed in range(first_seed, first_seed + count):
            try:
                world(seed, root, template).run(tally)
            except AssertionError as error:
                print(f"seed {seed}: {error}", file=sys.stderr)
                tally.update(faults=1)
                if not goes_on:
                    sys.exit(1)
            shutil.rmtree(root)
    print(f"{(count - tally['faults']) * world.schedules} schedules passed: {dict(tally)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
