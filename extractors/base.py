"""What a backbone implements. Importing this does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from framebank.extractors.errors import UsageError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Preprocess:
    """From an upright RGB picture to a model's input: resize, centre crop, normalise."""

    size: tuple[int, int]
    """Height and width of the model's input."""
    resize: int | tuple[int, int]
    """The short side, or a height and width to squash to, before the crop."""
    interpolation: Literal["bicubic", "bilinear"]
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Segment:
    """What a segment model sees: `frames` pictures spread over `window` seconds, every `stride` seconds."""

    frames: int
    window: float
    stride: float


@dataclass(frozen=True)
class ModelCard:
    """A model as the registry knows it, without loading it."""

    name: str
    loader: str
    """The `Extractor` subclass, as `module:Class`."""
    dim: int | None = None
    level: Literal["frame", "segment"] = "frame"
    text: bool = False
    licence: str = "unknown"
    repo: str | None = None
    """Where `files` are on the Hugging Face hub."""
    files: tuple[str, ...] = ()
    """The weights first, then whatever else the loader reads from the same folder."""
    architecture: str | None = None
    """For a loader that serves several."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights, found on this machine."""

    card: ModelCard
    path: Path | None
    digest: str


def cpu_has_bf16() -> bool:
    import torch

    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Extractor(ABC):
    """A loaded backbone. Subclasses set the attributes below in `__init__` and implement `encode`."""

    dim: int
    preprocess: Preprocess
    segment: Segment | None = None
    batch_size: int = 16

    half_is_safe: bool = False
    """Whether fp16 stays within cosine 0.999 of fp32, and so is the default on a GPU."""
    bf16_is_safe: bool = False
    """The same for bf16, which is then the default on a CPU that multiplies in it."""
    has_int8: bool = False

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        import torch

        if precision == "auto" and device.type == "cpu":
            precision = "bf16" if self.bf16_is_safe and cpu_has_bf16() else "fp32"
        elif precision == "auto":
            precision = "fp16" if device.type == "cuda" and self.half_is_safe else "fp32"
        if precision == "int8" and not self.has_int8:
            raise UsageError(f"{checkpoint.card.name} has no int8 path; use --precision fp32")
        self.checkpoint = checkpoint
        self.device = device
        self.precision = precision
        self.dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)

    @abstractmethod
    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        """Rows, not normalised, for resized uint8 pixels on `device`.

        `pixels` is (batch, 3, height, width), or (batch, frames, 3, height, width) for a segment model.
        """

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        """One vector per text, comparable with the rows by cosine."""
        raise UsageError(f"{self.checkpoint.card.name} has no text side, so it cannot be searched by text")

    def match(self, pixels: torch.Tensor, text: str) -> torch.Tensor:
        """One score per picture, from a head that sees picture and text together, for reranking."""
        raise UsageError(f"{self.checkpoint.card.name} has no matching head")

    def normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 pixels as the model's usual input, in its precision."""
        values = pixels.float()
        mean = values.new_tensor(self.preprocess.mean).view(3, 1, 1)
        std = values.new_tensor(self.preprocess.std).view(3, 1, 1)
        return values.sub_(255 * mean).div_(255 * std).to(self.dtype)
