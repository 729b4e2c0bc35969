"""Detects from its beginning whether a `.txt` file holds plain text, JSON or a table."""

import json
import re

from headrace.data.read.files import read_blocks
from headrace.data.read.headers import Columns, folded_names, is_blank, read_rows, split_all_ways
from headrace.data.read.sources import named_kind

_HEAD = 2**18  # Characters.
_TITLE_LINES = 3
_OPENS_RECORD = re.compile(r"""\s*(\[\s*)?\{\s*["'][^"'\n]*["']\s*:""")
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*---)[|: -]+")
_KEYS = re.compile(r'"([^"]+)"\s*:')
_AFTER_JSON = re.compile(r"[\s,\ufeff]*((\[\s*)?\{\s*(\"|\Z)|\Z)")


def kind_of_text(file: str, columns: Columns) -> str:
    """The kind that chooses the file's reader. Prose stays text, also where it quotes a record or a table."""
    inner = named_kind(re.sub(r"(?i)\.txt(\.\w+)?$", "", file))
    if inner in ("json", "table"):
        return inner
    head = ""
    for block in read_blocks(file):
        head += block
        if len(head) >= _HEAD:
            break
    is_cut = len(head) >= _HEAD
    head = head[:_HEAD].lstrip()
    lines = [line for line in head.split("\n") if line.strip() and not line.startswith("```")]
    if _is_json(head, is_cut) or _is_json_lines(lines, bool(_OPENS_RECORD.match(head)), columns):
        return "json"
    return "table" if _is_table(lines, columns) else "text"


def _is_json(head: str, is_cut: bool) -> bool:
    """True if `head` opens with an object, or an array of them, that no prose follows."""
    if not _OPENS_RECORD.match(head):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(head)
    except json.JSONDecodeError as error:
        rest = head[error.pos :].strip()
        runs_to_the_end = error.msg.startswith("Unterminated") or not rest
        return runs_to_the_end or (is_cut and "\n" not in rest)
    except (ValueError, RecursionError):  # The reader names these.
        return True
    return bool(_AFTER_JSON.match(head, end))


def _is_json_lines(lines: list[str], opens_with_record: bool, columns: Columns) -> bool:
    """True for JSON Lines, also with broken records, or with a title above records that could be trained on."""
    records = [line for line in lines if _OPENS_RECORD.match(line)]
    if len(records) < 2 or 2 * len(records) <= len(lines):
        return False
    return opens_with_record or columns.has_form(_KEYS.findall(records[0]))


def _is_table(lines: list[str], columns: Columns) -> bool:
    """True if there is a header near the top, above rows as wide. One with unknown names needs more evidence."""
    for index, line in enumerate(lines[: _TITLE_LINES + 1]):
        below = lines[index + 1 :]
        if below and _MARKDOWN_RULE.fullmatch(below[0]):
            return False
        for cells, separator in split_all_ways(line):
            names = folded_names(cells)
            is_known = columns.are_named_by(cells)
            is_unknown = index == 0 and len(below) > 1 and all(map(str.isidentifier, filter(None, cells)))
            if len(names) > 1 and (is_known or is_unknown):
                share = _share_as_wide(below, separator, len(cells))
                if share > (0.5 if is_known else 0.9):
                    return True
    return False


def _share_as_wide(lines: list[str], separator: str, width: int) -> float:
    """The share of rows that have `width` cells, with quoting or without."""
    quoted = [len(cells) for cells in read_rows(lines, separator) if not is_blank(cells)]
    plain = [line.count(separator) + 1 for line in lines]
    return max(widths.count(width) / max(len(widths), 1) for widths in (quoted, plain))
