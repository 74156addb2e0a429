"""Replaces a file so that a reader sees either its old or its new content."""

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, content: bytes, fsync: bool = True) -> None:
    """Create the parent directories too. Without `fsync`, a power failure may leave the file incomplete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            if fsync:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
