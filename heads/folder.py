"""A head on disk: `head.json`, which names the features that it needs, and `head.safetensors`."""

import hashlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import pydantic
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from framebank.errors import FramebankError
from framebank.pipeline.queries.encoders import Encoder, vector_dim
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Store
from framebank.system.atomic import write_atomically

CARD, WEIGHTS = "head.json", "head.safetensors"
PREVIOUS_WEIGHTS = "head.previous.safetensors"
FORMAT_VERSION = 2
# A card of format 1 lacks these settings. With these values such a head scores as it did when it was trained.
_SETTINGS_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    "laff": {"best_row": False, "penalty_weight": 0},
    "teachclip": {"penalty_weight": 0},
    "mgqp": {"zero_shot": False, "own_times": False},
}


class RequiredFeature(pydantic.BaseModel):
    """A feature that a head was trained on, and that a store must have for the head to work."""

    spec: FeatureSpec
    dim: int

    @pydantic.field_serializer("spec")
    def _stored_spec(self, spec: FeatureSpec) -> dict[str, Any]:
        """Write only the keys of `FeatureSpec.to_dict`. Any other would change `head.json` and the training digest."""
        stored = pydantic.TypeAdapter(FeatureSpec).dump_python(spec, mode="json")
        return {key: stored[key] for key in spec.to_dict()}

    @classmethod
    def of(cls, feature: Feature) -> "RequiredFeature":
        return cls(spec=feature.spec, dim=vector_dim(feature))

    def differences(self, spec: FeatureSpec) -> list[str]:
        """Describe each way in which rows of another spec differ from those that the head was trained on."""
        required, found = vars(self.spec), vars(spec)
        # Shots are not compared, since a shot is sampled in the same way as a video.
        names = ["sampling"]
        # Imported rows name no weights, and do not say how they were computed either.
        if self.spec.weights and spec.weights:
            names += ["weights", "pixels", "int8", "recipe"]
        return [
            f"{name} {str(found[name])[:12]}, not {str(required[name])[:12]}"
            for name in names
            if required[name] != found[name]
        ]

    def found_in(self, store: Store, who: object) -> Feature:
        """Return the store's best fitting feature, preferring one with shots, or raise an error that names `who`."""
        same_model = [store[name] for name, label in store.labels.items() if label.spec.model == self.spec.model]
        fitting = [
            feature
            for feature in same_model
            if len(feature) and vector_dim(feature) == self.dim and not self.differences(feature.spec)
        ]
        if fitting:
            return max(store.joined(fitting), key=self._preference)
        if not same_model:
            raise FramebankError(f"{who}: needs {self.spec.name}, which {store.path} lacks; extract it first")
        causes = []
        for feature in same_model:
            difference = "; ".join(self.differences(feature.spec)) or f"no rows of {self.dim} values"
            causes.append(f"{feature.name} has {difference}")
        raise FramebankError(f"{who}: needs {self.spec.name}, but in {store.path}, {'. '.join(causes)}")

    def _preference(self, feature: Feature) -> tuple[bool, bool, int]:
        return feature.spec.shots, any(joined.spec == self.spec for joined in feature.constituents), len(feature)


class TextSide(pydantic.BaseModel):
    """A text encoder that a head was trained with."""

    model: str
    weights: str
    reference: str
    dim: int

    @classmethod
    def of(cls, encoder: Encoder, dim: int) -> "TextSide":
        return cls(**asdict(encoder) | {"weights": encoder.checkpoint.digest}, dim=dim)

    def encoder(self, store: Store) -> Encoder:
        """Return the encoder. If the store has this model, the store's label says where the weights are now."""
        for name, label in store.labels.items():
            if (label.spec.model, label.spec.weights) == (self.model, self.weights):
                return Encoder.of(store[name])
        return Encoder(self.model, self.weights, self.reference)


class Card(pydantic.BaseModel):
    """The content of `head.json`, from which the head's network can be built again."""

    format_version: int = 1
    """The oldest format that can hold this head."""
    kind: Literal["laff", "teachclip", "mgqp"]
    settings: dict[str, Any]
    features: list[RequiredFeature]
    texts: list[TextSide]
    facts: dict[str, Any] = {}
    """Whatever else is needed to use the head, such as the length of its training videos."""
    training: str = ""
    """A digest of the data and settings that made the head."""
    digest: str = ""
    """The SHA-256 of the weights file."""
    report: dict[str, Any] = {}


def write_head(folder: Path, card: Card, model: torch.nn.Module) -> None:
    """Write a head. An older head in the folder keeps a copy of its weights, so it works until its card is replaced."""
    data = save({name: tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items()})
    card.digest = hashlib.sha256(data).hexdigest()
    previous = None
    with suppress(FramebankError):
        previous = _weights_of(folder, read_card(folder))
    if previous:
        write_atomically(folder / PREVIOUS_WEIGHTS, previous)
    write_atomically(folder / WEIGHTS, data)
    write_atomically(folder / CARD, card.model_dump_json(indent=2).encode())
    (folder / PREVIOUS_WEIGHTS).unlink(missing_ok=True)


def read_card(folder: Path, *kinds: str) -> Card:
    """Read a head's card. If `kinds` are given, refuse a head of any other kind."""
    try:
        card = Card.model_validate_json((folder / CARD).read_bytes())
    except OSError as error:
        message = f"{folder}: is not a head, since it has no {CARD}"
        if (folder / "training").is_dir():
            message += "; its training is unfinished, and the same command resumes it"
        raise FramebankError(message) from error
    except pydantic.ValidationError as error:
        raise FramebankError(f"{folder / CARD}: is not a head's description: {error.errors()[0]['msg']}") from error
    if card.format_version > FORMAT_VERSION:
        raise FramebankError(f"{folder}: format version {card.format_version} needs a newer framebank")
    if kinds and card.kind not in kinds:
        raise FramebankError(f"{folder}: is a head of kind {card.kind}, and this takes {' or '.join(kinds)}")
    if card.format_version == 1:
        card.settings = _SETTINGS_OF_FORMAT_1[card.kind] | card.settings
    return card


def load_weights(folder: Path, card: Card, model: torch.nn.Module) -> None:
    """Load the weights that the card describes into `model`."""
    try:
        model.load_state_dict(load(_weights_of(folder, card)))
    except (SafetensorError, RuntimeError) as error:
        raise FramebankError(f"{folder / WEIGHTS}: cannot be loaded: {str(error)[:300]}") from error


def _weights_of(folder: Path, card: Card) -> bytes:
    """Return the weights with the card's digest. After an interrupted overwrite they are in the previous file."""
    try:
        for file in (folder / WEIGHTS, *folder.glob(PREVIOUS_WEIGHTS)):
            data = file.read_bytes()
            if hashlib.sha256(data).hexdigest() == card.digest:
                return data
    except OSError as error:
        raise FramebankError(f"{folder / WEIGHTS}: cannot be loaded: {error.strerror}") from error
    raise FramebankError(f"{folder / WEIGHTS}: cannot be loaded: they are not the ones that {CARD} describes")
