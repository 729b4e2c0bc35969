"""An account of what reading did that the files themselves do not show, and of the records that it skipped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.data.read.files import Place, Refusal
from headrace.errors import UserError

Skipped = dict[str, str]  # The `place` and the `cause` of a record that --skip-invalid left out.

_QUOTED = r'"(?:\\.|[^"\\])*"|\([^()]*\)'
_FIRST_SENTENCE = re.compile(rf"(?:{_QUOTED}|`[^`]*`|[^.]|\.(?! |$))*")
_PARTICULARS = re.compile(rf"{_QUOTED}|\d[\d,.]*")  # Causes that differ only in these are counted as one.
_CAUSES_SHOWN = 10
_PLACES_SHOWN = 3


@dataclass
class _Count:
    noun: str
    first: str
    count: int = 0


class Notes:
    def __init__(self, skip_invalid: bool = False) -> None:
        self.unread: set[str] = set()  # Names of fields, which the summary lists.
        self.refused: list[tuple[Place, str]] = []  # With the cause of each.
        self.skip_invalid = skip_invalid
        self._counts: dict[str, _Count] = {}

    def add(self, sentence: str, place: Place | str, noun: str = "record") -> None:
        """Counts one case. `sentence` has `{count}` and `{first}`, as in "Left out {count} ... (first: {first})."."""
        if sentence not in self._counts:
            self._counts[sentence] = _Count(noun, str(place))
        self._counts[sentence].count += 1

    def refuse(self, place: Place, refusal: Refusal) -> None:
        """Lists the record at `place` as skipped or, without --skip-invalid, raises its refusal."""
        message = str(refusal)
        if not self.skip_invalid:
            hint = "" if "--skip-invalid" in message else " --skip-invalid leaves such records out."
            raise UserError(message + hint) from refusal
        cause = _FIRST_SENTENCE.match(message.partition(f"{place.unit} {place.line}: ")[2] or message)
        assert cause is not None
        self.refused.append((place, cause[0]))

    def merge(self, other: "Notes") -> None:
        self.refused += other.refused
        for sentence, tally in other._counts.items():
            self._counts.setdefault(sentence, _Count(tally.noun, tally.first)).count += tally.count

    def sentences(self) -> list[str]:
        return [
            sentence.format(count=counted(tally.count, tally.noun), first=tally.first)
            for sentence, tally in self._counts.items()
        ]


def describe_skipped(skipped: Sequence[Skipped]) -> list[str]:
    """A sentence for each cause, the most frequent first, with its count and its first places."""
    by_cause: dict[str, list[Skipped]] = {}
    for record in skipped:
        by_cause.setdefault(_PARTICULARS.sub("", record["cause"]), []).append(record)
    groups = sorted(by_cause.values(), key=len, reverse=True)
    sentences = []
    for group in groups[:_CAUSES_SHOWN]:
        places = "; ".join(record["place"] for record in group[:_PLACES_SHOWN])
        more = "; ..." if len(group) > _PLACES_SHOWN else ""
        sentences.append(f"Skipped {counted(len(group), 'invalid record')} ({places}{more}): {group[0]['cause']}.")
    rest = groups[_CAUSES_SHOWN:]
    if rest:
        sentences.append(f"Skipped {counted(sum(map(len, rest)), 'invalid record')} for other causes.")
    if rest or any(len(group) > _PLACES_SHOWN for group in groups):
        sentences.append(f"`headrace data --json` and a run's rows.json list all {len(skipped):,} skipped records.")
    return sentences


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
