"""Local copies of remote tables, for the readers that take a path."""

import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PosixPath
from urllib.parse import quote, urljoin

from framebank.errors import FramebankError
from framebank.pipeline.remote import objects, web
from framebank.pipeline.remote.clients import split
from framebank.pipeline.remote.urls import is_bucket_url, without_query, without_secrets


class _DownloadedPath(PosixPath):
    """A path that opens a copy, and is shown in messages as the URL of the original."""

    address: str | None = None

    def __fspath__(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return without_secrets(self.address) if self.address else super().__str__()


@contextmanager
def local_copy(url: str) -> Iterator[Path]:
    """Download a file, and yield a path to it that has its extension and prints as its URL."""
    suffixes = "".join(PosixPath(without_query(url)).suffixes[-2:])[-32:]  # two, for `.csv.gz`
    with tempfile.NamedTemporaryFile(prefix="framebank-", suffix=suffixes) as file:
        try:
            (objects.download if is_bucket_url(url) else web.download)(url, file)
        except OSError as error:
            raise FramebankError(f"{without_secrets(url)}: cannot be read: {error.strerror}") from error
        path = _DownloadedPath(file.name)
        path.address = url
        yield path


def url_in(manifest: Path, name: str) -> str | None:
    """Return the URL that a manifest's line stands for, or None if it names a local file."""
    if "://" in name:
        return name
    if not isinstance(manifest, _DownloadedPath) or manifest.address is None:
        return None
    name = name.replace("\\", "/")
    if not is_bucket_url(manifest.address):
        return urljoin(without_query(manifest.address), quote(name))
    bucket, key = split(manifest.address)
    return None if name[0] in "/~" else bucket + posixpath.normpath(posixpath.join("/", posixpath.dirname(key), name))
