"""The extraction job: embedding videos into a store."""

import functools
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from framebank.arguments import listed
from framebank.errors import FramebankError
from framebank.extractors import registry
from framebank.extractors.base import Extractor
from framebank.extractors.registry import ModelChoice
from framebank.index.scoring.bank import stored_bank
from framebank.index.scoring.window_files import WindowFiles
from framebank.jobs.runners.job import Job
from framebank.jobs.runners.options import RunOptions
from framebank.jobs.runners.report import Forecast, Report, save_report
from framebank.options.definition import takes
from framebank.options.extracting import ExtractOptions
from framebank.pipeline.filters.conditions import parse_where
from framebank.pipeline.planning.coverage import sound_files
from framebank.pipeline.planning.feature_choosing import FeatureOptions, choose_embeddings, labels_to_follow
from framebank.pipeline.planning.planner import NoTable
from framebank.pipeline.planning.source_filter import MetadataFilter
from framebank.pipeline.planning.stored_files import StoredFiles
from framebank.pipeline.planning.text_choosing import TextOptions, choose_text_steps
from framebank.pipeline.queries.encoders import Encoder, has_text_side, vector_dim
from framebank.pipeline.shots.tables import AUTO, ShotList, Shots
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.steps.embedding import Embedding
from framebank.pipeline.steps.shot_finding import ShotFinding
from framebank.pipeline.steps.step import PerShot, Step
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.spec import EMBEDDING, Sampling
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.unfinished_writes import settle
from framebank.spelling import option

log = logging.getLogger("framebank")


@takes(ExtractOptions, Step=Step)
def extract(options: ExtractOptions) -> Report:
    """Store the features of every video in `sources` that `store` lacks.

    With no `sources`, the videos are all those that the store holds, or lists as failed.
    `model` is one name or several.
    `shots` is "auto" to find them, or the path of a table or folder.
    `text` is one or several of "speech", "subtitles" and "screen", whose words are stored.
    `steps` are further things to compute in the same pass. With `text` or `steps` and no `model`, nothing is embedded.
    A removed video is passed over, unless `restore` is set.
    With `replace`, a file that is named with a stored id becomes that video's file.
    A video that cannot be used is recorded in the store and in the report, and raises nothing.
    `FramebankError` means that the job could not run, or not to its end; the same call resumes it.
    docs/extracting.md explains the options.
    """
    shots, has_sources = options.shots, options.sources is not None
    sampling = Sampling.from_options(options.fps, options.frames, options.keyframes)
    shots_place = AUTO if shots == AUTO else os.path.abspath(shots) if shots else None
    feature_options = FeatureOptions(sampling, options.pixels, options.precision, shots_place, has_sources)
    text_options = TextOptions(
        listed(options.text), options.speech_model, options.language, options.subtitle_encoding, options.precision
    )
    run_options = RunOptions.of(options)
    conditions = parse_where(options.where)
    videos: Sources | StoredFiles
    if options.sources is None:
        opened, wanted_ids, passes_where = Store(options.store), None, None
        if not options.dry_run:
            settle(opened)  # so that a removal which was cut short leaves no video to extract
        videos = StoredFiles(
            opened, selected_ids(opened, options.ids, options.where, may_be_empty=True), options.images
        )
        if not videos:
            return _without_any_file(opened, videos, options.dry_run)
    else:
        videos = Sources(options.sources, options.frame_folders, options.images)
        videos.check_manifests()
        videos.takes_sound = True
        wanted_ids = read_ids(options.ids, options.store, videos.all_ids, may_be_empty=True)
        opened = Store(options.store, create=True)
        passes_where = MetadataFilter(conditions, opened, videos) if conditions else None

    embeddings, text_steps = _chosen_steps(opened, options, feature_options, text_options)
    steps = [PerShot(step) if shots and not step.spec.shots else step for step in options.steps]
    shot_paths = {step.spec: step.hints["shots"] for step in embeddings if step.spec.shots}
    shot_paths |= {step.spec: feature_options.required_shots(step.spec) for step in steps if step.spec.shots}
    keeps_shots = not (has_sources or shots)
    shot_lists = {path: _shots_at(path, opened, keeps_shots) for path in set(shot_paths.values())}
    shots_by_step = {spec: shot_lists[path] for spec, path in shot_paths.items()}
    all_steps = [*embeddings, *text_steps, *steps]
    if isinstance(videos, Sources) and any(step.needs_picture() for step in all_steps):
        # A store that has some follows them as it does videos, or a renamed one would pass for deleted.
        videos.takes_sound = not all(step.needs_picture() for step in all_steps) and bool(sound_files(opened))
    replaceable = [step.spec for step in text_steps if step.spec.step == "speech" and not text_options.names_speech]
    job = Job(opened, videos, all_steps, run_options, shots_by_step, wanted_ids, passes_where, keeps_shots, replaceable)
    if options.dry_run:
        from framebank.jobs.extracting.forecast import forecast  # which imports the decoder

        return forecast(job)
    report = job.run()
    report.has_only_words = bool(text_steps) and not (embeddings or any(map(len, opened.features)))
    for table in shot_lists.values():
        if isinstance(table, ShotList):
            table.warn_of_unknown_videos()
    # The driver of a cluster may be too small for the model.
    if options.ray in (None, "local") and (report.extracted or report.found > report.failed):
        # Array jobs end together, and each would compute the same window table for the whole feature.
        _prepare_text_search(opened, embeddings, with_table=report.extracted > 0 and options.part is None)
    if text_steps and report.extracted and options.part is None:
        from framebank.index.words.upkeep import prepare_word_search  # which imports the search library

        prepare_word_search(opened)
    return report


def _chosen_steps(
    store: Store, options: ExtractOptions, feature_options: FeatureOptions, text_options: TextOptions
) -> tuple[list[Embedding], list[Step]]:
    """Return the steps that embed, and those that store words. A job that names none continues all that are stored."""
    choices = [ModelChoice.parse(text) for text in listed(options.model)]
    is_bare = not (choices or text_options.kinds or options.steps)
    text_steps = choose_text_steps(store, text_options, is_bare)
    if choices or (is_bare and (not text_steps or labels_to_follow(store, [EMBEDDING]))):
        return choose_embeddings(store, choices, feature_options), text_steps
    if feature_options.sampling:
        names = f"{option('fps')}, {option('frames')} and {option('keyframes')}"
        log.warning("%s are for models; a step's spec says how it is sampled", names)
    if feature_options.shots and not options.steps:
        log.warning("%s is for models, and this job has none; words have their own times", option("shots"))
    return [], text_steps


def _shots_at(path: str, store: Store, may_be_gone: bool) -> Shots | ShotFinding:
    if path == AUTO:
        return ShotFinding()
    return NoTable() if may_be_gone and not os.path.exists(path) else ShotList(Path(path), store.features)


def _without_any_file(store: Store, videos: StoredFiles, is_dry: bool) -> Report:
    """End a job that has no file to look at, without adding a feature or fetching a model."""
    report = (
        Report("", [], status="dry run", forecast=Forecast(0, 0, 0))
        if is_dry
        else Report(new_run_name(), [], status="done")
    )
    report.remarks.without_file.add(*videos.without_file)
    if not is_dry:
        end_run(store, report.run)
        save_report(store, report)
    return report


class _TemporaryEncoder(Encoder):
    """A text encoder that is dropped after use. It runs on the CPU, since the job may not have been given a GPU."""

    @functools.cached_property
    def loaded(self) -> Extractor:
        import torch

        return registry.load(self.checkpoint, torch.device("cpu"))


def _prepare_text_search(store: Store, embeddings: Sequence[Embedding], with_table: bool) -> None:
    """Store the bank and the window table of each model that has a text side, so that the first search is quick.

    The rows are safe whether or not this works.
    """
    for step in embeddings:
        if has_text_side(step.spec):
            encoder = _TemporaryEncoder(
                step.spec.model, step.spec.weights, step.hints["weights"], step.hints.get("revision")
            )
            try:
                bank = stored_bank(encoder, store.path)
                if with_table:
                    feature = store.with_spec(step.spec).reopened()
                    with suppress(FileNotFoundError):  # another job is compacting
                        if bank.vectors.shape[1] == vector_dim(feature):
                            WindowFiles(feature, vector_dim(feature), bank).complete()
            except FramebankError as error:
                log.warning("the rows are stored, but %s is not ready for texts: %s", step.spec.model, error)
