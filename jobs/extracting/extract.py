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
from framebank.jobs.runners.report import Report
from framebank.options.definition import takes
from framebank.options.extracting import ExtractOptions
from framebank.pipeline.filters.conditions import parse_where
from framebank.pipeline.planning.feature_choosing import FeatureOptions, choose_embeddings
from framebank.pipeline.planning.source_filter import MetadataFilter
from framebank.pipeline.queries.encoders import Encoder, has_text_side, vector_dim
from framebank.pipeline.shots.tables import AUTO, ShotList, Shots
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.steps.embedding import Embedding
from framebank.pipeline.steps.shot_finding import ShotFinding
from framebank.pipeline.steps.step import PerShot, Step
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.store.store import Store

log = logging.getLogger("framebank")


@takes(ExtractOptions, Step=Step)
def extract(options: ExtractOptions) -> Report:
    """Store the features of every video in `sources` that `store` lacks.

    `model` is one name or several.
    `shots` is "auto" to find them, or the path of a table or folder.
    `steps` are further things to compute in the same pass; with steps and no `model`, nothing is embedded.
    A removed video is passed over, unless `restore` is set.
    A video that cannot be used is recorded in the store and in the report, and raises nothing.
    `FramebankError` means that the job could not run, or not to its end; the same call resumes it.
    docs/extracting.md explains the options.
    """
    shots = options.shots
    sampling = Sampling.from_options(options.fps, options.frames, options.keyframes)
    shots_place = AUTO if shots == AUTO else os.path.abspath(shots) if shots else None
    feature_options = FeatureOptions(sampling, options.pixels, options.precision, shots_place)
    run_options = RunOptions.of(options)
    conditions = parse_where(options.where)
    videos = Sources(options.sources, options.frame_folders, options.images)
    videos.check_manifests()
    wanted_ids = read_ids(options.ids, options.store, videos.all_ids)

    opened = Store(options.store, create=True)
    passes_where = MetadataFilter(conditions, opened, videos) if conditions else None
    choices = [ModelChoice.parse(text) for text in listed(options.model)]
    embeddings = choose_embeddings(opened, choices, feature_options) if choices or not options.steps else []
    if sampling and not embeddings:
        log.warning("fps=, frames= and keyframes= are for models; a step's spec says how it is sampled")
    steps = [PerShot(step) if shots and not step.spec.shots else step for step in options.steps]
    shot_paths = {step.spec: step.hints["shots"] for step in embeddings if step.spec.shots}
    shot_paths |= {step.spec: feature_options.required_shots(step.spec) for step in steps if step.spec.shots}
    shot_lists: dict[str, Shots | ShotFinding] = {
        path: ShotFinding() if path == AUTO else ShotList(Path(path), opened.features)
        for path in set(shot_paths.values())
    }
    shots_by_step = {spec: shot_lists[path] for spec, path in shot_paths.items()}
    job = Job(opened, videos, [*embeddings, *steps], run_options, shots_by_step, wanted_ids, passes_where)
    if options.dry_run:
        from framebank.jobs.extracting.forecast import forecast  # which imports the decoder

        return forecast(job)
    report = job.run()
    for table in shot_lists.values():
        if isinstance(table, ShotList):
            table.warn_of_unknown_videos()
    # The driver of a cluster may be too small for the model.
    if options.ray in (None, "local") and report.found > report.failed:
        # Array jobs end together, and each would compute the same window table for the whole feature.
        _prepare_text_search(opened, embeddings, with_table=report.extracted > 0 and options.part is None)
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
