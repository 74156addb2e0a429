"""Runs the examples of the README and the getting-started page as written, on small models and a shortened clip."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys

import httpx2
import pytest

from tests.support.markdown import read_code_blocks, split_commands
from tests.support.processes import ServiceProcess, find_free_port, wait_until_blocking

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ffmpeg"), reason="no ffmpeg: run `make tools`")]

SETUP_COMMANDS = ("make ", "source .venv/")  # They create the environment in which this test runs.
EXPECTED_WORD = "Nachrichten"


@pytest.fixture(autouse=True)
def _prepare_working_directory(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    subprocess.run(["ffmpeg", "-v", "error", "-i", clip, "-t", "4.5", "-c", "copy", "demo/clip.opus"], check=True)
    monkeypatch.setenv("LIVESUB_ASR_MODEL", "openai/whisper-base")
    monkeypatch.setenv("LIVESUB_MT_MODEL", "google-t5/t5-small")
    monkeypatch.setenv("LIVESUB_THREADS", "1")
    monkeypatch.setenv("LIVESUB_GRPC_PORT", "0")
    monkeypatch.setenv("LIVESUB_PORT", str(find_free_port()))


def run_command(arguments):
    return subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)


def stream_clip(ffmpeg_command):
    """Retry until the SRT listener is open, then wait for the text, as a reader watching the overlay would."""
    wait_until_blocking(lambda: run_command(ffmpeg_command).returncode == 0)
    url = f"http://127.0.0.1:{os.environ['LIVESUB_PORT']}/v1/sessions/studio/languages/de/transcript"
    wait_until_blocking(lambda: EXPECTED_WORD in httpx2.get(url, trust_env=False).text)


def run_examples(page, directory):
    """Run the code blocks of `page` in order, and return each command's stdout. A server runs until the next starts."""
    outputs, srt_port = [], find_free_port()

    def record_output(*arguments):
        result = run_command(arguments)
        assert result.returncode == 0, f"{arguments}: {result.stderr}"
        outputs.append(result.stdout)

    with contextlib.ExitStack() as running_server:
        for language, code in read_code_blocks(page):
            code = code.replace(":8080", f":{os.environ['LIVESUB_PORT']}").replace(":9000", f":{srt_port}")
            if language == "python":
                record_output(sys.executable, "-c", code)
                continue
            if language == "toml":
                (directory / "livesub.toml").write_text(code)
                continue
            assert language == "sh"
            for command in split_commands(code):
                program, *arguments = shlex.split(command, comments=True)
                if command.startswith("livesub serve"):
                    running_server.close()
                    running_server.enter_context(ServiceProcess(directory / "server.log", arguments)).wait_until_ready()
                elif program == "livesub":
                    record_output(sys.executable, "-m", program, *arguments)
                elif program == "ffmpeg":
                    stream_clip([program, *arguments])
                elif not command.startswith(SETUP_COMMANDS):
                    record_output(program, *arguments)
    return outputs


def test_readme_examples_translate_the_clip(tmp_path):
    command_output, python_output = run_examples("README.md", tmp_path)
    assert EXPECTED_WORD in command_output
    assert python_output.split() == command_output.split()


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl")
def test_getting_started_examples_translate_a_file_and_a_stream(tmp_path):
    _, subtitles, status, transcript = run_examples("docs/getting-started.md", tmp_path)
    assert " --> " in subtitles and EXPECTED_WORD in subtitles
    assert '"id":"studio"' in status
    assert EXPECTED_WORD in transcript
