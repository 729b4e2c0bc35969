"""Finds the masked parts of an answer in the rendered chat."""

from headrace.data.chat.rendering import Template, marker_for, shared_length
from headrace.data.forms.kinds import Chat, Message


def masked_ranges(
    template: Template, chat: Chat, turn: int, messages: list[Message], rendered: str, first: int, end: int
) -> tuple[tuple[int, int], ...]:
    """The masks of the answer at `turn`, counted back from `end`. It ends `messages`, and starts at `first`."""
    content, ranges = messages[-1]["content"] or "", []
    for mask in chat.masked:
        part = content[mask.start : mask.stop]
        if mask.message != turn or not part.strip():
            continue
        start, stop = mask.stop - len(part.lstrip()), mask.start + len(part.rstrip())
        position = _find_whole(content, rendered[:end], first, start)
        if position is None:
            position = _find_marked(template, chat, messages, rendered, start, stop)
        if position is None:
            raise chat.place.error(
                f"a part of `{chat.path(f'messages[{turn}]')}` is masked, but the chat template rewrites its text, so "
                "the mask cannot be kept. Write the answer as the template does, or give this chat as `input_ids` and "
                "`labels`."
            )
        # The template may have trimmed the whitespace at either end.
        ahead = shared_length(content[mask.start : start][::-1], rendered[:position][::-1])
        behind = shared_length(content[stop : mask.stop], rendered[position + stop - start :])
        ranges.append((end - position + ahead, end - (position + stop - start + behind)))
    return tuple(ranges)


def _find_whole(content: str, text: str, first: int, start: int) -> int | None:
    """Where character `start` of `content` lies in `text`, if the answer from `first` on has all of it once."""
    whole = text.rfind(content.strip())
    if whole >= 0 and whole + len(content.strip()) > first and text.count(content.strip(), first) <= 1:
        return whole + start - (len(content) - len(content.lstrip()))
    return None


def _find_marked(
    template: Template, chat: Chat, messages: list[Message], rendered: str, start: int, stop: int
) -> int | None:
    """Where the characters from `start` to `stop` of the last message's content begin in `rendered`."""
    content = messages[-1]["content"]
    marker = marker_for(rendered)
    marked = messages[-1] | {"content": marker.join((content[:start], content[start:stop], content[stop:]))}
    parts = template.render(chat, [*messages[:-1], marked]).split(marker)
    is_intact = len(parts) == 3 and parts[1] == content[start:stop] and "".join(parts) == rendered
    return len(parts[0]) if is_intact else None
