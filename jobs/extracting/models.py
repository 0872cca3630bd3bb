"""Listing the registered models, and fetching their weights."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from framebank.extractors.cards import CAPTIONERS
from framebank.extractors.registry import ModelChoice, expand, registered, resolve
from framebank.extractors.speech.whisper_models import DEFAULT_SPEECH_MODEL, resolve_speech_model
from framebank.extractors.weights import hf_models, hub
from framebank.extractors.weights.finding import find_checkpoint, hub_folder, is_cached
from framebank.results import ModelInfo

# The millions of parameters, and the licence.
_SPEECH_MODELS = {"hf:openai/whisper-small": (242, "Apache-2.0"), "hf:openai/whisper-large-v3-turbo": (809, "MIT")}


def models() -> list[ModelInfo]:
    """List the registered models, and last the default one for speech.

    `size` is in millions of parameters; `cached` is whether the weights are here.
    """
    backbones = [
        ModelInfo(
            name=card.name,
            level=card.level,
            dim=card.dim,
            text=card.text,
            size=card.size,
            licence=card.licence,
            cached=is_cached(card),
        )
        for card in registered().values()
    ]
    name, (size, licence) = DEFAULT_SPEECH_MODEL, _SPEECH_MODELS[DEFAULT_SPEECH_MODEL]
    is_here = hub.cached(name.removeprefix(hf_models.PREFIX), "model.safetensors", None) is not None
    return [
        *backbones,
        ModelInfo(name=name, level="speech", dim=None, text=False, size=size, licence=licence, cached=is_here),
    ]


def pull(names: str | Iterable[str]) -> dict[str, list[Path]]:
    """Fetch models into the caches, for machines without a network. Returns each one's files.

    "speech" stands for the default speech model, and any other Whisper model is named like "hf:OWNER/NAME".
    """
    files = {}
    choices = map(ModelChoice.parse, [names] if isinstance(names, str) else names)
    for choice in expand(choices):
        text = DEFAULT_SPEECH_MODEL if choice.name == "speech" else str(choice)
        captioner = CAPTIONERS.get(text.removeprefix("caption:")) if text.startswith("caption:") else None
        if captioner and captioner.repo:
            files[text] = [hub_folder(captioner)]
        elif _is_whisper(ModelChoice.parse(text)):
            speech_model = resolve_speech_model(text)
            files[speech_model.name] = list(speech_model.files)
        else:
            checkpoint = find_checkpoint(captioner, None) if captioner else resolve(text)
            files[text if captioner else checkpoint.card.name] = [*checkpoint.weights, *checkpoint.companions.values()]
    return files


def _is_whisper(choice: ModelChoice) -> bool:
    name = choice.name.removeprefix(hf_models.PREFIX)
    is_named_well = name != choice.name and bool(choice.path or hf_models.is_repository(name))
    return is_named_well and hf_models.ModelFiles(choice.name, choice.path).card.architecture == "whisper"
