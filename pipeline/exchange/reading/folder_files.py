"""Which files of another program's folder hold its features, and how to convert those of a kind that is not read."""

import logging
import os
import re
import shlex
from collections import defaultdict
from pathlib import Path

from framebank.errors import FramebankError
from framebank.pipeline.exchange.reading.npz import ARRAY_SUFFIXES
from framebank.pipeline.exchange.reading.torch_files import TORCH_SUFFIXES

log = logging.getLogger("framebank")

HDF5_SUFFIXES = (".h5", ".hdf5")
PARQUET_SUFFIXES = (".parquet",)
_KINDS = (ARRAY_SUFFIXES, TORCH_SUFFIXES, HDF5_SUFFIXES, PARQUET_SUFFIXES)
"""A folder is read for the first of these that it has. Arrays often have a checkpoint or a table beside them."""
FEATURE_SUFFIXES = tuple(suffix for kind in _KINDS for suffix in kind)
# How the `._<name>` files begin, in which macOS keeps a file's attributes on other systems' disks.
_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_CONVERSIONS = {
    ".pkl": (
        "pickles, which can run any code and are never loaded. If you trust them",
        "np.load(f, allow_pickle=True)",
    ),
    ".csv": (
        "CSV files. If each has a header and one video's rows",
        "np.loadtxt(f, delimiter=',', skiprows=1, ndmin=2)",
    ),
    "": (
        "files without a suffix. If they are PyTorch's, as TadTR's are",
        "__import__('torch').load(f, 'cpu', weights_only=True).numpy()",
    ),
}
"""What a folder's files are, by their suffix, and the Python that reads one of them, `f`."""


def feature_files(folder: Path) -> list[Path]:
    """List the files of one kind that hold a folder's features, in the order of their names and the numbers in them."""
    by_suffix = defaultdict(list)
    for parent, _, names in os.walk(folder):
        for name in names:
            by_suffix[os.path.splitext(name)[1].lower()].append(Path(parent, name))
    kinds, hidden = list[list[Path]](), list[Path]()
    for kind in _KINDS:
        files = [file for suffix in kind for file in by_suffix[suffix] if not is_apple_double(file)]
        kinds.append([])
        for file in files:
            is_hidden = any(name.startswith(".") for name in file.parts[len(folder.parts) : -1])
            # Spark and Delta Lake keep their own records, also as Parquet, under names such as `_delta_log`.
            is_hidden |= kind is PARQUET_SUFFIXES and any(name[0] in "._" for name in file.parts[len(folder.parts) :])
            (hidden if is_hidden else kinds[-1]).append(file)
    if hidden:
        example = min(hidden).relative_to(folder)
        log.warning("%s: passed over %d files in hidden folders, such as %s", folder, len(hidden), example)
    files, *others = [files for files in kinds if files] or [[]]
    if unread := [file for files in others for file in files if file.suffix.lower() not in PARQUET_SUFFIXES]:
        example = min(unread).relative_to(folder)
        log.warning("%s: passed over %d files of another kind than the rest, such as %s", folder, len(unread), example)
    for suffix, (cause, reading) in () if files else _CONVERSIONS.items():
        if any(not file.name.startswith(".") for file in by_suffix[suffix]):
            command = conversion_command(reading, str(folder), suffix)
            raise FramebankError(f"{folder}: holds no features that are read, but {cause}, convert them: {command}")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def conversion_command(reading: str, folder: str, suffix: str) -> str:
    """Return a shell command that saves `reading` of each of a folder's files, `f`, as .npy in `<folder>-npy`."""
    program = (
        "import sys, pathlib, numpy as np; top = pathlib.Path(sys.argv[1]); "
        "[(out.parent.mkdir(parents=True, exist_ok=True), "
        f"np.save(out, {reading})) for f in top.rglob('*') "
        f"if f.is_file() and f.suffix == '{suffix}' and f.name[0] != '.' "
        "for out in [pathlib.Path(str(top) + '-npy', f.relative_to(top)).with_suffix('.npy')]]"
    )
    return f'python -c "{program}" {shlex.quote(folder)}'


def is_apple_double(file: Path) -> bool:
    """Tell whether a file holds only macOS's attributes of another file."""
    if not (file.name.startswith("._") and file.is_file()):
        return False
    with file.open("rb") as stream:
        return stream.read(len(_APPLE_DOUBLE)) == _APPLE_DOUBLE
