"""The training job: from stores and annotations to a head in a folder."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any, Protocol, cast

import torch

from framebank.arguments import listed
from framebank.errors import UsageError
from framebank.heads.folder import Card, read_card, write_head
from framebank.jobs.training.moments import MomentTraining
from framebank.jobs.training.out_folder import HEAD, claim, release
from framebank.jobs.training.request import TrainingRequest
from framebank.jobs.training.retrieval import RetrievalTraining
from framebank.options.definition import takes
from framebank.options.training import TrainOptions
from framebank.pipeline.outputs import check_output
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.store import Store
from framebank.results import TrainingReport
from framebank.spelling import option
from framebank.system.devices import default_device, on_device


class Training(Protocol):
    """One training of one kind of head, whose annotations have been read and split."""

    card: Card

    def data(self) -> object:
        """Return digests of all that the result depends on, besides the card."""

    def run(self) -> tuple[torch.nn.Module, dict[str, Any]]:
        """Train the head, and return it with its report."""


@takes(TrainOptions)
def train(options: TrainOptions) -> TrainingReport:
    """Train a head of a `kind` on pairs of stores and annotation files, and return its report.

    One store may serve all the files. `captions` names a column of each store's metadata, in place of the files.
    The same call resumes a training that was killed, and does nothing after one that finished.
    `settings` are named as in a preset; docs/training.md lists them.
    """
    kind, init, validation, validation_store = options.kind, options.init, options.validation, options.validation_store
    began, folder = time.monotonic(), Path(options.out)
    check_output(options.out, HEAD, inputs=[init])
    store_names, annotation_files = listed(options.store), listed(options.annotations)
    if bool(annotation_files) == bool(options.captions) or (options.captions and kind == "mgqp"):
        raise UsageError(f"give {option('annotations')}, or for laff and teachclip {option('captions')} COLUMN instead")
    if not store_names or (annotation_files and len(store_names) not in (1, len(annotation_files))):
        raise UsageError(f"give a {option('store')} for each {option('annotations')}, or one for all")
    if init and (options.model or options.text):
        raise UsageError(
            f"{option('init')} brings its own features and texts; leave out {option('model')} and {option('text')}"
        )
    if validation_store and not validation:
        raise UsageError(f"{option('validation_store')} needs {option('validation')}")
    stores = {name: Store(name) for name in {*store_names, *listed(validation_store)}}
    annotation_files = annotation_files or store_names  # which hold the captions
    if len(store_names) == 1:
        store_names = store_names * len(annotation_files)
    training_sets = [(stores[name], Path(file)) for name, file in zip(store_names, annotation_files, strict=True)]
    validation_sets = [(stores[listed(validation_store or store_names)[0]], Path(validation))] if validation else []
    with on_device(options.device):
        request = TrainingRequest(
            kind=kind,
            training=training_sets,
            validation=validation_sets,
            out=folder,
            init=read_card(Path(init), kind) if init else None,
            init_folder=Path(init) if init else None,
            models=listed(options.model),
            texts=listed(options.text),
            ids=read_ids(options.ids, *stores.values()),
            where=options.where,
            captions=options.captions,
            preset=options.preset,
            settings=dict(options.settings or {}) | options.named_settings,
            device=default_device(),
        )
        return _trained(request, options.overwrite, began)


def _trained(request: TrainingRequest, overwrite: bool, began: float) -> TrainingReport:
    """Train the head or resume its training, unless the folder has it already."""
    training: Training = MomentTraining(request) if request.kind == "mgqp" else RetrievalTraining(request)
    card, folder = training.card, request.out
    inputs = [card.model_dump(mode="json"), request.init and request.init.digest, training.data()]
    card.training = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    if claim(folder, card.training, overwrite):
        return cast(TrainingReport, read_card(folder).report)
    torch.manual_seed(card.settings["seed"])
    head, report = training.run()
    card.report = report | {"seconds": round(time.monotonic() - began, 1)}
    write_head(folder, card, head)
    release(folder)
    return cast(TrainingReport, card.report)
