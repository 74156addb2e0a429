"""The latest entries that this process has written. If NATS loses its store, they let running sessions continue."""

from collections import OrderedDict, deque

from livesub.bus.base import Entry
from livesub.bus.subjects import get_log_kind
from livesub.text.languages import VERBATIM

MAX_SUBJECTS, MAX_ENTRIES, MAX_BYTES = 10_000, 64, 700_000  # The last two are per subject.
_KINDS = {"audio", "transcript", "commit", VERBATIM, "owner"}  # A session's owner restores its other records.


class RecentWrites:
    def __init__(self) -> None:
        self._logs = OrderedDict[str, tuple[deque[Entry[bytes]], int]]()  # With their sizes, by last write.

    def record_entry(self, subject: str, entry: Entry[bytes], after: int | None) -> None:
        if get_log_kind(subject) not in _KINDS:
            return
        entries, size = self._logs.pop(subject, (deque(), 0))
        if entries and entries[-1].position != after:  # Another writer came between.
            entries, size = deque(), 0
        entries.append(entry)
        size += len(entry.message)
        while len(entries) > MAX_ENTRIES or (size > MAX_BYTES and len(entries) > 1):
            size -= len(entries.popleft().message)
        self._logs[subject] = entries, size
        if len(self._logs) > MAX_SUBJECTS:
            self._logs.popitem(last=False)

    def forget_subject(self, subject: str) -> None:
        self._logs.pop(subject, None)

    def list_logs(self) -> list[tuple[str, list[Entry[bytes]]]]:
        return [(subject, list(entries)) for subject, (entries, _) in self._logs.items()]
