"""The models that `benchmarks.models speed` times, each with the same weights for framebank and for the peer.

Models that are large or that are not on the Hugging Face hub have random weights, at their full width.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import towers
from framebank.extractors import registry
from framebank.extractors.base import Checkpoint, Preprocess
from framebank.extractors.weights.state import State, built
from tests.extractors import checkpoints, full_size

SIGLIPS = ("siglip-b16", "hf:google/siglip2-base-patch16-224")
_TIMM = ("resnet18.a1_in1k", "resnet50.a1_in1k", "convnext_tiny", "efficientnet_b0", "regnety_032")
DEFAULT = (
    *("clip-vit-b32", *SIGLIPS, "clip-vit-l14-336", "blip", "blip2", "beit", "wsl", "ircsn"),
    *(f"timm:{name}" for name in _TIMM),
)


class Subject(NamedTuple):
    """A model to time."""

    checkpoint: Checkpoint
    tower: Callable[[Preprocess], towers.Tower] | None
    """Builds the peer's model, if it has one."""
    weights: str = "published"
    batch_sizes: tuple[int, ...] = (1, 4)
    """Those that the peer tries."""


class _Architecture(NamedTuple):
    make: Callable[[], torch.nn.Module]
    tower: type[towers.Tower] = towers.Tower
    stacks: tuple[str, ...] = ()
    """The lists of repeated blocks, if the model is so large that they may be cut."""
    batch_sizes: tuple[int, ...] = (1, 4)


def _csn() -> torch.nn.Module:
    from pytorchvideo.models.csn import create_csn

    return create_csn(model_depth=152, stem_pool=torch.nn.MaxPool3d)


_ARCHITECTURES = {
    "clip-vit-l14-336": _Architecture(full_size.clip, towers.ClipTower, ("visual.transformer.resblocks",), (1, 2)),
    "blip": _Architecture(full_size.blip, towers.BlipTower),
    "blip2": _Architecture(
        full_size.blip2, towers.Blip2Tower, ("vision_model.encoder.layers", "qformer.encoder.layer"), (1, 2)
    ),
    "beit": _Architecture(full_size.beit, stacks=("blocks",)),
    "wsl": _Architecture(full_size.wsl, stacks=tuple(f"layer{stage}" for stage in range(1, 5))),
    "ircsn": _Architecture(_csn, towers.CsnTower, tuple(f"blocks.{stage}.res_blocks" for stage in range(1, 5)), (1,)),
}


def subject(name: str, folder: Path, depth: float) -> Subject:
    """Return a model, and write its weights into the empty folder if they are random.

    A large model keeps the share `depth` of each run of repeated blocks. `timm:NAME` is random if it has no tag.
    """
    if name in _ARCHITECTURES:
        return _built_in(name, folder, depth)
    if name in full_size.STATES:
        with torch.device("meta"):
            shapes = full_size.STATES[name]()
        return Subject(_written(name, _filled(shapes), folder), None, "random")
    if name.startswith("timm:"):
        return _of_timm(name, folder)
    checkpoint = registry.resolve(name)
    if name == "clip-vit-b32":
        return Subject(checkpoint, lambda _: towers.clip_b32(checkpoint.path), batch_sizes=towers.CLIP_BATCH_SIZES)
    if name in SIGLIPS:
        # transformers would list the text side's tensors in the middle of the table.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.SiglipVisionModel.from_pretrained(checkpoint.path.parent)
        return Subject(checkpoint, lambda preprocess: towers.SiglipTower(model, preprocess))
    return Subject(checkpoint, None)


def _built_in(name: str, folder: Path, depth: float) -> Subject:
    architecture = _ARCHITECTURES[name]
    with torch.device("meta"):
        model = architecture.make()
    stacks = [model.get_submodule(path) for path in architecture.stacks]
    block_count = sum(map(len, stacks))
    for stack in stacks:
        del stack[math.ceil(depth * len(stack)) :]
    if name == "blip2":
        model.qformer.config.num_hidden_layers = len(model.qformer.encoder.layer)
    kept = sum(map(len, stacks))
    state = _filled(model.state_dict())
    # open_clip makes this buffer only with the model, and the peer has no use for texts.
    model.attn_mask = None
    return Subject(
        _written(name, state, folder),
        lambda preprocess: architecture.tower(built(lambda: model, state), preprocess),
        "random" if kept == block_count else f"random, {kept} of {block_count} blocks",
        architecture.batch_sizes,
    )


def _of_timm(name: str, folder: Path) -> Subject:
    architecture = name.removeprefix("timm:")
    is_random = "." not in architecture
    if is_random:
        with torch.device("meta"):
            model = timm.create_model(architecture)
        save_file(_filled(model.state_dict()), folder / "model.safetensors")
        config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg}
        (folder / "config.json").write_text(json.dumps(config))
    checkpoint = registry.resolve(f"{name}={folder}" if is_random else name)
    model = timm.create_model(f"local-dir:{checkpoint.path.parent}", pretrained=True)
    weights = "random" if is_random else "published"
    return Subject(checkpoint, lambda preprocess: towers.Tower(model, preprocess), weights, (1, 8))


def _written(name: str, state: State, folder: Path) -> Checkpoint:
    checkpoints.tokenizer(folder)
    torch.save(state, path := folder / "random.pth")
    files = {"vocab.txt": folder / "vocab.txt", "blip2_pretrained_flant5xxl.pth": path}
    return Checkpoint(registry.registered()[name], (path,), files, "")


def _filled(shapes: State) -> State:
    """Return tensors of these shapes. Repeating one run of noise is much quicker than drawing a billion numbers."""
    noise = torch.randn(100_003, generator=torch.Generator().manual_seed(0))

    def values(name: str, like: torch.Tensor) -> torch.Tensor:
        scaled = noise / like[0].numel() ** 0.5 if like.ndim > 1 else noise / 10 + name.endswith(("weight", "_var"))
        whole_runs, rest = divmod(like.numel(), len(noise))
        return torch.cat([*[scaled] * whole_runs, scaled[:rest]]).view(like.shape).to(like.dtype)

    return {name: values(name, like) for name, like in shapes.items()}
