"""Training LAFF or TeachCLIP."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from framebank.errors import FramebankError, UsageError
from framebank.extractors import registry
from framebank.extractors.weights.state import read_state
from framebank.heads.datasets.captions import read_captions, stored_captions
from framebank.heads.folder import FORMAT_VERSION, Card, RequiredFeature, TextSide
from framebank.heads.retrieval.head_by_kind import new_head
from framebank.heads.retrieval.laff import Laff, LaffSettings, twins_of
from framebank.heads.retrieval.pairs import WHOLE, CaptionSet, Pairs, captioned_blocks, positions_of
from framebank.heads.retrieval.tasks import LaffTask, StudentTask, TeacherTask
from framebank.heads.retrieval.teachclip import TeachClipSettings, Temporal, XClipTeacher
from framebank.heads.training.data import Arrays, held_out
from framebank.heads.training.trainer import Trainer
from framebank.index.scoring.rule import row_scores
from framebank.index.search.head_rows import is_long
from framebank.jobs.training.out_folder import TEACHER
from framebank.jobs.training.request import TrainingRequest
from framebank.jobs.training.retrieval_validation import Validation
from framebank.pipeline.queries.encoders import Encoder, has_text_side, text_side_of, vector_dim
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.store import Store
from framebank.spelling import option

log = logging.getLogger("framebank")

_SECONDS_AROUND_A_HIT = 4


class _CaptionFile(NamedTuple):
    """The captions of one annotation file, with the videos that they belong to."""

    caption_set: CaptionSet
    video_of: dict[str, str]
    """The video of each captioned id, which may be a shot's."""

    def video_keys(self) -> set[tuple[StorePath, str]]:
        """Return the videos, each with its feature's folder, since two stores may use the same id."""
        return {(self.caption_set.folder, video) for video in self.video_of.values()}


class RetrievalTraining:
    """One training of a retrieval head. Making it reads the captions and splits them."""

    def __init__(self, request: TrainingRequest) -> None:
        self._request = request
        self._missing_video_count = 0
        self._settings = request.chosen_settings(LaffSettings if request.kind == "laff" else TeachClipSettings)
        required_features, texts = (
            (request.init.features, request.init.texts) if request.init else self._choose_inputs()
        )
        self.card = Card(kind=request.kind, settings={}, features=required_features, texts=texts)  # type: ignore[arg-type]
        if request.kind == "laff" and self._settings.start != "random" and not twins_of(self.card):
            log.info("no feature has its own text side, so the head starts from random weights")
            self._settings = LaffSettings.chosen({}, "published", request.settings | {"start": "random"})
        self.card.format_version, self.card.settings = FORMAT_VERSION, self._settings.model_dump()
        self._encoders = [(side.encoder(request.training[0][0]), side.dim) for side in texts]
        self._training, self._validation = self._read_and_split()

    def data(self) -> object:
        """Return digests of each set's captions and of the rows that they describe."""
        return [
            [
                digest(repr(caption_set.captions)),
                *(feature.rows_digest(caption_set.ids) for feature in caption_set.features),
            ]
            for caption_set in (*self._training, *self._validation)
        ]

    def run(self) -> tuple[torch.nn.Module, dict[str, Any]]:
        """Train the head, and return it with a report that compares it with zero-shot search."""
        request, head = self._request, new_head(self.card)
        arrays = Arrays(request.out)
        training, validation = (
            Pairs(self._with_extents(sets), head.inputs, self._encoders, arrays, request.device)
            for sets in (self._training, self._validation)
        )
        measures = Validation(self._validation, validation, [encoder for encoder, _ in self._encoders])
        task: LaffTask | StudentTask
        if isinstance(head, Laff):
            request.prepare_model(head)
            task = LaffTask(head, training, measures.of_head)
            if not request.init:
                task.fit_start()
        else:
            task = StudentTask(head, training, measures.of_head)
            self._start_from_clip(task.model.temporal)
            request.prepare_model(head)
            if "xclip" in self._settings.teachers:
                task.teacher = self._train_teacher(training, validation)
        best = Trainer(task, self._settings, request.out).fit()
        epochs = {"best_epoch": best.pop("epoch"), "epochs": best.pop("epochs_run")}
        best.pop("loss", None)
        counts = {
            "videos": training.video_count,
            "captions": len(training),
            "missing_videos": self._missing_video_count,
        }
        counts |= {"validation_videos": validation.video_count, "validation_captions": len(validation)}
        report = counts | epochs | {"validation": {"head": best} | measures.zero_shot(self.card)}
        if isinstance(task, LaffTask):
            report["importance"] = self._importance(task, validation)
        return head, report

    def _with_extents(self, sets: list[CaptionSet]) -> list[CaptionSet]:
        """Give the captions of long videos their extents, by the first feature that has a text side, if one has."""
        for feature_index, text_index in twins_of(self.card):
            return [
                _extents_by_search(caption_set, feature_index, self._encoders[text_index][0]) for caption_set in sets
            ]
        return sets

    def _read_and_split(self) -> tuple[list[CaptionSet], list[CaptionSet]]:
        """Return the training captions and the validation captions. No video has captions in both."""
        request = self._request
        files = [self._read(store, path, is_training=True) for store, path in request.training]
        if request.validation:
            validation_file = self._read(*request.validation[0], is_training=False)
            validation_keys = validation_file.video_keys()
            validation = [validation_file.caption_set]
        else:
            videos = (video for file in files for video in file.video_of.values())
            held_out_ids = held_out(videos, self._settings.validation_share)
            validation_keys = {(file.caption_set.folder, video) for file in files for video in held_out_ids}
            validation = _captions_of(files, validation_keys)
        all_keys = {key for file in files for key in file.video_keys()}
        training = _captions_of(files, all_keys - validation_keys)
        if sum(len(caption_set.ids) for caption_set in training) < 2:
            raise FramebankError(f"{request.validation[0][1]}: leaves fewer than two other videos to train on")
        return training, validation

    def _importance(self, task: LaffTask, validation: Pairs) -> dict[str, dict[str, float]]:
        """Return how much the trained head relies on each video feature and each text encoder, by name."""
        video_names = [required.spec.name for required in self.card.features]
        text_names = [f"text: {side.model}" for side in self.card.texts]
        importance = {}
        for names, measures in zip((video_names, text_names), task.importance(validation), strict=True):
            for position, name in enumerate(names):
                importance[name] = {measure: round(values[position], 4) for measure, values in measures.items()}
        return importance

    def _choose_inputs(self) -> tuple[list[RequiredFeature], list[TextSide]]:
        """Choose the video features and the text encoders of a head that is not fine-tuned from another."""
        request, store = self._request, self._request.training[0][0]
        model_names: list[str | None] = [*request.models]
        if request.kind == "teachclip":
            if len(model_names) > 1 or request.texts:
                raise UsageError(f"teachclip takes one {option('model')}, and that model's own text side")
            features = [store.feature(next(iter(model_names), None), has_text_side)]
            text_side_of(features[0])
        else:
            features = [store.feature(name) for name in model_names] or [
                feature for feature in store.features if len(feature)
            ]
        if not features:
            raise FramebankError(f"{store.path}: holds no videos yet")
        if len({feature.spec.shots for feature in features}) > 1:
            raise UsageError(f"{store.path}: only some of its features have shots; choose with {option('model')}")
        text_sides = {}
        for feature, name in zip(features, model_names or [None] * len(features), strict=True):
            if has_text_side(feature.spec):
                text_sides[feature.spec.model] = TextSide.of(Encoder.of(feature, name), vector_dim(feature))
        if request.texts:
            texts = [text_sides.get(name) or _text_side(name) for name in request.texts]
        else:
            texts = list(text_sides.values()) or [_text_side(registry.DEFAULT_MODEL)]
        return [RequiredFeature.of(feature) for feature in features], texts

    def _read(self, store: Store, path: Path, is_training: bool) -> _CaptionFile:
        """Read a file's captions, and keep those whose video or shot is in every feature."""
        request = self._request
        features = request.features_in(store, self.card.features)
        ids = request.ids_in(store, features) if is_training else None
        if is_training and request.captions:
            captions = stored_captions(store, request.captions, features, ids)
        else:
            captions = read_captions(path, ids)
        captioned_ids = {caption.video for caption in captions}
        stored_by_feature = [feature.videos_of(captioned_ids) for feature in features]
        video_of = {
            name: video
            for name, video in stored_by_feature[0].items()
            if all(name in stored for stored in stored_by_feature)
        }
        if not video_of:
            raise FramebankError(
                f"{path}: {store.path} has none of its videos in every feature, {some_of(captioned_ids)}"
            )
        if missing := captioned_ids - video_of.keys():
            log.warning("%s: %s lacks %s. Their captions are left out", path, store.path, some_of(missing))
            self._missing_video_count += len(missing)
        kept = [caption for caption in captions if caption.video in video_of]
        return _CaptionFile(CaptionSet(features, kept), video_of)

    def _start_from_clip(self, temporal: Temporal) -> None:
        """Copy CLIP's text transformer into the temporal one, if the settings ask for that."""
        if self._settings.start == "clip":
            try:
                temporal.start_from(read_state(self._encoders[0][0].checkpoint.weights))
            except (KeyError, RuntimeError) as error:
                raise UsageError("start=clip needs a CLIP whose text tower is as wide as its rows") from error

    def _train_teacher(self, training: Pairs, validation: Pairs) -> XClipTeacher:
        """Train the X-CLIP teacher, whose state for resuming is kept in the folder `TEACHER`."""
        teacher = XClipTeacher(self.card.features[0].dim, self._settings)
        self._start_from_clip(teacher.temporal)
        log.info("training the teacher")
        task = TeacherTask(teacher.to(self._request.device), training, validation)
        Trainer(task, self._settings, self._request.out / TEACHER).fit()
        log.info("training the student")
        return teacher


def _text_side(reference: str) -> TextSide:
    """Describe a text encoder that belongs to no stored feature. It encodes one text to learn its width."""
    parsed = registry.canonical(registry.ModelChoice.parse(reference))
    encoder = Encoder(parsed.name, "", str(parsed))
    return TextSide.of(encoder, encoder.encode_texts(["a"]).shape[1])


def _captions_of(files: list[_CaptionFile], video_keys: set[tuple[StorePath, str]]) -> list[CaptionSet]:
    """Return each file's captions of these videos, and leave out a file that has none."""
    caption_sets = []
    for caption_set, video_of in files:
        captions = [
            caption for caption in caption_set.captions if (caption_set.folder, video_of[caption.video]) in video_keys
        ]
        if captions:
            caption_sets.append(caption_set._replace(captions=captions))
    return caption_sets


def _extents_by_search(caption_set: CaptionSet, feature_index: int, encoder: Encoder) -> CaptionSet:
    """Give each caption of a long video or shot an extent: the seconds around its best row by zero-shot search."""
    captions, numbers_by_id = caption_set.captions, defaultdict(list)
    for number, caption in enumerate(captions):
        numbers_by_id[caption.video].append(number)
    extents = [WHOLE] * len(captions)
    for block in captioned_blocks(caption_set.features[feature_index], caption_set.ids):
        long_block = block.take(np.flatnonzero(is_long(block)))
        texts = [captions[number].text for name in long_block.ids for number in numbers_by_id[name]]
        if not texts:
            continue
        vector_of = dict(zip(texts, encoder.encode_texts(texts, caption_set.folder.parent), strict=True))
        for name, _, rows in long_block:
            numbers, positions = numbers_by_id[name], positions_of(rows)
            seconds = np.nan_to_num(rows.end[-1] - rows.start[0], nan=len(positions))
            queries = np.stack([vector_of[captions[number].text] for number in numbers])
            best_rows = row_scores(Block.of([(name, name, rows)]), queries).argmax(1)
            for number, hit in zip(numbers, positions[best_rows].tolist(), strict=True):
                extents[number] = hit - _SECONDS_AROUND_A_HIT / seconds, hit + _SECONDS_AROUND_A_HIT / seconds
    return caption_set._replace(extents=extents)
