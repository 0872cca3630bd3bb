"""An export loses nothing: not to an interruption, a full disk, or files that others put beside its own."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow.parquet
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.exchange.reading import readers
from framebank.pipeline.exchange.writing import replacing
from tests.stores import fill

pytestmark = pytest.mark.usefixtures("here")

FORMATS = ["npz", "npy", "h5", "parquet", "bigfile"]
FILE_EVENTS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.chmod"}


def rows(value):
    return np.full((3, 64), value)


def content(path):
    """What a reader gets from each name."""
    path = Path(path)
    files = path.rglob("*") if path.is_dir() else [path]
    return {str(file.relative_to(path)): file.read_bytes() for file in files if file.is_file()}


@pytest.fixture(params=["exchange", "links"])
def either_switch(request, monkeypatch):
    if request.param == "links":
        # A C library without renameat2, as that of macOS is.
        monkeypatch.setattr(replacing, "ctypes", SimpleNamespace(CDLL=lambda name: SimpleNamespace()))


def export_until(step, signal_number, format):
    """Export in a child that is signalled before its file operation number `step`. Says whether it got that far.

    The count begins with the first operation on the export's folder.
    """
    if not (child := os.fork()):
        steps, status, has_begun = itertools.count(), 1, False

        def interrupt(event, arguments):
            nonlocal has_begun
            has_begun = has_begun or (event in FILE_EVENTS and "place" in str(arguments[0]))
            if has_begun and event in FILE_EVENTS and next(steps) == step:
                os.kill(os.getpid(), signal_number)

        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            sys.addaudithook(interrupt)
            framebank.export("after", "place/out", format=format)
            status = 0
        except KeyboardInterrupt:
            status = 2
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 1
    return status != 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_leaves_the_old_one_or_the_new_one(either_switch, signal_number):
    fill("before", "words", {"both": rows(1), "old/only": rows(2)})
    fill("after", "words", {"both": rows(3), "new/only": rows(4)})
    for store in ("before", "after"):
        framebank.export(store, f"{store}.out")
    versions, seen = [content("before.out"), content("after.out")], []
    for step in itertools.count():
        shutil.rmtree("place", ignore_errors=True)
        shutil.copytree("before.out", "place/out")
        if not export_until(step, signal_number, "npz"):
            break
        seen.append(versions.index(content("place/out")))
        ids = {unit for items in readers.read_export(Path("place/out"), False)[1] for unit in items.ids}
        assert ids == {"both", ["old/only", "new/only"][seen[-1]]}
        framebank.export("after", "place/out")
        assert content("place/out") == versions[1]
        assert os.listdir("place") == ["out"]
        assert not any(path.is_symlink() for path in Path("place").rglob("*"))
    assert seen == sorted(seen)
    assert set(seen) == {0, 1}


@pytest.mark.parametrize("format", ["npz", "npy", "bigfile"])
@pytest.mark.parametrize("work", ["added", "added array", "edited file", "edited description", "link"])
def test_an_export_deletes_nobodys_work(here, format, work):
    fill("store", "words", {"a": rows(1)})
    framebank.export("store", "out", format=format)
    description = here / "out/description.json"
    if work == "added":
        (here / "out/labels.csv").write_text("mine")
    elif work == "added array":
        np.save("out/mean.npy", rows(1))
    elif work == "link":
        (here / "out/videos").symlink_to(here / "store")
    elif work == "edited file":
        file = here / "out" / next(iter(json.loads(description.read_text())["files"]))
        file.write_bytes(file.read_bytes()[:-1] + b"x")
    else:
        description.write_text(json.dumps(json.loads(description.read_text()) | {"licence": "CC0"}, indent=2))
    description.touch()
    before = content("out")
    with pytest.raises(FramebankError, match="exists, and"):
        framebank.export("store", "out", format=format)
    assert content("out") == before


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_copied_export_is_replaced_through_a_link_and_stays_private(here, format, pool):
    fill("store", "words", {"a": rows(1), "b": rows(2)}, rows_per_shot=2)
    framebank.export("store", "first", format=format, pool=pool)
    subprocess.run(["cp", "-r", "first", "copy"], check=True)
    (here / "copy").chmod(0o700)
    (here / "out").symlink_to("copy")
    framebank.export("store", "out", format=format, pool=pool, ids=["a"])
    assert framebank.import_features("copy", "other", "words").videos == 1
    assert (here / "copy").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("work", ["dataset", "value", "column", "filter"])
def test_an_edited_h5_or_parquet_export_is_kept(work):
    fill("store", "words", {"a": rows(1)})
    format = "h5" if work in ("dataset", "value") else "parquet"
    framebank.export("store", "out", format=format)
    if format == "h5":
        with h5py.File("out", "r+") as file:
            file.create_dataset("labels", data=[1]) if work == "dataset" else file["features"].__setitem__(0, 5)
    else:
        table = pyarrow.parquet.read_table("out")
        pyarrow.parquet.write_table(table.append_column("label", [[1, 2, 3]]) if work == "column" else table[:1], "out")
    with pytest.raises(FramebankError, match="was changed after the export"):
        framebank.export("store", "out", format=format)


@pytest.mark.parametrize("system_call", ["fsync", "replace"])
def test_a_file_that_arrives_during_an_export_is_kept(here, monkeypatch, either_switch, system_call):
    """The new files are synced before the old folder is last checked, and the first rename comes after that check."""
    fill("store", "words", {"a": rows(1)})
    framebank.export("store", "out")
    original = getattr(os, system_call)

    def add_file_first(*arguments):
        if any(here.glob(".*/*/description.json")):  # the new export is written
            monkeypatch.setattr(os, system_call, original)
            (here / "out/labels.csv").write_text("mine")
        original(*arguments)

    monkeypatch.setattr(os, system_call, add_file_first)
    if system_call == "fsync":
        with pytest.raises(FramebankError, match="was changed while"):
            framebank.export("store", "out")
    else:
        framebank.export("store", "out")
    assert sorted(os.listdir("out")) == ["a.npz", "description.json", "labels.csv"]


def test_a_second_export_to_one_path_is_refused_while_the_first_runs(here):
    fill("store", "words", {"a": rows(1)})
    with replacing.staged(here / "out"), pytest.raises(FramebankError, match="another export"):
        framebank.export("store", "out")


@pytest.mark.parametrize("out", ["store/words@1fps/all.h5", "link/x/all.h5", "store/new@1fps/x", "store/derived/x"])
def test_no_export_lands_in_a_folder_that_a_store_manages(here, out):
    fill("store", "words", {"a": rows(1)})
    fill("second", "words", {"a": rows(1)})
    (here / "link").symlink_to("store/words@1fps")
    before = set((here / "store").rglob("*"))
    with pytest.raises(FramebankError, match="manages"):
        framebank.export("second", out, format="h5")
    assert set((here / "store").rglob("*")) == before
    assert framebank.export("store", "store/exports/me@work.h5", format="h5") == 1


@pytest.mark.parametrize("format", FORMATS)
def test_awkward_ids_survive_a_round_trip(format):
    ids = ["x" * 252, "x" * 253, "é" * 200, "d/" + "y" * 300 + "/z", "a", "a.npz/b", "a.npy/b", "A", "a.", ".dot"]
    ids += [".git/x", "._y", "description.json/x", "times.jsonl/x", "feature.bin/x"]
    fill("store", "words", {name: rows(number) for number, name in enumerate(ids)})
    for _ in range(2):
        assert framebank.export("store", "out", format=format) == len(ids)
    assert framebank.import_features("out", "other", "words").failures == []
    back = framebank.open("other").feature()
    assert {name: back[name].features[0, 0] for name in back} == {name: number for number, name in enumerate(ids)}
    assert all(back[name].start.tolist() == [0, 1, 2] for name in ids)


def test_two_files_with_one_id_are_reported_and_hidden_ones_are_accounted_for(here, caplog):
    (here / "in/.trash").mkdir(parents=True)
    for name in ("x", "y", ".z", ".trash/old"):
        np.save(f"in/{name}.npy", rows(1))
    np.savez("in/x.npz", features=rows(2))
    (here / "in/._y.npy").write_bytes(b"\x00\x05\x16\x07" + bytes(100))
    [failure] = framebank.import_features("in", "store", "words", fps=1).failures
    assert "x.npy and x.npz" in failure
    assert sorted(framebank.open("store").feature()) == [".z", "y"]
    assert ".trash/old.npy" in caplog.text


@pytest.mark.parametrize(
    "shapes",
    [
        {"features": (2_000_000, 4)},
        {"features": (8_000_000,)},
        {"features": (60_000, 128)},
        {"first": (120_000, 64), "second": (2, 64)},
        {"features": (2, 64), "start": (8_000_000,), "end": (2,)},
    ],
)
def test_an_npz_is_refused_before_it_is_inflated(here, shapes):
    (here / "in").mkdir()
    np.save("in/a.npy", rows(1))
    framebank.import_features("in", "store", "words")
    np.savez_compressed("in/big.npz", **{name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    tracemalloc.start()
    [failure] = framebank.import_features("in", "store", "words").failures
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "big.npz" in failure
    assert peak_bytes < 8 << 20


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_is_one_line_and_keeps_the_old_export(here, command, format):
    fill("store", "words", {f"v{number}": np.random.default_rng(number).random((40, 64)) for number in range(100)})
    (here / "disk").mkdir()
    framebank.export("store", "old", format=format, ids=["v1"])
    mount = "mount -t tmpfs -o size=200k none disk"
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", *mount.split()], check=False).returncode:
        pytest.skip("a small disk cannot be mounted here")
    script = f'{mount}; cp -r old disk/out; "$@"; status=$?; cp -r disk after; exit $status'
    prefix = ["unshare", "-rm", "sh", "-c", script, "sh"]
    done = command("export", "--store=store", "--out=disk/out", f"--format={format}", prefix=prefix, status=1)
    assert done.stderr == "error: disk/out: cannot be written: No space left on device\n"
    assert (os.listdir("after"), content("after/out")) == (["out"], content("old"))
