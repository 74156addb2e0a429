"""Token authorization and request limits, shared by HTTP and gRPC."""

import contextlib
import enum
import hashlib
import hmac
import os
import secrets
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from pydantic import SecretStr

from livesub.bus.base import Bus
from livesub.bus.session_languages import resolve_logged_lang
from livesub.bus.session_store import load_session
from livesub.config.limits import ConcurrencyLimiter, RateLimiter
from livesub.config.settings import Settings, validate_token
from livesub.errors import ForbiddenError, UsageError
from livesub.text.languages import VERBATIM


class Permission(enum.StrEnum):
    NONE = "none"  # No token is required.
    WATCH = "watch"
    SEND = "send"
    OPERATE = "operate"  # Includes the other permissions.


class TokenError(ForbiddenError):
    """The token is missing or invalid."""


class PermissionDeniedError(ForbiddenError):
    """The token is valid but lacks the required permission."""


def parse_bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class Authorizer:
    def __init__(self, bus: Bus, settings: Settings) -> None:
        token_file = settings.operate_token_file
        operate_token = settings.operate_token or (_read_or_create_token(token_file) if token_file else None)
        tokens = {Permission.OPERATE: operate_token, Permission.SEND: settings.send_token}
        self._bus, self._watch_key = bus, settings.watch_key or operate_token
        self._tokens = {permission: token.get_secret_value() for permission, token in tokens.items() if token}
        self._rate_limiter = RateLimiter(settings.max_requests_per_s)
        self._subscriber_limiter = ConcurrencyLimiter(settings.max_subscribers, "subscribers")
        self.has_tokens = settings.has_tokens

    async def get_watch_token(self, session_id: str) -> str:
        """Derive the session's token, which is equal on every replica. Return "" without a watch key or a session."""
        if self._watch_key:
            with contextlib.suppress(UsageError):
                session = await load_session(self._bus, session_id)
                payload = f"watch {session.id} {session.created_unix_s!r}".encode()
                return hmac.digest(self._watch_key.get_secret_value().encode(), payload, "sha256")[:16].hex()
        return ""

    @contextlib.asynccontextmanager
    async def authorize_request(
        self, required: Permission, token: str, address: str, session_id: str, lang: str = ""
    ) -> AsyncIterator[None]:
        """Check `token` and the limits, then run the request in the block."""
        granted = {permission for permission, expected in self._tokens.items() if _compare_tokens(token, expected)}
        # Counted per permission, so that viewers cannot exhaust the limit of an operator behind the same proxy.
        self._rate_limiter.record_request((address, *granted))
        if Permission.OPERATE in granted:
            yield
            return
        if self.has_tokens and required not in (Permission.NONE, *granted):
            if granted:
                raise PermissionDeniedError(f"the token lacks the {required} permission")
            if not token:
                raise TokenError(f"a token with the {required} permission is required")
            if required is not Permission.WATCH or not _compare_tokens(token, await self.get_watch_token(session_id)):
                raise TokenError(f"the token is invalid, or lacks the {required} permission for this resource")
            # It contains what the operator has muted.
            if lang and resolve_logged_lang(await load_session(self._bus, session_id), lang) == VERBATIM:
                raise PermissionDeniedError("the source transcript requires the operate permission")
        with self._subscriber_limiter.acquire_slot() if required is Permission.WATCH else contextlib.nullcontext():
            yield


def _compare_tokens(provided: str, expected: str) -> bool:
    """Compare in constant time. Hashing first also hides the length of `expected`."""
    digests = (hashlib.sha256(token.encode(errors="replace")).digest() for token in (provided, expected))
    return hmac.compare_digest(*digests)


def _read_or_create_token(path: Path) -> SecretStr:
    """A missing file is created atomically, so processes that start concurrently read the same token."""
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file:
                print(secrets.token_hex(24), file=temporary_file, flush=True)
                with contextlib.suppress(FileExistsError):
                    os.link(temporary_file.name, path)
        return validate_token(SecretStr(path.read_text("utf-8-sig", "replace")))
    except OSError as error:
        raise UsageError(f"cannot read or create {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
