"""Long videos: python -m benchmarks.locate [occurrences] [matching] [order] [absent] [scale] [--scratch DIR]

The first four measure quality on `benchmarks.long_videos`, with the clips that chose no setting. `scale` measures time
and memory on videos of growing length.
"""

import argparse
import csv
import functools
import itertools
import tempfile
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path

import numpy as np

import framebank
from benchmarks.long_videos import Piece, halves, scatter
from benchmarks.workloads import DATA
from framebank.heads.moments.spans import iou
from framebank.index.moments.locating import Locator
from framebank.index.moments.matching import matching_moments
from framebank.index.moments.query import MomentQuery
from framebank.index.search.library import Library
from tests.stores import fill

MODEL = "clip-vit-b32"
_TOP = 100
_PAIRS = 400


def average_precision(hits: list[dict], pieces: list[Piece]) -> float:
    """A hit is right if it has an IoU of at least 0.5 with a piece that no better hit has found."""
    unfound, precisions = list(pieces), []
    for rank, hit in enumerate(hits, start=1):
        span = np.array([hit["start"], hit["end"]])
        if found := [p for p in unfound if p.video == hit["video"] and iou(span, np.array([p.start, p.end])) >= 0.5]:
            unfound.remove(found[0])
            precisions.append((len(precisions) + 1) / rank)
    return sum(precisions) / len(pieces)


class Benchmark:
    """A clip's query is its sentence in MSR-VTT's 1k-A split."""

    def __init__(self, clip_store: Path, folder: Path) -> None:
        self._folder, self._clip_store, self._store = folder, clip_store, folder / "long"
        with (DATA / "msrvtt/MSRVTT_JSFUSION_test_500.csv").open() as file:
            self._texts = {row["video_id"]: row["sentence"] for row in csv.DictReader(file)}
        self._pieces = defaultdict(list)
        for piece in scatter(clip_store, self._store, halves()[1]):
            self._pieces[piece.clip].append(piece)
        self._locator = _locator(self._store)

    def occurrences(self) -> None:
        texts = [self._texts[clip] for clip in self._pieces]
        hits = [[hit.to_json() for hit in self._locator.find(MomentQuery([text], _TOP))] for text in texts]
        precision = np.mean(list(map(average_precision, hits, self._pieces.values())))
        print(f"mAP at IoU 0.5 is {100 * precision:.1f}, for {len(texts)} queries", flush=True)

    def matching(self) -> None:
        """Compare a clip's pieces with the moments that the page marks in their video."""
        space, found, marked = self._locator.space, [], 0
        for clip, pieces in self._pieces.items():
            [hits] = matching_moments(space.timelines(space.encode([self._texts[clip]]), [pieces[0].video])).values()
            spans = np.array([(hit.start, hit.end) for hit in hits])
            found += [iou(spans, np.array([piece.start, piece.end])).max() >= 0.5 for piece in pieces]
            marked += len(hits)
        print(
            f"marked moments at IoU 0.5: recall {np.mean(found):.1%}, precision {sum(found) / marked:.1%}", flush=True
        )

    def order(self) -> None:
        random, clips = np.random.default_rng(0), framebank.open(self._clip_store)[MODEL]
        pairs = [random.choice(list(self._pieces), 2, replace=False).tolist() for _ in range(_PAIRS)]
        joined = {
            f"{one}+{other}": np.concatenate([clips[one].features, clips[other].features])
            for pair in pairs
            for one, other in (pair, pair[::-1])
        }
        fill(self._folder / "pairs", MODEL, joined)
        locator = _locator(self._folder / "pairs")
        wins = [
            self._score(locator, pair, "+".join(pair)) > self._score(locator, pair, "+".join(pair[::-1]))
            for pair in pairs
        ]
        print(f"two clips joined: the video in the right order wins {np.mean(wins):.1%} of {len(wins)}", flush=True)

        ordered = [
            ([one[0].clip, other[0].clip], one[0].video)
            for one, other in itertools.permutations(self._pieces.values(), 2)
            if one[0].video == other[0].video and one[-1].end <= other[0].start
        ]
        ordered = [ordered[number] for number in random.permutation(len(ordered))[:_PAIRS]]
        wins = [
            self._score(self._locator, pair, video) > self._score(self._locator, pair[::-1], video)
            for pair, video in ordered
        ]
        print(f"in a ten-minute video: the query in the right order wins {np.mean(wins):.1%} of {len(wins)}")

    def absent(self) -> None:
        """A caption counts as absent from every video but its clip's, though other clips may well fit it."""
        present, absent, videos = [], [], self._locator.space.feature.ids
        for clip, video in itertools.product(self._pieces, videos):
            is_present = self._pieces[clip][0].video == video
            (present if is_present else absent).append(self._score(self._locator, [clip], video))
        print(f"a video's best score: median {np.median(present):.3f} if present, {np.median(absent):.3f} if absent")
        for threshold in (0.08, 0.1, 0.12, 0.14, 0.16):
            shares = (np.mean(np.array(scores) >= threshold) for scores in (present, absent))
            print("--min-score {}: passed by {:.0%} if present, {:.0%} if absent".format(threshold, *shares))

    def scale(self) -> None:
        rows = np.concatenate([block.rows.features for block in self._locator.space.feature.blocks()])
        videos = {f"{hours} h": np.resize(rows, (int(hours * 3600), rows.shape[1])) for hours in (0.5, 2, 8)}
        fill(self._folder / "hours", MODEL, videos)
        locator, texts = _locator(self._folder / "hours"), list(self._texts.values())
        for video, parts in itertools.product(videos, (1, 3)):
            query = MomentQuery(texts[:parts], 10)
            locator.find(query, video=video)
            began = time.perf_counter()
            locator.find(query, video=video)
            microseconds = 1e6 * (time.perf_counter() - began) / len(videos[video])
            tracemalloc.start()
            locator.find(query, video=video)
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            memory = f"{peak_bytes / 2**20:.0f} MiB, of which its rows {videos[video].nbytes / 2**20:.0f}"
            print(f"{video}, {parts} texts: {microseconds:.1f} µs a row; {memory}", flush=True)

    def _score(self, locator: Locator, clips: list[str], video: str) -> float:
        """Return the score of the clips' captions in this order, or -1 if the video has no such sequence."""
        hits = locator.find(MomentQuery([self._texts[clip] for clip in clips], 1), video=video)
        return hits[0].score if hits else -1


def _locator(store: Path) -> Locator:
    """Return a locator that encodes each text only once."""
    locator = Locator(Library(store), MODEL, None)
    encode = functools.cache(locator.space.encode_texts)
    locator.space.encode_texts = lambda texts: np.concatenate([encode((text,)) for text in texts])
    return locator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["occurrences", "matching", "order", "absent", "scale"])
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "framebank-benchmarks"))
    options = parser.parse_args()
    framebank.extract(DATA / "msrvtt/videos", clip_store := options.scratch / "msrvtt-1fps", model=MODEL, fps=1)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(clip_store, Path(folder))
        for part in options.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
