"""A retrieval head as a space. Its embeddings are derived shards, with the rows that `head_rows` makes."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from framebank.errors import FramebankError, UsageError
from framebank.heads.retrieval.head_by_kind import load_head
from framebank.heads.retrieval.laff import twins_of
from framebank.index.scoring.bank import QueryBank, bank_embeddings
from framebank.index.scoring.hits import Matches
from framebank.index.search.head_rows import RULE, head_bank, head_blocks, head_texts
from framebank.index.search.spaces import Embedded, FeatureSpace, Host, Like, Query, Space
from framebank.pipeline.sequences import run_bounds, taken
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, digest, next_generation
from framebank.pipeline.store.format.shard_writing import EntryTable, entry_table, in_shards, write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import DERIVED, Label, Store
from framebank.pipeline.store.upkeep.compaction import SHARD_BYTES, merge_shards, tidy
from framebank.pipeline.store.upkeep.leftovers import head_hints
from framebank.pipeline.store.video_ids import digests_of
from framebank.system.devices import default_device

log = logging.getLogger("framebank")

_TEXTS_AT_ONCE = 16


class HeadSpace(Space):
    """A retrieval head's embeddings of a store, kept up to date in derived/, or in a temporary folder if read-only."""

    has_text_side = True

    def __init__(self, store: Store, folder: Path, host: Host) -> None:
        card, self._head = load_head(folder)
        self._store = store.path
        self._head.to(default_device())
        self.uses_bank = self._head.settings.penalty_weight > 0
        self._sources = [FeatureSpace(need.found_in(store, folder), None, host) for need in card.features]
        self._encoders = [side.encoder(store) for side in card.texts]
        # Where the head pools a video's rows away, its first feature with a text side gives the span of a hit.
        twins = list(twins_of(card))
        self._timing_feature: int = twins[0][0] if twins else 0
        self._timing_encoder: int | None = twins[0][1] if twins else None
        if len({source.feature.spec.shots for source in self._sources}) > 1:
            raise FramebankError(f"{folder}: of its features in {store.path}, only some have shots")
        # From format 2 on, the settings too decide what is embedded and indexed.
        made_by = card.digest if card.format_version == 1 else f"{card.digest} {card.settings}"
        made_from = digest(" ".join([made_by, *(source.feature.folder.name for source in self._sources)]))
        name = f"{card.kind}-{made_from:016x}"
        spec = FeatureSpec(card.kind, card.digest, Sampling("mean"), shots=self._sources[0].feature.spec.shots)
        self._hints = head_hints(
            (source.feature.folder.name for source in self._sources),
            ((side.model, side.weights) for side in card.texts),
        )
        self._derived = Store(store.path / DERIVED / "heads" / name, create=True, as_listed=True)
        label = self._derived.all_labels.get(spec.name)
        feature = self._derived[spec.name] if label and label.spec == spec else self._writable_feature(spec)
        super().__init__(str(folder), feature, store.path / DERIVED / "indexes" / name, host)
        self._catch_up()

    def _writable_feature(self, spec: FeatureSpec) -> Feature:
        """Return the present state of the embeddings, in a temporary folder if the store cannot be written."""
        if not self._derived.path.is_writable():
            self._scratch = tempfile.TemporaryDirectory(prefix="framebank-")
            self._derived = Store(self._scratch.name, create=True)
        return self._derived.claim(Label(spec, self._hints)).reopened()

    def follow(self, store: Store) -> None:
        if any(source.feature is not store[source.name] for source in self._sources):
            for source in self._sources:
                source.follow(store)
            self._catch_up()

    @property
    def frame_space(self) -> FeatureSpace:
        return self._sources[self._timing_feature]

    def part_read(self, text: str) -> str:
        return min((encoder.part_read(text) for encoder in self._encoders), key=len)

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self.encode(texts).vectors

    def encode(self, queries: Sequence[Query]) -> Embedded:
        if texts := [query for query in queries if isinstance(query, str)]:
            vectors = [encoder.encode_texts(texts, self._store) for encoder in self._encoders]
            in_frame_space = None if self._timing_encoder is None else vectors[self._timing_encoder]
            # Products of one shape round alike, so a text has the same vector alone and in a batch.
            padded = [np.pad(of_encoder, ((0, -len(texts) % _TEXTS_AT_ONCE), (0, 0))) for of_encoder in vectors]
            tiles = zip(
                *(np.split(of_encoder, len(of_encoder) // _TEXTS_AT_ONCE) for of_encoder in padded), strict=True
            )
            embeddings = np.concatenate([head_texts(self._head, tile) for tile in tiles])
            return Embedded(embeddings[: len(texts)], "text", in_frame_space)
        embedded = super().encode(queries)
        are_stored = isinstance(queries[0], Like)
        return embedded._replace(in_frame_space=self.frame_space.encode(queries).vectors) if are_stored else embedded

    def make_bank(self) -> QueryBank:
        return head_bank(self._head, [bank_embeddings(encoder, self._store) for encoder in self._encoders])

    def encode_picture(self, pixels: torch.Tensor) -> np.ndarray:
        raise UsageError(f"{self.name}: a head takes a text or a stored video; search a feature by image")

    def narrowed(self, queries: Embedded, matches: list[Matches]) -> list[Matches]:
        """Take the span of a video that has a single embedding from its best row in the frame space."""
        if queries.in_frame_space is None or self.feature.spec.shots:
            return matches
        row_counts = np.append(self.feature.row_counts, 0)
        pooled = [
            np.flatnonzero(row_counts[self.feature.numbers_of_ids(of_query.video_digests)] == 1) for of_query in matches
        ]
        if not any(map(len, pooled)):
            return matches
        # A pooled video is one window, so a text's penalty would not move its best row.
        asked = [of_query.take(positions) for of_query, positions in zip(matches, pooled, strict=True)]
        timed = self.frame_space.rescored(Embedded(queries.in_frame_space, "picture"), "blend", asked)
        narrowed = [of_query._replace(start=of_query.start.copy(), end=of_query.end.copy()) for of_query in matches]
        for of_query, positions, found in zip(narrowed, pooled, timed, strict=True):
            of_query.start[positions], of_query.end[positions] = found.start, found.end
        return narrowed

    def _catch_up(self) -> None:
        """Embed each video whose rows have changed since its embedding was made, and drop those that are gone."""
        id_digests, versions, source_numbers = self._complete_videos()
        has_all_videos = len(id_digests) and np.array_equal(self.feature.origins, id_digests)
        if has_all_videos and np.array_equal(self.feature.fingerprints(), versions):
            return
        self.feature = self._writable_feature(self.feature.spec)
        feature = self.feature
        # An embedding's origin is the digest of its video's id, and its fingerprint is the version of the rows.
        embedded_numbers = feature.numbers_of_origins(id_digests)
        # A video with no embedding has the number -1, which picks the appended version.
        stale = np.flatnonzero(np.append(feature.fingerprints(), -1)[embedded_numbers] != versions)
        gone = np.setdiff1d(np.arange(len(feature)), embedded_numbers)
        generation = next_generation(feature.highest_generation)
        run = f"embedded-{generation:x}"
        gone_entries = [feature.location(number) for number in gone]
        removals = [Entry(Kind.REMOVED, generation, entry.identity, "") for entry in gone_entries if entry]
        if removals:
            write_shard(feature.folder, feature.spec, removals, run)
        if len(stale):
            log.info("%s: embedding %s videos", self.name, f"{len(stale):,}")
            features = [source.feature for source in self._sources]
            blocks = head_blocks(self._head, features, source_numbers[:, stale])
            tables = (_entries(block, versions[stale[columns]], generation) for columns, block in blocks)
            # Shards of this size are not merged again.
            for table in in_shards(tables, SHARD_BYTES // 2):
                write_shard(feature.folder, feature.spec, table, run)
        outdated_count = len(gone) + (embedded_numbers[stale] >= 0).sum()
        if outdated_count > len(feature) / 4:
            merge_shards(Store(self._derived.path).all_features)
        elif len(stale):
            tidy(feature, run, others_too=True)
        self.feature = self.feature.reopened()
        if not len(self.feature):
            raise FramebankError(f"{self.name}: no video in {self._store} has all of its features")

    def _complete_videos(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find the videos that have all of the head's features.

        Returns the digests of their ids, a version of each one's rows, and their numbers as features x videos.
        """
        features = [source.feature for source in self._sources]
        digests_by_feature = [feature.id_digests() for feature in features]
        id_digests, feature_counts = np.unique(np.concatenate(digests_by_feature), return_counts=True)
        lacking = int((feature_counts < len(features)).sum())
        if lacking:
            log.warning("%s: %s videos lack some of its features, and are left out", self.name, f"{lacking:,}")
        id_digests = id_digests[feature_counts == len(features)]
        source_numbers, versions = [], np.full(len(id_digests), RULE, np.int64)
        for feature, digests in zip(features, digests_by_feature, strict=True):
            order = np.argsort(digests)
            numbers = order[digests[order].searchsorted(id_digests)]
            source_numbers.append(numbers)
            # The version is a polynomial hash of the rule and the generations, so a change in any changes it.
            versions = versions * 1_000_003 + feature.generations[numbers]
        # Clearing the sign bit leaves -1 free to mean that there is no embedding.
        return id_digests, versions & (2**63 - 1), np.array(source_numbers)


def _entries(block: Block, versions: np.ndarray, generation: int) -> EntryTable:
    """Return an entry for each video of a block of embeddings."""
    units = run_bounds(block.videos)
    videos, bounds = taken(block.videos, units[:-1]), block.bounds[units]
    template = Entry(Kind.ROWS, generation, Identity("", 0, generation), "")
    records = entry_table([template]).repeat(len(videos))
    records["origin"] = records["id_digest"] = digests_of(videos)
    records["count"] = records["total_rows"] = np.diff(bounds)
    records["fingerprint"], records["checksum"] = versions, block.rows.checksums(bounds)
    return EntryTable(records, {"ids": videos}, block.rows)
