"""Long videos: python -m benchmarks.locate [occurrences] [matching] [order] [absent] [scale] [--scratch DIR]

The first four measure quality on `benchmarks.long_videos`, with the clips that chose no setting. `scale` measures time
and memory on videos of growing length.
"""

import argparse
import functools
import itertools
import tempfile
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path

import numpy as np

import framebank
from benchmarks.long_videos import VIDEO_SECONDS, Excerpt, scatter
from benchmarks.options import new_parser
from benchmarks.workloads import clips_store, halves, msrvtt_queries
from framebank.heads.moments.spans import iou
from framebank.index.moments.locating import Locator
from framebank.index.moments.matching import matching_moments
from framebank.index.moments.query import MomentQuery
from framebank.index.search.library import Library
from tests.stores import fill

MODEL = "clip-vit-b32"
_TOP = 100


def average_precision(hits: list[dict], excerpts: list[Excerpt]) -> float:
    """A hit is right if it has an IoU of at least 0.5 with an excerpt that no better hit has found."""
    unfound, precisions = list(excerpts), []
    for rank, hit in enumerate(hits, start=1):
        span = np.array([hit["start"], hit["end"]])
        if found := [p for p in unfound if p.video == hit["video"] and iou(span, np.array([p.start, p.end])) >= 0.5]:
            unfound.remove(found[0])
            precisions.append((len(precisions) + 1) / rank)
    return sum(precisions) / len(excerpts)


class Benchmark:
    """A clip's query is its sentence in MSR-VTT's 1k-A split."""

    def __init__(self, clip_store: Path, folder: Path, options: argparse.Namespace) -> None:
        self._folder, self._clip_store, self._store = folder, clip_store, folder / "long"
        self._texts, self._pair_count, self._hours = msrvtt_queries(), options.pairs, options.hours
        self._excerpts = defaultdict(list)
        for excerpt in scatter(clip_store, self._store, halves()[1], video_seconds=options.video_seconds):
            self._excerpts[excerpt.clip].append(excerpt)
        self._locator = _locator(self._store)

    def occurrences(self) -> None:
        texts = [self._texts[clip] for clip in self._excerpts]
        hits = [[hit.to_json() for hit in self._locator.find(MomentQuery([text], _TOP))] for text in texts]
        precision = np.mean(list(map(average_precision, hits, self._excerpts.values())))
        print(f"mAP at IoU 0.5 is {100 * precision:.1f}, for {len(texts)} queries", flush=True)

    def matching(self) -> None:
        """Compare a clip's excerpts with the moments that the page marks in their video."""
        space, found, marked = self._locator.space, [], 0
        for clip, excerpts in self._excerpts.items():
            [hits] = matching_moments(space.timelines(space.encode([self._texts[clip]]), [excerpts[0].video])).values()
            spans = np.array([(hit.start, hit.end) for hit in hits])
            found += [iou(spans, np.array([excerpt.start, excerpt.end])).max() >= 0.5 for excerpt in excerpts]
            marked += len(hits)
        print(
            f"marked moments at IoU 0.5: recall {np.mean(found):.1%}, precision {sum(found) / marked:.1%}", flush=True
        )

    def order(self) -> None:
        random, clips = np.random.default_rng(0), framebank.open(self._clip_store)[MODEL]
        pairs = [random.choice(list(self._excerpts), 2, replace=False).tolist() for _ in range(self._pair_count)]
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
            for one, other in itertools.permutations(self._excerpts.values(), 2)
            if one[0].video == other[0].video and one[-1].end <= other[0].start
        ]
        ordered = [ordered[number] for number in random.permutation(len(ordered))[: self._pair_count]]
        wins = [
            self._score(self._locator, pair, video) > self._score(self._locator, pair[::-1], video)
            for pair, video in ordered
        ]
        print(f"in a long video: the query in the right order wins {np.mean(wins):.1%} of {len(wins)}")

    def absent(self) -> None:
        """A caption counts as absent from every video but its clip's, though other clips may well fit it."""
        present, absent, videos = [], [], self._locator.space.feature.ids
        for clip, video in itertools.product(self._excerpts, videos):
            is_present = self._excerpts[clip][0].video == video
            (present if is_present else absent).append(self._score(self._locator, [clip], video))
        print(f"a video's best score: median {np.median(present):.3f} if present, {np.median(absent):.3f} if absent")
        for threshold in (0.08, 0.1, 0.12, 0.14, 0.16):
            shares = (np.mean(np.array(scores) >= threshold) for scores in (present, absent))
            print("--min-score {}: passed by {:.0%} if present, {:.0%} if absent".format(threshold, *shares))

    def scale(self) -> None:
        rows = np.concatenate([block.rows.features for block in self._locator.space.feature.blocks()])
        videos = {f"{hours:g} h": np.resize(rows, (int(hours * 3600), rows.shape[1])) for hours in self._hours}
        fill(self._folder / "hours", MODEL, videos)
        locator, texts = _locator(self._folder / "hours"), list(self._texts.values())
        for video, clauses in itertools.product(videos, (1, 3)):
            query = MomentQuery(texts[:clauses], 10)
            locator.find(query, video=video)
            began = time.perf_counter()
            locator.find(query, video=video)
            microseconds = 1e6 * (time.perf_counter() - began) / len(videos[video])
            tracemalloc.start()
            locator.find(query, video=video)
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            memory = f"{peak_bytes / 2**20:.0f} MiB, of which its rows {videos[video].nbytes / 2**20:.0f}"
            print(f"{video}, {clauses} texts: {microseconds:.1f} µs a row; {memory}", flush=True)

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
    parser = new_parser(__doc__, ["occurrences", "matching", "order", "absent", "scale"], keeps_stores=True)
    parser.add_argument("--video-seconds", type=float, default=VIDEO_SECONDS, help="about, of each long video")
    parser.add_argument("--pairs", type=int, default=400, help="of clips, for `order`")
    parser.add_argument("--hours", type=float, nargs="+", default=[0.5, 2, 8], help="of the videos of `scale`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(clips_store(options.scratch), Path(folder), options)
        for name in options.measures:
            getattr(benchmark, name)()


if __name__ == "__main__":
    main()
