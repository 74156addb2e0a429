import asyncio
import os
from pathlib import Path

import pytest
from hypothesis import settings

from livesub.app.service_container import open_bus
from livesub.bus.nats.local_server import run_local_nats_server
from livesub.config.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")

# Idle OpenMP threads busy-wait, which starves the servers and other processes that share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(autouse=True)
def _isolate_settings(monkeypatch, tmp_path_factory):
    for name in os.environ:
        if name.startswith(("LIVESUB_", "OTEL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LIVESUB_HEADS_DIR", str(tmp_path_factory.mktemp("heads")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("TEST_DATA") or ROOT.parent / "shared" / "data")
    if not directory.is_dir():
        pytest.skip(f"the evaluation data is not in {directory}: set TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def clip():
    return ROOT / "demo" / "clip.opus"


@pytest.fixture
def nats_server():
    """The URL of a temporary nats-server."""
    with run_local_nats_server() as url:
        yield url


@pytest.fixture(params=["local", pytest.param("nats", marks=pytest.mark.slow)])
def nats_url(request):
    """Runs the test with NATS and without: a server then uses SQLite, and the Python API memory."""
    return request.getfixturevalue("nats_server") if request.param == "nats" else None


@pytest.fixture(params=["memory", "sqlite", pytest.param("nats", marks=pytest.mark.slow)])
async def bus(request):
    """Runs the test on every back end. Its `url` attribute is None unless that is NATS."""
    url = request.getfixturevalue("nats_server") if request.param == "nats" else None
    async with open_bus(Settings(nats=url), keeps_state=request.param == "sqlite") as bus:
        bus.url = url
        yield bus


@pytest.fixture
async def no_task_left():
    initial_tasks = asyncio.all_tasks()
    yield
    await asyncio.sleep(0.05)
    assert not asyncio.all_tasks() - initial_tasks - {asyncio.current_task()}
