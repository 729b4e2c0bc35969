"""Turns text, pairs and chats into token ids and labels, a batch at a time."""

import bisect
import datetime
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.data.chat.control_tokens import Offsets, PlainTextTokenizer
from headrace.data.chat.examples import Answer, RenderedExample
from headrace.data.chat.renderer import RenderedRecord, Renderer, check_size
from headrace.data.chat.template import Template
from headrace.data.chat.turns import Turns
from headrace.data.chat.warnings import RecordWarning
from headrace.data.images.reader import ImageReader
from headrace.data.read.files import Place
from headrace.data.read.images import ImageError
from headrace.data.read.notes import counted
from headrace.data.schemas.kinds import IGNORE, Chat, Example, Images, Pair, Text
from headrace.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BATCH_CHARACTERS = 1 << 19  # The tokenizer needs a hundred times the room of its text.


@dataclass(frozen=True)
class Encoded:
    """A whole example, which may be longer than a sequence."""

    place: Place
    form: str
    example: Example
    splittable: bool
    stop_tokens: tuple[int, ...] = ()  # The tokens that the example teaches the model to end with.
    warnings: tuple[RecordWarning, ...] = ()
    part: int = 0  # How many examples of the same record come before it.
    images: Images = ()  # Those that `example` has yet to get.


class Encoder:
    """Tokenises records. `template` replaces the tokenizer's chat template, and `settings` are its variables."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        vocab_size: int,
        date: datetime.date,
        template: str | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        has_template = template or tokenizer.chat_template
        self._renderer = Renderer(Template(tokenizer, date, template, settings or {})) if has_template else None
        self._added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        self._readers: dict[frozenset[str], PlainTextTokenizer] = {}

    def texts(self, texts: Sequence[Text]) -> list[Encoded]:
        encoded = []
        for text, ids in zip(texts, self._tokenize([text.text for text in texts])["input_ids"], strict=True):
            ids = self._closed(text.place, ids) if text.closes else ids
            stops = tuple(ids[-1:] if text.closes else ())
            warnings: tuple[RecordWarning, ...] = ()
            if self._turns is not None:
                ids, stops, warnings = self._with_turns(self._turns, text, ids)
            input_ids = self._checked(text.place, self._opened(ids) if text.opens else ids)
            encoded.append(Encoded(text.place, "text", Example(input_ids, input_ids), True, stops, warnings))
        return encoded

    def text_to_continue(self, place: Place, text: str) -> list[int]:
        """The ids of a text that is not at its end."""
        return list(self._checked(place, self._opened(self._tokenize([text])["input_ids"][0])).tolist())

    def pairs(self, pairs: Sequence[Pair]) -> list[Encoded]:
        illustrated = [pair for pair in pairs if pair.images]
        if self._renderer is not None or illustrated:
            return self._encode(map(self._checked_renderer((illustrated or pairs)[0].place).pair, pairs))
        for pair in pairs:
            check_size(pair.place, pair.prompt, pair.response)
        # Apart, so that no token spans both, and the prompt has the ids that it will have at inference.
        prompts = self._tokenize([pair.prompt for pair in pairs])["input_ids"]
        responses = self._tokenize([pair.response for pair in pairs])["input_ids"]
        encoded = []
        for pair, prompt, response in zip(pairs, prompts, responses, strict=True):
            prompt = self._opened(prompt)
            input_ids = self._checked(pair.place, prompt + self._closed(pair.place, response))
            labels = input_ids.copy()
            labels[: len(prompt)] = IGNORE
            form = f"{pair.form} without a chat template"
            encoded.append(Encoded(pair.place, form, Example(input_ids, labels), False, (int(input_ids[-1]),)))
        return encoded

    def chats(self, chats: Sequence[Chat]) -> list[Encoded]:
        return self._encode(map(self._checked_renderer(chats[0].place).chat, chats))

    def with_one_prompt(self, sides: Sequence[Chat | Pair]) -> list[Chat | Pair]:
        """The sides of a preference, with the same settings for the chat template."""
        return self._checked_renderer(sides[0].place).with_one_prompt(sides) if self._renderer else list(sides)

    def without_stops(self, ids: list[int], stop_tokens: Sequence[int]) -> str:
        """The text of `ids`, without `stop_tokens`, EOS and the token that ends a turn."""
        stops = {*stop_tokens, self._tokenizer.eos_token_id, self._turns and self._added[self._turns.stop]}
        return str(self._tokenizer.decode([id_ for id_ in ids if id_ not in stops], clean_up_tokenization_spaces=False))

    @property
    def text_facts(self) -> list[object]:
        """The facts beside the tokenizer that the tokens of plain text depend on."""
        return self._turns.facts if self._turns else []

    def _checked_renderer(self, place: Place) -> Renderer:
        if self._renderer is None:
            raise place.fault(
                "a chat needs a chat template, and the tokenizer has none. Give --chat-template a .jinja file, "
                "or a model that has one, such as this model's instruct version."
            )
        if not self._tokenizer.is_fast:
            raise place.fault(
                "the answers cannot be located, because this tokenizer does not tell where its tokens lie in the "
                "text. Give --tokenizer one with a tokenizer.json, or give the data as `input_ids` and `labels`."
            )
        return self._renderer

    def _encode(self, records: Iterable[RenderedRecord]) -> list[Encoded]:
        encoded = []
        for batch in _batches(records):
            tokens = self._tokenize([record.examples[part].text for record, part in batch], return_offsets_mapping=True)
            for (record, part), ids, offsets in zip(batch, tokens["input_ids"], tokens["offset_mapping"], strict=True):
                rendered = record.examples[part]
                if record.disguises:
                    ids, offsets = self._read_plainly(record.place, record.tokens, rendered.text, record.disguises)
                ids, offsets = without_separator(rendered, ids, offsets)
                stops = [self._added[stop] for stop in {record.stop, *(answer.stop for answer in rendered.answers)}]
                self._checked(record.place, stops)
                example = labelled(rendered, self._checked(record.place, ids), offsets, self._added)
                taught = tuple(sorted(stops)) if rendered.answers else ()
                images = record.images[: rendered.images]
                encoded.append(
                    Encoded(record.place, record.form, example, False, taught, record.warnings, part, images)
                )
        return encoded

    @cached_property
    def _turns(self) -> Turns | None:
        """The turn format, for text. Text needs no template, so one that cannot write a plain chat is no fault."""
        if self._renderer is None or not self._tokenizer.is_fast:
            return None
        try:
            return self._renderer.turns(Chat(Place(""), []))
        except UserError:
            return None

    def _with_turns(
        self, turns: Turns, text: Text, ids: list[int]
    ) -> tuple[list[int], tuple[int, ...], tuple[RecordWarning, ...]]:
        """The ids, stop tokens and warnings of a text that may be in the template, or spell its tokens."""
        ending = tuple(ids[-1:] if text.closes else ())
        if turns.starts(text.text) if text.opens else turns.holds_turns(text.text):
            if not text.closes:
                return ids, (), ()
            body, stop = turns.ended(text.text)
            ended = self._tokenize([body + stop])["input_ids"][0]
            warnings = () if ended == ids else (RecordWarning.TEMPLATED_TEXT,)
            return ended, (self._added[turns.stop], self._added[stop]), warnings
        # A BOS at its start and an EOS at its end mean what they say.
        bos = self._tokenizer.bos_token
        eos = self._tokenizer.eos_token
        body = text.text
        opening = [self._added[bos]] if text.opens and bos and body.startswith(bos) else []
        body = body[len(bos) :] if opening else body
        while text.closes and body.rstrip().endswith(eos):
            body = body.rstrip().removesuffix(eos)
        if not turns.token.search(body):
            return ids, ending, ()
        plain = self._read_plainly(text.place, turns.tokens, body)[0]
        return [*opening, *plain, *ending], ending, (RecordWarning.SPELLED,)

    def _read_plainly(
        self, place: Place, tokens: frozenset[str], text: str, disguises: dict[str, str] | None = None
    ) -> tuple[list[int], Offsets]:
        if tokens not in self._readers:
            self._readers[tokens] = PlainTextTokenizer(self._tokenizer, tokens)
        ids, offsets = self._readers[tokens].read(text, disguises)
        for token in sorted(disguises.values() if disguises else tokens):
            if ids.count(self._added[token]) > (text.count(token) if disguises else 0):
                raise place.error(
                    f"the record spells {token}, which opens or ends a turn, and this tokenizer cannot write that as "
                    "plain text. Remove it, or give the record as `input_ids`."
                )
        return ids, offsets

    def _tokenize(self, texts: list[str], **extras: bool) -> Any:
        # verbose=False: text beyond the model's context is expected here, since it is split or cut afterwards.
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **extras)

    @cached_property
    def _opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before any text. Its BOS attribute does not tell if it does."""
        probe = self._tokenizer("a", return_special_tokens_mask=True)
        added = [*probe["special_tokens_mask"], 0]
        return probe["input_ids"][: added.index(0)]

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _closed(self, place: Place, ids: list[int]) -> list[int]:
        """The `ids` with exactly one EOS at their end, also where the text spelled it out."""
        eos = self._tokenizer.eos_token_id
        if eos is None:
            raise place.fault(
                "the tokenizer has no EOS token to end this example with. "
                "Set `eos_token` in its tokenizer_config.json, or give --tokenizer another."
            )
        end = len(ids)
        while end and ids[end - 1] == eos:
            end -= 1
        return [*ids[:end], eos]

    def _checked(self, place: Place, ids: list[int]) -> np.ndarray:
        input_ids = np.array(ids, dtype=np.int32)
        largest = int(input_ids.max(initial=0))
        if largest >= self._vocab_size:
            raise place.fault(
                f"the tokenizer gives id {largest} ({self._tokenizer.convert_ids_to_tokens(largest)!r}), but the "
                f"model's ids run from 0 to {self._vocab_size - 1}. Give --tokenizer the one that belongs to this "
                "model, or raise `vocab_size` in a bare config."
            )
        return input_ids


def with_images(encoded: Encoded, reader: ImageReader | None) -> Encoded:
    """The example with each image's tokens in place of its placeholder. It decodes the images, to check them."""
    if reader is None:
        return encoded
    ids = encoded.example.input_ids
    is_chat = encoded.stop_tokens and not encoded.splittable
    if is_chat and (encoded.images or reader.reserves_placeholder):
        written = int(np.count_nonzero(ids == reader.vision.image_token))
        if written != len(encoded.images):
            raise encoded.place.error(
                f"the chat has {counted(len(encoded.images), 'image')}, and its text in the chat template has "
                f"{counted(written, 'image token')}. Give `images`, with one `<image>` in the questions for each and "
                "no other image token, and a chat template that writes parts of the type `image`."
            )
    if not encoded.images:
        return encoded
    try:
        example = reader.example(ids, encoded.example.labels, encoded.images)
    except ImageError as error:
        raise encoded.place.error(str(error)) from error
    return replace(encoded, example=example, splittable=False, images=())


def _batches(records: Iterable[RenderedRecord]) -> Iterator[list[tuple[RenderedRecord, int]]]:
    """Batches of records, each with the number of one of its examples. A split chat is far larger than its record."""
    batch = []
    size = 0
    for record in records:
        for part, rendered in enumerate(record.examples):
            batch.append((record, part))
            size += len(rendered.text)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch


def labelled(rendered: RenderedExample, ids: np.ndarray, offsets: Offsets, added: Mapping[str, int]) -> Example:
    """Turns answers, which are ranges of characters, into labels. `added` has the id of each added token."""
    labels = np.full_like(ids, IGNORE)
    added_ids = added.values()
    for answer in rendered.answers:
        first, stop = _tokens(answer, ids, offsets, added_ids)
        if stop == len(ids):  # The text's last token holds the answer's end and more.
            ids = np.append(ids, np.int32(added[answer.stop]))
            labels = np.append(labels, np.int32(IGNORE))
        labels[first:stop] = ids[first:stop]
        for start, end in answer.masked:
            for index in range(bisect.bisect_right(offsets, start, key=itemgetter(1)), stop):
                left, right = offsets[index]
                if left >= end:
                    break
                # A word that only takes its leading space from the masked part stays a target.
                if start <= left <= right <= end or rendered.text[max(left, start) : min(right, end)].strip():
                    labels[index] = IGNORE
        labels[stop] = added[answer.stop]
    return Example(ids, labels)


def without_separator(rendered: RenderedExample, ids: list[int], offsets: Offsets) -> tuple[list[int], Offsets]:
    if rendered.separator is None:
        return ids, offsets
    index = bisect.bisect_right(offsets, rendered.separator, key=itemgetter(1))
    return ids[:index] + ids[index + 1 :], offsets[:index] + offsets[index + 1 :]


def _tokens(answer: Answer, ids: np.ndarray, offsets: Offsets, added_ids: Container[int]) -> tuple[int, int]:
    """The first token that holds any character of the answer, and the one whose place the stop token takes."""
    first = bisect.bisect_right(offsets, answer.start, key=itemgetter(1))
    stop = bisect.bisect_right(offsets, answer.end, key=itemgetter(1))
    # A header's token may swallow the whitespace after it, and a terminator's token the whitespace before it.
    if stop < len(offsets) and offsets[stop][0] < answer.end and ids[stop] not in added_ids:
        stop += 1
    if first < stop and offsets[first][0] < answer.start and ids[first] in added_ids:
        first += 1
    return first, stop
