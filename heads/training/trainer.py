"""The training loop: seeded, stopped early, and resumed after a kill to the same result."""

import copy
import io
import logging
import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

from framebank.errors import FramebankError
from framebank.heads.training.curves import draw_curves
from framebank.heads.training.optimisers import optimiser_for, rate_factor
from framebank.heads.training.settings import Settings
from framebank.spelling import option
from framebank.system.atomic import write_atomically

log = logging.getLogger("framebank")

STATE = "training/state.pt"
SAVE_SECONDS = 30.0
"""The state is saved at most this often."""


class TrainingTask(ABC):
    """What the trainer needs of a head: its model, its loss and its validation."""

    model: torch.nn.Module
    examples: int
    monitor: str
    """The validation result to maximise."""
    speeds: dict[str, float] = {}
    """Factors on the learning rate, by the prefix of a parameter's name."""

    @abstractmethod
    def loss(self, batch: np.ndarray, epoch: int) -> torch.Tensor:
        """Return the loss of the examples with these numbers. Epochs count from 1."""

    @abstractmethod
    def validate(self, model: Any) -> dict[str, float]:
        """Return the validation results of `model`, which is in eval mode and may be an averaged copy."""


@dataclass
class _Progress:
    """How far a training has come. It is saved with the weights, so that a killed one resumes."""

    history: list[dict[str, float]] = field(default_factory=list)
    """A record per epoch. Epoch 0 is the untrained head, which may stay the best."""
    best: dict[str, torch.Tensor] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    """The loss of each step so far in the unfinished epoch."""


class Trainer:
    """Trains a task, and saves its state in `folder` from time to time."""

    def __init__(self, task: TrainingTask, settings: Settings, folder: Path) -> None:
        self._task, self._settings, self._folder = task, settings, folder
        self._optimiser = optimiser_for(task.model, settings, task.speeds)
        self._validated_model = copy.deepcopy(task.model) if settings.average else task.model
        self._progress = _Progress()
        self._last_save_time = time.monotonic()
        # A last batch of a single example is left out, since a contrastive loss needs a negative.
        self._steps_per_epoch = max(1, math.ceil((task.examples - 1) / settings.batch_size))

    def fit(self) -> dict[str, Any]:
        """Train, leave the best weights in the task's model, and return the best epoch's record."""
        self._resume()
        history, settings = self._progress.history, self._settings
        if not history:
            self._validate()
        while len(history) <= settings.epochs and self._epochs_without_gain() < settings.patience:
            self._run_epoch(len(history))
            self._validate()
            self._save_if_due()
        draw_curves(self._folder, history)
        self._task.model.load_state_dict(self._progress.best)
        self._task.model.eval()
        return self.best_epoch() | {"epochs_run": len(history) - 1}

    def step(self, batch: np.ndarray, epoch: int, step_number: int) -> float:
        """Take one optimiser step on a batch, and return its loss."""
        settings, model = self._settings, self._task.model.train()
        # Seeded by its epoch and number, a step is the same whether or not the run was resumed before it.
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, epoch, step_number]).generate_state(1)[0]))
        results = [record[self._task.monitor] for record in self._progress.history[1:]]
        rate = settings.lr * rate_factor(settings, epoch - 1 + (step_number + 1) / self._steps_per_epoch, results)
        for group in self._optimiser.param_groups:
            group["lr"] = rate * group["speed"]
        self._optimiser.zero_grad()
        loss = self._task.loss(batch, epoch)
        if not loss.isfinite():
            raise FramebankError(
                f"{self._folder}: the loss is not finite in epoch {epoch}; try a lower {option('settings', 'lr')}"
            )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        self._optimiser.step()
        if settings.average:
            self._update_average(steps_done=(epoch - 1) * self._steps_per_epoch + step_number)
        return loss.item()

    def _update_average(self, steps_done: int) -> None:
        """Move the averaged weights towards the trained ones."""
        # The first steps count for more, so that the average soon leaves the untrained weights behind.
        share = max(1 - self._settings.average, 3 / (3 + steps_done))
        trained_tensors = self._task.model.state_dict().values()
        for averaged, trained in zip(self._validated_model.state_dict().values(), trained_tensors, strict=True):
            if averaged.is_floating_point():
                averaged.lerp_(trained, share)
            else:
                averaged.copy_(trained)

    def _run_epoch(self, epoch: int) -> None:
        """Take the steps of an epoch that have not been taken yet."""
        batch_size, losses = self._settings.batch_size, self._progress.losses
        order = np.random.default_rng([self._settings.seed, epoch]).permutation(self._task.examples)
        console, last_log_time = Console(stderr=True), time.monotonic()
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            steps = range(len(losses), self._steps_per_epoch)
            for step_number in bar.track(steps, description=f"epoch {epoch}/{self._settings.epochs}"):
                losses.append(
                    self.step(order[step_number * batch_size : (step_number + 1) * batch_size], epoch, step_number)
                )
                self._save_if_due()
                if not console.is_terminal and time.monotonic() - last_log_time > 60:
                    log.info("epoch %d: step %d of %d", epoch, step_number + 1, self._steps_per_epoch)
                    last_log_time = time.monotonic()

    def _validate(self) -> None:
        """Add an epoch's record to the history, and keep its weights if it is the best so far."""
        progress = self._progress
        with torch.no_grad():
            record = {"epoch": len(progress.history)} | self._task.validate(self._validated_model.eval())
        if progress.losses:
            record["loss"] = float(np.mean(progress.losses))
        progress.history.append(record)
        progress.losses.clear()
        if self.best_epoch() is record:
            progress.best = {
                name: tensor.to("cpu", copy=True) for name, tensor in self._validated_model.state_dict().items()
            }
        log.info("%s", ", ".join(f"{name} {value:.4g}" for name, value in record.items()))

    def best_epoch(self) -> dict[str, float]:
        return max(self._progress.history, key=lambda record: record[self._task.monitor])

    def _epochs_without_gain(self) -> int:
        """Count the epochs since the best one. Epoch 0 is left out, or a lucky start would end a slow training."""
        results = [record[self._task.monitor] for record in self._progress.history[1:]]
        return len(results) - 1 - int(np.argmax(results)) if results else 0

    def _stateful_objects(self) -> dict[str, Any]:
        """Return the objects whose state dicts are saved for resuming, by their keys in the saved state."""
        objects = {"model": self._task.model, "optimiser": self._optimiser}
        return objects | ({"average": self._validated_model} if self._settings.average else {})

    def _save_if_due(self) -> None:
        if time.monotonic() - self._last_save_time >= SAVE_SECONDS:
            state = {name: stateful.state_dict() for name, stateful in self._stateful_objects().items()} | vars(
                self._progress
            )
            (self._folder / STATE).parent.mkdir(parents=True, exist_ok=True)
            # torch would report a full disk as a RuntimeError that does not name the cause.
            torch.save(state, data := io.BytesIO())
            write_atomically(self._folder / STATE, data.getbuffer())
            if not self._progress.losses:
                draw_curves(self._folder, self._progress.history)
            self._last_save_time = time.monotonic()

    def _resume(self) -> None:
        """Load the state of an interrupted training, if the folder has one."""
        if (self._folder / STATE).exists():
            state = torch.load(self._folder / STATE, "cpu", weights_only=True)
            for name, stateful in self._stateful_objects().items():
                stateful.load_state_dict(state.pop(name))
            self._progress = _Progress(**state)
            log.info("resuming in epoch %d", len(self._progress.history))
