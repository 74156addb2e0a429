"""Send words as WhisperLiveKit does: python sidecar.py 127.0.0.1:8080 "Good morning to you all." """

import json
import sys

from websockets.sync.client import connect

address, sentence = sys.argv[1:]
words = [[word, None, None] for word in sentence.split()]  # [text, start_ms, end_ms]; the times are optional.


def send_request(socket, **message):
    socket.send(json.dumps(message))
    if (reply := json.loads(socket.recv()))["type"] == "error":
        sys.exit(reply["message"])
    return reply


with connect(f"ws://{address}/v1/sidecar") as socket:
    send_request(socket, type="init", protocol_version=1, source_lang="en", target_lang="de")
    for count in range(1, len(words) + 1):
        update = {"seq": count, "utterance_id": 0, "words": words[:count], "is_final": count == len(words)}
        print(send_request(socket, type="update", **update)["committed_delta"], end="", flush=True)
print()
