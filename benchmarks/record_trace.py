"""Record the model requests of real sessions, chunk by chunk, for `gpu_streams.py` to replay."""

import asyncio
import json
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from benchmarks.common import create_parser, list_recordings
from livesub import Livesub
from livesub.app.service_container import ServiceContainer
from livesub.config.settings import Settings
from livesub.v1.messages_pb2 import Draft, DraftRequest

MODELS = {"asr_model": "openai/whisper-base", "mt_model": "google-t5/t5-small"}


async def record_trace(files: list[Path]) -> list[dict[str, Any]]:
    """Return, per chunk, the recogniser's tokens, if it ran, and those of each draft."""
    services, chunks = ServiceContainer(Settings.load(to="de", device="cpu", **MODELS)), []
    async with Livesub(services) as livesub:
        whisper: Any = await services.recognisers.get_model("en", "de")
        translator: Any = await services.draft_generators.get_model("en", "de")
        decode_utterance, generate_drafts, recognitions = whisper.decode_utterance, translator.generate_drafts, []

        def record_recognition(utterance: Any, encoded: Any) -> Any:
            state, probability = decode_utterance(utterance, encoded)
            stable, hint, output = (
                state.hint[: state.forced_count],
                state.hint[state.forced_count :],
                state.output[state.forced_count :],
            )
            recognitions.append({"samples": len(utterance.samples), "stable": stable, "hint": hint, "output": output})
            return state, probability

        async def record_drafts(request: DraftRequest) -> AsyncGenerator[Draft]:
            prompt, decoding = translator.prepare_decoding(request)
            entry = {
                "source": prompt.tokens[prompt.source_span],
                "accepted": decoding.prompt[1:],
                "hint": decoding.hint,
            }
            chunks[-1]["drafts"].append(entry)
            async for draft in generate_drafts(request):
                entry |= {"output": [token.id for token in draft.tokens], "stopped": draft.end == Draft.STOP_TOKEN}
                yield draft

        read_log = livesub.bus.read_log

        async def read_single_entries(log: Any, after: int = 0) -> AsyncGenerator[Any]:
            """Deliver one transcript at a time to the policy, so that each draft is attributed to its chunk."""
            async for batch in read_log(log, after):
                for entry in batch:
                    if log.subject.endswith("transcript"):
                        chunks.append({"speech": speech.pop(0), "drafts": []})
                    yield [entry]

        append_message, speech = livesub.bus.append_message, []

        async def record_transcript(log: Any, message: Any, **options: Any) -> int:
            if log.subject.endswith("transcript"):
                speech.append(recognitions.pop() if recognitions else None)
            return await append_message(log, message, **options)

        whisper.decode_utterance, translator.generate_drafts = record_recognition, record_drafts
        livesub.bus.read_log, livesub.bus.append_message = read_single_entries, record_transcript
        for file in files:
            async for _ in livesub.translate(file):
                pass
    return chunks


if __name__ == "__main__":
    options = create_parser(__doc__)
    options.add_argument("output", type=Path)
    arguments = options.parse_args()
    arguments.output.write_text(json.dumps(asyncio.run(record_trace(list_recordings(arguments.data)))))
