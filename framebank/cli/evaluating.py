"""Commands that measure a search."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import framebank
from framebank.cli.common import (
    FusionOption,
    HeadsOption,
    IdsOption,
    JsonOption,
    ModelsOption,
    PoolOption,
    RerankOption,
    StoreOption,
    app,
    print_json,
    print_record,
    print_table,
)

evaluate = typer.Typer(no_args_is_help=True, help="Measure search against annotations.", rich_markup_mode=None)
app.add_typer(evaluate, name="eval")


@evaluate.command()
def retrieval(
    store: StoreOption,
    annotations: Annotated[Path, Option(metavar="FILE", help="Captions with their video ids.")],
    model: ModelsOption = None,
    head: HeadsOption = None,
    fusion: FusionOption = None,
    rerank: RerankOption = None,
    pool: PoolOption = "blend",
    ids: IdsOption = None,
    json: JsonOption = False,
) -> None:
    """Rank the annotated videos for each caption."""
    ranking = {"model": model, "head": head, "fusion": fusion, "rerank": rerank, "pool": pool}
    print_record(framebank.evaluate_retrieval(store, annotations, ids=ids, **ranking), json)


@evaluate.command()
def trec(
    qrels: Annotated[Path, Option(metavar="FILE", help="NIST's judgments.")],
    run: Annotated[Path, Option(metavar="FILE", help="A run, as text or XML.")],
    json: JsonOption = False,
) -> None:
    """Compute xinfAP as NIST's script does."""
    result = framebank.evaluate_trec(qrels, run)
    rows = [(topic, f"{value:.4f}") for topic, value in (result["topics"] | {"all": result["mean_infap"]}).items()]
    print_json(result) if json else print_table(["topic", "infAP"], rows)
