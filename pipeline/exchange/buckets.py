"""Exports in a bucket. They are written and read on the local disk, and copied up or down.

One object is replaced in one step. The many objects under a prefix cannot be, so these are the steps there:

1. `UNFINISHED.json` is written. It lists the checksums that each file may have: its old one and its new one.
2. `description.json` is deleted, the files are copied up, and the old export's other files are deleted.
3. The new `description.json` is written, and `UNFINISHED.json` is deleted.

So a mixture never passes for an export, and the next export can still tell which objects it may replace.
"""

import hashlib
import json
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from framebank.errors import FramebankError
from framebank.pipeline.exchange.description import (
    BIGFILE_NAMES,
    DESCRIPTION,
    TIMES,
    UNFINISHED,
    Description,
    description_text,
    file_checksum,
)
from framebank.pipeline.exchange.reading.folder_files import FEATURE_SUFFIXES
from framebank.pipeline.exchange.reading.id_tables import TABLE_SUFFIXES
from framebank.pipeline.exchange.writing.ownership import (
    UNLIKE,
    are_alike,
    changed_meanwhile,
    in_the_way,
    replaceable_files,
)
from framebank.pipeline.exchange.writing.writers import FILE_FORMATS
from framebank.pipeline.outputs import check_bucket_output
from framebank.pipeline.remote import objects
from framebank.pipeline.remote.network import in_parallel
from framebank.pipeline.remote.objects import ObjectInfo
from framebank.pipeline.store.backends.bucket import BucketPath, reporting_faults
from framebank.pipeline.store.backends.paths import require_writable

_SHARED_FILES = (DESCRIPTION, UNFINISHED, TIMES, *BIGFILE_NAMES)
# A conditional write is one request, with all of the content in memory.
_CONDITIONAL_BYTES = 64 << 20

Write = Callable[[Path], None]
"""Writes the export at a local path that is not in use."""


def export_to_bucket(out: BucketPath, description: Description, write: Write) -> None:
    """Put an export in a bucket, replacing nothing but an unchanged or unfinished export like it."""
    check_bucket_output(out)
    is_file = description["format"] in FILE_FORMATS
    if out.is_dir() if is_file else out.info():
        raise in_the_way(out, UNLIKE)
    if is_file and out.parent == out:
        raise FramebankError(f"{out}: is a bucket; add the name of the file")
    require_writable(out.parent if is_file else out)
    with _scratch_for(out) as local, reporting_faults():
        if is_file:
            _export_file(out, local, description, write)
        else:
            _export_folder(out, local, description, write)


@contextmanager
def downloaded(source: BucketPath) -> Iterator[Path]:
    """Yield a local copy of an object, or of those under a prefix that an import reads."""
    with _scratch_for(source) as local:
        with reporting_faults():
            if file := source.info():
                _download(file, local)
            elif found := _importable_objects(source):
                in_parallel(lambda name: _download(found[name], local / name), found)
                if _etags(_importable_objects(source)) != _etags(found):
                    raise FramebankError(f"{source}: changed while it was being read")
            else:
                raise FramebankError(f"{source}: no such object, and no features under such a prefix")
        yield local


def _export_file(out: BucketPath, local: Path, description: Description, write: Write) -> None:
    if old := out.info():
        _download(old, local)
        replaceable_files(local, description)
        local.unlink()
    write(local)
    if (now.etag if (now := out.info()) else None) != (old.etag if old else None):
        raise changed_meanwhile(out)
    try:
        objects.write(out.url, local, if_absent=not old and local.stat().st_size <= _CONDITIONAL_BYTES)
    except FileExistsError:
        raise changed_meanwhile(out) from None


def _export_folder(out: BucketPath, local: Path, description: Description, write: Write) -> None:
    old_objects, old_checksums = _replaceable_objects(out, description)
    write(local)
    new_checksums = json.loads((local / DESCRIPTION).read_bytes())["files"]
    if _etags(_objects_under(out)) != _etags(old_objects):
        raise changed_meanwhile(out)
    allowed = {
        name: sorted({checksums[name] for checksums in (old_checksums, new_checksums) if name in checksums})
        for name in sorted({*old_checksums, *new_checksums})
    }
    notice = description_text(description | {"attempt": secrets.token_hex(8), "files": allowed}).encode()
    etags = _etags(old_objects) | {UNFINISHED: objects.write(f"{out}/{UNFINISHED}", notice)}
    objects.delete(f"{out}/{DESCRIPTION}")
    differing = [name for name, checksum in new_checksums.items() if old_checksums.get(name) != checksum]
    written_etags = in_parallel(lambda name: objects.write(f"{out}/{name}", local / name), differing)
    etags.update(zip(differing, written_etags, strict=True))

    present = _etags(_objects_under(out))
    if any(present.get(name) != etags[name] for name in (UNFINISHED, *new_checksums)):
        with suppress(FileExistsError):
            objects.write(f"{out}/{UNFINISHED}", notice, if_absent=True)
        raise FramebankError(f"{out}: something else wrote there at the same time, so the export is unfinished")
    outdated = [name for name in old_checksums.keys() - new_checksums.keys() if present.get(name) == etags[name]]
    in_parallel(objects.delete, [f"{out}/{name}" for name in outdated])
    objects.write(f"{out}/{DESCRIPTION}", local / DESCRIPTION)
    objects.delete(f"{out}/{UNFINISHED}")


def _replaceable_objects(out: BucketPath, new: Description) -> tuple[dict[str, ObjectInfo], dict[str, str]]:
    """Return the objects under a prefix and the checksums of their files. Raises unless an export wrote them all."""
    notice, finished = (_record(out, name, new) for name in (UNFINISHED, DESCRIPTION))
    if not (notice or finished) and out.is_dir():
        raise in_the_way(out, UNLIKE)
    allowed = notice["files"] if notice else {name: [sum_] for name, sum_ in finished.get("files", {}).items()}
    found = _objects_under(out)
    names = sorted(found.keys() - {UNFINISHED, DESCRIPTION})
    if unknown := [name for name in names if name not in allowed]:
        raise in_the_way(out, f"holds {unknown[0]}, which no export is known to have written")
    checksums = dict(zip(names, in_parallel(_checksum, [found[name] for name in names]), strict=True))
    if edited := [name for name in names if checksums[name] not in allowed[name]]:
        raise in_the_way(out, f"holds {edited[0]}, which was changed after the export")
    return found, checksums


def _record(out: BucketPath, name: str, new: Description) -> Description:
    """Read a description or the unfinished mark, or {} if absent. Raises unless an export like `new` wrote it."""
    try:
        data = objects.read(f"{out}/{name}")
    except FileNotFoundError:
        return {}
    record = None
    with suppress(ValueError):
        record = json.loads(data)
    if not isinstance(record, dict) or not are_alike(record, new):
        raise in_the_way(out, UNLIKE)
    if data != description_text(record).encode():
        raise in_the_way(out, f"its {name} was edited, or has no checksums")
    return record


def _checksum(info: ObjectInfo) -> str:
    """Return an object's SHA-256. An ETag would not do, since it depends on the upload and the encryption."""
    if info.size <= _CONDITIONAL_BYTES // 16:
        return hashlib.sha256(objects.read(info.url, etag=info.etag)).hexdigest()
    with tempfile.NamedTemporaryFile(prefix="framebank-") as file:
        objects.download(info.url, file, info.etag)
        return file_checksum(Path(file.name))


def _objects_under(prefix: BucketPath) -> dict[str, ObjectInfo]:
    """List a prefix by relative name, without the empty objects that some tools keep for folders."""
    found = {info.url.removeprefix(f"{prefix}/"): info for info in objects.listing(prefix.url)}
    folders = {str(folder) for name in found for folder in Path(name).parents}
    return {name: info for name, info in found.items() if info.size or name not in folders}


def _importable_objects(prefix: BucketPath) -> dict[str, ObjectInfo]:
    return {
        name: info
        for name, info in _objects_under(prefix).items()
        if (name in _SHARED_FILES or name.lower().endswith((*FEATURE_SUFFIXES, *TABLE_SUFFIXES)))
        and not {"", ".."} & set(name.split("/"))
    }


def _etags(found: dict[str, ObjectInfo]) -> dict[str, str]:
    return {name: info.etag for name, info in found.items()}


def _download(info: ObjectInfo, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    objects.download(info.url, file, info.etag)


@contextmanager
def _scratch_for(place: BucketPath) -> Iterator[Path]:
    """Yield an unused local path that ends as the URL does, and put the URL in that path's place in any error."""
    with tempfile.TemporaryDirectory(prefix="framebank-") as scratch:
        local = Path(scratch, place.parent.name, place.name)
        local.parent.mkdir()
        try:
            yield local
        except FramebankError as error:
            error.args = (str(error).replace(str(local), place.url),)
            raise
        except OSError as error:
            cause = error.strerror or error
            raise FramebankError(f"{place}: cannot be copied by way of {tempfile.gettempdir()}: {cause}") from error
