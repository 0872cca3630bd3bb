"""OpenAI's CLIP, its video fine-tunes, and any other open_clip model."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from framebank.errors import FramebankError, UsageError
from framebank.extractors.backbones.modules import ModuleExtractor, replace_linears
from framebank.extractors.base import CLIP_MEAN, CLIP_STD, Checkpoint, Extractor, Preprocess, loading
from framebank.extractors.linear.layers import INTEGER_PRECISIONS, Affine, exact_dtype
from framebank.extractors.text.clip_text import ClipText, clip_block
from framebank.extractors.transformer.block import TransformerShape
from framebank.extractors.transformer.vit import VisionTransformer
from framebank.extractors.weights.state import (
    State,
    TensorReader,
    check_nothing_left,
    count_of,
    read_state,
    renamed,
    take,
)
from framebank.spelling import option

_PLAIN_VIT_SETTINGS = {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio"}


class _ClipImageEncoder:
    """CLIP's vision transformer and its projection, from uint8 pixels to embeddings."""

    def __init__(self, model: Extractor, tensors: TensorReader, heads: int, depth: int, quick_gelu: bool) -> None:
        kernel = tensors["conv1.weight"]
        self.transformer = VisionTransformer(
            model,
            TransformerShape(heads, eps=1e-5, activation="quick_gelu" if quick_gelu else "gelu"),
            patches=Affine(kernel, torch.zeros(len(kernel))),
            positions=tensors["positional_embedding"],
            read_block=functools.partial(clip_block, tensors),
            depth=depth,
            class_token=tensors["class_embedding"],
            input_norm=tensors.affine("ln_pre"),
        )
        projection = tensors["proj"].T
        head = Affine(projection, torch.zeros(len(projection))).after_norm(tensors.affine("ln_post"))
        self._head = head.to(model.device, exact_dtype(model.precision))
        self.dim = len(projection)
        tensors.check_all_read()

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        pooled = self.transformer(pixels)[:, 0].to(self._head.weight.dtype)
        return F.linear(F.layer_norm(pooled, pooled.shape[1:]), self._head.weight, self._head.bias)


class Clip(Extractor):
    """OpenAI's ViT models. Each side is loaded when it is first used."""

    half_is_safe = True
    has_int16 = has_int8 = True
    keeps_texts_apart = True
    resize_before_crop: int | None = None
    text_tokens = 77

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = self._vision_state()
        patch = state["conv1.weight"].shape[-1]
        side = patch * math.isqrt(len(state["positional_embedding"]) - 1)
        self.preprocess = self._preprocess_for(side)
        self.dim = state["proj"].shape[1]

    @functools.cached_property
    def batch_size(self) -> int:  # type: ignore[override]
        return self._image_encoder.transformer.batch_size

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._image_encoder(pixels)

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        return self.text_tower.encode(texts)

    def token_ids(self, text: str) -> list[int]:
        return self.text_tower.token_ids(text)

    def word_table(self) -> torch.nn.Embedding:
        return torch.nn.Embedding.from_pretrained(self.text_tower.words)

    def encode_prompts(
        self, texts: Sequence[str], contexts: torch.Tensor, context_indices: Sequence[int]
    ) -> torch.Tensor:
        return self.text_tower.encode(texts, contexts, context_indices)

    @functools.cached_property
    def text_tower(self) -> ClipText:
        """Load the text encoder on first use."""
        with loading(self.checkpoint.card.name, self.checkpoint.path):
            return self._load_text_tower()

    @functools.cached_property
    def _image_encoder(self) -> _ClipImageEncoder:
        with loading(self.checkpoint.card.name, self.checkpoint.path):
            state = self._vision_state()
            heads, quick_gelu = self._vision_settings(len(state["conv1.weight"]))
            depth = count_of(state, "transformer.resblocks.")
            return _ClipImageEncoder(self, TensorReader(state), heads, depth, quick_gelu)

    def _load_text_tower(self) -> ClipText:
        state = renamed(self._state(), [], discard=r"^visual\.|^logit_scale$")
        return ClipText(state, self.text_tokens, self.device, self.texts_in_int16)

    def _preprocess_for(self, side: int) -> Preprocess:
        return Preprocess((side, side), self.resize_before_crop or side, "bicubic", CLIP_MEAN, CLIP_STD)

    def _vision_settings(self, width: int) -> tuple[int, bool]:
        """Return the number of attention heads, and whether the activation is QuickGELU."""
        return width // 64, True

    def _vision_state(self) -> State:
        return take(self._state(), "visual.")

    def _state(self) -> State:
        """Read the checkpoint's tensors, under OpenAI's names."""
        return renamed(read_state(self.checkpoint.weights), [], "^(input_resolution|context_length|vocab_size)$")


class ActionClip(Clip):
    """CLIP as ActionCLIP tuned it, frame by frame. Its temporal head is kept apart in the file, and is not used."""

    resize_before_crop = 256


class Clip4Clip(Clip):
    """CLIP as CLIP4Clip tuned it, frame by frame, without a temporal head."""

    text_tokens = 32

    def _state(self) -> State:
        temporal = r"^(frame_position_embeddings|transformerClip|lstm_visual)\."
        state = renamed(read_state(self.checkpoint.weights), [], temporal)
        clip = take(state, "clip.")
        check_nothing_left(state)
        return clip


class OpenClip(ModuleExtractor):
    """Any open_clip model. Plain ViT towers run on the fast transformer, the rest on open_clip's modules."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        import open_clip

        self._name, settings, options = _creation_options(checkpoint)
        vision = settings["vision_cfg"]
        is_plain_vit = set(vision) <= _PLAIN_VIT_SETTINGS and isinstance(vision.get("layers"), int)
        self.has_int8 = is_plain_vit
        super().__init__(checkpoint, device, precision)
        self.half_is_on_trial &= not is_plain_vit
        self._model = open_clip.create_model(self._name, require_pretrained=True, **options).eval()
        self.preprocess = _preprocess(self._model.visual.preprocess_cfg)
        self._image_encoder = None
        if is_plain_vit:
            state = self._model.visual.state_dict()
            heads = vision["width"] // vision.get("head_width", 64)
            tensors = TensorReader(state)
            self._image_encoder = _ClipImageEncoder(
                self, tensors, heads, vision["layers"], settings.get("quick_gelu", False)
            )
            self.batch_size = self._image_encoder.transformer.batch_size
            self._model.visual = torch.nn.Identity()
        self._model.to(device).requires_grad_(False)
        if self.precision in INTEGER_PRECISIONS:
            replace_linears(self._model, "int16", device, keeps_weights=True)
        self.dim = settings["embed_dim"]

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        if self._image_encoder:
            return self._image_encoder(pixels)
        with self.lowered():
            return self._model.encode_image(self.normalised(pixels), normalize=False)

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        return self._model.encode_text(self._tokenizer(list(texts)).to(self.device), normalize=False)

    def token_ids(self, text: str) -> list[int]:
        return self._tokenizer([text])[0].tolist()

    def word_table(self) -> torch.nn.Embedding | None:
        return getattr(getattr(self._model, "text", self._model), "token_embedding", None)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import open_clip

        return open_clip.get_tokenizer(self._name)


def published_file(architecture_and_tag: str) -> tuple[str, str]:
    """Return the hub repository and the file name of open_clip's `ARCH/TAG`."""
    import open_clip

    architecture, _, tag = architecture_and_tag.partition("/")
    if open_clip.get_model_config(architecture) is None:
        raise UsageError(f"open_clip has no architecture {architecture!r}")
    address = open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub")
    if not address:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
        raise UsageError(f"{tag!r} is neither a path nor a tag of {architecture} on the hub; its tags: {tags}")
    repo, _, name = address.rpartition("/")
    return repo, name or "open_clip_model.safetensors"


def _creation_options(checkpoint: Checkpoint) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return open_clip's model name, config and creation arguments for a checkpoint.

    A bare weights file says neither its activation nor its preprocessing, and open_clip would guess both silently.
    Both come from the tag, or from the config beside the file.
    """
    import open_clip

    architecture, _, tag = str(checkpoint.card.architecture).partition("/")
    config = checkpoint.path.with_name("open_clip_config.json")
    if not tag and config.is_file():
        settings = json.loads(config.read_bytes())["model_cfg"]
        if checkpoint.path.name == "open_clip_model.safetensors":
            return f"local-dir:{config.parent}", settings, {}
    published = open_clip.get_pretrained_cfg(architecture, tag) if tag else None
    if not published:
        raise FramebankError(
            f"{checkpoint.path}: its activation and preprocessing are unknown. Name a folder that holds "
            "open_clip_model.safetensors and open_clip_config.json, or name the published tag that it shares "
            f"them with: {option('model')} open_clip:{architecture}/TAG={checkpoint.path}"
        )
    settings = open_clip.get_model_config(architecture)
    settings["quick_gelu"] = settings.get("quick_gelu", False) or published.get("quick_gelu", False)
    preprocess = {key: published[key] for key in ("mean", "std", "interpolation", "resize_mode")}
    options = {
        "pretrained": str(checkpoint.path),
        "force_quick_gelu": settings["quick_gelu"],
        "force_preprocess_cfg": preprocess,
    }
    return architecture, settings, options


def _preprocess(settings: dict[str, Any]) -> Preprocess:
    """Translate open_clip's preprocessing settings, or raise UsageError if they are not supported."""
    height, width = (settings["size"],) * 2 if isinstance(settings["size"], int) else settings["size"]
    squash = settings["resize_mode"] == "squash"
    if not squash and (settings["resize_mode"] != "shortest" or height != width):
        raise UsageError(f"open_clip's resize mode {settings['resize_mode']!r} at this size is not supported")
    return Preprocess(
        size=(height, width),
        resize=(height, width) if squash else height,
        interpolation="bilinear" if settings["interpolation"] == "bilinear" else "bicubic",
        mean=tuple(settings["mean"]),
        std=tuple(settings["std"]),
    )
