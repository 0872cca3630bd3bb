"""`hf:` models: which of transformers' architectures are served, and finding a model's files."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from framebank.errors import FramebankError, UsageError
from framebank.extractors.base import Checkpoint, File, ModelCard, Preprocess
from framebank.extractors.weights import hub
from framebank.extractors.weights.finding import digest_of, fetched
from framebank.extractors.weights.hf_processor import preprocess_of

PREFIX = "hf:"
CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
_PROCESSOR_FILES = (PROCESSOR, "video_preprocessor_config.json", "processor_config.json")
_WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Architecture(NamedTuple):
    """How the models of one `model_type` are served."""

    loader: str
    processor: str
    """The processor of a model whose files name none."""
    text: bool = False
    level: Literal["frame", "segment"] = "frame"


ARCHITECTURES = {
    "clip": Architecture("hf_clip:HfClip", "CLIP", text=True),
    "siglip": Architecture("siglip:Siglip", "Siglip", text=True),
    "clip_vision_model": Architecture("hf_clip:HfClipVision", "CLIP"),
    "siglip_vision_model": Architecture("siglip:SiglipVision", "Siglip"),
    "vit": Architecture("hf_vit:Vit", "ViT"),
    "dinov2": Architecture("hf_vit:Dinov2", "Bit"),
    "dinov2_with_registers": Architecture("hf_modules:ImageModel", "Bit"),
    "beit": Architecture("hf_modules:ImageModel", "Beit"),
    "xclip": Architecture("hf_modules:XClip", "VideoMAE", text=True, level="segment"),
    "videomae": Architecture("hf_modules:VideoMae", "VideoMAE", level="segment"),
    "vjepa2": Architecture("hf_modules:VJepa2", "VJEPA2", level="segment"),
}


def is_repository(name: str) -> bool:
    """Return whether a name has the form `OWNER/NAME`."""
    return bool(_REPOSITORY.fullmatch(name))


class ModelFiles:
    """A model's files, in a folder or at one commit on the hub. The config is read at once."""

    def __init__(self, name: str, folder: Path | None, revision: str | None = None) -> None:
        if folder and not folder.is_dir():
            raise UsageError(f"{folder}: is not a folder; {name} needs the one that holds its {CONFIG}")
        repo = None if folder else name.removeprefix(PREFIX)
        self.card = ModelCard(name, "", repo=repo, files=(CONFIG, _WEIGHTS_FILES[0], PROCESSOR))
        self._folder, self._revision = folder, revision
        self.config_path = self.file(CONFIG)
        # All files come from one commit, even if main moves on in between.
        self._revision = revision or hub.revision_of(self.config_path)
        self.config = read_json(self.config_path)
        self.card = replace(self.card, architecture=self.config.get("model_type"))

    def with_weights(self, companions: dict[str, Path], digest: str) -> Checkpoint:
        """Find the weights. Of several formats, the one that has the `digest` with these companions is preferred."""
        first = None
        for path in self._present(_WEIGHTS_FILES):
            shard_names = sorted(set(read_json(path).get("weight_map", {}).values())) if path.suffix == ".json" else []
            weights = tuple(self.file(Path(name).name) for name in shard_names) or (path,)
            # The type lets a store tell whether a feature has a text side, on a machine without its model.
            found_digest = f"{digest_of([*weights, *companions.values()])}.{self.card.architecture}"
            found = Checkpoint(self.card, weights, companions, found_digest)
            if digest in ("", found_digest):
                return found
            first = first or found
        if first is None:
            raise self.refusal(f"it has no {_WEIGHTS_FILES[0]}")
        return first

    def file(self, *names: str) -> Path:
        """Return the first of these files that the model has."""
        path = next(self._present(names), None)
        if path is None:
            # A mirror answers alike for a file that a repository lacks and for a repository that the mirror lacks.
            raise self.refusal(f"it has no {names[0]}" + ("" if self._folder else " on the hub, or on its mirror"))
        return path

    def _present(self, names: Sequence[str]) -> Iterator[Path]:
        """Yield those of the files that exist. One is fetched only after all that are on this machine."""
        if self._folder:
            yield from (self._folder / name for name in names if (self._folder / name).is_file())
            return
        cached = {name: hub.cached(str(self.card.repo), name, self._revision) for name in names}
        yield from filter(None, cached.values())
        for name in (name for name in names if not cached[name]):
            try:
                yield fetched(self.card, File(name, self.card.repo), self._revision)
            except FramebankError as error:
                if not hub.lacks_file(error.__cause__):
                    raise

    def refusal(self, reason: str) -> FramebankError:
        """Return the error that says why the model cannot be used."""
        return FramebankError(f"{self._folder or self.card.name} cannot be used: {reason}")


class Repository(ModelFiles):
    """The files of a model of pictures. The config is checked at once."""

    def __init__(self, name: str, folder: Path | None, revision: str | None = None) -> None:
        super().__init__(name, folder, revision)
        config = self.config
        self._architecture = self._checked_architecture(config)
        # DINOv2's largest model has gated MLPs, which the fast transformer lacks.
        loader = "hf_modules:ImageModel" if config.get("use_swiglu_ffn") else self._architecture.loader
        self.card = replace(
            self.card,
            loader=f"framebank.extractors.backbones.{loader}",
            level=self._architecture.level,
            text=self._architecture.text,
        )

    def checkpoint(self, digest: str = "") -> Checkpoint:
        """Find the weights, once the small files show that the model can be served.

        A repository may hold them in several formats. With a `digest`, the format that has that digest is preferred.
        """
        companions = {CONFIG: self.config_path, PROCESSOR: self._processor_file()}
        try:
            preprocess_of(read_json(companions[PROCESSOR]), self._architecture.processor)
        except ValueError as error:
            raise self.refusal(str(error)) from error
        companions |= {name: self.file(name) for name in self._tokenizer_files()}
        return self.with_weights(companions, digest)

    def _checked_architecture(self, config: dict[str, Any]) -> Architecture:
        model_type = config.get("model_type")
        if "auto_map" in config:
            raise self.refusal("it comes with code of its own, which is never run")
        if config.get("quantization_config"):
            raise self.refusal("its weights are quantised; name the model that they were made from")
        if "pretrained_cfg" in config:
            raise self.refusal(f"it is a timm model; name it as timm:{self._folder or self.card.repo}")
        if model_type in ("siglip2", "siglip2_vision_model"):
            raise self.refusal("NaFlex gives each picture a shape of its own; take a SigLIP 2 of a fixed size")
        if model_type not in ARCHITECTURES:
            raise self.refusal(f"its model_type is {model_type!r}, and not one of {', '.join(ARCHITECTURES)}")
        return ARCHITECTURES[model_type]

    def _processor_file(self) -> Path:
        # Where a processor was saved over an older one, transformers reads the newer file.
        if self._folder:
            newer = self._folder / "processor_config.json"
            if newer.is_file() and "image_processor" in read_json(newer):
                return newer
        return self.file(*_PROCESSOR_FILES)

    def _tokenizer_files(self) -> tuple[str, ...]:
        if self.card.architecture != "siglip":
            return ("tokenizer.json",) if self.card.text else ()
        is_first_siglip = read_json(self.file("tokenizer_config.json")).get("tokenizer_class") == "SiglipTokenizer"
        return "spiece.model" if is_first_siglip else "tokenizer.json", "tokenizer_config.json"


def has_text_side(name: str, digest: str) -> bool:
    """Tell whether a stored feature's model encodes texts. The `digest` names its type; imported rows may lack it."""
    architecture = ARCHITECTURES.get(digest.partition(".")[2])
    if architecture or not is_repository(name.removeprefix(PREFIX)):
        return bool(architecture and architecture.text)
    with suppress(FramebankError):
        return Repository(name, None).card.text
    return True  # a query then says why the model cannot be loaded


def config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a model's config, as it was saved."""
    return read_json(checkpoint.companions[CONFIG])


def preprocess_for(checkpoint: Checkpoint) -> Preprocess:
    """Return what a model's processor does to a picture."""
    processor = ARCHITECTURES[config_of(checkpoint)["model_type"]].processor
    return preprocess_of(read_json(checkpoint.companions[PROCESSOR]), processor)


def check_setting(config: dict[str, Any], key: str, *supported: object) -> None:
    """Raise ValueError unless a config's setting has one of the supported values."""
    if config[key] not in supported:
        raise ValueError(f"its {key} is {config[key]!r}, which is not supported")


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in one of a model's JSON files."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise FramebankError(f"{path}: cannot be read as JSON: {error}") from error
