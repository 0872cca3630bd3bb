"""Inner products of stored rows with queries, which is where a search spends its time."""

import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from framebank.pipeline.store.row_reader import PickedRows, row_checks
from framebank.system.threads import torch_threads

kernel: Any
try:
    # After torch, so that both use torch's OpenMP threads.
    kernel = importlib.import_module("framebank.index.scoring._dots")
except ImportError:
    kernel = None

# For more queries, converting the rows pays, since a matrix product then reuses them.
_FEW_QUERIES = 6
_CONVERTED_BYTES = 4 << 20


def products(pieces: Iterable[PickedRows], rows: int, vectors: int, queries: np.ndarray) -> np.ndarray:
    """Return the float32 inner products as rows x the vectors of a row x queries."""
    out, first, dim = np.empty((rows, vectors, len(queries)), np.float32), 0, queries.shape[1]
    converted, threads = None, torch_threads()
    for piece in pieces:
        of_piece, first = out[first : first + len(piece.numbers)], first + len(piece.numbers)
        if kernel and len(queries) <= _FEW_QUERIES:
            kernel.dots(*piece, queries, of_piece, vectors, dim, threads)
            continue
        if converted is None:
            converted = torch.empty(min(rows * vectors, max(1, _CONVERTED_BYTES // (4 * dim))), dim)
        matrices = (torch.from_numpy(piece.rows()).view(-1, dim), torch.from_numpy(of_piece).view(-1, len(queries)))
        for stored, result in zip(*(whole.split(len(converted)) for whole in matrices), strict=True):
            torch.mm(converted[: len(stored)].copy_(stored), torch.from_numpy(queries).T, out=result)
    return out


def checks(piece: PickedRows) -> np.ndarray:
    """Return the `row_checks` of some rows. The kernel spares copying them if they are scattered."""
    if not kernel or piece.matrix.shape[1] % 4:
        return row_checks(piece.rows())
    out = np.empty(len(piece.numbers), np.uint64)
    kernel.checks(*piece, out, piece.matrix.shape[1], torch_threads())
    return out
