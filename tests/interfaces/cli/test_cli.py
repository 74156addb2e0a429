"""The command line, as real processes."""

import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from livesub.cli.output import open_output
from livesub.errors import UsageError
from livesub.v1.messages_pb2 import Commit
from tests.support.processes import LIVESUB, find_free_port, run_livesub

MODEL_VARIABLES = {"LIVESUB_ASR_MODEL": "openai/whisper-tiny", "LIVESUB_MT_MODEL": "google-t5/t5-small"}


@pytest.fixture
def input_directory(tmp_path, clip):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "junk.mp3").write_text("not audio " * 99)
    (tmp_path / "words.txt").write_text("darn")
    with (tmp_path / "huge.csv").open("wb") as sparse_file:
        sparse_file.truncate(5 << 30)
    (tmp_path / "bad.toml").write_text("colour = 1")
    (tmp_path / "clip.opus").write_bytes(clip.read_bytes())
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        ("missing.wav --to de", 1, "missing.wav"),
        ("empty.wav --to de", 1, "empty.wav: the file is empty"),
        ("junk.mp3 --to de", 1, "junk.mp3"),
        ("clip.opus --to xx", 2, "unknown language 'xx'"),
        ("clip.opus", 2, "--to"),
        ("clip.opus --to de --policy best", 2, "'best' is not"),
        ("clip.opus --to de --config bad.toml", 2, "unknown setting 'colour'"),
        ("clip.opus --to de --format pdf", 2, "--format"),
        ("clip.opus --to de -o no/such/directory.txt", 2, "cannot write"),
        ("clip.opus --to de -o clip.opus --format text --overwrite", 2, "is the input"),
        ("clip.opus --to de -o words.txt", 2, "words.txt exists: choose another name, or add --overwrite"),
        ("clip.opus --to de --blocklist words.txt -o ./words.txt --overwrite", 2, "it would be overwritten"),
        ("clip.opus --to de -o talk.stl", 2, "cannot write .stl files: end the name in one of .txt, .jsonl, .srt"),
        ("clip.opus --to de --glossary huge.csv", 2, "huge.csv is over the limit of 8 MB"),
        ("caf\udce9.srt --to de", 1, "cannot read caf"),
        ("clip.opus --to de --nats 127.0.0.1:{port}", 1, "cannot reach NATS"),
    ],
)
def test_invalid_input_prints_one_error_line_before_torch_is_imported(
    input_directory, arguments, expected_status, expected_message
):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = run_livesub("translate", *arguments.format(port=find_free_port()).split(), cwd=input_directory, env=env)
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert (result.returncode, result.stdout) == (expected_status, "")
    assert expected_message in line
    assert " torch" not in result.stderr


@pytest.mark.slow
def test_sigint_preserves_commits_and_leaves_no_child_process(clip, tmp_path):
    output = tmp_path / "out.jsonl"
    command = [*LIVESUB, "translate", clip, "--to", "de", "--realtime", "--trace", "-o", output]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | MODEL_VARIABLES) as process:
        trace = []
        while not (output.exists() and output.read_text()):
            trace.append(process.stderr.readline())
            assert trace[-1]
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        trace += process.stderr.readlines()
    assert process.returncode == 130
    assert not any(child.is_running() for child in children)
    assert "Traceback" not in "".join(trace)
    assert any(line.startswith("  commit 'Gut") or line.startswith("  commit ' Gut") for line in trace)
    assert any(line.startswith("  hold") and "<- " in line for line in trace)
    first_commit = json.loads(output.read_text().splitlines()[0])
    assert list(first_commit) == ["lang", "seq", "text", "audio_ms", "wall_ms", "start_ms", "end_ms", "final"]
    assert first_commit["wall_ms"] >= first_commit["audio_ms"]


def test_text_output_labels_languages_only_in_a_shared_file(tmp_path):
    commits = [
        Commit(lang="de", text="Guten"),
        Commit(lang="zh", text="早\x1b"),
        Commit(lang="de", text=" Tag.", final=True),
        Commit(lang="de", text=" Hallo"),
    ]
    for path in ("all.txt", "{lang}.txt"):
        with open_output(None, str(tmp_path / path), ["de", "zh", "it"], [], overwrite=True) as write:
            for commit in commits:
                write(commit)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "all.txt": "[de] Guten\n[zh] 早\n[de] Tag.\n[de] Hallo\n",
        "de.txt": "Guten Tag.\nHallo\n",
        "zh.txt": "早\n",
        "it.txt": "",
    }


def test_startup_failure_preserves_existing_output(tmp_path):
    (output := tmp_path / "out.txt").write_text("previous output")
    with pytest.raises(UsageError), open_output(None, str(output), ["de"], [], overwrite=True):
        raise UsageError("no model")
    assert output.read_text() == "previous output"


@pytest.mark.slow
def test_background_job_exits_on_sigterm(nats_server):
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "-", *LIVESUB, "service", "policy", "--nats", nats_server]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("ready")
        process.terminate()
        assert process.wait(20) == 0


@pytest.fixture
def talk(tmp_path):
    (path := tmp_path / "talk.srt").write_text("1\n00:00:00,000 --> 00:00:03,000\nThe vault is open.\n")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("redirection", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_file_is_written_although_standard_streams_are_closed(talk, redirection):
    (output := talk.with_suffix(".txt")).write_text("old")
    command = [*LIVESUB, "translate", talk, "--to", "en", "-o", output, "--overwrite"]
    assert subprocess.run(["sh", "-c", f'exec "$@" {redirection}', "-", *command]).returncode == 0
    assert output.read_text() == "The vault is open.\n"


@pytest.mark.slow
def test_full_disk_prints_one_line(talk):
    result = run_livesub("translate", talk, "--to", "en", "-o", "/dev/full")
    assert (result.returncode, result.stderr) == (1, "livesub: cannot write /dev/full: No space left on device\n")


@pytest.mark.slow
def test_sigint_interrupts_the_wait_for_a_pipe_reader(talk):
    os.mkfifo(fifo := talk.with_name("pipe"))
    command = [*LIVESUB, "translate", talk, "--to", "en", "-o", fifo, "--log-level", "debug"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "policy took" in process.stderr.readline()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
        assert "Traceback" not in process.stderr.read()
