"""Choosing which features an extraction fills. Options that are left out follow what is stored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from framebank.arguments import TEXT_KINDS
from framebank.errors import FramebankError, UsageError
from framebank.extractors import registry
from framebank.extractors.cards import RUCMM, RUCMM_FPS
from framebank.extractors.registry import ModelChoice
from framebank.extractors.weights import hub
from framebank.pipeline.shots.tables import AUTO
from framebank.pipeline.steps.embedding import Embedding
from framebank.pipeline.store.spec import EMBEDDING, PICTURE_RECIPE, FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from framebank.spelling import option


@dataclass(frozen=True)
class FeatureOptions:
    """The options that decide what rows are. None stands for one that the user left out."""

    sampling: Sampling | None = None
    pixels: str | None = None
    precision: str | None = None
    shots: str | None = None
    """`AUTO`, or an absolute path."""
    has_sources: bool = True
    """If not, the job is to bring the store's own videos up to date, which have their shots already."""

    def spec_fields(self) -> dict[str, Any]:
        """Return the fields of a `FeatureSpec` that these options fix."""
        fields = {
            "sampling": self.sampling,
            "pixels": self.pixels,
            "shots": True if self.shots else None,
            "int8": None if self.precision is None else self.precision == "int8",
        }
        return {name: value for name, value in fields.items() if value is not None}

    def required_shots(self, spec: FeatureSpec) -> str:
        if self.shots is None:
            raise UsageError(f"{spec.name} is sampled per shot, so it needs shots")
        return self.shots


def choose_embeddings(store: Store, models: Sequence[ModelChoice], options: FeatureOptions) -> list[Embedding]:
    """Return a step for each feature to fill. With no models, those are all the stored ones."""
    for name in (model.name for model in models if model.name not in registry.registered()):
        if name in TEXT_KINDS:
            raise UsageError(f"{name} is no model, but a kind of words; give {option('text', name)}")
        if name.startswith("hf:openai/whisper"):
            raise UsageError(f"{name} hears speech; give {option('text', 'speech')} and {option('speech_model', name)}")
    if options.sampling is None and any(model.name == "rucmm" for model in models):
        samplings = [label.spec.sampling for label in store.labels.values() if label.spec.model == RUCMM[0]]
        options = replace(options, sampling=samplings[0] if len(samplings) == 1 else Sampling("fps", RUCMM_FPS))
    extracted = {name: label for name, label in store.labels.items() if not label.spec.imported}
    filled = labels_to_follow(store, [EMBEDDING], follows_failures=not options.has_sources)
    default_names = [*dict.fromkeys(label.spec.model for label in filled)] or [registry.DEFAULT_MODEL]

    steps: dict[FeatureSpec, Embedding] = {}
    for choice in registry.expand(models) or map(ModelChoice, default_names):
        if choice.name in extracted:  # a feature's name, and not a model's
            stored = [extracted[choice.name]]
            model = replace(choice, name=stored[0].spec.model)
        else:
            # A stored name needs no checking, and that of an `hf:` folder would not pass without its path.
            model = choice if any(label.spec.model == choice.name for label in filled) else registry.canonical(choice)
            stored = [label for label in filled if label.spec.model == model.name]
        follows_store = bool(stored) and model.path is None
        fields = _fixed_fields(model, options, stored[0].spec if follows_store else None)
        matching = [label for label in stored if all(getattr(label.spec, k) == v for k, v in fields.items())]
        for template in matching or stored or [_like_the_rest(store, model.name, filled, fields)]:
            step = _embedding(store, model, template, follows_store, fields, options)
            steps[step.spec] = step
    return list(steps.values())


def labels_to_follow(store: Store, steps: Sequence[str], follows_failures: bool = True) -> list[Label]:
    """Return the folders of these steps that a job continues if it is not told which.

    With `follows_failures`, a step that has never had rows goes on with the folders in which videos have failed.
    """
    followed = []
    for step in steps:
        names = [
            name for name, label in store.all_labels.items() if label.spec.step == step and not label.spec.imported
        ]
        filled = [name for name in names if _has_rows(store, name)]
        # A store whose videos have all been removed or replaced goes on as it was.
        filled = filled or [name for name in names if _had_rows(store, name)]
        if follows_failures and not filled:
            filled = [name for name in names if len(store[name].catalogue.failures)]
        # Speech is slow, so a job that was killed early has often stored embeddings, and no words yet.
        followed += [store.all_labels[name] for name in filled or (() if step == EMBEDDING else names)]
    return followed


def _fixed_fields(model: ModelChoice, options: FeatureOptions, stored: FeatureSpec | None) -> dict[str, Any]:
    card = registry.registered().get(model.name)
    if card and not card.extracts:
        raise UsageError(f"{model.name} has only a text side here; `framebank import` takes its rows")
    is_segment_model = stored.sampling.kind == "segments" if stored else registry.level_of(model) != "frame"
    return options.spec_fields() | ({"sampling": Sampling("segments")} if is_segment_model else {})


def _embedding(
    store: Store,
    model: ModelChoice,
    template: Label,
    follows_store: bool,
    fields: dict[str, Any],
    options: FeatureOptions,
) -> Embedding:
    """Make the step for a feature like `template`. If it `follows_store`, it must find the stored weights."""
    weights = template.hints.get("weights", str(model)) if follows_store else str(model)
    checkpoint = registry.resolve(weights, template.spec.weights, template.hints.get("revision"))
    if follows_store and checkpoint.digest != template.spec.weights:
        raise FramebankError(
            f"{checkpoint.path}: these are not the weights that {template.spec.name} was made with. "
            f"Name the right ones, or these for a new feature: {option('model', model.name + '=PATH')}"
        )
    spec = replace(template.spec, model=model.name, weights=checkpoint.digest, recipe=PICTURE_RECIPE, **fields)
    hints = {"weights": weights}
    if checkpoint.weights and (revision := hub.revision_of(checkpoint.path)):
        hints["revision"] = revision
    if spec.shots:
        hints["shots"] = options.shots or _stored_shots(store, template, options.has_sources)
    return Embedding(spec, checkpoint, hints, "auto" if options.precision in (None, "int8") else str(options.precision))


def _has_rows(store: Store, name: str) -> bool:
    """Count unfinished rows too, since a job that was killed in its first video has left no whole video."""
    return bool(len(store[name]) or len(store[name].catalogue.unfinished))


def _had_rows(store: Store, name: str) -> bool:
    return bool(store[name].entries["fingerprint"][store[name].catalogue.removals].any())


def _like_the_rest(store: Store, model: str, stored: list[Label], fields: dict[str, Any]) -> Label:
    """Return a template for a new model, which follows the stored ones where they agree."""
    spec = FeatureSpec(model, "", Sampling("fps", 1.0))
    for name in {"sampling", "pixels", "shots"} - fields.keys():
        values = {getattr(label.spec, name) for label in stored} - {Sampling("segments")}
        if len(values) == 1:
            spec = replace(spec, **{name: values.pop()})
        elif values and name != "shots":
            samplings = f"{option('fps')}, {option('frames')} or {option('keyframes')}"
            needed = samplings if name == "sampling" else option(name)
            raise UsageError(f"{store.path}: its features differ in {name}, so give {needed} for {model}")
    return Label(spec, next((label.hints for label in stored if label.spec.shots), {}))


def _stored_shots(store: Store, template: Label, must_exist: bool) -> str:
    path = template.hints.get("shots", "")
    if must_exist and path != AUTO and not os.path.exists(path):
        raise FramebankError(f"{store.path}: its shots are no longer at {path!r}; name them with {option('shots')}")
    return path
