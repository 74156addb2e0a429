"""The sessions API over HTTP, with one router per permission.

A route's `name`, by default its function's, determines its OpenAPI operation id and summary, so it is public.
"""

import asyncio
import contextlib
import functools
import tempfile
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request, Response, WebSocket, WebSocketDisconnect
from google.protobuf.json_format import MessageToDict
from starlette.status import WS_1000_NORMAL_CLOSURE

from livesub.config.plans import Name, Output, Plan
from livesub.errors import StateError, UsageError
from livesub.gateway.sessions.resumable_input import SenderLostError
from livesub.gateway.sessions.running_session import RunningSession
from livesub.gateway.sessions.session_context import SessionContext
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.gateway.sessions.status import Status
from livesub.messages.audio import BYTES_PER_MS
from livesub.outputs.hls.playlists import add_token_to_links
from livesub.runtime.tasks import TaskSet
from livesub.text.files import decode_text
from livesub.transport import http_app, sse
from livesub.transport.auth import Authorizer

SESSION_PATH = "/v1/sessions/{session_id}"
LANGUAGE_PATH = SESSION_PATH + "/languages/{lang}"
OUTPUT_PATH = SESSION_PATH + "/outputs/{name}"
ACK_INTERVAL_S = 0.5
_MEDIA_TYPES = {".m3u8": "application/vnd.apple.mpegurl", ".vtt": "text/vtt"}


def _describe_body(media_type: str) -> dict[str, Any]:
    return {"requestBody": {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}}


async def read_text_body(request: Request) -> str:
    return await asyncio.to_thread(decode_text, await request.body())


async def add_watch_token(authorizer: Authorizer, status: Status) -> Status:
    return status.model_copy(update={"watch_token": await authorizer.get_watch_token(status.id)})


def create_operate_router(manager: SessionManager, authorizer: Authorizer) -> APIRouter:
    router, controller = APIRouter(tags=["operate"]), manager.controller

    def include_token[**P](command: Callable[P, Awaitable[Status]]) -> Callable[P, Awaitable[Status]]:
        @functools.wraps(command)
        async def run_command(*args: P.args, **kwargs: P.kwargs) -> Status:
            return await add_watch_token(authorizer, await command(*args, **kwargs))

        return run_command

    @router.get("/v1/sessions", name="sessions", summary="List the sessions")
    async def list_sessions(after: str = "") -> list[Status]:
        """Return up to 1,000 sessions whose id is greater than `after`, ordered by id."""
        return [await add_watch_token(authorizer, status) for status in await controller.list_sessions(after)]

    router.get(SESSION_PATH, name="get", summary="Inspect a session")(include_token(controller.get_status))
    router.post(SESSION_PATH + "/end", name="end", summary="End a session")(include_token(controller.end_session))
    router.delete(SESSION_PATH, name="delete", status_code=204, summary="End a session and erase its text")(
        manager.delete_session
    )
    router.put(LANGUAGE_PATH)(include_token(controller.add_language))
    router.delete(LANGUAGE_PATH)(include_token(controller.remove_language))
    router.post(LANGUAGE_PATH + "/mute", name="mute")(include_token(controller.mute_language))
    router.post(LANGUAGE_PATH + "/unmute", name="unmute")(include_token(controller.unmute_language))
    router.post(LANGUAGE_PATH + "/clear", name="clear")(include_token(controller.clear_screen))

    @router.get("/v1/settings", name="defaults")
    async def get_defaults() -> dict[str, Any]:
        return manager.settings.model_dump(include={"source", "to", "latency"}, by_alias=True)

    @router.post("/v1/sessions", name="create", status_code=201)
    @include_token
    async def create_session(plan: Plan) -> Status:
        """Respond once the session's models are loaded."""
        return await controller.get_status(await manager.create_session(plan))

    @router.put(SESSION_PATH + "/glossary", openapi_extra=_describe_body("text/csv"))
    @include_token
    async def set_glossary(session_id: str, request: Request) -> Status:
        return await controller.set_glossary(session_id, await read_text_body(request))

    @router.put(SESSION_PATH + "/blocklist", openapi_extra=_describe_body("text/plain"))
    @include_token
    async def set_blocklist(session_id: str, request: Request) -> Status:
        return await controller.set_blocklist(session_id, await read_text_body(request))

    router.delete(SESSION_PATH + "/glossary")(include_token(controller.remove_glossary))
    router.delete(SESSION_PATH + "/blocklist")(include_token(controller.remove_blocklist))

    @router.put(OUTPUT_PATH)
    @include_token
    async def set_output(session_id: str, name: Name, output: Annotated[Output, Body()]) -> Status:
        return await controller.set_output(session_id, name, output)

    @router.delete(OUTPUT_PATH)
    @include_token
    async def remove_output(session_id: str, name: Name) -> Status:
        return await controller.set_output(session_id, name, None)

    @router.get(SESSION_PATH + "/drafts", name="drafts", response_class=sse.EventStream)
    async def stream_drafts(session_id: str) -> Response:
        """Stream each draft: the source word that each token attends to, and why the rest is not committed."""
        if not (context := await manager.get_context(session_id)).running.session.trace:
            raise StateError(f"session {session_id} was not created with trace")
        return sse.EventStream(_generate_draft_events(context))

    return router


async def _generate_draft_events(context: SessionContext) -> AsyncGenerator[str]:
    async with contextlib.aclosing(context.follow_verdicts()) as verdicts:
        async for lang, verdict in verdicts:
            yield sse.format_event({"lang": lang, **MessageToDict(verdict, True, preserving_proto_field_name=True)})


def create_send_router(manager: SessionManager) -> APIRouter:
    router = APIRouter(tags=["send"])

    @router.put(
        SESSION_PATH + "/media",
        name="upload",
        status_code=202,
        openapi_extra=_describe_body("application/octet-stream"),
    )
    async def upload_media(session_id: str, request: Request, realtime: bool = False) -> None:
        """Use a media file as the input of a session that has no feed."""
        await manager.get_context(session_id)
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile())
            async for chunk in request.stream():
                file.write(chunk)
            file.seek(0)
            cleanup.pop_all()
        await manager.attach_file(session_id, file, realtime)

    @router.websocket(SESSION_PATH + "/audio")
    async def receive_audio(session_id: str, socket: WebSocket, resume: bool = False) -> None:
        async def send_counts(**counts: int) -> None:
            with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # `forward_audio` detects the disconnection.
                await socket.send_json(counts)

        async def send_acks(running: RunningSession) -> None:
            """These also serve as heartbeats, as a ping would be queued behind the audio."""
            while True:
                await asyncio.sleep(ACK_INTERVAL_S)
                if not manager.bus.outage:
                    await send_counts(stored_bytes=running.input_log.end_ms * BYTES_PER_MS)

        async def forward_audio(running: RunningSession) -> None:
            async with TaskSet() as tasks:
                if resume:
                    await send_counts(received_bytes=running.received_bytes)
                    tasks.start_task(send_acks(running))
                while (message := await socket.receive())["type"] == "websocket.receive":
                    if (pcm := message.get("bytes")) is None:
                        raise UsageError("send audio in binary frames")
                    await running.send_audio(pcm)
            if resume and message["code"] != WS_1000_NORMAL_CLOSURE:
                raise SenderLostError

        async with http_app.accept_websocket(socket):
            await manager.attach_input(session_id, forward_audio, resume)
            await socket.close()

    return router


def create_watch_router(manager: SessionManager, authorizer: Authorizer) -> APIRouter:
    router = APIRouter(tags=["watch"])

    @router.get(OUTPUT_PATH + "/{file}", name="output_file", response_class=Response)
    async def get_output_file(session_id: str, name: str, file: str) -> Response:
        """Return an HLS output's master.m3u8, or a file that it references."""
        content = (await manager.get_context(session_id)).outputs.get_file(name, file)
        if file.endswith(".m3u8") and (token := await authorizer.get_watch_token(session_id)):
            content = add_token_to_links(content.decode(), token).encode()
        headers = {"Cache-Control": "no-cache"}
        return Response(content, headers=headers, media_type=_MEDIA_TYPES.get(PurePath(file).suffix))

    return router
