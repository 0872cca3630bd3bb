"""Training MGQP, or one of its ablations or baselines."""

import itertools
import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framebank.errors import FramebankError, UsageError
from framebank.heads.datasets.moments import cleaned, read_moments, stored
from framebank.heads.folder import FORMAT_VERSION, Card, RequiredFeature, TextSide
from framebank.heads.moments.head import MomentHead
from framebank.heads.moments.primitives import CHUNKER
from framebank.heads.moments.settings import MomentSettings
from framebank.heads.moments.spans import best_fixed_span, moment_metrics
from framebank.heads.moments.task import AnnotatedVideo, MomentTask, by_video, measured
from framebank.heads.moments.text_sides import FrozenTextTower
from framebank.heads.training.data import Arrays, held_out
from framebank.heads.training.trainer import Trainer
from framebank.index.search.spaces import FeatureSpace, Host
from framebank.jobs.evaluating.zero_shot import NMS, zero_shot_candidates
from framebank.jobs.training.request import TrainingRequest
from framebank.pipeline.queries.encoders import has_text_side, text_side_of, vector_dim
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.store import Store
from framebank.spelling import option

log = logging.getLogger("framebank")


class MomentTraining:
    """One training of a moment head. Making it reads the annotations and splits them."""

    def __init__(self, request: TrainingRequest) -> None:
        self._request = request
        self._repairs = Counter[str]()
        self._missing_video_count = 0
        self._settings: MomentSettings = request.chosen_settings(MomentSettings)
        self.card = request.init.model_copy(update={"report": {}}, deep=True) if request.init else self._new_card()
        self.card.format_version, self.card.settings = FORMAT_VERSION, self._settings.model_dump()
        self._training, self._validation = self._read_and_split()
        durations = [video.moments[0].duration or 0 for video in self._training]
        usual_seconds, long_seconds = np.percentile(durations, [50, 95]).tolist()
        self.card.facts |= {"usual_seconds": usual_seconds, "long_seconds": long_seconds}

    def data(self) -> object:
        """Return a digest of each video's moments and rows."""
        videos = (*self._training, *self._validation)
        return [digest(repr(video.moments), video.feature.rows_digest([video.video_id])) for video in videos]

    def run(self) -> tuple[torch.nn.Module, dict[str, Any]]:
        """Train the head, and return it with a report that compares it with the baselines."""
        request = self._request
        head = MomentHead(self.card, request.training[0][0])
        request.prepare_model(head)
        task = MomentTask(head, self._training, self._validation, Arrays(request.out))
        best = Trainer(task, self._settings, request.out).fit()
        epochs = {"best_epoch": best.pop("epoch"), "epochs": best.pop("epochs_run")}
        best = {name: value for name, value in best.items() if "IoU" in name and name != "joined mIoU"}
        results = {"head": best}
        for baseline, metrics in self._baselines(head).items():
            results[baseline] = {name: metrics[name] for name in best}
        counts = {"videos": len(self._training), "queries": sum(len(video.moments) for video in self._training)}
        counts |= {"missing_videos": self._missing_video_count, "validation_videos": len(self._validation)}
        return head, counts | epochs | {"repairs": dict(self._repairs), "validation": results}

    def _read_and_split(self) -> tuple[list[AnnotatedVideo], list[AnnotatedVideo]]:
        """Return the training videos and the validation videos. No video is in both."""
        request = self._request
        videos = []
        for store, path in request.training:
            videos += self._read(store, path, "training", request.ids_in(store, store.features))
        if request.validation:
            validation = self._read(*request.validation[0], "validation", None)
        else:
            held_out_ids = held_out((video.video_id for video in videos), self._settings.validation_share)
            validation = [video for video in videos if video.video_id in held_out_ids]
        validation_keys = {(video.feature.folder, video.video_id) for video in validation}
        training = [video for video in videos if (video.feature.folder, video.video_id) not in validation_keys]
        if len(training) < 2:
            raise FramebankError(f"{request.validation[0][1]}: leaves fewer than two other videos to train on")
        return training, validation

    def _new_card(self) -> Card:
        """Describe a head that is not fine-tuned from another."""
        request, settings = self._request, self._settings
        if len(request.models) > 1 or request.texts:
            raise UsageError(f"mgqp takes one {option('model')}, and that model's own text side")
        model_name = next(iter(request.models), None)
        feature = request.training[0][0].feature(model_name, has_text_side)
        texts = []
        word_width = None
        if settings.variant != "mmn":
            encoder = text_side_of(feature, model_name)
            texts = [TextSide.of(encoder, vector_dim(feature))]
            if settings.contexts and settings.variant != "mmn-feature":
                word_width = FrozenTextTower(encoder, None).word_width
                if word_width is None:
                    log.warning("%s does not expose its word vectors, so no context is learned", encoder.model)
                    settings.contexts = 0
        facts = {"chunker": CHUNKER, "word_width": word_width or 1}
        return Card(kind="mgqp", settings={}, features=[RequiredFeature.of(feature)], texts=texts, facts=facts)

    def _read(self, store: Store, path: Path, subset: str, ids: set[str] | None) -> list[AnnotatedVideo]:
        """Read a file's moments, repair them, and group those of stored videos by video."""
        [feature] = self._request.features_in(store, self.card.features)
        moments, missing = stored(read_moments(path, subset), feature, ids)
        if not moments:
            raise FramebankError(f"{path}: {feature.folder} has none of its videos; it lacks {some_of(missing)}")
        if missing:
            log.warning("%s: %s lacks %s. Their moments are left out", path, feature.folder, some_of(missing))
        moments, repairs = cleaned(path, moments)
        self._missing_video_count += len(missing)
        self._repairs.update(repairs)
        return by_video(feature, moments)

    def _baselines(self, head: MomentHead) -> dict[str, dict[str, float]]:
        """Measure the untrained baselines on the validation videos, and note the best fixed span in the card."""
        training_moments = [moment for video in self._training for moment in video.moments]
        validation_moments = [moment for video in self._validation for moment in video.moments]
        start_share, end_share = best_fixed_span(
            [moment.spans[0] for moment in training_moments], [moment.duration or 1 for moment in training_moments]
        )
        self.card.facts["fixed_span"] = [start_share, end_share]
        fixed_predictions = [
            [(start_share * (moment.duration or 0), end_share * (moment.duration or 0))]
            for moment in validation_moments
        ]
        results = {
            "best fixed span": moment_metrics(fixed_predictions, [moment.spans for moment in validation_moments])
        }
        if head.tower:
            candidates = []
            for feature, videos in itertools.groupby(self._validation, lambda video: video.feature):
                space = FeatureSpace(feature, None, Host())
                space.encoder = self.card.texts[0].encoder(self._request.training[0][0])
                candidates += zero_shot_candidates(space, list(videos))
            results["zero-shot"] = measured(self._validation, candidates, NMS)
        return results
