"""Translate a 16 kHz WAV with simulstream's HTTP proxy: python simulstream_http.py 127.0.0.1:8080 talk.wav"""

import sys
from types import SimpleNamespace

from simulstream.client.wav_reader_client import read_wav_file
from simulstream.server.speech_processors.remote.http_proxy_speech_processor import HttpProxySpeechProcessor

address, path = sys.argv[1:]
hostname, port = address.rsplit(":", 1)
processor = HttpProxySpeechProcessor(SimpleNamespace(hostname=hostname, port=f"{port}/simulstream"))
processor.set_target_language("de")
rate, samples = read_wav_file(path)
chunk_size = round(rate * processor.speech_chunk_size)
for offset in range(0, len(samples), chunk_size):
    waveform = samples[offset : offset + chunk_size].astype("float32") / 32768
    print(processor.process_chunk(waveform).new_string, end="", flush=True)
print(processor.end_of_stream().new_string)
