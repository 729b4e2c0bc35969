"""The report's HTML. Text from the run's files passes through `escape`, and the policy lets nothing load or run."""

import json
import math
from collections.abc import Callable, Sequence
from html import escape
from importlib import resources
from pathlib import PurePath

import numpy as np

from headrace.cli.commands.report.cards import MOST_LINES, WIDTHS, card, chart
from headrace.cli.commands.report.charts import Line, short
from headrace.cli.commands.report.findings import LEAST_SHARE, LEAST_STEPS, experts_in_use, is_enough, recent_load
from headrace.cli.commands.report.maps import heat_map, timeline
from headrace.cli.commands.report.record import RunRecord, WorstTokens
from headrace.cli.commands.report.rl import rl_cards
from headrace.train.logs.metrics import SOURCE_LOSS, is_built_in, is_rl_metric

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _figures(run: RunRecord) -> str:
    def last(values: np.ndarray) -> float:
        return float(values[-1])

    def typical(values: np.ndarray) -> float:
        return float(np.median(values))

    wanted: list[tuple[str, str, Callable[[np.ndarray], float], Callable[[float], str]]] = [
        ("Last loss", "loss", last, "{:.4f}".format),
        ("Last eval loss", "eval_loss", last, "{:.4f}".format),
        ("Last eval accuracy", "eval_accuracy", last, "{:.1%}".format),
        ("Last eval preference accuracy", "eval_reward_accuracy", last, "{:.1%}".format),
        ("Tokens trained on", "tokens", np.nansum, short),
        ("Median tokens/s", "tokens_per_s", typical, "{:,.0f}".format),
        ("Median MFU", "mfu", typical, "{:.1%}".format),
        ("Peak GPU memory", "peak_memory", np.max, lambda size: f"{size / 2**30:.1f} GiB"),
    ]
    if run.is_rl:  # Its loss is near 0 however well it goes, and any accuracy is a reward's own metric.
        wanted[:4] = [
            ("Last reward", "reward", last, short),
            ("Last eval reward", "eval_reward", last, short),
            ("Median new tokens/s", "new_tokens_per_s", typical, "{:,.0f}".format),
        ]
    tiles = {"Steps": f"{run.last_step:,}" + (f" of {run.plan.steps:,}" if run.plan else "")}
    for title, metric, pick, spell in wanted:
        _, values = run.series(metric)
        if len(values):
            value = pick(values)
            tiles[title] = spell(value) if math.isfinite(value) else "not finite"
    judged_by = "reward" if run.is_rl else "loss"
    steps, values = run.series(f"eval_{judged_by}")
    judged = (steps > 0) & np.isfinite(values)
    if run.options.get("keep_best") == "true" and judged.any():
        best = values[judged].argmax() if run.is_rl else values[judged].argmin()
        tiles[f"Best eval {judged_by}"] = f"{values[judged][best]:.4f} at step {steps[judged][best]:,.0f}"
    return "".join(f"<div><dt>{title}</dt><dd>{escape(text)}</dd></div>" for title, text in tiles.items())


def _curves(run: RunRecord) -> list[str]:
    def line(metric: str, name: str = "") -> Line:
        return Line(name, *run.series(metric), dots=metric == "eval_loss")

    losses = line("loss", "training"), line("eval_loss", "eval"), line("mtp_loss", "MTP")
    return [
        chart(run, "Loss", *losses, columns=2, from_zero=False),
        chart(run, "Learning rate", line("lr")),
        chart(run, "Gradient norm", line("grad_norm")),
        chart(run, "Tokens per second", line("tokens_per_s")),
        chart(run, "Balance loss", line("aux_loss"), from_zero=False),
    ]


def _objective(run: RunRecord) -> list[str]:
    def lines(metric: str, name: str = "") -> list[Line]:
        held_out = Line(f"{name} eval".strip(), *run.series(f"eval_{metric}"), dots=True)
        return [Line(name or "training", *run.series(metric)), held_out]

    charts = {
        "Rewards": lines("reward_chosen", "chosen") + lines("reward_rejected", "rejected"),
        "Reward margin": lines("reward_margin"),
        "Preference accuracy": lines("reward_accuracy"),
        "Cross-entropy of the data": lines("cross_entropy"),
    }
    return [chart(run, title, *own, from_zero=False) for title, own in charts.items() if len(own[0].steps)]


def _logged(run: RunRecord) -> list[str]:
    """A chart for each metric that a callback or a reward has logged."""
    is_ours = is_rl_metric if run.is_rl else is_built_in
    of_rewards = {f"eval_{name}" for name in run.metrics if run.is_rl and not is_ours(name)}
    names = [name for name in run.metrics if name in of_rewards or not is_ours(name)]
    return [chart(run, name, Line("", *run.series(name), dots=True), from_zero=False) for name in names]


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row('th', heads)}{''.join(row('td', cells) for cells in rows)}</table>"


def _sources(run: RunRecord) -> list[str]:
    names = [name for name in run.metrics if name.startswith(SOURCE_LOSS)]
    lines = [Line(name.removeprefix(SOURCE_LOSS), *run.series(name), dots=True) for name in names]
    if not lines:
        return []
    title = "Eval loss by source"
    if len(lines) <= MOST_LINES:
        return [chart(run, title, *lines, columns=3, from_zero=False)]
    rows = [(line.name, f"{line.values[0]:.4f}", f"{line.values[-1]:.4f}") for line in lines]
    return [card(title, 3, _table(("Source", "First", "Last"), rows))]


def _worst_tokens(worst: WorstTokens) -> str:
    rows = [
        (f"id {x.id}" if x.text is None else json.dumps(x.text, ensure_ascii=False), f"{x.count:,}", f"{x.loss:.2f}")
        for x in worst.tokens
    ]
    title = f"Worst tokens at step {worst.step:,}" if worst.step else "Worst tokens before training"
    return card(title, 1, _table(("Token", "Targets", "Loss"), rows), "By what they add to the loss, beyond its mean.")


def _evaluations(run: RunRecord) -> list[str]:
    accuracy = Line("", *run.series("eval_accuracy"), dots=True)
    cards = [chart(run, "Eval token accuracy", accuracy, from_zero=False)] if len(accuracy.steps) else []
    first_and_last = run.worst[:1] + run.worst[1:][-1:] if len(accuracy.steps) else []
    return [*cards, *map(_worst_tokens, first_and_last), *_sources(run)]


def _experts(run: RunRecord) -> list[str]:
    if not run.windows:
        return [card("Expert load", 3, "", "The run has recorded no expert counts.")]
    load = recent_load(run.windows)
    note = f"Each expert's tokens in steps {load.first:,} to {load.last:,}, against an even share."
    if not is_enough(load):
        note += f" Too early to judge: that takes {LEAST_STEPS} steps and an even share of {LEAST_SHARE:,} tokens."
    steps = np.array([x.last for x in run.windows])
    used = np.array([experts_in_use(x) for x in run.windows])
    lines = Line("mean of layers", steps, used.mean(1)), Line("narrowest layer", steps, used.min(1))
    meaning = f"By entropy: {load.counts.shape[1]} is an even load, and {load.top_k} is a collapse."
    return [
        card("Expert load", 2, heat_map(load, WIDTHS[2]), note),
        chart(run, "Experts in use", *lines, note=meaning),
    ]


def _plan(run: RunRecord) -> list[str]:
    if run.plan is None:
        return []
    note = f"Simulated for one rank with {run.plan.hardware.upper()} figures, not measured. Plan: {run.plan.summary}."
    unit = "training pass" if run.is_rl else "step"
    return [card(f"One {unit} of the plan, simulated", 3, timeline(run.plan, WIDTHS[3]), note)]


def _without_folders(names: str) -> str:
    """The file names alone, and a hub id whole. The options at the foot of the page have the full paths."""
    return ", ".join(PurePath(name).name if name.startswith("/") else name for name in names.split(", "))


def render(run: RunRecord, warnings: Sequence[str]) -> str:
    style = resources.files("headrace.cli.commands.report").joinpath("style.css").read_text(encoding="utf-8")
    cards = [card("No step has finished yet", 3, "")]
    if run.records:
        own = rl_cards(run) if run.is_rl else [*_curves(run), *_objective(run), *_evaluations(run)]
        cards = [*own, *_logged(run), *_experts(run)]
    about = " on ".join(_without_folders(run.options[name]) for name in ("model", "data") if name in run.options)
    options = "".join(f"<div><dt>{escape(key)}</dt><dd>{escape(x)}</dd></div>" for key, x in run.options.items())
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(run.name)} · headrace</title>
<style>{style}</style>
</head>
<body>
<header><h1>{escape(run.name)}</h1><p>{escape(about)}</p></header>
<dl class="figures">{_figures(run)}</dl>
{"".join(f'<p class="warning">{escape(warning)}</p>' for warning in warnings)}
<main>{"".join([*cards, *_plan(run)])}</main>
<details class="card"><summary>Options</summary><dl class="options">{options}</dl></details>
</body>
</html>
"""
