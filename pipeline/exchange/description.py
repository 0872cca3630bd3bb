"""An export's description: the JSON that says how its rows were made, and has the checksums of its files."""

import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

import h5py

from framebank.errors import FramebankError
from framebank.pipeline.formats.tables import read_json

DESCRIPTION = "description.json"
UNFINISHED = "UNFINISHED.json"
TIMES = "times.jsonl"
TRANSCRIPTS = "transcripts"
"""It stands in the description of transcripts where a feature's spec would."""
BIGFILE_NAMES = ("feature.bin", "id.txt", "shape.txt")
# The attribute of an HDF5 file, and the key in Parquet's metadata.
DESCRIPTION_KEY = "framebank"
CHECKSUM_KEY = "framebank_checksum"
PARQUET_COLUMNS = ("id", "video", "start", "end", "features")
PARQUET_TEXT_BYTES = 32 << 20
"""The longest text in Parquet's metadata. Its readers refuse one of 100 MB, and Arrow's schema repeats it in base64."""
_MAX_FOOTER_BYTES = 1800 << 20
_KEYS_IN_SCHEMA = ("made_by", "feature", "dim", "format", "pool", "spec", "hints", "columns", "paths", "head", "run")

Description = dict[str, Any]


def description_text(description: Description) -> str:
    """Return the content of description.json. Its last key is a checksum of the others, so that an edit shows."""
    content = {key: value for key, value in description.items() if key != "checksum"}
    return json.dumps(content | {"checksum": hashlib.sha256(json.dumps(content).encode()).hexdigest()}, indent=2)


def parquet_texts(description: Description) -> tuple[str, dict[str, str]]:
    """Return a description for the schema. Of a long one, return its chief keys, and all of it in parts."""
    if len(text := json.dumps(description)) <= PARQUET_TEXT_BYTES:
        return text, {}
    if len(text) > _MAX_FOOTER_BYTES:
        raise FramebankError("too many videos to describe in one Parquet file; export them in parts, or as h5")
    firsts = enumerate(range(0, len(text), PARQUET_TEXT_BYTES))
    parts = {f"{DESCRIPTION_KEY}_{n}": text[first : first + PARQUET_TEXT_BYTES] for n, first in firsts}
    keys = [*_KEYS_IN_SCHEMA, *["removed"] * (len(json.dumps(description.get("removed"))) < PARQUET_TEXT_BYTES // 2)]
    return json.dumps({key: description[key] for key in keys if key in description}), parts


def has_no_videos(description: Description) -> bool:
    """Tell whether an export was written without any rows."""
    return description.get("videos") == ""


def file_checksum(path: Path) -> str:
    """Return a file's SHA-256 digest in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def description_of(path: Path) -> Description:
    """Return the description of an export, which is empty unless framebank wrote the file or folder."""
    if (file := path / DESCRIPTION).is_file():
        content = read_json(file)
        is_ours = isinstance(content, dict) and str(content.get("made_by")).startswith("framebank")
        return json.loads(file.read_bytes()) if is_ours else {}
    if path.is_dir() or path.suffix.lower() in (".npy", ".npz"):
        return {}
    if h5py.is_hdf5(path):
        with h5py.File(path, "r", locking=False) as opened:
            return json.loads(opened.attrs.get(DESCRIPTION_KEY, "{}"))
    import pyarrow.parquet

    with path.open("rb") as stream:
        if stream.read(4) != b"PAR1":
            raise ValueError("it is not HDF5, Parquet, .npy or .npz")
        texts = pyarrow.parquet.read_metadata(stream).metadata or {}
    parts = itertools.takewhile(bool, (texts.get(f"{DESCRIPTION_KEY}_{n}".encode(), b"") for n in itertools.count()))
    return json.loads(b"".join(parts) or texts.get(DESCRIPTION_KEY.encode(), "{}"))
