"""Tolerates a model's errors: a step is attempted twice and then skipped, unless the model keeps failing."""

from collections.abc import Awaitable, Callable

from livesub.errors import ConflictError, UnavailableError, UsageError
from livesub.runtime import metrics
from livesub.runtime.error_logging import log_unhandled_error

ATTEMPT_COUNT = 2
MAX_SKIPPED_STEPS = 12  # Consecutive.


class StepSkippedError(Exception):
    """Every attempt of one step failed."""


class ModelErrorBudget:
    """For one worker."""

    def __init__(self, stage: str) -> None:
        self._stage, self._skipped_count, self._has_succeeded = stage, 0, False
        self._last_error: Exception | None = None
        self._error_counter = metrics.MODEL_ERRORS.labels(stage)  # Exported from 0, so that alerts see the first.

    async def run_step[T](self, step: Callable[[], Awaitable[T]]) -> T:
        for _ in range(ATTEMPT_COUNT):
            try:
                return await step()
            except (ConflictError, UnavailableError, UsageError):
                raise
            except Exception as error:
                self._error_counter.inc()
                self._last_error = error
        assert self._last_error
        self._skipped_count += 1
        if self._skipped_count >= MAX_SKIPPED_STEPS:
            raise self._last_error
        if self._skipped_count == 1:
            log_unhandled_error(self._last_error, f"a step of the {self._stage}")
        raise StepSkippedError

    def record_success(self) -> None:
        self._skipped_count, self._has_succeeded = 0, True

    def check_any_success(self) -> None:
        """At the end of the input: a model that gave nothing but errors fails its session."""
        if self._last_error and self._skipped_count and not self._has_succeeded:
            raise self._last_error
