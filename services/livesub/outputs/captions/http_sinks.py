"""YouTube Live and Zoom, which accept captions as numbered POSTs to a secret URL."""

import re
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from typing import ClassVar

import httpx2
from babel.core import get_global, parse_locale

from livesub.config.plans import CaptionOutput, LayoutOptions
from livesub.errors import UnavailableError, UsageError
from livesub.outputs.captions.caption_sink import Caption, CaptionSink
from livesub.subtitles.formats import strip_control_characters
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Commit

MAX_RESPONSE_BYTES = 4096
YOUTUBE_EPOCH_S, YOUTUBE_SEQ_PER_S = 1_750_000_000, 4  # Sequence numbers fit in 31 bits until 2042.


class _HttpCaptionSink(CaptionSink):
    """Each POST appends to the previous text, and the platform wraps the lines."""

    schemes = ("https", "http")
    caption_ttl_s = 30
    status_messages: ClassVar[dict[int, str]] = {}

    def __init__(self, spec: CaptionOutput, restrictions: AccessRestrictions) -> None:
        super().__init__(spec, restrictions)
        layout_fields = LayoutOptions.model_fields
        if spec.model_dump(include=set(layout_fields), exclude_defaults=True):
            raise UsageError(f"{self.name} lays captions out itself: leave {', '.join(layout_fields)} unset")
        self._client = restrictions.create_async_http_client(timeout=None)
        self._seq: int | None = None
        self._last_caption: Caption | None = None

    @abstractmethod
    async def _get_last_seq(self) -> int: ...

    @abstractmethod
    async def _post_caption(self, caption: Caption, seq: int) -> None: ...

    async def generate_captions(self, commits: AsyncIterator[Commit]) -> AsyncGenerator[Caption]:
        due_at, line_is_open = 0.0, True  # A previous owner may have started the line.
        async for commit in commits:
            text = strip_control_characters(commit.text)
            text = text if line_is_open else text.lstrip()
            line_is_open |= bool(text)
            if line_is_open and (commit.final or commit.gap or commit.clear):
                text, line_is_open = text + "\n", False
            lag_s = max(0, commit.audio_ms - commit.start_ms) / 1000
            wait_s = max(0, self._spec.delay_s - lag_s) if commit.text else 0
            due_at = max(0 if commit.clear else due_at, time.monotonic() + wait_s)
            if text:
                yield Caption(text, due_at, commit.seq + 1)

    async def connect(self) -> None:
        if self._seq is None:
            self._seq = await self._get_last_seq()

    async def send_caption(self, caption: Caption) -> None:
        assert self._seq is not None
        if caption is not self._last_caption:
            self._seq, self._last_caption = self._seq + 1, caption
        await self._post_caption(caption, self._seq)

    async def aclose(self) -> None:
        await self._client.aclose()

    def _build_url(self, **parameters: object) -> httpx2.URL:
        """Set query `parameters`. The rest of the query is signed, so it must not be re-encoded."""
        pairs = self._url.query.decode().split("&")
        kept = [pair for pair in pairs if pair and pair.partition("=")[0] not in parameters]
        added = [f"{name}={value}" for name, value in parameters.items()]
        return self._url.copy_with(query="&".join(kept + added).encode())

    async def _send_request(self, method: str, url: httpx2.URL, body: str = "", media_type: str = "") -> bytes:
        """Redirects are not followed: most would turn a POST into a GET and silently lose the caption."""
        headers = {"Accept-Encoding": "identity"} | ({"Content-Type": media_type} if media_type else {})
        content = b""
        try:
            async with self._client.stream(
                method, url, content=body, headers=headers, follow_redirects=False
            ) as response:
                async for chunk in response.aiter_raw():
                    if len(content := content + chunk) > MAX_RESPONSE_BYTES:
                        break
        except httpx2.HTTPError as error:
            raise UnavailableError(f"cannot reach {self.name}: {type(error).__name__}") from None
        if not response.is_success:
            status = response.status_code
            message = self.status_messages.get(status, httpx2.codes.get_reason_phrase(status))
            raise UnavailableError(f"{self.name} answered {status}: {message}")
        return content


class YouTubeSink(_HttpCaptionSink):
    name = "YouTube"

    async def _get_last_seq(self) -> int:
        """YouTube has no query for it. The clock advances faster than captions, so this exceeds any earlier `seq`."""
        return int((time.time() - YOUTUBE_EPOCH_S) * YOUTUBE_SEQ_PER_S)

    async def _post_caption(self, caption: Caption, seq: int) -> None:
        timestamp = caption.due_at_utc.replace(tzinfo=None).isoformat(timespec="milliseconds")
        # The format has one tag and no escapes.
        text = re.sub(r"(?i)<(?=\s*/?\s*br\b)", "\u2039", caption.text).replace("\n", "<br>")
        await self._send_request("POST", self._build_url(seq=seq), f"{timestamp}\n{text}\n", "text/plain")


class ZoomSink(_HttpCaptionSink):
    name = "Zoom"
    status_messages: ClassVar = {400: "the meeting has not begun", 403: "the caption URL is wrong or has expired"}

    async def _get_last_seq(self) -> int:
        content = await self._send_request("GET", self._url.copy_with(path=self._url.path.rstrip("/") + "/seq"))
        try:
            return int(content.strip() or 0)
        except ValueError:
            raise UnavailableError("Zoom returned no sequence number: check the caption URL") from None

    async def _post_caption(self, caption: Caption, seq: int) -> None:
        lang = {} if "lang" in self._url.params else {"lang": _get_zoom_language_tag(self._spec.lang)}
        await self._send_request("POST", self._build_url(seq=seq, **lang), caption.text, "text/plain; charset=utf-8")


def _get_zoom_language_tag(lang: str) -> str:
    region = parse_locale(get_global("likely_subtags").get(lang, lang))[1]
    return "jp-JP" if lang == "ja" else "-".join(filter(None, (lang, region)))
