"""Finds text of a chat that its template leaves out. Escaping or trimming a text does not count."""

import re
from dataclasses import replace

from headrace.data.chat.answers import Last
from headrace.data.chat.rendering import Template, marker_for
from headrace.data.forms.messages import REASONING, TEMPLATE_ONLY, Message
from headrace.data.forms.recognise import Chat
from headrace.errors import UserError

_TAG = re.compile(r"(<[^<>\s]{1,30}>|\[/?[A-Z_]{1,30}\])")  # Templates take an answer apart at tags such as </think>.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


def check_tools(template: Template, chat: Chat, rendered: str) -> None:
    """Both `tools`, and the fields of a message in which some families keep tools and calls."""
    if chat.tools and template.render(replace(chat, tools=None), chat.messages) == rendered:
        raise chat.place.error(
            "the chat template ignores `tools`, so the model would not see them. "
            "Describe them in the system message instead, or give another --chat-template."
        )
    for turn, message in enumerate(chat.messages):
        for key in filter(message.get, TEMPLATE_ONLY):
            without = {name: value for name, value in message.items() if name != key}
            try:
                text = template.render(chat, [*chat.messages[:turn], without, *chat.messages[turn + 1 :]])
            except UserError:  # The template needs it.
                continue
            if text == rendered:
                raise chat.place.error(
                    f"the chat template ignores `messages[{turn}].{key}`, so it would be lost. Move it into "
                    f"`content`, give a --chat-template that writes it, or give --ignore-fields {key}."
                )


def ignored_message(
    template: Template, chat: Chat, messages: list[Message], rendered: str, prompt: bool = False
) -> UserError | None:
    """The refusal for a system, user or tool message that makes no difference to `rendered`."""
    for turn, message in enumerate(messages):
        if message["role"] == "assistant" or not (text := message["content"].strip()):
            continue
        if message["role"] != "system" and text in rendered:  # A system message is often repeated in a question.
            continue
        swapped = [*messages[:turn], message | {"content": marker_for(rendered)}, *messages[turn + 1 :]]
        if template.render(chat, swapped, prompt) == rendered:
            return chat.place.error(
                f"the chat template ignores the {message['role']} message in `messages[{turn}]`, so the model "
                "would not see it. Move its text into another message, or give another --chat-template."
            )
    return None


def check_answer(template: Template, chat: Chat, turn: int, last: Last) -> None:
    """Refuses an answer of which a part is missing even where it comes last."""
    message = last.messages[-1]
    content = (message["content"] or "").strip()
    is_plain = "tool_calls" not in message and REASONING[0] not in message
    if is_plain and content in last.text[last.answer.start : last.answer.end]:
        return
    lost = _lost_part(template, chat, last)
    if lost is None:
        return
    where = f"`messages[{turn}]`"
    for name in _THINKING_SWITCHES:
        thinking = replace(chat, settings=(chat.settings or {}) | {name: True})
        if template.reads(chat, name) and _lost_part(template, thinking, last) is None:
            raise chat.place.error(
                f"the chat template drops the reasoning in {where} unless `{name}` is set, so it would not be learnt. "
                f"Set it in the record's `chat_template_kwargs`, or give --chat-template-kwargs '{{\"{name}\": true}}'."
            )
    if not lost or ("</think>" in content and content.count("</think>") == 1 and lost in content.split("</think>")[0]):
        ignoring = "" if lost else ", name its field in --ignore-fields"
        raise chat.place.error(
            f"the chat template drops the reasoning in {where} even where that answer comes last, so it would not be "
            f"learnt. Remove the reasoning{ignoring}, or give a --chat-template that writes it."
        )
    beside = " beside a call" if "tool_calls" in message else ""
    raise chat.place.error(
        f"the chat template drops the text {lost[:40]!r}{beside} in {where} even where that answer comes last, so it "
        "would not be learnt. Move or remove the text, or give a --chat-template that writes it."
    )


def _lost_part(template: Template, chat: Chat, last: Last) -> str | None:
    """The first piece of the content that is not written. An empty string stands for the reasoning field."""
    *history, message = last.messages
    marker, parts = marker_for(last.text), {}
    marked = dict(message)
    if message.get(REASONING[0], "").strip():
        parts["r"] = ""
        marked |= dict.fromkeys(REASONING, f"{message[REASONING[0]]}{marker}r_")
    pieces = _TAG.split(message["content"] or "")
    for index in range(0, len(pieces), 2):
        if text := pieces[index].strip():
            parts[str(index)] = text
            pieces[index] = pieces[index].replace(text, f"{text}{marker}{index}_", 1)
    if not parts:
        return None
    marked["content"] = "".join(pieces) or message["content"]
    shown = set(re.findall(rf"{marker}(r|\d+)_", template.render(chat, [*history, marked])))
    return next((text for name, text in parts.items() if name not in shown), None)
