"""The base of the back ends that serve one process."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from livesub.bus.base import Bus, RawHandler
from livesub.errors import UnavailableError
from livesub.runtime.tracing import Headers


class LocalBus(Bus):
    """Calls handlers directly."""

    def __init__(self) -> None:
        super().__init__()
        self.holder = uuid.uuid4().hex[:16]
        self._handlers: dict[str, RawHandler] = {}

    async def close(self) -> None:
        self._handlers.clear()

    async def has_handler(self, name: str) -> bool:
        return name in self._handlers

    async def _register_raw_handler(self, name: str, handler: RawHandler) -> None:
        self._handlers[name] = handler

    async def _call_raw_handler(
        self, name: str, request: bytes, headers: Headers, affinity: str
    ) -> AsyncGenerator[bytes]:
        if not (handler := self._handlers.get(name)):
            raise UnavailableError(f"no {name} service is running")
        async with aclosing(handler(request, headers)) as replies:
            async for reply in replies:
                yield reply
