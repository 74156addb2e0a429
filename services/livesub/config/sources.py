"""Reading of raw setting values from environment variables and a TOML file."""

import os
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from livesub.errors import UsageError
from livesub.text.files import read_text_file

MAX_FILE_BYTES = 8_000_000
MAX_LINE_CHARACTERS = 10_000  # tomllib's time and memory are quadratic in the length of a dotted key.


def read_environment(prefix: str) -> dict[str, str]:
    """Return the non-empty variables with `prefix`. An env file may leave whitespace or quotes around a value."""
    values = {name: value.strip() for name, value in os.environ.items() if name.startswith(prefix)}
    for name, value in values.items():
        if len(value) > 1 and value[0] + value[-1] in ('""', "''", "“”"):
            raise UsageError(f"the value of {name} has quotes around it: remove them")
    return {name.removeprefix(prefix).lower(): value for name, value in values.items() if value}


def read_toml(path: Path, path_settings: Collection[str]) -> dict[str, Any]:
    """Parse the file. Resolve `path_settings` and the paths of its sessions against the file's directory."""
    values = _parse_toml(path)

    def resolve_paths(table: Any, *names: str, only_existing: bool = False) -> None:
        for name in names if isinstance(table, dict) else ():
            if not isinstance(value := table.get(name), str) or value in ("", "-") or "://" in value:
                continue
            if any(char < " " for char in value):  # "lists\new.csv" contains a line break.
                raise UsageError(f"{path}: {name} contains a control character: write paths with /, not \\")
            resolved = path.absolute().parent / os.path.expanduser(value)  # noqa: PTH111 (Path.expanduser raises)
            if not only_existing or value.startswith((".", "~")) or os.path.lexists(resolved):
                table[name] = str(resolved)

    resolve_paths(values, *path_settings)
    resolve_paths(values, "asr_model", "aligner_model", "mt_model", only_existing=True)  # Else it is a hub name.
    sessions = values.get("sessions")
    for session in sessions if isinstance(sessions, list) else ():
        resolve_paths(session, "glossary", "blocklist", "feed")
        if isinstance(session, dict):
            resolve_paths(session.get("feed"), "url")
            outputs = session.get("outputs")
            for output in outputs.values() if isinstance(outputs, dict) else ():
                resolve_paths(output, "path", "folder")
    return {name: value for name, value in values.items() if value != "" or name not in path_settings}


def _parse_toml(path: Path) -> dict[str, Any]:
    text = read_text_file(path, MAX_FILE_BYTES)
    for line_number, line in enumerate(text.splitlines(), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UsageError(f"{path}, line {line_number} is over {MAX_LINE_CHARACTERS} characters: split it")
    try:
        return tomllib.loads(re.sub("\r\n?", "\n", text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
