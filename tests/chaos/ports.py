"""Loopback ports that a restarted process can bind again."""

import contextlib
import random
import socket

# Below the ephemeral range, from which any connection could take a port while its owner is down.
_CANDIDATES = iter(random.sample(range(20_000, 32_000), 1000))


def find_stable_port() -> int:
    while True:
        port = next(_CANDIDATES)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
