"""What requests can say, and its limits."""

import asyncio
import difflib
import io
import math
from collections import Counter
from typing import Annotated, Any, Literal

import pydantic
import torch
import torch.nn.functional as F
from fastapi import Depends, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool

from framebank.errors import UsageError
from framebank.index.scoring.checks import MAX_WORD_WEIGHT
from framebank.index.search import spaces
from framebank.index.search.asked_words import AskedWords
from framebank.index.words.query import MAX_CHARACTERS, WordQuery
from framebank.jobs.server.cards import PageQuery
from framebank.jobs.server.service import RankingChoice
from framebank.options.searching import THEN, WITHIN
from framebank.pipeline.decode.stills_by_pillow import read_image
from framebank.pipeline.queries.encoders import check_texts

MAX_QUERY_CHARACTERS = 1000
MAX_TOP = 1000
"""Lower than the limit of `search`, since one visitor's search holds up those of all others."""
MAX_BODY_BYTES = 10 << 20
MAX_TESTS = 16
UPLOADS_AT_ONCE = 2
_BODY_SECONDS = 30
_QUERY_IMAGE_SIDE_PIXELS = 1024

IMAGE_BODY = {"requestBody": {"content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}}
"""For the schema of a route whose query is the request's body."""

ShortText = Annotated[str, pydantic.Field(max_length=MAX_QUERY_CHARACTERS)]
Text = Annotated[str | None, Query(max_length=MAX_QUERY_CHARACTERS, description="What to look for.")]
Said = Annotated[
    str | None, Query(max_length=MAX_CHARACTERS, description='Words or "a phrase" in speech or subtitles.')
]
Written = Annotated[str | None, Query(max_length=MAX_CHARACTERS, description='Words or "a phrase" on screen.')]
WordWeight = Annotated[
    float | None, Query(ge=0, le=MAX_WORD_WEIGHT, description="The weight of videos' own words for `q`; 0 for none.")
]
Id = Annotated[str, Query(max_length=MAX_QUERY_CHARACTERS, description="A stored video's id.")]
Kind = Literal["speech", "subtitles", "screen"]
Then = Annotated[tuple[ShortText, ...], Query(description=THEN.help)]
Within = Annotated[float | None, Query(description=WITHIN.help)]
Where = Annotated[
    tuple[ShortText, ...], Query(max_length=MAX_TESTS, description="A test of metadata, as `year>=2020`; repeat it.")
]
Top = Annotated[int, Query(ge=1, le=MAX_TOP)]
Offset = Annotated[int, Query(ge=0, description="How many lines of the list to pass over.")]
Since = Annotated[
    str | None, Query(max_length=MAX_QUERY_CHARACTERS, description="Only what changed after a run, or from a time on.")
]
Seconds = Annotated[float, Query(ge=0, le=1e7, allow_inf_nan=False)]


async def refuse_slips(request: Request) -> None:
    """Refuse what FastAPI would drop in silence: a misspelt parameter, or several values where the route takes one.

    Other unknown parameters pass, since a program may add its own.
    """
    if not request.query_params:
        return
    operation = request.app.openapi()["paths"].get(request.scope["route"].path, {}).get(request.method.lower(), {})
    types = {known["name"]: known["schema"].get("type") for known in operation.get("parameters", ())}
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in types and (meant := difflib.get_close_matches(name.lower(), types, n=1, cutoff=0.7)):
            raise HTTPException(422, f"{name}: is no parameter; did you mean {meant[0]}?")
        if count > 1 and types.get(name) != "array":
            raise HTTPException(422, f"{name}: is given {count} times, and takes one value")


async def _ranking_choice(
    model: str | None = None,
    head: str | None = None,
    rerank: str | None = None,
    where: Where = (),
    said: Said = None,
    written: Written = None,
    words: WordWeight = None,
) -> RankingChoice:
    asked = AskedWords.of(said or None, written or None)
    for text in filter(None, asked):
        WordQuery.of(text)  # it refuses what cannot be searched for, before the request waits for its turn
    return RankingChoice(model or None, head or None, rerank or None, where, asked, words)


RankingParameters = Annotated[RankingChoice, Depends(_ranking_choice)]


async def _query(
    request: Request,
    choice: RankingParameters,
    q: Annotated[str | None, Query(max_length=MAX_QUERY_CHARACTERS, description="A text.")] = None,
    like: Annotated[str | None, Query(max_length=MAX_QUERY_CHARACTERS, description="Or a stored id.")] = None,
    time: Annotated[float | None, Query(allow_inf_nan=False, description="The moment of `like`.")] = None,
) -> spaces.Query | None:
    """Return a request's query: a text, a stored video or shot, the image that is its body, or None for only words."""
    if choice.asked and not (q or like or request.method == "POST"):
        return None
    if [q is not None, like is not None, request.method == "POST"].count(True) != 1:
        raise UsageError(
            "give one query: a text as q, a stored id as like, or an image as the body of a POST; or said or written"
        )
    if request.method == "POST":
        async with request.app.state.upload_slots:
            return await run_in_threadpool(_shrunk, await uploaded_image(request))
    check_texts([q or like or ""])
    return spaces.Like(like, time) if like else str(q)


QueryParameters = Annotated[Any, Depends(_query)]


async def _page_query(
    query: QueryParameters, choice: RankingParameters, then: Then = (), within: Within = None
) -> PageQuery:
    return PageQuery(query, choice, then, within)


PageParameters = Annotated[PageQuery, Depends(_page_query)]


async def uploaded_image(request: Request) -> torch.Tensor:
    """Decode a request's body. The caller holds one of the app's `upload_slots` for as long as it keeps the pixels."""
    return await run_in_threadpool(read_image, io.BytesIO(await read_body(request, "an image")), "the image")


async def read_body(request: Request, what: str) -> bytearray:
    """Read a request's body, refusing one that is too large or too slow."""
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"{what} may have at most {MAX_BODY_BYTES >> 20} MiB")
    except TimeoutError:
        raise HTTPException(408, f"{what} must arrive within {_BODY_SECONDS} s") from None
    return data


async def require_visitor(request: Request) -> None:
    """Drop a request that was given up while it waited, as a seek or a new search does with many."""
    if await request.is_disconnected():
        raise HTTPException(408, "the request was given up")


def _shrunk(pixels: torch.Tensor) -> torch.Tensor:
    """Shrink an image so that it can wait in the queue. It stays larger than any model's input."""
    scale = _QUERY_IMAGE_SIDE_PIXELS / math.sqrt(pixels[0].numel())
    size = [max(1, round(side * scale)) for side in pixels.shape[1:]]
    return F.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0] if scale < 1 else pixels
