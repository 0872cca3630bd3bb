"""The paths that name something within a file or folder: an archive's member, or a series of frames."""

import os
from collections.abc import Callable

from framebank.pipeline.sources.archives.contents import plain_name
from framebank.pipeline.sources.archives.member import ArchiveMember
from framebank.pipeline.sources.finding.video_names import MEMBER_PATH
from framebank.pipeline.sources.frame_folders import FRAME_FOLDER_PATH, FrameFolder
from framebank.pipeline.sources.source import Source


def inner_source_at(location: str, source_at: Callable[[str], Source]) -> Source | None:
    """Return the source for such a path, and None for any other. `source_at` gives the source for its outer part."""
    if os.path.lexists(location):
        return None
    if (frames := FRAME_FOLDER_PATH.fullmatch(location)) and float(frames["fps"]) > 0:
        return FrameFolder.of(source_at(frames["pattern"]), float(frames["fps"]))
    if member := MEMBER_PATH.fullmatch(location):
        return ArchiveMember.of(source_at(member["archive"]), plain_name(member["name"]))
    return None
