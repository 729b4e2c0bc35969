"""The two pictures that are grids: the experts' load, and the simulated step."""

from collections import defaultdict

import numpy as np

from headrace.cli.commands.report.charts import label, legend, short, svg, ticks
from headrace.cli.commands.report.findings import DEAD, is_enough
from headrace.cli.commands.report.record import PlanSummary, Window

_SHADES = ("≤ 1/8", "1/4", "1/2", "even", "2x", "4x", "≥ 8x")
_ACTIVITIES = (
    "forward",
    "recompute",
    "backward",
    "update",
    "arrival",
    "reduction",
    "token exchange",
    "copy to host",
    "loss",
)


def _shapes(paths: dict[str, list[str]]) -> list[str]:
    """One path for each colour: a large model has tens of thousands of cells."""
    return [f'<path class="{colour}" d="{"".join(cells)}"/>' for colour, cells in paths.items()]


def _cell(x: float, y: float, width: float, height: float) -> str:
    return f"M{x:.1f},{y:.1f}h{width:.2f}v{height:.1f}h-{width:.2f}z"


def heat_map(load: Window, width: int) -> str:
    layers, experts = load.counts.shape
    left = 62
    bottom = 22
    across = (width - left) / experts
    down = min(max(170 / layers, 7), 85)
    gap = 1.0 if across > 6 else 0.0
    ratios = load.counts / load.counts.mean(1, keepdims=True)
    shades = np.rint(2 * np.log2(ratios.clip(1 / 8, 8))).astype(int) + 6
    dead = (ratios < DEAD) & is_enough(load)
    paths = defaultdict(list)
    for (row, expert), shade in np.ndenumerate(shades):
        colour = "dead" if dead[row, expert] else f"shade{shade}"
        paths[colour].append(_cell(left + expert * across, row * down, across - gap, down - gap))
    parts = _shapes(paths)
    for row in range(0, layers, int(np.ceil(16 / down))):
        parts.append(label(left - 8, max((row + 0.5) * down + 4, 10), f"layer {load.layers[row]}", "end"))
    for expert in range(0, experts, max(experts // 16, 1)):
        parts.append(label(left + (expert + 0.5) * across, layers * down + 15, str(expert)))
    keys = [(name, f"shade{2 * n}") for n, name in enumerate(_SHADES)]
    if dead.any():
        keys.insert(0, ("dead", "dead"))
    return legend(keys) + svg(width, layers * down + bottom, "Expert load", parts)


def timeline(plan: PlanSummary, width: int) -> str:
    left = 20 + 7 * max(map(len, plan.streams), default=0)
    down = 26
    across = width - left - 24
    bottom = down * len(plan.streams)
    paths = defaultdict(list)
    parts = []
    for row, (stream, activities) in enumerate(plan.streams.items()):
        parts.append(label(left - 8, row * down + 15, stream, "end"))
        paths["idle"].append(_cell(left, row * down, across, down - 5))
        start = 0
        for activity, thousandths in activities:
            if activity in _ACTIVITIES:
                cell = _cell(left + start / 1000 * across, row * down, thousandths / 1000 * across, down - 5)
                paths[f"activity{_ACTIVITIES.index(activity)}"].append(cell)
            start += thousandths
    milliseconds = plan.seconds * 1000
    if 0 < milliseconds < np.inf:
        parts += [
            label(left + x / milliseconds * across, bottom + 12, f"{short(x)} ms") for x in ticks(0, milliseconds)
        ]
    keys = [(name, f"activity{n}") for n, name in enumerate(_ACTIVITIES) if f"activity{n}" in paths]
    return legend(keys) + svg(width, bottom + 18, "Simulated step", _shapes(paths) + parts)
