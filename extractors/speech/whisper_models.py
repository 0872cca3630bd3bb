"""Finding a Whisper model's files, and what they tell without torch."""

from dataclasses import dataclass
from pathlib import Path

from framebank.errors import UsageError
from framebank.extractors.registry import ModelChoice
from framebank.extractors.speech.languages import checked_language
from framebank.extractors.speech.vocabulary import ADDED_TOKENS, TOKENIZER, VOCABULARY, Vocabulary
from framebank.extractors.weights import hf_models, hub
from framebank.spelling import option

__all__ = ["DEFAULT_SPEECH_MODEL", "SpeechCheckpoint", "WhisperShape", "checked_language", "resolve_speech_model"]

DEFAULT_SPEECH_MODEL = "hf:openai/whisper-small"
POSITIONS = 1500
"""The encoder's positions in a window, 50 to a second."""
_CPU_BATCH_BYTES, _CPU_BATCH = 1 << 30, 8
_SMALL_WIDTH = 768
_SHAPE_KEYS = (
    "d_model",
    "num_mel_bins",
    "encoder_layers",
    "encoder_attention_heads",
    "decoder_layers",
    "decoder_attention_heads",
    "vocab_size",
    "max_target_positions",
)


@dataclass(frozen=True)
class WhisperShape:
    """The sizes of a Whisper model, in the order of `_SHAPE_KEYS`."""

    width: int
    mels: int
    encoder_layers: int
    encoder_heads: int
    decoder_layers: int
    decoder_heads: int
    tokens: int
    longest_text: int

    @property
    def parameters(self) -> int:
        """Return about how many weights the model has."""
        return (12 * self.encoder_layers + 16 * self.decoder_layers) * self.width**2 + self.tokens * self.width

    @property
    def has_local_states(self) -> bool:
        """Tell whether an encoded position speaks of its own moment, as in the sizes up to `small`.

        large-v3-turbo gathers a window's language in a few positions, which may lie in the padding. So its padding
        cannot be thinned out, nor a block asked for its language.
        """
        return self.width <= _SMALL_WIDTH

    @property
    def window_bytes(self) -> int:
        """Return about how much memory the keys and values of one window and its beams take."""
        return 2 * self.decoder_layers * self.width * POSITIONS * 4

    @property
    def cpu_batch_size(self) -> int:
        """Return how many windows a CPU decodes at once. They share each reading of the decoder's weights."""
        return max(1, min(_CPU_BATCH, _CPU_BATCH_BYTES // self.window_bytes))


@dataclass(frozen=True)
class SpeechCheckpoint:
    """A Whisper model's files, found on this machine."""

    name: str
    """`hf:OWNER/NAME`, or `hf:` and the name of a folder."""
    digest: str
    revision: str | None
    """The commit on the hub, or None for a folder."""
    weights: tuple[Path, ...]
    config: Path
    vocabulary: tuple[Path, ...]
    shape: WhisperShape
    languages: tuple[str, ...]
    folder: Path | None = None
    """The folder that the user named, if any."""

    @property
    def files(self) -> tuple[Path, ...]:
        """Return every file that loading reads."""
        return (*self.weights, self.config, *self.vocabulary)

    @property
    def reference(self) -> str:
        """Return the text with which `resolve_speech_model` finds these files again, from any working folder."""
        return str(ModelChoice(self.name, self.folder))

    @property
    def memory_bytes(self) -> int:
        """Return about how much memory the loaded model takes at most, which is in fp32. Threads share it."""
        return 4 * self.shape.parameters

    @property
    def batch_bytes(self) -> int:
        """Return about how much more memory each thread takes while it transcribes a batch on a CPU."""
        return self.shape.cpu_batch_size * self.shape.window_bytes + 32 * POSITIONS * self.shape.width * 4

    def check_language(self, language: str | None) -> None:
        """Raise UsageError if the model cannot write the language with this code."""
        if language and language not in self.languages:
            known = "knows only English" if self.languages == ("en",) else "does not know that language"
            raise UsageError(f"{option('language', language)}: {self.name} {known}")


def resolve_speech_model(name: str, digest: str = "", revision: str | None = None) -> SpeechCheckpoint:
    """Find the files of `hf:OWNER/NAME`, `hf:OWNER/NAME=FOLDER` or a folder, downloading them if need be.

    `digest` and `revision` are those of a store's rows. If those weights are not found, the digest differs.
    """
    is_named = name.startswith(hf_models.PREFIX)
    choice = ModelChoice.parse(name if is_named else hf_models.PREFIX + name)
    if not choice.path and not (is_named and hf_models.is_repository(name.removeprefix(hf_models.PREFIX))):
        example = f"hf:{name}" if hf_models.is_repository(name) else DEFAULT_SPEECH_MODEL
        raise UsageError(
            f"{option('speech_model', name)}: is neither a folder nor a model on the hub, which is named like {example}"
        )
    files = hf_models.ModelFiles(choice.name, choice.path, revision)
    shape = _checked_shape(files)
    vocabulary = (
        (first,)
        if (first := files.file(TOKENIZER, VOCABULARY)).name == TOKENIZER
        else (first, files.file(ADDED_TOKENS))
    )
    try:
        languages = tuple(Vocabulary(vocabulary, shape.tokens).languages)
    except ValueError as error:
        raise files.refusal(str(error)) from error
    # The digest leaves out the vocabulary, since a cache may hold either of its two forms.
    found = files.with_weights({hf_models.CONFIG: files.config_path}, digest)
    commit = None if choice.path else hub.revision_of(files.config_path)
    return SpeechCheckpoint(
        choice.name, found.digest, commit, found.weights, files.config_path, vocabulary, shape, languages, choice.path
    )


def _checked_shape(files: hf_models.ModelFiles) -> WhisperShape:
    config = files.config
    if "suppress_ids" in config or "lang_ids" in config:
        raise files.refusal("it was converted for CTranslate2; name the model that it was made from")
    if config.get("model_type") != "whisper":
        raise files.refusal(f"its model_type is {config.get('model_type')!r}, and speech needs a Whisper model")
    if config.get("quantization_config") or config.get("quantization"):
        raise files.refusal("its weights are quantised; name the model that they were made from")
    for key, usual in (("activation_function", "gelu"), ("max_source_positions", POSITIONS)):
        if config.get(key, usual) != usual:
            raise files.refusal(f"its {key} is {config[key]!r}, and not Whisper's {usual!r}")
    for key in _SHAPE_KEYS:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise files.refusal(f"its {hf_models.CONFIG} has no {key}")
    return WhisperShape(*(config[key] for key in _SHAPE_KEYS))
