"""Answers a prompt, or each line of the standard input in turn. Only answers go to the standard output."""

import sys
from collections.abc import Iterator

from headrace.cli.commands.generate.loading import Generator
from headrace.cli.commands.generate.request import GenerateRequest
from headrace.data.chat.template import Template
from headrace.data.prompts import check_prompt
from headrace.data.read.files import Place
from headrace.data.schemas.kinds import Chat, common_prefix_length
from headrace.engine.sampler.requests import Request
from headrace.errors import UserError, one_line

_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class _Conversation:
    """A chat's messages so far, and the model that answers them."""

    def __init__(self, request: GenerateRequest) -> None:
        self.generator = Generator(request)
        options = self.generator.options
        template = self.generator.template
        self.tokenizer = self.generator.source.tokenizer
        self.chats = not request.raw and bool(template or self.tokenizer.chat_template)
        if request.is_chat and not self.chats:
            raise UserError(f"{request.options.model} has no chat template. Give --chat-template, or only a --prompt.")
        self.messages, self.tools = request.history()
        if options.chat_template_kwargs:
            assert options.template_date is not None
            checked = Template(self.tokenizer, options.template_date, template, options.chat_template_kwargs)
            checked.check_settings(Chat(Place(request.options.model), self.messages, self.tools))
        self.turns = 0

    def _encode(self, prompt: str | None) -> list[int]:
        if not self.chats:
            return self._tokenize(prompt or "", add_special_tokens=True)
        if prompt is not None:
            self.messages.append({"role": "user", "content": prompt})
        settings = {"tools": self.tools, "chat_template": self.generator.template, "add_generation_prompt": True}
        try:
            more = self.generator.options.chat_template_kwargs or {}
            text = self.tokenizer.apply_chat_template(self.messages, tokenize=False, **settings, **more)
        except Exception as error:  # A template may raise anything.
            raise UserError(f"The chat template refuses this chat: {one_line(error)}. Correct the chat.") from error
        return self._tokenize(str(text), add_special_tokens=False)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:  # Python reads a stray byte as a lone surrogate, which no tokenizer takes.
            raise UserError(f"Turn {self.turns + 1}: the text is not UTF-8. Convert it to that.") from None
        return list(self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"])

    def answer(self, prompt: str | None) -> None:
        """Prints the model's answer as it is drawn."""
        generator = self.generator
        ids = self._encode(prompt)
        check_prompt(ids, generator.spec.vocab_size, generator.context, Place(f"Turn {self.turns + 1}"))
        request = Request(ids, self.turns, range(1), generator.params)
        shown = ""
        with generator.turn([request]) as decoding:
            (answer,) = decoding.add(request)
            while decoding.busy:
                decoding.step()
                text = generator.text_of(answer)
                shown = _show(text if answer.finish_reason else text.rstrip(_HALF_A_CHARACTER), shown)
        print(flush=True)
        if answer.finish_reason == "length":
            print(f"The answer did not stop within --max-new-tokens {len(answer.tokens)}.", file=sys.stderr)
        self.messages.append({"role": "assistant", "content": generator.text_of(answer)})
        self.turns += 1


def _show(text: str, shown: str) -> str:
    """Prints what `text` adds to the text that is `shown`, and returns what is shown then."""
    if shown.startswith(text):
        return shown
    print(text[common_prefix_length(text, shown) :], end="", flush=True)
    return text


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


def run_chat(request: GenerateRequest) -> None:
    conversation = _Conversation(request)
    awaits_answer = bool(conversation.messages) and conversation.messages[-1]["role"] not in ("system", "assistant")
    for prompt in [request.prompt] if request.prompt is not None or awaits_answer else _lines():
        conversation.answer(prompt)
    if not conversation.turns and not sys.stdin.isatty():
        raise UserError("There is nothing to answer. Give --prompt, or a line for each turn on the standard input.")
