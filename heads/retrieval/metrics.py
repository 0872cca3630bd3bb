"""Caption retrieval metrics."""

from collections.abc import Sequence

import numpy as np


def ranks_of(table: np.ndarray, ids: list[str], answers: Sequence[str]) -> np.ndarray:
    """Return the rank, from 1, of each query's answer in a queries x `ids` table of scores. `ids` are sorted.

    Ties go to the greater id, as in search. Counting only higher scores would flatter a constant model.
    """
    column = {name: number for number, name in enumerate(ids)}
    return ranks_at(table, np.array([column[answer] for answer in answers]))


def ranks_at(table: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the rank, from 1, of one given column in each row of scores. Ties go to the later column."""
    answer_columns = columns[:, None]
    answer_scores = np.take_along_axis(table, answer_columns, 1)
    wins_tie = (table == answer_scores) & (np.arange(table.shape[1]) > answer_columns)
    return 1 + ((table > answer_scores) | wins_tie).sum(1)


def retrieval_metrics(answer_ranks: Sequence[int] | np.ndarray) -> dict[str, float]:
    """Return recall in percent, the median rank and mAP, which with one answer a query is the mean reciprocal rank."""
    ranks = np.asarray(answer_ranks)
    recalls = {f"R@{cutoff}": round(100 * float((ranks <= cutoff).mean()), 4) for cutoff in (1, 5, 10)}
    return recalls | {"MedR": int(np.median(ranks)), "mAP": round(float((1 / ranks).mean()), 6)}
