"""Response templates: the formats in which models write tool calls, described for transformers' `parse_response`.

Few tokenizers bring their own. `ToolTurns` chooses among these by what the chat template writes, not by a model's name.
"""

from typing import Any

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_GAP = "\N{LOWER ONE EIGHTH BLOCK}"
_NAME = r"(?P<name>[\w.-]+)"
_THINKING = {"open": "<think>", "close": "</think>"}
# A prompt belongs to the answer only as far as it has opened the reasoning.
_START = r"\A.*?(?=(?:<think>\s*|<\|channel>thought\n)?\Z)"


def _calls(opening: str, closing: str, content: str = "json", **arguments: Any) -> dict[str, Any]:
    """The field of the calls. Where `opening` holds no name, the content is an object with the name and arguments."""
    function = {"name": "{name}", "arguments": "{content}"} if _NAME in opening else "{content}"
    return {
        "open_pattern": rf"\s*{opening}",
        "close_pattern": closing,
        "repeats": True,
        "content": content,
        "content_args": arguments,
        "transform": {"type": "function", "function": function},
    }


def _tagged_calls(opening: str, closing: str, argument: str) -> dict[str, Any]:
    """Calls with a tag for each argument. The tool's schema gives the values their types."""
    return _calls(opening, closing, "xml-inline", tag_pattern=argument.replace("VALUE", "(?P<value>.*?)"))


def _listed_calls(opening: str, closing: str, content: str) -> dict[str, Any]:
    """Calls that stand together in one list."""
    function = {"name": "{name}", "arguments": "{arguments}"}
    each = {"repeats": False, "transform_each": True, "transform": {"type": "function", "function": function}}
    return _calls(opening, closing, content) | each


def _template(calls: dict[str, Any], **fields: dict[str, Any]) -> dict[str, Any]:
    usual = {"reasoning_content": _THINKING, "content": {"repeats": True, "join": ""}}
    return {"start_anchor_pattern": _START, "fields": usual | {"tool_calls": calls} | fields}


def _deepseek(word: str) -> str:
    return f"<{_BAR}tool{_GAP}{word.replace(' ', _GAP)}{_BAR}>"


_DEEPSEEK_OPENING = f"(?:{_deepseek('calls begin')})?{_deepseek('call begin')}"
_DEEPSEEK_CLOSING = f"{_deepseek('call end')}(?:{_deepseek('calls end')})?"
_DSML = f"{_BAR}DSML{_BAR} ?"

RESPONSE_TEMPLATES = {
    "Hermes": _template(_calls("<tool_call>", "</tool_call>")),
    "Qwen3-Coder": _template(
        _tagged_calls(
            rf"<tool_call>\s*<function={_NAME}>", "</tool_call>", r"<parameter=(?P<key>\w+)>\n?VALUE\n?</parameter>"
        )
    ),
    "GLM": _template(
        _tagged_calls(
            f"<tool_call>{_NAME}", "</tool_call>", r"<arg_key>(?P<key>\w+)</arg_key>\s*<arg_value>VALUE</arg_value>"
        )
    ),
    "MiniMax": _template(
        _tagged_calls(
            rf'(?:<minimax:tool_call>\s*)?<invoke name="{_NAME}">',
            r"</invoke>(?:\s*</minimax:tool_call>)?",
            r'<parameter name="(?P<key>\w+)">VALUE</parameter>',
        )
    ),
    "DeepSeek-V3": _template(
        _calls(f"{_DEEPSEEK_OPENING}function{_deepseek('sep')}{_NAME}\n```json", f"```{_DEEPSEEK_CLOSING}")
    ),
    "DeepSeek-V3.1": _template(_calls(f"{_DEEPSEEK_OPENING}{_NAME}{_deepseek('sep')}", _DEEPSEEK_CLOSING)),
    "DeepSeek-V4": _template(
        _tagged_calls(
            rf'(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke name="{_NAME}">',
            rf"</{_DSML}invoke>(?:\s*</{_DSML}\w*calls>)?",
            rf'<{_DSML}parameter name="(?P<key>\w+)"[^>]*>VALUE</{_DSML}parameter>',
        )
    ),
    "Kimi": _template(
        _calls(
            rf"(?:<\|tool_calls_section_begin\|>)?<\|tool_call_begin\|>functions\.{_NAME}:\d+"
            r"<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>(?:<\|tool_calls_section_end\|>)?",
        )
    ),
    # The recipient stands before the channel in the chat template, and after it in most of the model's answers.
    "Harmony": _template(
        _calls(rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? to=functions\.{_NAME}.*?<\|message\|>", r"<\|call\|>"),
        reasoning_content={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        content={"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"},
    ),
    "Gemma 4": _template(
        _calls(rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]),
        reasoning_content={"open": "<|channel>thought\n", "close": "<channel|>"},
    ),
    "LFM2": _template(_listed_calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list")),
    "Mistral": _template(_listed_calls(r"\[TOOL_CALLS\]", "</s>", "json")),
    "Llama 3": _template(_calls(rf'(?:<\|python_tag\|>)?\{{"name": "{_NAME}", "parameters":', r"\}\s*\Z")),
}
