"""Whisper's tokens: text first, then the end of text, the languages and tasks, and last the timestamps."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from framebank.extractors.speech.languages import code_of
from framebank.extractors.weights.hf_models import read_json

TOKENIZER, VOCABULARY, ADDED_TOKENS = "tokenizer.json", "vocab.json", "added_tokens.json"
# The models for English alone have one token fewer.
_MULTILINGUAL_TOKENS = 51865
# With these, subtitles name speakers and describe sounds. A vocabulary spells a space Ġ, the start of a musical note
# âĻ, and that of a Japanese quotation mark ãĢ.
_MARKS = re.compile(r"""Ġ?(["#()*+/:;<=>@\[\\\]^_`{|}~]+|--+|-[(\[]|\(['"]|(âĻ[©-¯Ń]?)+|ãĢ[\u012e-\u0131])|Ġ[-']""")


class Vocabulary:
    """The tokens of a model that has `size` of them, from its `TOKENIZER`, or its `VOCABULARY` and `ADDED_TOKENS`.

    All follows from the tokens' names, since many fine-tuned models have no generation config, or a wrong one.
    """

    def __init__(self, paths: Sequence[Path], size: int) -> None:
        ids = {name: token for path in paths for name, token in _ids_in(path).items()}
        try:
            self.end, self.start = ids["<|endoftext|>"], ids["<|startoftranscript|>"]
            self.transcribe, self.no_timestamps = ids["<|transcribe|>"], ids["<|notimestamps|>"]
        except KeyError as error:
            raise ValueError(f"its {paths[0].name} lacks Whisper's token {error}") from error
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        if self.first_timestamp >= size:
            raise ValueError(f"its {paths[0].name} has more tokens than its weights")
        self._pieces = {token: name for name, token in ids.items() if token < self.end}
        self.is_multilingual = size != _MULTILINGUAL_TOKENS - 1
        codes = {token: code_of(name[2:-2]) for name, token in ids.items() if self.start < token < self.transcribe}
        self.languages = {
            code: token for token, code in sorted(codes.items()) if code and (self.is_multilingual or code == "en")
        }
        """The token of each language that the model knows, by its code."""
        if not self.languages:
            raise ValueError(f"its {paths[0].name} names no language")

    @functools.cached_property
    def marks(self) -> list[int]:
        """Return the tokens that are never written, since they begin what is not speech."""
        return sorted(token for token, piece in self._pieces.items() if _MARKS.fullmatch(piece))

    def text_of(self, tokens: Iterable[int]) -> str:
        """Return the text among the tokens, without any character of which they hold only a part."""
        from tokenizers.decoders import ByteLevel

        pieces = [self._pieces[token] for token in tokens if token in self._pieces]
        return str(ByteLevel().decode(pieces)).replace("\N{REPLACEMENT CHARACTER}", "")


def _ids_in(path: Path) -> dict[str, int]:
    content = read_json(path)
    try:
        if path.name == TOKENIZER:
            content = content["model"]["vocab"] | {token["content"]: token["id"] for token in content["added_tokens"]}
        return {name: int(token) for name, token in content.items()}
    except (KeyError, TypeError) as error:
        raise ValueError(f"its {path.name} is not Whisper's") from error
