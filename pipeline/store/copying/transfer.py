"""Writing the entries that a copy has chosen."""

import io
import itertools
import queue
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from framebank.pipeline.sequences import bounds_of, run_bounds
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.copying.parts import Effect, Part
from framebank.pipeline.store.copying.prefixes import Prefix
from framebank.pipeline.store.copying.whole_shards import ShardImage
from framebank.pipeline.store.decisions.metadata import shot_origins
from framebank.pipeline.store.format.entries import ENTRY
from framebank.pipeline.store.format.shard import TEXT_DATASETS, DamagedShard, Shard
from framebank.pipeline.store.format.shard_writing import EntryTable, estimated_bytes, write_shard
from framebank.pipeline.store.spec import COLUMNS
from framebank.pipeline.store.upkeep.compaction import SHARD_BYTES
from framebank.pipeline.store.video_ids import digests_of

WHOLE_SHARD_BYTES = 4 << 20
"""A shard of at least this size that is wanted whole is copied as it is. Smaller ones are joined."""
_SHARDS_AT_ONCE = 3
# Damaged rows are found by halving. A shard that takes more is damaged all over, and the rest of it fails.
_MOST_HALVINGS = 100


class Transfer:
    """Copies parts, and gathers the ids of what has been committed. Without a `run`, it only gathers them."""

    def __init__(self, prefix: Prefix, run: str | None) -> None:
        self._prefix, self._run = prefix, run
        self.ids: defaultdict[Effect, list[str]] = defaultdict(list)
        """By effect, with repeats."""
        self.failed: list[dict[str, str]] = []
        self.entry_count = self.row_count = 0
        self._buffers: queue.SimpleQueue[io.BytesIO] = queue.SimpleQueue()
        for _ in range(_SHARDS_AT_ONCE):
            self._buffers.put(io.BytesIO())

    def copy(self, part: Part, folder: StorePath) -> None:
        """Commit a part to the target's folder. A shard that a compaction has replaced raises FileNotFoundError."""
        # While one shard is being checked, others are read, written and synced.
        with ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:
            futures = [pool.submit(task) for task in self._tasks(part, folder)]
            try:
                for future in futures:
                    future.result()
            finally:
                pool.shutdown(cancel_futures=True)
                for future in (f for f in futures if not (f.cancelled() or f.exception())):
                    for piece, ids in future.result():
                        self._count(piece, ids)

    def _tasks(self, part: Part, folder: StorePath) -> Iterator[Callable[[], list[tuple[Part, list[str]]]]]:
        """Yield a task for each new shard. It returns the pieces that it has committed, with their new ids."""
        feature, waiting, size_bytes = part.feature, list[tuple[Shard, Part]](), 0
        bounds = part.positions.searchsorted(feature.shard_bounds).tolist()
        for shard, (first, stop) in zip(feature.shards, itertools.pairwise(bounds), strict=True):
            if first == stop:
                continue
            piece = part.take(slice(first, stop))
            if self._run and self._is_whole(shard, piece):
                yield partial(self._copy_whole, shard, piece, folder)
                continue
            waiting.append((shard, piece))
            rows = int(feature.entries["count"][piece.positions].sum())
            size_bytes += shard.size_bytes * rows // max(shard.row_count, 1) + estimated_bytes(None, stop - first)
            if size_bytes >= SHARD_BYTES // 2:
                yield partial(self._copy_joined, waiting, folder)
                waiting, size_bytes = [], 0
        if waiting:
            yield partial(self._copy_joined, waiting, folder)

    def _is_whole(self, shard: Shard, piece: Part) -> bool:
        is_all = np.array_equal(_numbers_in_shard(piece), np.arange(len(shard.entries)))
        has_new_texts = any(texts.any() for texts in piece.texts.values()) or bool(self._prefix and shard.spec.shots)
        return is_all and shard.size_bytes >= WHOLE_SHARD_BYTES and not (has_new_texts or shard.spec.has_records)

    def _copy_whole(self, shard: Shard, piece: Part, folder: StorePath) -> list[tuple[Part, list[str]]]:
        buffer = self._buffers.get()
        try:
            image = ShardImage(shard, buffer)
            if not image.check():
                return self._copy_joined([(shard, piece)], folder)
            ids = self._new_ids(image, piece)
            image.publish(folder, str(self._run), self._new_entries(piece, ids), ids if self._prefix else None)
            return [(piece, ids)]
        except DamagedShard:
            return self._copy_joined([(shard, piece)], folder)  # which tells the sound videos from the others
        finally:
            self._buffers.put(buffer)

    def _copy_joined(self, pieces: list[tuple[Shard, Part]], folder: StorePath) -> list[tuple[Part, list[str]]]:
        done, tables = [], []
        for shard, whole_piece in pieces:
            for piece, table in self._sound_tables(shard, whole_piece, iter(range(_MOST_HALVINGS))):
                done.append((piece, table.texts["ids"]))
                tables.append(table)
            shard.forget_texts()
        if tables and self._run:
            table = tables[0] if len(tables) == 1 else EntryTable.joined(tables)
            tables.clear()
            write_shard(folder, pieces[0][0].spec, table, self._run)
        return done

    def _sound_tables(self, shard: Shard, piece: Part, halvings: Iterator[int]) -> Iterator[tuple[Part, EntryTable]]:
        """Yield the tables of a piece, without the entries whose rows are damaged. Report those."""
        try:
            table = self._table_without_rows(shard, piece)
        except DamagedShard as error:
            if not shard.row_count:  # rows must not arrive without the decisions about them
                raise
            self.failed.append({"source": str(shard.path), "error": str(error)})
            return
        has_rows = table.entries["count"] > 0
        if not (self._run and has_rows.any()):
            yield piece, table
            return
        try:
            rows = shard.rows(shard.entries.take(_numbers_in_shard(piece)[has_rows]))
        except DamagedShard as error:
            if (count := len(has_rows)) == 1 or next(halvings, None) is None:
                self.failed += [{"id": video, "error": str(error)} for video in table.texts["ids"]]
            else:
                for half in (slice(count // 2), slice(count // 2, count)):
                    yield from self._sound_tables(shard, piece.take(half), halvings)
            return
        if shard.spec.has_records and shard.dim:  # those of format 2 have been converted
            table.entries["checksum"][has_rows] = rows.checksums(bounds_of(table.entries["count"][has_rows]))
        if self._prefix and rows.shots is not None:
            bounds = run_bounds(rows.shots)
            shots = np.array(self._prefix.shot_ids(rows.shots[bounds[:-1]].tolist()), object)
            rows = type(rows)(*rows[:3], shots.repeat(np.diff(bounds)))
        yield piece, table._replace(rows=rows)

    def _table_without_rows(self, shard: Shard, piece: Part) -> EntryTable:
        texts, numbers = {"ids": self._new_ids(shard, piece)}, _numbers_in_shard(piece)
        for name in TEXT_DATASETS[1:] if self._run else ():
            values = shard.texts(name)[numbers]
            if (new := piece.texts.get(name)) is not None:
                values = np.where(new.astype(bool), new, values)
            texts[name] = values.tolist()
        return EntryTable(self._new_entries(piece, texts["ids"]), texts)

    def _new_ids(self, shard: Shard, piece: Part) -> list[str]:
        ids = shard.texts("ids")[_numbers_in_shard(piece)]
        if not (self._prefix and piece.is_shot is not None and piece.is_shot.any()):
            return self._prefix.ids(ids.tolist())
        ids[piece.is_shot] = self._prefix.shot_ids(ids[piece.is_shot].tolist())
        ids[~piece.is_shot] = self._prefix.ids(ids[~piece.is_shot].tolist())
        return list(ids)

    def _new_entries(self, piece: Part, ids: list[str]) -> np.ndarray:
        # As bytes, since NumPy copies a structured array field by field.
        entries = piece.feature.entries.view(f"V{ENTRY.itemsize}").take(piece.positions).view(ENTRY)
        for name, values in piece.fields.items():
            entries[name] = values
        if self._prefix:
            entries["id_digest"] = digests_of(ids)
        if piece.feature.spec == COLUMNS and piece.is_shot is not None:
            of_shots = piece.is_shot
            entries["claimed"][of_shots] = shot_origins(entries["stamp"][of_shots], entries["id_digest"][of_shots])
        return entries

    def _count(self, piece: Part, ids: list[str]) -> None:
        self.entry_count += len(ids)
        self.row_count += int(piece.feature.entries["count"][piece.positions].sum())
        for effect in np.flatnonzero(np.bincount(piece.effects)[1:]) + 1:
            self.ids[Effect(int(effect))] += itertools.compress(ids, (piece.effects == effect).tolist())


def _numbers_in_shard(piece: Part) -> np.ndarray:
    """Return the places of a piece's entries in the one shard that has them."""
    bounds = piece.feature.shard_bounds
    return piece.positions - bounds[bounds.searchsorted(piece.positions[0], "right") - 1]
