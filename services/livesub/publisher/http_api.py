"""The publisher over HTTP: server-sent events, WebSocket and complete transcripts.

A route's `name` determines its OpenAPI operation id and summary, so it is public.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query, Response, WebSocket, WebSocketDisconnect, status
from pydantic import ConfigDict, Field

from livesub.config.plans import LayoutOptions
from livesub.errors import LivesubError
from livesub.publisher.service import Publisher, Subscription
from livesub.runtime.tasks import wait_for_first
from livesub.subtitles import formats, live
from livesub.transport import http_app, sse

MEDIA_TYPES = {
    "text": "text/plain",
    "jsonl": "application/jsonl",
    "srt": "application/x-subrip",
    "vtt": "text/vtt",
    "ttml": "application/ttml+xml",
}

FromSeq = Annotated[int, Query(ge=0, description="The first commit's seq; 0 for all retained commits.")]


class LayoutQuery(LayoutOptions):
    model_config = ConfigDict(extra="ignore")  # Other query parameters, such as the token.


class ScreenQuery(LayoutQuery):
    delay_s: float = Field(0, ge=0, le=120, description="How far the video is behind the feed.")


class TranscriptQuery(LayoutQuery):
    format: Literal["text", "jsonl", "srt", "vtt", "ttml"] = "text"
    allow_partial: bool = Field(False, description="If its start has expired, return the rest instead of 410.")


def create_router(publisher: Publisher) -> APIRouter:
    router = APIRouter(prefix="/v1/sessions/{session_id}/languages/{lang}", tags=["subscribers"])

    @router.get("/events", name="events", response_class=sse.EventStream)
    async def stream_commits(
        session_id: str, lang: str, from_seq: FromSeq = 0, last_event_id: Annotated[int | None, Header(ge=0)] = None
    ) -> Response:
        """Stream one event per commit. Past the end of the log, respond with 204, which stops an EventSource."""
        subscription = await publisher.get_subscription(session_id, lang)
        first_seq = from_seq if last_event_id is None else last_event_id + 1
        latest = subscription.latest_commit
        if latest.last and first_seq > latest.seq:
            return Response(status_code=status.HTTP_204_NO_CONTENT)
        return sse.EventStream(_generate_commit_events(subscription, first_seq), eager=latest.seq < max(first_seq, 1))

    @router.get("/screens", name="screens", response_class=sse.EventStream)
    async def stream_screens(session_id: str, lang: str, query: Annotated[ScreenQuery, Query()]) -> Response:
        """Stream the lines to display, at each change from now on. After the session's end, respond with 204."""
        subscription = await publisher.get_subscription(session_id, lang)
        if subscription.latest_commit.last:
            return Response(status_code=status.HTTP_204_NO_CONTENT)
        return sse.EventStream(_generate_screen_events(subscription, query))

    @router.get("/transcript", name="transcript", response_class=Response)
    async def get_transcript(session_id: str, lang: str, query: Annotated[TranscriptQuery, Query()]) -> Response:
        """Return the text committed so far."""
        subscription = await publisher.get_subscription(session_id, lang)
        text = await subscription.render_transcript(query.format, query, query.allow_partial)
        file_name = f"{session_id}.{subscription.lang}.{'txt' if query.format == 'text' else query.format}"
        headers = {"Content-Disposition": f'attachment; filename="{file_name}"', "X-Content-Type-Options": "nosniff"}
        return Response(text, headers=headers, media_type=f"{MEDIA_TYPES[query.format]}; charset=utf-8")

    @router.websocket("/ws")
    async def serve_websocket(socket: WebSocket, session_id: str, lang: str, from_seq: FromSeq = 0) -> None:
        subscription = await publisher.get_subscription(session_id, lang)
        await socket.accept()
        with suppress(WebSocketDisconnect, sse.WriteTimeoutError):
            await wait_for_first(_send_commits(socket, subscription, from_seq), sse.wait_for_disconnect(socket.receive))

    return router


async def _generate_commit_events(subscription: Subscription, from_seq: int) -> AsyncGenerator[str]:
    async with aclosing(subscription.follow_commits(from_seq)) as log:
        async for commit in log:
            yield sse.format_event(formats.get_commit_fields(commit), commit.seq)


async def _generate_screen_events(subscription: Subscription, query: ScreenQuery) -> AsyncGenerator[str]:
    async with (
        aclosing(subscription.follow_commits(subscription.latest_commit.seq + 1)) as log,
        aclosing(live.stream_screens(log, subscription.lang, query, round(query.delay_s * 1000))) as screens,
    ):
        async for lines in screens:
            yield sse.format_event({"lines": lines})


async def _send_commits(socket: WebSocket, subscription: Subscription, from_seq: int) -> None:
    try:
        async with aclosing(subscription.follow_commits(from_seq)) as log:
            async for commit in log:
                await sse.write_with_timeout(socket.send_json(formats.get_commit_fields(commit)))
    except LivesubError as error:
        await sse.write_with_timeout(http_app.close_with_error(socket, error))
    else:
        await sse.write_with_timeout(socket.close())
