"""Which of the files in a folder are videos, sound files, images and archives."""

import bisect
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator

from framebank.pipeline.remote.urls import without_query
from framebank.spelling import option

ReadAt = Callable[[int, int], bytes]
"""Reads a number of bytes at an offset."""

_MAIN_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".mpe"),
    *(".m2v", ".vob", ".wmv", ".asf", ".flv", ".f4v", ".ogv", ".3gp", ".3g2", ".mxf", ".gif", ".ivf", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".obu", ".rm", ".rmvb", ".dv", ".divx", ".qt", ".nut", ".wtv"),
)
"""These have the first claim on an id, so a camera's `x.lrv` never takes the id `x` from `x.mov`."""
_RARER_SUFFIXES = (
    *(".insv", ".lrv", ".lrf", ".glv", ".360", ".3gpp", ".3gp2", ".3gpp2", ".mp4v", ".mpg4", ".mqv", ".mj2", ".mjp2"),
    *(".ismv", ".cmfv", ".mk3d", ".xvid", ".amv", ".wm", ".dvr-ms", ".ogm", ".rv", ".nsv", ".nuv", ".gxf", ".lxf"),
    *(".tod", ".vro", ".evo", ".trp", ".tp", ".m2p", ".mpv", ".m1v", ".mp2v", ".mpeg1", ".mpeg2", ".mpeg4", ".mpegts"),
    *(".mjpeg", ".mjpg", ".avc", ".h261", ".h263", ".263", ".h266", ".266", ".vvc", ".av1", ".vc1", ".rcv", ".drc"),
    *(".vc2", ".dnxhd", ".dnxhr", ".apv", ".dif", ".dav", ".swf", ".apng", ".avifs", ".heics", ".heifs"),
    *(".bik", ".smk", ".roq", ".fli", ".flc", ".cpk", ".thp", ".smjpeg"),
)
_HEAD_BYTES = 4096
_MAX_PNG_CHUNKS = 1000


def _ogg_has_video(read: ReadAt) -> bool:
    """Each stream begins with a page of its own, at the start of the file, whose first bytes name the codec."""
    first_page = rb"OggS\x00\x02.{20}\x01.(\x80theora|\x80daala|OVP80|BBCD|\x01video)"
    return bool(re.search(first_page, read(_HEAD_BYTES, 0), re.DOTALL))


def _is_animated_webp(read: ReadAt) -> bool:
    head = read(21, 0)
    return len(head) == 21 and head[8:16] == b"WEBPVP8X" and bool(head[20] & 2)


def _is_image_sequence(read: ReadAt) -> bool:
    """AVIF and HEIF list a brand for sequences in their first box."""
    head = read(256, 0)
    brands = {head[at : at + 4] for at in range(8, min(int.from_bytes(head[:4]), len(head)), 4)}
    return head[4:8] == b"ftyp" and not brands.isdisjoint((b"avis", b"msf1"))


def _is_animated_png(read: ReadAt) -> bool:
    """An animation's `acTL` chunk comes before the first pixels."""
    offset = 8
    for _ in range(_MAX_PNG_CHUNKS):
        chunk = read(8, offset)
        if chunk[4:] in (b"acTL", b"IDAT", b""):
            return chunk[4:] == b"acTL"
        offset += 12 + int.from_bytes(chunk[:4])
    return False


def _is_mpeg_stream(read: ReadAt) -> bool:
    """Recognise an MPEG program stream, bare or in a Video CD's wrapper."""
    head = read(12, 0)
    return head[:4] == b"\0\0\1\xba" or head[8:] == b"CDXA"


_SHARED_SUFFIXES: dict[str, Callable[[ReadAt], bool]] = {
    **dict.fromkeys((".ogg", ".ogx"), _ogg_has_video),
    **dict.fromkeys((".avif", ".heic", ".heif"), _is_image_sequence),
    **dict.fromkeys((".mod", ".dat", ".ps"), _is_mpeg_stream),
    ".webp": _is_animated_webp,
    ".png": _is_animated_png,
}
"""Stills, music and other files have these too, so the first bytes decide."""

VIDEO_SUFFIXES = (*_MAIN_SUFFIXES, *_RARER_SUFFIXES, *_SHARED_SUFFIXES)
SOUND_SUFFIXES = (
    *(".mp3", ".mp2", ".wav", ".flac", ".m4a", ".m4b", ".ogg", ".oga", ".opus", ".aac", ".wma", ".mka", ".weba"),
    *(".aiff", ".aif", ".aifc"),
)
HEIF_SUFFIXES = (".avif", ".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", *HEIF_SUFFIXES)
COMPRESSED_SUFFIXES = (".tgz", ".tbz2", ".txz", ".tzst", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4")
ARCHIVE_SUFFIXES = (".tar", ".zip", *COMPRESSED_SUFFIXES)
_ALWAYS_VIDEO = frozenset((*_MAIN_SUFFIXES, *_RARER_SUFFIXES))
# The URL of an archive may end in a query.
MEMBER_PATH = re.compile(
    rf"(?P<archive>.+?(?:{'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})(?:\?\S*?)?)::(?P<name>.+)", re.I | re.S
)


def image_options() -> str:
    """Return the sentence that tells a user which options take images."""
    return (
        f"{option('images')} takes each image as an item, "
        f"and {option('frame_folders')} FPS each folder of numbered images as a video"
    )


def sound_options() -> str:
    """Return the sentence that tells a user which jobs take sound files."""
    return f"{option('text', 'speech')} takes sound files, in a job with no {option('model')}"


def has_suffix(path: str, suffixes: str | tuple[str, ...]) -> bool:
    """Tell whether the name in a path, a URL or a member's path ends in one of some extensions, in any case."""
    member = MEMBER_PATH.fullmatch(path) if "::" in path else None
    return (member["name"] if member else without_query(path)).lower().endswith(suffixes)


def is_video_by_name(name: str) -> bool:
    """Tell whether a file has an extension that only videos have."""
    return name[name.rfind(".") :].lower() in _ALWAYS_VIDEO


def is_animation(read: ReadAt) -> bool:
    """Tell whether a file is an animated PNG, WebP, AVIF or HEIF."""
    return _is_animated_png(read) if read(4, 0) == b"\x89PNG" else _is_animated_webp(read) or _is_image_sequence(read)


def needs_first_bytes(name: str) -> bool:
    """Tell whether a file has an extension that videos share with other files."""
    return name[name.rfind(".") :].lower() in _SHARED_SUFFIXES


def is_video(path: str) -> bool:
    """Judge a local file by its extension, and by its first bytes where the extension leaves it open."""
    suffix = path[path.rfind(".") :].lower()
    if suffix not in _SHARED_SUFFIXES:
        return suffix in _ALWAYS_VIDEO
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not block the listing
        try:
            return _SHARED_SUFFIXES[suffix](functools.partial(os.pread, descriptor))
        finally:
            os.close(descriptor)
    except OSError:
        return False


def is_hidden(name: str) -> bool:
    """One leading dot marks a system's file, such as `._x.mp4` or `.Trash`. Several begin a title."""
    return name[0] == "." and name[1:2] != "."


def beginning_like(pattern: str, sorted_names: list[str]) -> Iterator[str]:
    """Yield the names that begin as a pattern does before its last `*`. One folder can hold thousands of series."""
    start = pattern.rpartition("*")[0]
    later = map(sorted_names.__getitem__, range(bisect.bisect_left(sorted_names, start), len(sorted_names)))
    return itertools.takewhile(lambda name: name.startswith(start), later)


def mp4_first(path: str) -> str:
    """A sort key. Of `x.mkv` and `x.mp4`, the first to come gets the id `x`."""
    return path.replace(".mp4", ".\0").replace(".MP4", ".\0")


def in_claim_order(paths: Iterable[str]) -> list[str]:
    """Sort files so that, of those that compete for an id, the one with the best claim comes first."""
    return sorted(sorted(paths, key=mp4_first), key=_rank)


def _rank(path: str) -> int:
    name = path.lower()
    return 0 if name.endswith(_MAIN_SUFFIXES) else 1 + name.endswith(SOUND_SUFFIXES)
