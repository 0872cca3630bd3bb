"""A line of text, from the glance in which it appears to the last that shows it."""

import string
from collections import defaultdict
from typing import NamedTuple

from framebank.extractors.ocr.boxes import Box
from framebank.extractors.ocr.reader import Reading
from framebank.pipeline.screen.changes import GLANCES_PER_SECOND
from framebank.pipeline.screen.ink import Ink, State
from framebank.pipeline.screen.texts import letters_of

SETTLED_GLANCES = 20 * GLANCES_PER_SECOND
"""A line's text no longer changes this long after it began, so that its rows can be stored while it stays."""
SURE_SCORE = 0.9
_LEAST_GLIMPSED_LETTERS = 4


class Showing(NamedTuple):
    """What is kept of a line: where it first was, its first and last glance, and its text."""

    box: Box
    first: int
    last: int
    reading: Reading


class Line:
    """Its times are numbers of glances. It is held in a glance that shows its ink in place."""

    def __init__(self, ink: Ink, reading: Reading, first: int, now: int) -> None:
        self.ink, self.state = ink, State.SAME
        self._first_box = ink.box
        self.first, self.last = first, now
        self.last_certain = self.read_at = now
        self.latest, self.latest_from = reading, first
        """The last reading that was more than a misreading, and when that appeared."""
        self.was_held = first < now
        self.was_missed = False
        """Whether a look has failed to find it since it was last seen."""
        self.reading_count = 1
        self.noise = 0
        """The size of the largest edit of its ink that has left the text as it was."""
        self.ticks = 0
        """How many times in a row a counter in its place has changed."""
        self.reading, self._votes = reading, defaultdict[str, float](float)
        self.vote(reading)

    @property
    def showing(self) -> Showing:
        return Showing(self._first_box, self.first, self.last, self.reading)

    @property
    def is_sure(self) -> bool:
        return self.reading.score >= SURE_SCORE

    @property
    def is_text(self) -> bool:
        """Whether it is worth storing. Shapes in footage look like one letter, or like a few for a moment."""
        letters = letters_of(self.reading.text)
        if len(letters) == 1 and letters in string.ascii_letters:
            return False
        is_clear = self.is_sure and len(letters) >= _LEAST_GLIMPSED_LETTERS
        return self.reading.is_text and (is_clear or self.last - self.first > 1)

    @property
    def is_counter(self) -> bool:
        return self.ticks > 1

    def is_settled(self, now: int) -> bool:
        return now - self.first >= SETTLED_GLANCES

    def see(self, now: int, ink: Ink | None = None) -> None:
        """Note that it is there for certain. It has been read anew if there is new `ink`."""
        self.state, self.last, self.last_certain, self.was_missed = State.SAME, now, now, False
        if ink:
            self.ink, self.read_at, self.reading_count = ink, now, self.reading_count + 1

    def vote(self, reading: Reading) -> None:
        """Take the text that its readings speak for most. A sure one outweighs several doubtful ones."""
        self._votes[reading.text] += 1 / (1.01 - reading.score)
        if self._votes[reading.text] > self._votes[self.reading.text]:
            self.reading = reading

    def replace_text(self, reading: Reading) -> None:
        self._votes.clear()
        self.vote(reading)
