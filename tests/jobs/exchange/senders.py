"""A store that changes as a team's does, written directly so that no video is decoded, and what stores hold."""

import datetime
import random
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import framebank
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.format.entries import Entry, FileState, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.upkeep.across_features import hide_outdated_rows
from framebank.pipeline.store.upkeep.unfinished_writes import settle


class Sender:
    def __init__(self, store, shots=False, seed=0, models=("one",), origins_like=None):
        self.store, self.shots, self.models, self.log = store, shots, list(models), []
        self.random, self._site = random.Random(f"{seed} {store}"), origins_like or store
        self._identities, self.files = {}, {}

    def store_video(self, video, models=None, is_same_file=False, **columns):
        """Store a new video, or a new file for one."""
        store = Store(self.store, create=True)
        generation = store.new_generation()
        identity = self._identities.setdefault(video, Identity(video, digest(f"{self._site}/{video}"), generation))
        if not is_same_file:
            self.files[video] = self.random.getrandbits(60)
        state = FileState(1000 + self.files[video] % 1000, 1, self.files[video], 1)
        for model in models or self.models:
            spec = FeatureSpec(model, "", Sampling("fps", 1.0), shots=self.shots)
            values = np.random.default_rng([self.files[video], digest(model)]).integers(-9, 9, (3, 8))
            shots = np.array([f"{video}_{n}" for n in range(3)], object) if self.shots else None
            rows = Rows(3 * values.astype(np.float16), np.arange(3.0), np.arange(1.0, 4), shots)
            entry = Entry(Kind.ROWS, generation, identity, f"/{self._site}/{video}.mp4", state=state, duration=3)
            write_shard(store.claim(Label(spec)).folder, spec, [replace(entry, rows=rows, total_rows=3)], "test")
        store.refresh()
        hide_outdated_rows(store)
        store.refresh()
        settle(store)
        if columns:
            self.label(video, **columns)

    def restore(self, video, as_another=False, **options):
        """Claim a removed video's id anew, for it or for another."""
        old = self._identities[video]
        origin = self.random.getrandbits(60) if as_another else old.origin
        self._identities[video] = Identity(video, origin, Store(self.store).new_generation())
        self.store_video(video, **options)

    def label(self, name, **columns):
        framebank.set_metadata({name: columns}, self.store)

    def move(self, video):
        store = Store(self.store)
        for feature in (feature for feature in store.features if video in feature):
            entry = replace(feature.location(feature.number_of(video)), kind=Kind.MOVED, total_rows=0)
            moved = replace(entry, generation=store.new_generation(), source=f"/moved/{video}.mp4")
            write_shard(feature.folder, feature.spec, [moved], "test")

    def change_at_random(self):
        choice, held = self.random.choice, contents(self.store)
        video, model = choice("abcde"), choice(self.models)
        holders = [name for name, videos in held.items() if video in videos]
        columns = {choice(["note", "views"]): choice(["", "1", "02", "n/a"]), "rights": choice(["ok", "ok", "no"])}
        shot = choice([name for name in cells(self.store) if name.startswith(f"{video}_")] or [video])
        if holders:
            changes = {
                "edit": lambda: self.store_video(video, choice([None, [model]])),
                "fill": lambda: self.store_video(video, [model], is_same_file=True),
                "label": lambda: self.label(video, **columns),
                "label a shot": lambda: self.label(shot, **columns),
                "remove": lambda: framebank.remove(self.store, [video]),
                "remove a shot": lambda: video != shot != f"{video}_0" and framebank.remove(self.store, [shot]),
                "remove from one": lambda: framebank.remove(self.store, [video], model=holders[0]),
                "move": lambda: self.move(video),
                "compact": lambda: framebank.compact(self.store),
            }
        elif video in self._identities:
            options = {"models": choice([None, [model]])} | choice([columns, {}])
            changes = {
                "restore": lambda: self.restore(video, is_same_file=choice([True, False]), **options),
                "reuse": lambda: self.restore(video, as_another=True, **options),
            }
        else:
            changes = {"add": lambda: self.store_video(video, choice([None, [model]]), **columns)}
        self.log.append((name := choice(list(changes)), video, model))
        changes[name]()

    @staticmethod
    def now():
        time.sleep(0.003)  # a time of writing has up to a millisecond added
        return datetime.datetime.now(datetime.UTC).isoformat()


def contents(store, pool=None, where=None):
    """Return each model's videos, with the id, start and values of each row."""
    opened, found = Store(store), {}
    for feature in opened.features:
        for unit, video, rows in _units(opened, feature, where):
            values = rows.features.astype(float).mean(0, keepdims=True) if pool else rows.features
            listed = found.setdefault(feature.spec.model, {}).setdefault(video, [])
            listed += [(unit, start, row) for start, row in zip(rows.start.tolist(), values.tolist(), strict=False)]
    return found


def cells(store, where=None):
    """Return the columns of each video and shot."""
    opened = Store(store)
    units = {(video, unit) for feature in opened.features for unit, video, _ in _units(opened, feature, where)}
    pairs = units | {(video, video) for video, _ in units}
    return {unit: Metadata(opened).of_shots([video], [unit])[0] for video, unit in sorted(pairs)}


def _units(store, feature, where):
    for unit, video, rows in (unit for block in feature.blocks() for unit in block):
        if not where or where.split("=") in map(list, Metadata(store).of_shots([video], [unit])[0].items()):
            yield unit, video, rows


def files(store):
    return sorted(Path(store).glob("*/*.h5"))
