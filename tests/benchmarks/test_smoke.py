"""Every benchmark runs at a tiny size, and prints its figures. No figure is judged."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
import torch

import framebank
from benchmarks import processes, workloads
from tests.benchmarks.miniature import write_miniature
from tests.extractors import checkpoints
from tests.jobs.network import Network
from tests.transcripts import write_words
from tests.videos import needs_ffmpeg, needs_shared

PROGRAMS = sorted(p.stem for p in Path(workloads.__file__).parent.glob("*.py") if "__main__" in p.read_text())
SMALL_MODELS = "--siglip {small_clip} --resnet number --epochs 1"

# Each call, and parts of lines that it must print, in which # stands for a finite number, and * for any word.
CALLS = {
    "blending recall heard speed --store {clips} --captions 1 --records 24": [
        "| reported | small talk | 6 | # | # | # | # |",
        "| reported | five words | # | # | # |",
        "| a caption, --said the | # |",
    ],
    "bucket_store --videos 8 --shards 2 --repeats 1 --model words --commands indexed": [
        f"# # # # # {search}" for search in ("exact, in Python", "indexed, in Python", "indexed, as a command")
    ],
    "buckets extract ranges rerun --clips 2 --models number --objects 3 --video-seconds 1": [
        "whole, number, S3: # rows/s, # of local",
        "whole, number, HTTP: # rows/s, # of local",
        "clips, number, S3: # rows/s, # of local",
        "a rerun over 3 objects by a prefix: # requests, # s",
        "a rerun over 3 objects by a manifest: # requests, # s",
    ],
    "cluster rerun manifest --stored 3 --lines 1": [
        "3 stored videos: rerun # s; stat # s: #x; list and stat # s: #x",
        "a manifest of 1: first video after # s, 1 planned",
    ],
    "collection --videos 300 --dim 4 --changes 2": [
        f"| {what} | # | # | # | # | * |"
        for what in ("metadata, 2 lines", "list, all", "copy, nothing new", "export --since, 60 new and 60 corrected")
    ],
    "duplicates quality --tuning --copies 2": ["# of 1 re-encoded", "# of 1 resized", "recall #;", "precision #,"],
    "duplicates keeping --tuning --copies 1": ["| re-encoded | 1 | # | # | # |"],
    "duplicates scaling --replicas 1": ["| # | # | 1.0 | # | # |\n| # | # | # | # | # |"],
    "duplicates cost --store {clips}": ["msrvtt-1fps: 12 videos, # rows, # pairs, # s"],
    "duplicates shapes --store {clips} --hours 0.01 --pictures 20": [
        "0.01-hours: 2 videos, 72 rows, # pairs, # s, arrays of # MiB",
        "pictures: 20 videos, 20 rows, # pairs, # s",
    ],
    "exchange --videos 200 --rows 2 --dim 4 --files 3": [
        "| import Parquet | # | # |",
        "| export BigFile, pooled | # | # |",
        "| --where team=news | # | # |",
        "| the columns of a million hits of ten videos | # | |",
    ],
    "extract --contenders usual default limits --workloads 720p --videos 1 --video-seconds 0.2 --model-seconds 0": [
        "| 720p | usual script | # | # |",
        "| 720p | framebank, default * | # | # | | # | # | #% | # | # |",
    ],
    "extract --contenders peer default --workloads 720p --videos 1 --video-seconds 0.2 --model-seconds 0 "
    "--engines torch --batch-sizes 2": [
        "- torch * x2: # rows/s, mean cosine # (chosen)",
        "| 720p | peer (torch * x2) | # | | # |",
        "| 720p | framebank, default * | # | | # |",
    ],
    "feeding --rows 300 --rows-per-video 30": ["| 30 | # | # |"],
    f"heads folds {SMALL_MODELS}": [f"| {name} | # | #, #, # | # | # |" for name in ("SigLIP", "LAFF", "TeachCLIP")],
    f"heads long {SMALL_MODELS} --arrangements 1": [
        *(f"| {name} | right video |" for name in ("excerpts", "whole clips")),
        *(f"| {name} | # | # | # | # |" for name in ("CLIP", "LAFF on CLIP", "TeachCLIP")),
    ],
    "heads epoch --videos 8 --steps 1": ["an epoch takes # s, of which gathering batches # s: #%", "read once: #%"],
    "index charades shots mixed --rows 3700": [
        *(f"{shape}: # videos, # rows." for shape in ("charades", "shots", "mixed")),
        "| one query, top 100 | # | # | # | #% |",
        "| 5% of the videos | # | # | # | #% |",
    ],
    "inputs photos jpegs pngs folders tars clips msrvtt h264 hevc --scales 0.01 --video-seconds 0.1": [
        f"| {title} | # | * | # | # | # |"
        for title in ("12 MP JPEGs", "folders of 250 JPEGs", "360p JPEGs in tar shards", "1080p HEVC")
    ],
    "locate occurrences matching order absent scale --video-seconds 30 --pairs 3 --hours 0.02": [
        "mAP at IoU 0.5 is #, for 6 queries",
        "marked moments at IoU 0.5: recall #%, precision #%",
        "the video in the right order wins #% of 3",
        "the query in the right order wins #% of #",
        "--min-score 0.1: passed by #% if present, #% if absent",
        "0.02 h, 3 texts: # µs a row; # MiB",
    ],
    "models cost --models number number-segments --seconds 0": ["| number-segments | fp32 | # | # | # |"],
    "models speed --models timm:test_resnet colour --precisions auto fp32 --seconds 0 --rounds 1 --batch-size 2": [
        "| timm:test_resnet | random | fp32 | # | # | * * x2 | # | # | # |",
        "| colour | published | fp32 | # | | | | | |",
        "The peer's other trials of timm:test_resnet:\n- * * x2: # rows/s, mean cosine #",
    ],
    "models speed --models beit --depth 0.01 --engines torch --seconds 0 --rounds 1 --batch-size 1": [
        "| beit | random, 1 of 24 blocks | * | # | # | torch * x1 | # | # | # |"
    ],
    "models passes --models blip beit --video-seconds 0.1": [
        f"{title}: # s without start-up; # core-seconds of decoding; # pictures" for title in ("one pass", "2 passes")
    ],
    "moments charades joined --seeds 1 --epochs 1 --clips-per-video 2": [
        "| charades to joined, # queries |",
        "| joined to charades, # queries |",
        *(f"| {name} | # | # | # | # | # | # |" for name in ("fixed span", "zero-shot", "mgqp")),
    ],
    "penalty msrvtt charades --models {small_clip}": [
        ", reported half | 6 | 12 | # | # | # | # |",
        "| Charades-STA | 12 | # | # | # | # | # |",
    ],
    "precision cosines --stores stores --model colour --clips 1": ["| colour | int8 | 8 | # | # |"],
    "scale --vectors 1400 --dim 16": [
        *(f"| {count} vectors of 16 values |" for count in ("140", "1,400")),
        "| build, s | # |",
        "| a query, ms | # |",
    ],
    "serve --vectors 280 --load --clients 2 --seconds 0.6": [
        "search # ms, locate # ms: #x",
        "fill_and_mark_grid: # ms, #x the encoder plus FAISS",
        "fill_and_mark_grid: 2 clients for 0.6 s: # queries a second, 0 errors",
    ],
    "shots --part labelled": ["1 videos, 1 transitions", "framebank # s #x F1 #"],
    "shots --part edits --rates 10 --shots 2": ["1 videos, 1 transitions", "framebank # s #x F1 #"],
    "shots --part lectures --lectures 1": ["2 videos, 4 transitions", "framebank # s #x F1 #"],
    "shots --part memory --minutes 1 --model colour": [
        f"1 min {command} # MiB # s" for command in ("shots", "extract", "locate")
    ],
    "shots --part together --workloads edited 720p --videos 1 --video-seconds 0.1 --model colour": [
        f"| {workload} | fps | # | # | # | # | # | # |" for workload in ("edited", "720p")
    ],
    "stages {clips}": [f"| {name} indexes | # | #x | #x |" for name in ("without", "with")],
    "startup --repeats 1 --model colour": ["# # # # import torch", "# # # # search dog --store store --model colour"],
    "streaming": ["PAL MPEG-2: #x real time", "1080p HDR HEVC: #x real time"],
    "texts --model clip-vit-b32 --upstream": [
        "clip-vit-b32: first query # ms, a warm query # ms, 30 texts at # a second",
        "lowest cosine #",
    ],
    "upkeep --shards 2": [
        "| open 2 shards, the first time | # | # | # |",
        "| remove 200 videos | # | # | # |",
    ],
}
# Their peers run on ONNX Runtime, so these get a closed network.
ON_ONNX_RUNTIME = {
    "screen subtitles graphics --films 1 --seconds 6 --peer-frames 1 --graphics 2": [
        "all #% of # words; # of # lines more than once",
        "framebank #, RapidOCR #, so #x",
        "RapidOCR # of # words in 2 graphics",
    ],
    "speech accuracy speed silence --model openai/whisper-tiny --seconds 40 --long 1 --clips 1 --sounds 1": [
        "| long | framebank | #% | #% | #% | # | # |",
        "framebank: # of 1 sounds without speech get a word",
    ],
}
WORDS = (
    "spoken_videos --folder spoken --seconds 30 --clips 1",
    "words speed heard --records 600 --queries 2 --store store --truth spoken/truth.json",
)
ON_RAY = "cluster ray scaling --model number --videos 1 --workers 1"
# The peer's torchcodec decodes with the system's FFmpeg.
MARKS = dict.fromkeys(["duplicates quality", "duplicates keeping", "extract"], needs_ffmpeg)
# These must have real processes. One replaces torch's CUDA calls, and one shows that the pool starts at all.
# torchcodec's PNG decoder can fail with a zlib error in a process that other tests have used.
WITH_PROCESSES = ("feeding", "models speed --models timm", "inputs")


def assert_printed(output, expected):
    assert not re.search(r"\b(nan|inf)\b", output), output
    for text in expected:
        pattern = re.escape(text).replace(r"\#", r"-?\d[\d,.]*(e[+-]\d+)?").replace(r"\*", r"\S+")
        assert re.search(pattern.replace(r"\ ", " +"), output), f"{text!r} is not in:\n{output}"


def run(program, *arguments):
    """Run a benchmark as `python -m` would, but in this process, which has torch imported already."""
    threads = torch.get_num_threads()
    with mock.patch.dict(os.environ), mock.patch.object(sys, "argv", [program, *arguments]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* found in sys.modules")
        try:
            runpy.run_module(f"benchmarks.{program}", run_name="__main__", alter_sys=True)
        finally:
            torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    return write_miniature(tmp_path_factory.mktemp("miniature"))


@pytest.fixture(scope="session")
def clips(miniature, tmp_path_factory):
    """The store of CLIP's rows that several benchmarks would each extract."""
    with mock.patch.dict(os.environ, {workloads.DATA_VARIABLE: str(miniature)}):
        return workloads.clips_store(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="session")
def small_clip(tmp_path_factory):
    checkpoints.clip(folder := tmp_path_factory.mktemp("small-clip"))
    return f"clip-vit-l14-336={folder}"


def name_of(call):
    return re.split(r" --(?!part)| \{", call)[0]


@needs_shared
@pytest.mark.weights
@pytest.mark.parametrize("call", [pytest.param(c, id=name_of(c), marks=MARKS.get(name_of(c), ())) for c in CALLS])
def test_a_benchmark_prints_its_figures(call, here, miniature, clips, small_clip, monkeypatch, capfd, request):
    monkeypatch.setenv(workloads.DATA_VARIABLE, str(miniature))
    monkeypatch.setenv("TMPDIR", str(here))
    monkeypatch.setattr(tempfile, "tempdir", str(here))
    copy = shutil.copytree(clips, here / "framebank-benchmarks" / clips.name)
    if not call.startswith(WITH_PROCESSES):
        # Threads spare each worker and each contender the seconds that a process takes to import torch.
        request.getfixturevalue("in_process")
        monkeypatch.setattr(processes, "ProcessPoolExecutor", lambda count, _: ThreadPoolExecutor(count))
    run(*shlex.split(call.format(clips=shlex.quote(str(copy)), small_clip=shlex.quote(small_clip))))
    assert_printed(capfd.readouterr().out, CALLS[call])


@needs_shared
@pytest.mark.weights
@pytest.mark.usefixtures("in_process")
def test_without_decord_and_torchcodec_rows_are_still_compared(here, monkeypatch, capfd):
    for package in ("decord", "torchcodec"):
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(processes, "ProcessPoolExecutor", lambda count, _: ThreadPoolExecutor(count))
    options = "--workloads 720p --videos 1 --video-seconds 0.2 --scratch scratch"
    run("extract", "--contenders", "usual", "peer", "default", *options.split())
    output, notes = capfd.readouterr()
    assert_printed(output, ["| 720p | framebank, default * | # | | | | | | # | # |"])
    assert_printed(notes, ["usual script is left out: it needs decord", "peer is left out: it needs torchcodec"])


@pytest.mark.slow
@needs_shared
def test_the_benchmarks_on_ray_print_their_figures(miniature):
    with closing(Network(1)) as network:
        # The test's folder has too long a path for Ray's sockets.
        environment = os.environ | {workloads.DATA_VARIABLE: str(miniature), "TMPDIR": str(network.scratch)}
        command = [*network.on(0), sys.executable, "-m", *f"benchmarks.{ON_RAY}".split()]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = ["local # rows/s, Ray # rows/s: #", "1 workers with # lanes, # rows/s", "# of linear"]
    assert_printed(done.stdout, expected)


@needs_shared
@needs_ffmpeg
@pytest.mark.weights
@pytest.mark.parametrize("call", ON_ONNX_RUNTIME, ids=name_of)
def test_a_benchmark_of_words_prints_its_figures_and_contacts_nothing(call, here, miniature):
    framebank.pull("hf:openai/whisper-tiny")
    with closing(Network(1)) as network:
        environment = os.environ | {workloads.DATA_VARIABLE: str(miniature), "TMPDIR": str(here), "HF_HUB_OFFLINE": "1"}
        command = [*network.on(0), sys.executable, "-m", *f"benchmarks.{call}".split()]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert network.sent_to() == set()
    assert_printed(done.stdout, ON_ONNX_RUNTIME[call])


@pytest.mark.slow
@needs_shared
@needs_ffmpeg
def test_the_word_search_is_timed_and_finds_what_is_spoken(here, miniature, monkeypatch, capfd):
    monkeypatch.setenv(workloads.DATA_VARIABLE, str(miniature))
    run(*WORDS[0].split())
    truth = json.loads(Path("spoken/truth.json").read_text())
    write_words("store", "speech", {name: [list(one.values())[:3] for one in said] for name, said in truth.items()})
    run(*WORDS[1].split())
    expected = ["from the true text, #% find their video first", "five words, half # # # # #", "a command: # s"]
    assert_printed(capfd.readouterr().out, expected)


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_program_and_subcommand_has_a_call_here(program, capsys):
    calls = [
        words
        for words in (name_of(call).split() for call in (*CALLS, *ON_ONNX_RUNTIME, *WORDS, ON_RAY))
        if words[0] == program
    ]
    assert calls
    with pytest.raises(SystemExit):
        run(program, "--help")
    usage = capsys.readouterr().out
    positional = re.findall(r"^  (\S+)", usage.partition("positional arguments:")[2].partition("options:")[0], re.M)
    subcommands = set()
    for argument in {*positional, *re.findall(r"--part (\{.*?\})", usage)} - {"store"}:
        assert argument.startswith("{"), "the help must list the subcommands"
        subcommands |= set(argument.strip("{}").split(","))
    assert subcommands <= {word for words in calls for word in words}
