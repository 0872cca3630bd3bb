"""Archives written by the standard library, and a job's results in a form that tests can compare."""

import io
import tarfile
import zipfile
from pathlib import Path

import pytest

import framebank
from framebank.pipeline.sources.archives import scanning
from framebank.pipeline.store.store import Store
from tests.videos import numbers_in


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    scanning.scans_in_memory().clear()


def pack(path, members, compression=zipfile.ZIP_STORED, mode="w", **options):
    """`members` maps names to bytes or text, or is a list of such pairs."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pairs = members.items() if isinstance(members, dict) else members
    pairs = [(name, data.encode() if isinstance(data, str) else data) for name, data in pairs]
    if str(path).endswith(".zip"):
        with zipfile.ZipFile(path, mode, compression) as archive:
            for name, data in pairs:
                with archive.open(name, "w", **options) as member:
                    member.write(data)
    else:
        with tarfile.open(path, mode, **options) as archive:
            for name, data in pairs:
                header = tarfile.TarInfo(name)
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    return Path(path)


def extract(sources, store="store", **options):
    return framebank.extract(sources, store, **{"model": "number", "device": "cpu"} | options)


def counts(report):
    return {name: n for name in ("extracted", "unchanged", "moved", "failed") if (n := getattr(report, name))}


def errors(report):
    return {failure["source"].rpartition("/")[2]: failure["error"] for failure in report.failures}


def numbers(store="store"):
    feature = Store(store).feature()
    return {video: numbers_in(feature[video].features) for video in feature.ids}
