"""Writes one language's subtitles to a SubRip, WebVTT or IMSC file."""

import asyncio
from collections import deque
from contextlib import aclosing
from typing import Literal

from livesub.bus.commits import follow_commits
from livesub.config.plans import FileOutput
from livesub.errors import LivesubError, UsageError
from livesub.outputs.output_context import OutputContext
from livesub.runtime.tasks import run_concurrently
from livesub.subtitles.formats import SUBTITLE_FORMATS
from livesub.subtitles.incremental_file_writer import IncrementalFileWriter
from livesub.v1.messages_pb2 import Commit

MAX_BATCH_SIZE, RETRY_INTERVAL_S = 500, 1


async def deliver_file(context: OutputContext, spec: FileOutput) -> None:
    path = context.restrictions.resolve_output_path(spec.path)
    if not (format_class := SUBTITLE_FORMATS.get(path.suffix[1:].lower())):
        raise UsageError("a subtitle file's name must end in .srt, .vtt or .ttml")
    existing: Literal["resume", "reject"] = "resume" if context.resumed else "reject"
    writer: IncrementalFileWriter | None = None
    pending, received, has_ended = deque[Commit](), asyncio.Event(), False

    def write_pending() -> None:
        nonlocal writer, existing
        try:
            writer = writer or IncrementalFileWriter(path, format_class(spec.lang, spec), existing)
        finally:
            existing = "resume"  # A failed attempt may have created the file.
        writer.flush_text()
        for _ in range(min(len(pending), MAX_BATCH_SIZE)):
            writer.write_commit(pending.popleft())

    async def write_commits() -> None:
        while True:
            received.clear()
            await context.verify_ownership()
            try:
                await asyncio.to_thread(write_pending)  # So that a slow disk blocks no other output.
            except UsageError:
                raise
            except LivesubError as error:
                context.report_error(f"{error}; trying again")
                await asyncio.sleep(RETRY_INTERVAL_S)
                continue
            context.report_error("")
            if not pending:
                if has_ended:
                    return
                await received.wait()

    async def read_commits() -> None:
        nonlocal has_ended
        async with aclosing(follow_commits(context.bus, context.session_id, spec.lang)) as commits:
            async for commit in commits:
                pending.append(commit)
                received.set()
        has_ended = True
        received.set()

    await run_concurrently(write_commits(), read_commits())
