"""The results as a Markdown table and an SVG chart of ratios to pymlxc.

As a script, it joins the files that `--benchmark-json` wrote on several machines.
"""

import argparse
import html
import json
import math
from collections.abc import Iterator
from pathlib import Path

from contest import OURS, Result

_ROW, _LABELS, _PER_DOUBLING = 20, 330, 48  # The chart's sizes, in pixels.


def _with_ours(results: list[Result]) -> Iterator[tuple[Result, Result | None]]:
    """Each result, with pymlxc's own for the same work unless it is that."""
    ours = {result.work: result for result in results if result.contender == OURS}
    for result in results:
        yield result, None if result.contender == OURS else ours.get(result.work)


def _speed(per_second: float | None, unit: str) -> str:
    if per_second is None:
        return ""
    if unit == "tokens":
        return f"{per_second:,.{per_second < 100:d}f} tokens/s"
    return f"{1e6 / per_second:,.{2 * (per_second > 1e5)}f} µs"


def table(results: list[Result]) -> str:
    lines = [
        "| Work | Contender | Its speed | pymlxc beside it | Speed ratio "
        "| Peak memory | Memory ratio |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for result, ours in _with_ours(results):
        trains = result.unit == "tokens"
        cells = [
            "" if ours else result.work,
            result.contender,
            _speed(result.per_second, result.unit),
            _speed(result.beside, result.unit),
            f"{result.ratio:.2f} x" if result.ratio else "",
            f"{result.memory / 1e9:.2f} GB" if trains else "",
            f"{ours.memory / result.memory:.2f} x" if ours and trains else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results: list[Result]) -> str:
    """A bar for each peer, on a logarithmic scale: to the right, pymlxc is faster."""
    parts, y, level = [], _ROW, _LABELS + 2 * _PER_DOUBLING
    for result in results:
        y += _ROW
        if (ratio := result.ratio) is None:
            y += _ROW // 2
            parts.append(
                f'<text x="8" y="{y}" font-weight="bold">{html.escape(result.work)}</text>'
            )
            continue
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="files from --benchmark-json")
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    args = parser.parse_args()
    entries = (entry for run in args.runs for entry in json.loads(run.read_bytes())["benchmarks"])
    results = [Result(**entry["extra_info"]["result"]) for entry in entries]
    print(table(results))
    if args.chart:
        args.chart.write_text(chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
