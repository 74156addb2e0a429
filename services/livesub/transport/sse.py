"""Server-sent events. Unlike FastAPI's implementation, this one disconnects a client that stops reading."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable
from typing import Any

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from livesub.runtime.tasks import wait_for_first

KEEP_ALIVE_INTERVAL_S = 15.0
WRITE_TIMEOUT_S = 30.0  # For a write to a subscriber over any protocol.


class WriteTimeoutError(Exception):
    """The client has stopped reading."""


async def write_with_timeout(write: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            await write
    except TimeoutError:
        raise WriteTimeoutError(f"write timeout: nothing was read for {WRITE_TIMEOUT_S:g} s") from None


async def wait_for_disconnect(receive: Receive) -> None:
    while not (await receive())["type"].endswith(".disconnect"):
        pass


def format_event(data: Any, id: int | None = None) -> str:
    """Format one event. JSON escapes every line break in `data`."""
    return (f"id: {id}\n" if id is not None else "") + f"data: {json.dumps(data, ensure_ascii=False)}\n\n"


class EventStream(Response):
    """If `eager` is false, the headers are sent with the first event, so an earlier error can set the HTTP status."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[str], status_code: int = 200, eager: bool = True) -> None:
        self.status_code, self.background = status_code, None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._events, self._eager = events, eager

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_started = False

        async def write_text(text: str, more_body: bool = True) -> None:
            nonlocal response_started
            if not response_started:
                response_started = True
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            body: Message = {"type": "http.response.body", "body": text.encode(), "more_body": more_body}
            await write_with_timeout(send(body))

        async def send_events() -> None:
            async with contextlib.aclosing(self._events):
                if self._eager:
                    await write_text(":\n\n")
                async for text in self._events:
                    await write_text(text)
            await write_text("", more_body=False)

        async def send_keep_alives() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_INTERVAL_S)
                await write_text(":\n\n")

        if scope["method"] == "HEAD":  # FastAPI routes it to the GET handler. Streaming would block the connection.
            await self._events.aclose()
            return await write_text("", more_body=False)
        with contextlib.suppress(WriteTimeoutError):  # uvicorn closes the connection of an incomplete response.
            await wait_for_first(send_events(), send_keep_alives(), wait_for_disconnect(receive))
