"""Following the lines of a video from glance to glance, and reading only those that are new or have changed."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from framebank.extractors.ocr.boxes import MAX_BOXES, Box
from framebank.extractors.ocr.reader import Reader, Reading
from framebank.pipeline.screen import texts
from framebank.pipeline.screen.changes import GLANCES_PER_SECOND, SWEEP_GLANCES, Changes, Look
from framebank.pipeline.screen.ink import Ink, State
from framebank.pipeline.screen.lines import SURE_SCORE, Line, Showing

LOOK_BACK_GLANCES = 4 * GLANCES_PER_SECOND
"""How far back the beginning of a line is sought."""
# A line that is hidden for longer has ended. One that moves is seen only by sweeps, of which one may miss it.
_HIDDEN_GLANCES, _MOVING_HIDDEN_GLANCES = 6, 2 * SWEEP_GLANCES + 2
# The least time between two readings of a line, and that if its ink has changed no more than it has by noise.
_REREADING_GLANCES, _NOISY_REREADING_GLANCES = 3, 12
_PARTLY_HIDDEN_GLANCES = 10 * GLANCES_PER_SECOND
_LEGIBLE_SCORE, _BEYOND_DOUBT = 0.8, 0.99
# Two boxes hold the same characters if their lengths differ by less than this share of their height.
_SPARE_LENGTH = 0.5
_READINGS_IF_DOUBTFUL = 3
# A counter shows no value for longer than the first of these, and its next is read within the second.
_TICK_GLANCES, _NEXT_TICK_GLANCES = 4, SWEEP_GLANCES + 2
_TYPING_GLANCES = 2 * GLANCES_PER_SECOND
_MOST_TICKER_CHARACTERS = 200
_MOST_OPEN_LINES = 2 * MAX_BOXES
_HEIGHT_RATIO = 1.8
_OUTWARD = np.array([-1, -1, 1, 1])


class Follower:
    """Takes a video's glances in order. `showings` has all that it has found, less those that the caller has forgotten.

    `tick` is called for each piece of work, as a sign of life.
    """

    def __init__(self, reader: Reader, tick: Callable[[], None] = lambda: None) -> None:
        self.now = -1
        self._reader, self._tick = reader, tick
        self._open: list[Line] = []
        self._ended: list[Showing] = []
        self._greys: deque[np.ndarray] = deque(maxlen=LOOK_BACK_GLANCES + 1)

    @property
    def showings(self) -> list[Showing]:
        return self._ended + [line.showing for line in self._open if line.is_text]

    def forget_before(self, glance: int) -> None:
        self._ended = [showing for showing in self._ended if showing.last >= glance]

    def add(self, pixels: np.ndarray) -> None:
        """Take the next glance, as uint8 RGB (height, width, 3)."""
        self.now, self._pixels, grey = self.now + 1, pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        if self._greys and self._changes.shape == grey.shape:
            self._changes.add(grey)
        else:
            self._changes: Changes = Changes(grey)
        self._greys.append(grey)
        for line in list(self._open):
            if line in self._open:
                self._check(line)
        present = [line for line in self._open if line.state is not State.GONE]
        known, sure = [line.ink.box for line in present], [line.ink.box for line in present if line.is_sure]
        for look in self._changes.looks(known, sure):
            self._look(look)
        for line in [line for line in self._open if self._needs_reading(line)]:
            if line in self._open:
                self._read_again(line)
        for line in sorted(self._open, key=lambda line: line.last)[:-_MOST_OPEN_LINES]:
            self._end(line)

    def _check(self, line: Line) -> None:
        """Compare a line's ink with the new glance."""
        if line.state is not State.SAME or self._changes.has_touched(line.ink.box):
            state = line.ink.state_in(self._greys[-1])
            # Once it is known to have gone, only all of its ink brings it back.
            line.state = State.GONE if state is State.EDITED and line.was_missed else state
        if self._has_ended(line):
            self._end(line)
        elif line.state is State.SAME:
            self._see(line)
            line.was_held = True
            if line.is_counter and self.now - line.latest_from > _NEXT_TICK_GLANCES:
                self._follow_with(line, Line(line.ink, line.latest, line.latest_from, self.now))
        elif line.state is State.EDITED:
            line.last = self.now

    def _has_ended(self, line: Line) -> bool:
        hidden = self.now - line.last - 1
        if not line.reading.is_text:
            return line.state is not State.SAME
        if not line.was_held:
            return hidden > _MOVING_HIDDEN_GLANCES
        # It may have begun to move, which only a sweep can show.
        if hidden <= (_HIDDEN_GLANCES if line.was_missed or line.state is not State.GONE else SWEEP_GLANCES):
            return False
        others = (other for other in self._beneath(line.ink.box) if other.last >= self.now - _HIDDEN_GLANCES)
        is_partly_shown = any(texts.is_part_of(other.reading.text, line.reading.text) for other in others)
        return not (is_partly_shown and hidden <= _PARTLY_HIDDEN_GLANCES)

    def _look(self, look: Look) -> None:
        readings = [(box, self._read(box)) for box in self._new_boxes(look)]
        for box, reading in readings:
            self._take(box, reading)
        if look.is_fine and any(reading.is_text and len(reading.text) > 3 for _, reading in readings):
            self._changes.refund(look)
        for line in self._open:
            is_in_look = look.left <= line.ink.box.x < look.right and look.top <= line.ink.box.y < look.bottom
            line.was_missed |= is_in_look and line.state is State.GONE

    def _new_boxes(self, look: Look, doubted: Line | None = None) -> list[Box]:
        """Find a look's unknown lines. Where it cuts one, it is done again with that side moved out."""
        sides, whole = np.array(look[:4]), np.array([0, 0, *self._pixels.shape[1::-1]])
        while True:
            self._tick()
            left, top, right, bottom = sides.tolist()
            found = self._reader.find(self._pixels[top:bottom, left:right], look.scale)
            boxes = [box._replace(x=box.x + left, y=box.y + top) for box in found]
            boxes = [box for box in boxes if not self._is_known(box, look, doubted)]
            bounds = np.array([box.bounds for box in boxes]).reshape(-1, 4)
            # The detector leaves out a character that is cut, so a line may be cut though it ends before the side.
            reach = np.array([[box.height, 1] * 2 for box in boxes]).reshape(-1, 4)
            is_cut = ((sides - bounds) * _OUTWARD < reach) & (sides != whole)
            if look.is_fine:
                # What is too high for its margins is left to the coarse looks.
                is_low = ~is_cut[:, 1::2].any(1)
                boxes, is_cut = list(itertools.compress(boxes, is_low)), is_cut[is_low]
            if not is_cut.any():
                return boxes
            steps = np.array([whole[2], (bottom - top) // 2 + 1] * 2)
            sides = np.clip(sides + _OUTWARD * steps * is_cut.any(0), 0, np.tile(whole[2:], 2))

    def _is_known(self, box: Box, look: Look, doubted: Line | None) -> bool:
        """Tell whether lines that are in place fill a box. For a fine look they must have been read surely."""
        filled = sum(
            line.ink.box.shared_length(box)
            for line in self._beneath(box)
            if line.state is not State.GONE and line is not doubted and (line.is_sure or not look.is_fine)
        )
        return filled > 0 and filled >= box.length - _SPARE_LENGTH * box.height

    def _beneath(self, box: Box) -> list[Line]:
        """Return the lines in a box's place that are of about its height."""
        there = (line for line in self._open if line.ink.box.overlaps(box))
        return [line for line in there if 1 / _HEIGHT_RATIO < line.ink.box.height / box.height < _HEIGHT_RATIO]

    def _needs_reading(self, line: Line) -> bool:
        is_noise = line.state is State.EDITED and line.ink.edit_size <= 1.5 * line.noise
        wait = _NOISY_REREADING_GLANCES if is_noise else _REREADING_GLANCES
        if self.now - line.read_at < wait or line.state is State.GONE or not line.reading.is_text:
            return False
        may_improve = not line.is_sure and line.reading_count < _READINGS_IF_DOUBTFUL
        return line.state is State.EDITED or (may_improve and self._changes.has_touched(line.ink.box))

    def _read_again(self, line: Line) -> None:
        """Read a line's own box. If another text is there, that is sought anew, since it may have another length."""
        box, line.read_at = line.ink.box, self.now
        reading = self._read(box)
        is_blurred = reading.score < min(line.reading.score, _LEGIBLE_SCORE)
        is_hidden = 2 * len(reading.text) > len(line.reading.text) and texts.is_part_of(reading.text, line.reading.text)
        if line.state is State.SAME or (self._is_like(line, box, reading) and not is_blurred):
            self._take(box, reading)
        elif is_blurred or is_hidden:
            # Most of its ink is still there.
            line.noise = line.ink.edit_size
            self._see(line)
        else:
            look = Look.around(box, self._pixels.shape)
            for found in self._new_boxes(look, line) or [box]:
                is_same_box = box.shared_length(found) > max(box.length, found.length) - _SPARE_LENGTH * box.height
                self._take(found, reading if is_same_box else self._read(found))
        if line.state is State.EDITED:
            line.state, line.last, line.was_missed = State.GONE, line.last_certain, True

    def _read(self, box: Box) -> Reading:
        self._tick()
        return self._reader.read(self._pixels, box)

    def _take(self, box: Box, reading: Reading) -> None:
        """Give a reading to the line that it is of, or begin a line with it."""
        self._tick()
        new, beneath = self._new_line(box, reading), self._beneath(box)
        for line in [line for line in beneath if not line.reading.is_text]:
            beneath.remove(line)
            self._end(line)
        held, edited = ([line for line in beneath if line.state is state] for state in (State.SAME, State.EDITED))
        if not reading.is_text:
            # It is kept so that it is not read again.
            self._open += [] if beneath else [new]
        elif any(line.read_at < self.now and texts.is_part_of(reading.text, line.reading.text) for line in edited):
            # That line's own reading will tell.
            return
        elif held:
            self._read_otherwise(held, new)
        elif begun := [line for line in edited if texts.is_part_of(line.reading.text, reading.text)]:
            self._grow(begun, new)
        elif same := self._line_like(box, reading):
            if same.state is State.EDITED:
                same.noise = max(same.noise, same.ink.edit_size)
                new.ink.keep_shared(self._greys[max(same.last_certain - self.now - 1, -len(self._greys))])
            self._see(same, new.ink)
            same.was_held |= new.was_held
            self._vote(same, reading)
        elif not any(self._has_ticked(line, new) or self._has_scrolled(line, new) for line in beneath):
            for line in beneath:
                self._give_way(line, new)
            self._open.append(new)

    def _new_line(self, box: Box, reading: Reading) -> Line:
        """Make a line that begins with the first of the glances that show its ink."""
        ink, first = Ink(self._greys[-1], box), self.now
        for grey in list(self._greys)[-2::-1] if reading.is_text else ():
            if ink.state_in(grey) is State.GONE:
                break
            first -= 1
        return Line(ink, reading, first, self.now)

    def _line_like(self, box: Box, reading: Reading) -> Line | None:
        """Return the nearest line that a reading may be of, among those that are not in their places."""
        lines = [line for line in self._open if line.state is not State.SAME and self._is_like(line, box, reading)]
        equal = [line for line in lines if texts.letters_of(line.latest.text) == texts.letters_of(reading.text)]
        return min(equal or lines, key=lambda line: math.hypot(*line.ink.box.offset_of(box)), default=None)

    @staticmethod
    def _is_like(line: Line, box: Box, reading: Reading) -> bool:
        both, least_score = (line.reading.text, reading.text), min(line.reading.score, reading.score)
        if texts.letters_of(line.latest.text) == texts.letters_of(reading.text):
            return True
        if least_score < SURE_SCORE and line.was_held and line.ink.box.overlaps(box):
            return texts.are_alike(*both) and not texts.are_one_counter(*both)
        # Where ink has changed in place and both readings are beyond doubt, even one letter is an edit.
        return not (line.state is State.EDITED and least_score > _BEYOND_DOUBT) and texts.may_be_misread(*both)

    def _read_otherwise(self, held: Sequence[Line], new: Line) -> None:
        """Take a reading of lines that are in place: one that has more words or joins them, or merely another."""
        added = len(texts.letters_of(new.reading.text)) - sum(len(texts.letters_of(line.reading.text)) for line in held)
        if added >= (2 if len(held) == 1 else -1):
            self._grow(held, new)
        elif len(held) == 1 and added > -3:
            self._see(held[0], new.ink)
            self._vote(held[0], new.reading)

    def _grow(self, parts: Sequence[Line], new: Line) -> None:
        """Put a line in the place of its parts. They stay lines of their own if they stood alone for some time."""
        oldest, whole_from = min(parts, key=lambda line: line.first), self._first_unchanged(new)
        stood_alone = whole_from - max(line.latest_from for line in parts) > _TYPING_GLANCES
        if oldest.is_settled(self.now) or (stood_alone and whole_from > self.now - LOOK_BACK_GLANCES):
            new.first = new.latest_from = whole_from
            for line in parts:
                line.last = whole_from - 1
                self._end(line)
        else:
            new.first, new.latest_from, new.was_held = oldest.first, whole_from, True
            self._open = [line for line in self._open if line not in parts]
        self._open.append(new)

    def _first_unchanged(self, line: Line) -> int:
        earlier = list(self._greys)[-2::-1]
        states = (line.ink.state_in(grey) for grey in earlier)
        return self.now - next((count for count, state in enumerate(states) if state is not State.SAME), len(earlier))

    def _has_ticked(self, line: Line, new: Line) -> bool:
        """Take a new line for the next value of a counter, such as a clock, if that keeps changing."""
        is_brief = line.last_certain - line.latest_from <= _TICK_GLANCES
        is_brief &= self.now - line.latest_from <= _NEXT_TICK_GLANCES
        if not (is_brief and texts.are_one_counter(line.latest.text, new.reading.text)):
            return False
        new.ticks = line.ticks + 1
        if not new.is_counter or line.is_settled(self.now):
            return False
        self._see(line, new.ink)
        line.latest, line.latest_from, line.ticks = new.reading, self._first_unchanged(new), new.ticks
        return True

    def _has_scrolled(self, line: Line, new: Line) -> bool:
        """Add a new line's words to a ticker that it continues. A long ticker is cut into several lines."""
        text = None if line.was_held or new.was_held else texts.scrolled(line.reading.text, new.reading.text)
        if text is None:
            return False
        if len(text) > len(line.reading.text) and (len(text) > _MOST_TICKER_CHARACTERS or line.is_settled(self.now)):
            self._follow_with(line, new)
            return True
        self._see(line, new.ink)
        if not line.is_settled(self.now):
            line.replace_text(Reading(text, (line.reading.score + new.reading.score) / 2))
        return True

    def _give_way(self, line: Line, new: Line) -> None:
        """Part the times of a line and of the one that has taken its place."""
        if new.first <= line.last:
            new.first = new.latest_from = min(max(self._first_unchanged(new), line.last_certain + 1), self.now)
            line.last = min(line.last, new.first - 1)
        line.state, line.was_missed = State.GONE, True

    def _follow_with(self, line: Line, new: Line) -> None:
        line.last = new.first - 1
        self._end(line)
        self._open.append(new)

    def _see(self, line: Line, ink: Ink | None = None) -> None:
        """Note that a line is there. If it was hidden, drop what was misread of it meanwhile."""

        def is_passing(other: Showing) -> bool:
            is_in_its_place = other.first > line.last_certain and line.ink.box.overlaps(other.box)
            return is_in_its_place and texts.is_mostly_within(other.reading.text, line.reading.text)

        if line.last_certain < self.now - 1 and line.was_held:
            self._open = [other for other in self._open if not is_passing(other.showing)]
            self._ended = list(itertools.filterfalse(is_passing, self._ended))
        line.see(self.now, ink)

    def _vote(self, line: Line, reading: Reading) -> None:
        if not (line.is_settled(self.now) or line.is_counter):
            line.vote(reading)

    def _end(self, line: Line) -> None:
        if line in self._open:
            self._open.remove(line)
            self._ended += [line.showing] if line.is_text else []
