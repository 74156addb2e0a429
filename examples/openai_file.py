"""Translate a file with the `openai` package: python openai_file.py 127.0.0.1:8080 talk.wav"""

import sys
from pathlib import Path

from openai import OpenAI

address, path = sys.argv[1:]
client = OpenAI(base_url=f"http://{address}/v1", api_key="unused")
translation = client.audio.translations.create(file=Path(path), model="livesub", extra_body={"target_language": "de"})
print(translation.text)
