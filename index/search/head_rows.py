"""A retrieval head's rows, which search, the index and validation then score by the one rule of `scoring.rule`.

A video or shot has an embedding for each row of its most densely sampled feature, made with what the other features
have for that time. So it has windows and a best row as a stored feature does, and a short scene is not averaged
away. If a video fits in one window and the head pools such videos, it has a single row instead, for the whole video.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from framebank.errors import FramebankError
from framebank.heads.retrieval.inputs import RetrievalHead
from framebank.index.scoring.bank import QueryBank
from framebank.index.scoring.windows import CELL_SECONDS
from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.blocks import Block, runs
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Rows, digest

RULE = 1
"""The version of the rule above. Stored embeddings of another are made again."""
_ROWS_AT_ONCE = 256


def is_long(block: Block) -> np.ndarray:
    """Tell for each unit whether it is longer than a window. Rows of unknown time count as a second each."""
    seconds = block.rows.end[block.bounds[1:] - 1] - block.rows.start[block.bounds[:-1]]
    return np.where(np.isnan(seconds), np.diff(block.bounds), seconds) > 2 * CELL_SECONDS


@torch.no_grad()
def head_texts(head: RetrievalHead, embeddings: Sequence[np.ndarray]) -> np.ndarray:
    """Put texts into the head's space, given each of its encoders' embeddings of them."""
    device = next(head.parameters()).device
    return head.embed_texts([torch.tensor(vectors, device=device) for vectors in embeddings]).cpu().numpy()


def head_bank(head: RetrievalHead, embeddings: Sequence[np.ndarray]) -> QueryBank:
    """Return the head's bank, given each of its encoders' embeddings of the generic sentences."""
    # The head's arithmetic differs in its last bits between machines, so the key is a digest of the head's inputs.
    key, settings = digest(repr([QueryBank(vectors).key for vectors in embeddings])), head.settings
    sentences = head_texts(head, embeddings)
    return QueryBank(sentences, settings.penalty_neighbours, settings.penalty_weight, key, head.pools_short_videos)


def head_blocks(
    head: RetrievalHead, features: Sequence[Feature], numbers: np.ndarray
) -> Iterator[tuple[list[int], Block]]:
    """Run a head on videos that are numbered as features x videos, a group at a time.

    Yields which columns of `numbers` were embedded, and their rows. A video that is no longer stored is left out.
    """
    largest = int(np.argmax([feature.row_count * feature.dim for feature in features]))
    column_of = {number: column for column, number in enumerate(numbers[largest].tolist())}
    for group in features[largest].in_disk_order(numbers[largest]):
        columns = [column_of[number] for number in group.tolist()]
        read = [feature.read(of_feature[columns]) for feature, of_feature in zip(features, numbers, strict=True)]
        still_stored = [position for position in range(len(columns)) if all(videos[position] for videos in read)]
        if not still_stored:
            continue
        blocks = [
            Block.of_videos([video for position in still_stored if (video := videos[position])]) for videos in read
        ]
        for feature, block in zip(features, blocks, strict=True):
            if block.ids != blocks[0].ids:
                raise FramebankError(
                    f"{feature.folder.parent}: {features[0].name} and {feature.name} have different shots; "
                    "run extract again"
                )
        yield [columns[position] for position in still_stored], _embedded(head, blocks)


def _embedded(head: RetrievalHead, blocks: list[Block]) -> Block:
    """Return the head's rows of some units, given a block of them for each of its features."""
    row_counts = np.array([np.diff(block.bounds) for block in blocks])
    densest = row_counts.argmax(0)
    unpooled = np.flatnonzero(row_counts.max(0) > 1)
    if head.pools_short_videos:
        unpooled = np.flatnonzero(np.array([is_long(block) for block in blocks])[densest, np.arange(len(densest))])
    rows_per_unit = np.ones(len(densest), int)
    rows_per_unit[unpooled] = row_counts.max(0)[unpooled]
    bounds, unit_of_row = bounds_of(rows_per_unit), np.repeat(np.arange(len(densest)), rows_per_unit)

    # Row n is made of `counts[f, n]` rows of feature f, from `firsts[f, n]` on. At first that is all of its unit.
    firsts, counts = np.array([block.bounds[unit_of_row] for block in blocks]), row_counts[:, unit_of_row]
    stored = blocks[0].rows
    start, end = stored.start[firsts[0]], stored.end[firsts[0] + counts[0] - 1]
    shots = None if stored.shots is None else stored.shots[firsts[0]]
    for unit in unpooled.tolist():
        of_unit = slice(bounds[unit], bounds[unit + 1])
        unit_rows = [block.rows.take(slice(block.bounds[unit], block.bounds[unit + 1])) for block in blocks]
        leader = unit_rows[densest[unit]]
        start[of_unit], end[of_unit] = leader.start, leader.end
        for feature, rows in enumerate(unit_rows):
            firsts[feature, of_unit] += _simultaneous(rows, leader)
        counts[:, of_unit] = 1

    device, vectors = next(head.parameters()).device, []
    for first in range(0, len(start), _ROWS_AT_ONCE):
        batch = slice(first, first + _ROWS_AT_ONCE)
        inputs = [
            head_input.of(_block_of_runs(block.rows, firsts[feature, batch], counts[feature, batch])).to(device)
            for feature, (head_input, block) in enumerate(zip(head.inputs, blocks, strict=True))
        ]
        with torch.no_grad():
            vectors.append(head.embed_videos(inputs).half().cpu())
    return Block(blocks[0].ids, blocks[0].videos, bounds, Rows(torch.cat(vectors).numpy(), start, end, shots))


def _simultaneous(rows: Rows, leader: Rows) -> np.ndarray:
    """Return for each of the leader's rows which of `rows` is at its middle. Without times, go by their order."""
    count = len(leader.start)
    if np.isnan(rows.start).any() or np.isnan(leader.start).any():
        return ((np.arange(count) + 0.5) * len(rows.start) / count).astype(int)
    # Rows that overlap, as segments do, or that leave a gap, meet halfway.
    return ((rows.end[:-1] + rows.start[1:]) / 2).searchsorted((leader.start + leader.end) / 2, "right")


def _block_of_runs(rows: Rows, firsts: np.ndarray, counts: np.ndarray) -> Block:
    """Return a block that has each of these runs of rows as a nameless unit."""
    return Block([], [], bounds_of(counts), rows.take(runs(firsts, counts)))
