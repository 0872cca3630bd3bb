"""Video-LLaMA's video Q-Former, without its language model. A row is the mean of its 32 outputs."""

import torch

from framebank.extractors.backbones import blip2
from framebank.extractors.base import Checkpoint, Segment
from framebank.extractors.weights.state import State, check_nothing_left, read_state, renamed

_TO_THE_LANGUAGE_MODEL = r"^(t5_proj|llama_proj|llama_model)\.|position_ids$"


class VideoLlama(blip2.FirstStage):
    """BLIP-2's first stage on each frame, followed by a second Q-Former over a segment's frames."""

    # These frames are the ones that frame models get at 2 fps, so a job with both kinds decodes them once.
    segment: Segment = Segment(frames=8, window=4.0, stride=4.0)

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str) -> None:
        super().__init__(checkpoint, device, precision)
        state = self.read_first_stage()
        state |= renamed(read_state(checkpoint.weights), blip2.QFORMER_NAMES, _TO_THE_LANGUAGE_MODEL)
        self.load_first_stage(state)
        self.video_qformer = self.placed(blip2.qformer(state, "video_qformer.", cross_attention_frequency=1))
        self.video_queries, self.frame_positions = (
            state.pop(name).to(device, torch.float32)
            for name in ("video_query_tokens", "video_frame_position_embedding.weight")
        )
        check_nothing_left(state)
        self.dim = self.video_queries.shape[-1]
        self.batch_size = max(1, self.batch_size // self.segment.frames)

    def read_first_stage(self) -> State:
        files = self.checkpoint.companions
        frame_weights = [files["blip2_pretrained_flant5xxl.pth"]]
        return blip2.first_stage_state(frame_weights, files.get("eva_vit_g.pth"), _TO_THE_LANGUAGE_MODEL)

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        clips, frames = pixels.shape[:2]
        tokens = self.query_outputs(pixels.flatten(0, 1)).unflatten(0, (clips, frames))
        tokens = (tokens + self.frame_positions[:frames, None]).flatten(1, 2)
        queries = self.video_queries.expand(clips, -1, -1)
        return self.video_qformer(queries, encoder_hidden_states=tokens).last_hidden_state.mean(1)
