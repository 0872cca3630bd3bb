"""The model behind a stored feature, for putting queries into its space."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from framebank.errors import DoesNotFit, FramebankError, UsageError
from framebank.extractors import registry
from framebank.extractors.base import Checkpoint, Extractor, loading
from framebank.pipeline.queries.text_cache import add_to_cache, read_cached
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.spec import FeatureSpec, folder_safe
from framebank.pipeline.store.store import DERIVED, read_label
from framebank.spelling import option
from framebank.system.cache import stamp_of
from framebank.system.devices import default_device

if TYPE_CHECKING:
    import torch

log = logging.getLogger("framebank")

Result = TypeVar("Result")

MAX_TEXT_CHARACTERS = 10_000
TEXT_VERSION = 2
"""Raise this when a change gives texts other vectors, even in the last bit, so that cached ones are made again."""
_GPU_BATCH, _CPU_BATCH = 64, 256
_TEXTS_PER_FILE = 4096
# Encoding fewer texts than this is quicker than reading the cache.
_WORTH_CACHING = 100


def has_text_side(spec: FeatureSpec) -> bool:
    """Tell whether the feature's model can also encode texts."""
    return registry.has_text_side(spec.model, spec.weights)


def vector_dim(feature: Feature) -> int:
    """Return the length of a query's embedding. A row may hold several vectors of this length."""
    card = registry.registered().get(feature.spec.model)
    return feature.dim // (card.vectors if card else 1)


@dataclass(frozen=True)
class Encoder:
    """Names the model that made a feature. The model is loaded on first use, once for the process."""

    model: str
    weights: str
    """The digest of the weights; empty for imported rows that did not say."""
    reference: str
    revision: str | None = None
    """The commit on the hub that the weights came from."""

    @classmethod
    def of(cls, feature: Feature, named: str | None = None) -> Encoder:
        """Return a feature's encoder. If the user `named` it as `NAME=PATH`, the weights are read from PATH."""
        # In a joint feature, prefer extracted rows to imported ones: their label says where the weights are.
        feature = min(feature.constituents, key=lambda joined: (not joined.spec.weights, joined.spec.imported))
        spec, label = feature.spec, read_label(feature.folder, as_listed=True)
        path = registry.ModelChoice.parse(named or "").path
        hints = label.hints if label else {}
        reference = f"{spec.model}={path}" if path else hints.get("weights", spec.model)
        return cls(spec.model, spec.weights, reference, hints.get("revision"))

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """Find the weights, and check that they are those that the rows were made with."""
        return self._find(self.weights)

    def _find(self, weights_digest: str) -> Checkpoint:
        checkpoint = registry.resolve(self.reference, weights_digest, self.revision)
        if weights_digest and checkpoint.digest != weights_digest:
            raise FramebankError(
                f"{checkpoint.path}: these are not the weights that the rows of {self.model} were made with; "
                f"name those with {option('model', self.model + '=PATH')}"
            )
        return checkpoint

    @property
    def loaded(self) -> Extractor:
        """Return the model, loading it if this process has not yet done so.

        The weights are memory-mapped, so a write to their file would change the model. After such a write the file's
        digest is checked, and the model is loaded again.
        """
        device = default_device()
        model, stamps = loaded_models.get((self.model, self.checkpoint.digest, device), (None, None))
        if model is not None and stamps == _stamps(model.checkpoint):
            return model
        try:
            return self._load(device)
        except DoesNotFit as error:
            return self._load_on_cpu_after(error, device)

    def _load(self, device: torch.device) -> Extractor:
        checkpoint = self._find(self.checkpoint.digest)
        stamps = _stamps(checkpoint)
        model = registry.load(checkpoint, device)
        loaded_models[self.model, checkpoint.digest, default_device()] = model, stamps
        return model

    def _load_on_cpu_after(self, error: DoesNotFit, device: torch.device) -> Extractor:
        """Put a copy on the CPU in the place of the model that `device` has no room for."""
        import torch

        if device.type == "cpu":
            raise error
        log.warning("%s, so it runs on the CPU", error)
        return self._load(torch.device("cpu"))

    def encode_texts(self, texts: Sequence[str], cache_in: StorePath | None = None) -> np.ndarray:
        """Return the texts' float32 embeddings, which are not normalised.

        On a CPU a text gets the same bits whatever other texts come with it.
        If there are many texts, their embeddings are cached in the store `cache_in`.
        """
        check_texts(texts)
        cache, seed = None, 0
        if cache_in and len(texts) >= _WORTH_CACHING:
            cache = cache_in / DERIVED / "texts" / f"{folder_safe(self.model)}-{self.checkpoint.digest[:16]}"
            seed = digest(_arithmetic())
        keys = {text: digest(text, seed) for text in texts}
        embeddings = read_cached(cache.as_listed(), np.fromiter(keys.values(), np.int64)) if cache else {}
        uncached = [text for text, key in keys.items() if key not in embeddings]
        # CLIP computes a prefix once for all texts of a batch that share it.
        uncached.sort()
        for first in range(0, len(uncached), _TEXTS_PER_FILE):
            batch = uncached[first : first + _TEXTS_PER_FILE]
            if len(uncached) > _TEXTS_PER_FILE:
                log.info("%s: encoding texts, %s of %s done", self.model, f"{first:,}", f"{len(uncached):,}")
            vectors = self.computed(functools.partial(self._encode, batch))
            batch_keys = [keys[text] for text in batch]
            embeddings.update(zip(batch_keys, vectors, strict=True))
            if cache:
                add_to_cache(cache, np.array(batch_keys, np.int64), vectors)
        return np.stack([embeddings[keys[text]] for text in texts])

    def encode_picture(self, pixels: torch.Tensor) -> np.ndarray:
        """Return a picture's float32 row. A segment model sees the picture in each of its frames."""
        import torch

        from framebank.extractors.resize import resize

        def row_of(model: Extractor) -> torch.Tensor:
            with loading(self.model, None), torch.inference_mode():
                frame = resize(pixels, model.preprocess).to(model.device)
                return model.encode((frame.expand(model.segment.frames, -1, -1, -1) if model.segment else frame)[None])

        return self.computed(row_of)[0].float().cpu().numpy()

    def part_read(self, text: str) -> str:
        """Return as much of a text as the model reads."""
        return self.computed(lambda model: model.part_read(text))

    def computed(self, work: Callable[[Extractor], Result]) -> Result:
        """Return what a function makes of the model. A tower loads on first use, and may then not fit its GPU."""
        model = self.loaded
        try:
            return work(model)
        except DoesNotFit as error:
            return work(self._load_on_cpu_after(error, model.device))

    def _encode(self, texts: list[str], model: Extractor) -> np.ndarray:
        import torch

        size, order = _CPU_BATCH if model.keeps_texts_apart else 1, list(range(len(texts)))
        if model.device.type != "cpu":
            # Texts of similar length go together, since a batch is padded to its longest.
            size, order = _GPU_BATCH, sorted(order, key=lambda number: len(texts[number]))
        batches = ([texts[number] for number in order[first : first + size]] for first in range(0, len(texts), size))
        # Not inference mode: a text tower that loads in here may later carry gradients to a prompt.
        with loading(self.model, None), torch.no_grad():
            return torch.cat([model.encode_text(batch).float().cpu() for batch in batches]).numpy()[np.argsort(order)]


loaded_models: dict[tuple[str, str, torch.device], tuple[Extractor, object]] = {}


def _arithmetic() -> str:
    """Name how this machine encodes texts. Cache keys include it, so a cached vector has the bits of a fresh one."""
    from framebank.extractors.linear import int16

    device = default_device().type
    return f"{TEXT_VERSION} {'int16' if device == 'cpu' and int16.instruction_set() else device}"


def _stamps(checkpoint: Checkpoint) -> object:
    return [path.exists() and stamp_of(path) for path in checkpoint.weights]


def text_side_of(feature: Feature, named: str | None = None) -> Encoder:
    """Return a feature's encoder, or refuse if its model cannot encode texts."""
    if not has_text_side(feature.spec):
        raise UsageError(f"{feature.name} has no text side, so it cannot be searched by text")
    return Encoder.of(feature, named)


def check_texts(texts: Sequence[str]) -> None:
    """Refuse texts that are empty or too long."""
    for text in texts:
        if not text.strip():
            raise UsageError("the query is empty")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"a query has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
