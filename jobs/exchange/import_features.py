"""Taking in features that were made elsewhere."""

import itertools
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from framebank.errors import FramebankError, UsageError
from framebank.extractors import registry
from framebank.options.definition import takes
from framebank.options.exchange import ImportOptions
from framebank.pipeline.exchange.buckets import downloaded
from framebank.pipeline.exchange.columns import ExportLines, import_columns, passing_items
from framebank.pipeline.exchange.description import Description, has_no_videos
from framebank.pipeline.exchange.import_entries import EntryMaker, ExportPlace, Imported
from framebank.pipeline.exchange.item_rows import Rate
from framebank.pipeline.exchange.matching import ImportMatcher
from framebank.pipeline.exchange.provenance import Fingerprints, SentVideos, imported_hints, sent_removals
from framebank.pipeline.exchange.reading.item_batches import Items, items_among
from framebank.pipeline.exchange.reading.readers import read_export
from framebank.pipeline.exchange.received import apply_removals
from framebank.pipeline.exchange.succession import gap_before, note_received
from framebank.pipeline.exchange.writing.ownership import has_rows_as_exported
from framebank.pipeline.store.backends.bucket import BucketPath
from framebank.pipeline.store.backends.paths import bucket_path, require_writable
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.shard_writing import (
    EncodedShard,
    encode_shard,
    in_shards,
    publish_shard,
    write_shard,
)
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.spec import REMOVALS, FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.upkeep.compaction import SHARD_BYTES, as_of_now, tidy
from framebank.pipeline.store.upkeep.unfinished_writes import settle
from framebank.spelling import option

log = logging.getLogger("framebank")


@takes(ImportOptions)
def import_features(options: ImportOptions) -> Imported:
    """Store the rows of an export, or of a published feature set, under a model's name.

    An unchanged export of whole videos becomes the feature that it was, and other rows an imported feature.
    Where the file gives no times, row i spans `offset` + i / `fps` to the next; without `fps` they are unknown.
    A video that cannot be used is reported, and the rest are stored. If the whole cannot be read, nothing is.
    A removed video is passed over, unless `restore` is set. An export names its own `model`, updates the videos that
    earlier exports of its store have brought, and removes those of them that it lists as removed.
    """
    Sampling.from_options(options.fps, None, False)
    if options.offset is not None and (options.fps is None or not math.isfinite(options.offset)):
        raise UsageError(f"{option('offset')} takes a number of seconds, and needs {option('fps')}")
    place, target_store = bucket_path(options.path), Store(options.store, create=True)
    if isinstance(target_store.path, BucketPath):
        require_writable(target_store.path)
    with downloaded(place) if place else nullcontext(Path(os.path.abspath(options.path))) as source:
        return _import(ExportPlace(source, str(place or source)), target_store, options)


def _import(export_place: ExportPlace, target_store: Store, options: ImportOptions) -> Imported:
    fps, where, restore = options.fps, options.where, options.restore
    source, path = export_place
    sampling, result = Sampling.from_options(fps, None, False), Imported(run=new_run_name())

    def read() -> tuple[Description, Iterator[Items]]:
        description, items = read_export(source, has_rate=fps is not None, transposes=options.transpose)
        return description, iter(()) if has_no_videos(description) else items

    def ids_in_export() -> Iterator[str]:
        for batch in read()[1]:
            yield from batch.ids + batch.videos

    try:
        named = wanted = read_ids(options.ids, ids_in_export, may_be_empty=True)
        description, items = read()
        if options.model is None and not description:
            raise UsageError(f"{path}: does not say which model made its rows; give {option('model')}")
        model = description["spec"]["model"] if options.model is None else options.model
        # What changed on one day need not include any of the videos that were asked for.
        is_update = bool(description.get("since")) or has_no_videos(description) or named == set()
        if named is not None:
            items = items_among(items, lambda item_id, video: item_id in named or video in named)
        fingerprints = _fingerprints_of(export_place, description, model, wanted)
        if where and not has_no_videos(description):
            items, wanted = passing_items(items, where, source, description, target_store), None
        first = list(itertools.islice(items, 1))
        if not (first or is_update):
            raise FramebankError(f"{path}: holds no features" + (" for the given ids" if wanted or where else ""))
        has_shots = any(batch.ids[0] != batch.videos[0] for batch in first)
        label = _label(model, description, sampling, has_shots, is_as_exported=bool(fingerprints))
        label = _with_stored_hints(label, target_store)
        staging_folder = _staging_folder(target_store)
        settle(target_store)
        result.gap = gap_before(target_store, label.spec, description)
        # These go first, since an id that they free may be another video's in this export.
        if removals := [one for one in sent_removals(description) if named is None or one.id in named]:
            result.removed = apply_removals(target_store, target_store.claim(label), removals, path)
        matcher = ImportMatcher(target_store, label.spec, result.run, restore, result.remarks)
        generation, rate = target_store.new_generation(), Rate(fps, options.offset or 0.0)
        sent = SentVideos(description)
        entry_maker = EntryMaker(matcher, generation, rate, result, export_place, fingerprints, sent, named)
        # A file with no name holds the shards until all is read, so a killed import leaves nothing behind.
        with tempfile.TemporaryFile(dir=staging_folder) as staging:
            shard_image_sizes = []
            tables = entry_maker.shards(itertools.chain(first, items))
            for table in itertools.chain(tables, in_shards(entry_maker.renewals, SHARD_BYTES // 2)):
                shard_image_sizes.append([staging.write(image) for image in encode_shard(label.spec, table)])
            if missing := wanted and not is_update and entry_maker.unseen_ids:
                raise FramebankError(f"{path}: lacks {some_of(missing)}")
            if len(result.failures) == entry_maker.video_count and not is_update:
                raise FramebankError(result.failures[0])
            feature = as_of_now(target_store.claim(label)) if first else target_store.with_spec(label.spec)
            if len(feature) and result.videos and feature.dim != entry_maker.dim:
                raise FramebankError(
                    f"{path}: its rows have {entry_maker.dim} values, and {feature.name}'s {feature.dim}"
                )
            # The columns go first, so that no filter meets a video without them.
            overrules = restore and named is not None
            lines = ExportLines(source, description, path, sent, entry_maker.origins_of)
            import_columns(
                lines, target_store, None if overrules else matcher.has_newer_columns, result.run, result.remarks
            )
            if matcher.restored_shots:
                write_shard(target_store.with_spec(REMOVALS).folder, REMOVALS, matcher.restored_shots, result.run)
            staging.seek(0)
            for image_sizes in shard_image_sizes:
                publish_shard(feature.folder, EncodedShard(*map(staging.read, image_sizes)), result.run)
    except FramebankError:
        raise
    except Exception as error:  # a damaged file fails in any layer of its reader
        raise FramebankError(f"{path}: cannot be imported: {error}") from error
    target_store.refresh()
    result.feature = feature.name if feature.name in target_store.all_labels else label.spec.name
    if first:
        tidy(target_store[feature.name], result.run, others_too=True)
        target_store.refresh()
    settle(target_store)
    note_received(target_store, label.spec, description)
    end_run(target_store, result.run)
    if result.gap:
        log.warning("%s: %s", path, result.gap)
    return result


def _staging_folder(store: Store) -> Path | None:
    """Prefer the store's own disk, which must have room for the rows anyway, to the temporary folder."""
    if not isinstance(store.path, Path):
        return None
    store.path.mkdir(parents=True, exist_ok=True)
    return store.path


def _fingerprints_of(
    export_place: ExportPlace, description: Description, model: str, wanted: set[str] | None
) -> Fingerprints | None:
    """Return an export's fingerprints, if the rows to import are whole videos just as this model extracted them."""
    if "fingerprints" not in description or description["spec"]["model"] != registry.ModelChoice.parse(model).name:
        return None
    if has_no_videos(description):
        return Fingerprints(description)
    if not has_rows_as_exported(export_place.local, description):
        log.warning("%s: was changed after the export, so its rows become an imported feature", export_place.name)
        return None
    fingerprints = Fingerprints(description)
    if wanted and description.get("since"):  # it need not have all of the ids
        wanted = wanted & {unit for items in read_export(export_place.local, has_rate=False)[1] for unit in items.ids}
    return fingerprints if fingerprints.has_all(wanted or ()) else None


def _label(
    model: str, description: Description, sampling: Sampling | None, has_shots: bool, is_as_exported: bool
) -> Label:
    """Return the label of the feature that receives the rows, keeping what an export says of how they were made."""
    choice = registry.ModelChoice.parse(model)
    name, hints = choice.name, {}
    if not name.strip() or "@" in name:
        raise UsageError(f"{option('model')} takes a name for the rows, without '@', not {model!r}")
    if (head := description.get("head")) and (choice.path or name in registry.registered() or name.startswith("hf:")):
        cause = f"the rows are the embeddings of a {head['kind']} head, and not {name}'s"
        raise UsageError(f"{cause}; give {option('model')} a name of your own")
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
