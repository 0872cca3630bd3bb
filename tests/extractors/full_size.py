"""Full-size models and their state dicts, in transformers', timm's and torchvision's layouts, on the current device."""

import open_clip
import timm
import torch
import transformers as hf
from torchvision.models.resnet import Bottleneck, ResNet

from framebank.extractors.backbones.ircsn import Network

_EVA = {"hidden_size": 1408, "intermediate_size": 6144, "num_hidden_layers": 39, "num_attention_heads": 16}


def clip():
    return open_clip.CLIP(**open_clip.get_model_config("ViT-L-14-336-quickgelu"))


def blip():
    vision = {"image_size": 224, "layer_norm_eps": 1e-6}
    return hf.BlipForImageTextRetrieval(hf.BlipConfig(vision_config=vision, text_config={"num_attention_heads": 12}))


def blip2(text=True):
    qformer = {"vocab_size": 30523, "use_qformer_text_input": text}
    return hf.Blip2ForImageTextRetrieval(hf.Blip2Config(vision_config=_EVA, qformer_config=qformer))


def beit():
    return timm.create_model("beit_large_patch16_224")


def wsl():
    return ResNet(Bottleneck, [3, 4, 23, 3], groups=32, width_per_group=48)


def _video_llama():
    config = hf.Blip2QFormerConfig(num_hidden_layers=2, cross_attention_frequency=1, encoder_hidden_size=768)
    state = blip2(text=False).state_dict()
    state = {k: v for k, v in state.items() if k.startswith(("vision_model", "qformer", "query"))}
    state |= {f"video_qformer.{name}": tensor for name, tensor in hf.Blip2QFormerModel(config).state_dict().items()}
    return state | {
        "video_query_tokens": torch.randn(1, 32, 768),
        "video_frame_position_embedding.weight": torch.randn(32, 768),
    }


STATES = {
    "clip-vit-l14-336": lambda: clip().state_dict(),
    "blip": lambda: blip().state_dict(),
    "blip2": lambda: blip2().state_dict(),
    "beit": lambda: beit().state_dict(),
    "wsl": lambda: wsl().state_dict(),
    "ircsn": lambda: Network([3, 8, 36, 3], 1e-3).state_dict(),
    "video-llama": _video_llama,
}
