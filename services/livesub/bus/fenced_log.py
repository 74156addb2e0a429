"""Fenced writes: each append names the position where the log must end, so a stale writer cannot write."""

import contextlib
from collections.abc import Awaitable, Callable

from google.protobuf.message import Message

from livesub.bus.base import Bus, Log
from livesub.errors import ConflictError


class FencedLog[M: Message]:
    """One writer's handle on `log`. `position` is where the writer expects the log to end; 0 means empty."""

    def __init__(self, bus: Bus, log: Log[M], position: int = 0) -> None:
        self._bus, self.log, self.position = bus, log, position

    async def append_message(self, message: M) -> None:
        """Append `message` at `position`. Raise `ConflictError` if the log no longer ends there."""
        self.position = await self._bus.append_message(self.log, message, after=self.position)

    async def compare_and_append(self, build_message: Callable[[M | None], Awaitable[M | None]]) -> M | None:
        """Append and return `build_message(last message or None)`, retrying if another writer appends first.

        This fences out the previous writer. If `build_message` returns None, nothing is appended.
        """
        while True:
            last = await self._bus.get_last_entry(self.log)
            if (message := await build_message(last.message if last else None)) is None:
                return None
            with contextlib.suppress(ConflictError):
                self.position = await self._bus.append_message(self.log, message, after=last.position if last else 0)
                return message
