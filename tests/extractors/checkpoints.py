"""Small random-weight checkpoints of the real architectures, in the layouts that their makers publish.

Each function writes into a folder and returns the upstream model that has the same weights.
"""

import re
import string

import open_clip
import timm
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torchvision.models.video.resnet import Bottleneck, VideoResNet

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "dog", "running", "word", "picture", "of", ",", "!"]
PIECES += [*string.ascii_lowercase[1:], *(f"##{letter}" for letter in string.ascii_lowercase)]
BERT = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = BERT | {"image_size": 32, "patch_size": 16, "layer_norm_eps": 1e-6}
EVA = VIT | {"hidden_size": 176}

_TO_LAVIS = [
    (r"^vision_model\.embeddings\.class_embedding", "visual_encoder.cls_token"),
    (r"^vision_model\.embeddings\.position_embedding", "visual_encoder.pos_embed"),
    (r"^vision_model\.embeddings\.patch_embedding", "visual_encoder.patch_embed.proj"),
    (r"^vision_model\.encoder\.layers", "visual_encoder.blocks"),
    (r"layer_norm(\d)", r"norm\1"),
    (r"self_attn\.projection", "attn.proj"),
    (r"self_attn", "attn"),
    (r"^qformer\.layernorm", "Qformer.bert.embeddings.LayerNorm"),
    (r"^embeddings\.", "Qformer.bert.embeddings."),
    (r"^qformer\.", "Qformer.bert."),
    (r"attention\.attention\.", "attention.self."),
    (r"_projection\.", "_proj."),
]


def stirred(model):
    """Libraries start many tensors at 0 or 1, where a swapped or dropped one would not show."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=random)
            if tensor.ndim > 1:
                tensor.copy_(noise / tensor[0].numel() ** 0.5)
            else:
                tensor.copy_(0.1 * noise + name.endswith(("weight", "running_var")))
    return model.eval()


def with_names(state, rules):
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(PIECES))
    return hf.BertTokenizer({token: number for number, token in enumerate(PIECES)})


def blip_config():
    text = BERT | {"vocab_size": len(PIECES) + 2, "encoder_hidden_size": 128, "bos_token_id": len(PIECES)}
    return hf.BlipConfig(text_config=text | {"sep_token_id": 3}, vision_config=VIT, image_text_hidden_size=256)


def blip(folder, layout="lavis"):
    tokenizer(folder)
    model = stirred(hf.BlipForImageTextRetrieval(blip_config()))
    if layout == "transformers":
        model.save_pretrained(folder)
        return model
    state = with_names(model.state_dict(), [*_TO_LAVIS, (r"^vision_model\.post_layernorm", "visual_encoder.norm")])
    for_training = ("temp", "image_queue", "vision_proj_m.weight", "text_decoder.cls.predictions.bias")
    torch.save({"model": state | dict.fromkeys(for_training, torch.zeros(1))}, folder / "model_base_capfilt_large.pth")
    return model


def blip_captioner(folder):
    tokenizer(folder)
    model = stirred(hf.BlipForConditionalGeneration(blip_config()))
    model.save_pretrained(folder)
    return model


def _first_stage(folder, name, state):
    """LAVIS keeps the frozen vision transformer in a file of its own, and its keys have no bias."""
    state = with_names(state, [*_TO_LAVIS, (r"^vision_model\.post_layernorm", "ln_vision")])
    eva = {key.partition(".")[2]: state.pop(key) for key in list(state) if key.startswith("visual_encoder.")}
    for key in [key for key in eva if key.endswith("qkv.bias")]:
        eva[key.replace("qkv.bias", "q_bias")], _, eva[key.replace("qkv.bias", "v_bias")] = eva.pop(key).chunk(3)
    torch.save(eva | {"blocks.39.norm1.weight": torch.ones(1), "norm.bias": torch.ones(1)}, folder / "eva_vit_g.pth")
    torch.save({"model": state}, folder / name)


def _blip2(text):
    qformer = BERT | {"vocab_size": len(PIECES) + 1, "use_qformer_text_input": text}
    config = hf.Blip2Config(vision_config=EVA, qformer_config=qformer, image_text_hidden_size=256)
    model = stirred(hf.Blip2ForImageTextRetrieval(config))
    model.vision_model.post_layernorm.eps = 1e-5
    return model


def blip2(folder, layout="lavis"):
    tokenizer(folder)
    model = _blip2(text=True)
    if layout == "transformers":
        model.save_pretrained(folder)
    else:
        _first_stage(folder, "blip2_pretrained.pth", model.state_dict() | {"temp": torch.ones(1)})
    return model


def video_llama(folder):
    folder.mkdir(parents=True, exist_ok=True)
    frames = _blip2(text=False)
    state = {k: v for k, v in frames.state_dict().items() if k.startswith(("vision_model", "qformer", "query"))}
    _first_stage(folder, "blip2_pretrained_flant5xxl.pth", state | {"t5_proj.weight": torch.ones(1)})
    config = hf.Blip2QFormerConfig(**BERT, cross_attention_frequency=1, encoder_hidden_size=128)
    video = stirred(nn.ModuleDict({"qformer": hf.Blip2QFormerModel(config)}))
    state = {f"video_{name}": tensor for name, tensor in with_names(video.state_dict(), _TO_LAVIS).items()}
    queries, positions = torch.randn(1, 32, 128), torch.randn(32, 128)
    state |= {"video_query_tokens": queries, "video_frame_position_embedding.weight": positions}
    torch.save({"model": state | {"llama_proj.bias": torch.ones(1)}}, folder / "VL_LLaMA_2_7B_Finetuned.pth")

    def encode(clip):
        seen = frames.vision_model(clip).last_hidden_state
        tokens = frames.qformer(frames.query_tokens.expand(len(clip), -1, -1), encoder_hidden_states=seen)[0]
        tokens = torch.cat([of_frame + positions[number] for number, of_frame in enumerate(tokens)])
        return video["qformer"](queries, encoder_hidden_states=tokens[None])[0].mean(1)

    return encode


def beit(folder):
    folder.mkdir(parents=True, exist_ok=True)
    model = stirred(timm.create_model("beit_large_patch16_224", embed_dim=128, depth=2, num_heads=2))
    save_file(model.state_dict(), folder / "model.safetensors")
    model.reset_classifier(0)
    return model


def wsl(folder):
    """timm's ResNeXt has torchvision's tensor names, and none of its code."""
    folder.mkdir(parents=True, exist_ok=True)
    model = stirred(timm.models.ResNet(timm.models.resnet.Bottleneck, [1, 1, 2, 1], cardinality=32, base_width=2))
    torch.save(model.state_dict(), folder / "ig_resnext101_32x48-3e41cc8a.pth")
    model.reset_classifier(0)
    return model


class _Depthwise(nn.Conv3d):
    def __init__(self, planes, _, __, stride=1):
        super().__init__(planes, planes, 3, stride, padding=1, groups=planes, bias=False)

    @staticmethod
    def get_downsample_stride(stride):
        return stride, stride, stride


def ircsn(folder, layout="vmz", blocks=(1, 1, 2, 1)):
    """VMZ builds it from torchvision's video ResNet."""
    folder.mkdir(parents=True, exist_ok=True)

    def stem():
        first = nn.Conv3d(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3), bias=False)
        return nn.Sequential(first, nn.BatchNorm3d(64), nn.ReLU(), nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)))

    model = stirred(VideoResNet(Bottleneck, [_Depthwise] * 4, blocks, stem))
    for module in model.modules():
        module.eps = 1e-3
    state = model.state_dict()
    if layout != "vmz":
        rules = [
            (r"^stem\.0", "conv1.conv"),
            (r"^stem\.1", "conv1.bn"),
            (r"(\.conv\d|downsample)\.0\.", r"\1.conv."),
            (r"(\.conv\d|downsample)\.1\.", r"\1.bn."),
            (r"\.conv2\.", ".conv2.0."),
            (r"^(?!fc)", "backbone."),
            (r"^fc", "cls_head.fc_cls"),
        ]
        if layout == "mmaction2-backbone":  # what its configs give as a backbone's `pretrained`
            state = with_names(state, rules[:-2])
        else:
            state = {"state_dict": with_names(state, rules)} | ({"meta": {}} if layout == "mmaction2-tuned" else {})
    name = (
        "irCSN_152_ig65m_from_scratch_f125286141"
        if layout == "vmz"
        else "ircsn_from_scratch_r152_ig65m_20200807-771c4135"
    )
    torch.save(state, folder / f"{name}.pth")
    model.fc = nn.Identity()
    return model


def clip(folder, layout="open_clip"):
    folder.mkdir(parents=True, exist_ok=True)
    vision = {"image_size": 224, "layers": 2, "width": 64, "patch_size": 32}
    model = stirred(open_clip.CLIP(32, vision, {"width": 64, "heads": 1, "layers": 1}, quick_gelu=True))
    state = model.state_dict()
    if layout == "actionclip":
        torch.save({"epoch": 50, "model_state_dict": state, "fusion_model_state_dict": {}}, folder / "vit-32-8f.pt")
    elif layout == "clip4clip":
        state = {f"clip.{name}": tensor for name, tensor in state.items()}
        torch.save(state | {"frame_position_embeddings.weight": torch.ones(1)}, folder / "pytorch_model.bin.4")
    else:
        save_file(state, folder / "open_clip_model.safetensors")
    return model


def videoclip(folder):
    tokenizer(folder)
    model = stirred(hf.BertModel(hf.BertConfig(**BERT, vocab_size=len(PIECES))))
    state = {f"mmmodel.text_encoder.{name}": tensor for name, tensor in model.state_dict().items()}
    state["mmmodel.video_encoder.videomlp.linear1.weight"] = torch.ones(1)
    torch.save({"model": state}, folder / "checkpoint_best.pt")
    return model


def rucmm(folder):
    makers = {"clip-vit-l14-336": clip, "blip": blip, "blip2": blip2, "beit": beit, "wsl": wsl, "ircsn": ircsn}
    return {name: make(folder / name) for name, make in (makers | {"video-llama": video_llama}).items()}
