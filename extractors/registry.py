"""Model names, and what they stand for.

A reference is `NAME` or `NAME=PATH`, where NAME is a registered model, `hf:OWNER/NAME`, `open_clip:ARCH/TAG` or
`timm:NAME`. `hf:FOLDER`, `open_clip:ARCH/PATH` and `timm:PATH` name local weights too.
"""

from __future__ import annotations

import functools
import os
import pkgutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from framebank.errors import FramebankError, UsageError
from framebank.extractors.base import Checkpoint, Extractor, ModelCard, loading
from framebank.extractors.cards import BUILT_IN, FORMER, HUB_NAMES, LAVIS_NAMES, OPEN_CLIP_WEIGHTS, RUCMM
from framebank.extractors.weights import hf_models, hub
from framebank.extractors.weights.finding import files_of, find_checkpoint, is_cached
from framebank.extractors.weights.statistics import sha256_in, with_statistics

if TYPE_CHECKING:
    import torch

ENTRY_POINT_GROUP = "framebank.extractors"
DEFAULT_MODEL = "clip-vit-b32"

_OPEN_CLIP = "framebank.extractors.backbones.clip:OpenClip"
_OPEN_CLIP_CONFIG = "open_clip_config.json"
_TIMM = "framebank.extractors.backbones.timm_models:Timm"
_TIMM_FILES = ("model.safetensors", "config.json")


@dataclass(frozen=True)
class ModelChoice:
    """What a user gives as `NAME` or `NAME=PATH`. The name is a model's or a feature's, and is not checked here."""

    name: str
    path: Path | None = None
    """Where the weights are, as an absolute path."""

    @classmethod
    def parse(cls, text: str) -> ModelChoice:
        """Split `NAME=PATH` at its first equals sign, and make the path absolute.

        `hf:FOLDER` is named after the folder, and the repository of a built-in model after that model.
        """
        name, _, path = text.partition("=")
        if path:
            return cls(name, _absolute(path))
        family, _, rest = name.partition(":")
        if family == "hf" and rest and os.path.isdir(_absolute(rest)):
            return cls(f"hf:{_absolute(rest).name}", _absolute(rest))
        return cls(HUB_NAMES.get(name, name))

    def __str__(self) -> str:
        return f"{self.name}={self.path}" if self.path else self.name


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def canonical(choice: ModelChoice) -> ModelChoice:
    """Return the choice under the name that features record, or raise UsageError if no model has that name."""
    name, path = choice.name, choice.path
    architecture, _, model_type = name.removeprefix("lavis:").partition("/")
    names_by_type = LAVIS_NAMES.get(architecture)
    if names_by_type:
        if model_type and model_type not in names_by_type:
            raise UsageError(
                f"LAVIS's {architecture} has no type {model_type!r} here; choose {' or '.join(names_by_type)}"
            )
        name = names_by_type[model_type or next(iter(names_by_type))]
    family, _, rest = name.partition(":")
    if not path and family == "timm" and os.path.isdir(rest):
        name, path = f"timm:{Path(rest).resolve().name}", _absolute(rest)
    elif not path and family == "open_clip":
        architecture, _, weights = rest.partition("/")
        if os.path.isdir(rest):
            name, path = f"open_clip:{Path(rest).resolve().name}", _absolute(rest)
        elif os.path.exists(weights):
            name, path = f"open_clip:{architecture}", _absolute(weights)
    elif not path and family == "hf" and not hf_models.is_repository(rest):
        raise UsageError(f"{name}: {rest!r} is neither a folder nor OWNER/NAME of a model on the hub")
    if not (family in ("hf", "open_clip", "timm") and rest) and name not in registered():
        others = f"{', '.join(registered())}, hf:OWNER/NAME, open_clip:ARCH/WEIGHTS or timm:NAME"
        advice = f"a model on the hub is hf:{name}" if hf_models.is_repository(name) else f"choose {others}"
        raise UsageError(f"unknown model {name!r}; {advice}")
    return ModelChoice(name, path)


def expand(choices: Iterable[ModelChoice]) -> list[ModelChoice]:
    """Replace `rucmm` by its seven models. `rucmm=FOLDER` finds each in the subfolder of its name, or in FOLDER."""
    expanded = []
    for choice in choices:
        if choice.name != "rucmm":
            expanded.append(choice)
            continue
        for name in RUCMM:
            has_subfolder = choice.path is not None and (choice.path / name).is_dir()
            expanded.append(ModelChoice(name, choice.path / name if choice.path and has_subfolder else choice.path))
    return expanded


@functools.cache
def registered() -> dict[str, ModelCard]:
    """Return the cards of the built-in models, and of those that other packages add by entry point, by name."""
    cards = {card.name: card for card in BUILT_IN}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        card = entry_point.load()
        cards.setdefault(card.name, card)
    return cards


def level_of(model: ModelChoice) -> str:
    """Return whether a model embeds a `frame` or a `segment`. open_clip's and timm's all embed frames."""
    if model.name.startswith(hf_models.PREFIX):
        return hf_models.Repository(model.name, model.path).card.level
    return registered()[model.name].level if model.name in registered() else "frame"


def has_text_side(name: str, digest: str) -> bool:
    """Tell whether the model with this name and these weights can also encode texts."""
    if name.startswith(hf_models.PREFIX):
        return hf_models.has_text_side(name, digest)
    return registered()[name].text if name in registered() else name.startswith("open_clip:")


def resolve(text: str, digest: str = "", revision: str | None = None) -> Checkpoint:
    """Find the weights that a reference names, downloading them if they are not on this machine.

    A store passes the `digest` of the weights that made its rows, and their `revision` on the hub, so that it keeps
    those weights when the publisher replaces them. If they cannot be found, the result has another digest.
    """
    reference = canonical(ModelChoice.parse(text))
    if reference.name.startswith(hf_models.PREFIX):
        return hf_models.Repository(reference.name, reference.path, revision).checkpoint(digest)
    if reference.name in registered():
        card = registered()[reference.name]
    elif reference.name.startswith("timm:"):
        card = _timm_card(reference)
    else:
        card = _open_clip_card(reference)
    cards = [card, FORMER[card.name]] if card.name in FORMER else [card]
    if reference.path:
        checkpoint = _local_checkpoint(cards, reference.path, sha256_in(digest))
    else:
        checkpoint = _stored_checkpoint(cards, sha256_in(digest), revision) if digest else find_checkpoint(card, None)
    return with_statistics(checkpoint, digest)


def _local_checkpoint(cards: list[ModelCard], path: Path, digest: str) -> Checkpoint:
    """Return the weights at a path. A folder may hold a model's present file, its former one, or both."""
    present = [card for card in cards if card.files and (path / files_of(card)[0].name).is_file()]
    checkpoints = [find_checkpoint(card, path) for card in present or cards[:1]]
    return next((checkpoint for checkpoint in checkpoints if checkpoint.digest == digest), checkpoints[0])


def _stored_checkpoint(cards: list[ModelCard], digest: str, revision: str | None) -> Checkpoint:
    """Look for the published weights with this digest among all that are cached, and only then download any."""
    for card in cards:
        for commit in (revision, *hub.cached_revisions(card.repo)) if card.repo else (None,):
            if is_cached(card, commit) and (cached := find_checkpoint(card, None, commit)).digest == digest:
                return cached
    for card in cards[:-1]:
        with suppress(FramebankError):  # the former weights may still be the right ones
            if (fetched := find_checkpoint(card, None, revision)).digest == digest:
                return fetched
    return find_checkpoint(cards[-1], None, revision)


def _timm_card(choice: ModelChoice) -> ModelCard:
    """Return the card of `timm:NAME`, where NAME is a hub repository or an architecture with an optional tag."""
    name = choice.name.removeprefix("timm:")
    repo = name if "/" in name else f"timm/{name}"
    if choice.path is None and "." not in name and "/" not in name:
        from framebank.extractors.backbones.timm_models import default_repo

        repo = default_repo(name)
    return ModelCard(choice.name, _TIMM, repo=repo, files=_TIMM_FILES)


def _open_clip_card(choice: ModelChoice) -> ModelCard:
    """Return the card of `open_clip:ARCH/TAG`. Local weights without a tag need their config beside them."""
    architecture = choice.name.removeprefix("open_clip:")
    repo = None
    files: tuple[str, ...] = (OPEN_CLIP_WEIGHTS,) if "/" in architecture else (OPEN_CLIP_WEIGHTS, _OPEN_CLIP_CONFIG)
    if choice.path is None:
        from framebank.extractors.backbones.clip import published_file

        repo, file_name = published_file(architecture)
        files = (file_name,)
    return ModelCard(choice.name, _OPEN_CLIP, text=True, repo=repo, files=files, architecture=architecture)


def load(checkpoint: Checkpoint, device: torch.device, precision: str = "auto") -> Extractor:
    """Build a checkpoint's extractor on a device."""
    with loading(checkpoint.card.name, next(iter(checkpoint.weights), None)):
        return pkgutil.resolve_name(checkpoint.card.loader)(checkpoint, device, precision)
