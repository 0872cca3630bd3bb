"""Speech against faster-whisper: word error and times, speed, changes of language, and sounds without speech.

    python -m benchmarks.speech
    python -m benchmarks.speech speed --long 4 --clips 64

framebank runs as its command does. For accuracy the peer has its voice detector and five beams. For speed it is
`BatchedInferencePipeline` in int8, as one process on all cores and as a process on each, and the faster counts.
No contender is timed while it starts up.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from queue import Queue
from threading import Barrier
from typing import NamedTuple

import numpy as np

from benchmarks.options import new_parser
from benchmarks.processes import SPAWN, new_processes
from benchmarks.spoken_videos import CLIP_SECONDS, Utterance, make_set, samples_of, sounds_without_speech
from framebank.system.resources import usable_cores

_MEASURES = ("accuracy", "speed", "silence")
# ONNX Runtime, which runs the peer's detector, would report its use.
_PEER_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


class Heard(NamedTuple):
    """What a contender heard in each file, by the file's name without its suffix, and how long that took."""

    utterances: dict[str, list[Utterance]]
    seconds: float


def framebank_hears(files: list[Path], model: str) -> Heard:
    def output_of(*arguments: object) -> str:
        command = [sys.executable, "-m", "framebank", *map(str, arguments), "--store", store, "--json"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    with tempfile.TemporaryDirectory() as store:
        options = ["--text", "speech", "--speech-model", f"hf:{model}", "--device", "cpu"]
        output_of("extract", *files, *options)
        report, utterances = json.loads(next(Path(store).glob("runs/*.json")).read_bytes()), defaultdict(list)
        for line in json.loads(output_of("transcript")):
            heard = Utterance(line["start"], line["end"], line["text"], line.get("language", ""))
            utterances[Path(line["video"]).name].append(heard)
    return Heard(utterances, report["working_seconds"])


def peer_weights(model: str, scratch: Path) -> Path:
    """Convert the model for the peer's engine, once."""
    if not (folder := scratch / f"ct2-{model.replace('/', '--')}").exists():
        from ctranslate2.converters import TransformersConverter

        unfinished = folder.with_name("unfinished")
        TransformersConverter(model, copy_files=["tokenizer.json"]).convert(str(unfinished), force=True)
        unfinished.rename(folder)
    return folder


def peer_hears(files: list[Path], weights: Path, process_count: int, is_batched: bool) -> Heard:
    threads = usable_cores() // process_count
    environment = _PEER_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
    with SPAWN.Manager() as manager, new_processes(environment, process_count) as processes:
        waiting, all_ready = manager.Queue(), manager.Barrier(process_count)
        for path in [*files, *[None] * process_count]:
            waiting.put(path)
        arguments = weights, threads, is_batched, waiting, all_ready
        futures = [processes.submit(_peer_work, *arguments) for _ in range(process_count)]
        shares = [future.result() for future in futures]
    utterances = {name: heard for share in shares for name, heard in share.utterances.items()}
    return Heard(utterances, max(share.seconds for share in shares))


def _peer_work(weights: Path, threads: int, is_batched: bool, waiting: Queue[Path | None], all_ready: Barrier) -> Heard:
    """Transcribe files from the queue until it gives None."""
    try:
        from faster_whisper import BatchedInferencePipeline, WhisperModel
        from faster_whisper.vad import get_vad_model

        model = WhisperModel(str(weights), "cpu", compute_type="int8", cpu_threads=threads)
        transcribe = (BatchedInferencePipeline(model) if is_batched else model).transcribe
        get_vad_model()
    finally:
        all_ready.wait()  # even after a failure, or the other processes would wait for ever
    began, utterances = time.perf_counter(), {}
    for path in iter(waiting.get, None):
        # The peer's own reader passes an argument that PyAV no longer takes.
        segments, about = transcribe(samples_of(path), vad_filter=True, beam_size=5)
        utterances[path.stem] = [Utterance(one.start, one.end, one.text, about.language) for one in segments]
    return Heard(utterances, time.perf_counter() - began)


def word_error(truth: dict[str, list[Utterance]], heard: Heard) -> float:
    """Return the share of wrong words in whole videos, after Whisper's own normalising of both sides."""
    import jiwer
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    is_english = all(utterance.language == "en" for utterances in truth.values() for utterance in utterances)
    normalised: Callable[[str], str] = EnglishTextNormalizer({}) if is_english else BasicTextNormalizer()
    true_texts, heard_texts = (
        [" ".join(normalised(" ".join(one.text for one in side.get(name, []))).split()) for name in truth]
        for side in (truth, heard.utterances)
    )
    return jiwer.wer(true_texts, heard_texts)


def share_of_utterances(
    truth: dict[str, list[Utterance]], heard: Heard, agrees: Callable[[Utterance, Utterance], bool]
) -> float:
    """Return the share of the true utterances with which something that was heard agrees."""
    pairs = ((true, heard.utterances.get(name, [])) for name, utterances in truth.items() for true in utterances)
    return float(np.mean([any(agrees(true, one) for one in candidates) for true, candidates in pairs]))


def begins_alike(true: Utterance, heard: Utterance) -> bool:
    return abs(true.start - heard.start) <= 1


def has_language(true: Utterance, heard: Utterance) -> bool:
    shared = min(true.end, heard.end) - max(true.start, heard.start)
    return true.language == heard.language and 2 * shared >= min(true.end - true.start, heard.end - heard.start)


def main() -> None:
    parser = new_parser(__doc__, _MEASURES, keeps_stores=True)
    parser.add_argument("--model", default="openai/whisper-base", help="on the hub")
    parser.add_argument("--seconds", type=int, default=600, help="of a long video")
    parser.add_argument("--long", type=int, default=2, help="the number of long videos")
    parser.add_argument("--clips", type=int, default=32, help=f"the number of clips of {CLIP_SECONDS} s")
    parser.add_argument("--sounds", type=int, help="the number of sounds without speech, by default all")
    options = parser.parse_args()

    folder, cores = options.scratch / f"spoken-{options.seconds}", usable_cores()
    truth = make_set(folder, options.seconds, options.long, options.clips)
    weights = peer_weights(options.model, options.scratch)
    files = {
        kind: [path for path in sorted(folder.glob(f"{kind}/*.mp4")) if path.stem in truth]
        for kind in ("long", "clips", "mixed")
    }
    if {"accuracy", "speed"} & {*options.measures}:
        print("| videos | contender | word error | starts within 1 s | right language | x real time | x peer |")
        print("|---|---|---|---|---|---|---|")
    for kind, seconds in (("long", options.seconds), ("clips", CLIP_SECONDS), ("mixed", options.seconds / 2)):
        contenders: dict[str, Heard] = {}
        if "accuracy" in options.measures and kind != "clips":
            contenders["faster-whisper"] = peer_hears(files[kind], weights, min(cores, len(files[kind])), False)
        if "speed" in options.measures and kind != "mixed":
            contenders["batched, threads"] = peer_hears(files[kind], weights, 1, True)
            contenders["batched, processes"] = peer_hears(files[kind], weights, cores, True)
        if not contenders:
            continue
        peer_seconds = min(heard.seconds for heard in contenders.values())
        contenders["framebank"] = framebank_hears(files[kind], options.model)
        true = {path.stem: truth[path.stem] for path in files[kind]}
        for name, heard in contenders.items():
            shares = [share_of_utterances(true, heard, agrees) for agrees in (begins_alike, has_language)]
            figures = [f"{share:.1%}" for share in (word_error(true, heard), *shares)]
            figures += [f"{seconds * len(true) / heard.seconds:.1f}", f"{peer_seconds / heard.seconds:.2f}"]
            print(f"| {kind} | {name} | {' | '.join(figures)} |", flush=True)
    if "silence" in options.measures:
        sounds = sounds_without_speech()[: options.sounds]
        for name, heard in (
            ("faster-whisper", peer_hears(sounds, weights, cores, False)),
            ("framebank", framebank_hears(sounds, options.model)),
        ):
            worded = {sound: [one.text for one in said] for sound, said in heard.utterances.items() if said}
            print(f"{name}: {len(worded)} of {len(sounds)} sounds without speech get a word", worded or "")


if __name__ == "__main__":
    main()
