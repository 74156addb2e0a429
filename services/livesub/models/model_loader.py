"""Loads each model once and off the event loop, however many sessions request it concurrently."""

import asyncio
import contextlib
import importlib
import threading
from collections.abc import Callable, Coroutine, Hashable
from types import ModuleType
from typing import Any

from livesub.config.settings import Settings
from livesub.errors import LivesubError
from livesub.runtime.tasks import cancel_and_wait
from livesub.runtime.thread_executor import ThreadExecutor

# transformers imports lazily, and changes torch's default dtype while it loads. Neither is thread-safe.
MODEL_LOAD_LOCK = threading.RLock()
CLOSE_TIMEOUT_S = 5


def import_lazily(module_name: str) -> ModuleType:
    """Import a module that depends on torch. Deferring that import keeps argument errors fast."""
    with MODEL_LOAD_LOCK:
        return importlib.import_module(module_name)


async def run_in_background[T](function: Callable[[], T]) -> T:
    return await ThreadExecutor("loading", may_hang=True).run_job(function)


class AsyncCache[T]:
    """Caches one result per key. Failures are not cached, and a cancelled caller does not affect the others."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    async def get_or_create(self, key: Hashable, factory: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self._tasks.get(key)
        if not task or (task.done() and task.exception()):
            task = self._tasks[key] = asyncio.create_task(factory())
        return await asyncio.shield(task)

    def discard_result(self, result: T) -> None:
        tasks = self._tasks.items()
        self._tasks = {
            key: task for key, task in tasks if not task.done() or task.exception() or task.result() is not result
        }

    async def close(self) -> None:
        await cancel_and_wait(self._tasks.values())


class ModelLoader[T]:
    """Loads one service's models through the module `module_name`, which is imported on first use.

    The module defines `select_model(settings, *key)` and `async load_model(settings, *selection)`.
    """

    def __init__(self, module_name: str, settings: Settings) -> None:
        self._module_name, self._settings = module_name, settings
        self.loaded_models: list[T] = []
        self.wrap_model: Callable[[T], T] = lambda model: model  # Applied to each model as it loads.
        self._by_key, self._by_name = AsyncCache[T](), AsyncCache[T]()
        self._unwrapped: dict[int, T] = {}  # By the id of the model that `get_model` returns.

    async def get_model(self, *key: str) -> T:
        return await self._by_key.get_or_create(key, lambda: self._select_and_load(key))

    def is_current(self, model: T) -> bool:
        return id(model) in self._unwrapped

    async def discard_model(self, model: T) -> None:
        """Make the next `get_model` load it again."""
        self.loaded_models.remove(unwrapped := self._unwrapped.pop(id(model)))
        self._by_key.discard_result(model)
        self._by_name.discard_result(model)
        if close := getattr(unwrapped, "close", None):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(close(), CLOSE_TIMEOUT_S)

    async def close(self) -> None:
        await self._by_key.close()
        await self._by_name.close()
        for model in self.loaded_models:
            if close := getattr(model, "close", None):
                await close()

    async def _select_and_load(self, key: tuple[str, ...]) -> T:
        module = await run_in_background(lambda: import_lazily(self._module_name))
        entry, *arguments = await run_in_background(lambda: module.select_model(self._settings, *key))

        async def load_model() -> T:
            try:
                model: T = await module.load_model(self._settings, entry, *arguments)
            except (OSError, ValueError) as error:
                raise LivesubError(f"cannot load {entry.name}: {str(error).splitlines()[0]}") from error
            self.loaded_models.append(model)
            self._unwrapped[id(wrapped := self.wrap_model(model))] = model
            return wrapped

        return await self._by_name.get_or_create(entry.name, load_model)
