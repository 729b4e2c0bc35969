"""The turns of a chat with tools, as ids: the calls in a sampled turn, and the ids that bring their results back.

A sampled turn is only read. It is never rendered or tokenised again, so a chat grows by appending ids, even in a
template that would rewrite its history.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from headrace.data.chat.control_tokens import PlainTextTokenizer, disguised
from headrace.data.chat.responses import RESPONSE_TEMPLATES
from headrace.data.chat.template import MARKER, Template
from headrace.data.chat.tool_calls import CallFormat, find_call_format, in_call_format
from headrace.data.chat.turns import Turns
from headrace.data.schemas.kinds import Chat, Message, common_prefix_length
from headrace.errors import UserError

_ARGUMENT = f"{MARKER}V"
_PROMPT_TAIL = 64  # Ids, which hold any generation prompt.
_REMEDY = "Give --chat-template one that writes tool calls, such as a Qwen3 model's."


def _call(name: str, number: int) -> Message:
    function = {"name": name, "arguments": {"text": _ARGUMENT}}
    return {"type": "function", "id": f"call{number:05}", "function": function}  # Mistral wants nine characters.


def _is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


class ToolTurns:
    """The format of calls and results in `template`, under the tools and settings of `chat`."""

    def __init__(self, template: Template, chat: Chat) -> None:
        self._template = template
        self._chat = chat
        self._turns = Turns(template, chat)
        self._tokens = self._turns.tokens.union(filter(None, [template.tokenizer.eos_token]))
        probe = self._exchange([{"role": "tool", "name": f"{MARKER}F", "content": MARKER}])
        call_format = find_call_format(template, probe)
        if not isinstance(call_format, CallFormat):
            raise UserError(f"The chat template writes no tool calls, which an environment needs. {_REMEDY}")
        self._call_format = call_format
        self._response_template = self._find_response_template(probe)
        if MARKER not in self._after_calls(probe):
            raise UserError(f"The chat template leaves out the results of tools. {_REMEDY}")

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer and a call."""
        return frozenset(self._template.tokenizer.convert_tokens_to_ids([self._turns.stop, self._turns.call_stop]))

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self._chat.tools or ()]

    def parse(self, prompt: list[int], turn: list[int]) -> Message:
        """The message in a `turn` that lacks its stop token. One with a malformed call is all `content`."""
        text = self._decode(turn)
        message = self._parsed(self._response_template, self._decode(prompt[-_PROMPT_TAIL:]), text)
        return {"role": "assistant", "content": "", **(message or {"content": text})}

    def ids_after(self, results: Sequence[Message]) -> list[int]:
        """The ids from a turn's stop token to the next turn. A result that spells a control token stays plain text."""
        chat = self._exchange(results)
        chat, disguises = disguised(chat, self._tokens, self._after_calls(chat))
        text = self._turns.call_stop + self._after_calls(chat)  # A token may swallow the white space after it.
        if disguises:
            return self._plain_tokenizer.read(text, disguises)[0][1:]
        return list(self._template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][1:])

    @cached_property
    def _plain_tokenizer(self) -> PlainTextTokenizer:
        return PlainTextTokenizer(self._template.tokenizer, self._tokens)

    def _decode(self, ids: list[int]) -> str:
        return str(self._template.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _exchange(self, results: Sequence[Message]) -> Chat:
        """A chat that ends with `results`, after stand-ins for their calls."""
        calls = [_call(result["name"], number) for number, result in enumerate(results)]
        answers = [result | {"tool_call_id": call["id"]} for result, call in zip(results, calls, strict=True)]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        return replace(self._chat, messages=[*self._turns.question, turn, *answers])

    def _around_call_stop(self, exchange: Chat) -> tuple[str, str]:
        """The rendered `exchange` before and after the token that ends its calls."""
        chat = in_call_format(exchange, self._call_format)
        head, argument, tail = self._template.render(chat, chat.messages, prompt=True).partition(_ARGUMENT)
        rest, stop, after = tail.partition(self._turns.call_stop)
        if not stop:
            raise UserError(f"The chat template ends a tool call with no token at which to stop. {_REMEDY}")
        return head + argument + rest, after

    def _after_calls(self, exchange: Chat) -> str:
        return self._around_call_stop(exchange)[1]

    def _find_response_template(self, probe: Chat) -> dict[str, Any]:
        """The first response template that reads back the call which the chat template writes."""
        called = self._around_call_stop(probe)[0]
        prompt = self._template.render(self._chat, self._turns.question, prompt=True)
        start = min(common_prefix_length(prompt, called), len(prompt.removesuffix(self._turns.prompt)) or len(prompt))
        written = probe.messages[-2]["tool_calls"][0]["function"]
        for candidate in self._candidates():
            message = self._parsed(candidate, called[:start], called[start:]) or {}
            if [call["function"] for call in message.get("tool_calls", ())] == [written]:
                return candidate
        raise UserError(
            f"The chat template writes tool calls in a format that is not known. {_REMEDY} "
            "Or describe the format as the `response_template` of tokenizer_config.json."
        )

    def _candidates(self) -> Iterator[dict[str, Any]]:
        if own := getattr(self._template.tokenizer, "response_template", None):
            yield own
        yield from RESPONSE_TEMPLATES.values()

    def _parsed(self, response_template: dict[str, Any], prompt: str, text: str) -> Message | None:
        tokenizer = self._template.tokenizer
        try:
            message: Any = tokenizer.parse_response(text, response_template, prefix=prompt, tools=self._chat.tools)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):  # A model can write anything.
            return None
        return message if all(map(_is_call, message.get("tool_calls", ()))) else None
