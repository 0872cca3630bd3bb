import bz2
import gzip
import json
import lzma
import math
import shlex
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.formats import table_files, tables
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.store.id_lists import read_ids
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("here")

WHOLE = (0, math.inf)
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".XZ": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
TEXTS = {
    ".csv": "id,path,views\n007,a.mp4,1.10\n",
    ".jsonl": '{"id": "007", "path": "a.mp4", "views": 1.10}\n',
    ".json": '\ufeff[\n {"id": "007",\n  "path": "a.mp4", "views": 1.10}\n]',
}


def lines(*names):
    return [(s.path.rpartition("/")[2], s.given_id, s.clip, s.metadata) for s in Sources(names)]


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("suffix", TEXTS)
def test_a_table_may_be_compressed(here, suffix, packing):
    (path := here / f"list{suffix}{packing}").write_bytes(PACKERS[packing](TEXTS[suffix].encode()))
    assert lines(path) == [("a.mp4", "007", WHOLE, {"views": "1.10"})]
    assert read_ids(path) == {"007"}


@pytest.mark.parametrize("packing", list(PACKERS)[1:])
def test_a_compressed_list_is_read_to_its_end_or_refused(here, packing):
    parts = [PACKERS[packing](f"{name}.mp4\n".encode() * 50) for name in "ab"]
    (path := here / f"list.txt{packing}").write_bytes(b"".join(parts))
    assert len(lines(path)) == 100
    for damaged in (parts[0] + parts[1][:-6], b"a.mp4\n" * 9):
        path.write_bytes(damaged)
        with pytest.raises(FramebankError, match=rf"list.txt{packing}: cannot be read: \w"):
            lines(path)


def test_a_compressed_manifest_at_a_url(web):
    (web.folder / "v1.2.jsonl.gz").write_bytes(gzip.compress(TEXTS[".jsonl"].encode()))
    assert [source.path for source in Sources(f"{web.url}/v1.2.jsonl.gz?Signature=x")] == [f"{web.url}/a.mp4"]


def test_a_compressed_table_has_a_limit(here, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_INFLATION_FROM_BYTES", 10_000)
    monkeypatch.setattr(tables, "MAX_JSON_BYTES", 1000)
    (here / "my list.csv.gz").write_bytes(gzip.compress(b"path\n" + b"\n" * 100_000))
    with pytest.raises(FramebankError, match=r"inflates past the limit .* gzip -dk 'my list\.csv\.gz'"):
        lines("my list.csv.gz")
    (here / "list.json.gz").write_bytes(gzip.compress(b"[]" + b" " * 2000))
    with pytest.raises(FramebankError, match="is larger than"):
        lines("list.json.gz")


def test_a_json_array_of_paths(here):
    (here / "list.json").write_text('["a.mp4", "b.mp4"]')
    assert [line[0] for line in lines("list.json")] == ["a.mp4", "b.mp4"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("list.json", '{"videos": [{"path": "a.mp4"}]}', "is not a JSON array .*jq"),
        ("list.json", '{"path": "a.mp4"}\n{"path": "b.mp4"}\n', r"end its name in \.jsonl"),
        ("list.json", '[{"name": "a"}]', "these columns: path"),
        ("list.json", '[{"path": "a.mp4"}, 3]', "item 2: it is not a JSON object"),
        ("list.json", '[{"path": "a.mp4"}, {"pa', "is not valid JSON"),
        ("list.json", '[{"video": {"bytes": "AAAA", "path": "a.mp4"}}]', "item 1: its path is not text"),
        ("list.xlsx", "PK", r"is a spreadsheet.* soffice --headless --convert-to .* list\.xlsx$"),
        ("list.csv", "", "has no header row"),
    ],
)
def test_a_file_that_is_no_manifest_is_refused_with_its_cause(here, name, text, cause):
    (here / name).write_text(text)
    with pytest.raises(FramebankError, match=f"^{name}.*{cause}"):
        Sources(name).require_any()


@pytest.mark.usefixtures("in_process")
def test_json_beside_videos_is_no_manifest(here):
    (here / "videos").mkdir()
    write_video("videos/a.mp4", 10)
    (here / "videos/a.info.json").write_text('{"url": "other.mp4"}')
    (here / "videos/list.json").write_text('[{"path": "other.mp4"}]')
    assert [line[0] for line in lines("videos", "videos/*")] == ["a.mp4", "a.mp4"]
    report = framebank.extract(["videos/a.info.json", "videos/a.mp4"], "store", model="number")
    assert report.failed == 1
    assert list(framebank.open("store").feature()) == ["a"]


def test_hugging_faces_struct_of_bytes_and_path(here):
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    rows = {"video": [{"bytes": None, "path": "a.mp4"}], "label": [1]}
    pq.write_table(pa.table(rows | {"video": pa.array(rows["video"], kind)}), "hub.parquet")
    (here / "hub.jsonl").write_text(json.dumps({name: cells[0] for name, cells in rows.items()}))
    assert lines("hub.parquet", "hub.jsonl") == [("a.mp4", None, WHOLE, {"label": "1"})] * 2


@pytest.mark.slow
def test_videos_inside_a_table_are_refused_with_the_command_that_writes_them_out(here):
    cells = [{"bytes": b"1", "path": "../a.mp4"}, {"bytes": b"2", "path": "a.mp4"}, {"bytes": b"3", "path": None}]
    pq.write_table(pa.table({"video": cells, "label": [1, 2, 3]}), "hub.parquet")
    with pytest.raises(FramebankError, match="holds the files themselves") as error:
        lines("hub.parquet")
    subprocess.run([sys.executable, *shlex.split(str(error.value).partition("\n")[2])[1:]], check=True)
    found = [(source.open().read(), source.metadata["label"]) for source in Sources("hub.parquet.paths.parquet")]
    assert found == [(b"1", "1"), (b"2", "2"), (b"3", "3")]


@pytest.mark.parametrize("heading", ["url", "contentUrl"])
def test_a_column_of_urls(here, heading):
    (here / "list.csv").write_text(f"videoid,duration,{heading}\n105,PT00H00M02S,http://127.0.0.1:9/b.mp4\n")
    assert lines("list.csv") == [("b.mp4", "105", WHOLE, {"duration": "PT00H00M02S"})]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "id,path\n"), ("a.json", "[]"), ("a.jsonl", ""), ("a.txt", ""), ("a.parquet", None)]
)
def test_a_manifest_without_rows_is_no_fault(here, name, text):
    if text is None:
        pq.write_table(pa.table({"path": pa.array([], pa.string())}), name)
    else:
        (here / name).write_text(text)
    assert not framebank.extract(name, "store", model="number").failed
    (here / "empty").mkdir()
    for other in ("empty", "gone.csv", "*.tsv"):
        with pytest.raises(FramebankError, match=r"no videos found|no such file"):
            Sources([name, other]).require_any()


COLUMNS = {"Path": "p", "start": "soon", "video_id": "v", "start_frame": "3", "end (frames)": "4", "=sum": "-5"}
HEADINGS = ["metadata_Path", "metadata_start", *list(COLUMNS)[2:]]
LISTED = [
    {"id": "-a", "video": "-a", "path": "a.mp4", "duration": 9, "start": None, "end": None},
    {"id": "imported", "video": "imported", "path": None, "duration": 9, "start": None, "end": None},
    {"id": "clip", "video": "clip", "path": "b.mp4", "duration": 1.5, "start": 1.5, "end": 3},
    {"id": "rest", "video": "rest", "path": "b.mp4", "duration": 6, "start": 3, "end": None},
]


@pytest.mark.parametrize("name", ["list.csv", "list.tsv", "list.jsonl", "list.json", "list.parquet"])
def test_the_table_of_list_is_a_manifest(here, name):
    own = [row | {"added": "2024-03-05T01:00:00Z", "features": ["number@1fps"]} for row in LISTED]
    rows = [row | dict(zip(HEADINGS, COLUMNS.values(), strict=True)) for row in own]
    if name.endswith("sv"):
        cells = [list(rows[0]), *(["" if cell is None else str(cell) for cell in row.values()] for row in rows)]
        separator = "," if name.endswith("csv") else "\t"
        (here / name).write_text("\n".join(separator.join(map(tables.escape_formula, row)) for row in cells))
    elif name.endswith("jsonl"):
        (here / name).write_text("\n".join(map(json.dumps, rows)))
    elif name.endswith("json"):
        (here / name).write_text(json.dumps([row | {"metadata": COLUMNS} for row in own]))
    else:
        pq.write_table(pa.Table.from_pylist(rows), name)
    assert lines(name) == [
        ("a.mp4", "-a", WHOLE, COLUMNS),
        ("b.mp4", "clip", (1.5, 3), COLUMNS),
        ("b.mp4", "rest", (3, math.inf), COLUMNS),
    ]
    assert read_ids(here / name) == {row["id"] for row in LISTED}


def test_the_table_of_list_with_further_or_respelled_headings(here):
    (here / "list.csv").write_text("ID ;Video;Path;Duration;Added;Features; Start ;END;team\na;a;a.mp4;9;;;1;2;''=x\n")
    (here / "gone.csv").write_text(
        "id,video,path,duration,added,features,removed,metadata_removed\na,a,a.mp4,,,,1,no\n"
    )
    assert lines("gone.csv") == [("a.mp4", "a", WHOLE, {"removed": "no"})]
    assert lines("list.csv") == [("a.mp4", "a", (1, 2), {"team": "'=x"})]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet"])
def test_what_list_writes_makes_the_same_store_again(here, suffix):
    write_video("a.mp4", 40)
    text = "id,path,start,end,video,duration,note,n\n-a,a.mp4,,,v,9,'=x,-5\n007,a.mp4,1,2.5,,,@y,07\nz,a.mp4,2,,,,,\n"
    (here / "first.csv").write_text(text)
    framebank.extract("first.csv", "first", model="number")
    framebank.list_videos("first", out=f"all{suffix}")
    assert framebank.extract(f"all{suffix}", "first").unchanged == 3
    framebank.extract(f"all{suffix}", "second", model="number")
    for store in map(framebank.open, ("first", "second")):
        feature = store.feature()
        assert {video: (feature[video].end.tolist(), store.metadata(video)) for video in feature} == {
            "-a": ([1, 2, 3, 4], {"video": "v", "duration": "9", "note": "'=x", "n": "-5"}),
            "007": ([2, 2.5], {"note": "@y", "n": "07"}),
            "z": ([3, 4], {}),
        }
