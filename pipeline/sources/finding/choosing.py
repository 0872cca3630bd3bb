"""Which of the files that a walk finds are taken, as far as their names tell."""

import re
from enum import Enum, auto

from framebank.pipeline.sources.finding.video_names import (
    ARCHIVE_SUFFIXES,
    IMAGE_SUFFIXES,
    SOUND_SUFFIXES,
    is_video_by_name,
    needs_first_bytes,
)


class FileVerdict(Enum):
    VIDEO = auto()
    """A video, or a sound file that the job takes."""
    IMAGE = auto()
    """The job takes images, and this is one."""
    ARCHIVE = auto()
    UNDECIDED = auto()
    """Videos share the extension with other files, so the first bytes decide."""
    UNKNOWN = auto()
    """The extension is none of a video, an image or an archive."""
    REFUSED = auto()
    """An image in a job that takes none."""


class Chooser:
    """Judges files by name for one job."""

    def __init__(self, wants_images: bool) -> None:
        self.wants_images = wants_images
        self.takes_sound = False

    def verdict(self, path: str, takes_unknown: bool = False) -> FileVerdict:
        if is_video_by_name(path):
            return FileVerdict.VIDEO
        name = path.lower()
        if self.takes_sound and name.endswith(SOUND_SUFFIXES):
            return FileVerdict.VIDEO
        if (is_image := name.endswith(IMAGE_SUFFIXES)) and self.wants_images:
            return FileVerdict.IMAGE
        if needs_first_bytes(name):
            return FileVerdict.UNDECIDED
        if is_image:
            return FileVerdict.REFUSED
        if not name.endswith(ARCHIVE_SUFFIXES):
            return FileVerdict.VIDEO if takes_unknown else FileVerdict.UNKNOWN
        return FileVerdict.ARCHIVE


def names_extension(glob: str) -> bool:
    """Tell whether a glob spells out an extension. Whoever writes `*.xyz` means those files, videos or not."""
    return bool(re.search(r"\.\w+$", glob))
