"""The mt-engine service: loads a translator on demand for each language pair, and serves its drafts."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.errors import LivesubError
from livesub.models.watchdog import ModelWatchdog
from livesub.runtime import metrics
from livesub.runtime.tasks import TaskSet
from livesub.v1.messages_pb2 import Draft, DraftRequest, LanguagePair, Translator

log = logging.getLogger(__name__)

REPLICA_POLL_INTERVAL_S = 0.5


class DraftGenerator(Protocol):
    name: str
    heads: object

    def generate_drafts(self, request: DraftRequest) -> AsyncGenerator[Draft]: ...


async def register_service(bus: Bus, generators: ModelWatchdog[DraftGenerator], tasks: TaskSet) -> None:
    registered_calls: set[str] = set()

    async def register_pair(source_lang: str, target_lang: str) -> Translator:
        generator = await generators.get_model(source_lang, target_lang)

        async def handle_draft_request(request: DraftRequest) -> AsyncGenerator[Draft]:
            current = await generators.get_model(source_lang, target_lang)  # It may have been replaced.
            with metrics.WORK_SECONDS.labels(subjects.MT_ENGINE).time():
                async with aclosing(current.generate_drafts(request)) as drafts:
                    while draft := await generators.run_call(current, lambda: anext(drafts, None), request.live):
                        yield draft

        call_name = subjects.format_draft_call_name(generator.name, source_lang, target_lang)
        if call_name not in registered_calls:
            registered_calls.add(call_name)
            await bus.register_handler(call_name, DraftRequest, handle_draft_request)
        return Translator(model=generator.name, call=call_name, has_heads=bool(generator.heads))

    async def handle_pair_request(pair: LanguagePair) -> AsyncGenerator[Translator]:
        yield await register_pair(pair.source_lang, pair.target_lang)

    async def register_replica_pairs() -> None:
        """Register every pair that another replica serves, so that running sessions can use this replica too."""
        attempted_calls: set[str] = set()
        while True:
            for call_name in bus.list_served_names() - attempted_calls - registered_calls:
                attempted_calls.add(call_name)
                if pair := subjects.parse_language_pair(call_name):
                    try:
                        await register_pair(*pair)
                    except LivesubError as error:
                        log.warning("this replica cannot translate %s-%s: %s", *pair, error)
            await asyncio.sleep(REPLICA_POLL_INTERVAL_S)

    await bus.register_handler(subjects.MT_ENGINE, LanguagePair, handle_pair_request)
    if bus.is_distributed:
        tasks.start_task(register_replica_pairs())
