"""The Qwen speech back ends on a GPU, at full size in bfloat16, against transformers' own forward passes."""

import asyncio

import torch

from benchmarks.full_size_models import HARDWARE, build_qwen_aligner, build_qwen_recogniser
from livesub.aligner.qwen import QwenAligner
from livesub.asr.qwen import QwenRecogniser
from livesub.asr.recogniser import Utterance
from tests.support import tiny_qwen

CLIPS = [tiny_qwen.generate_audio(length) for length in (20_000, 83_000, 210_000)]
TEXT = "we open a new library in spring"


def compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


async def check_recogniser() -> None:
    model, reference = HARDWARE.prepare_model(build_qwen_recogniser()), build_qwen_recogniser()
    recogniser = QwenRecogniser("asr", model, tiny_qwen.build_tokenizer(), HARDWARE.create_executor("asr"), 4)
    states = await asyncio.gather(*(recogniser.decode_utterance(Utterance(clip, "en", live=True)) for clip in CLIPS))
    errors, matches = [], []
    for clip, state in zip(CLIPS, states, strict=True):
        inputs = tiny_qwen.build_processor().apply_transcription_request(clip, "en").to("cuda", torch.bfloat16)
        audio = {name: inputs[name] for name in ("input_features", "input_features_mask")}
        errors.append(compute_relative_error(state.embeddings, reference.get_audio_features(**audio).pooler_output))
        tokens = torch.tensor([state.prompt + state.output[:-1]], device="cuda")
        predictions = reference(tokens, **audio).logits[0, len(state.prompt) - 1 :].argmax(-1).tolist()
        matches += [actual == expected for actual, expected in zip(state.output, predictions, strict=True)]
    print(f"Qwen3-ASR: audio embeddings within {max(errors):.1%}; {sum(matches)} of {len(matches)} tokens equal")


async def check_aligner() -> None:
    model, reference = HARDWARE.prepare_model(build_qwen_aligner()), build_qwen_aligner()
    aligner = QwenAligner("aligner", model, tiny_qwen.build_tokenizer(), HARDWARE.create_executor("aligner"))
    processor, deficits = tiny_qwen.build_processor(tiny_qwen.ALIGNER_TEMPLATE), []
    results = aligner.predict_steps([(clip, TEXT.split()) for clip in CLIPS])
    for clip, steps in zip(CLIPS, results, strict=True):
        inputs = processor.prepare_forced_aligner_inputs(clip, TEXT, "en")[0].to("cuda", torch.bfloat16)
        logits = reference(**inputs).logits[inputs.input_ids == reference.config.timestamp_token_id].float()
        deficits += ((logits.amax(1) - logits[range(len(steps)), steps]) / logits.std(1)).tolist()
    print(
        f"Qwen3-ForcedAligner: {deficits.count(0)} of {len(deficits)} time steps equal; "
        f"the others' logits are within {max(deficits):.3f} standard deviations of the maximum"
    )


if __name__ == "__main__":
    asyncio.run(check_recogniser())
    asyncio.run(check_aligner())
