"""The moment heads: python -m benchmarks.moments [charades] [joined] [--variant NAME]... [--seeds N] [--scratch DIR]

`charades` splits the test videos of Charades-STA, the only ones whose features are at hand, and `joined` is made of
MSR-VTT clips. Each head trains on one of them and is tested on both. Heads are kept in the scratch folder, so a
rerun goes on.
"""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch

import framebank
from benchmarks.options import new_parser
from benchmarks.processes import new_processes
from benchmarks.workloads import CHARADES_MOMENTS, CHARADES_ROWS, data, msrvtt_annotations, msrvtt_queries
from framebank.heads.datasets.moments import cleaned, read_moments
from framebank.heads.folder import read_card
from framebank.heads.moments.spans import moment_metrics
from framebank.system.resources import usable_cores

_KEYS = ("R@1,IoU=0.3", "R@1,IoU=0.5", "R@1,IoU=0.7", "R@5,IoU=0.5", "mIoU")
_SENTENCES_PER_CLIP, _JOINED_CLIPS = 3, 400


class Domain(NamedTuple):
    name: str
    store: Path
    training: Path
    test: Path


def _domain(name: str, scratch: Path, videos: dict[str, dict]) -> Domain:
    """Write the annotations for training and for testing. Of the sorted ids, every fourth is for testing."""
    domain = Domain(name, scratch / name, scratch / f"{name}-training.json", scratch / f"{name}-test.json")
    for path, is_test in ((domain.training, False), (domain.test, True)):
        path.write_text(json.dumps({v: videos[v] for n, v in enumerate(sorted(videos)) if (n % 4 == 3) == is_test}))
    return domain


def _unannotated(seconds: float) -> dict:
    """Return a video in the layout of ActivityNet Captions."""
    return {"duration": seconds, "timestamps": [], "sentences": []}


def charades_domain(scratch: Path) -> Domain:
    durations, videos = json.loads(data("moments/charades_sta/durations.json").read_bytes()), {}
    for moment in read_moments(data(CHARADES_MOMENTS)):
        video = videos.setdefault(moment.video, _unannotated(durations[moment.video]))
        video["timestamps"] += moment.spans
        video["sentences"].append(moment.text)
    domain = _domain("charades", scratch, videos)
    framebank.import_features(data(CHARADES_ROWS), domain.store, "clip-vit-b32", fps=1)
    return domain


def joined_domain(scratch: Path, clips_per_video: int) -> Domain:
    """Join clips in a seeded order, each cut to between 4 and 10 s. A clip is a moment."""
    clips, sentences = list(msrvtt_queries()), msrvtt_annotations()["sentences"]
    random, videos = np.random.default_rng(0), {}
    (folder := scratch / "joined-videos").mkdir(exist_ok=True)
    for number, joined in enumerate(random.permutation(clips)[:_JOINED_CLIPS].reshape(-1, clips_per_video)):
        seconds = random.integers(4, 11, len(joined)).tolist()
        if not (path := folder / f"joined{number:03}.mp4").exists():
            _join(joined, seconds, path)
        edges = np.cumsum([0, *seconds]).tolist()
        video = videos[path.stem] = _unannotated(edges[-1])
        for clip, span in zip(joined, itertools.pairwise(edges), strict=True):
            texts = [each["caption"] for each in sentences if each["video_id"] == clip][:_SENTENCES_PER_CLIP]
            video["timestamps"] += [span] * len(texts)
            video["sentences"] += texts
    domain = _domain("joined", scratch, videos)
    framebank.extract(folder, domain.store, fps=1)
    return domain


def _join(clips: list[str], seconds: list[int], path: Path) -> None:
    with av.open(path, "w") as target:
        stream = target.add_stream("libx264", 3, {"crf": "18", "preset": "veryfast"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 298, 224, "yuv420p"
        for clip, length in zip(clips, seconds, strict=True):
            with av.open(data(f"msrvtt/videos/{clip}.mp4")) as source:
                for frame in list(source.decode(video=0))[: 3 * length]:
                    target.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(format="yuv420p"), "yuv420p")))
        target.mux(stream.encode())


def _head(source: Domain, variant: str, seed: int) -> Path:
    return source.store.with_name(f"{source.name}-{variant}-{seed}")


def _run(
    source: Domain, targets: list[Domain], variant: str, seed: int, epochs: int | None
) -> tuple[list[dict], float]:
    torch.set_num_threads(1)
    head = _head(source, variant, seed)
    report = framebank.train("mgqp", source.store, source.training, head, variant=variant, seed=seed, epochs=epochs)
    return [framebank.evaluate_moments(target.store, target.test, head=head) for target in targets], report["seconds"]


def compare(source: Domain, targets: list[Domain], variants: list[str], seeds: int, epochs: int | None) -> None:
    """The trainings run side by side, each on one core."""
    with new_processes({}, usable_cores()) as pool:
        runs = {v: [pool.submit(_run, source, targets, v, seed, epochs) for seed in range(seeds)] for v in variants}
        trained = {variant: [run.result() for run in of_variant] for variant, of_variant in runs.items()}
    start, end = read_card(_head(source, variants[0], 0)).facts["fixed_span"]
    for number, target in enumerate(targets):
        moments, _ = cleaned(target.test, read_moments(target.test))
        fixed = moment_metrics([[(start * m.duration, end * m.duration)] for m in moments], [m.spans for m in moments])
        results = {
            "fixed span": [(fixed, 0)],
            "zero-shot": [(framebank.evaluate_moments(target.store, target.test), 0)],
        }
        results |= {
            name: [(metrics[number], seconds) for metrics, seconds in by_seed] for name, by_seed in trained.items()
        }
        print(f"\n| {source.name} to {target.name}, {len(moments)} queries | {' | '.join(_KEYS)} | training, s |")
        print("|---" * (len(_KEYS) + 2) + "|")
        for name, by_seed in results.items():
            values = np.array([[metrics[key] for key in _KEYS] for metrics, _ in by_seed]).T
            cells = (f"{v.mean():.1f}" + (f" ± {v.std(ddof=1):.1f}" if len(v) > 1 else "") for v in values)
            print(f"| {name} | {' | '.join(cells)} | {np.mean([seconds for _, seconds in by_seed]):.0f} |", flush=True)


def main() -> None:
    parser = new_parser(__doc__, ["charades", "joined"], keeps_stores=True)
    parser.add_argument("--variant", action="append")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, help="of each training, if not the default")
    parser.add_argument("--clips-per-video", type=int, default=4, help="of `joined`; another needs a new scratch")
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    domains = {
        "charades": charades_domain(options.scratch),
        "joined": joined_domain(options.scratch, options.clips_per_video),
    }
    for name in options.measures:
        compare(domains[name], list(domains.values()), options.variant or ["mgqp"], options.seeds, options.epochs)


if __name__ == "__main__":
    main()
