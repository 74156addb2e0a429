"""The Python API: the equivalent of `livesub translate`, as an async iterator."""

import contextlib
import logging
import os
from collections.abc import AsyncGenerator, Sequence
from typing import Any, BinaryIO, Self

from livesub.app.service_container import ServiceContainer, open_bus
from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.nats.bus import NatsBus
from livesub.config.settings import Settings
from livesub.gateway.feeds.input_source import InputSource
from livesub.gateway.sessions.running_session import RunningSession
from livesub.gateway.sessions.session_factory import build_session
from livesub.gateway.sessions.session_task import SessionTask
from livesub.gateway.sessions.worker_supervisor import VerdictCallback
from livesub.runtime.tasks import TaskSet
from livesub.text.languages import get_language_name
from livesub.v1.messages_pb2 import Commit, Session, Word

log = logging.getLogger(__name__)

type Input = str | os.PathLike[str] | BinaryIO | list[Word]

_GAP_CAUSES = {
    "overload": "this machine is not keeping up",
    "unrecognised": "the speech was not recognised",
    "untranslated": "the translator gave no usable text",
    "error": "a model failed",
}


class Livesub:
    """Keeps models loaded between inputs. Accepts any setting as a keyword, with `source` for `from`."""

    def __init__(self, container: ServiceContainer | None = None, /, **settings: Any) -> None:
        self._container = container or ServiceContainer(Settings.load(**settings))
        self._cleanup = contextlib.AsyncExitStack()
        self.bus: Bus

    async def __aenter__(self) -> Self:
        settings = self._container.settings
        self.bus = await self._cleanup.enter_async_context(open_bus(settings))
        self._cleanup.push_async_callback(self._container.close)
        if isinstance(self.bus, NatsBus):
            # Remote services use their own models, so they are bypassed if the settings name a model.
            if not settings.has_explicit_model and await self.bus.has_handler(subjects.POLICY):
                log.info("using the services that run on this NATS server")
                await self._container.register_services(self.bus, ["gateway"])
                return self
            self.bus.isolate_calls()
        await self._container.register_services(self.bus)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def translate(
        self,
        media: Input,
        to: str | Sequence[str] = (),
        *,
        realtime: bool = False,
        on_verdict: VerdictCallback | None = None,
        track: int | None = None,
        channel: int | None = None,
        **session_fields: Any,
    ) -> AsyncGenerator[Commit]:
        """Yield the commits of all languages as they occur. `session_fields` sets other `Session` fields."""
        targets = to.split(",") if isinstance(to, str) else to
        session = build_session(
            self._container.settings, Session(target_langs=targets, trace=bool(on_verdict), **session_fields)
        )
        source = await InputSource.open_source(
            os.fspath(media) if isinstance(media, os.PathLike) else media,
            track=track,
            channel=channel,
            report_error=lambda message: log.warning("%s", message or "the feed is up"),
        )
        session.timed_words, session.live = not source.is_audio, realtime or source.live
        running = RunningSession(
            self.bus,
            session,
            paced=realtime and not source.live,
            on_verdict=on_verdict,
            failover_timeout_s=self._container.settings.failover_s,
        )
        tasks, logged_langs = TaskSet(), set[str]()
        try:
            async with contextlib.aclosing(SessionTask(running, source.send_input, tasks).follow_commits()) as commits:
                async for commit in commits:
                    if commit.gap:
                        _log_gap(commit, logged_langs)
                    if not commit.last:
                        yield commit
        finally:
            await tasks.cancel_tasks()
            source.close()
        for lang, reasons in running.workers.stop_reasons.items():
            if reasons:
                summary = ", ".join(f"{reason} {count}" for reason, count in reasons.most_common())
                log.info("%s: drafts stopped by %s", lang, summary)


def _log_gap(commit: Commit, logged_langs: set[str]) -> None:
    """Log a language that is not translated only once, and add it to `logged_langs`."""
    start_s, end_s, lang = commit.start_ms / 1000, commit.end_ms / 1000, commit.source_lang
    if commit.gap_reason != "language":
        cause = _GAP_CAUSES.get(commit.gap_reason, _GAP_CAUSES["overload"])
        log.warning("%s: skipped %.1f s to %.1f s, as %s", commit.lang, start_s, end_s, cause)
    elif lang not in logged_langs:
        logged_langs.add(lang)
        log.warning("the speech at %.1f s is in %s, which is skipped: see --from", start_s, get_language_name(lang))


async def translate(
    media: Input,
    to: str | Sequence[str] = (),
    *,
    realtime: bool = False,
    on_verdict: VerdictCallback | None = None,
    track: int | None = None,
    channel: int | None = None,
    **settings: Any,
) -> AsyncGenerator[Commit]:
    """Translate one file, URL or stream. Concatenate `text` per `lang` to get the translations."""
    async with (
        Livesub(to=to or None, **settings) as livesub,
        contextlib.aclosing(
            livesub.translate(media, realtime=realtime, on_verdict=on_verdict, track=track, channel=channel)
        ) as commits,
    ):
        async for commit in commits:
            yield commit
