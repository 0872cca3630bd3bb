"""Turning an export's items into a store's entries, many videos at a time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from framebank.errors import FramebankError, VideoError
from framebank.extractors import registry
from framebank.pipeline.exchange.item_rows import Rate, item_rows
from framebank.pipeline.exchange.matching import ImportMatcher, ImportOutcome
from framebank.pipeline.exchange.provenance import Fingerprints, SentVideos
from framebank.pipeline.exchange.reading.item_batches import Items
from framebank.pipeline.exchange.received import are_one_video, as_of, as_received, details_of, renewed_entries
from framebank.pipeline.sequences import bounds_of, run_bounds, taken
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.feature import first_of, replacement_summary
from framebank.pipeline.store.format.entries import ENTRY, WHOLE, Entry, FileState, Identity, Kind, Rows
from framebank.pipeline.store.format.shard_writing import EntryTable, entry_table, estimated_bytes, in_shards
from framebank.pipeline.store.job_remarks import Remarks, counted
from framebank.pipeline.store.upkeep.compaction import SHARD_BYTES
from framebank.pipeline.store.video_ids import digests_of

# A batch that fails is cut into this many and read again, until the item at fault is alone.
_RETRY_SLICES = 16
MATCHED_AT_ONCE_BYTES = 8 << 20
"""About how many bytes of rows are gathered before their videos are looked up in the store."""


@dataclass
class Imported:
    """What an import stored, passed over and failed on."""

    feature: str = ""
    videos: int = 0
    rows: int = 0
    unchanged: int = 0
    failures: list[str] = field(default_factory=list)
    """Each names a file and the cause."""
    replaced: list[str] = field(default_factory=list)
    """The ids whose stored rows gave way to other ones."""
    remarks: Remarks = field(default_factory=Remarks)
    run: str = ""
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    """The ids of the videos that the sender has removed."""
    failed: list[dict[str, str]] = field(default_factory=list)
    """The `failures`, each with its `id`, `source` and `error`."""
    gap: str | None = None
    """What is missing, if the export follows one that was not imported."""

    def add_failure(self, video: str, source: str, message: str) -> None:
        self.failures.append(message)
        self.failed.append({"id": video, "source": source, "error": message.removeprefix(f"{source}: ")})

    def summary(self) -> str:
        """Return the counts as one line for the user."""
        text = f"imported {self.videos:,} videos with {self.rows:,} rows; "
        text += f"{self.unchanged:,} already stored, {len(self.failures):,} failed"
        text += replacement_summary(len(self.replaced), self.replaced)
        if count := len(self.removed):
            text += f"; removed {counted(count, 'video')} ({first_of(self.removed, count)})"
        return text + self.remarks.summary() + ("; an earlier export is missing" if self.gap else "")

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        ids = {"added": self.added, "replaced": self.replaced, "relabelled": self.remarks.relabelled.ids}
        ids = {outcome: sorted(names) for outcome, names in (ids | {"removed": self.removed}).items()}
        head = {"run": self.run, "changed": any(ids.values()), "feature": self.feature, "gap": self.gap}
        return head | ids | {"unchanged": self.unchanged, "failed": self.failed}


class ExportPlace(NamedTuple):
    """An export's local path, and the path or URL that the user gave. They differ for a download from a bucket."""

    local: Path
    name: str

    def named_in(self, text: object) -> str:
        """Return a path or a message with the user's path or URL in place of the local path."""
        return str(text).replace(str(self.local), self.name)


class EntryMaker:
    """Makes the entries of one import, and counts the outcomes in `result`."""

    def __init__(
        self,
        matcher: ImportMatcher,
        generation: int,
        rate: Rate,
        result: Imported,
        place: ExportPlace,
        fingerprints: Fingerprints | None,
        sent: SentVideos,
        named: set[str] | None,
    ) -> None:
        """With `fingerprints`, the rows go into an extracted feature. `named` has the ids that the user asked for."""
        self._matcher, self._place, self._fingerprints, self._sent = matcher, place, fingerprints, sent
        self._spec, self._rate, self._result, self._generation = matcher.feature.spec, rate, result, generation
        self.unseen_ids, self._is_named = set(named or ()), named is not None
        # For each video that was met, the origin under which it is stored, or -1.
        self._origins: dict[str, int] = {}
        self._last_video: str | None = None
        self._failed: set[str] = set()
        self.renewals: list[EntryTable] = []
        """Entries which record that a later export has the same rows, so that no earlier one counts as news."""
        card = registry.registered().get(self._spec.model)
        self.dim: int | None = None
        if len(matcher.feature):
            self.dim = matcher.feature.dim
        elif card and not self._spec.weights:  # weights from a path may be of another size
            self.dim = card.dim

    @property
    def video_count(self) -> int:
        """How many videos have been met."""
        return len(self._origins)

    def origins_of(self, videos: list[str]) -> np.ndarray:
        """Return the origin of the stored video that each id of the export is, or -1 if it was refused or passed over.

        A video that `where` now leaves out has an origin too if an earlier import stored it, and gets its columns.
        """
        origins = np.fromiter(map(self._origins.get, videos, itertools.repeat(-1)), np.int64, len(videos))
        sent = self._sent.of(digests_of(videos))
        if not self._is_named:
            is_stored = self._matcher.feature.numbers_of_ids(sent["id_digest"]) >= 0
            for n in np.flatnonzero(is_stored & (origins < 0)).tolist():
                if videos[n] not in self._origins and (identity := self._matcher.stored_as(videos[n], sent[n : n + 1])):
                    origins[n] = identity.origin
        return origins

    def shards(self, batches: Iterable[Items]) -> Iterator[EntryTable]:
        """Yield the entries of new and changed videos, in tables that each fit a shard."""
        tables = (self._matched(self._table(*videos)) for videos in self._whole_videos(batches))
        return in_shards(tables, SHARD_BYTES // 2)

    def _whole_videos(self, batches: Iterable[Items]) -> Iterator[tuple[Block, list[str]]]:
        """Yield blocks of complete videos, without those that failed, each with the file of every item."""
        blocks, sources, size_bytes = list[Block](), list[str](), 0
        for items in batches:
            # The first items may be the last shots of the video before.
            continued = len(list(itertools.takewhile(lambda video: video == self._last_video, items.videos)))
            self._meet(items, continued)
            for batch in [items.take(slice(continued)), items.take(slice(continued, None))] if continued else [items]:
                if size_bytes >= min(MATCHED_AT_ONCE_BYTES, SHARD_BYTES // 2) and batch and not continued:
                    yield from self._without_failed(blocks, sources)
                    blocks, sources, size_bytes = [], [], 0
                for block in self._read(batch):
                    blocks.append(block)
                    sources += [self._place.named_in(items.source)] * len(block.ids)
                    size_bytes += estimated_bytes(block.rows, len(block.ids))
                continued = 0
        yield from self._without_failed(blocks, sources)

    def _meet(self, items: Items, continued: int) -> None:
        """Note the ids of a batch, and refuse a video that comes a second time."""
        for video, _ in itertools.groupby(items.videos[continued:]):
            if video in self._origins:
                raise FramebankError(f"{items.source}: the rows of {video!r} are not all together; sort them by id")
            self._origins[video] = -1
        self._last_video = items.videos[-1]
        if self.unseen_ids:
            self.unseen_ids.difference_update(items.ids, items.videos)

    def _read(self, items: Items) -> list[Block]:
        """Read the items that are sound, and report the first fault of each video."""
        if not items:
            return []
        try:
            block = item_rows(items, self.dim, self._spec.shots, self._rate)
        except Exception as error:  # a damaged item fails in any layer of its reader, and costs one video
            if len(items) == 1 and items.videos[0] not in self._failed:
                self._failed.add(items.videos[0])
                source, cause = map(self._place.named_in, (items.source, error))
                self._result.add_failure(items.videos[0], source, f"{source}: {items.ids[0]}: {cause}")
        else:
            self.dim = block.rows.features.shape[1]
            return [block]
        slices = items.in_slices_of(-(-len(items) // _RETRY_SLICES)) if len(items) > 1 else ()
        return [block for batch in slices for block in self._read(batch)]

    def _without_failed(self, blocks: list[Block], sources: list[str]) -> Iterator[tuple[Block, list[str]]]:
        """Yield the blocks as one, with each video's shots in the order of their starts, unless nothing is left."""
        if not blocks:
            return
        ids, videos = [unit for block in blocks for unit in block.ids], [v for block in blocks for v in block.videos]
        counts = np.concatenate([block.bounds[1:] - block.bounds[:-1] for block in blocks])
        whole = Block(ids, videos, bounds_of(counts), Rows.joined([block.rows for block in blocks]))
        items_of_video = np.diff(run_bounds(videos))
        video_numbers = np.arange(len(items_of_video)).repeat(items_of_video)
        order = np.lexsort((np.nan_to_num(whole.rows.start[whole.bounds[:-1]]), video_numbers))
        kept = np.flatnonzero([video not in self._failed for video in videos]) if self._failed else np.arange(len(ids))
        if len(kept):
            yield (
                whole if np.array_equal(order[kept], range(len(ids))) else whole.take(order[kept]),
                taken(sources, kept),
            )

    def _table(self, block: Block, sources: list[str]) -> EntryTable:
        """Return an entry for each video of a block, with no origin yet. The source is its last item's file."""
        items, rows = run_bounds(block.videos), block.rows
        videos, sources, bounds = taken(block.videos, items[:-1]), taken(sources, items[1:] - 1), block.bounds[items]
        records = np.zeros(len(videos), ENTRY)
        records["kind"], records["generation"], records["claimed"] = Kind.ROWS, self._generation, self._generation
        records["id_digest"], records["source_digest"] = digests_of(videos), digests_of(sources)
        records["count"] = records["total_rows"] = np.diff(bounds)
        records["checksum"] = rows.checksums(bounds)
        if self._fingerprints:
            self._fingerprints.fill(records, videos)
        else:
            records["clip_start"], records["clip_end"] = WHOLE
            records["size"], records["fingerprint"] = self._sent.of(records["id_digest"])["size"], records["checksum"]
            records["duration"] = np.maximum.reduceat(rows.end, bounds[:-1])
            if rows.shots is not None:
                shots, spans = rows.shots.tolist(), itertools.pairwise(bounds.tolist())
                records["shots_digest"] = digests_of("\0".join(shots[first:stop]) for first, stop in spans)
        return EntryTable(records, {"ids": videos, "sources": sources}, rows)

    def _matched(self, table: EntryTable) -> EntryTable:
        """Return the entries that are to be stored, each under its video's identity, and count them all."""
        records, videos, result = table.entries, table.texts["ids"], self._result
        sent, bounds = self._sent.of(records["id_digest"]), table.bounds
        table.texts["details"] = details_of(sent)
        outcomes = self._matcher.match_in_bulk(table, sent)
        for n in np.flatnonzero(outcomes == ImportOutcome.UNDECIDED).tolist():
            rows = cast(Rows, table.rows).take(slice(bounds[n], bounds[n + 1]))
            outcomes[n] = self._match(table, n, rows, sent[n : n + 1])
        origins = np.where(outcomes == ImportOutcome.LEFT_OUT, -1, records["origin"])
        self._origins.update(zip(videos, origins.tolist(), strict=True))
        stored = np.flatnonzero(outcomes >= ImportOutcome.NEW)
        result.videos += len(stored)
        result.rows += int(records["count"][stored].sum())
        result.unchanged += int((outcomes == ImportOutcome.UNCHANGED).sum())
        result.replaced += taken(videos, np.flatnonzero(outcomes == ImportOutcome.REPLACES))
        result.added += taken(videos, np.flatnonzero(outcomes == ImportOutcome.NEW))
        self._renew(table, sent, np.flatnonzero(outcomes == ImportOutcome.UNCHANGED))
        return table if len(stored) == len(records) else table.take(stored)

    def _renew(self, table: EntryTable, sent: np.ndarray, unchanged: np.ndarray) -> None:
        feature, sent = self._matcher.feature, sent[unchanged]
        numbers = feature.numbers_of_ids(sent["id_digest"])
        received = as_received(feature, numbers)
        if (is_later := are_one_video(received, sent) & (as_of(received) < as_of(sent))).any():
            texts = {name: taken(table.texts[name], unchanged[is_later]) for name in ("ids", "details")}
            self.renewals.append(renewed_entries(feature, numbers[is_later], texts))

    def _match(self, table: EntryTable, number: int, rows: Rows, sent: np.ndarray) -> ImportOutcome:
        """Match one video that could not be decided in bulk, and write its identity into the table."""
        record, texts = table.entries[number], table.texts
        entry = Entry(
            Kind.ROWS,
            self._generation,
            Identity(texts["ids"][number], 0, self._generation),
            texts["sources"][number],
            (float(record["clip_start"]), float(record["clip_end"])),
            FileState.of_fields(record),
            int(record["shots_digest"]),
            float(record["duration"]),
            rows,
            total_rows=len(rows.start),
            details=texts["details"][number],
        )
        try:
            match = self._matcher.match(entry, sent)
        except VideoError as error:
            self._result.add_failure(entry.identity.id, entry.source, str(error))
            return ImportOutcome.LEFT_OUT
        if not match:
            return ImportOutcome.LEFT_OUT
        if not match.entry:
            record["origin"] = match.identity.origin
            return ImportOutcome.UNCHANGED
        table.entries[number], texts["sources"][number] = entry_table([match.entry])[0], match.entry.source
        return ImportOutcome.REPLACES if match.replaces else ImportOutcome.NEW
