"""The schedules of simulation.py, for what people decide: columns, removals, shots and imports.

    python tests/pipeline/store/decision_simulation.py FIRST_SEED COUNT [--all-faults]

Each seed runs three schedules on one store. In each, one or two commands run at once, often beside a compaction or a
reader, and one that crashes is run again. The store must then be what a plain dict is after those commands, in one
order or the other.

The commands are the public functions, so it runs on the release of format 2 too. Only the workers are stood in for: a
video is a file that holds a number, and each of its rows is that number.
"""

import copy
import inspect
import itertools
import logging
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import simulation

import framebank
from framebank.jobs.runners import job
from framebank.pipeline.shots import tables
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.steps.step import Step
from framebank.pipeline.store.format import entries
from framebank.pipeline.store.format.entries import Entry, Kind, Rows
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Store

# Each video's id and number. The last two are another site's, and come only through its exports.
VIDEOS = {"a": ("a", 1), "b": ("b", 2), "c": ("c", 3), "their_a": ("a", 4), "their_e": ("e", 5)}
OURS, THEIRS = ["a", "b", "c"], ["their_a", "their_e"]
FIRST_COLUMNS = {video: {"label": f"{video}-0", "consent": "no" if video == "b" else "yes"} for video in VIDEOS}
SECOND_EXPORT = {"label": "{}-1", "consent": ""}
CAN_RESTORE = "restore" in inspect.signature(framebank.extract).parameters
# The second release has it in another module.
shots_digest = getattr(entries, "shots_digest", None) or tables.shots_digest


class Numbers(Step):
    spec = FeatureSpec("simulated", "", Sampling("frames", 1), shots=True)

    def load(self, device):
        raise NotImplementedError


class InlineScheduler:
    """Does each task in the thread of the job, so that the schedule decides when it writes."""

    def __init__(self, runner, tasks, report, record_failure, *_):
        self.setup, self.tasks, self.report, self.record_failure = runner.setup, tasks, report, record_failure

    def run(self, _):
        for task in self.tasks:
            self.report.to_extract += 1
            if task.error:
                self.report.add_failure(task, task.error)
                self.record_failure(task, task.error)
                continue
            rest = task
            if finding := getattr(task, "finding", None):  # the second release finds shots in a pass of their own
                self.write(task, finding.step_number)
                rest = task.after_finding([0.0, 2.0])
            for number in rest.missing:
                self.report.rows += self.write(rest, number)
            self.report.add_stored(task)

    def write(self, task, number):
        missing = task.missing[number]
        rows, state = rows_of(task.source.path, missing.shots), Content(task.source).state()
        entry = Entry(
            *(Kind.ROWS, missing.generation, task.identity, task.source.path, task.source.clip, state),
            *(shots_digest(missing.shots), 2.0, rows, 0, len(rows.start)),
        )
        simulation.write_shard(self.setup.folders[number], self.setup.steps[number].spec, [entry], self.setup.run)
        return len(rows.start)


def rows_of(path, shots):
    if shots is None:  # the detector, which finds no cut
        span = np.zeros(1), np.full(1, 2.0)
        if not hasattr(framebank, "Record"):  # the second release
            return Rows(np.full((1, 32), -1, np.float16), *span)
        from framebank.pipeline.store.format.records import RecordRows

        return RecordRows.of([b"[]\n"], *span, None)
    start, end, names = zip(*shots, strict=True)
    features = np.full((len(shots), 4), int(Path(path).read_text()), np.float16)
    return Rows(features, np.array(start, float), np.array(end, float), np.array(names, object))


def extract(sources, store, shots="auto", **options):
    return framebank.extract(sources, store, steps=[Numbers()], shots=shots, device="cpu", **options)


def write_manifest(path, files, lines):
    """`lines` has the cells of each video, all with the same headings."""
    rows = [["id", "path", *next(iter(lines.values()))]]
    rows += [[VIDEOS[video][0], file_of(files, video), *cells.values()] for video, cells in lines.items()]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def file_of(files, video):
    return files / ("ours" if video in OURS else "theirs") / f"{VIDEOS[video][0]}.mp4"


def second_cells(video):
    return {name: text.format(video) for name, text in SECOND_EXPORT.items()}


def write_template(store, root):
    """Our store, and the other site's exports from before and after a correction."""
    files, time.time_ns = root.parent / "files", itertools.count(10**17, 1 << 21).__next__
    for video, (_, number) in VIDEOS.items():
        file_of(files, video).parent.mkdir(parents=True, exist_ok=True)
        file_of(files, video).write_text(str(number))
    extract(write_manifest(files / "first.csv", files, {video: FIRST_COLUMNS[video] for video in OURS}), store)
    for version, cells in enumerate([FIRST_COLUMNS.get, second_cells]):
        extract(write_manifest(files / "theirs.csv", files, {video: cells(video) for video in THEIRS}), files / "site")
        framebank.export(files / "site", files / f"{version}.parquet", format="parquet")


class Expected:
    """What the store should hold. Each method is a command's effect."""

    def __init__(self):
        self.videos, self.removed = {}, set()
        for video in OURS:
            self.add(video)

    def add(self, video):
        name = VIDEOS[video][0]
        self.videos[video] = {"columns": dict(FIRST_COLUMNS[video]), "shots": [f"shot{name}_1"], "read": []}

    def has_id_of(self, video):
        return any(VIDEOS[other][0] == VIDEOS[video][0] for other in self.videos)

    def describe(self, video, cells):
        if video in self.videos and cells not in self.videos[video]["read"]:
            self.videos[video]["read"].append(cells)
            self.videos[video]["columns"] |= cells

    def cut(self, video, shots):
        if video in self.videos:
            self.videos[video]["shots"] = shots

    def remove(self, test):
        for video in [video for video, stored in self.videos.items() if test(VIDEOS[video][0], stored["columns"])]:
            del self.videos[video]
            self.removed.add(video)

    def restore(self, video):
        if video in self.videos:
            self.videos[video]["columns"] = dict(FIRST_COLUMNS[video])
        elif not self.has_id_of(video):
            self.removed.remove(video)
            self.add(video)

    def import_(self, version):
        for video in THEIRS:
            if video not in self.removed and not self.has_id_of(video):
                self.add(video)
            if version:
                self.describe(video, second_cells(video))

    def contents(self):
        return {
            VIDEOS[video][0]: (VIDEOS[video][1], {k: v for k, v in stored["columns"].items() if v}, stored["shots"])
            for video, stored in self.videos.items()
        }


def contents_of(path):
    store = framebank.open(path)
    (feature,) = Store(path).features
    videos = {video: feature[video] for video in feature.ids}
    return {
        video: (int(rows.features[0, 0]), store.metadata(video), rows.shots.tolist()) for video, rows in videos.items()
    }


class Command:
    """A call, its effect on `Expected`, and what it must not run beside, since the result would be either's."""

    def __init__(self, name, call, effect=lambda expected: None, excludes=()):
        self.__name__, self.call, self.effect, self.excludes = name, call, effect, set(excludes)

    def __call__(self):
        self.call()


class DecisionWorld(simulation.World):
    schedules = 3

    def begin(self):
        self.files, self.expected = self.root.parent / "files", Expected()
        self.lists = [(self.files / "first.csv", None), (self.files / "ours", None)]

    def check(self):
        present = {path for folder in simulation._listdir(self.store) for path in self.shards_in(folder)}
        if present != self.present:
            self.present = present
            self.history.append(None)

    def shards_in(self, folder):
        return [name for name in simulation._listdir(self.store / folder) if name.endswith(".h5")]

    def correct(self):
        video, column = self.random.choice(OURS), self.random.choice(["label", "consent"])
        text = f"{video}-{next(self.versions)}" if column == "label" else self.random.choice(["yes", "no"])
        cells = {column: self.random.choice([text, text, ""])}
        manifest = write_manifest(self.root / f"{next(self.versions)}.csv", self.files, {video: cells})
        os.utime(manifest, (1, 1))  # so that a line which repeats another is a replay, whatever the clock says
        effect = partial(Expected.describe, video=video, cells=cells)
        self.lists_to_come.append((manifest, effect))
        return Command("correct", lambda: extract(manifest, self.store), effect, [(video, column)])

    def replay(self):
        source, effect = self.random.choice(self.lists)
        # It is a first reading for a video that has been restored since.
        excludes = itertools.product(OURS, ["label", "consent"]) if effect else ()
        return Command("replay", lambda: extract(source, self.store), effect or (lambda _: None), excludes)

    def cut(self):
        video, names = self.random.choice(OURS), [f"s{next(self.versions)}" for _ in range(2)]
        table = self.root / f"{names[0]}.csv"
        table.write_text(f"video,shot,start,end\n{video},{names[0]},0,1\n{video},{names[1]},1,2\n")
        call = partial(extract, file_of(self.files, video), self.store, shots=table)
        return Command("cut", call, lambda expected: expected.cut(video, names), [(video, "shots")])

    def remove_id(self):
        name = VIDEOS[self.random.choice(sorted(self.expected.videos) or OURS)][0]
        call = partial(framebank.remove, self.store, [name])
        return Command("remove", call, lambda expected: expected.remove(lambda video, _: video == name), ["ids"])

    def remove_where(self):
        call = partial(framebank.remove, self.store, where="consent=no")
        return Command("remove", call, lambda e: e.remove(lambda _, cells: cells["consent"] == "no"), ["ids"])

    def restore(self):
        video = self.random.choice(sorted(self.expected.removed & set(OURS)) or OURS)
        call = partial(extract, self.files / "first.csv", self.store, ids=[video], restore=True)
        excludes = ["ids", (video, "label"), (video, "consent"), (video, "shots")]
        return Command("restore", call, lambda expected: expected.restore(video), excludes)

    def import_(self):
        version = self.random.randrange(2)

        def call():
            try:
                framebank.import_features(self.files / f"{version}.parquet", self.store, "simulated")
            except framebank.FramebankError as error:
                assert "remove it first" in str(error) or simulation._thread.actor.crashes, error

        return Command("import", call, lambda expected: expected.import_(version), ["ids"])

    def read(self):
        """At no moment may a video show the label of another."""
        store = framebank.open(self.store)
        (feature,) = store._store.features
        for name, rows in filter(None, feature.read(range(len(feature)))):
            owner = next(video for video, (_, number) in VIDEOS.items() if number == rows.features[0, 0])
            assert store.metadata(name).get("label", owner).startswith(owner), f"lost label: {owner} has another's"

    def run(self, tally):
        kinds = [self.correct, self.correct, self.replay, self.cut, self.remove_id, self.remove_where, self.import_]
        kinds += [self.restore] * CAN_RESTORE
        for _ in range(self.schedules):
            self.lists_to_come = []
            commands = [self.random.choice(kinds)() for _ in range(self.random.choice([1, 2, 2]))]
            commands = commands[: 1 if len(commands) > 1 and commands[0].excludes & commands[1].excludes else 2]
            beside = self.random.sample([self.compact, self.compact, self.read, self.verify], self.random.randrange(2))
            actors = self.interleave([*commands, *beside], tally, crash_chances=[0, 0.005, 0.02])
            crashed = [command for command, actor in zip(commands, actors, strict=False) if actor.crashes]
            for command in crashed:
                try:
                    command()
                except framebank.FramebankError as error:
                    raise AssertionError(f"unfinished {command.__name__}: {error}") from error
            self.compare(commands, crashed)
            self.lists += self.lists_to_come
        self.compact()
        self.compare([], [])
        self.verify()

    def compare(self, commands, crashed):
        found, outcomes = contents_of(self.store), []
        # A command that crashed may have had its effect both before and after the other.
        for order in (*itertools.permutations(commands), *([c, *commands, c] for c in crashed)):
            outcomes.append(expected := copy.deepcopy(self.expected))
            for command in order:
                command.effect(expected)
            if expected.contents() == found:
                self.expected = expected
                return
        wanted, names = outcomes[0].contents(), " and ".join(command.__name__ for command in commands)
        if found.keys() > wanted.keys():
            fault = "unfinished remove" if any(c.__name__ == "remove" for c in crashed) else "removed video is back"
        elif {name: video[0] for name, video in found.items()} != {name: video[0] for name, video in wanted.items()}:
            fault = "lost video"
        else:
            fault = "lost label" if any(found[name][1] != wanted[name][1] for name in found) else "lost shots"
        raise AssertionError(f"{fault}, after {names or 'compact'}: {found}, and not {wanted}")


def main(first_seed, count, *flags, world=DecisionWorld, template=write_template):
    logging.disable()
    job.Scheduler, job.Backlog = InlineScheduler, lambda tasks: tasks
    job.Job._runner = lambda _, setup, device: SimpleNamespace(name="inline", setup=setup, close=lambda: None)
    simulation.main(int(first_seed), int(count), world, template, "--all-faults" in flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
