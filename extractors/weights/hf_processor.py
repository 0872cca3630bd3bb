"""Reading the settings of transformers' image and video processors, without importing it, which takes seconds."""

from typing import Any

from framebank.extractors.base import CLIP_MEAN, CLIP_STD, IMAGENET_MEAN, IMAGENET_STD, Preprocess

_BILINEAR, _BICUBIC = 2, 3
_SQUARE = {"height": 224, "width": 224}
_SQUASHED = {"size": _SQUARE, "do_center_crop": False, "crop_size": 224, "image_mean": 0.5, "image_std": 0.5}
_CROPPED = _SQUASHED | {"size": {"shortest_edge": 224}, "do_center_crop": True}
_CLIP = _CROPPED | {"resample": _BICUBIC, "image_mean": CLIP_MEAN, "image_std": CLIP_STD}
_IMAGENET = {"resample": _BILINEAR, "image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
# What each processor does where its file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": _SQUASHED | {"resample": _BICUBIC},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Siglip": _SQUASHED | {"resample": _BICUBIC},
    "ViT": _SQUASHED | {"resample": _BILINEAR},
    "VideoMAE": _CROPPED | {"resample": _BILINEAR},
    "VJEPA2": _CROPPED | _IMAGENET | {"crop_size": 256},
}
_CLASS_KEYS = ("image_processor_type", "video_processor_type", "feature_extractor_type")
_CLASS_ENDINGS = ("Fast", "Pil", "ImageProcessor", "VideoProcessor", "FeatureExtractor")
# The last three change nothing in an RGB picture: they convert to RGB, choose frames, and edit segmentation labels.
_KNOWN_STEPS = ("resize", "center_crop", "rescale", "normalize", "convert_rgb", "sample_frames", "reduce_labels")


def preprocess_of(saved: dict[str, Any], usual_processor: str) -> Preprocess:
    """Translate a processor's saved settings, or raise ValueError if they cannot be followed.

    `usual_processor` is the one that the model has if the settings name none.
    """
    saved = saved.get("image_processor") or saved.get("video_processor") or saved
    saved = {key: value for key, value in saved.items() if value is not None}
    processor = class_name = next((saved[key] for key in _CLASS_KEYS if key in saved), usual_processor)
    for ending in _CLASS_ENDINGS:
        processor = processor.removesuffix(ending)
    if processor not in _DEFAULTS or "auto_map" in saved:
        raise ValueError(f"its processor, {class_name}, is not supported")
    for key, value in saved.items():
        if key.startswith("do_") and value and key.removeprefix("do_") not in _KNOWN_STEPS:
            raise ValueError(f"its processor has the step {key}, which is not supported")
    settings = _DEFAULTS[processor] | saved
    if settings["resample"] not in (_BILINEAR, _BICUBIC):
        raise ValueError(f"its processor resizes with PIL's filter {settings['resample']}, not bilinear or bicubic")
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
    # The levels are always divided by 255 here, so any other factor goes into the mean and the deviation.
    scale = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    mean, std = (tuple(value / scale for value in _per_channel(values)) for values in (mean, std))
    size, resize = _sizes(settings, processor)
    interpolation = "bicubic" if settings["resample"] == _BICUBIC else "bilinear"
    # Without a crop the rounding is left alone, so that models with one recipe share their pictures.
    return Preprocess(size, resize, interpolation, mean, std, crop_rounds_down=resize != size)  # type: ignore[arg-type]


def _sizes(settings: dict[str, Any], processor: str) -> tuple[tuple[int, int], int | tuple[int, int]]:
    """Return the size of the model's input, and what a picture is resized to before the crop."""
    crop, size = _height_and_width(settings["crop_size"]), settings["size"]
    resize: int | tuple[int, int]
    if processor == "VJEPA2":  # it ignores its saved size
        resize = int(crop[0] * 256 / 224)
    elif isinstance(size, int) and processor not in ("Beit", "ViT"):
        resize = size
    elif isinstance(size, dict) and {key for key in size if size[key]} == {"shortest_edge"}:
        resize = size["shortest_edge"]
    else:
        resize = _height_and_width(size)
    if not settings.get("do_resize", True) or (isinstance(resize, int) and not settings["do_center_crop"]):
        raise ValueError("its processor does not give all pictures one size")
    if not settings["do_center_crop"]:
        crop = _height_and_width(resize)
    if any(cropped > resized for cropped, resized in zip(crop, _height_and_width(resize), strict=True)):
        raise ValueError("its processor pads pictures, which is not supported")
    return crop, resize


def _height_and_width(size: Any) -> tuple[int, int]:
    if not isinstance(size, dict):
        return (size, size) if isinstance(size, int) else (size[0], size[1])
    if {key for key in size if size[key]} != {"height", "width"}:
        raise ValueError(f"its processor has the size {size}, which is not supported")
    return size["height"], size["width"]


def _per_channel(values: Any) -> Any:
    return [values] * 3 if isinstance(values, int | float) else values
