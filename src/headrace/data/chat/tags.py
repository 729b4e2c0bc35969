"""The tags that a template puts around reasoning and around a tool's result, and content that has them already."""

import re
from dataclasses import dataclass, replace

from headrace.data.schemas.kinds import Chat, Message, is_learnt
from headrace.data.schemas.parts import REASONING

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,30}\]")
_HERMES = ("<tool_response>", "</tool_response>")  # Data has these whatever the template.


@dataclass(frozen=True)
class ThinkTags:
    """The tags around reasoning, with their white space. The defaults are for a template that writes none."""

    opening: str = "<think>"
    closing: str = "</think>"
    is_known: bool = False  # The template writes reasoning, at least beside a call.
    in_last_answer: bool = False  # It also writes that of a plain last answer, as Kimi's does not.

    @classmethod
    def around(cls, marker: str, text: str, *, in_last_answer: bool) -> "ThinkTags | None":
        pattern = rf"((?:{TAG.pattern})[^<>]{{0,16}}){marker}(\s*(?:{TAG.pattern})\s*)"
        match = re.search(pattern, text)
        return cls(match[1], match[2], True, in_last_answer) if match else None

    @property
    def are_unusual(self) -> bool:
        """True if the template writes reasoning, but not between `<think>` and `</think>`."""
        return "</think>" not in self.closing if self.is_known else self.in_last_answer

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.rstrip())

    def split(self, text: str) -> tuple[str, str, str]:
        """The reasoning that `text` starts with, the closing tag, and the rest. The first two may be empty."""
        reasoning, closing, rest = text.partition(self.closing.strip())
        if not closing:
            return "", "", text
        return reasoning.lstrip().removeprefix(self.opening.rstrip()), closing, rest

    def continuation(self, prompt: str, text: str, reasoning: str, *, follows_prompt: bool) -> str | None:
        """The text that the model must write after `prompt` for the answer `text`, and `reasoning` that it lacks.

        `follows_prompt` tells if the template itself writes `text` there. None if the prompt rules reasoning out.
        """
        written, closing, rest = self.split(text)
        reasoning = reasoning or written
        if self.is_open(prompt):
            default = f"\n{self.closing}\n\n" if prompt.endswith("\n") and not self.is_known else self.closing
            return reasoning + (closing or default) + rest
        if not reasoning.strip():
            return rest
        if follows_prompt and self.is_known and not prompt.rstrip().endswith(self.closing.strip()):
            return self.opening + reasoning + (closing or self.closing) + rest
        return None


def first_reasoning(chat: Chat, tags: ThinkTags) -> int | None:
    """The turn of the first answer to learn that has reasoning, as a field or in its content."""
    for turn, message in enumerate(chat.messages):
        if is_learnt(message) and (message.get(REASONING[0]) or tags.split(message["content"])[0]).strip():
            return turn
    return None


def with_reasoning_as_field(chat: Chat, tags: ThinkTags) -> Chat:
    """Moves reasoning out of `content`, for a template that would drop it there or write its tags twice."""
    messages = list(chat.messages)
    masked_turns = {mask.message for mask in chat.masked}
    for turn, message in enumerate(messages):
        if turn not in masked_turns and REASONING[0] not in message and _starts_with_reasoning(message, tags):
            reasoning, _, content = tags.split(message["content"])
            messages[turn] = _with_reasoning(message, reasoning, content)
    return replace(chat, messages=messages)


def _starts_with_reasoning(message: Message, tags: ThinkTags) -> bool:
    content = message["content"].lstrip()
    is_tagged = content.startswith(tags.opening.rstrip()) and tags.closing.strip() in content
    return is_tagged and message["role"] == "assistant"


def with_think_blocks_read(chat: Chat) -> Chat:
    """Reads `<think>` blocks as reasoning, for a template that writes reasoning in another way."""
    tags = ThinkTags()
    messages = list(chat.messages)
    masked_turns = {mask.message for mask in chat.masked}
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        reasoning, closing, content = tags.split(message["content"])  # Some data lacks the opening tag.
        if closing and tags.opening not in reasoning and REASONING[0] not in message and turn not in masked_turns:
            messages[turn] = message = _with_reasoning(message, reasoning, content)
        if tags.closing in message["content"] or message["content"].lstrip().startswith(tags.opening):
            raise chat.place.error(
                f"the {tags.opening} block in `{chat.message_path(turn)}` would be plain text, since the chat "
                "template writes reasoning otherwise. Give all of the answer's reasoning as `reasoning_content`, or "
                "as one closed block at its start, without a mask."
            )
    return replace(chat, messages=messages)


def _with_reasoning(message: Message, reasoning: str, content: str) -> Message:
    fields = dict.fromkeys(REASONING, reasoning.strip()) if reasoning.strip() else {}
    return message | fields | {"content": content.lstrip()}


def without_result_tags(chat: Chat, tags: tuple[str, str]) -> Chat:
    """Removes the template's own tags from around each result, so that they come once."""
    opening, closing = tags
    messages = list(chat.messages)
    for turn, message in enumerate(messages):
        content = message["content"].strip() if message["role"] == "tool" else ""
        if content.startswith(opening) and content.endswith(closing):
            messages[turn] = message | {"content": content[len(opening) : -len(closing)].strip()}
        elif content.startswith(opening) or content.endswith(closing):
            raise chat.place.error(
                f"a part of the result in `{chat.message_path(turn)}` is in {opening} and {closing}, which the "
                "chat template puts around all of it. Remove the tags."
            )
    return replace(chat, messages=messages)


def check_answer_tags(chat: Chat, think_tags: ThinkTags, call_tag: str, result_tags: tuple[str, str] | None) -> None:
    """Refuses an answer whose content holds a tool's result, or repeats its reasoning or its calls."""
    for turn, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            continue
        learnt = message["content"] if is_learnt(message) else ""
        for mask in reversed(chat.masked):
            if mask.message == turn:
                learnt = learnt[: mask.start] + learnt[mask.stop :]
        for opening, closing in filter(None, (result_tags, _HERMES)):
            if closing in learnt.partition(opening)[2]:
                raise chat.place.error(
                    f"the answer in `{chat.message_path(turn)}` holds a result in {opening}, so the model would "
                    "learn to invent results. Give each result a message of its own, with the role `tool`."
                )
        is_opened = think_tags.is_known and learnt.lstrip().startswith(think_tags.opening.rstrip())
        if is_opened and think_tags.closing.strip() not in message["content"]:
            raise chat.place.error(
                f"the reasoning in `{chat.message_path(turn)}` is never closed, as in an answer that was cut "
                "off. Complete the answer."
            )
        has_reasoning_twice = REASONING[0] in message and _starts_with_reasoning(message, think_tags)
        if has_reasoning_twice or (call_tag and "tool_calls" in message and call_tag in message["content"]):
            repeated = "reasoning" if has_reasoning_twice else "calls"
            raise chat.place.error(
                f"`{chat.message_path(turn)}` has its {repeated} both as a field and in its content, so the "
                "model would learn both. Remove those in the content."
            )
