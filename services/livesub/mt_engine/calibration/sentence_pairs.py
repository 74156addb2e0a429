"""Parses parallel sentences with word alignment links: the built-in set, or a user's file."""

import re
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from livesub.errors import UsageError
from livesub.text.delimited import split_numbered_lines
from livesub.text.files import read_text_file
from livesub.text.languages import uses_spaces
from livesub.text.words import split_words

MAX_FILE_BYTES = 20_000_000
type Span = tuple[int, int]  # Character offsets.

_ANNOTATION = re.compile(r"\{(\d+) ([^}]*)\}")
_LINK = re.compile(r"(\d+)([-pP?])(\d+)")


@dataclass
class SentencePair:
    source: str
    target: str
    links: list[tuple[Span, Span]] = field(default_factory=list)  # Source span, target span.


def find_word_spans(text: str) -> list[Span]:
    """`text` must have no consecutive spaces."""
    spans, end = [], 0
    for word in split_words(text):
        end += len(word)
        spans.append((end - len(word.lstrip()), end))
    return spans


def load_builtin_pairs(source_lang: str, target_lang: str) -> list[SentencePair]:
    """The result is empty if there are no sentences in `source_lang`, and lacks targets if none in `target_lang`."""
    pairs = []
    for block in files(__package__).joinpath("sentences.txt").read_text("utf-8").split("\n\n")[1:]:
        lines = dict(line.split(" ", 1) for line in block.splitlines())
        if source_lang in lines:
            source, source_spans = _parse_annotations(lines[source_lang])
            target, target_spans = _parse_annotations(lines.get(target_lang, ""))
            pairs.append(
                SentencePair(source, target, [(source_spans[key], span) for key, span in target_spans.items()])
            )
    return pairs


def _parse_annotations(line: str) -> tuple[str, dict[str, Span]]:
    spans = {}
    while match := _ANNOTATION.search(line):
        spans[match[1]] = match.start(), match.start() + len(match[2])
        line = line[: match.start()] + match[2] + line[match.end() :]
    return line, spans


def read_pairs(path: Path, source_lang: str, target_lang: str) -> list[SentencePair]:
    """Read rows of source, target and optional links, separated by tabs or `|||`.

    `2-0` links the third space-separated source word to the first target word. `2p0`, a possible link, is ignored.
    """
    lines = split_numbered_lines(read_text_file(path, MAX_FILE_BYTES))
    pairs: list[SentencePair] = []
    for line_number, line in lines:
        cells = [_unquote_cell(cell) for cell in re.split(r"\t|\|\|\|", line)]
        while cells and not cells[-1]:
            cells.pop()
        if not cells or (not pairs and _is_header(cells)):
            continue
        try:
            pairs.append(_parse_row(cells, uses_spaces(source_lang), uses_spaces(target_lang)))
        except ValueError as error:
            raise UsageError(f"{path}, line {line_number}: {error}") from None
    if not pairs:
        raise UsageError(f"{path} has no rows of source, a tab, and target")
    return pairs


def _is_header(cells: list[str]) -> bool:
    """Return whether the row is a title or column names."""
    return len(cells) == 1 or (all(len(cell.split()) == 1 for cell in cells) and not _LINK.match(cells[-1]))


def _unquote_cell(cell: str) -> str:
    cell = " ".join(cell.split())
    return cell[1:-1].replace('""', '"').strip() if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _parse_row(cells: list[str], source_uses_spaces: bool, target_uses_spaces: bool) -> SentencePair:
    if len(cells) not in (2, 3) or not all(cells):
        raise ValueError("expected a source, a target and optional links, separated by tabs")
    links = cells[2].split() if len(cells) == 3 else []
    source, source_spans = _detokenize_text(cells[0], source_uses_spaces or not links)
    target, target_spans = _detokenize_text(cells[1], target_uses_spaces or not links)
    pair = SentencePair(source, target)
    for link in links:
        if not (match := _LINK.fullmatch(link)):
            raise ValueError(f"{link!r} is not a link such as 2-0")
        if int(match[1]) >= len(source_spans) or int(match[3]) >= len(target_spans):
            raise ValueError(f"link {link} is past the last word: links count from 0, source first")
        if match[2] == "-":
            pair.links.append((source_spans[int(match[1])], target_spans[int(match[3])]))
    return pair


def _detokenize_text(tokenized: str, keep_spaces: bool) -> tuple[str, list[Span]]:
    """Return the text with natural spacing, and the span of each token in it."""
    text, spans = "", []
    for token in tokenized.split():
        text += " " if text and keep_spaces and token not in ",.;:!?" else ""
        spans.append((len(text), len(text := text + token)))
    return text, spans
