"""The child process: receives requests, steps vLLM, and sends one message per step."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from livesub.mt_engine.vllm.messages import RequestFailure


def run_engine(connection: Connection) -> None:
    temp_directory = tempfile.tempdir = tempfile.mkdtemp(prefix="livesub-vllm-")
    queue: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive_messages, args=(connection, queue, temp_directory), daemon=True).start()
    try:
        # The import is slow, so it follows the start of the thread that handles shutdown.
        from livesub.mt_engine.vllm.engine_driver import EngineDriver

        driver = EngineDriver(queue.get())
        connection.send({})
        while True:
            while driver.is_idle or not queue.empty():
                request = queue.get()
                if failure := driver.handle_request(request):
                    connection.send({request.request_id: failure})
            connection.send(driver.run_step())
    except Exception as error:
        if os.environ["VLLM_LOGGING_LEVEL"] != "ERROR":
            traceback.print_exc()
        connection.send(RequestFailure.from_exception(error))
    finally:
        _exit_process(temp_directory)


def _receive_messages(connection: Connection, queue: SimpleQueue[Any], temp_directory: str) -> None:
    """Exit the process, even during loading, when the parent sends None or dies."""
    with suppress(EOFError, OSError):
        while (message := connection.recv()) is not None:
            queue.put(message)
    _exit_process(temp_directory)


def _exit_process(temp_directory: str) -> None:
    shutil.rmtree(temp_directory, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # There is no state to save, and compilers may be running.


if __name__ == "__main__":
    run_engine(Connection(int(sys.argv[1])))
