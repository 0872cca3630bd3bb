"""Commands that help to clean a collection."""

from pathlib import Path
from typing import Annotated

from typer import Option

import framebank
from framebank.cli.checks import check_store
from framebank.cli.common import (
    IdsOption,
    JsonOption,
    ModelOption,
    RayOption,
    StoreOption,
    WhereOption,
    app,
    log,
    print_json,
    print_table,
)
from framebank.results import Duplicate


@app.command()
def duplicates(
    store: StoreOption,
    model: ModelOption = None,
    against: Annotated[str | None, Option(metavar="STORE", help="Find the copies that this store has.")] = None,
    keep: Annotated[Path | None, Option(metavar="FILE", help="Write the ids to keep, for --ids.")] = None,
    drop_shared: Annotated[
        bool, Option("--drop-shared", help="With --against, keep no video that has a pair, however short.")
    ] = False,
    ids: IdsOption = None,
    where: WhereOption = None,
    ray: RayOption = None,
    json: JsonOption = False,
) -> None:
    """Find pairs of videos that share a stretch, also where it is re-encoded, cropped or otherwise edited.

    Nothing is removed.
    """
    check_store(store, model)
    check_store(against)
    pairs = framebank.duplicates(
        store, model=model, against=against, keep=keep, drop_shared=drop_shared, ids=ids, where=where, ray=ray
    )
    if json:
        print_json(pairs)
    elif pairs:
        print_table(["score", "video", "seconds", "other", "seconds"], map(_cells, pairs))
    else:
        log.info("no videos share a stretch")


def _cells(pair: Duplicate) -> list[str | None]:
    span, other_span = _span(pair["start"], pair["end"]), _span(pair["other_start"], pair["other_end"])
    return [f"{pair['score']:.4f}", pair["video"], span, pair["other"], other_span]


def _span(start: float | None, end: float | None) -> str | None:
    return None if start is None else f"{start:.2f}-{end:.2f}"
