"""The scoring rule of docs/internals.md in plain NumPy, a window at a time, independently of the product's code."""

import math

import numpy as np


def normalised(vectors):
    vectors = np.asarray(vectors, float)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def windows_of(start, end):
    """Return the rows of each window of a unit."""
    seconds = end[-1] - start[0]
    if seconds <= 32:
        return [np.arange(len(start))]
    cell_of_row = np.floor(((start + end) / 2 - start[0]) * math.ceil(seconds / 16) / seconds + 1e-9)
    cells = [np.flatnonzero(cell_of_row == cell) for cell in np.unique(cell_of_row)]
    return [np.concatenate(cells[first : first + 2]) for first in range(max(len(cells) - 1, 1))]


def cosines_of(features, queries):
    """Return rows x queries. A row of several vectors scores by the best."""
    queries = normalised(np.atleast_2d(queries))
    return (normalised(np.reshape(features, (len(features), -1, queries.shape[1]))) @ queries.T).max(1)


def row_penalties(features, bank, neighbours=32, weight=2 / 3):
    if bank is None:
        return np.zeros(len(features))
    return weight * np.sort(cosines_of(features, bank))[:, -neighbours:].mean(1)


def length_correction(features, directions, bank, is_pooled):
    """Return what a window gets back of its penalty, if its unit has several."""
    sentences = normalised(bank)[cosines_of(features, bank).argmax(1)]
    dilution = ((directions - normalised(directions.mean(0))) * sentences).sum(1).mean()
    lead = ((directions - directions.mean(0)) * sentences).sum(1).mean()
    return 0.25 * dilution - 0.15 * lead * is_pooled


def scored(features, start, end, query, pool="blend", bank=None, is_shot=False, is_pooled=False):
    """Return the score of a video or shot, and the start and end of its hit. `bank` is the sentences' embeddings."""
    cosines = cosines_of(features, query)[:, 0]
    directions = normalised(normalised(np.reshape(features, (len(features), -1, len(query)))).sum(1))
    penalties = row_penalties(features, bank if pool in ("blend", "peak") else None)
    weight, best = {"blend": 0.6, "mean": 0, "max": 1, "peak": 1}[pool], (-np.inf, 0)
    windows = windows_of(start, end) if pool in ("blend", "peak") else [np.arange(len(start))]
    for rows in windows:
        of_mean = normalised(directions[rows].mean(0)) @ normalised(query)
        score = weight * cosines[rows].max() + (1 - weight) * of_mean - penalties[rows].mean()
        if bank is not None and pool == "blend" and len(windows) > 1:
            score += length_correction(np.asarray(features)[rows], directions[rows], bank, is_pooled)
        best = (score, rows[cosines[rows].argmax()]) if score > best[0] else best
    score, row = best
    if is_shot and end[-1] - start[0] <= 32:
        return score, start[0], end[-1]
    is_sliver = 0 < row == len(start) - 1 and end[row] - start[row] < (end[row - 1] - start[row - 1]) / 4
    return score, start[row - 1] if is_sliver else start[row], end[row]
