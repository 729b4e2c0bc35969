"""Reads records as prompts to answer. A prompt gets exactly the tokens that training would put before its answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.base.images import PlacedImage
from headrace.config import Options
from headrace.data.cache.folder import cache_root
from headrace.data.chat.template import MARKER
from headrace.data.images.reader import ImageReader
from headrace.data.images.spool import Spool
from headrace.data.read.files import Parsed, Place, Refusal, fold
from headrace.data.read.headers import Columns
from headrace.data.read.json_reader import read_json
from headrace.data.read.notes import Notes
from headrace.data.read.sources import DataSource, find_sources
from headrace.data.read.table_reader import read_table
from headrace.data.schemas.dialogues import CONTEXT_FIELDS, SETTING_FIELDS, read_pair, read_response
from headrace.data.schemas.fields import Reading, as_text, folded, is_filled, listed
from headrace.data.schemas.images import IMAGE_FIELDS, PLACEHOLDER, RecordImages
from headrace.data.schemas.kinds import IGNORE, IMAGE, Chat, Example, Pair, as_parts
from headrace.data.schemas.recognise import take_images
from headrace.data.schemas.token_ids import PAIR_IDS, TOKEN_FIELDS, read_ids, take_token_ids
from headrace.data.schemas.unread import is_media, suspected_image
from headrace.data.tokenize.encoder import Encoded, Encoder, with_images
from headrace.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_IDS = (*PAIR_IDS["prompt"], "input_ids")
_CHATS = ("messages", "conversations", "conversation", "chosen")  # They may end with an answer.
# Of these, the first that a record has is its prompt.
_PROMPT_FIELDS = (*_IDS, "prompt", *_CHATS[:-1], "question", "instruction", "text", "input", "chosen")
_BESIDE = (*CONTEXT_FIELDS, *SETTING_FIELDS)
_KNOWN = frozenset((*_PROMPT_FIELDS, *_BESIDE, *TOKEN_FIELDS, "context", "instructions"))
_ANSWER = "completion"
_REFERENCE = "reference"


@dataclass(frozen=True)
class Prompt:
    """A record's prompt, and all the record's fields."""

    place: Place
    ids: list[int]
    fields: Mapping[str, Any]
    given: str | list[dict[str, Any]] | None = None  # Its text or messages, before any template. Ids have none.
    record: Pair | Chat | None = None  # What the template was given, with a stand-in as its last answer.
    images: tuple[PlacedImage, ...] = ()  # with their places among the ids

    @property
    def columns(self) -> dict[str, Any]:
        """The fields as they stand beside a new answer: the record's own `completion` is its `reference`."""
        return {_REFERENCE if name == _ANSWER else name: value for name, value in self.fields.items()}


def check_prompt(ids: list[int], vocab_size: int, context: int, place: Place) -> None:
    if not ids:
        raise place.error("the prompt has no tokens. Give some text to continue.")
    if max(ids) >= vocab_size:
        raise place.fault(
            f"the tokenizer gives id {max(ids)}, but the model's ids run from 0 to {vocab_size - 1}. "
            "Give --tokenizer the one that belongs to this model."
        )
    if len(ids) >= context:
        raise place.error(
            f"the prompt has {len(ids):,} tokens, which leaves no room for an answer in the model's context of "
            f"{context:,}. Shorten it."
        )


@dataclass(kw_only=True)
class PromptReader:
    """The reader of `options.data`. With `raw`, no chat template is applied. `system` is for records without one."""

    options: Options
    vocab_size: int
    context: int
    tokenizer: Callable[[], "PreTrainedTokenizerBase"]  # Token ids need none.
    template: str | None
    images: ImageReader | None = None  # None if the model takes none.
    raw: bool = False
    system: str | None = None
    new_tokens: int = 1  # The room for an answer that each prompt must leave in the context.
    stop_tokens: set[int] = field(default_factory=set)  # those that end an answer to the prompts that were read

    def read(self, notes: Notes, names: Sequence[str] = ()) -> list[Prompt]:
        """The prompts in `names`, or else in the options' data."""
        names = names or self.options.data
        prompts = []
        for source in find_sources(names, notes, evaluating=True):
            for place, fields in self._objects(source, notes):
                try:
                    if isinstance(fields, Refusal):
                        raise fields
                    images = RecordImages(place, source.image_folder, notes) if self.images else None
                    reading = Reading(place, frozenset(map(fold, self.options.ignore_fields)), notes, images)
                    prompt = self._read_prompt(reading, fields)
                    check_prompt(prompt.ids, self.vocab_size, self.context, place)
                    self._check_room(prompt.ids, place)
                    if images and not prompt.images:
                        images.count_unseen()
                    prompts.append(self._without_image_bytes(prompt))
                except Refusal as refusal:
                    notes.refuse(place, refusal)
        if not prompts:
            raise UserError(f"There is no prompt in {', '.join(names)}. Give records with a `prompt`.")
        return prompts

    def _check_room(self, ids: list[int], place: Place) -> None:
        seq_len = self.options.seq_len if self.options.objective == "grpo" else None
        limits = {"the model's context of": self.context, "--seq-len": seq_len}
        for name, limit in limits.items():
            if limit and len(ids) + self.new_tokens > limit:
                remedy = "Raise that" if name == "--seq-len" else "Shorten it"
                raise place.error(
                    f"the prompt has {len(ids):,} tokens, and with {self.new_tokens:,} new ones it would pass {name} "
                    f"{limit:,}. {remedy}, lower --max-new-tokens, or leave such prompts out with --skip-invalid."
                )

    @cached_property
    def _names(self) -> tuple[str, ...]:
        """The fields that may hold the prompt."""
        flagged = self.options.prompt_field or self.options.text_field
        return (fold(flagged),) if flagged else _PROMPT_FIELDS

    @cached_property
    def _encoder(self) -> Encoder:
        options = self.options
        assert options.template_date is not None
        settings = options.chat_template_kwargs
        return Encoder(self.tokenizer(), self.vocab_size, options.template_date, self.template, settings)

    @cached_property
    def _spool(self) -> Spool:
        return Spool(cache_root(self.options.data_cache))

    def _without_image_bytes(self, prompt: Prompt) -> Prompt:
        """The prompt, with the images that its record holds moved from memory to a file."""
        if not prompt.images:
            return prompt
        images = tuple(PlacedImage(self._spool.image(image), places) for image, places in prompt.images)
        record = prompt.record and replace(prompt.record, images=tuple(image for image, _ in images))
        return replace(prompt, fields=self._spool.fields(prompt.fields), record=record, images=images)

    def _is_decoded(self, column: str) -> bool:
        is_wanted = fold(column) in IMAGE_FIELDS and fold(column) not in map(fold, self.options.ignore_fields)
        return not is_media(column) or (is_wanted and bool(self.images))

    def _objects(self, source: DataSource, notes: Notes) -> Iterator[Parsed]:
        if source.kind == "json":
            return read_json(source.path)
        if source.kind == "table":
            columns = Columns(lambda names: any(fold(name) in self._names for name in names), lambda _: True)
            return read_table(source.path, columns, notes)
        if source.kind in ("parquet", "arrow"):
            from headrace.data.read.arrow_reader import read_arrow  # pyarrow is slow to import.

            return read_arrow(source, self._is_decoded)
        raise UserError(f'{source.name} has no records. Give a .jsonl file, with a {{"prompt": "..."}} on each line.')

    def _read_prompt(self, reading: Reading, fields: dict[str, Any]) -> Prompt:
        place = reading.place
        others = take_images(reading, reading.without_ignored(fields), self.options)
        given = folded(place, others, _KNOWN.union(self._names))
        name = next((name for name in self._names if name in given), None)
        if name is None:
            wanted = "`prompt`, as text or messages, or `prompt_ids`" if self._names[1:] else f"`{self._names[0]}`"
            raise place.error(f"the record has {listed(fields)}, and no prompt. Give it {wanted}.")
        if _ANSWER in fields and _REFERENCE in fields:
            raise place.error(f"`{_ANSWER}` would be kept as `{_REFERENCE}`, which the record has too. Rename one.")
        media = [key for key, value in given.items() if is_media(key) and is_filled(value)]
        if media:
            raise reading.refusal(f"`{media[0]}` holds media that the model would not see", "Remove it", *media)
        if reading.images:
            reading.images.suspect = suspected_image({key: given[key] for key in given if key not in {name, *_KNOWN}})
        listed_images = tuple(reading.images.listed()) if reading.images else ()
        if name in _IDS:
            if name == "input_ids":
                example = take_token_ids(reading, given, self.vocab_size)
            else:
                input_ids = np.array(read_ids(place, name, given[name], self.vocab_size), np.int32)
                example = Example(input_ids, input_ids)
            encoded = Encoded(place, "token ids", example, splittable=True, images=listed_images)
            ids, images = self._before_last_answer(encoded)
            return Prompt(place, ids, fields, images=images)
        if not is_filled(given[name]):
            raise place.error(f"`{name}` is empty. Give a prompt.")
        if self.raw or name == "text" or self.options.text_field:
            if listed_images:
                raise place.error(f"`{name}` is continued as text, and images need the chat template. Give a `prompt`.")
            text = as_text(place, name, given[name])
            return Prompt(place, self._encoder.text_to_continue(place, text), fields, text)
        record = self._with_an_answer(reading, name, given)
        ids, images = self._tokens_of(record)
        if isinstance(record, Pair):
            text = record.prompt.replace(IMAGE, PLACEHOLDER) if images else record.prompt
            return Prompt(place, ids, fields, text, record, images)
        if isinstance(given[name], str) and name not in _CHATS:
            return Prompt(place, ids, fields, given[name], record, images)
        messages = [{key: x for key, x in message.items() if key != "weight"} for message in record.messages[:-1]]
        for message in messages:
            if images and IMAGE in message["content"]:
                message["content"] = as_parts(message["content"])
        return Prompt(place, ids, fields, messages, record, images)

    def _tokens_of(self, record: Pair | Chat) -> tuple[list[int], tuple[PlacedImage, ...]]:
        encoded = self._encoder.pairs([record]) if isinstance(record, Pair) else self._encoder.chats([record])
        self.stop_tokens.update(encoded[-1].stop_tokens)
        return self._before_last_answer(encoded[-1])

    def _before_last_answer(self, encoded: Encoded) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """The ids and images before the last run of targets. With only targets or none, an example is all prompt."""
        is_whole = (encoded.example.labels != IGNORE).all()
        example = with_images(encoded, self.images).example
        is_target = example.labels != IGNORE
        starts = np.flatnonzero(is_target[1:] & ~is_target[:-1]) + 1
        ids = example.input_ids[: starts[-1] if len(starts) and not is_whole else None].tolist()
        return ids, tuple(image for image in example.images if image.places[-1] < len(ids))

    def _with_an_answer(self, reading: Reading, name: str, given: dict[str, Any]) -> Pair | Chat:
        """The record's prompt with a stand-in as its last answer, which is how training's readers take it."""
        more = {"instruction": ("input", "context"), "input": ("instructions",)}.get(name, ())
        read = {key: given[key] for key in (name, *more, *_BESIDE) if key in given}
        record: Pair | Chat | None
        if name == "input":
            record = read_response(reading, read | {"output": MARKER})
        else:
            record = read_pair(reading, read | {_ANSWER: MARKER}, name, _ANSWER)
        assert record is not None
        record = reading.images.with_images(record) if reading.images else record
        if isinstance(record, Pair):
            if self.system is None:
                return record
            turn = [{"role": "user", "content": record.prompt}, {"role": "assistant", "content": MARKER}]
            record = Chat(record.place, turn, images=record.images)
        *messages, answer = record.messages
        while name in _CHATS and messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages or messages[-1]["role"] in ("system", "assistant"):
            raise reading.place.error(f"`{name}` ends with no question to answer. End it with a user's message.")
        if self.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        return replace(record, messages=[*messages, answer])
