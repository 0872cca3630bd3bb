"""Model names, and what they stand for.

A reference is `NAME` or `NAME=PATH`, where NAME is a registered model, `open_clip:ARCH/TAG` or `timm:NAME`.
`open_clip:ARCH/PATH` and `timm:PATH` name local weights too.
"""

from __future__ import annotations

import functools
import os
import pkgutil
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framebank.extractors.base import Checkpoint, Extractor, ModelCard
from framebank.extractors.errors import FramebankError, UsageError
from framebank.extractors.weights import cached_files, find_checkpoint

if TYPE_CHECKING:
    import torch

ENTRY_POINT_GROUP = "framebank.extractors"
DEFAULT_MODEL = "clip-vit-b32"

_CLIP = "framebank.extractors.clip:Clip"
_OPEN_CLIP = "framebank.extractors.clip:OpenClip"
_OPEN_CLIP_WEIGHTS = "open_clip_model.safetensors"
_OPEN_CLIP_CONFIG = "open_clip_config.json"
_TIMM = "framebank.extractors.timm_models:Timm"
_TIMM_FILES = ("model.safetensors", "config.json")

_BUILT_IN = (
    ModelCard(
        "clip-vit-b32",
        _CLIP,
        dim=512,
        text=True,
        licence="MIT",
        repo="timm/vit_base_patch32_clip_224.openai",
        files=(_OPEN_CLIP_WEIGHTS,),
        architecture="ViT-B-32-quickgelu",
    ),
    ModelCard(
        "clip-vit-l14-336",
        _CLIP,
        dim=768,
        text=True,
        licence="MIT",
        repo="timm/vit_large_patch14_clip_336.openai",
        files=(_OPEN_CLIP_WEIGHTS,),
        architecture="ViT-L-14-336-quickgelu",
    ),
    ModelCard(
        "siglip-b16",
        "framebank.extractors.siglip:Siglip",
        dim=768,
        text=True,
        licence="Apache-2.0",
        repo="google/siglip-base-patch16-224",
        files=(
            "model.safetensors",
            "config.json",
            "preprocessor_config.json",
            "spiece.model",
            "tokenizer_config.json",
        ),
    ),
)


@dataclass(frozen=True)
class Reference:
    name: str
    local: Path | None = None

    def __str__(self) -> str:
        return f"{self.name}={self.local}" if self.local else self.name


def parse_reference(text: str) -> Reference:
    """Split a reference into a name and an absolute path, and check that the name can mean something."""
    name, _, path = text.partition("=")
    family, _, rest = name.partition(":")
    if not path and family == "timm" and os.path.isdir(rest):
        name, path = f"timm:{Path(rest).resolve().name}", rest
    elif not path and family == "open_clip":
        architecture, _, weights = rest.partition("/")
        if os.path.isdir(rest):
            name, path = f"open_clip:{Path(rest).resolve().name}", rest
        elif os.path.exists(weights):
            name, path = f"open_clip:{architecture}", weights
    if not (family in ("open_clip", "timm") and rest) and name not in registered():
        raise UsageError(
            f"unknown model {name!r}; choose {', '.join(registered())}, open_clip:ARCH/WEIGHTS or timm:NAME"
        )
    return Reference(name, Path(os.path.abspath(os.path.expanduser(path))) if path else None)


@functools.cache
def registered() -> dict[str, ModelCard]:
    """The built-in models and those that other packages add by entry point."""
    cards = {card.name: card for card in _BUILT_IN}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        card = point.load()
        cards.setdefault(card.name, card)
    return cards


def level_of(name: str) -> str:
    return registered()[name].level if name in registered() else "frame"


def resolve(text: str) -> Checkpoint:
    """Find the weights that a reference names, downloading them if they are not on this machine."""
    reference = parse_reference(text)
    family, _, rest = reference.name.partition(":")
    if reference.name in registered():
        card = registered()[reference.name]
    elif family == "timm":
        repo = rest if "/" in rest else f"timm/{rest}"
        if reference.local is None and "." not in rest and "/" not in rest:
            from framebank.extractors.timm_models import default_repo

            repo = default_repo(rest)
        card = ModelCard(reference.name, _TIMM, repo=repo, files=_TIMM_FILES)
    else:
        repo = None
        files: tuple[str, ...] = (_OPEN_CLIP_WEIGHTS,) if "/" in rest else (_OPEN_CLIP_WEIGHTS, _OPEN_CLIP_CONFIG)
        if reference.local is None:
            from framebank.extractors.clip import published_file

            repo, name = published_file(rest)
            files = (name,)
        card = ModelCard(reference.name, _OPEN_CLIP, text=True, repo=repo, files=files, architecture=rest)
    return find_checkpoint(card, reference.local)


def load(checkpoint: Checkpoint, device: torch.device, precision: str = "auto") -> Extractor:
    try:
        extractor: Extractor = pkgutil.resolve_name(checkpoint.card.loader)(checkpoint, device, precision)
    except FramebankError:
        raise
    except Exception as error:  # whatever the model's library makes of a damaged or foreign file
        where = f"{checkpoint.path}: " if checkpoint.path else ""
        raise FramebankError(
            f"{where}cannot be loaded as {checkpoint.card.name}: {type(error).__name__}: {str(error)[:400]}"
        ) from error
    return extractor


def models() -> list[dict[str, Any]]:
    """The registered models: name, level, dim, text side, licence, and whether the weights are cached."""
    return [
        {
            "name": card.name,
            "level": card.level,
            "dim": card.dim,
            "text": card.text,
            "licence": card.licence,
            "cached": cached_files(card) is not None,
        }
        for card in registered().values()
    ]
