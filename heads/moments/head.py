"""A moment head, which joins a video side and a text side, and ranks the spans of a video of any length."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from framebank.errors import FramebankError
from framebank.heads.folder import Card, load_weights, read_card
from framebank.heads.moments.mmn import VideoSide, resampled
from framebank.heads.moments.primitives import CHUNKER
from framebank.heads.moments.settings import MomentSettings
from framebank.heads.moments.span_scorer import MAX_ROWS, SpanCues, SpanScorer, span_scores
from framebank.heads.moments.text_sides import FrozenTextTower, query_side
from framebank.heads.moments.timed_rows import TimedRows
from framebank.pipeline.store.store import Store

_CELLS_AT_ONCE = 1 << 14
# Each window of a long video keeps this many candidates for a text.
_SPANS_PER_WINDOW = 256


class _WindowWithTexts(NamedTuple):
    """A video, or one window of a long one, with the texts to locate in it."""

    footage: TimedRows
    texts: Sequence[str]
    first_query: int
    """The position of its first text among the texts of all the videos."""
    is_of_long_video: bool


class MomentHead(nn.Module):
    """Scores the spans of a video as the moment that a sentence describes.

    MMN's map cuts a video into a fixed number of equal clips, and scores cells, which are runs of those clips. The span
    scorer, if there is one, weighs the cells' scores against zero-shot cues, for every run of rows.
    """

    def __init__(self, card: Card, store: Store) -> None:
        super().__init__()
        self.settings = MomentSettings(**card.settings)
        self._facts = card.facts
        dim = card.features[0].dim
        self.tower = FrozenTextTower(card.texts[0].encoder(store), store.path) if card.texts else None
        self.video = VideoSide(dim, self.settings)
        self.query = query_side(dim, self.settings, self.tower, card.facts["word_width"])
        if self.settings.similarity and self.tower:
            self.contrasts = nn.Buffer(_contrast_filters(self.video.cells, self.settings.rows), persistent=False)
            self.contrast_weights = nn.Parameter(torch.zeros(len(self.contrasts)))
        has_scorer = self.settings.zero_shot and self.tower
        self.scorer = SpanScorer(self.video.cells, self.settings.clips) if has_scorer else None

    def map_rows(self, footage: TimedRows) -> torch.Tensor:
        """Pool footage into the fixed number of rows that the map takes."""
        count = self.settings.rows
        return footage.pooled(count) if self.settings.own_times else resampled(footage.evenly().rows, count)

    def forward(
        self, rows: torch.Tensor, texts: Sequence[str], video_of_text: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return each text's IoU logits in its video, and the contrastive embeddings of the texts and of all cells.

        `rows` is videos x rows x dim, and `video_of_text` has the position of each text's video in it.
        """
        video_means = F.normalize(rows.mean(1))[video_of_text]
        sentences = self.tower.sentences(texts).to(rows.device) if self.tower else video_means
        cells, queries = self.video(rows), self.query(texts, sentences, video_means)
        logits = 10 * torch.einsum("sj,scj->sc", queries[:, 0], cells[video_of_text, :, 0])
        if hasattr(self, "contrasts"):
            cosines = torch.einsum("sd,spd->sp", sentences, rows[video_of_text])
            centred = (cosines - cosines.mean(1, keepdim=True)) / (cosines.std(1, correction=0, keepdim=True) + 0.005)
            logits = logits + torch.einsum("sp,kcp,k->sc", centred, self.contrasts, self.contrast_weights)
        return logits, queries[:, 1], cells[:, :, 1]

    def cell_scores(self, logits: torch.Tensor, queries: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
        """Return MMN's score for each text and cell. `cells` has, for each text, the cells of that text's video."""
        agreement = (torch.einsum("sj,scj->sc", queries, cells) + 1).clamp_min(0) / 2
        return logits.sigmoid() * agreement**self.settings.gamma

    def span_logits(
        self, videos: Sequence[tuple[TimedRows, Sequence[str]]], cell_scores: torch.Tensor
    ) -> list[tuple[np.ndarray, torch.Tensor]]:
        """Return each coarsened video's spans in seconds, with the span scorer's logits for each of its texts."""
        assert self.tower
        assert self.scorer
        cues = [SpanCues.of(footage, self.tower.sentences(texts).to(cell_scores.device)) for footage, texts in videos]
        return list(zip((video.spans for video in cues), self.scorer(cues, cell_scores), strict=True))

    @torch.no_grad()
    def candidates(self, videos: Sequence[tuple[TimedRows, Sequence[str]]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return spans in seconds and their scores, for each text of each video in turn.

        A video more than twice as long as nearly all that the head was trained on is taken in windows.
        """
        queries: list[tuple[TimedRows, str]] = []
        windows: list[_WindowWithTexts] = []
        for footage, texts in videos:
            timed = footage if self.settings.own_times else footage.evenly()
            is_long = timed.end - timed.start > 2 * self._facts["long_seconds"]
            video_windows = timed.windows(self._facts["usual_seconds"]) if is_long else [timed]
            windows += [_WindowWithTexts(window, texts, len(queries), is_long) for window in video_windows]
            queries += [(timed, text) for text in texts]

        scored_by_query: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in queries]
        batch_size = max(1, _CELLS_AT_ONCE // self.video.mask.numel())
        for first in range(0, len(windows), batch_size):
            batch = windows[first : first + batch_size]
            for window, (spans, scores_by_text) in zip(batch, self._score_windows(batch), strict=True):
                for query_number, scores in enumerate(scores_by_text, window.first_query):
                    is_thinned = window.is_of_long_video and self.scorer
                    kept = np.argsort(-scores, kind="stable")[:_SPANS_PER_WINDOW] if is_thinned else slice(None)
                    scored_by_query[query_number].append((spans[kept], scores[kept]))
        return [
            scored[0] if len(scored) == 1 else self._merge_windows(scored, footage, text)
            for scored, (footage, text) in zip(scored_by_query, queries, strict=True)
        ]

    def _score_windows(self, windows: list[_WindowWithTexts]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each window's spans in seconds, and their scores for each of its texts."""
        device = self.video.mask.device
        rows = torch.stack([self.map_rows(window.footage) for window in windows]).to(device)
        texts = [text for window in windows for text in window.texts]
        counts = [len(window.texts) for window in windows]
        video_of_text = torch.repeat_interleave(torch.tensor(counts, device=device))
        logits, queries, cells = self(rows, texts, video_of_text)
        scores = self.cell_scores(logits, queries, cells[video_of_text])
        if self.scorer:
            videos = [(window.footage.coarsened(MAX_ROWS), window.texts) for window in windows]
            return [(spans, span_scores(spans, logits)) for spans, logits in self.span_logits(videos, scores)]
        return [
            (footage.start + self.video.cells * (footage.end - footage.start), window_scores.numpy())
            for (footage, *_), window_scores in zip(windows, scores.cpu().split(counts), strict=True)
        ]

    def _merge_windows(
        self, windows: list[tuple[np.ndarray, np.ndarray]], footage: TimedRows, text: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Join the candidates of a long video's windows, weighting each window by its zero-shot similarity.

        Every training video held its moment, so the head finds one in each window and cannot choose among them.
        """
        spans, scores = (np.stack(side) for side in zip(*windows, strict=True))
        if self.tower:
            cosines = (F.normalize(footage.rows) @ self.tower.sentences([text])[0]).numpy()
            rows = np.interp(spans, footage.edges, np.arange(len(cosines) + 1)).round().astype(int)
            prominence = _prominence(cosines, rows[..., 0], rows[..., 1]).max(1, keepdims=True)
            scores = scores * np.exp(prominence - prominence.max())
        return spans.reshape(-1, 2), scores.ravel()


def _contrast_filters(cells: np.ndarray, rows: int) -> torch.Tensor:
    """Return filters over the rows, as 4 x cells x rows, that measure how a cell stands out.

    They take the mean inside the cell, that mean times the root of its length, and the steps at its two edges.
    """
    first, stop = (torch.from_numpy(cells).float() * rows).round().T[..., None]
    row_numbers, edge_rows = torch.arange(rows), max(1, rows // 10)

    def mean(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        return F.normalize(((row_numbers >= low) & (row_numbers < high)).float(), p=1)

    inside = mean(first, stop)
    rise = mean(first, torch.minimum(first + edge_rows, stop)) - mean(first - edge_rows, first)
    fall = mean(torch.maximum(stop - edge_rows, first), stop) - mean(stop, stop + edge_rows)
    return torch.stack([inside, inside * ((stop - first) / rows).sqrt(), rise, fall])


def load_moment_head(folder: Path, store: Store) -> tuple[Card, MomentHead]:
    """Load a trained moment head, in eval mode, with its card."""
    card = read_card(folder, "mgqp")
    if card.facts["chunker"] != CHUNKER:
        raise FramebankError(f"{folder}: was trained with the parser {card.facts['chunker']}, and this is {CHUNKER}")
    head = MomentHead(card, store)
    load_weights(folder, card, head)
    return card, head.eval()


def _prominence(cosines: np.ndarray, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Score how far ranges of rows stand out, in standard deviations. It peaks where a range covers a plateau.

    The score is the range's sum above the video's median, divided by the root of its length.
    """
    sums = np.append(0, np.cumsum(cosines - np.median(cosines), dtype=float))
    return (sums[stop] - sums[first]) / np.sqrt(np.maximum(stop - first, 1)) / (cosines.std() + 1e-6)
