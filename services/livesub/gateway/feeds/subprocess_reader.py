"""Reads one connection to a stream through a child process, because a read inside FFmpeg cannot be interrupted."""

import errno
import os
import re
import selectors
import shutil
import subprocess
import sys
import threading
from collections import deque

from livesub.errors import UsageError
from livesub.gateway.feeds import stream_copy
from livesub.gateway.feeds.network_reader import NetworkReader

# Kills the command when the parent's end of standard input closes, which also happens if the parent gets SIGKILL.
_WATCHDOG_SCRIPT = '"$@" </dev/null & exec >&- 2>&-; read _; kill -9 $!; wait'
# The child's standard error may contain the URL, so it is matched against these patterns and never shown.
_ERROR_MESSAGES = {
    "Protocol not found": "this ffmpeg was built without SRT: install one that has it",
    "passphrase|password|BADSECRET|UNSECURE": "the passphrase is wrong, missing, or not 10 to 64 characters",
    "Address already in use|unable to create/configure SRT socket": "its port cannot be opened or is in use",
    "Cannot assign requested address": "that is not an address of this machine",
    "Connection refused": "connection refused",
    "Failed to resolve": "its host name cannot be resolved",
    "Connection to .* failed|timed out|unreachable|No route": "it does not respond",
    "401 Unauthorized|403 Forbidden|not permitted": "access denied",
    "404 Not Found": "there is no such stream",
    "no audio track": "it has no audio track",
}


def build_copy_command(url: str) -> list[str]:
    """Return a command that copies the stream with its timestamps unchanged. PyAV lacks SRT, so that uses ffmpeg."""
    if not url.startswith("srt:"):
        return [sys.executable, "-P", stream_copy.__file__]
    if not (ffmpeg := shutil.which("ffmpeg")):
        raise UsageError("SRT needs the ffmpeg program: run `apt install ffmpeg` or `brew install ffmpeg`")
    input_options = ["-protocol_whitelist", "srt", "-probesize", "32", "-f", "data"]
    output_options = ["-map", "0", "-c", "copy", "-flush_packets", "1", "-f", "data"]
    return [ffmpeg, "-nostdin", "-loglevel", "error", *input_options, "-i", url, *output_options, "-"]


class SubprocessReader(NetworkReader):
    def __init__(self, url: str, name: str, timeout_s: float, is_listener: bool) -> None:
        """With `is_listener`, `timeout_s` does not apply to the first byte."""
        self.name, self.timeout_s = name, timeout_s
        self._url, self._is_listener, self._has_received = url, is_listener, False
        self._child = child = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "livesub-feed", *build_copy_command(url)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "FEED_URL": url},
            start_new_session=True,
        )
        assert child.stdin and child.stdout and child.stderr
        self._stdin, self._stdout, self._stderr = child.stdin, child.stdout, child.stderr
        self._read_lock = threading.Lock()
        self._stderr_lines: deque[bytes] = deque(maxlen=20)
        self._stderr_thread = threading.Thread(target=self._drain_stderr, name="feed stderr", daemon=True)
        self._stderr_thread.start()

    def fetch_bytes(self, size: int) -> bytes:
        with self._read_lock, selectors.PollSelector() as selector:
            if self._stdout.closed:
                return b""
            selector.register(self._stdout, selectors.EVENT_READ)
            if not selector.select(None if self._is_listener and not self._has_received else self.timeout_s):
                raise TimeoutError
            data = self._stdout.read(size)
        if not data and not self._has_received:
            raise OSError(errno.EIO, self._get_error_message())
        self._has_received = True
        return data

    def close(self) -> None:
        """Thread-safe. On return, the child has exited and released its ports."""
        self._stdin.close()
        self._child.wait()
        with self._read_lock:
            self._stdout.close()

    def _drain_stderr(self) -> None:
        with self._stderr:
            self._stderr_lines.extend(self._stderr)

    def _get_error_message(self) -> str:
        self._stderr_thread.join()
        stderr = b"".join(self._stderr_lines).decode(errors="replace").replace(self._url, "")
        matches = (message for pattern, message in _ERROR_MESSAGES.items() if re.search(pattern, stderr, re.IGNORECASE))
        return next(matches, "it sent no data")
