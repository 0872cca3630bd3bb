import csv
import datetime
import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet
import pytest

from framebank.errors import FramebankError
from framebank.pipeline.sources.finding.manifests import read_manifest


def lines_of(path):
    return list(read_manifest(path, print))


def parquet(here, **columns):
    count = len(next(iter(columns.values())))
    pyarrow.parquet.write_table(pa.table({"path": ["a.mp4"] * count} | columns), here / "list.parquet")
    return lines_of(here / "list.parquet")


NANOSECONDS = 1709600400123456789


@pytest.mark.parametrize(
    ("cell", "kind", "text"),
    [
        (NANOSECONDS, pa.timestamp("ns"), "2024-03-05 01:00:00.123456789"),
        (NANOSECONDS, pa.timestamp("ns", "+02:00"), "2024-03-05 03:00:00.123456789+02:00"),
        (-1, pa.timestamp("ns"), "1969-12-31 23:59:59.999999999"),
        (1709600400500, pa.timestamp("ms", "UTC"), "2024-03-05 01:00:00.500000+00:00"),
        (1709600400 * 10**9, pa.timestamp("ns"), "2024-03-05 01:00:00"),
        ([NANOSECONDS], pa.list_(pa.timestamp("ns")), '["2024-03-05 01:00:00.123456789"]'),
        ({"binary": 1}, pa.struct({"binary": pa.duration("ns")}), '{"binary": "0:00:00.000000001"}'),
        (90_000, pa.duration("s"), "25:00:00"),
        (3_600_000_000_001, pa.time64("ns"), "01:00:00.000000001"),
        (datetime.date(2024, 3, 5), pa.date32(), "2024-03-05"),
        (Decimal("0.00000010"), pa.decimal128(10, 8), "0.00000010"),
        (0.1, pa.float32(), "0.1"),
        (math.nan, pa.float32(), ""),
        (2**63 - 1, pa.int64(), "9223372036854775807"),
        ("007", pa.dictionary(pa.int8(), pa.string()), "007"),
    ],
    ids=str,
)
def test_a_parquet_cell_keeps_its_digits(here, cell, kind, text):
    assert [line.metadata for line in parquet(here, x=pa.array([None, cell], kind))] == [{"x": ""}, {"x": text}]


def test_a_parquet_column_that_cannot_be_read_is_named(here):
    with pytest.raises(FramebankError, match=r"list\.parquet: the column 'x' cannot be read"):
        parquet(here, x=pa.array([2**60], pa.timestamp("ms")))


@pytest.mark.parametrize(("unit", "per_second"), [("ms", 10**3), ("ns", 10**9)])
def test_arrow_durations_are_times_in_their_own_unit(here, unit, per_second):
    start, end = (pa.array([count], pa.duration(unit)) for count in (per_second + 1, 90_000 * per_second))
    assert parquet(here, start=start, end=end)[0].clip == (1 + 1 / per_second, 90_000)


def test_ids_that_are_floats_or_bytes(here):
    assert [line.given_id for line in parquet(here, id=[7.0, math.nan])] == ["7", None]
    assert parquet(here, id=["é".encode()])[0].given_id == "é"
    with pytest.raises(FramebankError, match=r"line 1: its id, 7.1e\+18, .* has lost digits"):
        parquet(here, id=[7.1e18])


def test_json_cells_are_kept_as_typed(here):
    cells = {"a": "1.10", "b": '[1, 2.50, "3", null]', "c": '{"é": [1E3, true]}', "d": "-Infinity"}
    pairs = ", ".join(f'"{name}": {text}' for name, text in cells.items())
    (here / "list.jsonl").write_text(f'{{"path": "a.mp4", "id": NaN, "e": NaN, {pairs}}}')
    [line] = lines_of(here / "list.jsonl")
    assert (line.given_id, line.metadata) == (None, cells | {"e": ""})


@pytest.mark.parametrize("sentence", ["a dog runs, ", "a dog runs,\nand stops. "])
def test_a_long_cell_is_read_up_to_the_limit(here, sentence):
    transcript = (sentence * (900_000 // len(sentence))).strip()
    for text in (transcript, transcript * 2):
        with (here / "list.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["path", "said"], ["a.mp4", text], ["b.mp4", "x"]])
        if text is transcript:
            assert [line.metadata["said"] for line in lines_of(here / "list.csv")] == [transcript, "x"]
    with pytest.raises(FramebankError, match=r"line 2: .* longer than 1,000,000 characters"):
        lines_of(here / "list.csv")


@pytest.mark.parametrize("heading", ["url", "contentUrl", "Video URL"])
def test_a_url_is_the_path_unless_there_is_another(here, heading):
    url = "http://127.0.0.1:9/a.mp4"
    (here / "web.csv").write_text(f"videoid,{heading}\n105,{url}\n")
    (here / "local.csv").write_text(f"{heading},file\n{url},a.mp4\n")
    assert [line[:2] for line in lines_of(here / "web.csv")] == [(url, "105")]
    assert [(line.path, line.metadata) for line in lines_of(here / "local.csv")] == [
        (str(here / "a.mp4"), {heading: url})
    ]


def test_hours_and_minutes_are_not_read_as_minutes_and_seconds(here):
    (here / "list.csv").write_text("path,Start (hh:mm),End (hh:mm)\na.mp4,1:30,1:45\n")
    with pytest.raises(FramebankError, match="may be a time, but its meaning is unclear"):
        lines_of(here / "list.csv")


def test_lines_of_a_folder_of_frames_and_a_label(here):
    for folder in ("a", "take 2"):
        (here / folder).mkdir()
        for name in ("img_1.jpg", "img_2.jpg", "img_3.jpg", "flow_x_1.jpg"):
            (here / folder / name).touch()
    (here / "list.txt").write_text("a 3 7\na 8\ntake 2\ntake 2 3 9\n")
    assert [(line.path, line.metadata.get("label")) for line in lines_of(here / "list.txt")] == [
        (str(here / folder), label) for folder, label in [("a", "7"), ("a", "8"), ("take 2", None), ("take 2", "9")]
    ]
    (here / "list.txt").write_text("a 10 20\n")
    with pytest.raises(FramebankError, match="'10 20' follows the path"):
        lines_of(here / "list.txt")
