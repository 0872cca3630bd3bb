"""Taking in features that were made elsewhere."""

import itertools
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from framebank.errors import FramebankError, UsageError, VideoError
from framebank.extractors import registry
from framebank.pipeline.exchange.buckets import downloaded
from framebank.pipeline.exchange.columns import import_columns, passing_items
from framebank.pipeline.exchange.description import Description
from framebank.pipeline.exchange.fingerprints import Fingerprints, imported_hints
from framebank.pipeline.exchange.item_rows import Rate, item_rows
from framebank.pipeline.exchange.matching import Match, Matcher
from framebank.pipeline.exchange.ownership import has_rows_as_exported
from framebank.pipeline.exchange.readers import ExportItem, read_export
from framebank.pipeline.exchange.senders import SentVideos
from framebank.pipeline.formats.conditions import Where
from framebank.pipeline.store.bucket import BucketPath
from framebank.pipeline.store.compaction import SHARD_BYTES, tidy
from framebank.pipeline.store.entries import Entry, FileState, Identity, Kind, Rows, digest
from framebank.pipeline.store.feature import replacement_summary, some_of
from framebank.pipeline.store.id_lists import Ids, read_ids
from framebank.pipeline.store.listing import new_run_name
from framebank.pipeline.store.paths import StrPath, bucket_path, require_writable
from framebank.pipeline.store.remarks import Remarks
from framebank.pipeline.store.settling import settle
from framebank.pipeline.store.shard_writing import EncodedShard, encode_shard, publish_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store

log = logging.getLogger("framebank")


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

    def summary(self) -> str:
        """Return the counts as one line for the user."""
        counts = f"{self.unchanged:,} already stored, {len(self.failures):,} failed"
        replaced = replacement_summary(len(self.replaced), self.replaced)
        return f"imported {self.videos:,} videos with {self.rows:,} rows; {counts}{replaced}{self.remarks.summary()}"


def import_features(
    path: StrPath,
    store: StrPath,
    model: str,
    *,
    fps: float | None = None,
    offset: float | None = None,
    ids: Ids | None = None,
    where: Where = None,
    restore: bool = False,
) -> Imported:
    """Store the rows of an export, or of a published feature set, under a model's name.

    An unchanged export of whole videos becomes the feature that it was, and other rows an imported feature.
    Where the file gives no times, row i spans `offset` + i / `fps` to the next; without `fps` they are unknown.
    A video that cannot be used is reported, and the rest are stored. If the whole cannot be read, nothing is.
    A removed video is passed over, unless `restore` is set.
    """
    Sampling.from_options(fps, None, False)
    if offset is not None and (fps is None or not math.isfinite(offset)):
        raise UsageError("--offset takes a number of seconds, and needs --fps")
    place, target_store = bucket_path(path), Store(store, create=True)
    if isinstance(target_store.path, BucketPath):
        require_writable(target_store.path)
    with downloaded(place) if place else nullcontext(Path(os.path.abspath(path))) as source:
        return _import(_Origin(source, str(place or source)), target_store, model, fps, offset, ids, where, restore)


class _Origin(NamedTuple):
    """Where an export is read, and where the user has it."""

    local: Path
    name: str

    def named_in(self, text: object) -> str:
        """Return a path or a message with the user's place instead of the local one."""
        return str(text).replace(str(self.local), self.name)


def _import(
    origin: _Origin,
    target_store: Store,
    model: str,
    fps: float | None,
    offset: float | None,
    ids: Ids | None,
    where: Where,
    restore: bool,
) -> Imported:
    source, path = origin
    sampling, result, run = Sampling.from_options(fps, None, False), Imported(), new_run_name()

    def ids_in_export() -> Iterator[str]:
        for item in read_export(source, has_rate=fps is not None)[1]:
            yield item.id
            yield item.video

    try:
        named = wanted = read_ids(ids, ids_in_export)
        description, items = read_export(source, has_rate=fps is not None)
        if wanted is not None:
            items = (item for item in items if item.id in wanted or item.video in wanted)
        fingerprints = _fingerprints_of(origin, description, model, wanted)
        if where:
            items, wanted = passing_items(items, where, source, description, target_store), None
        first = next(items, None)
        if first is None:
            raise FramebankError(f"{path}: holds no features" + (" for the given ids" if wanted or where else ""))
        label = _label(model, description, sampling, first.id != first.video, is_as_exported=bool(fingerprints))
        label = _with_stored_hints(label, target_store)
        staging_folder = _staging_folder(target_store)
        settle(target_store)
        matcher = Matcher(target_store, label.spec, run, restore, result.remarks)
        generation, rate = target_store.new_generation(), Rate(fps, offset or 0.0)
        importer = _Importer(matcher, generation, rate, result, origin, fingerprints, SentVideos(description))
        # A file with no name holds the shards until all is read, so a killed import leaves nothing behind.
        with tempfile.TemporaryFile(dir=staging_folder) as staging:
            shard_image_sizes = []
            for entries in importer.shards(itertools.chain([first], items)):
                shard_image_sizes.append([staging.write(image) for image in encode_shard(label.spec, entries)])
            if missing := (wanted or set()) - importer.seen_ids:
                raise FramebankError(f"{path}: lacks {some_of(missing)}")
            if not result.videos + result.unchanged + result.remarks.removed.count:
                raise FramebankError(result.failures[0])
            feature = target_store.claim(label).reopened()
            if len(feature) and result.videos and feature.dim != importer.dim:
                raise FramebankError(f"{path}: its rows have {importer.dim} values, and {feature.name}'s {feature.dim}")
            # The columns go first, so that no filter meets a video without them.
            import_columns(
                source,
                description,
                target_store,
                lambda video: importer.identity_of(video) if video in importer.seen_ids or named is None else None,
                table=path,
                run=run,
                remarks=result.remarks,
                overrules=restore and named is not None,
            )
            staging.seek(0)
            for image_sizes in shard_image_sizes:
                publish_shard(feature.folder, EncodedShard(*map(staging.read, image_sizes)), run)
    except FramebankError:
        raise
    except Exception as error:  # a damaged file fails in any layer of its reader
        raise FramebankError(f"{path}: cannot be imported: {error}") from error
    tidy(feature, run, others_too=True)
    target_store.refresh()
    settle(target_store)
    result.feature = feature.name
    return result


def _staging_folder(store: Store) -> Path | None:
    """Prefer the store's own disk, which must have room for the rows anyway, to the temporary folder."""
    if not isinstance(store.path, Path):
        return None
    store.path.mkdir(parents=True, exist_ok=True)
    return store.path


def _fingerprints_of(
    origin: _Origin, description: Description, model: str, wanted: set[str] | None
) -> Fingerprints | None:
    """Return an export's fingerprints, if the rows to import are whole videos just as this model extracted them."""
    if "fingerprints" not in description or description["spec"]["model"] != registry.ModelChoice.parse(model).name:
        return None
    if not has_rows_as_exported(origin.local, description):
        log.warning("%s: was changed after the export, so its rows become an imported feature", origin.name)
        return None
    fingerprints = Fingerprints(description)
    return fingerprints if fingerprints.has_all(wanted or ()) else None


def _label(
    model: str, description: Description, sampling: Sampling | None, has_shots: bool, is_as_exported: bool
) -> Label:
    """Return the label of the feature that receives the rows, keeping what an export says of how they were made."""
    choice = registry.ModelChoice.parse(model)
    name, hints = choice.name, {}
    if not name.strip() or "@" in name:
        raise UsageError(f"--model takes a name for the rows, without '@', not {model!r}")
    spec = FeatureSpec(name, "", sampling or Sampling("rows"), shots=has_shots, imported=True)
    if description:
        exported_spec = FeatureSpec.from_dict(description["spec"])
        exported_sampling = Sampling(description["pool"]) if description["pool"] else exported_spec.sampling
        is_same_model = exported_spec.model == name
        spec = replace(
            exported_spec,
            model=name,
            weights=exported_spec.weights if is_same_model else "",
            sampling=spec.sampling if exported_sampling.kind == "rows" else exported_sampling,
        )
        spec = replace(spec, imported=not is_as_exported)
        hints = imported_hints(description) if is_same_model else {}
    if choice.path is None:
        return Label(spec, hints)
    reference = str(registry.canonical(choice))
    spec = replace(spec, weights=spec.weights or registry.resolve(reference).digest)
    return Label(spec, hints | {"weights": reference})


def _with_stored_hints(label: Label, store: Store) -> Label:
    """Keep what the store knows of where this feature's weights and shots are, unless the user has named a path."""
    stored = next((known.hints for known in store.labels.values() if known.spec == label.spec), {})
    named = {"weights": label.hints["weights"]} if "weights" in label.hints else {}
    return Label(label.spec, label.hints | stored | named)


class _Importer:
    """Turns an export's items into a store's entries, and counts the outcomes in `result`."""

    def __init__(
        self,
        matcher: Matcher,
        generation: int,
        rate: Rate,
        result: Imported,
        origin: _Origin,
        fingerprints: Fingerprints | None,
        sent: SentVideos,
    ) -> None:
        """With `fingerprints`, the rows go into an extracted feature."""
        self._matcher, self._origin, self._fingerprints, self._sent = matcher, origin, fingerprints, sent
        self.seen_ids: set[str] = set()
        self._identities: dict[str, Identity | None] = {}
        self._spec, self._rate, self._result, self._generation = matcher.feature.spec, rate, result, generation
        card = registry.registered().get(self._spec.model)
        self.dim: int | None = None
        if len(matcher.feature):
            self.dim = matcher.feature.dim
        elif card and not self._spec.weights:  # weights from a path may be of another size
            self.dim = card.dim

    def identity_of(self, video: str) -> Identity | None:
        """Return the stored video that an id of the export is, unless it was refused or passed over.

        That of an id which `where` has left out may have been stored while it passed.
        """
        return (
            self._identities[video] if video in self._identities else self._matcher.stored_as(video, self._sent[video])
        )

    def shards(self, items: Iterator[ExportItem]) -> Iterator[list[Entry]]:
        """Yield the entries of new and changed videos, in groups that each fit a shard."""
        entries, size_bytes = [], 0
        for video, video_items in itertools.groupby(items, lambda item: item.video):
            if entry := self._entry(video, video_items):
                entries.append(entry)
                # An estimate: 2 bytes a value, 16 for the times of a row, and 400 for the entry.
                size_bytes += entry.total_rows * (2 * (self.dim or 0) + 16) + 400
            if size_bytes >= SHARD_BYTES // 2:
                yield entries
                entries, size_bytes = [], 0
        if entries:
            yield entries

    def _entry(self, video: str, items: Iterator[ExportItem]) -> Entry | None:
        """Join a video's items into one entry. Return None if the video fails or is already stored."""
        parts, problems = [], []
        for item in items:
            if video in self._identities:
                raise FramebankError(f"{item.source}: the rows of {video!r} are not all together; sort them by id")
            self.seen_ids |= {item.id, video}
            try:
                parts.append(item_rows(item, self.dim, self._spec.shots, self._rate))
                self.dim = parts[-1].features.shape[1]
            except Exception as error:  # a damaged item fails in any layer of its reader, and costs one video
                problems.append(f"{item.source}: {item.id}: {error}")
        self._identities[video] = None
        if problems:
            self._result.failures.append(self._origin.named_in(problems[0]))
            return None
        source = self._origin.named_in(item.source)
        rows = Rows.joined(sorted(parts, key=lambda part: 0 if math.isnan(part.start[0]) else part.start[0]))
        identity, sent = Identity(video, 0, self._generation), self._sent[video]
        entry = Entry(Kind.ROWS, self._generation, identity, source, rows=rows, total_rows=len(rows.start))
        if self._fingerprints:
            entry = self._fingerprints.with_file(entry)
        else:
            shots_digest = 0 if rows.shots is None else digest("\0".join(rows.shots))
            state = FileState(sent.size, fingerprint=rows.checksum())
            entry = replace(entry, state=state, shots_digest=shots_digest, duration=float(rows.end.max()))
        try:
            match = self._matcher.match(entry, sent)
        except VideoError as error:
            self._result.failures.append(str(error))
            return None
        return match and self._counted(match)

    def _counted(self, match: Match) -> Entry | None:
        result, video = self._result, match.identity.id
        self._identities[video] = match.identity
        result.replaced += [video] if match.replaces else []
        result.unchanged += match.entry is None
        if match.entry:
            result.videos, result.rows = result.videos + 1, result.rows + match.entry.total_rows
        return match.entry
