"""Rendering of commits as text, JSON lines, SubRip, WebVTT and IMSC."""

import html
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from livesub.config.plans import LayoutOptions
from livesub.errors import UsageError
from livesub.subtitles.layout import RIGHT_TO_LEFT_MARK, Cue, Layout
from livesub.v1.messages_pb2 import Commit

_JSON_FIELDS = ("lang", "seq", "text", "audio_ms", "wall_ms", "start_ms", "end_ms", "final")
_OPTIONAL_JSON_FIELDS = ("clear", "gap", "gap_reason", "source_lang", "last", "error")


class Format(ABC):
    """The header, the `render_commit` results so far and the tail always form a complete document."""

    def render_header(self) -> str:
        return ""

    @abstractmethod
    def render_commit(self, commit: Commit) -> str:
        """Return the output that `commit` finalizes."""

    def render_tail(self) -> str:
        """Return the end of the document, which later commits may change."""
        return ""


class JsonLines(Format):
    def render_commit(self, commit: Commit) -> str:
        return json.dumps(get_commit_fields(commit), ensure_ascii=False, separators=(",", ":")) + "\n"


class PlainText(Format):
    """One sentence per line. A change of language also ends a line; `labelled` prefixes each with its language."""

    def __init__(self, labelled: bool) -> None:
        self._labelled = labelled
        self._line_lang = ""

    def render_commit(self, commit: Commit) -> str:
        text = strip_control_characters(commit.text)
        if text and commit.lang != self._line_lang:
            text = self.render_tail() + f"[{commit.lang}] " * self._labelled + text.lstrip()
            self._line_lang = commit.lang
        if commit.final and commit.lang == self._line_lang:
            text, self._line_lang = text + "\n", ""
        return text

    def render_tail(self) -> str:
        return "\n" if self._line_lang else ""


class SubtitleFormat(Format):
    """One language's cues. The last cue stays in the tail while it can grow."""

    def __init__(self, lang: str, options: LayoutOptions) -> None:
        self._lang, self._layout, self._finalized_count = lang, Layout(lang, options, None), 0

    def render_commit(self, commit: Commit) -> str:
        self._layout.add_commit(commit)
        cues, first_number = self._layout.pop_finalized_cues(), self._finalized_count + 1
        self._finalized_count += len(cues)
        return "".join(self._render_cue(cue, number) for number, cue in enumerate(cues, first_number))

    def render_tail(self) -> str:
        return self._render_cue(cue, self._finalized_count + 1) if (cue := self._layout.next_cue) else ""

    @abstractmethod
    def _render_cue(self, cue: Cue, number: int) -> str: ...


class SubRip(SubtitleFormat):
    def _render_cue(self, cue: Cue, number: int) -> str:
        timing = _format_timing(cue).replace(".", ",")
        return _render_block(str(number), timing, map(_replace_subrip_markup, cue.lines))


class WebVtt(SubtitleFormat):
    def render_header(self) -> str:
        return "WEBVTT\n\n"

    def _render_cue(self, cue: Cue, number: int) -> str:
        return _render_block(str(number), _format_timing(cue), map(_escape_markup, cue.lines))


class Imsc(SubtitleFormat):
    def render_header(self) -> str:
        return f"""<?xml version="1.0" encoding="UTF-8"?>
<tt xmlns="http://www.w3.org/ns/ttml" xmlns:ttp="http://www.w3.org/ns/ttml#parameter"
    xmlns:tts="http://www.w3.org/ns/ttml#styling" xml:lang="{html.escape(self._lang)}" ttp:timeBase="media"
    ttp:contentProfiles="http://www.w3.org/ns/ttml/profile/imsc1.1/text">
<head>
<styling><style xml:id="text" tts:color="white" tts:backgroundColor="black"/></styling>
<layout>
<region xml:id="bottom" tts:origin="5% 55%" tts:extent="90% 40%" tts:displayAlign="after"
    tts:textAlign="center" tts:fontFamily="proportionalSansSerif" tts:fontSize="80%"/>
</layout>
</head>
<body region="bottom"><div>
"""

    def render_tail(self) -> str:
        return super().render_tail() + "</div></body></tt>\n"

    def _render_cue(self, cue: Cue, number: int) -> str:
        text = "<br/>".join(f'<span style="text">{_escape_markup(line)}</span>' for line in cue.lines)
        direction = ' tts:direction="rtl"' * _is_right_to_left(cue)
        return (
            f'<p begin="{format_timestamp(cue.start_ms)}" end="{format_timestamp(cue.end_ms)}"{direction}>{text}</p>\n'
        )


SUBTITLE_FORMATS: dict[str, type[SubRip | WebVtt | Imsc]] = {"srt": SubRip, "vtt": WebVtt, "ttml": Imsc}
FORMATS = ("text", "jsonl", *SUBTITLE_FORMATS)


def create_format(name: str, lang: str, options: LayoutOptions, labelled: bool = False) -> Format:
    if name not in FORMATS:
        raise UsageError(f"unknown format {name!r}: use {', '.join(FORMATS)}")
    if name in SUBTITLE_FORMATS:
        return SUBTITLE_FORMATS[name](lang, options)
    return JsonLines() if name == "jsonl" else PlainText(labelled)


def render_document(format_name: str, lang: str, commits: Iterable[Commit], options: LayoutOptions) -> str:
    format = create_format(format_name, lang, options)
    return format.render_header() + "".join(map(format.render_commit, commits)) + format.render_tail()


def get_commit_fields(commit: Commit) -> dict[str, Any]:
    names = (*_JSON_FIELDS, *(name for name in _OPTIONAL_JSON_FIELDS if getattr(commit, name)))
    words = [{"text": word.text, "start_ms": word.start_ms, "end_ms": word.end_ms} for word in commit.words]
    return {name: getattr(commit, name) for name in names} | ({"words": words} if words else {})


def render_webvtt_cue(cue: Cue, cue_id: str) -> str:
    """Render a live cue, aligned to the start of the line because centred text would move with each word."""
    alignment = "align:right position:90%" if _is_right_to_left(cue) else "align:left position:10%"
    return _render_block(cue_id, f"{_format_timing(cue)} {alignment} size:80%", map(_escape_markup, cue.lines))


def strip_control_characters(text: str) -> str:
    """Remove characters that a terminal would interpret. Line breaks and tabs become spaces."""
    return re.sub("[\0-\x1f\x7f-\x9f]", "", re.sub("[\t-\r\x85\u2028\u2029]+", " ", text))


def _is_right_to_left(cue: Cue) -> bool:
    return cue.lines[0].startswith(RIGHT_TO_LEFT_MARK)


def _render_block(cue_id: str, timing: str, lines: Iterable[str]) -> str:
    return "\n".join((cue_id, timing, *lines, "\n"))


def _format_timing(cue: Cue) -> str:
    return f"{format_timestamp(cue.start_ms)} --> {format_timestamp(cue.end_ms)}"


def format_timestamp(ms: int) -> str:
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}.{ms % 1000:03}"


def _escape_markup(line: str) -> str:
    return html.escape(line, quote=False)


def _replace_subrip_markup(line: str) -> str:
    """SubRip has no escapes, so use full-width forms where players would parse a tag, entity or timestamp."""
    line = line.translate(str.maketrans("<>{}\\", "＜＞｛｝＼"))
    line = re.sub(
        "&[^&]*", lambda match: match[0] if html.unescape(match[0]) == match[0] else "＆" + match[0][1:], line
    )
    line = re.sub(r"(?<=\d):(?=\d\d?[.,]\d)", "：", line)
    return line + "\u2060" * line.isdigit()  # An all-digit line could be parsed as the next cue's number.
