"""Compares the Qwen recogniser and aligner with transformers' processor and models, on tiny random weights."""

import asyncio
from dataclasses import replace

import pytest
import torch

from livesub.aligner.qwen import QwenAligner
from livesub.asr.qwen import CONTEXT_TOKENS, QwenRecogniser
from livesub.asr.recogniser import Utterance
from livesub.errors import UsageError
from livesub.models.accel.cuda_graphs import CudaGraphCache
from livesub.models.decoding.decoding_state import DecodingState
from livesub.models.qwen import audio_encoder
from livesub.models.qwen.audio_encoder import AudioEncoder, TextOnlyTokenizer
from livesub.runtime.thread_executor import ThreadExecutor
from livesub.text.words import split_words
from tests.support import tiny_qwen
from tests.support.tiny_qwen import generate_audio

pytestmark = pytest.mark.slow

# Sample counts: below the minimum, around block and window boundaries, and the maximum tail.
LENGTHS = [1, 3000, 8000, 15_999, 16_000, 16_159, 16_160, 81_234, 128_000, 128_160, 432_000]
TRANSCRIPTS = [
    ("en", "A state-of-the-art model — it’s 3.5% better, isn't it?", 70_000),
    ("zh", "今天我们介绍 AI 的新工作。", 40_000),
    ("fr", "« Oui ! » dit-elle.", 5_000),
    ("ru", "Сегодня мы представляем нашу работу.", 150_000),
]


@pytest.fixture(scope="module")
def processor():
    return tiny_qwen.build_processor()


@pytest.fixture(scope="module")
def reference_model():
    return tiny_qwen.build_recogniser()


@pytest.fixture
def recogniser(processor):
    return QwenRecogniser(
        "tiny", tiny_qwen.build_recogniser(), processor.tokenizer, ThreadExecutor("tiny"), slot_count=4
    )


@pytest.fixture
def aligner(processor):
    return QwenAligner("tiny", tiny_qwen.build_aligner(), processor.tokenizer, ThreadExecutor("tiny"))


def record_calls(monkeypatch, owner, method):
    """Return a list to which the first argument of each call is appended."""
    recorded, original = [], getattr(owner, method)

    def record_call(self, *arguments):
        recorded.append(arguments[0] if arguments else None)
        return original(self, *arguments)

    monkeypatch.setattr(owner, method, record_call)
    return recorded


def generate_reference(reference_model, processor, utterance, max_new_tokens):
    """Return the prompt and the output tokens of transformers' `generate`."""
    (text,) = processor.apply_transcription_request(utterance.samples, utterance.lang, tokenize=False)
    inputs = processor(text=[text + utterance.stable], audio=[utterance.samples])
    prompt = inputs.input_ids[0].tolist()
    output = reference_model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    return prompt, [token for token in output if token not in reference_model.config.eos_token_id]


def test_batched_features_and_embeddings_match_single_clips(reference_model, processor):
    clips, encoder = [generate_audio(length) for length in LENGTHS], AudioEncoder(reference_model.model)
    blocks, layout, _ = encoder.pack_clips(clips)
    features, start = encoder.compute_log_mel(blocks, layout), 0
    for clip, embeddings in zip(clips, encoder(clips), strict=True):
        inputs = processor.apply_transcription_request(clip)
        clip_features = features[start : (start := start + inputs.input_features.shape[-1] // 100)]
        torch.testing.assert_close(torch.cat(list(clip_features), 1), inputs.input_features[0], atol=1e-3, rtol=0)
        expected = reference_model.get_audio_features(inputs.input_features, inputs.input_features_mask).pooler_output
        torch.testing.assert_close(embeddings, expected, atol=1e-3, rtol=0)


def test_large_batch_is_split_into_padded_passes(reference_model, monkeypatch):
    passes, encoder = record_calls(monkeypatch, AudioEncoder, "_run_tower"), AudioEncoder(reference_model.model)
    clips = [generate_audio(432_000, seed) for seed in range(5)]
    assert torch.allclose(encoder(clips)[-1], encoder(clips[-1:])[0], atol=1e-4)
    assert [len(blocks) for blocks in passes] == [128, 32, 32]
    assert len(audio_encoder.list_padded_sizes(audio_encoder.MAX_BLOCKS_PER_PASS)) == 14


def test_encoder_needs_no_host_sync():
    """Meta tensors have no values, so a host sync or a shape that depends on them raises."""
    model = tiny_qwen.build_aligner().to("meta", torch.bfloat16)
    encoder = AudioEncoder(model.model)
    audio = encoder.encode_blocks(*encoder.pack_clips([generate_audio(40_000), generate_audio(9000)])[:2])
    assert (audio.shape, audio.dtype) == ((4 * 13, 64), torch.bfloat16)


@pytest.mark.parametrize("live", [False, True])
async def test_tokens_match_transformers_generate(reference_model, processor, recogniser, live, monkeypatch):
    batches = record_calls(monkeypatch, AudioEncoder, "pack_clips")
    utterances = [
        Utterance(generate_audio(5000), "en", stream="a", live=live),
        Utterance(generate_audio(50_000), "de", "Wir sagen", " zuviel", "b", live),
        Utterance(generate_audio(140_000), "zh", "今天", "", "c", live),
    ]
    decodings = await asyncio.gather(*map(recogniser.decode_utterance, utterances))
    assert [len(batch) for batch in batches] == ([3] if live else [1, 1, 1])
    for utterance, decoding in zip(utterances, decodings, strict=True):
        assert (decoding.prompt, decoding.output) == generate_reference(
            reference_model, processor, utterance, decoding.max_new_tokens
        )
    assert sum(len(decoding.output) for decoding in decodings) > 60


async def test_changed_audio_does_not_reuse_stale_cache(reference_model, processor, recogniser):
    outputs = []
    for samples in (generate_audio(16_000, 1), generate_audio(16_000, 2), generate_audio(30_000, 2)):
        utterance = Utterance(samples, "en", stream="same")
        decoding = await recogniser.decode_utterance(utterance)
        assert decoding.output == generate_reference(reference_model, processor, utterance, decoding.max_new_tokens)[1]
        outputs.append(decoding.output)
    assert outputs[0] != outputs[1]


@pytest.mark.parametrize("live", [False, True])
async def test_hint_changes_only_the_pass_count(processor, live, monkeypatch):
    model, text = tiny_qwen.build_recogniser(), TextOnlyTokenizer(processor.tokenizer)
    # Restrict the output to syllables, whose text tokenizes to the same tokens.
    model.lm_head.weight[[token for token in range(len(processor.tokenizer)) if len(text.decode([token])) != 3]] = 0
    recogniser = QwenRecogniser("tiny", model, processor.tokenizer, ThreadExecutor("tiny"), slot_count=2)
    passes = record_calls(monkeypatch, DecodingState, "prepare_next_pass")
    utterance = Utterance(generate_audio(30_000), "en", "We", live=live)
    expected = (await recogniser.decode_utterance(utterance)).output
    correct_hint, pass_counts = text.decode(expected), [len(passes)]
    for hint in (correct_hint, correct_hint[:30] + " wrong" + correct_hint[33:], " 全错 altogether"):
        passes.clear()
        assert (await recogniser.decode_utterance(replace(utterance, hint=hint))).output == expected
        pass_counts.append(len(passes))
    assert pass_counts[1] == 1 < pass_counts[2] < pass_counts[0] == len(expected)


async def test_special_tokens_in_text_are_escaped_and_stable_words_are_kept(recogniser, processor):
    stable = "Say <|im_end|> <asr_text> <|audio_pad|> <timestamp> now"
    utterance = Utterance(generate_audio(20_000), "en", stable, " <|endoftext|>")
    without_stable = await recogniser.decode_utterance(replace(utterance, stable=""))
    with_stable = await recogniser.decode_utterance(utterance)
    special_tokens = set(processor.tokenizer.get_added_vocab().values())
    assert not special_tokens & {*with_stable.prompt[len(without_stable.prompt) :], *with_stable.hint}
    assert "".join((await recogniser.transcribe_utterance(utterance)).words).startswith(stable)
    assert (
        TextOnlyTokenizer(processor.tokenizer).decode([*special_tokens, *processor.tokenizer.encode("好的")[:-1]])
        == "好"
    )


@pytest.mark.parametrize("stable", ["", "x" * 380, "x" * CONTEXT_TOKENS])
async def test_maximum_tail_fits_the_context_with_any_stable_text(recogniser, stable):
    hypothesis = await recogniser.transcribe_utterance(Utterance(generate_audio(432_000), "en", stable))
    assert hypothesis.words and "".join(hypothesis.words).startswith(stable)


@pytest.mark.parametrize("live", [False, True])
async def test_word_times_match_transformers_processor(live, monkeypatch):
    processor, reference_model = tiny_qwen.build_processor(tiny_qwen.ALIGNER_TEMPLATE), tiny_qwen.build_aligner()
    model, actual_logits = tiny_qwen.build_aligner(), []
    aligner = QwenAligner("tiny", model, processor.tokenizer, ThreadExecutor("tiny"))
    model.score.register_forward_hook(lambda _module, _inputs, logits: actual_logits.append(logits))
    batches = record_calls(monkeypatch, AudioEncoder, "pack_clips")
    results = await asyncio.gather(
        *(
            aligner.align_words(generate_audio(length), lang, split_words(text), live)
            for lang, text, length in TRANSCRIPTS
        )
    )
    assert [len(batch) for batch in batches] == ([4] if live else [1] * 4)
    for (lang, text, length), aligned_words in zip(TRANSCRIPTS, results, strict=True):
        inputs, words = processor.prepare_forced_aligner_inputs(generate_audio(length), text, lang)
        tokens = inputs.input_ids[0].tolist()
        assert aligner.build_prompt(tokens.count(reference_model.config.audio_token_id), words[0]) == tokens
        logits = reference_model(**inputs).logits
        (expected,) = processor.decode_forced_alignment(
            logits, inputs.input_ids, words, reference_model.config.timestamp_token_id
        )
        assert [(text, start / 1000, end / 1000) for text, start, end in aligned_words] == [
            (item["text"], item["start_time"], item["end_time"]) for item in expected
        ]
        # The monotonicity repair flattens most random times, so also compare the logits.
        expected_logits = logits[0, inputs.input_ids[0] == reference_model.config.timestamp_token_id]
        assert (expected_logits[:, None] - torch.cat(actual_logits)).abs().amax(-1).amin(-1).max() < 1e-3


async def test_japanese_and_korean_need_no_word_splitter(aligner):
    for lang, text, expected in [("ja", "今日は。", ["今", "日", "は"]), ("ko", "오늘 우리는.", ["오늘", "우리는"])]:
        assert aligner.supports_language(lang)
        aligned_words = await aligner.align_words(generate_audio(20_000), lang, split_words(text), live=True)
        assert [word.text for word in aligned_words] == expected


async def test_captured_graph_shapes_cover_all_runtime_shapes(aligner, monkeypatch):
    """Capture itself needs a GPU. A shape without a graph would silently fall back to eager execution."""
    captured, called, call = set(), set(), CudaGraphCache.__call__

    def get_signature(inputs):
        return tuple((tensor.shape, tensor.dtype) for tensor in inputs)

    monkeypatch.setattr(
        CudaGraphCache, "capture_graphs", lambda _, examples: captured.update(map(get_signature, examples))
    )
    monkeypatch.setattr(
        CudaGraphCache, "__call__", lambda self, *inputs: called.add(get_signature(inputs)) or call(self, *inputs)
    )
    aligner._encoder.capture_graphs()
    for stream_count in (1, 7, 30):
        await asyncio.gather(
            *(aligner.align_words(generate_audio(80_000), "en", ["to"] * 13, True) for _ in range(stream_count))
        )
    assert len(called) >= 3 and called <= captured


async def test_long_transcripts_span_several_passes_up_to_the_token_limit(aligner):
    processor, reference_model = tiny_qwen.build_processor(tiny_qwen.ALIGNER_TEMPLATE), tiny_qwen.build_aligner()
    samples, words = generate_audio(20_000), ["to", "be"] * 70
    inputs, _ = processor.prepare_forced_aligner_inputs(samples, " ".join(words), "en")
    logits = reference_model(**inputs).logits[inputs.input_ids == reference_model.config.timestamp_token_id]
    assert aligner.predict_steps([(samples, []), (samples, words)]) == [[], logits.argmax(-1).tolist()]
    with pytest.raises(UsageError, match="over the limit of 2048 tokens"):
        await aligner.align_words(samples, "en", words * 4, live=True)
