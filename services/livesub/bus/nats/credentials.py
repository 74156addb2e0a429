"""NATS client options from the credential and TLS files in the settings. The files are checked before connecting."""

import re
import ssl
from pathlib import Path
from typing import Any

from nats.aio.client import RawCredentials

from livesub.config import certificates
from livesub.config.settings import Settings
from livesub.errors import UsageError, convert_os_error

_CREDENTIALS = re.compile(
    r"BEGIN NATS USER JWT-+\s+([\w.=-]+)\s.*BEGIN USER NKEY SEED-+\s+(SU[A-Z2-7]{56})\s", re.DOTALL
)


def load_client_options(settings: Settings) -> dict[str, Any]:
    return {
        "user_credentials": _read_credentials(settings.nats_creds) if settings.nats_creds else None,
        "tls": _create_tls_context(settings) if settings.nats_ca or settings.nats_cert else None,
    }


def _read_credentials(path: Path) -> RawCredentials:
    """Normalize the file. nats-py's parser loops forever on a file without a JWT, and misreads CRLF."""
    with convert_os_error(f"cannot read {path}", UsageError):
        match = _CREDENTIALS.search(path.read_text("utf-8", "replace"))
    if not match:
        raise UsageError(f"{path} is not a NATS credentials file, with a user's JWT and seed")
    return RawCredentials(f"BEGIN NATS USER JWT\n{match[1]}\nBEGIN USER NKEY SEED\n{match[2]}\n")


def _create_tls_context(settings: Settings) -> ssl.SSLContext:
    context = certificates.create_client_context(settings.nats_ca)
    if settings.nats_cert:
        certificates.load_certificate_chain(context, settings.nats_cert, settings.nats_key or settings.nats_cert)
    return context
