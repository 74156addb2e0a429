"""Renders the score of every head as an SVG heat map."""

from collections.abc import Sequence
from html import escape

from livesub.models.decoding.decoding_state import Head

CELL_SIZE, LEFT, TOP = 18, 64, 62  # Pixels.


def render_heat_map(title: str, heads: Sequence[Head], scores: Sequence[float], selected_heads: Sequence[Head]) -> str:
    layer_count, head_count = (index + 1 for index in heads[-1])
    width, height = max(LEFT + head_count * CELL_SIZE + 16, 7 * len(title) + 16), TOP + layer_count * CELL_SIZE + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        'font-family="sans-serif" font-size="10">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="8" y="18" font-size="12">{escape(title)}</text>',
        '<text x="8" y="34">Darker is higher; the chosen heads are outlined.</text>',
        f'<text x="8" y="{TOP - 6}">head</text>',
    ]
    parts += [f'<text x="{LEFT + head * CELL_SIZE + 3}" y="{TOP - 6}">{head}</text>' for head in range(head_count)]
    parts += [f'<text x="8" y="{TOP + layer * CELL_SIZE + 13}">layer {layer}</text>' for layer in range(layer_count)]
    for (layer, head), score in zip(heads, scores, strict=True):
        x, y = LEFT + head * CELL_SIZE, TOP + layer * CELL_SIZE
        outline = ' stroke="#e8590c" stroke-width="2"' if (layer, head) in selected_heads else ""
        parts.append(
            f'<rect x="{x}" y="{y}" width="{CELL_SIZE - 2}" height="{CELL_SIZE - 2}" '
            f'fill="hsl(215,70%,{97 - 80 * score:.0f}%)"{outline}><title>{layer}.{head}: {score:.2f}</title></rect>'
        )
    return "\n".join([*parts, "</svg>\n"])
