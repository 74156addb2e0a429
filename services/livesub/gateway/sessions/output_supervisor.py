"""Runs one task per output of a session, so that the failure of one does not delay the others."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.config.plans import CaptionOutput, FileOutput, HlsOutput, Output
from livesub.errors import LivesubError, NotFoundError, UsageError
from livesub.gateway.sessions.failover import OwnershipCheck
from livesub.gateway.sessions.status import decode_plan, format_error
from livesub.gateway.sessions.status_writer import StatusWriter
from livesub.outputs.captions.delivery import deliver_captions
from livesub.outputs.files import deliver_file
from livesub.outputs.hls.playlist_publisher import deliver_hls
from livesub.outputs.output_context import OutputContext
from livesub.runtime.error_logging import log_unhandled_error
from livesub.runtime.tasks import cancel_and_wait
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Document, Session

log = logging.getLogger(__name__)

OWNERSHIP_CHECK_INTERVAL_S = 0.25  # Much shorter than a lease.


def validate_output(output: Output, session: Session, restrictions: AccessRestrictions) -> None:
    """Reject an output whose language `session` lacks, or whose URL or path `restrictions` forbids."""
    if not isinstance(output, HlsOutput) and output.lang not in session.target_langs:
        raise UsageError(f"the session is not translated into {output.lang}")
    match output:
        case HlsOutput():
            restrictions.check_url(output.playlist)
            if output.folder is not None:
                restrictions.resolve_output_path(output.folder)
        case FileOutput():
            restrictions.resolve_output_path(output.path)
        case CaptionOutput():
            restrictions.check_url(output.url)


@dataclass
class _OutputTask:
    output: Output
    context: OutputContext
    task: asyncio.Task[None]


class OutputSupervisor:
    def __init__(
        self,
        bus: Bus,
        session_id: str,
        get_restrictions: Callable[[Output], AccessRestrictions],
        status: StatusWriter,
        verify_ownership: OwnershipCheck,
    ) -> None:
        self._bus, self._session_id, self._get_restrictions = bus, session_id, get_restrictions
        self._status, self._verify_ownership, self._verified_at = status, verify_ownership, -math.inf
        self._tasks: dict[str, _OutputTask] = {}
        self.plan_document: Document | None = None  # The latest.

    @property
    def has_outputs(self) -> bool:
        return bool(self._tasks)

    async def follow_plan(self, resumed: bool) -> None:
        """Start and stop outputs to match the session's stored plan, until cancelled."""
        try:
            async with contextlib.aclosing(self._bus.read_log(subjects.get_plan_log(self._session_id))) as batches:
                async for batch in batches:
                    self.plan_document = batch[-1].message
                    await self._reconcile_outputs(decode_plan(self.plan_document).outputs, resumed)
                    resumed = False
        finally:
            await cancel_and_wait([self._tasks.pop(name).task for name in list(self._tasks)])

    def get_file(self, name: str, file_name: str) -> bytes:
        if name not in self._tasks or (content := self._tasks[name].context.served_files.get(file_name)) is None:
            raise NotFoundError("the output currently has no such file")
        return content

    async def _reconcile_outputs(self, outputs: dict[str, Output], resumed: bool) -> None:
        stale_names = [name for name, running in self._tasks.items() if outputs.get(name) != running.output]
        await cancel_and_wait([self._tasks.pop(name).task for name in stale_names])
        for name in self._status.record.outputs.keys() - outputs.keys():
            del self._status.record.outputs[name]
            self._status.changed.set()
        for name in outputs.keys() - self._tasks.keys():
            self._start_output(name, outputs[name], resumed)

    def _start_output(self, name: str, output: Output, resumed: bool) -> None:
        report = self._status.record

        def report_error(message: str) -> None:
            if message != report.outputs.get(name, ""):
                log.warning("session %s, output %s: %s", self._session_id, name, message or "recovered")
                report.outputs[name] = message
                self._status.changed.set()

        async def store_next_unsent_seq(seq: int) -> None:
            report.unsent[name] = seq
            await self._status.store_record()

        report_error("")
        context = OutputContext(
            self._bus,
            self._session_id,
            self._get_restrictions(output),
            report_error,
            resumed=resumed,
            next_unsent_seq=report.unsent.get(name, 0) if resumed else 0,
            verify_ownership=self._verify_ownership_throttled,
            store_next_unsent_seq=store_next_unsent_seq,
        )
        self._tasks[name] = _OutputTask(output, context, asyncio.create_task(_run_output(context, output)))

    async def _verify_ownership_throttled(self) -> None:
        if (now := time.monotonic()) - self._verified_at > OWNERSHIP_CHECK_INTERVAL_S:
            await self._verify_ownership()
            self._verified_at = now


async def _run_output(context: OutputContext, output: Output) -> None:
    """Deliver `output`. A failure is logged and appears in the output's status; the session continues."""
    try:
        match output:
            case HlsOutput():
                await deliver_hls(context, output)
            case FileOutput():
                await deliver_file(context, output)
            case CaptionOutput():
                await deliver_captions(context, output)
    except Exception as error:
        if not isinstance(error, LivesubError):
            log_unhandled_error(error, f"{output.kind} output")
        context.report_error(format_error(error))
