"""Finds the masked parts of an answer in the rendered chat."""

from dataclasses import replace

from headrace.data.chat.answers import Answer
from headrace.data.chat.rendering import Template, marker_for, shared_length
from headrace.data.forms.messages import Message
from headrace.data.forms.recognise import Chat


def with_masks(
    template: Template, chat: Chat, turn: int, messages: list[Message], rendered: str, answer: Answer
) -> Answer:
    """`answer` is that of `messages[turn]` in `rendered`."""
    content, ranges = messages[turn]["content"] or "", []
    for mask in chat.masked:
        part = content[mask.start : mask.stop]
        if mask.message != turn or not part.strip():
            continue
        start, stop = mask.stop - len(part.lstrip()), mask.start + len(part.rstrip())
        found = _find(template, chat, turn, messages, rendered, answer, start, stop)
        if found is None:
            raise chat.place.error(
                f"a part of `messages[{turn}]` is masked, but the chat template rewrites its text, so the mask cannot "
                "be kept. Write the answer as the template does, or give this chat as `input_ids` and `labels`."
            )
        # The template may have trimmed the whitespace at either end.
        ahead = shared_length(content[mask.start : start][::-1], rendered[:found][::-1])
        behind = shared_length(content[stop : mask.stop], rendered[found + stop - start :])
        ranges.append((found - ahead, found + stop - start + behind))
    return replace(answer, masked=tuple(ranges))


def _find(
    template: Template,
    chat: Chat,
    turn: int,
    messages: list[Message],
    rendered: str,
    answer: Answer,
    start: int,
    stop: int,
) -> int | None:
    """Where the characters from `start` to `stop` of the content begin in `rendered`."""
    content = messages[turn]["content"]
    whole = rendered.rfind(content.strip(), 0, answer.end)
    is_unique = rendered.count(content.strip(), answer.start, answer.end) <= 1
    if whole >= 0 and whole + len(content.strip()) > answer.start and is_unique:
        return whole + start - (len(content) - len(content.lstrip()))
    marker = marker_for(rendered)
    marked = messages[turn] | {"content": marker.join((content[:start], content[start:stop], content[stop:]))}
    parts = template.render(chat, [*messages[:turn], marked, *messages[turn + 1 :]]).split(marker)
    is_intact = len(parts) == 3 and parts[1] == content[start:stop] and "".join(parts) == rendered
    return len(parts[0]) if is_intact else None
