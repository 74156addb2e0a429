"""Copies the published files to a directory, for a web server or an uploader."""

import os
import re
from pathlib import Path

from pydantic import BaseModel

from livesub.config.validation import convert_validation_error
from livesub.errors import LivesubError, convert_os_error
from livesub.runtime.atomic_file import write_atomically

MANIFEST_NAME = ".livesub-files.json"
_SUBTITLE_SEGMENT_NAME = re.compile(r"subtitles-[a-z]+-\d+\.vtt")


class _Manifest(BaseModel):
    """The files that livesub wrote. No others are replaced or deleted."""

    format: int = 1
    names: set[str] = set()


class DirectoryWriter:
    def __init__(self, path: Path) -> None:
        self._path, self._manifest_path = path, path / MANIFEST_NAME
        self._written: dict[str, bytes] = {}

    def sync_files(self, files: dict[str, bytes]) -> None:
        """Write each changed file atomically, after the files that it references, and delete expired segments."""
        if files == self._written:
            return
        changed = [name for name, content in files.items() if self._written.get(name) != content]
        with convert_os_error("cannot write to it"):
            own_names = self._read_manifest()
            if new_names := files.keys() - own_names:
                if foreign := sorted(name for name in new_names if os.path.lexists(self._path / name)):
                    raise LivesubError(f"it has a {foreign[0]} that livesub did not write: remove it or use another")
                self._write_manifest(own_names := own_names | new_names)
            for name in sorted(changed, key=lambda name: (name.endswith(".m3u8"), name.startswith("master"))):
                write_atomically(self._path / name, files[name], fsync=False)
            # When this process's segments expire, a previous owner's have expired too.
            if self._written.keys() - files.keys():
                for name in (expired := set(filter(_SUBTITLE_SEGMENT_NAME.fullmatch, own_names - files.keys()))):
                    (self._path / name).unlink(missing_ok=True)
                self._write_manifest(own_names - expired)
        self._written = files

    def _read_manifest(self) -> set[str]:
        if not self._manifest_path.exists():
            return set()
        with convert_validation_error(f"its {MANIFEST_NAME} is damaged: "):
            return _Manifest.model_validate_json(self._manifest_path.read_bytes()).names

    def _write_manifest(self, names: set[str]) -> None:
        write_atomically(self._manifest_path, _Manifest(names=names).model_dump_json().encode())
