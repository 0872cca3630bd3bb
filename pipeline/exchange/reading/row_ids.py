"""The id and the video of each row in another program's table or matrix."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from framebank.pipeline.exchange.reading.array_names import LAST_RESORT_IDS, singular
from framebank.pipeline.exchange.reading.row_times import RowTimes
from framebank.pipeline.formats.headings import ID, PATH, SHOT, VIDEO, column_positions, plain_heading
from framebank.pipeline.formats.id_and_time_cells import texts_in
from framebank.pipeline.remote.urls import without_query
from framebank.pipeline.shots.tables import qualified_shot_id
from framebank.pipeline.sources.finding.video_names import VIDEO_SUFFIXES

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


def named(
    columns: dict[str, str], cells: Sequence[list[Any]], row_count: int, times: RowTimes
) -> tuple[list[str], list[str]]:
    """Return the ids and the videos of rows that have these `cells` in each of `columns`. A bad cell is a ValueError.

    The caller may leave out a row that repeats the one before it. `row_count` includes such rows.
    A row is named as a manifest's line is: by its id, or else after its file. Where several ids have one video, they
    are its shots. So are the ids of one path, unless the rows have starts and are clips, as in a manifest.
    """
    texts = {role: _texts(heading, column) for (role, heading), column in zip(columns.items(), cells, strict=True)}
    if texts.keys() == {"id"}:
        return texts["id"], texts["id"]
    if times.are_moments and "id" in texts and row_count == len(set(texts["id"])):
        texts |= _without_row_numbers(texts)
    ids, videos, paths = (texts.get(role, [""] * len(cells[0])) for role in ("id", "video", "path"))
    files = set(filter(_is_video_file, {*videos, *paths}))
    if not times.has_starts and "video" not in texts:
        videos = [path if path in files else "" for path in paths]
    parents = {video for video, name in zip(videos, ids, strict=True) if video and name}
    # An export of shots that has lost its description may have just one for each video.
    has_shots = (columns.get("video") == "video" and files.isdisjoint(parents)) or any(_with_several(videos, ids))
    for column in (videos, paths) if files and not has_shots else ():
        for name, several in _with_several(ids, [cell if cell in files else "" for cell in column]):
            raise ValueError(f"the id {name!r} is given to several files: {', '.join(several[:3])}")
    # The cell that names each row's video, and whether it is a path.
    givers = [
        (video, video in files) if video and (has_shots or not name) else (name or path, not name)
        for name, video, path in zip(ids, videos, paths, strict=True)
    ]
    ids_of_paths = _ids_of_paths({cell for cell, is_path in givers if is_path})
    videos = [ids_of_paths[cell] if is_path else cell for cell, is_path in givers]
    ids = [
        video if name in ("", cell, video) else qualified_shot_id(video, name) if name.isdigit() else name
        for name, video, (cell, _) in zip(ids, videos, givers, strict=True)
    ]
    return ids, videos


def _without_row_numbers(texts: dict[str, list[str]]) -> dict[str, list[str]]:
    """Name rows by their video alone, if videos have several. Each row is a moment, so its id is no shot's."""
    empty = [""] * len(texts["id"])
    for role in ("video", "path", "title"):
        # Two videos may share a title by chance.
        most = len(empty) // 2 if role == "title" else len(empty) - 1
        if role in texts and all(texts[role]) and len(set(texts[role])) <= most:
            return {"id": empty, "video": texts[role] if role != "path" else empty}
    return {}


def _with_several(keys: list[str], cells: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each key that stands beside several different cells, with those cells. Empty ones do not count."""
    first_cells: dict[str, str] = {}
    for key, cell in zip(keys, cells, strict=True):
        if key and cell and first_cells.setdefault(key, cell) != cell:
            yield key, sorted({other for its_key, other in zip(keys, cells, strict=True) if its_key == key} - {""})


def _texts(heading: str, cells: list[Any]) -> list[str]:
    try:
        return texts_in(cells)
    except ValueError as error:
        raise ValueError(f"a cell of {heading!r}{error}") from None


def _is_video_file(name: str) -> bool:
    return "." in name and _components(name)[-1].lower().endswith(VIDEO_SUFFIXES)


def _components(path: str) -> list[str]:
    path = without_query(path).partition("://")[2].rpartition("@")[2] if "://" in path else path
    return [component for component in path.replace("\\", "/").split("/") if component.strip(".")] or [""]


def _ids_of_paths(paths: set[str]) -> dict[str, str]:
    """Name each file by its stem. Files that share one keep their folders, and if need be their extensions."""
    ids = {path: os.path.splitext(_components(path)[-1])[0] for path in paths}
    for keeps_extension in (False, True):
        uses = Counter(ids.values())
        for path in [path for path in paths if uses[ids[path]] > 1]:
            whole = "/".join(_components(path))
            ids[path] = whole if keeps_extension else os.path.splitext(whole)[0]
    uses = Counter(ids.values())
    if clashing := sorted("/".join(_components(path)) for path in paths if uses[ids[path]] > 1):
        raise ValueError(f"several paths give the id {clashing[0]!r}; add a column `id`")
    return ids
