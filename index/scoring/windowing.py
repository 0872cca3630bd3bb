"""Making a window table from rows, with its penalties. It needs no torch, so the driver of an extraction does it too.

A unit is what search returns: a shot if the feature has shots, and otherwise a video. A unit of up to 32 s is one
window. A longer one is cut into equal cells of at most 16 s, and each two neighbours are a window, so that a long video
is found by its best stretch.
"""

import dataclasses

import numpy as np

from framebank.index.scoring.bank import DILUTION_WEIGHT, LEAD_WEIGHT, QueryBank
from framebank.index.scoring.vectors import inverse_lengths, unit_length
from framebank.index.scoring.windows import CELL_SECONDS, Runs, WindowTable
from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.blocks import Block, runs
from framebank.pipeline.store.format.entries import to_bytes
from framebank.pipeline.store.row_reader import row_checks
from framebank.pipeline.store.video_ids import digests_of

_VECTORS_AT_ONCE = 2048
WINDOWS_AT_ONCE = 32
"""So many windows are corrected for length at a time, which bounds the rows that are copied."""
# BLAS sums in another order at the edge of a matrix. Whole tiles give equal rows equal penalties, so that they tie.
_TILE = 64


def table_of(block: Block, dim: int, bank: QueryBank | None, versions: np.ndarray | None = None) -> WindowTable:
    """Work out the table of a block, for queries of length `dim`. `versions` has one for each of its videos."""
    features, start, end, shots = block.rows
    vectors = features.reshape(len(start), -1, dim).astype(np.float32)
    row_scales = inverse_lengths(vectors)
    vectors *= row_scales[..., None]
    directions = vectors[:, 0]
    if vectors.shape[1] > 1:
        row_scales, directions = np.c_[row_scales, inverse_lengths(vectors.sum(1))], unit_length(vectors.sum(1))

    cell_bounds = _cell_bounds(block)
    unit_cells = cell_bounds.searchsorted(block.bounds)
    # Each two neighbouring cells are a window, and a unit with a single cell still has one.
    unit_windows = np.maximum(np.diff(unit_cells) - 1, 1)
    first_cells = runs(unit_cells[:-1], unit_windows)
    cell_counts = np.repeat(np.minimum(np.diff(unit_cells), 2), unit_windows)
    window_rows = cell_bounds[first_cells + cell_counts] - cell_bounds[first_cells]
    cell_sums = Runs.between(cell_bounds).sums(directions)

    video_bounds = run_bounds(block.videos)
    names = [b""] * len(block.ids) if shots is None else [to_bytes(shot) + b"\0" for shot in block.ids]
    table = WindowTable(
        versions=np.zeros(len(video_bounds) - 1, np.int64) if versions is None else versions,
        video_units=np.diff(video_bounds).astype(np.int32),
        unit_rows=np.diff(block.bounds).astype(np.int32),
        unit_windows=unit_windows.astype(np.int32),
        unit_scales=_scales(Runs.between(unit_cells).sums(cell_sums), np.diff(block.bounds)),
        shot_digests=np.zeros(len(names), np.int64) if shots is None else digests_of(block.ids),
        shot_lengths=np.fromiter(map(len, names), np.int32),
        shot_text=np.frombuffer(b"".join(names), np.uint8),
        window_offsets=(cell_bounds[first_cells] - np.repeat(block.bounds[:-1], unit_windows)).astype(np.int32),
        window_rows=window_rows.astype(np.int32),
        window_scales=_scales(Runs(first_cells, cell_counts).sums(cell_sums), window_rows),
        window_penalties=np.zeros(len(first_cells), np.float32),
        row_scales=row_scales,
        row_penalties=np.zeros(len(start), np.float32),
        row_checks=row_checks(features),
        start=start,
        end=end,
    )
    if not bank:
        return table
    of_rows, of_windows = _penalties(bank, vectors, table)
    return dataclasses.replace(table, row_penalties=of_rows, window_penalties=of_windows)


def _scales(sums: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Return 1 over the length of each sum of unit-length rows. For a single row that is 1, whatever rounding says."""
    return np.where(row_counts == 1, np.float32(1), inverse_lengths(sums))


def _cell_bounds(block: Block) -> np.ndarray:
    """Cut each unit into cells, and return the first row of each non-empty cell followed by the number of rows."""
    rows_per_unit = np.diff(block.bounds)
    if len(rows_per_unit) == block.bounds[-1]:
        return block.bounds
    unit_of_row = np.repeat(np.arange(len(rows_per_unit)), rows_per_unit)
    row_in_unit = np.arange(len(unit_of_row)) - block.bounds[unit_of_row]

    # Rows of unknown time count as a second each.
    has_no_time = np.isnan(block.rows.start + block.rows.end)
    start_seconds = np.where(has_no_time, row_in_unit, block.rows.start)
    end_seconds = np.where(has_no_time, row_in_unit + 1, block.rows.end)
    unit_start_seconds = start_seconds[block.bounds[:-1]]
    unit_seconds = np.maximum(end_seconds[block.bounds[1:] - 1] - unit_start_seconds, 1e-9)

    # A row belongs to the cell that holds its middle. The 1e-9 keeps rounding from moving it off a cell's edge.
    seconds_into_unit = (start_seconds + end_seconds) / 2 - unit_start_seconds[unit_of_row]
    cells_per_second = np.ceil(unit_seconds / CELL_SECONDS) / unit_seconds
    cell_of_row = np.floor(seconds_into_unit * cells_per_second[unit_of_row] + 1e-9)
    is_one_window = unit_seconds <= 2 * CELL_SECONDS
    cell_of_row[is_one_window[unit_of_row]] = 0
    starts_a_cell = (np.diff(cell_of_row, prepend=-1) != 0) | (row_in_unit == 0)
    return np.append(np.flatnonzero(starts_a_cell), len(unit_of_row))


def _penalties(bank: QueryBank, vectors: np.ndarray, table: WindowTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the penalties of a table's rows and of its windows. `vectors` are rows x vectors x dim, of length 1.

    A window loses the mean of its rows' penalties. The penalty of the window as a whole would grow with the scenes in
    it, and so rank edited videos below single scenes. In a unit of several windows, each is corrected for length.
    """
    size = max(1, _VECTORS_AT_ONCE // vectors.shape[1])
    batches = (_of_rows(bank, vectors[first : first + size]) for first in range(0, len(vectors), size))
    of_rows, best_sentences = map(np.concatenate, zip(*batches, strict=True))
    sums = Runs(table.window_firsts, table.window_rows).sums(of_rows[:, None])[:, 0]
    of_windows = sums / table.window_rows.astype(np.float32)
    cut_windows = table.windows_of(np.flatnonzero(table.unit_windows > 1))
    for first in range(0, len(cut_windows), WINDOWS_AT_ONCE):
        windows = cut_windows[first : first + WINDOWS_AT_ONCE]
        of_windows[windows] -= _length_corrections(bank, vectors, best_sentences, table, windows)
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


def _length_corrections(
    bank: QueryBank, vectors: np.ndarray, best_sentences: np.ndarray, table: WindowTable, windows: np.ndarray
) -> np.ndarray:
    """Return by how much to lower the penalties of these windows of long units, so that they rank as short videos do.

    Each row's best sentence stands in for a text that describes the row.

    A window mixes the scene that a text describes with others. Its *dilution* is how much better a sentence matches its
    row than the window's mean, which is nearly 0 for CLIP and large for SigLIP and LAFF. Where short videos are pooled,
    only a window gains from a best row. Its *lead* is how much better a sentence matches its row than the average row.
    """
    counts = table.window_rows[windows]
    rows, by_window = runs(table.window_firsts[windows], counts), Runs(np.cumsum(counts) - counts, counts)
    directions = vectors[rows, 0] if vectors.shape[1] == 1 else unit_length(vectors[rows].sum(1))
    sentences = bank.vectors[best_sentences[rows]]
    with_its_row = by_window.sums(np.vecdot(directions, sentences)[:, None])[:, 0] / counts
    with_sum = np.vecdot(by_window.sums(directions), by_window.sums(sentences)) / counts
    dilutions, leads = with_its_row - with_sum * table.window_scales[windows], with_its_row - with_sum / counts
    return DILUTION_WEIGHT * dilutions - (LEAD_WEIGHT * leads if bank.is_pooled else 0)
