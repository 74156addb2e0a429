"""Reads users' text files."""

from pathlib import Path

import chardet

from livesub.errors import LivesubError, UsageError, convert_os_error

# Unicode, and the code pages of Windows for European and East Asian text. With every encoding as a candidate, four
# times as many short Windows-1252 files were misread.
_ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "cp1252",
    "cp1250",
    "cp1251",
    "gb18030",
    "cp932",
    "cp949",
    "big5",
]


def decode_text(content: bytes) -> str:
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)["encoding"]
    return content.decode(encoding or "utf-8", "replace")


def read_text_file(path: Path, max_bytes: int, error_type: type[LivesubError] = UsageError) -> str:
    with convert_os_error(f"cannot read {path}", error_type), path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise error_type(f"{path} is over the limit of {max_bytes // 10**6} MB: shorten or split it")
    return decode_text(content)
