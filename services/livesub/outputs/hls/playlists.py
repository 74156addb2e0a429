"""Parses and renders playlists (RFC 8216) line by line, so that unknown tags are preserved."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import urljoin

from livesub.errors import UsageError
from livesub.text.languages import get_language_name

MASTER_NAME = "master.m3u8"
DATE_TAG = "#EXT-X-PROGRAM-DATE-TIME"
_DEFAULT_SUBTITLE_GROUP = "livesub"
_VARIANT_TAG = "#EXT-X-STREAM-INF"
_PLAYLIST_URI_TAGS = {"#EXT-X-MEDIA", "#EXT-X-I-FRAME-STREAM-INF", "#EXT-X-IMAGE-STREAM-INF"}
_HEADER_TAGS = {"VERSION", "INDEPENDENT-SEGMENTS", "I-FRAMES-ONLY", "IMAGES-ONLY", "START"}
# Tags that are invalid for a delayed sliding window, or that would let a player bypass the delay.
_DROPPED_TAGS = {"PLAYLIST-TYPE", "ALLOW-CACHE", "SERVER-CONTROL", "PART", "PART-INF", "PRELOAD-HINT"}
_DROPPED_TAGS |= {"RENDITION-REPORT", "CONTENT-STEERING"}
_ATTRIBUTE = re.compile(r'(?<=[:,]) *([A-Z0-9-]+)=("[^"]*"|[^,]*)')
_PUBLISHED_FILE_LINK = re.compile(r'(?m)(?:^|(?<=URI="))(?:media|subtitles)-[\w-]+\.(?:m3u8|vtt)(?="|$)')


@dataclass(frozen=True)
class Location:
    """A resource, or a byte range of it if `length` is set."""

    url: str
    offset: int = 0
    length: int | None = None

    @property
    def end_offset(self) -> int:
        return self.offset + (self.length or 0)

    @property
    def request_headers(self) -> dict[str, str]:
        return {"Range": f"bytes={self.offset}-{self.end_offset - 1}"} if self.length else {}


@dataclass(frozen=True)
class Segment:
    sequence: int
    discontinuity_sequence: int
    duration_s: float
    location: Location
    tags: tuple[str, ...] = ()
    init_section: Location | None = None
    inherited_tags: tuple[str, ...] = ()  # The KEY and MAP tags that apply to it.


@dataclass(frozen=True)
class MediaPlaylist:
    target_duration_s: int
    headers: tuple[str, ...]
    segments: Sequence[Segment]
    ended: bool = False


def format_media_name(index: int) -> str:
    return f"media-{index}.m3u8"


def format_subtitles_name(lang: str, sequence: int | None = None) -> str:
    return f"subtitles-{lang}.m3u8" if sequence is None else f"subtitles-{lang}-{sequence}.vtt"


def add_token_to_links(playlist: str, token: str) -> str:
    """A player drops the query when it follows a relative link. Links to the origin do not get `token`."""
    return _PUBLISHED_FILE_LINK.sub(lambda match: f"{match[0]}?token={token}", playlist)


def parse_location(url: str, byte_range: str | None, default_offset: int = 0) -> Location:
    """`byte_range` is LENGTH[@OFFSET], as in the BYTERANGE tag and attribute."""
    length, _, offset = (byte_range or "").partition("@")
    return Location(url, int(offset or default_offset), int(length)) if length else Location(url)


class MasterPlaylist:
    """The origin's master playlist, rewritten to reference the delayed copies. A media playlist becomes one variant."""

    def __init__(self, text: str, url: str) -> None:
        lines = _split_lines(text)
        if not any(_get_tag(line) == _VARIANT_TAG for line in lines):
            lines = [f"{_VARIANT_TAG}:BANDWIDTH=5000000", url]  # BANDWIDTH is required, but unused with one variant.
        self.urls: list[str] = []  # Of the origin's media playlists, indexed like their copies.
        self._lines: list[str] = []
        variants: list[tuple[bool, int]] = []
        attributes: dict[str, str] = {}
        for line in lines:
            if not line.startswith("#"):
                index = self._register_url(_resolve_url(url, line))
                variants.append(("RESOLUTION" not in attributes, index))
                line = format_media_name(index)
            elif _get_tag(line) == _VARIANT_TAG:
                attributes = _parse_attributes(line)
                line += "" if "SUBTITLES" in attributes else f',SUBTITLES="{_DEFAULT_SUBTITLE_GROUP}"'
                if "SUBTITLES" not in _parse_attributes(line):  # An unterminated quote has consumed it.
                    raise UsageError("the master playlist is malformed")
            elif _get_tag(line) in _PLAYLIST_URI_TAGS and (uri := _parse_attributes(line).get("URI")):
                line = _replace_uri(line, format_media_name(self._register_url(_resolve_url(url, uri))))
            self._lines.append(line if _get_tag(line) in _PLAYLIST_URI_TAGS else _make_uri_absolute(line, url))
        if not variants:
            raise UsageError("the master playlist has no variant")
        self.reference_index = min(variants)[1]  # The variant with whose segments the subtitles are aligned.

    def _register_url(self, url: str) -> int:
        if url not in self.urls:
            self.urls.append(url)
        return self.urls.index(url)

    def render_with_subtitles(self, langs: Sequence[str]) -> str:
        """Add `langs` to every subtitle group, because a variant can reference only one group."""
        variants = [index for index, line in enumerate(self._lines) if _get_tag(line) == _VARIANT_TAG]
        groups = dict.fromkeys(_parse_attributes(self._lines[index])["SUBTITLES"] for index in variants)
        added = [
            f'#EXT-X-MEDIA:TYPE=SUBTITLES,GROUP-ID="{group}",NAME="{get_language_name(lang)} (live)",'
            f'LANGUAGE="{lang}",DEFAULT=NO,AUTOSELECT=YES,URI="{format_subtitles_name(lang)}"'
            for group in groups
            for lang in langs
        ]
        return _join_lines([*self._lines[: variants[0]], *added, *self._lines[variants[0] :]])


def parse_media_playlist(text: str, url: str) -> MediaPlaylist:
    try:
        return _parse_media_lines(_split_lines(text), url)
    except ValueError, KeyError, OverflowError:
        raise UsageError("the media playlist is malformed") from None


def _parse_media_lines(lines: list[str], url: str) -> MediaPlaylist:
    target_duration_s = sequence = discontinuity_sequence = 0
    duration_s, byte_range, offset = math.nan, "", 0
    init_section = None
    headers, segments = [], []
    tags: list[str] = []
    key_tags: dict[str, str] = {}
    map_tags: tuple[str, ...] = ()
    for line in lines:
        tag, _, value = line.partition(":")
        match tag.removeprefix("#EXT-X-") if line.startswith("#") else None:
            case None:
                if not 0 <= duration_s <= 3600:
                    raise ValueError
                location = parse_location(_resolve_url(url, line), byte_range, offset)
                inherited = (*map_tags, *key_tags.values())
                segments.append(
                    Segment(
                        sequence, discontinuity_sequence, duration_s, location, tuple(tags), init_section, inherited
                    )
                )
                sequence, duration_s, byte_range, offset, tags = sequence + 1, math.nan, "", location.end_offset, []
            case "TARGETDURATION":
                target_duration_s = math.ceil(float(value))
            case "MEDIA-SEQUENCE":
                sequence = int(value)
            case "DISCONTINUITY-SEQUENCE":
                discontinuity_sequence += int(value)
            case "DISCONTINUITY":
                discontinuity_sequence += 1
            case "#EXTINF":
                duration_s = float(value.partition(",")[0])
            case "BYTERANGE":
                byte_range = value
            case "MAP":
                attributes = _parse_attributes(line)
                init_section = parse_location(_resolve_url(url, attributes["URI"]), attributes.get("BYTERANGE"))
                map_tags = (*key_tags.values(), _make_uri_absolute(line, url))  # Preceding keys apply to it.
            case "KEY":
                attributes = _parse_attributes(line)
                if attributes["METHOD"] == "NONE":
                    key_tags.clear()
                key_tags[attributes.get("KEYFORMAT", "identity")] = _make_uri_absolute(line, url)
            case name if name in _HEADER_TAGS:
                headers.append(line)
            case name if name != "ENDLIST":
                tags.append(_make_uri_absolute(line, url))
    if not 0 <= target_duration_s <= 3600:
        raise ValueError
    return MediaPlaylist(max(target_duration_s, 1), tuple(headers), segments, "#EXT-X-ENDLIST" in lines)


def render_media_playlist(playlist: MediaPlaylist) -> str:
    previous = first = playlist.segments[0]
    lines = [
        *playlist.headers,
        f"#EXT-X-TARGETDURATION:{playlist.target_duration_s}",
        f"#EXT-X-MEDIA-SEQUENCE:{first.sequence}",
        f"#EXT-X-DISCONTINUITY-SEQUENCE:{first.discontinuity_sequence}",
    ]
    for segment in playlist.segments:
        discontinuity_count = segment.discontinuity_sequence - previous.discontinuity_sequence
        lines += ["#EXT-X-DISCONTINUITY"] * discontinuity_count
        if segment is first or discontinuity_count or segment.inherited_tags != previous.inherited_tags:
            lines += segment.inherited_tags
        lines += [*segment.tags, f"#EXTINF:{segment.duration_s:.6f},"]
        if segment.location.length is not None:
            lines.append(f"#EXT-X-BYTERANGE:{segment.location.length}@{segment.location.offset}")
        lines.append(_strip_credentials(segment.location.url))
        previous = segment
    return _join_lines(lines + ["#EXT-X-ENDLIST"] * playlist.ended)


def _split_lines(text: str) -> list[str]:
    first, *rest = (line.strip() for line in text.split("\n"))
    if first != "#EXTM3U":
        raise UsageError("it is not an HLS playlist")
    if any(_get_tag(line) == "#EXT-X-DEFINE" for line in rest):
        raise UsageError("playlists with variables (EXT-X-DEFINE) are not supported")
    return [line for line in rest if line and _get_tag(line).removeprefix("#EXT-X-") not in _DROPPED_TAGS]


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join(["#EXTM3U", *lines, ""])


def _get_tag(line: str) -> str:
    return line.partition(":")[0]


def _parse_attributes(line: str) -> dict[str, str]:
    return {name: value.strip('"') for name, value in _ATTRIBUTE.findall(line)}


def _replace_uri(line: str, uri: str) -> str:
    return _ATTRIBUTE.sub(lambda match: f'URI="{uri}"' if match[1] == "URI" else match[0], line)


def _make_uri_absolute(line: str, base_url: str) -> str:
    uri = _parse_attributes(line).get("URI")
    return _replace_uri(line, _strip_credentials(_resolve_url(base_url, uri))) if uri else line


def _resolve_url(base_url: str, uri: str) -> str:
    try:
        return urljoin(base_url, uri)
    except ValueError:
        raise UsageError("the playlist contains an invalid URL") from None


def _strip_credentials(url: str) -> str:
    """A relative link inherits the user name and password of the playlist's URL."""
    return re.sub(r"^(\w+://)[^/?#]*@", r"\1", url)
