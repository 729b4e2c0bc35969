"""`headrace plan`: what a run would need and how fast it would go, from its config alone."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from headrace.cli.commands.output import write_lines
from headrace.config import Options
from headrace.config.checks import check_batch, check_objective
from headrace.errors import UserError
from headrace.planner.hardware import load_hardware


def run_plan(options: Options, hardware: str | None, timeline: Path | None, as_json: bool) -> None:
    if not options.model:
        raise UserError("Missing --model. Give a flag, or a key in a YAML file.")
    check_batch(options)
    check_objective(options)
    gpu = load_hardware(hardware) if hardware else None

    # Not at the top, so that the mistakes above show without the wait for torch.
    from headrace.cli.commands.plan.forecast import make_forecast
    from headrace.cli.commands.plan.report import render
    from headrace.cli.commands.plan.speedups import find_speedups
    from headrace.cli.commands.plan.summary import summarize
    from headrace.planner.simulate import trace
    from headrace.train.logs.display import Display

    with redirect_stdout(sys.stderr):  # Progress stays out of the answer, which a program may read.
        display = Display(rank=0)
        forecast = make_forecast(options, gpu, display)
        with display.phase("Trying changes that might speed it", announce=not (forecast.obstacle or forecast.rl)):
            summary = summarize(forecast, find_speedups(forecast))
    if timeline is not None:
        try:
            timeline.expanduser().write_text(json.dumps(trace(forecast.strategy.plan, forecast.simulation)))
        except OSError as error:
            raise UserError(
                f"Cannot write the timeline to {timeline}: {error.strerror}. "
                "Give --timeline a file in a folder that exists and that you can write to."
            ) from error
    write_lines(sys.stdout, [json.dumps(summary) if as_json else render(forecast, summary)])
