"""Network bytes as a file object that FFmpeg can read."""

import io

from livesub.errors import LivesubError


class NetworkReader(io.RawIOBase):
    """`read` stores an error in `failure` and signals end of file, because FFmpeg would retry after an exception."""

    name: str
    timeout_s: float
    live: bool | None = True  # None: live unless the media declares a duration.
    start_s: float | None = None  # The first timestamp, for a format that stores none.
    failure: OSError | LivesubError | None = None
    is_last = False  # The feed ends with this reader.
    is_continued = False  # It ended at a boundary, and the next reader continues the feed.

    def fetch_bytes(self, size: int) -> bytes:
        """Return up to `size` bytes. The message of an OSError or LivesubError must contain no secret."""
        raise NotImplementedError

    def read(self, size: int = -1) -> bytes:
        try:
            return b"" if self.failure else self.fetch_bytes(size)
        except (OSError, LivesubError) as error:
            self.failure = error
            return b""

    def readable(self) -> bool:
        return True
