"""What a job tells its user besides its counts: changed columns, and videos that were skipped, renamed or joined."""

import itertools
import shlex
from collections import Counter
from dataclasses import dataclass, field, replace

from framebank.pipeline.store.feature import first_of
from framebank.spelling import option

MAX_LISTED = 1000
"""A saved report names this many videos of each kind."""


@dataclass
class CountedVideos:
    """A count of videos, and their ids."""

    count: int = 0
    ids: list[str] = field(default_factory=list)

    def add(self, *videos: str) -> None:
        self.count += len(videos)
        self.ids += videos

    def merged(self, other: "CountedVideos") -> "CountedVideos":
        """Combine what two passes over the same videos have counted."""
        ids = list(dict.fromkeys(self.ids + other.ids))
        return CountedVideos(max(self.count, other.count, len(ids)), ids)


_CLAUSES = {
    "relabelled": "changed {cells} of {videos} ({ids})",
    "corrected": "kept the later corrections of {videos} ({ids}), which {restore} with {ids_option} undoes",
    "removed": "passed over {count} removed earlier ({ids}), which {restore} takes back",
    "restored": "restored {count} ({ids})",
    "copies": "{count} found at a second path ({ids}), which is taken once the stored file is gone, or by `relocate`",
    "former": "{count} named by an earlier path ({ids}), and kept where `relocate` or {replace} put the file",
    "unread": "{count} whose file cannot be found or read ({ids}), and of which nothing had to be made",
    "without_file": "{count} imported, with no file to extract ({ids})",
    "repeats": "{count} with the same bytes as a video already stored under another id ({pairs}){advice}",
    "joined": "{count} taken to be the imported video with the same id ({ids})",
    "renamed": "{count} renamed, since an imported video had the same id ({ids})",
    "newer_rows": "kept the newer rows of {videos} ({ids})",
    "other_shots": "replaced the shots of {videos} ({ids})",
    "old_shots": "the table has the shots from before the file changed for {videos} ({ids})",
}


@dataclass
class Remarks:
    """The videos that a job's last line names, by the reason. docs/extracting.md explains each."""

    changed_columns: dict[str, int] = field(default_factory=dict)
    """For each column, in how many stored videos it changed."""
    relabelled: CountedVideos = field(default_factory=CountedVideos)
    corrected: CountedVideos = field(default_factory=CountedVideos)
    removed: CountedVideos = field(default_factory=CountedVideos)
    restored: CountedVideos = field(default_factory=CountedVideos)
    copies: CountedVideos = field(default_factory=CountedVideos)
    former: CountedVideos = field(default_factory=CountedVideos)
    unread: CountedVideos = field(default_factory=CountedVideos)
    without_file: CountedVideos = field(default_factory=CountedVideos)
    repeats: CountedVideos = field(default_factory=CountedVideos)
    same_as: dict[str, str] = field(default_factory=dict)
    """For each of `repeats`, the id under which its content was stored first."""
    repeated_folder: list[str] = field(default_factory=list)
    """If all new videos of a folder are `repeats` of those in another: that folder, and then the new one."""
    joined: CountedVideos = field(default_factory=CountedVideos)
    renamed: CountedVideos = field(default_factory=CountedVideos)
    newer_rows: CountedVideos = field(default_factory=CountedVideos)
    other_shots: CountedVideos = field(default_factory=CountedVideos)
    old_shots: CountedVideos = field(default_factory=CountedVideos)

    def merged(self, other: "Remarks") -> "Remarks":
        """Combine the remarks of two passes over the same videos."""
        groups = {name: getattr(self, name).merged(getattr(other, name)) for name in _CLAUSES}
        return replace(
            self, changed_columns=dict(Counter(self.changed_columns) | Counter(other.changed_columns)), **groups
        )

    def ids_by_reason(self) -> dict[str, list[str]]:
        return {name: sorted(set(getattr(self, name).ids)) for name in _CLAUSES}

    def shortened(self) -> "Remarks":
        """Return the remarks with only the first `MAX_LISTED` ids of each kind."""
        groups = {name: getattr(self, name) for name in _CLAUSES}
        groups = {name: replace(group, ids=group.ids[:MAX_LISTED]) for name, group in groups.items()}
        return replace(self, same_as=dict(itertools.islice(self.same_as.items(), MAX_LISTED)), **groups)

    def summary(self) -> str:
        """Return the clauses for a summary line, each beginning with a semicolon."""
        names = first_of(self.changed_columns, len(self.changed_columns))
        cells, text = f"{counted(len(self.changed_columns), 'column')} ({names})", ""
        words = {"restore": option("restore"), "ids_option": option("ids"), "replace": option("replace"), "advice": ""}
        words["pairs"] = first_of((f"{new} = {old}" for new, old in self.same_as.items()), len(self.same_as))
        if self.repeated_folder:
            command = f"framebank relocate {shlex.join(self.repeated_folder)}"
            words["advice"] = f". If that folder has moved, `remove` the new ids and run `{command}`"
        for name, clause in _CLAUSES.items():
            if count := (group := getattr(self, name)).count:
                videos, ids = counted(count, "video"), first_of(group.ids, count)
                text += "; " + clause.format(count=f"{count:,}", videos=videos, ids=ids, cells=cells, **words)
        return text


def counted(count: int, noun: str) -> str:
    """Return a text such as `1 video` or `1,200 videos`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
