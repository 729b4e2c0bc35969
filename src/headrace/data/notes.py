"""An account of what reading did that the files themselves do not show."""

from dataclasses import dataclass

from headrace.data.packing.rows import counted
from headrace.data.read.files import Place


@dataclass
class _Tally:
    noun: str
    first: str
    count: int = 0


class Notes:
    def __init__(self) -> None:
        self.unread: set[str] = set()  # Names of fields, which the summary lists.
        self._tallies: dict[str, _Tally] = {}

    def add(self, sentence: str, place: Place | str, noun: str = "record") -> None:
        """Counts one case. `sentence` has `{count}` and `{first}`, as in "Left out {count} ... (first: {first})."."""
        if sentence not in self._tallies:
            self._tallies[sentence] = _Tally(noun, str(place))
        self._tallies[sentence].count += 1

    def sentences(self) -> list[str]:
        return [
            sentence.format(count=counted(tally.count, tally.noun), first=tally.first)
            for sentence, tally in self._tallies.items()
        ]
