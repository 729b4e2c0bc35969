"""A few examples as text, with the tokens that the model learns to predict marked."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from headrace.data import IGNORE, Example
from headrace.data.packing.fitting import Fit
from headrace.data.packing.mapped import MappedCorpus
from headrace.data.prompt_rows import PromptRows
from headrace.data.read.notes import counted
from headrace.data.tokenize.corpus import Corpus
from headrace.errors import printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EXAMPLES = 3
_MOST_SHOWN = 8192  # tokens of a document in a .bin file
_EDGE = 300  # Characters that are shown at each end of a long stretch.
_MARKERS = ("«", "»")
_GREEN = ("\x1b[32m", "\x1b[0m")


def show_legend(colour: bool) -> str:
    opening, closing = _GREEN if colour else _MARKERS
    return f"Trained tokens are {opening}{'green' if colour else 'between these marks'}{closing}."


def show_documents(corpus: MappedCorpus, tokenizer: "PreTrainedTokenizerBase | None", colour: bool) -> Iterator[str]:
    """The first documents of a .bin corpus, which show whether it is this tokenizer's, and their lengths."""
    for number in range(min(_EXAMPLES, corpus.documents)):
        start = corpus.start_of(number)
        length = corpus.start_of(number + 1) - start
        ids = next(corpus.read(start, start + min(length, _MOST_SHOWN)))
        part = f"the first {len(ids):,} of " if len(ids) < length else ""
        yield ""
        yield printable(f"{corpus.name}, document {number + 1}: {part}{counted(length, 'token')}")
        yield _marked(Example(ids, ids), np.arange(len(ids)) > 0, tokenizer, colour)
    yield ""
    mean = corpus.tokens / corpus.documents
    yield f"Tokens in a document: {mean:,.0f} on average, {corpus.longest_document:,} at most"


def show_examples(corpus: Corpus, fit: Fit, tokenizer: "PreTrainedTokenizerBase | None", colour: bool) -> Iterator[str]:
    for index in _choose(corpus, fit):
        document = fit.documents[index]
        example = int(fit.examples[index])
        entry = corpus.entries[example]
        trained = document.labels != IGNORE
        trained[0] = False
        size = counted(int(entry["length"]), "token")
        part = f"{len(document):,} of its {size}" if len(document) < entry["length"] else size
        yield ""
        yield printable(
            f"{corpus.place(example)} ({corpus.kinds[entry['kind']].form}): {part}, {trained.sum():,} trained"
        )
        yield _marked(document, trained, tokenizer, colour)


def show_prompts(rows: PromptRows, tokenizer: "PreTrainedTokenizerBase | None") -> Iterator[str]:
    """The first prompts of an RL run, as the model gets them."""
    for index, prompt in enumerate(rows.prompts[:_EXAMPLES]):
        yield ""
        yield printable(f"{prompt.place}: {counted(len(prompt.ids), 'token')}")
        yield _marked(rows.documents_in(index)[0], np.zeros(len(prompt.ids), bool), tokenizer, colour=True)


def _marked(document: Example, trained: np.ndarray, tokenizer: "PreTrainedTokenizerBase | None", colour: bool) -> str:
    opening, closing = _GREEN if colour else _MARKERS
    text = ""
    for stretch, is_trained in _stretches(document, trained, tokenizer):
        shown = _shorten(stretch, () if colour else _MARKERS)
        text += opening + shown + closing if is_trained else shown
    return "  " + text.replace("\n", "\n  ").rstrip(" \n")


def _choose(corpus: Corpus, fit: Fit) -> list[int]:
    """The first document of each form, and then those that come first."""
    forms = np.unique([kind.form for kind in corpus.kinds], return_inverse=True)[1]
    firsts = np.unique(forms[corpus.entries["kind"][fit.examples]], return_index=True)[1].tolist()
    without_copies = np.unique(fit.documents.spans["ids"], return_index=True)[1]
    others = [index for index in without_copies[:_EXAMPLES].tolist() if index not in firsts]
    return sorted(firsts + others[: max(_EXAMPLES - len(firsts), 0)])


def _stretches(
    document: Example, trained: np.ndarray, tokenizer: "PreTrainedTokenizerBase | None"
) -> Iterator[tuple[str, bool]]:
    # An earlier answer's last target can be a stop token where the history has another.
    ids = np.where(trained, document.labels, document.input_ids).tolist()
    before = ""
    for stop in [*(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]:
        # From the start each time: decoded alone, a stretch may lose its leading space.
        if tokenizer is None or max(ids) >= len(tokenizer):
            text = " ".join(map(str, ids[:stop]))
        else:
            text = str(tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False))
        if not text.startswith(before):  # The last stretch ended within a character.
            before = before.rstrip("\ufffd")
        yield text[len(before) :], bool(trained[stop - 1])
        before = text


def _shorten(text: str, markers: tuple[str, ...]) -> str:
    if len(text) > 3 * _EDGE:
        text = f"{text[:_EDGE]} [... {len(text) - 2 * _EDGE:,} characters ...] {text[-_EDGE:]}"
    return "\\n\n".join(printable(line, markers) for line in text.split("\n"))
