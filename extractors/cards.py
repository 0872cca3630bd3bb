"""The built-in models."""

from dataclasses import replace

from framebank.extractors.base import IMAGENET_MEAN, IMAGENET_STD, File, ModelCard, Statistics

OPEN_CLIP_WEIGHTS = "open_clip_model.safetensors"

_SALESFORCE = "https://storage.googleapis.com/sfr-vision-language-research"
_VOCABULARY = File("vocab.txt", repo="google-bert/bert-base-uncased")


def _file_at(url: str, unless_has: tuple[str, ...] = ()) -> File:
    return File(url.rpartition("/")[2], url=url, unless_has=unless_has)


def _checked_file_at(url: str) -> File:
    """Return a file whose publisher ends its name with the beginning of its SHA-256, as torch.hub does."""
    return _file_at(url)._replace(sha256=url.removesuffix(".pth").rpartition("-")[2])


_EVA = _file_at(f"{_SALESFORCE}/LAVIS/models/BLIP2/eva_vit_g.pth", ("visual_encoder.cls_token", "vision_model."))
_BLIP2_PRETRAINED = (_file_at(f"{_SALESFORCE}/LAVIS/models/BLIP2/blip2_pretrained.pth"), _EVA, _VOCABULARY)


def _clip(name: str, dim: int, millions: int, repo: str) -> ModelCard:
    loader = "framebank.extractors.backbones.clip:Clip"
    return ModelCard(name, loader, dim, text=True, licence="MIT", repo=repo, files=(OPEN_CLIP_WEIGHTS,), size=millions)


def _blip(name: str, path: str, millions: int, side: int | None = None) -> ModelCard:
    loader, files = "framebank.extractors.backbones.blip:Blip", (_file_at(f"{_SALESFORCE}/{path}"), _VOCABULARY)
    return ModelCard(name, loader, 256, text=True, licence="BSD-3-Clause", files=files, size=millions, side=side)


def _blip2(name: str, loader: str, vectors: int, files: tuple[File, ...], side: int | None = None) -> ModelCard:
    return ModelCard(
        name,
        f"framebank.extractors.backbones.blip2:{loader}",
        256 * vectors,
        text=True,
        licence="BSD-3-Clause",
        files=files,
        size=1173 if side else 1172,
        side=side,
        vectors=vectors,
    )


_IRCSN = ModelCard(
    "ircsn",
    "framebank.extractors.backbones.ircsn:IrCsn",
    2048,
    "segment",
    licence="Apache-2.0",
    files=(
        _checked_file_at(
            "https://download.openmmlab.com/mmaction/recognition/csn/ircsn_from_scratch_r152_ig65m_20200807-771c4135.pth"
        ),
    ),
    size=29,
    statistics=(
        Statistics("pytorchvideo", (0.45,) * 3, (0.225,) * 3, tensor="blocks.0.conv.weight"),
        # The digests are of mmaction2's conversions of the models that VMZ trained on Sports-1M or on Kinetics alone.
        Statistics(
            "vmz",
            (0.43216, 0.394666, 0.37645),
            (0.22803, 0.22145, 0.216989),
            tensor="stem.0.weight",
            sha256=("bcc9c0dd", "b9b10241", "5c933ae1"),
        ),
        # mmaction2's configs have these for every other irCSN: all from IG-65M, and all that it trained itself.
        Statistics("imagenet", IMAGENET_MEAN, IMAGENET_STD),
    ),
)
_VMZ_IRCSN = "https://github.com/bjuncek/VMZ/releases/download/test_models/irCSN_152_ig65m_from_scratch_f125286141.pth"

# The weights that a name used to stand for. Stores that were made with those weights keep them.
FORMER = {"ircsn": replace(_IRCSN, files=(_file_at(_VMZ_IRCSN),))}

BUILT_IN = (
    _clip("clip-vit-b32", 512, 151, "timm/vit_base_patch32_clip_224.openai"),
    _clip("clip-vit-l14-336", 768, 428, "timm/vit_large_patch14_clip_336.openai"),
    ModelCard(
        "siglip-b16",
        "framebank.extractors.backbones.siglip:Siglip",
        768,
        text=True,
        licence="Apache-2.0",
        repo="google/siglip-base-patch16-224",
        files=("model.safetensors", "config.json", "preprocessor_config.json", "spiece.model", "tokenizer_config.json"),
        size=203,
    ),
    _blip("blip", "BLIP/models/model_base_capfilt_large.pth", 223),
    _blip("blip-itm-base", "BLIP/models/model_base_retrieval_coco.pth", 224, 384),
    _blip("blip-itm-large", "BLIP/models/model_large_retrieval_coco.pth", 446, 384),
    _blip("blip-retrieval-coco", "LAVIS/models/BLIP/blip_coco_retrieval.pth", 224, 384),
    _blip("blip-retrieval-flickr", "LAVIS/models/BLIP/blip_flickr_retrieval.pth", 224, 384),
    _blip2("blip2", "Blip2", 1, _BLIP2_PRETRAINED),
    _blip2("blip2-queries", "Blip2Queries", 32, _BLIP2_PRETRAINED),
    _blip2(
        "blip2-coco",
        "Blip2",
        1,
        (_file_at(f"{_SALESFORCE}/LAVIS/models/BLIP2/blip2_finetune_coco.pth"), _EVA, _VOCABULARY),
        side=364,
    ),
    ModelCard(
        "beit",
        "framebank.extractors.backbones.beit:Beit",
        1024,
        licence="Apache-2.0",
        repo="timm/beit_large_patch16_224.in22k_ft_in22k_in1k",
        files=("model.safetensors",),
        size=303,
    ),
    ModelCard(
        "wsl",
        "framebank.extractors.backbones.wsl:Wsl",
        2048,
        licence="CC-BY-NC-4.0",
        files=(_checked_file_at("https://download.pytorch.org/models/ig_resnext101_32x48-3e41cc8a.pth"),),
        size=826,
    ),
    _IRCSN,
    ModelCard(
        "video-llama",
        "framebank.extractors.backbones.video_llama:VideoLlama",
        768,
        "segment",
        licence="non-commercial",
        repo="DAMO-NLP-SG/Video-LLaMA-2-7B-Finetuned",
        files=(
            "VL_LLaMA_2_7B_Finetuned.pth",
            _file_at(f"{_SALESFORCE}/LAVIS/models/BLIP2/blip2_pretrained_flant5xxl.pth"),
            _EVA,
        ),
        size=1110,
    ),
    *(
        ModelCard(
            name,
            f"framebank.extractors.backbones.clip:{loader}",
            512,
            text=True,
            licence="MIT",
            files=(file,),
            size=151,
        )
        for name, loader, file in (("actionclip", "ActionClip", "*.pt"), ("clip4clip", "Clip4Clip", "*.bin*"))
    ),
    ModelCard(
        "videoclip",
        "framebank.extractors.backbones.videoclip:VideoClip",
        768,
        "segment",
        text=True,
        licence="MIT",
        files=(_file_at("https://dl.fbaipublicfiles.com/MMPT/retri/videoclip/checkpoint_best.pt"), _VOCABULARY),
        size=109,
        extracts=False,
    ),
)

CAPTIONERS = {
    "blip": ModelCard(
        "blip",
        "framebank.extractors.backbones.captioners:BlipCaptioner",
        files=(_file_at(f"{_SALESFORCE}/LAVIS/models/BLIP/blip_coco_caption_base.pth"), _VOCABULARY),
    ),
    "blip2": ModelCard(
        "blip2", "framebank.extractors.backbones.captioners:Blip2Captioner", repo="Salesforce/blip2-flan-t5-xl"
    ),
}

# The models that LAVIS's `name/model_type` stands for. A name without a type means the first type listed.
LAVIS_NAMES = {
    "blip_feature_extractor": {"base": "blip"},
    "blip_image_text_matching": {"base": "blip-itm-base", "large": "blip-itm-large"},
    "blip_retrieval": {"coco": "blip-retrieval-coco", "flickr": "blip-retrieval-flickr"},
    "blip2": {"pretrain": "blip2", "coco": "blip2-coco"},
    "blip2_feature_extractor": {"pretrain": "blip2", "coco": "blip2-coco"},
    "blip2_image_text_matching": {"pretrain": "blip2", "coco": "blip2-coco"},
}

# Repositories that hold the weights of a built-in model. Either name gives the same feature.
HUB_NAMES = {
    "hf:openai/clip-vit-base-patch32": "clip-vit-b32",
    "hf:openai/clip-vit-large-patch14-336": "clip-vit-l14-336",
    "hf:google/siglip-base-patch16-224": "siglip-b16",
}

# The features of RUCMM's TRECVID 2023 system, which samples two frames a second.
RUCMM = ("clip-vit-l14-336", "blip", "blip2", "beit", "wsl", "ircsn", "video-llama")
RUCMM_FPS = 2.0
