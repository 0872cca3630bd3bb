"""Small checkpoints of transformers' architectures, with random weights, with the tensor names of published ones."""

import json
import re

import torch
import transformers as tf
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
PICTURE = SMALL | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
DINO = {key: value for key, value in PICTURE.items() if key != "intermediate_size"} | {"image_size": 56}
PREDICTOR = {"pred_hidden_size": 24, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}


def clip_tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "do", "<|startoftext|>", "<|endoftext|>"]
    return tf.CLIPTokenizer({token: number for number, token in enumerate(tokens)}, [("d", "o")])


def _clip(activation):
    text = SMALL | {"vocab_size": 515, "bos_token_id": 513, "eos_token_id": 514, "hidden_act": activation}
    config = tf.CLIPConfig(text_config=text, vision_config=PICTURE | {"hidden_act": activation}, projection_dim=24)
    return tf.CLIPModel(config), tf.CLIPProcessor(tf.CLIPImageProcessor(**CROPPED), clip_tokenizer())


def _class_token(model, inputs):
    return model.base_model(**inputs).last_hidden_state[:, 0]


def _pooled(model, inputs):
    return model.base_model(**inputs).pooler_output


def _mean_token(model, inputs):
    return model.base_model(**inputs).last_hidden_state.mean(1)


def _classifier_input(model, inputs):
    model.classifier = torch.nn.Identity()
    return model(**inputs).logits


def _image_features(model, inputs):
    return model.get_image_features(**inputs).pooler_output


def _videomae(model_class, **settings):
    decoder = {f"decoder_{key}": value for key, value in SMALL.items()}
    return model_class(tf.VideoMAEConfig(**PICTURE, **decoder, num_frames=4, **settings)), tf.VideoMAEImageProcessor(
        **CROPPED
    )


# For each kind of checkpoint: what makes its model and processor, and what gives its row.
KINDS = {
    "clip": (lambda: _clip("quick_gelu"), _image_features),
    "clip-gelu": (lambda: _clip("gelu"), _image_features),
    "tower-of-clip": (
        lambda: (
            tf.CLIPVisionModelWithProjection(tf.CLIPVisionConfig(**PICTURE, projection_dim=24, hidden_act="gelu")),
            tf.CLIPImageProcessor(**CROPPED),
        ),
        lambda model, inputs: model(**inputs).image_embeds,
    ),
    "tower-of-clip-unprojected": (
        lambda: (tf.CLIPVisionModel(tf.CLIPVisionConfig(**PICTURE)), tf.CLIPImageProcessor(**CROPPED)),
        _pooled,
    ),
    "tower-of-siglip": (
        lambda: (tf.SiglipVisionModel(tf.SiglipVisionConfig(**PICTURE)), tf.SiglipImageProcessor(size=SQUARE)),
        _pooled,
    ),
    "vit": (
        lambda: (tf.ViTModel(tf.ViTConfig(**PICTURE, qkv_bias=False)), tf.ViTImageProcessor(size=SQUARE)),
        _class_token,
    ),
    "vit-classifier": (
        lambda: (
            tf.ViTForImageClassification(tf.ViTConfig(**PICTURE)),
            tf.ViTImageProcessor(size=SQUARE, do_normalize=False, rescale_factor=0.01),
        ),
        _classifier_input,
    ),
    "dinov2": (lambda: (tf.Dinov2Model(tf.Dinov2Config(**DINO)), tf.BitImageProcessor(**CROPPED)), _pooled),
    "dinov2-gated": (
        lambda: (tf.Dinov2Model(tf.Dinov2Config(**DINO, use_swiglu_ffn=True)), tf.BitImageProcessor(**CROPPED)),
        _pooled,
    ),
    "dinov2-registers": (
        lambda: (tf.Dinov2WithRegistersModel(tf.Dinov2WithRegistersConfig(**DINO)), tf.BitImageProcessor(**CROPPED)),
        _pooled,
    ),
    "beit": (
        lambda: (
            tf.BeitForImageClassification(tf.BeitConfig(**PICTURE, use_relative_position_bias=True)),
            tf.BeitImageProcessor(size=SQUARE),
        ),
        _classifier_input,
    ),
    "videomae": (lambda: _videomae(tf.VideoMAEForPreTraining, use_mean_pooling=False), _mean_token),
    "videomae-classifier": (lambda: _videomae(tf.VideoMAEForVideoClassification), _classifier_input),
    "vjepa2": (
        lambda: (
            tf.VJEPA2Model(
                tf.VJEPA2Config(
                    hidden_size=48,
                    num_attention_heads=2,
                    num_hidden_layers=2,
                    crop_size=32,
                    patch_size=8,
                    frames_per_clip=4,
                    **PREDICTOR,
                )
            ),
            tf.VJEPA2VideoProcessor(crop_size=32),
        ),
        _mean_token,
    ),
}


def save(kind, folder, **options):
    """Save a checkpoint in which no tensor has its initial value, and return its model and processor."""
    torch.manual_seed(0)
    model, processor = KINDS[kind][0]()
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    if kind.startswith("videomae"):
        _save_as_published_videomae(model, folder)
    return model.eval(), processor


def _save_as_published_videomae(model, folder):
    """Published files have `q_bias`, `v_bias` and no bias for keys, whatever the installed transformers would save."""
    state = {
        re.sub(r"\.(q)uery\.bias$|\.(v)alue\.bias$", r".\1\2_bias", name): tensor
        for name, tensor in model.state_dict().items()
        if not name.endswith(".key.bias")
    }
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.pop("qv_bias", None)
    (folder / "config.json").write_text(json.dumps(config | {"qkv_bias": True}))


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
