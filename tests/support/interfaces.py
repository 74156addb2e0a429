"""Every interface that accepts audio, as a function from 16 kHz samples to German text."""

from tests.support import native_client, openai_client, simulstream_client, whisper_streaming_client

AUDIO_INTERFACES = [
    *native_client.NATIVE_INTERFACES,
    simulstream_client.translate_via_simulstream,
    simulstream_client.translate_via_simulstream_http,
    openai_client.translate_via_openai_file,
    whisper_streaming_client.translate_via_whisper_streaming,
]
