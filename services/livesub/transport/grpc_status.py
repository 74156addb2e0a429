"""The gRPC status code of each error type, shared by the server and the client."""

from typing import Any

import grpc

from livesub import errors

type Context = grpc.aio.ServicerContext[Any, Any]

STATUS_CODES = {
    errors.UsageError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.StateError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.TooLargeError: grpc.StatusCode.OUT_OF_RANGE,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}


def get_grpc_status(error: errors.LivesubError) -> grpc.StatusCode:
    return errors.lookup_by_error_type(error, STATUS_CODES, grpc.StatusCode.INTERNAL)
