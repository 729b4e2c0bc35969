"""Run folders made up without training."""

import json

import numpy as np

from headrace.cli import main

EVEN = [[100] * 8] * 2


def write_run(folder, steps, load=lambda step: EVEN, every=1, **figures):
    """`load(step)` gives one step's counts, of which a token has two. `figures` are functions of the step too."""
    folder.mkdir(exist_ok=True)
    figures = {"loss": lambda step: 1 + 1 / step, "grad_norm": lambda _: 1.0, "lr": lambda _: 2e-5, **figures}
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            print(json.dumps({"step": step, **{name: of(step) for name, of in figures.items()}}), file=file)
    with (folder / "experts.jsonl").open("w") as file:
        for last in range(every, steps + 1, every):
            counts = np.array(load(last)) * every
            window = {"first": last - every + 1, "last": last, "top_k": 2, "layers": list(range(1, len(counts) + 1))}
            print(json.dumps(window | {"counts": counts.tolist()}), file=file)
    return folder


def report(folder):
    assert main(["report", str(folder)]) == 0
    return (folder / "report.html").read_text(encoding="utf-8")
