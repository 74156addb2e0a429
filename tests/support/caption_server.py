"""A mock of the platforms that accept captions as numbered POSTs."""

import asyncio
import contextlib
from urllib.parse import parse_qs, urlsplit

SECRET = "s3cr3t"
QUERY = f"id=7&ns=Ab==&spparams=id%2Cns&signature={SECRET}"


class MockCaptionServer:
    """Accepts each sequence number once.

    `script` lists the outcomes of the next POSTs: an HTTP status, "hang", or "lose" (accept, but send no response).
    """

    def __init__(self):
        self.script, self.attempts, self.accepted = [], [], {}
        self.last_seq = 0

    async def handle_request(self, reader, writer):
        with contextlib.closing(writer):
            request_line, *header_lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            method, self.target, _ = request_line.split()
            self.headers = dict(line.lower().split(": ", 1) for line in header_lines)
            body = (await reader.readexactly(int(self.headers.get("content-length", 0)))).decode()
            url = urlsplit(self.target)
            if method == "GET":
                outcome = 200 if url.path == "/closedcaption/seq" and url.query == QUERY else 403
            else:
                (seq,) = map(int, parse_qs(url.query)["seq"])
                self.attempts.append((seq, body))
                outcome = self.script.pop(0) if self.script else 200
                if outcome in (200, "lose") and seq > self.last_seq:
                    self.accepted[seq], self.last_seq = body, seq
            if outcome == "hang":
                await reader.read()
            elif outcome != "lose":
                head = f"HTTP/1.1 {outcome} X\r\nConnection: close\r\nLocation: {self.url}\r\n\r\n"
                writer.write(f"{head}{self.last_seq}".encode())


@contextlib.asynccontextmanager
async def run_caption_server():
    mock = MockCaptionServer()
    async with await asyncio.start_server(mock.handle_request, "127.0.0.1", 0) as server:
        mock.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/closedcaption?{QUERY}"
        yield mock
