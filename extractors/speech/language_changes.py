"""Finding where a window changes its language.

Whisper writes a window in one language, and drops or translates whatever is in another. But its decoder can name the
language of a *block* of two seconds, if it hears only that block's positions of the encoded window.
"""

import itertools

import numpy as np

from framebank.extractors.speech.spectrogram import POSITION_SAMPLES

BLOCK_POSITIONS = 100
CHANGE_COST = 0.8
"""What a change must gain, in the sum over blocks of their language's probability. Unsure blocks gain less."""
_PAUSE_POSITIONS = 25


def blocks_of(positions: int) -> list[slice]:
    """Divide a window's sounding positions into blocks of about equal length."""
    edges = np.linspace(0, positions, max(1, round(positions / BLOCK_POSITIONS)) + 1).round().astype(int)
    return [slice(*pair) for pair in itertools.pairwise(edges.tolist())]


def stretches_of(probabilities: np.ndarray, blocks: list[slice], sound: np.ndarray) -> list[tuple[int, int, int]]:
    """Return the first sample, the stop and the language of each stretch, from each block's probability of each."""
    languages = _likeliest_path(probabilities)
    changes = [at for at in range(1, len(blocks)) if languages[at] != languages[at - 1]]
    cuts = [0]
    for at in changes:
        # A block that is unsure of both languages may belong to either.
        is_sure = probabilities[:, [languages[at - 1], languages[at]]].max(1) > 0.5
        first, last = at - 1 - (at > 1 and not is_sure[at - 1]), at + (at + 1 < len(blocks) and not is_sure[at])
        earliest = max(blocks[first].start, cuts[-1] // POSITION_SAMPLES) + _PAUSE_POSITIONS
        cuts.append(_quietest(sound, earliest, blocks[last].stop - _PAUSE_POSITIONS))
    return list(zip(cuts, [*cuts[1:], len(sound)], [languages[at] for at in (0, *changes)], strict=True))


def middle_pause(sound: np.ndarray) -> int:
    """Return the sample at which to halve a sound whose change of language could be anywhere."""
    positions = len(sound) // POSITION_SAMPLES
    return _quietest(sound, positions // 5, positions - positions // 5)


def _likeliest_path(probabilities: np.ndarray) -> list[int]:
    """Return a language for each block, by Viterbi's algorithm."""
    totals = [probabilities[0]]
    for block in probabilities[1:]:
        totals.append(np.maximum(totals[-1], totals[-1].max() - CHANGE_COST) + block)
    path = [int(totals[-1].argmax())]
    for before in totals[-2::-1]:
        path.append(path[-1] if before[path[-1]] >= before.max() - CHANGE_COST else int(before.argmax()))
    return path[::-1]


def _quietest(sound: np.ndarray, first: int, last: int) -> int:
    """Return the sample in the middle of the quietest half second around any of these positions."""
    loudness = sound[: len(sound) // POSITION_SAMPLES * POSITION_SAMPLES].reshape(-1, POSITION_SAMPLES).std(1)
    around = np.convolve(loudness, np.ones(_PAUSE_POSITIONS), "same")
    first = min(first, len(around) - 1)
    return (first + int(around[first : max(first, last) + 1].argmin())) * POSITION_SAMPLES
