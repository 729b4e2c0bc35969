"""`python -m benchmarks.chains_plot FIGURES.json PLOT.svg`: draws what `benchmarks.chains` wrote. Needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(figures: Path, plot: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, steps in json.loads(figures.read_text()).items():
        rows = list(map(int, steps))
        (line,) = axes.plot(rows, [1000 * step["measured"] for step in steps.values()], marker="o", label=name)
        axes.plot(rows, [1000 * step["simulated"] for step in steps.values()], ":", color=line.get_color())
    axes.set(xlabel="rows of 4,096 tokens", ylabel="ms a step", xticks=rows, ylim=0)
    axes.legend(title="measured; dotted is simulated", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chains"}):
        figure.savefig(plot, metadata={"Date": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:3]))
