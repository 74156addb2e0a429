"""Extracts code blocks and shell commands from the project's Markdown pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(page):
    """Return (language, code) for each fenced block of `page`, a path relative to the repository root."""
    return CODE_BLOCK.findall((ROOT / page).read_text())


def split_commands(script):
    return script.replace("\\\n", " ").splitlines()
