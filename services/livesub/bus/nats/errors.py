"""Translation of nats-py's exceptions."""

import asyncio
import contextlib
from collections.abc import Iterator

import nats.errors

from livesub.errors import UnavailableError


@contextlib.contextmanager
def translate_nats_errors() -> Iterator[None]:
    """Re-raise nats-py's errors as `UnavailableError`, and restore a cancellation that its flush suppressed."""
    task = asyncio.current_task()
    cancel_count = task and task.cancelling()
    try:
        yield
    except nats.errors.Error as error:
        raise UnavailableError(f"NATS failed: {error}") from error
    finally:
        if task and task.cancelling() != cancel_count:
            raise asyncio.CancelledError
