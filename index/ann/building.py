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
from framebank.index.ann.description import IndexDescription, SearchParameters, Unusable
from framebank.index.ann.files import SubindexContents, read_index, write_folder
from framebank.index.ann.recipe import Projection
from framebank.index.ann.searcher import Index, Searcher
from framebank.index.ann.subindex import SubindexRequest, read_projection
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

SUBINDEX_ROWS = 2_000_000
# Every sub-index has all the lists. With more of them, adding a vector would cost more the larger the collection is.
_LISTS_GROW_UP_TO = SUBINDEX_ROWS
PROBES = 500
"""So many queries of each kind tune an index. Those that do not measure its recall fit its projection."""
MEASURED_PROBES = 150
"""At most so many of the probes measure the recall."""
_MOST_GIVEN_TEXTS = 2500
# Rows of one video are alike, so several times more are read for a sample than kept.
_READ_PER_SAMPLED = 4
_VECTORS_FOR_PROJECTION = 30_000
# Past these the lists and codes no longer suit the data, or most of the work is wasted.
_RETRAIN_AT_GROWTH = 4
_RETRAIN_AT_LIVE_SHARE = 0.6
_RETUNE_AT_GROWTH = 1.25

SubindexBuilder = Callable[[Sequence[SubindexRequest]], Iterable[str]]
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


def build(space: Indexable, options: IndexOptions, build_subindexes: SubindexBuilder) -> dict[str, Any]:
    """Build or update a space's index, and return a report. `build_subindexes` returns the new folders' names."""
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
        description, new_videos = replace(previous), np.setdiff1d(np.arange(len(feature)), kept_videos)
        if needs_tuning:
            probes["picture"] = _sample(space, pool, True, PROBES).pictures
    else:
        budget_bytes = options.budget_bytes or (previous.budget if previous else 0)
        allowed_bytes = budget_bytes or options.default_budget_bytes
        description, probes["picture"] = _trained(space, pool, over, allowed_bytes, probes.get("text"))
        description.budget, new_videos = budget_bytes, np.arange(len(feature))

    if options.ids is not None:
        new_videos = np.intersect1d(
            new_videos, [feature.number_of(video) or 0 for video in feature.require(options.ids).values()]
        )
    if requests := _subindex_requests(space, description, new_videos):
        untouched = [name for name in description.subindexes if name != requests[0].extends]
        description.subindexes = untouched + list(build_subindexes(requests))
    space.despite_compaction(lambda: _count(space, description))
    if needs_tuning:
        description.parameters = space.despite_compaction(lambda: _tuned_parameters(space, description, probes))
        description.tuned_on_rows = description.rows
    description.over = over
    description.publish(folder, replacing=previous)
    return {
        "name": space.name,
        "over": "frames" if description.per_row else "shots" if feature.spec.shots else "videos",
        "type": description.factory,
        "vectors": description.vectors,
        "added_videos": len(new_videos),
        "rebuilt": kept_videos is None,
        "parts": len(description.subindexes),
        "bytes": description.size_bytes(folder),
        "efforts": {kind: asdict(parameters) for kind, parameters in description.parameters.items()},
        "seconds": round(time.monotonic() - started, 2),
    }


def _count(space: Indexable, description: IndexDescription) -> None:
    """Record how much the sub-indexes hold. That also saves the window table of all videos, for the first search."""
    scanner = space.scanner(space.rule("text", description.pool))
    description.rows = description.units = description.vectors = 0
    for contents in (SubindexContents.read(space.index_folder / name) for name in description.subindexes):
        description.vectors += len(contents.lists)
        if scanner:
            numbers = space.feature.numbers_of_versions(contents.versions)
            description.rows += int(space.feature.row_counts[numbers[numbers >= 0]].sum())
            description.units += int(scanner.table.video_units[scanner.positions[numbers[numbers >= 0]]].sum())


def _tuned_parameters(
    space: Indexable, description: IndexDescription, probes: dict[str, np.ndarray]
) -> dict[str, SearchParameters]:
    """Find for each kind of query the search parameters that reach the target recall."""
    log.info("measuring recall against exact search")
    searcher = Searcher(Index(space.index_folder, description), space.feature, space.scanners)
    return {
        kind: tuned(searcher, queries[: _measured(queries)], space.rule(kind, description.pool), description.units)
        for kind, queries in probes.items()
        if len(searcher.indexed)
    }


def _measured(probes: np.ndarray) -> int:
    """Return how many of the probes measure the recall."""
    return min(MEASURED_PROBES, math.ceil(len(probes) / 2))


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
    # These raise `Unusable` if a file is damaged.
    read_projection(folder, previous)
    for name in (previous.trained, *previous.subindexes):
        read_index(folder / name)
    versions = [SubindexContents.read(folder / name).versions for name in previous.subindexes]
    numbers = feature.numbers_of_versions(np.concatenate(versions))
    size_bytes = previous.vectors * (previous.code_bytes + recipe.OVERHEAD_BYTES)
    outgrows = size_bytes * feature.row_count > (previous.budget or options.default_budget_bytes) * previous.rows
    return None if outgrows or (numbers >= 0).mean() < _RETRAIN_AT_LIVE_SHARE else numbers[numbers >= 0]


def _is_per_row(over: str, pool: str) -> bool:
    """Tell whether the index gets a vector for each row. Under the rule `mean`, no single row matters."""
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
    probes.append(random.permutation(bank.vectors if bank else space.encode_texts(SENTENCES))[len(given) : PROBES])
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
    """Sample about `size` vectors and `PROBES` pictures, in one pass over some of the videos."""
    feature, random, rule = space.feature, np.random.default_rng(0), space.rule("text", pool)
    videos = random.permutation(len(feature))
    videos = videos[: max(PROBES, np.cumsum(feature.row_counts[videos]).searchsorted(_READ_PER_SAMPLED * size) + 1)]
    # One table of all videos is used as it is mapped. Only for many sub-indexes is a table for each better.
    scanner = space.scanners.of(
        feature, space.dim, rule.bank, videos if feature.row_count > 2 * SUBINDEX_ROWS else None
    )
    rows_read, vectors_read, samples, pictures = feature.row_counts[videos].sum(), 0, [], []
    for batch in batches(scanner, videos, rule, per_row):
        # Each batch gives its share of both samples, rounded up.
        share, picture_share = (-(-wanted * len(batch.directions) // rows_read) for wanted in (size, PROBES))
        samples.append(batch.vectors[random.permutation(len(batch.vectors))[:share]].astype(np.float16))
        pictures.append(batch.directions[random.permutation(len(batch.directions))[:picture_share]])
        vectors_read += len(batch.vectors)
    vectors, rows = (random.permutation(np.concatenate(found)) for found in (samples, pictures))
    return _Sample(vectors, rows, round(vectors_read * feature.row_count / rows_read))


def _recipe(vectors: int, width: int, budget_bytes: int) -> recipe.IndexRecipe:
    """Choose the index's type, with no more lists than suit one sub-index."""
    lists = recipe.choose(min(vectors, _LISTS_GROW_UP_TO), width, budget_bytes).lists
    return replace(recipe.choose(vectors, width, budget_bytes), lists=lists)


def _trained(
    space: Indexable, pool: str, over: str, budget_bytes: int, texts: np.ndarray | None
) -> tuple[IndexDescription, np.ndarray]:
    """Choose the index's type, train and write it. Return a description without sub-indexes, and picture probes."""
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
    # A picture's best rows stand out under any projection, and a text's do not, so it is fitted to texts alone.
    probes = sample.pictures if texts is None else texts
    shaping = probes[min(_measured(probes), len(probes) - 1) :]
    shaping = with_kind(shaping, True) if version else shaping
    projection = Projection.fitted(vectors[:_VECTORS_FOR_PROJECTION].astype(np.float32), shaping, chosen.dim)
    projected = np.empty((len(vectors), chosen.dim), np.float32)
    for first in range(0, len(vectors), _VECTORS_FOR_PROJECTION):
        batch = slice(first, first + _VECTORS_FOR_PROJECTION)
        projected[batch] = projection.vectors(vectors[batch])
    index = recipe.trained(chosen, projected, projection.for_lists)
    name = write_folder(space.index_folder, "trained", index, vars(projection))
    shape = per_row, chosen.factory, chosen.lists, index.code_size
    description = IndexDescription(feature.spec.to_json(), pool, *shape, budget_bytes, name, feature.row_count, version)
    return description, sample.pictures


def _subindex_requests(space: Indexable, description: IndexDescription, videos: np.ndarray) -> list[SubindexRequest]:
    """Divide videos among sub-indexes. The last is filled first, so that daily additions do not pile up small ones."""
    if not len(videos):
        return []
    feature, folder, rule = space.feature, space.index_folder, space.rule("text", description.pool)
    videos, last_rows = feature.sorted_by_disk_position(videos), SUBINDEX_ROWS
    if description.subindexes:
        last_rows = (
            len(SubindexContents.read(folder / description.subindexes[-1]).lists)
            * description.rows
            // description.vectors
        )
    extends = description.subindexes[-1] if last_rows < SUBINDEX_ROWS else None
    subindex_of_video = (np.cumsum(feature.row_counts[videos]) + (last_rows if extends else 0) - 1) // SUBINDEX_ROWS
    groups = np.split(feature.origins[videos], np.flatnonzero(np.diff(subindex_of_video)) + 1)
    # Only the first request extends an existing sub-index.
    return [
        SubindexRequest(folder, description, rule, space.dim, origins, None if number else extends)
        for number, origins in enumerate(groups)
    ]
