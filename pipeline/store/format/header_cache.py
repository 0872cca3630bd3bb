"""Opening a feature's shards through the header cache, which keeps the headers of all of them in one file.

The cache never says which shards there are: a listing does. It only spares opening a listed shard that still has the
name, size and time stamp under which its header was read. Shards never change, so a cache can be incomplete but not
stale. Each cache file is written once, under a new name in `derived/catalogues`, and one that is damaged or of another
feature is passed over.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.cache import cached_copy
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.bucket_shard import shard_class_for
from framebank.pipeline.store.format.entries import ENTRY, digest
from framebank.pipeline.store.format.listing import DERIVED, new_run_name, rank, shard_names
from framebank.pipeline.store.format.shard import FORMAT_VERSION, Header, RowLayout, Shard
from framebank.pipeline.store.spec import FeatureSpec
from framebank.system.cache import CachedFile

FEWEST_SHARDS = 16
"""A feature with fewer shards opens as quickly without a header cache, and gets none."""
# A header cache is written anew once it differs from the listing in this share of the shards.
_LAG = 1 / 32
_LARGE_HEADER_ENTRIES = 5000
_SUFFIX = ".catalogue"

SizeAndTime = list[int]


def load_shards(
    folder: StorePath, spec: FeatureSpec, known: Iterable[Shard], names: set[str] | None, uses_header_cache: bool
) -> list[Shard]:
    """Return a feature's shards from the lowest rank to the highest. `Feature` explains the arguments."""
    loaded = {shard.path.name: shard for shard in known}
    while True:
        names = shard_names(folder) if names is None else names
        try:
            if uses_header_cache and not loaded and len(names) >= FEWEST_SHARDS:
                _open_through_cache(folder, spec, names, loaded)
            else:
                _open(folder, spec, names, loaded)
            break
        except FileNotFoundError:
            names = None  # a compaction has replaced it since the listing
    shards = [loaded[name] for name in sorted(names, key=rank)]
    shard_class_for(folder).choose_way_of_reading(shards)
    return shards


def prune_header_caches(folder: StorePath, shard_count: int) -> None:
    """Delete a feature's header caches if it has so few shards that nothing reads or replaces them."""
    if shard_count < FEWEST_SHARDS:
        with suppress(OSError):  # a reader is writing or deleting one
            _cache_folder(folder).delete_folder()


def _open(folder: StorePath, spec: FeatureSpec, names: set[str], shards: dict[str, Shard]) -> None:
    """Open the named shards that `shards` lacks, and add them. Those added stay if a later one has been deleted."""
    new_names = sorted(names - shards.keys())
    opened = shard_class_for(folder).opened([folder / name for name in new_names], spec)
    shards.update(zip(new_names, opened, strict=True))


def _open_through_cache(folder: StorePath, spec: FeatureSpec, names: set[str], shards: dict[str, Shard]) -> None:
    """Add the named shards to `shards`, reading only the uncached headers. If those are many, write a new cache."""
    shard_class = shard_class_for(folder)
    paths = {name: folder / name for name in names}
    # Taken before any shard is read, so that one which is overwritten meanwhile does not match later.
    stamps = {name: shard_class.size_and_time(path) for name, path in paths.items()}
    cache_folder, in_user_cache = _cache_folder(folder), cached_copy(str(folder), "catalogue")
    files: list[str] = []
    with suppress(FramebankError):
        files = cache_folder.as_listed().names()

    def lags(headers: dict[str, Header]) -> bool:
        return len(headers.keys() ^ names) >= max(FEWEST_SHARDS, _LAG * len(names))

    headers = _decoded(_read_newest(cache_folder, files), spec, stamps)
    if lags(headers):
        headers = _decoded(in_user_cache.read(), spec, stamps) or headers
    for name in headers.keys() & names:
        shards[name] = shard_class.with_header(paths[name], headers[name])
    _open(folder, spec, names, shards)
    # On a disk, a large header is read as quickly from its shard. In a bucket the cache still spares a request.
    entry_count = sum(len(shard.entries) for shard in shards.values())
    are_large = any(stamps.values()) and entry_count > _LARGE_HEADER_ENTRIES * len(shards)
    if lags(headers) and not are_large and all(shard.spec == spec for shard in shards.values()):
        _save(_encoded(shards, spec, stamps), cache_folder, files, in_user_cache)


def _cache_folder(folder: StorePath) -> StorePath:
    return folder.parent / DERIVED / "catalogues" / folder.name


def _read_newest(cache_folder: StorePath, files: list[str]) -> bytes | None:
    if name := max((name for name in files if name.endswith(_SUFFIX) and not name.startswith(".")), default=None):
        with suppress(OSError, FramebankError):
            return (cache_folder.as_listed() / name).read_bytes()
    return None


def _save(data: bytes, cache_folder: StorePath, replaced: list[str], in_user_cache: CachedFile) -> None:
    """Write a header cache into the store or, if that is read-only, the user's cache. Failing costs only time."""
    with suppress(OSError, FramebankError):
        (cache_folder / f"{new_run_name()}{_SUFFIX}").publish(data)
        for name in replaced:
            (cache_folder / name).delete()
        in_user_cache.drop()
        return
    in_user_cache.write(data)


def _checksum(body: bytes | memoryview, spec: FeatureSpec) -> bytes:
    """Seed the digest with the spec, so that the cache of another feature or format version fails the check too."""
    return digest(body, digest(f"{FORMAT_VERSION} {ENTRY} {spec.to_json()}")).to_bytes(8, "little")


def _encoded(shards: Mapping[str, Shard], spec: FeatureSpec, stamps: Mapping[str, SizeAndTime]) -> bytes:
    """Return a checksum, a line of JSON about the shards, and their entries."""
    summaries = [
        [name, stamps[name], shard.version, list(shard.layout.to_dict().values()), len(shard.entries)]
        for name, shard in shards.items()
    ]
    body = b"".join([json.dumps(summaries).encode(), b"\n", *(shard.entries.tobytes() for shard in shards.values())])
    return _checksum(body, spec) + body


def _decoded(data: bytes | None, spec: FeatureSpec, stamps: Mapping[str, SizeAndTime]) -> dict[str, Header]:
    """Return the headers in a sound cache file, except those of shards whose size or time has changed since."""
    if not data or data[:8] != _checksum(memoryview(data)[8:], spec):
        return {}
    end_of_line, headers, first = data.index(b"\n", 8), {}, 0
    entries = np.frombuffer(data, ENTRY, offset=end_of_line + 1)
    for name, stamp, version, layout, count in json.loads(data[8:end_of_line]):
        if stamps.get(name, stamp) == stamp:
            headers[name] = Header(version, spec, entries[first : first + count], RowLayout(*layout))
        first += count
    return headers
