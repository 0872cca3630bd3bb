"""Thirty seeded days at two sites, by the command line alone, against plain dicts.

From the tenth day on, site B is merged into site A. A consumer imports nothing but each day's exports of A. A video
shows its frames' numbers, so each row says which file it was made from.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import framebank
from framebank.cli import app
from tests.videos import numbers_in, write_video

MERGE_DAY, NEW_MODEL_DAY, MOVE_DAY, PREFIX = 10, 15, 20, "site-b/"
HEADINGS = ("rights", "views")
# The command, killed with all its workers just before its nth file would appear.
KILLED = """
import itertools, os, signal, sys
from framebank.cli import main

renames, last = itertools.count(1), int(sys.argv.pop(1))
sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == last and os.killpg(0, signal.SIGKILL))
main()
"""


@dataclass(frozen=True)
class Video:
    path: Path
    first_frame: int
    columns: dict


class Site:
    def __init__(self, name):
        self.name, self.store, self.disk = name, f"store-{name}", Path(f"disk-{name}").absolute()
        self.videos, self.removed, self.manifests, self.arrived = {}, {}, [], {}


class Life:
    def __init__(self, seed, capsys):
        self.random, self.capsys = random.Random(seed), capsys
        self.a, self.b = Site("a"), Site("b")
        self.copied, self.models, self.cursors, self.exports = {}, ["number"], {}, []
        self.files = self.kills = 0

    def run(self, *words, kill_chance=0.03):
        """Run a command as a scheduler would, which tries again after a kill, and sometimes after a success."""
        words = [*map(str, words), "--json"]
        if self.random.random() < kill_chance:
            command = [sys.executable, "-c", KILLED, str(self.random.randint(1, 4)), *words]
            ended = subprocess.run(command, capture_output=True, start_new_session=True)
            assert ended.returncode in (0, -signal.SIGKILL), ended.stderr
            self.kills += bool(ended.returncode)
        outcome = self.call(words)
        if words[0] != "export" and "--restore" not in words and self.random.random() < 0.15:
            assert self.call(words)["changed"] is False, words
        return outcome

    def call(self, words):
        self.capsys.readouterr()
        status = app(words, standalone_mode=False)
        printed = self.capsys.readouterr()
        assert not status, (words, printed)
        return json.loads(printed.out)

    def new_file(self, site, name):
        self.files += 1
        return write_video(site.disk / f"{name}-{self.files}.mp4", 4, rate=2, first=4 * self.files), 4 * self.files

    def table(self, headings, lines):
        self.files += 1
        path = Path(f"table-{self.files}.csv")
        path.write_text("".join(",".join(map(str, line)) + "\n" for line in [headings, *lines]))
        return path

    def own(self, site):
        """The site's own videos, but for the first, which stays as a witness of its disk."""
        return [name for name in site.videos if not name.startswith(PREFIX) and name != "cam1"]

    def arrive(self, site, day):
        lines = []
        for _ in range(self.random.choice([0, 1, 2, 3]) if day else 4):
            name = f"cam{len(site.arrived) + len(lines) + 1}"  # both sites use these
            cells = {"rights": "ok", "views": self.random.choice(["5", "50", "007", "12.50", ""])}
            site.videos[name] = video = Video(*self.new_file(site, name), cells)
            lines.append([name, video.path, *cells.values()])
        site.manifests.append(manifest := self.table(["id", "path", *HEADINGS], lines))
        site.arrived |= {line[0]: (manifest, site.videos[line[0]].columns) for line in lines}
        models = [word for model in self.models for word in ("--model", model)]
        outcome = self.run("extract", manifest, "--store", site.store, *models)
        assert set(outcome["added"]) <= {line[0] for line in lines}

    def correct(self, site):
        headings = self.random.choice([["rights"], ["views"], ["note"], ["rights", "note"]])
        names = self.random.sample(sorted(site.videos), min(2, len(site.videos)))
        lines = [[name, *(self.random.choice(["", "revoked", "ok", "9"]) for _ in headings)] for name in names]
        self.run("metadata", self.table(["id", *headings], lines), "--store", site.store)
        for name, *cells in lines:
            before = site.videos[name].columns
            changes = {h: cell for h, cell in zip(headings, cells, strict=True) if before.get(h, "") != cell}
            site.videos[name] = replace(site.videos[name], columns=before | changes)
            if site is self.b and name in self.copied and (merged := self.a.videos.get(PREFIX + name)):
                self.a.videos[PREFIX + name] = replace(merged, columns=merged.columns | changes)

    def take_down(self, site):
        name = self.random.choice(sorted(site.videos.keys() - {"cam1", PREFIX + "cam1"}))
        self.run("remove", name, "--store", site.store)
        site.removed[name] = site.videos.pop(name)

    def restore(self, site):
        if names := sorted(name for name in site.removed if site is self.a and not name.startswith(PREFIX)):
            video = site.removed.pop(name := self.random.choice(names))
            manifest, cells = site.arrived[name]
            self.run("extract", manifest, "--store", site.store, "--restore", "--ids", self.table(["id"], [[name]]))
            site.videos[name] = replace(video, columns=cells)

    def delete_file(self, site):
        # Site A reads the files of B, so the model would have to know who has noticed first.
        site.videos.pop(name := self.random.choice(self.own(site))).path.unlink()
        if site is self.b:
            self.a.videos.pop(PREFIX + name, None)
        assert name in [line["id"] for line in self.call(["list", "--store", site.store, "--missing", "--json"])]
        self.run("remove", "--missing", "--store", site.store)

    def new_cut(self, site):
        name = self.random.choice(self.own(site))
        path, first_frame = self.new_file(site, name)
        self.run("extract", self.table(["id", "path"], [[name, path]]), "--store", site.store, "--replace")
        site.videos[name] = replace(site.videos[name], path=path, first_frame=first_frame)

    def replay(self, site):
        """An old manifest may name files that have been replaced or moved, which fail and change nothing."""
        self.capsys.readouterr()
        assert app(
            ["extract", str(self.random.choice(site.manifests)), "--store", site.store], standalone_mode=False
        ) in (0, 3)

    def compact(self, site):
        self.run("compact", "--store", site.store)

    def move(self, site):
        old, site.disk = site.disk, Path(f"new-disk-{site.name}").absolute()
        shutil.copytree(old, site.disk, copy_function=shutil.copy)
        self.run("relocate", old, site.disk, "--store", site.store, kill_chance=1)
        shutil.rmtree(old)
        for videos in (site.videos, site.removed):
            moved = {name: video for name, video in videos.items() if video.path.parent == old}
            videos |= {name: replace(video, path=site.disk / video.path.name) for name, video in moved.items()}

    def merge(self, day):
        self.run("copy", "--store", self.b.store, "--to", self.a.store, "--prefix", PREFIX, kill_chance=0.2)
        for name in self.copied.keys() - self.b.videos.keys():
            self.a.videos.pop(PREFIX + name, None)
        for name, video in self.b.videos.items():
            if name not in self.copied:
                self.a.videos[PREFIX + name] = video
            elif merged := self.a.videos.get(PREFIX + name):
                self.a.videos[PREFIX + name] = replace(video, columns=merged.columns)
        self.copied = dict(self.b.videos)

    def hand_over(self, day):
        for model in self.models:
            out, since = f"{model}-{day}.parquet", self.cursors.get(model, "1970-01-01")
            words = ["--store", self.a.store, "--model", model, "--since", since, "--out", out]
            self.cursors[model] = self.run("export", *words)["run"]
            self.run("import", out, "--store", "consumer")
            self.exports.append(out)
        if self.random.random() < 0.3:
            self.run("import", self.random.choice(self.exports), "--store", "consumer")

    def live(self, day):
        if day == NEW_MODEL_DAY:
            self.models.append("colour")
            self.run("extract", "--store", self.b.store, "--model", "colour", kill_chance=1)
        for site in (self.b, self.a):
            if site is self.a and day >= MERGE_DAY:
                self.merge(day)
            if site is self.a and day == NEW_MODEL_DAY:
                self.run("extract", "--store", site.store, "--model", "colour")
            if site is self.a and day == MOVE_DAY:
                self.move(site)
            self.arrive(site, day)
            events = [self.correct] * 3 + [self.replay, self.restore, self.compact]
            events += [self.take_down, self.delete_file, self.new_cut] * (len(self.own(site)) > 3)
            for event in self.random.sample(events, 2):
                event(site)
        self.hand_over(day)

    def check(self, day):
        for site in (self.b, self.a):
            listed = self.call(["list", "--store", site.store, "--json"])
            assert {line["id"]: line["path"] for line in listed} == {n: str(v.path) for n, v in site.videos.items()}
            assert all(len(line["features"]) == len(self.models) for line in listed), day
            assert contents_of(site.store, "number", numbers_in) == expected_of(site), (day, site.name)
        for model in self.models:
            assert contents_of("consumer", model) == contents_of(self.a.store, model), (day, model)


def contents_of(path, model, read=lambda rows: rows.tolist()):
    store = framebank.open(path)
    feature = store.feature(model)
    return {video: (read(feature[video].features), store.metadata(video)) for video in feature}


def expected_of(site):
    """At one row a second, the rows are of the second and the fourth frame."""
    return {
        name: ([video.first_frame + 1, video.first_frame + 3], {k: cell for k, cell in video.columns.items() if cell})
        for name, video in site.videos.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("FRAMEBANK_LIVES", "1"))))
def test_a_consumer_of_daily_exports_has_what_the_merged_store_has(seed, here, in_process, capsys):
    life = Life(seed, capsys)
    for day in range(30):
        life.live(day)
        life.check(day)
    assert life.kills >= 5
    assert any(name.startswith(PREFIX) for name in life.a.videos)
    assert all(framebank.verify(store).problems == [] for store in (life.a.store, life.b.store, "consumer"))
