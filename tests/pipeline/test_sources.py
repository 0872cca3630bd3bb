import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from framebank.extractors.errors import FramebankError
from framebank.pipeline.id_lists import read_ids
from framebank.pipeline.sources import Sources


@pytest.fixture(autouse=True)
def files(here):
    for name in ("a.mp4", "B.MOV", "notes.txt", "._a.mp4", "sub/c.d.mkv", "sub/deep/a.mp4", ".hidden/e.mp4"):
        (here / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "videos" / name).touch()


def ids(*arguments):
    return [source.ids()[0] for source in Sources(arguments)]


def test_a_folder_gives_its_videos_at_any_depth(here):
    (here / "videos/sub/loop").symlink_to(here / "videos")
    assert ids("videos") == ids("./videos/") == ["B", "a", "sub/c.d", "sub/deep/a"]


def test_files_and_globs():
    assert ids("videos/sub/deep/a.mp4") == ["a"]
    assert ids("videos/**/*.mp4") == ["a", "sub/deep/a"]
    assert ids("videos/*") == ["B", "a", "sub/c.d", "sub/deep/a"]


@pytest.mark.parametrize("argument", ["nowhere", "videos/*.avi", "https://example.org/a.mp4"])
def test_a_source_that_is_not_there_is_named(argument):
    with pytest.raises(FramebankError) as error:
        Sources([argument])
    assert str(error.value).startswith(argument)


MANIFESTS = {
    "clean.csv": "path,id,start,end\nvideos/a.mp4,00607,1.5,62\nvideos/B.MOV,50E06,,\n",
    "excel.csv": "\ufeffsep=;\r\nMy videos;;;\r\n\r\n ID ;Path;Start (s);End\r\n00607;videos/a.mp4;1,5;1:02\r\n;;;\r\n"
    '"50E06";"videos/B.MOV"',
    "tabs.tsv": "Video ID\tfile\tnote\tstart_time\tend_time\n00607\tvideos/a.mp4\tx, y\t1.5\t62\n50E06\tvideos/B.MOV\n",
    "lines.jsonl": json.dumps({"path": "videos/a.mp4", "id": "00607", "start": 1.5, "end": 62})
    + '\n\n{"Path": "videos/B.MOV", "id": 50E06, "start": null}',
}


@pytest.mark.parametrize("name", [*MANIFESTS, "table.parquet"])
def test_manifests_as_people_save_them(here, name):
    if name in MANIFESTS:
        (here / name).write_text(MANIFESTS[name], newline="")
    else:
        columns = {"path": ["videos/a.mp4", "videos/B.MOV"], "id": ["00607", "50E06"], "start": [1.5, None]}
        pyarrow.parquet.write_table(pyarrow.table(columns | {"end": [62, None]}), name)
    assert [(source.path, source.given_id, source.clip) for source in Sources([name])] == [
        (str(here / "videos/a.mp4"), "00607", (1.5, 62)),
        (str(here / "videos/B.MOV"), "50E06", (0, math.inf)),
    ]


@pytest.mark.parametrize("lines", ["# mine\na.mp4\r\n\r\nsub/c.d.mkv", "videos/a.mp4\nvideos/sub/c.d.mkv\n"])
def test_paths_in_a_list_start_from_the_list_or_from_the_working_folder(here, lines):
    (here / "videos/list.txt").write_text(lines, newline="")
    assert [s.path for s in Sources(["videos/list.txt"])] == [
        str(here / "videos" / n) for n in ("a.mp4", "sub/c.d.mkv")
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"name,size\nx,1\n", "no header row with these columns: path"),
        (b"path,start\na.mp4,soon\n", "line 2: its start, 'soon', is not a time"),
        (b"path,start,end\na.mp4,5,2\n", "line 2: it ends at 2 s"),
        (b"path,start (ms)\na.mp4,5000\n", "must be in seconds"),
        (b"path,id\na.mp4,../../x\n", "line 2: the id '../../x'"),
        (b"path,id\na,b.mp4,x\n", "line 2: it has more cells than the header"),
        (b'path,id\n"a.mp4,x\nb.mp4,y\n', "line 2: a quotation mark opens here"),
        (b"path,id\n,x\n", "line 2: it has no path"),
        (b"path\nhttp://example.org/a.mp4\n", "is a URL"),
        ("path\né.mp4".encode("utf-16"), "is not UTF-8"),
        (b"path\n" + b"x" * 2_000_000, "line 2: it is longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_named_with_its_cause(here, content, cause):
    (here / "list.csv").write_bytes(content)
    with pytest.raises(FramebankError) as error:
        ids("list.csv")
    assert str(error.value).startswith("list.csv")
    assert cause in str(error.value)


@pytest.mark.parametrize("text", ["00607\r\n\r\n a b \r\n", "Video ID;note\n00607;x\na b;y", 'id\n"00607"\na b\n'])
def test_id_lists(here, text):
    (here / "ids.txt").write_text(text, newline="")
    assert read_ids("ids.txt") == {"00607", "a b"}
