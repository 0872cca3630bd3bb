"""Building an index, or adding what it lacks. Shards are streamed, so the rows never have to fit in memory."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from framebank.errors import UsageError
from framebank.index.ann import recipe
from framebank.index.ann.description import IndexDescription, Unusable
from framebank.index.ann.files import Contents, read_index, write_folder
from framebank.index.ann.parameters import SearchParameters
from framebank.index.ann.recipe import Projection
from framebank.index.ann.searcher import Index, Searcher
from framebank.index.ann.subindex import PartRequest, read_projection
from framebank.index.ann.tuning import tuned
from framebank.index.ann.vectors import batches, with_kind
from framebank.index.scoring.exact import Scanner, Scanners
from framebank.index.scoring.rule import Rule
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.scoring.vectors import unit_length
from framebank.pipeline.store.backends.paths import StorePath, require_writable
from framebank.pipeline.store.feature import Feature
from framebank.spelling import option

log = logging.getLogger("framebank")

LEVELS = ("auto", "frames", "shots", "videos")
PART_ROWS = 2_000_000
# Every part has all the lists. With more of them, adding a vector would cost more the larger the collection is.
_LISTS_GROW_UP_TO = PART_ROWS
# Of so many queries of each kind, the first measure the index, and the rest shape it.
_PROBES, _MEASURED = 500, 150
_MOST_GIVEN_TEXTS = 2500
# Rows of one video are alike, so several times more are read for a sample than kept.
_READ_PER_SAMPLED = 4
_VECTORS_FOR_PROJECTION = 30_000
# Past these the lists and codes no longer suit the data, or most of the work is wasted.
_RETRAIN_AT_GROWTH = 4
_RETRAIN_AT_LIVE_SHARE = 0.6
_RETUNE_AT_GROWTH = 1.25

PartRunner = Callable[[Sequence[PartRequest]], Iterable[str]]
T = TypeVar("T")


class Indexable(Protocol):
    """What a build needs of a searchable space."""

    name: str
    feature: Feature
    index_folder: StorePath
    has_text_side: bool
    scanners: Scanners

    @property
    def dim(self) -> int: ...

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray: ...

    def bank_version(self, pool: str) -> str: ...

    def rule(self, kind: str, pool: str) -> Rule: ...

    def scanner(self, rule: Rule) -> Scanner | None: ...

    def despite_compaction(self, work: Callable[[], T]) -> T: ...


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
        raise UsageError(
            f"{option('over', options.over)}: {space.name} has {'shots' if feature.spec.shots else 'no shots'}"
        )
    require_writable(folder)
    previous, kept_videos = None, None
    with suppress(Unusable):
        previous = IndexDescription.read(folder)
        is_outdated = previous.bank != space.bank_version(previous.pool)
        kept_videos = None if options.rebuild or is_outdated else _still_indexed(space, previous, options)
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
            probes["picture"] = _sample(space, pool, True, _PROBES).pictures
    else:
        budget_bytes = options.budget_bytes or (previous.budget if previous else 0)
        allowed_bytes = budget_bytes or options.default_budget_bytes
        manifest, probes["picture"] = _trained(space, pool, over, allowed_bytes, probes.get("text"))
        manifest.budget, new_videos = budget_bytes, np.arange(len(feature))

    if options.ids is not None:
        new_videos = np.intersect1d(
            new_videos, [feature.number_of(video) or 0 for video in feature.require(options.ids).values()]
        )
    if requests := _part_requests(space, manifest, new_videos):
        untouched_parts = [name for name in manifest.parts if name != requests[0].extends]
        manifest.parts = untouched_parts + list(run_parts(requests))
    space.despite_compaction(lambda: _count(space, manifest))
    if needs_tuning:
        manifest.efforts = space.despite_compaction(lambda: _measured_efforts(space, manifest, probes))
        manifest.tuned_on_rows = manifest.rows
    manifest.over = over
    manifest.publish(folder, replacing=previous)
    return {
        "name": space.name,
        "over": "frames" if manifest.per_row else "shots" if feature.spec.shots else "videos",
        "type": manifest.factory,
        "vectors": manifest.vectors,
        "added_videos": len(new_videos),
        "rebuilt": kept_videos is None,
        "parts": len(manifest.parts),
        "bytes": manifest.size_bytes(folder),
        "efforts": {kind: asdict(effort) for kind, effort in manifest.efforts.items()},
        "seconds": round(time.monotonic() - started, 2),
    }


def _count(space: Indexable, manifest: IndexDescription) -> None:
    """Record how much the parts hold. That also leaves the window table of all videos saved, for the first search."""
    scanner = space.scanner(space.rule("text", manifest.pool))
    manifest.rows = manifest.units = manifest.vectors = 0
    for contents in (Contents.read(space.index_folder / name) for name in manifest.parts):
        manifest.vectors += len(contents.lists)
        if scanner:
            numbers = space.feature.numbers_of_versions(contents.versions)
            manifest.rows += int(space.feature.row_counts[numbers[numbers >= 0]].sum())
            manifest.units += int(scanner.table.video_units[scanner.positions[numbers[numbers >= 0]]].sum())


def _measured_efforts(
    space: Indexable, manifest: IndexDescription, probes: dict[str, np.ndarray]
) -> dict[str, SearchParameters]:
    """Find for each kind of query the effort that reaches the target recall."""
    log.info("measuring recall against exact search")
    searcher = Searcher(Index(space.index_folder, manifest), space.feature, space.scanners)
    return {
        kind: tuned(searcher, queries[: _measured(queries)], space.rule(kind, manifest.pool), manifest.units)
        for kind, queries in probes.items()
        if len(searcher.indexed)
    }


def _measured(probes: np.ndarray) -> int:
    return min(_MEASURED, math.ceil(len(probes) / 2))


def _still_indexed(space: Indexable, previous: IndexDescription, options: IndexOptions) -> np.ndarray | None:
    """Return the videos that the index holds as they are now, or None if it is better made anew."""
    feature, folder = space.feature, space.index_folder
    if (
        previous.spec != feature.spec.to_json()
        or not previous.rows
        or options.pool not in (None, previous.pool)
        or options.budget_bytes not in (None, previous.budget)
        or (options.over not in (None, "auto") and _is_per_row(options.over, previous.pool) != previous.per_row)
        or feature.row_count > _RETRAIN_AT_GROWTH * previous.trained_on_rows
    ):
        return None
    # These raise for damage.
    read_projection(folder, previous)
    for name in (previous.trained, *previous.parts):
        read_index(folder / name)
    versions = [Contents.read(folder / name).versions for name in previous.parts]
    numbers = feature.numbers_of_versions(np.concatenate(versions))
    size_bytes = previous.vectors * (previous.code_bytes + recipe.OVERHEAD_BYTES)
    outgrows = size_bytes * feature.row_count > (previous.budget or options.default_budget_bytes) * previous.rows
    return None if outgrows or (numbers >= 0).mean() < _RETRAIN_AT_LIVE_SHARE else numbers[numbers >= 0]


def _is_per_row(over: str, pool: str) -> bool:
    """Under the rule `mean`, no single row matters."""
    return over == "frames" and pool != "mean"


def _text_probes(space: Indexable, texts: Sequence[str] | None) -> dict[str, np.ndarray]:
    """Make unit-length queries of the kind `text`, if there can be any: the given texts, and then the bank's."""
    if not space.has_text_side:
        if texts:
            raise UsageError(f"{space.name} has no text side, so {option('queries')} cannot be used")
        return {}
    random, given = np.random.default_rng(0), list(dict.fromkeys(texts or ()))[:_MOST_GIVEN_TEXTS]
    # The bank's embeddings are stored, so they take no model.
    bank = space.rule("text", "blend").bank
    probes = [random.permutation(space.encode_texts(given))] if given else []
    probes.append(random.permutation(bank.vectors if bank else space.encode_texts(SENTENCES))[len(given) : _PROBES])
    return {"text": unit_length(np.concatenate(probes))}


class _Sample(NamedTuple):
    """Vectors from all over a feature, in random order."""

    vectors: np.ndarray
    """As the index would hold them, in fp16."""
    pictures: np.ndarray
    """Unit-length rows, to use as queries."""
    estimated_total: int
    """How many vectors the index would hold."""


def _sample(space: Indexable, pool: str, per_row: bool, size: int) -> _Sample:
    """Sample about `size` vectors and `_PROBES` pictures, in one pass over some of the videos."""
    feature, random, rule = space.feature, np.random.default_rng(0), space.rule("text", pool)
    videos = random.permutation(len(feature))
    videos = videos[: max(_PROBES, np.cumsum(feature.row_counts[videos]).searchsorted(_READ_PER_SAMPLED * size) + 1)]
    # One table of all videos is used as it is mapped. Only for many parts is it better that each makes its own.
    scanner = space.scanners.of(feature, space.dim, rule.bank, videos if feature.row_count > 2 * PART_ROWS else None)
    rows_read, vectors_read, samples, pictures = feature.row_counts[videos].sum(), 0, [], []
    for batch in batches(scanner, videos, rule, per_row):
        # Each batch gives its share of both samples, rounded up.
        share, picture_share = (-(-wanted * len(batch.directions) // rows_read) for wanted in (size, _PROBES))
        samples.append(batch.vectors[random.permutation(len(batch.vectors))[:share]].astype(np.float16))
        pictures.append(batch.directions[random.permutation(len(batch.directions))[:picture_share]])
        vectors_read += len(batch.vectors)
    vectors, rows = (random.permutation(np.concatenate(found)) for found in (samples, pictures))
    return _Sample(vectors, rows, round(vectors_read * feature.row_count / rows_read))


def _recipe(vectors: int, width: int, budget_bytes: int) -> recipe.IndexRecipe:
    """Choose the index's type, with no more lists than suit one part."""
    lists = recipe.choose(min(vectors, _LISTS_GROW_UP_TO), width, budget_bytes).lists
    return replace(recipe.choose(vectors, width, budget_bytes), lists=lists)


def _trained(
    space: Indexable, pool: str, over: str, budget_bytes: int, texts: np.ndarray | None
) -> tuple[IndexDescription, np.ndarray]:
    """Choose the index's type, train and write it. Return a manifest that has no parts yet, and picture probes."""
    feature, version = space.feature, space.bank_version(pool)
    width = space.dim + bool(version)
    fits = over == "auto" and recipe.fits(feature.row_count, width, budget_bytes)
    per_row = _is_per_row("frames" if fits else over, pool)
    # Only the sample tells how many windows there are, so it is large enough for a vector per row.
    sample = _sample(space, pool, per_row, _recipe(feature.row_count, width, sys.maxsize).sample_size)
    chosen = _recipe(sample.estimated_total, width, budget_bytes)
    vectors = sample.vectors[: chosen.sample_size]
    chosen = replace(chosen, lists=min(chosen.lists, len(vectors)))
    log.info("training %s on %s vectors", chosen.factory, f"{len(vectors):,}")
    # A picture's best rows stand out in any space, and a text's do not, so texts alone shape it.
    probes = sample.pictures if texts is None else texts
    shaping = probes[min(_measured(probes), len(probes) - 1) :]
    shaping = with_kind(shaping, True) if version else shaping
    projection = Projection.fitted(vectors[:_VECTORS_FOR_PROJECTION].astype(np.float32), shaping, chosen.dim)
    projected = np.empty((len(vectors), chosen.dim), np.float32)
    for first in range(0, len(vectors), _VECTORS_FOR_PROJECTION):
        own = slice(first, first + _VECTORS_FOR_PROJECTION)
        projected[own] = projection.vectors(vectors[own])
    index = recipe.trained(chosen, projected, projection.for_lists)
    name = write_folder(space.index_folder, "trained", index, vars(projection))
    shape = per_row, chosen.factory, chosen.lists, index.code_size
    manifest = IndexDescription(feature.spec.to_json(), pool, *shape, budget_bytes, name, feature.row_count, version)
    return manifest, sample.pictures


def _part_requests(space: Indexable, manifest: IndexDescription, videos: np.ndarray) -> list[PartRequest]:
    """Divide videos among parts. The last part is filled up first, so that daily additions do not pile up parts."""
    if not len(videos):
        return []
    feature, folder, rule = space.feature, space.index_folder, space.rule("text", manifest.pool)
    videos, last_part_rows = feature.sorted_by_disk_position(videos), PART_ROWS
    if manifest.parts:
        last_part_rows = len(Contents.read(folder / manifest.parts[-1]).lists) * manifest.rows // manifest.vectors
    extends = manifest.parts[-1] if last_part_rows < PART_ROWS else None
    part_of_video = (np.cumsum(feature.row_counts[videos]) + (last_part_rows if extends else 0) - 1) // PART_ROWS
    groups = np.split(feature.origins[videos], np.flatnonzero(np.diff(part_of_video)) + 1)
    # Only the first request extends an existing part.
    return [
        PartRequest(folder, manifest, rule, space.dim, origins, None if number else extends)
        for number, origins in enumerate(groups)
    ]
