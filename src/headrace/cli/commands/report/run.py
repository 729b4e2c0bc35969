"""`headrace report`: one HTML page about a run, from the logs in its folder. It imports no torch."""

import os
from contextlib import suppress
from pathlib import Path

from headrace.cli.commands.report.findings import find_warnings
from headrace.cli.commands.report.page import render
from headrace.cli.commands.report.record import read_run
from headrace.errors import UserError, printable
from headrace.train.logs import run_files


def run_report(folder: Path) -> None:
    folder = folder.expanduser().absolute()
    run = read_run(folder)
    warnings = find_warnings(run)
    page = folder / "report.html"
    draft = folder / f".report.{os.getpid()}.partial"
    try:
        page = run_files.place(folder, page.name, lambda path: "· headrace</title>".encode() in path.read_bytes())
        draft.write_text(render(run, warnings), encoding="utf-8", errors="replace")
        draft.replace(page)  # A browser that reloads meanwhile never gets half a page.
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise UserError(
            f"Cannot write {page}: {error.strerror}. Copy run.yaml, plan.json and *.jsonl to a folder of your own."
        ) from error
    for warning in warnings:
        print(f"warning: {printable(warning)}")
    print(f"Wrote {page}")
