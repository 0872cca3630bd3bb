"""Made-up stores in which training has something to learn: a word's vector in the rows differs from that in texts."""

import numpy as np
from stand_in_models import word_vector

from tests.stores import fill

WORDS = [f"w{number}" for number in range(30)]
PLAIN_START = {"start": "zero-shot", "penalty_weight": 2 / 3, "penalty_neighbours": 32}
"""The settings with which an untrained head on one feature scores as plain search does."""


def captioned(store, path, count=150, seed=0, rows_per_shot=None, **spec):
    """`words` sees a video's three words dimly, `plain` clearly but with no text side, and `noise` not at all."""
    random, features, lines = np.random.default_rng(seed), {"words": {}, "plain": {}, "noise": {}}, ["video,caption"]
    for number in range(count):
        name, video_words = f"v{seed}-{number}", random.choice(WORDS, 3, replace=False)
        seen = sum(word_vector(word) + 2 * word_vector(f"seen {word}") for word in video_words).numpy()
        features["words"][name] = seen + 3 * random.normal(size=(4, 64))
        features["plain"][name] = np.isin(WORDS, video_words) + 0.05 * random.normal(size=(4, 30))
        features["noise"][name] = random.normal(size=(4, 30))
        lines += [f"{name},{' '.join(random.permutation(video_words)[:length])}" for length in (2, 2, 3, 3)]
    for model, videos in features.items():
        fill(store, model, videos, rows_per_shot, **spec)
    path.write_text("\n".join(lines))


def with_moments(store, path, count=60, seed=0, seconds=16):
    """Each video shows one word for a quarter to a half of its time."""
    random, videos, lines = np.random.default_rng(seed), {}, ["video,start,end,sentence"]
    for number in range(count):
        word, length = random.choice(WORDS[:4]), random.integers(4, 9)
        start, rows = random.integers(seconds - length + 1), random.normal(size=(seconds, 64))
        rows[start : start + length] += word_vector(word).numpy()
        videos[f"v{seed}-{number}"] = rows
        lines.append(f"v{seed}-{number},{start},{start + length},{word}")
    fill(store, "words", videos)
    path.write_text("\n".join(lines))
