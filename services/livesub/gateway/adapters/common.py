"""Request parsing that the adapters share."""

from collections.abc import Mapping
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import TypeAdapter

from livesub.config.settings import Settings
from livesub.config.validation import convert_validation_error
from livesub.errors import TooLargeError, UsageError
from livesub.gateway.sessions.session_factory import build_session
from livesub.text.languages import AUTO
from livesub.v1.messages_pb2 import Session

MAX_MESSAGE_BYTES = 1 << 20


async def receive_json[T](socket: WebSocket, schema: TypeAdapter[T]) -> T:
    """Receive one JSON message and validate it against `schema`. The socket remains usable after a `UsageError`."""
    message = await socket.receive()
    if message["type"] != "websocket.receive":
        raise WebSocketDisconnect
    if (text := message.get("text")) is None:
        raise UsageError("send JSON in text frames")
    if len(text.encode()) > MAX_MESSAGE_BYTES:
        raise TooLargeError(f"the message is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
    with convert_validation_error(max_length=300):
        return schema.validate_json(text)


def build_openai_session(settings: Settings, fields: Mapping[str, Any]) -> Session:
    """Build a session from the fields `source_language` and `target_language`, which extend OpenAI's API."""
    target = fields.get("target_language") or next(iter(settings.to), "en")  # OpenAI translates into English.
    # OpenAI detects the language. So does livesub, unless the server names one or has a glossary, which needs one.
    is_configured = "source" in settings.model_fields_set or settings.glossary
    source = fields.get("source_language") or fields.get("language") or ("" if is_configured else AUTO)
    return build_session(settings, Session(source_lang=str(source), target_langs=[str(target)]))
