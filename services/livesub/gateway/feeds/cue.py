"""A span of timed text, as a file gives it."""

from dataclasses import dataclass

from livesub.text.delimited import CONTROL, LineError


@dataclass(frozen=True)
class Cue:
    line: int
    start_ms: int
    end_ms: int
    text: str

    def __post_init__(self) -> None:
        if CONTROL.search(self.text):
            raise LineError(self.line, self.text, "contains a control character; remove it")
        if self.end_ms < self.start_ms:
            times = f"ends at {self.end_ms / 1000} s, before its start at {self.start_ms / 1000} s"
            raise LineError(self.line, self.text, f"{times}; correct the times")
        if self.end_ms >= 2**64:
            raise LineError(self.line, self.text, "has a time that is out of range; correct the times")
