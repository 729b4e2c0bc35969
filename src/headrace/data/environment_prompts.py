"""The prompts of an RL run with an environment: they list its tools, and may gain what its `reset` returns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from headrace.data.chat.template import Template
from headrace.data.prompts import Prompt, PromptReader, check_prompt
from headrace.data.read.files import fold
from headrace.data.schemas.fields import Reading
from headrace.data.schemas.kinds import Chat, Message, Pair
from headrace.errors import UserError

Tools = list[dict[str, Any]] | None  # The schemas of an environment's tools, or None without an environment.
# Keywords that a schema gets from type hints alone. Some templates have no place for them, which is no mistake.
_FROM_HINTS = frozenset(map(fold, ("return", "nullable", "additionalProperties", "prefixItems")))


def _with_text(messages: list[Message], text: str) -> list[Message]:
    content = messages[-1]["content"]
    longer = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return [*messages[:-1], messages[-1] | {"content": longer}]


@dataclass(kw_only=True)
class EnvironmentPromptReader(PromptReader):
    """A reader whose `tools`, if there are any, take the place of each record's own.

    With `--ignore-fields tools`, no prompt lists them.
    """

    tools: list[dict[str, Any]]

    @cached_property
    def chat_template(self) -> Template:
        options = self.options
        assert options.template_date is not None
        if not (self.template or self.tokenizer().chat_template):
            raise UserError(
                "The environment's tools need a chat template, and the model has none. Give --chat-template."
            )
        return Template(self.tokenizer(), options.template_date, self.template, options.chat_template_kwargs or {})

    def extended(self, prompt: Prompt, text: str) -> Prompt:
        """The prompt with `text` after its last message's own."""
        place = prompt.place
        if prompt.given is None:
            raise place.error("the environment's `reset` returned text, which ids cannot take. Give a `prompt`.")
        given = prompt.given + text if isinstance(prompt.given, str) else _with_text(prompt.given, text)
        record = prompt.record
        if record is None:
            ids, images = self._encoder.text_to_continue(place, str(given)), prompt.images
        elif isinstance(record, Pair):
            ids, images = self._tokens_of(replace(record, prompt=record.prompt + text))
        else:
            messages = [*_with_text(record.messages[:-1], text), record.messages[-1]]
            ids, images = self._tokens_of(replace(record, messages=messages))
        check_prompt(ids, self.vocab_size, self.context, place)
        limit = min(self.context, self.options.sequence_length)
        if len(ids) + self.new_tokens > limit:
            raise place.error(
                f"with the text from the environment's `reset`, the prompt has {len(ids):,} tokens, which leaves no "
                f"room for {self.new_tokens:,} new ones in {limit:,}. Shorten that text, or give a new run a larger "
                "--seq-len or a lower --max-new-tokens."
            )
        return replace(prompt, ids=ids, given=given, images=images)

    def _read_prompt(self, reading: Reading, fields: dict[str, Any]) -> Prompt:
        prompt = super()._read_prompt(reading, fields)
        if self.tools and prompt.record is None:
            raise reading.place.error("the environment's tools need the chat template. Give the record a `prompt`.")
        return prompt

    def _with_an_answer(self, reading: Reading, name: str, given: dict[str, Any]) -> Pair | Chat:
        tools = reading.without_ignored({"tools": self.tools} if self.tools else {})
        return super()._with_an_answer(replace(reading, ignored=reading.ignored | _FROM_HINTS), name, given | tools)
