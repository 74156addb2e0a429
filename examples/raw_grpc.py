"""Translate with the generated stubs: raw_grpc.py 127.0.0.1:50051 talk.wav (16 kHz mono, 16-bit)"""

import sys
import wave
from collections.abc import Iterator

import grpc

from livesub.v1.api_pb2 import TranslateRequest
from livesub.v1.api_pb2_grpc import GatewayStub
from livesub.v1.messages_pb2 import Session


def generate_requests(wav: wave.Wave_read) -> Iterator[TranslateRequest]:
    yield TranslateRequest(session=Session(target_langs=["de"]))
    while pcm := wav.readframes(16000):
        yield TranslateRequest(pcm=pcm)


address, path = sys.argv[1:]
with grpc.insecure_channel(address) as channel, wave.open(path) as wav:
    for reply in GatewayStub(channel).Translate(generate_requests(wav)):
        print(reply.commit.text, end="", flush=True)
print()
