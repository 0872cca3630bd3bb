"""Which of the files that a walk finds are taken, as far as their names tell."""

import re
from collections.abc import Callable
from enum import Enum, auto

from framebank.pipeline.sources.archives.tar import IS_COMPRESSED
from framebank.pipeline.sources.finding.video_names import (
    ARCHIVE_SUFFIXES,
    COMPRESSED_TAR_SUFFIXES,
    IMAGE_SUFFIXES,
    is_video_by_name,
    needs_first_bytes,
)


class Verdict(Enum):
    VIDEO = auto()
    IMAGE = auto()
    """The job takes images, and this is one."""
    ARCHIVE = auto()
    UNDECIDED = auto()
    """Videos share the extension with other files, so the first bytes decide."""
    UNKNOWN = auto()
    """The extension is none of a video, an image or an archive."""
    REFUSED = auto()
    """An image in a job that takes none, or a compressed tar."""


class Chooser:
    """Judges files by name for one job. `warn` is called with a message for each compressed tar that is refused."""

    def __init__(self, wants_images: bool, warn: Callable[[str], None]) -> None:
        self.wants_images, self._warn = wants_images, warn

    def verdict(self, path: str, takes_unknown: bool = False, takes_compressed: bool = False) -> Verdict:
        """Judge a file. With `takes_compressed`, a compressed tar is an archive, and later fails by name."""
        if is_video_by_name(path):
            return Verdict.VIDEO
        name = path.lower()
        if (is_image := name.endswith(IMAGE_SUFFIXES)) and self.wants_images:
            return Verdict.IMAGE
        if needs_first_bytes(name):
            return Verdict.UNDECIDED
        if is_image:
            return Verdict.REFUSED
        if not name.endswith(ARCHIVE_SUFFIXES):
            return Verdict.VIDEO if takes_unknown else Verdict.UNKNOWN
        if name.endswith(COMPRESSED_TAR_SUFFIXES) and not takes_compressed:
            self._warn(f"{path}: passed over: {IS_COMPRESSED}")
            return Verdict.REFUSED
        return Verdict.ARCHIVE


def names_extension(glob: str) -> bool:
    """Tell whether a glob spells out an extension. Whoever writes `*.xyz` means those files, videos or not."""
    return bool(re.search(r"\.\w+$", glob))
