"""Commands that index and search."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import framebank
from framebank.cli.checks import check_search, check_store
from framebank.cli.common import (
    FusionOption,
    HeadOption,
    HeadsOption,
    IdsOption,
    JsonOption,
    ModelOption,
    ModelsOption,
    PoolOption,
    RayOption,
    RerankOption,
    StoreOption,
    WhereOption,
    app,
    log,
    print_json,
    print_table,
)
from framebank.cli.results import checked_format, write_results, write_text

TopicsOption = Annotated[Path | None, Option("--topics", metavar="FILE", help="`NUMBER TEXT` a line, or a table.")]
TagOption = Annotated[str, Option(metavar="NAME", help="The run's name in a TREC file.")]


@app.command()
def index(
    store: StoreOption,
    model: ModelOption = None,
    head: HeadOption = None,
    over: Annotated[str | None, Option(metavar="auto|frames|shots|videos", help="Frames, if they fit.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Such as 4G; a quarter of what is free.")] = None,
    queries: Annotated[Path | None, Option(metavar="FILE", help="Topics or captions to tune it with.")] = None,
    pool: Annotated[str | None, Option(metavar="blend|mean|max", help="The rule that it serves.")] = None,
    rebuild: Annotated[bool, Option("--rebuild", help="Train it anew.")] = False,
    ray: Annotated[str | None, Option(metavar="ADDRESS|local", help="Build its parts as Ray tasks.")] = None,
    ids: IdsOption = None,
    where: WhereOption = None,
    json: JsonOption = False,
) -> None:
    """Build a FAISS index, or add the videos that it lacks. Search uses it unasked."""
    check_search(pool=pool)
    check_store(store, model)
    report = framebank.build_index(
        store,
        model=model,
        head=head,
        over=over,
        pool=pool,
        memory=memory,
        queries=queries,
        rebuild=rebuild,
        ray=ray,
        ids=ids,
        where=where,
    )
    if json:
        print_json(report)
        return
    columns = {
        key: value for key, value in report.items() if key in ("name", "over", "type", "vectors", "added_videos")
    }
    columns["MiB"] = f"{report['bytes'] / 2**20:.1f}"
    columns |= {f"recall@{effort['top']} ({kind})": effort["recall"] for kind, effort in report["efforts"].items()}
    print_table(list(columns), [list(columns.values())])


@app.command()
def search(
    store: StoreOption,
    text: Annotated[str | None, Argument(metavar="[TEXT]")] = None,
    image: Annotated[Path | None, Option(metavar="FILE", help="Search by an image.")] = None,
    like: Annotated[str | None, Option(metavar="ID", help="Search by a stored video or shot.")] = None,
    topics: TopicsOption = None,
    model: ModelsOption = None,
    head: HeadsOption = None,
    fusion: FusionOption = None,
    rerank: RerankOption = None,
    match: Annotated[str | None, Option(metavar="MODEL", help="Rescore the top 32 by its matching head.")] = None,
    top: Annotated[int | None, Option(metavar="K", help="How many hits: 10, or 1,000 a topic.")] = None,
    pool: PoolOption = "blend",
    exact: Annotated[bool, Option("--exact", help="Use no index.")] = False,
    ids: IdsOption = None,
    where: WhereOption = None,
    ray: RayOption = None,
    json: JsonOption = False,
    format: Annotated[str | None, Option(metavar="json|csv|trec|xml", help="Instead of a table.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write here, in the format of its suffix.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page of thumbnails.")] = None,
    tag: TagOption = "framebank",
) -> None:
    """Find the videos or shots that match a text, an image, a stored video, or each topic of a file.

    Each gets one hit. For every place in a video where something happens, use `locate`.
    """
    from framebank.jobs.hits.hit_files import HIT_FILES
    from framebank.pipeline.outputs import check_distinct, check_output

    inputs = [image, topics, fusion, ids]
    check_distinct(out, html)
    format = checked_format(HIT_FILES, format, json, out, inputs)
    start_seconds = time.monotonic()
    options: dict[str, Any] = {
        "model": model,
        "head": head,
        "fusion": fusion,
        "rerank": rerank,
        "match": match,
        "pool": pool,
        "exact": exact,
        "ids": ids,
        "where": where,
        "ray": ray,
    }
    if top is not None:
        options["top"] = top
    if sum(given is not None for given in (text, image, like, topics)) != 1:
        raise framebank.UsageError("give one of a text, --image, --like and --topics")
    check_store(store, *model or (), rerank)
    if html:
        from framebank.jobs.server.sheet import SHEET

        check_output(html, SHEET, inputs=inputs)
    results = (
        framebank.search_topics(topics, store, **options)
        if topics
        else framebank.search(text, store, image=image, like=like, **options)
    )
    write_results(results, format, out, tag, time.monotonic() - start_seconds)
    if html:
        hits_by_heading = {str(text or image or like): results} if isinstance(results, list) else results
        framebank.write_html(hits_by_heading, store, html)
        log.info("wrote %s", html)


@app.command()
def embed(
    texts_or_images: Annotated[list[str], Argument(metavar="TEXTS_OR_IMAGES...")],
    store: StoreOption,
    out: Annotated[str, Option(metavar="FILE.npy", help="A float32 matrix, with a row of length 1 for each.")],
    model: ModelOption = None,
    kind: Annotated[str | None, Option(metavar="text|image", help="What all of the arguments are.")] = None,
) -> None:
    """Turn texts and images into vectors that can be compared with a feature's rows.

    An argument that ends like an image's name, such as .jpg or .png, is a file. Any other is a text.
    """
    check_store(store, model)
    vectors = framebank.embed(texts_or_images, store, model=model, kind=kind, out=out)
    log.info("wrote a matrix of %d x %d to %s", *vectors.shape, out)


@app.command()
def locate(
    text: Annotated[str, Argument(metavar="TEXT")],
    store: StoreOption,
    video: Annotated[str | None, Option(metavar="ID", help="Only this video.")] = None,
    then: Annotated[list[str] | None, Option(metavar="TEXT", help="What must follow; repeat it.")] = None,
    within: Annotated[float | None, Option(metavar="S", help="The most seconds between two parts.")] = None,
    model: ModelOption = None,
    head: HeadOption = None,
    top: Annotated[int | None, Option(metavar="K", help="How many hits: 5, or all that reach --min-score.")] = None,
    min_score: Annotated[float | None, Option(metavar="X", help="The lowest score; try 0.11 with CLIP.")] = None,
    ids: IdsOption = None,
    where: WhereOption = None,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the score over time.")] = None,
    clip: Annotated[Path | None, Option(metavar="FILE.mp4", help="Write the best hit as a video.")] = None,
    clips: Annotated[Path | None, Option(metavar="DIR", help="Write every hit as a video.")] = None,
    json: JsonOption = False,
    format: Annotated[str | None, Option(metavar="json|csv|otio|edl", help="Instead of a table.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write here, in the format of its suffix.")] = None,
) -> None:
    """Find every moment that matches a text, or several texts in order."""
    from framebank.index.moments.query import MomentQuery
    from framebank.jobs.hits.moment_files import MOMENT_FILES
    from framebank.pipeline.outputs import check_distinct

    check_distinct(out, plot, clip, clips)
    format = checked_format(MOMENT_FILES, format, json, out, [ids])
    MomentQuery.of(text, then, top, min_score, within)
    check_store(store, model)
    hits = framebank.locate(
        text,
        store,
        video=video,
        model=model,
        head=head,
        then=then,
        within=within,
        top=top,
        min_score=min_score,
        ids=ids,
        where=where,
        plot=plot,
        clip=clip,
        clips=clips,
    )
    if clips:
        log.info("wrote %d clips to %s", len(hits), clips)
    if format in ("otio", "edl"):
        write_text(framebank.edit_list(hits, store, format), out)
    else:
        write_results(hits, format, out, "", 0)


@app.command()
def rerank(
    run: Annotated[Path, Argument(metavar="RUN", help="A TREC run, as text or XML.")],
    store: StoreOption,
    topics: Annotated[Path, Option(metavar="FILE", help="The run's topics.")],
    out: Annotated[Path, Option(metavar="FILE", help="The new run; XML if it ends in .xml.")],
    model: ModelOption = None,
    depth: Annotated[int, Option(metavar="N", help="How many items of each topic to rescore.")] = 5000,
    top: Annotated[int | None, Option(metavar="K", help="How many to keep.")] = None,
    ids: IdsOption = None,
    where: WhereOption = None,
    tag: TagOption = "framebank",
) -> None:
    """Rescore a run by each item's best frame: 0.6 x that + 0.4 x its first score."""
    check_store(store, model)
    result = framebank.rerank(
        run, store, out, topics=topics, model=model, depth=depth, top=top, ids=ids, where=where, tag=tag
    )
    log.info("wrote %d topics to %s", len(result), out)


@app.command()
def fuse(
    out: Annotated[Path, Option(metavar="FILE", help="A fusion for `search` (.json), or the fused run.")],
    store: Annotated[str | None, Option(metavar="DIR", help="The store.")] = None,
    model: ModelsOption = None,
    head: HeadsOption = None,
    run: Annotated[list[Path] | None, Option(metavar="FILE", help="A run from elsewhere; repeat it.")] = None,
    weights: Annotated[str | None, Option(metavar="W,W,...", help="Of the models, heads and runs, in turn.")] = None,
    topics: TopicsOption = None,
    qrels: Annotated[Path | None, Option(metavar="FILE", help="Learn the weights from these judgments.")] = None,
    top: Annotated[int, Option(metavar="K", help="Items a topic, in a run.")] = 5000,
    ids: IdsOption = None,
    where: WhereOption = None,
    tag: TagOption = "framebank",
    json: JsonOption = False,
) -> None:
    """Merge features, heads and runs, with equal, given or learned weights."""
    try:
        parsed_weights = [float(weight) for weight in weights.split(",")] if weights else None
    except ValueError:
        raise framebank.UsageError(f"--weights takes numbers with commas between them, not {weights!r}") from None
    check_search(top=top)
    check_store(store if model or head else None, *model or ())
    report = framebank.fuse(
        out,
        store=store,
        model=model,
        head=head,
        run=run,
        weights=parsed_weights,
        topics=topics,
        qrels=qrels,
        top=top,
        ids=ids,
        where=where,
        tag=tag,
    )
    for step, value in report.get("infap", {}).items():
        log.info("mean infAP on the topics that were learned from, %s: %.4f", step, value)
    rows = zip(report["members"], (f"{weight:.4f}" for weight in report["weights"]), strict=True)
    if json:
        print_json(report)
    else:
        print_table(["member", "weight"], rows)
