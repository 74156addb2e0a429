"""Checks a subtitle file and caption POSTs, which fail over between gateways with their session."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pysubs2

from livesub.client import Commit
from tests.chaos.workload import TIMEOUT_S, InvariantError
from tests.support.caption_server import MockCaptionServer


class OutputChecker:
    def __init__(self, directory: Path, caption_server: MockCaptionServer) -> None:
        self._file, self._caption_server = directory / "record.srt", caption_server

    @staticmethod
    def build_settings(directory: Path) -> dict[str, Any]:
        return {"output_dir": directory, "allow_hosts": "127.0.0.1"}

    def build_specs(self, lang: str) -> dict[str, dict[str, str]]:
        return {
            "record": {"kind": "file", "lang": lang, "path": self._file.name},
            "meeting": {"kind": "zoom", "lang": lang, "url": self._caption_server.url},
        }

    async def count_lost_captions(self, log: Sequence[Commit]) -> int:
        """Also verify that the file is complete, and that the posted captions are a subsequence of `log`."""
        await wait_until_file_matches(self._file, log)
        expected = [commit.text.split() for commit in log if commit.text]
        deadline = time.monotonic() + TIMEOUT_S
        while self._list_posted_captions()[-1:] != expected[-1:] and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        remaining = iter(expected)
        if unexpected := [words for words in self._list_posted_captions() if words not in remaining]:
            raise InvariantError(f"the caption {unexpected[0]} was posted twice or out of order")
        return len(expected) - len(self._list_posted_captions())

    def _list_posted_captions(self) -> list[list[str]]:
        return [words for body in self._caption_server.accepted.values() if (words := body.split())]


async def wait_until_file_matches(path: Path, log: Sequence[Commit]) -> None:
    text, deadline = "".join(commit.text for commit in log).split(), time.monotonic() + TIMEOUT_S
    while [word for cue in pysubs2.load(path) for word in cue.plaintext.split()] != text:
        if time.monotonic() > deadline:
            raise InvariantError(f"{path.name} does not match its log")
        await asyncio.sleep(0.5)
