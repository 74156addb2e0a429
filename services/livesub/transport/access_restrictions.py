"""The hosts and files that a session may access. They restrict sessions from the API, not those in the settings."""

import ipaddress
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from livesub.errors import ForbiddenError, UsageError

# Below WARNING, the HTTP library logs URLs, which may contain keys.
for _name in ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks"))):
    logging.getLogger(_name).addFilter(lambda record: record.levelno >= logging.WARNING)


@dataclass(frozen=True)
class AccessRestrictions:
    allowed_hosts: Sequence[str] | None = None  # "name", "name:port" or "*.domain". None allows every host and file.
    output_directory: Path | None = None  # If restricted, the only writable directory.

    @property
    def is_restricted(self) -> bool:
        return self.allowed_hosts is not None

    def check_url(self, url: str) -> None:
        if self.allowed_hosts is None:
            return
        try:
            parsed = httpx2.URL(url)
        except httpx2.InvalidURL:
            raise UsageError("the URL is not valid") from None
        if not parsed.host or parsed.scheme == "file":
            raise ForbiddenError("the API accepts only network URLs: upload a file instead")
        port = parsed.port or {"http": 80, "ws": 80, "https": 443, "wss": 443}.get(parsed.scheme)
        host = f"[{parsed.host}]" if ":" in parsed.host else parsed.host
        names = (host, f"{host}:{port}")
        if not any(matches_host_pattern(name, pattern) for name in names for pattern in self.allowed_hosts):
            raise ForbiddenError(f"{host} is not an allowed host: start the server with --allow-hosts {host}")

    def resolve_output_path(self, name: str) -> Path:
        if self.allowed_hosts is None:
            return Path(name)
        if not (directory := self.output_directory):
            raise ForbiddenError("the API may not write files: start the server with --output-dir")
        if "\0" in name or not (path := (directory / name).resolve()).is_relative_to(directory.resolve()):
            raise ForbiddenError(f"{name!r} is outside the server's output directory")
        return path

    def create_http_client(self, **options: Any) -> httpx2.Client:
        """Create a client that calls `check_url` for every request, including redirects."""
        hooks = {"request": [lambda request: self.check_url(str(request.url))]}
        return httpx2.Client(follow_redirects=True, event_hooks=hooks, **options)

    def create_async_http_client(self, **options: Any) -> httpx2.AsyncClient:
        async def check_request(request: httpx2.Request) -> None:
            self.check_url(str(request.url))

        return httpx2.AsyncClient(follow_redirects=True, event_hooks={"request": [check_request]}, **options)


def matches_host_pattern(name: str, pattern: str) -> bool:
    pattern = pattern.lower()
    return name == pattern or (pattern.startswith("*.") and name.endswith(pattern[1:]))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
