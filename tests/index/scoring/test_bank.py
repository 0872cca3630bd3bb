"""The penalty for matching every text: its value, where it applies, and who encodes the bank."""

import re
import shutil

import numpy as np
import pytest
from stand_in_models import Words, word_vector

import framebank
from framebank.errors import FramebankError
from framebank.index.ann import building
from framebank.index.scoring.bank import VERSION, QueryBank, bank_embeddings, stored_bank
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.scoring.windowing import table_of
from framebank.index.search.library import Library
from framebank.index.search.spaces import Like, Vector
from framebank.pipeline.store.backends.paths import LocalPath
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.format.entries import Rows
from tests.indexes import use_the_index
from tests.rule import normalised, scored
from tests.stores import fill, scenes
from tests.videos import SHARED, needs_shared, write_colours

pytestmark = pytest.mark.usefixtures("here")


def embedded(text):
    return normalised(sum(word_vector(word).numpy().astype(float) for word in text.split()))


@pytest.fixture(scope="module")
def sentences():
    return np.stack([embedded(sentence) for sentence in SENTENCES])


@pytest.fixture
def encoded(monkeypatch):
    """Every text that the model `words` encodes."""
    texts, encode_text = [], Words.encode_text
    monkeypatch.setattr(Words, "encode_text", lambda model, batch: texts.extend(batch) or encode_text(model, batch))
    return texts


def reference_score(rows, query, bank):
    seconds = np.arange(len(rows), dtype=float)
    return scored(rows.astype(np.float16), seconds, seconds + 1, query, bank=bank)[0]


def test_a_window_is_not_penalised_for_holding_several_scenes():
    # Each of the four scenes is as near to its quarter of the bank as the others are to theirs.
    scenes, seconds = np.eye(4, dtype=np.float16), np.arange(4.0)
    videos = {"one": scenes[[0, 0, 0, 0]], "four": scenes}
    block = Block.of([(name, name, Rows(rows, seconds, seconds + 1)) for name, rows in videos.items()])
    assert table_of(block, 4, QueryBank(scenes.repeat(16, 0))).window_penalties == pytest.approx([1 / 3, 1 / 3])


@pytest.mark.parametrize("has_index", [False, True])
def test_a_video_that_matches_every_text_gives_way_for_texts_only(sentences, monkeypatch, has_index):
    text = "a man is feeding a giraffe"
    videos = {"hub": (0.4 * embedded(text) + sentences.mean(0))[None], "right": embedded("feeding giraffe is a")[None]}
    fill("store", "words", videos)
    if has_index:
        use_the_index(monkeypatch, finds_all=True)
        monkeypatch.setattr(building, "PROBES", 20)
        framebank.build_index("store")
    cosines = {name: pytest.approx(normalised(rows[0]) @ embedded(text), abs=1e-3) for name, rows in videos.items()}
    expected = {
        name: pytest.approx(reference_score(rows, embedded(text), sentences), abs=1e-5) for name, rows in videos.items()
    }

    def found(query, **options):
        return [(hit.video, hit.score) for hit in Library("store").ranker(**options).search([query], 2)[0]]

    penalised, plain = [(name, expected[name]) for name in ("right", "hub")], list(cosines.items())
    assert found(text) == penalised == found(Vector(embedded(text), "text"))
    assert [(hit.video, hit.score) for hit in framebank.locate(text, "store")] == penalised
    assert found(text, pool="mean") == plain == found(text, pool="max")
    assert found(Vector(embedded(text), "picture")) == plain
    assert found(Like("hub"))[0] == ("hub", pytest.approx(1, abs=1e-5))

    fill("store", "words", scenes(30, 3))
    assert {hit.video: hit.score for hit in framebank.search(text, "store", top=32)}["hub"] == expected["hub"]


def test_an_index_of_another_rule_serves_no_text_until_it_is_made_anew(monkeypatch, caplog):
    use_the_index(monkeypatch)
    monkeypatch.setattr(building, "PROBES", 20)
    fill("store", "words", scenes(300, 3))
    with monkeypatch.context() as patch:
        patch.setattr("framebank.index.search.spaces.PENALISED_POOLS", ())
        framebank.build_index("store")
    like = Library("store").ranker().search([Like("v0001")], 1)
    assert (like[0][0].video, caplog.text) == ("v0001", "")
    assert framebank.search("bird", "store") == framebank.search("bird", "store", exact=True)
    assert "until you run `framebank index`" in caplog.text
    assert framebank.build_index("store")["rebuilt"]
    assert not framebank.build_index("store")["rebuilt"]


@pytest.mark.usefixtures("in_process")
def test_extract_encodes_the_bank_and_a_search_only_its_text(here, encoded):
    write_colours("v.mp4", "red")
    framebank.extract("v.mp4", "store", model="colour")
    assert len(list(here.glob("store/derived/banks/colour-*"))) == 1
    fill("words", "words", scenes(5, 3))
    first = framebank.search("bird", "words")
    assert framebank.search("bird", "words") == first
    assert sorted(encoded) == sorted([*SENTENCES, "bird", "bird"])

    [file] = here.glob("words/derived/banks/*")
    file.write_bytes(file.read_bytes()[:-400] + bytes(400))
    assert framebank.search("bird", "words") == first


def test_a_read_only_store_gives_the_same_scores(here, monkeypatch):
    fill("store", "words", scenes(5, 3))
    expected = framebank.search("bird", "store")
    shutil.rmtree("store/derived/banks")

    def refuse(path, _):
        raise FramebankError(f"{path}: is read-only")

    monkeypatch.setattr(LocalPath, "publish", refuse)
    assert framebank.search("bird", "store") == expected


@needs_shared
@pytest.mark.weights
def test_a_real_model_encodes_the_bank_once_for_all_stores_and_tells_texts_from_pictures(monkeypatch):
    rows = np.load(next((SHARED / "data/moments/charades_sta/clip_vit_b32_1fps").glob("*.npy")))
    fill("store", "clip-vit-b32", {"v": rows[:5]})
    space = Library("store").feature_space(None)
    expected = space.make_bank().embeddings
    texts = space.encode_texts(["dog", "eine rote Blume", "x" * 200, "Find shots of two people kissing, outdoors."])
    assert {space.kind_of_vector(text) for text in texts} == {"text"}
    assert {space.kind_of_vector(row) for row in rows} == {"picture"}
    monkeypatch.setattr(type(space.encoder), "encode_texts", None)
    stored_bank(space.encoder, LocalPath("other"))
    monkeypatch.setenv("XDG_CACHE_HOME", "empty")
    np.testing.assert_array_equal(bank_embeddings(space.encoder, LocalPath("other")), expected)


@needs_shared
def test_the_bank_holds_no_caption_of_a_benchmark():
    files = [*SHARED.glob("data/msrvtt/*.*"), *SHARED.glob("data/moments/*/*.*")]
    assert files
    fields = {field.strip(" .").lower() for file in files for field in re.split('[",#\n]', file.read_text())}
    assert not fields.intersection(sentence.lower() for sentence in SENTENCES)


def test_the_banks_version_is_the_one_that_users_stores_record():
    """Any edit of a sentence changes scores, and outdates every stored index. This is to be changed only on purpose."""
    assert VERSION == "49e957efc88b28f0"
