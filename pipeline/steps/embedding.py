"""The step that embeds frames or segments with a backbone."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from framebank.errors import FramebankError
from framebank.extractors import registry
from framebank.extractors.base import Checkpoint, loading
from framebank.pipeline.steps.step import Computation, Step
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Label

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Embedding(Step):
    spec: FeatureSpec
    checkpoint: Checkpoint
    hints: dict[str, str] = field(compare=False)
    """Where the `weights` and the `shots` were found, as the user named them, and the weights' hub `revision`."""
    precision: str = "auto"

    def load(self, device: torch.device) -> Computation:
        import torch

        model = registry.load(self.checkpoint, device, "int8" if self.spec.int8 else self.precision)
        with loading(self.spec.model, None), torch.inference_mode():
            model.warm_up()
        return Computation(
            model.encode, model.dim, model.preprocess, model.segment, model.batch_size, model.precision, model.notices
        )

    def label(self) -> Label:
        return Label(self.spec, self.hints)

    def computation_key(self) -> Hashable:
        return self.spec.model, self.spec.weights, self.spec.int8

    def memory_bytes(self) -> int:
        # Weights that are kept in fp16 double as they load.
        return sum(2 * path.stat().st_size for path in (*self.checkpoint.weights, *self.checkpoint.companions.values()))

    def needs_cpu(self) -> bool:
        return self.spec.int8

    def on_this_node(self) -> Step:
        checkpoint = registry.resolve(self.hints["weights"], self.spec.weights, self.hints.get("revision"))
        if checkpoint.digest != self.spec.weights:
            raise FramebankError(f"its {checkpoint.path} are not the driver's weights")
        return replace(self, checkpoint=checkpoint)
