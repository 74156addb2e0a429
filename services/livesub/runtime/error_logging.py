"""Logging of unhandled exceptions without leaking speech or tokens."""

import logging
import traceback

from livesub.errors import LivesubError

log = logging.getLogger(__name__)


def log_unhandled_error(error: BaseException, source: str = "a request") -> None:
    """Log that `source` failed. Only a `LivesubError`'s message is logged, because others may quote their input."""
    if isinstance(error, LivesubError):
        log.error("%s failed: %s", source, error)
    else:
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("%s failed with %s\n%s", source, type(error).__name__, frames.rstrip())
