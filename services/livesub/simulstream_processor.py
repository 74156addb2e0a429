"""A speech processor for simulstream's own server and inference command. Only they import this module."""

import asyncio
import atexit
import contextlib
import threading
from collections.abc import Coroutine
from types import SimpleNamespace
from typing import Any, ClassVar

from simulstream.server.speech_processors import IncrementalOutput, SpeechProcessor

from livesub.api import Livesub
from livesub.app.service_container import ServiceContainer
from livesub.config.settings import Settings
from livesub.gateway.adapters.simulstream_session import SimulstreamSession, convert_to_pcm, get_chunk_ms
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.messages.audio import Samples
from livesub.runtime.tasks import TaskSet, wait_for_first

_SIMULSTREAM_KEYS = {"type", "speech_chunk_size", "detokenizer_type", "latency_unit"}


def _load_settings(config: SimpleNamespace) -> Settings:
    values = {name: value for name, value in vars(config).items() if name not in _SIMULSTREAM_KEYS}
    if hasattr(config, "speech_chunk_size"):
        values["chunk_ms"] = round(config.speech_chunk_size * 1000)
    return Settings.load(**values)


class _ServiceThread:
    """Runs the services on an event loop in a daemon thread until the process exits."""

    def __init__(self, settings: Settings) -> None:
        self._loop, self._cleanup = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        threading.Thread(target=self._loop.run_forever, name="livesub", daemon=True).start()
        atexit.register(lambda: self.run_coroutine(self._cleanup.aclose()))
        self.manager = self.run_coroutine(self._start_services(settings))

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def run_unless_failed[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Like `run_coroutine`, but raise the failure of a background task or an engine process, now or earlier."""
        failures = (owner.wait_for_failure() for owner in self._task_owners)
        return self.run_coroutine(wait_for_first(*failures, coroutine))

    async def _start_services(self, settings: Settings) -> SessionManager:
        livesub = await self._cleanup.enter_async_context(Livesub(container := ServiceContainer(settings)))
        self._cleanup.push_async_callback((tasks := TaskSet()).cancel_tasks)
        self._task_owners = tasks, livesub.bus.tasks, container
        manager = SessionManager(livesub.bus, settings, tasks)
        if settings.to:  # Load the models with an empty session, so that the first chunk's time excludes that.
            await (session := SimulstreamSession(manager)).open_stream()
            await session.finish_stream()
        return manager


class LivesubProcessor(SpeechProcessor):  # type: ignore[misc]
    """The YAML file's other keys are livesub's settings. A pool of processors shares one set of models."""

    _services_by_config: ClassVar[dict[str, _ServiceThread]] = {}

    @classmethod
    def load_model(cls, config: SimpleNamespace) -> None:
        if repr(config) not in cls._services_by_config:
            cls._services_by_config[repr(config)] = _ServiceThread(_load_settings(config))

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__(config)
        self._services = self._services_by_config[repr(config)]
        self._session = SimulstreamSession(self._services.manager)
        self._chunk_s = get_chunk_ms(self._services.manager.settings) / 1000

    @property
    def speech_chunk_size(self) -> float:
        return self._chunk_s

    def set_source_language(self, language: str) -> None:
        self._session.set_languages(source=language)

    def set_target_language(self, language: str) -> None:
        self._session.set_languages(target=language)

    def process_chunk(self, waveform: Samples) -> IncrementalOutput:
        output = self._services.run_unless_failed(self._session.process_chunk(convert_to_pcm(waveform)))
        return IncrementalOutput(**vars(output))

    def end_of_stream(self) -> IncrementalOutput:
        return IncrementalOutput(**vars(self._services.run_unless_failed(self._session.finish_stream())))

    def tokens_to_string(self, tokens: list[str]) -> str:
        return "".join(tokens)

    def clear(self) -> None:
        self._services.run_coroutine(self._session.close_stream())
