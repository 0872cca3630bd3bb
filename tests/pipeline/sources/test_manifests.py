import json
import math

import pyarrow
import pyarrow.parquet
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.store.store import Store
from tests.videos import numbers_in, write_video


@pytest.fixture(autouse=True)
def files(here):
    for name in ("a.mp4", "B.MOV", "notes.txt", "._a.mp4", "sub/c.d.mkv", "sub/deep/a.mp4", ".hidden/e.mp4"):
        (here / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "videos" / name).touch()


def ids(*arguments):
    return [source.ids()[0] for source in Sources(arguments)]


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
        (b"path,start_ms,end\na.mp4,5000,6000\n", "only one names its unit"),
        (b'path,start_ms\na.mp4,"5,000"\n', "thousands or decimals"),
        (b"path;start_ms\na.mp4;1.500\n", "thousands or decimals"),
        (b"path,time_start,clip_start\na.mp4,1,2\n", "both 'clip_start' and 'time_start'"),
        (b'path,note\na.mp4,"x\nb.mp4,y\nc.mp4,"z"\n', "line 2: a quotation mark opens here"),
        (b'path,note\na.mp4,"x\nb.mp4,y\nc.mp4,5"\n', "line 2: a quotation mark opens here"),
        (b"a.mp4 1.5 3\n", "line 1: '1.5 3' follows the path"),
        (b"a.mp4,10,20\n", "line 1: '10,20' follows the path"),
        (b"a.mp4,first\n", "line 1: 'first' follows the path"),
        (b"path,id\na.mp4,../../x\n", "line 2: the id '../../x'"),
        (b"path,id\na,b.mp4,x\n", "line 2: it has more cells than the header"),
        (b'path,id\n"a.mp4,x\nb.mp4,y\n', "line 2: a quotation mark opens here"),
        (b"path,id\n,x\n", "line 2: it has no path"),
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


def listed(here, text, name="list.csv"):
    (here / "videos" / name).write_text(text, newline="")
    return [(source.path.removeprefix(f"{here}/videos/"), source.clip) for source in Sources([f"videos/{name}"])]


WHOLE = (0, math.inf)


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("label,youtube_id,time_start,time_end,split", "run,a,2,4.5,train"),
        (
            "narration_timestamp,start_timestamp,stop_timestamp,start_frame,stop_frame",
            "00:00:03.000,00:00:02.00,00:00:04.50,120,270",
        ),
        ("start_ms,end_ms", "2000,4500"),
        ("startTimeMs,endTimeMs", "2000,4500"),
        ("Start (ms),End [ms]", "2000,4500"),
        ("start_us,end_s", "2000000,4.5"),
        ("t_start,t_end", "2,4.5"),
        ("clip_start_sec,clip_end_sec,video_duration", "2,4.5,60"),
        ("Start (h:mm:ss),End (mm:ss)", "0:00:02,00:04.5"),
        ("start,duration", "2,2.5"),
        ("start_ms,duration_ms", "2000,2500"),
        ("onset,Length (seconds)", "2,2.5"),
        ("start,end,duration", "2,4.5,60"),
        ('"start\n(s)","end\n(s)"', "2,4.5"),
    ],
)
def test_clip_times_under_the_headings_of_the_field(here, headings, cells):
    assert listed(here, f"{headings},path\n{cells},a.mp4\n") == [("a.mp4", (2, 4.5))]
    assert listed(here, f"path,{headings}\na.mp4,{cells}\n") == [("a.mp4", (2, 4.5))]


def test_time_headings_in_json_lines_and_parquet(here):
    row = {"path": "videos/a.mp4", "start_ms": 2000, "duration_ms": 2500}
    (here / "list.jsonl").write_text(json.dumps({"path": "videos/B.MOV"}) + "\n" + json.dumps(row))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "list.parquet")
    assert ids("list.jsonl", "list.parquet") == ["B", "a_2_4.5", "a_2_4.5"]


def test_a_kinetics_file_that_is_already_cut_is_not_cut_again(here):
    assert listed(here, "path,time_start,time_end\nx_000003_000013.mp4,3,13\n") == [("x_000003_000013.mp4", WHOLE)]


@pytest.mark.parametrize(
    ("headings", "cells", "named"),
    [
        ("start_frame,end_frame", "10,20", "start_frame"),
        ("start (frames),end (frames)", "10,20", "start (frames)"),
        ("from,to", "0:01,0:02", "from"),
        ("action_start,action_end", "1,2", "action_start"),
        ("offset,duration", "1,2", "offset"),
        ("start,length", "1,2", "length"),
        ("start,end_frame", "1,50", "end_frame"),
        ("end,duration", "3,2", "duration"),
        ("timestamps", '"[[1.0, 2.5], [3, 4]]"', "timestamps"),
        ("segment", "1.5-3s", "segment"),
    ],
)
def test_an_unclear_time_column_stops_the_job_before_any_work(here, headings, cells, named):
    (here / "list.csv").write_text(f"path,{headings}\nvideos/B.MOV\nvideos/a.mp4,{cells}\n")
    with pytest.raises(FramebankError) as error:
        framebank.extract(["videos", "list.csv"], "store", model="number")
    assert f"list.csv, line 3: the column {named!r} may be a time" in str(error.value)
    assert not (here / "store").exists()


def test_other_columns_that_may_be_times_are_named_once(here, caplog):
    text = "path,duration,upload_time,start_date,from,title\n" + "a.mp4,60,12:30,2020-01-02,Paris,x\n" * 2
    assert listed(here, text) == [("a.mp4", WHOLE)] * 2
    assert [record.getMessage().partition("not used: ")[2] for record in caplog.records] == [
        "'duration', 'upload_time', 'start_date', 'from'"
    ]


@pytest.mark.usefixtures("in_process")
def test_only_the_clips_are_extracted(here):
    write_video("six.mp4", 60)
    (here / "list.csv").write_text("path,start_timestamp,stop_timestamp\nsix.mp4,0:01,0:02\nsix.mp4,0:04,0:06\n")
    framebank.extract("list.csv", "store", model="number")
    feature = Store("store").feature()
    assert {video: numbers_in(feature[video].features) for video in feature.ids} == {
        "six_1_2": [15],
        "six_4_6": [45, 55],
    }


@pytest.mark.parametrize("caption", ["A dog runs.\nIt stops, then sits.", 'One,\r\n\r\n""two"", 3,\n', "1, a\n2, b"])
def test_a_quoted_cell_may_hold_line_breaks(here, caption):
    expected = [("a.mp4", WHOLE), ("B.MOV", WHOLE)]
    assert listed(here, f'path,caption\r\na.mp4,"{caption}"\r\nB.MOV,x\r\n') == expected
    assert listed(here, f'caption,path\r\n"{caption}",a.mp4\r\nx,B.MOV\r\n') == expected


def test_paths_from_windows_and_macos(here):
    composed, decomposed = "\u00e9t\u00e9", "e\u0301te\u0301"
    (here / "videos" / composed).mkdir()
    names = [f"{decomposed}.mp4", f"{composed}/{decomposed}.mp4", "back\\slash.mp4"]
    for name in names:
        (here / "videos" / name).touch()
    lines = [".\\sub\\deep\\a.mp4", f"{composed}.mp4", f"{decomposed}\\{composed}.mp4", "back\\slash.mp4"]
    assert [path for path, _ in listed(here, "\r\n".join(["path", *lines]))] == ["sub/deep/a.mp4", *names]


@pytest.mark.parametrize("name", ["list.txt", "train.csv"])
def test_lines_of_a_path_and_a_label(here, name, caplog):
    text = 'a.mp4 0\nmy clip 2.mp4 17\n"x y.avi" playing guitar\nB.MOV\t-1\nsub/c.d.mkv,3\n'
    assert [path for path, _ in listed(here, text, name)] == [
        "a.mp4",
        "my clip 2.mp4",
        "x y.avi",
        "B.MOV",
        "sub/c.d.mkv",
    ]
    assert caplog.text.count("taken for a label") == 1


def test_a_file_whose_name_looks_like_a_path_and_a_label(here):
    (here / "videos/a.mp4 2").touch()
    assert listed(here, "a.mp4 2\n", "list.txt") == [("a.mp4 2", WHOLE)]
