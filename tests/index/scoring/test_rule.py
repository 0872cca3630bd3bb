"""Exact search, the index, `locate` and fusion against the rule in plain NumPy, while the store changes."""

import tempfile

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from stand_in_models import word_vector

import framebank
from framebank.index.ann import building
from framebank.index.scoring import products, rule
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.search.library import Library
from framebank.pipeline.store import row_reader as row_reading
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from tests.indexes import use_the_index
from tests.rule import cosines_of, row_penalties, scored

pytestmark = pytest.mark.usefixtures("here")

WIDTHS = {"words": 64, "word-pairs": 128}
TEXTS = [f"a man {number} running" for number in range(9)]


def embedded(text):
    return sum(word_vector(word).numpy().astype(float) for word in text.split())


@pytest.fixture(scope="module")
def bank():
    return np.stack([embedded(sentence) for sentence in SENTENCES])


class World:
    """A store, and beside it each model's rows of each video."""

    def __init__(self, path, seed, has_shots, bank):
        self.path, self.random, self.has_shots, self.bank = path, np.random.default_rng(seed), has_shots, bank
        self.videos, self.made = {}, 0

    def add(self, count):
        self.write([f"v{self.made + n}" for n in range(count)])
        self.made += count

    def some(self, count):
        return self.random.permutation(sorted(self.videos))[:count].tolist()

    def write(self, names):
        """Store videos of any length and rate. Some are written as overlapping chunks, in different shards."""
        random, store = self.random, Store(self.path, create=True)
        for name in names:
            count, step = random.choice([1, 1, 2, 9, 33, 150]), random.choice([0.3, 1.0, 4.0, 20.0])
            times = random.uniform(0, 9) + step * np.append(np.arange(count), count - random.choice([0, 0.5, 0.9]))
            numbers = np.cumsum(random.random(count) < random.choice([0.02, 0.5]))
            shots = np.array([f"{name}_{n}" for n in numbers], object) if self.has_shots else None
            self.videos[name] = {
                model: Rows(self.features(count, width), times[:-1], times[1:], shots)
                for model, width in WIDTHS.items()
            }
        generation = store.new_generation()
        for model in WIDTHS:
            spec, shards = FeatureSpec(model, "", Sampling("fps", 1.0), shots=self.has_shots), ([], [])
            for name in names:
                rows = self.videos[name][model]
                total, identity = len(rows.start), Identity(name, digest(name), 1)
                spans = (
                    [(0, total // 2 + 2), (total // 2, total)] if total > 8 and random.random() < 0.3 else [(0, total)]
                )
                for entries, (first, stop) in zip(shards, spans, strict=False):
                    chunk = {"rows": rows.take(slice(first, stop)), "first_row": first, "total_rows": total}
                    entries.append(Entry(Kind.ROWS, generation, identity, name, **chunk))
            for entries in filter(None, shards):
                write_shard(store.claim(Label(spec)).folder, spec, entries, "test")

    def features(self, count, width):
        drift = np.cumsum(0.3 * self.random.normal(size=(count, width)), 0) + self.random.normal(size=width)
        return ((drift + self.random.normal(size=(count, width))) * self.random.uniform(0.1, 9, (count, 1))).astype(
            "f2"
        )

    def remove(self, names):
        framebank.remove(self.path, names)
        for name in names:
            del self.videos[name]

    def expected(self, model, text, pool="blend", is_text=True):
        """Return each unit's score, start and end by its id."""
        found = {}
        for name, rows in ((name, by_model[model]) for name, by_model in self.videos.items()):
            for unit in dict.fromkeys(rows.shots) if self.has_shots else [name]:
                of_unit = rows.take(rows.shots == unit) if self.has_shots else rows
                found[unit] = scored(*of_unit[:3], embedded(text), pool, self.bank if is_text else None, self.has_shots)
        return found


def assert_best(hits, expected, top):
    scores = sorted((score for score, _, _ in expected.values()), reverse=True)
    assert [hit.score for hit in hits] == pytest.approx(scores[:top], abs=2e-6)
    assert len({hit.id for hit in hits}) == len(hits)
    for hit in hits:
        assert (hit.score, hit.start, hit.end) == pytest.approx(expected[hit.id], abs=2e-6)
        assert hit.video == hit.id.partition("_")[0]


def check(world, store):
    random = world.random
    top, text = int(random.choice([1, 4, 1000])), TEXTS[random.integers(len(TEXTS))]
    model, other = random.permutation(list(WIDTHS)).tolist()
    truth, others = world.expected(model, text), world.expected(other, text)
    for exact in (True, False):
        assert_best(framebank.search(text, store, model=model, top=top, exact=exact), truth, top)
        assert_best(framebank.search(TEXTS, store, model=model, top=top, exact=exact)[TEXTS.index(text)], truth, top)
        ids = {*world.some(3), *random.permutation(sorted(truth))[:2].tolist()}
        kept = {unit: values for unit, values in truth.items() if unit in ids or unit.partition("_")[0] in ids}
        assert_best(framebank.search(text, store, model=model, top=top, exact=exact, ids=ids), kept, top)
        fused = {unit: ((score + others[unit][0]) / 2, *span) for unit, (score, *span) in truth.items()}
        assert_best(framebank.search(text, store, model=[model, other], top=top, exact=exact), fused, top)

    pool = random.choice(["blend", "mean", "max"])
    as_picture = framebank.search(embedded(text), store, model=model, top=top, kind="image", pool=str(pool))
    assert_best(as_picture, world.expected(model, text, pool, is_text=False), top)
    peaks = world.expected(other, text, "peak")
    reranked = {unit: (0.4 * truth[unit][0] + 0.6 * score, *span) for unit, (score, *span) in peaks.items()}
    assert_best(framebank.search(text, store, model=model, rerank=other, top=top), reranked, top)

    names = sorted({*world.some(4), *random.permutation(sorted(truth))[:3].tolist()})
    best = [
        max(score for unit, (score, _, _) in truth.items() if name in (unit, unit.partition("_")[0])) for name in names
    ]
    assert Library(world.path).ranker(model=model).table([text], names)[0] == pytest.approx(best, abs=2e-6)
    check_moments(world, store, model, text)


def check_moments(world, store, model, text):
    """The store's best moments are the best of its videos', and each scores by its rows as docs/internals.md says."""
    hits = framebank.locate(text, store, model=model, top=3)
    each = [hit for name in world.videos for hit in framebank.locate(text, store, model=model, top=3, video=name)]
    assert [hit[1:] for hit in hits] == [hit[1:] for hit in sorted(each, reverse=True)[:3]]
    rows = world.videos[hits[0].video][model]
    rows = rows.take((rows.start >= hits[0].start - 1e-6) & (rows.end <= hits[0].end + 1e-6))
    scores = cosines_of(rows.features, embedded(text))[:, 0] - row_penalties(rows.features, world.bank)
    seconds = rows.end - rows.start
    mean = np.average(scores, weights=seconds)
    if len(seconds) > 1 and seconds[-1] < 0.25:
        # A sliver is no best row, and it counts with the row before if that is of its shot or its half second.
        before, last = rows.shots[-2:] if world.has_shots else rows.start[-2:] // 0.5
        scores[-2] = np.average(scores[-2:], weights=seconds[-2:]) if before == last else scores[-2]
    assert hits[0].score == pytest.approx(0.6 * scores[seconds >= 0.25].max(initial=mean) + 0.4 * mean, abs=1e-5)


@pytest.mark.slow
@settings(max_examples=25, phases=[Phase.generate])
@given(
    seed=st.integers(0, 10**6),
    has_shots=st.booleans(),
    steps=st.lists(st.sampled_from(["add", "replace", "remove", "compact", "index"]), min_size=2, max_size=4),
    ways=st.sets(st.sampled_from(["no kernel", "no mapping", "small scopes", "no handle"])),
)
def test_every_way_of_searching_follows_the_rule(bank, seed, has_shots, steps, ways):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "PROBES", 40)
        use_the_index(patch, finds_all=True)
        if "no kernel" in ways:
            patch.setattr(products, "kernel", None)
        if "no mapping" in ways:
            patch.setattr(row_reading, "may_be_mapped", lambda _: False)
        if "small scopes" in ways:
            patch.setattr(rule, "COSINES_AT_ONCE", 300)
            patch.setattr(row_reading, "READ_BYTES", 5000)
        world = World(f"{folder}/store", seed, has_shots, bank)
        world.add(10)
        store = world.path if "no handle" in ways else framebank.open(world.path)
        for step in ["index", *steps]:
            if step == "index":
                for model in WIDTHS:
                    framebank.build_index(world.path, model=model)
            actions = {
                "add": lambda: world.add(3),
                "replace": lambda: world.write(world.some(3)),
                "remove": lambda: world.remove(world.some(1)),
                "compact": lambda: framebank.compact(world.path),
            }
            actions.get(step, list)()
            check(world, store)
