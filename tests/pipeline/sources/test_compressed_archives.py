"""Compressed tars, and zips with Deflate64."""

import bz2
import gzip
import lzma
import random
import shutil
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import inflate64
import pyarrow
import pytest

from framebank.pipeline.playback.snapshots import pictures_at
from framebank.pipeline.sources.archives import scanning
from framebank.pipeline.sources.archives.compressed_tar import LIMIT_VARIABLE
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.sources.local import LocalFile
from framebank.pipeline.sources.stored import source_of
from framebank.pipeline.store.store import Store
from tests.archives import counts, extract, numbers, pack, private_cache  # noqa: F401
from tests.buckets import upload
from tests.pipeline.sources.test_archives import clip, listed

pytestmark = pytest.mark.usefixtures("here", "in_process", "private_cache")

PROGRAMS = {"tar.gz": "gzip", "tgz": "gzip", "tar.bz2": "bzip2", "tar.xz": "xz", "tar.zst": "zstd", "tar.lz4": "lz4"}


def compressed(program, data):
    module = {"gzip": gzip, "bzip2": bz2, "xz": lzma}.get(program)
    return module.compress(data) if module else pyarrow.compress(data, program, asbytes=True)


def noise(count, size=20_000, prefix=""):
    return {f"{prefix}{number}.mp4": random.Random(number).randbytes(size) for number in range(count)}


def by_id(members):
    return {name.removesuffix(".mp4"): data for name, data in members.items()}


@pytest.fixture
def opened(monkeypatch):
    """The name of each local file that is opened."""
    names, open_file = [], LocalFile.open
    monkeypatch.setattr(LocalFile, "open", lambda file: names.append(Path(file.path).name) or open_file(file))
    return names


@pytest.mark.parametrize(("suffix", "program"), [*PROGRAMS.items(), ("tar", "gzip")])
def test_each_compression_is_read_also_in_several_streams_and_refused_when_cut_or_damaged(here, suffix, program):
    plain = pack("plain.tar", members := noise(5)).read_bytes()
    packed = compressed(program, plain[:30_000]) + compressed(program, plain[30_000:])
    (here / f"a.{suffix}").write_bytes(packed)
    assert listed(f"a.{suffix}") == by_id(members)
    # pyarrow writes no checksum, so only a header's damage would show.
    flipped_at = 4 if program in ("zstd", "lz4") else 70_000
    flipped = packed[:flipped_at] + b"\xff" * 5 + packed[flipped_at + 5 :]
    for name, data in {"cut": packed[:-5000], "flipped": flipped}.items():
        (here / f"{name}.{suffix}").write_bytes(data)
        (error,) = listed(f"{name}.{suffix}").values()
        assert "cut off or damaged" in error and f"{program} -dc < {name}.{suffix} > plain.tar" in error


def test_a_tar_that_was_decompressed_under_its_old_name_is_read():
    assert listed(str(pack("a.tar.gz", members := noise(2)))) == by_id(members)


@pytest.mark.parametrize("argument", ["set", "set/*", "set/*.tar.gz", "set/{0..1}.tar.gz"])
def test_shards_give_their_keys_and_sidecars(argument):
    for number in range(2):
        pack(f"set/{number}.tar.gz", {f"k{number}.video.mp4": "", f"k{number}.txt": f"text {number}"}, mode="w:gz")
    assert {source.ids()[0]: source.metadata for source in Sources(argument)} == {
        "k0": {"txt": "text 0"},
        "k1": {"txt": "text 1"},
    }


def test_a_rerun_reads_nothing_and_members_open_when_the_cache_is_gone(here, opened):
    for shard in range(4):
        pack(f"set/{shard}.tgz", {f"{n}.mp4": clip(n) for n in (2 * shard, 2 * shard + 1)}, mode="w:gz")
    extract("set")
    assert numbers() == {str(n): [n] for n in range(8)}
    shutil.rmtree(here / ".cache/framebank/tars")
    scanning.scans_in_memory().clear(), opened.clear()
    assert counts(extract("set")) == {"unchanged": 8} and not opened
    shutil.rmtree(here / ".cache")
    scanning.scans_in_memory().clear()
    assert len(list(pictures_at(source_of(Store("store"), "1"), [0]))) == 1
    pack("set/0.tgz", {"0.mp4": clip(0), "1.mp4": clip(9)}, mode="w:gz")
    assert counts(extract("set"))["extracted"] == 1 and numbers()["1"] == [9]


def test_lanes_share_one_decompression_of_each_shard_though_only_one_fits_in_the_cache(here, opened, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0.0005")
    members = {}
    for shard in range(4):
        members |= (packed := noise(20, prefix=f"{shard}-"))
        pack(f"set/{shard}.tgz", packed, mode="w:gz")
    sources = list(Sources("set"))
    opened.clear()
    for shard in range(4):
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(lambda source: (source.file_name(), source.open().read()), sources[20 * shard :][:20])
            assert [data == members[name] for name, data in found] == [True] * 20
    assert opened == [f"{shard}.tgz" for shard in range(4)]
    assert len(list((here / ".cache/framebank/tars").iterdir())) == 1


def test_a_shuffled_manifest_is_read_shard_by_shard(here, opened, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0.0003")
    for shard in range(4):
        pack(f"{shard}.tgz", noise(10), mode="w:gz")
    lines = [f"{shard}-{n},{shard}.tgz::{n}.mp4" for n in range(10) for shard in range(4)]
    (here / "list.csv").write_text("\n".join(["id,path", *lines]))
    assert listed("list.csv") == {f"{shard}-{n}": data for shard in range(4) for n, data in by_id(noise(10)).items()}
    assert len(opened) <= 3 * 4


def test_an_order_that_defeats_the_cache_is_named(monkeypatch, caplog):
    monkeypatch.setenv(LIMIT_VARIABLE, "0.0001")
    for shard in range(3):
        pack(f"{shard}.tgz", noise(3), mode="w:gz")
    for name, data in noise(3).items():
        assert [source_at(f"{shard}.tgz::{name}").open().read() for shard in range(3)] == [data] * 3
    assert "0.tgz: is decompressed again and again" in caplog.text


def test_a_bomb_and_a_tar_past_the_limit_are_refused_and_leave_nothing(here, opened, monkeypatch):
    (here / "bomb.tgz").write_bytes(gzip.compress(bytes(1 << 20)) * 10_000)
    assert "100 times its packed size" in listed("bomb.tgz")["bomb.tgz"]
    scanning.scans_in_memory().clear(), opened.clear()
    assert "gzip -dc" in listed("bomb.tgz")["bomb.tgz"] and not opened
    pack("a.tgz", members := noise(3), mode="w:gz")
    monkeypatch.setenv(LIMIT_VARIABLE, "0.00001")
    assert f"raise {LIMIT_VARIABLE}" in listed("a.tgz")["a.tgz"]
    assert not list((here / ".cache/framebank/tars").iterdir())
    monkeypatch.delenv(LIMIT_VARIABLE)
    assert listed("a.tgz") == by_id(members)


def test_a_remote_shard_is_fetched_once_and_a_broken_download_is_not_remembered(s3, proxy, web, quick_retries):
    upload(pack("set/a.tar.gz", members := noise(30, 100_000), mode="w:gz").parent, s3)
    proxy.fail(403, r"GET .*a\.tar\.gz", after=2)
    assert list(listed(s3)) == ["a.tar.gz"]
    proxy.reset()
    assert listed(s3) == by_id(members)
    assert len([request for request in proxy.requests if "range" in request.headers]) < 12
    shutil.copy("set/a.tar.gz", web.folder)
    assert listed(f"{web.url}/a.tar.gz?sig=hush") == by_id(members)


def test_deflate64(here):
    # The repeats are longer than plain deflate can say.
    data = 3 * random.Random(0).randbytes(20_000) + bytes(200_000)
    deflater = inflate64.Deflater()
    packed = deflater.deflate(data) + deflater.flush()
    with suppress(zlib.error):
        assert zlib.decompress(packed, -zlib.MAX_WBITS) != data
    members = {"sound": packed, "flipped": packed[:900] + b"wrong" + packed[905:], "short": packed[:900]}
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, written in members.items():
            archive.writestr(f"{name}.mp4", written)
            entry = archive.filelist[-1]
            entry.compress_type, entry.file_size, entry.CRC = 9, len(data), zlib.crc32(data)
    found = listed("a.zip")
    assert found.pop("sound") == data
    assert ["checksum" in error for error in found.values()] == [True, True]
