"""Connection to a NATS server or cluster."""

import asyncio
import itertools
import logging
import re
from typing import Any
from urllib.parse import unquote

import nats.errors
from nats.aio.client import Client

from livesub.errors import UnavailableError, UsageError
from livesub.runtime.tasks import wait_for_first

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 2

_URL = re.compile(r"(?:\w+://)?(?:(?P<login>[^/?#\[\]]*)@)?(?P<address>(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?)/?")


def get_server_addresses(urls: str) -> str:
    """Return the hosts and ports in the comma-separated `urls`, without credentials."""
    return ", ".join(url["address"] for url in _parse_urls(urls))


async def connect_client(urls: str, **options: Any) -> Client:
    """Connect to one of the comma-separated `urls`. `options` are passed to `Client.connect`."""
    client, servers = Client(), _parse_urls(urls)
    failure_counts = itertools.count(1)
    first_round_failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def handle_error(error: Exception) -> None:
        if first_round_failed.done() or next(failure_counts) < len(servers):
            # Each reconnection attempt repeats an OSError.
            log.log(logging.DEBUG if isinstance(error, OSError) else logging.WARNING, "NATS: %r", error)
        else:
            first_round_failed.set_exception(error)

    # The client reconnects indefinitely, but the initial connection gets one attempt per server.
    connecting = client.connect(
        [server.string for server in servers],
        error_cb=handle_error,
        connect_timeout=CONNECT_TIMEOUT_S,
        max_reconnect_attempts=-1,
        reconnect_time_wait=0.25,  # type: ignore[arg-type]
        ping_interval=1,
        max_outstanding_pings=2,
        **_get_login_options(servers),
        **options,
    )
    try:
        await wait_for_first(first_round_failed, connecting)
    except (OSError, ValueError, nats.errors.Error) as error:
        reason = str(error) or "no response"
        raise UnavailableError(f"cannot reach NATS at {get_server_addresses(urls)}: {reason}") from error
    return client


def _parse_urls(urls: str) -> list[re.Match[str]]:
    """Reject an ambiguous URL without quoting it, because what looks like its host may be part of a password."""
    matches = [_URL.fullmatch(url.strip()) for url in urls.split(",")]
    if not all(matches):
        raise UsageError("write NATS as nats://[user:password@]host:port, and percent-encode the password")
    return [match for match in matches if match]


def _get_login_options(servers: list[re.Match[str]]) -> dict[str, Any]:
    """Decode the first credentials in `servers`, which apply to all. nats-py does not undo percent-encoding."""
    login = next((server["login"] for server in servers if server["login"]), "")
    user, colon, password = map(unquote, login.partition(":"))
    return {"user": user, "password": password} if colon else {"token": user or None}
