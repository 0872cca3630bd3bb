"""Finding the wanted objects under a bucket's prefix, or those of a glob, from one flat listing."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import cast

from framebank.errors import FramebankError
from framebank.pipeline.remote import objects
from framebank.pipeline.remote.clients import AccessDenied, split
from framebank.pipeline.remote.network import in_parallel
from framebank.pipeline.remote.objects import ObjectInfo
from framebank.pipeline.sources.bucket_file import BucketFile, ListingPage, require_access
from framebank.pipeline.sources.finding.choosing import Chooser, FileVerdict, names_extension
from framebank.pipeline.sources.finding.passed_over import PassedOver
from framebank.pipeline.sources.finding.video_names import in_claim_order, is_hidden, is_video
from framebank.pipeline.sources.finding.walking import WILDCARD, FlatFolder, Folder, KnownEntry, walk
from framebank.pipeline.sources.source import Source

_BATCH = 500
_HEAD_BYTES = 1 << 16
# If this many objects with an extension such as .png agree, the others are judged alike without a request.
_ENOUGH_ALIKE = 16


def check_bucket_argument(argument: str) -> None:
    """Raise FramebankError if an argument names no object, or only objects that may not be read."""
    if not (files := next(bucket_files(argument, PassedOver()), None)):
        raise FramebankError(f"{argument}: no such object or prefix")
    if not names_object(argument, files[0]):
        require_access([file.path for file in files])


def names_object(argument: str, file: Source) -> bool:
    """Tell whether a user's argument is this very object, rather than a prefix or a glob that it was found by."""
    return split(argument)[1].lstrip("/") == split(file.path)[1]


def bucket_files(argument: str, passed_over: PassedOver) -> Iterator[list[BucketFile]]:
    """Yield the objects that an argument names, except hidden ones, in batches and in the order of their keys.

    Objects whose names differ only after a dot, and so compete for an id, come in the same batch.
    """
    batch: list[BucketFile] = []
    try:
        for file in _files(argument, passed_over):
            if len(batch) >= _BATCH and _up_to_dot(file.path) != _up_to_dot(batch[-1].path):
                yield batch
                batch = []
            batch.append(file)
    except OSError as error:
        raise FramebankError(f"{argument}: cannot be listed: {error.strerror}") from error
    if batch:
        yield batch


def _up_to_dot(url: str) -> str:
    folder, _, name = url.rpartition("/")
    return f"{folder}/{name.partition('.')[0]}"


def _files(argument: str, passed_over: PassedOver) -> Iterator[BucketFile]:
    """Take an argument for an object, or else for a prefix, or else for a glob."""
    bucket, key = split(argument)
    url, named = f"{bucket}/{key.strip('/')}".rstrip("/"), None
    if key.strip("/") and not key.endswith("/"):
        # Some rights cover a prefix, and not the object of the same name.
        with suppress(FileNotFoundError, AccessDenied):
            named = BucketFile.listed(objects.head(url), url.rfind("/") + 1)
    # Some servers answer for a folder as for an empty object.
    if named is None or named.describe().size == 0:
        is_prefix = False
        for file in _matching(_folder_at(url), "**", len(url) + 1, passed_over):
            is_prefix = True
            yield file
        if is_prefix:
            return
    if named is not None:
        yield named
    elif wildcard := WILDCARD.search(url):
        fixed = url[: wildcard.start()].rpartition("/")[0]
        glob = url[len(fixed) + 1 :]
        yield from _matching(_folder_at(fixed, glob), glob, len(fixed) + 1, passed_over)


def _folder_at(prefix: str, glob: str = "") -> FlatFolder:
    dotted = [level for level in glob.split("/") if level.startswith(".")]

    def hides(url: str) -> bool:
        # Unlike on a disk, a level of the glob such as `.*` uncovers the names that it matches at any depth.
        name = url.rpartition("/")[2]
        return is_hidden(name) and not any(fnmatchcase(name, level) for level in dotted)

    return FlatFolder(f"{prefix}/", _pages_under(prefix), hides)


def _pages_under(prefix: str) -> Iterator[list[tuple[str, tuple[ObjectInfo, ListingPage]]]]:
    page = None
    for listed in objects.listing_pages(prefix):
        files = [info for info in listed if not _marks_folder(info)]
        # A full page lacks one object if that is the prefix's own marker.
        page = ListingPage(files, page, is_last=len(listed) < objects.KEYS_PER_PAGE - 1)
        yield [(info.url, (info, page)) for info in files]


def _marks_folder(info: ObjectInfo) -> bool:
    """Recognise the empty object that some tools write for a folder. A listing gives its key without the slash."""
    return info.size == 0 and "." not in info.url.rpartition("/")[2]


def _matching(top: Folder, glob: str, name_at: int, passed_over: PassedOver) -> Iterator[BucketFile]:
    """Yield the objects that a glob matches. Without `**`, a folder that matches stands for all that is in it."""
    takes_folders = "**" not in re.split("/+", glob)
    for folder, files, subfolders, _ in walk(top, passed_over.add, glob):
        for info, page in (file.info for file in cast(list[KnownEntry], files)):
            yield BucketFile.listed(info, name_at, page)
        for entry in subfolders if takes_folders else ():
            yield from _matching(folder.subfolder(entry), "**", name_at, passed_over)


class BucketFinder:
    """Picks the wanted objects of one prefix or glob, and counts the others in `passed_over`."""

    def __init__(self, argument: str, chooser: Chooser, passed_over: PassedOver) -> None:
        self.is_glob = bool(WILDCARD.search(argument))
        self._chooser, self._passed_over = chooser, passed_over
        self._takes_unknown = self.is_glob and names_extension(argument)
        self._looks_by_suffix: dict[str, list[bool]] = defaultdict(list)

    def among(self, files: Iterable[BucketFile]) -> Iterator[BucketFile]:
        """Yield a batch's videos, with the best claim to an id first, and then its images and archives."""
        videos: dict[str, BucketFile] = {}
        images_and_archives, doubtful = [], defaultdict(list)
        for file in files:
            verdict = self._chooser.verdict(file.path, self._takes_unknown)
            if verdict is FileVerdict.VIDEO:
                videos[file.path] = file
            elif verdict in (FileVerdict.IMAGE, FileVerdict.ARCHIVE, FileVerdict.REFUSED):
                images_and_archives.append((file, verdict))
            else:
                doubtful[verdict, os.path.splitext(file.path)[1].lower()].append(file)
        for (verdict, suffix), group in doubtful.items():
            are_videos = self._are_videos(suffix, group) if verdict is FileVerdict.UNDECIDED else [False] * len(group)
            for file, is_taken in zip(group, are_videos, strict=True):
                if is_taken:
                    videos[file.path] = file
                else:
                    self._passed_over.add(file.path)
        yield from (videos[path] for path in in_claim_order(videos))
        for file, verdict in images_and_archives:
            if verdict is FileVerdict.REFUSED:
                self._passed_over.add(file.path)
            else:
                yield file

    def _are_videos(self, suffix: str, files: Sequence[Source]) -> list[bool]:
        """Judge objects with one extension by their first bytes. Each look is a request, so a sample may decide."""
        earlier = self._looks_by_suffix[suffix]
        sample = in_parallel(_begins_like_a_video, files[: _ENOUGH_ALIKE - len(earlier)])
        earlier += sample
        rest = files[len(sample) :]
        is_settled = len(set(earlier)) == 1 and not self._takes_unknown
        return sample + ([earlier[0]] * len(rest) if is_settled else in_parallel(_begins_like_a_video, rest))


def _begins_like_a_video(file: Source) -> bool:
    with tempfile.NamedTemporaryFile(suffix=os.path.splitext(file.path)[1], buffering=0) as head:
        try:
            head.write(file.open_range(0, _HEAD_BYTES).read())
        except OSError:
            return True  # the object then fails by name, or can be read after all
        return is_video(head.name)
