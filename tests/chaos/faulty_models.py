"""Scripted models that raise or hang when a trigger file appears. This module is also their loader."""

import asyncio
from pathlib import Path
from typing import Any

from livesub.app.service_container import ServiceContainer
from livesub.config.settings import Settings
from livesub.models.model_loader import ModelLoader
from tests.support.scripted import ScriptedDraftGenerator, ScriptedRecogniser, create_scripted_container

ROLES, RAISES, HANGS = ("recogniser", "translator"), "raises", "hangs"
FAULTS = [(role, kind) for role in ROLES for kind in (RAISES, HANGS)]


class FaultyModel(ScriptedRecogniser, ScriptedDraftGenerator):
    def __init__(self, directory: Path) -> None:
        ScriptedRecogniser.__init__(self)
        ScriptedDraftGenerator.__init__(self)
        self._directory, self._is_hung = directory, False

    async def transcribe_utterance(self, utterance: Any) -> Any:
        await self._apply_faults("recogniser")
        return await super().transcribe_utterance(utterance)

    async def generate_drafts(self, request: Any) -> Any:
        await self._apply_faults("translator")
        async for draft in super().generate_drafts(request):
            yield draft

    async def _apply_faults(self, role: str) -> None:
        if _consume_trigger(self._directory / f"{role}-{RAISES}"):
            raise RuntimeError("injected fault")
        self._is_hung |= _consume_trigger(self._directory / f"{role}-{HANGS}")
        if self._is_hung:
            await asyncio.Event().wait()


def _consume_trigger(path: Path) -> bool:
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    return True


async def trigger_fault(directory: Path, role: str, kind: str) -> None:
    """Return once a model has met the fault."""
    (path := directory / f"{role}-{kind}").touch()
    async with asyncio.timeout(30):
        while path.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def select_model(*_: object) -> list[type[FaultyModel]]:
    return [FaultyModel]


async def load_model(settings: Settings, _: object) -> FaultyModel:
    return FaultyModel(settings.output_dir)


def create_container(**settings: Any) -> ServiceContainer:
    container = create_scripted_container(model_timeout_s=1.5, **settings)
    container.recognisers, container.draft_generators = (ModelLoader(__name__, container.settings) for _ in ROLES)
    return container
