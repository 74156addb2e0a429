"""WhisperLiveKit's translation sidecar protocol, version 1: receives recognised words, returns their translation."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, Field, TypeAdapter

from livesub.errors import LivesubError, UsageError
from livesub.gateway.adapters.common import receive_json
from livesub.gateway.sessions.chunking import MAX_WORD_LENGTH
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.gateway.sessions.session_task import SessionHandle
from livesub.transport import http_app
from livesub.v1.messages_pb2 import Session, Word

MAX_UTTERANCE_WORDS = 400  # Each update repeats the whole utterance, so the server finalizes it at this length.
MAX_UPDATE_WORDS = 5000
CHUNK_MS = 5000  # The client's updates trigger drafts, so a long chunk avoids redundant ones.
_SENTENCE_PUNCTUATION = re.compile("[.!?。！？]")  # The client ends an utterance at a word that contains one.

type TimestampMs = Annotated[float, Field(lt=2**53, allow_inf_nan=False)] | None
type TimedWord = tuple[str, TimestampMs, TimestampMs]


class InitMessage(BaseModel):
    type: Literal["init"]
    protocol_version: Literal[1]
    source_lang: str | None = None
    target_lang: str
    accepted_target_prefix: str = ""


class UpdateMessage(BaseModel):
    type: Literal["update"]
    seq: int
    utterance_id: int
    words: list[TimedWord] = Field(max_length=MAX_UPDATE_WORDS)
    is_final: bool = False


_INIT_SCHEMA, _UPDATE_SCHEMA = TypeAdapter(InitMessage), TypeAdapter(UpdateMessage)


class UtteranceTracker:
    """Sends only the new words of each cumulative update to the session, and builds the cumulative reply."""

    def __init__(self, handle: SessionHandle, displayed_text: str) -> None:
        self._handle, self._displayed_text = handle, displayed_text
        self._utterance_id: int | None = None
        self._sent_word_count = self._end_ms = 0
        self._text = ""

    async def process_update(self, update: UpdateMessage) -> dict[str, Any]:
        if self._utterance_id not in (None, update.utterance_id):  # The client abandoned the previous utterance.
            await self._translate_words([], is_final=True)
            self._reset_utterance()
        self._utterance_id = update.utterance_id
        forced = not update.is_final and len(update.words) >= MAX_UTTERANCE_WORDS
        final = update.is_final or forced
        await self._translate_words(update.words[self._sent_word_count :], final)
        text, displayed = self._text.strip(), self._displayed_text
        if not final and not text.startswith(displayed):  # Text displayed before a reconnect must not change.
            text = displayed
        self._displayed_text, delta = text, text.removeprefix(displayed)
        if update.is_final and update.words and not _SENTENCE_PUNCTUATION.search(update.words[-1][0]):
            # At a silence, the client keeps the displayed text as one line and adds this reply as another.
            text = delta.lstrip()
        if final:
            self._reset_utterance()
        return {
            "type": "translation",
            "seq": update.seq,
            "utterance_id": update.utterance_id,
            "final": final,
            "forced_final": forced,
            "committed_text": text,
            "committed_delta": delta,
            "buffer_text": "",
            "covered_source_units": len(update.words),
        }

    async def _translate_words(self, words: list[TimedWord], is_final: bool) -> None:
        await self._handle.send_words(self._normalize_words(words), 0, is_final)
        self._sent_word_count += len(words)
        self._text += "".join(commit.text for commit in await self._handle.wait_for_commits())

    def _normalize_words(self, words: list[TimedWord]) -> Iterator[Word]:
        """Make timestamps monotonic and split long words, because the client retries a rejected update forever."""
        for text, start, end in words:
            start_ms = max(self._end_ms, round(start or 0))
            self._end_ms = max(start_ms, round(end or 0))
            for offset in range(0, len(text), MAX_WORD_LENGTH):
                yield Word(text=text[offset : offset + MAX_WORD_LENGTH], start_ms=start_ms, end_ms=self._end_ms)

    def _reset_utterance(self) -> None:
        self._utterance_id, self._sent_word_count, self._text, self._displayed_text = None, 0, "", ""


def create_router(manager: SessionManager) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/sidecar")
    async def handle_connection(socket: WebSocket) -> None:
        async with http_app.accept_websocket(socket):
            usage_error_code = "invalid_message"
            try:
                init = await receive_json(socket, _INIT_SCHEMA)
                usage_error_code = "unsupported_direction"
                async with manager.open_handle(_build_session(init)) as handle:
                    usage_error_code = "invalid_message"
                    await _process_updates(socket, handle, init)
            except LivesubError as error:
                code = usage_error_code if isinstance(error, UsageError) else "unavailable"
                await socket.send_json({"type": "error", "code": code, "message": str(error)})
                raise

    return router


def _build_session(init: InitMessage) -> Session:
    return Session(source_lang=init.source_lang, target_langs=[init.target_lang], timed_words=True, chunk_ms=CHUNK_MS)


async def _process_updates(socket: WebSocket, handle: SessionHandle, init: InitMessage) -> None:
    session, tracker = handle.session, UtteranceTracker(handle, init.accepted_target_prefix)
    direction = f"{session.source_lang}-{session.target_langs[0]}"
    metadata = {"direction": direction, "preset": session.latency, "model": "livesub"}
    await socket.send_json({"type": "init_ok", "protocol_version": 1, **metadata})
    while True:
        await socket.send_json(await tracker.process_update(await receive_json(socket, _UPDATE_SCHEMA)))
