"""Detects a model call that does not return, and replaces the model."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol

from livesub.errors import LivesubError, UnavailableError
from livesub.models.model_loader import ModelLoader
from livesub.runtime import metrics
from livesub.runtime.health import Component, Problem, StallThreshold

log = logging.getLogger(__name__)

NON_LIVE_TIMEOUT_FACTOR = 15  # Nobody waits for a recording, whose call may queue behind many others.
SLOW_CALL_FACTOR, SLOW_CALL_DECAY = 10, 0.99
MAX_REPLACEMENTS = 2  # Without a successful call between them. A hung thread keeps its model's memory.


class NamedModel(Protocol):
    @property
    def name(self) -> str: ...


class ModelWatchdog[T: NamedModel]:
    """Times the calls to one service's models."""

    def __init__(self, stage: str, loader: ModelLoader[T], timeout_s: float) -> None:
        self._stage, self._loader, self._timeout_s = stage, loader, timeout_s
        self._replacement_counter = metrics.MODEL_REPLACEMENTS.labels(stage)
        self.get_model = loader.get_model
        self.failure_reason = ""  # If set, only a restart of the process can help.
        self._calls: dict[asyncio.Timeout, tuple[T, float]] = {}  # In progress, with start times, oldest first.
        self._stall_threshold, self._slowest_s, self._replacement_count = StallThreshold(), 0.0, 0

    def list_problems(self) -> Iterator[Problem]:
        _, started_at = next(iter(self._calls.values()), (None, 0))
        if started_at and time.monotonic() - started_at > self._stall_threshold.seconds:
            yield Problem(Component.MODEL, f"a model of the {self._stage} does not respond")

    async def run_call[R](self, model: T, call: Callable[[], Awaitable[R]], live: bool) -> R:
        """Raise `UnavailableError` if `model` is or gets replaced, so that the worker restarts with the new one."""
        if self.failure_reason:
            raise LivesubError(self.failure_reason)
        if not self._loader.is_current(model):
            raise UnavailableError(f"{model.name} was replaced")
        timeout_s = self._timeout_s * (1 if live else NON_LIVE_TIMEOUT_FACTOR) * 2**self._replacement_count
        timeout_s = max(timeout_s, SLOW_CALL_FACTOR * self._slowest_s)
        self._calls[timeout := asyncio.timeout(timeout_s)] = model, (started_at := time.monotonic())
        try:
            async with timeout:
                result = await call()
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"{model.name} did not respond in {time.monotonic() - started_at:.0f} s"
            await self._replace_model(model, message)
            raise UnavailableError(message) from None
        finally:
            del self._calls[timeout]
        self._stall_threshold.record_duration(duration_s := time.monotonic() - started_at)
        self._slowest_s, self._replacement_count = max(duration_s, SLOW_CALL_DECAY * self._slowest_s), 0
        return result

    async def _replace_model(self, model: T, message: str) -> None:
        if not self._loader.is_current(model):
            return
        if self._replacement_count == MAX_REPLACEMENTS:
            self.failure_reason = f"{message}, after it was replaced {MAX_REPLACEMENTS} times"
            return
        log.error("%s, and is loaded again", message)
        self._replacement_counter.inc()
        self._replacement_count += 1
        for timeout, (called_model, _) in self._calls.items():
            if called_model is model and not timeout.expired():
                timeout.reschedule(0)
        await self._loader.discard_model(model)
