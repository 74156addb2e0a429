"""Translate a WAV over simulstream's WebSocket: python simulstream_websocket.py 127.0.0.1:8080 talk.wav"""

import json
import sys
import wave

from websockets.sync.client import connect

address, path = sys.argv[1:]
with wave.open(path) as wav, connect(f"ws://{address}/simulstream", ping_timeout=None) as socket:
    socket.send(json.dumps({"sample_rate": wav.getframerate(), "source_lang": "en", "target_lang": "de"}))
    while pcm := wav.readframes(1600):
        socket.send(pcm)
    socket.send(json.dumps({"end_of_stream": True}))
    while "end_of_processing" not in (reply := json.loads(socket.recv())):
        print(reply["new"], end="", flush=True)
print()
