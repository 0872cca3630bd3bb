"""Telling whether a video's stored subtitles are those of the files that are beside it now."""

import logging
from collections import Counter, defaultdict

from framebank.pipeline.sources.sidecars import SidecarFinder, Sidecars
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.job_remarks import MAX_LISTED

log = logging.getLogger("framebank")
_ENCODING_BITS = 0xFFFF


class SidecarTally:
    """The files that are some video's sidecars. The search for videos counts them among those that it passes over."""

    def __init__(self) -> None:
        self._digests: dict[str, set[int]] = defaultdict(set)

    def add(self, path: str) -> None:
        self._digests[_extension(path)].add(digest(path))

    def taken_from(self, counts: dict[str, int], paths: list[str]) -> tuple[dict[str, int], list[str]]:
        """Return the counts by extension, and the paths of the first files, without the sidecars."""
        others = [path for path in paths if digest(path) not in self._digests.get(_extension(path), ())]
        listed = Counter(map(_extension, others))
        # The sidecars of videos that were named one by one have not been counted.
        left = {key: max(counts.get(key, 0) - len(found), listed[key]) for key, found in self._digests.items()}
        return {key: count for key in counts if (count := min(counts[key], left.get(key, counts[key])))}, others


def _extension(path: str) -> str:
    return path[path.rfind(".") :].lower()


class SidecarChecks:
    """`encoding` is the job's, for files that are not UTF-8.

    An entry's `shots_digest` is the digest of its sidecars, whose lowest bits stand for the encoding that was given.
    """

    def __init__(self, encoding: str | None, tally: SidecarTally) -> None:
        self.finder, self._tally = SidecarFinder(), tally
        self._encoding_bits = digest(encoding) % _ENCODING_BITS + 1 if encoding else 0
        self._doubts: set[str] = set()

    def of(self, video: Source) -> Sidecars:
        """Return a video's sidecars, with the digest for its entry."""
        files, files_digest, doubt = self.finder.of(video)
        for sidecar in files:
            if sidecar.can_be_read:
                self._tally.add(sidecar.file.path)
        if doubt and doubt not in self._doubts and len(self._doubts) < MAX_LISTED:
            self._doubts.add(doubt)
            log.warning("%s; so subtitle files there may be missed, and stored subtitles stay", doubt)
        return Sidecars(files, files_digest & ~_ENCODING_BITS | self._encoding_bits, doubt)

    def are_read(self, sidecars: Sidecars, stored_digest: int) -> bool:
        """Tell whether rows can stay. Only those that were read with one encoding are read again with another."""
        if sidecars.doubt:
            return True
        has_both_encodings = self._encoding_bits and stored_digest & _ENCODING_BITS
        return not (sidecars.digest ^ stored_digest) & (-1 if has_both_encodings else ~_ENCODING_BITS)
