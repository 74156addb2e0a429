"""Stream a WAV with the `openai` package: python openai_realtime.py 127.0.0.1:8080 talk.wav"""

import base64
import subprocess
import sys
import threading

from openai import OpenAI

address, path = sys.argv[1:]


def send_audio(session):
    command = ["ffmpeg", "-nostdin", "-v", "error", "-i", path, "-f", "s16le", "-ac", "1", "-ar", "24000", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as ffmpeg:
        while pcm := ffmpeg.stdout.read(9600):
            session.input_audio_buffer.append(audio=base64.b64encode(pcm).decode())
    session.close()


client = OpenAI(base_url=f"http://{address}/v1", api_key="unused")
with client.realtime.translations.connect(model="livesub") as connection:
    connection.session.update(session={"audio": {"output": {"language": "de"}}})
    threading.Thread(target=send_audio, args=[connection.session], daemon=True).start()
    for event in connection:
        if event.type == "session.output_transcript.delta":
            print(event.delta, end="", flush=True)
        elif event.type == "error":
            sys.exit(event.error.message)
print()
