"""How well `duplicates` finds and leaves out edited copies of MSR-VTT clips, and what time and memory it takes.

python -m benchmarks.duplicates quality [--tuning] [--scratch DIR]
python -m benchmarks.duplicates keeping [--tuning] [--scratch DIR]
python -m benchmarks.duplicates scaling [--replicas N] [--scratch DIR]
python -m benchmarks.duplicates cost --store DIR [--store DIR ...]
python -m benchmarks.duplicates shapes --store DIR
"""

import json
import random
import shutil
import subprocess
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import framebank
from benchmarks.options import new_parser
from benchmarks.workloads import clips_store, msrvtt_clips
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Label, Store

_LOGO = "drawtext=text='CHANNEL 7':fontsize=22:fontcolor=white@0.8:x=w-tw-8:y=8"
EDITS = {
    "re-encoded": "null",
    "resized": "scale=iw/2:-2",
    "cropped": "crop=iw*0.8:ih*0.8",
    "letterboxed": "pad=iw:ih*4/3:0:(oh-ih)/2",
    "watermarked": _LOGO,
    "recoloured": "eq=brightness=0.06:contrast=1.2:saturation=1.4,hue=h=25",
    "grey": "hue=s=0",
    "trimmed": "null",
    "trimmed, cropped and watermarked": f"crop=iw*0.9:ih*0.9,{_LOGO}",
    "resized, letterboxed and recoloured": "scale=224:-2,eq=contrast=1.15:saturation=0.7,pad=iw:ih*1.2:0:(oh-ih)/2",
}
_TUNING_CLIPS = 200
_CLIP_FPS = 3


class Copy(NamedTuple):
    """An edited copy of a clip, which begins `cut_seconds` into it."""

    original: Path
    edit: str
    cut_seconds: float

    @property
    def id(self) -> str:
        return f"copy-of-{self.original.stem}"


def planned_copies(is_tuning: bool, most_copies: int) -> tuple[list[str], list[Copy]]:
    """Return the ids of the clips to search, and the copies. The tuning set has none of the test set's originals."""
    clips, chance = msrvtt_clips(), random.Random(0)
    chance.shuffle(clips)
    originals = clips[:40] if is_tuning else clips[_TUNING_CLIPS : _TUNING_CLIPS + 100]
    # Two thirds of the cuts are no whole seconds, so that the copy's rows are of other frames than the clip's.
    copies = [
        Copy(original, edit, chance.randint(4, 12) / _CLIP_FPS if "trimmed" in edit else 0)
        for original, edit in zip(originals, list(EDITS) * 10, strict=False)
    ]
    return [clip.stem for clip in (clips[:_TUNING_CLIPS] if is_tuning else clips)], copies[:most_copies]


def write_copy(copy: Copy, folder: Path) -> None:
    """Encode a copy with ffmpeg. A trimmed one keeps at most 10 s."""
    folder.mkdir(parents=True, exist_ok=True)
    if (path := folder / f"{copy.id}.mp4").exists():
        return
    first = round(copy.cut_seconds * _CLIP_FPS)
    trim = f"trim=start_frame={first}:end_frame={first + 10 * _CLIP_FPS},setpts=PTS-STARTPTS," if first else ""
    filters = f"{trim}{EDITS[copy.edit]},crop=trunc(iw/2)*2:trunc(ih/2)*2"
    coding = ["-r", str(_CLIP_FPS), "-preset", "veryfast", "-crf", "32" if copy.edit == "re-encoded" else "23"]
    subprocess.run(["ffmpeg", "-v", "error", "-i", copy.original, "-vf", filters, *coding, path], check=True)


def quality(scratch: Path, is_tuning: bool, most_copies: int) -> None:
    """Print recall by edit, the error of the offsets, and every pair that is not a copy and its original."""
    clips, copies = planned_copies(is_tuning, most_copies)
    folder = scratch / ("duplicates-tuning" if is_tuning else "duplicates-test")
    for copy in copies:
        write_copy(copy, folder / "copies")
    if not (store := folder / "store").exists():
        shutil.copytree(clips_store(scratch), store)
    framebank.extract(folder / "copies", store)
    pairs = framebank.duplicates(store, ids=[*clips, *(copy.id for copy in copies)])
    others = {(pair["video"], pair["other"]): pair for pair in pairs}
    found = {copy: pair for copy in copies if (pair := others.pop((copy.id, copy.original.stem), None))}
    found_by_edit = Counter(copy.edit for copy in found)
    for edit, count in Counter(copy.edit for copy in copies).items():
        print(f"{found_by_edit[edit]} of {count} {edit}")
    errors = [abs(pair["other_start"] - pair["start"] - copy.cut_seconds) for copy, pair in found.items()]
    print(f"recall {len(found) / len(copies):.3f}; {sum(error < 1 for error in errors)} offsets are right within 1 s")
    print(f"precision {len(found) / len(pairs):.3f}, if all of these {len(others)} other pairs are wrong:")
    for pair in others.values():
        print(json.dumps(pair))


def keeping(scratch: Path, is_tuning: bool, most_copies: int) -> None:
    """Print, by edit, how often `keep` leaves out one of a clip and its copy, and how often both."""
    copies = planned_copies(is_tuning, most_copies)[1]
    folder = scratch / ("keeping-tuning" if is_tuning else "keeping-test")
    for copy in copies:
        write_copy(copy, folder / "copies")
    framebank.extract([folder / "copies", *(copy.original for copy in copies)], folder / "store", model="clip-vit-b32")
    pairs = framebank.duplicates(folder / "store", keep=folder / "keep.txt")
    kept, paired = set((folder / "keep.txt").read_text().split()), {pair["video"] for pair in pairs}
    print("| edit | copies | paired | one of the two is left out | both are |\n|---|---|---|---|---|")
    for edit in EDITS:
        edited = [copy for copy in copies if copy.edit == edit]
        counts = Counter(len({copy.id, copy.original.stem} & kept) for copy in edited)
        paired_count = sum(copy.id in paired for copy in edited)
        print(f"| {edit} | {len(edited)} | {paired_count} | {counts[1]} | {counts[0]} |")


def grown_store(clips: Path, path: Path, replicas: int) -> set[tuple[str, str]]:
    """Write look-alikes of the clips, and return the pairs of copies among them.

    A look-alike has a clip's mean row, and its motion turned at random, like another take in the same studio. Every
    tenth also has a copy, which lacks the first two rows and is noisy.
    """
    feature, chance, planted = Store(clips).feature(), np.random.default_rng(0), set()
    for replica in range(replicas):
        videos, rotation = {}, np.linalg.qr(chance.normal(size=(feature.dim, feature.dim)))[0]
        for number, clip in enumerate(feature.ids):
            rows, name = feature[clip].features.astype(np.float32), f"{clip}-{replica}"
            videos[name] = rows.mean(0) + (rows - rows.mean(0)) @ rotation
            if number % 10 == 0:
                videos[f"{name}-copy"] = videos[name][2:] + 0.1 * rows.std() * chance.normal(size=rows[2:].shape)
                planted.add((name, f"{name}-copy"))
        write_videos(path, feature.spec, videos, replica * len(videos))
    return planted


def write_videos(store: Path, spec: FeatureSpec, videos: dict[str, np.ndarray], first_origin: int = 0) -> None:
    """Add videos to a store, with a second for each row."""
    entries = []
    for origin, (name, values) in enumerate(videos.items(), first_origin):
        times = np.arange(len(values) + 1.0)
        rows = Rows(values.astype(np.float16), times[:-1], times[1:])
        entries.append(Entry(Kind.ROWS, 1, Identity(name, origin, 1), "grown", rows=rows, total_rows=len(values)))
    write_shard(Store(store, create=True).claim(Label(spec)).folder, spec, entries, "grown")


def scaling(clips: Path, replicas: int) -> None:
    """Time a store and one of ten times its rows, neither with an index, after a call that warms the imports."""
    framebank.duplicates(clips, ids=Store(clips).feature().ids[:20])
    print("| rows | seconds | ratio | recall | precision |\n|---|---|---|---|---|")
    all_seconds = []
    for count in (replicas, 10 * replicas):
        with tempfile.TemporaryDirectory() as folder:
            planted = grown_store(clips, store := Path(folder, "store"), count)
            began = time.perf_counter()
            found = {(pair["video"], pair["other"]) for pair in framebank.duplicates(store)}
            all_seconds.append(seconds := time.perf_counter() - began)
            shares = " | ".join(f"{len(found & planted) / len(whole):.3f}" for whole in (planted, found))
            rows = Store(store).feature().row_count
            print(f"| {rows:,} | {seconds:.2f} | {seconds / all_seconds[0]:.1f} | {shares} |", flush=True)


def cost(stores: list[Path], traces_memory: bool = False) -> None:
    """Time each store, after a call that warms the imports. Memory is traced in a second run, since that is slower."""
    framebank.duplicates(stores[0], ids=Store(stores[0]).feature().ids[:1])
    for store in stores:
        began = time.perf_counter()
        pairs = framebank.duplicates(store)
        seconds, feature = time.perf_counter() - began, Store(store).feature()
        line = (
            f"{store.name}: {len(feature):,} videos, {feature.row_count:,} rows, {len(pairs):,} pairs, {seconds:.1f} s"
        )
        if traces_memory:
            tracemalloc.start()
            framebank.duplicates(store)
            peak_mib, rows_mib = tracemalloc.get_traced_memory()[1] >> 20, feature.row_count * feature.dim * 2 >> 20
            tracemalloc.stop()
            line += f", arrays of {peak_mib} MiB for rows of {rows_mib} MiB"
        print(line, flush=True)


def shapes(source: Path, all_hours: list[float], picture_count: int) -> None:
    """Cut a store's rows into two long videos that share half their length, and into very many videos of one row."""
    feature = Store(source).feature()
    rows = np.concatenate([block.rows.features for block in feature.blocks()])
    if len(rows) < (needed := max(picture_count, 3 * round(1800 * max(all_hours)))):
        raise SystemExit(f"{source}: has fewer than {needed:,} rows")
    with tempfile.TemporaryDirectory() as folder:
        long_stores = {hours: Path(folder, f"{hours:g}-hours") for hours in all_hours}
        for hours, store in long_stores.items():
            half = round(1800 * hours)
            write_videos(store, feature.spec, {"a": rows[: 2 * half], "b": rows[half : 3 * half]})
        cost(list(long_stores.values()), traces_memory=True)
        pictures = Path(folder, "pictures")
        write_videos(pictures, feature.spec, {str(n): rows[n : n + 1] for n in range(picture_count)})
        cost([pictures])


def main() -> None:
    parser = new_parser(__doc__, keeps_stores=True)
    parser.add_argument("measure", choices=["quality", "keeping", "scaling", "cost", "shapes"])
    parser.add_argument("--store", type=Path, action="append", help="a store of one feature")
    parser.add_argument("--tuning", action="store_true", help="the smaller set, which chose the constants")
    parser.add_argument("--replicas", type=int, default=2, help="look-alikes of each clip in the smaller store")
    parser.add_argument("--copies", type=int, help="at most so many; by default 100, and 50 for `keeping`")
    parser.add_argument("--hours", type=float, nargs="+", default=[1, 10], help="of the long videos of `shapes`")
    parser.add_argument("--pictures", type=int, default=100_000, help="the videos of one row of `shapes`")
    options = parser.parse_args()
    if options.measure in ("cost", "shapes") and not options.store:
        parser.error(f"{options.measure} needs --store")
    if options.measure == "cost":
        cost(options.store)
    elif options.measure == "shapes":
        shapes(options.store[0], options.hours, options.pictures)
    elif options.measure == "quality":
        quality(options.scratch, options.tuning, options.copies or 100)
    elif options.measure == "keeping":
        keeping(options.scratch, options.tuning, options.copies or 50)
    else:
        scaling(clips_store(options.scratch), options.replicas)


if __name__ == "__main__":
    main()
