"""The catalogue's defaults and prompts, and its architectures as tiny random checkpoints."""

import copy
import io
import json
from unittest.mock import AsyncMock

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import constants
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.qwen3_asr import processing_qwen3_asr as qwen

from livesub.config.settings import Settings
from livesub.errors import LivesubError, UsageError
from livesub.gateway.sessions.session_factory import build_session
from livesub.messages import attention_slices
from livesub.models.accel import int8
from livesub.models.catalogue import TranslatorEntry, load_catalogue, resolve_entry
from livesub.models.hardware_config import HardwareConfig
from livesub.mt_engine import loading, self_check
from livesub.mt_engine.head_file import HeadFile
from livesub.mt_engine.prompt_builder import PromptBuilder
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import DraftRequest, LanguagePair, Session
from tests.support import tiny_models

GEMMA, QWEN, T5 = "google/gemma-4-E4B-it", "Qwen/Qwen3-1.7B", "google-t5/t5-small"
MILMMT, HY_MT, OPUS = "xiaomi-research/MiLMMT-46-4B-v0.1", "tencent/HY-MT1.5-1.8B", "Helsinki-NLP/opus-mt"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
QWEN_ASR = "Qwen/Qwen3-ASR-1.7B-hf"
TEMPLATE = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content | trim }}<turn|>\n{% endfor %}"
    "<|turn>model\n{% if enable_thinking is not false %}<think>{% endif %}"
)
ENGLISH = "The city will open a new library next to the station, and it has a garden on the roof."
GERMAN = "Die Stadt eröffnet eine neue Bibliothek neben dem Bahnhof, und sie hat einen Garten."

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")]


def get_entry(name):
    return resolve_entry(str(name), load_catalogue().translator, TranslatorEntry)


@pytest.fixture(scope="module")
def tokenizer():
    """A byte-level tokenizer that adds <bos>, and has one merge across a prompt's last colon."""
    pieces = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), ':"']
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [(":", '"')]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens(["<|turn>", "<turn|>", "<think>"])
    return tokenizer


def render_prompt(tokenizer, name, source, target, accepted=""):
    prompt = PromptBuilder(tokenizer, get_entry(name)).build_prompt(source, target, ["Hi", " all"], accepted)
    assert tokenizer.decode(prompt.tokens[prompt.source_span]) == "Hi all"
    return tokenizer.decode(prompt.tokens)


def build_request(text, target="de", **fields):
    pair = LanguagePair(source_lang="en", target_lang=target)
    return DraftRequest(pair=pair, source=split_words(text), **{"whole": True, "max_tokens": 6} | fields)


async def load_translator(directory, heads, target="de", precision="float32", **overrides):
    head_file = {"format": 1, "model": "tiny", "pairs": {"en-de": {"query": "own", "heads": heads}}}
    (path := directory / "heads.json").write_text(json.dumps(head_file))
    settings = Settings(mt_model=str(directory), heads=path, device="cpu", precision=precision, cache_slots=2)
    entry, directory, pair = loading.select_model(settings, "en", target)
    return await loading.load_model(settings, entry.model_copy(update=overrides), directory, pair)


@pytest.mark.parametrize(
    ("hardware", "target", "recogniser", "translators"),
    [
        (HardwareConfig(cores=2), "de", None, [T5, SMOLLM3]),
        (HardwareConfig(cores=2), "zh", None, [SMOLLM3, QWEN]),
        (HardwareConfig(cores=2), "ja", None, [QWEN, SMOLLM3]),
        (HardwareConfig(cores=2), "fr", None, [T5, SMOLLM3]),
        (HardwareConfig(cores=4), "fr", None, [SMOLLM3, T5]),
        (HardwareConfig(cores=1), "it", None, [QWEN, SMOLLM3]),
        (HardwareConfig(gpu_gib=39.4), "de", QWEN_ASR, [GEMMA, SMOLLM3]),
        (HardwareConfig(gpu_gib=22.5), "de", QWEN_ASR, [SMOLLM3, QWEN]),
        (HardwareConfig(gpu_gib=11), "de", "openai/whisper-large-v3-turbo", [QWEN]),
        (HardwareConfig(gpu_gib=7.8), "de", "openai/whisper-large-v3-turbo", [T5]),
    ],
)
def test_defaults_depend_on_the_hardware(hardware, target, recogniser, translators):
    if recogniser:  # On a CPU it depends on the speed: see test_recogniser_selection.py.
        assert next(filter(hardware.can_run_model, load_catalogue().recogniser)).name == recogniser
    assert any(map(hardware.can_run_model, load_catalogue().aligner)) == (recogniser == QWEN_ASR)
    candidates = [
        entry.name
        for entry in load_catalogue().translator
        if hardware.can_run_model(entry) and entry.is_default_for("en", target)
    ]
    assert candidates[: len(translators)] == translators


def test_speech_model_languages_match_transformers():
    assert set(load_catalogue().recogniser[0].languages) == set(qwen.LANGUAGE_CODE_TO_NAME)
    aligned = {qwen.LANGUAGE_CODE_TO_NAME[code] for code in load_catalogue().aligner[0].languages}
    assert aligned == qwen.FORCED_ALIGNER_LANGUAGES


@pytest.mark.parametrize(("name", "layer_count", "head_count"), [(GEMMA, 42, 8), (MILMMT, 34, 8), (QWEN, 28, 16)])
def test_bundled_heads_fit_their_model_and_state_their_origin(name, layer_count, head_count):
    head_file = HeadFile.find_stored(name)
    head_file.validate_shape(layer_count, head_count)
    assert {(len(set(head_set.heads)), head_set.query) for head_set in head_file.pairs.values()} == {(8, "own")}
    paper_pairs = [pair for pair, head_set in head_file.pairs.items() if head_set.origin.startswith("From the paper")]
    assert paper_pairs == (["en-de", "en-it", "en-zh"] if name == GEMMA else [])


def test_multimodal_directory_is_identified_by_its_text_config(tmp_path):
    transformers.Gemma4Config(text_config={"hidden_size": 2560, "num_hidden_layers": 42}).save_pretrained(tmp_path)
    assert get_entry(tmp_path).stops == get_entry(GEMMA).stops != []
    (tmp_path / "config.json").write_text("[")
    with pytest.raises(UsageError, match="not a model's config"):
        get_entry(tmp_path)


@pytest.mark.parametrize(("latency", "chunk_ms"), [("low", 850), ("high", 1500)])
def test_paper_preset_pins_models_rule_and_chunk_duration(latency, chunk_ms):
    settings = Settings.load(preset="Paper", latency=latency, to="de")
    session = build_session(settings, Session())
    assert (session.policy, session.chunk_ms, settings.preset_overrides) == ("paper", chunk_ms, [])
    names = settings.asr_model, settings.aligner_model, settings.mt_model
    assert names == (QWEN_ASR, load_catalogue().aligner[0].name, GEMMA)


def test_setting_overrides_the_preset_and_is_listed(monkeypatch):
    monkeypatch.setenv("LIVESUB_POLICY", "alignatt")
    settings = Settings.load(preset="paper", chunk_ms=1100)
    assert (settings.policy, settings.mt_model) == ("alignatt", GEMMA)
    assert settings.preset_overrides == ["policy", "chunk_ms"]
    with pytest.raises(UsageError, match="setting preset"):
        Settings.load(preset="best")


def test_opus_mt_is_resolved_by_pair_with_its_available_weight_format(monkeypatch, tmp_path):
    snapshot = tmp_path / "models--Helsinki-NLP--opus-mt-en-it" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "pytorch_model.bin").touch()
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in (OPUS, f"{OPUS}-en-it"):
        entry, directory, _ = loading.select_model(Settings(mt_model=name), "en", "it")
        assert (entry.name, entry.user, directory) == (f"{OPUS}-en-it", "{source}", snapshot)
    with pytest.raises(UsageError, match="translates en-it, not en-de"):
        loading.select_model(Settings(mt_model=f"{OPUS}-en-it"), "en", "de")
    with pytest.raises(UsageError, match=r"translates between ar, .*, not en-sw"):
        loading.select_model(Settings(mt_model=HY_MT), "en", "sw")


def test_prompts_match_the_publishers_formats(tokenizer):
    assert render_prompt(tokenizer, MILMMT, "en", "zh") == (
        "Translate this from English to Chinese (Simplified):\nEnglish: Hi all\nChinese (Simplified):"
    )
    assert render_prompt(tokenizer, HY_MT, "en", "de", "Hallo") == (
        "<|turn>user\nTranslate the following segment into German, without additional explanation.\n\n"
        "Hi all<turn|>\n<|turn>model\nHallo"
    )
    assert "将以下文本翻译为德语，" in render_prompt(tokenizer, HY_MT, "zh", "de")
    assert "将以下文本翻译为中文，" in render_prompt(tokenizer, HY_MT, "en", "zh")
    assert render_prompt(tokenizer, QWEN, "en", "de").endswith("<|turn>model\n")  # Thinking is disabled.


def test_accepted_text_does_not_change_the_prompt_tokens(tokenizer):
    builder = PromptBuilder(tokenizer, get_entry(MILMMT))
    without_accepted, with_accepted = (
        builder.build_prompt("en", "de", ["Hi"], accepted).tokens for accepted in ("", '"')
    )
    assert with_accepted == [*without_accepted, tokenizer.convert_tokens_to_ids('"')]


@pytest.mark.parametrize(("first_token", "expected_suffix"), [(" ", "German: Hallo"), ("H", "German:Hallo")])
async def test_completion_prompt_keeps_the_separator_that_the_model_generates(
    tokenizer, tmp_path, first_token, expected_suffix
):
    model = tiny_models.build_causal_model("gemma3", "eager", vocab_size=len(tokenizer))
    with torch.no_grad():  # Generate `first_token` for any prompt.
        model.model.embed_tokens.weight[:, 0] = 1000
        model.lm_head.weight[tokenizer.encode(first_token)[-1], 0] = 100
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    translator = await load_translator(tmp_path, [[1, 0]], **get_entry(MILMMT).model_dump(exclude={"name"}))
    request = build_request("Hello all", accepted="Hallo")
    assert [draft.tokens[0].text async for draft in translator.generate_drafts(request)] == [first_token]
    assert tokenizer.decode(translator.prepare_decoding(request)[0].tokens).endswith(expected_suffix)


@pytest.mark.parametrize(
    ("name", "tokenizer_adds_bos", "expected_start"),
    [(GEMMA, False, "<bos><|turn>system"), (MILMMT, True, "Translate this")],
)
async def test_self_check_prompt_starts_like_the_service_prompt(
    tokenizer, tmp_path, monkeypatch, name, tokenizer_adds_bos, expected_start
):
    """Gemma-4's <bos> comes only from its chat template. MiLMMT's prompt omits the <bos> that its tokenizer adds."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "<bos>" + TEMPLATE
    if not tokenizer_adds_bos:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A")
    tokenizer.save_pretrained(tmp_path)
    tiny_models.build_causal_model("gemma4", "eager", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    monkeypatch.setattr(self_check, "run_self_check", spy := AsyncMock(wraps=self_check.run_self_check))
    translator = await load_translator(tmp_path, tiny_models.HEADS, **get_entry(name).model_dump(exclude={"name"}))
    prompt, service_prompt = spy.call_args.args[1].prompt, translator.prepare_decoding(build_request("Hi"))[0].tokens
    assert tokenizer.decode(prompt).startswith(expected_start)
    assert prompt == [*service_prompt[: len(prompt) - 1], service_prompt[-1]]
    assert len(prompt) > tiny_models.WINDOW


def build_full_model(architecture, vocab_size):
    torch.manual_seed(0)
    if architecture == "hunyuan":
        size = tiny_models.SIZE | {"vocab_size": vocab_size}
        return transformers.HunYuanDenseV1ForCausalLM(transformers.HunYuanDenseV1Config(**size))
    text = tiny_models.build_config(architecture, vocab_size=vocab_size)
    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tower | {"intermediate_size": 32}
    if architecture == "gemma4":
        config = transformers.Gemma4Config(text_config=text, vision_config=vision, audio_config=tower)
    elif architecture == "gemma3":
        config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    else:
        config = text
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("architecture", "name"), [("gemma4", GEMMA), ("gemma3", MILMMT), ("qwen3", QWEN), ("hunyuan", HY_MT)]
)
async def test_drafts_match_the_full_checkpoint_with_eager_attention(tokenizer, tmp_path, architecture, name):
    full_model = build_full_model(architecture, len(tokenizer)).eval()
    full_model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    translator = await load_translator(tmp_path, tiny_models.HEADS, **get_entry(name).model_dump(exclude={"name"}))
    request = build_request("A red house", repetition_penalty=1)
    (draft,) = [draft async for draft in translator.generate_drafts(request)]
    prompt, decoding = translator.prepare_decoding(request)
    assert {tokenizer.vocab[stop] for stop in get_entry(name).stops if stop in tokenizer.vocab} <= decoding.stop_tokens
    tokens = [token.id for token in draft.tokens]
    full_model.set_attn_implementation("eager")
    with torch.no_grad():
        reference = full_model(torch.tensor([prompt.tokens + tokens]), output_attentions=True)
    rows = slice(len(prompt.tokens) - 1, None)
    assert tokens and tokens == reference.logits[0, rows].argmax(-1)[:-1].tolist()
    expected = torch.stack(
        [reference.attentions[layer][0, head, rows, prompt.source_span] for layer, head in decoding.heads], 1
    )
    actual = attention_slices.unpack_attention(draft.attention)
    np.testing.assert_allclose(actual, expected[: len(actual)], atol=1e-3)


def test_only_the_text_model_of_a_multimodal_checkpoint_is_loaded(tmp_path):
    full_model = build_full_model("gemma4", 96)
    full_model.save_pretrained(tmp_path)
    model = loading.load_text_model(HardwareConfig(), tmp_path, full_model.config)
    assert type(model) is transformers.Gemma4ForCausalLM
    assert torch.equal(model.lm_head.weight, full_model.lm_head.weight)


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marian")
    pieces = ["</s>", "<unk>", ">>cmn<<", ">>cmn_Hant<<", ">>cmn_Hans<<", ">>deu<<"]
    for side, text in (("source", ENGLISH), ("target", GERMAN)):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]),
            model_writer=(model_proto := io.BytesIO()),
            model_type="bpe",
            vocab_size=45,
            minloglevel=2,
        )
        (directory / f"{side}.spm").write_bytes(model_proto.getvalue())
        processor = sentencepiece.SentencePieceProcessor(model_proto=model_proto.getvalue())
        pieces += [processor.id_to_piece(index) for index in range(3, 45)]
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (directory / "vocab.json").write_text(json.dumps(vocab))
    files = (str(directory / name) for name in ("source.spm", "target.spm", "vocab.json"))
    transformers.MarianTokenizer(*files).save_pretrained(directory)
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    config = transformers.MarianConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        vocab_size=len(vocab),
        d_model=64,
        init_std=0.3,
        max_position_embeddings=128,
        pad_token_id=vocab["<pad>"],
        decoder_start_token_id=vocab["<pad>"],
    )
    torch.manual_seed(0)
    model = transformers.MarianMTModel(config).eval()
    model.final_logits_bias[0, :6] = -100
    config.save_pretrained(directory)
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return directory, model


async def test_marian_drafts_match_eager_cross_attention(marian):
    directory, eager_model = marian
    translator = await load_translator(directory, [[0, 1], [1, 3]])
    request = build_request("The city, a garden", accepted="Die Stadt")
    (draft,) = [draft async for draft in translator.generate_drafts(request)]
    prompt, decoding = translator.prepare_decoding(request)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    assert prompt.tokens == tokenizer(">>deu<< The city, a garden").input_ids
    target = decoding.prompt + [token.id for token in draft.tokens]
    text = "Die Stadt" + "".join(token.text for token in draft.tokens)
    assert text.split() == tokenizer.decode(target[1:]).split()
    eager_model.set_attn_implementation("eager")
    with torch.no_grad():
        result = eager_model(
            torch.tensor([prompt.tokens]), decoder_input_ids=torch.tensor([target]), output_attentions=True
        )
    rows = slice(len(decoding.prompt) - 1, len(target) - 1)
    assert target[len(decoding.prompt) :] == result.logits[0, rows].argmax(-1).tolist() != []
    cross_attention = [
        result.cross_attentions[layer][0, head, rows, prompt.source_span] for layer, head in decoding.heads
    ]
    np.testing.assert_allclose(
        attention_slices.unpack_attention(draft.attention), torch.stack(cross_attention, 1), atol=1e-4
    )
    with pytest.raises(LivesubError, match="limit of 128 tokens"):
        translator.prepare_decoding(build_request("city " * 200))


@pytest.mark.skipif(not int8.is_supported(), reason="int8 needs an x86 CPU")
async def test_marian_passes_the_self_check_in_int8(marian):
    assert (await load_translator(marian[0], [[1, 3]], precision="int8")).attention_error < 0.2


@pytest.mark.parametrize("source", ["The city, a garden", "The ﬁne cafe\u0301… a\u200b ½ 图书馆 roof"])
def test_marian_columns_map_to_their_words(marian, source):
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(marian[0]), split_words(source)
    builder = PromptBuilder(tokenizer, get_entry(marian[0]))
    prompt = builder.build_prompt("en", "zh", words)
    pieces = tokenizer.convert_ids_to_tokens(prompt.tokens)
    assert (pieces[0], pieces[-1], prompt.source_span.stop) == (">>cmn_Hans<<", "</s>", len(pieces) - 1)
    for index in (0, len(words) - 1):
        word_pieces = [
            piece for piece, word in zip(pieces[prompt.source_span], prompt.column_words, strict=True) if word == index
        ]
        assert "".join(word_pieces).lstrip("▁") == words[index].strip()
    with pytest.raises(UsageError, match="does not support French"):
        builder.build_prompt("en", "fr", words)
