"""The state directory, which one process at a time may use."""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from livesub.errors import UsageError, convert_os_error


@contextlib.contextmanager
def lock_state_directory(configured: Path | None, port: int) -> Iterator[Path]:
    """Create, lock and yield `configured`, or else the default directory of the server on `port`."""
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "livesub")
    for index in itertools.count():
        directory = configured or root / (str(port) if port else f"any-port-{index}")
        with convert_os_error(f"cannot keep state in {directory} (see --state-dir and --store)", UsageError):
            directory.mkdir(0o700, parents=True, exist_ok=True)
            (directory / "sessions").mkdir(0o700, exist_ok=True)
            lock_file = (directory / "lock").open("a")
        with lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if configured or port:
                    raise UsageError(f"another server is using {directory}: change --port or --state-dir") from None
                continue
            yield directory
            return
