"""Admission control: rejects new sessions while a model is saturated."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator

from livesub.errors import OverloadedError
from livesub.runtime import metrics

TIME_CONSTANT_S = 5.0
MAX_UTILIZATION = 0.9


class UtilizationMeter:
    """Exponential moving average of the fraction of time that a session is busy rather than waiting for input."""

    def __init__(self) -> None:
        self._utilization, self._updated_at, self._is_busy = 0.0, time.monotonic(), False

    def get_utilization(self) -> float:
        now = time.monotonic()
        weight = 1 - math.exp((self._updated_at - now) / TIME_CONSTANT_S)
        self._utilization += (self._is_busy - self._utilization) * weight
        self._updated_at = now
        return self._utilization

    @contextlib.contextmanager
    def measure_busy_time(self) -> Iterator[None]:
        self.get_utilization()
        self._is_busy = True
        try:
            yield
        finally:
            self.get_utilization()
            self._is_busy = False


class AdmissionController:
    """Tracks the live sessions of one model. A session that is always busy is already merging chunks to keep up."""

    def __init__(self, stage: str) -> None:
        self._stage, self._meters = stage, set[UtilizationMeter]()

    def check_capacity(self, model: str) -> None:
        """Raise `OverloadedError` if the median utilization exceeds `MAX_UTILIZATION`."""
        if self._meters and statistics.median(meter.get_utilization() for meter in self._meters) > MAX_UTILIZATION:
            metrics.REJECTED_SESSIONS.labels(self._stage).inc()
            raise OverloadedError(
                f"{model} is at capacity with {len(self._meters)} live sessions: retry later, or add replicas"
            )

    @contextlib.contextmanager
    def track_session(self, meter: UtilizationMeter, live: bool) -> Iterator[None]:
        if live:
            self._meters.add(meter)
        try:
            yield
        finally:
            self._meters.discard(meter)
