"""Parses SubRip and WebVTT. pysubs2 would read notes as speech, and drops any text between angle brackets or braces."""

import html
import html.entities
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from livesub.gateway.feeds.cue import Cue
from livesub.text.delimited import Line, LineError

MAX_CUE_CHARACTERS = 2000

_TIMESTAMP = r"(?:(\d{1,2}):)?([0-5]?\d):([0-5]?\d)[.,](\d{1,3})"
_UNPADDED_SECONDS = re.compile(r":\d[.,]\d")
_TIMING = re.compile(rf"{_TIMESTAMP}\s*-->\s*{_TIMESTAMP}(?:\s+\w+:\S+)*")
_TIMING_CANDIDATE = re.compile(r"\d:\d.{0,12}-->|-->\s*\d+:\d|^[\d:.,]+:\d\d[.,]\d+\W+\d+:\d\d")
_VTT_BLOCK = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
_MARKUP = re.compile(
    r"""<rt>[^<]*                                # A ruby reading.
    | <\d+(?::\d\d){1,2}\.\d+>                   # A karaoke time.
    | </?\ ?(?:[bcisuv]|em|strong|font|span|lang|ruby|rt)(?:\.[\w.-]*)?\ ?>
    | <(?:v|lang)(?:\.[\w.-]*)?\s[^<>]*>
    | <(?:font|span)\s[^<>=]*=[^<>]*>
    | \{(?:\\[^{}]*|/?[biu]|[a-z]:[^{}\s]*)\}     # SubStation and MicroDVD styles.
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LINE_BREAK = re.compile(r"(?P<path>(?:\b[A-Za-z]:|\\)\\\S*)|<[bB][rR] ?/?>|\\[Nh]")
_ENTITY = re.compile(r"&(#\w{1,8};|\w+;)")


def parse_subtitles(lines: list[Line], vtt: bool) -> list[Cue]:
    """Return the cues in time order."""
    lines = [(number, line.strip()) for number, line in lines]
    if vtt:
        lines = list(_remove_vtt_metadata(lines))
    starts = [index for index, (_, line) in enumerate(lines) if _TIMING_CANDIDATE.search(line)]
    is_unpadded = any(_UNPADDED_SECONDS.search(lines[start][1]) for start in starts)
    cues = []
    for start, stop in pairwise([*starts, len(lines)]):
        body = [line for _, line in lines[start + 1 : stop]]
        if not vtt and stop < len(lines):
            body = _remove_next_cue_number(body)
        cues.append(_parse_cue(*lines[start], "\n".join(filter(None, body)), is_unpadded))
    _check_numbered_cues(lines)
    return _remove_rolled_text(sorted(cues, key=lambda cue: cue.start_ms))


def _remove_vtt_metadata(lines: list[Line]) -> Iterator[Line]:
    """Drop the header, notes, styles and cue names."""
    skipping = False
    for (_, before), (number, line), (_, after) in zip([(0, ""), *lines], lines, [*lines[1:], (0, "")], strict=False):
        if not line or _TIMING_CANDIDATE.search(line):
            skipping = False
        elif not before and (_VTT_BLOCK.match(line) or _TIMING_CANDIDATE.search(after)):
            skipping = True
        if not skipping:
            yield number, line


def _remove_next_cue_number(body: list[str]) -> list[str]:
    """Drop the number of the next cue, but not a number that is this cue's last line."""
    nonempty_indexes = [index for index, line in enumerate(body) if line]
    if (
        nonempty_indexes
        and body[last := nonempty_indexes[-1]].isdigit()
        and (last == len(body) - 1 or "" in body[:last])
    ):
        return body[:last]
    return body


def _check_numbered_cues(lines: list[Line]) -> None:
    """Reject a numbered cue whose timing is missing or unrecognizable."""
    for (_, before), (_, line), (number, after) in zip([(0, ""), *lines], lines, lines[1:], strict=False):
        if not before and line.isdigit() and after and not _TIMING_CANDIDATE.search(after):
            raise _create_timing_error(number, after)


def _create_timing_error(number: int, line: str) -> LineError:
    return LineError(number, line, "is not a cue's timing; write it like 00:00:01,000 --> 00:00:02,500")


def _parse_cue(number: int, timing: str, text: str, is_unpadded: bool) -> Cue:
    """Microsoft Teams pads no field, so its 0:0:2.50 is 2 s and 50 ms."""

    def convert_to_ms(hours: str, minutes: str, seconds: str, fraction: str) -> int:
        whole_s = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
        return whole_s * 1000 + int(fraction if is_unpadded else fraction.ljust(3, "0"))

    if not (match := _TIMING.fullmatch(timing)):
        raise _create_timing_error(number, timing)
    if len(text) > MAX_CUE_CHARACTERS:
        raise LineError(number, text, f"is over the limit of {MAX_CUE_CHARACTERS} characters; split the cue")
    text = _LINE_BREAK.sub(lambda match: match["path"] or "\n", _MARKUP.sub("", text))
    text = _ENTITY.sub(_unescape_entity, text)
    lines = (" ".join(line.split()) for line in text.split("\n"))
    fields = match.groups("0")
    return Cue(number, convert_to_ms(*fields[:4]), convert_to_ms(*fields[4:]), "\n".join(filter(None, lines)))


def _unescape_entity(match: re.Match[str]) -> str:
    return html.unescape(match[0]) if match[1][0] == "#" else html.entities.html5.get(match[1], match[0])


def _remove_rolled_text(cues: list[Cue]) -> list[Cue]:
    """In rolling captions, most cues begin with the previous one's last lines, and some then add text."""
    cues = [cue for cue in cues if cue.text]
    lengths = [_measure_overlap(*pair) for pair in pairwise(cues)]
    partial_count = sum(0 < length < len(cue.text) for length, cue in zip(lengths, cues[1:], strict=True))
    overlap_count = sum(map(bool, lengths))
    if not partial_count or overlap_count < 2 or 2 * overlap_count <= len(lengths):
        return cues
    return [cues[0], *(replace(cue, text=cue.text[length:]) for length, cue in zip(lengths, cues[1:], strict=True))]


def _measure_overlap(previous: Cue, cue: Cue) -> int:
    """Return the length of the longest run of `previous`'s last lines with which `cue` begins."""
    lines, text = previous.text.split("\n"), cue.text.replace("\n", " ") + " "
    suffixes = (" ".join(lines[index:]) for index in range(len(lines)))
    return next((len(suffix) for suffix in suffixes if text.startswith(suffix + " ")), 0)
