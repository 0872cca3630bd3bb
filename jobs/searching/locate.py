"""The job that finds moments, and writes their clips and plot."""

from collections.abc import Sequence
from pathlib import Path

from framebank.errors import FramebankError
from framebank.index.moments.locating import Locator
from framebank.index.moments.query import MomentQuery
from framebank.index.scoring.hits import Hit
from framebank.index.search.keeping import library_of
from framebank.index.search.negation import warn_of_negations
from framebank.jobs.hits.moment_files import CLIP, CLIP_FOLDER, PLOT
from framebank.pipeline.filters.conditions import Where
from framebank.pipeline.outputs import check_distinct, check_output
from framebank.pipeline.store.backends.paths import StrPath
from framebank.pipeline.store.id_lists import Ids


def locate(
    text: str,
    store: StrPath,
    *,
    video: str | None = None,
    model: str | None = None,
    head: StrPath | None = None,
    then: str | Sequence[str] | None = None,
    within: float | None = None,
    top: int | None = None,
    min_score: float | None = None,
    ids: Ids | None = None,
    where: Where = None,
    plot: StrPath | None = None,
    clip: StrPath | None = None,
    clips: StrPath | None = None,
) -> list[Hit]:
    """Return the moments that match `text`, best first, from one video or from the whole store.

    The texts in `then` must follow in that order, each at most `within` seconds after the one before. Without `top`
    there are 5 hits, or all that reach `min_score`. `plot` is a picture to draw the best hit's video in, `clip` a
    video file to write that hit to, and `clips` a folder to write every hit to.
    """
    query = MomentQuery.of(text, then, top, min_score, within)
    with library_of(store) as library:
        check_distinct(plot, clip, clips)
        for out, kind in ((plot, PLOT), (clip, CLIP)):
            if out:
                check_output(out, kind, inputs=[ids], store=library.store)
        if clips:
            check_output(clips, CLIP_FOLDER)
        warn_of_negations(query.texts)
        locator = Locator(library, model, head)
        wanted = library.selected(ids, where, [locator.space.feature], may_be_empty=not (plot or clip))
        hits = library.with_metadata([locator.find(query, video, wanted)])[0]
        if not hits and (plot or clip):
            raise FramebankError(f"{plot or clip}: is not written, since nothing was found")
        if clip or clips:
            from framebank.jobs.hits.clips import write_clip_files

            write_clip_files(library.store, hits, clip, clips)
        if plot:
            from framebank.jobs.hits.plots import plot_moments

            plot_moments(Path(plot), query.texts, locator.space, [hit for hit in hits if hit.video == hits[0].video])
    return hits
