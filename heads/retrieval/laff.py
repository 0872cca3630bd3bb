"""LAFF: attentional fusion of video features, and of text features, into several spaces."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from framebank.errors import UsageError
from framebank.heads.folder import Card
from framebank.heads.retrieval.inputs import FeatureInput, RetrievalHead, RetrievalSettings

# LAFF-ml, the variant with attention over frames, takes at most this many frames of a video.
_MAX_ATTENDED_FRAMES = 50


class LaffSettings(RetrievalSettings):
    """The settings of LAFF. The defaults start from zero-shot search, and the paper's are presets."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "published": {"start": "random", "loss": "triplet", "dropout": 0.2, "input_dropout": 0, "optimiser": "rmsprop"}
        | {"lr": 1e-4, "weight_decay": 0, "schedule": "plateau", "batch_size": 64, "epochs": 80, "patience": 10}
        | {"seed": 2, "average": 0, "video_speed": 1, "best_row": False, "penalty_weight": 0}
    }
    PRESETS["published-ml"] = PRESETS["published"] | {"frame_attention": True, "batch_norm": True}

    start: Literal["fitted", "zero-shot", "random"] = "fitted"
    """`zero-shot` has a space per feature with a text side, and learns what to add to that feature there.
    `fitted` also centres the feature, and begins with weights that are fitted in closed form."""
    best_row: bool = True
    """Whether a short video has an embedding for each row, as a long one has. Frame attention rules it out."""
    penalty_weight: float = Field(0.5, ge=0, le=1)
    penalty_neighbours: int = Field(8, ge=1, le=256)
    spaces: int = Field(8, ge=1, le=64)
    width: int = Field(512, ge=1, le=8192)
    """The width of each space. `spaces` and `width` apply only to a random start."""
    pass_through: list[str] = []
    """Models whose rows and texts go into each space untransformed."""
    frame_attention: bool = False
    batch_norm: bool = False
    dropout: float = Field(0.2, ge=0, lt=1)
    input_dropout: float = Field(0.2, ge=0, lt=1)
    loss: Literal["contrastive", "triplet"] = "contrastive"
    margin: float = 0.2
    temperature: float = Field(0.04, gt=0)
    video_speed: float = Field(0.3, gt=0)
    """The video tower's share of the learning rate. It has the fewest examples, and overfits first."""
    lr: float = Field(5e-5, gt=0)
    weight_decay: float = Field(1, ge=0)
    average: float = Field(0.95, ge=0, lt=1)


class Transform(nn.Module):
    """Projects one feature into all the spaces, which lie side by side.

    Unless the start is random, the projection begins at zero, and the feature itself is added in its `zero_shot_space`.
    """

    def __init__(self, dim: int, width: int, settings: LaffSettings, zero_shot_space: slice | None) -> None:
        super().__init__()
        self.linear = nn.Linear(dim, width)
        self._is_residual, self._adds_centred = settings.start != "random", settings.start == "fitted"
        self.zero_shot_space = zero_shot_space
        if self._is_residual:
            nn.init.zeros_(self.linear.weight)
        else:
            nn.init.xavier_uniform_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.input_dropout, self.dropout = nn.Dropout(settings.input_dropout), nn.Dropout(settings.dropout)
        self.norm = nn.BatchNorm1d(width) if settings.batch_norm else nn.Identity()
        self.centre = nn.Buffer(torch.zeros(dim))

    def centred(self, values: torch.Tensor) -> torch.Tensor:
        """Take away the direction that a model's features share, which says nothing about the item."""
        return F.normalize(F.normalize(values) - self.centre)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        inputs = self.centred(values) if self._is_residual else values
        result = self.norm(self.dropout(self.linear(self.input_dropout(inputs)).tanh()))
        if space := self.zero_shot_space:
            added = inputs if self._adds_centred else F.normalize(values)
            result = result + F.pad(added, (space.start, result.shape[1] - space.stop))
        return result


class _PassThrough(nn.BatchNorm1d):
    """Repeats a feature in every space, with batch normalisation and no projection."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.repeat(1, self.num_features // input.shape[1]))


class FusionTower(nn.Module):
    """Fuses the features of a video, or of a text, into one embedding per space by attention."""

    def __init__(self, transforms: Sequence[nn.Module], widths: list[int]) -> None:
        super().__init__()
        self.transforms = nn.ModuleList(transforms)
        self.attention = nn.ModuleList(nn.Linear(width, 1) for width in widths)
        self._widths = widths

    def attended(self, features: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return each space's attention (items x features x 1) and what it weighs (items x features x width)."""
        values = torch.stack(
            [transform(feature) for transform, feature in zip(self.transforms, features, strict=True)], 1
        )
        spaces = values.split(self._widths, dim=2)
        return [(scorer(space).softmax(1), space) for scorer, space in zip(self.attention, spaces, strict=True)]

    def forward(self, features: list[torch.Tensor]) -> list[torch.Tensor]:
        return [F.normalize((weights * values).sum(1)) for weights, values in self.attended(features)]


def _tower(
    models: list[tuple[str, int]], zero_shot_spaces: dict[int, slice], widths: list[int], settings: LaffSettings
) -> FusionTower:
    """Build a tower for these (model name, dim) inputs. `zero_shot_spaces` is keyed by position among them."""
    transforms: list[nn.Module] = []
    for index, (name, dim) in enumerate(models):
        if name in settings.pass_through:
            transforms.append(_PassThrough(sum(widths)))
        else:
            transforms.append(Transform(dim, sum(widths), settings, zero_shot_spaces.get(index)))
    return FusionTower(transforms, widths)


def twins_of(card: Card) -> list[tuple[int, int]]:
    """Pair each feature with the text encoder of the same model, as positions in the card's two lists."""
    return [
        (feature_index, text_index)
        for feature_index, required in enumerate(card.features)
        for text_index, side in enumerate(card.texts)
        if (required.spec.model, required.dim) == (side.model, side.dim) and required.spec.weights in ("", side.weights)
    ]


class Laff(RetrievalHead):
    """The LAFF head: a video tower and a text tower, whose spaces count by learned weights."""

    settings: LaffSettings

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.settings = settings = LaffSettings(**card.settings)
        self.pools_short_videos = settings.frame_attention or not settings.best_row
        is_residual = settings.start != "random"
        # A zero-shot start has one space for each text encoder that is the text side of a feature.
        feature_of_text = {text: feature for feature, text in twins_of(card)} if is_residual else {}
        widths = [card.texts[text].dim for text in feature_of_text] or [settings.width] * settings.spaces
        spaces = [slice(sum(widths[:index]), sum(widths[: index + 1])) for index in range(len(feature_of_text))]
        video_models = [(required.spec.model, required.dim) for required in card.features]
        text_models = [(side.model, side.dim) for side in card.texts]
        for name in settings.pass_through:
            if is_residual or any((name, settings.width) not in models for models in (video_models, text_models)):
                raise UsageError(f"pass_through needs start=random, and {name} as a feature and a text of that width")

        self.video = _tower(video_models, dict(zip(feature_of_text.values(), spaces, strict=True)), widths, settings)
        self.text = _tower(text_models, dict(zip(feature_of_text, spaces, strict=True)), widths, settings)
        self.space_logits = nn.Parameter(torch.zeros(len(widths)), requires_grad=settings.loss == "contrastive")
        self.inputs = []
        self.frame_attention = nn.ModuleDict()
        for index, required in enumerate(card.features):
            attends_to_frames = settings.frame_attention and required.spec.sampling.kind != "segments"
            frame_count = _MAX_ATTENDED_FRAMES if attends_to_frames else 0
            self.inputs.append(FeatureInput(required.dim, frame_count, unit_rows=is_residual))
            if attends_to_frames:
                self.frame_attention[str(index)] = nn.Linear(required.dim, 1)

    def pooled(self, features: list[torch.Tensor]) -> list[torch.Tensor]:
        """Pool each feature's frames into one vector per video."""
        pooled = []
        for index, (feature_input, frames) in enumerate(zip(self.inputs, features, strict=True)):
            if feature_input.frames:
                # Padding needs no mask: it only scales the sum, which is then normalised.
                attention = self.frame_attention[str(index)](frames).softmax(1)
                pooled.append(F.normalize((attention * frames).sum(1)))
            else:
                pooled.append(frames[:, 0])
        return pooled

    def embed_videos(self, features: list[torch.Tensor]) -> torch.Tensor:
        return self._joined(self.video(self.pooled(features)))

    def embed_texts(self, texts: list[torch.Tensor]) -> torch.Tensor:
        return self._joined(self.text(texts))

    def loss(self, features: list[torch.Tensor], texts: list[torch.Tensor], same_video: torch.Tensor) -> torch.Tensor:
        """Return the loss of a batch in which text i describes video i."""
        videos, queries = self.video(self.pooled(features)), self.text(texts)
        if self.settings.loss == "triplet":
            cosines = torch.stack([query @ video.T for query, video in zip(queries, videos, strict=True)])
            return triplet_loss(cosines, same_video, self.settings.margin)
        return contrastive_loss(self._joined(queries) @ self._joined(videos).T / self.settings.temperature, same_video)

    def importance(self, tower: FusionTower, features: list[torch.Tensor]) -> dict[str, list[float]]:
        """Return each feature's mean attention, and its share of the length of what is summed. Each adds up to 1."""
        attended, space_weights = tower.attended(features), self.space_logits.softmax(0)
        attention = torch.stack([space_attention[..., 0].mean(0) for space_attention, _ in attended])
        shares = torch.stack(
            [F.normalize((space_attention * values).norm(dim=2), p=1).mean(0) for space_attention, values in attended]
        )
        return {"attention": attention.mean(0).tolist(), "share": (space_weights @ shares).tolist()}

    def _joined(self, spaces: list[torch.Tensor]) -> torch.Tensor:
        """Concatenate the spaces, scaled so that an inner product is the weighted mean of their cosines."""
        scales = self.space_logits.softmax(0).sqrt()
        return torch.cat([scale * space for scale, space in zip(scales, spaces, strict=True)], dim=1)


def triplet_loss(cosines: torch.Tensor, same_video: torch.Tensor, margin: float) -> torch.Tensor:
    """Compare each text's video with the hardest other video of each space. `cosines` is spaces x texts x videos."""
    hardest = cosines.masked_fill(same_video, -torch.inf).amax(2)
    return (margin + hardest - cosines.diagonal(dim1=1, dim2=2)).clamp_min(0).sum()


def contrastive_loss(logits: torch.Tensor, same_video: torch.Tensor) -> torch.Tensor:
    """Return InfoNCE in both directions. Another caption of the same video does not count as a negative."""
    labels = torch.arange(len(logits), device=logits.device)
    logits = logits.masked_fill(same_video & (labels[:, None] != labels), -torch.inf)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
