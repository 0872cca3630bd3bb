"""What rows and windows lose of a text's score, for matching the bank's generic sentences."""

import numpy as np

from framebank.index.scoring.bank import DILUTION_WEIGHT, LEAD_WEIGHT, QueryBank
from framebank.index.scoring.runs import Runs
from framebank.index.scoring.vectors import unit_length
from framebank.index.scoring.windows import WindowTable
from framebank.pipeline.store.blocks import runs

_VECTORS_AT_ONCE = 2048
_WINDOWS_AT_ONCE = 32
# BLAS sums in another order at the edge of a matrix. Whole tiles give equal rows equal penalties, so that they tie.
_TILE = 64


def penalties(bank: QueryBank, vectors: np.ndarray, table: WindowTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the penalties of a table's rows and of its windows. `vectors` are rows x vectors x dim, of length 1.

    A window loses the mean of its rows' penalties. The penalty of the window as a whole would grow with the scenes in
    it, and so rank edited videos below single scenes. In a unit of several windows, each gets back an allowance.
    """
    size = max(1, _VECTORS_AT_ONCE // vectors.shape[1])
    parts = (_of_rows(bank, vectors[first : first + size]) for first in range(0, len(vectors), size))
    of_rows, best_sentences = map(np.concatenate, zip(*parts, strict=True))
    sums = Runs(table.window_firsts, table.window_rows).sums(of_rows[:, None])[:, 0]
    of_windows = sums / table.window_rows.astype(np.float32)
    cut_windows = table.windows_of(np.flatnonzero(table.unit_windows > 1))
    for first in range(0, len(cut_windows), _WINDOWS_AT_ONCE):
        windows = cut_windows[first : first + _WINDOWS_AT_ONCE]
        of_windows[windows] -= _allowances(bank, vectors, best_sentences, table, windows)
    return of_rows, of_windows


def _of_rows(bank: QueryBank, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's penalty and the number of its best sentence. A row of several vectors scores by the best."""
    flat = vectors.reshape(-1, vectors.shape[2])
    tiled = np.pad(flat, ((0, -len(flat) % _TILE), (0, 0))) if len(flat) % _TILE else flat
    cosines = (tiled @ bank.vectors.T)[: len(flat)]
    scores = cosines.reshape(*vectors.shape[:2], -1).max(1) if vectors.shape[1] > 1 else cosines
    best_sentences = scores.argmax(1)
    scores.partition(-bank.neighbours, axis=1)
    return bank.weight * scores[:, -bank.neighbours :].mean(1), best_sentences


def _allowances(
    bank: QueryBank, vectors: np.ndarray, best_sentences: np.ndarray, table: WindowTable, windows: np.ndarray
) -> np.ndarray:
    """Return what puts these windows of long units level with short videos. Each row's best sentence stands for a text.

    A window mixes the scene that a text describes with others. Its *dilution* is how much better a sentence matches its
    row than the window's mean, which is nearly 0 for CLIP and large for SigLIP and LAFF. Where short videos are pooled,
    only a window gains from a best row. Its *lead* is how much better a sentence matches its row than the average row.
    """
    counts = table.window_rows[windows]
    rows, by_window = runs(table.window_firsts[windows], counts), Runs(np.cumsum(counts) - counts, counts)
    directions = vectors[rows, 0] if vectors.shape[1] == 1 else unit_length(vectors[rows].sum(1))
    sentences = bank.vectors[best_sentences[rows]]
    with_own_row = by_window.sums(np.vecdot(directions, sentences)[:, None])[:, 0] / counts
    with_sum = np.vecdot(by_window.sums(directions), by_window.sums(sentences)) / counts
    dilutions, leads = with_own_row - with_sum * table.window_scales[windows], with_own_row - with_sum / counts
    return DILUTION_WEIGHT * dilutions - (LEAD_WEIGHT * leads if bank.is_pooled else 0)
