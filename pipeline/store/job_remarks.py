"""What a job tells its user besides its counts: changed columns, and videos that were skipped, renamed or joined."""

from collections import Counter
from dataclasses import dataclass, field

from framebank.pipeline.store.feature import first_of
from framebank.spelling import option

MAX_LISTED = 1000


@dataclass
class CountedVideos:
    """A count of videos, and the ids of the first thousand."""

    count: int = 0
    ids: list[str] = field(default_factory=list)

    def add(self, *videos: str) -> None:
        self.count += len(videos)
        self.ids += videos[: MAX_LISTED - len(self.ids)]

    def merged(self, other: "CountedVideos") -> "CountedVideos":
        """Combine what two passes over the same videos have counted."""
        ids = list(dict.fromkeys(self.ids + other.ids))
        return CountedVideos(max(self.count, other.count, len(ids)), ids[:MAX_LISTED])


_CLAUSES = {
    "relabelled": "changed {cells} of {videos} ({ids})",
    "corrected": "kept the later corrections of {videos} ({ids}), which {restore} with {ids_option} undoes",
    "removed": "passed over {count} removed earlier ({ids}), which {restore} takes back",
    "restored": "restored {count} ({ids})",
    "copies": "{count} found at a second path ({ids}), which is taken once the stored file is gone",
    "repeats": "{count} with the same bytes as a video already stored under another id ({ids})",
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
    repeats: CountedVideos = field(default_factory=CountedVideos)
    joined: CountedVideos = field(default_factory=CountedVideos)
    renamed: CountedVideos = field(default_factory=CountedVideos)
    newer_rows: CountedVideos = field(default_factory=CountedVideos)
    other_shots: CountedVideos = field(default_factory=CountedVideos)
    old_shots: CountedVideos = field(default_factory=CountedVideos)

    def merged(self, other: "Remarks") -> "Remarks":
        """Combine the remarks of two passes over the same videos."""
        groups = {name: getattr(self, name).merged(getattr(other, name)) for name in _CLAUSES}
        return Remarks(dict(Counter(self.changed_columns) | Counter(other.changed_columns)), **groups)

    def summary(self) -> str:
        """Return the clauses for a summary line, each beginning with a semicolon."""
        names = first_of(self.changed_columns, len(self.changed_columns))
        cells, text = f"{counted(len(self.changed_columns), 'column')} ({names})", ""
        options = {"restore": option("restore"), "ids_option": option("ids")}
        for name, clause in _CLAUSES.items():
            if count := (group := getattr(self, name)).count:
                videos, ids = counted(count, "video"), first_of(group.ids, count)
                text += "; " + clause.format(count=f"{count:,}", videos=videos, ids=ids, cells=cells, **options)
        return text


def counted(count: int, noun: str) -> str:
    """Return a text such as `1 video` or `1,200 videos`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
