"""Access control: listening addresses, tokens, origins and host names."""

import asyncio
import re
import stat
import sys

import grpc
import httpx2
import openai
import pytest
from fastapi.routing import iter_route_contexts
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from livesub.client import Client, Plan
from livesub.config.settings import Settings
from livesub.errors import ForbiddenError, UsageError
from livesub.transport import listeners
from tests.support.audio_files import encode_wav
from tests.support.credentials import OPERATE, SEND, TOKENS, make_auth_headers, run_session_to_end
from tests.support.openai_client import create_openai_client
from tests.support.scripted import join_text_by_language, synthesize_speech
from tests.support.server import run_server

SESSION = "/v1/sessions/{session_id}"
LANGUAGE = SESSION + "/languages/{lang}"
TRANSCRIPT = "/v1/sessions/talk/languages/de/transcript"

# Any other route or method must require the operate permission.
PUBLIC_ROUTES = {
    *("GET /", "GET /overlay", "GET /console/{name}", "GET /healthz", "GET /readyz", "GET /openapi.json"),
    *("Health/Check", "Health/Watch", "ServerReflection/ServerReflectionInfo"),
}
WATCH_ROUTES = {
    *(f"GET {LANGUAGE}/events", f"GET {LANGUAGE}/screens", f"GET {LANGUAGE}/transcript", f"WS {LANGUAGE}/ws"),
    f"GET {SESSION}/outputs/{{name}}/{{file}}",
    *("Publisher/Subscribe", "Publisher/Transcript"),
}
SEND_ROUTES = {
    *(f"PUT {SESSION}/media", f"WS {SESSION}/audio", "POST /v1/audio/translations", "WS /v1/realtime/translations"),
    *("WS /v1/sidecar", "WS /simulstream", "WS /simulstream/"),
    *("GET /simulstream/speech_chunk_size", "GET /simulstream/tokens_to_string", "POST /simulstream/clear"),
    *("PUT /simulstream/source_language", "PUT /simulstream/target_language"),
    *("POST /simulstream/process_chunk", "POST /simulstream/end_of_stream"),
    "Gateway/Translate",
}


@pytest.fixture
async def http():
    async with run_server(**TOKENS) as http:
        yield http


async def get_response_status(http, method, path, headers):
    """Return the HTTP status, which is 101 for an accepted WebSocket."""
    if method != "WS":
        async with http.stream(method, path, headers=headers) as response:
            return response.status_code
    try:
        async with connect(f"ws://{http.server.http_address}{path}", additional_headers=headers):
            return 101
    except InvalidStatus as rejection:
        return rejection.response.status_code


def list_routes(server):
    for route in iter_route_contexts(server.routes.routes):
        path = route.path or route.starlette_route.path
        yield from ((method, path) for method in route.methods or ["WS"])


def fill_path_parameters(path):
    return re.sub(r"{\w+}", "x", path.replace("{session_id}", "talk").replace("{lang}", "de"))


async def find_authorized_routes(http, token):
    return {
        f"{method} {path}"
        for method, path in list_routes(http.server)
        if await get_response_status(http, method, fill_path_parameters(path), make_auth_headers(token))
        not in (401, 403)
    }


async def list_grpc_methods(channel):
    call = ServerReflectionStub(channel).ServerReflectionInfo([ServerReflectionRequest(list_services="")])
    (response,) = [response async for response in call]
    services = [
        descriptor_pool.Default().FindServiceByName(service.name) for service in response.list_services_response.service
    ]
    return [method for service in services for method in service.methods]


async def find_authorized_methods(channel, token):
    authorized = set()
    for method in await list_grpc_methods(channel):
        request = message_factory.GetMessageClass(method.input_type)()
        if hasattr(request, "session_id"):
            request.session_id = "talk"
        call = channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")(
            request.SerializeToString(), metadata=[("authorization", f"Bearer {token}")]
        )
        try:
            await call.read()
            call.cancel()
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
                continue
        authorized.add(f"{method.containing_service.name}/{method.name}")
    return authorized


async def test_every_route_and_method_requires_its_permission(http):
    watch_token, other_token = await run_session_to_end(http), await run_session_to_end(http, "other")
    async with grpc.aio.insecure_channel(http.server.grpc_address) as channel:
        all_routes = {" ".join(route) for route in list_routes(http.server)}
        all_routes |= {f"{method.containing_service.name}/{method.name}" for method in await list_grpc_methods(channel)}
        operate_routes = all_routes - PUBLIC_ROUTES - WATCH_ROUTES - SEND_ROUTES
        assert {"GET /metrics", f"DELETE {SESSION}", "Sessions/Create"} <= operate_routes
        for token, expected in [
            ("", PUBLIC_ROUTES),
            (OPERATE[:-1], PUBLIC_ROUTES),
            (other_token, PUBLIC_ROUTES),
            (watch_token, PUBLIC_ROUTES | WATCH_ROUTES),
            (SEND, PUBLIC_ROUTES | SEND_ROUTES),
            (OPERATE, all_routes),
        ]:
            assert await find_authorized_routes(http, token) | await find_authorized_methods(channel, token) == expected


async def test_head_requires_same_permission_as_get(http):
    watch_token = await run_session_to_end(http)
    paths = [fill_path_parameters(path) for method, path in list_routes(http.server) if method == "GET"]
    for headers in map(make_auth_headers, ("", watch_token, SEND)):
        for path in paths:
            statuses = [await get_response_status(http, method, path, headers) for method in ("GET", "HEAD")]
            assert statuses[0] == statuses[1], path


async def test_rejection_names_missing_permission(http):
    for token, status in (("", 401), ("wröng".encode("latin-1").hex(), 401), (SEND, 403)):
        response = await http.get("/v1/sessions", headers=make_auth_headers(token))
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (status, "Bearer")
        assert "operate permission" in response.json()["detail"]
    assert (await http.get(f"{TRANSCRIPT}?token=wröng")).status_code == 401


async def test_watch_token_is_valid_on_every_replica_until_session_is_deleted(nats_server):
    async with run_server(nats=nats_server, **TOKENS) as http, run_server(nats=nats_server, **TOKENS) as replica:
        watch_token = await run_session_to_end(http)
        assert (await replica.get(f"{TRANSCRIPT}?token={watch_token}")).text == "HELLO THERE.\n"
        (await http.delete("/v1/sessions/talk")).raise_for_status()
        assert (await replica.get(f"{TRANSCRIPT}?token={watch_token}")).status_code == 401
        assert await run_session_to_end(http) != watch_token
        assert (await replica.get(f"{TRANSCRIPT}?token={watch_token}")).status_code == 401


async def test_server_with_only_watch_key_rejects_operate_token(nats_server):
    shared = {"nats": nats_server, "watch_key": "watch-0123456789abcdef"}
    async with run_server(**shared, **TOKENS) as http, run_server(**shared) as edge:
        watch_token = await run_session_to_end(http)
        assert (await edge.get(TRANSCRIPT, headers=make_auth_headers(watch_token))).text == "HELLO THERE.\n"
        for token in (OPERATE, shared["watch_key"]):
            assert (await edge.get(TRANSCRIPT, headers=make_auth_headers(token))).status_code == 401


async def test_every_client_can_send_token(http):
    address, pcm = http.server.grpc_address, synthesize_speech("Hello there.")
    async with Client(address, token=SEND) as sender, Client(address, token=OPERATE) as operator:
        assert join_text_by_language([commit async for commit in sender.translate(pcm)]) == {"de": "HELLO THERE."}
        with pytest.raises(ForbiddenError, match="lacks the operate permission"):
            await sender.create(Plan())
        (session,) = await operator.sessions()
    async with Client(address, token=session.watch_token) as viewer:
        commits = [commit async for commit in viewer.subscribe(session.id, "de")]
        assert join_text_by_language(commits) == {"de": "HELLO THERE."}

    async with create_openai_client(http.server) as api:
        upload = {"file": ("a.wav", encode_wav(pcm).getvalue()), "model": "livesub"}
        with pytest.raises(openai.AuthenticationError, match="send permission"), pytest.deprecated_call():
            await api.audio.translations.create(**upload)
        with pytest.deprecated_call():
            response = await api.with_options(api_key=SEND).audio.translations.create(**upload)
        assert response.text == "HELLO THERE."

    assert await get_response_status(http, "WS", f"/simulstream?token={SEND}", {}) == 101
    for token, status in ((SEND, 200), ("wrong", 401)):
        path = f"/token/{token}/simulstream/speech_chunk_size"
        assert await get_response_status(http, "GET", path, make_auth_headers("")) == status


async def test_health_port_serves_only_probes_and_needs_no_token():
    async with run_server(health_port=0, **TOKENS) as http, httpx2.AsyncClient() as probe:
        await run_session_to_end(http)
        metrics = (await probe.get(f"http://{http.server.health_address}/metrics")).text
        assert "livesub_sessions" in metrics and "talk" not in metrics
        assert (await probe.get(f"http://{http.server.health_address}{TRANSCRIPT}")).status_code == 404


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "subs.example", "localhost.example"])
def test_non_loopback_host_requires_tokens(host, caplog):
    for allowed in ({}, {"host": "::1"}, {"host": "localhost"}):
        listeners.check_exposure(Settings(**allowed))
    assert not caplog.text
    with pytest.raises(UsageError, match="needs tokens"):
        listeners.check_exposure(Settings(host=host))
    listeners.check_exposure(Settings(host=host, **TOKENS))
    assert "in clear" in caplog.text


async def test_exposed_server_without_tokens_does_not_start(monkeypatch):
    monkeypatch.setattr(listeners, "is_loopback", lambda _: False)
    with pytest.raises(UsageError, match="LIVESUB_OPERATE_TOKEN"):
        async with run_server():
            pass


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
async def test_tcp_port_ignores_host_setting():
    async with run_server(host="127.0.0.2", tcp_port=0, **TOKENS) as http:
        host, port = http.server.tcp_address.split(":")
        assert (host, http.server.http_address.split(":")[0]) == ("127.0.0.1", "127.0.0.2")
        (await asyncio.open_connection(host, port))[1].close()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({"operate_token": "hunter2"}, "16 to 256"),
        ({"operate_token": "hunter2 with spaces in it"}, "16 to 256"),
        ({"operate_token": "hunter2" * 3, "send_token": "hunter2" * 3}, "must differ"),
    ],
)
def test_weak_token_is_rejected_and_not_printed(tokens, message):
    with pytest.raises(UsageError, match=message) as rejection:
        Settings.load(**tokens)
    assert "hunter2" not in str(rejection.value)
    assert OPERATE not in repr(Settings(**TOKENS))


async def test_missing_token_file_is_created_private_and_reused(tmp_path):
    file = tmp_path / "token"
    async with run_server(operate_token_file=file) as first, run_server(operate_token_file=file) as second:
        assert (stat.S_IMODE(file.stat().st_mode), list(tmp_path.iterdir())) == (0o600, [file])
        for http in (first, second):
            assert (await http.get("/v1/sessions")).status_code == 401
            assert (await http.get("/v1/sessions", headers=make_auth_headers(file.read_text()))).status_code == 200
    file.write_text("")
    with pytest.raises(UsageError, match="16 to 256"):
        async with run_server(operate_token_file=file):
            pass


@pytest.mark.parametrize("header", [{"Origin": "https://other.example"}, {"Origin": "null"}])
async def test_cross_origin_requests_are_rejected_without_tokens(header):
    async with run_server() as http:
        await run_session_to_end(http)
        for method, path in list_routes(http.server):
            assert await get_response_status(http, method, fill_path_parameters(path), header) == 403, path


async def test_same_origin_allowed_origin_and_watch_requests_are_accepted():
    async def get_cors_result(http, method, path, origin, **headers):
        response = await http.request(method, path, headers={"Origin": origin, **headers})
        return response.status_code, response.headers.get("Access-Control-Allow-Origin") == origin

    preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    async with run_server(allow_origins="HTTPS://Desk.example:443/", **TOKENS) as http:
        watch_token = await run_session_to_end(http)
        for origin in (f"http://{http.server.http_address}", "https://desk.example"):
            assert await get_cors_result(http, "GET", "/v1/sessions", origin) == (200, True)
            assert await get_cors_result(http, "OPTIONS", "/v1/sessions", origin, **preflight_headers) == (204, True)
        for origin in ("http://desk.example", "https://desk.example.other.example", "http://127.0.0.1:1"):
            assert await get_cors_result(http, "GET", "/v1/sessions", origin) == (403, False)
            assert await get_cors_result(http, "OPTIONS", "/v1/sessions", origin, **preflight_headers) == (403, False)
            assert await get_cors_result(http, "GET", f"{TRANSCRIPT}?token={watch_token}", origin) == (200, True)
    async with run_server(store="memory") as http:
        await run_session_to_end(http)
        assert await get_cors_result(http, "GET", TRANSCRIPT, "http://localhost:3000") == (200, True)
        assert await get_cors_result(http, "DELETE", "/v1/sessions/talk", "http://localhost:3000") == (403, False)


@pytest.mark.parametrize(
    ("name", "is_allowed"),
    [
        *((name, True) for name in ("localhost", "[::1]", "Subs.Example", "a.edge.example")),
        *((name, False) for name in ("rebound.example", "subs.example.rebound.example", "127.0.0.1.example")),
    ],
)
async def test_host_header_must_match_server_names(name, is_allowed):
    async with run_server(server_names="subs.example,*.edge.example") as http:
        host, port = http.server.http_address.split(":")
        response = await http.get("/v1/sessions", headers={"Host": f"{name}:{port}"})
        assert (response.status_code, "--server-names" in response.text) == (200 if is_allowed else 403, not is_allowed)
        try:
            async with connect(f"ws://{name}:{port}/simulstream", host=host, port=int(port), proxy=None):
                assert is_allowed
        except InvalidStatus as rejection:
            assert (rejection.response.status_code, is_allowed) == (403, False)
