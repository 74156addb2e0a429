"""Converts tokens to text one at a time."""

from typing import Any


class IncrementalDetokenizer:
    """Assigns each token its text in whole characters. A token that ends inside a character gets an empty string."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Without a prefix, the first token would lose its leading space.
        self._prefix: list[int] = tokenizer(text_target="a", add_special_tokens=False).input_ids
        self._prefix_length = len(self._decode_with_prefix([]))

    def append_token_texts(self, texts: list[str], tokens: list[int]) -> None:
        """Append to `texts` the text of each token from index `len(texts)` on."""
        start = next((index + 1 for index in reversed(range(len(texts))) if texts[index]), 0)
        for end in range(len(texts) + 1, len(tokens) + 1):
            text = self._decode_with_prefix(tokens[start:end])[self._prefix_length :]
            texts.append("" if text.endswith("\ufffd") else text.replace("\ufffd", ""))
            start = end if texts[-1] else start

    def _decode_with_prefix(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(self._prefix + tokens, clean_up_tokenization_spaces=False))
