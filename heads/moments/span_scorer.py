"""Scoring every span of whole rows in a video: by zero-shot cues, and by MMN's map where those are unclear.

MMN's map is a learned score for each cell of a fixed grid of spans. The cues need no training.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from framebank.heads.moments.spans import iou
from framebank.heads.moments.timed_rows import TimedRows

# A video of more rows is coarsened, since the number of spans grows with the square of the number of rows.
MAX_ROWS = 64
_CUES, _CLARITIES = 12, 3
# A step at the edge of a span is measured over this share of the video on each side.
_EDGE_SHARE = 0.1
# A span's credit is 0 up to this IoU with the true moment, and rises linearly to 1 above it.
_WRONG_IOU = 0.4


class SpanCues(NamedTuple):
    """What the rows and the frozen sentence embeddings alone say about each span of a video, for each text."""

    spans: np.ndarray
    """Every run of rows, in seconds."""
    shares: torch.Tensor
    """The same, as shares of the video."""
    cues: torch.Tensor
    """Texts x spans x cues. The first cue is the zero-shot score."""
    clarity: torch.Tensor
    """For each text, the logs of how much its cosines vary, how much the rows vary, and the sharpest cut."""

    @classmethod
    def of(cls, footage: TimedRows, sentences: torch.Tensor) -> "SpanCues":
        """Measure coarsened footage against sentence embeddings of unit length."""
        rows, edges = footage.rows.numpy(), footage.edges
        first, stop = _runs(len(rows))
        times = ((edges - edges[0]) / max(edges[-1] - edges[0], 1e-6)).astype(np.float32)
        weights, lengths = np.diff(times), (times[stop] - times[first]).clip(0.5 / MAX_ROWS)

        cosines = sentences.cpu().numpy() @ rows.T
        centred = cosines - (cosines @ weights)[:, None]
        deviation = np.sqrt(centred**2 @ weights)[:, None] + 0.002
        centred /= deviation
        sums = np.pad(np.cumsum(centred * weights, 1), ((0, 0), (1, 0)))
        total = sums[:, stop] - sums[:, first]
        offsets = (times[:-1] + weights / 2)[:, None] - times
        nearness = np.exp(-np.abs(offsets) / _EDGE_SHARE) * weights[:, None] / _EDGE_SHARE
        steps = centred @ (nearness * np.sign(offsets))
        text_cues = [
            (total - np.median(centred, 1, keepdims=True) * lengths) / np.sqrt(lengths),
            total / np.sqrt(lengths),
            total / lengths,
            steps[:, first],
            -steps[:, stop],
        ]

        changes = 1 - (rows[1:] * rows[:-1]).sum(1)
        sharpest = changes.max(initial=0) + 0.01
        cuts = np.pad(changes / sharpest, 1)
        # Entry (i, j) is the sharpest cut after edge i, up to edge j.
        inner_cuts = np.maximum.accumulate(np.triu(np.broadcast_to(cuts, (len(cuts), len(cuts))), 1), 1)
        log_lengths = np.log(4 * lengths)
        video_cues = [
            cuts[first],
            cuts[stop],
            inner_cuts[first, stop - 1],
            first == 0,
            stop == len(rows),
            log_lengths,
            log_lengths**2,
        ]
        row_variance = max(0, 1 - np.linalg.norm(weights @ rows) ** 2) + 0.01
        return cls(
            np.c_[edges[first], edges[stop]],
            torch.from_numpy(np.c_[times[first], times[stop]]).to(sentences.device),
            _stacked([*text_cues, *video_cues], sentences.device),
            _stacked([deviation[:, 0], row_variance, sharpest], sentences.device).log(),
        )


@functools.cache
def _runs(row_count: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(row_count + 1, 1)


def _stacked(columns: list, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.stack(np.broadcast_arrays(*columns), -1, dtype=np.float32)).to(device)


class SpanScorer(nn.Module):
    """Gives each span a logit: a weighted sum of its cues and of the map's score there.

    Untrained, it gives the zero-shot score. Two gates shift the weights according to the cues' clarity, so that the
    map's priors, such as where moments usually lie, count only where the rows say little.
    """

    def __init__(self, cells: np.ndarray, clips: int) -> None:
        super().__init__()
        self.cells = nn.Buffer(torch.from_numpy(cells).float(), persistent=False)
        self._clips = clips
        self.weights = nn.Parameter(6 * torch.eye(1 + _CUES)[1])
        self.when_clear = nn.Parameter(torch.zeros(2, 1 + _CUES))
        self.normalise = nn.BatchNorm1d(_CLARITIES, affine=False)
        # One gate starts on the text's cosines, and the other on the rows.
        self.gates = nn.Parameter(torch.tensor([[2.0, 0, 0], [0, 1, 1]]))
        self.gate_biases = nn.Parameter(-torch.ones(2))

    def forward(self, videos: Sequence[SpanCues], cell_scores: torch.Tensor) -> list[torch.Tensor]:
        """Return texts x spans for each video. `cell_scores` has the map's scores for all their texts in turn."""
        clarity = self.normalise(torch.cat([video.clarity for video in videos]))
        weights = self.weights + (clarity @ self.gates.T + self.gate_biases).sigmoid() @ self.when_clear
        counts, logits = [len(video.cues) for video in videos], []
        cell_logs = cell_scores.clamp_min(1e-6).log()
        for video, text_weights, text_logs in zip(videos, weights.split(counts), cell_logs.split(counts), strict=True):
            # A span takes the map's score from the cells that are nearest to it.
            nearness = (-2 * (self._clips * torch.cdist(video.shares, self.cells)) ** 2).clamp_min(-60).softmax(1)
            from_map = text_weights[:, :1] * (text_logs @ nearness.T)
            logits.append(from_map + (video.cues @ text_weights[:, 1:, None])[..., 0])
        return logits


def span_loss(logits: torch.Tensor, overlaps: torch.Tensor) -> torch.Tensor:
    """Return each text's cross-entropy against a choice among the spans that overlap its moment best."""
    return nn.functional.cross_entropy(logits, (20 * overlaps).softmax(1), reduction="none")


def span_scores(spans: np.ndarray, logits: torch.Tensor) -> np.ndarray:
    """Return texts x spans: each span's expected credit, from 0 to 1, if the moment lies where the logits say."""
    chances, spans = logits.softmax(1).cpu().numpy(), spans - spans.min()
    is_likely = chances.max(0) > 0.01 / len(spans)
    overlaps = iou(spans[is_likely, None].astype(np.float32), spans.astype(np.float32))
    return chances[:, is_likely] @ (overlaps - _WRONG_IOU).clip(0) / (1 - _WRONG_IOU)
