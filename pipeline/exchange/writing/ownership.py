"""Showing that what lies at an export's path was written by an export, and holds nobody's later work."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.exchange.columns import PARQUET_COLUMNS
from framebank.pipeline.exchange.description import (
    CHECKSUM_KEY,
    DESCRIPTION,
    DESCRIPTION_KEY,
    TIMES,
    Description,
    description_of,
    description_text,
    file_checksum,
)
from framebank.pipeline.exchange.reading.items import Items
from framebank.pipeline.exchange.reading.readers import read_export
from framebank.pipeline.exchange.writing.replacing import Listing, listing_of
from framebank.pipeline.exchange.writing.writers import FILE_FORMATS, rows_checksums
from framebank.pipeline.outputs import is_empty
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.format.entries import Rows
from framebank.spelling import option

_FIRST_RELEASE_KEYS = {"made_by", "feature", "dim", "format", "pool", "spec"}
_SHARED_FILES = {"npz": [], "npy": [TIMES], "bigfile": [TIMES, "id.txt", "shape.txt", "feature.bin"]}

BlocksOf = Callable[[set[str]], Iterable[Block]]
"""Gives the rows of those of these videos that are stored, as the export would write them now."""


class _NotReplaceable(Exception):
    """An earlier export must be kept. The text continues the sentence "PATH: exists, and ..."."""


def replaceable_files(path: Path, new: Description, blocks_of: BlocksOf) -> Listing:
    """List the files of the earlier export at `path`. Raises unless all that is there may be deleted."""
    is_folder = new["format"] not in FILE_FORMATS
    if not path.exists() or (path.is_dir() == is_folder and is_empty(path)):
        return {}
    try:
        old = description_of(path) if path.is_dir() == is_folder else {}
        if any(old.get(key) != new[key] for key in ("format", "pool", "spec")):
            raise _NotReplaceable("is not an earlier export like this one")
        if not is_folder:
            _check_file(path, old, blocks_of)
            return {}
        listing = listing_of(path)
        _check_folder(path, old, set(listing), blocks_of)
    except Exception as error:  # a damaged file fails in any layer of its reader
        cause = error if isinstance(error, _NotReplaceable) else f"cannot be read as an export ({error})"
        raise FramebankError(f"{path}: exists, and {cause}; move it away, or choose another {option('out')}") from error
    return listing


def has_rows_as_exported(path: Path, description: Description) -> bool:
    """Tell whether an export's checksums show that no rows were changed, added or lost since it was written."""
    if not path.is_dir():
        recorded = (_h5_state if h5py.is_hdf5(path) else _parquet_state)(path)[1]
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


def _check_folder(folder: Path, old: Description, names: set[str], blocks_of: BlocksOf) -> None:
    """Raise unless each of the folder's files was written by the export, and is unchanged."""
    if "files" in old:
        expected_text = description_text(old)
    else:
        expected_text = json.dumps({key: old[key] for key in old if key in _FIRST_RELEASE_KEYS}, indent=2)
    if (folder / DESCRIPTION).read_bytes() != expected_text.encode():
        raise _NotReplaceable(f"its {DESCRIPTION} was edited")
    written = old["files"].keys() if "files" in old else _files_with_stored_rows(folder, old, blocks_of)
    for name in sorted(names - {DESCRIPTION}):
        if name not in written or (folder / name).is_symlink() or not (folder / name).is_file():
            raise _NotReplaceable(f"holds {name}, which no export is known to have written")
        if "files" in old and file_checksum(folder / name) != old["files"][name]:
            raise _NotReplaceable(f"holds {name}, which was changed after the export")


def _files_with_stored_rows(folder: Path, old: Description, blocks_of: BlocksOf) -> set[str]:
    """Return the names of the files that an export without checksums can be shown to have written."""
    written = set(_SHARED_FILES[old["format"]])
    for file in _check_against_store(folder, blocks_of):
        if file.suffix == f".{old['format']}" and not _has_other_arrays(file, old):
            written.add(file.relative_to(folder).as_posix())
    return written


def _check_against_store(path: Path, blocks_of: BlocksOf) -> set[Path]:
    """Check that an export without checksums holds only rows that the store has, and list the files with them."""
    items_by_checksum = {
        checksum: (item_id, video, items.source)
        for items, checksums in _item_checksums(path)
        for checksum, item_id, video in zip(checksums, items.ids, items.videos, strict=True)
    }
    blocks = blocks_of({video for _, video, _ in items_by_checksum.values()})
    stored = {checksum for block in blocks for checksum in rows_checksums(block)}
    if differing_ids := [items_by_checksum[checksum][0] for checksum in items_by_checksum.keys() - stored]:
        raise _NotReplaceable(f"has no checksums, and its {min(differing_ids)!r} differs from the store's rows")
    return {file for _, _, file in items_by_checksum.values()}


def _has_other_arrays(file: Path, old: Description) -> bool:
    """Tell whether an .npz file's arrays differ in their names from those that an export writes."""
    if file.suffix != ".npz":
        return False
    with np.load(file) as arrays:
        names = set(arrays)
    expected_names = {"features", "start", "end"}
    if old["spec"]["shots"]:
        expected_names.add("video")
    return names != expected_names


def _check_file(path: Path, old: Description, blocks_of: BlocksOf) -> None:
    """Raise unless an HDF5 or Parquet export is unchanged.

    Tools that add a column or a dataset keep the description, so the content is checked too.
    """
    is_plain, recorded = _h5_state(path) if old["format"] == "h5" else _parquet_state(path)
    if not is_plain or (recorded and _checksum_of_rows(path) != recorded):
        raise _NotReplaceable("was changed after the export")
    if not recorded:
        _check_against_store(path, blocks_of)


def _checksum_of_rows(path: Path) -> str:
    """Compute the checksum that an HDF5 or Parquet export records of its rows."""
    checksum = hashlib.sha256()
    for _, checksums in _item_checksums(path):
        checksum.update(b"".join(checksums))
    return checksum.hexdigest()


def _item_checksums(path: Path) -> Iterator[tuple[Items, list[bytes]]]:
    for items in read_export(path, has_rate=False)[1]:
        values, bounds = items.read()
        if not np.shape(values.start) == np.shape(values.end) == (bounds[-1],):
            raise ValueError("its times do not fit its rows")
        yield items, rows_checksums(Block(items.ids, items.videos, bounds, Rows(*values[:3])))


def _h5_state(path: Path) -> tuple[bool, Any]:
    """Return whether the file has only what an export writes, and the checksum of its rows if it records one."""
    with h5py.File(path, "r", locking=False) as file:
        is_plain = set(file) == {"features", "start", "end", "ids", "videos", "offsets"}
        is_plain &= set(file.attrs) <= {DESCRIPTION_KEY, CHECKSUM_KEY}
        return is_plain and not any(file[name].attrs for name in file), file.attrs.get(CHECKSUM_KEY)


def _parquet_state(path: Path) -> tuple[bool, Any]:
    """Return whether the file has only an export's columns, and the checksum of its rows if it records one."""
    import pyarrow.parquet

    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        metadata, columns = file.metadata.metadata, file.schema_arrow.names
    recorded = metadata.get(CHECKSUM_KEY.encode(), b"").decode()
    return columns == [*PARQUET_COLUMNS, *description_of(path).get("columns", ())], recorded
