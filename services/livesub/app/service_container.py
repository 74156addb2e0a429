"""Wires the worker services and their models to a bus."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any, NoReturn

from livesub.aligner import service as aligner
from livesub.aligner.forced_aligner import ForcedAligner, NoAlignerError
from livesub.asr import service as asr
from livesub.asr.recogniser import Recogniser
from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.memory import MemoryBus
from livesub.bus.nats import credentials
from livesub.bus.nats.bus import NatsBus
from livesub.bus.sqlite.bus import SqliteBus
from livesub.bus.sqlite.directory import lock_state_directory
from livesub.config.settings import Settings
from livesub.errors import LivesubError
from livesub.models.model_loader import ModelLoader
from livesub.models.vad import VoiceActivityDetector, VoiceDetector
from livesub.models.watchdog import ModelWatchdog, NamedModel
from livesub.mt_engine import service as mt_engine
from livesub.policy import service as policy
from livesub.runtime.health import Problem
from livesub.runtime.tasks import TaskSet, run_concurrently, wait_for_first
from livesub.text.languages import AUTO, SOURCE

log = logging.getLogger(__name__)

WORKER_SERVICES = (subjects.ASR, subjects.ALIGNER, subjects.MT_ENGINE, subjects.POLICY)
ENGINE_POLL_INTERVAL_S = 0.2


@contextlib.asynccontextmanager
async def open_bus(settings: Settings, keeps_state: bool = False) -> AsyncIterator[Bus]:
    """Without NATS, `keeps_state` selects SQLite rather than memory."""
    bus: Bus
    with contextlib.ExitStack() as cleanup:
        if settings.nats:
            options = credentials.load_client_options(settings)
            bus = await NatsBus.connect(settings.nats, settings.nats_replicas, settings.failover_s, **options)
        elif keeps_state:
            directory = cleanup.enter_context(lock_state_directory(settings.state_dir, settings.port))
            log.info("sessions and their text are stored in %s", directory)
            bus = await SqliteBus.open_directory(directory, settings.failover_s)
        else:
            bus = MemoryBus()
        try:
            yield bus
        finally:
            await bus.close()


class ServiceContainer:
    """The asr, aligner, mt-engine and policy services with their models, which are loaded on first use."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._tasks = settings, TaskSet()
        self._watchdogs: list[ModelWatchdog[Any]] = []
        self.detector_factory: Callable[[], VoiceDetector] = VoiceActivityDetector
        self.recognisers: ModelLoader[Recogniser] = ModelLoader("livesub.asr.loading", settings)
        self.aligners: ModelLoader[ForcedAligner] = ModelLoader("livesub.aligner.loading", settings)
        self.draft_generators: ModelLoader[mt_engine.DraftGenerator] = ModelLoader(
            "livesub.mt_engine.loading", settings
        )

    async def register_services(self, bus: Bus, services: Collection[str] = WORKER_SERVICES) -> None:
        if subjects.ASR in services:
            await asr.register_service(bus, self._watch_models(subjects.ASR, self.recognisers), self.detector_factory)
        if subjects.ALIGNER in services:
            await aligner.register_service(bus, self._watch_models(subjects.ALIGNER, self.aligners))
        if subjects.MT_ENGINE in services:
            await mt_engine.register_service(
                bus, self._watch_models(subjects.MT_ENGINE, self.draft_generators), self._tasks
            )
        if subjects.POLICY in services:
            await policy.register_service(bus)
        elif "gateway" in services:
            await policy.register_log_ending(bus)

    def list_problems(self) -> list[Problem]:
        return [problem for watchdog in self._watchdogs for problem in watchdog.list_problems()]

    async def preload_models(self, services: Collection[str] = WORKER_SERVICES) -> None:
        """Load the models for the languages in the settings."""
        settings, sources = self.settings, [lang for lang in self.settings.source_langs if lang != AUTO]
        if subjects.ASR in services:
            needs_aligner = (await self.recognisers.get_model(settings.source, *settings.to)).needs_aligner
        else:  # The recogniser is in another process, so infer it from the settings.
            needs_aligner = bool(settings.aligner_model) or settings.device == "cuda"
        for source in sources if subjects.ALIGNER in services and needs_aligner else ():
            with contextlib.suppress(NoAlignerError):  # Reported when a session requests the aligner.
                await self.aligners.get_model(source)
        if subjects.MT_ENGINE in services:
            pairs = [(source, lang) for source in sources for lang in settings.to if lang not in (source, SOURCE)]
            await run_concurrently(*(self.draft_generators.get_model(*pair) for pair in pairs))

    async def wait_for_failure(self) -> NoReturn:
        """Raise when a background task or an engine's process dies, or a model keeps hanging. That needs a restart."""
        await wait_for_first(self._tasks.wait_for_failure(), self._poll_engines())

    async def close(self) -> None:
        await self._tasks.cancel_tasks()
        await self.recognisers.close()
        await self.aligners.close()
        await self.draft_generators.close()

    def _watch_models[T: NamedModel](self, stage: str, loader: ModelLoader[T]) -> ModelWatchdog[T]:
        self._watchdogs.append(watchdog := ModelWatchdog(stage, loader, self.settings.model_timeout_s))
        return watchdog

    async def _poll_engines(self) -> NoReturn:
        while True:
            for component in (*self.draft_generators.loaded_models, *self._watchdogs):
                if reason := getattr(component, "failure_reason", ""):
                    raise LivesubError(reason)
            await asyncio.sleep(ENGINE_POLL_INTERVAL_S)
