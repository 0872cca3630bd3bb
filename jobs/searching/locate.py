"""The job that finds moments, and writes their clips and plot."""

import functools
from pathlib import Path

from framebank.errors import FramebankError, UsageError
from framebank.index.moments.word_moments import word_moments
from framebank.index.scoring.hits import Hit
from framebank.index.search.keeping import library_of
from framebank.index.search.negation import is_found_by_words, warn_of_negations
from framebank.jobs.hits.moment_files import CLIP, CLIP_FOLDER, PLOT
from framebank.options.definition import takes
from framebank.options.searching import LocateOptions
from framebank.pipeline.outputs import check_distinct, check_output


@takes(LocateOptions)
def locate(options: LocateOptions) -> list[Hit]:
    """Return the moments that match `text`, best first, from one video or from the whole store.

    The texts in `then` must follow in that order, each at most `within` seconds after the one before. Without `top`
    there are 5 hits, or all that reach `min_score`. `plot` is a picture to draw the best hit's video in, `clip` a
    video file to write that hit to, and `clips` a folder to write every hit to. `said` and `written` are words that
    must be there at the same moment as `text`, or in its place.
    """
    if options.store is None:
        raise UsageError("locate: missing a required argument: 'store'")
    query, plot, clip, clips = options.query, options.plot, options.clip, options.clips
    with library_of(options.store) as library:
        check_distinct(plot, clip, clips)
        for out, kind in ((plot, PLOT), (clip, CLIP)):
            if out:
                check_output(out, kind, inputs=[options.ids], store=library.store)
        if clips:
            check_output(clips, CLIP_FOLDER)
        if query.texts or options.head:
            from framebank.index.moments.locating import Locator  # which imports torch

            locator = Locator(library, options.model, options.head)
            features, find, space = locator.features, locator.find, locator.space if locator.has_pictures else None
        else:
            ranker = library.word_ranker(query.asked, options.model)
            features, find, space = ranker.features, functools.partial(word_moments, ranker), None
        wanted = library.selected(options.ids, options.where, features, may_be_empty=not (plot or clip))
        hits = library.with_metadata([find(query, options.video, wanted)])[0]
        if query.asked or not is_found_by_words(hits):
            warn_of_negations(query.texts)
        if not hits and (plot or clip):
            raise FramebankError(f"{plot or clip}: is not written, since nothing was found")
        if clip or clips:
            from framebank.jobs.hits.clips import write_clip_files

            write_clip_files(library.store, hits, clip, clips)
        if plot:
            from framebank.jobs.hits.plots import plot_moments

            plot_moments(Path(plot), query, space, [hit for hit in hits if hit.video == hits[0].video])
    return hits
