"""`livesub doctor`: prints one line per check. A failure skips only the checks that depend on it."""

import contextlib
import logging
import platform
from collections.abc import Awaitable, Collection
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from livesub.api import Livesub
from livesub.app.service_container import WORKER_SERVICES, ServiceContainer, open_bus
from livesub.cli import cuda_checks
from livesub.config.settings import Settings
from livesub.errors import LivesubError
from livesub.models.model_loader import run_in_background
from livesub.v1.messages_pb2 import Commit

log = logging.getLogger(__name__)

CLIP = Path(__file__).with_name("clip.opus")
CLIP_LANG = "en"
MAX_TIMED_MS = 30_000  # Of wall clock or of audio. The timed session stops at the next commit.


class CheckResults:
    def __init__(self) -> None:
        self.failed_names: list[str] = []

    def print_result(self, status: str, name: str, text: str) -> None:
        print(f"{status:5} {name:17}", *text.split(), flush=True)

    async def run_check(self, name: str, check: Awaitable[str]) -> bool:
        try:
            summary = await check
        except Exception as error:  # Any exception from a driver or a library is a failed check.
            log.debug("%s failed", name, exc_info=True)
            self.failed_names.append(name)
            self.print_result("FAIL", name, str(error) if isinstance(error, LivesubError) else repr(error))
            return False
        self.print_result("ok", name, summary)
        return True


async def run_doctor(settings: Settings, recording: str | None) -> None:
    results, source = CheckResults(), settings.source
    targets = settings.to or ["de" if source == "en" else "en"]
    await results.run_check("hardware", run_in_background(lambda: _check_hardware(settings)))
    if settings.device != "cpu" and (driver_cuda := cuda_checks.get_driver_cuda_version()):
        await results.run_check("NVIDIA driver", run_in_background(lambda: _check_driver(driver_cuda)))
        if settings.cuda_graphs or (settings.engine != "torch" and find_spec("vllm")):  # These use Triton.
            await results.run_check("C compiler", run_in_background(cuda_checks.check_c_compiler))
    await results.run_check("NATS", _check_nats(settings))

    # Without NATS, so that this machine is timed and not remote services.
    container = ServiceContainer(settings.model_copy(update={"nats": None, "to": targets}))
    async with Livesub(container) as livesub:
        if all_loaded := await results.run_check("recogniser", _check_recogniser(container)):
            all_loaded = await results.run_check("aligner", _check_aligner(container))
        else:
            results.print_result("skip", "aligner", "requires the recogniser")
        for target in targets:
            if target != source:
                name = f"translator {source}-{target}"
                all_loaded &= await results.run_check(name, _check_translator(container, target))
        if not all_loaded:
            results.print_result("skip", "pace", "requires every model")
        elif not recording and source != CLIP_LANG:
            results.print_result("skip", "pace", f"the built-in clip is English: pass a recording in {source} as INPUT")
        else:
            await results.run_check("pace", _time_session(livesub, recording or CLIP))
    if results.failed_names:
        raise LivesubError(f"failed: {', '.join(results.failed_names)}")


def _check_hardware(settings: Settings) -> str:
    from livesub.models.hardware_config import HardwareConfig  # Imported here, so that a broken torch fails a check.

    hardware = HardwareConfig.from_settings(settings)
    versions = ", ".join(map(_format_version, ("torch", "transformers", "vllm")))
    return f"{hardware}, {platform.machine()}, {hardware.precision}; {versions}"


def _check_driver(driver_cuda: tuple[int, int]) -> str:
    import torch

    return cuda_checks.check_driver(driver_cuda, torch.version.cuda)


def _format_version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


async def _check_nats(settings: Settings) -> str:
    if not settings.nats:
        return "not configured; the bus is in process"
    async with open_bus(settings) as bus:
        running = [name for name in WORKER_SERVICES if await bus.has_handler(name)]
    if running and (missing := [name for name in WORKER_SERVICES if name not in running]):
        raise LivesubError(f"{', '.join(running)} running, but not {', '.join(missing)}")
    return f"JetStream responds; services running: {', '.join(running) or 'none'}"


async def _check_recogniser(container: ServiceContainer) -> str:
    return (await container.recognisers.get_model(container.settings.source, *container.settings.to)).name


async def _check_aligner(container: ServiceContainer) -> str:
    source = container.settings.source
    if not (await container.recognisers.get_model(source, *container.settings.to)).needs_aligner:
        return "time warping over the recogniser's attention"
    aligner = await container.aligners.get_model(source)
    if not aligner.supports_language(source):
        raise LivesubError(f"{aligner.name} does not support {source}, so word times would be estimated")
    return aligner.name


async def _check_translator(container: ServiceContainer, target: str) -> str:
    """Load the translator, which raises if its self-check fails."""
    translator = await container.draft_generators.get_model(container.settings.source, target)
    attention_error: float | None = getattr(translator, "attention_error", None)
    if attention_error is None:
        return f"{translator.name}; no self-check, as it has no head file"
    return f"{translator.name}; self-check passed, with {attention_error:.2%} of attention misplaced"


async def _time_session(livesub: Livesub, recording: str | Path) -> str:
    async with contextlib.aclosing(livesub.translate(recording)) as commits:
        await anext(commits, None)  # Warm-up: the first forward passes are slow, and a server runs them only once.
    latest_commits: dict[str, Commit] = {}
    async with contextlib.aclosing(livesub.translate(recording)) as commits:
        async for commit in commits:
            latest_commits[commit.lang] = commit
            if max(commit.wall_ms, commit.audio_ms) > MAX_TIMED_MS:
                break
    return check_throughput(latest_commits.values())


def check_throughput(latest_commits: Collection[Commit]) -> str:
    """Raise if any language was slower than real time. `latest_commits` are from an unthrottled session."""
    if not latest_commits:
        raise LivesubError("nothing was committed, so there is nothing to time")
    slowest = max(latest_commits, key=lambda commit: commit.wall_ms / max(commit.audio_ms, 1))
    timing = f"{slowest.audio_ms / 1000:.1f} s of speech into {slowest.lang} took {slowest.wall_ms / 1000:.1f} s"
    if slowest.wall_ms > slowest.audio_ms:
        raise LivesubError(f"does not keep up: {timing}; try --latency high, fewer languages or smaller models")
    return f"keeps up: {timing}"
