"""Scoring the videos and shots that a caller names: the candidates of a fusion, or the columns of an evaluation."""

from collections.abc import Iterator, Sequence

import numpy as np

from framebank.index.scoring.exact import Scanner, ScoredUnits
from framebank.index.scoring.hits import Matches, unit_keys
from framebank.index.scoring.rule import QUERIES_AT_ONCE, Rule, Scores, query_groups
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.video_ids import digests_of


def rescored(scanner: Scanner, queries: np.ndarray, rule: Rule, candidates: Sequence[Matches]) -> list[Matches]:
    """Return each query's candidates with their scores and spans here, and with -inf if they are not stored.

    A video that has shots here gets the score and span of its best shot.
    """
    results = []
    for group in query_groups(queries):
        of_group, candidates = candidates[: len(group)], candidates[len(group) :]
        pairs, counts = Matches.joined(of_group), [len(matches.scores) for matches in of_group]
        query_of_pair = np.repeat(np.arange(len(group)), counts)
        scores, (start, end) = np.full(sum(counts), -np.inf, np.float32), np.full((2, sum(counts)), np.nan)
        for columns, groups, scored in _named(scanner, group, rule, pairs.video_digests, pairs.shot_digests):
            found = ScoredUnits.at(scored, groups, query_of_pair[columns])
            scores[columns], (start[columns], end[columns]) = (
                found.scores,
                scanner.table.spans(found.units, found.rows),
            )
        results += pairs._replace(scores=scores, start=start, end=end).split(counts)
    return results


def table_of_scores(scanner: Scanner, queries: np.ndarray, rule: Rule, ids: Sequence[str]) -> np.ndarray:
    """Return the scores as queries x ids, with -inf for an id that is not stored.

    An id that stands for several shots, as a video's does, gets the score of the best one.
    """
    digests = digests_of(ids)
    shots = np.flatnonzero(scanner.feature.numbers_of_ids(digests) < 0)
    shots = shots[np.argsort(digests[shots])]
    # Shots of several videos can have one id, so each that has a wanted id is scored apart.
    shot_of_unit = positions_in(digests[shots], scanner.table.shot_digests) if len(shots) else shots
    units = np.flatnonzero(shot_of_unit >= 0)
    units = units[scanner.numbers[scanner.table.video_of_unit[units]] >= 0]
    video_digests = np.r_[digests, scanner.video_digests(units)]
    shot_digests = np.r_[np.zeros_like(digests), scanner.table.shot_digests[units]]
    table = np.full((len(video_digests), len(queries)), -np.inf, np.float32)
    for number, group in enumerate(query_groups(queries)):
        of_group = slice(number * QUERIES_AT_ONCE, (number + 1) * QUERIES_AT_ONCE)
        for columns, groups, scored in _named(scanner, group, rule, video_digests, shot_digests):
            table[columns, of_group] = scored.of_groups[groups]
    np.maximum.at(table, shots[shot_of_unit[units]], table[len(ids) :].copy())
    return np.ascontiguousarray(table[: len(ids)].T)


def _named(
    scanner: Scanner, queries: np.ndarray, rule: Rule, video_digests: np.ndarray, shot_digests: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, Scores]]:
    """Score the videos and shots that have these digests, a scope at a time.

    Yields which of them the scope has, the group that each is there, and the scope's scores.
    """
    is_shot, places = shot_digests != 0, np.empty(len(shot_digests), int)
    places[~is_shot] = np.append(scanner.positions, -1)[scanner.feature.numbers_of_ids(video_digests[~is_shot])]
    if is_shot.any():
        keys, units = scanner.units_by_key
        places[is_shot] = np.append(units, -1)[positions_in(keys, unit_keys(video_digests, shot_digests)[is_shot])]
    for are_shots in (False, True):
        columns = np.flatnonzero((is_shot == are_shots) & (places >= 0))
        columns = columns[np.argsort(places[columns])]
        distinct, groups = np.unique(places[columns], return_inverse=True)
        units, sizes = (
            (distinct, None) if are_shots else (scanner.table.units_of(distinct), scanner.table.video_units[distinct])
        )
        first = 0
        for scope in scanner.scopes_of(rule, units, sizes, len(queries)):
            in_scope = slice(*groups.searchsorted([first, first + len(scope.groups.counts)]))
            yield columns[in_scope], groups[in_scope] - first, scope.scores(queries, rule)
            first += len(scope.groups.counts)
