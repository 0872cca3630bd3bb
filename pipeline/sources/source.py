"""A source: one video's bytes, wherever they are kept."""

import math
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from xxhash import xxh3_64_intdigest

from framebank.errors import VideoError
from framebank.pipeline.sources.byte_range import ByteRange
from framebank.pipeline.sources.finding.passed_over import PassedOver
from framebank.pipeline.store.format.entries import DIGEST_MASK, WHOLE, Identity

_COPY_BYTES = 16 << 20
# A larger remote file is not copied to the worker, for a whole video and for a clip.
LARGEST_COPIED_BYTES, _LARGEST_COPIED_FOR_CLIP_BYTES = 256 << 20, 1 << 20


class FileInfo(NamedTuple):
    """What can be learned about a file without reading it."""

    size: int
    mtime_ns: int
    """A signed 64-bit number that changes when the content does. Reruns only compare it with the stored one.

    It need not be a time. A local file gives its modification time, a remote file a digest of its ETag, a zip's member
    its CRC, a tar's member the `mtime_ns` of the tar, and a frame folder a digest of its frames' descriptions.
    """
    version: tuple[int, ...] = ()
    """Anything else that changes when the content does. It is not stored, and only keys caches."""


@dataclass(slots=True)
class Source(ABC):
    """A video file, or a clip of one. A subclass says how files of its kind are listed, described and opened.

    Sources are sent to worker processes, so they must be picklable. `Kind(path, name_at)` must be enough to open one.
    """

    path: str
    """An absolute path or a URL. The store keeps it, so it holds no secret."""
    name_at: int = 0
    """The id is made from `path[name_at:]`."""
    given_id: str | None = None
    clip: tuple[float, float] = WHOLE
    """The start and end in seconds of the span that is wanted."""
    metadata: dict[str, str] | None = None
    """The video's metadata, as text by column. An empty text clears the column in the store."""
    listed_in: str = field(default="", kw_only=True)
    """The manifest or archive that `metadata` is from, if it is from one."""
    line: int = field(default=0, kw_only=True)
    """Which of a manifest's rows this is, from 1, if it is from a manifest."""
    id_names: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    """The names that the possible ids are made from, the best first, where the path does not give them."""
    refuses_still: bool = field(default=False, kw_only=True, repr=False)
    """Set for a file with an image's extension that is named in a job that takes no images.

    The file fails only once decoding shows it to be a still. So an animated PNG is extracted, and a stored still stays.
    """
    stored_as: Identity | None = field(default=None, kw_only=True, repr=False)
    """Set if the path is taken from the store, which knows the file as this video."""
    replaces: bool = field(default=False, kw_only=True, repr=False)
    """Whether the file may take the place of the stored video with its id."""

    def __str__(self) -> str:
        return self.path

    @classmethod
    def find(cls, argument: str, passed_over: PassedOver) -> Iterator["Source"]:
        """Yield the videos that a user's argument names, and count other files in `passed_over`."""
        yield cls(argument, argument.rfind("/") + 1)

    @classmethod  # noqa: B027
    def check(cls, argument: str) -> None:
        """Raise FramebankError if it is clear before any work that a user's argument cannot be used."""

    @abstractmethod
    def describe(self) -> FileInfo:
        """Look the file up. Raise FileNotFoundError if it is gone, and OSError or VideoError for any other cause."""

    @abstractmethod
    def open(self) -> IO[bytes]:
        """Open the file as a seekable stream."""

    def open_range(self, start: int, stop: int) -> IO[bytes]:
        """Open a range of the file's bytes as a seekable stream that begins at 0, and reads nothing beyond it."""
        return ByteRange.of(self.open(), start, stop)

    def is_remote(self) -> bool:
        """Tell whether reading waits for a network. A worker then copies the file ahead of its decoders."""
        return False

    def is_read_in_ranges(self, size: int) -> bool:
        """Tell whether a file of this size is too large to download for this video, and so to fingerprint."""
        return self.is_large(size) and self.is_remote()

    def is_large(self, size: int) -> bool:
        """Tell whether a file of this size would be read in ranges if it were remote."""
        return size > (LARGEST_COPIED_BYTES if self.clip == WHOLE else _LARGEST_COPIED_FOR_CLIP_BYTES)

    def content_tag(self) -> str:
        """Return a text that identifies this version of the file, without reading the file."""
        return f"{self.path}\0{self.describe().mtime_ns}"

    def copy_to(self, file: IO[bytes]) -> None:
        """Write all of the file's bytes into an empty file, in as few requests as can be."""
        with self.open() as stream:
            shutil.copyfileobj(stream, file, _COPY_BYTES)

    def siblings(self) -> Iterable["Source"]:
        """List the folder of a path such as `v/img_*`. Files that do not begin like that pattern may be left out."""
        raise VideoError("its folder cannot be listed")

    def with_path(self, path: str) -> "Source":
        """Return a source of this kind for another path in the same folder, bucket or archive."""
        return type(self)(path, self.name_at)

    def underlying(self) -> "Source":
        """Return the source that really reads the file, if this one only stands for it."""
        return self

    def native_path(self) -> str | None:
        """Return a path at which C libraries can open the file themselves, which is faster, if there is one."""
        return None

    def is_gone(self) -> bool:
        """Tell whether the file is known not to exist. One that merely cannot be reached is not gone."""
        try:
            self.describe()
        except (OSError, VideoError) as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def stamp(self) -> int:
        """Return a digest that stays the same for as long as the path, clip, given id, size and time stamp do."""
        size, mtime_ns, _ = self.describe()
        return self.stamp_for(size, mtime_ns)

    def stamp_for(self, size: int, mtime_ns: int) -> int:
        """Return the `stamp` for a description that is already at hand."""
        # A rerun spends its time here, so `digest` is written out.
        text = self.path
        if self.given_id or self.clip != WHOLE:
            text = f"{text}\0{self.given_id}\0{self.clip}"
        seed = (mtime_ns + size * 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF
        return xxh3_64_intdigest(text.encode("utf-8", "surrogateescape"), seed) & DIGEST_MASK

    def file_name(self) -> str:
        """Return the name, with any folders and extension, that the id is made from."""
        return self.path[self.name_at :]

    def ids(self) -> list[str]:
        """Return the ids that the video may get, the best first."""
        if self.given_id:
            return [self.given_id]
        if self.stored_as:
            return [self.stored_as.id]
        if not self.id_names:
            return self._ids_from(self.file_name())
        # Ids are file names in an export, so none may lead out of its folder.
        names = ("/".join(level if level.strip(".") else "_" for level in name.split("/")) for name in self.id_names)
        return [self._ids_from(f"{name}.any")[0] for name in dict.fromkeys(names)]

    def _ids_from(self, file_name: str) -> list[str]:
        """Return the ids that a file's name gives: without its extension, and with it."""
        name = os.fsencode(file_name).decode("utf-8", "backslashreplace").replace(os.sep, "/")
        name = re.sub(r"[\x00-\x1f]", " ", name)
        start, end = self.clip
        span = "" if self.clip == WHOLE else f"_{start:.10g}_{'end' if end == math.inf else f'{end:.10g}'}"
        return [os.path.splitext(name)[0] + span, name + span]
