"""The routes that give what is said and written in one video."""

from collections import Counter
from typing import Annotated, Literal, NamedTuple
from urllib.parse import quote

import pydantic
from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool

from framebank.arguments import TEXT_KINDS
from framebank.jobs.server.media import Media
from framebank.jobs.server.parameters import MAX_QUERY_CHARACTERS, Id, Kind
from framebank.jobs.server.responses import json_response
from framebank.pipeline.exchange.writing.transcript_files import lines_of
from framebank.pipeline.store.spec import folder_safe
from framebank.pipeline.store.transcripts import Transcript, in_language, tracks_of
from framebank.pipeline.subtitles.writing import formatted

_MEDIA_TYPES = {"vtt": "text/vtt", "srt": "application/x-subrip", "txt": "text/plain"}
_ID_CHARACTERS_IN_NAME = 50

TrackLabel = Annotated[
    str | None, Query(max_length=MAX_QUERY_CHARACTERS, description="As `/api/tracks` names it, such as `subtitles.en`.")
]
Language = Annotated[
    str | None, Query(max_length=MAX_QUERY_CHARACTERS, description="Only speech and subtitles in it, such as `en`.")
]


class Track(pydantic.BaseModel):
    """Lines of a video that a player would show together."""

    track: str
    kind: Kind
    languages: list[str]
    lines: int


class Line(pydantic.BaseModel):
    """Something that is said or written, with its times in seconds."""

    video: str
    kind: Kind
    start: float
    end: float
    text: str
    language: str | None = None
    track: str | None = None
    score: float | None = None


class _StoredTrack(NamedTuple):
    label: str
    transcript: Transcript

    def described(self) -> dict[str, object]:
        _, kind, records = self.transcript
        languages = [code for code, _ in Counter(record.language for record in records).most_common() if code]
        return {"track": self.label, "kind": kind, "languages": languages, "lines": len(records)}


def transcript_routes(media: Media) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["words"])

    def stored_tracks(
        video: str, kind: str | None = None, label: str | None = None, language: str | None = None
    ) -> list[_StoredTrack]:
        kinds = [k for k in TEXT_KINDS if kind in (None, k) and (label is None or label.partition(".")[0] == k)]
        transcripts = media.transcripts(video, kinds)
        if language:
            (transcripts,) = in_language([transcripts], language)
        found = [
            _StoredTrack(name, transcript._replace(records=records))
            for transcript in sorted(transcripts, key=lambda each: kinds.index(each.kind))
            for name, records in tracks_of(transcript).items()
            if label in (None, name)
        ]
        if label is not None and not found:
            raise HTTPException(404, f"{video!r} has no track {label!r}{f' of {kind}' if kind else ''}")
        return found

    @router.get("/tracks", response_model=list[Track])
    def tracks(video: Id) -> list[dict[str, object]]:
        """A video's speech, its subtitles in each language, and its text on screen, as far as it has any."""
        return [track.described() for track in stored_tracks(video)]

    files = {media_type: {"schema": {"type": "string"}} for media_type in _MEDIA_TYPES.values()}

    @router.get("/transcript", response_model=list[Line], responses={200: {"content": files}})
    async def transcript(
        video: Id,
        kind: Kind | None = None,
        track: TrackLabel = None,
        language: Language = None,
        format: Literal["json", "vtt", "srt", "txt"] = "json",
    ) -> Response:
        """A video's words in order of time. JSON has all tracks that fit, and another format the first of them."""
        found = await run_in_threadpool(stored_tracks, video, kind, track, language)
        if format == "json":
            return await json_response(await run_in_threadpool(lines_of, [each.transcript for each in found]))
        if not found:
            raise HTTPException(404, f"{video!r} has no words{f' of {kind}' if kind else ''}")
        name = quote(f"{folder_safe(video[-_ID_CHARACTERS_IN_NAME:])}.{found[0].label}.{format}")
        text = await run_in_threadpool(formatted, found[0].transcript.records, format)
        headers = {"content-disposition": f"attachment; filename*=utf-8''{name}"}
        return Response(text.encode(errors="replace"), 200, headers, f"{_MEDIA_TYPES[format]}; charset=utf-8")

    return router
