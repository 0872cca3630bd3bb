"""A moment head as a task of the trainer. An example is a video with all of its sentences."""

from typing import NamedTuple

import numpy as np
import torch

from framebank.heads.datasets.moments import Moment, Span
from framebank.heads.moments.augmentation import Example, highlighted, joined_examples
from framebank.heads.moments.head import MomentHead
from framebank.heads.moments.mmn import contrastive_losses, iou_loss
from framebank.heads.moments.span_scorer import MAX_ROWS, span_loss
from framebank.heads.moments.spans import RANKS, iou, moment_metrics, suppressed
from framebank.heads.moments.text_sides import Mgqp
from framebank.heads.moments.timed_rows import TimedRows
from framebank.heads.training.data import Arrays
from framebank.heads.training.trainer import TrainingTask
from framebank.pipeline.queries.encoders import vector_dim
from framebank.pipeline.store.feature import Feature

# The span scorer has few weights, so it learns from only this many videos of a batch.
_SCORER_VIDEOS = 16


class AnnotatedVideo(NamedTuple):
    """All the moments of one video, with the feature that holds its rows."""

    feature: Feature
    moments: list[Moment]

    @property
    def video_id(self) -> str:
        return self.moments[0].video

    def footage(self) -> TimedRows:
        """Read the video's rows, up to its annotated duration."""
        return TimedRows.of(self.feature[self.video_id], vector_dim(self.feature), self.moments[0].duration)

    @property
    def texts(self) -> list[str]:
        return [moment.text for moment in self.moments]

    def example(self) -> Example:
        return Example(self.footage(), self.texts, [np.array(moment.spans, float) for moment in self.moments])


def by_video(feature: Feature, moments: list[Moment]) -> list[AnnotatedVideo]:
    """Group moments by their video, in the order of the videos' ids."""
    videos: dict[str, list[Moment]] = {}
    for moment in moments:
        videos.setdefault(moment.video, []).append(moment)
    return [AnnotatedVideo(feature, videos[name]) for name in sorted(videos)]


def measured(
    videos: list[AnnotatedVideo], candidates: list[tuple[np.ndarray, np.ndarray]], nms: float, strict: bool = False
) -> dict[str, float]:
    """Return the metrics of each moment's candidate spans and scores, after non-maximum suppression."""
    return moment_metrics(
        _best(candidates, nms), [moment.spans for video in videos for moment in video.moments], strict
    )


def _best(candidates: list[tuple[np.ndarray, np.ndarray]], nms: float) -> list[list[Span]]:
    return [spans[suppressed(spans, scores, nms, max(RANKS))].tolist() for spans, scores in candidates]


class MomentTask(TrainingTask):
    """The training of a moment head, with every training video pooled once beforehand.

    The map learns from the videos as they are. The span scorer learns from those, and from joined crops of them.
    """

    model: MomentHead

    def __init__(
        self, model: MomentHead, training: list[AnnotatedVideo], validation: list[AnnotatedVideo], arrays: Arrays
    ) -> None:
        self.model, self.examples = model, len(training)
        self.speeds = {"query.bert": 0.1, "query.contexts": 1, "contrast_weights": 10, "scorer": 25}
        if isinstance(model.query, Mgqp):
            self.speeds["query"] = model.settings.query_speed
        dim = vector_dim(training[0].feature)
        self._map_rows = arrays.zeros((len(training), model.settings.rows, dim), np.float16)
        coarse_rows = torch.from_numpy(arrays.zeros((len(training), MAX_ROWS, dim), np.float16))
        self._training = []
        for number, video in enumerate(training):
            example = video.example()
            self._map_rows[number] = model.map_rows(example.footage).numpy()
            footage = example.footage.coarsened(MAX_ROWS)
            rows = coarse_rows[number, : len(footage.rows)].copy_(footage.rows)
            self._training.append(example._replace(footage=footage._replace(rows=rows)))
        self._validation = [video.example() for video in validation]
        if model.tower:
            # Encoding all the texts at once fills the tower's cache and the store's text cache.
            texts = [text for video in (*training, *validation) for text in video.texts]
            model.tower.sentences([*texts, *(prompt for text in texts for prompt in model.query.fixed_prompts(text))])
        coarse = [example._replace(footage=example.footage.coarsened(MAX_ROWS)) for example in self._validation]
        self._joined_validation = self._joined(coarse, seed=0) if model.scorer else []
        self.monitor = "score" if self._joined_validation else "mIoU"

    def _joined(self, examples: list[Example], seed: int) -> list[Example]:
        assert self.model.tower
        random = np.random.default_rng(seed)
        return highlighted(joined_examples(examples, random), self.model.tower.sentences, random)

    def loss(self, batch: np.ndarray, epoch: int) -> torch.Tensor:
        model, settings = self.model, self.model.settings
        model.query.begin_epoch(epoch)
        examples = [
            Example(footage._replace(rows=footage.rows.float()), texts, truths)
            for footage, texts, truths in (self._training[number] for number in batch)
        ]
        logits, queries, cells, video_of_text = self._map(torch.from_numpy(self._map_rows[batch]).float(), examples)
        truths = [
            (spans - footage.start) / (footage.end - footage.start)
            for footage, _, by_text in examples
            for spans in by_text
        ]
        first_spans = np.array([spans[0] for spans in truths])
        overlaps = _overlaps(model.video.cells, truths).to(logits.device)
        mutual = torch.from_numpy(iou(first_spans[:, None], first_spans)).float().to(logits.device)
        cosines = torch.einsum("sj,vcj->svc", queries, cells)
        contrastive = contrastive_losses(cosines, video_of_text, overlaps, mutual, settings.positives, settings.margin)
        contrast_weight = settings.contrast * (1 if epoch <= settings.contrast_epochs else 0.01)
        loss = iou_loss(logits, overlaps, settings.low, settings.high) + contrast_weight * torch.add(*contrastive)
        if model.scorer:
            loss = loss + self._scorer_loss(examples, model.cell_scores(logits, queries, cells[video_of_text]).detach())
        return loss

    def _map(self, rows: torch.Tensor, examples: list[Example]) -> tuple[torch.Tensor, ...]:
        """Return what the map gives for the examples, and the position of each text's video."""
        device = self.model.video.mask.device
        video_of_text = torch.repeat_interleave(torch.tensor([len(texts) for _, texts, _ in examples], device=device))
        texts = [text for example in examples for text in example.texts]
        return *self.model(rows.to(device), texts, video_of_text), video_of_text

    def _scorer_loss(self, examples: list[Example], cell_scores: torch.Tensor) -> torch.Tensor:
        """Return the span scorer's loss on a batch and on joined crops of it."""
        model, examples = self.model, examples[:_SCORER_VIDEOS]
        cell_scores = cell_scores[: sum(len(example.texts) for example in examples)]
        # The trainer seeds torch at each step, so a resumed training draws the same crops.
        if joined := self._joined(examples, seed=int(torch.randint(2**62, ()))):
            # Eval mode keeps the joined crops out of the map's batch-norm statistics.
            with torch.no_grad():
                model.eval()
                rows = torch.stack([model.map_rows(example.footage) for example in joined])
                logits, queries, cells, video_of_text = self._map(rows, joined)
                cell_scores = torch.cat([cell_scores, model.cell_scores(logits, queries, cells[video_of_text])])
                model.train()
        examples = [*examples, *joined]
        scored = model.span_logits([(footage, texts) for footage, texts, _ in examples], cell_scores)
        losses = [
            span_loss(logits, _overlaps(spans, example.truths).to(logits.device))
            for example, (spans, logits) in zip(examples, scored, strict=True)
        ]
        return torch.cat(losses).mean()

    def validate(self, model: MomentHead) -> dict[str, float]:
        metrics = _validated(model, self._validation)
        results = {name: metrics[name] for name in ("R@1,IoU=0.3", "R@1,IoU=0.5", "R@1,IoU=0.7", "R@5,IoU=0.5", "mIoU")}
        if self._joined_validation:
            joined = _validated(model, self._joined_validation)["mIoU"]
            results |= {"joined mIoU": joined, "score": (results["mIoU"] + joined) / 2}
        return results


def _validated(model: MomentHead, examples: list[Example]) -> dict[str, float]:
    candidates = model.candidates([(footage, texts) for footage, texts, _ in examples])
    truths = [spans.tolist() for example in examples for spans in example.truths]
    return moment_metrics(_best(candidates, model.settings.nms), truths)


def _overlaps(spans: np.ndarray, truths: list[np.ndarray]) -> torch.Tensor:
    """Return texts x spans: each span's best IoU with a text's true spans."""
    return torch.from_numpy(np.array([iou(spans, true_spans[:, None]).max(0) for true_spans in truths])).float()
