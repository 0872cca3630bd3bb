"""Which features a job fills. Options that are left out follow what is stored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from framebank.extractors import registry
from framebank.extractors.base import Checkpoint
from framebank.extractors.cards import RUCMM, RUCMM_FPS
from framebank.extractors.errors import FramebankError, UsageError
from framebank.pipeline.store.spec import PICTURE_RECIPE, FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store


@dataclass(frozen=True)
class Choice:
    label: Label
    checkpoint: Checkpoint


def choose_features(
    store: Store,
    models: Sequence[str],
    sampling: Sampling | None,
    pixels: str | None,
    precision: str | None,
    shots: Path | None,
) -> list[Choice]:
    if sampling is None and any(text.partition("=")[0] == "rucmm" for text in models):
        same = [label.spec.sampling for label in store.labels.values() if label.spec.model == RUCMM[0]]
        sampling = same[0] if len(same) == 1 else Sampling("fps", RUCMM_FPS)
    given: dict[str, Any] = {"sampling": sampling, "pixels": pixels, "shots": True if shots else None}
    given["int8"] = None if precision is None else precision == "int8"
    given = {option: value for option, value in given.items() if value is not None}
    extracted = {name: label for name, label in store.labels.items() if not label.spec.imported}
    stored = {name: label for name, label in extracted.items() if _has_rows(store, name)}

    choices: dict[FeatureSpec, Choice] = {}
    default = [*dict.fromkeys(label.spec.model for label in stored.values())] or [registry.DEFAULT_MODEL]
    for text in registry.expand(models) or default:
        name = text.partition("=")[0]
        if name in extracted:
            own, text = [extracted[name]], text.replace(name, extracted[name].spec.model, 1)
        else:
            own = [label for label in stored.values() if label.spec.model == registry.parse_reference(text).name]
        reference = registry.parse_reference(text)
        options: dict[str, Any] = given | (
            {"sampling": Sampling("segments")} if registry.level_of(reference.name) != "frame" else {}
        )
        if reference.name in registry.registered() and not registry.registered()[reference.name].extracts:
            raise UsageError(f"{reference.name} has only a text side here; `framebank import` takes its rows")
        own = [label for label in own if all(getattr(label.spec, k) == v for k, v in options.items())] or own
        for like in own or [_like_the_rest(store, reference.name, list(stored.values()), options)]:
            follows = bool(own) and reference.local is None
            where = like.hints.get("weights", str(reference)) if follows else str(reference)
            checkpoint = registry.resolve(where)
            if follows and checkpoint.digest != like.spec.weights:
                raise FramebankError(
                    f"{checkpoint.path}: these are not the weights that {like.spec.name} was made with. "
                    f"Name the right ones, or these for a new feature: --model {reference.name}=PATH"
                )
            spec = replace(like.spec, model=reference.name, weights=checkpoint.digest, recipe=PICTURE_RECIPE, **options)
            hints = {"weights": where}
            if spec.shots:
                hints["shots"] = os.path.abspath(shots) if shots else _stored_shots(store, like)
            choices[spec] = Choice(Label(spec, hints), checkpoint)
    return list(choices.values())


def _has_rows(store: Store, name: str) -> bool:
    """A job that was killed in its first video has left rows, but no video."""
    return bool(len(store[name]) or len(store[name].catalogue.unfinished))


def _like_the_rest(store: Store, model: str, stored: list[Label], options: dict[str, Any]) -> Label:
    """A new model follows the stored ones where they agree."""
    spec = FeatureSpec(model, "", Sampling("fps", 1.0))
    for option in {"sampling", "pixels", "shots"} - options.keys():
        values = {getattr(label.spec, option) for label in stored} - {Sampling("segments")}
        if len(values) > 1:
            flag = "--fps, --frames or --keyframes" if option == "sampling" else f"--{option}"
            if option != "shots":
                raise UsageError(f"{store.path}: its features differ in {option}, so give {flag} for {model}")
        elif values:
            spec = replace(spec, **{option: values.pop()})
    return Label(spec, next((label.hints for label in stored if label.spec.shots), {}))


def _stored_shots(store: Store, like: Label) -> str:
    path = like.hints.get("shots", "")
    if not os.path.exists(path):
        raise FramebankError(f"{store.path}: its shots are no longer at {path!r}; name them with --shots")
    return path
