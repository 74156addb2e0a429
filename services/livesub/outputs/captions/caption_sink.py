"""The base class of caption destinations."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import ClassVar

import httpx2

from livesub.config.plans import CaptionOutput
from livesub.errors import UsageError
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Commit


@dataclass(frozen=True, eq=False)
class Caption:
    text: str
    due_at: float = field(default_factory=time.monotonic)
    next_seq: int = 0  # The `seq` of the following commit, if the sink appends captions to each other.

    @cached_property
    def due_at_utc(self) -> datetime:
        return datetime.now(UTC) + timedelta(seconds=self.due_at - time.monotonic())


class CaptionSink(ABC):
    """A retryable failure raises UnavailableError, with no URL in its message or in a chained exception."""

    name: ClassVar[str]
    schemes: ClassVar[tuple[str, str]]
    caption_ttl_s: ClassVar[float]  # A caption is dropped this long after it was due.

    def __init__(self, spec: CaptionOutput, restrictions: AccessRestrictions) -> None:
        try:
            self._url = url = httpx2.URL(spec.url)
        except httpx2.InvalidURL:
            raise UsageError(f"the {self.name} URL is not valid") from None
        if url.scheme not in self.schemes or not url.host or not 0 <= (url.port or 0) < 2**16:
            raise UsageError(f"the {self.name} URL must be {' or '.join(self.schemes)}://HOST[:PORT]/...")
        restrictions.check_url(spec.url)
        self._spec = spec

    @abstractmethod
    def generate_captions(self, commits: AsyncIterator[Commit]) -> AsyncGenerator[Caption]: ...

    @abstractmethod
    async def connect(self) -> None:
        """Do nothing if already connected."""

    @abstractmethod
    async def send_caption(self, caption: Caption) -> None:
        """A repeated call with the same `caption` object is a retry."""

    @abstractmethod
    async def aclose(self) -> None: ...
