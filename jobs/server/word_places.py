"""Where in a few videos a query's words are, for the marks on cards and in the transcript."""

from collections.abc import Collection, Iterable

from framebank.index.moments.appearances import size_of
from framebank.index.moments.best_hits import BestHits
from framebank.index.moments.query import MomentQuery
from framebank.index.moments.with_words import add_at_words, apart, blended, clear_places
from framebank.index.scoring.hits import Hit, Passage
from framebank.index.search.asked_words import AskedWords, checked_word_weight
from framebank.index.search.places import Places, by_video
from framebank.index.search.spaces import Embedded, Space
from framebank.jobs.server.service import RankingChoice, Service
from framebank.pipeline.store.feature import Feature

MAX_PLACES = 1000
"""How many places of one video are marked."""
# Any word of a text may match, and a picture has a score everywhere, so only what is this near a video's best matches.
_SHARE_OF_SIZE = 0.25


class WordPlaces:
    """Finds a query's words in some served videos. `text` is the query, if that is one plain text."""

    def __init__(self, service: Service, text: str | None, choice: RankingChoice, videos: Collection[str]) -> None:
        self._words, self._videos, self._asked = service.library.words, videos, choice.asked
        self._weight = checked_word_weight(choice.words)
        self._text = text if self._words and self._weight and not self._asked else None

    def alone(self) -> dict[str, list[Hit]]:
        """Return each video's moments where no picture has a say."""
        if not (self._videos and (self._asked or self._text)):
            return {}
        places = self._places()
        if self._asked:
            of_videos = by_video(places.all_in(self._asked, self._videos))
            return {video: _in_order(hits) for video, hits in of_videos.items()}
        found = (places.found(str(self._text), MAX_PLACES, [video]).places for video in self._videos)
        return {hits[0].video: _in_order(_near_the_best(hits)) for hits in found if hits}

    def scored(self, space: Space, texts: Embedded, query: MomentQuery) -> dict[str, list[Hit]]:
        """Return each video's moments at which the asked words go with the texts about the picture."""
        add_at_words(space, texts, self._places(space.feature), best := BestHits(query))
        return {video: _in_order(_near_the_best(hits)) for video, hits in by_video(best.ranked()).items()}

    def added_to(self, moments: dict[str, list[Hit]], space: Space, text: Embedded) -> dict[str, list[Hit]]:
        """Return the moments of the picture, together with those that a plain text's own words speak for."""
        clear = by_video(clear_places(self._places(), self._text)) if self._text else {}
        return moments | {
            video: _in_order(blended(space, text, moments.get(video, []), places, self._weight))
            for video, places in clear.items()
        }

    def passages(self) -> list[Passage]:
        """Return what matches in the transcripts. What is said and what is written need not be at one moment."""
        if self._asked:
            sides = filter(None, (AskedWords(self._asked.said), AskedWords(None, self._asked.written)))
            hits = [hit for side in sides for hit in self._places().found(side, MAX_PLACES).places]
        elif any(video in feature for feature in self._words.store.features for video in self._videos):
            hits = self._places().evidence(self._text, every_place=True) if self._text else []
        else:
            hits = [hit for of_video in self.alone().values() for hit in of_video]
        return [passage for hit in hits for passage in hit.passages or ()]

    def _places(self, *searched: Feature) -> Places:
        # Not `Words.among`, whose few kept selections are for searches.
        return Places(self._words, frozenset(self._videos), searched)


def _near_the_best(hits: list[Hit]) -> list[Hit]:
    best = max(hit.score for hit in hits)
    return [hit for hit in hits if hit.score >= best - _SHARE_OF_SIZE * size_of(best)]


def _in_order(hits: Iterable[Hit]) -> list[Hit]:
    return sorted(apart(hits)[:MAX_PLACES], key=lambda hit: hit.start)
