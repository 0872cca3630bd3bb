"""BEiT, on timm's modules. Its feature is the normed mean of the patch tokens."""

import torch
from timm.models.beit import Beit as TimmBeit

from framebank.extractors.backbones.modules import ModuleExtractor
from framebank.extractors.base import Checkpoint, Preprocess
from framebank.extractors.weights.state import built, count_of, read_state, renamed


class Beit(ModuleExtractor):
    """BEiT without its classifier, at the width and depth of the checkpoint."""

    preprocess = Preprocess((224, 224), 248, "bicubic", (0.5,) * 3, (0.5,) * 3)

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = renamed(read_state(checkpoint.weights), [], discard=r"^head\.|relative_position_index")
        self.dim = state["cls_token"].shape[-1]

        def make_model() -> TimmBeit:
            return TimmBeit(
                embed_dim=self.dim,
                depth=count_of(state, "blocks."),
                num_heads=self.dim // 64,
                use_abs_pos_emb=False,
                use_rel_pos_bias=True,
                init_values=1e-5,
                num_classes=0,
            )

        self.model = self.placed(built(make_model, state))
        for block in self.model.blocks:
            # Otherwise attention reads the weight of its layer, instead of calling it.
            block.attn.qkv_bias_separate = True

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        with self.lowered():
            return self.model(self.normalised(pixels))
