"""The cards that the report's page is made of."""

from html import escape

from headrace.cli.commands.report.charts import Line, line_chart
from headrace.cli.commands.report.record import RunRecord

WIDTHS = {1: 340, 2: 730, 3: 1120}  # of a picture, by the columns that its card takes
MOST_LINES = 6  # in a chart, which has so many colours


def card(title: str, columns: int, picture: str, note: str = "") -> str:
    below = f'<p class="note">{escape(note)}</p>' if note else ""
    return f'<section class="card span{columns}"><h2>{escape(title)}</h2>{picture}{below}</section>'


def chart(run: RunRecord, title: str, *lines: Line, columns: int = 1, note: str = "", from_zero: bool = True) -> str:
    return card(title, columns, line_chart(title, lines, run.last_step, WIDTHS[columns], from_zero), note)
