"""The id and the video of each row in another program's table or matrix."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from framebank.pipeline.exchange.array_names import LAST_RESORT_IDS, singular
from framebank.pipeline.exchange.row_times import RowTimes
from framebank.pipeline.formats.cell_values import text_in
from framebank.pipeline.formats.headings import ID, PATH, SHOT, VIDEO, column_positions, plain_heading
from framebank.pipeline.remote.urls import without_query
from framebank.pipeline.sources.shots import qualified_shot_id
from framebank.pipeline.sources.video_names import VIDEO_SUFFIXES

Key = tuple[Any, ...]
"""A row's cells in the columns that name it."""

COLUMNS = {"id": ID, "video": VIDEO, "path": PATH, "other": (*SHOT, *LAST_RESORT_IDS)}


def naming_columns(names: Sequence[str]) -> dict[str, str]:
    """Return the column that gives each row's `id`, `video` or `title`, and `path`, for those that there are."""
    positions = column_positions([name if singular(name) in names else singular(name) for name in names], COLUMNS)
    columns = {role: names[position] for role, position in positions.items()}
    if "id" in columns and "video" in columns:
        # Beside an id, only these name the video that the row is a part of; `video_name` is then a title.
        if plain_heading(singular(columns["id"])) == "videoid":
            del columns["video"]
        elif plain_heading(singular(columns["video"])) not in ("video", "videoid"):
            columns["title"] = columns.pop("video")
    last_resort = columns.pop("other", None)
    return columns or ({"id": last_resort} if last_resort else {})


def named(columns: dict[str, str], keys: Iterable[Key], times: RowTimes) -> dict[Key, tuple[str, str]]:
    """Return the id and the video for each key, whose cells are those of `columns`. Raise ValueError for a bad cell.

    A row is named as a manifest's line is: by its id, or else after its file. Where several ids have one video, they
    are its shots. So are the ids of one path, unless the rows have starts and are clips, as in a manifest.
    """
    counts = Counter(keys)
    rows = {key: _texts(columns, key) for key in counts}
    if times.are_moments and "id" in columns and counts.total() == len({row["id"] for row in rows.values()}):
        _drop_row_numbers(list(rows.values()))
    for row in rows.values():
        if not times.has_starts and "video" not in row and _is_video_file(row.get("path", "")):
            row["video"] = row["path"]
    ids_of_video = _distinct(rows.values(), "video", "id")
    # An export of shots that has lost its description may have just one for each video.
    has_shots = any(len(ids) > 1 for ids in ids_of_video.values()) or (
        columns.get("video") == "video" and not any(map(_is_video_file, ids_of_video))
    )
    if not has_shots:
        for role in ("video", "path"):
            for name, paths in _distinct(rows.values(), "id", role).items():
                if len(files := sorted(filter(_is_video_file, paths))) > 1:
                    raise ValueError(f"the id {name!r} is given to several files: {', '.join(files[:3])}")

    def video_of(row: dict[str, str]) -> tuple[str, bool]:
        """Return the cell that names the row's video, and whether it is a path."""
        if row.get("video") and (has_shots or not row.get("id")):
            return row["video"], _is_video_file(row["video"])
        return (row["id"], False) if row.get("id") else (row.get("path", ""), True)

    videos = {key: video_of(row) for key, row in rows.items()}
    ids_of_paths = _ids_of_paths({cell for cell, is_path in videos.values() if is_path})

    def id_and_video(name: str, cell: str, is_path: bool) -> tuple[str, str]:
        video = ids_of_paths[cell] if is_path else cell
        if name in ("", cell, video):
            return video, video
        return qualified_shot_id(video, name) if name.isdigit() else name, video

    return {key: id_and_video(row.get("id", ""), *videos[key]) for key, row in rows.items()}


def _drop_row_numbers(rows: list[dict[str, str]]) -> None:
    """Name rows by their video alone, if videos have several. Each row is a moment, so its id is no shot's."""
    for role in ("video", "path", "title"):
        # Two videos may share a title by chance.
        most = len(rows) // 2 if role == "title" else len(rows) - 1
        if all(row.get(role) for row in rows) and len({row[role] for row in rows}) <= most:
            for row in rows:
                row["id"], row["video"] = "", row[role] if role != "path" else ""
            return


def _distinct(rows: Iterable[dict[str, str]], by: str, role: str) -> dict[str, set[str]]:
    """Return the cells of one role that go with each cell of another."""
    cells = defaultdict(set)
    for row in rows:
        if row.get(by) and row.get(role):
            cells[row[by]].add(row[role])
    return cells


def _texts(columns: dict[str, str], key: Key) -> dict[str, str]:
    texts = {}
    for (role, heading), cell in zip(columns.items(), key, strict=True):
        try:
            texts[role] = text_in(cell)
        except ValueError as error:
            raise ValueError(f"a cell of {heading!r}{error}") from None
    return texts


def _is_video_file(name: str) -> bool:
    return _parts(name)[-1].lower().endswith(VIDEO_SUFFIXES)


def _parts(path: str) -> list[str]:
    path = without_query(path).partition("://")[2].rpartition("@")[2] if "://" in path else path
    return [part for part in re.split(r"[/\\]", path) if part.strip(".")] or [""]


def _ids_of_paths(paths: set[str]) -> dict[str, str]:
    """Name each file by its stem. Files that share one keep their folders, and if need be their extensions."""
    ids = {path: os.path.splitext(_parts(path)[-1])[0] for path in paths}
    for keeps_extension in (False, True):
        uses = Counter(ids.values())
        for path in [path for path in paths if uses[ids[path]] > 1]:
            whole = "/".join(_parts(path))
            ids[path] = whole if keeps_extension else os.path.splitext(whole)[0]
    uses = Counter(ids.values())
    if clashing := sorted("/".join(_parts(path)) for path in paths if uses[ids[path]] > 1):
        raise ValueError(f"several paths give the id {clashing[0]!r}; add a column `id`")
    return ids
