"""Learning the sizes and versions of many remote sources, without a wait for each."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from framebank.errors import FramebankError
from framebank.pipeline.remote import objects
from framebank.pipeline.remote.clients import split
from framebank.pipeline.remote.network import in_parallel, missing
from framebank.pipeline.remote.objects import KEYS_PER_PAGE, AccessDenied
from framebank.pipeline.remote.web import RemoteInfo, look_up_by_content
from framebank.pipeline.sources.archives.member import ArchiveMember
from framebank.pipeline.sources.bucket_file import BucketFile, remote_info_of, require_access
from framebank.pipeline.sources.remote_file import RemoteFile, WebFile
from framebank.pipeline.sources.source import Source

_BATCH = 4096
# A shuffled manifest needs a listing for each batch, so batches that are listed are large.
_BATCH_FOR_LISTING = 100_000
_LOOK_UPS_AT_ONCE = 32
# A page of a listing costs about as much time and money as this many look-ups side by side.
_LOOK_UPS_PER_PAGE = 20
_OBJECTS_WORTH_A_LISTING = 100


def looked_up(sources: Iterable[Source]) -> Iterator[Source]:
    """Yield the sources in order, each ready to `describe` itself without a request.

    A bucket that is missing, or that denies access, raises `BucketError`.
    """
    stream = iter(sources)
    while ahead := list(itertools.islice(stream, _BATCH)):
        if not any(source.is_remote() for source in ahead):
            yield from ahead
            continue
        if _unknown_objects(ahead):
            ahead += itertools.islice(stream, _BATCH_FOR_LISTING - _BATCH)
            for files in _by_prefix(_unknown_objects(ahead)):
                _find_by_listing(files)
        for start in range(0, len(ahead), _BATCH):
            _describe_each(batch := ahead[start : start + _BATCH])
            _refuse_lookalikes(batch)
            yield from batch


def _unknown_files(sources: list[Source]) -> Iterator[RemoteFile]:
    """Yield the remote files that hold the sources' bytes, and that have not been looked up."""
    for source in sources:
        file = source.underlying()
        file = file.archive if isinstance(file, ArchiveMember) else file
        if isinstance(file, RemoteFile) and file.found is None:
            yield file


def _unknown_objects(sources: list[Source]) -> list[BucketFile]:
    return [file for file in _unknown_files(sources) if isinstance(file, BucketFile)]


def _by_prefix(files: list[BucketFile]) -> Iterator[list[BucketFile]]:
    """Group objects by their folder where it has many of them, and otherwise by their bucket."""
    by_folder, by_bucket = defaultdict(list), defaultdict[str, list[BucketFile]](list)
    for file in files:
        by_folder[file.path.rpartition("/")[0]].append(file)
    for folder, group in by_folder.items():
        if len(group) >= _OBJECTS_WORTH_A_LISTING:
            yield group
        else:
            by_bucket[split(folder)[0]] += group
    yield from by_bucket.values()


def _find_by_listing(files: list[BucketFile]) -> None:
    """List from the first of the objects to the last, for as long as that is cheaper than looking each one up."""
    wanted = defaultdict(list)
    for file in files:
        wanted[file.path].append(file)
    first, last = min(wanted), max(wanted)
    prefix = os.path.commonprefix([first, last]).rpartition("/")[0]  # noqa: RUF071
    most_keys = KEYS_PER_PAGE * (1 + len(wanted) // _LOOK_UPS_PER_PAGE)
    require_access(list(wanted))
    # Whatever this leaves unknown is looked up singly, which needs no right to list.
    with suppress(AccessDenied, OSError):
        for count, info in enumerate(objects.listing(prefix, after=first[:-1].rstrip("./")), start=1):
            for file in wanted.pop(info.url, ()):
                file.found = remote_info_of(info)
            if info.url >= last or count == most_keys:
                return
        for file in itertools.chain(*wanted.values()):
            file.found = missing(file.path)


def _describe_each(sources: list[Source]) -> None:
    """Look up, side by side, the sources that are still unknown. The clips of one file share a request."""
    groups = defaultdict(list)
    for file in _unknown_files(sources):
        groups[file.address if isinstance(file, WebFile) else file.path].append(file)

    def describe(group: list[RemoteFile]) -> None:
        with suppress(OSError):
            group[0].describe()
        for file in group[1:]:
            file.found = group[0].found

    in_parallel(describe, groups.values(), _LOOK_UPS_AT_ONCE)


def _refuse_lookalikes(sources: list[Source]) -> None:
    """Raise if URLs that are stored alike hold different files, since the second would pass for a repeated line."""
    seen: dict[object, WebFile] = {}
    for file in sources:
        if isinstance(file, WebFile) and isinstance(file.found, RemoteInfo):
            first = seen.setdefault((file.path, file.given_id, file.clip), file)
            if first.describe() != file.describe() and not _have_same_bytes(first, file):
                raise FramebankError(
                    f"{file.path}: two URLs that differ only in a signature or token hold different files; "
                    "give each an id in a manifest"
                )


def _have_same_bytes(first: WebFile, second: WebFile) -> bool:
    """Compare two files whose descriptions differ, as they may where a server gives one content several ETags."""
    with suppress(OSError):
        is_same_size = first.describe().size == second.describe().size
        return is_same_size and look_up_by_content(first.address) == look_up_by_content(second.address)
    return False
