"""OpenAI's realtime translation WebSocket, with text output only."""

import base64
import contextlib
import time
import uuid
from typing import Annotated, Any, Literal

from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, Field, TypeAdapter

from livesub.errors import LivesubError, StateError, UsageError
from livesub.gateway.adapters.common import build_openai_session, receive_json
from livesub.gateway.adapters.resampling import Resampler
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.gateway.sessions.session_task import SessionHandle
from livesub.runtime.tasks import run_concurrently
from livesub.text.languages import SOURCE, parse_language
from livesub.transport import http_app

REALTIME_SAMPLE_RATE = 24_000
SESSION_LIFETIME_S = 7 * 24 * 3600  # Reported to clients that renew a session. The server ends none by its age.


class TranscriptionConfig(BaseModel):
    model: str


class InputConfig(BaseModel):
    transcription: TranscriptionConfig | None = None


class OutputConfig(BaseModel):
    language: str | None = None


class AudioConfig(BaseModel):
    input: InputConfig | None = None
    output: OutputConfig | None = None


class SessionUpdate(BaseModel):
    audio: AudioConfig | None = None


class ClientEvent(BaseModel):
    event_id: str | None = None


class UpdateEvent(ClientEvent):
    type: Literal["session.update"]
    session: SessionUpdate


class AppendEvent(ClientEvent):
    type: Literal["session.input_audio_buffer.append"]
    audio: str

    def decode_pcm(self) -> bytes:
        try:
            return base64.b64decode(self.audio, validate=True)
        except ValueError:
            raise UsageError("audio must be base64, of 24 kHz mono 16-bit PCM") from None


class CloseEvent(ClientEvent):
    type: Literal["session.close"]


type AnyEvent = Annotated[UpdateEvent | AppendEvent | CloseEvent, Field(discriminator="type")]
_EVENT_SCHEMA = TypeAdapter[AnyEvent](AnyEvent)


def create_router(manager: SessionManager) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/realtime/translations")
    async def translate_stream(socket: WebSocket) -> None:
        await RealtimeConnection(manager, socket).handle_connection()

    return router


class RealtimeConnection:
    """One WebSocket connection. Its session opens at the first audio event, when the languages are final."""

    def __init__(self, manager: SessionManager, socket: WebSocket) -> None:
        self._manager, self._socket = manager, socket
        self._session_id = f"sess_{uuid.uuid4().hex[:16]}"
        self._target_lang, self._expires_at = "", round(time.time()) + SESSION_LIFETIME_S
        self._transcription: TranscriptionConfig | None = None
        self._started = False

    async def handle_connection(self) -> None:
        async with http_app.accept_websocket(self._socket):
            try:
                await self._run_session()
            except LivesubError as error:
                await self._send_event("error", error=http_app.format_openai_error(error))
                raise
            await self._send_event("session.closed")
            await self._socket.close()

    async def _run_session(self) -> None:
        session = build_openai_session(self._manager.settings, self._socket.query_params)
        self._target_lang = session.target_langs[0]
        await self._send_event("session.created", session=self._describe_session())
        if (pcm := await self._receive_audio()) is None:
            return
        self._started, session.id = True, self._session_id
        session.target_langs[:] = [self._target_lang, SOURCE] if self._transcription else [self._target_lang]
        session.ClearField("glossary")  # It was loaded for the initial languages, which may have changed.
        async with self._manager.open_handle(session) as handle:
            await run_concurrently(self._forward_audio(handle, pcm), self._send_deltas(handle))

    async def _forward_audio(self, handle: SessionHandle, pcm: bytes | None) -> None:
        resampler = Resampler(REALTIME_SAMPLE_RATE)
        while pcm is not None:
            await handle.send_audio(resampler.push_pcm(pcm))
            pcm = await self._receive_audio()
        await handle.send_audio(resampler.flush_pcm())
        handle.end_input()

    async def _send_deltas(self, handle: SessionHandle) -> None:
        async with contextlib.aclosing(handle.follow_commits()) as commits:
            async for commit in commits:
                if commit.error:
                    raise LivesubError(commit.error)
                delta = {"delta": commit.text, "elapsed_ms": commit.audio_ms}
                if commit.text and commit.lang == SOURCE and self._transcription:
                    await self._send_event("session.input_transcript.delta", **delta)
                if commit.text and commit.lang == self._target_lang:
                    await self._send_event("session.output_transcript.delta", **delta)

    async def _receive_audio(self) -> bytes | None:
        """Handle events until one has audio, and return its PCM. Return None on `session.close`."""
        while True:
            event = None
            try:
                match event := await receive_json(self._socket, _EVENT_SCHEMA):
                    case AppendEvent():
                        return event.decode_pcm()
                    case CloseEvent():
                        return None
                    case UpdateEvent():
                        self._apply_audio_config(event.session.audio or AudioConfig())
                        await self._send_event("session.updated", session=self._describe_session())
            except UsageError as error:
                details = http_app.format_openai_error(error) | {"event_id": event and event.event_id}
                await self._send_event("error", error=details)

    def _apply_audio_config(self, audio: AudioConfig) -> None:
        target_lang, transcription = self._target_lang, self._transcription
        if audio.output and audio.output.language:
            target_lang = parse_language(audio.output.language)
        if audio.input and "transcription" in audio.input.model_fields_set:
            transcription = audio.input.transcription
        if self._started and (target_lang != self._target_lang or (transcription and not self._transcription)):
            raise StateError("set the language and transcription before sending audio")
        self._target_lang, self._transcription = target_lang, transcription

    def _describe_session(self) -> dict[str, Any]:
        input_config = InputConfig(transcription=self._transcription)
        audio = AudioConfig(input=input_config, output=OutputConfig(language=self._target_lang)).model_dump()
        model = self._socket.query_params.get("model", "livesub")
        fields = {"id": self._session_id, "type": "translation", "model": model}
        return fields | {"expires_at": self._expires_at, "audio": audio}

    async def _send_event(self, event_type: str, **fields: Any) -> None:
        await self._socket.send_json({"type": event_type, "event_id": f"event_{uuid.uuid4().hex}", **fields})
