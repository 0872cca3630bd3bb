"""Choosing the steps that store a video's words. Options that are left out follow what is stored."""

import logging
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from framebank.arguments import TEXT_KINDS
from framebank.errors import UsageError
from framebank.pipeline.planning.feature_choosing import labels_to_follow
from framebank.pipeline.steps.step import Step
from framebank.pipeline.store.store import Label, Store
from framebank.spelling import option

log = logging.getLogger("framebank")

_CLASS_NAMES = {
    "speech": "transcribing:Transcribing",
    "subtitles": "subtitle_reading:SubtitleReading",
    "screen": "screen_reading:ScreenReading",
}
_KIND_BY_OPTION = {"speech_model": "speech", "language": "speech", "subtitle_encoding": "subtitles"}
_ANY_LANGUAGE = "auto"


@dataclass(frozen=True)
class TextOptions:
    """The options that decide which words are stored, and how. None stands for one that the user left out."""

    kinds: Sequence[str] = ()
    speech_model: str | None = None
    language: str | None = None
    subtitle_encoding: str | None = None
    precision: str | None = None

    def names_way_of(self, kind: str) -> bool:
        """Tell whether any option says how the words of this kind are to be made."""
        return any(getattr(self, name) is not None for name, of_kind in _KIND_BY_OPTION.items() if of_kind == kind)


def last_text_labels(store: Store, has_sources: bool) -> dict[str, Label]:
    """Return, for each kind of text that a bare `extract` keeps up to date, the folder that was filled last."""
    labels = labels_to_follow(store, has_sources, TEXT_KINDS)
    in_order_of_use = sorted(labels, key=lambda label: _last_use(store, label))
    return {label.spec.step: label for label in in_order_of_use}


def choose_text_steps(options: TextOptions, stored: dict[str, Label]) -> list[Step]:
    """Return a step for each of the options' kinds. `stored` has the folders that they continue."""
    for name, kind in _KIND_BY_OPTION.items():
        if getattr(options, name) is not None and kind not in options.kinds:
            raise UsageError(f"{option(name)} needs {option('text', kind)}")
    return [_step(kind, options, stored.get(kind)) for kind in TEXT_KINDS if kind in options.kinds]


def _step(kind: str, options: TextOptions, stored: Label | None) -> Step:
    step_class: Any = pkgutil.resolve_name(f"framebank.pipeline.steps.{_CLASS_NAMES[kind]}")
    if kind == "speech":
        return _transcribing(step_class, options, stored)
    if stored and not options.names_way_of(kind):
        return step_class.following(stored)
    return step_class.of(options.subtitle_encoding) if kind == "subtitles" else step_class.of()


def _transcribing(step_class: Any, options: TextOptions, stored: Label | None) -> Step:
    hints, language = stored.hints if stored else {}, options.language
    if language is None and (language := hints.get("language") or None):
        log.info(
            "all speech is taken for %s, as last time; %s finds each language", language, option("language", "auto")
        )
    if stored and not options.names_way_of("speech") and options.precision is None:
        return step_class.following(stored)
    language = None if language and language.lower() == _ANY_LANGUAGE else language
    model = hints.get("weights") if options.speech_model is None else options.speech_model
    return step_class.of(model, language, options.precision or "auto")


def _last_use(store: Store, label: Label) -> int:
    """Return the generation of a folder's newest rows. Moves and failures say nothing of what the user chose."""
    feature = store.with_spec(label.spec)
    unfinished = feature.entries["generation"][feature.catalogue.unfinished]
    return int(max(feature.generations.max(initial=0), unfinished.max(initial=0)))
