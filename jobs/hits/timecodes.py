"""SMPTE timecodes, which label a video's frames.

A timecode counts a whole number of frames to its second, so at 23.976 or 29.97 frames a second it falls behind the
clock. Drop-frame timecode catches up by skipping two labels in 30 at the start of nine minutes in ten.
"""

import re
from typing import NamedTuple

DAY_SECONDS = 24 * 3600


class Timecode(NamedTuple):
    seconds: int = 0
    frames: int = 0
    is_drop_frame: bool = False

    @classmethod
    def parse(cls, text: str, rate: float) -> "Timecode | None":
        """Read `HH:MM:SS:FF`. Another mark before the frames means drop-frame, at the rates that have it."""
        match = re.fullmatch(r"(\d\d?)[:;](\d\d)[:;](\d\d)([:;.,])(\d{1,3})", text.strip())
        if not match:
            return None
        hours, minutes, seconds, frames = map(int, match.group(1, 2, 3, 5))
        return cls(3600 * hours + 60 * minutes + seconds, frames, match[4] != ":" and _base(rate) % 30 == 0)

    @classmethod
    def of_frame(cls, number: int, rate: float, is_drop_frame: bool) -> "Timecode":
        """Return the label of a frame that is counted from 00:00:00:00. Labels begin anew at midnight."""
        if is_drop_frame:
            minute, dropped = 60 * _base(rate), _dropped_a_minute(rate)
            tens, rest = divmod(number, 10 * minute - 9 * dropped)
            number += dropped * (9 * tens + max(rest - dropped, 0) // (minute - dropped))
        seconds, frames = divmod(number, _base(rate))
        return cls(seconds % DAY_SECONDS, frames, is_drop_frame)

    def frame_number(self, rate: float) -> int:
        """Return the number of the labelled frame, counted from 00:00:00:00."""
        minutes = self.seconds // 60
        dropped = _dropped_a_minute(rate) * (minutes - minutes // 10) if self.is_drop_frame else 0
        return self.seconds * _base(rate) + self.frames - dropped

    def converted(self, rate: float, new_rate: float) -> "Timecode":
        """Return the label at another rate: the same second, and the frame that is as far into that second."""
        frames = self.frames * _base(new_rate) // _base(rate)
        return Timecode(self.seconds, frames, self.is_drop_frame and _base(new_rate) % 30 == 0 and new_rate % 1 > 0)

    def __str__(self) -> str:
        clock = f"{self.seconds // 3600:02}:{self.seconds // 60 % 60:02}:{self.seconds % 60:02}"
        return f"{clock}{';' if self.is_drop_frame else ':'}{self.frames:02}"


def has_timecodes(rate: float) -> bool:
    """Tell whether a rate is a whole number, or 1000/1001 of one, so that a timecode's seconds are near true ones."""
    return abs(rate / _base(rate) - 1) < 0.002


def _base(rate: float) -> int:
    """Return the number of labels in a timecode's second."""
    return max(1, int(rate + 0.5))


def _dropped_a_minute(rate: float) -> int:
    return _base(rate) // 15
