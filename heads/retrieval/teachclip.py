"""TeachCLIP: a student that pools frames by attention, and the fine-grained teachers that it learns from."""

from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from framebank.extractors.weights.state import State, count_of
from framebank.heads.folder import Card
from framebank.heads.retrieval.inputs import FeatureInput, RetrievalHead, RetrievalSettings
from framebank.heads.retrieval.laff import contrastive_loss

# Frames are scaled to about the length of CLIP's embeddings, so that imported unit rows train alike.
_FRAME_LENGTH = 10
_MAX_SCALE = 100
# The names of a transformer block's layers in CLIP's checkpoint, and in torch.
_TORCH_LAYER_NAMES = {
    "ln_1.": "norm1.",
    "ln_2.": "norm2.",
    "attn.": "self_attn.",
    "mlp.c_fc.": "linear1.",
    "mlp.c_proj.": "linear2.",
}


class TeachClipSettings(RetrievalSettings):
    """The settings of TeachCLIP. The defaults start from mean pooling, and the paper's are a preset."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "published": {"start": "clip", "blocks": 4, "teachers": ["xclip"], "text_adapter": False, "nce_weight": 0.2}
        | {"optimiser": "bertadam", "lr": 1e-4, "weight_decay": 0.2, "schedule": "cosine", "clip_norm": 1}
        | {"batch_size": 120, "epochs": 10, "patience": 10, "average": 0, "penalty_weight": 0}
    }

    start: Literal["zero-shot", "clip"] = "zero-shot"
    """`zero-shot` begins as mean pooling; `clip` takes the blocks and positions from CLIP's text tower."""
    frames: int = Field(12, ge=1, le=77)
    blocks: int = Field(1, ge=0, le=12)
    teachers: list[Literal["frames", "xclip"]] = Field(["frames"], min_length=1)
    text_adapter: bool = True
    """A linear residual on the text's vector. The paper fine-tunes the text tower, which cached embeddings rule out."""
    nce_weight: float = Field(1, ge=0)
    target_temperature: float = Field(1, gt=0)
    lr: float = Field(2e-5, gt=0)
    weight_decay: float = Field(0.2, ge=0)
    average: float = Field(0.95, ge=0, lt=1)
    epochs: int = Field(10, ge=0)
    patience: int = Field(3, ge=1)


def _quick_gelu(values: torch.Tensor) -> torch.Tensor:
    return values * torch.sigmoid(1.702 * values)


class Temporal(nn.Module):
    """Adds a transformer's output over the frames to the frames. Untrained, it only doubles them."""

    def __init__(self, dim: int, settings: TeachClipSettings) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(settings.frames, dim))
        heads = dim // 64 if dim % 64 == 0 else 1
        self.blocks = nn.ModuleList()
        for _ in range(settings.blocks):
            block = nn.TransformerEncoderLayer(dim, heads, 4 * dim, 0, _quick_gelu, batch_first=True, norm_first=True)
            for weight in (*block.self_attn.out_proj.parameters(), *block.linear2.parameters()):
                nn.init.zeros_(weight)
            self.blocks.append(block)

    def start_from(self, clip: State) -> None:
        """Copy the positions and the first blocks of CLIP's text transformer."""
        state = {"positions": clip["positional_embedding"][: len(self.positions)]}
        for number in range(min(len(self.blocks), count_of(clip, "transformer.resblocks."))):
            for clip_layer, torch_layer in _TORCH_LAYER_NAMES.items():
                prefix = f"transformer.resblocks.{number}.{clip_layer}"
                state |= {
                    f"blocks.{number}.{torch_layer}{name.removeprefix(prefix)}": tensor
                    for name, tensor in clip.items()
                    if name.startswith(prefix)
                }
        self.load_state_dict(state)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        is_padding = ~frames.any(2)
        frames = _FRAME_LENGTH * frames
        tokens = frames + self.positions[: frames.shape[1]]
        for block in self.blocks:
            tokens = block(tokens, src_key_padding_mask=is_padding)
        return (frames + tokens).masked_fill(is_padding[..., None], 0)


class _Scaled(nn.Module):
    """A module with a learned, capped factor that turns cosines into logits, as in CLIP."""

    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(float(_MAX_SCALE)).log())

    @property
    def scale(self) -> torch.Tensor:
        return self.log_scale.exp().clamp(max=_MAX_SCALE)


def soft_best(cosines: torch.Tensor, is_frame: torch.Tensor, mixer: torch.Tensor | None = None) -> torch.Tensor:
    """Pool the last axis by a sharp softmax, as X-CLIP does, so that the best frames count most."""
    weights = (cosines / 0.01).masked_fill(~is_frame, -torch.inf).softmax(-1)
    count = cosines.shape[-1]
    return (cosines * (weights if mixer is None else weights @ mixer[:count, :count])).sum(-1)


def frame_teacher(texts: torch.Tensor, frames: torch.Tensor) -> torch.Tensor:
    """Score texts x videos by each video's best frames, with no parameters. Both inputs have unit length."""
    return _MAX_SCALE * soft_best(torch.einsum("qd,vtd->qvt", texts, frames), frames.any(2))


class XClipTeacher(_Scaled):
    """Scores by X-CLIP's two sentence scores. Its two word scores would need each word's embedding cached."""

    def __init__(self, dim: int, settings: TeachClipSettings) -> None:
        super().__init__()
        self.temporal = Temporal(dim, settings)
        self.video_mixer, self.frame_mixer = nn.Parameter(torch.eye(dim)), nn.Parameter(torch.eye(settings.frames))

    def videos(self, frames: torch.Tensor) -> torch.Tensor:
        """Return each video's embedding, which is the mean direction of its frames in context."""
        return F.normalize(F.normalize(self.temporal(frames), dim=2).sum(1))

    def forward(self, texts: torch.Tensor, frames: torch.Tensor, videos: torch.Tensor | None = None) -> torch.Tensor:
        """Return the logits of texts x videos. Passing `videos` saves computing them from the frames again."""
        videos = self.videos(frames) if videos is None else videos
        by_frames = soft_best(torch.einsum("qd,vtd->qvt", texts, frames), frames.any(2), self.frame_mixer)
        return self.scale * (texts @ self.video_mixer @ videos.T + by_frames) / 2


class Student(_Scaled, RetrievalHead):
    """The TeachCLIP head, which pools a video's frames by learned attention."""

    settings: TeachClipSettings

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.settings, dim = TeachClipSettings(**card.settings), card.features[0].dim
        self.inputs = [FeatureInput(dim, self.settings.frames, unit_rows=True, thinned=True)]
        self.temporal = Temporal(dim, self.settings)
        first, last = nn.Linear(dim, dim), nn.Linear(dim, 1)
        for layer, deviation in ((first, 0.02), (last, 0.02 * (self.settings.start == "clip"))):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)
        self.aggregator = nn.Sequential(first, nn.ReLU(), last)
        self.adapter = nn.Parameter(torch.zeros(dim, dim)) if self.settings.text_adapter else None

    def attend(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the videos' embeddings, and each frame's attention logit."""
        tokens = self.temporal(frames)
        logits = self.aggregator(tokens)[..., 0].masked_fill(~frames.any(2), -torch.inf)
        weights = (logits / 0.1).softmax(1)[..., None]
        return F.normalize((weights * F.normalize(tokens, dim=2)).sum(1)), logits

    def embed_videos(self, features: list[torch.Tensor]) -> torch.Tensor:
        return self.attend(features[0])[0]

    def embed_texts(self, texts: list[torch.Tensor]) -> torch.Tensor:
        vectors = F.normalize(texts[0])
        return vectors if self.adapter is None else F.normalize(vectors + vectors @ self.adapter)

    def loss(
        self, frames: torch.Tensor, texts: torch.Tensor, same_video: torch.Tensor, teacher_logits: list[torch.Tensor]
    ) -> torch.Tensor:
        """Return the contrastive loss plus both teaching losses. `teacher_logits` has each teacher's texts x videos."""
        videos, frame_logits = self.attend(frames)
        logits = self.scale * self.embed_texts([texts]) @ videos.T
        cosines = torch.einsum("bd,btd->bt", F.normalize(texts), frames) / self.settings.target_temperature
        return (
            self.settings.nce_weight * contrastive_loss(logits, same_video)
            + torch.stack([video_level_loss(logits, teacher) for teacher in teacher_logits]).mean()
            + 2 * frame_level_loss(frame_logits, cosines, frames.any(2), self.settings.frames)
        )


def video_level_loss(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Return the Pearson distance between the two tables' softmax, over their rows plus over their columns."""

    def distance(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        predicted = predicted.softmax(1) - 1 / predicted.shape[1]
        target = target.softmax(1) - 1 / target.shape[1]
        return 1 - ((predicted * target).sum(1) / (predicted.norm(dim=1) * target.norm(dim=1) + 1e-8)).mean()

    return distance(student, teacher) + distance(student.T, teacher.T)


def frame_level_loss(logits: torch.Tensor, cosines: torch.Tensor, is_frame: torch.Tensor, frames: int) -> torch.Tensor:
    """Return the cross-entropy of the student's frame attention against the frames' similarity to the text."""
    targets = cosines.masked_fill(~is_frame, -torch.inf).softmax(1)
    log_attention = logits.masked_fill(~is_frame, -torch.inf).log_softmax(1).masked_fill(~is_frame, 0)
    return -(targets * log_attention).sum() / (len(logits) * frames)
