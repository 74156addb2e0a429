"""The same audio produces the same text through every interface, with the real models."""

import pytest

from livesub.app.server import Server
from livesub.app.service_container import ServiceContainer
from livesub.config.settings import Settings
from tests.support.audio_files import decode_audio_file, encode_wav
from tests.support.interfaces import AUDIO_INTERFACES
from tests.support.processes import run_livesub

MODELS = {"asr_model": "openai/whisper-tiny", "mt_model": "google-t5/t5-small", "threads": 1}


@pytest.mark.slow
async def test_every_interface_matches_cli_output(clip, tmp_path):
    pcm = decode_audio_file(clip)[: 16_000 * 7].tobytes()
    (path := tmp_path / "talk.wav").write_bytes(encode_wav(pcm).getvalue())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in MODELS.items()]
    expected = run_livesub("translate", path, "--to", "de", *flags).stdout.split()
    assert "Bibliothek" in expected
    async with Server(ServiceContainer(Settings.load(to="de", port=0, grpc_port=0, tcp_port=0, **MODELS))) as server:
        for interface in AUDIO_INTERFACES:
            assert (await interface(server, pcm)).split() == expected, interface.__name__
