"""Runs in LAVIS's own environment: builds its models with random weights, and saves weights and outputs.

The working folder holds `pictures/`, `texts.json` and a small `bert-base-uncased/`.
"""

import json
from functools import partial
from pathlib import Path

import torch
from lavis.models import eva_vit, load_preprocess
from lavis.models.blip2_models import blip2
from lavis.models.blip2_models.blip2_image_text_matching import Blip2ITM
from lavis.models.blip2_models.Qformer import BertConfig, BertLMHeadModel
from lavis.models.blip_models.blip_feature_extractor import BlipFeatureExtractor
from lavis.models.blip_models.blip_image_text_matching import BlipITM
from lavis.models.med import XBertEncoder
from lavis.models.vit import VisionTransformerEncoder
from omegaconf import OmegaConf
from PIL import Image

torch.set_grad_enabled(False)
torch.manual_seed(0)


def stirred(model):
    for name, tensor in model.named_parameters():
        noise = torch.randn_like(tensor)
        tensor.copy_(noise / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.1 * noise + name.endswith("weight"))
    return model.eval()


def samples(config):
    pictures, texts = load_preprocess(config.preprocess)
    pixels = torch.stack([pictures["eval"](Image.open(path)) for path in sorted(Path("pictures").iterdir())])
    return pixels, [texts["eval"](text) for text in json.loads(Path("texts.json").read_text())]


def outputs(extractor, matcher, pixels, texts):
    def text_features(text):
        return extractor.extract_features({"text_input": [text]}, mode="text").text_embeds_proj[0, 0]

    matches = [matcher({"image": pixels, "text_input": [text] * len(pixels)}, "itm").softmax(1)[:, 1] for text in texts]
    return {
        "image": extractor.extract_features({"image": pixels}, mode="image").image_embeds_proj,
        "text": torch.stack([text_features(text) for text in texts]),
        "match": torch.stack(matches),
    }


def blip():
    """At its full size."""
    config = OmegaConf.load(BlipFeatureExtractor.default_config_path("base"))
    towers = VisionTransformerEncoder.from_config(config.model), XBertEncoder.from_config(config.model)
    matcher = stirred(BlipITM(*towers, embed_dim=256))
    extractor = BlipFeatureExtractor(*towers, embed_dim=256).eval()
    extractor.vision_proj, extractor.text_proj = matcher.vision_proj, matcher.text_proj
    torch.save({"model": matcher.state_dict()}, "model_base_capfilt_large.pth")
    return outputs(extractor, matcher, *samples(config))


def three_blocks_of_eva(size, *_):
    shape = {"patch_size": 14, "embed_dim": 1408, "depth": 3, "num_heads": 16, "mlp_ratio": 4.3637}
    norm = partial(torch.nn.LayerNorm, eps=1e-6)
    return eva_vit.VisionTransformer(size, **shape, use_mean_pooling=False, qkv_bias=True, norm_layer=norm)


def queries_only(qformer):
    qformer.cls = qformer.bert.embeddings.word_embeddings = qformer.bert.embeddings.position_embeddings = None
    for layer in qformer.bert.encoder.layer:
        layer.output = layer.intermediate = None
    return qformer


def without_vision(model):
    return {"model": {k: v for k, v in model.state_dict().items() if not k.startswith("visual_encoder.")}}


def blip2_and_video_llama():
    blip2.create_eva_vit_g = three_blocks_of_eva
    BertLMHeadModel.from_pretrained = lambda _, config: BertLMHeadModel(config)
    model = stirred(Blip2ITM(vit_precision="fp32"))
    torch.save(model.visual_encoder.state_dict(), "eva_vit_g.pth")
    torch.save(without_vision(model), "blip2_pretrained.pth")
    pixels, texts = samples(OmegaConf.load(Blip2ITM.default_config_path("pretrain")))
    results = outputs(model, model, pixels, texts)

    # Video-LLaMA is not on PyPI. It is LAVIS's Q-Former twice over.
    queries_only(model.Qformer)
    del model.vision_proj, model.text_proj, model.itm_head, model.temp
    torch.save(without_vision(model), "blip2_pretrained_flant5xxl.pth")
    settings = {"encoder_width": 768, "add_cross_attention": True, "cross_attention_freq": 1, "query_length": 32}
    video = torch.nn.Module()
    video.video_Qformer = queries_only(BertLMHeadModel(BertConfig(num_hidden_layers=2, **settings)))
    video.video_query_tokens = torch.nn.Parameter(torch.zeros(1, 32, 768))
    video.video_frame_position_embedding = torch.nn.Embedding(32, 768)
    torch.save(without_vision(stirred(video)), "VL_LLaMA_2_7B_Finetuned.pth")

    def attend(qformer, queries, seen):
        mask = torch.ones(seen.shape[:2], dtype=torch.long)
        queries = queries.expand(len(seen), -1, -1)
        return qformer.bert(query_embeds=queries, encoder_hidden_states=seen, encoder_attention_mask=mask)[0]

    frames = attend(model.Qformer, model.query_tokens, model.ln_vision(model.visual_encoder(pixels)))
    frames = frames + video.video_frame_position_embedding.weight[: len(frames), None]
    return results, attend(video.video_Qformer, video.video_query_tokens, frames.flatten(0, 1)[None]).mean(1)


torch.save([blip(), *blip2_and_video_llama()], "expected.pt")
