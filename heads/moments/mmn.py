"""MMN's video side and its losses."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from framebank.heads.moments.settings import MomentSettings

_TEMPERATURE = 0.1


def resampled(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Unit rows, averaged into `count`. As in MMN's code, the last row can be dropped."""
    rows = F.normalize(rows.float())
    bounds = np.minimum(np.round(np.arange(count + 1) * len(rows) / count), len(rows) - 1).astype(int).tolist()
    return torch.stack([rows[first : max(stop, first + 1)].mean(0) for first, stop in itertools.pairwise(bounds)])


def valid_cells(clips: int, pooling: list[int]) -> torch.Tensor:
    """Cell (i, j) is clips i to j. The longer the spans, the fewer of them."""
    mask, offset = torch.eye(clips, dtype=torch.bool), 0
    for level, count in enumerate(pooling):
        for _ in range(count):
            offset += 1 << level
            firsts = torch.arange(0, max(clips - offset, 0), 1 << level)
            mask[firsts, firsts + offset] = True
    return mask


def max_map(clips: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Batch x channels x N x N from batch x channels x N."""
    count = clips.shape[2]
    from_i_on = clips[:, :, None].expand(-1, -1, count, -1).masked_fill(torch.ones_like(mask).tril(-1), -torch.inf)
    return from_i_on.cummax(3).values.masked_fill(~mask, 0)


class VideoSide(nn.Module):
    def __init__(self, dim: int, settings: MomentSettings) -> None:
        super().__init__()
        self._settings, width, kernel = settings, settings.width, settings.kernel
        self.mask = nn.Buffer(valid_cells(settings.clips, settings.pooling), persistent=False)
        self.cells = (self.mask.nonzero().numpy() + np.array([0, 1])) / settings.clips
        """Each valid cell's start and end, as shares of the video."""
        self.dropout, self.embed = nn.Dropout(settings.dropout), nn.Linear(dim, width)
        self.positions = nn.Parameter(torch.zeros(width, *self.mask.shape)) if settings.cell_positions else None
        self.blocks, seen = nn.ModuleList(), self.mask[None, None].float()
        for layer in range(settings.layers):
            padding = 0 if layer else (kernel - 1) * settings.layers // 2
            self.blocks.append(
                nn.Sequential(nn.Conv2d(width, width, kernel, 1, padding), nn.BatchNorm2d(width), nn.ReLU())
            )
            counts = F.conv2d(seen, torch.ones(1, 1, kernel, kernel), padding=padding).round()
            self.register_buffer(f"weights{layer}", torch.where(counts > 0, 1 / counts, 0), persistent=False)
            seen = (counts > 0).float()
        self.heads = nn.Linear(width, 2 * settings.joint)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """From videos x P x dim to videos x valid cells x 2 x joint: for the IoU head, and the contrastive one."""
        if self._settings.centre_rows:
            # What is left of a unit row is about a third as long.
            rows = (rows - rows.mean(1, keepdim=True)) * rows.shape[2] ** 0.5
        clips = self.embed(self.dropout(rows)).relu().unflatten(1, (self._settings.clips, -1)).mean(2)
        values = max_map(clips.transpose(1, 2), self.mask)
        values = values if self.positions is None else values + self.positions * self.mask
        values = values.contiguous(memory_format=torch.channels_last)
        for layer, block in enumerate(self.blocks):
            values = block(values) * self.get_buffer(f"weights{layer}")
        return F.normalize(self.heads(values.permute(0, 2, 3, 1)[:, self.mask]).unflatten(2, (2, -1)), dim=3)


def iou_loss(logits: torch.Tensor, overlaps: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return F.binary_cross_entropy_with_logits(logits, ((overlaps - low) / (high - low)).clamp(0, 1))


def contrastive_losses(
    cosines: torch.Tensor,
    owners: torch.Tensor,
    overlaps: torch.Tensor,
    mutual: torch.Tensor,
    positives: int,
    margin: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A positive cell against other sentences, and a sentence against other cells.

    `cosines` is sentences x videos x cells, `owners` each sentence's video, `overlaps` sentences x its own video's
    cells, and `mutual` the IoU of each two sentences' true spans.
    """
    logits, sentences = cosines.float() / _TEMPERATURE, torch.arange(len(owners), device=owners.device)
    own, best = logits[sentences, owners], overlaps.topk(min(positives, overlaps.shape[1])).indices
    positive = own.gather(1, best) - margin / _TEMPERATURE

    rivals = logits[:, owners[:, None], best].permute(1, 2, 0)
    is_rival = (owners[:, None] != owners) | (mutual < 0.5)
    for_cell = torch.cat([positive[..., None], rivals.masked_fill(~is_rival[:, None], -torch.inf)], dim=2).logsumexp(2)

    # As in MMN's code, a cell that overlaps well is not left out: its similarity is set to 0.
    is_own = (owners[:, None] == torch.arange(logits.shape[1], device=owners.device))[..., None]
    others = torch.where(is_own, (own * (overlaps < 0.5))[:, None], logits).flatten(1).logsumexp(1, keepdim=True)
    for_sentence = torch.logaddexp(torch.logaddexp(positive, others), torch.tensor(1e-6).log())
    return (for_cell - positive).mean(), (for_sentence - positive).mean()
