"""The problems of this process, for /healthz and the metrics."""

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

MIN_STALL_S = 3.0


class Component(enum.StrEnum):
    BUS = "bus"
    SERVICE = "service"  # One that was running has no replica left.
    MODEL = "model"
    RECOGNITION = "recognition"  # This and the rest have one problem per session that is affected.
    TRANSLATION = "translation"
    FEED = "feed"
    OUTPUT = "output"

    @property
    def is_external(self) -> bool:
        """Whether its problems leave livesub itself working."""
        return self in (Component.FEED, Component.OUTPUT)


class Problem(NamedTuple):
    component: Component
    message: str  # Public, so it names no session and no host.


type HealthCheck = Callable[[], Iterable[Problem]]


class StallThreshold:
    """How long a step may take before it counts as stalled. It adapts to a model whose steps are slow."""

    def __init__(self) -> None:
        self.seconds = MIN_STALL_S

    def record_duration(self, duration_s: float) -> None:
        self.seconds = max(MIN_STALL_S, 0.95 * self.seconds, 2 * min(duration_s, self.seconds))
