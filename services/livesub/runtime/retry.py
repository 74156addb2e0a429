"""Delays between retries."""

import random
import time


class Backoff:
    """Exponential back-off from `initial_s` to `max_s`. `jitter` scales each delay by a random factor of 0.5 to 1."""

    def __init__(self, initial_s: float, max_s: float, *, jitter: bool = False) -> None:
        self._initial_s, self._max_s, self._jitter = initial_s, max_s, jitter
        self.reset()

    @property
    def elapsed_s(self) -> float:
        """The time since construction or the last `reset`."""
        return time.monotonic() - self._reset_at

    def reset(self) -> None:
        self.retry_count, self._delay_s, self._reset_at = 0, self._initial_s, time.monotonic()

    def get_next_delay(self) -> float:
        """Count a retry and return the delay before it, in seconds."""
        delay_s, self._delay_s = self._delay_s, min(2 * self._delay_s, self._max_s)
        self.retry_count += 1
        return delay_s * random.uniform(0.5, 1) if self._jitter else delay_s
