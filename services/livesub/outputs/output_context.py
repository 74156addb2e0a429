"""The dependencies of one output of a session."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from livesub.bus.base import Bus
from livesub.transport.access_restrictions import AccessRestrictions


async def _do_nothing(*_: object) -> None:
    """The default callback, for an output without failover."""


@dataclass(frozen=True)
class OutputContext:
    """An output is a coroutine function of `(context, spec)` that returns when the session's logs have ended."""

    bus: Bus
    session_id: str
    restrictions: AccessRestrictions = field(default_factory=AccessRestrictions)
    # Reports the current error to the operator; "" clears it. The message must contain no secret.
    report_error: Callable[[str], None] = lambda _: None
    served_files: dict[str, bytes] = field(default_factory=dict)  # What the gateway serves over HTTP, by file name.
    resumed: bool = False  # A previous owner started this output, and its text must not be repeated.
    next_unsent_seq: int = 0  # The last value that the previous owner stored.
    # These two do not return after another process has acquired ownership.
    verify_ownership: Callable[[], Awaitable[None]] = _do_nothing
    store_next_unsent_seq: Callable[[int], Awaitable[None]] = _do_nothing
