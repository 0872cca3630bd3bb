"""Checking by its checksums that an export is unchanged, before it is replaced or imported as the feature it was."""

import hashlib
import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.exchange.description import (
    BIGFILE_NAMES,
    CHECKSUM_KEY,
    DESCRIPTION,
    DESCRIPTION_KEY,
    PARQUET_COLUMNS,
    TIMES,
    TRANSCRIPTS,
    Description,
    description_of,
    description_text,
    file_checksum,
)
from framebank.pipeline.exchange.reading.item_batches import TIMES_MISFIT
from framebank.pipeline.exchange.reading.readers import read_export
from framebank.pipeline.exchange.writing.replacing import Listing, listing_of
from framebank.pipeline.exchange.writing.transcript_files import is_unchanged_table
from framebank.pipeline.exchange.writing.writers import FILE_FORMATS, rows_checksums
from framebank.pipeline.outputs import is_empty
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.format.entries import Rows
from framebank.spelling import option

UNLIKE = "is not an earlier export like this one"
_NO_CHECKSUMS = "has no checksums to show that it is unchanged"
_SHARED_FILES = {"npz": [], "npy": [TIMES], "bigfile": [TIMES, *BIGFILE_NAMES]}


class _NotReplaceable(Exception):
    """An earlier export must be kept. The text is a cause for `in_the_way`."""


def in_the_way(out: object, cause: object) -> FramebankError:
    """Return the refusal to replace what is at an export's path or URL."""
    return FramebankError(f"{out}: exists, and {cause}; move it away, or choose another {option('out')}")


def changed_meanwhile(out: object) -> FramebankError:
    """Return the refusal to replace what was checked before the export was written, and has changed since."""
    return FramebankError(f"{out}: was changed while the export was being written, and is left as it is")


def are_alike(old: Description, new: Description) -> bool:
    """Tell whether two exports have the same feature, format and pooling, so that one may replace the other."""
    return all(old.get(key) == new[key] for key in ("format", "pool", "spec"))


def replaceable_files(path: Path, new: Description) -> Listing:
    """List the files of the earlier export at `path`. Raises unless all that is there may be deleted."""
    is_folder = new["format"] not in FILE_FORMATS
    if not path.exists() or (path.is_dir() == is_folder and is_empty(path)):
        return {}
    try:
        old = description_of(path) if path.is_dir() == is_folder else {}
        if not are_alike(old, new):
            raise _NotReplaceable(UNLIKE)
        if not is_folder:
            _check_file(path, old)
            return {}
        listing = listing_of(path)
        _check_folder(path, old, set(listing))
    except Exception as error:  # a damaged file fails in any layer of its reader
        cause = error if isinstance(error, _NotReplaceable) else f"cannot be read as an export ({error})"
        raise in_the_way(path, cause) from error
    return listing


def has_rows_as_exported(path: Path, description: Description) -> bool:
    """Tell whether an export's checksums show that no rows were changed, added or lost since it was written."""
    if not path.is_dir():
        recorded = _file_state(path)[1]
        try:
            return bool(recorded) and _checksum_of_rows(path) == recorded
        except (ValueError, AttributeError):  # the import reports the item that cannot be read
            return False
    files = description.get("files", {})
    sources = {item.source.relative_to(path).as_posix() for item in read_export(path, has_rate=False)[1]}
    return (
        json.loads(description_text(description)) == description
        and sources == files.keys() - {TIMES, "id.txt", "shape.txt"}
        and all(
            (path / name).is_file() and file_checksum(path / name) == files[name]
            for name in sources.union(_SHARED_FILES[description["format"]])
        )
    )


def _check_folder(folder: Path, old: Description, names: set[str]) -> None:
    """Raise unless each of the folder's files was written by the export, and is unchanged."""
    if "files" not in old:
        raise _NotReplaceable(_NO_CHECKSUMS)
    if (folder / DESCRIPTION).read_bytes() != description_text(old).encode():
        raise _NotReplaceable(f"its {DESCRIPTION} was edited")
    for name in sorted(names - {DESCRIPTION}):
        if name not in old["files"] or (folder / name).is_symlink() or not (folder / name).is_file():
            raise _NotReplaceable(f"holds {name}, which no export is known to have written")
        if file_checksum(folder / name) != old["files"][name]:
            raise _NotReplaceable(f"holds {name}, which was changed after the export")


def _check_file(path: Path, old: Description) -> None:
    """Raise unless an HDF5 or Parquet export is unchanged.

    Tools that add a column or a dataset keep the description, so the content is checked too.
    """
    if old["spec"] == TRANSCRIPTS:
        if not is_unchanged_table(path):
            raise _NotReplaceable("was changed after the export")
        return
    is_plain, recorded = _file_state(path)
    if not is_plain or (recorded and _checksum_of_rows(path) != recorded):
        raise _NotReplaceable("was changed after the export")
    if not recorded:
        raise _NotReplaceable(_NO_CHECKSUMS)


def _checksum_of_rows(path: Path) -> str:
    """Compute the checksum that an HDF5 or Parquet export records of its rows."""
    checksum = hashlib.sha256()
    for items in read_export(path, has_rate=False)[1]:
        values, bounds = items.read()
        if not np.shape(values.start) == np.shape(values.end) == (bounds[-1],):
            raise ValueError(TIMES_MISFIT)
        checksum.update(b"".join(rows_checksums(Block(items.ids, items.videos, bounds, Rows(*values[:3])))))
    return checksum.hexdigest()


def _file_state(path: Path) -> tuple[bool, Any]:
    """Return whether a file has only an export's datasets or columns, and the checksum of its rows if it has one."""
    return _h5_state(path) if h5py.is_hdf5(path) else _parquet_state(path)


def _h5_state(path: Path) -> tuple[bool, Any]:
    with h5py.File(path, "r", locking=False) as file:
        is_plain = set(file) == {"features", "start", "end", "ids", "videos", "offsets"}
        is_plain &= set(file.attrs) <= {DESCRIPTION_KEY, CHECKSUM_KEY}
        return is_plain and not any(file[name].attrs for name in file), file.attrs.get(CHECKSUM_KEY)


def _parquet_state(path: Path) -> tuple[bool, Any]:
    import pyarrow.parquet

    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        metadata, columns = file.metadata.metadata, file.schema_arrow.names
    recorded = metadata.get(CHECKSUM_KEY.encode(), b"").decode()
    description = description_of(path)
    added = ["path"] * bool(description.get("paths")) + list(description.get("columns", ()))
    return columns == [*PARQUET_COLUMNS, *added], recorded
