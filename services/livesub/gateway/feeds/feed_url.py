"""Parses a feed's URL, redacts it for messages, and checks it against access restrictions."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import Self

from livesub.errors import ForbiddenError, UsageError
from livesub.transport.access_restrictions import AccessRestrictions

HTTP_SCHEMES = {"http", "https"}
STREAM_SCHEMES = {"rtmp", "rtmps", "rtsp", "rtsps", "rtp", "srt", "tcp", "udp"}

_URL = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)", re.IGNORECASE | re.DOTALL)
# A subset of URLs that FFmpeg and the allowed-hosts check parse identically.
_UNAMBIGUOUS_URL = re.compile(
    r"\w+://(?:[\w.~:%-]*@)?(?P<host>[a-z0-9.-]+|\[[0-9a-f:]+\])(?::(?P<port>[1-9]\d{0,4}))?(?:[/?][!-~]*)?",
    re.ASCII | re.IGNORECASE,
)
_DEFAULT_PORTS = {"rtmp": 1935, "rtmps": 443}
# Options that cannot specify another address or port. RTMP has no options: its query is sent to the server.
_ALLOWED_OPTIONS = {
    "srt": {"mode", "latency", "rcvlatency", "peerlatency", "passphrase", "pbkeylen", "streamid"},
    "tcp": {"listen"},
    "udp": {"pkt_size"},
}
_TOML_HINT = "declare this feed in the server's TOML file"


@dataclass(frozen=True)
class FeedUrl:
    scheme: str
    text: str = field(repr=False)

    @classmethod
    def parse_source(cls, source: str, restrictions: AccessRestrictions) -> Self | None:
        """Return None if `source` is a path or standard input."""
        match = _URL.match(source)
        if not match or match[1].lower() == "file" or (not restrictions.is_restricted and os.path.lexists(source)):
            if restrictions.is_restricted:
                raise ForbiddenError("the API accepts only network URLs: upload a file instead")
            return None
        url = cls(match[1].lower(), f"{match[1].lower()}://{match[2]}")
        if url.scheme not in (schemes := HTTP_SCHEMES | STREAM_SCHEMES):
            raise UsageError(f"cannot read {url.name}: use a path or {', '.join(sorted(schemes))}")
        if not source.isprintable():
            raise UsageError("the feed's URL contains a control character")
        if url.scheme in HTTP_SCHEMES:
            restrictions.check_url(url.text)
        elif url.scheme in ("srt", "tcp", "udp", "rtp") and not re.match(r"[^/?]*:\d+([/?]|$)", match[2]):
            raise UsageError(f"{url.name} needs a port, as in {url.scheme}://127.0.0.1:9000")
        elif restrictions.is_restricted:
            url = url._apply_restrictions(restrictions)
        return url._add_option("overrun_nonfatal=1") if url.scheme == "udp" else url

    @property
    def name(self) -> str:
        """The URL for messages, without credentials, path and query, which may contain a stream key."""
        authority, *rest = re.split(r"[/?#\s]", self.text.partition("://")[2], maxsplit=1)
        # A later @ may end a password that contains a slash, in which case `authority` is not the host.
        return f"{self.scheme}://{'...' if '@' in ''.join(rest) else authority.rpartition('@')[2]}"

    @property
    def is_listener(self) -> bool:
        return bool({"mode=listener", "listen", "listen=1"} & set(self._options))

    @property
    def _options(self) -> list[str]:
        return list(filter(None, self.text.partition("?")[2].split("&")))

    def _add_option(self, option: str) -> Self:
        return type(self)(self.scheme, f"{self.text}{'&' if '?' in self.text else '?'}{option}")

    def _apply_restrictions(self, restrictions: AccessRestrictions) -> Self:
        if self.scheme.startswith(("rtsp", "rtp")):
            raise ForbiddenError(f"{self.scheme} cannot be restricted to the allowed hosts: {_TOML_HINT}")
        if not (match := _UNAMBIGUOUS_URL.fullmatch(self.text)) or int(match["port"] or 0) > 65535:
            raise ForbiddenError(f"the API accepts only URLs of the form {self.scheme}://host:port: {_TOML_HINT}")
        restrictions.check_url(f"{self.scheme}://{match['host']}:{match['port'] or _DEFAULT_PORTS[self.scheme]}")
        allowed = _ALLOWED_OPTIONS.get(self.scheme)
        if allowed and not allowed.issuperset(option.partition("=")[0] for option in self._options):
            names = ", ".join(sorted(allowed))
            raise ForbiddenError(f"the API accepts only these {self.scheme} options: {names}; or {_TOML_HINT}")
        # Without `localaddr`, FFmpeg receives unicast UDP on every local address.
        host = match["host"].strip("[]")
        return self._add_option(f"localaddr={host}") if self.scheme == "udp" and not _is_multicast(host) else self


def _is_multicast(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_multicast
    except ValueError:
        return False
