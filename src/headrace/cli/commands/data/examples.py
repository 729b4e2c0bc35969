"""A few examples as text, with the tokens that the model learns to predict marked."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from headrace.base.images import PlacedImage
from headrace.data import IGNORE, Example
from headrace.data.images.decoder import CheckedImage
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
        yield from _list_images(document)


def show_prompts(rows: PromptRows, tokenizer: "PreTrainedTokenizerBase | None") -> Iterator[str]:
    """The first prompts of an RL run, as the model gets them."""
    for index, prompt in enumerate(rows.prompts[:_EXAMPLES]):
        yield ""
        yield printable(f"{prompt.place}: {counted(len(prompt.ids), 'token')}")
        (document,) = rows.documents_in(index)
        yield _marked(document, np.zeros(len(document), bool), tokenizer, colour=True)
        yield from _list_images(document)


def checked_images(document: Example) -> list[CheckedImage]:
    return [image for image, _ in document.images if isinstance(image, CheckedImage)]


def _list_images(document: Example) -> Iterator[str]:
    for number, (image, (_, places)) in enumerate(zip(checked_images(document), document.images, strict=True), start=1):
        width, height = image.size
        yield printable(
            f"  Image {number}: {image.path or 'in the record'}, {width} x {height} pixels, "
            f"{counted(len(places), 'token')} from position {places[0]:,}"
        )


def _marked(document: Example, trained: np.ndarray, tokenizer: "PreTrainedTokenizerBase | None", colour: bool) -> str:
    opening, closing = _GREEN if colour else _MARKERS
    text = ""
    for stretch, is_trained in _stretches(document, trained, tokenizer):
        shown = _shorten(stretch, () if colour else _MARKERS)
        text += opening + shown + closing if is_trained else shown
    return "  " + text.replace("\n", "\n  ").rstrip(" \n")


def _choose(corpus: Corpus, fit: Fit) -> list[int]:
    """The first document of each form and the first with images, and then those that come first."""
    forms = np.unique([kind.form for kind in corpus.kinds], return_inverse=True)[1]
    firsts = np.unique(forms[corpus.entries["kind"][fit.examples]], return_index=True)[1].tolist()
    if corpus.images:
        firsts = list({*firsts, next((index for index, x in enumerate(fit.documents) if x.images), firsts[0])})
    without_copies = np.unique(fit.documents.spans["ids"], return_index=True)[1]
    others = [index for index in without_copies[:_EXAMPLES].tolist() if index not in firsts]
    return sorted(firsts + others[: max(_EXAMPLES - len(firsts), 0)])


def _stretches(
    document: Example, trained: np.ndarray, tokenizer: "PreTrainedTokenizerBase | None"
) -> Iterator[tuple[str, bool]]:
    # An earlier answer's last target can be a stop token where the history has another.
    ids = np.where(trained, document.labels, document.input_ids).tolist()
    before = ""
    known = tokenizer if tokenizer and max(ids) < len(tokenizer) else None
    for stop in [*(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]:
        text = _decoded(ids[:stop], document.images, known)  # Decoded alone, a stretch may lose its leading space.
        if not text.startswith(before):  # The last stretch ended within a character.
            before = before.rstrip("\ufffd")
        yield text[len(before) :], bool(trained[stop - 1])
        before = text


def _decoded(ids: list[int], images: Sequence[PlacedImage], tokenizer: "PreTrainedTokenizerBase | None") -> str:
    """The text of `ids`, with a label in place of the tokens of each image."""
    pieces = []
    start = 0
    for number, (_, places) in enumerate(images, start=1):
        if places[0] < len(ids):
            label = f"[image {number}: {counted(len(places), 'token')}]"
            pieces += [_decoded(ids[start : places[0]], (), tokenizer), label]
            start = places[-1] + 1
    if tokenizer is None:
        return " ".join([*pieces, *map(str, ids[start:])])
    return "".join(pieces) + str(tokenizer.decode(ids[start:], clean_up_tokenization_spaces=False))


def _shorten(text: str, markers: tuple[str, ...]) -> str:
    if len(text) > 3 * _EDGE:
        text = f"{text[:_EDGE]} [... {len(text) - 2 * _EDGE:,} characters ...] {text[-_EDGE:]}"
    return "\\n\n".join(printable(line, markers) for line in text.split("\n"))
