"""OBS's closed captions (CEA-608), over obs-websocket 5."""

import base64
import contextlib
import hashlib
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from babel.core import get_global
from websockets import ConnectionClosed, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from livesub.config.plans import CaptionOutput
from livesub.errors import UnavailableError, UsageError
from livesub.outputs.captions.caption_sink import Caption, CaptionSink
from livesub.subtitles.live import stream_screens
from livesub.text.languages import get_language_name
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Commit

HELLO, IDENTIFY, IDENTIFIED, REQUEST, RESPONSE = 0, 1, 2, 6, 7
AUTHENTICATION_FAILED, NOT_STREAMING = 4009, 501
MAX_COLUMNS, MAX_ROWS = 32, 2  # The width of a CEA-608 row, and the rows that fit in OBS's 128-byte buffer.

# websockets would log the URL, the password digest and the caption text.
_DISABLED_LOGGER = logging.Logger("obs")
_DISABLED_LOGGER.disabled = True


class _NoRedirectConnect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """OBS never redirects, and a redirect would bypass the allowed-hosts check."""
        return exc


class ObsSink(CaptionSink):
    name = "OBS"
    schemes = ("ws", "wss")
    caption_ttl_s = 5  # Each caption replaces the previous one, so a burst of late captions would be unreadable.

    def __init__(self, spec: CaptionOutput, restrictions: AccessRestrictions) -> None:
        super().__init__(spec, restrictions)
        if "_Latn" not in get_global("likely_subtags").get(spec.lang, "_Latn"):
            raise UsageError(f"OBS's captions cannot show {get_language_name(spec.lang)}: use the overlay page")
        if (spec.columns or 0) > MAX_COLUMNS or spec.rows > MAX_ROWS:
            raise UsageError(f"OBS's captions support at most {MAX_ROWS} rows of {MAX_COLUMNS} columns")
        self._socket: ClientConnection | None = None

    async def generate_captions(self, commits: AsyncIterator[Commit]) -> AsyncGenerator[Caption]:
        """Each caption is a complete screen."""
        spec = self._spec.model_copy(update={"columns": self._spec.columns or MAX_COLUMNS})
        async with contextlib.aclosing(stream_screens(commits, spec.lang, spec, round(spec.delay_s * 1000))) as screens:
            async for lines in screens:
                yield Caption("\n".join(lines))

    async def connect(self) -> None:
        if self._socket:
            return
        with self._disconnect_on_error():
            self._socket = await _NoRedirectConnect(str(self._url), logger=_DISABLED_LOGGER, close_timeout=1)
            identity: dict[str, Any] = {"rpcVersion": 1, "eventSubscriptions": 0}
            if authentication := (await self._receive_message(HELLO)).get("authentication"):
                secret = _compute_digest(self._spec.password + authentication["salt"])
                identity["authentication"] = _compute_digest(secret + authentication["challenge"])
            await self._socket.send(json.dumps({"op": IDENTIFY, "d": identity}))
            await self._receive_message(IDENTIFIED)

    async def send_caption(self, caption: Caption) -> None:
        assert self._socket
        data = {"captionText": caption.text}
        request = {"requestType": "SendStreamCaption", "requestId": "caption", "requestData": data}
        with self._disconnect_on_error():
            await self._socket.send(json.dumps({"op": REQUEST, "d": request}))
            status = (await self._receive_message(RESPONSE))["requestStatus"]
            accepted, code = status["result"], int(status["code"])
        if not accepted:
            raise UnavailableError("OBS is not streaming" if code == NOT_STREAMING else f"OBS answered {code}")

    async def aclose(self) -> None:
        if self._socket:
            await self._socket.close()

    async def _receive_message(self, opcode: int) -> Any:
        assert self._socket
        while (message := json.loads(await self._socket.recv()))["op"] != opcode:
            pass
        return message["d"]

    @contextlib.contextmanager
    def _disconnect_on_error(self) -> Iterator[None]:
        """After an error or a timeout, a late response could be matched to the next request."""
        try:
            yield
        except BaseException as error:
            if self._socket:
                self._socket.transport.abort()
                self._socket = None
            if isinstance(error, ConnectionClosed) and error.rcvd and error.rcvd.code == AUTHENTICATION_FAILED:
                raise UnavailableError("OBS rejected the password") from None
            if isinstance(error, OSError | WebSocketException):
                raise UnavailableError(f"cannot reach OBS: {type(error).__name__}") from None
            if isinstance(error, ValueError | LookupError | TypeError | AttributeError):
                raise UnavailableError("the server at OBS's URL does not implement obs-websocket 5") from None
            raise


def _compute_digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
