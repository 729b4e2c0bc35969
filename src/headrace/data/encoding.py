"""Turns text, pairs and chats into token ids and labels, a batch at a time."""

import bisect
import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.data.chat import Answer, ChatTemplate
from headrace.data.files import Place
from headrace.data.forms import Chat, Pair, Text
from headrace.data.rows import IGNORE, Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Encoded:
    """A whole example, which may be longer than a row."""

    place: Place
    form: str
    example: Example
    splittable: bool
    terminated: bool = True
    stop_token: int | None = None  # The token that it teaches the model to end with.


class Encoder:
    """`template` is the text of a chat template that replaces the tokenizer's."""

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
        self._template = ChatTemplate(tokenizer, date, template) if template or tokenizer.chat_template else None
        self._added_ids = set(tokenizer.added_tokens_decoder)

    def texts(self, texts: Sequence[Text]) -> list[Encoded]:
        encoded = []
        for text, ids in zip(texts, self._tokenize([text.text for text in texts])["input_ids"], strict=True):
            ids = self._opened(ids) if text.opens else ids
            input_ids = self._checked(text.place, self._closed(text.place, ids) if text.closes else ids)
            stop = int(input_ids[-1]) if text.closes else None
            encoded.append(Encoded(text.place, "text", Example(input_ids, input_ids), splittable=True, stop_token=stop))
        return encoded

    def pairs(self, pairs: Sequence[Pair]) -> list[Encoded]:
        if self._template is not None:
            chats = [
                Chat(
                    pair.place,
                    [{"role": "user", "content": pair.prompt}, {"role": "assistant", "content": pair.response}],
                    form=f"{pair.form} in the chat template",
                )
                for pair in pairs
            ]
            return self.chats(chats)
        # Apart, so that no token spans both, and the prompt has the ids that it will have at inference.
        prompts = self._tokenize([pair.prompt for pair in pairs])["input_ids"]
        responses = self._tokenize([pair.response for pair in pairs])["input_ids"]
        encoded = []
        for pair, prompt, response in zip(pairs, prompts, responses, strict=True):
            prompt = self._opened(prompt)
            input_ids = self._checked(pair.place, prompt + self._closed(pair.place, response))
            labels = input_ids.copy()
            labels[: len(prompt)] = IGNORE
            example = Example(input_ids, labels)
            encoded.append(
                Encoded(
                    pair.place,
                    f"{pair.form} without a chat template",
                    example,
                    splittable=False,
                    stop_token=int(input_ids[-1]),
                )
            )
        return encoded

    def chats(self, chats: Sequence[Chat]) -> list[Encoded]:
        if self._template is None:
            raise chats[0].place.error(
                "a chat needs a chat template, and the tokenizer has none. Give --chat-template a .jinja file, "
                "or a model that has one, such as this model's instruct version."
            )
        if not self._tokenizer.is_fast:
            raise chats[0].place.error(
                "the answers cannot be located, because this tokenizer does not tell where its tokens lie in the "
                "text. Give --tokenizer one with a tokenizer.json, or give the data as `input_ids` and `labels`."
            )
        rendered = [self._template.render(chat) for chat in chats]
        batch = self._tokenize([text for text, _ in rendered], return_offsets_mapping=True)
        encoded = []
        for chat, (_, answers), ids, offsets in zip(
            chats, rendered, batch["input_ids"], batch["offset_mapping"], strict=True
        ):
            input_ids = self._checked(chat.place, ids)
            labels = np.full_like(input_ids, IGNORE)
            for answer in answers:
                tokens = self._tokens_of(answer, ids, offsets)
                labels[tokens] = input_ids[tokens]
            terminated = all(answer.terminated for answer in answers)
            example = Example(input_ids, labels)
            ending = labels[labels != IGNORE][-1:].tolist()
            stop = ending[0] if terminated and ending and ending[0] in self._added_ids else None
            encoded.append(
                Encoded(chat.place, chat.form, example, splittable=False, terminated=terminated, stop_token=stop)
            )
        return encoded

    def _tokens_of(self, answer: Answer, ids: list[int], offsets: list[tuple[int, int]]) -> slice:
        """The tokens that hold any character of the answer."""
        first = bisect.bisect_right(offsets, answer.start, key=itemgetter(1))
        stop = bisect.bisect_left(offsets, answer.stop, key=itemgetter(0))
        if first < stop and offsets[first][0] < answer.start and ids[first] in self._added_ids:
            # A header's token may swallow the whitespace after it, and so may a terminator that before it.
            is_terminator = answer.terminated and first == stop - 1
            first += not is_terminator
        return slice(first, stop)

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
        """`ids` with exactly one EOS at their end, also where the text spelled it out."""
        eos = self._tokenizer.eos_token_id
        if eos is None:
            raise place.error(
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
            raise place.error(
                f"the tokenizer gives id {largest} ({self._tokenizer.convert_ids_to_tokens(largest)!r}), but the "
                f"model's ids run from 0 to {self._vocab_size - 1}. Give --tokenizer the one that belongs to this "
                "model, or raise `vocab_size` in a bare config."
            )
        return input_ids
