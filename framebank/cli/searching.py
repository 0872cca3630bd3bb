"""Commands that search, and that measure a search."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import framebank
from framebank.cli.common import IdsOption, JsonOption, ModelOption, StoreOption, app, print_json, print_table

if TYPE_CHECKING:
    from framebank.index.exact import Hit

evaluate = typer.Typer(no_args_is_help=True, help="Measure search against annotations.", rich_markup_mode=None)
app.add_typer(evaluate, name="eval")

PoolOption = Annotated[
    str, Option(metavar="blend|mean|max", help="blend is 0.6 x the best row + 0.4 x the mean of its window.")
]


@app.command()
def search(
    text: Annotated[str, Argument(metavar="TEXT")],
    store: StoreOption,
    model: ModelOption = None,
    top: Annotated[int, Option(metavar="K", help="How many hits.")] = 10,
    pool: PoolOption = "blend",
    ids: IdsOption = None,
    json: JsonOption = False,
) -> None:
    """Find the videos or shots that match a text."""
    hits = framebank.search(text, store, model=model, top=top, pool=pool, ids=ids)
    print_json([hit.to_json() for hit in hits]) if json else print_hits(hits)


@evaluate.command()
def retrieval(
    store: StoreOption,
    annotations: Annotated[Path, Option(metavar="FILE", help="Captions with their video ids.")],
    model: ModelOption = None,
    pool: PoolOption = "blend",
    ids: IdsOption = None,
    json: JsonOption = False,
) -> None:
    """Rank the annotated videos for each caption."""
    metrics = framebank.evaluate_retrieval(store, annotations, model=model, pool=pool, ids=ids)
    print_json(metrics) if json else print_table(list(metrics), [list(metrics.values())])


def print_hits(hits: list[Hit]) -> None:
    shots = ["shot"] if any(hit.is_shot for hit in hits) else []
    print_table(
        ["score", "start", "end", "video", *shots],
        ([f"{h.score:.4f}", f"{h.start:.2f}", f"{h.end:.2f}", h.video, *[h.id] * len(shots)] for h in hits),
    )
