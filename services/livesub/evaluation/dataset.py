"""Data sets in the IWSLT long-form layout: `audio-segments.yaml`, `ref/<lang>.txt` and `audio/`."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, Field, TypeAdapter, model_validator

from livesub.config.validation import convert_validation_error
from livesub.errors import UsageError
from livesub.text.delimited import CONTROL, LineError, split_numbered_lines
from livesub.text.files import decode_text
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Word

type Seconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


class Segment(BaseModel):
    wav: str = Field(min_length=1, max_length=255)
    offset: Seconds
    duration: Seconds

    @model_validator(mode="before")
    @classmethod
    def _reject_decimal_comma(cls, values: Any) -> Any:
        """Between braces, YAML reads `offset: 1,5` as an offset of 1 and a key 5."""
        if isinstance(values, dict) and any(key[:1].isdigit() and not values[key] for key in values):
            raise ValueError("a number contains a comma; write it like 1200.5")
        return values


@dataclass(frozen=True)
class DatasetRecording:
    name: str
    segment_indices: range  # Also the line indices in each reference.


class Dataset:
    def __init__(self, directory: Path, selection: str | None = None) -> None:
        """`selection` lists 1-based positions and ranges of recordings, such as `1,3,5-9`."""
        self.directory = directory
        segments_path = self._find_file("audio-segments.yaml", "ref_segments.yaml")
        self.segments = _read_segments(segments_path)
        self.recordings, end = [], 0
        for name, group in itertools.groupby(segment.wav for segment in self.segments):
            self.recordings.append(DatasetRecording(name, range(end, end := end + len(list(group)))))
        if not self.recordings or len({recording.name for recording in self.recordings}) < len(self.recordings):
            raise UsageError(f"{segments_path} must list each recording's segments together")
        if selection:
            self.recordings = [self.recordings[index] for index in _parse_selection(selection, len(self.recordings))]

    @property
    def selected_segments(self) -> list[Segment]:
        return [self.segments[index] for recording in self.recordings for index in recording.segment_indices]

    def has_audio(self) -> bool:
        return (self.directory / "audio").is_dir()

    def get_audio_path(self, recording: DatasetRecording) -> Path:
        return self._find_file(f"audio/{Path(recording.name).name}")

    def has_reference(self, lang: str) -> bool:
        return (self.directory / f"ref/{lang}.txt").is_file()

    def read_reference(
        self, lang: str, recordings: list[DatasetRecording] | None = None, *fallback_names: str
    ) -> list[str]:
        path = self._find_file(f"ref/{lang}.txt", *fallback_names)
        # Preserve spaces inside a line: OmniSTEval counts words by them.
        lines = [line.strip() for line in _read_text(path).removesuffix("\n").split("\n")]
        quoted_lines = [line for line in lines if '"' in line]
        if any('""' in line for line in quoted_lines) and all(map(_QUOTED_CELL.fullmatch, quoted_lines)):
            raise UsageError(f"{path} has a spreadsheet's quotes around its lines: save it from a text editor")
        while len(lines) > len(self.segments) and not lines[-1]:
            lines.pop()
        if len(lines) != len(self.segments):
            raise UsageError(f"{path} has {len(lines)} lines for {len(self.segments)} segments")
        return [lines[index] for recording in recordings or self.recordings for index in recording.segment_indices]

    def read_timed_words(self, recording: DatasetRecording, lang: str) -> list[Word]:
        """Return the transcript, with each segment's duration divided among its words in proportion to their length."""
        words = []
        for index, line in zip(recording.segment_indices, self.read_reference(lang, [recording]), strict=True):
            segment, texts = self.segments[index], split_words(" " + line)
            offsets = list(itertools.accumulate(map(len, texts), initial=0))
            times = [
                round((segment.offset + segment.duration * offset / max(offsets[-1], 1)) * 1000) for offset in offsets
            ]
            words += [
                Word(text=text, start_ms=start, end_ms=end)
                for text, (start, end) in zip(texts, itertools.pairwise(times), strict=True)
            ]
        return words

    def _find_file(self, *names: str) -> Path:
        for name in names:
            if (path := self.directory / name).is_file():
                return path
        raise UsageError(f"{self.directory} has no {names[0]}")


def _format_location(location: Sequence[int | str]) -> str:
    return ", ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in location) or "the segments"


def _read_segments(segments_path: Path) -> list[Segment]:
    try:
        with convert_validation_error(f"{segments_path}: ", format_location=_format_location):
            # Load every value as a string: otherwise YAML would read an offset of 010 as 8 and a recording 001 as 1.
            return TypeAdapter(list[Segment]).validate_python(yaml.load(_read_text(segments_path), yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{segments_path}{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{segments_path} is not valid YAML: {str(error).splitlines()[0]}") from None


def _read_text(path: Path) -> str:
    try:
        text = decode_text(path.read_bytes())
        for number, line in split_numbered_lines(text):
            if CONTROL.search(line):
                raise LineError(number, line, "contains a control character; remove it")
        return text
    except LineError as error:
        raise UsageError(f"{path}, {error}") from None


def _parse_selection(text: str, count: int) -> list[int]:
    indices: set[int] = set()
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= count:
            raise UsageError(f"--talks: {part!r} is not a position or range from 1 to {count}")
        indices.update(range(int(match[1]) - 1, int(match[2] or match[1])))
    return sorted(indices)
