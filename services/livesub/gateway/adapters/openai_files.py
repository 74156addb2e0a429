"""OpenAI's POST /v1/audio/translations: translates an uploaded media file."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from livesub.config.plans import LayoutOptions
from livesub.errors import LivesubError, TooLargeError, UsageError
from livesub.gateway.adapters.common import build_openai_session
from livesub.gateway.feeds.input_source import open_client_source
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.runtime.tasks import wait_for_first
from livesub.subtitles.formats import render_document
from livesub.text.languages import get_language_name
from livesub.transport.sse import wait_for_disconnect
from livesub.v1.messages_pb2 import Commit, Session

RESPONSE_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
# Whisper's decoding statistics. Typed clients require these fields, but a translator has no values for them.
_ZERO_STATISTICS = dict.fromkeys(("seek", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob"), 0)


def create_router(manager: SessionManager) -> APIRouter:
    router = APIRouter(tags=["openai"])

    @router.post("/v1/audio/translations", response_class=Response)
    async def translate_file(request: Request) -> Response:
        """OpenAI's multipart form, with the optional fields `target_language` and `source_language`."""
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.enter_context(contextlib.suppress(ClientDisconnect))
            form = await _read_form(request)
            cleanup.push_async_callback(form.close)
            fields = {**request.query_params, **form}
            if not isinstance(upload := fields.get("file"), UploadFile):
                raise UsageError("send the audio as the field 'file' of a multipart form")
            if (response_format := str(fields.get("response_format", "json"))) not in RESPONSE_FORMATS:
                raise UsageError(f"response_format must be one of {', '.join(RESPONSE_FORMATS)}")
            session = build_openai_session(manager.settings, fields)
            # A client that times out retries the upload, so a disconnect must cancel the translation.
            translation = _translate_upload(manager, session, upload.file)
            if (commits := await wait_for_first(translation, wait_for_disconnect(request.receive))) is not None:
                return _build_response(response_format, session.target_langs[0], commits)
        return Response(status_code=400)  # The client has disconnected.

    return router


async def _read_form(request: Request) -> FormData:
    try:
        return await request.form(max_files=1, max_fields=20)
    except (HTTPException, ValueError) as error:
        if isinstance(error, HTTPException) and error.status_code == 413:
            raise TooLargeError(error.detail) from None
        raise UsageError("the body is not a multipart form with one file and a few short fields") from None


async def _translate_upload(manager: SessionManager, session: Session, file: BinaryIO) -> list[Commit]:
    with contextlib.closing(await open_client_source(file)) as source:
        try:
            session_task = await manager.open_session(session, source.send_input)
            return [commit async for commit in session_task.follow_commits()]
        finally:
            with contextlib.suppress(LivesubError):
                await manager.delete_session(session.id)


def _build_response(response_format: str, lang: str, commits: list[Commit]) -> Response:
    if response_format in ("text", "srt", "vtt"):
        media_type = "text/vtt" if response_format == "vtt" else None
        document = render_document(response_format, lang, commits, LayoutOptions())
        return PlainTextResponse(document, media_type=media_type)
    fields: dict[str, Any] = {"text": "".join(commit.text for commit in commits)}
    if response_format == "verbose_json":
        fields |= {
            "task": "translate",
            "language": get_language_name(lang).lower(),
            "duration": commits[-1].audio_ms / 1000,
            "segments": [_build_segment(index, sentence) for index, sentence in enumerate(_group_sentences(commits))],
        }
    return JSONResponse(fields)


def _group_sentences(commits: list[Commit]) -> Iterator[list[Commit]]:
    sentence: list[Commit] = []
    for commit in commits:
        if commit.text or (commit.final and sentence):
            sentence.append(commit)
        if sentence and (commit.final or commit.last):
            yield sentence
            sentence = []


def _build_segment(index: int, sentence: list[Commit]) -> dict[str, Any]:
    return {
        "id": index,
        "start": sentence[0].start_ms / 1000,
        "end": max(commit.end_ms for commit in sentence) / 1000,
        "text": "".join(commit.text for commit in sentence),
        "tokens": [],
        **_ZERO_STATISTICS,
    }
