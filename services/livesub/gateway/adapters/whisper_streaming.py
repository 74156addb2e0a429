"""whisper_streaming's TCP protocol: receives raw 16 kHz PCM, sends lines of `start_ms end_ms text`."""

import asyncio
import contextlib
import logging
import re
import socket
from collections.abc import AsyncIterator

from livesub.errors import LivesubError, UsageError
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.gateway.sessions.session_task import SessionHandle
from livesub.runtime.tasks import TaskSet, run_concurrently
from livesub.subtitles.formats import strip_control_characters
from livesub.v1.messages_pb2 import Session

log = logging.getLogger(__name__)

_READ_BYTES = 1 << 16
_HTTP_REQUEST_LINE = re.compile(rb"(GET|HEAD|POST|OPTIONS) /")  # Any web page can send a request to this port.


@contextlib.asynccontextmanager
async def run_tcp_server(manager: SessionManager, listener: socket.socket) -> AsyncIterator[None]:
    if not manager.settings.to:
        raise UsageError("--tcp-port needs a target language, because its clients cannot set one: add --to de")
    connections = TaskSet()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Detects dead peers.

    def accept_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = connections.start_task(_handle_connection(manager, reader, writer), isolated=True)
        task.add_done_callback(lambda _: writer.close())

    server = await asyncio.start_server(accept_connection, sock=listener)
    try:
        yield
    finally:
        server.close()
        await connections.cancel_tasks()


async def _handle_connection(
    manager: SessionManager, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    try:
        if not (pcm := await reader.read(_READ_BYTES)):  # A port check does not open a session.
            return
        if _HTTP_REQUEST_LINE.match(pcm):
            raise UsageError("the client sent HTTP, not audio")
        async with manager.open_handle(Session(target_langs=manager.settings.to[:1])) as handle:
            await run_concurrently(_forward_audio(handle, pcm, reader), _write_lines(handle, writer))
    except LivesubError as error:  # The protocol has no error message: clients display every line.
        log.warning("closed a TCP connection: %s", error)
    except OSError:
        log.debug("a TCP client disconnected")


async def _forward_audio(handle: SessionHandle, pcm: bytes, reader: asyncio.StreamReader) -> None:
    while pcm:
        await handle.send_audio(pcm)
        pcm = await reader.read(_READ_BYTES)
    handle.end_input()


async def _write_lines(handle: SessionHandle, writer: asyncio.StreamWriter) -> None:
    async with contextlib.aclosing(handle.follow_commits()) as commits:
        async for commit in commits:
            if commit.text:
                writer.write(f"{commit.start_ms} {commit.end_ms} {strip_control_characters(commit.text)}\n".encode())
                await writer.drain()
