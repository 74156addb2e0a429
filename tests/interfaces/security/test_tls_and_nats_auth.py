"""TLS on HTTP and gRPC, and authentication with a real NATS server."""

import base64
import json
import logging
import os
import re
import ssl
import traceback
from urllib.parse import quote

import httpx2
import nkeys
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from livesub.app.server import Server
from livesub.bus.nats.local_server import run_local_nats_server
from livesub.client import Client
from livesub.errors import LivesubError, UnavailableError, UsageError
from tests.support.credentials import (
    OPERATE,
    TOKENS,
    create_self_signed_certificate,
    make_auth_headers,
    run_session_to_end,
)
from tests.support.processes import ServiceProcess
from tests.support.scripted import create_scripted_container
from tests.support.server import get_transcript_text, run_server

pytestmark = pytest.mark.slow

PASSWORD = "hunter2/a:b@c,d#%"


@pytest.fixture(scope="module")
def livesub_tls(tmp_path_factory):
    return create_self_signed_certificate(tmp_path_factory.mktemp("tls"), "livesub")


@pytest.fixture(scope="module")
def nats_tls(tmp_path_factory):
    return create_self_signed_certificate(tmp_path_factory.mktemp("tls"), "nats")


async def test_http_websocket_and_grpc_require_tls(livesub_tls, nats_tls):
    ssl_context = ssl.create_default_context(cafile=livesub_tls.cert)
    async with Server(
        create_scripted_container(tls_cert=livesub_tls.cert, tls_key=livesub_tls.key, **TOKENS)
    ) as server:
        address = server.http_address
        async with httpx2.AsyncClient(
            base_url=f"https://{address}", verify=ssl_context, headers=make_auth_headers(OPERATE)
        ) as http:
            watch_token = await run_session_to_end(http)
            with pytest.raises(httpx2.TransportError):
                await http.get(f"http://{address}/healthz")
        async with connect(
            f"wss://{address}/v1/sessions/talk/languages/de/ws?token={watch_token}", ssl=ssl_context
        ) as socket:
            assert "".join([json.loads(commit)["text"] async for commit in socket]) == "HELLO THERE."
        async with Client(
            server.grpc_address, token=watch_token, root_certificates=livesub_tls.cert.read_bytes()
        ) as client:
            assert await client.transcript("talk", "de") == "HELLO THERE.\n"
        for invalid in ({}, {"tls": True}, {"root_certificates": nats_tls.cert.read_bytes()}):
            async with Client(server.grpc_address, token=watch_token, **invalid) as client:
                with pytest.raises(UnavailableError):
                    await client.transcript("talk", "de")


async def test_invalid_credential_file_is_named_at_startup(livesub_tls, nats_tls, tmp_path, nats_server):
    (notes := tmp_path / "notes").write_text("hunter2")
    for settings, message in [
        ({"tls_cert": livesub_tls.cert}, "livesub.pem.*unencrypted key"),
        ({"tls_cert": livesub_tls.cert, "tls_key": nats_tls.key}, "nats.key"),
        ({"tls_cert": tmp_path / "absent"}, "absent: No such file"),
        ({"tls_key": livesub_tls.key}, "needs tls_cert"),
        ({"nats_ca": notes}, "notes: expected PEM"),
        ({"nats_cert": notes}, "notes: expected a PEM"),
        ({"nats_creds": notes}, "notes is not a NATS credentials file"),
        ({"nats_creds": tmp_path / "absent"}, "absent: No such file"),
    ]:
        with pytest.raises(UsageError, match=message):
            async with run_server(nats=nats_server, **settings):
                pass


async def can_run_session(**settings):
    async with run_server(**settings) as http:
        await run_session_to_end(http)
        return await get_transcript_text(http, "talk") == "HELLO THERE."


async def get_error_traceback(**settings):
    """Return the formatted traceback of the error that `settings` message."""
    with pytest.raises(LivesubError) as raised:
        await can_run_session(**settings)
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("rule", "user"),
    [(f'user: ann, password: "{PASSWORD}"', "ann:"), (f'token: "{PASSWORD}"', "")],
    ids=["user", "token"],
)
async def test_nats_accepts_password_or_token_and_never_logs_it(rule, user, caplog):
    caplog.set_level(logging.DEBUG)
    with run_local_nats_server(config=f"authorization {{ {rule} }}") as url:
        valid_url, invalid, unencoded = (
            url.replace("//", f"//{user}{secret}@") for secret in (quote(PASSWORD, ""), "hunter22", PASSWORD)
        )
        assert await can_run_session(nats=valid_url)
        errors = [await get_error_traceback(nats=invalid_url) for invalid_url in (url, invalid, unencoded)]
    assert ["Authorization Violation" in error for error in errors] == [True, True, False]
    assert "percent-encode" in errors[2]
    assert "hunter2" not in "".join(errors) + caplog.text


async def test_nats_connection_uses_mutual_tls(livesub_tls, nats_tls, nats_server):
    files = f'cert_file: "{nats_tls.cert}", key_file: "{nats_tls.key}"'
    config = f'tls {{ {files}, ca_file: "{livesub_tls.cert}", verify: true }}'
    client_certificate = {"nats_cert": livesub_tls.cert, "nats_key": livesub_tls.key}
    with run_local_nats_server(config=config) as url:
        assert await can_run_session(nats=url, nats_ca=nats_tls.cert, **client_certificate)
        assert "CERTIFICATE_VERIFY_FAILED" in await get_error_traceback(
            nats=url, nats_ca=livesub_tls.cert, **client_certificate
        )
        assert "CERTIFICATE_VERIFY_FAILED" in await get_error_traceback(nats=url, **client_certificate)
        assert "cannot reach NATS" in await get_error_traceback(nats=url, nats_ca=nats_tls.cert)
    assert "secure connection" in await get_error_traceback(
        nats=nats_server, nats_ca=nats_tls.cert
    )  # There is no fallback to plaintext.


def create_nkey(prefix):
    return nkeys.from_seed(bytearray(nkeys.encode_seed(os.urandom(32), prefix)))


def create_jwt(issuer, subject, kind, **claims):
    def encode_base64(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, {**names, "nats": {"type": kind, "version": 2, **claims}}
    signed = b".".join(encode_base64(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode_base64(issuer.sign(signed))).decode()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_nats_accepts_credentials_file(tmp_path, newline):
    operator, user = create_nkey(nkeys.PREFIX_BYTE_OPERATOR), create_nkey(nkeys.PREFIX_BYTE_USER)
    system, account, unknown = (create_nkey(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(3))
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = unlimited | dict.fromkeys(["conn", "disk_storage", "streams", "consumer"], -1)
    accounts = {
        system.public_key.decode(): create_jwt(operator, system, "account"),
        account.public_key.decode(): create_jwt(operator, account, "account", limits=limits),
    }
    config = f"""
        operator: "{create_jwt(operator, operator, "operator")}"
        system_account: {system.public_key.decode()}
        resolver: MEMORY
        resolver_preload: {json.dumps(accounts)}
    """

    def write_credentials_file(issuer):
        lines = [
            *("-----BEGIN NATS USER JWT-----", create_jwt(issuer, user, "user", **unlimited)),
            *("------END NATS USER JWT------", "", "-----BEGIN USER NKEY SEED-----"),
            *(user.seed.decode(), "------END USER NKEY SEED------", ""),
        ]
        (file := tmp_path / "user.creds").write_bytes(newline.join(lines).encode())
        return file

    with run_local_nats_server(config=config) as url:
        assert await can_run_session(nats=url, nats_creds=write_credentials_file(account))
        assert "Authorization Violation" in await get_error_traceback(
            nats=url, nats_creds=write_credentials_file(unknown)
        )
        assert "Authorization Violation" in await get_error_traceback(nats=url)


async def test_cli_applies_tls_and_token_settings_and_does_not_log_rejections(livesub_tls, nats_tls, tmp_path):
    config = f'tls {{ cert_file: "{nats_tls.cert}", key_file: "{nats_tls.key}" }}\nauthorization {{ token: hunter2 }}'
    flags = [
        "--tls-cert",
        livesub_tls.cert,
        "--tls-key",
        livesub_tls.key,
        "--nats-ca",
        nats_tls.cert,
        "--port",
        0,
        "--grpc-port",
        0,
    ]
    ssl_context = ssl.create_default_context(cafile=livesub_tls.cert)
    with run_local_nats_server(config=config) as url:
        url = url.replace("//", "//hunter2@")
        async with run_server(nats=url, nats_ca=nats_tls.cert, **TOKENS) as http:
            watch_token = await run_session_to_end(http)
        env = os.environ | {"LIVESUB_NATS": url, "LIVESUB_OPERATE_TOKEN": OPERATE}
        with ServiceProcess(log := tmp_path / "log", ["service", "publisher", *flags], env) as publisher:
            publisher.wait_until_ready()
            address = re.search(r"HTTP on (\S+),", log.read_text())[1]
            commits = f"wss://{address}/v1/sessions/talk/languages/de/ws?token="
            async with connect(commits + watch_token, ssl=ssl_context) as socket:
                assert "HELLO" in await socket.recv()
            with pytest.raises(InvalidStatus, match="401"):
                await connect(commits + watch_token[::-1], ssl=ssl_context)
            assert re.fullmatch(r"ready: publisher, HTTP on 127.0.0.1:\d+, gRPC on 127.0.0.1:\d+\n", log.read_text())
