"""The schedules of simulation.py, for daily upkeep: `metadata`, `remove` of shots, `--replace`, `relocate`, `copy`,
`export --since`, its import and `list`.

    python tests/pipeline/store/upkeep_simulation.py FIRST_SEED COUNT [--all-faults]

A site is merged into a hub, whose exports a consumer imports. One or two commands change the site, while others copy,
export, list or compact; one that crashes is run again. The site must then be what a plain dict is after those commands.
After one more copy and one more export, so must the hub and the consumer, whatever the earlier ones saw.
"""

import copy
import itertools
import sys
import time
from functools import partial

import decision_simulation
import simulation
from decision_simulation import Command, extract, write_manifest

import framebank
from framebank.pipeline.store.store import Store

VIDEOS = {"a": 1, "b": 2, "c": 3}
DISKS = ("ours", "moved")
PREFIX = "site/"


def write_template(stores, root):
    """The site, with three shots of each video, whose files are on two disks."""
    files, time.time_ns = root.parent / "files", itertools.count(10**17, 1 << 21).__next__
    for disk, (video, number) in itertools.product(DISKS, VIDEOS.items()):
        (files / disk).mkdir(parents=True, exist_ok=True)
        (files / disk / f"{video}.mp4").write_text(str(number))
    shots = (f"{video},{video}{n},{n / 2},{n / 2 + 0.5}\n" for video in VIDEOS for n in range(3))
    (files / "shots.csv").write_text("video,shot,start,end\n" + "".join(shots))
    manifest = write_manifest(files / "first.csv", files, {video: {"label": video} for video in VIDEOS})
    extract(manifest, stores / "site", shots=files / "shots.csv")
    framebank.copy(stores / "site", stores / "hub", prefix=PREFIX)
    exported = framebank.export(stores / "hub", files / "first.parquet", since="1970-01-01")
    framebank.import_features(files / "first.parquet", stores / "consumer")
    (files / "first-run").write_text(exported.run)


def contents_of(path, prefix=""):
    """By video: the number in its rows, its path, its columns, and each shot's columns."""
    (feature,) = Store(path).features
    shots = list(framebank.list_videos(path, shots=True))
    return {
        line["id"].removeprefix(prefix): {
            "number": int(feature[line["id"]].features[0, 0]),
            "path": line["path"],
            "columns": line["metadata"],
            "shots": {
                s["id"].removeprefix(prefix): s["metadata"].get("take") for s in shots if s["video"] == line["id"]
            },
        }
        for line in framebank.list_videos(path)
    }


class UpkeepWorld(simulation.World):
    schedules = 3

    def begin(self):
        self.files = self.root.parent / "files"
        self.site, self.hub, self.consumer = (self.store / name for name in ("site", "hub", "consumer"))
        self.cursor, self.exports = (self.files / "first-run").read_text(), []
        self.expected = {
            video: {
                "number": number,
                "path": str(self.files / "ours" / f"{video}.mp4"),
                "columns": {"label": video},
                "shots": {f"{video}{n}": None for n in range(3)},
            }
            for video, number in VIDEOS.items()
        }

    def check(self):
        present = set(self.store.glob("*/*/*.h5"))
        if present != self.present:
            self.present = present
            self.history.append(None)

    def table(self, text):
        (path := self.root / f"{next(self.versions)}.csv").write_text(text)
        return path

    def about(self, name, video, call, effect, excludes=()):
        """A command about a video, which has no effect if that has been removed."""
        return Command(name, call, lambda videos: video in videos and effect(videos[video]), excludes)

    def label(self, video):
        column, text = self.random.choice(["label", "note"]), self.random.choice([f"t{next(self.versions)}", ""])

        def effect(stored):
            stored["columns"] = {name: cell for name, cell in (stored["columns"] | {column: text}).items() if cell}

        call = partial(framebank.set_metadata, self.table(f"id,{column}\n{video},{text}\n"), self.site)
        return self.about("label", video, call, effect, [(video, column)])

    def label_shot(self, video):
        shot, text = self.random.choice(sorted(self.expected[video]["shots"])), f"t{next(self.versions)}"

        def effect(stored):
            if shot in stored["shots"]:
                stored["shots"][shot] = text

        call = partial(framebank.set_metadata, self.table(f"id,take\n{shot},{text}\n"), self.site)
        return self.about("label_shot", video, call, effect, [shot, (video, "exists")])

    def remove_shot(self, video):
        if len(shots := sorted(self.expected[video]["shots"])) < 3:
            return self.label_shot(video)
        shot = self.random.choice(shots)
        call = partial(framebank.remove, self.site, [shot])
        return self.about("remove_shot", video, call, lambda s: s["shots"].pop(shot), [shot, (video, "shots")])

    def remove_video(self, video):
        if len(self.expected) < 3:
            return self.label(video)
        call, excludes = partial(framebank.remove, self.site, [video]), ["ids", (video, "exists"), (video, "shots")]
        return Command("remove_video", call, lambda videos: videos.pop(video, None), excludes)

    def replace(self, video):
        number = next(self.versions)
        (path := self.root / f"{video}-{number}.mp4").write_text(str(number))
        manifest = self.table(f"id,path\n{video},{path}\n")
        call = partial(extract, manifest, self.site, shots=self.files / "shots.csv", replace=True)
        excludes = [(video, "exists"), (video, "file")]
        return self.about("replace", video, call, lambda s: s.update(number=number, path=str(path)), excludes)

    def relocate(self, video):
        old, new = (str(self.files / disk) for disk in DISKS[:: 1 if DISKS[0] in self.expected[video]["path"] else -1])
        if not self.expected[video]["path"].startswith(old):
            return self.label(video)

        def effect(videos):
            for stored in videos.values():
                stored["path"] = stored["path"].replace(old, new)

        return Command("relocate", partial(framebank.relocate, old, new, self.site), effect, ["disks"])

    def update(self, _):
        call = partial(extract, None, self.site, shots=self.files / "shots.csv")
        return Command("update", call)

    def merge(self):
        framebank.copy(self.site, self.hub, prefix=PREFIX)

    def export(self):
        out = self.root / f"{next(self.versions)}.parquet"
        self.cursor = framebank.export(self.hub, out, since=self.cursor).run
        self.exports.append(out)

    def import_(self):
        for path in list(self.exports):
            framebank.import_features(path, self.consumer)

    def list_(self):
        for line in framebank.list_videos(self.site):
            assert line["id"] in VIDEOS and line["path"].rpartition("/")[2].startswith(line["id"]), line

    def compact(self):
        framebank.compact(self.site)

    def compact_hub(self):
        framebank.compact(self.hub)

    def run(self, tally):
        kinds = [self.label, self.label_shot, self.remove_shot, self.remove_video, self.replace, self.relocate]
        others = [self.merge, self.export, self.import_, self.list_, self.compact, self.compact_hub]
        for _ in range(self.schedules):
            makers = self.random.choices([*kinds, self.update], k=self.random.choice([1, 2]))
            commands = [make(self.random.choice(sorted(self.expected))) for make in makers]
            commands = commands[: 1 if len(commands) > 1 and commands[0].excludes & commands[1].excludes else 2]
            actors = self.interleave([*commands, *self.random.sample(others, 2)], tally, [0, 0.005, 0.02])
            crashed = [command for command, actor in zip(commands, actors, strict=False) if actor.crashes]
            for command in crashed:
                command()
            self.compare(commands)
            # Now the site has something new for these to race about.
            self.interleave([self.merge, *self.random.sample(others, 2)], tally, [0, 0.005, 0.02])
            for step in (self.merge, self.export, self.import_):
                step()
            del self.exports[:-1]
            names = " and ".join(command.__name__ for command in commands)
            assert (found := contents_of(self.hub, PREFIX)) == self.expected, f"hub, {names}: {found}, {self.expected}"
            pathless = {video: stored | {"path": None} for video, stored in self.expected.items()}
            assert (found := contents_of(self.consumer, PREFIX)) == pathless, f"consumer, {names}: {found}, {pathless}"
        for store in (self.site, self.hub, self.consumer):
            assert framebank.verify(store).problems == []

    def compare(self, commands):
        found = contents_of(self.site)
        for order in itertools.permutations(commands):
            expected = copy.deepcopy(self.expected)
            for command in order:
                command.effect(expected)
            if expected == found:
                self.expected = expected
                return
        raise AssertionError(f"site, {' and '.join(c.__name__ for c in commands)}: {found}, and not {expected}")


if __name__ == "__main__":
    decision_simulation.main(*sys.argv[1:], world=UpkeepWorld, template=write_template)
