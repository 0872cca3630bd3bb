"""The ids and metadata of an archive's videos, be they members or series of frames."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import cast

from framebank.pipeline.sources.archives.member import ArchiveMember
from framebank.pipeline.sources.archives.samples import Samples, plain_sidecars, stem_of
from framebank.pipeline.sources.archives.scanning import contents_of
from framebank.pipeline.sources.frame_folders import FrameFolder
from framebank.pipeline.sources.source import Source


def described(sources: Iterable[Source], stems: Iterable[str], samples: Samples) -> Iterator[Source]:
    """Give each of an archive's sources its possible ids and its sidecars' columns. `stems` are by `sample_stem`."""
    keys: set[str] = set()
    for source, stem in zip(sources, stems, strict=True):
        key, columns = samples.key_of(stem), samples.metadata_of(stem)
        if isinstance(source, ArchiveMember):
            source.id_names, source.metadata = _names(source, key, key not in keys), columns
            keys.add(key)
        elif isinstance(source, FrameFolder):
            # A series that is alone in its folder is named after the folder, unless a sidecar shows it to be a sample.
            if columns or (key != stem and source.id_names[0] == stem):
                source.id_names = (key, f"{cast(ArchiveMember, source.pattern).archive_name}/{key}", *source.id_names)
            of_names = map(samples.metadata_under, (source.id_names[0], source.id_names[-1]))
            source.metadata = columns or next(filter(None, of_names), None)
        yield source


def sample_stem(source: Source) -> str:
    """Return a member's name without its extension, or `k.frames` for `k.frames.*.jpg`. Other series have none."""
    if not isinstance(source, FrameFolder):
        return stem_of(source.file_name())
    folder, pattern = posixpath.split(source.pattern.file_name())
    if "." not in pattern.partition("*")[0]:
        return ""
    words = (word.strip("_-. ()") for word in stem_of(pattern).split("*"))
    return posixpath.join(folder, ".".join(filter(None, words)))


def key_test(image: Source | None) -> Callable[[str], bool]:
    """Return a function that tells whether a key has a sidecar in the same folder of the archive as `image`."""
    if not (isinstance(image, ArchiveMember) and image.place):
        return lambda _: False
    archive, info, folder = image.archive, image.place[1], posixpath.dirname(image.file_name())
    return lambda key: bool(plain_sidecars(contents_of(archive, info), posixpath.join(folder, key)))


def _names(member: ArchiveMember, key: str, is_first: bool) -> tuple[str, ...]:
    """Return a member's possible ids. Of `x.mp4` and `x.mkv`, only the first has a claim to the key `x`."""
    archive, name = member.archive_name, member.file_name()
    under_archive = posixpath.join(archive, name)
    return (key, posixpath.join(archive, key), under_archive) if is_first else (name, under_archive)
