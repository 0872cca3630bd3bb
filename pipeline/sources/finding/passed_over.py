"""The files in the source folders that are not taken for videos."""

import os
from collections import Counter
from dataclasses import dataclass, field

_LISTED_PER_EXTENSION = 1000
_LISTED_IN_ALL = 10_000
_EXTENSIONS_IN_SUMMARY = 12


@dataclass
class PassedOver:
    """Counts the files that a search for videos leaves out, for the report."""

    by_extension: Counter[str] = field(default_factory=Counter)
    paths: list[str] = field(default_factory=list)
    """The first thousand of each extension, so that thumbnails do not crowd out the rest."""

    def add(self, path: str, kind: str | None = None) -> None:
        """Count a file under its extension, or under `kind` where the extension is not the reason."""
        kind = kind or os.path.splitext(path)[1].lower() or "without extension"
        self.by_extension[kind] += 1
        if self.by_extension[kind] <= _LISTED_PER_EXTENSION and len(self.paths) < _LISTED_IN_ALL:
            self.paths.append(path)


def passed_over_summary(by_extension: dict[str, int]) -> str:
    """Return a clause to append to a message, such as `; passed over 3 files (2 .jpg, 1 .txt)`, or nothing."""
    total = sum(by_extension.values())
    commonest = Counter(by_extension).most_common(_EXTENSIONS_IN_SUMMARY)
    counts = [f"{count:,} {kind if kind.isprintable() else ascii(kind)}" for kind, count in commonest]
    if others := total - sum(count for _, count in commonest):
        counts.append(f"{others:,} others")
    return f"; passed over {total:,} file{'s' * (total > 1)} ({', '.join(counts)})" if total else ""
