"""Plots of how well a video matches a query over time."""

import textwrap
import warnings
from pathlib import Path

import numpy as np

from framebank.index.moments.query import MomentQuery
from framebank.index.scoring.hits import Hit
from framebank.index.search.spaces import Embedded, Space
from framebank.jobs.hits.moment_files import PLOT_MARK
from framebank.pipeline.outputs import published_output


def scores_over_time(space: Space, embedded: Embedded, video: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the start and end in seconds of each of a video's rows, and its score for one query."""
    timelines = space.timelines(embedded, [video])
    rows = timelines.rows_of(timelines.number_of(video))
    return rows.start, rows.end, timelines.scores[0]


def plot_moments(path: Path, query: MomentQuery, space: Space | None, hits: list[Hit]) -> None:
    """Draw one video's scores for each text above its ranked moments. All `hits` must be of that video.

    Where the video has no rows to score, the moments' own scores are drawn.
    """
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    row_axes, moment_axes = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    if space and hits[0].video in space.feature:
        for number, text in enumerate(query.texts, start=2 - query.has_first_text):
            start, end, scores = scores_over_time(space, space.encode([text]), hits[0].video)
            row_axes.plot((start + end) / 2, scores, marker="." * (len(start) < 100), label=f"part {number}")
        row_axes.set_ylabel("score of each row")
        limits = start[0], max(end[-1], *(hit.end for hit in hits))
        if number > 1:
            row_axes.legend()
    else:
        row_axes.stem([(hit.start + hit.end) / 2 for hit in hits], [hit.score for hit in hits], basefmt=" ")
        row_axes.set_ylabel("score of each moment")
        limits = 0, 1.05 * max(hit.end for hit in hits) or 1
    first = [*query.texts[: query.has_first_text], *([str(query.asked)] if query.asked else [])]
    parts = [", ".join(first), *query.texts[query.has_first_text :]]
    row_axes.axvspan(hits[0].start, hits[0].end, color="tab:orange", alpha=0.25)
    row_axes.set_title(textwrap.shorten(f"{hits[0].video}: {', then '.join(parts)}", 100), parse_math=False)
    labels = [f"{rank}: {hit.score:.2f}" for rank, hit in enumerate(hits[:10], start=1)]
    spans = np.array([(hit.start, hit.end) for hit in hits[:10]])
    moment_axes.barh(labels, spans[:, 1] - spans[:, 0], left=spans[:, 0], color="tab:orange")
    moment_axes.set(xlabel="seconds", ylabel="moment", xlim=limits)
    moment_axes.invert_yaxis()
    file_format = path.suffix.lower()[1:]
    with published_output(path) as temporary, warnings.catch_warnings():
        # The font may lack some of the query's characters, which spoils only the title.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(
            temporary, format=file_format, metadata={"Software" if file_format == "png" else "Creator": PLOT_MARK}
        )
