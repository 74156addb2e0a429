"""The parent process's side of the vLLM engine. Only the child process imports vLLM."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from livesub.config.settings import Settings
from livesub.errors import LivesubError, UnavailableError
from livesub.models.decoding.decoding_state import DecodingState, Head
from livesub.models.hardware_config import HardwareConfig
from livesub.mt_engine.vllm import options
from livesub.mt_engine.vllm.messages import EngineRequest, RequestFailure, StepOutput, StepOutputs

EXIT_TIMEOUT_S = 10


class VllmEngine:
    """The constructor blocks until the model is loaded. `overrides` replace values of `options.build_engine_args`."""

    def __init__(
        self,
        directory: Path,
        heads: Sequence[Head],
        hardware: HardwareConfig,
        settings: Settings,
        context_length: int,
        **overrides: Any,
    ) -> None:
        options.check_installed_version()
        engine_args = options.build_engine_args(directory, heads, hardware, settings, context_length, overrides)
        self._context_length = context_length
        self._request_ids = itertools.count()
        self._callbacks: dict[int, Callable[[StepOutput | RequestFailure], object]] = {}
        self._failure: RequestFailure | None = None
        self._connection, child_connection = Pipe()
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process", str(child_connection.fileno())],
                pass_fds=[child_connection.fileno()],
                env=options.build_environment(hardware, settings),
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is reserved for subtitles.
                start_new_session=True,
            )
        self._send_message(engine_args)
        if isinstance(reply := self._receive_message(), RequestFailure):
            self._terminate_process()
            self._connection.close()
            raise LivesubError(f"vLLM cannot start: {reply.reason}")
        self._reader = threading.Thread(target=self._read_outputs, name="vllm reader", daemon=True)
        self._reader.start()

    @property
    def failure_reason(self) -> str:
        return f"vLLM failed: {self._failure.reason}" if self._failure else ""

    async def run_decoding(self, decoding: DecodingState) -> AsyncGenerator[None]:
        """Yield after each step. vLLM runs ahead of the consumer until the generator is closed."""
        decoding.check_context_length(self._context_length)
        if decoding.finished:
            return
        request_id, loop = next(self._request_ids), asyncio.get_running_loop()
        queue: asyncio.Queue[StepOutput | RequestFailure] = asyncio.Queue()
        self._callbacks[request_id] = lambda output: loop.call_soon_threadsafe(queue.put_nowait, output)
        try:
            self._send_message(EngineRequest(request_id, decoding))
            while not decoding.finished:
                output = self._failure or await queue.get()
                if isinstance(output, RequestFailure):
                    error_class = UnavailableError if output is self._failure else LivesubError
                    raise error_class(f"vLLM failed: {output.reason}")
                output.update_decoding(decoding)
                yield
        finally:
            del self._callbacks[request_id]
            if not decoding.finished:
                self._send_message(EngineRequest(request_id, None))

    async def close(self) -> None:
        self._send_message(None)
        await asyncio.to_thread(self._terminate_process)
        await asyncio.to_thread(self._reader.join)
        self._connection.close()

    def _send_message(self, message: object) -> None:
        with suppress(OSError):  # The reader thread reports the exit of the process.
            self._connection.send(message)

    def _receive_message(self) -> StepOutputs | RequestFailure:
        try:
            message: StepOutputs | RequestFailure = self._connection.recv()
        except (EOFError, OSError):
            return RequestFailure("its process has exited")
        return message

    def _read_outputs(self) -> None:
        while not isinstance(message := self._receive_message(), RequestFailure):
            self._dispatch_outputs(message)
        self._failure = message
        self._dispatch_outputs(dict.fromkeys(self._callbacks.copy(), message))

    def _dispatch_outputs(self, outputs: StepOutputs) -> None:
        for request_id, output in outputs.items():
            if callback := self._callbacks.get(request_id):
                with suppress(RuntimeError):  # Its event loop is closed.
                    callback(output)

    def _terminate_process(self) -> None:
        if self.process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_TIMEOUT_S)
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # The group includes any compilers that it started.
            self.process.wait()
