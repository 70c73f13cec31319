"""The results as a Markdown table and an SVG chart of ratios to pymlxc."""

import html
import math
from collections.abc import Iterator

from contest import Result

OURS = "pymlxc"
_ROW, _LABELS, _PER_DOUBLING = 20, 330, 48  # The chart's sizes, in pixels.


def _with_ours(results: list[Result]) -> Iterator[tuple[Result, Result | None]]:
    """Each result, with pymlxc's own for the same work unless it is that."""
    ours = {result.work: result for result in results if result.contender == OURS}
    for result in results:
        yield result, None if result.contender == OURS else ours.get(result.work)


def table(results: list[Result]) -> str:
    lines = [
        "| work | contender | speed | peak memory | pymlxc's speed | pymlxc's memory |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for result, ours in _with_ours(results):
        trains = result.unit == "tokens"
        speed = f"{result.per_second:,.{result.per_second < 100:d}f} tokens/s"
        cells = [
            "" if ours else result.work,
            result.contender,
            speed if trains else f"{1e6 / result.per_second:,.2f} µs",
            f"{result.memory / 1e9:.2f} GB" if trains else "",
            f"{ours.per_second / result.per_second:.2f} x" if ours else "",
            f"{ours.memory / result.memory:.2f} x" if ours and trains else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results: list[Result]) -> str:
    """A bar for each peer, on a logarithmic scale: to the right, pymlxc is faster."""
    parts, y, level = [], _ROW, _LABELS + 2 * _PER_DOUBLING
    for result, ours in _with_ours(results):
        y += _ROW
        if ours is None:
            y += _ROW // 2
            parts.append(
                f'<text x="8" y="{y}" font-weight="bold">{html.escape(result.work)}</text>'
            )
            continue
        ratio = ours.per_second / result.per_second
        end = level + math.log2(ratio) * _PER_DOUBLING
        parts += [
            f'<text x="20" y="{y}">{html.escape(result.contender)}</text>',
            f'<rect x="{min(level, end):.1f}" y="{y - 12}" width="{abs(end - level):.1f}" '
            f'height="15" fill="{"#2a7ab0" if ratio >= 1 else "#c8702a"}"/>',
            f'<text x="{max(level, end) + 5:.1f}" y="{y}">{ratio:.2f} x</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 {y + _ROW}" width="820" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{level}" y="{_ROW}" text-anchor="middle">'
            "pymlxc's speed as a multiple of each contender's (logarithmic)</text>",
            f'<path d="M{level} {3 * _ROW - 6}V{y + 8}" stroke="#bbb"/>',
            *parts,
            "</svg>\n",
        ]
    )
