"""Turning the paths below one folder, archive or URL into those below another."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from urllib.parse import quote, unquote

from framebank.pipeline.remote.urls import is_web_url, without_query
from framebank.pipeline.sources.finding.video_names import ARCHIVE_SUFFIXES, has_suffix
from framebank.pipeline.sources.kinds import source_at

_DIGESTED_FIELD = re.compile(r"(.*=)?~[0-9a-f]{16}")


class Prefix:
    """A folder, file, archive or URL that a user has named."""

    path: str
    """As the store would keep it: absolute, without secrets, and with no slash at its end."""

    def __init__(self, location: str) -> None:
        self._given = location
        self.path = source_at(os.path.expanduser(location).removesuffix("::")).path.rstrip("/")
        self._is_web = is_web_url(self.path)
        self._beginnings = tuple(self.path + mark for mark in ("/", "::", *"?" * self._is_web))

    def __str__(self) -> str:
        return self.path or "/"

    def resolved(self) -> "Prefix":
        """Return the prefix without the symbolic links that lead to it."""
        return Prefix(os.path.realpath(self.path)) if os.path.isabs(self.path) else self

    def holds(self, path: str) -> bool:
        return path.startswith(self._beginnings) or path == self.path

    def moved(self, path: str, to: "Prefix") -> str:
        """Return where a path that this prefix holds lies below another. The result has the secrets of `to`."""
        name, mark, inner = path.removeprefix(self.path).partition("::")
        name, _, query = name.partition("?") if self._is_web else (name, "", "")
        base, _, new_query = to._given.partition("#")[0].partition("?") if to._is_web else (to.path, "", "")
        is_archive = has_suffix(to.path, ARCHIVE_SUFFIXES)
        if mark and not name and not is_archive and has_suffix(self.path, ARCHIVE_SUFFIXES):  # it was unpacked
            name, mark, inner = f"/{inner}", "", ""
        elif name and is_archive and not os.path.isdir(to.path):  # a folder was packed
            name, mark, inner = "", "::", name[1:] + mark + inner
        if self._is_web != to._is_web:
            name = unquote(name, errors="surrogateescape") if self._is_web else quote(name, errors="surrogateescape")
        if not to._is_web:
            return base + name + mark + inner
        # A secret that was stored as its digest is of no use at the new place.
        kept = [field for field in query.split("&") if not _DIGESTED_FIELD.fullmatch(field)] if name else []
        query = "&".join(filter(None, [*kept, new_query]))
        return base.rstrip("/") + name + (query and f"?{query}") + mark + inner


def common_prefixes(paths: Iterable[str]) -> Counter[str]:
    """Count paths by the deepest folder that those of one server, bucket or top folder share."""
    by_top: dict[str, list[str]] = {}
    for path in paths:
        folder = without_query(path.partition("::")[0]).rpartition("/")[0]
        by_top.setdefault("/".join(folder.split("/")[: 3 if "://" in path else 2]), []).append(f"{folder}/")
    shared = ((os.path.commonprefix(folders), len(folders)) for folders in by_top.values())  # noqa: RUF071
    return Counter({prefix.rpartition("/")[0] or "/": count for prefix, count in shared})
