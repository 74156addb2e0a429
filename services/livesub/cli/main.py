"""The command line's entry point: prints an error as one line, and exits cleanly on SIGINT or SIGTERM."""

import contextlib
import errno
import gc
import os
import signal
import sys
import threading
from argparse import Namespace
from typing import NoReturn

from livesub.cli.arguments import create_parser
from livesub.errors import LivesubError, UsageError


def main() -> NoReturn:
    _prepare_standard_streams()
    arguments = create_parser().parse_args()
    # Treat SIGTERM as SIGINT. A shell script's background job starts with SIGINT ignored, so restore its handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # Importing torch allocates a million objects, which the default threshold would scan repeatedly.
    gc.set_threshold(50_000)
    exit_status = _run_to_exit_status(arguments)
    from livesub.runtime import tracing

    tracing.flush_spans()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # A forward pass may be running on another thread, and torch aborts if the interpreter shuts down during one.
    os._exit(exit_status)


def _prepare_standard_streams() -> None:
    """A closed descriptor would be reused for a file, which native code would then write its messages to."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    for number, name in ((1, "stdout"), (2, "stderr")):
        setattr(sys, name, stream := getattr(sys, name) or open(number, "w"))  # noqa: SIM115, PTH123
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _run_to_exit_status(arguments: Namespace) -> int:
    try:
        import uvloop
        from tqdm import tqdm

        from livesub.cli import commands

        tqdm.set_lock(threading.RLock())  # After `os._exit`, its default semaphore causes a leak warning on stderr.
        uvloop.run(commands.run_command(arguments))
    except LivesubError as error:
        with contextlib.suppress(OSError):
            print("livesub:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 0 if arguments.command in ("serve", "service") else 130
    except BrokenPipeError:
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        print(f"livesub: cannot write {error.filename or 'a file'}: {error.strerror}", file=sys.stderr)
        return 1
    return 0
