"""Tokens and certificates for tests of authorization and TLS."""

import base64
import hashlib
import subprocess
from types import SimpleNamespace

from tests.support.audio_files import encode_wav
from tests.support.scripted import synthesize_speech

OPERATE, SEND = "operate-0123456789abcdef", "send-0123456789abcdef"
TOKENS = {"operate_token": OPERATE, "send_token": SEND}


def make_auth_headers(token):
    """An empty `token` overrides the client's default Authorization header."""
    return {"Authorization": f"Bearer {token}".strip()}


async def run_session_to_end(http, session_id="talk", text="Hello there.", **plan):
    """Upload `text` as speech, wait until the session ends, and return its watch token."""
    path = f"/v1/sessions/{session_id}"
    response = (await http.post("/v1/sessions", json={"id": session_id, **plan})).raise_for_status()
    (await http.put(f"{path}/media", content=encode_wav(synthesize_speech(text)).getvalue())).raise_for_status()
    await http.get(f"{path}/languages/de/events")
    return response.json()["watch_token"]


def create_self_signed_certificate(directory, name):
    """Return the paths `cert` and `key` of a new certificate for 127.0.0.1."""
    certificate = SimpleNamespace(cert=directory / f"{name}.pem", key=directory / f"{name}.key")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", certificate.key, "-out", certificate.cert], check=True, capture_output=True
    )
    return certificate


def get_public_key_hash(certificate):
    """Return the SPKI hash that makes Chromium trust `certificate`."""
    public_key = subprocess.check_output(["openssl", "pkey", "-in", certificate.key, "-pubout", "-outform", "DER"])
    return base64.b64encode(hashlib.sha256(public_key).digest()).decode()
