"""The optimisers and learning-rate schedules of the published recipes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from framebank.heads.training.settings import Settings


class _BertAdam(torch.optim.Optimizer):
    """AdamW without bias correction, as CLIP4Clip and its descendants train."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                first, second = (state.setdefault(name, torch.zeros_like(weight)) for name in ("first", "second"))
                first.lerp_(weight.grad, 0.1)
                second.lerp_(weight.grad.square(), 0.02)
                weight.sub_(first / (second.sqrt() + 1e-6) + group["weight_decay"] * weight, alpha=group["lr"])


def optimiser_for(model: torch.nn.Module, settings: Settings, speeds: dict[str, float]) -> torch.optim.Optimizer:
    """`speeds` multiplies the learning rate of parameters by the start of their names. Only matrices decay."""
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        speed = next((speed for start, speed in speeds.items() if name.startswith(start)), 1.0)
        groups.setdefault((speed, settings.weight_decay * (weight.ndim > 1)), []).append(weight)
    listed = [{"params": own, "speed": speed, "weight_decay": decay} for (speed, decay), own in groups.items()]
    if settings.optimiser == "rmsprop":
        return torch.optim.RMSprop(listed, settings.lr)
    if settings.optimiser == "bertadam":
        return _BertAdam(listed, {"lr": settings.lr})
    return torch.optim.AdamW(listed, settings.lr, betas=(0.9, 0.99), fused=True)


def rate_factor(settings: Settings, epochs_done: float, results: Sequence[float]) -> float:
    """`results` has the validation result of each finished epoch."""
    if settings.schedule == "cosine":
        progress = epochs_done / settings.epochs
        return progress / 0.1 if progress < 0.1 else (1 + math.cos(math.pi * progress)) / 2
    if settings.schedule == "steps":
        return 0.1 ** sum(milestone <= len(results) for milestone in settings.milestones)
    factor, best, without_gain = 1.0, -math.inf, 0
    for result in results if settings.schedule == "plateau" else ():
        best, without_gain = (result, 0) if result > best * (1 + 1e-4) else (best, without_gain + 1)
        factor *= 0.99 * (0.5 if without_gain == 3 else 1)
        without_gain %= 3
    return factor
