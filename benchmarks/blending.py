"""What blending words into a plain search gains and costs: python -m benchmarks.blending [recall] [heard] [speed]

The MSR-VTT clips get three rows of CLIP each, which the first run extracts, and words that are written straight into a
copy of their store. `recall` gives half of the clips speech, and searches with the captions. `heard` searches with five
words of an utterance, or with a name. `speed` times a search for words against the word search alone.
"""

import argparse
import csv
import functools
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import framebank
from benchmarks.options import new_parser
from benchmarks.workloads import charades_captions, data, halves, msrvtt_annotations, three_frames_store
from framebank.heads.retrieval.metrics import ranks_of, retrieval_metrics
from framebank.index.search.library import Library
from framebank.pipeline.store.transcripts import SAID
from tests.transcripts import write_words

# Model-written small talk, which has the everyday nouns and verbs that captions have too.
_DIALOGUE = """
Hey man, what are you talking about? | I told you the car won't start in this weather. | Is the baby sleeping yet?
My little girl starts school on Monday. | Some people just don't know when to stop talking. | Did you feed the dog?
That woman from the bank called again. | We're playing at their place on Saturday. | Turn the music down, please.
I saw it on the news last night. | He's a good guy, he just drinks too much. | Who left the water running?
Put it on the kitchen table and I'll look later. | The boys have a game after lunch. | Are you still watching that show?
You can't go out in that red dress. | I've been cooking all day and nobody's hungry. | Two men came about the roof.
She keeps singing the same song in the shower. | What kind of person does that? | My phone is dead, can I use yours?
We walked down the street and it was closed. | Let's get some food before the movie. | The cat got out again.
I'm not driving all the way back tonight. | Her hair looks different, doesn't it? | The kids are in the other room.
Show me the video you took. | It's a black and white thing with him. | An old lady gave me her seat on the bus.
They were dancing until three in the morning. | Stop playing with your food. | I need a new computer for work.
He was sitting right there a minute ago. | A group of us are going to the beach. | Explain it to me one more time.
The team lost again, so don't ask. | You're making a big mistake, young man. | How do you open this thing?
I can't talk now, I'm at the doctor's. | There's a man at the door for you. | Women never get asked that question.
"""
_WORDS_A_RECORD, _RECORD_SECONDS = 12, 4.0
_RECORDS_A_CLIP = 3

Records = list[tuple[float, float, str]]


@functools.cache
def utterances() -> list[str]:
    """Return the texts of the English speech."""
    with data("speech/references.tsv").open(newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return list(dict.fromkeys(row["text"] for row in rows if row["language"] == "en"))


def lines_of(text: str) -> list[str]:
    words = text.split()
    return [" ".join(words[first : first + _WORDS_A_RECORD]) for first in range(0, len(words), _WORDS_A_RECORD)]


def records_of(lines: Sequence[str]) -> Records:
    return [(number * _RECORD_SECONDS, (number + 1) * _RECORD_SECONDS, line) for number, line in enumerate(lines)]


def captions_by_clip() -> dict[str, list[str]]:
    captions = defaultdict(list)
    for caption in msrvtt_annotations()["sentences"]:
        captions[caption["video_id"]].append(caption["caption"])
    return captions


def speeches(clips: Sequence[str], queries: Mapping[str, list[str]]) -> dict[str, dict[str, Records]]:
    """Return, for each kind of speech, the records of all clips. Every other clip is silent."""
    chance, captions = random.Random(0), captions_by_clip()
    unrelated = {
        "read and reported speech": [line for text in utterances() for line in lines_of(text)],
        "small talk": [line.strip() for line in _DIALOGUE.strip().replace("\n", "|").split("|")],
        "descriptions of other videos": [text for _, text in charades_captions()],
    }
    lines = {
        name: {clip: chance.choices(pool, k=_RECORDS_A_CLIP) for clip in clips[::2]} for name, pool in unrelated.items()
    }
    others = {clip: [text for text in captions[clip] if text not in queries[clip]] for clip in clips[::2]}
    lines["another caption of the clip"] = {clip: texts[-1:] for clip, texts in others.items()}
    lines["three other captions of the clip"] = {clip: texts[-_RECORDS_A_CLIP:] for clip, texts in others.items()}
    return {name: {clip: records_of(of_clips.get(clip, ())) for clip in clips} for name, of_clips in lines.items()}


@contextmanager
def with_speech(store: Path, records: Mapping[str, Records]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_words(copy := shutil.copytree(store, Path(folder, "store")), "speech", records)
        yield copy


def both_halves() -> dict[str, list[str]]:
    return dict(zip(("tuning", "reported"), map(sorted, halves()), strict=True))


def recall(store: Path, options: argparse.Namespace) -> None:
    print("| half | speech in half of the clips | queries | R@1, no words | R@1 | R@10, no words | R@10 |")
    print("|---|---|---|---|---|---|---|")
    queries = {clip: texts[: options.captions] for clip, texts in captions_by_clip().items()}
    for half, clips in both_halves().items():
        true_clips, texts = zip(*((clip, text) for clip in clips for text in queries[clip]), strict=True)
        tables = {"": Library(store).ranker().table(texts, clips)}
        for name, records in speeches(clips, queries).items():
            with with_speech(store, records) as copy:
                tables[name] = Library(copy).ranker().table(texts, clips)
            metrics = [retrieval_metrics(ranks_of(tables[key], clips, true_clips).tolist()) for key in ("", name)]
            cells = (f"{of_table[measure]:.1f}" for measure in ("R@1", "R@10") for of_table in metrics)
            print(f"| {half} | {name} | {len(texts)} | {' | '.join(cells)} |", flush=True)


def heard_queries(said: Mapping[str, Records]) -> dict[str, list[tuple[str, str, float]]]:
    """Return each kind's queries, with their clips and the times of their first words."""
    chance, queries = random.Random(0), defaultdict(list)
    words = {clip: " ".join(text for *_, text in records).split() for clip, records in said.items()}
    vocabulary = sorted({word for of_clip in words.values() for word in of_clip})
    for clip, of_clip in words.items():
        times = [
            start + (end - start) * number / len(text.split())
            for start, end, text in said[clip]
            for number in range(len(text.split()))
        ]
        for first in chance.sample(range(len(of_clip) - 4), min(3, len(of_clip) - 4)):
            five = of_clip[first : first + 5]
            queries["five words"].append((" ".join(five), clip, times[first]))
            five[chance.randrange(5)] = chance.choice(vocabulary)
            queries["five words, one misheard"].append((" ".join(five), clip, times[first]))
        word = max(of_clip, key=len)
        if not any(word in others for name, others in words.items() if name != clip):
            queries["one rare word"].append((word, clip, times[of_clip.index(word)]))
    return queries


def heard_speech(half: str) -> dict[str, Records]:
    """Give each of a half's first clips an utterance of its own."""
    texts = [text for text in utterances()[half == "tuning" :: 2] if len(text.split()) >= 5]
    return {clip: records_of(lines_of(text)) for clip, text in zip(both_halves()[half], texts, strict=False)}


def heard(store: Path, _: argparse.Namespace) -> None:
    print("| half | plain query | queries | video first, % | and within 2 s, % |\n|---|---|---|---|---|")
    silent = {clip: Records() for clip in captions_by_clip()}
    said = {half: heard_speech(half) for half in both_halves()}
    with with_speech(store, silent | said["tuning"] | said["reported"]) as copy, framebank.open(copy) as handle:
        for half, records in said.items():
            for name, queries in heard_queries(records).items():
                results = handle.search([text for text, *_ in queries], top=1)
                errors = [
                    abs(hit.start - at)
                    for (hit,), (_, clip, at) in zip(results, queries, strict=True)
                    if hit.video == clip
                ]
                shares = (f"{100 * count / len(queries):.1f}" for count in (len(errors), sum(e <= 2 for e in errors)))
                print(f"| {half} | {name} | {len(queries)} | {' | '.join(shares)} |", flush=True)


def speed(store: Path, options: argparse.Namespace) -> None:
    print("| search | ms |\n|---|---|")
    chance, clips = random.Random(0), list(captions_by_clip())
    words = " ".join(utterances()).split()
    count = max(1, options.records // len(clips))
    records = {clip: records_of([" ".join(chance.choices(words, k=8)) for _ in range(count)]) for clip in clips}
    records = {clip: [(s / count, e / count, text) for s, e, text in lines] for clip, lines in records.items()}
    captions = [texts[0] for texts in captions_by_clip().values()][:20]
    with with_speech(store, records) as copy, framebank.open(copy) as handle:
        searcher, rare = Library(copy).words.searcher, chance.choices(sorted(set(words)), k=len(captions))
        searches: dict[str, Callable[[str, str], object]] = {
            "the word search alone": lambda _, word: searcher.find(word, SAID, 10, one_per_video=True),
            "--said": lambda _, word: handle.search(said=word),
            "a caption, --words 0": lambda text, _: handle.search(text, words=0),
            "a caption": lambda text, _: handle.search(text),
            "a caption, --said a word": lambda text, word: handle.search(text, said=word),
            "a caption, --said the": lambda text, _: handle.search(text, said="the"),
        }
        for name, search in searches.items():
            search(captions[0], rare[0])
            times = []
            for query in zip(captions, rare, strict=True):
                began = time.perf_counter()
                search(*query)
                times.append(time.perf_counter() - began)
            print(f"| {name} | {1000 * statistics.median(times):.2f} |", flush=True)


def main() -> None:
    measures = {"recall": recall, "heard": heard, "speed": speed}
    parser = new_parser(__doc__, measures, keeps_stores=True)
    parser.add_argument("--store", type=Path, help="of the clips' rows, if there is one already")
    parser.add_argument("--captions", type=int, default=6, help="of each clip, for `recall`")
    parser.add_argument("--records", type=int, default=100_000, help="for `speed`")
    options = parser.parse_args()
    store = options.store or three_frames_store(options.scratch, ["clip-vit-b32"])
    for name in options.measures:
        measures[name](store, options)


if __name__ == "__main__":
    main()
