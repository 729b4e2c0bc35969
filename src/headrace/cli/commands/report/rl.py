"""The report's cards for an RL run: its curves, and its best and worst answers as text."""

from collections.abc import Mapping
from html import escape

import numpy as np

from headrace.cli.commands.report.cards import MOST_LINES, card, chart
from headrace.cli.commands.report.charts import Line, short
from headrace.cli.commands.report.record import Answer, RunRecord
from headrace.errors import printable
from headrace.train.logs.metrics import REWARD_OF

_STEPS_SHOWN = 8  # of those whose answers are logged
# Each chart's metrics, with the names of their lines.
_CHARTS = {
    "Tokens in an answer": {"completion_length": "mean", "max_completion_length": "longest"},
    "Share of cut answers": {"cut_share": "training", "eval_cut_share": "eval"},
    "Share of groups with a signal": {"signal_share": "training", "eval_signal_share": "eval"},
    "Turns and tool calls in a rollout": {"turns": "turns", "tool_calls": "calls", "tool_errors": "errors"},
    "KL between sampler and trainer": {"sampler_kl": ""},
    "KL to the starting model": {"kl": ""},
    "Share of clipped tokens": {"clipped_share": ""},
    "Seconds in a step": {f"{phase}_seconds": phase for phase in ("sampling", "reward", "training")},
    "New tokens per second": {"new_tokens_per_s": ""},
    "Loss": {"loss": ""},
    "Learning rate": {"lr": ""},
    "Gradient norm": {"grad_norm": ""},
}


def _lines(run: RunRecord, names: Mapping[str, str]) -> list[Line]:
    """The lines of those metrics that the run has logged."""
    lines = [Line(name, *run.series(metric), dots=metric.startswith("eval_")) for metric, name in names.items()]
    return [line for line in lines if len(line.steps)]


def _each_reward(run: RunRecord) -> list[str]:
    names = [(metric, metric.removeprefix(REWARD_OF)) for metric in run.metrics if metric.startswith(REWARD_OF)]
    parts = [dict(names[first : first + MOST_LINES]) for first in range(0, len(names), MOST_LINES)]
    return [chart(run, "Each reward, unweighted", *_lines(run, part), from_zero=False) for part in parts if names[1:]]


def _text(text: str) -> str:
    """The model's text as inert HTML. Control characters are spelled out, since they could hide or reorder others."""
    return escape("\n".join(map(printable, text.split("\n"))))


def _answer(title: str, answer: Answer) -> str:
    facts = [f"{name}: {value}" for name, value in answer.notes.items()] + ["cut at a limit"] * answer.is_cut
    return (
        f'<div><h3>{title}, with a reward of {short(answer.reward)}</h3><p class="note">{_text(", ".join(facts))}</p>'
        f'<pre class="prompt">\n{_text(answer.prompt)}</pre><pre>\n{_text(answer.completion)}</pre></div>'
    )


def _answers(run: RunRecord) -> list[str]:
    if not run.answers:
        return []
    places = np.unique(np.linspace(0, len(run.answers) - 1, _STEPS_SHOWN).round().astype(int))
    shown = [run.answers[place] for place in places]
    rows = [
        f"<details{' open' if own in (shown[0], shown[-1]) else ''}><summary>Step {own.step:,}</summary>"
        f'<div class="pair">{_answer("Best", own.best)}{_answer("Worst", own.worst)}</div></details>'
        for own in shown
    ]
    return [card("Best and worst answers", 3, f'<div class="answers">{"".join(rows)}</div>')]


def rl_cards(run: RunRecord) -> list[str]:
    reward = _lines(run, {"reward": "training", "eval_reward": "eval"})
    charts = {title: _lines(run, names) for title, names in _CHARTS.items()}
    return [
        chart(run, "Reward", *reward, columns=2, from_zero=False),
        chart(run, "Standard deviation of the reward", *_lines(run, {"reward_std": ""})),
        *_answers(run),
        *_each_reward(run),
        *(chart(run, title, *lines) for title, lines in charts.items() if lines),
    ]
