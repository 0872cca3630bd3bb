"""What the retrieval heads share: the way from stored rows to their inputs, and the settings of their score."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field

from framebank.heads.training.settings import Settings
from framebank.pipeline.store.blocks import Block


class FeatureInput(NamedTuple):
    """How a head takes one feature: as units x frames x dim, where a unit is a video or a shot.

    A frame of zeros is padding.
    """

    dim: int
    frames: int = 0
    """The most frames to take. With 0, the mean of all rows is the one frame."""
    unit_rows: bool = False
    """Whether each row is scaled to length 1."""
    thinned: bool = False
    """Whether a unit with too many rows gives evenly spaced rows as its frames. Otherwise it gives its first rows."""

    def of(self, block: Block) -> torch.Tensor:
        """Turn a block of stored rows into the head's input."""
        rows = torch.from_numpy(block.rows.features).float()
        row_counts = np.diff(block.bounds)[:, None]
        if rows.shape[1] != self.dim:
            # A row that holds several vectors counts as their mean.
            rows = rows.view(len(rows), -1, self.dim).mean(1)
        if self.unit_rows:
            rows = rows / rows.norm(dim=1, keepdim=True).clamp_min(1e-12)
        if not self.frames:
            return F.embedding_bag(torch.arange(len(rows)), rows, torch.from_numpy(block.bounds[:-1]))[:, None]
        frame_slots = np.arange(min(self.frames, row_counts.max()))
        stride = np.maximum((row_counts - 1) / max(self.frames - 1, 1), 1) if self.thinned else 1
        row_numbers = block.bounds[:-1, None] + np.minimum((frame_slots * stride + 1e-6).astype(int), row_counts - 1)
        return rows[row_numbers] * torch.from_numpy(frame_slots < row_counts)[..., None]


class RetrievalSettings(Settings):
    """Adds the penalty on a window that matches generic sentences. The defaults are those of search without a head."""

    penalty_weight: float = Field(2 / 3, ge=0, le=1)
    """With 0 there is no penalty."""
    penalty_neighbours: int = Field(32, ge=1, le=256)


class RetrievalHead(torch.nn.Module, ABC):
    """A head that embeds videos and texts at unit length, so that their inner product is their similarity."""

    settings: RetrievalSettings
    inputs: list[FeatureInput]
    pools_short_videos = True
    """Whether a video or shot of one window has a single embedding, and not one for each row."""

    @abstractmethod
    def embed_videos(self, features: list[torch.Tensor]) -> torch.Tensor: ...

    @abstractmethod
    def embed_texts(self, texts: list[torch.Tensor]) -> torch.Tensor: ...
