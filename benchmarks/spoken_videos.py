"""Makes videos of real speech, pauses, noise and footage, whose words and times are known, and their truth.json."""

import csv
import functools
import itertools
import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.options import new_parser
from benchmarks.workloads import data

RATE = 16_000
CLIP_SECONDS = 15
_FOOTAGE = "demo/people_one_by_one.mp4"
_FRAME_SAMPLES = 320


class Recording(NamedTuple):
    file: str
    language: str
    seconds: float
    text: str


class Utterance(NamedTuple):
    """A recording in a video. Its times are those of its voice, without the silence that it has around that."""

    start: float
    end: float
    text: str
    language: str


def recordings(folder: str) -> list[Recording]:
    """Return the recordings in a folder of the shared speech, with each speaker's in order."""
    with data("speech/references.tsv").open(newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    every = (Recording(line["file"], line["language"], float(line["seconds"]), line["text"]) for line in lines)
    return [recording for recording in every if recording.file.startswith(folder)]


def sounds_without_speech() -> list[Path]:
    return sorted(path for path in data("no-speech").rglob("*.*") if path.suffix not in (".txt", ".md", ".tsv"))


@functools.cache
def samples_of(path: Path) -> np.ndarray:
    import av

    with av.open(path) as container:
        resampler = av.AudioResampler("flt", "mono", RATE)
        frames = itertools.chain(container.decode(audio=0), [None])
        return np.concatenate([made.to_ndarray()[0] for frame in frames for made in resampler.resample(frame)])


def voiced_span(samples: np.ndarray) -> tuple[float, float]:
    """Return when a clean recording's voice begins and ends, by loudness alone, so that no detector judges itself."""
    frames = samples[: len(samples) // _FRAME_SAMPLES * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
    loudness = frames.std(axis=1)
    # A click is as loud as a syllable, but not as long.
    is_loud = np.convolve(loudness > 0.15 * np.percentile(loudness, 95), np.ones(7), "same") >= 5
    first, last = np.flatnonzero(is_loud)[[0, -1]] * _FRAME_SAMPLES / RATE
    return float(first), float(last)


def spoken_sound(
    spoken: Sequence[Recording], seconds: float, seed: int, gaps: tuple[float, float] = (0.3, 8)
) -> tuple[np.ndarray, list[Utterance]]:
    """Lay out the recordings in order and over again, with gaps between these lengths. Long ones get noise."""
    chance, noises = np.random.default_rng(seed), sounds_without_speech()
    sound = chance.normal(0, 0.001, round(seconds * RATE)).astype(np.float32)
    utterances, position = [], 0
    for recording in itertools.cycle(spoken):
        gap = round(np.exp(chance.uniform(*np.log(gaps))) * RATE)
        samples = samples_of(data("speech") / recording.file)
        if gap > 2 * RATE and chance.random() < 0.7:
            noise = samples_of(noises[chance.integers(len(noises))])[: min(gap, len(sound) - position)]
            sound[position : position + len(noise)] += 0.3 * noise
        position += gap
        if position + len(samples) > len(sound):
            break
        sound[position : position + len(samples)] += samples * chance.uniform(0.3, 0.7) / np.abs(samples).max()
        start, end = (round(position / RATE + at, 2) for at in voiced_span(samples))
        utterances.append(Utterance(start, end, recording.text, recording.language))
        position += len(samples)
    return sound.clip(-1, 1), utterances


def write_video(path: Path, sound: np.ndarray) -> None:
    """Put the sound, as 48 kHz stereo AAC, under footage that is repeated without being encoded anew."""
    path.parent.mkdir(parents=True, exist_ok=True)
    inputs = ["-stream_loop", "-1", "-i", data(_FOOTAGE), "-f", "f32le", "-ar", RATE, "-i", "-"]
    streams = ["-map", "0:v", "-map", "1:a", "-c:v", "copy", "-ar", 48_000, "-ac", 2, "-aac_coder", "fast"]
    command = ["ffmpeg", "-v", "error", "-y", *inputs, *streams, "-t", len(sound) / RATE, path]
    subprocess.run(list(map(str, command)), input=sound.tobytes(), check=True)


def alternating_languages(seed: int) -> list[Recording]:
    """Return FLEURS's recordings in an order in which the language changes after every one, two or three."""
    chance, in_order = np.random.default_rng(seed), []
    left = {language: recordings(f"fleurs/fleurs-{language}") for language in ("en", "de", "es", "fr", "pt")}
    while any(left.values()):
        for language, of_language in left.items():
            count = chance.integers(1, 4)
            in_order += of_language[:count]
            left[language] = of_language[count:]
    return in_order


def _sounds(seconds: float, long_count: int, clip_count: int) -> Iterator[tuple[str, np.ndarray, list[Utterance]]]:
    english = recordings("librispeech")
    for seed in range(long_count):
        first = 20 * seed % len(english)
        yield f"long/long{seed}", *spoken_sound(english[first:] + english[:first], seconds, seed)
    yield "mixed/mixed", *spoken_sound(alternating_languages(0), seconds / 2, 0, gaps=(0.1, 5))
    short = [recording for recording in english if recording.seconds < CLIP_SECONDS - 1.5]
    for seed in range(clip_count):
        first = seed % len(short)
        yield f"clips/clip{seed:02}", *spoken_sound(short[first:] + short[:first], CLIP_SECONDS, seed, gaps=(0.3, 1.5))


def make_set(folder: Path, seconds: float, long_count: int, clip_count: int) -> dict[str, list[Utterance]]:
    """Write videos into long/, mixed/ and clips/, and return each one's utterances by its name without the suffix."""
    truth = {}
    for name, sound, utterances in _sounds(seconds, long_count, clip_count):
        if not (path := folder / f"{name}.mp4").exists():
            write_video(unfinished := folder / "unfinished.mp4", sound)
            path.parent.mkdir(exist_ok=True)
            unfinished.rename(path)
        truth[path.stem] = utterances
    as_objects = {name: [utterance._asdict() for utterance in utterances] for name, utterances in truth.items()}
    (folder / "truth.json").write_text(json.dumps(as_objects, indent=1))
    return truth


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=600, help="of a long video; the mixed one has half")
    parser.add_argument("--long", type=int, default=1, help="the number of long videos")
    parser.add_argument("--clips", type=int, default=16, help=f"the number of clips of {CLIP_SECONDS} s")
    options = parser.parse_args()
    make_set(options.folder, options.seconds, options.long, options.clips)


if __name__ == "__main__":
    main()
