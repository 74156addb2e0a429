"""Errors with a one-line message that can be shown to a user."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class LivesubError(Exception):
    """The base class of livesub's errors. The command line exits with status 1."""


class UsageError(LivesubError):
    """The request is invalid, so a retry cannot succeed. The command line exits with status 2."""


class UnavailableError(LivesubError):
    """A server or service does not respond. A retry may succeed."""


class OverloadedError(LivesubError):
    """A capacity or rate limit is reached. A later retry may succeed."""


class ConflictError(LivesubError):
    """A log does not end at the position that its writer expected."""


class ForbiddenError(UsageError):
    """The caller is not authorized for the operation."""


class StateError(UsageError):
    """The session's state does not allow the operation."""


class TooLargeError(UsageError):
    """The input exceeds a documented size limit."""


class NotFoundError(UsageError):
    """The session, or the requested language of the session, does not exist."""


class ExpiredError(NotFoundError):
    """The requested commits existed, but are no longer retained."""


def lookup_by_error_type[T](error: LivesubError, table: Mapping[type[LivesubError], T], default: T) -> T:
    """Return the value in `table` for the class of `error` or its nearest base class, else `default`."""
    return next((table[error_type] for error_type in type(error).__mro__ if error_type in table), default)


@contextmanager
def convert_os_error(message: str, error_type: type[LivesubError] = LivesubError) -> Iterator[None]:
    """Re-raise an `OSError` from the block as `error_type`, with `message` followed by the system's reason."""
    try:
        yield
    except OSError as error:
        raise error_type(f"{message}: {error.strerror}") from error
