"""What rows and windows lose of a text's score, for matching the bank's generic sentences."""

import numpy as np

from framebank.index.scoring.bank import Bank
from framebank.index.scoring.runs import Runs
from framebank.index.scoring.windows import WindowTable

_VECTORS_AT_ONCE = 2048
# BLAS sums in another order at the edge of a matrix. Whole tiles give equal rows equal penalties, so that they tie.
_TILE = 64


def penalties(bank: Bank, vectors: np.ndarray, table: WindowTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the penalties of a table's rows and of its windows. `vectors` are rows x vectors x dim, of length 1.

    A window loses the mean of its rows' penalties. The penalty of the window as a whole would grow with the scenes in
    it, and so rank edited videos below single scenes.
    """
    size = max(1, _VECTORS_AT_ONCE // vectors.shape[1])
    of_rows = np.concatenate([_of_rows(bank, vectors[first : first + size]) for first in range(0, len(vectors), size)])
    sums = Runs(table.window_firsts, table.window_rows).sums(of_rows[:, None])[:, 0]
    return of_rows, sums / table.window_rows.astype(np.float32)


def _of_rows(bank: Bank, vectors: np.ndarray) -> np.ndarray:
    """A row of several vectors scores by the best of them."""
    flat = vectors.reshape(-1, vectors.shape[2])
    tiled = np.pad(flat, ((0, -len(flat) % _TILE), (0, 0))) if len(flat) % _TILE else flat
    cosines = (tiled @ bank.vectors.T)[: len(flat)]
    scores = cosines.reshape(*vectors.shape[:2], -1).max(1) if vectors.shape[1] > 1 else cosines
    scores.partition(-bank.neighbours, axis=1)
    return bank.weight * scores[:, -bank.neighbours :].mean(1)
