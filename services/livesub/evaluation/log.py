"""Converts a recording's commits to a record of OmniSTEval's log format."""

from collections.abc import Sequence
from typing import Any

import regex

from livesub.v1.messages_pb2 import Commit


def build_log_record(
    name: str, length_ms: int, commits: Sequence[Commit], by_word: bool, real_clock: bool
) -> dict[str, Any]:
    """Give each word, or each character unless `by_word`, a delay. `erased` counts words extended after display."""
    text, erased_count, unit_commits = "", 0, list[Commit]()
    for commit in commits:
        new_text = commit.text if by_word else "".join(commit.text.split())
        continues_word = by_word and bool(text) and regex.match(r"\S", new_text) is not None
        erased_count += continues_word and regex.match(r"\S*\w", new_text) is not None
        unit_commits += [commit] * (len(new_text.split()) - continues_word if by_word else len(new_text))
        text += new_text
    record = {"source": name, "prediction": text, "delays": [commit.audio_ms for commit in unit_commits]}
    if real_clock:
        record["elapsed"] = [commit.wall_ms for commit in unit_commits]
    return record | {"source_length": length_ms, "erased": erased_count}
