"""The command that trains heads."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import framebank
from framebank.cli.checks import check_store
from framebank.cli.common import CaptionsOption, IdsOption, JsonOption, WhereOption, app, log, print_json, print_table

_KINDS = ("laff", "teachclip", "mgqp")


@app.command()
def train(
    kind: Annotated[str, Argument(metavar="|".join(_KINDS))],
    store: Annotated[list[str], Option(metavar="DIR", help="One for all annotations, or one for each.")],
    out: Annotated[Path, Option(metavar="DIR", help="The head. Run the command again to resume it.")],
    annotations: Annotated[list[Path] | None, Option(metavar="FILE", help="Captions or moments; repeat it.")] = None,
    captions: CaptionsOption = None,
    model: Annotated[list[str] | None, Option(metavar="NAME", help="Its features; laff takes all.")] = None,
    text: Annotated[list[str] | None, Option(metavar="NAME", help="laff's text encoders; the features' own.")] = None,
    validation: Annotated[Path | None, Option(metavar="FILE", help="Instead of videos that it holds out.")] = None,
    validation_store: Annotated[str | None, Option(metavar="DIR", help="If not the first store.")] = None,
    init: Annotated[Path | None, Option(metavar="DIR", help="A head to fine-tune.")] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="`published` is the paper's recipe.")] = None,
    variant: Annotated[str | None, Option(metavar="NAME", help="One of mgqp's ablations or baselines.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="At most this many.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The seed.")] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any setting.")] = None,
    device: Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another head in --out.")] = False,
    ids: IdsOption = None,
    where: WhereOption = None,
    json: JsonOption = False,
) -> None:
    """Train a head on cached features."""
    if kind not in _KINDS:
        raise framebank.UsageError(f"unknown head {kind!r}; choose {', '.join(_KINDS)}")
    check_store(store[0], *model or ())
    for other_store in (*store[1:], validation_store):
        check_store(other_store)
    settings: dict[str, Any] = {}
    for assignment in assignments or ():
        name, _, text_value = assignment.partition("=")
        if name in settings or {"epochs": epochs, "seed": seed, "variant": variant}.get(name) is not None:
            raise framebank.UsageError(f"the setting {name} is given twice, and takes one value")
        settings[name] = text_value
    report = framebank.train(
        kind,
        store,
        annotations,
        out,
        model=model,
        text=text,
        captions=captions,
        validation=validation,
        validation_store=validation_store,
        init=init,
        preset=preset,
        variant=variant,
        epochs=epochs,
        seed=seed,
        settings=settings,
        ids=ids,
        where=where,
        device=device,
        overwrite=overwrite,
    )
    log.info("%s holds the head as it was after epoch %d of %d", out, report["best_epoch"], report["epochs"])
    if json:
        print_json(report)
        return
    _print_rows(f"on {report['validation_videos']} validation videos", report["validation"])
    if "importance" in report:
        print()
        _print_rows("feature", report["importance"])


def _print_rows(heading: str, rows: dict[str, dict[str, float]]) -> None:
    """Print a table with a row for each name and a column for each measure."""
    columns = list(next(iter(rows.values())))
    print_table(
        [heading, *columns],
        ([name, *(f"{measures[column]:.4g}" for column in columns)] for name, measures in rows.items()),
    )
