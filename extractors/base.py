"""What a backbone implements. Importing this does not import torch."""

from __future__ import annotations

import bisect
import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from framebank.errors import DoesNotFit, FramebankError, UsageError
from framebank.spelling import option

if TYPE_CHECKING:
    import torch

log = logging.getLogger("framebank")

# Ten times stricter than the cosine of 0.999 that rows must reach, since the trial sees only one picture.
_MIN_HALF_COSINE = 0.9999

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocess:
    """How an upright RGB picture becomes a model's input: it is resized, centre-cropped and normalised."""

    size: tuple[int, int]
    """Height and width of the model's input."""
    resize: int | tuple[int, int]
    """The short side, or a height and width to squash to, before the crop."""
    interpolation: Literal["bicubic", "bilinear"]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    antialias: bool = True
    """Whether to filter as PIL does. Video models were trained on OpenCV's or torch's plain resize."""
    crop_rounds_down: bool = False
    """Whether an odd margin is halved as transformers does it. torchvision rounds to the even number."""


@dataclass(frozen=True)
class Segment:
    """What a segment model sees: `frames` pictures evenly spaced in `window` seconds, every `stride` seconds."""

    frames: int
    window: float
    stride: float


class File(NamedTuple):
    """A file that is published somewhere other than the model's repository."""

    name: str
    repo: str | None = None
    url: str | None = None
    unless_has: tuple[str, ...] = ()
    """Prefixes of tensor names. Local weights that have such a tensor do not need this file."""
    sha256: str = ""
    """What the SHA-256 of a download from `url` must begin with."""


class Statistics(NamedTuple):
    """A mean and a standard deviation of pixels, and the checkpoints of a model that expect them."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    tensor: str = ""
    """A tensor's name in the layout of a library that always uses these statistics."""
    sha256: tuple[str, ...] = ()
    """What the digests of published files that expect them begin with."""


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
    files: tuple[str | File, ...] = ()
    """The weights first, then whatever else the loader reads."""
    size: int | None = None
    """The number of parameters in the layers that are loaded, in millions."""
    side: int | None = None
    """The side of the model's input in pixels, where that differs from the checkpoint's."""
    extracts: bool = True
    """False if the model has only a text side, for imported rows."""
    vectors: int = 1
    """How many vectors a row holds side by side. Search scores a row by the best of them."""
    architecture: str | None = None
    """Which architecture to build, for a loader that serves several."""
    statistics: tuple[Statistics, ...] = ()
    """For a model whose checkpoints differ in them. The first that fits a checkpoint holds, or else the last."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights, found on this machine."""

    card: ModelCard
    weights: tuple[Path, ...]
    """The card's first file, or its shards."""
    companions: dict[str, Path]
    """The card's other files, by name."""
    digest: str
    """A SHA-256 over all of the files, which tells one set of weights from another.

    `hf:` adds `.MODEL_TYPE`, and a card with `statistics` may put `NAME.` before it.
    """

    @property
    def path(self) -> Path:
        """Return the weights file, or the first of its shards."""
        return self.weights[0]


class Extractor(ABC):
    """A loaded backbone. Subclasses set the attributes below in `__init__` and implement `encode`."""

    dim: int
    preprocess: Preprocess
    segment: Segment | None = None
    batch_size: int = 16

    half_is_safe: bool = False
    """Whether fp16 stays within cosine 0.999 of fp32, and so is the default on a GPU."""
    half_is_on_trial: bool = False
    """Whether `warm_up` must compare the default half precision with fp32, since these weights were never measured."""
    bf16_is_safe: bool = False
    """Whether bf16 stays as close, and so may be the default on a CPU that multiplies in it."""
    has_int16: bool = False
    """Whether the model can run its linear layers in int16, which is then the default wherever that is the fastest."""
    has_int8: bool = False
    keeps_texts_apart: bool = False
    """Whether `encode_text` on a CPU gives a text the same bits in any batch. If not, it gets one text at a time."""
    first_word: int = 1
    """The position of a text's first word among its tokens."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        import torch

        from framebank.extractors.linear import int16
        from framebank.extractors.linear.layers import cpu_has, cpu_has_bf16, dtype_of
        from framebank.extractors.mixes import measured_mix

        self.notices: list[str] = []
        """What the user should hear once, however many workers load the model."""
        # Texts use int16 even where fp32 is faster for pictures, since in fp32 they must run one at a time.
        self.texts_in_int16 = device.type == "cpu" and precision != "fp32" and int16.instruction_set() is not None
        is_auto = precision == "auto"
        if precision == "auto" and device.type == "cpu":
            precision = "int16" if self.has_int16 and int16.beats_fp32() else "fp32"
            # With AVX-512, int16 and bf16 are equally fast, and int16 is the more exact. AMX speeds up bf16 alone.
            if self.bf16_is_safe and cpu_has_bf16() and (precision == "fp32" or cpu_has("amx_bf16")):
                precision = "bf16"
            elif precision == "int16" and measured_mix(checkpoint.digest):
                precision = "mixed"
            elif self.has_int16 and int16.missing_reason() == int16.NOT_BUILT:
                self.notices.append(f"models run in fp32, at about 60% of the speed: {int16.NOT_BUILT}")
        elif precision == "int16":
            obstacle = int16.missing_reason() if device.type == "cpu" else "int16 runs on CPUs only"
            if obstacle:
                raise UsageError(f"{option('precision', 'int16')}: {obstacle}")
            precision = "int16" if self.has_int16 else "fp32"
        elif precision == "auto":
            precision = "fp16" if device.type == "cuda" and self.half_is_safe else "fp32"
        if precision == "int8" and not self.has_int8:
            raise UsageError(f"{checkpoint.card.name} has no int8 path; leave out {option('precision')}")
        if precision == "int8" and self.has_int16 and (obstacle := int16.missing_reason()):
            # A store's int8 feature must go on taking videos on any machine, and exact rows do it no harm.
            self.notices.append(f"int8 models run in fp32, which is slower: {obstacle}")
            precision = "fp32"
        self.checkpoint = checkpoint
        self.device = device
        self.precision = precision
        self.dtype = dtype_of(precision)
        self.half_is_on_trial = is_auto and self.dtype != torch.float32 and not self._half_is_measured()

    @abstractmethod
    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return one embedding, not normalised, per item of resized uint8 pixels on `device`.

        `pixels` is (batch, 3, height, width), or (batch, frames, 3, height, width) for a segment model.
        """

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        """Return one vector per text, comparable with the embeddings by cosine."""
        raise UsageError(f"{self.checkpoint.card.name} has no text side, so it cannot be searched by text")

    def token_ids(self, text: str) -> list[int] | None:
        """Return the tokens of a text that `encode_text` reads, or None if that is not known."""
        return None

    def part_read(self, text: str) -> str:
        """Return as much of a text as `encode_text` reads, which is all of it unless it has too many tokens."""
        ids = self.token_ids(text)
        if ids is None or ids != self.token_ids(f"{text} more"):
            return text
        return text[: bisect.bisect(range(len(text)), False, key=lambda length: self.token_ids(text[:length]) == ids)]

    def word_table(self) -> torch.nn.Embedding | None:
        """Return the module in which `encode_text` looks up its tokens, or None if no prompts can be learned."""
        return None

    def encode_prompts(
        self, texts: Sequence[str], contexts: torch.Tensor, context_indices: Sequence[int]
    ) -> torch.Tensor:
        """Encode texts with the learned vectors `contexts[context_indices[n]]` before the words of text n.

        Gradients reach the contexts.
        """
        import torch

        table, context_length = self.word_table(), contexts.shape[1]
        assert table is not None

        def insert_contexts(_: object, __: object, words: torch.Tensor) -> torch.Tensor:
            before, _, after = words.tensor_split([self.first_word, self.first_word + context_length], dim=1)
            return torch.cat([before, contexts[list(context_indices)].to(words.dtype), after], dim=1)

        with table.register_forward_hook(insert_contexts):
            # Filler words make room for the contexts. `the` is one token in each vocabulary; `a` is two in SigLIP's.
            return self.encode_text(["the " * context_length + text for text in texts])

    def match(self, pixels: torch.Tensor, text: str) -> torch.Tensor:
        """Return for each picture the probability that it shows the text, from a head that sees both together."""
        raise UsageError(f"{self.checkpoint.card.name} has no matching head")

    def warm_up(self) -> None:
        """Encode a test input, so that lazily built layers load and a lack of memory shows before any video is read.

        With `half_is_on_trial`, the model switches to fp32 if half precision disagrees with it on that input.
        """
        pixels = self.test_input()
        embeddings = self.encode(pixels)
        if self.half_is_on_trial:
            import torch

            exact = self._in_fp32()
            cosine = torch.cosine_similarity(embeddings.float(), exact.encode(pixels)).min()
            if not cosine >= _MIN_HALF_COSINE:  # an overflow gives NaN
                name = self.checkpoint.card.name
                log.warning("%s runs in fp32: in %s its cosine is %.4f", name, self.precision, cosine)
                self.__dict__ = exact.__dict__

    def _half_is_measured(self) -> bool:
        return not self.checkpoint.card.name.startswith("hf:")

    def _in_fp32(self) -> Extractor:
        """Return this model in fp32."""
        return type(self)(self.checkpoint, self.device, "fp32")

    def test_input(self) -> torch.Tensor:
        """Return a fixed batch of one item, with detail at every scale."""
        import torch
        import torch.nn.functional as F

        generator = torch.Generator().manual_seed(0)
        frames = self.segment.frames if self.segment else 1
        octaves = (torch.rand(frames, 3, cells, cells, generator=generator) for cells in (3, 9, 27, 81))
        levels = torch.stack([F.interpolate(octave, self.preprocess.size, mode="bilinear") for octave in octaves])
        # Averaging flattens the noise, so its contrast is doubled around mid-grey.
        pixels = (levels.mean(0) * 512 - 128).clamp(0, 255).to(self.device, torch.uint8)
        return pixels[None] if self.segment else pixels

    def normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return uint8 pixels as fp32, normalised by this model's mean and standard deviation."""
        return normalised(pixels, self.preprocess)


@contextmanager
def loading(name: str, path: Path | None) -> Iterator[None]:
    """Turn any failure to load a model into a FramebankError that names the model and its file."""
    import torch

    try:
        yield
    except FramebankError:
        raise
    except torch.OutOfMemoryError as error:
        raise DoesNotFit(f"{name} does not fit in the device's memory") from error
    except Exception as error:  # whatever the model's library makes of a damaged or foreign file
        cause = f"the tensor {error.args[0]} is missing" if type(error) is KeyError else str(error)[:400]
        location = f"{path}: " if path else ""
        raise FramebankError(f"{location}cannot be loaded as {name}: {cause}") from error


def normalised(pixels: torch.Tensor, preprocess: Preprocess) -> torch.Tensor:
    """Return uint8 pixels as fp32, normalised by the mean and standard deviation of `preprocess`."""
    mean, std = _in_levels(preprocess, pixels.device)
    return (pixels - mean).div_(std)


@functools.cache
def _in_levels(preprocess: Preprocess, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean and standard deviation out of 255.

    They are cached, since a copy to a GPU for each batch would wait until the batch before is done.
    """
    import torch

    with torch.inference_mode(False):
        mean, std = (255 * torch.tensor(values).float().view(3, 1, 1) for values in (preprocess.mean, preprocess.std))
        return mean.to(device), std.to(device)
