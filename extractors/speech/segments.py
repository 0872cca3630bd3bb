"""Reading segments from Whisper's tokens, and telling speech from what Whisper makes up."""

import math
import re
from typing import NamedTuple

from framebank.extractors.speech.beams import Beam
from framebank.extractors.speech.spectrogram import POSITION_SAMPLES, SAMPLE_RATE
from framebank.extractors.speech.vocabulary import Vocabulary

_FEW_TOKENS, _SOME_TOKENS = 10, 16
# Of a short text. Some models, such as large-v3-turbo, never give silence any probability.
_LEAST_SCORE = 0.45
# Subtitles, from which Whisper learnt, describe sounds in brackets or between stars, and mark music with notes.
_TAGS = re.compile(r"\[[^][]*\]|\([^()]*\)|\uff08[^\uff08\uff09]*\uff09|【[^【】]*】|\*[^*]*\*|[♩-♯🎵🎶]")


class Segment(NamedTuple):
    """Words that were heard, with their times in seconds of the window."""

    start: float
    end: float
    text: str
    score: float
    """The geometric mean of the tokens' probabilities."""
    language: str


def segments_of(beam: Beam, vocabulary: Vocabulary, seconds: float, language: str) -> list[Segment]:
    """Return a text's segments within `seconds` of sound. A segment of only a tag has an empty text.

    If the text was cut off, its unfinished segment is left out, unless that is its only one.
    """
    segments: list[Segment] = []
    start, first = 0.0, 0
    for at, token in enumerate(beam.tokens):
        is_timestamp, is_last = token >= vocabulary.first_timestamp, at == len(beam.tokens) - 1
        if not is_timestamp and not (is_last and (token == vocabulary.end or not segments)):
            continue
        time = (token - vocabulary.first_timestamp) * POSITION_SAMPLES / SAMPLE_RATE if is_timestamp else seconds
        if start < seconds and (text := vocabulary.text_of(beam.tokens[first : at + 1])):
            text = " ".join(_TAGS.sub(" ", text).split())
            scores = [beam.scores[word] for word in range(first, at + 1) if beam.tokens[word] < vocabulary.end]
            score = math.exp(sum(scores) / len(scores))
            segments.append(Segment(start, min(time, seconds), text if re.search(r"\w", text) else "", score, language))
        start, first = time, at + 1
    return segments


def is_made_up(beam: Beam, no_speech: float) -> bool:
    """Tell whether a text was written for sound without speech, whose probability Whisper gave as `no_speech`.

    For a cough or a bark Whisper writes a few unsure words. More must speak against a long text before it is dropped.
    """
    if len(beam.tokens) <= _SOME_TOKENS:
        return max(no_speech if len(beam.tokens) <= _FEW_TOKENS else 0, _LEAST_SCORE) > math.exp(beam.mean)
    return no_speech > 0.6 and beam.mean < -1
