"""Exports that earlier releases wrote. All are imported, and those with checksums, from 0.2.0 on, are replaced."""

import re
import shutil
from pathlib import Path

import pytest

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.remote import objects
from framebank.pipeline.store.store import Store
from tests import released

pytestmark = pytest.mark.usefixtures("here")

FORMATS = ["npz", "npy", "h5", "parquet", "bigfile"]
MAKE = f"""
import os, sys
import framebank
from tests.stores import fill

os.chdir(sys.argv[1])
videos = dict(a=[[1] * 64, [3] * 64, [5] * 64], b=[[7] * 64])
fill("videos", "words", videos)
fill("shots", "words", videos, rows_per_shot=2)
for format in {FORMATS}:
    framebank.export("videos", "videos-" + format, format=format)
    framebank.export("shots", "shots-" + format, format=format, pool="mean")
"""
POOLS = {"videos": None, "shots": "mean"}
# For each video or shot: its video, the value that fills each of its rows, and the rows' starts and ends.
EXPORTED = {
    "videos": {"a": ("a", [1, 3, 5], [0, 1, 2], [1, 2, 3]), "b": ("b", [7], [0], [1])},
    "shots": {"shota_1": ("a", [2], [0], [2]), "shota_2": ("a", [5], [2], [3]), "shotb_1": ("b", [7], [0], [1])},
}


def exports_of(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    (folder / "make.py").write_text(MAKE)
    result = released.python(release, folder / "make.py", folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def without_checksums(first_release, tmp_path_factory):
    return exports_of(first_release, tmp_path_factory)


@pytest.fixture(scope="module")
def with_checksums(second_release, tmp_path_factory):
    return exports_of(second_release, tmp_path_factory)


def copy_from(folder, store, format):
    """Copy a release's store to `store` and its export to `out`."""
    export = folder / f"{store}-{format}"
    shutil.copytree(folder / store, "store")
    (shutil.copytree if export.is_dir() else shutil.copy)(export, "out")


def content(path):
    return {file.as_posix(): file.read_bytes() for file in (Path(path), *Path(path).rglob("*")) if file.is_file()}


def imported(path, store):
    assert framebank.import_features(path, store, "words").failures == []
    units = [unit for block in Store(store).feature().blocks() for unit in block]
    assert all((rows.features == rows.features[:, :1].repeat(64, 1)).all() for _, _, rows in units)
    return {
        unit: (video, rows.features[:, 0].tolist(), rows.start.tolist(), rows.end.tolist())
        for unit, video, rows in units
    }


@pytest.mark.parametrize("store", POOLS)
@pytest.mark.parametrize("format", FORMATS)
def test_an_export_without_checksums_is_imported_whole_and_never_replaced(here, without_checksums, store, format):
    copy_from(without_checksums, store, format)
    before = content("out")
    with pytest.raises(FramebankError, match=r"/out: exists, and has no checksums .*; move it away, or choose another"):
        framebank.export("store", "out", format=format, pool=POOLS[store])
    assert content("out") == before
    assert sorted(path.name for path in here.iterdir()) == ["out", "store"]
    assert imported("out", "copy") == EXPORTED[store]


@pytest.mark.parametrize("format", ["npz", "h5"])
def test_an_export_without_checksums_is_kept_in_a_bucket_too(here, monkeypatch, without_checksums, s3, format):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    copy_from(without_checksums, "videos", format)
    uploaded = {f"{s3}/{name}": data for name, data in content("out").items()}
    for url, data in uploaded.items():
        objects.write(url, data)
    with pytest.raises(FramebankError, match=f"^{re.escape(s3)}/out: exists, and .*has no checksums.*; move it away"):
        framebank.export("store", f"{s3}/out", format=format)
    assert {info.url: objects.read(info.url) for info in objects.listing(s3)} == uploaded
    assert imported(f"{s3}/out", "copy") == EXPORTED["videos"]


@pytest.mark.parametrize("store", POOLS)
@pytest.mark.parametrize("format", FORMATS)
def test_an_unchanged_export_with_checksums_is_imported_and_replaced(with_checksums, store, format):
    copy_from(with_checksums, store, format)
    assert imported("out", "old") == EXPORTED[store]
    framebank.export("store", "out", format=format, pool=POOLS[store], ids=["b"])
    assert imported("out", "new") == {unit: rows for unit, rows in EXPORTED[store].items() if rows[0] == "b"}
