"""Building an index, or adding what it lacks. Shards are streamed, so the rows never have to fit in memory."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from framebank.errors import UsageError
from framebank.index.ann import recipe
from framebank.index.ann.files import (
    Contents,
    Effort,
    Manifest,
    Unusable,
    check_index,
    read_arrays,
    read_index,
    unit_checks,
    vector_count,
    write_folder,
)
from framebank.index.ann.probes import probe_texts
from framebank.index.ann.recipe import Projection, with_kind
from framebank.index.ann.searcher import TUNED_TOP, Index, Searcher, live_numbers, read_trained
from framebank.index.ann.tuning import tuned
from framebank.index.scoring.bank import Bank
from framebank.index.scoring.exact import best_hits
from framebank.index.scoring.windows import Windows, unit_length
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.paths import StorePath, require_writable
from framebank.pipeline.store.spec import FeatureSpec

log = logging.getLogger("framebank")

LEVELS = ("auto", "frames", "shots", "videos")
PART_ROWS = 2_000_000
# Every part has all the lists. With more of them, adding a vector would cost more the larger the collection is.
_LISTS_GROW_UP_TO = PART_ROWS
_PROBES = 600
_MEASURED = 100
# Past these the lists and codes no longer suit the data, or most of the work is wasted.
_RETRAIN_AT_GROWTH = 4
_RETRAIN_AT_LIVE_SHARE = 0.6
_RETUNE_AT_GROWTH = 1.25


class Indexable(Protocol):
    """What a build needs of a searchable space."""

    name: str
    feature: Feature
    index_folder: StorePath
    has_text_side: bool

    @property
    def dim(self) -> int: ...

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray: ...

    def bank_version(self, pool: str) -> str: ...

    def bank(self, kind: str, pool: str) -> Bank | None: ...


class PartRequest(NamedTuple):
    """All that another machine needs to index the videos with these `origins`, or add them to the part `extends`."""

    folder: StorePath
    manifest: Manifest
    feature: tuple[StorePath, FeatureSpec]
    origins: np.ndarray
    extends: str | None


PartRunner = Callable[[Sequence[PartRequest]], Iterable[str]]


@dataclass(frozen=True)
class IndexOptions:
    """What the user asked of a build. Where `over`, `pool` or `budget_bytes` is None, the existing index decides."""

    over: str | None
    pool: str | None
    budget_bytes: int | None
    default_budget_bytes: int
    texts: Sequence[str] | None
    rebuild: bool
    ids: set[str] | None


def build(space: Indexable, options: IndexOptions, run_parts: PartRunner) -> dict[str, Any]:
    """Build or update a space's index, and return a report. `run_parts` builds parts and returns their names."""
    started = time.monotonic()
    feature, folder = space.feature, space.index_folder
    if options.over in ("shots", "videos") and (options.over == "shots") != feature.spec.shots:
        raise UsageError(f"--over {options.over}: {space.name} has {'shots' if feature.spec.shots else 'no shots'}")
    require_writable(folder)
    previous, kept_videos = None, None
    with suppress(Unusable):
        previous = Manifest.read(folder)
        is_outdated = previous.bank != space.bank_version(previous.pool)
        kept_videos = None if options.rebuild or is_outdated else _still_indexed(folder, previous, feature, options)
    pool = options.pool or (previous.pool if previous else "blend")
    over = options.over or (previous.over if previous else "auto")
    needs_tuning = (
        not previous
        or kept_videos is None
        or bool(options.texts)
        or feature.row_count > _RETUNE_AT_GROWTH * previous.tuned_on_rows
    )
    probes = _text_probes(space, options.texts) if needs_tuning else {}
    if previous and kept_videos is not None:
        manifest, new_videos = replace(previous), np.setdiff1d(np.arange(len(feature)), kept_videos)
        if needs_tuning:
            probes["picture"] = _sample(space, "max", True, _PROBES).pictures
    else:
        budget_bytes = options.budget_bytes or (previous.budget if previous else 0)
        allowed_bytes = budget_bytes or options.default_budget_bytes
        manifest, probes["picture"] = _trained(space, pool, over, allowed_bytes, probes)
        manifest.budget, new_videos = budget_bytes, np.arange(len(feature))

    if options.ids is not None:
        new_videos = np.intersect1d(
            new_videos, [feature.number_of(video) or 0 for video in feature.require(options.ids).values()]
        )
    if requests := _part_requests(folder, manifest, feature, new_videos):
        untouched_parts = [name for name in manifest.parts if name != requests[0].extends]
        manifest.parts = untouched_parts + list(run_parts(requests))
    if needs_tuning:
        manifest.efforts = _measured_efforts(Searcher(Index(folder, manifest), feature), feature, probes, pool)
        manifest.tuned_on_rows = feature.row_count
    manifest.over = over
    manifest.publish(folder, replacing=previous)
    return {
        "name": space.name,
        "over": "frames" if manifest.per_row and pool != "mean" else "shots" if feature.spec.shots else "videos",
        "type": manifest.factory,
        "vectors": sum(vector_count(folder / name) for name in manifest.parts),
        "added_videos": len(new_videos),
        "rebuilt": kept_videos is None,
        "parts": len(manifest.parts),
        "bytes": manifest.size_bytes(folder),
        "efforts": {kind: asdict(effort) for kind, effort in manifest.efforts.items()},
        "seconds": round(time.monotonic() - started, 2),
    }


def _measured_efforts(
    searcher: Searcher, feature: Feature, probes: dict[str, np.ndarray], pool: str
) -> dict[str, Effort]:
    """Find for each kind of query the effort that reaches the target recall."""
    log.info("measuring recall against exact search")
    held_out = {kind: queries[: min(_MEASURED, math.ceil(len(queries) / 2))] for kind, queries in probes.items()}
    efforts = {}
    for kind, queries in held_out.items():
        bank = searcher.index.bank if kind == "text" else None
        exact_hits = best_hits(feature.blocks_of(searcher.indexed, once=True), queries, TUNED_TOP, pool, bank)
        efforts[kind] = tuned(searcher, queries, kind, exact_hits)
    return efforts


def _still_indexed(folder: StorePath, previous: Manifest, feature: Feature, options: IndexOptions) -> np.ndarray | None:
    """Return the videos that the index holds as they are now, or None if it is better made anew."""
    if (
        previous.spec != feature.spec.to_json()
        or options.pool not in (None, previous.pool)
        or options.budget_bytes not in (None, previous.budget)
        or (options.over not in (None, "auto") and (options.over == "frames") != previous.per_row)
        or feature.row_count > _RETRAIN_AT_GROWTH * previous.trained_on_rows
    ):
        return None
    read_arrays(folder / previous.trained)  # raises if they are damaged
    vector_bytes = read_index(folder / previous.trained).code_size + recipe.OVERHEAD_BYTES
    numbers_by_part, indexed_rows, size_bytes = [], 0, 0
    for part in (folder / name for name in previous.parts):
        check_index(part)
        contents = Contents(**read_arrays(part))
        numbers_by_part.append(live_numbers(contents, feature))
        indexed_rows += int(contents.counts.sum())
        size_bytes += vector_count(part) * vector_bytes
    numbers = np.concatenate(numbers_by_part)
    outgrows = size_bytes * feature.row_count > (previous.budget or options.default_budget_bytes) * indexed_rows
    return None if outgrows or (numbers >= 0).mean() < _RETRAIN_AT_LIVE_SHARE else numbers[numbers >= 0]


def _text_probes(space: Indexable, texts: Sequence[str] | None) -> dict[str, np.ndarray]:
    """Make unit-length queries of the kind `text`, if there can be any."""
    if not space.has_text_side:
        if texts:
            raise UsageError(f"{space.name} has no text side, so --queries cannot be used")
        return {}
    given = list(dict.fromkeys(texts or ()))[: 4 * _PROBES]
    np.random.default_rng(0).shuffle(given)
    return {"text": unit_length(space.encode_texts(given + probe_texts(_PROBES)[len(given) :])).numpy()}


class _Sample(NamedTuple):
    """Vectors from all over a feature, in random order."""

    vectors: np.ndarray
    """As the index would hold them."""
    pictures: np.ndarray
    """Unit-length rows, to use as queries."""
    estimated_total: int
    """How many vectors the index would hold."""


def _sample(space: Indexable, pool: str, per_row: bool, size: int) -> _Sample:
    """Sample about `size` vectors and `_PROBES` pictures, in one pass over some of the videos."""
    feature, random, bank = space.feature, np.random.default_rng(0), space.bank("text", pool)
    videos = random.permutation(len(feature))[: 4 * size]
    # Rows of one video are alike, so several times more are read than kept.
    videos = videos[: np.cumsum(feature.row_counts[videos]).searchsorted(16 * size) + 1]
    rows_read, vectors_read, samples, pictures = feature.row_counts[videos].sum(), 0.0, [], []
    for block in feature.blocks_of(videos, once=True):
        # Each block gives its share of both samples, rounded up. No more units than that are worth scoring.
        share, picture_share = (-(-wanted * block.bounds[-1] // rows_read) for wanted in (size, _PROBES))
        units = random.permutation(len(block.ids))
        scored = block.take(units[:share])
        vectors, _ = Windows(scored, pool, space.dim, bank).for_an_index(per_row)
        samples.append(vectors[random.permutation(len(vectors))[:share]])
        vectors_read += len(vectors) * block.bounds[-1] / scored.bounds[-1]
        rows, _ = Windows(block.take(units[:picture_share]), "max", space.dim).for_an_index(per_row=True)
        pictures.append(unit_length(rows[random.permutation(len(rows))[:picture_share]]).numpy())
    vectors, rows = (random.permutation(np.concatenate(found)) for found in (samples, pictures))
    return _Sample(vectors, rows, round(vectors_read * feature.row_count / rows_read))


def _recipe(vectors: int, width: int, budget_bytes: int) -> recipe.IndexRecipe:
    """Choose the index's type, with no more lists than suit one part."""
    lists = recipe.choose(min(vectors, _LISTS_GROW_UP_TO), width, budget_bytes).lists
    return replace(recipe.choose(vectors, width, budget_bytes), lists=lists)


def _trained(
    space: Indexable, pool: str, over: str, budget_bytes: int, text_probes: dict[str, np.ndarray]
) -> tuple[Manifest, np.ndarray]:
    """Choose the index's type, train and write it. Return a manifest that has no parts yet, and picture probes."""
    feature, bank = space.feature, space.bank("text", pool)
    width = space.dim + bool(bank)
    per_row = over == "frames" or (over == "auto" and recipe.fits(feature.row_count, width, budget_bytes))
    # Only the sample tells how many windows there are, so it is large enough for a vector per row.
    sample = _sample(space, pool, per_row, _recipe(feature.row_count, width, sys.maxsize).sample_size)
    chosen = _recipe(sample.estimated_total, width, budget_bytes)
    vectors = sample.vectors[: chosen.sample_size]
    chosen = replace(chosen, lists=min(chosen.lists, len(vectors)))
    log.info("training %s on %s vectors", chosen.factory, f"{len(vectors):,}")
    probes = text_probes | {"picture": sample.pictures}
    if bank:
        probes = {kind: with_kind(queries, kind) for kind, queries in probes.items()}
    # The first probes of each kind measure the index, and the rest shape it.
    shaping = [queries[min(_MEASURED, len(queries) // 2) :] for queries in probes.values()]
    projection = Projection.fitted(vectors, shaping, chosen.dim)
    arrays = vars(projection) | (bank.arrays() if bank else {})
    name = write_folder(space.index_folder, "trained", recipe.trained(chosen, projection.vectors(vectors)), arrays)
    spec, version = feature.spec.to_json(), space.bank_version(pool)
    manifest = Manifest(spec, pool, per_row, chosen.factory, budget_bytes, name, feature.row_count, bank=version)
    return manifest, sample.pictures


def _part_requests(folder: StorePath, manifest: Manifest, feature: Feature, videos: np.ndarray) -> list[PartRequest]:
    """Divide videos among parts. The last part is filled up first, so that daily additions do not pile up parts."""
    if not len(videos):
        return []
    videos = feature.sorted_by_disk_position(videos)
    last_part_rows = int(read_arrays(folder / manifest.parts[-1])["counts"].sum()) if manifest.parts else PART_ROWS
    extends = manifest.parts[-1] if last_part_rows < PART_ROWS else None
    part_of_video = (np.cumsum(feature.row_counts[videos]) + (last_part_rows if extends else 0)) // PART_ROWS
    groups = np.split(feature.origins[videos], np.flatnonzero(np.diff(part_of_video)) + 1)
    feature_location = feature.folder, feature.spec
    # Only the first request extends an existing part.
    return [
        PartRequest(folder, manifest, feature_location, origins, None if number else extends)
        for number, origins in enumerate(groups)
    ]


def build_part(request: PartRequest, feature: Feature | None = None) -> str:
    """Index the requested videos into a new part, and return its name. `feature` spares opening it again."""
    feature, manifest = feature or Feature(*request.feature), request.manifest
    projection, bank = read_trained(request.folder, manifest)
    index = read_index(request.folder / (request.extends or manifest.trained), in_memory=True)
    contents = [Contents(**read_arrays(request.folder / request.extends)) if request.extends else Contents.empty()]
    unit_count = len(contents[0].videos)
    for block, block_contents in _blocks(feature, request.origins):
        windows = Windows(block, manifest.pool, len(projection.centre) - bool(bank), bank)
        vectors, unit_of_vector = windows.for_an_index(manifest.per_row)
        if bank:
            block_contents.windows = np.diff(windows.bounds).astype(np.int32)
            block_contents.penalties = windows.penalties()
        recipe.add(index, projection.vectors(vectors), unit_count + unit_of_vector)
        contents.append(block_contents)
        unit_count += len(block.ids)
    log.info("indexed a part of %s vectors", f"{index.ntotal:,}")
    return write_folder(request.folder, "part", index, vars(Contents.joined(contents)))


def _blocks(feature: Feature, origins: np.ndarray) -> Iterator[tuple[Block, Contents]]:
    """Yield blocks of those of these videos that are still stored, each with its record for the index."""
    numbers = feature.numbers_of_origins(origins)
    for group in feature.in_one_pass(numbers[numbers >= 0]):
        read = feature.read(group)
        group, videos = group[[video is not None for video in read]], [video for video in read if video]
        if videos:
            block = Block.of_videos(videos)
            video_bounds = np.cumsum([0, *(len(rows.start) for _, rows in videos)])
            video_of_unit = video_bounds.searchsorted(block.bounds[:-1], "right") - 1
            video_numbers, firsts, counts = np.array(
                [video_of_unit, block.bounds[:-1] - video_bounds[video_of_unit], np.diff(block.bounds)], np.int32
            )
            checks = unit_checks(block.rows.features, block.bounds)
            versions = feature.origins[group], feature.generations[group]
            yield block, Contents(*versions, video_numbers, firsts, counts, checks)
