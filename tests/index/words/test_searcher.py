"""What a word search finds, in which order, and where."""

import itertools
import math
import random
import unicodedata

import pytest

from framebank.errors import UsageError
from framebank.index.fusion.evidence import CLEAR_EVIDENCE, evidence_of
from framebank.index.words import candidates, part_files
from framebank.index.words.query import MAX_CHARACTERS, MAX_WORDS
from framebank.index.words.searcher import WordSearcher
from framebank.index.words.terms import spans_of, terms_of
from framebank.pipeline.store.store import Store
from tests.transcripts import write_words

KINDS = ("speech", "subtitles", "screen")
FOUND = [
    ("ELBE", "Die Élbe steigt", "Élbe"),
    ("élbe", "THE ELBE", "ELBE"),
    ("cafe", "un cafe\u0301 noir", "cafe\u0301"),
    ("strasse", "Große Straße 5", "Straße"),
    ("tromso lodz", "Tromsø, Łódź", "Tromsø Łódź"),
    ("istanbul isik", "İSTANBUL ışık", "İSTANBUL ışık"),  # noqa: RUF001
    ("office oeuvre", "oﬃce œuvre", "oﬃce œuvre"),
    ("nhk 24", "ＮＨＫ ２４", "ＮＨＫ ２４"),  # noqa: RUF001
    ("οδοσ", "η Οδός", "Οδός"),
    ("viet nam", "Việt Nam", "Việt Nam"),
    ("كتاب", "هذا كِتَـاب", "كِتَـاب"),
    ("שלום", "שָׁלוֹם", "שָׁלוֹם"),
    ("किताब", "यह किताब है", "किताब"),
    ("洪水", "今天南方发生了洪水灾害。", "洪水"),
    ("雨", "明日は雨です", "雨"),
    ("这个问题", "關於這個問題", "這個問題"),
    ("颱風", "台风来了", "台风"),
    ("ガス", "都市ｶﾞｽの料金", "ｶﾞｽ"),
    ("iphone", "新しいiPhoneを買う", "iPhone"),
    ("น้ำท่วม", "วันนี้น้ำท่วมหนัก", "น้ำท่วม"),
    ("서울", unicodedata.normalize("NFD", "오늘 서울에서는"), unicodedata.normalize("NFD", "서울")),
    ("gouvernement", "😀 gouver\xadnement", "gouver\xadnement"),
    ("don't", "I don\u2019t know", "don t"),
    ("obama", "Obama's plan", "Obama"),
    ("Thornton's confession", "Mr. Thornton made his confession", "Thornton confession"),
    ("Marx\u2019s", "Karl Marx", "Marx"),
    ("homme", "l'homme", "homme"),
    ("dont go", "Please don't go", "don t go"),
    ('"dont go now"', "no, don\u2019t go now", "don t go now"),
    ("covid19", "(COVID-19)", "COVID 19"),
    ("US", "the U.S. army", "U S"),
    ("usa today", "U.S.A. today", "U S A today"),
    ("1000", "it costs $1,000.", "1,000"),
    ("1,000,000", "1000000 円", "1000000"),
    ("3.5", "三 3.5%", "3.5"),
    ("びじたー", "ビジターの席", "ビジター"),
    ('six" pipe', "a six inch pipe", "six pipe"),
    ("“red barn”", "a red, barn", "red barn"),
    ("「東京駅」", "東京駅前", "東京駅"),
    ("title:plan* (^", "title plan", "title plan"),
    ("NOT -guilty", "not guilty", "not guilty"),
    ("warning", "FLOOD WARNlNG", "WARNlNG"),
    ("school", "SCH00L closed", "SCH00L"),
    ("modern", "rnodem art", "rnodem"),
    ("exit", "EX1T", "EX1T"),
    ("weather", "the waether", "waether"),
    ("breaking news", "BREAKINGNEWS", "BREAKINGNEWS"),
    ('"late night show"', "THELATENIGHT SHOW", "THELATENIGHT SHOW"),
    ("election", "ELECTIONRESULTS", "ELECTIONRESULTS"),
    ("他们昨天乘坐飞机去上海", "他们昨天成坐飞机去上海", "他们昨天 坐飞机去上海"),
]
NOT_FOUND = [
    ("cat", "car"),
    ("bake", "lake"),
    ("2019", "2018"),
    ("120000", "120001"),
    ("covid18", "covid19"),
    ("3.5", "3 < 5 & 7 > 2"),
    ("35", "3.5 or 3,5 or 3:5 or 3-5"),
    ("000", "$1,000"),
    ("meat", "call me at six"),
    ("काम", "कम"),
    ("かき", "がぎ"),
    ("ป่า", "ปา"),
    ("京东", "东京"),
    ("pink ship", "a pink boat"),
    ('"ship blue"', "blue ship"),
    ('"tall tree" on my hill', "a tree on my tall hill"),
    ("one two six ten oak", "one two"),
]


def searcher_of(store, videos, kind="speech"):
    write_words(store, kind, videos)
    return WordSearcher(Store(store))


def marked(match):
    return " ".join(match.passage.text[start:end] for start, end in match.passage.marks)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    texts = [case[1] for case in FOUND + NOT_FOUND]
    return searcher_of(tmp_path_factory.mktemp("words"), {text: [(0, 1, text)] for text in texts}, "screen")


@pytest.mark.parametrize(("query", "text", "marks"), FOUND)
def test_words_are_found_however_they_are_written(samples, query, text, marks):
    [match] = samples.find(query, KINDS, 5, {text})
    assert (match.passage.text, marked(match)) == (text, marks)


@pytest.mark.parametrize(("query", "text"), NOT_FOUND)
def test_other_words_are_not_found(samples, query, text):
    assert samples.find(query, KINDS, 5, {text}) == []
    assert samples.find(text, KINDS, 5, {text})[0].score == 1


@pytest.mark.parametrize("query", ["", ' ?! "" ', "a" * (MAX_CHARACTERS + 1), "a " * (MAX_WORDS + 1)])
def test_a_query_without_words_or_with_too_many_is_refused_unless_it_describes(samples, query):
    with pytest.raises(UsageError, match=r"no letter|500 characters|at most 60"):
        samples.find(query, KINDS, 5)
    assert samples.find(query, KINDS, 5, is_description=True) == []


def test_each_terms_span_folds_to_it_in_any_text():
    chooser = random.Random(0)
    letters = "aZ9990 .,:\uff0e\uff15é\u0301ß½™\xad\u200d\0İ東ｶﾞ\u3099ก้ำक़िـَ각\ud800😀\u02bc\u0345ﬁ\u2028"
    for _ in range(2000):
        text = "".join(chooser.choices(letters, k=chooser.randrange(8)))
        terms = terms_of(text)
        # A Chinese letter at the end takes the text off the quick way.
        assert terms_of(f"{text} 字") == [*terms, "字"]
        spans = spans_of(text, range(len(terms)))
        assert spans == spans_of(f"{text} 字", range(len(terms)))
        assert all(term in terms_of(text[start:end]) for term, (start, end) in zip(terms, spans, strict=True))


def test_all_words_in_order_come_first_then_in_disorder_then_misread_then_most(tmp_path):
    texts = ["storm hits coast", "coast hits storm", "storm hits c0ast", "storm hits", "hits a storm"]
    searcher = searcher_of(tmp_path, {f"v{9 - n}": [(0, 1, text)] for n, text in enumerate([*texts, "storm"])})
    matches = searcher.find("storm hits coast", KINDS, 10)
    assert [match.passage.text for match in matches] == texts
    assert all(1 >= one.score > other.score > 0 for one, other in itertools.pairwise(matches))
    rarity = {count: math.log(7 / (count + 0.5)) for count in (2, 5, 6)}
    assert matches[0].rarity == pytest.approx(sum(rarity.values()))
    assert [matches[1].share, matches[3].share] == pytest.approx([1, 1 - rarity[2] / matches[0].rarity])


@pytest.mark.parametrize(
    ("query", "videos"),
    [
        ("where is the bathroom", []),
        ("is a banana", []),
        ("what is a pelican", ["bird"]),
        ("the pelican", ["bird"]),
        ("pelican soup", []),
        ("tired sailors rode back hone", ["misheard"]),
    ],
)
def test_some_of_the_words_match_by_their_weight(tmp_path, query, videos):
    texts = {"ask": "where is the station", "tell": "this is a test", "bird": "one pelican flew"}
    texts |= {"misheard": "tired sailors rowed back home"} | {f"v{n}": f"the number is {n}" for n in range(5)}
    searcher = searcher_of(tmp_path, {video: [(0, 1, text)] for video, text in texts.items()})
    assert [match.video for match in searcher.find(query, KINDS, 5)] == videos


def test_words_run_over_within_a_track_while_records_are_close(tmp_path):
    counting = [f"w{n}" for n in range(40)]
    videos = {
        "close": [(0, 2, "over the"), (1, 2, "autre", None, "", "fr"), (2, 3, "♪"), (3, 4, "old bridge")],
        "far": [(0, 2, "over the"), (9, 10, "old bridge")],
        "tracks": [(0, 2, "over the", None, "", "a"), (2, 4, "old bridge", None, "", "b")],
        "long": [(n, n + 1, " ".join(counting[4 * n : 4 * n + 4])) for n in range(10)],
    }
    searcher = searcher_of(tmp_path, videos, "subtitles")
    for query in ('"the old bridge"', "bridge over"):
        [match] = searcher.find(query, KINDS, 10)
        assert (match.video, match.start, match.end, match.passage.text) == ("close", 0, 4, "over the ♪ old bridge")
    [match] = searcher.find(f'"{" ".join(counting[7:35])}"', KINDS, 10)
    assert (match.start, match.end, marked(match).split()) == (1, 9, counting[7:35])
    assert searcher.find(f'"{" ".join(counting[7:35])} w0"', KINDS, 10) == []


def test_times_are_those_of_the_words(tmp_path):
    write_words(tmp_path, "screen", {"v": [(0, 60, "evening news"), (20, 25, "river floods")]})
    write_words(tmp_path, "subtitles", {"v": [(104, 106, "w4 w5")]})
    searcher = searcher_of(tmp_path, {"v": [(100, 110, " ".join(f"w{n}" for n in range(10)))]})
    [said] = searcher.find("w4 w5", ["speech"], 5)
    assert 103 < said.start < 104 and said.end == 110 and said.passage[1:3] == (100, 110)
    assert len(searcher.find("w4 w5", KINDS, 5)) == 1
    [shown] = searcher.find("news river", KINDS, 5)
    assert (shown.start, shown.end, shown.passage.start, shown.passage.end) == (20, 25, 0, 60)


def test_a_span_has_every_marked_word(tmp_path):
    records = [(0, 2, "a man once told me"), (2, 4, "this lobster is really"), (5, 6, "only some big crayfish")]
    searcher = searcher_of(tmp_path, {"v": records})
    [match] = searcher.find("lobster is really a crayfish", KINDS, 5)
    assert (match.start, match.end, marked(match)) == (2, 6, "lobster is really crayfish")
    [match] = searcher.find("lobster is really man", KINDS, 5)
    assert (match.start, match.end, marked(match)) == (0, 4, "man lobster is really")


def test_a_short_description_finds_the_other_number_with_less_evidence(tmp_path):
    texts = ["a lobster", "the crown jewels", "one jewel", "two cities", "boxes", "a box", *map(str, range(50))]
    searcher = searcher_of(tmp_path, {text: [(0, 1, text)] for text in texts})

    def best(text):
        [match] = searcher.find(text, KINDS, 1, is_description=True)
        return marked(match), evidence_of(match, len(texts))

    for typed, said in {"lobsters": "lobster", "crown jewel": "crown jewels", "city": "cities"}.items():
        assert best(typed)[0] == said and CLEAR_EVIDENCE < best(typed)[1] < best(said)[1]
    assert [best("box"), best("boxes")] == [("box", 3), ("boxes", 3)]


def test_a_description_matches_by_any_word_but_a_stop_word(tmp_path):
    texts = {
        "both": "the flood map",
        "one": "it is a map",
        "stop": "it is of a the",
        "near": "floods",
        "zh": "洪水来了",
    }
    searcher = searcher_of(tmp_path, {video: [(0, 1, text)] for video, text in texts.items()})
    matches = searcher.find('a map of the flood "in town"', KINDS, 10, is_description=True)
    assert [(match.video, marked(match)) for match in matches] == [("both", "flood map"), ("one", "map")]
    assert [marked(match) for match in searcher.find("一张洪水的地图", KINDS, 10, is_description=True)] == ["洪水"]


# No two are near each other, but for the misreadings.
VOCABULARY = ["the", "the", "the", "of", "of", "cat", "car", "river", "bridge", "flood", "north", "2019"]
MISREADINGS = {"flood": "fl00d", "bridge": "bridqe"}


def random_videos(chooser, count):
    videos = {}
    for number in range(count):
        videos[f"v{number:02}"], time = [], 0
        for _ in range(chooser.randrange(12)):
            time += chooser.choice([1, 1, 1, 40])
            words = chooser.choices([*VOCABULARY, *MISREADINGS.values(), *["x"] * 8], k=chooser.randint(1, 7))
            videos[f"v{number:02}"].append((time, time + 1, " ".join(words)))
    return videos


def brute_force(videos, typed, is_quoted):
    """Return (score, video, start, end) for the best match from each record on, as docs/internals.md defines it."""
    every = [record[2].split() for records in videos.values() for record in records]
    rarity = {word: math.log((len(every) + 1) / (sum(word in words for words in every) + 0.5)) for word in typed}
    phrases = [typed] if is_quoted else [[word] for word in rarity]
    links = [] if is_quoted else [list(link) for link in set(itertools.pairwise(typed))]

    def score(words, starts):
        def has(phrase, near):
            spellings = [(word, near.get(word)) for word in phrase]
            runs = (words[n : n + len(phrase)] for n in range(min(starts, len(words) - len(phrase) + 1)))
            return any(all(map(tuple.__contains__, spellings, run)) for run in runs)

        worths = [1 if has(phrase, {}) else 0.7 * has(phrase, MISREADINGS) for phrase in phrases]
        says = [rarity[phrase[0]] / (10 if phrase in (["the"], ["of"]) else 1) for phrase in phrases]
        found = list(itertools.compress(says, worths))
        is_most = 2 * len(found) > len(phrases) and sum(found) >= 0.2 * sum(says)
        if not (is_most or all(worth for worth, weight in zip(worths, says, strict=True) if weight > max(says) / 4)):
            return 0
        weights = [rarity[phrase[0]] for phrase in phrases]
        points = sum(map(float.__mul__, weights, worths)) / sum(weights)
        points = 0.6 * points + 0.4 * sum(has(link, {}) for link in links) / len(links) if links else points
        return round({1: 0.5 + 0.5 * points, 0.7: 0.6 + 0.2 * points, 0: 0.6 * points}[min(worths)], 9)

    for video, records in videos.items():
        for first, (start, _, text) in enumerate(records):
            own, words, best = len(text.split()), [], (0,)
            for last in range(first, len(records)):
                if last > first and records[last][0] - records[last - 1][1] > 3:
                    break
                words = (words + records[last][2].split())[: own + 10]
                found = score(words, 99 if links else own)
                if found > best[0] and (not links or found > score(words[own:], 99)):
                    best = found, video, start, records[last][1]
            if best[0]:
                yield best


@pytest.mark.parametrize("seed", range(3))
def test_matches_are_those_of_brute_force_however_the_index_is_split(tmp_path, monkeypatch, seed):
    chooser = random.Random(seed)
    videos = random_videos(chooser, 30)
    whole = searcher_of(tmp_path / "whole", videos, "subtitles")
    whole.find("the", KINDS, 1)
    monkeypatch.setattr(part_files, "PART_SIZE", 2500)
    split = searcher_of(tmp_path / "split", dict(reversed(videos.items())), "subtitles")
    for _ in range(20):
        monkeypatch.setattr(candidates, "COMMON_RECORDS", chooser.choice([0, 1000]))
        monkeypatch.setattr(candidates, "MOST_SPARE_WORDS", chooser.choice([0, 4, 4]))
        typed, is_quoted = chooser.choices(VOCABULARY, k=chooser.choice([1, 2, 3, 5, 16])), chooser.random() < 0.3
        typed = typed[:3] if is_quoted else typed
        query = f'"{" ".join(typed)}"' if is_quoted else " ".join(typed)
        matches, expected = whole.find(query, KINDS, 10_000), []
        for place in sorted(brute_force(videos, typed, is_quoted), key=lambda place: (-place[0], place[2])):
            rivals = [] if is_quoted or len(typed) == 1 else [other for other in expected if other[1] == place[1]]
            if not any(other[2] < place[3] and place[2] < other[3] for other in rivals):
                expected.append(place)
        scores = {(match.video, match.passage.start): match.score for match in matches}
        assert len(scores) == len(matches)
        assert scores == pytest.approx({place[1:3]: place[0] for place in expected}, abs=1e-3), query
        assert matches == sorted(matches, key=lambda m: (-m.score, m.passage.start // 60, m.video, m.passage.start))

        top, chosen = chooser.choice([1, 3, 10]), frozenset(chooser.sample(sorted(videos), chooser.choice([1, 3, 25])))
        firsts = [next(m for m in matches if m.video == video) for video in dict.fromkeys(m.video for m in matches)]
        for searcher in (whole, split):
            assert searcher.find(query, KINDS, top) == matches[:top]
            assert searcher.find(query, KINDS, top, chosen) == [m for m in matches if m.video in chosen][:top]
            assert searcher.find(query, KINDS, top, one_per_video=True) == firsts[:top]


def test_a_common_word_gives_the_first_of_its_equal_matches(tmp_path):
    def text(video, n):
        return "b a" if n < 100 and video != "v3" else "a b"

    videos = {video: [(10 * n, 10 * n + 1, text(video, n)) for n in range(300)] for video in ("v3", "v1", "v2")}
    searcher = searcher_of(tmp_path, videos)
    for query, options in itertools.product(["a", "a b"], [{}, {"one_per_video": True}, {"videos": {"v1", "v2"}}]):
        assert searcher.find(query, KINDS, 2, **options) == searcher.find(query, KINDS, 1000, **options)[:2]
