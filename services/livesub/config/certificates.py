"""Loading of PEM files, with errors that name the file."""

import ssl
from pathlib import Path

from livesub.errors import UsageError


def create_client_context(ca_file: Path | None) -> ssl.SSLContext:
    """Create a TLS client context that trusts `ca_file`, or the system's authorities if it is None."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UsageError(f"cannot use {ca_file}: {_describe_error(error, 'PEM certificates')}") from error


def load_certificate_chain(context: ssl.SSLContext, certificate: Path, key: Path) -> None:
    try:
        context.load_cert_chain(certificate, key, password=bytes)  # An empty password stops OpenSSL from prompting.
    except OSError as error:
        reason = _describe_error(error, "a PEM certificate and its unencrypted key")
        raise UsageError(f"cannot use {certificate} and {key}: {reason}") from error


def _describe_error(error: OSError, expected: str) -> str | None:
    return f"expected {expected}" if isinstance(error, ssl.SSLError) else error.strerror
