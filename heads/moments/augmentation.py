"""Made-up training examples for the span scorer: crops of annotated videos, joined end to end.

In these a moment can lie anywhere and cuts are plain to see, so the scorer learns not to rely on a data set's habits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from framebank.heads.moments.span_scorer import MAX_ROWS
from framebank.heads.moments.timed_rows import TimedRows

_MAX_JOINED_CROPS = 5
# A moment stays annotated in a crop that holds at least this share of the moment.
_KEPT_SHARE = 0.8
# The longest step by which a row of unit length is moved towards its text.
_MAX_HIGHLIGHT = 0.3


class Example(NamedTuple):
    """A video's rows with its texts, and for each text the true spans in seconds."""

    footage: TimedRows
    texts: list[str]
    truths: list[np.ndarray]


def joined_examples(examples: Sequence[Example], random: np.random.Generator) -> list[Example]:
    """Crop each example around one of its moments, and join the crops in groups of two to five."""
    crops = [_cropped(examples[number], random) for number in random.permutation(len(examples))]
    joined = []
    while len(crops) > 1:
        count = random.integers(2, _MAX_JOINED_CROPS + 1)
        joined.append(_joined(crops[:count]))
        del crops[:count]
    return [example for example in joined if example.texts]


def highlighted(
    examples: Sequence[Example], embed: Callable[[Sequence[str]], torch.Tensor], random: np.random.Generator
) -> list[Example]:
    """In every other example, move each moment's rows towards what sets its text apart from the other texts.

    In some data sets zero-shot similarity sees hardly any moment clearly, so a head would never learn to trust it.
    """
    results = list(examples)
    if not results:
        return results
    mean_sentence = embed([text for example in examples for text in example.texts]).mean(0)
    for number in range(0, len(examples), 2):
        footage, texts, truths = examples[number]
        middles = (footage.starts + footage.ends)[:, None] / 2
        is_inside = np.array([((spans[:, 0] <= middles) & (middles < spans[:, 1])).any(1) for spans in truths])
        directions = F.normalize(torch.from_numpy(is_inside.T).float() @ F.normalize(embed(texts) - mean_sentence))
        rows = F.normalize(footage.rows + random.uniform(0, _MAX_HIGHLIGHT) * directions)
        results[number] = Example(footage._replace(rows=rows), texts, truths)
    return results


def _cropped(example: Example, random: np.random.Generator) -> Example:
    """Crop an example around one of its moments, chosen at random."""
    start, end = example.truths[random.integers(len(example.truths))][0]
    # Each cut is at the moment's edge half of the time, and otherwise up to the moment's length away.
    before, after = random.uniform(-1, 1, 2).clip(0) * (end - start)
    edges = example.footage.edges
    first = int(np.abs(edges[:-1] - (start - before)).argmin())
    footage = example.footage.take(first, max(first + 1, int(np.abs(edges - (end + after)).argmin())))
    texts, truths = [], []
    for text, spans in zip(example.texts, example.truths, strict=True):
        clipped = spans.clip(footage.start, footage.end)
        if (is_kept := np.diff(clipped)[:, 0] >= _KEPT_SHARE * np.diff(spans)[:, 0]).any():
            texts.append(text)
            truths.append(clipped[is_kept])
    return Example(footage, texts, truths)


def _joined(crops: list[Example]) -> Example:
    """Join crops end to end into one example, which begins at 0 seconds."""
    edges, texts, truths = [0.0], [], []
    for footage, crop_texts, crop_truths in crops:
        shift = edges[-1] - footage.start
        edges += (footage.ends + shift).tolist()
        texts += crop_texts
        truths += [spans + shift for spans in crop_truths]
    rows = torch.cat([crop.footage.rows for crop in crops])
    return Example(TimedRows.between(rows, np.array(edges)).coarsened(MAX_ROWS), texts, truths)
