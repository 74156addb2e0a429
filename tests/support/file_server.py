"""A static HTTP server on loopback, with byte ranges, CORS, scripted redirects and a scripted outage."""

import contextlib
import functools
import http.server
import re
import threading
from pathlib import Path


class _FileHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.is_down:
            return self.send_error(503)
        if self.path in self.server.redirects:
            return self._send_body(302, b"", Location=self.server.redirects[self.path])
        path = Path(self.translate_path(self.path))
        if (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))) and path.is_file():
            return self._send_body(206, path.read_bytes()[int(match[1]) : int(match[2]) + 1 if match[2] else None])
        return super().do_GET()

    def _send_body(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def end_headers(self):
        self.send_header("Access-Control-Allow-Origin", "*")
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def run_file_server(directory):
    """Yield the server, with the attributes `url`, `host`, `requests`, `redirects` and `is_down`."""
    handler = functools.partial(_FileHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests, server.redirects, server.is_down = [], {}, False
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
