"""Warnings about what tokenising did to a record that the record does not show."""

from enum import StrEnum, auto


class RecordWarning(StrEnum):
    SPLIT = auto()
    STOP = auto()
    ENABLE_THINKING = auto()  # These two are named as the template's switch.
    THINKING = auto()
    THINK_BLOCK = auto()
    SPELLED = auto()
    TEMPLATED_PAIR = auto()
    TEMPLATED_TEXT = auto()
    UNREAD_SETTING = auto()
    PROMPTED = auto()
    CONVERTED = auto()


THINKING_SWITCHES = (RecordWarning.ENABLE_THINKING, RecordWarning.THINKING)
# Each has the noun that it counts.
NOTES = {
    RecordWarning.SPLIT: (
        "chat",
        "Split {count} into examples that end with an earlier answer, because the chat template writes that answer "
        "or its prompt otherwise once later messages follow. Each answer is still trained once, and only flat rows "
        "compute the history anew for each (first: {first}).",
    ),
    **{
        switch: (
            "chat",
            "Turned the chat template's thinking on in {count}, for reasoning or by the record's settings "
            "(first: {first}). The export's default stays off, so the served model would not think unless a request "
            f"turns that on. --chat-template-kwargs '{{{{\"{switch}\": true}}}}' makes it the export's default, and "
            "trains all other chats with thinking on too.",
        )
        for switch in THINKING_SWITCHES
    },
    RecordWarning.THINK_BLOCK: (
        "chat",
        "Read <think> blocks as reasoning in {count}, which the chat template writes in its own way (first: {first}).",
    ),
    RecordWarning.STOP: (
        "chat",
        "Ended answers with the stop token in {count} where the chat template writes another token or none "
        "(first: {first}).",
    ),
    RecordWarning.SPELLED: (
        "record",
        "Read a token that opens or ends a turn as plain text in {count} whose content spells it (first: {first}).",
    ),
    RecordWarning.TEMPLATED_PAIR: (
        "pair",
        "Added no template to {count} whose prompt starts as the chat template does (first: {first}).",
    ),
    RecordWarning.TEMPLATED_TEXT: (
        "text",
        "Ended {count} in the chat template with the template's stop token and no further EOS (first: {first}).",
    ),
}
# These are usual, and are told only to explain why a resumed run has other sequences than it began with.
CONVERSIONS = {
    RecordWarning.PROMPTED: (
        "chat",
        "Put the answer after the tokens of the generation prompt in {count} that the template or the tokenizer "
        "writes otherwise as a whole (first: {first}).",
    ),
    RecordWarning.CONVERTED: (
        "chat",
        "Gave the template the tools, calls, results or reasoning of {count} in the form that it reads "
        "(first: {first}).",
    ),
}
WARNINGS = {
    RecordWarning.UNREAD_SETTING: (
        "chat",
        "Found a switch in `chat_template_kwargs` that the chat template does not read in {count} (first: {first}).",
    ),
}
