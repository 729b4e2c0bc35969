"""Line charts as inline SVG, whose size does not grow with the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

_HEIGHT = 190
# The margins:
_LEFT = 50
_RIGHT = 16
_TOP = 10
_BOTTOM = 24
_MOST_POINTS = 300


@dataclass(frozen=True)
class Line:
    name: str
    steps: np.ndarray
    values: np.ndarray
    dots: bool = False


def short(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e12:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    for least, unit, suffix in ((1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.4g}"


def ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """A few round numbers from `low` to `high`."""
    rough = max((high - low) / 5, least_gap)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [gap * n for n in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]


def label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def svg(width: float, height: float, title: str, parts: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {width:.0f} {height:.0f}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'


def legend(entries: Sequence[tuple[str, str]]) -> str:
    """A legend of names and the CSS classes that colour them."""
    keys = "".join(f'<span><i class="{colour}"></i>{escape(name)}</span>' for name, colour in entries)
    return f'<div class="legend">{keys}</div>'


def _thin(line: Line) -> list[np.ndarray]:
    """Unbroken stretches of [step, mean, least, most]. The extremes keep a spike in sight that the mean would hide."""
    stretches: list[list[tuple[float, ...]]] = [[]]
    for part in np.array_split(np.arange(len(line.steps)), min(len(line.steps), _MOST_POINTS)):
        part = part[np.isfinite(line.values[part])]
        values = line.values[part]
        if len(values):
            stretches[-1].append((line.steps[part].mean(), values.mean(), values.min(), values.max()))
        else:
            stretches.append([])
    return [np.array(stretch) for stretch in stretches if stretch]


def line_chart(title: str, lines: Sequence[Line], last_step: int, width: int, from_zero: bool = True) -> str:
    lines = [line for line in lines if np.isfinite(line.values).any()]
    if not lines:
        return '<p class="note">No finite figure yet.</p>'
    values = np.concatenate([line.values[np.isfinite(line.values)] for line in lines])
    low = float(values.min())
    high = float(values.max())
    margin = max((high - low) * 0.06, abs(high) * 0.01) or 1
    low = min(low, 0) if from_zero else max(low - margin, min(low, 0))
    high += margin
    last_step = max(last_step, 1)

    def x(step: float) -> float:
        return _LEFT + step / last_step * (width - _LEFT - _RIGHT)

    def y(value: float) -> float:
        return _TOP + (high - value) / (high - low) * (_HEIGHT - _TOP - _BOTTOM)

    def points(pairs: np.ndarray) -> str:
        return " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in pairs)

    parts = [label(x(step), _HEIGHT - 6, short(step)) for step in ticks(0, last_step, least_gap=1)]
    for value in ticks(low, high):
        parts.append(f'<path class="grid" d="M{_LEFT},{y(value):.1f}H{width - _RIGHT}"/>')
        parts.append(label(_LEFT - 8, y(value) + 4, short(value), "end"))
    for number, line in enumerate(lines):
        parts.append(f'<g class="line{number}">')
        for stretch in _thin(line):
            if len(line.steps) > _MOST_POINTS:
                parts.append(f'<polygon points="{points(stretch[:, [0, 2]])} {points(stretch[::-1, [0, 3]])}"/>')
            parts.append(f'<polyline points="{points(stretch[:, :2])}"/>')
            if len(stretch) == 1 or (line.dots and len(line.steps) <= 50):
                parts += [f'<circle cx="{x(step):.1f}" cy="{y(value):.1f}" r="3"/>' for step, value in stretch[:, :2]]
        parts.append("</g>")
    keys = legend([(line.name, f"line{number}") for number, line in enumerate(lines)]) if lines[1:] else ""
    return keys + svg(width, _HEIGHT, title, parts)
