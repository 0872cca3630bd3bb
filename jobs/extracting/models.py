"""Listing the registered models, and fetching their weights."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from framebank.extractors.cards import CAPTIONERS
from framebank.extractors.registry import ModelChoice, expand, registered, resolve
from framebank.extractors.weights.finding import find_checkpoint, hub_folder, is_cached
from framebank.results import ModelInfo


def models() -> list[ModelInfo]:
    """List the registered models. `size` is in millions of parameters; `cached` is whether the weights are here."""
    return [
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


def pull(names: str | Iterable[str]) -> dict[str, list[Path]]:
    """Fetch models into the caches, for machines without a network. Returns each one's files."""
    files = {}
    choices = map(ModelChoice.parse, [names] if isinstance(names, str) else names)
    for text in map(str, expand(choices)):
        captioner = CAPTIONERS.get(text.removeprefix("caption:")) if text.startswith("caption:") else None
        if captioner and captioner.repo:
            files[text] = [hub_folder(captioner)]
        else:
            checkpoint = find_checkpoint(captioner, None) if captioner else resolve(text)
            files[text if captioner else checkpoint.card.name] = [*checkpoint.weights, *checkpoint.companions.values()]
    return files
