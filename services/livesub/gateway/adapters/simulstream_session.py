"""Per-client state for the three simulstream adapters, in which each call returns the text for the audio it sent."""

import contextlib
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from pydantic import BaseModel

from livesub.config.settings import Settings
from livesub.config.validation import convert_validation_error
from livesub.errors import StateError, UsageError
from livesub.gateway.sessions.session_factory import build_session
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.gateway.sessions.session_task import SessionHandle
from livesub.messages.audio import Samples
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Commit, Session


@dataclass
class IncrementalOutput:
    """simulstream's IncrementalOutput. A token keeps its leading space, and none is ever deleted."""

    new_tokens: list[str]
    new_string: str
    deleted_tokens: list[str] = field(default_factory=list)
    deleted_string: str = ""

    @classmethod
    def from_commits(cls, commits: list[Commit]) -> Self:
        text = "".join(commit.text for commit in commits)
        return cls(split_words(text), text)


def parse_json[M: BaseModel](schema: type[M], message: str | bytes) -> M:
    with convert_validation_error():
        return schema.model_validate_json(message)


def get_chunk_ms(settings: Settings) -> int:
    """Return the chunk duration. Clients request it before they set a language, so a placeholder language is used."""
    return build_session(settings.model_copy(update={"to": ["en"], "glossary": None}), Session()).chunk_ms


def convert_to_pcm(waveform: Samples) -> bytes:
    if not np.isfinite(waveform).all():
        raise UsageError("the waveform contains values that are not finite")
    return np.rint(np.clip(waveform, -1, 32767 / 32768) * 32768).astype("<i2").tobytes()


class SimulstreamSession:
    """One client's consecutive streams. Each stream opens a livesub session; the languages persist across streams."""

    def __init__(self, manager: SessionManager) -> None:
        self._manager, self._cleanup = manager, contextlib.AsyncExitStack()
        self._source, self._targets = manager.settings.source, manager.settings.to[:1]
        self.handle: SessionHandle | None = None

    def set_languages(self, source: str | None = None, target: str | None = None) -> None:
        targets = [target] if target else self._targets
        requested = Settings.validate_values({"from": source or self._source, "to": targets})
        if self.handle and (requested.source, requested.to) != (self._source, self._targets):
            raise StateError("a language cannot change in the middle of a stream: end the stream first")
        self._source, self._targets = requested.source, requested.to

    async def open_stream(self) -> SessionHandle:
        """Open the session if there is none, and wait until its models are loaded."""
        if not self.handle:
            session = Session(source_lang=self._source, target_langs=self._targets)
            self.handle = await self._cleanup.enter_async_context(self._manager.open_handle(session))
        return self.handle

    async def process_chunk(self, pcm: bytes) -> IncrementalOutput:
        handle = await self.open_stream()
        await handle.send_audio(pcm)
        return IncrementalOutput.from_commits(await handle.wait_for_commits())

    async def finish_stream(self) -> IncrementalOutput:
        try:
            return IncrementalOutput.from_commits(await self.handle.finish_session() if self.handle else [])
        finally:
            await self.close_stream()

    async def close_stream(self) -> None:
        self.handle = None
        await self._cleanup.aclose()
