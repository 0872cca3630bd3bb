"""The commands that measure a search, and that rerank and fuse its runs."""

from typing import TYPE_CHECKING, Annotated

import typer

import framebank
from framebank.cli.commands import app, command
from framebank.cli.output import JsonOption, log, print_json, print_table
from framebank.options.definition import Option

if TYPE_CHECKING:
    from framebank.options.training import (
        EvaluateMomentsOptions,
        EvaluateRetrievalOptions,
        EvaluateTrecOptions,
        FuseOptions,
        RerankOptions,
    )

_HEADING = "Evaluate"

_eval = typer.Typer(no_args_is_help=True, help="Measure search against annotations.", rich_markup_mode=None)
app.add_typer(_eval, name="eval", rich_help_panel=_HEADING)


@command("eval retrieval", parent=_eval)
def retrieval(options: "EvaluateRetrievalOptions", json: JsonOption = False) -> None:
    """Rank the annotated videos for each caption."""
    metrics = framebank.evaluate_retrieval(**options.keywords())
    if json:
        print_json(metrics)
    else:
        print_table(list(metrics), [list(metrics.values())])


@command("eval moments", parent=_eval)
def moments(options: "EvaluateMomentsOptions", json: JsonOption = False) -> None:
    """Find each sentence's moment in its video: Rank@n at IoU=m."""
    metrics = framebank.evaluate_moments(**options.keywords())
    if json:
        print_json(metrics)
    else:
        print_table(["measure", "value"], [(name, value) for name, value in metrics.items() if name != "repairs"])


@command("eval trec", parent=_eval)
def trec(options: "EvaluateTrecOptions", json: JsonOption = False) -> None:
    """Compute xinfAP as NIST's script does."""
    result = framebank.evaluate_trec(**options.keywords())
    rows = [(topic, f"{value:.4f}") for topic, value in (result["topics"] | {"all": result["mean_infap"]}).items()]
    if json:
        print_json(result)
    else:
        print_table(["topic", "infAP"], rows)


@command("rerank", _HEADING)
def rerank(options: "RerankOptions") -> None:
    """Rescore a run by each item's best frame: 0.6 x that + 0.4 x its first score."""
    result = framebank.rerank(**options.keywords())
    log.info("wrote %d topics to %s", len(result), options.out)


@command("fuse", _HEADING)
def fuse(
    options: "FuseOptions",
    weights: Annotated[str | None, Option("Of the models, heads and runs, in turn.", "W,W,...")] = None,
    json: JsonOption = False,
) -> None:
    """Merge features, heads and runs, with equal, given or learned weights."""
    try:
        parsed_weights = [float(weight) for weight in weights.split(",")] if weights else None
    except ValueError:
        raise framebank.UsageError(f"--weights takes numbers with commas between them, not {weights!r}") from None
    report = framebank.fuse(**options.keywords(weights=parsed_weights))
    for step, value in report.get("infap", {}).items():
        log.info("mean infAP on the topics that were learned from, %s: %.4f", step, value)
    rows = list(zip(report["members"], (f"{weight:.4f}" for weight in report["weights"]), strict=True))
    if "words" in report:
        rows.append(("(words)", f"{report['words']:.4f}"))
    if json:
        print_json(report)
    else:
        print_table(["member", "weight"], rows)
