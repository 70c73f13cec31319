"""Draws a run's curves as an SVG file, with no plotting library."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

Point = tuple[float, float]

_WIDTH, _HEIGHT = 720, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 696, 36, 276
_MAX_POINTS = 600
_MAX_MARKERS = 40
_COLOURS = {"train": "#1f6fb2", "validation": "#d9661f"}


def draw_curves(entries: Iterable[Mapping[str, Any]], names: Sequence[str]) -> str:
    """One panel for each of `names`, from the lines of `metrics.jsonl`."""
    series: dict[str, dict[str, list[Point]]] = {name: {} for name in names}
    for entry in entries:
        for name in names:
            if isinstance(entry.get(name), int | float) and entry.get("kind") in _COLOURS:
                series[name].setdefault(entry["kind"], []).append((entry["step"], entry[name]))
    height = _HEIGHT * len(names)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12">',
        f"<title>{escape(' and '.join(names))} by step</title>",
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, name in enumerate(names):
        parts += [f'<g transform="translate(0 {index * _HEIGHT})">', *_panel(name, series[name])]
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])


def _panel(name: str, series: Mapping[str, list[Point]]) -> list[str]:
    lines = {kind: _thin(series[kind]) for kind in _COLOURS if kind in series}
    everything = [point for points in lines.values() for point in points] or [(1.0, 0.0)]
    steps = _ticks(0, max(x for x, _ in everything), smallest=1)
    values = _ticks(min(y for _, y in everything), max(y for _, y in everything), smallest=1e-9)

    def place(step: float, value: float) -> Point:
        across = (step - steps[0]) / (steps[-1] - steps[0])
        up = (value - values[0]) / (values[-1] - values[0])
        x, y = _LEFT + across * (_RIGHT - _LEFT), _BOTTOM - up * (_BOTTOM - _TOP)
        return round(x, 1), round(y, 1)

    parts = [
        _text(_LEFT, _TOP - 14, name, "start"),
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, "step", "middle"),
    ]
    for value in values:
        _, y = place(0, value)
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y + 4, f"{value:g}", "end"))
    for step in steps:
        parts.append(_text(place(step, 0)[0], _BOTTOM + 18, f"{step:,.0f}", "middle"))
    for index, (kind, points) in enumerate(lines.items()):
        parts += _line([place(*point) for point in points], _COLOURS[kind])
        parts.append(_text(_RIGHT - 110 + 44 * index, _TOP - 14, kind, "start", _COLOURS[kind]))
    return parts


def _line(points: Sequence[Point], colour: str) -> list[str]:
    path = " ".join(f"{x},{y}" for x, y in points)
    parts = [f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>']
    if len(points) <= _MAX_MARKERS:
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in points]
    return parts


def _text(x: float, y: float, text: str, anchor: str, colour: str = "#333") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'


def _thin(points: list[Point]) -> list[Point]:
    """Average neighbours until there are few enough to tell apart."""
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """About six round numbers, at least `smallest` apart, that span `low` to `high`."""
    rough = max((high - low or abs(high) or 1) / 6, smallest)
    magnitude = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude >= rough)
    first = math.floor(low / gap)
    last = max(math.ceil(high / gap), first + 1)
    return [index * gap for index in range(first, last + 1)]
