import functools
import io
import json
import os
import random
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

import framebank
from framebank.errors import FramebankError, VideoError
from framebank.pipeline.sources.archives import scanning
from framebank.pipeline.sources.finding.braces import expand_braces
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.store.id_lists import id_problem
from framebank.pipeline.store.store import Store
from tests.archives import counts, errors, extract, numbers, pack, private_cache  # noqa: F401
from tests.buckets import upload
from tests.videos import SHARED, needs_shared, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process", "private_cache")


@functools.cache
def clip(number, suffix="mp4"):
    """A video of one row, which shows `number`."""
    with tempfile.TemporaryDirectory() as folder:
        return write_video(f"{folder}/v.{suffix}", 1, first=number).read_bytes()


def listed(*arguments):
    """Each source's bytes, or else why it cannot be read, by its best id."""

    def content(source):
        try:
            with source.open() as stream:
                return stream.read()
        except VideoError as error:
            return str(error)

    return {source.ids()[0]: content(source) for source in Sources(arguments)}


def cut(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])


@pytest.mark.slow
@needs_shared
def test_real_clips_give_the_rows_of_plain_files_wherever_they_are_packed(here, s3, web):
    clips = {path.name: path.read_bytes() for path in sorted(SHARED.glob("data/msrvtt/**/*.mp4"))[:3]}
    (here / "plain").mkdir()
    for name, data in clips.items():
        (here / "plain" / name).write_bytes(data)
    pack("served/a.tar", clips), pack("served/a.zip", clips, zipfile.ZIP_DEFLATED)
    upload("served", s3)

    def rows(number, source):
        extract(source, f"store{number}", model="colour", frames=3)
        feature = Store(f"store{number}").feature()
        return {video: [values.tolist() for values in feature[video][:3]] for video in feature.ids}

    sources = ["plain", "served/a.tar", "served/a.zip", f"{s3}/a.tar", f"{s3}/*.zip", f"{web.url}/a.tar?sig=hush"]
    expected, *others = map(rows, range(len(sources)), sources)
    assert len(expected) == 3 and others == [expected] * 5
    assert not any(b"hush" in path.read_bytes() for path in here.glob("[s.][tc]*/**/*") if path.is_file())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tar", {"format": tarfile.GNU_FORMAT}),
        ("a.TAR", {"format": tarfile.PAX_FORMAT, "pax_headers": {"comment": "for the whole archive"}}),
        ("a.zip", {"force_zip64": True}),
        ("a.zip", {"compression": zipfile.ZIP_DEFLATED}),
    ],
)
def test_a_stored_path_opens_its_member_anywhere(name, options):
    generator = random.Random(0)
    members = {f"{stem}.mp4": generator.randbytes(3_000_000) for stem in ("é/日本 #1?", "long" * 40, "a::b")}
    pack(name, members | {"empty.mp4": b""}, **options)
    assert listed(name) == {name[:-4]: data for name, data in members.items()} | {"empty": b""}
    for member, data in members.items():
        with source_at(f"{name}::{member}").open() as stream:
            for position in (2_500_000, 10, 2_999_999, 4_000_000):
                assert stream.seek(position) == position and stream.read(70_000) == data[position:][:70_000]
    assert source_at(f"{name}::other.mp4").is_gone()


def test_every_way_to_name_shards(here, s3):
    for number in range(3):
        pack(f"set/shard-{number + 8:03}.tar", {f"k{number}.mp4": str(number)})
    (here / "list.txt").write_text("set/shard-008.tar\nset/shard-009.tar::k1.mp4\nset/shard-010.tar\n")
    upload("set", s3)
    for argument in ("set", "set/*.tar", "set/shard-{008..010}.tar", "list.txt", s3, s3 + "/shard-0{08,09,10}.tar"):
        assert listed(argument) == {"k0": b"0", "k1": b"1", "k2": b"2"}, argument
    assert listed("set/shard-009.tar::k1.mp4") == {"k1": b"1"}
    with pytest.raises(FramebankError, match=r"shard-011\.tar: no such file"):
        Sources("set/shard-{008..011}.tar")
    with pytest.raises(FramebankError, match="more than 1,000,000 archives"):
        Sources("set/{0..9999999999}.tar")
    assert list(errors(extract(s3 + "/shard-{010..011}.tar"))) == ["shard-011.tar::*", "shard-010.tar::k2.mp4"]


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
@pytest.mark.parametrize(
    "pattern", ["s{08..11}.tar", "s{8..11}.tar", "{a,b}/{2..0}{,x}.zip", "s{1}.tar", "{0..010}.tar"]
)
def test_braces_expand_as_in_a_shell(pattern):
    assert expand_braces(pattern) == subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True).split()


def test_keys_are_ids_and_sidecars_are_metadata(caplog):
    details = {"n": 3, "ok": True, "tags": ["é", 1], "none": None, "url": "x"}
    members = {"./a/1.video.mp4": "", "./a/1.json": json.dumps(details), "./a/1.txt": "\ufeffa cat\n", "./a/1.cls": "7"}
    members |= {"2.left.mp4": "", "2.right.mp4": "", "2.txt": "both", "2.left.txt": "left", "2.left.en.txt": "en"}
    members |= {"Mr. Bean.mp4": "", "Mr. Bean.json": "[1]", "3.mkv": "", "3.mp4": "", "3.json": "{", "3.npy": ""}
    members |= {"4.mp4": "", "4.txt": "x" * 2_000_000, "__meta__/5.mp4": "", "__MACOSX/a/._1.mp4": "", "._3.mp4": ""}
    for name in ("a.tar", "a.zip"):
        sources = Sources(pack(name, members))
        assert {source.ids()[0]: source.metadata for source in sources} == {
            "a/1": {"n": "3", "ok": "true", "tags": '["é", 1]', "none": "", "url": "x", "txt": "a cat", "cls": "7"},
            "2.left": {"txt": "left", "en.txt": "en"},
            "2.right": {"txt": "both"},
            "Mr. Bean": {"json": "[1]"},
            "3": None,
            "3.mkv": None,
            "4": None,
        }
        assert sources.passed_over.by_extension == {"hidden": 3, ".npy": 1}
        assert f"{name}::3.json: is not used as metadata: it is not valid JSON" in caplog.text
        assert f"{name}::4.txt: is not used as metadata: it is larger than 1 MiB" in caplog.text


def test_a_manifests_line_holds_for_all_members(here):
    pack("a.tar", {"k.mp4": "", "k.json": '{"split": "own", "n": 1}'})
    (here / "list.csv").write_text("path,id,start,end,split\na.tar,x,1,2,val\na.tar::k.mp4,y,,,test\n")
    assert [(source.ids()[0], source.clip[0], source.metadata) for source in Sources("list.csv")] == [
        ("x/k", 1, {"split": "val", "n": "1"}),
        ("y", 0, {"split": "test", "n": "1"}),
    ]


def test_a_key_that_repeats_across_shards_loses_no_video_and_keeps_its_metadata():
    for shard, number in (("s0", 1), ("s1", 2), ("s2", 1)):
        pack(f"set/{shard}.tar", {"k.mp4": clip(number), "k.txt": shard})
    assert counts(extract("set")) == {"extracted": 3}
    assert numbers() == {"k": [1], "s1/k": [2], "s2/k": [1]}
    assert counts(extract(["set/s2.tar", "set/s1.tar", "set/s0.tar"])) == {"unchanged": 3}
    framebank.export("store", "rows", format="npz", where=["txt=s1"])
    assert [str(path) for path in Path("rows").rglob("*.npz")] == ["rows/s1/k.npz"]


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_appending_and_repacking_extract_only_what_differs(name):
    padded = {number: clip(number).ljust(5000, b"\0") for number in (1, 2, 3, 4)}
    extract(pack(name, {"a.mp4": padded[1], "b.mp4": padded[2]}))
    assert counts(extract(pack(name, {"c.mp4": padded[3]}, mode="a"))) == {"extracted": 1, "unchanged": 2}
    # The member that differs has the same name, size and time stamp.
    repacked = pack(name, {"c.mp4": padded[3], "b.mp4": padded[4], "a.mp4": padded[1]})
    assert counts(extract(repacked)) == {"extracted": 1, "unchanged": 2}
    os.rename(name, f"moved-{name}")
    assert counts(extract(f"moved-{name}")) == {"moved": 3}
    assert numbers() == {"a": [1], "b": [4], "c": [3]}


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_a_cut_archive_costs_only_its_lost_members(name):
    members = {f"{number}.mp4": clip(number) for number in (1, 2, 3)}
    cut(name, pack(name, members).read_bytes().index(clip(2)) + 100)
    assert errors(extract(name)) == {
        f"{name}::2.mp4": f"the archive is cut off after 100 of its {len(clip(2)):,} bytes",
        f"{name}::*": "the archive is cut off in '2.mp4', and any later members are lost",
    }
    assert numbers() == {"1": [1]}
    assert counts(extract(pack(name, members))) == {"extracted": 2, "unchanged": 1}
    assert not list(Store("store").feature().failures())


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("kind", ["tar", "zip", "streamed zip"])
def test_no_cut_goes_unnoticed_or_gives_wrong_bytes(here, kind):
    members = {f"{'é' * number}{number}.mp4": random.Random(number).randbytes(700) for number in range(3)}
    if kind == "streamed zip":
        with zipfile.ZipFile(stream := Unseekable(), "w", zipfile.ZIP_DEFLATED) as archive:
            list(map(archive.writestr, members, members.values()))
    whole = stream.getvalue() if kind == "streamed zip" else pack(f"whole.{kind}", members).read_bytes()
    for size in range(0, len(whole.rstrip(b"\0")), 97):
        (path := here / f"{size}.{kind[-3:]}").write_bytes(whole[:size])
        found = listed(path)
        sound = {f"{key}.mp4": data for key, data in found.items() if isinstance(data, bytes)}
        assert sound.items() <= members.items()
        assert sound == members or path.name in found
        assert kind == "streamed zip" or len(sound) == sum(data in whole[:size] for data in members.values())


@pytest.mark.parametrize("damaged", [b"././@PaxHeader", b"?2.mp4"])
def test_a_damaged_header_costs_at_most_its_member(here, damaged):
    data = pack("a.tar", {"1.mp4": "one", "é2.mp4": "two", "3.mp4": "three"}).read_bytes()
    (here / "a.tar").write_bytes(data.replace(damaged, b"x" * len(damaged)))
    found = listed("a.tar")
    assert (found["1"], found["3"]) == (b"one", b"three")
    assert found["a.tar"] == "the archive is damaged after '1.mp4', and the members there are lost"


def test_joined_tars_are_read_to_the_end(here):
    (here / "ab.tar").write_bytes(b"".join(pack("part.tar", {f"{key}.mp4": key}).read_bytes() for key in "ab"))
    assert listed("ab.tar") == {"a": b"a", "b": b"b"}


def test_odd_members_of_a_tar():
    members = [("../../up.mp4", ""), ("/etc/abs.mp4", "abs"), ("twice.mp4", "old"), ("twice.mp4", "new")]
    pack("a.tar", [*members, ("in.zip", ""), ("x" * 2000 + ".mp4", "")])
    with tarfile.open("a.tar", "a") as archive:
        for name, kind, target in [
            ("soft.mp4", tarfile.SYMTYPE, "/etc/hostname"),
            ("hard.mp4", tarfile.LNKTYPE, "twice.mp4"),
            ("out.mp4", tarfile.LNKTYPE, "/etc/hostname"),
            ("pipe.mp4", tarfile.FIFOTYPE, ""),
            ("holes.mp4", tarfile.GNUTYPE_SPARSE, ""),
        ]:
            header = tarfile.TarInfo(name)
            header.type, header.linkname = kind, target
            archive.addfile(header)
    found = listed("a.tar")
    assert not any(id_problem(name) for name in Sources("a.tar").all_ids())
    assert [found.pop(name) for name in ("etc/abs", "twice", "hard")] == [b"abs", b"new", b"new"]
    causes = {"_/_/up": "leads out", "soft": "a link", "out": "a link", "pipe": "not a regular", "holes": "sparse"}
    for name, cause in (causes | {"in": "archive within an archive"}).items():
        assert cause in found.pop(name)
    assert list(found.values()) == ["its name is longer than 1,000 bytes, which is the limit"]


def test_odd_members_of_a_zip(here):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("secret.mp4", "x")
        archive.filelist[0].flag_bits |= 1
        for name in ("cafX.mp4", "naYYve.mp4", "win\\dows.mp4"):
            archive.writestr(name, "x")
        archive.writestr("flipped.mp4", "intact")
        archive.writestr("bomb.mp4", bytes(65 << 20), zipfile.ZIP_DEFLATED, 9)
        archive.writestr("liar.mp4", bytes(1 << 20), zipfile.ZIP_DEFLATED)
        archive.filelist[-1].file_size = 10
        archive.writestr("huge.mp4", "x")
        archive.filelist[-1].file_size = archive.filelist[-1].compress_size = 1 << 60
        archive.writestr("bz.mp4", "x", zipfile.ZIP_BZIP2)
    data = (here / "a.zip").read_bytes().replace(b"cafX", "café".encode("cp437")).replace(b"naYYve", "naïve".encode())
    (here / "a.zip").write_bytes(data.replace(b"intact", b"broken"))
    found = listed("a.zip")
    assert [found[name] for name in ("café", "naïve", "win/dows")] == [b"x"] * 3
    causes = {"secret": "encrypted", "flipped": "checksum", "bomb": "the limit is", "liar": "checksum", "bz": "7z x"}
    for name, cause in (causes | {"huge": "damaged"}).items():
        assert cause in found[name]


def test_files_that_are_no_readable_archives(here):
    (here / "set").mkdir()
    for name, data in {"empty.tar": b"", "page.tar": b"<html>" * 200, "page.zip": b"<html>"}.items():
        (here / "set" / name).write_bytes(data)
    assert listed("set") == {
        "empty.tar": "the archive is empty",
        "page.tar": "it is not a tar file, or is damaged",
        "page.zip": "it is not a zip file, or is one part of a split one",
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_a_remote_archive_is_listed_in_few_requests_and_only_once(s3, proxy, name):
    generator = random.Random(0)
    sizes = {"mp4": 50_000, "txt": 5}
    members = {f"{n}.{field}": generator.randbytes(size).hex() for n in range(200) for field, size in sizes.items()}
    upload(pack(f"set/{name}", members).parent, s3)

    def reads():
        return [request for request in proxy.requests if "range" in request.headers]

    proxy.reset()
    first = [(source.stamp(), source.metadata["txt"]) for source in Sources(s3)]
    assert len(first) == 200 and len(reads()) <= 15
    scanning.scans_in_memory().clear()
    proxy.reset()
    assert [(source.stamp(), source.metadata["txt"]) for source in Sources(s3)] == first
    assert not reads()
    assert source_at(f"{s3}/{name}::77.mp4").open().read().decode() == members["77.mp4"]
    assert len(reads()) <= 2


def test_a_scan_that_the_network_broke_is_not_remembered(s3, proxy, quick_retries):
    upload(pack("set/a.tar", {f"{number}.mp4": bytes(3 << 20) for number in range(2)}).parent, s3)
    proxy.fail(403, r"GET .*a\.tar", after=1)
    assert list(listed(s3)) == ["a.tar"]
    proxy.reset()
    assert list(listed(s3)) == ["0", "1"]


def test_a_shuffled_manifest_of_members_looks_each_archive_up_once(here, web):
    for shard in range(20):
        pack(web.folder / f"{shard}.tar", {f"{key}.mp4": "" for key in range(10)})
    (here / "list.txt").write_text("".join(f"{web.url}/{s}.tar::{k}.mp4\n" for k in range(10) for s in range(20)))
    assert len({source.stamp() for source in Sources("list.txt")}) == 200
    assert len(web.requests) <= 3 * 20
