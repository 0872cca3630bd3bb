"""A table that is read at once is what its rows give one by one."""

import random

import pytest

from framebank.errors import FramebankError
from framebank.pipeline.formats.tables import read_table
from framebank.pipeline.formats.whole_tables import read_whole

CELLS = ["a", "b", "NA", "007", "é", " x ", "\x1fx\x85", "\u2003x\xa0", '"a,b"', '"a""b"', 'a"b', '"a"b', "'=1"]
ODD_CELLS = ["", "id", ' "a,b"', '"a\nb"', '"', "a,b", "\0", "\ufeffa", '"a" "b"', '""', "\r", "\x0c"]
TOPS = ["id,x,y\n", "\ufeffTitle\r\n\r\nID, x ,x\r\n", "id,video,path,duration,added,features,x\n"]


def outcome(read):
    try:
        return read()
    except FramebankError as error:
        return str(error)


@pytest.mark.parametrize("top", TOPS)
def test_arrow_reads_no_table_differently(tmp_path, top):
    rng, path = random.Random(0), tmp_path / "t.csv"

    def by_rows():
        rows = read_table(path, {"id": ("id",), "path": ("path",)}, ["id"], with_others=True)
        return [
            (row.required("id"), {" ".join(name.split()): cell.strip() for name, cell in row.others.items()})
            for row in rows
        ]

    def at_once():
        table = read_whole(path)
        return [
            (name, {column: cells[n].as_py() for column, cells in table.cells.items() if cells[n].is_valid})
            for n, name in enumerate(table.ids.to_pylist())
        ]

    for _ in range(200):
        rows = (rng.choices(CELLS * 8 + ODD_CELLS, k=top.count(",") + 1) for _ in range(rng.randint(1, 3)))
        text = top + rng.choice(["\n", "\r\n", "\n\n", "\r"]).join(map(",".join, rows)) + rng.choice(["", "\n"])
        path.write_bytes(text.encode())
        assert outcome(at_once) == outcome(by_rows), text
