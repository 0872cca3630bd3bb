"""Choosing the steps that store a video's words. Options that are left out follow what is stored."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from framebank.arguments import TEXT_KINDS
from framebank.errors import UsageError
from framebank.pipeline.planning.feature_choosing import labels_to_follow
from framebank.pipeline.steps.step import Step
from framebank.pipeline.store.store import Label, Store
from framebank.spelling import option

log = logging.getLogger("framebank")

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

    @property
    def names_speech(self) -> bool:
        """Whether the user has chosen how speech is heard, so that no other folder's rows will do."""
        return self.speech_model is not None or self.language is not None


def choose_text_steps(store: Store, options: TextOptions, is_bare: bool) -> list[Step]:
    """Return a step for each kind that is named or, if the job `is_bare` of any named step, that is stored.

    Each continues the folder of its kind that was filled last, unless an option says otherwise.
    """
    labels = labels_to_follow(store, TEXT_KINDS if is_bare else options.kinds)
    stored = {label.spec.step: label for label in sorted(labels, key=lambda label: _last_use(store, label))}
    kinds = {*stored, *options.kinds}
    for name, kind in _KIND_BY_OPTION.items():
        if getattr(options, name) is not None and kind not in kinds:
            raise UsageError(f"{option(name)} needs {option('text', kind)}")
    # A language that was given for a few videos must not spread to new ones, which Whisper would translate.
    if len({label.hints.get("language", "") for label in labels if label.spec.step == "speech"}) > 1:
        options = replace(options, language=options.language or _ANY_LANGUAGE)
    return [_step(kind, options, stored.get(kind)) for kind in TEXT_KINDS if kind in kinds]


def _step(kind: str, options: TextOptions, stored: Label | None) -> Step:
    """Each class is imported only here, since a job without its step needs none of its libraries."""
    if kind == "speech":
        return _transcribing(options, stored)
    if kind == "subtitles":
        from framebank.pipeline.steps.subtitle_reading import SubtitleReading

        encoding = options.subtitle_encoding
        return SubtitleReading.following(stored) if stored and encoding is None else SubtitleReading.of(encoding)
    from framebank.pipeline.steps.screen_reading import ScreenReading

    return ScreenReading.following(stored) if stored and not options.kinds else ScreenReading.of()


def _transcribing(options: TextOptions, stored: Label | None) -> Step:
    from framebank.pipeline.steps.transcribing import Transcribing

    hints, language, precision = stored.hints if stored else {}, options.language, options.precision or "auto"
    if language is None and (language := hints.get("language") or None):
        advice = option("language", _ANY_LANGUAGE)
        log.info("all speech is taken for the language %r, as all that is stored; %s finds each one", language, advice)
    if stored and not options.names_speech:
        return replace(Transcribing.following(stored), precision=precision)
    language = None if language and language.lower() == _ANY_LANGUAGE else language
    model = hints.get("weights") if options.speech_model is None else options.speech_model
    return Transcribing.of(model, language, precision)


def _last_use(store: Store, label: Label) -> int:
    """Return the generation of a folder's newest rows. Moves and failures say nothing of what the user chose."""
    feature = store.with_spec(label.spec)
    unfinished = feature.entries["generation"][feature.catalogue.unfinished]
    return int(max(feature.generations.max(initial=0), unfinished.max(initial=0)))
