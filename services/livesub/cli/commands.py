"""Dispatches a parsed command line. Each command imports only the modules that it uses, to start quickly."""

import contextlib
import logging
import os
from argparse import Namespace
from pathlib import Path

from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.runtime import logging_config, tracing
from livesub.text.languages import AUTO

log = logging.getLogger(__name__)


async def run_command(arguments: Namespace) -> None:
    flags = {name: value for name, value in vars(arguments).items() if name in Settings.model_fields}
    settings = Settings.load(arguments.config, **flags)
    service_name = f"livesub-{arguments.name}" if arguments.command == "service" else "livesub"
    logging_config.configure_logging(service_name, settings.log_level, as_json=settings.log_format == "json")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    tracing.configure_tracing(service_name, require_trace_ids=settings.log_format == "json")
    if settings.preset_overrides:
        log.warning("preset %s is overridden by: %s", settings.preset, ", ".join(settings.preset_overrides))
    if arguments.command in ("doctor", "calibrate", "eval"):
        if settings.source == AUTO:
            raise UsageError(f"{arguments.command} requires the source language: set --from")
        settings = settings.model_copy(update={"source": settings.source_langs[0]})
    match arguments.command:
        case "translate":
            await _translate_input(arguments, settings)
        case "serve" | "service":
            from livesub.app.server import ALL_SERVICES, run_services

            if arguments.command == "service" and not settings.nats:
                raise UsageError("a standalone service requires a NATS server: set --nats URL")
            await run_services(settings, [arguments.name] if arguments.command == "service" else ALL_SERVICES)
        case "doctor":
            from livesub.cli.doctor import run_doctor

            await run_doctor(settings, arguments.input)
        case "calibrate":
            from livesub.cli.calibrate import run_calibration

            await run_calibration(arguments, settings)
        case "eval":
            from livesub.cli.evaluate import run_evaluation

            await run_evaluation(arguments, settings)


async def _translate_input(arguments: Namespace, settings: Settings) -> None:
    from livesub.api import Livesub
    from livesub.app.service_container import ServiceContainer
    from livesub.cli.output import open_output, print_verdict
    from livesub.gateway.feeds.audio_decoder import parse_media_path

    media = Path("/dev/stdin") if arguments.input == "-" else parse_media_path(arguments.input)
    config = arguments.config or os.environ.get("LIVESUB_CONFIG")
    inputs = [
        Path(path) for path in (media, config, *(value for _, value in settings if isinstance(value, Path))) if path
    ]
    with open_output(arguments.format, arguments.output, settings.to, inputs, arguments.overwrite) as write_commit:
        async with Livesub(ServiceContainer(settings)) as livesub:
            commits = livesub.translate(
                arguments.input,
                realtime=arguments.realtime,
                on_verdict=print_verdict if arguments.trace else None,
                track=arguments.track,
                channel=arguments.channel,
            )
            async with contextlib.aclosing(commits):
                async for commit in commits:
                    write_commit(commit)
