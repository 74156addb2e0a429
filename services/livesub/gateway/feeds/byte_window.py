"""Lets a new demuxer continue from an earlier byte of an input, even if that is a pipe."""

import time
from collections import deque
from typing import BinaryIO

from livesub.gateway.feeds.network_reader import NetworkReader

MAX_IDLE_BYTES, MAX_IDLE_S = 4 << 20, 3.0
MAX_READ_S = 0.25  # A longer read is a stall of the input, not data without audio.
HISTORY_BYTES = 2 * MAX_IDLE_BYTES


class ByteWindow:
    """A file that FFmpeg cannot seek in.

    After `reset_idle`, it pretends to end if it is read for long without another call, as the demuxer returns nothing
    for streams that it does not know.
    """

    def __init__(self, file: BinaryIO | NetworkReader) -> None:
        self._file, self.name = file, getattr(file, "name", "<none>")
        self.position = 0
        self.is_interrupted = False
        self._history, self._history_bytes, self._unread = deque[bytes](), 0, deque[bytes]()
        self._idle_from: int | None = None
        self._idle_s = 0.0

    def reset_idle(self) -> None:
        self._idle_from, self._idle_s = self.position, 0.0

    def read(self, size: int) -> bytes:
        if self._idle_from is not None:
            self.is_interrupted |= self.position - self._idle_from > MAX_IDLE_BYTES or self._idle_s > MAX_IDLE_S
        if self.is_interrupted:
            return b""
        started_at = time.monotonic()
        data = self._unread.popleft() if self._unread else self._file.read(size)
        self._idle_s += min(time.monotonic() - started_at, MAX_READ_S)
        if len(data) > size:
            self._unread.appendleft(data[size:])
        self.position += len(data := data[:size])
        if data and not self._file.seekable():
            self._history.append(data)
            self._history_bytes += len(data)
            while self._history_bytes > HISTORY_BYTES:
                self._history_bytes -= len(self._history.popleft())
        return data

    def rewind_to(self, position: int) -> None:
        """Or as near to it as the history reaches."""
        self.is_interrupted, self._idle_from = False, None
        if self._file.seekable():
            self.position = self._file.seek(position)
        while self.position > position and self._history:
            data = self._history.pop()
            kept_size = max(0, len(data) - (self.position - position))
            if kept_size:
                self._history.append(data[:kept_size])
            self._unread.appendleft(data[kept_size:])
            self.position -= len(data) - kept_size
            self._history_bytes -= len(data) - kept_size

    def skip_to(self, marker: bytes) -> bool:
        """Advance to the next occurrence of `marker`. Return False at the end of the input."""
        data = b""
        while block := self.read(1 << 15):
            data = data[-len(marker) :] + block
            if (index := data.find(marker)) >= 0:
                self.rewind_to(self.position - len(data) + index)
                return True
        return False
