"""The derived catalogue: what opening a feature reads from each shard, kept in one file.

It never says which shards there are: a listing does. It only spares opening a listed shard, if that still has the
name, size and time stamp under which it was read. Shards never change, so no catalogue can be stale, only incomplete.
Each is written once under a name of its own, and one that is absent, damaged or foreign is passed over.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.bucket import BucketPath
from framebank.pipeline.store.backends.cache import cached_copy
from framebank.pipeline.store.backends.paths import LocalPath, StorePath
from framebank.pipeline.store.format.bucket_shard import BucketShard, choose_way_of_reading
from framebank.pipeline.store.format.entries import ENTRY, digest
from framebank.pipeline.store.format.listing import DERIVED, new_run_name, rank, shard_names
from framebank.pipeline.store.format.shard import FORMAT_VERSION, Header, Layout, Shard
from framebank.pipeline.store.spec import FeatureSpec
from framebank.system.cache import CachedFile

# Fewer than these are opened as quickly without a catalogue.
_FEWEST_SHARDS = 16
# A catalogue is written anew once it differs from the listing in this share of the shards.
_LAG = 1 / 32
_SUFFIX = ".catalogue"

Stamp = list[int]


def load_shards(
    folder: StorePath, spec: FeatureSpec, known: Iterable[Shard], names: set[str] | None, catalogued: bool
) -> list[Shard]:
    """Return a feature's shards from the lowest rank to the highest, as `Feature` takes its arguments."""
    loaded = {shard.path.name: shard for shard in known}
    while True:
        names = shard_names(folder) if names is None else names
        try:
            if catalogued and not loaded and len(names) >= _FEWEST_SHARDS:
                _open_through_catalogue(folder, spec, names, loaded)
            else:
                _open(folder, spec, names, loaded)
            break
        except FileNotFoundError:
            names = None  # a compaction has replaced it since the listing
    shards = [loaded[name] for name in sorted(names, key=rank)]
    if isinstance(folder, BucketPath):
        choose_way_of_reading(shards)
    return shards


def prune_catalogues(folder: StorePath, shard_count: int) -> None:
    """Delete a feature's catalogues if it has so few shards that nothing reads or replaces them."""
    if shard_count < _FEWEST_SHARDS:
        with suppress(OSError):  # a reader is writing or deleting one
            _home(folder).delete_folder()


def _open(folder: StorePath, spec: FeatureSpec, names: set[str], shards: dict[str, Shard]) -> None:
    """Add to `shards` those that it lacks. What was added stays if one of them turns out to be gone."""
    new_names = sorted(names - shards.keys())
    if isinstance(folder, BucketPath):
        shards.update(zip(new_names, BucketShard.opened([folder / name for name in new_names], spec), strict=True))
    else:
        shards.update((name, Shard(folder / name)) for name in new_names)


def _open_through_catalogue(folder: StorePath, spec: FeatureSpec, names: set[str], shards: dict[str, Shard]) -> None:
    """Do as `_open`, reading only the shards that the catalogue lacks. If they are many, write a new one."""
    paths = {name: folder / name for name in names}
    # Taken before any shard is read, so that one which is overwritten meanwhile does not match later.
    stamps = {name: _stamp(path) for name, path in paths.items()}
    home, in_cache = _home(folder), cached_copy(str(folder), "catalogue")
    files: list[str] = []
    with suppress(FramebankError):
        files = home.as_listed().names()

    def lags(headers: dict[str, Header]) -> bool:
        return len(headers.keys() ^ names) >= max(_FEWEST_SHARDS, _LAG * len(names))

    headers = _decoded(_read_newest(home, files), spec, stamps)
    if lags(headers):
        headers = _decoded(in_cache.read(), spec, stamps) or headers
    for name in headers.keys() & names:
        path, header = paths[name], headers[name]
        shards[name] = BucketShard(path, spec, header) if isinstance(path, BucketPath) else Shard(path, header)
    _open(folder, spec, names, shards)
    if lags(headers) and all(shard.spec == spec for shard in shards.values()):
        _save(_encoded(shards, spec, stamps), home, files, in_cache)


def _home(folder: StorePath) -> StorePath:
    return folder.parent / DERIVED / "catalogues" / folder.name


def _stamp(path: StorePath) -> Stamp:
    """Return a local file's size and time stamp. In a bucket that could take a request, and the name must do."""
    if isinstance(path, LocalPath):
        with suppress(OSError):  # opening it then tells why
            status = path.stat()
            return [status.st_size, status.st_mtime_ns]
    return []


def _read_newest(home: StorePath, files: list[str]) -> bytes | None:
    if name := max((name for name in files if name.endswith(_SUFFIX) and not name.startswith(".")), default=None):
        with suppress(OSError, FramebankError):
            return (home.as_listed() / name).read_bytes()
    return None


def _save(data: bytes, home: StorePath, replaced: list[str], in_cache: CachedFile) -> None:
    """Write a catalogue into the store or, if that is read-only, into the user's cache. Failing costs only time."""
    with suppress(OSError, FramebankError):
        (home / f"{new_run_name()}{_SUFFIX}").publish(data)
        for name in replaced:
            (home / name).delete()
        in_cache.drop()
        return
    in_cache.write(data)


def _checksum(body: bytes | memoryview, spec: FeatureSpec) -> bytes:
    """The seed makes a catalogue of another feature or format fail it too."""
    return digest(body, digest(f"{FORMAT_VERSION} {spec.to_json()}")).to_bytes(8, "little")


def _encoded(shards: Mapping[str, Shard], spec: FeatureSpec, stamps: Mapping[str, Stamp]) -> bytes:
    """Return a checksum, a line of JSON about the shards, and their entries."""
    records = [[name, stamps[name], shard.version, shard.layout, len(shard.entries)] for name, shard in shards.items()]
    body = b"".join([json.dumps(records).encode(), b"\n", *(shard.entries.tobytes() for shard in shards.values())])
    return _checksum(body, spec) + body


def _decoded(data: bytes | None, spec: FeatureSpec, stamps: Mapping[str, Stamp]) -> dict[str, Header]:
    """Return what a sound catalogue says about each shard, except those that are now listed with another stamp."""
    if not data or data[:8] != _checksum(memoryview(data)[8:], spec):
        return {}
    end_of_line, headers, first = data.index(b"\n", 8), {}, 0
    entries = np.frombuffer(data, ENTRY, offset=end_of_line + 1)
    for name, stamp, version, layout, count in json.loads(data[8:end_of_line]):
        if stamps.get(name, stamp) == stamp:
            headers[name] = Header(version, spec, entries[first : first + count], Layout(*layout))
        first += count
    return headers
