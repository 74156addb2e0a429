"""Writes commits to files or standard output. Every write is flushed, so an abrupt exit loses no commit."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from livesub.config.plans import LayoutOptions
from livesub.errors import LivesubError, UsageError
from livesub.subtitles.formats import FORMATS, SUBTITLE_FORMATS, Format, create_format, strip_control_characters
from livesub.subtitles.incremental_file_writer import IncrementalFileWriter
from livesub.v1.messages_pb2 import Commit, Verdict

_TEXT_SUFFIXES = ("", "txt", "{lang}")

type CommitWriter = Callable[[Commit], None]


@contextlib.contextmanager
def open_output(
    format_name: str | None, path: str | None, langs: Sequence[str], inputs: Sequence[Path], overwrite: bool
) -> Iterator[CommitWriter]:
    """Files are opened at the first commit, so a run that fails to start overwrites nothing."""
    name = format_name or _infer_format(Path(path or ""))
    paths = {lang: Path(path.replace("{lang}", lang)) if path and path != "-" else None for lang in langs}
    if None in paths.values() and not sys.__stdout__:
        raise UsageError("standard output is closed: name a file with -o")
    is_shared = len(set(paths.values())) < len(paths)
    if is_shared and name in SUBTITLE_FORMATS:
        raise UsageError(
            f"{name} supports one language per file: put {{lang}} in the path, as in -o talk.{{lang}}.{name}"
        )
    for file in filter(None, paths.values()):
        _check_writable(file, inputs, overwrite)
        if name in SUBTITLE_FORMATS and _is_regular_file(file) and not os.access(file.resolve().parent, os.W_OK):
            raise UsageError(f"cannot write in the directory of {file}")
    writers: dict[Path | None, CommitWriter] = {}

    def get_writer(lang: str) -> CommitWriter:
        if (target := paths[lang]) not in writers:
            if target:
                _check_writable(target, inputs, overwrite)  # Loading the models may have taken minutes.
            format = create_format(name, lang, LayoutOptions(), labelled=is_shared)
            if name in SUBTITLE_FORMATS and target and _is_regular_file(target):
                writers[target] = IncrementalFileWriter(target, format, "replace").write_commit
            else:
                writers[target] = cleanup.enter_context(_open_stream(target, format))
        return writers[target]

    with contextlib.ExitStack() as cleanup:
        yield lambda commit: get_writer(commit.lang)(commit)
        for lang in langs:
            get_writer(lang)


def _infer_format(path: Path) -> str:
    if (suffix := path.suffix[1:].lower()) in FORMATS:
        return suffix
    if suffix in _TEXT_SUFFIXES or not _is_regular_file(path):
        return "text"
    suffixes = ", ".join(f".{'txt' if name == 'text' else name}" for name in FORMATS)
    raise UsageError(f"cannot write {path.suffix} files: end the name in one of {suffixes}, or set --format")


@contextlib.contextmanager
def _open_stream(target: Path | None, format: Format) -> Iterator[CommitWriter]:
    """Write append-only output: the document's tail is written when the context exits."""
    file: BinaryIO | None = None
    is_usable = True

    def write_text(text: str) -> None:
        nonlocal file, is_usable
        data, is_usable = text.encode(), False
        # A pipe can block the event loop, whose own handler only schedules a cancellation.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            file = file or (cleanup.enter_context(target.open("wb", buffering=0)) if target else sys.stdout.buffer)
            while data:
                data = data[os.write(file.fileno(), data) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            raise LivesubError(f"cannot write {target or 'the output'}: {error.strerror}") from error
        finally:
            signal.signal(signal.SIGINT, previous_handler)
        is_usable = True

    with contextlib.ExitStack() as cleanup:
        write_text(format.render_header())
        try:
            yield lambda commit: write_text(format.render_commit(commit))
        finally:
            if is_usable:
                write_text(format.render_tail())


def _is_regular_file(target: Path) -> bool:
    """Return False for a pipe, a device, or an alias of an open file such as /dev/stdout."""
    return target.parent not in (Path("/dev"), Path("/dev/fd")) and (target.is_file() or not target.exists())


def _check_writable(target: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    if target.is_dir() or not os.access(target if target.exists() else target.parent, os.W_OK):
        raise UsageError(f"cannot write {target}")
    if target.is_file() and any(path.exists() and target.samefile(path) for path in inputs):
        raise UsageError(f"{target} is the input or one of the settings' files: it would be overwritten")
    if not overwrite and _is_regular_file(target) and target.exists() and target.stat().st_size:
        raise UsageError(f"{target} exists: choose another name, or add --overwrite")


def print_verdict(lang: str, verdict: Verdict) -> None:
    lines = [f"[{lang}] {verdict.source}  ({verdict.stop_reason})"]
    for token in verdict.tokens:
        lines.append(f"  {'commit' if token.committed else 'hold  '} {token.text!r:18} <- {token.source_word}")
    print(*map(strip_control_characters, lines), sep="\n", file=sys.stderr, flush=True)
