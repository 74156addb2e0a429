"""compose.yaml, validated by Compose and run as local processes on loopback."""

import asyncio
import contextlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import grpc
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from livesub.app import server
from livesub.app.server import Server
from livesub.app.service_container import ServiceContainer
from livesub.bus.nats.local_server import run_local_nats_server
from livesub.cli.arguments import SERVICES
from livesub.config.settings import Settings
from livesub.transport.listeners import check_exposure
from livesub.v1.api_pb2 import SubscribeRequest, TranslateRequest
from livesub.v1.api_pb2_grpc import GatewayStub, PublisherStub
from livesub.v1.messages_pb2 import Session
from tests.support.audio_files import decode_audio_file, encode_wav
from tests.support.processes import ServiceProcess, find_free_port, run_livesub, wait_until_blocking
from tests.support.scripted import create_scripted_container

ROOT = Path(__file__).parents[2]
COMPOSE_SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
MODELS = {"LIVESUB_ASR_MODEL": "openai/whisper-tiny", "LIVESUB_MT_MODEL": "google-t5/t5-small"}
MODEL_SERVICES = {"asr", "aligner", "mt-engine"}


@pytest.fixture(scope="module")
def compose():
    standalone = shutil.which("docker-compose") or Path(sys.executable).with_name("docker-compose")
    for command in (["docker", "compose"], [standalone]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version"], capture_output=True, text=True).stdout
            if version.startswith("Docker Compose"):  # Version 1 prints "docker-compose".
                return command
    pytest.skip("neither the docker compose plugin nor a docker-compose of version 2 is installed: run `make tools`")


@pytest.mark.slow
@pytest.mark.parametrize("profile", [None, "cpu", "gpu"])
def test_profile_has_all_services_and_restricts_ports_tokens_and_volumes(compose, profile):
    command = [*compose, *(["--profile", profile] if profile else []), "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", ""), "HF_TOKEN": "made-up"}
    services = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))["services"]
    model_services = {f"{name}-gpu" for name in MODEL_SERVICES} if profile == "gpu" else MODEL_SERVICES
    assert set(services) == {"nats", "jaeger", *set(SERVICES) - MODEL_SERVICES, *model_services}
    assert model_services <= set(services["gateway"]["depends_on"])
    for name, service in services.items():
        assert service["healthcheck"]["test"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert (service.get("environment", {}).get("HF_TOKEN") == "made-up") == (name in model_services)
        assert (service.get("volumes", [{}])[0].get("source") == "models") == (name in model_services)


def test_no_container_runs_as_root():
    stages = dict(re.findall(r"(?ms)^FROM \S+ AS (\w+)(.*?)(?=^FROM|\Z)", DOCKERFILE))
    for service in COMPOSE_SERVICES.values():
        user = service.get("user") or re.findall(r"(?m)^USER (\S+)", stages[service["build"]["target"]])[-1]
        assert int(user.partition(":")[0]) > 0


def resolve_environment(name, shell):
    """Return the variables that Compose would set for service `name`, given the variables in `shell`."""
    values = {
        key: shell.get(key) if value is None else re.sub(r"\$\{(\w+):-(.*)\}", lambda m: shell.get(m[1], m[2]), value)
        for key, value in COMPOSE_SERVICES[name]["environment"].items()
    }
    return {key: value for key, value in values.items() if value is not None}


def load_service_settings(name, **shell):
    with mock.patch.dict(os.environ, resolve_environment(name, shell)):
        return Settings.load()


def test_gpu_shares_cover_weights_and_caches_on_40_gb_card():
    card_bytes, context_bytes, activation_bytes = 40e9, 0.6e9, 1.5e9  # gpu_share excludes the CUDA context.
    parameters_and_cache_kib = {"asr": (2.04e9, 112), "aligner": (0.92e9, 0), "mt-engine": (7.46e9, 56 + 12)}
    total = 0
    for name, (parameters, cache_kib) in parameters_and_cache_kib.items():
        settings = load_service_settings(f"{name}-gpu")
        cache_bytes = settings.cache_slots * 1024 * cache_kib * 1024
        assert 2 * parameters + cache_bytes + activation_bytes <= settings.gpu_share * card_bytes
        total += settings.gpu_share * card_bytes + context_bytes
    assert total <= card_bytes


@pytest.mark.parametrize("name", ["gateway", "publisher"])
def test_exposed_service_has_token_by_default(name):
    check_exposure(settings := load_service_settings(name))
    token_directory = settings.operate_token_file.parent
    assert COMPOSE_SERVICES[name]["volumes"] == [f"tokens:{token_directory}"]
    assert re.search(f"install -d -o livesub .* {token_directory}\n", DOCKERFILE)


@pytest.mark.parametrize("name", [*sorted(MODEL_SERVICES), *sorted(f"{name}-gpu" for name in MODEL_SERVICES)])
def test_model_service_receives_precision_and_cuda_graphs_and_persists_its_cache(name):
    settings = load_service_settings(name, LIVESUB_PRECISION="float32", LIVESUB_CUDA_GRAPHS="false")
    assert (settings.precision, settings.cuda_graphs) == ("float32", False)
    cache_directory = re.search(r"XDG_CACHE_HOME=(\S+)", DOCKERFILE)[1]
    assert COMPOSE_SERVICES[name]["volumes"] == [f"models:{cache_directory}"]


def test_every_variable_is_a_setting():
    known = {f"LIVESUB_{(field.alias or name).upper()}" for name, field in Settings.model_fields.items()}
    used = {key for service in COMPOSE_SERVICES.values() for key in service.get("environment", {})}
    assert used - known == {"HF_TOKEN", "OTEL_EXPORTER_OTLP_ENDPOINT"}


@contextlib.contextmanager
def run_otlp_receiver():
    spans = []

    class OtlpHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                (service,) = [a.value.string_value for a in batch.resource.attributes if a.key == "service.name"]
                spans.extend((span.trace_id, service) for scope in batch.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OtlpHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def build_local_environment(name, nats_url, otlp_endpoint, token_file):
    """Return the service's variables, with loopback addresses and free ports."""
    variables = resolve_environment(name, MODELS)
    overrides = {key: str(find_free_port()) for key in variables if key.endswith("_PORT")}
    overrides |= {"LIVESUB_HOST": "127.0.0.1", "LIVESUB_NATS": nats_url, "OTEL_EXPORTER_OTLP_ENDPOINT": otlp_endpoint}
    overrides["LIVESUB_OPERATE_TOKEN_FILE"] = str(token_file)
    return os.environ | {key: overrides.get(key, value) for key, value in variables.items()}


def is_healthy(name, env):
    kind, python, *arguments = COMPOSE_SERVICES[name]["healthcheck"]["test"]
    assert (kind, python) == ("CMD", "python")
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True).returncode == 0


@pytest.mark.slow
def test_six_processes_match_single_process_and_share_traces(clip, tmp_path, nats_server):
    pcm, wav_path = decode_audio_file(clip)[: 16 * 8100].tobytes(), tmp_path / "short.wav"
    wav_path.write_bytes(encode_wav(pcm).read())

    with run_otlp_receiver() as (endpoint, spans), contextlib.ExitStack() as exit_stack:
        envs = {name: build_local_environment(name, nats_server, endpoint, tmp_path / "token") for name in SERVICES}
        assert not is_healthy("asr", envs["asr"])
        services = {
            name: exit_stack.enter_context(ServiceProcess(tmp_path / name, COMPOSE_SERVICES[name]["command"], env))
            for name, env in envs.items()
        }
        single_process = run_livesub("translate", wav_path, "--to", "de", env=os.environ | MODELS)
        assert "Bibliothek" in single_process.stdout
        for name, service in services.items():
            service.wait_until_ready()
            assert is_healthy(name, envs[name])

        remote = run_livesub("translate", wav_path, "--to", "de", "--nats", nats_server)
        assert remote.stdout == single_process.stdout
        assert "using the services" in remote.stderr

        token = [("authorization", f"Bearer {(tmp_path / 'token').read_text().strip()}")]
        requests = [TranslateRequest(session=Session(id="talk")), TranslateRequest(pcm=pcm)]
        with grpc.insecure_channel(f"127.0.0.1:{envs['gateway']['LIVESUB_GRPC_PORT']}") as channel:
            with pytest.raises(grpc.RpcError, match="a token with the send permission is required"):
                list(GatewayStub(channel).Translate(iter([])))
            list(GatewayStub(channel).Translate(iter(requests), metadata=token))
        with grpc.insecure_channel(f"127.0.0.1:{envs['publisher']['LIVESUB_GRPC_PORT']}") as channel:
            commits = PublisherStub(channel).Subscribe(SubscribeRequest(session_id="talk", lang="de"), metadata=token)
            assert "".join(commit.text for commit in commits).split() == single_process.stdout.split()
    assert [service.process.returncode for service in services.values()] == [0] * 6
    expected_services = {f"livesub-{name}" for name in SERVICES}
    assert expected_services in [
        {service for span_trace, service in spans if span_trace == trace} for trace, _ in spans
    ]


@pytest.mark.slow
async def test_health_check_requires_models_and_nats():
    loading, loaded, port = asyncio.Event(), asyncio.Event(), find_free_port()

    async def preload_models(_):
        loading.set()
        await loaded.wait()

    def check_health():
        return is_healthy("mt-engine", {"LIVESUB_HEALTH_PORT": str(port)})

    async with contextlib.AsyncExitStack() as exit_stack:
        with run_local_nats_server() as url:
            container = create_scripted_container(nats=url, health_port=port)
            container.preload_models = preload_models
            startup_task = asyncio.create_task(exit_stack.enter_async_context(Server(container, ["mt-engine"])))
            await loading.wait()
            assert not await asyncio.to_thread(check_health)
            loaded.set()
            await startup_task
            assert await asyncio.to_thread(check_health)
        assert await asyncio.to_thread(wait_until_blocking, lambda: not check_health())


async def test_standalone_publisher_uses_separate_default_ports(monkeypatch):
    monkeypatch.setattr(server, "STANDALONE_PUBLISHER_PORTS", {"port": 0, "grpc_port": (port := find_free_port())})
    async with Server(ServiceContainer(Settings()), ["publisher"]) as publisher:
        assert publisher.grpc_address == f"127.0.0.1:{port}"
