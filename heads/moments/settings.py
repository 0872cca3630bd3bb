"""MGQP's settings. The defaults train on a laptop; the published ones are presets."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from framebank.heads.training.settings import Settings

_PUBLISHED: dict[str, Any] = (
    {"width": 512, "joint": 256, "kernel": 5, "layers": 8, "query_width": 512, "query_layers": 6, "query_heads": 8}
    | {"dropout": 0, "cell_positions": False, "centre_rows": False, "similarity": False, "context_epochs": 1000}
    | {"centre_texts": False, "contrast_epochs": 7, "query_speed": 1, "contexts": 4}
    | {"zero_shot": False, "own_times": False}
    | {"lr": 1e-4, "weight_decay": 1e-5, "schedule": "steps", "milestones": [8, 13], "batch_size": 48}
    | {"epochs": 18, "patience": 18, "average": 0, "contrast": 0.05}
)


class MomentSettings(Settings):
    """The settings of a moment head: its video side, its text side, its losses and its training."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "published": _PUBLISHED,
        "published-activitynet": _PUBLISHED
        | {"rows": 256, "clips": 64, "pooling": [15, 8, 8], "kernel": 9, "layers": 4, "margin": 0.3, "lr": 8e-4}
        | {"contrast": 0.1, "milestones": [7, 15], "contrast_epochs": 6},
        "published-tacos": _PUBLISHED
        | {"rows": 256, "clips": 128, "pooling": [15, 8, 8, 8], "low": 0.3, "high": 0.7, "positives": 3, "margin": 0.1}
        | {"contrast": 0.1, "lr": 1.5e-3, "batch_size": 4, "epochs": 250, "patience": 250, "milestones": [130, 190]}
        | {"frozen_epochs": 40, "contrast_epochs": 100, "nms": 0.4, "gamma": 0.3},
    }

    variant: Literal[
        "mgqp", "no-primitives", "no-refiner", "no-incorporator", "mmn", "mmn-feature", "coop", "cocoop"
    ] = "mgqp"

    rows: int = Field(32, ge=1, le=4096)
    clips: int = Field(16, ge=2, le=256)
    pooling: list[int] = [15]
    """How many span lengths are candidates at a stride of 1 clip, of 2, of 4, and so on."""
    width: int = Field(64, ge=1, le=4096)
    kernel: int = Field(3, ge=1, le=15)
    layers: int = Field(2, ge=0, le=32)
    joint: int = Field(128, ge=1, le=4096)
    dropout: float = Field(0.6, ge=0, lt=1)
    """The dropout on the input rows."""
    centre_rows: bool = True
    """Take the video's mean from its rows, so that the map sees what changes and not where it was filmed."""
    cell_positions: bool = True
    """A learned vector per cell. The published network is deep enough to tell a cell's place by its padding."""
    similarity: bool = True
    """Add to the IoU logit how each cell stands out by zero-shot similarity."""
    zero_shot: bool = True
    """Add the span scorer, which starts as the zero-shot score and learns how far to trust the map."""
    own_times: bool = True
    """Pool rows by their times. MMN's code takes all rows to be of one length, and can drop the last row."""

    centre_texts: bool = True
    contexts: int = Field(0, ge=0, le=16)
    """Learned vectors before each prompt. They train through the text tower, which is slow."""
    context_epochs: int = Field(2, ge=0)
    """After these the context is fixed, and the prompts' vectors are cached."""
    query_width: int = Field(128, ge=8, le=4096)
    query_layers: int = Field(2, ge=1, le=32)
    query_heads: int = Field(4, ge=1)
    query_speed: float = Field(0.15, gt=0)
    """The share of the learning rate for MGQP's text side, which overfits sooner than the baselines' linear ones."""
    bert: str = "distilbert/distilbert-base-uncased"
    """The text encoder of the variant `mmn`: a hub repository or a folder."""
    frozen_epochs: int = Field(4, ge=0)

    low: float = 0.5
    high: float = 1.0
    """A cell's target rises from 0 to 1 as its IoU goes from `low` to `high`."""
    positives: int = Field(1, ge=1)
    margin: float = 0.4
    contrast: float = Field(0.02, ge=0)
    contrast_epochs: int = Field(1000, ge=0)
    nms: float = Field(0.5, ge=0, le=1)
    gamma: float = Field(0.5, ge=0)
    """The exponent of the contrastive score, by which a cell's predicted IoU is multiplied."""

    epochs: int = Field(24, ge=0)
    patience: int = Field(5, ge=1)
    batch_size: int = Field(32, ge=2)
    lr: float = Field(2e-3, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    clip_norm: float = Field(5, gt=0)
    average: float = Field(0.98, ge=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _give_coop_contexts(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"contexts": 4} | values if values.get("variant") in ("coop", "cocoop") else values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (
            self.rows % self.clips
            or not self.kernel % 2
            or self.query_width % self.query_heads
            or self.low >= self.high
        ):
            raise ValueError("clips must divide rows, and query_heads query_width; kernel must be odd, low below high")
        return self
