"""The model behind a stored feature, for putting queries into its space."""

from collections.abc import Sequence

import numpy as np
import torch

from framebank.extractors import registry
from framebank.extractors.base import Extractor
from framebank.extractors.errors import FramebankError, UsageError
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import read_label

MAX_TEXT_CHARACTERS = 10_000
_TEXT_BATCH = 64


def has_text_side(spec: FeatureSpec) -> bool:
    card = registry.registered().get(spec.model)
    return card.text if card else spec.model.startswith("open_clip:")


def load_model(feature: Feature, named: str | None = None) -> Extractor:
    """`named` is how the user chose the feature; as `NAME=PATH` it says where the weights are now."""
    label, path = read_label(feature.folder), (named or "").partition("=")[2]
    hint = label.hints.get("weights", feature.spec.model) if label else feature.spec.model
    checkpoint = registry.resolve(f"{feature.spec.model}={path}" if path else hint)
    if feature.spec.weights and checkpoint.digest != feature.spec.weights:
        raise FramebankError(
            f"{checkpoint.path}: these are not the weights that {feature.name} was made with; "
            f"name those with --model {feature.name}=PATH"
        )
    return registry.load(checkpoint, torch.device("cuda" if torch.cuda.is_available() else "cpu"), "fp32")


def load_text_side(feature: Feature, named: str | None = None) -> Extractor:
    if not has_text_side(feature.spec):
        raise UsageError(f"{feature.name} has no text side, so it cannot be searched by text")
    return load_model(feature, named)


def check_texts(texts: Sequence[str]) -> None:
    for text in texts:
        if not text.strip():
            raise UsageError("the query is empty")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"a query has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")


def encode_texts(model: Extractor, texts: Sequence[str]) -> np.ndarray:
    """float32, not normalised. Each distinct text is encoded once, beside others of its length."""
    check_texts(texts)
    distinct = sorted(set(texts), key=lambda text: (len(text), text))
    with torch.inference_mode():
        batches = (distinct[first : first + _TEXT_BATCH] for first in range(0, len(distinct), _TEXT_BATCH))
        vectors = torch.cat([model.encode_text(batch).float().cpu() for batch in batches]).numpy()
    place = {text: number for number, text in enumerate(distinct)}
    return vectors[[place[text] for text in texts]]
