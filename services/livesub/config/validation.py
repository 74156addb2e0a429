"""Validation with pydantic, reported as one-line errors."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, ValidationError

from livesub.errors import UsageError

type LocationFormatter = Callable[[Sequence[int | str]], str]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True, hide_input_in_errors=True)


class _HasErrors(Protocol):
    """pydantic's `ValidationError` or FastAPI's `RequestValidationError`."""

    def errors(self) -> Sequence[Any]: ...


def parse_list(value: Any) -> Any:
    """Split a string at commas and semicolons. Return any other value unchanged."""
    return [item.strip() for item in re.split("[,;]", value) if item.strip()] if isinstance(value, str) else value


def format_validation_error(error: _HasErrors, format_location: LocationFormatter | None = None) -> str:
    """Format the first error as "location: message". The input value is omitted, because it may be a secret."""
    details = error.errors()[0]
    location = format_location(details["loc"]) if format_location else ".".join(map(str, details["loc"]))
    message: str = details["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message


@contextlib.contextmanager
def convert_validation_error(
    prefix: str = "", *, max_length: int | None = None, format_location: LocationFormatter | None = None
) -> Iterator[None]:
    """Re-raise a `ValidationError` from the block as a one-line `UsageError` that starts with `prefix`."""
    try:
        yield
    except ValidationError as error:
        raise UsageError(prefix + format_validation_error(error, format_location)[:max_length]) from None


def validate_model[M: BaseModel](model: type[M], values: Mapping[str, Any]) -> M:
    with convert_validation_error():
        return model.model_validate(values)
