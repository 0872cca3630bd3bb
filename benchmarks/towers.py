"""The peer's models, from uint8 pixels to rows, on the modules of each model's own library."""

from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.usual_script import ARCHITECTURE
from framebank.extractors.base import CLIP_MEAN, CLIP_STD, Preprocess

CLIP_PREPROCESS = Preprocess((224, 224), 224, "bicubic", CLIP_MEAN, CLIP_STD)
CLIP_BATCH_SIZES = (8, 16)


class Tower(torch.nn.Module):
    """A library's model after the normalisation of its pixels. A subclass says how the model gives a row."""

    def __init__(self, model: torch.nn.Module, preprocess: Preprocess) -> None:
        super().__init__()
        self.model = model
        self.mean, self.std = (255 * torch.tensor(values).view(3, 1, 1) for values in (preprocess.mean, preprocess.std))
        self.eval().requires_grad_(False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.rows((pixels.float() - self.mean) / self.std)

    def rows(self, pictures: torch.Tensor) -> torch.Tensor:
        """Call timm's and torchvision's models without their classifier."""
        if hasattr(self.model, "forward_head"):
            return self.model.forward_head(self.model.forward_features(pictures), pre_logits=True)
        *layers, _ = self.model.children()
        for layer in layers:
            pictures = layer(pictures)
        return pictures.flatten(1)


class ClipTower(Tower):
    """open_clip's CLIP. Only the class token goes through the last block."""

    def rows(self, pictures: torch.Tensor) -> torch.Tensor:
        visual = self.model.visual
        tokens = visual._embeds(pictures)
        *blocks, last = visual.transformer.resblocks
        for block in blocks:
            tokens = block(tokens)
        normed = last.ln_1(tokens)
        class_token = tokens[:, :1] + last.attention(normed[:, :1], normed, normed)
        class_token = class_token + last.mlp(last.ln_2(class_token))
        return visual.ln_post(class_token[:, 0]) @ visual.proj


class SiglipTower(Tower):
    """transformers' SiglipVisionModel."""

    def rows(self, pictures: torch.Tensor) -> torch.Tensor:
        return self.model(pictures).pooler_output


class BlipTower(Tower):
    """transformers' BlipForImageTextRetrieval. Only the class token goes through the last block's MLP."""

    def rows(self, pictures: torch.Tensor) -> torch.Tensor:
        vision = self.model.vision_model
        tokens = vision.embeddings(pictures)
        *blocks, last = vision.encoder.layers
        for block in blocks:
            tokens = block(tokens)
        class_token = tokens[:, 0] + last.self_attn(last.layer_norm1(tokens))[0][:, 0]
        class_token = class_token + last.mlp(last.layer_norm2(class_token))
        return self.model.vision_proj(vision.post_layernorm(class_token))


class Blip2Tower(Tower):
    """transformers' Blip2ForImageTextRetrieval. A row is the mean of the queries' unit vectors, at unit length."""

    def rows(self, pictures: torch.Tensor) -> torch.Tensor:
        tokens = self.model.vision_model(pictures).last_hidden_state
        queries = self.model.query_tokens.expand(pictures.shape[0], -1, -1)
        outputs = self.model.qformer(queries, encoder_hidden_states=tokens).last_hidden_state
        return F.normalize(F.normalize(self.model.vision_projection(outputs), dim=-1).mean(1))


class CsnTower(Tower):
    """PyTorchVideo's CSN, without its head."""

    def rows(self, pictures: torch.Tensor) -> torch.Tensor:
        values = pictures.transpose(1, 2)
        for block in self.model.blocks[:-1]:
            values = block(values)
        return values.mean((2, 3, 4))


def clip_b32(weights: Path) -> Tower:
    """Return the tower of CLIP ViT-B/32 with these weights."""
    import open_clip

    return ClipTower(open_clip.create_model(ARCHITECTURE, str(weights)), CLIP_PREPROCESS)
