"""The `hf:` models that are not plain vision transformers. They run on transformers' own modules."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from framebank.extractors.backbones.hf_clip import text_tower_of
from framebank.extractors.backbones.modules import ModuleExtractor
from framebank.extractors.base import Checkpoint, Segment, loading
from framebank.extractors.text.clip_text import ClipText
from framebank.extractors.weights.hf_models import config_of, preprocess_for
from framebank.extractors.weights.state import State, built, read_state, renamed, take

# No config says how fast a model's clips run, so these come from each model's training recipe.
_XCLIP_SECONDS = 10.0  # X-CLIP's frames sample a whole Kinetics clip
_VIDEOMAE_FPS = 30 / 4  # on Kinetics; Something-Something's 12 / 2 is close, and no config names the data set
_VJEPA2_FPS = 4  # the encoder's, which stays frozen under the heads that are trained at other rates


class _TransformersModel(ModuleExtractor):
    """One of transformers' base models, which is loaded when the first picture comes."""

    _task_heads = r"^(classifier|lm_head)\."
    """The tensors that a checkpoint may hold beyond the base model's."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        self.preprocess = preprocess_for(checkpoint)

    @functools.cached_property
    def dim(self) -> int:  # type: ignore[override]
        return int(self._model.config.hidden_size)

    @functools.cached_property
    def _model(self) -> Any:
        with loading(self.checkpoint.card.name, self.checkpoint.path), torch.inference_mode(False):
            model = _base_model(config_of(self.checkpoint), self._state())
            return self.placed(self._without_unused_modules(model))

    def _state(self) -> State:
        return renamed(read_state(self.checkpoint.weights), [], self._task_heads)

    def _without_unused_modules(self, model: Any) -> Any:
        """Return the model without the submodules that a row does not depend on."""
        return model

    def _use_segments(self, frames: int, seconds: float) -> None:
        self.segment = Segment(frames, window=seconds, stride=seconds)
        self.batch_size = 1 if self.device.type == "cpu" else max(1, 64 // frames)


class ImageModel(_TransformersModel):
    """BEiT, or a DINOv2 with registers or gated MLPs. A row is the model's pooled output."""

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        with self.lowered():
            return self._model(self.normalised(pixels)).pooler_output


class VideoMae(_TransformersModel):
    """VideoMAE. A row is the mean of the tokens, through the norm that a fine-tuned checkpoint has for it."""

    _task_heads = r"^(classifier|fc_norm|decoder|encoder_to_decoder)\.|^mask_token$"

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        frames = config_of(checkpoint).get("num_frames", 16)
        self._use_segments(frames, frames / _VIDEOMAE_FPS)
        norm = take(read_state(checkpoint.weights), "fc_norm.")
        self._norm = built(lambda: torch.nn.LayerNorm(len(norm["weight"])), norm) if norm else torch.nn.Identity()
        self._norm.to(device, torch.float32)

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        with self.lowered():
            return self._norm(self._model(self.normalised(pixels)).last_hidden_state.float().mean(1))


class VJepa2(_TransformersModel):
    """V-JEPA 2. A row is the mean of its encoder's tokens."""

    _task_heads = r"^(classifier|pooler)\."

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        frames = config_of(checkpoint).get("frames_per_clip", 64)
        self._use_segments(frames, frames / _VJEPA2_FPS)

    def _without_unused_modules(self, model: Any) -> Any:
        del model.predictor
        return model

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        with self.lowered():
            return self._model.get_vision_features(self.normalised(pixels)).float().mean(1)


class XClip(_TransformersModel):
    """Microsoft's X-CLIP. A row is its video embedding, and a query is its text embedding.

    X-CLIP itself adjusts a text to each video's patches before it compares the two. That step is left out, since it
    would need all patches in the store and a pass of the model over all of them for each query.
    """

    keeps_texts_apart = True

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        config = config_of(checkpoint)
        vision = config.get("vision_config_dict") or config.get("vision_config") or {}
        self._use_segments(vision.get("num_frames", 8), _XCLIP_SECONDS)
        self.dim = config.get("projection_dim", 512)

    def _without_unused_modules(self, model: Any) -> Any:
        del model.text_model, model.prompts_generator
        return model

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        with self.lowered():
            return self._model.get_video_features(self.normalised(pixels)).pooler_output

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        return self.text_tower.encode(texts)

    def token_ids(self, text: str) -> list[int]:
        return self.text_tower.token_ids(text)

    @functools.cached_property
    def text_tower(self) -> ClipText:
        """Load the text encoder on first use."""
        with loading(self.checkpoint.card.name, self.checkpoint.path):
            return text_tower_of(self.checkpoint, self.device, self.texts_in_int16)


def _base_model(settings: dict[str, Any], state: State) -> Any:
    """Build transformers' base model from exactly these tensors."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    with _quiet():
        # Left to itself or to the config, transformers would fetch kernels from the hub, and run them.
        model, report = MODEL_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            use_kernels=False,
            attn_implementation="sdpa",
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise ValueError(f"the tensor {min(report['missing_keys'])} is missing, and would be random")
    if report["unexpected_keys"]:
        raise ValueError(f"the tensor {min(report['unexpected_keys'])} is unexpected")
    return model.eval().requires_grad_(False)


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep transformers' progress bar and its report out of the job's log."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
