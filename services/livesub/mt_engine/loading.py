"""Selects and loads the translator for a language pair."""

import itertools
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.models import hub
from livesub.models.accel.int8 import is_batch_invariant
from livesub.models.catalogue import TranslatorEntry, find_entry, load_catalogue, resolve_entry
from livesub.models.decoding.causal_runner import CausalRunner
from livesub.models.decoding.decoding_state import Head
from livesub.models.decoding.packed_attention import PACKED_ATTENTION
from livesub.models.decoding.seq2seq_runner import SEQ2SEQ_ATTENTION
from livesub.models.hardware_config import HardwareConfig
from livesub.models.model_loader import MODEL_LOAD_LOCK, run_in_background
from livesub.mt_engine.calibration.calibrate import Calibration
from livesub.mt_engine.calibration.sentence_pairs import load_builtin_pairs
from livesub.mt_engine.head_file import HeadFile
from livesub.mt_engine.prompt_builder import PromptBuilder
from livesub.mt_engine.self_check import ReferenceOutput, compute_reference_output
from livesub.mt_engine.translator import CONTEXT_TOKENS, DecoderOnlyTranslator, EncoderDecoderTranslator, Translator
from livesub.mt_engine.vllm.engine import VllmEngine
from livesub.v1.messages_pb2 import LanguagePair

log = logging.getLogger(__name__)

# Maps the text model's weight names in a multimodal checkpoint: Gemma-4's, then Gemma-3's.
TEXT_WEIGHT_MAPPING = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


def select_model(settings: Settings, source: str, target: str) -> tuple[TranslatorEntry, Path, LanguagePair]:
    if settings.engine == "vllm" and not find_spec("vllm"):
        raise UsageError("vLLM is not installed: install livesub with its gpu extra, or use --engine torch")
    pair = LanguagePair(source_lang=source, target_lang=target)
    role, entries = f"translator for {source}-{target}", load_catalogue().translator
    if settings.mt_model:
        entry = resolve_entry(settings.mt_model, entries, TranslatorEntry).resolve_pair(source, target)
        if not entry.supports_pair(source, target):
            supported = ", ".join(entry.pairs) if entry.pairs else f"between {', '.join(entry.languages or [])}"
            raise UsageError(f"{entry.name} translates {supported}, not {source}-{target}")
        return *hub.fetch_first_available(role, [entry], "as named"), pair
    hardware = HardwareConfig.from_settings(settings)
    candidates = hardware.list_default_translators(source, target)
    return *hub.fetch_first_available(role, candidates, f"first choice for {hardware}"), pair


class _TranslatorBuilder:
    """Loads a model and its tokenizer, and combines them with heads and an engine."""

    def __init__(self, settings: Settings, entry: TranslatorEntry, directory: Path) -> None:
        if settings.keep_target_cache is not None:
            entry = entry.model_copy(update={"keep_target_cache": settings.keep_target_cache})
        self.settings, self.entry, self.directory = settings, entry, directory
        self.hardware = HardwareConfig.from_settings(settings)
        with MODEL_LOAD_LOCK:
            config = AutoConfig.from_pretrained(directory)
            self.tokenizer = AutoTokenizer.from_pretrained(directory)
        decoder_config = config.get_text_config(decoder=True)
        self.shape = decoder_config.num_hidden_layers, decoder_config.num_attention_heads
        self.model = load_text_model(self.hardware, directory, config)

    def build_for_calibration(self) -> tuple[Translator, list[Head]]:
        heads = list(itertools.product(range(self.shape[0]), range(self.shape[1])))
        return self._build_on_torch(None, heads, slot_count=1, use_cuda_graphs=False), heads

    def build_for_serving(
        self, head_file: HeadFile | None, pair: LanguagePair
    ) -> tuple[Translator, ReferenceOutput | None]:
        heads, reference = [], None
        if head_file:
            head_file.validate_shape(*self.shape)
            heads, prompts = head_file.list_heads(), PromptBuilder(self.tokenizer, self.entry)
            reference = compute_reference_output(
                self.model,
                lambda words: prompts.build_prompt(pair.source_lang, pair.target_lang, words).tokens,
                heads,
                self.hardware.precision,
                CONTEXT_TOKENS,
            )
        if self.model.config.is_encoder_decoder or not _uses_vllm(self.settings, self.hardware, self.entry):
            return self._build_on_torch(
                head_file, heads, self.settings.cache_slots, self.hardware.cuda_graphs
            ), reference
        del self.model  # vLLM loads its own copy.
        self.hardware.release_memory()
        engine = VllmEngine(self.directory, heads, self.hardware, self.settings, CONTEXT_TOKENS)
        return DecoderOnlyTranslator(self.entry, self.tokenizer, head_file, self._read_stop_tokens(), engine), reference

    def _build_on_torch(
        self, head_file: HeadFile | None, heads: list[Head], slot_count: int, use_cuda_graphs: bool
    ) -> Translator:
        if self.model.config.is_encoder_decoder:
            executor = self.hardware.create_executor(self.entry.name)
            return EncoderDecoderTranslator(self.entry, self.tokenizer, head_file, self.model, executor)
        is_invariant = is_batch_invariant(self.model)
        executor = self.hardware.create_executor(self.entry.name, threads=1 if is_invariant else None)
        engine = CausalRunner(self.model, heads, slot_count, CONTEXT_TOKENS, executor, use_cuda_graphs, is_invariant)
        return DecoderOnlyTranslator(self.entry, self.tokenizer, head_file, self._read_stop_tokens(), engine)

    def _read_stop_tokens(self) -> set[int]:
        if not (self.directory / "generation_config.json").is_file():
            return set()
        tokens = GenerationConfig.from_pretrained(self.directory).eos_token_id or []
        return {tokens} if isinstance(tokens, int) else set(tokens)


async def load_model(settings: Settings, entry: TranslatorEntry, directory: Path, pair: LanguagePair) -> Translator:
    head_file = find_head_file(settings, entry)
    builder = await run_in_background(lambda: _TranslatorBuilder(settings, entry, directory))
    if not head_file and settings.policy in ("alignatt", "paper") and settings.latency != "sentence":
        head_file = await _calibrate_heads(builder, pair)
    translator, reference = await run_in_background(lambda: builder.build_for_serving(head_file, pair))
    try:
        if reference:
            await translator.run_self_check(reference)
    except BaseException:
        await translator.close()
        raise
    return translator


async def load_for_calibration(
    settings: Settings, entry: TranslatorEntry, directory: Path
) -> tuple[Translator, list[Head]]:
    return await run_in_background(lambda: _TranslatorBuilder(settings, entry, directory).build_for_calibration())


async def _calibrate_heads(builder: _TranslatorBuilder, pair: LanguagePair) -> HeadFile:
    name = builder.entry.name
    if not load_builtin_pairs(pair.source_lang, pair.target_lang) and builder.entry.supports_pair("en", "de"):
        pair = LanguagePair(source_lang="en", target_lang="de")  # The best heads vary little by language.
    head_set, _ = (await Calibration.collect_samples(*builder.build_for_calibration(), pair)).select_heads(name)
    head_file = HeadFile(format=1, model=name, pairs={f"{pair.source_lang}-{pair.target_lang}": head_set})
    head_file.write_file(path := HeadFile.get_path(name, builder.settings.heads_dir))
    log.info("%s had no head file, so it was calibrated: %s", name, path)
    return head_file


def find_head_file(settings: Settings, entry: TranslatorEntry) -> HeadFile | None:
    """Return the first of: `settings.heads`, the model's file in `settings.heads_dir`, and its bundled file."""
    if settings.heads:
        return HeadFile.read_file(settings.heads)
    catalogue_entry = find_entry(entry.name, load_catalogue().translator) or entry
    return HeadFile.find_stored(entry.name, settings.heads_dir) or HeadFile.find_stored(catalogue_entry.name)


def load_text_model(hardware: HardwareConfig, directory: Path, config: Any) -> Any:
    """Load a checkpoint, without the vision and audio encoders of a multimodal one."""
    if config.is_encoder_decoder:
        return hardware.load_model(AutoModelForSeq2SeqLM, directory, attn_implementation=SEQ2SEQ_ATTENTION)
    text_config = getattr(config, "text_config", None)
    options = {"config": text_config, "key_mapping": TEXT_WEIGHT_MAPPING} if text_config else {}
    return hardware.load_model(AutoModelForCausalLM, directory, attn_implementation=PACKED_ATTENTION, **options)


def _uses_vllm(settings: Settings, hardware: HardwareConfig, entry: TranslatorEntry) -> bool:
    if settings.engine:
        return settings.engine == "vllm"
    # Only the torch engine can keep the target cache.
    return hardware.device == "cuda" and not entry.keep_target_cache and find_spec("vllm") is not None
