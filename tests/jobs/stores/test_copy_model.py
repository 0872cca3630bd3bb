"""Seeded days at two sites, with copies, compactions and kills. The merged store must match plain dicts."""

import random

import pytest

import framebank
from framebank.pipeline.store.copying import transfer
from tests.jobs.stores.test_copy import killed_after, label
from tests.pipeline.store.decisions import columns, extract_table, stored
from tests.videos import write_video

pytestmark = [pytest.mark.usefixtures("here", "in_process"), pytest.mark.slow]


class Site:
    """A store, and the model of it: by id, the number on its first frame, and its cells with their times."""

    def __init__(self, name):
        self.name, self.numbers, self.cells, self.removed = name, {}, {}, set()

    def columns(self, video):
        return {name: text for name, (_, text) in self.cells[video].items() if text}

    def check(self):
        assert stored(self.name) == self.numbers
        assert {v: columns(v, self.name) for v in self.numbers} == {v: self.columns(v) for v in self.numbers}


def live_a_day(site, day, choices, path_of):
    """Add, replace, relabel or remove a video. Only the site that has a video's file replaces it."""
    action = choices.choice(["add", "replace", "label", "label", "correct", "remove"]) if site.numbers else "add"
    video = choices.choice(sorted(site.numbers) or [""])
    if action == "add" or (action == "replace" and (site.name, video) in path_of):
        video = video if action == "replace" else f"{site.name}{day}"
        path = path_of.setdefault((site.name, video), f"{video}.mp4")
        site.numbers[video] = 100 + 20 * day
        write_video(path, first=site.numbers[video])
        extract_table(f"{day}.csv", f"id,path\n{video},{path}\n", site.name)
        site.cells.setdefault(video, {})
    elif action == "remove" and len(site.numbers) > 1:
        framebank.remove(site.name, [video])
        del site.numbers[video]
        site.removed.add(video)
    elif action == "label":
        name, text = choices.choice("pq"), choices.choice([f"t{day}", f"t{day}", ""])
        if text or name in site.columns(video):
            label(site.name, f"id,{name}\n{video},{text}\n")
            site.cells[video][name] = day, text
    elif path := path_of.get((site.name, video)):
        extract_table("daily.csv", f"id,path,p,q\n{video},{path},p{day},q{day}\n", site.name)
        site.cells[video] |= {name: (day, f"{name}{day}") for name in "pq"}


def merge(source, target, prefix):
    for video in source.removed:
        target.numbers.pop(prefix + video, None)
        target.removed.add(prefix + video)
    for video, number in source.numbers.items():
        if (name := prefix + video) not in target.removed:
            target.numbers[name] = max(number, target.numbers.get(name, 0))
            cells = target.cells.setdefault(name, {})
            cells |= {column: max(cell, cells.get(column, cell)) for column, cell in source.cells[video].items()}


@pytest.mark.parametrize(("seed", "prefix"), [(0, ""), (1, "x/")])
def test_the_merged_store_matches_the_model(seed, prefix, monkeypatch):
    choices, sites, path_of = random.Random(seed), [Site("a"), Site("b")], {}
    for day in range(24):
        live_a_day(sites[day] if day < 2 else choices.choice(sites), day, choices, path_of)
        if choices.random() < 0.2 and day:
            framebank.compact(choices.choice(sites).name)
        if day % 3 == 2:
            source, target = sites if prefix else choices.sample(sites, 2)
            monkeypatch.setattr(transfer, "WHOLE_SHARD_BYTES", choices.choice([0, 1 << 20]))

            def copy(source=source, target=target):
                return framebank.copy(source.name, target.name, prefix=prefix or None)

            killed_after(choices.randrange(8), copy)
            copy()
            merge(source, target, prefix)
            assert not copy().changed
            target.check()
    for site in sites:
        site.check()
        assert not framebank.verify(site.name).problems
