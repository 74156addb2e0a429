"""Size, concurrency and rate limits. A request that exceeds one is rejected, not queued."""

import contextlib
import time
from collections import Counter
from collections.abc import Hashable, Iterator

from livesub.errors import OverloadedError

MAX_MESSAGE_BYTES = 4 << 20  # For WebSocket and gRPC messages.
WINDOW_S = 10


class ConcurrencyLimiter:
    def __init__(self, max_count: int, resource_name: str) -> None:
        self._max_count, self._resource_name, self._active_count = max_count, resource_name, 0

    @contextlib.contextmanager
    def acquire_slot(self) -> Iterator[None]:
        if self._active_count >= self._max_count:
            raise OverloadedError(f"limit of {self._max_count} {self._resource_name} reached: retry later")
        self._active_count += 1
        try:
            yield
        finally:
            self._active_count -= 1


class RateLimiter:
    """Counts requests per caller in fixed windows of `WINDOW_S`, so no caller is stored for longer than that."""

    def __init__(self, max_per_s: int) -> None:
        self._max_per_s, self._counts, self._window_end_s = max_per_s, Counter[Hashable](), 0.0

    def record_request(self, caller: Hashable) -> None:
        if (now_s := time.monotonic()) >= self._window_end_s:
            self._counts, self._window_end_s = Counter(), now_s + WINDOW_S
        self._counts[caller] += 1
        if self._counts[caller] > self._max_per_s * WINDOW_S:
            raise OverloadedError(f"this address exceeds the rate limit of {self._max_per_s} requests a second")
