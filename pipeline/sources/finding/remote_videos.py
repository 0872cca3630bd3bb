"""Which of the objects in a bucket are videos, where each look at an object's first bytes is a request."""

import itertools
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from framebank.pipeline.sources.finding.passed_over import PassedOver
from framebank.pipeline.sources.finding.video_names import VIDEO_SUFFIXES, in_claim_order, is_video
from framebank.pipeline.sources.source import Source

File = TypeVar("File", bound=Source)

_HEAD_BYTES = 1 << 16
_REQUESTS_AT_ONCE = 16
# If this many objects with an extension such as .png agree, the others are judged alike without a request.
_ENOUGH_ALIKE = 16


class RemoteVideos:
    """Picks the videos from the objects of one prefix or glob, and counts the others in `passed_over`."""

    def __init__(self, argument: str, passed_over: PassedOver) -> None:
        self._passed_over = passed_over
        # Whoever writes `*.xyz` means those files, whatever the extension.
        self._names_extension = bool(re.search(r"[*?\[].*\.\w+$", argument))
        self._verdicts: dict[str, list[bool]] = defaultdict(list)

    def among(self, files: Sequence[File]) -> list[File]:
        """Return the videos, with the best claim to an id first."""
        videos, by_suffix = {}, defaultdict(list)
        for file in files:
            by_suffix[os.path.splitext(file.path)[1].lower()].append(file)
        for suffix, group in by_suffix.items():
            for file, is_taken in zip(group, self._judge(suffix, group), strict=True):
                if is_taken:
                    videos[file.path] = file
                else:
                    self._passed_over.add(file.path)
        return [videos[path] for path in in_claim_order(videos)]

    def _judge(self, suffix: str, files: Sequence[Source]) -> list[bool]:
        if suffix not in VIDEO_SUFFIXES:
            return [self._names_extension] * len(files)
        if is_video(f"{os.devnull}/any{suffix}"):  # by its name alone, since there is no such file
            return [True] * len(files)
        earlier = self._verdicts[suffix]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            verdicts = list(pool.map(_begins_like_a_video, files[: _ENOUGH_ALIKE - len(earlier)]))
            earlier += verdicts
            rest = files[len(verdicts) :]
            is_settled = len(set(earlier)) == 1 and not self._names_extension
            verdicts += itertools.repeat(earlier[0], len(rest)) if is_settled else pool.map(_begins_like_a_video, rest)
        return verdicts


def _begins_like_a_video(file: Source) -> bool:
    with tempfile.NamedTemporaryFile(suffix=os.path.splitext(file.path)[1], buffering=0) as head:
        try:
            head.write(file.open_range(0, _HEAD_BYTES).read())
        except OSError:
            return True  # it then fails by name, or is read after all
        return is_video(head.name)
