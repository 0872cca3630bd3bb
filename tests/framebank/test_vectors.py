"""Embedding texts and images, searching by them and by their vectors, and all rows as a matrix."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import framebank
from framebank import FramebankError, UsageError
from framebank.cli import app
from tests.extractors import parity
from tests.stores import fill

COLOURS = {"red": [[1, 0, 0], [0.5, 0, 0.5]], "green": [[0, 1, 0]], "grey": [[0.5, 0.5, 0.5]], "blue": [[0, 0, 1]]}
GREEN = np.full((20, 30, 3), (0, 200, 0), np.uint8)


@pytest.fixture(autouse=True)
def store(here):
    fill("store", "colour", COLOURS)
    Image.fromarray(GREEN).save("red.PNG")


def best(results):
    return [hits[0].video for hits in results]


@pytest.mark.parametrize(
    "image",
    [
        Path("red.PNG"),
        "red.PNG",
        Image.fromarray(GREEN).convert("P"),
        GREEN,
        GREEN[::-1, ::2, ::-1],
        GREEN.astype(np.uint16) * 257,
        np.dstack([GREEN, np.full((20, 30), 255, np.uint8)]),
        torch.from_numpy(GREEN).permute(2, 0, 1),
    ],
    ids=["path", "string", "palette", "array", "view", "16 bits", "RGBA", "tensor"],
)
def test_an_image_in_any_form(image):
    np.testing.assert_allclose(framebank.embed(image, "store"), [[0, 1, 0]], atol=1e-6)
    hit = framebank.search(image=image, store="store")[0]
    assert (hit.video, hit.score) == ("green", pytest.approx(1))


def test_a_pil_image_is_read_as_its_file_is_and_stays_unchanged():
    (exif := Image.Exif())[0x0112] = 2
    halves = np.full((32, 32), 255 * 257, np.uint16)
    halves[:, :16] = 1000  # dark, but white if it were clipped to 8 bits
    Image.fromarray(halves).save("mirrored.png", exif=exif)
    fill("numbers", "number", {"a": np.ones((1, 16))})
    with Image.open("mirrored.png") as image:
        vectors = framebank.embed([image, "mirrored.png", halves[:, ::-1]], "numbers")
        assert np.array_equal(image, halves)
    assert (vectors > 0).tolist() == [[True, True, False, False] * 4] * 3


def test_a_strings_spelling_says_what_it_is():
    vectors = framebank.embed(["red red blue blue", "red.PNG", "blue"], "store")
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, [[0.5**0.5, 0, 0.5**0.5], [0, 1, 0], [0, 0, 1]], atol=1e-6)
    assert framebank.embed("red.PNG", "store", kind="text").tolist() == [[1, 0, 0]]
    assert framebank.search("red.PNG", "store")[0].video == "red"
    for name in ("blue", "blue.dat"):
        Path(name).write_bytes(Path("red.PNG").read_bytes())
        assert framebank.embed(name, "store", kind="image").tolist() == [[0, 1, 0]]
    assert framebank.embed("blue", "store").tolist() == [[0, 0, 1]]
    with pytest.raises(UsageError, match=r"blue\.dat: is a file.*kind='image'"):
        framebank.embed("blue.dat", "store")
    with pytest.raises(FramebankError, match=r"absent\.jpg: no such file"):
        framebank.embed(["red", "absent.jpg"], "store")
    assert framebank.embed([], "store").shape == (0, 3)


def test_the_command_writes_only_where_it_may():
    def embed(out):
        app(["embed", "blue", "red.PNG", "--store", "store", "--out", out], standalone_mode=False)

    embed("new/v.npy")
    assert np.load("new/v.npy").tolist() == [[0, 0, 1], [0, 1, 0]]
    for out, cause in (
        ("red.PNG", "must end in .npy"),
        ("store/colour@1fps/v.npy", "manages"),
        ("s3://b/v.npy", "URL"),
    ):
        with pytest.raises(FramebankError, match=cause):
            embed(out)


def test_a_list_may_mix_every_kind_of_query():
    queries = ["blue", Path("red.PNG"), np.array([1.0, 1, 1]), "red", [0, 0, 2], *[GREEN] * 40]
    results = framebank.search(queries, "store")
    assert best(results) == ["blue", "green", "grey", "red", "blue", *["green"] * 40]
    assert results[:5] == [framebank.search(query, "store") for query in queries[:5]]
    assert best(framebank.search(np.array(["red", "blue"]), "store")) == ["red", "blue"]
    assert best(framebank.search(torch.eye(3, requires_grad=True), "store")) == ["red", "green", "blue"]
    assert best(framebank.search(image=np.stack([GREEN, GREEN]), store="store")) == ["green", "green"]
    assert framebank.search([], "store") == []
    assert framebank.search(["red", "blue"], "store", ids=[]) == [[], []]


def test_rows_of_an_unknown_model_are_searched_by_a_vector():
    fill("mine", "mine", COLOURS, imported=True)
    hit = framebank.search([0, 3, 0], "mine")[0]
    assert (hit.video, hit.score) == ("green", pytest.approx(1))


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        (np.ones(4), {}, "has 4 values"),
        (np.zeros(3), {}, "not all zeros"),
        (np.array([1, np.nan, 0]), {}, "finite"),
        (GREEN / 255, {}, "float64 with shape"),
        (np.zeros((0, 5, 3), np.uint8), {}, "neither a vector nor an image"),
        ([1.0, [2.0]], {}, "text must be"),
        (["red", " "], {}, "empty"),
        (np.ones(3), {"rerank": "colour"}, "fits one feature"),
        (np.ones(3), {"kind": "picture"}, "unknown `kind`"),
        ("red.PNG", {"kind": "image"}, "as image="),
    ],
)
def test_an_unusable_query(query, options, message):
    with pytest.raises(UsageError, match=message):
        framebank.search(query, "store", **options)


@pytest.mark.weights
def test_a_vector_ranks_as_its_text_or_image_does():
    images, texts = parity.images(), [*parity.TEXTS[:2], "flower", "ein roter Ball"]
    fill("clip", "clip-vit-b32", {"seed": np.ones((1, 512))}, weights="")
    framebank.pull("clip-vit-b32")
    vectors = framebank.embed([*texts, *images], "clip")
    fill("clip", "clip-vit-b32", {f"v{number}": row[None] for number, row in enumerate(vectors[len(texts) :])})
    expected = framebank.search([*texts, *images], "clip")
    stated = framebank.search(vectors[: len(texts)], "clip", kind="text")
    stated += framebank.search(image=vectors[len(texts) :], store="clip")
    for results in (framebank.search(vectors, "clip"), stated):
        for hits, expected_hits in zip(results, expected, strict=True):
            assert {hit.id: hit.score for hit in hits} == pytest.approx(
                {h.id: h.score for h in expected_hits}, abs=1e-5
            )


def test_the_matrix_is_sorted_by_id_and_then_by_time():
    fill("store", "colour", {"amber": [[1, 0.5, 0]]})
    feature = framebank.open("store").feature()
    ids, matrix = feature.matrix()
    assert ids == ["amber", "blue", "green", "grey", "red", "red"]
    assert (matrix.dtype, matrix[[0, 4, 5]].tolist()) == (np.float32, [[1, 0.5, 0], *COLOURS["red"]])
    for pool, red in (("mean", [0.75, 0, 0.25]), ("max", [1, 0, 0.5])):
        ids, matrix = feature.matrix(pool=pool, ids=["red", "blue"])
        assert (ids, matrix.tolist()) == (["blue", "red"], [[0, 0, 1], red])
    assert feature.matrix(ids=[])[1].shape == (0, 3)
    with pytest.raises(UsageError, match="unknown `pool` 'blend'"):
        feature.matrix(pool="blend")
    with pytest.raises(UsageError, match=r"did you mean pool=\?"):
        feature.matrix(pools="mean")


def test_the_matrix_of_shots_has_their_ids():
    fill("shots", "colour", {"a": [[1, 0, 0], [0, 1, 0], [0, 0, 1]]}, rows_per_shot=2)
    ids, matrix = framebank.open("shots").feature().matrix(pool="mean")
    assert (ids, matrix.tolist()) == (["shota_1", "shota_2"], [[0.5, 0.5, 0], [0, 0, 1]])


def test_open_joins_a_models_imported_and_extracted_rows_as_search_does(here):
    fill("joint", "colour", {"imported": [[0, 1, 0]], "both": [[1, 0, 0]]}, imported=True)
    fill("joint", "colour", {"both": [[0, 0, 1]]})
    bank = framebank.open("joint")
    ids, matrix = bank["colour"].matrix()
    assert (ids, matrix.tolist()) == (["both", "imported"], [[0, 0, 1], [0, 1, 0]])
    assert [item["id"] for item in bank.feature().dataset()] == ids
    assert list(bank["colour@1fps"]) == ["both"]
