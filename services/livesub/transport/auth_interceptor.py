"""Authorization and error statuses for every gRPC call."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc

from livesub.errors import LivesubError
from livesub.runtime.error_logging import log_unhandled_error
from livesub.transport.auth import Authorizer, Permission, TokenError, parse_bearer_token
from livesub.transport.grpc_status import Context, get_grpc_status

# Any other method requires `Permission.OPERATE`.
REQUIRED_PERMISSIONS = {
    "/grpc.health.v1.Health/Check": Permission.NONE,
    "/grpc.health.v1.Health/Watch": Permission.NONE,
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": Permission.NONE,
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": Permission.NONE,
    "/livesub.v1.Publisher/Subscribe": Permission.WATCH,
    "/livesub.v1.Publisher/Transcript": Permission.WATCH,
    "/livesub.v1.Gateway/Translate": Permission.SEND,
}


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, authorizer: Authorizer) -> None:
        self._authorizer = authorizer

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if not (handler := await continuation(handler_call_details)):
            return None
        required = REQUIRED_PERMISSIONS.get(handler_call_details.method, Permission.OPERATE)
        token = parse_bearer_token(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        directions = handler.request_streaming, handler.response_streaming
        call_type = "_".join("stream" if is_streaming else "unary" for is_streaming in directions)

        async def handle_call(request: Any, context: Context) -> Any:
            address, session_id = context.peer().rpartition(":")[0], getattr(request, "session_id", "")
            lang = getattr(request, "lang", "")
            try:
                async with self._authorizer.authorize_request(required, token, address, session_id, lang):
                    return await _send_response(getattr(handler, call_type)(request, context), context)
            except TokenError as error:
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
            except LivesubError as error:
                await context.abort(get_grpc_status(error), str(error))
            except grpc.aio.BaseError:  # The call has already ended.
                raise
            except Exception as error:
                log_unhandled_error(error)
                await context.abort(grpc.StatusCode.INTERNAL, f"the request failed with {type(error).__name__}")

        create_handler = getattr(grpc, f"{call_type}_rpc_method_handler")
        return create_handler(handle_call, handler.request_deserializer, handler.response_serializer)


async def _send_response(response: Any, context: Context) -> Any:
    """Return the result of a coroutine, or write the replies of an async generator."""
    if not inspect.isasyncgen(response):
        return await response
    async with aclosing(response):
        async for reply in response:
            await context.write(reply)
