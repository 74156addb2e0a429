"""Assigns KV caches to streams, and determines which cached positions a request can reuse."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from livesub.models.decoding.decoding_state import DecodingState
from livesub.models.decoding.kv_cache import CacheLayout, CacheMove, KVCache

IDLE_TIMEOUT_S = 60.0
MIN_SLOT_COUNT = 4  # Never freed, so that a prompt's fixed prefix need not be recomputed after a long pause.


@dataclass(eq=False)
class Slot:
    cache: KVCache
    stream: str
    tokens: list[int] = field(default_factory=list)  # The tokens whose keys and values are cached.
    # Later tokens were moved, replaced by embeddings or generated. Exact requests do not reuse generated tokens:
    # their number depends on when a draft was cancelled, and the result must not. After an approximate request,
    # the earlier sentences before this index may be approximate too, so a stream must not mix the two kinds.
    exact_length: int = 0
    suffix_start: int | None = None  # The end of the source in `tokens`.
    released_at: float = 0

    def match_prefix(self, prompt: list[int], approximate_length: int = 0) -> int:
        """Return the number of reusable leading tokens. The last token is always fed, for its logits.

        The first `approximate_length` tokens are reusable even if they were moved or generated.
        """
        return _count_common_tokens(self.tokens[: max(self.exact_length, approximate_length)], prompt[:-1])

    def match_suffix(self, state: DecodingState, prefix_length: int) -> CacheMove | None:
        """Return the move that reuses the tokens after the source, if `state` allows that approximation.

        The source must begin as the cached one does. Generated tokens count once the prompt contains them: each
        was fed before its successor reached the consumer, so cancellation does not affect the result.
        """
        source_start, source_end = state.source_span.start or 0, state.source_span.stop
        if not (state.refresh_count and self.stream and self.suffix_start and source_end):
            return None
        suffix = state.prompt[source_end : -state.refresh_count]
        start = max(prefix_length, source_end)
        end = source_end + _count_common_tokens(self.tokens[self.suffix_start :], suffix)
        if prefix_length <= source_start or end <= start:
            return None
        return CacheMove(start - source_end + self.suffix_start, start, end - start)


def _count_common_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class SlotAllocator:
    """Creates up to `max_count` slots on demand, and calls `on_free` after freeing idle ones."""

    def __init__(self, layout: CacheLayout, max_count: int, on_free: Callable[[], object]) -> None:
        self._layout, self._max_count, self._on_free = layout, max_count, on_free
        self.slots: tuple[Slot, ...] = ()  # Immutable, because the model's thread reads it.
        self._idle: dict[Slot, None] = {}  # Least recently used first.
        self._claimed_streams: set[str] = set()
        self._released = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def claim_slot(self, stream: str) -> AsyncIterator[Slot]:
        """Wait for the stream's slot. Without one, create a slot, evicting the least recently used if necessary."""
        while stream in self._claimed_streams or (not self._idle and len(self.slots) == self._max_count):
            self._released.clear()
            await self._released.wait()
        if slot := next((slot for slot in reversed(self._idle) if slot.stream == stream), None):
            del self._idle[slot]
        else:
            if len(self.slots) == self._max_count:
                self._free_slot(next(iter(self._idle)))
            self.slots += (slot := Slot(KVCache(self._layout), stream),)
        if stream:
            self._claimed_streams.add(stream)
        try:
            yield slot
        finally:
            self._claimed_streams.discard(stream)
            slot.released_at, self._idle[slot] = time.monotonic(), None
            self._released.set()
            self._schedule_expiry()

    def _free_slot(self, slot: Slot) -> None:
        del self._idle[slot]
        self.slots = tuple(other for other in self.slots if other is not slot)

    def _schedule_expiry(self) -> None:
        if not self._timer and self._idle and len(self.slots) > MIN_SLOT_COUNT:
            self._timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_S, self._free_expired_slots)

    def _free_expired_slots(self) -> None:
        deadline, self._timer = time.monotonic() - IDLE_TIMEOUT_S, None
        expired = [slot for slot in self._idle if slot.released_at <= deadline][: len(self.slots) - MIN_SLOT_COUNT]
        for slot in expired:
            self._free_slot(slot)
        if expired:
            self._on_free()
        self._schedule_expiry()
