"""Working on runs: late fusion and reranking."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from framebank.arguments import StrPath, listed
from framebank.errors import FramebankError, UsageError
from framebank.index.fusion.fusing import rescored
from framebank.index.fusion.fusion_file import FUSION, FusionTerm, write_fusion
from framebank.index.fusion.list_scorers import RunScorer, WordScorer, min_max_scaled
from framebank.index.fusion.loop import Candidates, candidates_of
from framebank.index.fusion.weights import Scored, learned_weights
from framebank.index.scoring.checks import RERANK_DEPTH
from framebank.index.search.asked_words import checked_word_weight
from framebank.index.search.blending import WordBlend
from framebank.index.search.library import Library
from framebank.index.search.places import Words
from framebank.index.search.ranking import (
    QUERIES_TO_FUSE_AT_ONCE,
    SpaceScorer,
    report_lacking,
    require_in_any,
    table_with_gaps,
)
from framebank.index.search.spaces import Space
from framebank.jobs.hits.hit_files import HIT_FILES
from framebank.options.definition import takes
from framebank.options.training import FuseOptions, RerankOptions
from framebank.pipeline.formats.suffixes import chosen_format
from framebank.pipeline.formats.trec import (
    Run,
    aligned,
    ranked,
    read_elapsed_seconds,
    read_qrels,
    read_run,
    read_topics,
    write_run,
)
from framebank.pipeline.outputs import check_output
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.selection import selected_ids, selected_with_shots
from framebank.pipeline.store.store import Store
from framebank.results import FusionReport
from framebank.spelling import option

log = logging.getLogger("framebank")

_RUN_FORMATS = ("trec", "xml")


@takes(RerankOptions)
def rerank(options: RerankOptions) -> Run:
    """Rescore each topic's first `depth` items by their best frame, and write the run to `out`.

    Scores that are not cosines, being outside -1 to 1, are first scaled to 0 to 1 per topic.
    """
    depth = options.depth
    began, format = time.monotonic(), chosen_format(options.out, None, _RUN_FORMATS, "trec")
    check_output(options.out, HIT_FILES[format], inputs=[options.run, options.topics, options.ids])
    input_run, library = read_run(Path(options.run)), Library(options.store)
    space = library.feature_space(options.model)
    if (wanted_ids := selected_ids(library.store, options.ids, options.where)) is not None:
        blocks = space.feature.blocks(space.feature.videos_of(wanted_ids))
        kept_ids = wanted_ids | {unit for block in blocks for unit in block.ids}
        input_run = {
            topic: {item: item_scores[item] for item in item_scores.keys() & kept_ids}
            for topic, item_scores in input_run.items()
        }
    texts = aligned(read_topics(Path(options.topics)), input_run)
    if missing := input_run.keys() - texts.keys():
        raise FramebankError(f"{options.topics}: lacks {some_of(missing)}")
    shortlist = sorted({item for scores in input_run.values() for item in ranked(scores)[:depth]})
    if not space.feature.videos_of(shortlist):  # the run is of another collection
        space.feature.require(shortlist)
    best_frame_table = table_with_gaps(space, space.encode(list(texts.values())), shortlist, "peak")
    reranked = {}
    for topic, best_frames in zip(texts, best_frame_table, strict=True):
        items, best_frame_score = sorted(input_run[topic]), dict(zip(shortlist, best_frames.tolist(), strict=True))
        first_scores = np.array([input_run[topic][item] for item in items])
        first_scores = min_max_scaled(first_scores) if np.abs(first_scores).max(initial=0) > 1.001 else first_scores
        scores = rescored(first_scores[None], np.array([[best_frame_score.get(item, 0) for item in items]]), depth)[0]
        reranked[topic] = _top_items(dict(zip(items, scores.tolist(), strict=True)), options.top)
    write_run(Path(options.out), reranked, options.tag, time.monotonic() - began, _search_times([options.run], format))
    return reranked


@takes(FuseOptions)
def fuse(options: FuseOptions) -> FusionReport:
    """Merge features, heads and run files, in that order, with equal, given or learned weights.

    `out` is a fusion for `search` if it ends in .json, and otherwise the fused run. Returns the weights. Beside a
    feature or head, the store's words count as in a search, with the weight `words` or a learned one.
    """
    store, model, head, topics, qrels = options.store, options.model, options.head, options.topics, options.qrels
    names, path = [*listed(model), *listed(head), *listed(options.run)], Path(options.out)
    began, format = time.monotonic(), chosen_format(options.out, None, ("json", *_RUN_FORMATS), "trec")
    writes_run = format in _RUN_FORMATS
    check_output(
        options.out,
        HIT_FILES[format] if writes_run else FUSION,
        inputs=[*listed(options.run), topics, qrels, options.ids],
    )
    library = Library(store) if store and (model or head) else None
    words = library.words if library and library.words else None
    if len(names) + bool(words) < 2:
        raise UsageError(f"name at least two of {option('model')}, {option('head')} and {option('run')}")
    if options.weights is not None and (qrels or not _are_valid_weights(options.weights, len(names))):
        raise UsageError(
            f"{option('weights')} takes {len(names)} numbers of 0 or more, not all 0, "
            f"and no {option('qrels')} beside it"
        )
    if options.where and not store:
        raise UsageError(f"{option('where')} needs {option('store')}, which holds the columns")
    if options.run and not writes_run:
        raise UsageError(f"{options.out}: a run file cannot answer new queries, so name a run to write, not .json")
    if (model or head) and (not store or ((qrels or writes_run) and not topics)):
        raise UsageError(
            f"features and heads need {option('store')}, and {option('topics')} to learn weights or to write a run"
        )
    if options.words and not library:
        raise UsageError(f"{option('words')} needs {option('store')}, with {option('model')} or {option('head')}")

    spaces = library.spaces(model, head) if library else []
    word_weight = checked_word_weight(options.words) if words else options.words or 0.0
    scorer_weights = np.ones(len(names)) if options.weights is None else np.array(options.weights, float)
    report: dict[str, Any] = {}
    if qrels or writes_run:
        runs = [read_run(Path(name)) for name in listed(options.run)]
        wanted_ids = read_ids(
            options.ids, store, lambda: (item for scores in runs for items in scores.values() for item in items)
        )
        if store and options.where:
            opened = Store(store)
            features = [*(space.feature for space in spaces), *(words.features if words else ())]
            features = features or opened.content_features
            wanted_ids = selected_with_shots(opened, wanted_ids, options.where, features)
        texts = read_topics(Path(topics)) if topics else None
        candidates_by_topic = _score_candidates(spaces, runs, words if word_weight else None, texts, wanted_ids)
    if qrels:
        judgments = aligned(read_qrels(Path(qrels)), candidates_by_topic)
        if not judgments:
            raise FramebankError(f"{qrels}: judges none of the topics, such as {min(candidates_by_topic)}")
        judged_topics = [(candidates_by_topic[topic], judgments[topic]) for topic in judgments]
        given = options.words if words else word_weight
        scorer_weights, word_weight, report["infap"] = learned_weights(judged_topics, given)
    if library and (words or options.words is not None):
        report["words"] = word_weight
    scorer_weights /= scorer_weights.sum()
    if writes_run:
        fused_run = {}
        for topic, candidates in candidates_by_topic.items():
            scores = zip(candidates.ids, candidates.final(scorer_weights, word_weight).tolist(), strict=True)
            fused_run[topic] = _top_items({item: score for item, score in scores if score > -math.inf}, options.top)
        write_run(path, fused_run, options.tag, time.monotonic() - began, _search_times(listed(options.run), format))
    else:
        kinds = ["model"] * len(listed(model)) + ["head"] * len(listed(head))
        terms = zip(kinds, names, scorer_weights.tolist(), strict=True)
        members = [FusionTerm.model_validate({kind: name, "weight": weight}) for kind, name, weight in terms]
        write_fusion(path, members, report.get("words"))
    return cast(FusionReport, {"members": names, "weights": scorer_weights.tolist()} | report)


def _search_times(runs: Sequence[StrPath], format: str) -> list[dict[str, float]]:
    """Return each topic's search time in each run file, for a run in a format that records times."""
    times = {run: read_elapsed_seconds(Path(run)) for run in runs if format == "xml"}
    for run in (run for run in times if not times[run]):
        log.info("%s: records no search times, so the new run's elapsedTime leaves that search out", run)
    return list(times.values())


def _are_valid_weights(weights: Sequence[float], count: int) -> bool:
    return len(weights) == count and any(weights) and all(0 <= weight < math.inf for weight in weights)


def _score_candidates(
    spaces: list[Space], runs: list[Run], words: Words | None, texts: Mapping[str, str] | None, ids: set[str] | None
) -> dict[str, Scored]:
    """Collect each topic's candidates from all spaces and runs, and return each space's and run's score for each.

    A space scores every candidate that it has exactly, and gives -inf to the rest. A run is cut off at some
    depth, so it gives 0 to the candidates that it lacks.
    """
    topics = dict(texts or {})
    if texts is None:
        # Without a topics file the runs name the topics, and no text is needed.
        for run in runs:
            new_topics = run.keys() - aligned(topics, run).keys()
            topics |= dict.fromkeys(new_topics, "")
    runs = [aligned(run, topics) for run in runs]
    if not all(runs):
        raise FramebankError(f"run {runs.index({}) + 1} has none of the topics, such as {min(topics)}")

    # An id that only a run file has need not be stored, so the spaces are not asked for it.
    items = {item for run in runs for scores in run.values() for item in scores if not ids or item in ids}
    features = [*(space.feature for space in spaces), *(words.features if words else ())]
    video_of = {name: video for feature in features for name, video in feature.videos_of(items).items()}
    stored_ids = None if ids is None else ids - (items - video_of.keys())
    ids_by_space: Sequence[set[str] | None] = [None] * len(spaces)
    if spaces and stored_ids is not None:
        ids_by_space = require_in_any(features, stored_ids)[: len(spaces)]
    blend = WordBlend(words, spaces, stored_ids) if words else None
    names, scored_by_topic, lacked = list(topics), {}, {space: set[str]() for space in spaces}
    for first in range(0, len(names), QUERIES_TO_FUSE_AT_ONCE):
        group = names[first : first + QUERIES_TO_FUSE_AT_ONCE]
        queries = [topics[topic] for topic in group]
        scorers = [
            SpaceScorer(space, space.encode(queries), ids=space_ids)
            for space, space_ids in zip(spaces, ids_by_space, strict=True)
        ]
        run_scorers = [RunScorer([run.get(topic, {}) for topic in group], items, video_of) for run in runs]
        embedded = {scorer.space: scorer.queries for scorer in scorers}
        of_words = WordScorer(blend.evidence(queries, embedded) if blend else [[]] * len(group))
        by_topic = candidates_of([*scorers, *run_scorers, of_words], RERANK_DEPTH)
        for topic, candidates in zip(group, by_topic, strict=True):
            scored_by_topic[topic] = _by_id(candidates)
        for scorer in scorers:
            lacked[scorer.space].update(name for name, _ in scorer.lacked)
    for space, lacked_ids in lacked.items():
        report_lacking(space, lacked_ids)
    return dict(sorted(scored_by_topic.items()))


def _by_id(candidates: Candidates) -> Scored:
    """Sort candidates, whose last scorer is the words, by id.

    A run names no videos, so shots that share an id get the best of their scores.
    """
    names = candidates.items.ids.tolist()
    order = sorted(range(len(names)), key=names.__getitem__)
    firsts = [n for n in range(len(order)) if not n or names[order[n]] != names[order[n - 1]]]
    scores = candidates.scores[:, order]
    scores = np.maximum.reduceat(scores, firsts, 1) if firsts else scores
    return Scored([names[order[n]] for n in firsts], scores[:-1], scores[-1])


def _top_items(scores: dict[str, float], top: int | None) -> dict[str, float]:
    """Return the `top` best items with their scores, best first, or all of them if `top` is None."""
    return {item: scores[item] for item in ranked(scores)[:top]}
