"""Word alignment for parallel text without links, from a multilingual encoder.

Two words are linked if they are mutual nearest neighbours in the eighth layer: SimAlign (Jalili Sabet et al., 2020).
"""

from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

from livesub.models import hub
from livesub.models.catalogue import CatalogueEntry
from livesub.models.model_loader import MODEL_LOAD_LOCK
from livesub.mt_engine.calibration.sentence_pairs import SentencePair, Span, find_word_spans

ENCODER_NAME, ENCODER_LAYER = "google-bert/bert-base-multilingual-cased", 8


@torch.inference_mode()
def add_links(sentences: Sequence[SentencePair]) -> None:
    _, directory = hub.fetch_first_available(
        "word aligner", [CatalogueEntry(name=ENCODER_NAME)], "the text has no links"
    )
    with MODEL_LOAD_LOCK:
        tokenizer = AutoTokenizer.from_pretrained(directory)
        model = AutoModel.from_pretrained(directory, num_hidden_layers=ENCODER_LAYER, add_pooling_layer=False)
    for sentence in tqdm(sentences, "aligning words", leave=False):
        source_spans, source_vectors = _embed_words(tokenizer, model, sentence.source)
        target_spans, target_vectors = _embed_words(tokenizer, model, sentence.target)
        if source_spans and target_spans:
            similarity = source_vectors @ target_vectors.T
            nearest_source, nearest_target = similarity.argmax(0).tolist(), similarity.argmax(1).tolist()
            sentence.links = [
                (source_spans[i], target_spans[j]) for i, j in enumerate(nearest_target) if nearest_source[j] == i
            ]


def _embed_words(tokenizer: Any, model: Any, text: str) -> tuple[list[Span], torch.Tensor]:
    """Return each word's span and its unit-length embedding."""
    encoded = tokenizer(text, return_offsets_mapping=True, truncation=True, max_length=512, return_tensors="pt")
    starts, ends = encoded.pop("offset_mapping")[0].T
    spans = find_word_spans(text)
    bounds = torch.tensor(spans).view(-1, 2)
    token_mask = (starts < bounds[:, 1:]) & (ends > bounds[:, :1])  # [word, token]
    return spans, torch.nn.functional.normalize(token_mask.float() @ model(**encoded).last_hidden_state[0])
