"""Writes a document that is complete after every commit, even if the process is killed during a write."""

import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from livesub.errors import LivesubError, UsageError
from livesub.subtitles.formats import Format
from livesub.v1.messages_pb2 import Commit


class IncrementalFileWriter:
    """Rewrites only the document's tail.

    `existing` says what to do if the file exists. With "resume", the caller replays the same commits: nothing is
    written until they exceed the file's contents, and different contents raise `UsageError`.
    """

    def __init__(self, path: Path, format: Format, existing: Literal["replace", "reject", "resume"]) -> None:
        self._path, self._format = path.resolve(), format
        self._finalized_size, self._tail = 0, b""
        self._unwritten, self._is_last = b"", False  # Finalized text, which remains after a failed write.
        with self._convert_os_errors():
            self._path.touch(exist_ok=existing != "reject")
            if existing == "replace":
                os.truncate(self._path, 0)
            self._is_replaying = self._path.stat().st_size > 0
        self._unwritten = format.render_header().encode()
        self.flush_text()

    def write_commit(self, commit: Commit) -> None:
        self._unwritten, self._is_last = self._unwritten + self._format.render_commit(commit).encode(), commit.last
        self.flush_text()

    def flush_text(self) -> None:
        """Complete the file after a write has failed."""
        finalized, tail = self._unwritten, self._format.render_tail().encode()
        with self._convert_os_errors():
            if self._is_replaying:
                self._verify_contents(finalized, tail, self._is_last)
            if not self._is_replaying and finalized + tail != self._tail:
                self._write_atomically(self._finalized_size, finalized + tail)
        self._finalized_size, self._tail, self._unwritten = self._finalized_size + len(finalized), tail, b""

    def _verify_contents(self, finalized: bytes, tail: bytes, is_last: bool) -> None:
        with self._path.open("rb") as file:
            file.seek(self._finalized_size)
            stored = file.read(len(finalized + tail) + 1)
        if (finalized + tail).startswith(stored):
            self._is_replaying, self._tail = False, stored
        elif is_last or not stored.startswith(finalized):
            raise FileExistsError

    def _write_atomically(self, offset: int, data: bytes) -> None:
        """A kill can interrupt a write only at a page boundary, so a write that crosses one goes through a copy."""
        if offset % mmap.PAGESIZE + len(data) <= mmap.PAGESIZE:
            _overwrite_tail(self._path, offset, data)
            return
        temporary_path = self._path.with_name(f".{self._path.name}.part")
        try:
            temporary_path.unlink(missing_ok=True)
            shutil.copy(self._path, temporary_path)
            _overwrite_tail(temporary_path, offset, data)
            temporary_path.replace(self._path)
        finally:
            temporary_path.unlink(missing_ok=True)

    @contextmanager
    def _convert_os_errors(self) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise UsageError(f"{self._path.name} exists already: remove it or choose another name") from None
        except OSError as error:
            raise LivesubError(f"cannot write {self._path.name}: {error.strerror}") from error


def _overwrite_tail(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
        file.truncate()
