"""simulstream's WebSocket protocol, and the scoring log that its server writes."""

import asyncio
import json
import os
import time
import uuid
from collections.abc import Awaitable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, Field

from livesub.errors import LivesubError, TooLargeError, convert_os_error
from livesub.gateway.adapters import simulstream_http
from livesub.gateway.adapters.common import MAX_MESSAGE_BYTES
from livesub.gateway.adapters.resampling import Resampler
from livesub.gateway.adapters.simulstream_session import IncrementalOutput, SimulstreamSession, get_chunk_ms, parse_json
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.messages.audio import BYTES_PER_MS, SAMPLE_RATE
from livesub.runtime.tasks import wait_for_first
from livesub.transport.http_app import accept_websocket
from livesub.transport.sse import WRITE_TIMEOUT_S

MAX_TEXT_CHARACTERS = 1 << 14
MAX_UNREAD_REPLIES = 100_000  # About one day of audio.

type Language = Annotated[str | None, Field(max_length=64)]


class RecordingMetadata(BaseModel, extra="allow"):
    wav_name: str | None = None


class ControlMessage(BaseModel):
    sample_rate: int | None = None
    source_lang: Language = None
    target_lang: Language = None
    metrics_metadata: RecordingMetadata | None = None
    end_of_stream: Any = None  # Only the presence of this key matters.


def create_router(manager: SessionManager) -> APIRouter:
    router = APIRouter()
    router.include_router(simulstream_http.create_router(manager))
    if path := manager.settings.simulstream_log:
        _append_to_log(path, "")  # Fail at startup if the path is not writable.

    @router.websocket("/simulstream")
    @router.websocket("/simulstream/")
    async def handle_connection(socket: WebSocket) -> None:
        async with accept_websocket(socket):
            await _SimulstreamConnection(manager, socket).run_until_closed()

    return router


def _append_to_log(path: Path, text: str) -> None:
    with (
        convert_os_error("cannot write the file named by simulstream_log"),
        open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        file.write(text)


class _SimulstreamConnection:
    """Applies backpressure to the audio, but queues replies: simulstream's client reads them only after sending."""

    def __init__(self, manager: SessionManager, socket: WebSocket) -> None:
        self._socket, self._session = socket, SimulstreamSession(manager)
        self._log_path = manager.settings.simulstream_log
        self._chunk_bytes = get_chunk_ms(manager.settings) * BYTES_PER_MS
        self._replies: asyncio.Queue[dict[str, Any] | LivesubError] = asyncio.Queue()
        self._resampler, self._pending_pcm, self._processed_bytes = Resampler(SAMPLE_RATE), bytearray(), 0
        self._log_id: str | None = None  # Set only for named recordings: the scorers reject other lines.

    async def run_until_closed(self) -> None:
        try:
            await wait_for_first(self._read_messages(), self._write_replies())
        finally:
            await self._session.close_stream()

    async def _write_replies(self) -> None:
        while not isinstance(reply := await self._replies.get(), LivesubError):
            await self._socket.send_json(reply)
        raise reply

    async def _read_messages(self) -> None:
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                if (pcm := message.get("bytes")) is None:
                    await self._handle_control_message(message["text"])
                elif len(pcm) > MAX_MESSAGE_BYTES:
                    raise TooLargeError(f"an audio message is over the limit of {MAX_MESSAGE_BYTES} bytes")
                else:
                    await self._process_audio(self._resampler.push_pcm(pcm))
        except LivesubError as error:
            self._replies.put_nowait(error)
            await asyncio.sleep(WRITE_TIMEOUT_S)  # Cancelled when `_write_replies` has drained the queue.

    async def _handle_control_message(self, text: str) -> None:
        if len(text) > MAX_TEXT_CHARACTERS:
            raise TooLargeError(f"a text message is over the limit of {MAX_TEXT_CHARACTERS} characters")
        control = parse_json(ControlMessage, text)
        if "end_of_stream" in control.model_fields_set:
            return await self._end_stream()
        self._session.set_languages(control.source_lang, control.target_lang)
        if control.sample_rate is not None and control.sample_rate != self._resampler.rate:
            await self._set_sample_rate(control.sample_rate)
        if (recording := control.metrics_metadata) and recording.wav_name:
            self._log_id = uuid.uuid4().hex
            self._log_metrics(metadata=recording.model_dump())

    async def _set_sample_rate(self, rate: int) -> None:
        await self._process_audio(self._resampler.flush_pcm())
        self._resampler = Resampler(rate)

    async def _process_audio(self, pcm: bytes) -> None:
        if pcm:
            await self._session.open_stream()  # Model loading must not count toward `computation_time`.
        self._pending_pcm += pcm
        while len(self._pending_pcm) >= self._chunk_bytes:
            await self._reply_with(self._session.process_chunk(self._pop_audio(self._chunk_bytes)))

    async def _end_stream(self) -> None:
        await self._set_sample_rate(SAMPLE_RATE)
        if handle := self._session.handle:
            await handle.send_audio(self._pop_audio(len(self._pending_pcm)))
        await self._reply_with(self._session.finish_stream())
        self._replies.put_nowait({"end_of_processing": True})
        self._processed_bytes, self._log_id = 0, None

    def _pop_audio(self, byte_count: int) -> bytes:
        pcm = bytes(self._pending_pcm[:byte_count])
        del self._pending_pcm[:byte_count]
        self._processed_bytes += byte_count
        return pcm

    async def _reply_with(self, step: Awaitable[IncrementalOutput]) -> None:
        start_s = time.perf_counter()
        output = await step
        self._replies.put_nowait({"new": output.new_string, "deleted": output.deleted_string})
        self._log_metrics(
            total_audio_processed=self._processed_bytes / BYTES_PER_MS / 1000,
            computation_time=time.perf_counter() - start_s,
            generated_tokens=output.new_tokens,
            deleted_tokens=output.deleted_tokens,
        )
        if self._replies.qsize() > MAX_UNREAD_REPLIES:
            raise TooLargeError(f"more than {MAX_UNREAD_REPLIES} replies are unread")

    def _log_metrics(self, **fields: Any) -> None:
        if self._log_path and self._log_id:
            _append_to_log(self._log_path, json.dumps({"id": self._log_id, **fields}) + "\n")
