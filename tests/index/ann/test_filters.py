"""`--ids` and `--where` with an index, against exact search."""

import pickle

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.index.ann import building, recipe
from framebank.index.scoring.exact import Scanner, Scanners, SelectedUnits
from framebank.index.search.library import Library
from framebank.pipeline.store.store import Store
from tests.indexes import use_the_index
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("here")

TEXTS = [f"a man {number} running" for number in range(8)]


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(recipe, "FLAT_UP_TO", 2000)
    monkeypatch.setattr(building, "PROBES", 120)
    monkeypatch.setattr(building, "MEASURED_PROBES", 40)
    use_the_index(monkeypatch)


def assert_agrees(library, ids, may_be_exact=False, top=50, texts=TEXTS):
    exact, ranker = Library("store").ranker(exact=True).search(texts, top, ids), library.ranker()
    with pytest.MonkeyPatch.context() as patch:
        if not may_be_exact:
            patch.setattr(Scanner, "best", lambda *_: pytest.fail("all rows were scored in place of asking the index"))
        found = ranker.search(texts, top, ids)
    recalls = []
    for hits, exact_hits in zip(found, exact, strict=True):
        score_of = {hit[1:]: hit.score for hit in exact_hits}
        assert len(hits) == len(exact_hits)
        assert all(hit.id in ids or hit.video in ids for hit in hits)
        recalls.append(np.mean([abs(hit.score - score_of.get(hit[1:], 9)) < 1e-5 for hit in hits]))
    assert np.mean(recalls) >= 0.98


@pytest.mark.slow
@pytest.mark.parametrize("rows_per_shot", [None, 1, 3])
def test_filters_of_any_breadth_find_what_exact_search_does(monkeypatch, rows_per_shot):
    monkeypatch.setattr(building, "SUBINDEX_ROWS", 4000)
    fill("store", "words", videos := scenes(1000, 12), rows_per_shot)
    assert framebank.build_index("store")["parts"] == 2
    library, names = Library("store"), list(videos)
    for ids in (names[::2], names[1::2], names[::20], names[:3], names[:300] + names[-2:]):
        assert_agrees(library, set(ids))
    if rows_per_shot:
        shots = [shot for block in Store("store").features[0].blocks() for shot in block.ids]
        for ids in (shots[::3], shots[::500], shots[::7] + names[:50]):
            assert_agrees(library, set(ids))


def test_a_filter_that_keeps_only_themes_far_from_the_query():
    random = np.random.default_rng(0)
    rows = random.normal(size=(40, 1, 1, 64)) + 0.8 * random.normal(size=(40, 100, 1, 64))
    fill("store", "words", {f"{theme}-{n}": rows[theme, n] for theme in range(40) for n in range(100)})
    framebank.build_index("store")
    library = Library("store")
    for text in TEXTS[:4]:
        scores = library.ranker().table([text], names := library.store.features[0].ids)[0]
        themes = np.array([int(name.partition("-")[0]) for name in names])
        is_kept = np.isin(themes, np.argsort(np.bincount(themes, scores))[:10])
        assert_agrees(library, set(np.array(names)[is_kept].tolist()), texts=[text])


def test_a_filter_holds_for_videos_that_are_new_replaced_or_compacted():
    fill("store", "words", old := scenes(500, 12), rows_per_shot=2)
    framebank.build_index("store")
    library, ids = Library("store"), {*list(old)[::4], "shotv0001_1"}
    assert_agrees(library, ids)
    fill("store", "words", new := scenes(40, 12, seed=1) | scenes(100, 12, seed=2, prefix="new"), rows_per_shot=2)
    library.refresh()
    assert_agrees(library, ids, may_be_exact=True)
    ids |= {*list(new)[::2], *(f"shot{video}_1" for video in list(new)[1::2])}
    assert_agrees(library, ids, may_be_exact=True, top=2000)
    framebank.compact("store")
    assert_agrees(library, ids - {"v0000"}, may_be_exact=True)


def test_an_id_that_is_not_stored_is_refused():
    fill("store", "words", videos := scenes(100, 4), rows_per_shot=1)
    framebank.build_index("store")
    framebank.remove("store", ["v0001"])
    for absent in ("nothing", "v0001", "shotv0001_1"):
        with pytest.raises(FramebankError, match=f"lacks 1 of the ids: {absent}"):
            framebank.search(TEXTS[0], "store", ids=[*list(videos)[2:], absent])


def test_a_selection_means_the_same_in_a_later_snapshot():
    fill("store", "words", {"b": np.ones((4, 64)), "c": np.ones((2, 64))}, rows_per_shot=2)
    selection = pickle.loads(pickle.dumps(SelectedUnits.of(Store("store").features[0], {"shotb_2", "c"})))
    assert selection.share == 4 / 6
    fill("store", "words", scenes(20, 4), rows_per_shot=2)
    scanner = Scanners().of(Store("store").features[0], 64, None)
    assert sorted(scanner.table.shots_of(scanner.units(selection))) == ["shotb_2", "shotc_1"]
