"""Makes each example fit a row, by splitting or cutting it, and keeps account of what that loses."""

from collections import Counter
from dataclasses import dataclass

from headrace.data.encoding import Encoded
from headrace.data.files import Place
from headrace.data.rows import IGNORE, Example, counted


@dataclass
class _Tally:
    """Examples that met one fate. The sentence takes their number, the first one's place and the longest's length."""

    sentence: str
    count: int = 0
    first: Place | None = None
    longest: int = 0

    def add(self, encoded: Encoded) -> None:
        self.count += 1
        self.first = self.first or encoded.place
        self.longest = max(self.longest, len(encoded.example))

    def __str__(self) -> str:
        return self.sentence.format(examples=counted(self.count, "example"), first=self.first, longest=self.longest)


class Fitter:
    """Collects the documents to pack: each fits a row and has a target."""

    def __init__(self, seq_len: int) -> None:
        self.documents: list[Example] = []
        self.kept: Counter[str] = Counter()  # examples by form
        self._seq_len = seq_len
        self._cut = _Tally(
            f"Cut {{examples}} short at {seq_len} tokens, since a chat or pair is never split (first: {{first}}); "
            "--seq-len {longest} would keep everything."
        )
        self._no_room = _Tally(
            f"Left out {{examples}} whose prompt leaves no room for the answer in {seq_len} tokens (first: {{first}}); "
            "--seq-len {longest} would keep everything."
        )
        self._no_target = _Tally(
            "Left out {examples} with nothing to predict (first: {first}); an example needs an answer, "
            f"or a token after its first whose label is not {IGNORE}."
        )
        self._lost_piece = _Tally(
            "Split {examples} into pieces and left out those without a target (first: {first}); "
            "--seq-len {longest} would keep everything."
        )
        self._unterminated = _Tally(
            "Found {examples} in which the chat template ends an answer with no special token, so the model does not "
            "learn to stop there (first: {first}); a template that ends each answer with EOS would teach it."
        )

    @property
    def warnings(self) -> list[str]:
        tallies = (self._cut, self._no_room, self._no_target, self._lost_piece, self._unterminated)
        return [str(tally) for tally in tallies if tally.count]

    def add(self, encoded: Encoded) -> None:
        if not encoded.example.has_target:
            self._no_target.add(encoded)
            return
        if len(encoded.example) <= self._seq_len:
            documents = [encoded.example]
        else:
            documents = self._split(encoded) if encoded.splittable else self._shorten(encoded)
        if documents:
            self.documents += documents
            self.kept[encoded.form] += 1
            if not encoded.terminated:
                self._unterminated.add(encoded)

    def _split(self, encoded: Encoded) -> list[Example]:
        example, size = encoded.example, self._seq_len
        pieces = [example.piece(start, start + size) for start in range(0, len(example), size)]
        kept = [piece for piece in pieces if piece.has_target]
        # A tail of one token never has a target, and is not worth a warning.
        if len(kept) < sum(len(piece) > 1 for piece in pieces):
            self._lost_piece.add(encoded)
        return kept

    def _shorten(self, encoded: Encoded) -> list[Example]:
        head = encoded.example.piece(0, self._seq_len)
        if not head.has_target:
            self._no_room.add(encoded)
            return []
        self._cut.add(encoded)
        return [head]
