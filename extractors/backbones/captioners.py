"""Writing a caption for a picture, with the search settings that LAVIS has for each model."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch
from transformers import AutoTokenizer, Blip2ForConditionalGeneration, BlipTextLMHeadModel
from transformers.utils import logging

from framebank.extractors.backbones import blip, lavis
from framebank.extractors.base import ModelCard, Preprocess, normalised
from framebank.extractors.weights.finding import find_checkpoint, hub_folder
from framebank.extractors.weights.state import built, check_nothing_left, read_state, renamed, take

_MAX_TOKENS = 30


class Captioner(ABC):
    """A loaded model that describes pictures in words."""

    preprocess: Preprocess

    @abstractmethod
    def __call__(self, pixels: torch.Tensor) -> list[str]:
        """Return one caption per picture, for resized uint8 pixels on the device."""


class BlipCaptioner(Captioner):
    """BLIP's caption decoder, which continues a fixed prompt by beam search."""

    _PROMPT = "a picture of "

    def __init__(self, card: ModelCard, local: Path | None, device: torch.device) -> None:
        checkpoint = find_checkpoint(card, local)
        self.checkpoint, self.device, self.precision = checkpoint, device, "fp32"
        # A pre-training checkpoint has the retrieval layers too.
        unused = r"^\w+_m\.|queue|^temp$|position_ids$|^(text_encoder|vision_proj|text_proj|itm_head)\."
        state = renamed(read_state(checkpoint.weights), lavis.VISION_NAMES, unused)
        self.preprocess, vision_width = lavis.vision_input(state, None)
        self._vision = lavis.VisionTower(self, state)
        text = take(state, "text_decoder.")
        check_nothing_left(state)
        # safetensors keeps one of each pair of tied tensors.
        text.setdefault("cls.predictions.decoder.weight", text["bert.embeddings.word_embeddings.weight"])
        text.setdefault("cls.predictions.decoder.bias", text["cls.predictions.bias"])
        config = blip.text_config(take(dict(text), "bert."), vision_width)
        self._decoder = built(lambda: BlipTextLMHeadModel(config), text).to(device, torch.float32)
        self._tokenizer = lavis.Tokenizer(checkpoint.companions["vocab.txt"], device)

    def __call__(self, pixels: torch.Tensor) -> list[str]:
        ids, _ = self._tokenizer([self._PROMPT] * len(pixels), _MAX_TOKENS)
        # The prompt opens with [DEC] in place of [CLS], and loses its [SEP], which would end the caption.
        prompt, separator = ids[:, :-1], int(ids[0, -1])
        prompt[:, 0] = self._decoder.config.bos_token_id
        caption_ids = self._decoder.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            encoder_hidden_states=self._vision(pixels),
            num_beams=3,
            min_length=10,
            max_length=_MAX_TOKENS,
            eos_token_id=separator,
            pad_token_id=0,
        )
        return self._tokenizer.word_piece.decode_batch(caption_ids[:, prompt.shape[1] :].tolist())


class Blip2Captioner(Captioner):
    """Any BLIP-2 with a language model, in transformers' layout."""

    def __init__(self, card: ModelCard, local: Path | None, device: torch.device) -> None:
        folder = local or hub_folder(card)
        logging.disable_progress_bar()
        # Flan-T5 was trained in bf16 and overflows in fp16.
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        # transformers would otherwise fetch kernels from the hub, and run them.
        self._model, report = Blip2ForConditionalGeneration.from_pretrained(
            folder,
            use_kernels=False,
            local_files_only=True,
            use_safetensors=True,
            output_loading_info=True,
            dtype=dtype,
        )
        for kind in ("missing", "unexpected"):
            if report[f"{kind}_keys"]:
                raise ValueError(f"the tensor {min(report[f'{kind}_keys'])} is {kind}")
        self._model.to(device).eval()
        self._tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
        self.preprocess = lavis.squashed(self._model.config.vision_config.image_size)

    def __call__(self, pixels: torch.Tensor) -> list[str]:
        values = normalised(pixels, self.preprocess).to(self._model.dtype)
        caption_ids = self._model.generate(pixel_values=values, num_beams=5, max_new_tokens=_MAX_TOKENS)
        return [text.strip() for text in self._tokenizer.batch_decode(caption_ids, skip_special_tokens=True)]
