"""The gateway's gRPC services: `Gateway` translates a stream, and `Sessions` mirrors the HTTP API."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict, ParseDict

from livesub.config.plans import Plan
from livesub.config.validation import validate_model
from livesub.errors import UsageError
from livesub.gateway.api.http_api import add_watch_token
from livesub.gateway.sessions.running_session import RunningSession
from livesub.gateway.sessions.session_controller import SessionController
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.gateway.sessions.status import Status
from livesub.transport.auth import Authorizer
from livesub.transport.grpc_status import Context
from livesub.v1 import api_pb2
from livesub.v1.api_pb2 import TranslateReply, TranslateRequest
from livesub.v1.api_pb2_grpc import GatewayServicer, SessionsServicer


class GatewayService(GatewayServicer):
    def __init__(self, manager: SessionManager) -> None:
        self._manager = manager

    async def Translate(
        self, requests: AsyncIterator[TranslateRequest], context: Context
    ) -> AsyncGenerator[TranslateReply]:
        first_request = await anext(requests, TranslateRequest())
        if not first_request.HasField("session"):
            raise UsageError("the first message must be a Session")
        task = await self._manager.open_session(first_request.session, lambda running: _send_input(running, requests))
        yield TranslateReply(session=task.running.session)
        async with contextlib.aclosing(task.follow_commits()) as commits:
            async for commit in commits:
                yield TranslateReply(commit=commit)


async def _send_input(running: RunningSession, requests: AsyncIterator[TranslateRequest]) -> None:
    with contextlib.suppress(grpc.aio.BaseError):  # The client disconnected: end the input normally.
        async for request in requests:
            match request.WhichOneof("input"):
                case "pcm":
                    await running.send_audio(request.pcm)
                case "words":
                    await running.send_words(request.words.words, request.words.heard_ms, request.words.ends_sentence)
                case _:
                    raise UsageError("after the Session, send only pcm or words")


def _create_method(
    command: Callable[..., Awaitable[Status]], *field_names: str
) -> Callable[[SessionsService, Any, Context], Coroutine[Any, Any, api_pb2.Status]]:
    """Create an RPC method that calls the controller's `command` with the request's `session_id` and `field_names`."""

    async def run_command(self: SessionsService, request: Any, context: Context) -> api_pb2.Status:
        arguments = (getattr(request, name) for name in field_names)
        return await self._encode_status(await command(self._controller, request.session_id, *arguments))

    return run_command


class SessionsService(SessionsServicer):
    def __init__(self, manager: SessionManager, authorizer: Authorizer) -> None:
        self._manager, self._controller, self._authorizer = manager, manager.controller, authorizer

    Get = _create_method(SessionController.get_status)
    End = _create_method(SessionController.end_session)
    AddLanguage = _create_method(SessionController.add_language, "lang")
    RemoveLanguage = _create_method(SessionController.remove_language, "lang")
    Mute = _create_method(SessionController.mute_language, "lang")
    Unmute = _create_method(SessionController.unmute_language, "lang")
    Clear = _create_method(SessionController.clear_screen, "lang")
    SetGlossary = _create_method(SessionController.set_glossary, "text")
    SetBlocklist = _create_method(SessionController.set_blocklist, "text")
    RemoveGlossary = _create_method(SessionController.remove_glossary)
    RemoveBlocklist = _create_method(SessionController.remove_blocklist)

    async def Create(self, request: api_pb2.Plan, context: Context) -> api_pb2.Status:
        session_id = await self._manager.create_session(_decode_plan(request))
        return await self._encode_status(await self._controller.get_status(session_id))

    async def SetOutput(self, request: api_pb2.NamedOutput, context: Context) -> api_pb2.Status:
        outputs = {request.name: request.output} if request.HasField("output") else {}
        output = _decode_plan(api_pb2.Plan(outputs=outputs)).outputs.get(request.name)
        return await self._encode_status(await self._controller.set_output(request.session_id, request.name, output))

    async def List(self, request: api_pb2.Target, context: Context) -> api_pb2.Statuses:
        statuses = await self._controller.list_sessions(after=request.session_id)
        return api_pb2.Statuses(sessions=[await self._encode_status(status) for status in statuses])

    async def Delete(self, request: api_pb2.Target, context: Context) -> Empty:
        await self._manager.delete_session(request.session_id)
        return Empty()

    async def _encode_status(self, status: Status) -> api_pb2.Status:
        return ParseDict((await add_watch_token(self._authorizer, status)).model_dump(by_alias=True), api_pb2.Status())


def _decode_plan(message: api_pb2.Plan) -> Plan:
    return validate_model(Plan, MessageToDict(message, preserving_proto_field_name=True))
