"""Reads media over HTTP. FFmpeg makes no requests itself, so every request is checked against the allowed hosts."""

import contextlib
import errno
import io
from collections.abc import Iterator

import httpx2

from livesub.gateway.feeds.network_reader import NetworkReader


@contextlib.contextmanager
def sanitize_http_errors() -> Iterator[None]:
    """Replace the HTTP client's exceptions, which may contain the URL, with OSErrors that do not."""
    try:
        yield
    except httpx2.TimeoutException:
        raise TimeoutError from None
    except httpx2.HTTPStatusError as error:
        status = error.response.status_code
        code = errno.ENOENT if status in (404, 410) else errno.EIO
        raise OSError(code, f"the server answered {status} {httpx2.codes.get_reason_phrase(status)}") from None
    except httpx2.ConnectError:
        raise OSError(errno.EIO, "cannot connect, or its certificate is not trusted") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, httpx2.StreamError, UnicodeError) as error:
        raise OSError(errno.EIO, f"the request failed ({type(error).__name__})") from None


def read_body(chunks: Iterator[bytes], max_bytes: int) -> bytes:
    body = bytearray()
    for chunk in chunks:
        body += chunk
        if len(body) > max_bytes:
            raise OSError(errno.EFBIG, f"a playlist or segment is over the limit of {max_bytes >> 20} MiB")
    return bytes(body)


class HttpReader(NetworkReader):
    """A recording if the response has a Content-Length, and seekable if the server also supports byte ranges."""

    def __init__(self, client: httpx2.Client, url: str, name: str, timeout_s: float) -> None:
        self.name, self.timeout_s = name, timeout_s
        self._client, self.url = client, url
        self._response: httpx2.Response | None = None
        self._position, self._buffer = 0, b""
        response = self._send_request()
        self.url, headers = str(response.url), response.headers
        length = headers.get("content-length", "")
        self._size = int(length) if length.isdecimal() and "content-encoding" not in headers else None
        self._is_icecast = any(header.startswith("icy-") for header in headers)
        self.is_last = self._size is not None and not self._is_icecast
        self.live = False if self.is_last else self._is_icecast or None
        self._seekable = self.is_last and (response.status_code == 206 or headers.get("accept-ranges") == "bytes")

    def has_prefix(self, *prefixes: bytes) -> bool:
        """Test the unread body without consuming it."""
        with sanitize_http_errors():
            while len(self._buffer) < max(map(len, prefixes)) and (chunk := next(self._chunks, b"")):
                self._buffer += chunk
        return self._buffer.startswith(prefixes)

    def fetch_bytes(self, size: int) -> bytes:
        if not self._response:
            if self._position >= (self._size or 0):
                return b""
            if self._send_request().status_code != 206 and self._position:
                raise OSError(errno.EIO, "the server advertises byte ranges but does not serve them")
        with sanitize_http_errors():
            buffer = self._buffer or next(self._chunks, b"")
        data, self._buffer = buffer[:size], buffer[size:]
        self._position += len(data)
        if not data:
            self.is_last = not self._is_icecast
        return data

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_CUR: self._position, io.SEEK_END: self._size or 0}.get(whence, 0)
        if position != self._position:
            self.close()
            self._response, self._position = None, position
        return position

    def close(self) -> None:
        if self._response:
            self._response.close()

    def _send_request(self) -> httpx2.Response:
        headers = {"Range": f"bytes={self._position}-", "Accept-Encoding": "identity"}
        with sanitize_http_errors():
            request = self._client.build_request("GET", self.url, headers=headers)
            self._response = self._client.send(request, stream=True)
            if not self._response.is_success:
                self.close()
                self._response.raise_for_status()
        self._chunks, self._buffer = self._response.iter_bytes(), b""
        return self._response
