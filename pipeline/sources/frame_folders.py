"""A series of numbered images as a video. Its path is the pattern of their names and a rate: `v/img_*.jpg::25fps`."""

import errno
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, TypeVar, cast

import xxhash

from framebank.errors import VideoError, cause_of
from framebank.pipeline.remote.network import parallel_results
from framebank.pipeline.sources.byte_range import SizedReader
from framebank.pipeline.sources.finding.series import in_order
from framebank.pipeline.sources.finding.video_names import MEMBER_PATH
from framebank.pipeline.sources.remote_file import RemoteFile
from framebank.pipeline.sources.source import FileInfo, Source
from framebank.pipeline.store.format.entries import digest

Result = TypeVar("Result")

FRAME_FOLDER_PATH = re.compile(r"(?P<pattern>.*\*[^/]*)::(?P<fps>[0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)fps", re.DOTALL)
_FRAMES_AT_ONCE = 16
_DIGEST_BYTES = 8
_READ_BYTES = 1 << 20


@dataclass(slots=True)
class FrameFolder(Source):
    """A series of images, each of which is on screen for 1 / `fps` seconds."""

    pattern: Source = field(kw_only=True, repr=False)
    """A source whose path is the folder and the series' pattern, as `v/img_*.jpg`. Its `siblings` are the frames."""
    fps: float = field(kw_only=True)
    listed: FileInfo | None = field(default=None, kw_only=True, repr=False, compare=False)
    """The description from a listing of a remote folder, kept so that the folder is not listed again."""

    @classmethod
    def of(cls, pattern: Source, fps: float) -> "FrameFolder":
        path = f"{pattern.path}::{repr(float(fps)).removesuffix('.0')}fps"
        folder = folder_and_name(pattern.path)[0].rstrip("/:")
        return cls(path, pattern.name_at, pattern=pattern, fps=fps, id_names=(folder_and_name(folder)[1],))

    def has_frames_of(self, path: str) -> bool:
        """Tell whether a stored path is that of these same images, at any rate.

        A series' pattern widens as it grows, as from `12-00-*.jpg` to `**.jpg` when its clock passes the minute.
        """
        stored_folder, stored_pattern = folder_and_name(path.rpartition("::")[0])
        folder, pattern = folder_and_name(self.pattern.path)
        if stored_folder != folder or stored_pattern == pattern or "*" not in stored_pattern:
            return (stored_folder, stored_pattern) == (folder, pattern)
        return bool(in_order(stored_pattern, (folder_and_name(frame.path)[1] for frame in self.frames())))

    def frames(self) -> list[Source]:
        """List the images in the order of their numbers or times."""
        folder, pattern = folder_and_name(self.pattern.path)
        beginning = replace(self.pattern, path=f"{folder}{pattern.partition('*')[0]}*")
        files = {file.path: file for file in beginning.siblings()}
        frames = [files[path] for path in _paths_in_order(pattern, tuple(files))]
        if not frames:
            raise FileNotFoundError(errno.ENOENT, "no image has such a name", self.path)
        if self.listed is not None and self.listed != self.description_of(frames):
            raise VideoError("its frames changed while they were being read")
        return frames

    def describe(self) -> FileInfo:
        if self.listed is not None:
            return self.listed
        info = self.description_of(self.frames())
        self.listed = info if self.pattern.is_remote() else None
        return info

    def description_of(self, frames: list[Source]) -> FileInfo:
        """Return the frames' total size, with a digest of the rate and of their names and stamps as the time stamp."""
        infos = [_naming_the_frame(frame, type(frame).describe) for frame in frames]
        stamps = [(folder_and_name(frame.path)[1], *info[:2]) for frame, info in zip(frames, infos, strict=True)]
        version = digest(str([info.version for info in infos]))
        return FileInfo(sum(info.size for info in infos), digest(ascii((float(self.fps), stamps))), (version,))

    def open(self) -> IO[bytes]:
        """Open a stream that stands for the content in a fingerprint. Decoders read the `frames`."""
        return cast(IO[bytes], _FrameDigests(self.frames(), self.fps))


@functools.lru_cache(4)
def _paths_in_order(pattern: str, paths: tuple[str, ...]) -> list[str]:
    """Sort the paths whose names match. A folder is listed anew for each check of it, and seldom differs."""
    by_name = {folder_and_name(path)[1]: path for path in paths}
    return [by_name[name] for name in in_order(pattern, by_name)]


class _FrameDigests(SizedReader):
    """A digest of each frame's bytes and the rate. Reads are short, so that the reader can show its progress."""

    def __init__(self, frames: list[Source], fps: float) -> None:
        super().__init__(_DIGEST_BYTES * len(frames))
        self._frames, self._seed = frames, digest(repr(float(fps)))

    def read_at(self, position: int, count: int) -> bytes:
        first, skipped = divmod(position, _DIGEST_BYTES)
        digests = for_each_frame(self._frames[first : first + _FRAMES_AT_ONCE], self._digest)
        return b"".join(digests)[skipped : skipped + count]

    def _digest(self, frame: Source) -> bytes:
        state = xxhash.xxh3_64(seed=self._seed)
        if isinstance(frame, RemoteFile):  # its ETag spares a request for a frame that no row may need
            state.update(ascii(frame.content_tag()).encode())
            return state.digest()
        with frame.open() as stream:
            while block := stream.read(_READ_BYTES):
                state.update(block)
        return state.digest()


def for_each_frame(frames: Sequence[Source], read: Callable[[Source], Result]) -> Iterator[Result]:
    """Yield what `read` gives for each frame, in order. A few remote frames are read at a time."""
    if not (frames and frames[0].is_remote()):
        yield from (_naming_the_frame(frame, read) for frame in frames)
        return
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        batch = list(frames[first : first + _FRAMES_AT_ONCE])
        yield from parallel_results(lambda frame: _naming_the_frame(frame, read), batch)


def _naming_the_frame(frame: Source, read: Callable[[Source], Result]) -> Result:
    """Call `read` on a frame, and put the frame's name into any error."""
    try:
        return read(frame)
    except (OSError, VideoError) as error:
        raise frame_error(frame, error) from error


def frame_error(frame: Source, error: Exception) -> VideoError:
    return VideoError(f"its frame {folder_and_name(frame.path)[1]}: {cause_of(error)}")


def folder_and_name(path: str) -> tuple[str, str]:
    """Split a path after its last slash or, at the top of an archive, after the `::`."""
    name_at = path.rfind("/") + 1
    if "::" in path[name_at:] and (member := MEMBER_PATH.fullmatch(path)):
        name_at = max(name_at, member.start("name"))
    return path[:name_at], path[name_at:]
