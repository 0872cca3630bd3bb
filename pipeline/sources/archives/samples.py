"""WebDataset's convention: members named `KEY.FIELD` are one sample. Many names have dots that mark no field."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from framebank.pipeline.sources.archives.contents import ArchiveContents

# `video` and `cam0.rgb` look like fields. What follows the dot in `aaa_60.0_210.0` or `Mr. Bean` does not.
_LOOKS_LIKE_A_FIELD = re.compile(r"[a-z_][a-z0-9_-]*(?:\.[a-z_][a-z0-9_-]*)*").fullmatch
_PLAIN_FIELDS = ("json", "txt", "cls")


class Samples:
    """The keys and metadata of an archive's videos, by their stems: their names without the extension.

    `warn` is called with the name of each sidecar that is not used, and the cause.
    """

    def __init__(self, contents: ArchiveContents, stems: Iterable[str], warn: Callable[[str, str], None]) -> None:
        self.used_sidecars: set[str] = set()
        self._contents, self._warn = contents, warn
        self._stems = set(stems)
        dotted = {stem: keys for stem in self._stems if (keys := _before_dots(stem))}
        self._stems_by_field = Counter(stem[len(keys[0]) + 1 :] for stem, keys in dotted.items())
        self._keys = {stem: key for stem, keys in dotted.items() if (key := self._sample_key(stem, keys))}
        self._stems_by_key = Counter(self._keys.values())
        self._sidecars: dict[str, list[str]] = defaultdict(list)
        video_keys = set(map(self.key_of, self._stems))
        for name in (*contents.sidecars, *contents.unread_sidecars):
            # `1.5.txt` describes `1.5.mp4` if that is there, and only otherwise `1.mp4`.
            for key in reversed(_before_dots(name)):
                self._sidecars[key].append(name)
                if key in video_keys:
                    break

    def key_of(self, stem: str) -> str:
        """Return the key of a video's sample if it is the sample's only video, and else its stem."""
        key = self._keys.get(stem)
        return key if key and self._stems_by_key[key] == 1 and key not in self._stems else stem

    def metadata_of(self, stem: str) -> dict[str, str] | None:
        """Return the columns of a video's sidecars. Those of `k.json` are shared by `k.left.mp4` and `k.right.mp4`."""
        key, video_key = self._keys.get(stem), self.key_of(stem)
        shared = self._columns_of(key, plain_sidecars(self._contents, key)) if key and key != video_key else {}
        return shared | (self.metadata_under(video_key) or {}) or None

    def metadata_under(self, key: str) -> dict[str, str] | None:
        """Return the columns of the sidecars whose names are the key, a dot and more. The shortest name wins."""
        return self._columns_of(key, sorted(self._sidecars.get(key, ()), key=len, reverse=True)) or None

    def _sample_key(self, stem: str, keys: list[str]) -> str | None:
        """Return the KEY of a stem `KEY.FIELD`. A sidecar for the key, or other stems with the field, show it."""
        stem_has_sidecar = bool(plain_sidecars(self._contents, stem))
        for key in keys:
            rest = stem[len(key) + 1 :]
            is_field = _LOOKS_LIKE_A_FIELD(rest) or not (stem_has_sidecar or key in self._stems or " " in rest)
            if is_field and plain_sidecars(self._contents, key):
                return key
        field = stem[len(keys[0]) + 1 :]
        is_common = self._stems_by_field[field] > 1 and _LOOKS_LIKE_A_FIELD(field)
        return keys[0] if is_common and not stem_has_sidecar else None

    def _columns_of(self, key: str, sidecars: list[str]) -> dict[str, str]:
        columns: dict[str, str] = {}
        for name in sidecars:
            self.used_sidecars.add(name)
            if name not in self._contents.sidecars:
                self._warn(name, self._contents.unread_sidecars.get(name, "it is hidden"))
                continue
            try:
                columns |= _columns(name[len(key) + 1 :].lower(), self._contents.sidecars[name])
            except (ValueError, RecursionError) as error:
                self._warn(name, f"it is not valid JSON ({error})")
        return columns


def plain_sidecars(contents: ArchiveContents, key: str) -> list[str]:
    """Return the members that are named with just the key and a sidecar's extension."""
    return [name for field in _PLAIN_FIELDS if (name := f"{key}.{field}") in contents.members]


def stem_of(name: str) -> str:
    return posixpath.splitext(name)[0]


def _before_dots(name: str) -> list[str]:
    """Return what comes before each dot of a member's base name, the shortest first. Leading dots do not count."""
    keys, at = [], len(name) - len(name[name.rfind("/") + 1 :].lstrip("."))
    while (at := name.find(".", at + 1)) >= 0:
        keys.append(name[:at])
    return keys


def _columns(field: str, text: str) -> dict[str, str]:
    """Give each value of a JSON object a column, and any other sidecar one column that is named after its field."""
    value = json.loads(text) if field.endswith("json") else text.strip()
    cells = value if isinstance(value, dict) else {field: value}
    return {_text(column): _text(cell) for column, cell in cells.items() if column}


def _text(value: object) -> str:
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    # JSON can spell half of a character, which UTF-8 cannot.
    return text.encode("utf-8", "replace").decode()
