"""Reading one feature: a snapshot of its shards, seen through the catalogue."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.sequences import bounds_of, run_bounds, taken
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.blocks import Block, runs
from framebank.pipeline.store.catalogue import Catalogue, positions_in
from framebank.pipeline.store.format.entries import ENTRY, Entry, Rows, all_to_bytes, digest, digests_of_bytes
from framebank.pipeline.store.format.header_cache import load_shards
from framebank.pipeline.store.format.listing import listed_shard_names, shard_names
from framebank.pipeline.store.format.shard import Shard, decoded
from framebank.pipeline.store.spec import FeatureSpec

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
BLOCK_BYTES = 32 << 20
"""About this many bytes of rows are read at once, which bounds the memory of a pass over a feature."""
# Any large odd number spreads a polynomial hash over 64 bits.
_MIXER = 0x5851F42D4C957F2D


class Feature:
    """The rows of one feature as they were when it was opened. Rows are read when they are asked for.

    Videos are numbered from 0 within this snapshot, and `numbers` always means those numbers.
    """

    def __init__(
        self,
        folder: StorePath,
        spec: FeatureSpec,
        known: Iterable[Shard] = (),
        names: set[str] | None = None,
        uses_header_cache: bool = True,
    ) -> None:
        """`known` are shards that need not be read again, and `names` those of a listing that has been made.

        If none are known and `uses_header_cache` is true, the header cache spares opening the shards that are in it.
        """
        self.folder = folder
        self.name = folder.name
        self.spec = spec
        self.shards = load_shards(folder, spec, known, names, uses_header_cache)
        for shard in self.shards:
            if shard.spec != spec:
                raise FramebankError(f"{shard.path}: its rows were not made like the rest of {self.name}")
        self.shard_bounds = bounds_of(np.array([len(shard.entries) for shard in self.shards], np.int64))
        self.dim = 0 if spec.has_records else self._width_of_rows()
        self._successor: Feature | None = None
        self._indexes: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.catalogue.origins)

    def __bool__(self) -> bool:
        """A feature with no videos is still a feature."""
        return True

    def __contains__(self, video: str) -> bool:
        return self.number_of(video) is not None

    def __getitem__(self, video: str) -> Rows:
        number = self.number_of(video)
        rows = None if number is None else self.read([number])[0]
        if rows is None:
            raise KeyError(video)
        return rows[1]

    @property
    def constituents(self) -> list["Feature"]:
        """The stored features whose rows these are: this one, unless it is a `JointFeature`."""
        return [self]

    def reopened(self) -> "Feature":
        """Return a new snapshot, reading only the shards that this one lacks."""
        return Feature(self.folder, self.spec, self.shards)

    def as_listed(self) -> "Feature":
        """Return the snapshot that the store's latest listing shows, which is this one if nothing has changed."""
        names = listed_shard_names(self.folder)
        is_same = names == {shard.path.name for shard in self.shards}
        return self if is_same else Feature(self.folder, self.spec, self.shards, names)

    @functools.cached_property
    def entries(self) -> np.ndarray:
        """The entry table of all shards. A job's last refresh seldom needs it, or the catalogue."""
        # As bytes, since NumPy copies a structured array field by field.
        tables = [np.zeros(0, np.uint8), *(shard.entries.view(np.uint8) for shard in self.shards)]
        entries = np.concatenate(tables).view(ENTRY)
        for shard, (first, stop) in zip(self.shards, itertools.pairwise(self.shard_bounds), strict=True):
            shard.entries = entries[first:stop]
        return entries

    @functools.cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.entries)

    @functools.cached_property
    def first_entries(self) -> np.ndarray:
        """Per video, the position in `entries` of the chunk that has its first rows."""
        return self.catalogue.first_entries

    @functools.cached_property
    def generations(self) -> np.ndarray:
        """Per video, the generation of its rows. Origin and generation identify a version of the rows."""
        return self.entries["generation"][self.first_entries]

    @functools.cached_property
    def row_counts(self) -> np.ndarray:
        """Per video, the number of its rows."""
        return self.entries["total_rows"][self.first_entries].astype(np.int64)

    @property
    def origins(self) -> np.ndarray:
        """Per video, the key that stays the same from one snapshot to the next, unlike its number."""
        return self.catalogue.origins

    def numbers_of_origins(self, origins: np.ndarray) -> np.ndarray:
        """Return the number of the video with each origin, or -1 where there is none."""
        return positions_in(self.origins, origins)

    @functools.cached_property
    def versions(self) -> np.ndarray:
        """Per video, a number that tells its present rows from all others, wherever a compaction puts them."""
        first_entries, checksums = self.first_entries, self.entries["checksum"][self.catalogue.chunks]
        of_chunks = np.add.reduceat(checksums, self.catalogue.bounds[:-1]) if len(first_entries) else checksums
        return (self.origins * _MIXER + self.entries["generation"][first_entries]) * _MIXER + of_chunks

    def numbers_of_versions(self, versions: np.ndarray) -> np.ndarray:
        """Return the number of the video with each of these `versions`, or -1 where there is none."""
        stored, stored_numbers = self._index_of_versions
        return stored_numbers[positions_in(stored, versions)]

    @functools.cached_property
    def _index_of_versions(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.versions)
        return self.versions[order], np.append(order, -1)

    def fingerprints(self) -> np.ndarray:
        """Return for each video the fingerprint of what its rows were made from."""
        return self.entries["fingerprint"][self.first_entries]

    def id_digests(self) -> np.ndarray:
        """Return for each video the digest of the id under which it is read."""
        return self._id_digests

    @functools.cached_property
    def _id_digests(self) -> np.ndarray:
        digests = self.entries["id_digest"][self.first_entries]
        renamed = np.flatnonzero(self.catalogue.renamed)
        digests[renamed] = [digest(video or "") for video in self.ids_of(renamed)]
        return digests

    @staticmethod
    def count_distinct_videos(features: Iterable["Feature"]) -> int:
        """Count the ids that are stored in at least one of these features."""
        digests = [feature.entries["id_digest"][feature.first_entries] for feature in features]
        return len(np.unique(np.concatenate(digests))) if digests else 0

    def sorted_by_disk_position(self, numbers: np.ndarray) -> np.ndarray:
        """Return these videos in the order in which their rows lie in the shards."""
        return numbers[np.argsort(self.first_entries[numbers])]

    @property
    def highest_generation(self) -> int:
        """The highest generation of any entry, which the next write must exceed."""
        return int(self.entries["generation"].max(initial=0))

    def is_current(self) -> bool:
        """Tell whether the folder still holds exactly the shards of this snapshot."""
        return shard_names(self.folder) == {shard.path.name for shard in self.shards}

    @functools.cached_property
    def row_count(self) -> int:
        """The number of rows of all videos together."""
        return int(self.row_counts.sum())

    @functools.cached_property
    def ids(self) -> list[str]:
        """The video ids, sorted."""
        return sorted(name for name in self.ids_of(range(len(self))) if name is not None)

    def ids_of(self, numbers: Iterable[int]) -> list[str | None]:
        """Return each video's id, or None if it has been removed and compacted away since the snapshot."""
        return self._despite_compaction(Feature._ids_of, numbers)

    def texts_of(self, dataset: str, numbers: Iterable[int]) -> list[str | None]:
        """Return the text that one of `TEXT_DATASETS` has for each video's first entry. None is as in `ids_of`."""
        return self._despite_compaction(lambda now, found: now.texts_at(dataset, now.first_entries[found]), numbers)

    def all_texts_of(self, datasets: Sequence[str], numbers: Iterable[int]) -> list[tuple[Any, ...] | None]:
        """Return each video's generation and its text in each dataset, all from one entry. None is as in `ids_of`."""

        def read(now: Feature, found: np.ndarray) -> list[tuple[Any, ...]]:
            texts = (now.texts_at(dataset, now.first_entries[found]) for dataset in datasets)
            return list(zip(now.generations[found].tolist(), *texts, strict=True))

        return self._despite_compaction(read, numbers)

    def numbers_of_ids(self, id_digests: np.ndarray) -> np.ndarray:
        """Return the number of the video that is read under each of these digests of ids, or -1."""
        values, numbers = self._index_of_read_ids
        return numbers[positions_in(values, id_digests)]

    @functools.cached_property
    def _index_of_read_ids(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted digests of the ids, and each one's video number. A last number, -1, answers for absent ids."""
        digests = self.id_digests()
        order = np.argsort(digests)
        return digests[order], np.append(order, -1)

    def number_of(self, video: str) -> int | None:
        """Return the number of the video with this id, or None if there is none."""
        for number in self.find("id_digest", digest(video)):
            if not self.catalogue.renamed[number]:
                return number
        if "~" in video:
            numbers = self.find("id_digest", digest(video.rpartition("~")[0]))
            return next((n for n, name in zip(numbers, self.ids_of(numbers), strict=True) if name == video), None)
        return None

    def find(self, field: str, value: int) -> list[int]:
        """Return the numbers of the videos whose newest entry has this value in this field."""
        values, numbers = self.index(field)
        return numbers[values.searchsorted(value) : values.searchsorted(value, "right")].tolist()

    def index(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a field of the videos' newest entries, sorted, and the video number of each value."""
        if field not in self._indexes:
            values = self.entries[field][self.first_entries if field == "id_digest" else self.catalogue.locations]
            order = np.argsort(values)
            self._indexes[field] = values[order], order
        return self._indexes[field]

    def location(self, number: int) -> Entry | None:
        """Return the newest entry about a video, which says where its file is, without any rows."""
        return self.locations([number])[0]

    def locations(self, numbers: Iterable[int]) -> list[Entry | None]:
        """Return the `location` of each of these videos."""
        return self._despite_compaction(Feature._locations, numbers)

    def entry_at(self, position: int, rows: Rows | None = None) -> Entry:
        """Return the entry at this position in `entries`, with `rows` attached."""
        shard = int(self.shard_bounds.searchsorted(position, "right")) - 1
        return self.shards[shard].entry(position - self.shard_bounds[shard], rows)

    def failures(self) -> list[Entry]:
        """Return the failures that no later success has mended."""
        try:
            return [self.entry_at(position) for position in self.catalogue.failures]
        except FileNotFoundError:
            return self.reopened().failures()

    def read(self, numbers: Iterable[int]) -> list[tuple[str, Rows] | None]:
        """Return each video's id and rows, or None if it has been removed and compacted away since the snapshot."""
        return self._despite_compaction(Feature.read_as_opened, numbers)

    def blocks(self, ids: Iterable[str] | None = None) -> Iterator[Block]:
        """Yield each video or shot once, in the order of the disk. All of `ids`, if given, must be stored."""
        if ids is None:
            yield from self.blocks_of(np.arange(len(self)))
            return
        names = list(set(ids))
        numbers = self.numbers_of_ids(digests_of_bytes(all_to_bytes(names)))
        missing = set(itertools.compress(names, numbers < 0))
        if not self.spec.shots:
            self._require_none(missing)
        if not missing:
            yield from self.blocks_of(numbers)
            return
        whole_videos = set(names) - missing
        numbers = np.union1d(numbers[numbers >= 0], self.shot_rows(missing)[0])
        # Several videos of an older store can have a shot with one id, so an id that was found stays wanted.
        shots = frozenset(missing)
        for block in self.blocks_of(numbers):
            kept = [n for n, unit in enumerate(block.ids) if unit in shots or block.videos[n] in whole_videos]
            missing.difference_update(block.ids)
            if kept:
                yield block if len(kept) == len(block.ids) else block.take(np.array(kept))
        self._require_none(missing)

    def videos_of(self, ids: Iterable[str]) -> dict[str, str]:
        """Map each of these video and shot ids that is stored to the id of its video."""
        names = list(ids)
        is_video = self.numbers_of_ids(digests_of_bytes(all_to_bytes(names))) >= 0
        videos = list(itertools.compress(names, is_video))
        numbers, shots = self.shot_rows(set(names).difference(videos))
        video_of_shot = zip(shots.tolist(), self.ids_of(numbers), strict=True)
        return {shot: video for shot, video in video_of_shot if video} | {video: video for video in videos}

    def shot_rows(self, shots: Set[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each stored row of these shots, the number of its video and its shot's id."""
        video_of_entry = np.full(len(self.entries) if shots and self.spec.shots else 0, -1)
        numbers, names = [np.zeros(0, int)], [np.zeros(0, object)]
        try:
            if len(video_of_entry):
                video_of_entry[self.catalogue.chunks] = np.repeat(np.arange(len(self)), np.diff(self.catalogue.bounds))
                for shard, first in zip(self.shards, self.shard_bounds.tolist(), strict=False):
                    if shard.row_count:
                        entries, found = shard.entries_with(shots)
                        numbers.append(video_of_entry[first + entries])
                        names.append(found)
        except FileNotFoundError:
            later_numbers, found = self._later().shot_rows(shots)
            numbers, names = [self.numbers_of_origins(self._later().origins[later_numbers])], [found]
        videos = np.concatenate(numbers)
        return videos[videos >= 0], np.concatenate(names)[videos >= 0]

    def rows_digest(self, ids: Iterable[str]) -> int:
        """Return a digest that changes when the rows of one of these videos or shots do."""
        numbers = [self.number_of(video) for video in sorted(set(self.videos_of(ids).values()))]
        return digest(self.generations[np.array(numbers, int)].tobytes())

    def require(self, ids: Iterable[str]) -> dict[str, str]:
        """Map each of these video and shot ids to the id of its video, and raise if any is not stored."""
        wanted = set(ids)
        video_of_id = self.videos_of(wanted)
        self._require_none(wanted - video_of_id.keys())
        return video_of_id

    def blocks_of(self, numbers: np.ndarray) -> Iterator[Block]:
        """Yield the videos with these numbers, in the order of the disk."""
        for group in filter(len, self.in_disk_order(numbers)):
            try:
                block = self.videos_as_opened(group).in_shots()
            except FileNotFoundError:
                if not (videos := list(filter(None, self.read(group)))):
                    continue
                block = Block.of_videos(videos)
            yield block

    def _width_of_rows(self) -> int:
        """Return the width of the rows that count. Removed ones may have had another."""
        holders = [shard for shard in self.shards if shard.dim]
        if len({shard.dim for shard in holders}) > 1:
            holders = [shard for shard, _ in self._by_shard(np.sort(self.catalogue.chunks))]
        for shard in holders:
            if shard.dim != holders[0].dim:
                raise FramebankError(f"{shard.path}: its rows were not made like the rest of {self.name}")
        return holders[0].dim if holders else 0

    def in_disk_order(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Sort videos by their place on disk, and split them into groups of a size to read at once."""
        numbers = self.sorted_by_disk_position(numbers)
        sizes_bytes = self.row_counts[numbers] * (2 * self.dim or self._mean_row_bytes())
        return np.split(numbers, np.flatnonzero(np.diff(np.cumsum(sizes_bytes) // BLOCK_BYTES)) + 1)

    def _mean_row_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards) // max(self.row_count, 1)

    def in_one_pass(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the groups of `in_disk_order`, and free the ids of the shards that have been passed.

        Memory then does not grow with the shots. No other thread may read the feature meanwhile.
        """
        passed = 0
        for group in filter(len, self.in_disk_order(numbers)):
            yield group
            reached = int(self.shard_bounds.searchsorted(self.first_entries[group[-1]], "right")) - 1
            for shard in self.shards[passed:reached]:
                shard.forget_texts()
            passed = reached

    def rows_at(self, positions: np.ndarray) -> Rows:
        """Read the rows of the entries at these positions in `entries`, one entry after the other."""
        if len(positions) > 1 and (positions[1:] < positions[:-1]).any():
            order, counts = positions.argsort(), self.entries["count"][positions]
            return self.rows_at(positions[order]).take(runs(bounds_of(counts[order])[order.argsort()], counts))
        requests = [(shard, self.entries.take(in_shard)) for shard, in_shard in self._by_shard(positions)]
        return Rows.joined(self.from_shards(lambda shard, entries: shard.rows(entries), requests))

    def from_shards(self, read: Callable[[Shard, Any], T], requests: Sequence[tuple[Shard, Any]]) -> list[T]:
        """Call `read` with each shard and its argument, in parallel if any of them waits for the network."""
        if any(shard.needs_request() for shard, _ in requests):
            return self.folder.each(lambda request: read(*request), requests)
        return [read(*request) for request in requests]

    def read_as_opened(self, numbers: np.ndarray) -> list[tuple[str, Rows]]:
        """Return each video's id and its rows of this very snapshot. A compacted shard raises FileNotFoundError."""
        return [(video, rows) for video, _, rows in self.videos_as_opened(numbers)] if len(numbers) else []

    def videos_as_opened(self, numbers: np.ndarray) -> Block:
        """Return a block of one or more whole videos of this snapshot. A compacted shard raises FileNotFoundError."""
        firsts = self.catalogue.bounds[numbers]
        chunk_counts = self.catalogue.bounds[numbers + 1] - firsts
        positions = self.catalogue.chunks[
            runs(firsts, chunk_counts) if len(self.catalogue.chunks) > len(self) else firsts
        ]
        rows, ids = self.rows_at(positions), self._ids_of(numbers)
        bounds = bounds_of(self.entries["total_rows"][self.first_entries[numbers]])
        if len(rows.start) > bounds[-1]:
            # A video's chunks overlap where work was done twice. Each gives only the rows that earlier chunks lack.
            counts = self.entries["count"][positions]
            ends = bounds[:-1].repeat(chunk_counts) + self.entries["first_row"][positions] + counts
            added = np.diff(ends, prepend=0)
            rows = rows.take(runs(np.cumsum(counts) - added, added))
        return Block(ids, ids, bounds, rows)

    def texts_at(self, dataset: str, positions: np.ndarray) -> list[str]:
        """Return the texts that one of `TEXT_DATASETS` has for the entries at these positions in `entries`."""
        parts, order = self._raw_texts_at(dataset, positions)
        texts = [text for part in parts for text in decoded(part)]
        return texts if order is None else taken(texts, order)

    def text_array(self, dataset: str, positions: np.ndarray) -> "pa.Array":
        """Return `texts_at` as an Arrow array, with no object for each. A file's name in it need not be valid UTF-8."""
        import pyarrow as pa

        parts, order = self._raw_texts_at(dataset, positions)
        arrays = [pa.array(part, pa.binary()).cast(pa.large_binary()) for part in parts]
        texts = pa.concat_arrays([pa.array([], pa.large_binary()), *arrays]).view(pa.large_string())
        return texts if order is None else texts.take(order)

    def _raw_texts_at(self, dataset: str, positions: np.ndarray) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Return the texts shard by shard, and where each position's is among them, unless they are in its order."""
        order = None
        if (positions[1:] < positions[:-1]).any():
            sorting, order = positions.argsort(), np.empty(len(positions), int)
            positions, order[sorting] = positions[sorting], np.arange(len(positions))
        cuts = positions.searchsorted(self.shard_bounds)
        used = np.flatnonzero(cuts[1:] > cuts[:-1]).tolist()
        parts = (positions[cuts[n] : cuts[n + 1]] - self.shard_bounds[n] for n in used)
        return [self.shards[n].raw_texts(dataset)[part] for n, part in zip(used, parts, strict=True)], order

    def id_array(self, numbers: np.ndarray) -> "pa.Array":
        """Return these videos' ids as `text_array` does."""
        import pyarrow.compute

        ids, is_renamed = self.text_array("ids", self.first_entries[numbers]), self.catalogue.renamed[numbers]
        if is_renamed.any():
            new_ids = pyarrow.array(self._ids_of(numbers[is_renamed]), ids.type)
            return pyarrow.compute.replace_with_mask(ids, is_renamed, new_ids)
        return ids

    def _ids_of(self, numbers: np.ndarray) -> list[str]:
        ids = self.texts_at("ids", self.first_entries[numbers])
        for renamed in np.flatnonzero(self.catalogue.renamed[numbers]):
            ids[renamed] = distinguished(ids[renamed], int(self.catalogue.origins[numbers[renamed]]))
        return ids

    def _locations(self, numbers: np.ndarray) -> list[Entry]:
        entries = [self.entry_at(position) for position in self.catalogue.locations[numbers]]
        names = self._ids_of(numbers)
        return [
            replace(entry, identity=entry.identity._replace(id=name))
            for entry, name in zip(entries, names, strict=True)
        ]

    def _by_shard(self, positions: np.ndarray) -> Iterator[tuple[Shard, np.ndarray]]:
        """Cut positions in `entries` into stretches that are of one shard, and yield each with that shard."""
        shards = self.shard_bounds.searchsorted(positions, "right") - 1
        for first, stop in itertools.pairwise(run_bounds(shards).tolist()):
            yield self.shards[shards[first]], positions[first:stop]

    def _despite_compaction(
        self, read: Callable[["Feature", np.ndarray], Sequence[T]], videos: Iterable[int]
    ) -> list[T | None]:
        """Call `read`, and repeat it on a newer snapshot if a compaction has deleted a shard that it needs."""
        numbers = videos if isinstance(videos, np.ndarray) else np.fromiter(videos, np.int64)
        try:
            return list(read(self, numbers))
        except FileNotFoundError:
            successor = self._later()
        numbers = successor.numbers_of_origins(self.origins[numbers])
        results = iter(successor._despite_compaction(read, numbers[numbers >= 0]))
        return [next(results) if number >= 0 else None for number in numbers]

    def _later(self) -> "Feature":
        """Return the snapshot that takes over once a compaction has deleted a shard of this one."""
        self._successor = self._successor or self.reopened()
        return self._successor

    def _require_none(self, missing: set[str]) -> None:
        if missing:
            raise FramebankError(f"{self.folder}: lacks {some_of(missing)}")


def distinguished(video: str, origin: int) -> str:
    """Return the id for a video whose plain id is taken: the plain id and the top 32 of its origin's 63 bits."""
    return f"{video}~{origin >> 31:08x}"


def some_of(ids: Iterable[Any], limit: int = 5) -> str:
    """Count ids and name the first few, for a message."""
    names = list(map(str, ids))
    return f"{len(names):,} of the ids: {first_of(names, len(names), limit)}"


def first_of(names: Iterable[str], count: int, limit: int = 5) -> str:
    """Name the first few of `count` things, for a message."""
    return ", ".join(sorted(names)[:limit]) + (", ..." if count > limit else "")


def replacement_summary(count: int, ids: list[str]) -> str:
    """Return the clause of a summary line that counts and names replaced videos, or nothing if there are none."""
    return f"; {count:,} replaced the rows of other content ({first_of(ids, count)})" if count else ""
